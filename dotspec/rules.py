"""All that the core knows of text: what may come next, and who hears each token.

A sequence is handed both and builds neither. Grammars (constraints/) and the reply parser (chat/) live behind them.
"""

from __future__ import annotations

from typing import NamedTuple, Protocol

import numpy as np

from dotspec.results import Completion, Stats


class TokenMask(Protocol):
    def allowed(self) -> np.ndarray | None:
        """For each token, whether it may come next. None allows all."""

    def forced(self) -> list[int]:
        """The next tokens, as far as there is no choice of text."""

    def advance(self, token: int) -> None: ...

    def fork(self) -> TokenMask:
        """An independent copy, to advance along a draft."""

    @property
    def finished(self) -> bool:
        """Nothing but an end token can follow."""


class Listener(Protocol):
    def add(self, token: int) -> bool:
        """Hear the next token. True ends the reply, as a stop string does."""

    def finish(self, cut: bool) -> None:
        """No more tokens will come. `cut` says that a limit ended the reply."""

    def completion(self, tokens: list[int], finish_reason: str, stats: Stats) -> Completion:
        """The reply with the text that it has heard."""

    def checked(self, completion: Completion) -> Completion:
        """The same, unless it is finished and breaks its schema. This may be slow, so no round calls it."""


class Rules(NamedTuple):
    mask: TokenMask | None
    listener: Listener
