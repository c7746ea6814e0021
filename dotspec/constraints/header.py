"""An answer that follows a fixed header, as Harmony's does."""

from typing import Any

import numpy as np

from dotspec.tokenizer import Tokenizer


class HeaderMatcher:
    """Allows only the tokens of the header, and then is the llguidance matcher that it was given."""

    def __init__(self, matcher: Any, header: list[int], tokenizer: Tokenizer) -> None:
        self._matcher = matcher
        self._header = header  # what is left of it
        self._tokenizer = tokenizer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._matcher, name)

    def deep_copy(self) -> "HeaderMatcher":
        return HeaderMatcher(self._matcher.deep_copy(), self._header, self._tokenizer)

    def compute_bitmask(self) -> bytes:
        if not self._header:
            return self._matcher.compute_bitmask()
        return np.packbits(np.arange(len(self._tokenizer)) == self._header[0], bitorder="little").tobytes()

    def compute_ff_tokens(self) -> list[int]:
        return self._header or self._matcher.compute_ff_tokens()

    def try_consume_tokens(self, tokens: list[int]) -> int:
        if not self._header:
            return self._matcher.try_consume_tokens(tokens)
        if tokens != self._header[: len(tokens)]:
            return 0
        self._header = self._header[len(tokens) :]
        return len(tokens)

    def is_accepting(self) -> bool:
        return not self._header and self._matcher.is_accepting()

    def is_stopped(self) -> bool:
        return not self._header and self._matcher.is_stopped()
