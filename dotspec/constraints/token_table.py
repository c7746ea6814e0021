"""One tokenizer's tokens, as llguidance's tries and as the few lists that the thinking markers need."""

import weakref
from functools import cache, cached_property
from itertools import takewhile
from typing import Any

import numpy as np

from dotspec.chat.scanner import WHITESPACE
from dotspec.constraints.grammars import import_llguidance
from dotspec.tokenizer import Tokenizer

BLANK_BYTES = WHITESPACE.encode()


def token_table(tokenizer: Tokenizer) -> "TokenTable":
    if tokenizer not in _TABLES:
        _TABLES[tokenizer] = TokenTable(tokenizer)
    return _TABLES[tokenizer]


class TokenTable:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = weakref.proxy(tokenizer)  # a strong reference would keep its entry in _TABLES for ever
        self._pieces = pieces = [tokenizer.piece(token) for token in range(len(tokenizer))]
        self.blank_first = [token for token, piece in enumerate(pieces) if piece and piece[0] in BLANK_BYTES]
        self._blanks = [token for token in self.blank_first if not pieces[token].strip(BLANK_BYTES)]
        self.first_bytes = cache(self._first_bytes)
        self.spelling = cache(self._spelling)
        self.completing = cache(self._completing)
        self.overshooting = cache(self._overshooting)

    @cached_property
    def for_answers(self) -> Any:
        """A trie in which special tokens match no text."""
        return self._trie(self._tokenizer.special_ids | self._tokenizer.end_tokens)

    @cached_property
    def for_calls(self) -> Any:
        """One in which they match their own, since a call's markers may or may not be special."""
        return self._trie(self._tokenizer.end_tokens)

    def blanks(self, room: int) -> list[int]:
        return [token for token in self._blanks if len(self._pieces[token]) <= room]

    def _trie(self, special: frozenset[int]) -> Any:
        llguidance = import_llguidance()
        return llguidance.LLTokenizer(llguidance.TokenizerWrapper(_Adapter(self._tokenizer, self._pieces, special)))

    def _first_bytes(self, vocab_size: int) -> np.ndarray:
        """Each token's, or 0 for a token without text."""
        first = np.zeros(vocab_size, np.uint8)
        first[: len(self._pieces)] = [piece[0] if piece else 0 for piece in self._pieces[:vocab_size]]
        return first

    def _spelling(self, rest: bytes) -> list[int]:
        """The tokens that go on with the rest of a marker, or complete it and add only whitespace."""
        return [
            token
            for token, piece in enumerate(self._pieces)
            if piece and (rest.startswith(piece) or piece.rstrip(BLANK_BYTES) == rest)
        ]

    def _completing(self, seen: bytes, marker: bytes) -> list[int]:
        """The tokens that complete a marker after `seen`."""
        return [token for token, piece in enumerate(self._pieces) if marker in seen + piece]

    def _overshooting(self, seen: bytes, marker: bytes, trim: bool) -> list[int]:
        """Those of them that add text which would be part of the answer."""
        ignored = BLANK_BYTES if trim else b""
        tokens = self.completing(seen, marker)
        return [token for token in tokens if (seen + self._pieces[token]).partition(marker)[2].strip(ignored)]


_TABLES: "weakref.WeakKeyDictionary[Tokenizer, TokenTable]" = weakref.WeakKeyDictionary()


class _Adapter:
    """What llguidance asks of a tokenizer. It wants one end token and models have none or many, so it gets a dummy."""

    def __init__(self, tokenizer: Tokenizer, pieces: list[bytes], special: frozenset[int]) -> None:
        self._tokenizer = tokenizer
        self.tokens = [*pieces, b"<end of grammar>"]
        self._byte_tokens = {piece[0]: token for token, piece in enumerate(pieces) if len(piece) == 1}
        self.bos_token_id = None
        self.eos_token_id = len(pieces)
        self.special_token_ids = [*special, self.eos_token_id]

    def __call__(self, text: bytes) -> list[int]:
        """The tokens for text that the grammar forces. They must spell it exactly, and "▁" may encode as a space."""
        tokens = self._tokenizer.encode_ordinary(text.decode())
        if b"".join(self.tokens[token] for token in tokens) == text:
            return tokens
        return [self._byte_tokens[byte] for byte in takewhile(self._byte_tokens.__contains__, text)]
