"""Qwen3-Next (`qwen3next`): Qwen3.5 with experts, except for the order of the delta net's heads.

Qwen3.5's files deal the value heads out in turn, so that head h reads key head h % key_heads. Here they come in groups,
one for each key head, and so do the rows of the fused projections.
"""

import numpy as np

from dotspec.kernels.elementwise import copy
from dotspec.kernels.tape import Tape
from dotspec.models.qwen35_hybrid import DeltaNet, Qwen35Moe
from dotspec.nn.layers import Linear, project, split_heads
from dotspec.nn.weights import Weights


class GroupedDeltaNet(DeltaNet):
    def read_projections(self, weights: Weights, channels: int, inner: int) -> list[Linear]:
        sizes = {"ssm_in": channels + inner} if weights.has("ssm_in") else {"attn_qkv": channels, "attn_gate": inner}
        return [Linear(weights, name, size) for name, size in (sizes | {"ssm_ba": 2 * self.heads}).items()]

    def inputs(self, tape: Tape, x: np.ndarray) -> list[np.ndarray]:
        *wide, both = project(tape, x, *self.projections)
        group = self.heads // self.key_heads
        if len(wide) == 1:  # early files keep q, k, v and the gate in one matrix
            parts = self._ungroup(tape, wide[0], [self.width, self.width, group * self.width, group * self.width])
            wide = np.split(parts, [-self.heads * self.width], axis=1)
        return [*wide, *np.split(self._ungroup(tape, both, [group, group]), 2, axis=1)]

    def _ungroup(self, tape: Tape, x: np.ndarray, sizes: list[int]) -> np.ndarray:
        """From each key head's parts of these sizes, to each part for all key heads."""
        out, cuts = tape.empty(*x.shape), np.cumsum(sizes[:-1])
        sources, targets = np.split(split_heads(x, self.key_heads), cuts, -1), np.split(out, cuts * self.key_heads, -1)
        for source, target in zip(sources, targets, strict=True):
            copy(tape, source, split_heads(target, self.key_heads))
        return out

    def normed(self, tape: Tape, q: np.ndarray, k: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each value head gets a copy of its own."""
        group = self.heads // self.key_heads
        queries, keys = (tape.empty(len(q), self.heads, self.width) for _ in "qk")
        for member in range(group):
            self.q_norm(tape, q, out=queries[:, member::group])
            self.k_norm(tape, k, out=keys[:, member::group])
        return queries, keys


class Qwen3Next(Qwen35Moe):
    delta_net = GroupedDeltaNet
