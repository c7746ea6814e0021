"""The tokenizer that the rest of dotspec sees.

Encoding first cuts the text at its special tokens, then hands each stretch between them to the family's encoder.
Decoding joins the tokens' bytes. The encoder is the costly part, and is built when text is first encoded.
"""

import operator
import re
import secrets
import string
from collections.abc import Callable, Iterable, Mapping
from functools import cache, cached_property
from itertools import groupby
from typing import Any

from tokenizers.normalizers import NFC

from dotspec.errors import ContextError, ModelError, RequestError
from dotspec.tokenizer.encoders import Encoder, build_encoder
from dotspec.tokenizer.vocabulary import CONTROL, UNUSED, USER_DEFINED, Vocabulary

# Put after a character, this keeps any special token from matching across it, and is then taken out. Digits pass
# unchanged through whatever a chat template does to text, and no text holds these by chance.
SHIELD = f"{secrets.randbelow(10**20):020}"
_SLICE = 1 << 14  # characters that are counted at a time
_SLACK = 64  # tokens that cutting a text in two may add


class Tokenizer:
    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self._vocabulary = vocabulary = Vocabulary(metadata)
        self.bos: int | None = vocabulary.bos
        self.eos: int | None = vocabulary.eos  # the one that templates print; any of end_tokens ends a reply
        self.add_bos: bool = vocabulary.add_bos
        self.end_tokens: frozenset[int] = vocabulary.end_tokens
        self.suppressed: tuple[int, ...] = vocabulary.suppressed  # never to be sampled
        self.special_ids = frozenset(vocabulary.of_type(CONTROL, USER_DEFINED))
        self.specials = {vocabulary.tokens[token]: token for token in sorted(self.special_ids)}  # by their text

    def __len__(self) -> int:
        return len(self._vocabulary.tokens)

    def encode(self, text: str, *, special: bool = True, limit: int | None = None) -> list[int]:
        """Token ids, with no BOS. `special=False` reads control tokens as text; user-defined ones always match."""
        text = self.join([text], limit)
        return self._encode(text, self._any_special if special else self._user_defined, self.encode_ordinary)

    def encode_ordinary(self, text: str) -> list[int]:
        """Token ids of a stretch of running text: no special token is matched, and no byte is added or changed."""
        return self._encoder(text)

    def encode_running(self, text: str) -> list[int]:
        """The same, but special tokens are matched."""
        parts = self._any_special.split(text)
        return [t for i, part in enumerate(parts) for t in ([self.specials[part]] if i % 2 else self._encoder(part))]

    def prompt(self, text: str, limit: int | None = None) -> list[int]:
        """Token ids that start with exactly one BOS if the model wants one, whether or not the text spells it."""
        return self.prompts([self.join([text], limit)])[0]

    def prompts(self, texts: Iterable[str]) -> list[list[int]]:
        """`prompt` of each text. A stretch that recurs, as in variants of one conversation, is encoded once."""
        encoder = cache(self.encode_ordinary)
        return [self._with_bos(self._encode(text, self._any_special, encoder)) for text in texts]

    def join(self, parts: Iterable[str], limit: int | None) -> str:
        """The parts as one text. Raises ContextError, and reads no further, once that surely passes `limit` tokens.

        Encoding takes a hundred times a text's size in memory, so a long one is first counted in slices.
        """
        counted: list[str] = []
        waiting: list[str] = []
        length = 0  # of the waiting parts, in characters
        tokens = 0  # a lower bound for the counted parts
        for part in parts:
            if not isinstance(part, str):
                raise RequestError(f"Text must be a string, not {type(part).__name__}.")
            waiting.append(part)
            length += len(part)
            if limit is not None and length > max(_SLICE, limit - tokens):
                counted.append(text := "".join(waiting))
                waiting = []
                length = 0
                for at in range(0, len(text), _SLICE):
                    tokens += len(self.encode(text[at : at + _SLICE])) - _SLACK
                    if tokens > limit:
                        raise ContextError(
                            f"The prompt has more than {limit:,} tokens, which is all that the context or the limit on "
                            "prompts has room for. Shorten it."
                        )
        return "".join(counted + waiting)

    def shield(self, is_marker: Callable[[str], bool]) -> Callable[[str], str]:
        """A function that makes control tokens in a text encode as plain text, and the user-defined ones so chosen."""
        control = set(self._vocabulary.of_type(CONTROL))
        markers = {text for text, token in self.specials.items() if token in control or is_marker(text)}
        start = re.compile(f"(?={_branches(sorted(markers))})(?s:.)")
        beginnings = {marker[:end] for marker in markers for end in range(1, len(marker))}
        longest = max(map(len, beginnings), default=0)
        initials = {marker[0] for marker in markers}

        def shielded(text: str) -> str:
            if not any(initial in text for initial in initials):
                return text
            text = start.sub(rf"\g<0>{SHIELD}", text)
            end = len(text.rstrip())  # whatever comes after the text could complete a marker
            for at in reversed(range(max(0, end - longest), end)):
                if text[at:end] in beginnings:
                    text = text[: at + 1] + SHIELD + text[at + 1 :]
            return text

        return shielded

    def decode(self, ids: Iterable[int]) -> str:
        """The text of the ids, special tokens included. Bytes that are not UTF-8 become U+FFFD."""
        try:
            tokens = [operator.index(token) for token in ids]
        except TypeError:
            raise RequestError("Token ids must be a list of integers.") from None
        pieces = []
        starts_stretch = True
        for token in tokens:
            if not 0 <= token < len(self):
                raise RequestError(f"Token id {token} is out of range: the vocabulary has {len(self)} tokens.")
            piece = self._vocabulary.piece(token)
            pieces.append(piece.removeprefix(b" ") if starts_stretch and self._vocabulary.space_prefix else piece)
            starts_stretch = token in self.special_ids
        return b"".join(pieces).decode(errors="replace")

    def piece(self, token: int) -> bytes:
        """The token's bytes inside running text. Padding has none, nor have the output rows past the vocabulary."""
        if token < 0:
            raise RequestError(f"Token id {token} is negative.")
        return self._vocabulary.piece(token) if token < len(self) else b""

    def check_drafter(self, other: "Tokenizer") -> None:
        """Raise ModelError unless each id means the same to a draft model with the `other` tokenizer."""
        if self._vocabulary.tokens == other._vocabulary.tokens:
            return
        size = max(len(self), len(other))
        for token, texts in enumerate(zip(self._texts(size), other._texts(size), strict=True)):
            if texts[0] != texts[1]:
                ours, theirs = ("unused" if text is None else repr(text) for text in texts)
                raise ModelError(
                    f"The draft model has a different vocabulary: token {token} is {ours} in the model and {theirs} "
                    "in the drafter. Choose a drafter from the same family."
                )

    def _texts(self, size: int) -> list[str | None]:
        """The text of the first `size` ids, with None for padding."""
        texts: list[str | None] = [*self._vocabulary.tokens, *[None] * (size - len(self))]
        for token in self._vocabulary.of_type(UNUSED):
            texts[token] = None
        return texts

    def _encode(self, text: str, specials: re.Pattern[str], encoder: Encoder) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(f"The text is not valid Unicode: {text[error.start]!r} is a lone surrogate.") from None
        tokens: list[int] = []
        parts = specials.split(text)  # ordinary text at even places, special tokens at odd ones
        for i in range(1, len(parts), 2) if self._vocabulary.strips_after_markers else ():
            if parts[i] not in ("<s>", "<unk>", "<|endoftext|>"):
                parts[i + 1] = parts[i + 1].lstrip(string.whitespace)
        for i, part in enumerate(parts):
            if i % 2:
                tokens.append(self.specials[part])
            elif part:
                ids = encoder(self._normalized(part.replace(SHIELD, "")))
                tokens += self._unmerged(ids) if SHIELD in part else ids
        return tokens

    def _normalized(self, text: str) -> str:
        """A stretch between special tokens, as the model's own tokenizer prepares it."""
        if self._vocabulary.nfc and not text.isascii():
            text = NFC().normalize_str(text)
        return " " + text if self._vocabulary.space_prefix else text

    def _unmerged(self, ids: list[int]) -> Iterable[int]:
        """In some vocabularies the merges can put a special token together again."""
        for token in ids:
            characters = self._vocabulary.tokens[token] if token in self.special_ids else ""
            yield from [t for character in characters for t in self.encode_ordinary(character)] or [token]

    def _with_bos(self, tokens: list[int]) -> list[int]:
        if not self.add_bos or self.bos is None:
            return tokens
        start = next((i for i, token in enumerate(tokens) if token != self.bos), len(tokens))
        return [self.bos, *tokens[start:]]

    @cached_property
    def _encoder(self) -> Encoder:
        return build_encoder(self._vocabulary)

    @cached_property
    def _any_special(self) -> re.Pattern[str]:
        return _any_of(self.specials)

    @cached_property
    def _user_defined(self) -> re.Pattern[str]:
        return _any_of(self._vocabulary.tokens[token] for token in self._vocabulary.of_type(USER_DEFINED))


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """A pattern that captures the longest of the texts, and never matches if there are none."""
    return re.compile(f"({_branches(sorted(texts))})(?!{SHIELD})")


def _branches(texts: list[str], depth: int = 16) -> str:
    """Sorted texts as a tree of alternatives, so that a thousand of them cost a search little more than one."""
    if len(texts) < 2 or not depth:
        return "|".join(map(re.escape, reversed(texts))) if texts else "(?!)"
    groups = [(first, [text[1:] for text in group]) for first, group in groupby(texts, lambda text: text[:1])]
    return "|".join(f"{re.escape(first)}(?:{_branches(rests, depth - 1)})" for first, rests in reversed(groups))
