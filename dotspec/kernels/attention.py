"""Causal attention over a paged float16 cache.

A page holds PAGE consecutive positions of every layer. For each KV head it has the keys, transposed so that lanes are
positions, and then the values, whose lanes are channels. Both products are then free of sums across lanes. Latent
attention stores no values: they are its keys' first channels, which a task turns around as it reads them.

Runs of pages are dealt out to STRANDS *strands*. A query walks each strand in order with a running softmax, and the
strands are then merged in order. One task may do all that, or several may take a few strands each. Pages start at
fixed absolute positions, and one that a query cannot see changes nothing. So a row gets the same bits in a prompt, in
a verify pass and alone, with any number of threads.

A hidden position's values are multiplied by zero, so they are always stored finite. If a row's key or value is not,
the last channel of its key becomes NaN. That reaches exactly the queries that see the row, and never an earlier one.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from llvmlite import ir

from dotspec.kernels import softmax
from dotspec.kernels.kernel import Rows, kernel, row, share
from dotspec.kernels.simd import (
    LANES,
    VOID,
    Builder,
    Floats,
    Halves,
    IrValue,
    Words,
    address_of,
    as_halves,
    as_words,
    fma,
    i16,
    i64,
    jit,
    lane_sum,
    leaf,
    load,
    load_halves,
    load_some,
    pick,
    prefetch,
    read,
    scratch,
    sigmoid,
    splat,
    store,
    store_halves,
    write,
)
from dotspec.kernels.softmax import PAGE
from dotspec.kernels.spans import Span, Spans, span_at
from dotspec.kernels.tape import Tape

WIDEST_HEAD = 1024  # a task keeps its queries and their sums on the stack
QUERIES = 32  # that share one reading of the cache
HALF_NAN = 0x7E00
STRANDS = 32  # page p belongs to strand p // RUN % STRANDS
RUN = 4


class Slot(NamedTuple):
    """One layer's place in every page."""

    offset: int  # in float16 values
    heads: int
    key_width: int
    value_width: int  # 0 if the keys serve as values
    window: int  # how many positions a query sees, its own included; 0 for all

    @property
    def size(self) -> int:
        return self.heads * PAGE * (_padded(self.key_width) + _padded(self.value_width))


def _padded(width: int) -> int:
    return -(-width // 32) * 32  # whole vectors on every instruction set


padded = jit(_padded)


def page_views(span: Span, page: int, slot: Slot) -> tuple[np.ndarray, np.ndarray]:
    """A layer's keys and values in one page, each (heads, PAGE, width)."""
    pages = span.window_pages if slot.window else span.full_pages
    heads = pages[page][slot.offset : slot.offset + slot.size].reshape(slot.heads, -1, PAGE)
    keys, values = np.split(heads, [_padded(slot.key_width)], axis=1)
    values = values.reshape(slot.heads, PAGE, _padded(slot.value_width))
    return keys.swapaxes(1, 2)[..., : slot.key_width], values[..., : slot.value_width]


@jit
def _head_in_page(span: Span, page: int, window: int, offset: int) -> Halves:
    return as_halves(as_words(span.window_pages if window else span.full_pages)[page]) + offset


def _remember_twin(k: np.ndarray, v: np.ndarray, spans: Spans, offset: int, window: int) -> None:
    slot = Slot(offset, k.shape[1], k.shape[2], v.shape[2], window)
    for span in spans:
        for i in range(span.rows):
            page, at = divmod(span.position + i, PAGE)
            keys, values = page_views(span, page, slot)
            key, value = k[span.row + i], v[span.row + i]
            keys[:, at] = np.nan_to_num(key).clip(-65504, 65504)
            values[:, at] = np.nan_to_num(value).clip(-65504, 65504)
            keys[~np.isfinite(np.hstack([key, value])).all(1), at, -1] = np.nan


@kernel(_remember_twin)
def _remember(task: int, tasks: int, k: Rows, v: Rows, spans: Words, offset: int, window: int) -> None:
    span = span_at(spans, task // k.heads)
    head = task % k.heads
    offset += head * PAGE * (padded(k.width) + padded(v.width))
    halves = as_halves(address_of(scratch(LANES)))
    for i in range(span.rows):
        position = span.position + i
        source = (span.row + i) * k.heads + head
        keys = _head_in_page(span, position // PAGE, window, offset)
        zeros = splat(0.0)  # every number times zero, summed: NaN if any is not finite
        for at in range(0, k.width, LANES):
            key = load_some(row(k, source) + at, k.width - at)
            zeros = fma(key, 0.0, zeros)
            store_halves(halves, key)
            for lane in range(LANES):
                keys[(at + lane) * PAGE + position % PAGE] = halves[lane]
        values = keys + (PAGE * padded(k.width) + position % PAGE * padded(v.width))
        for at in range(0, v.width, LANES):
            value = load_some(row(v, source) + at, v.width - at)
            zeros = fma(value, 0.0, zeros)
            store_halves(values + at, value)
        if lane_sum(zeros) != 0:
            keys[(k.width - 1) * PAGE + position % PAGE] = HALF_NAN


def remember(tape: Tape, k: np.ndarray, v: np.ndarray, slot: Slot) -> None:
    """Write the rows' keys and values, each (rows, heads, width), to the cache."""
    assert k.shape[1:] == (slot.heads, slot.key_width) and v.shape[1:] == (slot.heads, slot.value_width)
    tape.add(_remember, len(tape.spans.table) * slot.heads, k, v, tape.spans, slot.offset, slot.window)


def _attend_twin(
    out: np.ndarray,
    q: np.ndarray,
    strands: np.ndarray,
    spans: Spans,
    offset: int,
    window: int,
    heads: int,
    stored: int,
    scale: float,
    softcap: float,
    sinks: np.ndarray,
    *_: int,
) -> None:
    slot = Slot(offset, heads, q.shape[-1], stored, window)
    for span in spans:
        for i in range(span.rows):
            start = max(0, span.position + i + 1 - window) if window else 0
            stop = min(span.position + i + 1, span.length)
            pages = [page_views(span, page, slot) for page in range(start // PAGE, math.ceil(stop / PAGE))]
            seen = slice(start % PAGE, start % PAGE + stop - start)
            keys, values = (np.concatenate(part, 1)[:, seen].astype(np.float32) for part in zip(*pages, strict=True))
            values = values if stored else keys[..., : out.shape[-1]]
            scores = (q[span.row + i] * scale).reshape(heads, -1, slot.key_width) @ keys.swapaxes(1, 2)
            scores = softcap * np.tanh(scores / softcap) if softcap else scores
            scores = np.concatenate([scores, sinks.reshape(heads, -1, 1)], -1)
            weights = np.exp(scores - scores.max(-1, keepdims=True))
            mixed = weights[..., :-1] @ values / weights.sum(-1, keepdims=True)
            out[span.row + i] = mixed.reshape(-1, out.shape[-1])


@jit
def _accumulate(
    sums: Floats, x: Floats, x_stride: int, w: Halves, depth: int, width: int, count: int, ahead: int
) -> None:
    """sums (count, width) += x (count, depth) @ w (depth, width), adding in the order of depth."""
    for step in range(0, depth, 8):
        for at in range(0, width, LANES):
            for line in range(0, 8 * LANES, 32):
                prefetch(w + (ahead + step * width + 8 * at + line))
            p = w + (step * width + at)
            w0, w1, w2 = load_halves(p), load_halves(p + width), load_halves(p + 2 * width)
            w3, w4, w5 = load_halves(p + 3 * width), load_halves(p + 4 * width), load_halves(p + 5 * width)
            w6, w7 = load_halves(p + 6 * width), load_halves(p + 7 * width)
            for i in range(count):
                a = x + (i * x_stride + step)
                total = sums + (i * width + at)
                half = fma(w3, a[3], fma(w2, a[2], fma(w1, a[1], fma(w0, a[0], load(total)))))
                store(total, fma(w7, a[7], fma(w6, a[6], fma(w5, a[5], fma(w4, a[4], half)))))


@leaf(VOID)
def _transpose_tile(
    b: Builder, target: IrValue, target_stride: IrValue, source: IrValue, source_stride: IrValue
) -> None:
    """8 by 8 halves, in three rounds that each interleave row i with row i + 4."""
    line = ir.VectorType(i16, 8)
    rows = [read(b, b.gep(source, [b.mul(source_stride, i64(i))]), line) for i in range(8)]
    orders = [0, 8, 1, 9, 2, 10, 3, 11], [4, 12, 5, 13, 6, 14, 7, 15]
    for _ in range(3):
        rows = [pick(b, rows[i], rows[i + 4], order) for i in range(4) for order in orders]
    for i, turned in enumerate(rows):
        write(b, b.gep(target, [b.mul(target_stride, i64(i))]), turned)


@kernel(_attend_twin)
def _attend(
    task: int,
    tasks: int,
    out: Rows,
    q: Rows,
    strands: Floats,
    spans: Words,
    offset: int,
    window: int,
    heads: int,
    stored: int,
    scale: float,
    softcap: float,
    sinks: Floats,
    parts: int,
    per_part: int,
    splits: int,
) -> None:
    """A task takes `per_part` of the queries that one sequence puts to one KV head, counted row by row.

    With several `splits` it takes only some strands, and leaves them in `strands` for `_gather`.
    """
    split = task // (tasks // splits)
    task = task % (tasks // splits)
    span = span_at(spans, task // parts // heads)
    head = task // parts % heads
    group = q.heads // heads
    first = task % parts * per_part
    count = min(per_part, span.rows * group - first)
    if count <= 0:
        return
    key_width = padded(q.width)
    value_width = padded(out.width)
    offset += head * PAGE * (key_width + padded(stored))
    queries = scratch(count * key_width)
    scores = scratch(count * PAGE)
    places = as_words(address_of(scratch(2 * count)))  # each query's index in q and out
    sums = scratch(count * value_width)  # the softmax of one strand
    running = scratch(2 * count)
    all_sums = scratch(count * value_width)  # and that of the strands merged so far
    all_running = scratch(2 * count)
    turned = as_halves(address_of(scratch(4 * value_width)))  # the values of 8 positions
    for i in range(count):
        places[i] = (span.row + (first + i) // group) * q.heads + head * group + (first + i) % group
        for at in range(0, key_width, LANES):
            store(queries + (i * key_width + at), load_some(row(q, places[i]) + at, q.width - at) * scale)
        softmax.start(all_sums + i * value_width, all_running + 2 * i, sinks[places[i] % q.heads], value_width)

    start = max(0, span.position + first // group + 1 - window) if window else 0
    stop = min(span.position + (first + count - 1) // group + 1, span.length)
    first_page, last_page = start // PAGE, (stop - 1) // PAGE
    for turn in range((STRANDS - split + splits - 1) // splits):
        strand = split + turn * splits
        run = first_page // RUN + (strand - first_page // RUN) % STRANDS
        page = max(first_page, run * RUN)
        if page > last_page:
            for i in range(count if splits > 1 else 0):
                strands[(places[i] * STRANDS + strand) * (value_width + LANES) + value_width + 1] = 0  # its total
            continue
        softmax.clear(sums, running, count, value_width)
        while page <= last_page:
            keys = _head_in_page(span, page, window, offset)
            next_keys = _head_in_page(span, min(page + 1, last_page), window, offset)
            for at in range(0, count * PAGE, LANES):
                store(scores + at, splat(0.0))
            _accumulate(scores, queries, key_width, keys, key_width, PAGE, count, PAGE * key_width)
            for at in range(0, count * PAGE if softcap else 0, LANES):
                store(scores + at, (sigmoid(load(scores + at) * (2 / softcap)) - 0.5) * (2 * softcap))  # a tanh
            for i in range(count):
                end = span.position + (first + i) // group + 1 - page * PAGE
                seen = end - window if window else 0, min(end, span.length - page * PAGE)
                softmax.step(scores + i * PAGE, seen[0], seen[1], running + 2 * i, sums + i * value_width, value_width)
            values = keys + PAGE * key_width if stored else turned
            depth = min(PAGE, stop - page * PAGE)
            ahead = (address_of(next_keys) - address_of(values)) // 2
            if stored:
                _accumulate(sums, scores, PAGE, values, depth, value_width, count, ahead)
            for at in range(0, 0 if stored else depth, 8):
                for channel in range(0, value_width, 8):
                    _transpose_tile(turned + channel, value_width, keys + (channel * PAGE + at), PAGE)
                _accumulate(sums, scores + at, PAGE, turned, 8, value_width, count, ahead + at * value_width)
            page += 1 if (page + 1) % RUN else 1 + (STRANDS - 1) * RUN
        for i in range(count):
            own = sums + i * value_width
            if splits == 1:
                softmax.merge(all_sums + i * value_width, all_running + 2 * i, own, running + 2 * i, value_width)
                continue
            kept = strands + (places[i] * STRANDS + strand) * (value_width + LANES)
            for at in range(0, value_width, LANES):
                store(kept + at, load(own + at))
            kept[value_width], kept[value_width + 1] = running[2 * i], running[2 * i + 1]

    for i in range(count if splits == 1 else 0):
        softmax.write_out(row(out, places[i]), all_sums + i * value_width, all_running + 2 * i, out.width)


@kernel(lambda out, strands, sinks: None)  # the twin of `_attend` has done it all
def _gather(task: int, tasks: int, out: Rows, strands: Floats, sinks: Floats) -> None:
    """`strands` is (queries, STRANDS, padded width + LANES): the sums, then the running maximum and total."""
    width = padded(out.width)
    sums = scratch(width)
    running = scratch(2)
    for query in share(out.size, task, tasks):
        softmax.start(sums, running, sinks[query % out.heads], width)
        for strand in range(STRANDS):
            kept = strands + (query * STRANDS + strand) * (width + LANES)
            softmax.merge(sums, running, kept, kept + width, width)
        softmax.write_out(row(out, query), sums, running, out.width)


KERNELS = _attend, _remember, _gather  # every model needs them, `_gather` only after its prompt


def attend(
    tape: Tape,
    q: np.ndarray,
    slot: Slot,
    scale: float,
    latent: int = 0,
    softcap: float = 0,
    sinks: np.ndarray | None = None,
) -> np.ndarray:
    """softmax(scale * q . K) V for q (rows, heads, width). Head h reads KV head h // (heads / KV heads).

    In a slot without values, V is the first `latent` channels of K. With a `softcap` c, each score s becomes
    c * tanh(s / c). A head's sink is one more score, of a position whose value is zero.
    """
    rows, heads, width = q.shape
    assert width == slot.key_width and heads % slot.heads == 0 and latent <= width
    sinks = np.full(heads, softmax.NO_SCORE, np.float32) if sinks is None else sinks
    out = tape.empty(rows, heads, slot.value_width or latent)
    sequences = len(tape.spans.table)
    most = (rows - sequences + 1) * heads // slot.heads  # queries that one sequence may put to one KV head
    per_part = min(QUERIES, most)
    threads = tape.backend.threads
    parts = math.ceil(most / per_part)
    tasks = sequences * slot.heads * parts
    splits = 1 if threads == 1 or tasks >= 2 * threads else min(STRANDS, math.ceil(4 * threads / tasks))
    strands = tape.empty(rows * heads, STRANDS, _padded(out.shape[-1]) + LANES) if splits > 1 else out
    place = slot.offset, slot.window, slot.heads, slot.value_width
    tape.add(
        _attend, tasks * splits, out, q, strands, tape.spans, *place, scale, softcap, sinks, parts, per_part, splits
    )
    if splits > 1:
        tape.add(_gather, tape.tasks(4 * out.size, rows * heads), out, strands, sinks)
    return out
