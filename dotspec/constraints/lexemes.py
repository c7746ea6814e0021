"""A GBNF grammar, written as a Lark grammar that has the same sentences in llguidance.

llguidance cuts text into lexemes, and parses those. Long lexemes make masks fast, but a lexeme is greedy: it never ends
where it could go on. If `[a-z]+` is a lexeme, no "s" can follow it, and "owls" is lost from `[a-z]+ "s"`.

So each part without recursion starts as one lexeme, and for most grammars that is the whole. Otherwise all readings of
all texts are followed at once, to find a byte on which one reading goes on inside a lexeme while another starts a new
one. That lexeme is split into its parts, until no such byte is left. Single characters are always safe.
"""

import json
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from itertools import groupby, pairwise

from dotspec.constraints.budget import Walk, run
from dotspec.constraints.gbnf import Chars, Group, Symbol, Tokens

_MAX_STEPS = 600_000  # of the search; past it, every character is a lexeme


def to_lark(root: Group) -> tuple[str, bool]:
    """The grammar, and whether it may have a dead end: a beginning that no text completes."""
    regular: dict[Group, bool] = {}
    run(_find_regular(root, regular))
    dead_end = _may_have_dead_end(list(regular))
    for group in [group for group in regular if not regular[group]]:
        group.options = [_with_runs(option, regular) for option in group.options]
    search = _Search(root, regular)
    try:
        while not regular[root] and (greedy := search.greedy_lexemes()):
            search.split |= greedy
    except _TooLong:
        search.whole = False
    return _written(root, search), dead_end


def _may_have_dead_end(groups: list[Group]) -> bool:
    """Groups come before those in them, so a few passes from the back find nearly all that can end."""
    stuck: set[Symbol] = {*groups, Chars(())}
    for _ in range(8):
        for group in reversed(groups):
            if group in stuck and (not group.least or any(stuck.isdisjoint(option) for option in group.options)):
                stuck.remove(group)
    return any(not stuck.isdisjoint(option) for group in groups for option in group.options)


def _find_regular(group: Group, regular: dict[Group, bool]) -> Walk[None]:
    """A group is regular if a regex can say it: it leads to no cycle and to no token."""
    regular[group] = False
    items = [item for option in group.options for item in option]
    for item in items:
        if isinstance(item, Group) and item not in regular:
            yield _find_regular(item, regular)
    regular[group] = all(_is_regular(item, regular) for item in items)


def _is_regular(item: Symbol, regular: dict[Group, bool]) -> bool:
    return regular[item] if isinstance(item, Group) else not isinstance(item, Tokens)


def _with_runs(items: list[Symbol], regular: dict[Group, bool]) -> list[Symbol]:
    """The items, with regular neighbours in one group."""
    row: list[Symbol] = []
    for is_regular, neighbours in groupby(items, lambda item: _is_regular(item, regular)):
        part = list(neighbours)
        if is_regular and len(part) > 1:
            group = Group([part])
            regular[group] = True
            part = [group]
        row += part
    return row


class _TooLong(Exception):
    pass


class _Search:
    """Works on an automaton that has every reading of the grammar, and some more.

    A recursive rule may return to any of its callers, a count above one is a loop, and a character stands for its first
    byte, on which the lexer decides. So it may split a lexeme that was safe, and never keeps one that is not.
    """

    def __init__(self, root: Group, regular: dict[Group, bool]) -> None:
        self.split: set[Symbol] = set()
        self.whole = True  # False: every lexeme is split
        self._root = root
        self._regular = regular
        self._steps = 0
        self._first_bytes = cache(_first_bytes)
        self._blurred = cache(_blurred)

    def is_lexeme(self, item: Symbol) -> bool:
        if isinstance(item, (Chars, Tokens)) or (isinstance(item, str) and len(item) < 2):
            return True
        return self.whole and _is_regular(item, self._regular) and item not in self.split

    def greedy_lexemes(self) -> set[Symbol]:
        self._build()
        greedy: set[Symbol] = set()
        todo = [frozenset([0])]
        seen = set()
        while todo:
            inside, between = self._closure(todo.pop(), across=False)
            starting, _ = self._closure(between, across=True)
            starts = 0
            for state in starting:
                starts |= self._reads[state][0]
            greedy.update(self._owners[state] for state in inside if self._reads[state][0] & starts)
            for states in self._successors(inside + starting):
                if states not in seen:
                    seen.add(states)
                    todo.append(states)
        return greedy

    def _build(self) -> None:
        """States are numbers. 0 is the start, and 1 the end."""
        self._count = 2
        self._owners: dict[int, Symbol] = {}  # the lexeme that a state is in; those between lexemes have none
        self._moves: dict[int, list[int]] = defaultdict(list)  # on no input
        self._reads: dict[int, tuple[int, int]] = {}  # a set of first bytes, as bits, and the next state
        shared: dict[Symbol, tuple[int, int]] = {}
        todo: list[tuple[Symbol, int, int, Symbol | None]] = [(self._root, 0, 1, None)]
        while todo:
            item, before, after, owner = todo.pop()
            if owner is None and self.is_lexeme(item):
                owner = item
            if owner is not None:
                item = self._blurred(item)
            built = item in shared
            start, end = shared.get(item) or self._states(2, owner)
            self._moves[before].append(start)
            self._moves[end].append(after)
            if isinstance(item, Group) and not built:
                if owner is None and not self._regular[item]:
                    shared[item] = start, end
                self._moves[start] += [end] * (not item.least or [] in item.options)
                self._moves[end] += [start] * (item.most != 1)
                for option in filter(None, item.options):
                    places = pairwise([start, *self._states(len(option) - 1, owner), end])
                    todo += [(part, a, b, owner) for part, (a, b) in zip(option, places, strict=True)]
            elif item == "":
                self._moves[start].append(end)
            elif not built:
                leaves = item if isinstance(item, str) else [item]
                places = pairwise([start, *self._states(len(leaves) - 1, owner), end])
                self._reads |= {a: (self._first_bytes(leaf), b) for leaf, (a, b) in zip(leaves, places, strict=True)}

    def _states(self, count: int, owner: Symbol | None) -> range:
        self._step(count)
        self._count += count
        states = range(self._count - count, self._count)
        if owner is not None:
            self._owners |= dict.fromkeys(states, owner)
        return states

    def _closure(self, states: Iterable[int], across: bool) -> tuple[list[int], list[int]]:
        """The states in reach that read a byte. Unless it goes `across`, it stops at those between lexemes."""
        todo = list(states)
        seen = set(todo)
        reading = []
        between = []
        for state in todo:
            if not across and state not in self._owners:
                between.append(state)
            elif state in self._reads:
                reading.append(state)
            else:
                new = set(self._moves[state]) - seen
                seen |= new
                todo += new
        self._step(len(todo))
        return reading, between

    def _successors(self, states: list[int]) -> list[frozenset[int]]:
        """Where each byte leads."""
        targets = defaultdict(list)
        for state in states:
            bits, target = self._reads[state]
            targets[bits].append(target)
        kinds: list[tuple[int, list[int]]] = [(-1, [])]  # bytes that are alike so far, and where they lead
        for bits, more in targets.items():
            self._step(len(kinds) // 8)
            halves = [(own & bits, old + more) for own, old in kinds if own & bits]
            kinds = halves + [(own & ~bits, old) for own, old in kinds if own & ~bits]
        self._step(sum(len(found) for _, found in kinds))
        return [frozenset(found) for _, found in kinds if found]

    def _step(self, steps: int) -> None:
        self._steps += steps
        if self._steps > _MAX_STEPS:
            raise _TooLong


def _blurred(item: Symbol) -> Symbol:
    """In place of a long list of words, all that can be spelled with their letters."""
    if not isinstance(item, Group) or len(item.options) < 2000:
        return item
    words = [option[0] for option in item.options if len(option) == 1 and isinstance(option[0], str)]
    if len(words) < len(item.options) or "" in words:
        return item
    letters = {word[0] for word in words}, set("".join(words))
    first, rest = (Chars(tuple((code, code) for code in sorted(map(ord, some)))) for some in letters)
    return Group([[first, Group([[rest]], 0, None)]], item.least, item.most)


def _first_bytes(leaf: Symbol) -> int:
    if not isinstance(leaf, (str, Chars)):
        return 2**256 - 1  # a token may begin with any
    bits = 0
    for ends in [(ord(leaf), ord(leaf))] if isinstance(leaf, str) else leaf.ranges:
        low, high = (chr(end).encode()[0] for end in ends)
        bits |= (2 << high) - (1 << low)
    return bits


def _written(root: Group, search: _Search) -> str:
    """Each group is a rule, or a terminal if it is in a lexeme. One that is used in both ways is written twice."""
    names: dict[tuple[Group, bool], str] = {}
    todo: list[tuple[Group, bool]] = []

    def spelled(item: Symbol, in_lexeme: bool) -> str:
        in_lexeme = in_lexeme or search.is_lexeme(item)
        match item:
            case str():
                return " ".join(map(json.dumps, [item] if in_lexeme else item))
            case Chars(ranges):
                members = "".join(rf"\x{{{low:x}}}-\x{{{high:x}}}" for low, high in ranges)
                return f"/[{members or 'a&&b'}]/"
            case Tokens(ids):
                return f"<[{ids}]>"
        if (item, in_lexeme) not in names:
            names[item, in_lexeme] = f"{'T' if in_lexeme else 'r'}{len(names)}"
            todo.append((item, in_lexeme))
        return names[item, in_lexeme]

    lines = [f"start: {spelled(root, False)}"]
    for group, in_lexeme in todo:
        body = " | ".join(" ".join(spelled(item, in_lexeme) for item in option or [""]) for option in group.options)
        if (group.least, group.most) != (1, 1):
            body = '""' if group.most == 0 else f"({body}){{{group.least},{group.most or ''}}}"
        lines.append(f"{names[group, in_lexeme]}: {body}")
    return "\n".join(lines)
