"""The `tokenizer.ggml.*` keys of a GGUF file, checked, and the bytes that each token stands for.

Everything here runs at launch on up to a quarter of a million tokens, so it makes a few quick passes and builds no
table. The merges, which only an encoder needs, are checked when one is built.
"""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from dotspec.errors import ModelError
from dotspec.tokenizer.families import (
    CONTROL_END_TEXTS,
    END_TEXTS,
    GEMMA4,
    HARMONY_END_TEXTS,
    HARMONY_MARKERS,
    SENTENCEPIECE,
    find_family,
)

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED = 1, 2, 3, 4, 5  # GGUF's token types
SPACE = "▁"  # how SentencePiece and Gemma write a space

# Byte-level BPE spells each byte as one printable character: itself if it is one, else the next from U+0100 up.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_MOVED = {0x100 + i: byte for i, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}
# Gemma 2 and 3 list runs of whitespace and tags of HTML as user-defined. They match whole, but are ordinary text.
_UNBREAKABLE = re.compile(
    rf"[\s{SPACE}]+|</?(table|caption|t[rhd]|thead|tbody|tfoot|h[1-6]|blockquote|strong|em|[abisu]|su[bp]|code|html|body"
    r"|img|span|bbox|ul|li|div|iframe|footer)>"
)
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


def damaged(key: str, problem: str) -> ModelError:
    return ModelError(f"tokenizer.ggml.{key} {problem}. The file is damaged: download or convert it again.")


class Vocabulary:
    def __init__(self, metadata: Mapping[str, Any]) -> None:
        prefix = "tokenizer.ggml."
        self._keys = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
        self.family = family = find_family(self._scalar("model", str), self._scalar("pre", str))
        self.tokens = self._strings("tokens")
        if not self.tokens:
            raise damaged("tokens", "is empty")
        self.types = self._per_token("token_type", "iu", NORMAL).astype(np.int64)  # a copy, corrected below
        self.scores = self._per_token("scores", "iuf", 0) if family is SENTENCEPIECE else None
        self.merges = [] if family is SENTENCEPIECE else self._strings("merges")
        self.space_prefix = family is SENTENCEPIECE and self._flag("add_space_prefix", True)
        self.nfc = self._flag("normalizer.nfc", family.nfc)
        for key in ("normalizer.lowercase", "normalizer.strip_accents"):
            if self._flag(key, False):
                raise ModelError(f"tokenizer.ggml.{key} is true, and dotspec does not apply that normalizer.")

        special_texts = {*END_TEXTS, *family.end_texts, *family.markers, *HARMONY_END_TEXTS, *HARMONY_MARKERS}
        wanted = {*special_texts, *CONTROL_END_TEXTS}
        named = {text: token for token, text in enumerate(self.tokens) if text in wanted}
        self._correct_types([token for text, token in named.items() if text in special_texts])

        user_defined = self.of_type(USER_DEFINED) if family is SENTENCEPIECE and "<start_of_turn>" in named else []
        self.unbreakable = [token for token in user_defined if _UNBREAKABLE.fullmatch(self.tokens[token])]
        self.types[self.unbreakable] = NORMAL
        # Phi-3's tokenizer drops the whitespace after a marker, and its template has a newline there.
        self.strips_after_markers = family is SENTENCEPIECE and metadata.get("general.architecture") == "phi3"

        wants_bos = family is GEMMA4 or self._flag("add_bos_token", family.add_bos)  # early Gemma 4 files say false
        bos = self._token("bos_token_id", needed=wants_bos and "<bos>" not in named)
        self.bos = named.get("<bos>") if bos is None else bos
        self.add_bos = wants_bos and self.bos is not None
        self.eos = self._token("eos_token_id", needed=True)
        self.end_tokens = self._end_tokens(named)
        self.suppressed = tuple(self._in_range("suppress_tokens", t) for t in self._numbers("suppress_tokens", "iu"))

    def piece(self, token: int) -> bytes:
        """The bytes that a token adds to running text."""
        text = self.tokens[token]
        kind = self.types.item(token)
        if kind == UNUSED:
            return b""
        if kind in (CONTROL, USER_DEFINED):
            return text.encode(errors="replace")
        if self.family.scheme == "bytes":
            try:
                return text.translate(_MOVED).encode("latin-1")
            except UnicodeEncodeError:  # an added token, stored as plain text
                return text.encode(errors="replace")
        if byte := _BYTE_TOKEN.fullmatch(text):
            return bytes.fromhex(byte[1])
        return text.replace(SPACE, " ").encode(errors="replace")

    def of_type(self, *kinds: int) -> list[int]:
        return np.flatnonzero(np.isin(self.types, kinds)).tolist()

    def _end_tokens(self, named: dict[str, int]) -> frozenset[int]:
        """Those that the keys name, and those that are known by their text."""
        ends = {self._token(f"{role}_token_id") for role in ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")}
        ends.update(self._numbers("eos_token_ids", "iu").tolist())  # Ollama's key, which `convert` writes too
        ends.update(map(named.get, END_TEXTS + self.family.end_texts))
        ends.update(named[text] for text in CONTROL_END_TEXTS if text in named and self.types[named[text]] == CONTROL)
        if named.get("</s>") == 2:  # its place in Llama 2 and Mistral, whatever type a fine-tune gives it
            ends.add(2)
        if all(text in named for text in HARMONY_END_TEXTS):
            ends.update(map(named.get, HARMONY_END_TEXTS))
            ends.discard(named.get("<|end|>"))
        return frozenset(token for token in ends if token is not None and 0 <= token < len(self.tokens))

    def _correct_types(self, special: list[int]) -> None:
        """Converters disagree on types: padding comes as unknown or user-defined, and markers as normal tokens."""
        for token in self.of_type(UNKNOWN, CONTROL, USER_DEFINED):
            if self.tokens[token] in ("", f"[PAD{token}]"):
                self.types[token] = UNUSED
            elif self.types[token] == UNKNOWN:
                self.types[token] = CONTROL
        for token in special:
            if self.types[token] != USER_DEFINED:
                self.types[token] = CONTROL

    def _scalar(self, key: str, kind: type) -> Any:
        value = self._keys.get(key)
        if isinstance(value, np.generic):
            value = value.item()
        if value is not None and not isinstance(value, kind):
            raise damaged(key, f"should be of type {kind.__name__}, not {type(value).__name__}")
        return value

    def _flag(self, key: str, default: bool) -> bool:
        value = self._scalar(key, int)
        return default if value is None else bool(value)

    def _token(self, key: str, needed: bool = False) -> int | None:
        """Converters write -1 for "none", and copy ids from configurations whose tokenizer has no such token."""
        value = self._scalar(key, int)
        if value in (None, -1, 2**32 - 1) or not (needed or 0 <= value < len(self.tokens)):
            return None
        return self._in_range(key, value)

    def _in_range(self, key: str, token: int) -> int:
        if not 0 <= token < len(self.tokens):
            raise damaged(key, f"names token {token}, but the vocabulary has {len(self.tokens)} tokens")
        return int(token)

    def _strings(self, key: str) -> list[str]:
        if key not in self._keys:
            raise damaged(key, "is missing")
        value = self._keys[key]
        if isinstance(value, np.ndarray) and value.size == 0:  # an empty array may carry any element type
            return []
        if not isinstance(value, list) or not set(map(type, value)) <= {str}:
            raise damaged(key, "should be an array of strings")
        return value

    def _numbers(self, key: str, kinds: str) -> np.ndarray:
        try:
            value = np.asarray(self._keys.get(key, ()))
        except ValueError:  # ragged
            raise damaged(key, "should be a flat array") from None
        if value.ndim != 1 or (value.size and value.dtype.kind not in kinds):
            raise damaged(key, f"should be an array of {'numbers' if 'f' in kinds else 'integers'}")
        return value

    def _per_token(self, key: str, kinds: str, default: int) -> np.ndarray:
        value = self._numbers(key, kinds) if key in self._keys else np.full(len(self.tokens), default)
        if len(value) != len(self.tokens):
            raise damaged(key, f"has {len(value)} entries for {len(self.tokens)} tokens")
        return value
