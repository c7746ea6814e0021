"""The gated delta rule and the short convolution before it, arranged so that a rejected draft needs no undoing.

Each value head has a matrix S (key by value), and every row changes it:

    delta = beta * (v - decay * S'k)      S = decay * S + k delta'      out = S'q

Only rows that are certain change the stored S. A draft's row works on a copy in L1, and leaves (delta, k, decay)
in a small log. The next pass begins by folding the logged rows that were accepted into S, with the very same
instructions, while it has S in cache anyway. The convolution keeps its last inputs in a ring, by position.

S is stored as strips of LANES value columns, which are independent of each other.
"""

from __future__ import annotations

import math

import numpy as np

from dotspec.kernels.elementwise import sigmoid_twin
from dotspec.kernels.kernel import Rows, kernel, row, share
from dotspec.kernels.simd import (
    LANES,
    Floats,
    Vector,
    Words,
    address_of,
    as_floats,
    as_words,
    fma,
    jit,
    load,
    load_some,
    prefetch,
    scratch,
    sigmoid,
    splat,
    store,
    store_some,
)
from dotspec.kernels.spans import Spans, span_at
from dotspec.kernels.tape import Tape

WIDEST_STATE = 512  # a strip's copy lives on the stack


def state_shapes(layers: int, heads: int, width: int, channels: int, ring: int) -> list[tuple[int, ...]]:
    """The shapes of a span's `matrices`, `log` and `inputs`."""
    strips = math.ceil(width / LANES)
    return [(layers, heads, strips, width, LANES), (layers, ring, heads, 2 * width + 1), (layers, ring, channels)]


def _convolve_twin(out: np.ndarray, x: np.ndarray, taps: np.ndarray, spans: Spans, layer: int, _: int) -> None:
    for span in spans:
        for i in range(span.rows):
            position, ring = span.position + i, span.inputs[layer]
            ring[position % span.ring] = x[span.row + i]
            total = (taps * ring[(position + 1 - len(taps) + np.arange(len(taps))) % span.ring]).sum(0)
            out[span.row + i] = total * sigmoid_twin(total)


@kernel(_convolve_twin)
def _convolve(task: int, tasks: int, out: Rows, x: Rows, taps: Rows, spans: Words, layer: int, parts: int) -> None:
    span = span_at(spans, task // parts)
    ring = as_floats(span.inputs) + layer * span.ring * x.width
    vectors = share((x.width + LANES - 1) // LANES, task % parts, parts)
    sources = as_words(address_of(scratch(2 * taps.size)))
    for i in range(span.rows):
        slot = ring + (span.position + i) % span.ring * x.width
        for age in range(taps.size):
            sources[age] = address_of(ring + (span.position + i - age) % span.ring * x.width)
        for vector in vectors:
            at, left = vector * LANES, x.width - vector * LANES
            store_some(slot + at, load_some(row(x, span.row + i) + at, left), left)
            total = splat(0.0)
            for age in range(taps.size):
                tap = load_some(row(taps, taps.size - 1 - age) + at, left)
                total = fma(tap, load_some(as_floats(sources[age]) + at, left), total)
            store_some(row(out, span.row + i) + at, total * sigmoid(total), left)


def convolve(tape: Tape, x: np.ndarray, taps: np.ndarray, layer: int) -> np.ndarray:
    """silu of a causal convolution along each channel. `taps` is (count, channels), the oldest first."""
    out, parts = tape.empty(*x.shape), tape.tasks(4 * x.size, math.ceil(x.shape[1] / LANES))
    tape.add(_convolve, len(tape.spans.table) * parts, out, x, taps, tape.spans, layer, parts)
    return out


def _gates_twin(alpha: np.ndarray, beta: np.ndarray, rate: np.ndarray, bias: np.ndarray) -> None:
    alpha[:] = np.exp(rate * np.logaddexp(0, alpha + bias))
    beta[:] = sigmoid_twin(beta)


@kernel(_gates_twin)
def _gates(task: int, tasks: int, alpha: Rows, beta: Rows, rate: Floats, bias: Floats) -> None:
    for i in share(alpha.size, task, tasks):
        a, b = row(alpha, i), row(beta, i)
        for head in range(alpha.width):
            x = a[head] + bias[head]
            a[head] = math.exp(rate[head] * (x if x > 20 else math.log1p(math.exp(x))))
            b[head] = 1 / (1 + math.exp(-b[head]))


def gates(tape: Tape, alpha: np.ndarray, beta: np.ndarray, rate: np.ndarray, bias: np.ndarray) -> None:
    """In place: alpha becomes the decay, exp(rate * softplus(alpha + bias)), and beta its own sigmoid."""
    tape.add(_gates, tape.tasks(32 * alpha.size, len(alpha)), alpha, beta, rate, bias)


def _delta_rule_twin(
    out: np.ndarray,
    q: np.ndarray,
    k: np.ndarray,
    v: np.ndarray,
    decay: np.ndarray,
    beta: np.ndarray,
    spans: Spans,
    layer: int,
) -> None:
    heads, width = v.shape[1:]
    key_head = np.arange(heads) % k.shape[1]
    for span in spans:
        strips, log = span.matrices[layer].swapaxes(1, 2), span.log[layer]
        state = strips.reshape(heads, width, -1)[..., :width].copy()
        for position in range(span.folded, span.position + span.rows):
            i, entry = span.row + position - span.position, log[position % span.ring]
            if position >= span.position:
                key, fade = k[i, key_head], decay[i, :, None]
                delta = beta[i, :, None] * (v[i] - fade * (state * key[..., None]).sum(1))
                entry[:] = np.concatenate([delta, key, fade], axis=1)
            delta, key, fade = np.split(entry, [width, 2 * width], axis=1)
            state = fade[..., None] * state + key[..., None] * delta[:, None]
            if position >= span.position:
                out[i] = (state * q[i, key_head, :, None]).sum(1)
            if position == span.certain - 1:
                strips[:] = np.pad(state, ((0, 0), (0, 0), (0, -width % LANES))).reshape(strips.shape)


@jit
def _project(strip: Floats, x: Floats, width: int) -> Vector:
    """S'x, in four running sums to hide their latency."""
    a = b = c = d = splat(0.0)
    for i in range(0, width, 4):
        a, b = fma(load(strip), x[i], a), fma(load(strip + LANES), x[i + 1], b)
        c, d = fma(load(strip + 2 * LANES), x[i + 2], c), fma(load(strip + 3 * LANES), x[i + 3], d)
        strip += 4 * LANES
    return (a + b) + (c + d)


@kernel(_delta_rule_twin)
def _delta_rule(
    task: int, tasks: int, out: Rows, q: Rows, k: Rows, v: Rows, decay: Rows, beta: Rows, spans: Words, layer: int
) -> None:
    span, head, width = span_at(spans, task // v.heads), task % v.heads, v.width
    strips, strip_size, entry_size = (width + LANES - 1) // LANES, width * LANES, 2 * width + 1
    log = as_floats(span.log) + (layer * span.ring * v.heads + head) * entry_size
    copy, end = scratch(strip_size), span.position + span.rows
    for strip in range(strips):
        at, left = strip * LANES, width - strip * LANES
        state = stored = as_floats(span.matrices) + ((layer * v.heads + head) * strips + strip) * strip_size
        for position in range(span.folded, end):
            i, entry = span.row + position - span.position, log + position % span.ring * v.heads * entry_size
            if position < span.position:
                delta, key, fade = load_some(entry + at, left), entry + width, entry[2 * width]
            else:
                key, fade = row(k, i * k.heads + head % k.heads), row(decay, i)[head]
                value = load_some(row(v, i * v.heads + head) + at, left)
                delta = (value - _project(state, key, width) * fade) * row(beta, i)[head]
                if position >= span.certain:
                    store_some(entry + at, delta, left)
            target = stored if position < span.certain else copy
            for j in range(width):
                for line in range(0, LANES, 16):
                    prefetch(stored + (strip_size + j * LANES + line))
                store(target + j * LANES, fma(delta, key[j], load(state + j * LANES) * fade))
            state = target
            if position >= span.position:
                query = row(q, i * q.heads + head % q.heads)
                store_some(row(out, i * v.heads + head) + at, _project(state, query, width), left)

    for position in range(max(span.position, span.certain), end):  # last, as every strip read the older entries
        i, entry = span.row + position - span.position, log + position % span.ring * v.heads * entry_size
        key, entry[2 * width] = row(k, i * k.heads + head % k.heads), row(decay, i)[head]
        for at in range(0, width, LANES):
            store_some(entry + (width + at), load_some(key + at, width - at), width - at)


def delta_rule(
    tape: Tape, q: np.ndarray, k: np.ndarray, v: np.ndarray, decay: np.ndarray, beta: np.ndarray, layer: int
) -> np.ndarray:
    """Run the rule for q, k and v, each (rows, heads, width). Value head h reads key head h % (key heads)."""
    out = tape.empty(*v.shape)
    tape.add(_delta_rule, len(tape.spans.table) * v.shape[1], out, q, k, v, decay, beta, tape.spans, layer)
    return out
