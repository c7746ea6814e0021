"""A draft model with another tokenizer guesses. Nothing is trained: the two models meet in the bytes of the text.

The draft model reads the text in its own natural tokens. Each of its likeliest next tokens stands for the target token
that begins those bytes, and the cursor picks among these as the target would, with the target's noise.

Where the target has longer tokens, one guess takes several steps:

    own tokens      "1"  "9"  "6"  "0"          "."  "\\n"  "\\n"
    target tokens   "196"          "0"          ".\\n\\n"

If the picked bytes often only begin a target token, the model looks one step further. That splits their probability
between stopping there and each longer token, and the cursor picks again. The step is not lost if they stop there, as
the next guess needs it too.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from dotspec.drafters.bridge import Bridge
from dotspec.drafters.cursor import Cursor, Proposal
from dotspec.drafters.model import ModelDrafter, ModelState, OwnText
from dotspec.drafters.short_list import ShortList
from dotspec.errors import ModelError
from dotspec.models import Model
from dotspec.nn.output import Scores
from dotspec.options import Options
from dotspec.sampler import top_indices
from dotspec.tokenizer import Tokenizer

CANDIDATES = 16  # of the draft model's next tokens
MOST_STEPS = 4  # for one guess
UNSETTLED = 4  # own tokens at the end of the text, which more text may still split differently


@dataclass
class ForeignState(ModelState):
    read: int = 0  # the target tokens that the next two cover
    settled: list[int] = field(default_factory=list)  # own tokens of the text so far, but for the last few
    tail: bytes = b""  # the bytes after them
    scored: list[int] = field(default_factory=list)  # the text of the last step
    scores: Scores | None = None  # and what it gave


class Path(NamedTuple):
    """Own tokens that may come next."""

    tokens: tuple[int, ...]
    data: bytes  # that they add to the text
    target_token: int  # that begins `data`, or -1
    probability: float
    may_grow: bool  # into a longer target token


ROOT = Path((), b"", -1, 1.0, True)


class ForeignDrafter(ModelDrafter[ForeignState]):
    def __init__(self, model: Model, target: Model) -> None:
        super().__init__(model, target)
        self.bridge = Bridge(model.tokenizer, target.tokenizer)

    def create_state(self, prompt: list[int], options: Options, own_prompt: list[int] | None = None) -> ForeignState:
        """`own_prompt` is the same conversation in the draft model's chat template. Raw text needs none."""
        bridge = self.bridge
        if own_prompt is None:
            text = _bytes(bridge.target, prompt[1:] if prompt[0] == bridge.target.bos else prompt)
            own_prompt = bridge.own.prompt("") + bridge.spell(text)
        settled = own_prompt[:-UNSETTLED]
        tail = _bytes(bridge.own, own_prompt[-UNSETTLED:])
        return ForeignState(self.model.create_state(), settled, len(prompt), [], len(prompt), list(settled), tail)

    def create_short_list(self, target: Model, options: Options) -> ShortList | None:
        if options.draft_vocab == "full":
            return None
        return BridgedShortList(self.bridge, self.model.output.matrix.size / target.pass_bytes)

    def own_text(self, state: ForeignState, text: list[int], guesses: int = 0) -> OwnText:
        bridge = self.bridge
        end = len(text) - guesses
        if end > state.read:
            tokens = bridge.spell(state.tail + _bytes(bridge.target, text[state.read : end]))
            state.settled += tokens[:-UNSETTLED]
            state.tail = _bytes(bridge.own, tokens[-UNSETTLED:])
            state.read = end
        own = state.settled + bridge.spell(state.tail + _bytes(bridge.target, text[state.read :]))
        # A cache that can rewind loses little if it commits too much, and then need not be fed the tail again.
        return OwnText(own, max(0, len(own) - guesses) if state.cache.can_rewind else len(state.settled))

    def guess(self, states: list[ForeignState], cursors: list[Cursor]) -> list[Proposal | None]:
        texts = [self.own_text(state, cursor.text, cursor.depth) for state, cursor in zip(states, cursors, strict=True)]
        paths = self._first_paths(states, texts, cursors)
        proposals: list[Proposal | None] = [None] * len(cursors)
        growing = {i: own[0] for i, own in enumerate(paths)}
        for _ in range(MOST_STEPS):
            longer = {i: OwnText([*texts[i].tokens, *path.tokens], texts[i].certain) for i, path in growing.items()}
            self._step(states, longer, cursors)
            for i, path in list(growing.items()):
                paths[i].remove(growing.pop(i))
                paths[i] += self._split(path, states[i].scores, cursors[i])
                proposals[i], best = _pick(paths[i], cursors[i])
                if best and best.may_grow:
                    growing[i] = best
            if not growing:
                break
        return proposals

    def _first_paths(self, states: list[ForeignState], texts: list[OwnText], cursors: list[Cursor]) -> list[list[Path]]:
        """Where to start, which is ROOT unless the text ends in whitespace.

        That may be the first part of one own token, as a line break is of a line break with its indent. So the model
        steps back, and chooses among the tokens that begin with it.
        """
        bridge = self.bridge
        paths = [[ROOT] for _ in texts]
        endings = {i: _bytes(bridge.own, text.tokens[-1:]) for i, text in enumerate(texts)}
        blanks = {i: ending for i, ending in endings.items() if ending.isspace()}
        self._step(states, {i: OwnText(texts[i].tokens[:-1], texts[i].certain) for i in blanks}, cursors)
        for i, blank in blanks.items():
            for token, probability in self._candidates(states[i].scores, bridge.blanks_after(blank)):
                if rest := bridge.own.piece(token)[len(blank) :]:
                    paths[i].append(Path((), rest, bridge.target_token(rest), probability, False))
            paths[i][0] = ROOT._replace(probability=1 - sum(path.probability for path in paths[i][1:]))
        return paths

    def _step(self, states: list[ForeignState], texts: dict[int, OwnText], cursors: list[Cursor]) -> None:
        """Bring these states' `scores` up to these texts. The last guess may have looked that far already."""
        due = [i for i, text in texts.items() if text.tokens != states[i].scored]
        lists = [cursors[i].short_list for i in due]
        for i, scores in zip(due, self.step([states[i] for i in due], [texts[i] for i in due], lists), strict=True):
            states[i].scored = texts[i].tokens
            states[i].scores = scores

    def _split(self, path: Path, scores: Scores | None, cursor: Cursor) -> list[Path]:
        """The path one token longer, in each way that can lead to another target token, and the path that stops."""
        bridge = self.bridge
        allowed = None if path.data else cursor.allowed()
        among = None if allowed is None else allowed[bridge.to_target] & (bridge.to_target >= 0)
        longer = []
        for token, probability in self._candidates(scores, among):
            data = path.data + bridge.own.piece(token)
            target_token = bridge.target_token(data) if path.data else int(bridge.to_target[token])
            may_grow = bridge.begins_target_token(data) if path.data else bool(bridge.often_begins[token])
            if may_grow or target_token != path.target_token:
                longer.append(Path((*path.tokens, token), data, target_token, path.probability * probability, may_grow))
        rest = path.probability - sum(each.probability for each in longer)
        return [*longer, path._replace(probability=rest, may_grow=False)]

    def _candidates(self, scores: Scores | None, among: np.ndarray | None) -> list[tuple[int, float]]:
        """The likeliest own tokens of those that `among` allows, with their shares of the probability."""
        if not scores:
            return []
        ids, logits = scores
        logits = logits[: len(self.bridge.own)] if ids is None else logits
        if among is not None:
            logits = np.where(among if ids is None else among[ids], logits, -np.inf)
        if not np.isfinite(logits.max()):
            return []
        top = top_indices(logits, CANDIDATES)
        weights = np.exp(logits[top] - logits[top[0]])
        tokens = top if ids is None else ids[top]
        shares = zip(tokens.tolist(), (weights / weights.sum()).tolist(), strict=True)
        return [(token, share) for token, share in shares if share]


def _bytes(tokenizer: Tokenizer, tokens: list[int]) -> bytes:
    return b"".join(map(tokenizer.piece, tokens))


def _pick(paths: list[Path], cursor: Cursor) -> tuple[Proposal | None, Path | None]:
    """The cursor's pick among the paths' target tokens, and the likeliest path to it."""
    shares: dict[int, float] = defaultdict(float)
    for path in paths:
        if path.target_token >= 0 and path.probability > 0:
            shares[path.target_token] += path.probability
    ids = sorted(shares)
    logits = np.log([shares[token] for token in ids]).astype(np.float32)
    if not (proposal := cursor.pick((np.array(ids), logits)) if ids else None):
        return None, None
    return proposal, max((path for path in paths if path.target_token == proposal.token), key=lambda p: p.probability)


class BridgedShortList(ShortList):
    """A list of own tokens, which hears of the text and of the trunk's logits in the target's."""

    def __init__(self, bridge: Bridge, cost: float) -> None:
        super().__init__(len(bridge.own), cost)
        self._bridge = bridge

    def observe(self, tokens: Sequence[int], logits: np.ndarray | None = None) -> None:
        to_own = self._bridge.to_own
        own = [max(0, int(to_own[token])) if token < len(to_own) else 0 for token in tokens]
        super().observe(own, logits[self._bridge.to_target] if logits is not None and self.is_short else None)


def model_drafter(model: Model, target: Model) -> ModelDrafter:
    """The drafter for a draft model with any tokenizer."""
    try:
        target.tokenizer.check_drafter(model.tokenizer)
    except ModelError:
        return ForeignDrafter(model, target)
    return ModelDrafter(model, target)
