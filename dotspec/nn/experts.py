"""A mixture of experts: each row goes through a few of many feed-forward networks.

Rows are sorted by the expert that they chose, so a pass reads each chosen expert once for all of its rows.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from dotspec.kernels.elementwise import Op, combine, mix, sigmoid_twin
from dotspec.kernels.matmul import JOB_ROWS, make_jobs, matmul
from dotspec.kernels.tape import Tape
from dotspec.nn.layers import FeedForward, Linear
from dotspec.nn.weights import Weights

# From the router's logits (rows, experts) and a count k, to each row's experts and their weights, both (rows, k).
Router = Callable[[np.ndarray, int], tuple[np.ndarray, np.ndarray]]


def softmax(x: np.ndarray) -> np.ndarray:
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def largest(x: np.ndarray, count: int) -> np.ndarray:
    """The columns of each row's largest values; among equals, the first."""
    return np.argsort(-x, axis=-1, kind="stable")[:, :count]


def top_softmax(logits: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The usual router: the best experts, with probabilities rescaled to sum to 1."""
    chosen = largest(logits, count)
    return chosen, softmax(logits[np.arange(len(logits))[:, None], chosen])


class GroupedRouter:
    """DeepSeek's router, which others have taken up. It picks the best groups, and then the best experts in those."""

    def __init__(self, weights: Weights, *, sigmoid: bool, normalise: bool = False) -> None:
        """`sigmoid` and `normalise` are a family's defaults."""
        file = weights.file
        count = file.integer("expert_count")
        used = file.integer("expert_used_count")
        self.bias = weights.optional("exp_probs_b.bias", count)
        self.sigmoid = (file.integer("expert_gating_func", 0, minimum=0, maximum=2) or 1 + sigmoid) == 2
        self.normalise = file.flag("expert_weights_norm", normalise)
        self.scale = file.number("expert_weights_scale", 1) or 1
        self.groups = file.integer("expert_group_count", 1, minimum=0) or 1
        self.groups_used = file.integer("expert_group_used_count", 1, minimum=0, maximum=self.groups) or 1
        enough = count % self.groups == 0 and count // self.groups * self.groups_used >= used
        weights.require(enough, "expert_group_count and expert_group_used_count do not fit expert_count")

    def __call__(self, logits: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        rows = np.arange(len(logits))[:, None]
        gates = sigmoid_twin(logits) if self.sigmoid else softmax(logits)
        merit = gates if self.bias is None else gates + self.bias  # the bias selects, and never weighs
        if self.groups > 1:
            grouped = merit.reshape(len(merit), self.groups, -1)
            best = largest(np.sort(grouped)[..., -2:].sum(-1), self.groups_used)
            kept = np.full_like(grouped, -np.inf)
            kept[rows, best] = grouped[rows, best]
            merit = kept.reshape(merit.shape)
        chosen = largest(merit, count)
        shares = gates[rows, chosen]
        if self.normalise:
            shares /= np.maximum(shares.sum(-1, keepdims=True), 2**-14)
        return chosen, shares * self.scale


class Experts:
    """Each is shaped as a `FeedForward`, on inputs of width `dim`."""

    def __init__(
        self, weights: Weights, router: Router = top_softmax, activation: Op = Op.SILU, dim: int | None = None
    ) -> None:
        file = weights.file
        dim = dim or weights.dim
        self.count = count = file.integer("expert_count")
        self.used = file.integer("expert_used_count", maximum=count)
        stated_width = file.integer("expert_feed_forward_length", 0)  # Mixtral's and Granite's files leave it out
        self.width = width = stated_width or weights.tensor("ffn_down_exps").shape[-1]
        self.router = router
        self.activation = activation
        self.parts = ["up"] if activation == Op.SQUARED_RELU else ["gate", "up"]
        stack = functools.partial(weights.matrix, active=self.used)
        if weights.has("ffn_gate_up_exps"):
            self.gate_up = [stack("ffn_gate_up_exps", count, len(self.parts) * width, dim)]
        else:
            self.gate_up = [stack(f"ffn_{part}_exps", count, width, dim) for part in self.parts]
        self.down = stack("ffn_down_exps", count, dim, width)
        self.gate_up_bias = None
        if weights.has("ffn_up_exps.bias"):
            self.gate_up_bias = np.hstack(
                [weights.floats(f"ffn_{part}_exps.bias", count, width) for part in self.parts]
            )
        self.down_bias = weights.optional("ffn_down_exps.bias", count, dim)

    def __call__(self, tape: Tape, x: np.ndarray, logits: np.ndarray, add_to: np.ndarray) -> np.ndarray:
        routes = Routes(len(x), self.used, self.count)
        tape.host(self._route, logits, routes)
        inner = tape.empty(len(routes.order), len(self.parts) * self.width)
        matmul(tape, x, self.gate_up, np.split(inner, len(self.gate_up), axis=1), jobs=routes.jobs, order=routes.order)
        gate_up = np.split(routes.add_bias(tape, inner, self.gate_up_bias), len(self.parts), axis=1)
        out = tape.empty(len(inner), x.shape[1])
        matmul(tape, combine(tape, self.activation, gate_up[0], gate_up[-1]), [self.down], [out], jobs=routes.jobs)
        mix(tape, add_to, routes.add_bias(tape, out, self.down_bias), routes.slots, routes.shares)
        return add_to

    def _route(self, logits: np.ndarray, routes: Routes) -> None:
        routes.fill(*self.router(logits, self.used))


class Routes:
    """Where the rows of one pass go. A *visit* is one row at one expert, and visits are sorted by expert."""

    def __init__(self, rows: int, used: int, experts: int) -> None:
        visits = rows * used
        self.jobs = np.zeros((min(visits, experts + visits // JOB_ROWS), 3), np.int64)  # for the matmul
        self.order = np.zeros(visits, np.int64)  # the row of each visit
        self.experts = np.zeros(visits, np.int64)  # and its expert
        self.slots = np.zeros(visits, np.int64)  # each row's visits
        self.shares = np.zeros((rows, used), np.float32)  # and their weights

    def fill(self, chosen: np.ndarray, shares: np.ndarray) -> None:
        visits = chosen.argsort(axis=None, kind="stable")
        self.order[:] = visits // chosen.shape[1]
        self.experts[:] = chosen.flat[visits]
        self.slots[visits] = np.arange(len(visits))
        self.shares[:] = shares
        counts = np.bincount(self.experts)
        (visited,) = counts.nonzero()
        jobs = make_jobs(list(zip(visited.tolist(), counts[visited].tolist(), strict=True)))
        self.jobs[: len(jobs)] = jobs
        self.jobs[len(jobs) :] = 0

    def add_bias(self, tape: Tape, x: np.ndarray, bias: np.ndarray | None) -> np.ndarray:
        """Add to each visit its own expert's row of `bias`."""
        if bias is not None:
            mix(tape, x, bias, self.experts, np.ones((len(x), 1), np.float32))
        return x


class RoutedExperts:
    """The whole layer: a router, its experts, and perhaps a shared expert that is always on."""

    def __init__(self, weights: Weights, experts: Experts, shared: FeedForward | None = None) -> None:
        self.router = Linear(weights, "ffn_gate_inp", experts.count)
        self.experts = experts
        self.shared = shared

    def __call__(self, tape: Tape, x: np.ndarray, add_to: np.ndarray | None = None) -> np.ndarray:
        assert add_to is not None  # experts only ever add
        if self.shared:
            self.shared(tape, x, add_to)
        return self.experts(tape, x, self.router(tape, x), add_to)
