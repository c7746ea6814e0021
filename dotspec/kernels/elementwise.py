"""The light kernels: norms, gates, rotary positions and the mixing of experts.

Each takes float32 arrays (rows, width) or (rows, heads, width), and treats every vector on its own.
"""

from __future__ import annotations

import math
from enum import IntEnum

import numpy as np

from dotspec.kernels.kernel import Rows, kernel, row, share
from dotspec.kernels.simd import LANES, Floats, Words, fma, lane_sum, load_some, sigmoid, splat, store_some
from dotspec.kernels.spans import Spans, span_at
from dotspec.kernels.tape import Tape


def _tasks(tape: Tape, x: np.ndarray) -> int:
    return tape.tasks(x.size, x.size // x.shape[-1])


def _rms_norm_twin(out: np.ndarray, x: np.ndarray, weight: np.ndarray, eps: float) -> None:
    out[:] = x / np.sqrt(np.square(x, order="C").mean(-1, keepdims=True) + eps) * weight


@kernel(_rms_norm_twin)
def _rms_norm(task: int, tasks: int, out: Rows, x: Rows, weight: Floats, eps: float) -> None:
    for i in share(x.size, task, tasks):
        source, target, squares = row(x, i), row(out, i), splat(0.0)
        for at in range(0, x.width, LANES):
            value = load_some(source + at, x.width - at)
            squares = fma(value, value, squares)
        scale = 1 / math.sqrt(lane_sum(squares) / x.width + eps)
        for at in range(0, x.width, LANES):
            left = x.width - at
            store_some(target + at, load_some(source + at, left) * scale * load_some(weight + at, left), left)


def rms_norm(tape: Tape, x: np.ndarray, weight: np.ndarray, eps: float, out: np.ndarray | None = None) -> np.ndarray:
    out = tape.empty(*x.shape) if out is None else out
    assert out.shape == x.shape and weight.shape == x.shape[-1:]
    tape.add(_rms_norm, _tasks(tape, x), out, x, weight, eps)
    return out


class Op(IntEnum):
    """How `combine` joins a and b. The gates compute gate(a) * b."""

    COPY, ADD, MULTIPLY, SIGMOID, SILU, GELU = range(6)


GELU_1, GELU_3 = 1.5957691216057308, 0.07135481627260025  # the tanh form is a * sigmoid(GELU_1 a + GELU_3 a**3)


def sigmoid_twin(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(np.minimum(-x, 80)))


def _combine_twin(out: np.ndarray, a: np.ndarray, b: np.ndarray, op: Op) -> None:
    out[:] = {
        Op.COPY: lambda: a,
        Op.ADD: lambda: a + b,
        Op.MULTIPLY: lambda: a * b,
        Op.SIGMOID: lambda: sigmoid_twin(a) * b,
        Op.SILU: lambda: a * sigmoid_twin(a) * b,
        Op.GELU: lambda: a * sigmoid_twin(a * (GELU_1 + GELU_3 * a * a)) * b,
    }[op]()


@kernel(_combine_twin)
def _combine(task: int, tasks: int, out: Rows, a: Rows, b: Rows, op: int) -> None:
    for i in share(out.size, task, tasks):
        target, first, second = row(out, i), row(a, i), row(b, i)
        for at in range(0, out.width, LANES):
            left = out.width - at
            x, y = load_some(first + at, left), load_some(second + at, left)
            if op == Op.ADD:
                x += y
            elif op == Op.MULTIPLY:
                x *= y
            elif op == Op.SIGMOID:
                x = sigmoid(x) * y
            elif op != Op.COPY:
                x = x * sigmoid(x if op == Op.SILU else x * fma(x * x, GELU_3, GELU_1)) * y
            store_some(target + at, x, left)


def combine(tape: Tape, op: Op, a: np.ndarray, b: np.ndarray | float, out: np.ndarray | None = None) -> np.ndarray:
    """Join a with b, which may be one vector or one number. The result replaces a, unless `out` is given."""
    out = a if out is None else out
    b = b if isinstance(b, np.ndarray) else np.full(a.shape[-1], b, np.float32)
    tape.add(_combine, _tasks(tape, out), out, np.broadcast_to(a, out.shape), np.broadcast_to(b, out.shape), op)
    return out


def copy(tape: Tape, x: np.ndarray, out: np.ndarray) -> np.ndarray:
    return combine(tape, Op.COPY, x, x, out)


def _turns_twin(out: np.ndarray, frequencies: np.ndarray, spans: Spans) -> None:
    positions = np.concatenate([span.position + np.arange(span.rows) for span in spans])
    angles = positions[:, None] * frequencies.astype(np.float64)
    out[:] = np.concatenate([np.cos(angles), np.sin(angles)], axis=1)


@kernel(_turns_twin)
def _turns(task: int, tasks: int, out: Rows, frequencies: Floats, spans: Words) -> None:
    span, pairs = span_at(spans, task), out.width // 2
    for i in range(span.rows):
        turn = row(out, span.row + i)
        for pair in range(pairs):
            angle = (span.position + i) * frequencies[pair]
            turn[pair], turn[pairs + pair] = math.cos(angle), math.sin(angle)


def _rotate_twin(x: np.ndarray, turns: np.ndarray, step: int, gap: int) -> None:
    cos, sin = np.split(turns[:, None], 2, axis=-1)
    first = step * np.arange(cos.shape[-1])
    a, b = x[..., first], x[..., first + gap]
    x[..., first], x[..., first + gap] = a * cos - b * sin, a * sin + b * cos


@kernel(_rotate_twin)
def _rotate(task: int, tasks: int, x: Rows, turns: Rows, step: int, gap: int) -> None:
    pairs = turns.width // 2
    for i in share(x.size, task, tasks):
        vector, turn = row(x, i), row(turns, i // x.heads)
        for pair in range(pairs):
            a, b, cos, sin = vector[pair * step], vector[pair * step + gap], turn[pair], turn[pairs + pair]
            vector[pair * step], vector[pair * step + gap] = a * cos - b * sin, a * sin + b * cos


def rotate(tape: Tape, x: np.ndarray, frequencies: np.ndarray, adjacent: bool) -> np.ndarray:
    """Turn pairs at the start of each head of x, in place, by the row's position times each pair's frequency."""
    assert 2 * len(frequencies) <= x.shape[-1]
    key = frequencies.tobytes()
    if key not in tape.shared:  # every row's cosines, then its sines
        tape.shared[key] = tape.empty(len(x), 2 * len(frequencies))
        tape.add(_turns, len(tape.spans.table), tape.shared[key], frequencies, tape.spans)
    turns = tape.shared[key]
    tape.add(_rotate, _tasks(tape, x), x, turns, *((2, 1) if adjacent else (1, turns.shape[-1] // 2)))
    return x


def _mix_twin(out: np.ndarray, x: np.ndarray, slots: np.ndarray, weights: np.ndarray) -> None:
    for slot, weight in zip(slots.reshape(weights.shape).T, weights.T, strict=True):
        out += x[slot] * weight[:, None]


@kernel(_mix_twin)
def _mix(task: int, tasks: int, out: Rows, x: Rows, slots: Words, weights: Rows) -> None:
    for i in share(out.size, task, tasks):
        for j in range(weights.width):
            target, source, weight = row(out, i), row(x, slots[i * weights.width + j]), row(weights, i)[j]
            for at in range(0, out.width, LANES):
                left = out.width - at
                store_some(target + at, fma(load_some(source + at, left), weight, load_some(target + at, left)), left)


def mix(tape: Tape, out: np.ndarray, x: np.ndarray, slots: np.ndarray, weights: np.ndarray) -> None:
    """out[i] += sum over j of weights[i, j] * x[slots[i, j]], in the order of j."""
    tape.add(_mix, _tasks(tape, out), out, x, slots, weights)
