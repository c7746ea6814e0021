"""A round: draft, verify, accept, commit, catch up. Plain decoding is a round with no drafts.

The two decoders differ in the last step. A draft model catches up on tokens, and an MTP head on hidden states too.
To follow a round of MTP, keep sequence.py and drafters/mtp.py open beside this file.
"""

from __future__ import annotations

from time import perf_counter

import numpy as np

from dotspec.decoders.by_hand import ByHand
from dotspec.decoders.sequence import Sequence, by_drafter, failing_alone
from dotspec.drafters.base import Drafter
from dotspec.drafters.draft import Draft, RoundRecord
from dotspec.drafters.foreign import model_drafter
from dotspec.drafters.mtp import HeadDrafter
from dotspec.drafters.planner import Planner
from dotspec.models import Feed, Model
from dotspec.options import Depth, Options


class Decoder(ByHand):
    def __init__(self, model: Model, drafter: Drafter | None) -> None:
        self.model = model
        self.drafter = drafter  # of the sequences that `start` begins. The engine's sequences bring their own.
        self.planner = Planner()

    def run_round(self, depths: dict[Sequence, Depth]) -> dict[Sequence, RoundRecord]:
        """Extend each sequence by one token, and by one more for each accepted draft."""
        started = perf_counter()

        # Draft. The planner asks the drafters for one guess after another, while another is worth its cost.
        drafts = self.propose(depths)
        drafted = perf_counter()

        # Verify. One trunk pass over [newest token, guesses] of all sequences gives logits for each of those rows.
        outputs = self.model.verify([sequence.feed(draft.tokens) for sequence, draft in drafts.items()])
        verified = perf_counter()

        records: dict[Sequence, RoundRecord] = {}
        kept: dict[Sequence, np.ndarray] = {}
        for (sequence, draft), (hidden, logits) in zip(drafts.items(), outputs, strict=True):
            with failing_alone(sequence):
                # Accept. Emit the trunk's own picks, up to the first that differs from its guess.
                tokens = sequence.accept(draft.tokens, logits)

                # Commit. Keep the rows that emitted a token, and drop the rest.
                kept[sequence] = hidden[: len(tokens)]
                sequence.commit(kept[sequence], logits[: len(tokens)])
                records[sequence] = RoundRecord(draft, tokens, logits, drafted - started, verified - drafted)

        # Catch up. The drafters take in what the trunk has kept, whoever had guessed it.
        self.catch_up(kept)
        seconds = perf_counter() - started
        return {sequence: record._replace(seconds=seconds) for sequence, record in records.items()}

    def propose(self, depths: dict[Sequence, Depth]) -> dict[Sequence, Draft]:
        """Each sequence's guesses. The trunk does no work."""
        drafts = {sequence: sequence.empty_draft(depth) for sequence, depth in depths.items()}
        self.planner.fill(list(drafts.values()))
        for sequence, draft in drafts.items():
            if draft.error:
                sequence.fail(draft.error)
        return {sequence: draft for sequence, draft in drafts.items() if not draft.error}

    def step(self, depths: dict[Sequence, Depth]) -> dict[Sequence, RoundRecord]:
        """A round, and then its bookkeeping. A sequence that failed has no record."""
        # With catchup="separate" the newest token gets a pass of its own, which is a round with no drafts.
        separate = [sequence for sequence in depths if depths[sequence] and sequence.options.catchup == "separate"]
        earlier = self.run_round(dict.fromkeys(separate, 0)) if separate else {}

        records = self.run_round({sequence: depth for sequence, depth in depths.items() if not sequence.finished})
        self.planner.learn(list(records.values()))
        for sequence, record in earlier.items():
            records[sequence] = records[sequence].after(record) if sequence in records else record
        for sequence, record in records.items():
            sequence.log.add_round(record)
        return records

    def prefill(self, counts: dict[Sequence, int]) -> dict[Sequence, np.ndarray]:
        """One trunk pass over the next so many tokens of each prompt. Returns their hidden states."""
        started = perf_counter()
        feeds = [Feed(sequence.state, sequence.unfed[:count]) for sequence, count in counts.items()]
        hidden = np.split(self.model.forward(feeds), np.cumsum(list(counts.values()))[:-1])
        kept = dict(zip(counts, hidden, strict=True))
        for sequence, rows in kept.items():
            sequence.prefilled(rows)
        self.catch_up(kept)
        for sequence in counts:
            sequence.log.add_prefill(perf_counter() - started)
        return kept

    def begin_replies(self, sequences: list[Sequence]) -> None:
        """Pick each reply's first token, from the last row of its prompt."""
        started = perf_counter()
        logits = self.model.logits(np.concatenate([sequence.last_hidden for sequence in sequences]))
        for sequence, row in zip(sequences, logits, strict=True):
            with failing_alone(sequence):
                sequence.begin_reply(row)
            sequence.log.add_prefill(perf_counter() - started)


class MtpSpeculativeDecoder(Decoder):
    """Its drafter is the model's MTP head, or another that takes the trunk's hidden states."""

    def __init__(self, model: Model, catchup: str = "fused", *, drafter: Drafter | None = None) -> None:
        """`catchup` is about the trunk: "separate" feeds it the newest token in a pass of its own."""
        super().__init__(model, drafter or HeadDrafter(model.require_head()))
        self.catchup = Options.parse({"catchup": catchup}, 0).catchup
        self.default_options = {"catchup": self.catchup}

    def catch_up(self, kept: dict[Sequence, np.ndarray]) -> None:
        for drafter, sequences in by_drafter(kept).items():
            states = [sequence.drafter_state for sequence in sequences]
            tokens = [sequence.committed for sequence in sequences]
            hidden = [kept[sequence] for sequence in sequences]
            with failing_alone(*sequences):
                drafter.catch_up(states, tokens, hidden)


class SpeculativeDecoder(Decoder):
    """Its drafter is a second model, or another that needs only tokens. With neither, this is plain decoding."""

    def __init__(self, model: Model, draft_model: Model | None, *, drafter: Drafter | None = None) -> None:
        super().__init__(model, model_drafter(draft_model, model) if draft_model else drafter)
        self.draft_model = draft_model

    def catch_up(self, kept: dict[Sequence, np.ndarray]) -> None:
        for drafter, sequences in by_drafter(kept).items():
            states = [sequence.drafter_state for sequence in sequences]
            tokens = [sequence.committed for sequence in sequences]
            with failing_alone(*sequences):
                drafter.catch_up(states, tokens)
