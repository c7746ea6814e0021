"""Whose guesses get rows in the verify pass, and how many.

A draft grows a token at a time. For each token the free drafters are asked first: the grammar, a prediction, lookup.
The head or the draft model is asked too if it may improve on them by enough to pay for its step. The likeliest guess
wins, and joins the draft if it is worth a row. So one draft may mix sources, each going on from the others' guesses.

Costs are counted in tokens: those that the engine would have produced in the same time.
At a fixed depth no estimate is used, so the same request always gets the same drafts.
"""

from __future__ import annotations

from time import perf_counter
from weakref import WeakKeyDictionary

from dotspec.drafters.base import Drafter
from dotspec.drafters.draft import Candidate, Draft, RoundRecord
from dotspec.drafters.estimates import PRIOR_ACCEPTANCE, Acceptance, PassCost, StepCost

SURE = 0.8  # at a fixed depth, a free guess with this confidence needs no second opinion; for lookup, 12 tokens


class Planner:
    """What a decoder has learnt about its drafters and its machine."""

    def __init__(self) -> None:
        self._acceptances: WeakKeyDictionary[Drafter, Acceptance] = WeakKeyDictionary()
        self._steps: WeakKeyDictionary[Drafter, dict[int, StepCost]] = WeakKeyDictionary()
        self._passes: dict[int, PassCost] = {}

    def fill(self, drafts: list[Draft]) -> None:
        """Make the drafts of one pass. They grow in step, and share their drafters' steps."""
        if not any(draft.states for draft in drafts):
            return
        batch = len(drafts)
        passes = self._pass_cost(batch)
        if all(draft.is_first for draft in drafts):
            passes.begin_reply()
        row_cost = passes.rate * passes.row
        drafters = sorted({drafter: 0 for draft in drafts for drafter in draft.states}, key=lambda each: not each.free)
        step_costs = {each: passes.rate * self._step_cost(each, batch).share for each in drafters if not each.free}
        for drafter, step_cost in step_costs.items():
            self._choose_exploring(drafts, drafter, step_cost + row_cost)

        while drafts := [draft for draft in drafts if not draft.stopped]:
            offers: dict[Draft, list[Candidate]] = {draft: [] for draft in drafts}
            for drafter in drafters:
                asked = [draft for draft in drafts if drafter in draft.states]
                if not drafter.free:
                    asked = [
                        d for d in asked if self._worth_a_step(d, drafter, offers[d], step_costs[drafter], row_cost)
                    ]
                for draft, candidate in _ask(drafter, asked):
                    offers[draft].append(candidate)
            for draft in drafts:
                self._extend(draft, offers[draft], row_cost)

    def learn(self, records: list[RoundRecord]) -> None:
        """Update the estimates from the records of one pass."""
        drafts = [record.draft for record in records]
        if not any(draft.states for draft in drafts):
            return
        for record in records:
            if record.draft.automatic:
                self._learn_acceptance(record)

        verifying = records[0].verify_seconds
        rows = sum(1 + len(draft.chosen) for draft in drafts)
        tokens = sum(len(record.tokens) for record in records)
        passes = self._pass_cost(len(drafts))
        passes.note(rows, tokens, records[0].draft_seconds, verifying)
        for drafter in {drafter for draft in drafts if draft.automatic for drafter in draft.states if not drafter.free}:
            steps = sum(draft.steps[drafter] for draft in drafts)
            seconds = sum(draft.seconds[drafter] for draft in drafts)
            self._step_cost(drafter, len(drafts)).note(seconds / steps / verifying if steps else None, passes.row)

    def _worth_a_step(
        self, draft: Draft, drafter: Drafter, offers: list[Candidate], step_cost: float, row_cost: float
    ) -> bool:
        if not draft.automatic:
            return all(offer.confidence < SURE for offer in offers)
        best_offer = max(map(self._chance, offers), default=0)
        gain = draft.survival * (1 - best_offer) * self._acceptance(drafter).overall
        steps = 1 + (draft.cursor.depth - draft.steps[drafter]) / 2  # following others' guesses needs no logits
        row_is_paid = draft.survival * best_offer > row_cost
        return draft.exploring or gain > steps * step_cost + (0 if row_is_paid else row_cost)

    def _extend(self, draft: Draft, offers: list[Candidate], row_cost: float) -> None:
        draft.candidates += offers
        if draft.error or not offers:
            asked_all = all(draft.steps[drafter] > draft.cursor.depth for drafter in draft.states)
            draft.stopped = "no drafter had a guess" if asked_all else "not worth another step of the drafter"
            return
        for offer in offers:
            offer.opposed = offer.drafter.free and any(other.token != offer.token for other in offers)
        if draft.automatic:
            best = max(offers, key=self._chance)
            draft.survival *= self._chance(best)
            if draft.survival <= row_cost and not draft.exploring:
                draft.stopped = "the next guess was not worth a row"
                return
        else:
            best = max(offers, key=lambda offer: (not offer.drafter.free, offer.confidence))
        draft.chosen.append(best)
        draft.cursor.advance(best.token)
        draft.exploring = False
        if not draft.cursor.room:
            draft.stopped = "reached the depth limit"
        elif draft.automatic and draft.ends_reply(best.token):
            draft.stopped = "guessed the end of the reply"

    def _choose_exploring(self, drafts: list[Draft], drafter: Drafter, cost: float) -> None:
        """A reply's first guess is made, as its text may be of a new kind. So is one by a drafter that was idle."""
        own = [draft for draft in drafts if draft.automatic and not draft.stopped and drafter in draft.states]
        for draft in own:
            draft.exploring = draft.is_first and (len(drafts) == 1 or cost < PRIOR_ACCEPTANCE)
        if own and self._step_cost(drafter, len(drafts)).is_due:
            own[0].exploring = True

    def _learn_acceptance(self, record: RoundRecord) -> None:
        """The emitted tokens judge every guess that was reached, those that got no row too."""
        reached = [guess for guess in record.draft.candidates if guess.depth < len(record.tokens)]
        for drafter in record.draft.states:
            own = [guess for guess in reached if guess.drafter is drafter]
            self._acceptance(drafter).learn([(g.confidence, g.opposed, g.token == record.tokens[g.depth]) for g in own])

    def _chance(self, candidate: Candidate) -> float:
        return self._acceptance(candidate.drafter).chance(candidate.confidence, candidate.opposed)

    def _acceptance(self, drafter: Drafter) -> Acceptance:
        return self._acceptances.get(drafter) or self._acceptances.setdefault(drafter, Acceptance())

    def _step_cost(self, drafter: Drafter, batch: int) -> StepCost:
        costs = self._steps.setdefault(drafter, {})
        return costs.get(batch) or costs.setdefault(batch, StepCost(batch))

    def _pass_cost(self, batch: int) -> PassCost:
        return self._passes.get(batch) or self._passes.setdefault(batch, PassCost(batch))


def _ask(drafter: Drafter, drafts: list[Draft]) -> list[tuple[Draft, Candidate]]:
    if not drafts:
        return []
    started = perf_counter()
    try:
        proposals = drafter.guess([draft.states[drafter] for draft in drafts], [draft.cursor for draft in drafts])
    except BaseException as error:  # a caller's drafter may raise anything; it ends only the sequences that asked
        proposals = [None] * len(drafts)
        for draft in drafts:
            draft.error = error
    seconds = (perf_counter() - started) / len(drafts)
    for draft in drafts:
        draft.steps[drafter] = draft.cursor.depth + 1
        draft.seconds[drafter] += seconds
    found = ((draft, proposal) for draft, proposal in zip(drafts, proposals, strict=True) if proposal)
    return [(draft, Candidate(drafter, *proposal, draft.cursor.depth)) for draft, proposal in found]
