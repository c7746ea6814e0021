"""A short causal convolution along each channel:  out[p] = bias + sum over age of taps[-1 - age] * x[p - age].

The last inputs are kept in the state's ring, by position. A rejected draft's input is simply overwritten later.
"""

from __future__ import annotations

import math

import numpy as np

from dotspec.kernels.elementwise import sigmoid_twin
from dotspec.kernels.kernel import Rows, kernel, row, share
from dotspec.kernels.simd import (
    LANES,
    Floats,
    Words,
    address_of,
    as_floats,
    as_words,
    fma,
    load_some,
    scratch,
    sigmoid,
    store_some,
)
from dotspec.kernels.spans import Claim, Spans, ring_row, span_at
from dotspec.kernels.tape import Tape

MOST_TAPS = 64  # their addresses live on the stack


def _convolve_twin(
    out: np.ndarray, x: np.ndarray, taps: np.ndarray, bias: np.ndarray, spans: Spans, offset: int, silu: int, _: int
) -> None:
    for span in spans:
        inputs = span.ring[:, offset : offset + x.shape[1]]
        for i in range(span.rows):
            positions = span.position + i - np.arange(len(taps))[::-1]
            inputs[positions[-1] % span.ring_rows] = x[span.row + i]
            total = bias + (taps * inputs[positions % span.ring_rows]).sum(0)
            out[span.row + i] = total * sigmoid_twin(total) if silu else total


@kernel(_convolve_twin)
def _convolve(
    task: int,
    tasks: int,
    out: Rows,
    x: Rows,
    taps: Rows,
    bias: Floats,
    spans: Words,
    offset: int,
    silu: int,
    parts: int,
) -> None:
    """A task takes one of `parts` shares of one sequence's channels."""
    span = span_at(spans, task // parts)
    vectors = share((x.width + LANES - 1) // LANES, task % parts, parts)
    inputs = as_words(address_of(scratch(2 * taps.size)))  # their addresses, by age
    for i in range(span.rows):
        for age in range(taps.size):
            inputs[age] = address_of(ring_row(span, span.position + i - age) + offset)
        for vector in vectors:
            at = vector * LANES
            left = x.width - at
            store_some(as_floats(inputs[0]) + at, load_some(row(x, span.row + i) + at, left), left)
            total = load_some(bias + at, left)
            for age in range(taps.size):
                tap = load_some(row(taps, taps.size - 1 - age) + at, left)
                total = fma(tap, load_some(as_floats(inputs[age]) + at, left), total)
            store_some(row(out, span.row + i) + at, total * sigmoid(total) if silu else total, left)


def convolve(tape: Tape, x: np.ndarray, taps: np.ndarray, bias: np.ndarray, claim: Claim, silu: bool) -> np.ndarray:
    """`taps` is (count, channels), the oldest first. `claim` has a ring as wide as x, with a history of that count."""
    out = tape.empty(*x.shape)
    parts = tape.tasks(4 * x.size, math.ceil(x.shape[1] / LANES))
    tape.add(_convolve, len(tape.spans.table) * parts, out, x, taps, bias, tape.spans, claim.ring, int(silu), parts)
    return out
