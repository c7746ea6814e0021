"""The multi-token-prediction head: one more block that guesses the token after the next.

The trunk's hidden state h[i] predicted token x[i+1]. The head takes that *pair* and predicts x[i+2]:

    y = norm(block(eh_proj(concat(enorm(embed(x[i+1])), hnorm(h[i])))))         logits = output(y)

To guess further, it pairs its own y with its own guess. The block has a cache of its own, with pair i at position i.
Rows made from y are only stand-ins: they are dropped after each round, and the accepted ones are written again from
the trunk's true states. A cache row needs just keys and values, so that catch-up skips most of the block.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from dotspec.gguf_loader import Tensor
from dotspec.kernels.tape import Recorded, Tape
from dotspec.kv_cache import Layout, State, advance_all
from dotspec.nn.layers import BlockReader, Linear, Norm
from dotspec.nn.output import Output
from dotspec.nn.weights import Weights


@dataclass
class MtpState:
    """What a head remembers of one sequence."""

    caches: list[State]  # one for each of its blocks

    def forget_guesses(self) -> None:
        for cache in self.caches:
            cache.commit(0)

    def copy(self) -> MtpState:
        return replace(self, caches=[cache.copy(cache.length) for cache in self.caches])

    def arrays(self) -> list[np.ndarray]:
        return [array for cache in self.caches for array in cache.arrays()]


class Head(Protocol):
    """Each list has an entry for each sequence. `hidden` and `tokens` hold pairs: a state, and the token after it."""

    def create_state(self) -> MtpState: ...

    def output(self, depth: int) -> Output:
        """What scores draft number `depth`, counted from 0."""

    def remember(self, states: list[MtpState], hidden: list[list[np.ndarray]], tokens: list[list[int]]) -> None:
        """Write pairs with the trunk's states into the cache, and commit them."""

    def step(
        self, states: list[MtpState], hidden: list[list[np.ndarray]], tokens: list[list[int]], targets: list[State]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Run the last of this round's pairs. Returns the rows to pair with the next guess, and those to score."""


class NextNBlock:
    def __init__(self, weights: Weights, index: int, read_block: BlockReader, trunk: Any) -> None:
        weights = weights.block(index)
        shape = trunk.vocab_size, weights.dim
        self.layout = Layout()
        self.enorm = Norm.read(weights, "nextn.enorm")
        self.hnorm = Norm.read(weights, "nextn.hnorm")
        self.eh_proj = Linear(weights, "nextn.eh_proj", weights.dim, 2 * weights.dim)
        self.block = read_block(weights, index, self.layout)
        weights.require(hasattr(self.block.mixer, "remember"), f"the MTP block {index} is not an attention block")
        self.embedding: Tensor = trunk.embedding
        self.norm: Norm = trunk.output_norm
        self.output: Output = trunk.output
        if weights.has("nextn.embed_tokens"):
            self.embedding = weights.tensor("nextn.embed_tokens", *shape)
        if weights.has("nextn.shared_head_norm"):
            self.norm = Norm.read(weights, "nextn.shared_head_norm")
        if weights.has("nextn.shared_head_head"):
            self.output = Output(trunk.backend, weights.matrix("nextn.shared_head_head", *shape))
        self._remember = Recorded(trunk.backend, self._record_keys_and_values)
        self._predict = Recorded(trunk.backend, self._record_block)

    def remember(self, caches: list[State], hidden: list[list[np.ndarray]], tokens: list[list[int]]) -> None:
        """Append pairs to each cache, as tentative rows."""
        self._run(self._remember, caches, hidden, tokens)

    def predict(self, caches: list[State], hidden: list[list[np.ndarray]], tokens: list[list[int]]) -> np.ndarray:
        """The same, and return each pair's y."""
        return self._run(self._predict, caches, hidden, tokens)

    def _run(
        self, recorded: Recorded, caches: list[State], hidden: list[list[np.ndarray]], tokens: list[list[int]]
    ) -> np.ndarray:
        counts = [len(run) for run in tokens]
        embedded = self.embedding.rows([token for run in tokens for token in run])
        states = np.array([row for run in hidden for row in run])
        return recorded(embedded, states, spans=advance_all(caches, counts, counts))

    def _join(self, tape: Tape, embedded: np.ndarray, hidden: np.ndarray) -> np.ndarray:
        pairs = tape.empty(len(hidden), 2, hidden.shape[1])
        self.enorm(tape, embedded, out=pairs[:, 0])
        self.hnorm(tape, hidden, out=pairs[:, 1])
        return self.eh_proj(tape, pairs.reshape(len(pairs), -1))

    def _record_block(self, tape: Tape, embedded: np.ndarray, hidden: np.ndarray) -> np.ndarray:
        x = self._join(tape, embedded, hidden)
        self.block(tape, x)
        return self.norm(tape, x)

    def _record_keys_and_values(self, tape: Tape, embedded: np.ndarray, hidden: np.ndarray) -> np.ndarray:
        x = self._join(tape, embedded, hidden)
        self.block.mixer.remember(tape, self.block.mixer_norm(tape, x))  # type: ignore[attr-defined]
        return x[:0]


class NextNHead:
    """Block j makes draft j, and the last block makes all the deeper ones."""

    def __init__(self, blocks: list[NextNBlock]) -> None:
        self.blocks = blocks

    def create_state(self) -> MtpState:
        return MtpState([State(block.layout) for block in self.blocks])

    def output(self, depth: int) -> Output:
        return self.blocks[min(depth, len(self.blocks) - 1)].output

    def remember(self, states: list[MtpState], hidden: list[list[np.ndarray]], tokens: list[list[int]]) -> None:
        for index, block in enumerate(self.blocks):
            caches = [state.caches[index] for state in states]
            block.remember(caches, hidden, tokens)
            for cache in caches:
                cache.commit(cache.tentative)

    def step(
        self, states: list[MtpState], hidden: list[list[np.ndarray]], tokens: list[list[int]], targets: list[State]
    ) -> tuple[np.ndarray, np.ndarray]:
        depth = len(tokens[0]) - 1
        index = min(depth, len(self.blocks) - 1)
        block = self.blocks[index]
        caches = [state.caches[index] for state in states]
        if 0 < depth == index:  # this block's first turn: it has not seen the round's earlier pairs
            block.remember(caches, [run[:-1] for run in hidden], [run[:-1] for run in tokens])
        y = block.predict(caches, [run[-1:] for run in hidden], [run[-1:] for run in tokens])
        return y, y
