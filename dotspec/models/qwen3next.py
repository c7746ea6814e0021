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
    grouped = True

    def read_projections(self, weights: Weights) -> list[Linear]:
        sizes = {"attn_qkv": self.recurrence.channels, "attn_gate": self.recurrence.inner}
        if weights.has("ssm_in"):
            sizes = {"ssm_in": sum(sizes.values())}
        return [Linear(weights, name, size) for name, size in (sizes | {"ssm_ba": 2 * self.recurrence.heads}).items()]

    def inputs(self, tape: Tape, x: np.ndarray) -> list[np.ndarray]:
        *wide, both = project(tape, x, *self.projections)
        group = self.recurrence.heads // self.recurrence.key_heads
        if len(wide) == 1:  # early files keep q, k, v and the gate in one matrix
            width = self.recurrence.key_width
            parts = self._ungroup(tape, wide[0], [width, width, group * width, group * width])
            wide = np.split(parts, [self.recurrence.channels], axis=1)
        return [*wide, *np.split(self._ungroup(tape, both, [group, group]), 2, axis=1)]

    def _ungroup(self, tape: Tape, x: np.ndarray, sizes: list[int]) -> np.ndarray:
        """From each key head's parts of these sizes, to each part for all key heads."""
        key_heads = self.recurrence.key_heads
        out = tape.empty(*x.shape)
        cuts = np.cumsum(sizes[:-1])
        sources = np.split(split_heads(x, key_heads), cuts, -1)
        for source, target in zip(sources, np.split(out, cuts * key_heads, -1), strict=True):
            copy(tape, source, split_heads(target, key_heads))
        return out


class Qwen3Next(Qwen35Moe):
    delta_net = GroupedDeltaNet
