"""Rounds by hand: a thin layer above the round, for a caller who drives one sequence on their own thread.

It checks what the caller passes, and then calls what the scheduler calls. verify.py has the single steps.
"""

from __future__ import annotations

from collections.abc import Mapping
from time import perf_counter
from typing import Any

from dotspec.decoders.interfaces import IDecoder, SpeculativeResult
from dotspec.decoders.sequence import Sequence, check_prompt_length
from dotspec.drafters.base import Drafter
from dotspec.drafters.draft import Draft, RoundRecord
from dotspec.errors import RequestError
from dotspec.models import CHUNK
from dotspec.options import Depth, Options
from dotspec.results import Completion, Stats


class ManualSequence(Sequence):
    def __init__(self, decoder: ByHand, prompt: list[int], options: Options, drafters: list[Drafter]) -> None:
        states = {drafter: drafter.create_state(prompt, options) for drafter in drafters}
        super().__init__(decoder.model, prompt, options, decoder.model.rules_for(options), states)
        self.decoder = decoder
        self.open_round: RoundRecord | None = None  # from `verify` until `commit`

    @property
    def stats(self) -> Stats:
        return self.log.stats

    def completion(self) -> Completion:
        return self.listener.checked(super().completion())

    def require_between_rounds(self) -> None:
        if self.finished:
            raise RequestError("This sequence has finished. Start a new one.")
        if self.open_round or self.state.length != len(self.tokens) - 1:
            raise RequestError("This sequence is in the middle of a round. Accept and commit its verified draft first.")

    def raise_error(self) -> None:
        if self.error:
            raise self.error


class ManualDraft(list[int]):
    """One sequence's guesses, which the caller may edit before they are verified."""

    def __init__(self, sequence: ManualSequence, proposed: Draft, seconds: float) -> None:
        super().__init__(proposed.tokens)
        self.sequence = sequence
        self.proposed = proposed
        self.seconds = seconds


class ByHand(IDecoder):
    drafter: Drafter | None
    default_options: Mapping[str, Any] = {}

    def start(self, prompt: list[int], **options: Any) -> ManualSequence:
        given = {name: value for name, value in options.items() if value is not None}
        parsed = Options.parse({**self.default_options, **given}, self.model.vocab_size)
        tokens = self.model.check_tokens(prompt)
        check_prompt_length(len(tokens), self.model.context, parsed.max_prompt_tokens)
        sequence = ManualSequence(self, tokens, parsed, [self.drafter] if self.drafter else [])
        while sequence.unfed and not sequence.finished:
            self.prefill({sequence: min(len(sequence.unfed), CHUNK)})
        if not sequence.finished:
            self.begin_replies([sequence])
        sequence.raise_error()
        return sequence

    def draft_and_verify(self, sequence: ManualSequence, draft_tokens: Depth | None = None) -> SpeculativeResult:
        records = self.step({sequence: self._checked_depth(sequence, draft_tokens)})
        sequence.raise_error()
        record = records[sequence]
        drafted = len(record.draft.chosen)
        return SpeculativeResult(record.emitted, record.accepted, drafted, record.draft_seconds, record.verify_seconds)

    def draft(self, sequences: list[ManualSequence], depths: list[Depth]) -> list[ManualDraft]:
        """The guesses that the next round would verify. The target is not touched."""
        are_lists = isinstance(sequences, list | tuple) and isinstance(depths, list | tuple)
        if not are_lists or not len(depths) == len(sequences) == len(set(map(id, sequences))):
            raise RequestError("draft takes a list of different sequences, and a list with a depth for each.")
        checked = list(map(self._checked_depth, sequences, depths))
        started = perf_counter()
        drafts = self.propose(dict(zip(sequences, checked, strict=True)))
        for sequence in sequences:
            sequence.raise_error()
        return [ManualDraft(sequence, drafts[sequence], perf_counter() - started) for sequence in sequences]

    def _checked_depth(self, sequence: ManualSequence, depth: Depth | None) -> Depth:
        if not isinstance(sequence, ManualSequence) or sequence.drafter is not self.drafter:
            raise RequestError("This sequence belongs to another decoder. Start a new one.")
        sequence.require_between_rounds()
        options = sequence.options if depth is None else Options.parse({"draft_tokens": depth}, 0)
        return options.draft_tokens
