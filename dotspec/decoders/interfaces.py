"""The two faces of speculation, through which every round runs.

They are siblings, because the drafters differ in kind. A separate drafter is given tokens and nothing else. An MTP
head is part of the target: it feeds on the trunk's hidden states, and has to be given those too.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from dotspec.decoders.sequence import Sequence
from dotspec.drafters.base import Drafter
from dotspec.drafters.planner import Plan, Planner
from dotspec.models import Model
from dotspec.options import Depth

if TYPE_CHECKING:
    from typing_extensions import TypeIs


class Draft(list[int]):
    """The tokens that one sequence has guessed in one round."""

    def __init__(self, sequence: Sequence, plan: Plan) -> None:
        super().__init__(candidate.token for candidate in plan.chosen)
        self.sequence, self.plan = sequence, plan
        self.draft_seconds = self.verify_seconds = 0.0


@dataclass(frozen=True)
class SpeculativeResult:
    """One round of one sequence."""

    tokens: list[int]  # the accepted drafts, then the target's own token unless a draft ended the reply
    accepted: int
    drafted: int
    draft_seconds: float
    verify_seconds: float


class _Decoder(Protocol):
    model: Model
    planner: Planner

    def start(self, prompt: list[int], **options: Any) -> Sequence:
        """Read the prompt, and pick the first token."""

    def draft_and_verify(self, sequence: Sequence, draft_tokens: Depth | None = None) -> SpeculativeResult:
        """Extend the sequence by one round. The depth defaults to the sequence's option."""

    def propose(self, plans: list[Plan], batch: int) -> None:
        """Fill in the drafts of its own sequences, out of `batch` that will share the pass."""


@runtime_checkable
class ISpeculativeDecoder(_Decoder, Protocol):
    """Speculation with drafters that stand apart from the target, such as a second model."""

    draft_model: Model | None

    def catch_up(self, states: dict[Drafter, Any], tokens: list[int]) -> None:
        """Tell a sequence's drafters the text that the trunk has kept."""


@runtime_checkable
class IMtpSpeculativeDecoder(_Decoder, Protocol):
    """Speculation with the model's own head."""

    catchup: str  # "fused" or "separate"

    def catch_up(self, states: dict[Drafter, Any], tokens: list[int], hidden: np.ndarray) -> None:
        """The same, with the trunk's hidden states for the tokens that are new."""


def feeds_on_states(decoder: ISpeculativeDecoder | IMtpSpeculativeDecoder) -> TypeIs[IMtpSpeculativeDecoder]:
    return hasattr(decoder, "catchup")  # what `isinstance` would say, which is slow for a protocol


class Turn(NamedTuple):
    """One sequence's part in a pass."""

    decoder: ISpeculativeDecoder | IMtpSpeculativeDecoder
    sequence: Sequence
    depth: Depth
