"""The two interfaces of speculation.

They are siblings, because the drafters differ in kind. A separate drafter is given tokens and nothing else. An MTP
head is part of the target: it takes the trunk's hidden states, and has to be given those too.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import numpy as np

from dotspec.decoders.sequence import Sequence
from dotspec.drafters.draft import Draft, RoundRecord
from dotspec.models import Model
from dotspec.options import Depth


@dataclass(frozen=True)
class SpeculativeResult:
    """One round of one sequence."""

    tokens: list[int]  # the accepted drafts, then the target's own token unless a draft ended the reply
    accepted: int
    drafted: int
    draft_seconds: float
    verify_seconds: float


class IDecoder(Protocol):
    model: Model

    def prefill(self, counts: dict[Sequence, int]) -> dict[Sequence, np.ndarray]:
        """Feed the trunk the next so many tokens of each prompt."""

    def begin_replies(self, sequences: list[Sequence]) -> None:
        """Pick each reply's first token."""

    def step(self, depths: dict[Sequence, Depth]) -> dict[Sequence, RoundRecord]:
        """One round for each sequence. They share its passes."""

    def propose(self, depths: dict[Sequence, Depth]) -> dict[Sequence, Draft]:
        """The first step of a round: each sequence's guesses."""

    def catch_up(self, kept: dict[Sequence, np.ndarray]) -> None:
        """The last step of a round or a prefill, given the hidden states of the rows that the trunk has just kept."""

    def start(self, prompt: list[int], **options: Any) -> Any:
        """By hand: prefill a prompt and pick the first token. Returns the sequence."""

    def draft_and_verify(self, sequence: Any, draft_tokens: Depth | None = None) -> SpeculativeResult:
        """By hand: one round. The depth defaults to the sequence's option."""


@runtime_checkable
class ISpeculativeDecoder(IDecoder, Protocol):
    """Speculation with a drafter that stands apart from the target. It is told `catch_up(states, tokens)`."""

    draft_model: Model | None


@runtime_checkable
class IMtpSpeculativeDecoder(IDecoder, Protocol):
    """Speculation with the model's own head. It is told `catch_up(states, tokens, hidden)`."""

    catchup: str  # "fused" or "separate"
