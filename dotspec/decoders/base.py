"""The decoder that drafts nothing. The others add a drafter to it by overriding the steps below."""

from __future__ import annotations

from typing import Any

import numpy as np

from dotspec.decoders.depth import DepthPolicy
from dotspec.decoders.draft import Draft
from dotspec.decoders.interfaces import SpeculativeResult
from dotspec.decoders.sequence import Sequence
from dotspec.decoders.verify import first_tokens, read_prompts, run_round
from dotspec.errors import RequestError
from dotspec.models import CHUNK, Model
from dotspec.nn.output import Output, ShortList
from dotspec.options import Depth, Options


class Decoder:
    mode = "plain"
    needs_every_row = False  # whether it must see the whole prompt's hidden states, so cannot start from a snapshot

    def __init__(self, model: Model) -> None:
        self.model = model
        self.policy = DepthPolicy()
        self.output: Output | None = None  # what scores the drafter's guesses

    # Driving it by hand.

    def start(self, prompt: list[int], **options: Any) -> Sequence:
        sequence = Sequence(self, self.model.check_tokens(prompt), Options.parse(options, self.model.vocab_size))
        while not sequence.finished and (unread := len(sequence.tokens) - sequence.state.length):
            read_prompts(self.model, [sequence], [min(unread, CHUNK)])
        if not sequence.finished:
            first_tokens(self.model, [sequence])
        if sequence.error:
            raise sequence.error
        return sequence

    def draft_and_verify(self, sequence: Sequence, draft_tokens: Depth | None = None) -> SpeculativeResult:
        (result,) = run_round(self.model, [sequence], [self._depth(sequence, draft_tokens)])
        if sequence.error:
            raise sequence.error
        return result

    def draft(self, sequences: list[Sequence], depths: list[Depth]) -> list[Draft]:
        """The guesses that the next round would verify. The target is not touched."""
        drafts = [Draft(s, self._depth(s, depth), self.policy) for s, depth in zip(sequences, depths, strict=True)]
        self.propose(drafts)
        return drafts

    def _depth(self, sequence: Sequence, depth: Depth | None) -> Depth:
        if sequence.decoder is not self or sequence.finished:
            raise RequestError("This sequence has finished, or belongs to another decoder. Start a new one.")
        if depth is None:
            return sequence.options.draft_tokens
        return Options.parse({"draft_tokens": depth}, 0).draft_tokens

    # The drafter's steps.

    def create_state(self) -> Any:
        """The drafter's state for a new sequence. Like a `State`, it has `copy`, `can_rewind` and `arrays`."""

    def observe(self, sequence: Sequence, hidden: np.ndarray) -> None:
        """The trunk has kept more rows, and these are their hidden states. This must be cheap."""

    def refresh(self, sequences: list[Sequence]) -> None:
        """Bring the drafter's state up to what the trunk has kept."""

    def propose(self, drafts: list[Draft]) -> None:
        """Fill the drafts."""

    def short_list(self, sequence: Sequence) -> ShortList | None:
        if self.output is None or sequence.options.draft_vocab == "full":
            return None
        matrix = self.output.matrix
        size = min(matrix.rows, self.model.vocab_size)
        return ShortList(size, matrix.size / self.model.pass_bytes, always=sorted(sequence.end_tokens))
