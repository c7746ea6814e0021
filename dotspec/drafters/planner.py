"""Whose guesses get rows in the verify pass, and how many.

A draft grows a token at a time. For each token the free drafters are asked first: the grammar, a prediction, lookup.
The head or the draft model is asked too if it may improve on them by enough to pay for its step. The likeliest guess
wins, and joins the draft if it is worth a row. So one draft may mix sources, each going on from the others' guesses.

At a fixed depth no evidence is used, so the same request always gets the same drafts.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any
from weakref import WeakKeyDictionary

from dotspec.drafters.base import Drafter
from dotspec.drafters.cursor import Cursor
from dotspec.drafters.depth import HOPE, PassCost, Record, StepCost

DEEPEST = 12  # of an automatic depth
SURE = 0.8  # at a fixed depth, a free guess with this confidence needs no second opinion; for lookup, 12 tokens


@dataclass
class Candidate:
    drafter: Drafter
    token: int
    confidence: float  # the drafter's own
    depth: int
    opposed: bool = False  # it was free, and another drafter guessed otherwise. A network's confidence needs no help.


@dataclass
class Plan:
    """One sequence's draft in the making."""

    cursor: Cursor
    states: dict[Drafter, Any]  # its drafters, the free ones first
    ends_reply: Callable[[int], bool]
    automatic: bool
    is_first: bool  # of the reply's rounds

    chosen: list[Candidate] = field(default_factory=list)
    candidates: list[Candidate] = field(default_factory=list)  # every guess made, chosen or not
    survival: float = 1.0  # the estimated chance that all of `chosen` are accepted
    stopped: str = ""  # why the draft is no longer
    trying: bool = False  # it makes one guess whatever the evidence says
    steps: dict[Drafter, int] = field(default_factory=lambda: defaultdict(int))  # how deep each drafter has followed
    seconds: dict[Drafter, float] = field(default_factory=lambda: defaultdict(float))  # and in what time


class Planner:
    """What an engine has learnt about its drafters and its machine."""

    def __init__(self) -> None:
        self._records: WeakKeyDictionary[Drafter, Record] = WeakKeyDictionary()
        self._steps: WeakKeyDictionary[Drafter, dict[int, StepCost]] = WeakKeyDictionary()
        self._passes: dict[int, PassCost] = {}

    def fill(self, plans: list[Plan], batch: int) -> None:
        """Make the drafts of some of a pass's `batch` sequences. They grow in step, and share their drafters' steps."""
        passes = self._pass_cost(batch)
        if sum(plan.is_first for plan in plans) == batch:
            passes.begin_reply()
        rate, row = passes.rate, passes.row
        drafters = sorted({drafter: 0 for plan in plans for drafter in plan.states}, key=lambda each: not each.free)
        prices = {drafter: rate * self._step_cost(drafter, batch).share for drafter in drafters if not drafter.free}
        self._choose_tries(plans, batch, {drafter: price + rate * row for drafter, price in prices.items()})

        while plans := [plan for plan in plans if not plan.stopped]:
            offers: dict[int, list[Candidate]] = {id(plan): [] for plan in plans}
            for drafter in drafters:
                asked = [plan for plan in plans if drafter in plan.states]
                if not drafter.free:
                    asked = [p for p in asked if self._worth_a_step(p, drafter, offers[id(p)], prices, rate * row)]
                for plan, candidate in _ask(drafter, asked):
                    offers[id(plan)].append(candidate)
            for plan in plans:
                self._extend(plan, offers[id(plan)], rate * row)

    def _worth_a_step(
        self, plan: Plan, drafter: Drafter, offers: list[Candidate], prices: dict[Drafter, float], row_price: float
    ) -> bool:
        if not plan.automatic:
            return all(offer.confidence < SURE for offer in offers)
        in_hand = max(map(self._chance, offers), default=0)
        gain = plan.survival * (1 - in_hand) * self._record(drafter).acceptance
        steps = 1 + (plan.cursor.depth - plan.steps[drafter]) / 2  # it follows the others' guesses first, unscored
        has_row = plan.survival * in_hand > row_price
        return plan.trying or gain > steps * prices[drafter] + (0 if has_row else row_price)

    def _extend(self, plan: Plan, offers: list[Candidate], row_price: float) -> None:
        plan.candidates += offers
        if not offers:
            asked_all = all(plan.steps[drafter] > plan.cursor.depth for drafter in plan.states)
            plan.stopped = "no drafter had a guess" if asked_all else "not worth another step of the drafter"
            return
        for offer in offers:
            offer.opposed = offer.drafter.free and any(other.token != offer.token for other in offers)
        if plan.automatic:
            best = max(offers, key=self._chance)
            plan.survival *= self._chance(best)
            if plan.survival <= row_price and not plan.trying:
                plan.stopped = "the next guess was not worth a row"
                return
        else:
            best = max(offers, key=lambda offer: (not offer.drafter.free, offer.confidence))
        plan.chosen.append(best)
        plan.cursor.advance(best.token)
        plan.trying = False
        if not plan.cursor.room:
            plan.stopped = "reached the depth limit"
        elif plan.automatic and plan.ends_reply(best.token):
            plan.stopped = "guessed the end of the reply"

    def _choose_tries(self, plans: list[Plan], batch: int, prices: dict[Drafter, float]) -> None:
        """A reply's first guess is made, as its text may be of a new kind. So is one by a drafter that has rested."""
        for drafter, price in prices.items():
            own = [plan for plan in plans if plan.automatic and not plan.stopped and drafter in plan.states]
            for plan in own:
                plan.trying = plan.is_first and (batch == 1 or price < HOPE)
            if own and self._step_cost(drafter, batch).is_due:
                own[0].trying = True

    def _chance(self, candidate: Candidate) -> float:
        return self._record(candidate.drafter).chance(candidate.confidence, candidate.opposed)

    # Learning from a round.

    def judge(self, plan: Plan, emitted: list[int]) -> None:
        """The target's tokens judge every guess up to the first wrong row, those that got no row too."""
        for drafter in plan.states if plan.automatic else ():
            judged = (each for each in plan.candidates if each.drafter is drafter and each.depth < len(emitted))
            self._record(drafter).learn([(c.confidence, c.opposed, c.token == emitted[c.depth]) for c in judged])

    def bill(self, plans: list[Plan], batch: int, rows: int, tokens: int, verifying: float) -> None:
        """Charge each drafter its own time, and take note of a pass with so many rows, which gave so many tokens."""
        passes = self._pass_cost(batch)
        passes.note(rows, tokens, sum(sum(plan.seconds.values()) for plan in plans), verifying)
        for drafter in {drafter for plan in plans if plan.automatic for drafter in plan.states if not drafter.free}:
            steps, seconds = sum(p.steps[drafter] for p in plans), sum(p.seconds[drafter] for p in plans)
            self._step_cost(drafter, batch).note(seconds / steps / verifying if steps else None, passes.row)

    def _record(self, drafter: Drafter) -> Record:
        return self._records.get(drafter) or self._records.setdefault(drafter, Record())

    def _step_cost(self, drafter: Drafter, batch: int) -> StepCost:
        costs = self._steps.setdefault(drafter, {})
        return costs.get(batch) or costs.setdefault(batch, StepCost(batch))

    def _pass_cost(self, batch: int) -> PassCost:
        return self._passes.get(batch) or self._passes.setdefault(batch, PassCost(batch))


def _ask(drafter: Drafter, plans: list[Plan]) -> list[tuple[Plan, Candidate]]:
    if not plans:
        return []
    started = perf_counter()
    proposals = drafter.guess([plan.states[drafter] for plan in plans], [plan.cursor for plan in plans])
    seconds = (perf_counter() - started) / len(plans)
    for plan in plans:
        plan.steps[drafter] = plan.cursor.depth + 1
        plan.seconds[drafter] += seconds
    found = ((plan, proposal) for plan, proposal in zip(plans, proposals, strict=True) if proposal)
    return [(plan, Candidate(drafter, *proposal, plan.cursor.depth)) for plan, proposal in found]
