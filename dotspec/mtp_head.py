"""The multi-token-prediction head: one more block that guesses the token after the next.

The trunk's hidden state h[i] predicted token x[i+1]. The head takes that *pair* and predicts x[i+2]:

    y = norm(block(eh_proj(concat(enorm(embed(x[i+1])), hnorm(h[i])))))         logits = output(y)

To guess further, it pairs its own y with its own guess. The block has a cache of its own, with pair i at position i.
Rows made from y are only stand-ins: they are dropped after each round, and the accepted ones are written again from
the trunk's true states. A cache row needs just keys and values, so that *refresh* skips most of the block.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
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
    """One sequence's state in the head."""

    caches: list[State]  # one for each of the head's blocks
    waiting: list[np.ndarray] = field(default_factory=list)  # trunk states that are in no cache yet, oldest first
    chain: list[np.ndarray] = field(default_factory=list)  # this round's states: the trunk's last, then each y
    can_rewind = False  # the trunk's earlier states are gone

    def end_round(self) -> None:
        self.chain = []
        for cache in self.caches:
            cache.commit(0)

    def copy(self, length: int) -> MtpState:
        return MtpState([cache.copy(cache.length) for cache in self.caches], [row.copy() for row in self.waiting])

    def arrays(self) -> list[np.ndarray]:
        return [*self.waiting, *(array for cache in self.caches for array in cache.arrays())]


class Head(Protocol):
    """What the MTP decoder needs. Every list has an entry for each sequence."""

    def create_state(self) -> MtpState: ...

    def output(self, depth: int) -> Output:
        """What scores the rows that `step` returns for draft number `depth`, counted from 0."""

    def refresh(self, states: list[MtpState], texts: list[list[int]]) -> None:
        """Take in every waiting trunk state but the last, which the next draft starts from."""

    def step(self, depth: int, states: list[MtpState], targets: list[State], texts: list[list[int]]) -> np.ndarray:
        """Pair the end of each chain with the last token of its text, drafts included, and extend the chain."""


class NextNBlock:
    def __init__(self, weights: Weights, index: int, read_block: BlockReader, trunk: Any) -> None:
        weights, shape = weights.block(index), (trunk.vocab_size, weights.dim)
        self.layout = Layout()
        self.enorm, self.hnorm = Norm.read(weights, "nextn.enorm"), Norm.read(weights, "nextn.hnorm")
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
        self._passes = {
            whole: Recorded(trunk.backend, functools.partial(self._record, whole)) for whole in (False, True)
        }

    def _record(self, whole: bool, tape: Tape, embedded: np.ndarray, hidden: np.ndarray) -> np.ndarray:
        pairs = tape.empty(len(hidden), 2, hidden.shape[1])
        self.enorm(tape, embedded, out=pairs[:, 0])
        self.hnorm(tape, hidden, out=pairs[:, 1])
        x = self.eh_proj(tape, pairs.reshape(len(pairs), -1))
        if not whole:
            self.block.mixer.remember(tape, self.block.mixer_norm(tape, x))  # type: ignore[attr-defined]
            return x[:0]
        self.block(tape, x)
        return self.norm(tape, x)

    def forward(
        self, caches: list[State], tokens: list[list[int]], hidden: list[list[np.ndarray]], *, whole: bool, keep: bool
    ) -> np.ndarray:
        """Append pairs to each cache, for good if `keep`. Only a `whole` forward computes and returns y."""
        counts = [len(run) for run in tokens]
        spans = advance_all(caches, counts, [0] * len(counts) if keep else counts)
        embedded = self.embedding.rows([token for run in tokens for token in run])
        return self._passes[whole](embedded, np.array([row for run in hidden for row in run]), spans=spans)


class NextNHead:
    """Block j makes draft j, and the last block makes all the deeper ones."""

    def __init__(self, blocks: list[NextNBlock]) -> None:
        self.blocks = blocks

    def create_state(self) -> MtpState:
        return MtpState([State(block.layout) for block in self.blocks])

    def output(self, depth: int) -> Output:
        return self.blocks[min(depth, len(self.blocks) - 1)].output

    def refresh(self, states: list[MtpState], texts: list[list[int]]) -> None:
        behind = [(state, text) for state, text in zip(states, texts, strict=True) if len(state.waiting) > 1]
        if not behind:
            return
        hidden = [state.waiting[:-1] for state, _ in behind]
        tokens = [text[state.caches[0].length + 1 :][: len(state.waiting) - 1] for state, text in behind]
        for index, block in enumerate(self.blocks):
            block.forward([state.caches[index] for state, _ in behind], tokens, hidden, whole=False, keep=True)
        for state, _ in behind:
            state.waiting = state.waiting[-1:]

    def step(self, depth: int, states: list[MtpState], targets: list[State], texts: list[list[int]]) -> np.ndarray:
        index = min(depth, len(self.blocks) - 1)
        block, caches = self.blocks[index], [state.caches[index] for state in states]
        if 0 < depth == index:  # this block's first turn: it has not seen the round's earlier pairs
            earlier = [text[-depth - 1 : -1] for text in texts]
            block.forward(caches, earlier, [state.chain[:-1] for state in states], whole=False, keep=False)
        newest = [text[-1:] for text in texts]
        y = block.forward(caches, newest, [state.chain[-1:] for state in states], whole=True, keep=False)
        for state, row in zip(states, y, strict=True):
            state.chain.append(row)
        return y
