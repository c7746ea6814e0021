"""The parts of mixers that keep a state of fixed size, in place of attention's growing cache."""

import numpy as np

from dotspec.kernels.convolution import MOST_TAPS, convolve
from dotspec.kernels.elementwise import Op, combine
from dotspec.kernels.recurrence import WIDEST_KEY, Rule, gates, recur, state_sizes
from dotspec.kernels.tape import Tape
from dotspec.kv_cache import Layout
from dotspec.nn.layers import Linear, Norm, project, split_heads
from dotspec.nn.weights import Weights


class Convolution:
    """Each channel is mixed with its own last few values. `key` says how many."""

    def __init__(self, weights: Weights, layout: Layout, name: str, key: str, channels: int, *, silu: bool) -> None:
        count = weights.file.integer(key, maximum=MOST_TAPS)
        self.taps = weights.floats(name, channels, count).T.copy()
        bias = weights.optional(f"{name}.bias", channels)
        self.bias = np.zeros(channels, np.float32) if bias is None else bias
        self.silu = silu
        self.claim = layout.claim(ring_width=channels, history=count)

    def __call__(self, tape: Tape, x: np.ndarray) -> np.ndarray:
        return convolve(tape, x, self.taps, self.bias, self.claim, self.silu)


class Recurrence:
    """The delta rule or Mamba-2's scan, with its gates. kernels/recurrence.py has the formulas."""

    def __init__(self, weights: Weights, layout: Layout, *, corrects: bool, grouped: bool) -> None:
        """If `grouped`, consecutive value heads share a key head. Otherwise they are dealt out to them in turn."""
        file = weights.file
        self.heads = file.integer("ssm.time_step_rank")
        self.key_heads = file.integer("ssm.group_count")
        self.key_width = file.integer("ssm.state_size", maximum=WIDEST_KEY)
        self.inner = file.integer("ssm.inner_size", self.heads * self.key_width)  # the width of all values together
        self.channels = 2 * self.key_heads * self.key_width + self.inner  # and with all queries and keys
        weights.require(self.key_width % 4 == 0, f"ssm.state_size is {self.key_width}, which is no multiple of 4")
        weights.require(self.heads % self.key_heads == 0, "ssm.time_step_rank is no multiple of ssm.group_count")
        weights.require(self.inner % self.heads == 0, "ssm.inner_size is no multiple of ssm.time_step_rank")
        self.rate = weights.per_head("ssm_a", self.heads)
        self.bias = weights.floats("ssm_dt.bias", self.heads)
        self.rule = Rule(corrects, self.heads // self.key_heads if grouped else 1)
        self.claim = layout.claim(*state_sizes(self.heads, self.key_width, self.inner // self.heads))

    def __call__(
        self, tape: Tape, q: np.ndarray, k: np.ndarray, v: np.ndarray, decay: np.ndarray, beta: np.ndarray
    ) -> np.ndarray:
        gates(tape, decay, beta, self.rate, self.bias, self.rule)
        return recur(tape, q, k, v, decay, beta, self.claim, self.rule)


class Mamba2:
    """In its papers' letters, v is x, k is B, q is C, and `skip` is D."""

    def __init__(self, weights: Weights, layout: Layout) -> None:
        self.recurrence = recurrence = Recurrence(weights, layout, corrects=False, grouped=True)
        inner = recurrence.inner
        groups = recurrence.key_heads
        self.input = Linear(weights, "ssm_in", [inner, recurrence.channels, recurrence.heads])
        self.convolution = Convolution(weights, layout, "ssm_conv1d", "ssm.conv_kernel", recurrence.channels, silu=True)
        self.skip = weights.per_head("ssm_d", recurrence.heads).repeat(inner // recurrence.heads)
        self.group_norm = Norm.scaling(1, inner // groups, weights.file.number("ssm.norm_epsilon", 0) or weights.eps)
        self.norm_weight = weights.floats("ssm_norm", groups, inner // groups)
        self.output = Linear(weights, "ssm_out", weights.dim, inner)

    def __call__(self, tape: Tape, x: np.ndarray, add_to: np.ndarray | None = None) -> np.ndarray:
        recurrence = self.recurrence
        groups = recurrence.key_heads
        gate, vkq, step = project(tape, x, self.input)
        v, kq = np.split(self.convolution(tape, vkq), [recurrence.inner], axis=1)
        k, q = np.split(split_heads(kq, 2 * groups), 2, axis=1)
        y = recurrence(tape, q, k, split_heads(v, recurrence.heads), step, tape.empty(*step.shape)).reshape(v.shape)
        combine(tape, Op.ADD, y, combine(tape, Op.MULTIPLY, v, self.skip))
        y = self.group_norm(tape, split_heads(combine(tape, Op.SILU, gate, y), groups))
        return self.output(tape, combine(tape, Op.MULTIPLY, y, self.norm_weight).reshape(v.shape), add_to)
