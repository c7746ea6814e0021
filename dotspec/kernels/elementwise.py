"""The light kernels: norms, gates, rotary positions and the mixing of experts.

Each takes float32 arrays (rows, width) or (rows, heads, width), and treats every vector on its own.
"""

from __future__ import annotations

import math
from enum import IntEnum

import numpy as np

from dotspec.kernels.kernel import Rows, kernel, row, share
from dotspec.kernels.simd import (
    LANES,
    Floats,
    Vector,
    Words,
    fma,
    if_greater,
    jit,
    lane_sum,
    load_some,
    sigmoid,
    splat,
    store_some,
)
from dotspec.kernels.spans import Spans, span_at
from dotspec.kernels.tape import Tape


def _tasks(tape: Tape, x: np.ndarray) -> int:
    return tape.tasks(x.size, x.size // x.shape[-1])


def _rms_norm_twin(out: np.ndarray, x: np.ndarray, weight: np.ndarray, eps: float) -> None:
    out[:] = x / np.sqrt(np.square(x, order="C").mean(-1, keepdims=True) + eps) * weight


@kernel(_rms_norm_twin)
def _rms_norm(task: int, tasks: int, out: Rows, x: Rows, weight: Floats, eps: float) -> None:
    for i in share(x.size, task, tasks):
        source = row(x, i)
        target = row(out, i)
        squares = splat(0.0)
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
    """How `combine` joins a and b. The gates compute gate(a) * b. SQUARED_RELU is max(a, 0) * b, with b = a."""

    COPY, ADD, MULTIPLY, SIGMOID, SILU, GELU, SQUARED_RELU, CLAMPED_SWIGLU = range(8)


GELU_1, GELU_3 = 1.5957691216057308, 0.07135481627260025  # the tanh form is a * sigmoid(GELU_1 a + GELU_3 a**3)
# gpt-oss's activation is a * sigmoid(slope * a) * (b + 1), with a and |b| clamped to the limit.
SWIGLU_SLOPE = 1.702
SWIGLU_LIMIT = 7.0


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
        Op.SQUARED_RELU: lambda: np.maximum(a, 0) * b,
        Op.CLAMPED_SWIGLU: lambda: _clamped_swiglu_twin(np.minimum(a, SWIGLU_LIMIT), b),
    }[op]()


def _clamped_swiglu_twin(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a * sigmoid_twin(SWIGLU_SLOPE * a) * (b.clip(-SWIGLU_LIMIT, SWIGLU_LIMIT) + 1)


@jit
def _at_most(x: Vector, limit: float) -> Vector:
    """Unlike `maximum`, this and its mirror keep NaN."""
    return if_greater(x, limit, limit, x)


@jit
def _at_least(x: Vector, limit: float) -> Vector:
    return if_greater(limit, x, limit, x)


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
            elif op == Op.SQUARED_RELU:
                x = _at_least(x, 0.0) * y
            elif op == Op.CLAMPED_SWIGLU:
                x = _at_most(x, SWIGLU_LIMIT)
                x = x * sigmoid(x * SWIGLU_SLOPE) * (_at_least(_at_most(y, SWIGLU_LIMIT), -SWIGLU_LIMIT) + 1.0)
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


def _turns_twin(out: np.ndarray, frequencies: np.ndarray, magnitude: float, spans: Spans) -> None:
    positions = np.concatenate([span.position + np.arange(span.rows) for span in spans])
    angles = positions[:, None] * frequencies.astype(np.float64)
    out[:] = magnitude * np.concatenate([np.cos(angles), np.sin(angles)], axis=1)


@kernel(_turns_twin)
def _turns(task: int, tasks: int, out: Rows, frequencies: Floats, magnitude: float, spans: Words) -> None:
    span = span_at(spans, task)
    pairs = out.width // 2
    for i in range(span.rows):
        turn = row(out, span.row + i)
        for pair in range(pairs):
            angle = (span.position + i) * frequencies[pair]
            turn[pair] = magnitude * math.cos(angle)
            turn[pairs + pair] = magnitude * math.sin(angle)


def _rotate_twin(x: np.ndarray, turns: np.ndarray, step: int, gap: int) -> None:
    cos, sin = np.split(turns[:, None], 2, axis=-1)
    first = step * np.arange(cos.shape[-1])
    a, b = x[..., first], x[..., first + gap]
    x[..., first], x[..., first + gap] = a * cos - b * sin, a * sin + b * cos


@kernel(_rotate_twin)
def _rotate(task: int, tasks: int, x: Rows, turns: Rows, step: int, gap: int) -> None:
    pairs = turns.width // 2
    for i in share(x.size, task, tasks):
        vector = row(x, i)
        turn = row(turns, i // x.heads)
        for pair in range(pairs):
            a, b = vector[pair * step], vector[pair * step + gap]
            cos, sin = turn[pair], turn[pairs + pair]
            vector[pair * step], vector[pair * step + gap] = a * cos - b * sin, a * sin + b * cos


def rotate(tape: Tape, x: np.ndarray, frequencies: np.ndarray, adjacent: bool, magnitude: float = 1) -> np.ndarray:
    """Turn pairs at the start of each head of x, in place, by the row's position times each pair's frequency."""
    assert 2 * len(frequencies) <= x.shape[-1]
    key = frequencies.tobytes(), magnitude
    if key not in tape.shared:  # every row's cosines, then its sines
        tape.shared[key] = tape.empty(len(x), 2 * len(frequencies))
        tape.add(_turns, len(tape.spans.table), tape.shared[key], frequencies, magnitude, tape.spans)
    turns = tape.shared[key]
    tape.add(_rotate, _tasks(tape, x), x, turns, *((2, 1) if adjacent else (1, turns.shape[-1] // 2)))
    return x


def _scale_by_position_twin(x: np.ndarray, growth: float, period: int, spans: Spans) -> None:
    positions = np.concatenate([span.position + np.arange(span.rows) for span in spans])
    x *= (1 + growth * np.log1p(positions // period)).astype(np.float32)[:, None, None]


@kernel(_scale_by_position_twin)
def _scale_by_position(task: int, tasks: int, x: Rows, growth: float, period: int, spans: Words) -> None:
    span = span_at(spans, task)
    for i in range(span.rows):
        scale = 1 + growth * math.log1p((span.position + i) // period)
        for head in range(x.heads):
            vector = row(x, (span.row + i) * x.heads + head)
            for at in range(0, x.width, LANES):
                store_some(vector + at, load_some(vector + at, x.width - at) * scale, x.width - at)


def scale_by_position(tape: Tape, x: np.ndarray, growth: float, period: int) -> np.ndarray:
    """Multiply x (rows, heads, width), in place, by 1 + growth * ln(1 + position // period)."""
    tape.add(_scale_by_position, len(tape.spans.table), x, growth, period, tape.spans)
    return x


def _mix_twin(out: np.ndarray, x: np.ndarray, slots: np.ndarray, weights: np.ndarray) -> None:
    for slot, weight in zip(slots.reshape(weights.shape).T, weights.T, strict=True):
        out += x[slot] * weight[:, None]


@kernel(_mix_twin)
def _mix(task: int, tasks: int, out: Rows, x: Rows, slots: Words, weights: Rows) -> None:
    for i in share(out.size, task, tasks):
        for j in range(weights.width):
            target = row(out, i)
            source = row(x, slots[i * weights.width + j])
            weight = row(weights, i)[j]
            for at in range(0, out.width, LANES):
                left = out.width - at
                store_some(target + at, fma(load_some(source + at, left), weight, load_some(target + at, left)), left)


def mix(tape: Tape, out: np.ndarray, x: np.ndarray, slots: np.ndarray, weights: np.ndarray) -> None:
    """out[i] += sum over j of weights[i, j] * x[slots[i, j]], in the order of j."""
    tape.add(_mix, _tasks(tape, out), out, x, slots, weights)
