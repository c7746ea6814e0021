"""A mixture of experts: each row goes through a few of many feed-forward networks.

Rows are sorted by the expert that they chose, so a pass reads each chosen expert once for all of its rows.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from dotspec.kernels.elementwise import Op, combine, mix
from dotspec.kernels.matmul import JOB_ROWS, make_jobs, matmul
from dotspec.kernels.tape import Tape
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


class Experts:
    def __init__(self, weights: Weights, router: Router = top_softmax, activation: Op = Op.SILU) -> None:
        self.count = weights.file.integer("expert_count")
        self.used = weights.file.integer("expert_used_count", maximum=self.count)
        self.width = width = weights.file.integer("expert_feed_forward_length")
        self.router, self.activation = router, activation
        stack = functools.partial(weights.matrix, active=self.used)
        if weights.has("ffn_gate_up_exps"):
            self.gate_up = [stack("ffn_gate_up_exps", self.count, 2 * width, weights.dim)]
        else:
            self.gate_up = [stack(f"ffn_{part}_exps", self.count, width, weights.dim) for part in ("gate", "up")]
        self.down = stack("ffn_down_exps", self.count, weights.dim, width)

    def __call__(self, tape: Tape, x: np.ndarray, logits: np.ndarray, add_to: np.ndarray) -> np.ndarray:
        visits = len(x) * self.used  # a visit is one row at one expert
        jobs = np.zeros((min(visits, self.count + visits // JOB_ROWS), 3), np.int64)
        order, slots = np.zeros(visits, np.int64), np.zeros(visits, np.int64)
        shares = np.zeros((len(x), self.used), np.float32)
        tape.host(self._route, logits, jobs, order, slots, shares)

        both, out = tape.empty(visits, 2 * self.width), tape.empty(visits, x.shape[1])
        matmul(tape, x, self.gate_up, np.split(both, len(self.gate_up), axis=1), jobs=jobs, order=order)
        gate, up = np.split(both, 2, axis=1)
        matmul(tape, combine(tape, self.activation, gate, up), [self.down], [out], jobs=jobs)
        mix(tape, add_to, out, slots, shares)
        return add_to

    def _route(
        self, logits: np.ndarray, jobs: np.ndarray, order: np.ndarray, slots: np.ndarray, shares: np.ndarray
    ) -> None:
        """Sort the visits: `order` is the row of each, and `slots` is where each row finds its own."""
        chosen, shares[:] = self.router(logits, self.used)
        visits = chosen.argsort(axis=None, kind="stable")
        order[:], slots[visits] = visits // self.used, np.arange(len(visits))
        counts = np.bincount(chosen.ravel())
        (visited,) = counts.nonzero()
        planned = make_jobs(list(zip(visited.tolist(), counts[visited].tolist(), strict=True)))
        jobs[: len(planned)], jobs[len(planned) :] = planned, 0
