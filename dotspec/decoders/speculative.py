"""The two decoders. Each has one main drafter, or none, and may let the free drafters join in."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from dotspec.chat import ReplyForm
from dotspec.decoders.interfaces import Draft, SpeculativeResult, Turn
from dotspec.decoders.prompts import first_tokens, read_prompts
from dotspec.decoders.sequence import Sequence
from dotspec.decoders.verify import catch_up, draft, run_round
from dotspec.drafters.base import Drafter
from dotspec.drafters.model import ModelDrafter
from dotspec.drafters.mtp import HeadDrafter
from dotspec.drafters.planner import Plan, Planner
from dotspec.errors import RequestError
from dotspec.models import CHUNK, Model
from dotspec.options import Depth, Options


class _Decoder:
    """What the two share, which is mostly the means to drive one sequence by hand."""

    def __init__(self, model: Model, drafter: Drafter | None, planner: Planner | None) -> None:
        self.model, self.drafter, self.planner = model, drafter, planner or Planner()

    def propose(self, plans: list[Plan], batch: int) -> None:
        self.planner.fill(plans, batch)

    def start(self, prompt: list[int], **options: Any) -> Sequence:
        drafters = [self.drafter] if self.drafter else []
        sequence = Sequence(self.model, self.model.check_tokens(prompt), self._options(options), ReplyForm(), drafters)
        while not sequence.finished and (unread := len(sequence.tokens) - sequence.state.length):
            read_prompts(self.model, [self._turn(sequence, 0)], [min(unread, CHUNK)])
        if not sequence.finished:
            first_tokens(self.model, [sequence])
        sequence.raise_error()
        return sequence

    def draft_and_verify(self, sequence: Sequence, draft_tokens: Depth | None = None) -> SpeculativeResult:
        (result,) = run_round(self.model, [self._checked_turn(sequence, draft_tokens)])
        sequence.raise_error()
        return result

    def draft(self, sequences: list[Sequence], depths: list[Depth]) -> list[Draft]:
        """The guesses that the next round would verify. The target is not touched."""
        lists = isinstance(sequences, list | tuple) and isinstance(depths, list | tuple)
        if not lists or not len(depths) == len(sequences) == len(set(map(id, sequences))):
            raise RequestError("draft takes a list of different sequences, and a list with a depth for each.")
        turns = [self._checked_turn(sequence, depth) for sequence, depth in zip(sequences, depths, strict=True)]
        catch_up(turns)
        drafts = draft(turns)
        for sequence in sequences:
            sequence.raise_error()
        return drafts

    def _options(self, given: dict[str, Any]) -> Options:
        return Options.parse(given, self.model.vocab_size)

    def _turn(self, sequence: Sequence, depth: Depth) -> Turn:
        return Turn(self, sequence, depth)  # type: ignore[arg-type]

    def _checked_turn(self, sequence: Sequence, depth: Depth | None) -> Turn:
        if not isinstance(sequence, Sequence) or sequence.drafter is not self.drafter:
            raise RequestError("This sequence belongs to another decoder. Start a new one.")
        sequence.require_between_rounds()
        options = sequence.options if depth is None else Options.parse({"draft_tokens": depth}, 0)
        return self._turn(sequence, options.draft_tokens)


class SpeculativeDecoder(_Decoder):
    """Its drafter is a second model, or any other that needs only tokens. With neither, this is plain decoding."""

    def __init__(
        self, model: Model, draft_model: Model | None, *, drafter: Drafter | None = None, planner: Planner | None = None
    ) -> None:
        super().__init__(model, ModelDrafter(draft_model, model) if draft_model else drafter, planner)
        self.draft_model = draft_model

    def catch_up(self, states: dict[Drafter, Any], tokens: list[int]) -> None:
        for drafter, state in states.items():
            drafter.catch_up(state, tokens)


class MtpSpeculativeDecoder(_Decoder):
    """Its drafter is the model's head, or another that feeds on hidden states."""

    def __init__(
        self, model: Model, catchup: str = "fused", *, drafter: Drafter | None = None, planner: Planner | None = None
    ) -> None:
        """With `catchup="separate"` the trunk reads the newest token in a pass of its own, before each draft."""
        self.catchup = Options.parse({"catchup": catchup}, 0).catchup
        super().__init__(model, drafter or HeadDrafter(model.require_head()), planner)

    def catch_up(self, states: dict[Drafter, Any], tokens: list[int], hidden: np.ndarray) -> None:
        for drafter, state in states.items():
            drafter.observe(state, hidden)
            drafter.catch_up(state, tokens)

    def _options(self, given: dict[str, Any]) -> Options:
        options = super()._options(given)
        return options if given.get("catchup") else replace(options, catchup=self.catchup)
