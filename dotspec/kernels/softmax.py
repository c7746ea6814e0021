"""Attention's running softmax, which takes in a page of scores at a time.

A query's state is `sums`, its weighted values so far, and `running`: the largest score, then the weights' total.
"""

from __future__ import annotations

from dotspec.kernels.simd import (
    LANES,
    Floats,
    exp,
    first_lane,
    fma,
    jit,
    keep_lanes,
    lane_max,
    lane_sum,
    load,
    maximum,
    splat,
    store,
    store_some,
)

PAGE = 64  # positions
UNSEEN = -1e30  # the score of a masked position
NO_SCORE = UNSEEN / 2  # below every real score, and yet so far above UNSEEN that a masked position weighs nothing


@jit
def step(scores: Floats, start: int, stop: int, running: Floats, sums: Floats, width: int) -> None:
    """Turn one page's scores into weights."""
    largest = splat(running[0])
    for at in range(0, PAGE, LANES):
        store(scores + at, keep_lanes(load(scores + at), start - at, stop - at, UNSEEN))
        largest = maximum(largest, load(scores + at))
    top = lane_max(largest)
    total = splat(0.0)
    if top > running[0]:
        shrink = exp(splat(running[0] - top))
        running[0] = top
        running[1] *= first_lane(shrink)
        for at in range(0, width, LANES):
            store(sums + at, load(sums + at) * shrink)
    for at in range(0, PAGE, LANES):
        store(scores + at, exp(load(scores + at) - top))
        total += load(scores + at)
    running[1] += lane_sum(total)


@jit
def clear(sums: Floats, running: Floats, count: int, width: int) -> None:
    for at in range(0, count * width, LANES):
        store(sums + at, splat(0.0))
    for i in range(count):
        running[2 * i] = NO_SCORE
        running[2 * i + 1] = 0


@jit
def start(sums: Floats, running: Floats, sink: float, width: int) -> None:
    """Begin one query's softmax with a score whose value is zero. A sink of NO_SCORE changes nothing."""
    clear(sums, running, 1, width)
    running[0] = sink
    running[1] = 1


@jit
def merge(sums: Floats, running: Floats, strand_sums: Floats, strand_running: Floats, width: int) -> None:
    """Add one strand to one query's softmax."""
    if strand_running[1] != 0:
        top = max(running[0], strand_running[0])
        old, new = exp(splat(running[0] - top)), exp(splat(strand_running[0] - top))
        running[0] = top
        running[1] = first_lane(fma(new, strand_running[1], old * running[1]))
        for at in range(0, width, LANES):
            store(sums + at, fma(new, load(strand_sums + at), old * load(sums + at)))


@jit
def write_out(target: Floats, sums: Floats, running: Floats, width: int) -> None:
    for at in range(0, width, LANES):
        store_some(target + at, load(sums + at) / running[1], width - at)
