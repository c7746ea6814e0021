"""What one schema, regex or grammar may cost.

llguidance's own limits (grammars.py sets them) bound the work of a mask, but only part of the work of compiling. The
rest can overflow its stack or take gigabytes, and either ends the process. So that work is estimated from the source
first. The estimates fit llguidance 1.9, to which pyproject.toml is pinned. Each limit lies before the point where it
crashes, or needs many seconds or hundreds of megabytes.
"""

from collections import defaultdict
from collections.abc import Generator
from dataclasses import dataclass
from typing import Any, TypeVar

from dotspec.errors import RequestError

T = TypeVar("T")
Walk = Generator[Any, Any, T]  # a recursive function, which writes `yield f(x)` for the call f(x); see `run`


class LimitError(RequestError):
    """A constraint is too large, as opposed to wrong."""


@dataclass(eq=False)
class Limit:
    most: int
    what: str

    def check(self, amount: int) -> None:
        if amount > self.most:
            raise self.refusal()

    def refusal(self) -> LimitError:
        return LimitError(f"it is past the limit of {self.most:,} {self.what}.")


TEXT = Limit(8_000_000, "characters")
ITEMS = Limit(250_000, "items (JSON values, or names, strings, escapes and operators)")
CHAIN = Limit(10_000, "levels in a chain of references or groups")
NESTING = Limit(128, "levels of nesting")
RULES = Limit(30_000, "rules and terminals")
RULE_ITEMS = Limit(100_000, "items in rules")
ALTERNATIVES = Limit(10_000, "alternatives in one rule")
SCHEMA_SIZE = Limit(150_000, "schema parts, with merged references written out")
MERGES = Limit(50_000, "merges of subschemas")
COPIES = Limit(1_000_000, "schema parts copied in merges")
PATTERN_SIZE = Limit(1_000_000, "pattern parts")
FIXED_TEXT = Limit(250_000, "characters of fixed text in one pattern")
SKIPS = Limit(5_000_000, "ways to skip optional parts of patterns")


class Budget:
    """Sums over one whole constraint, so that many parts within a limit cannot pass it together."""

    def __init__(self) -> None:
        self.spent: dict[Limit, int] = defaultdict(int)
        self.endless = False  # a loop may allow just one text; llguidance would write that out for ever

    def spend(self, limit: Limit, amount: int = 1) -> None:
        total = self.spent[limit] = self.spent[limit] + amount
        if total > limit.most:
            raise limit.refusal()


def run(walk: Walk[T]) -> T:
    """The result of a recursion that may go deeper than Python's own."""
    stack = [walk]
    result = None
    while True:
        try:
            stack.append(stack[-1].send(result))
            result = None
            CHAIN.check(len(stack))
        except StopIteration as end:
            stack.pop()
            if not stack:
                return end.value
            result = end.value
