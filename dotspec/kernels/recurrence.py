"""The gated delta rule and Mamba-2's scan, arranged so that a rejected draft needs no undoing.

Each value head has a matrix S (key by value), and every row changes it:

    delta = beta * (v - decay * S'k)      S = decay * S + k delta'      out = S'q

Mamba-2 is the same without the correction: delta = beta * v. Its papers write x, B, C and dt for v, k, q and beta.

Only rows that are certain change the stored S. A draft's row works on a copy in L1, and leaves (delta, k, decay)
in a small log. The next pass begins by folding the logged rows that were accepted into S, with the very same
instructions, while it has S in cache anyway.

S is stored as strips of LANES value columns, which are independent of each other.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from dotspec.kernels.elementwise import sigmoid_twin
from dotspec.kernels.kernel import Rows, kernel, row, share
from dotspec.kernels.simd import (
    LANES,
    Floats,
    Vector,
    Words,
    as_floats,
    fma,
    jit,
    load,
    load_some,
    prefetch,
    scratch,
    splat,
    store,
    store_some,
)
from dotspec.kernels.spans import Claim, Spans, ring_row, span_at
from dotspec.kernels.tape import Tape

WIDEST_KEY = 512  # a strip's copy lives on the stack. The width must also be a multiple of 4.


class Rule(NamedTuple):
    """Which recurrence a layer runs."""

    corrects: bool  # the delta rule, or else Mamba-2
    group: int = 1  # value head h reads key head h // group % (key heads)


def state_sizes(heads: int, key_width: int, value_width: int) -> tuple[int, int]:
    """What a layer must claim: floats for its matrices, and for one position of its log."""
    return heads * key_width * math.ceil(value_width / LANES) * LANES, heads * (value_width + key_width + 1)


def _gates_twin(decay: np.ndarray, beta: np.ndarray, rate: np.ndarray, bias: np.ndarray, corrects: int) -> None:
    step = np.logaddexp(0, decay + bias)
    decay[:] = np.exp(rate * step)
    beta[:] = sigmoid_twin(beta) if corrects else step


@kernel(_gates_twin)
def _gates(task: int, tasks: int, decay: Rows, beta: Rows, rate: Floats, bias: Floats, corrects: int) -> None:
    for i in share(decay.size, task, tasks):
        for head in range(decay.width):
            x = row(decay, i)[head] + bias[head]
            step = x if x > 20 else math.log1p(math.exp(x))
            row(decay, i)[head] = math.exp(rate[head] * step)
            row(beta, i)[head] = 1 / (1 + math.exp(-row(beta, i)[head])) if corrects else step


def gates(tape: Tape, decay: np.ndarray, beta: np.ndarray, rate: np.ndarray, bias: np.ndarray, rule: Rule) -> None:
    """In place, with step = softplus(decay + bias): `decay` becomes exp(rate * step).

    `beta` becomes its own sigmoid for the delta rule, and the step for Mamba-2.
    """
    tape.add(_gates, tape.tasks(32 * decay.size, len(decay)), decay, beta, rate, bias, int(rule.corrects))


def _recur_twin(
    out: np.ndarray,
    q: np.ndarray,
    k: np.ndarray,
    v: np.ndarray,
    decay: np.ndarray,
    beta: np.ndarray,
    spans: Spans,
    matrices_at: int,
    log_at: int,
    corrects: int,
    group: int,
) -> None:
    heads, value_width = v.shape[1:]
    key_width = k.shape[2]
    key_head = np.arange(heads) // group % k.shape[1]
    matrices_size, log_size = state_sizes(heads, key_width, value_width)
    for span in spans:
        strips = span.fixed[matrices_at:][:matrices_size].reshape(heads, -1, key_width, LANES).swapaxes(1, 2)
        state = strips.reshape(heads, key_width, -1)[..., :value_width].copy()
        for position in range(span.folded, span.position + span.rows):
            i = span.row + position - span.position
            entry = span.ring[position % span.ring_rows, log_at:][:log_size].reshape(heads, -1)
            if position >= span.position:
                key = k[i, key_head]
                fade = decay[i, :, None]
                correction = fade * (state * key[..., None]).sum(1) if corrects else 0
                entry[:] = np.concatenate([beta[i, :, None] * (v[i] - correction), key, fade], axis=1)
            delta, key, fade = np.split(entry, [value_width, -1], axis=1)
            state = fade[..., None] * state + key[..., None] * delta[:, None]
            if position >= span.position:
                out[i] = (state * q[i, key_head, :, None]).sum(1)
            if position == span.certain - 1:
                strips[:] = np.pad(state, ((0, 0), (0, 0), (0, -value_width % LANES))).reshape(strips.shape)


@jit
def _project(strip: Floats, x: Floats, width: int) -> Vector:
    """S'x, in four running sums to hide their latency."""
    a = b = c = d = splat(0.0)
    for i in range(0, width, 4):
        a = fma(load(strip), x[i], a)
        b = fma(load(strip + LANES), x[i + 1], b)
        c = fma(load(strip + 2 * LANES), x[i + 2], c)
        d = fma(load(strip + 3 * LANES), x[i + 3], d)
        strip += 4 * LANES
    return (a + b) + (c + d)


@jit
def _update_line(target: Floats, strip: Floats, j: int, fade: float, key: Floats, delta: Vector) -> Vector:
    line = fma(delta, key[j], load(strip + j * LANES) * fade)
    store(target + j * LANES, line)
    return line


@jit
def _update(
    target: Floats, strip: Floats, fade: float, key: Floats, delta: Vector, query: Floats, width: int, is_first: bool
) -> Vector:
    """target = fade * strip + key delta', and return target'query. A strip's first update prefetches the next strip."""
    a = b = c = d = splat(0.0)
    for j in range(0, width, 4):
        if is_first:
            for line in range(0, 4 * LANES, 16):
                prefetch(strip + ((width + j) * LANES + line))
        a = fma(_update_line(target, strip, j, fade, key, delta), query[j], a)
        b = fma(_update_line(target, strip, j + 1, fade, key, delta), query[j + 1], b)
        c = fma(_update_line(target, strip, j + 2, fade, key, delta), query[j + 2], c)
        d = fma(_update_line(target, strip, j + 3, fade, key, delta), query[j + 3], d)
    return (a + b) + (c + d)


@kernel(_recur_twin)
def _recur(
    task: int,
    tasks: int,
    out: Rows,
    q: Rows,
    k: Rows,
    v: Rows,
    decay: Rows,
    beta: Rows,
    spans: Words,
    matrices_at: int,
    log_at: int,
    corrects: int,
    group: int,
) -> None:
    """A task takes one value head of one sequence. An entry of its log is delta, then the key, then the decay."""
    span = span_at(spans, task // v.heads)
    head = task % v.heads
    key_head = head // group % k.heads
    strips = (v.width + LANES - 1) // LANES
    strip_size = k.width * LANES
    log_at += head * (v.width + k.width + 1)
    copy = scratch(strip_size)
    end = span.position + span.rows
    for strip in range(strips):
        at = strip * LANES
        left = v.width - at
        state = stored = as_floats(span.fixed) + (matrices_at + (head * strips + strip) * strip_size)
        for position in range(span.folded, end):
            i = span.row + position - span.position
            if position < span.position:  # logged by an earlier pass
                entry = ring_row(span, position) + log_at
                delta = load_some(entry + at, left)
                query = key = entry + v.width  # the result is not used
                fade = key[k.width]
            else:
                query = row(q, i * k.heads + key_head)
                key = row(k, i * k.heads + key_head)
                fade = row(decay, i)[head]
                delta = load_some(row(v, i * v.heads + head) + at, left)
                if corrects:
                    delta -= _project(state, key, k.width) * fade
                delta *= row(beta, i)[head]
                if position >= span.certain:
                    store_some(ring_row(span, position) + (log_at + at), delta, left)
            target = stored if position < span.certain else copy
            result = _update(target, state, fade, key, delta, query, k.width, position == span.folded)
            state = target
            if position >= span.position:
                store_some(row(out, i * v.heads + head) + at, result, left)

    for position in range(max(span.position, span.certain), end):  # last, as every strip read the older entries
        i = span.row + position - span.position
        key = row(k, i * k.heads + key_head)
        logged_key = ring_row(span, position) + (log_at + v.width)
        for at in range(0, k.width, LANES):
            store_some(logged_key + at, load_some(key + at, k.width - at), k.width - at)
        logged_key[k.width] = row(decay, i)[head]


def recur(
    tape: Tape,
    q: np.ndarray,
    k: np.ndarray,
    v: np.ndarray,
    decay: np.ndarray,
    beta: np.ndarray,
    claim: Claim,
    rule: Rule,
) -> np.ndarray:
    """q, k and v are (rows, heads, width), and the gates (rows, value heads). `claim` is of `state_sizes`."""
    assert q.shape == k.shape and k.shape[2] % 4 == 0 and k.shape[2] <= WIDEST_KEY
    out = tape.empty(*v.shape)
    tasks = len(tape.spans.table) * v.shape[1]
    tape.add(_recur, tasks, out, q, k, v, decay, beta, tape.spans, *claim, *map(int, rule))
    return out
