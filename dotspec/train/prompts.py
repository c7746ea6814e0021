"""What to ask the model, so that it writes a head's training text. prompts.txt has the built-in material."""

from __future__ import annotations

import random
import re
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

# How often each kind of task is set. An "opening" is the first word of a question that the model finishes itself.
SHARES = {
    "task.explain": 22,
    "task.advise": 14,
    "task.write": 15,
    "task.code": 15,
    "task.sums": 7,
    "task.data": 5,
    "task.rework": 4,
    "task.languages": 5,
    "opening": 13,
}
HELD_OUT_EVERY = 9  # one task in so many, and one of the user's own, is kept for evaluating the head
OWN_SHARE = 0.7  # of the chats, once the user gives enough prompts or text
FOLLOW_UP_CHANCE = 0.15
SYSTEM_CHANCE = 0.06


@dataclass
class TrainingTask:
    kind: str  # "ask" for a user's message, "open" for the start of one, "read" for a text to learn as it is
    text: str
    system: str | None = None
    follow_up: str | None = None


def _read_sections() -> dict[str, list[str]]:
    parts = re.split(r"^\[(\S+)\]\n", Path(__file__).with_suffix(".txt").read_text(encoding="utf-8"), flags=re.M)
    sections = {name: re.split(r"\n| \| ", body.strip()) for name, body in zip(parts[1::2], parts[2::2], strict=True)}
    return sections | {"number": [str(number) for number in range(10, 200)]}


class Prompts:
    """An endless supply of tasks. Those that are `held_out` come from wordings that training never uses."""

    def __init__(self, own: Sequence[TrainingTask] = (), *, held_out: bool = False, seed: int | None = None) -> None:
        self.random = random.Random(seed)
        self.sections = _read_sections()
        self.earlier: deque[str] = deque(maxlen=32)  # the model's latest replies
        for name in SHARES:
            self.sections[name] = _split(self.sections[name], held_out)
        self.own = _split(own, held_out)
        # A few prompts must not make up most of the text.
        self.own_share = OWN_SHARE * min(1, len(own) / 20)

    def __iter__(self) -> Prompts:
        return self

    def __next__(self) -> TrainingTask:
        if self.own and self.random.random() < self.own_share:
            index = self.random.randrange(len(self.own))
            return self.own.pop(index) if self.own[index].kind == "read" else self.own[index]  # a text never varies
        (name,) = self.random.choices(list(SHARES), list(SHARES.values()))
        system = self._choose("system") if self.random.random() < SYSTEM_CHANCE else None
        follow_up = self._choose("follow-up") if self.random.random() < FOLLOW_UP_CHANCE else None
        return TrainingTask("open" if name == "opening" else "ask", self._choose(name), system, follow_up)

    def _choose(self, name: str) -> str:
        if name == "earlier":
            return self.random.choice(self.earlier)[:400] if self.earlier else self._choose("trouble")
        choice = self.random.choice(self.sections[name]).replace("\\n", "\n")
        return re.sub(r"\{([a-z]+)\}", lambda slot: self._choose(slot[1]), choice)


def _split(items: Sequence, held_out: bool) -> list:
    """The held-out part, or the rest."""
    return [item for index, item in enumerate(items) if (index % HELD_OUT_EVERY == HELD_OUT_EVERY // 2) == held_out]
