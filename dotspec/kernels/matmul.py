"""Rows of activations times a packed matrix.

For quantized weights, each 32 activations become int8 with a scale of their own, and

    out[row, r] = sum over groups of  w_scale * x_scale * sum((q - zero) * x) - w_minimum * x_scale * sum(x)

A group of a tile is unpacked into registers once, then spent on every row. That is why checking several drafts
costs little more than one token. Each row has its own running sum and goes through the same operations
however many rows there are, so its bits never depend on its neighbours.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import gguf
import numpy as np

from dotspec.kernels.activations import OFFSET, PAIRS, RECORD_SIZE, SCALE, SUMS, make_records
from dotspec.kernels.dot import dot_product, halved_dot_product, two_row_dot_product
from dotspec.kernels.fields import Group, Half, join
from dotspec.kernels.formats import Format
from dotspec.kernels.isa import ISA
from dotspec.kernels.kernel import Kernel, Rows, row
from dotspec.kernels.matrix import Matrix
from dotspec.kernels.settings import Reading
from dotspec.kernels.simd import (
    LANES,
    Bytes,
    Floats,
    Vector,
    Words,
    as_bytes,
    fma,
    jit,
    keep_rolled,
    load,
    load_float,
    load_int,
    load_some,
    prefetcher,
    scratch,
    splat,
    store,
    store_some,
    to_floats,
)
from dotspec.kernels.tape import Backend, Tape

TAPER = 16  # a matrix's first task is at most so many times its last
JOB_ROWS = 64  # rows that share one reading of the weights; their records must stay in L2
SUM_VECTORS = 128  # running sums of a task, one for each stream and row; they must stay in L1

Streams = tuple[int, int, int, int]  # how many, the bytes between them, then `ahead` and `tries` of settings.py


def _read_ahead(size: int) -> Any:
    """Prefetch for piece number `piece` of a block whose pieces have `size` bytes: the lines that start in it."""
    prefetch_lines = prefetcher(math.ceil(size / 64))

    def read_ahead(block: Bytes, piece: int, ahead: int, tries: int) -> None:
        first, stop = (piece * size + 63) // 64, (piece * size + size + 63) // 64
        for _ in range(max(tries, 1)):
            keep_rolled()
            block += ahead
            prefetch_lines(block + 64 * first, stop - first)

    return jit(read_ahead)


def _unrolled(step: Any, count: int) -> Any:
    """Call step(first + i, state) for each i below `count`, written out, so that i is a constant in each call."""
    if count == 1:
        return step
    half, run = count // 2, _unrolled(step, count // 2)

    def both(first: int, state: Any) -> None:
        run(first, state)
        run(first + half, state)

    return jit(both)


def _whole_groups(format: Format) -> tuple[Any, Any, Any]:
    """The three steps for a group: unpack its weights, multiply them with a row in integers, add that to its sum."""
    dot, has_minimum = dot_product(2**format.bits - 1, format.zero), not format.zero

    def multiply(weights: Group, record: Bytes) -> Vector:
        return dot(weights[0], record, load_int(record + OFFSET))

    def add(total: Vector, product: Vector, weights: Group, record: Bytes) -> Vector:
        _, scale, minimum = weights
        if has_minimum:
            total = fma(minimum, load_float(record + SUMS), total)
        return fma(to_floats(product), scale * load_float(record + SCALE), total)

    return jit(format.unpack), jit(multiply), jit(add)


def _halved_groups(format: Format) -> tuple[Any, Any, Any]:
    """The same for a format with a factor for each half."""
    half, dot, has_minimum = jit(format.unpack), halved_dot_product(2**format.bits - 1, format.zero), not format.zero

    def unpack(block: Bytes, group: int) -> tuple[Half, Half]:
        return half(block, 2 * group), half(block, 2 * group + 1)

    def multiply(weights: tuple[Half, Half], record: Bytes) -> Vector:
        (q0, factor0, _, _), (q1, factor1, _, _) = weights
        return dot(join(q0, q1), record, record + PAIRS, factor0, factor1)

    def add(total: Vector, product: Vector, weights: tuple[Half, Half], record: Bytes) -> Vector:
        (_, _, scale, minimum0), (_, _, _, minimum1) = weights
        if has_minimum:
            total = fma(minimum0, load_float(record + (SUMS + 4)), total)
            total = fma(minimum1, load_float(record + (SUMS + 8)), total)
        return fma(product, scale * load_float(record + SCALE), total)

    return jit(unpack), jit(multiply), jit(add)


def _row_by_row(multiply: Any, add: Any) -> Any:
    """Spend one unpacked group on `count` rows."""

    def spend(sums: Floats, weights: Any, record: Bytes, count: int) -> None:
        product = multiply(weights, record)
        for _ in range(count - 1):  # a row is added while the next is multiplied, so neither waits
            keep_rolled()
            following = multiply(weights, record + RECORD_SIZE)
            store(sums, add(load(sums), product, weights, record))
            product, record, sums = following, record + RECORD_SIZE, sums + LANES
        store(sums, add(load(sums), product, weights, record))

    return jit(spend)


def _two_rows_at_a_time(multiply: Any, add: Any, multiply_two: Any) -> Any:
    """The same with Arm's i8mm. The integer sums are exact either way, so the bits are too."""

    def spend(sums: Floats, weights: Group, record: Bytes, count: int) -> None:
        for _ in range(count // 2):
            first, second = multiply_two(weights[0], record, record + RECORD_SIZE)
            store(sums, add(load(sums), first, weights, record))
            store(sums + LANES, add(load(sums + LANES), second, weights, record + RECORD_SIZE))
            record, sums = record + 2 * RECORD_SIZE, sums + 2 * LANES
        if count % 2:
            store(sums, add(load(sums), multiply(weights, record), weights, record))

    return jit(spend)


def _quantized_tiles(format: Format) -> Any:
    unpack, multiply, add = _halved_groups(format) if format.halves else _whole_groups(format)
    spend = _row_by_row(multiply, add)
    if ISA.name == "i8mm" and not format.halves:
        spend = _two_rows_at_a_time(multiply, add, two_row_dot_product(format.zero))
    groups, block_size = format.weights // 32, format.size * LANES
    nearest = block_size if format.halves else 0  # to prefetch: those formats jump about in their blocks
    read_ahead = _read_ahead(block_size // groups)

    def one_group(group: int, state: Any) -> None:
        sums, block, (tiles, gap, ahead, tries), records, count, rows = state
        records += group * rows * RECORD_SIZE
        for _ in range(max(tiles, 1)):  # never 0: saying so spares the code for that case
            read_ahead(block, group, ahead, tries)
            spend(sums, unpack(block, group), records, count)
            sums += count * LANES
            block += gap

    all_groups = _unrolled(jit(one_group), groups)  # an unpacker's shifts and offsets become constants

    def run(sums: Floats, w: Bytes, streams: Streams, records: Bytes, count: int, rows: int, columns: int) -> None:
        """Add the products of `count` rows with a tile from each stream to sums (tiles, count, LANES)."""
        tiles, gap, ahead, tries = streams
        for _ in range(columns // (32 * groups)):
            all_groups(0, (sums, w, (tiles, gap, max(ahead, nearest), tries), records, count, rows))
            w += block_size
            records += groups * rows * RECORD_SIZE

    return jit(run)


def _float_tiles(format: Format) -> Any:
    unpack, step = jit(format.unpack), format.size * LANES
    read_ahead = _read_ahead(8 * step)

    def run(sums: Floats, w: Bytes, streams: Streams, records: Bytes, count: int, rows: int, columns: int) -> None:
        tiles, gap, ahead, tries = streams
        for _ in range(columns // 8):
            for tile in range(tiles):
                p = w + tile * gap
                read_ahead(p, 0, ahead, tries)
                w0, w1, w2, w3 = unpack(p), unpack(p + step), unpack(p + 2 * step), unpack(p + 3 * step)
                w4, w5, w6, w7 = unpack(p + 4 * step), unpack(p + 5 * step), unpack(p + 6 * step), unpack(p + 7 * step)
                for i in range(count):
                    x, at = records + 32 * i, sums + (tile * count + i) * LANES
                    total = fma(w1, load_float(x + 4), fma(w0, load_float(x), load(at)))
                    total = fma(w3, load_float(x + 12), fma(w2, load_float(x + 8), total))
                    total = fma(w5, load_float(x + 20), fma(w4, load_float(x + 16), total))
                    store(at, fma(w7, load_float(x + 28), fma(w6, load_float(x + 24), total)))
            w += 8 * step
            records += 32 * rows
        for column in range(columns % 8):
            for i in range(tiles * count):
                last, x = unpack(w + (i // count * gap + column * step)), records + (i % count * 32 + 4 * column)
                store(sums + i * LANES, fma(last, load_float(x), load(sums + i * LANES)))

    return jit(run)


def _matmul_twin(out: np.ndarray, records: np.ndarray, matrix: Matrix, jobs: np.ndarray, add: int, *_: int) -> None:
    values = records["x"] * records["scale"][..., None] if matrix.format.bits else records
    x = values.swapaxes(0, 1).reshape(records.shape[1], -1)[:, : matrix.columns]
    vectors = [out[at] for at in np.ndindex(out.shape[:-1])]
    for index, first, count in jobs[jobs[:, 2] > 0]:
        for start in range(0, out.shape[-1], 1024):  # in slabs, so that no matrix is ever whole in floats
            span = slice(start, min(start + 1024, out.shape[-1]))
            weights = gguf.dequantize(matrix.raw[index, span], matrix.tensor.type)
            for i in range(first, first + count):
                vectors[i][span] = weights @ x[i].copy() + (vectors[i][span] if add else 0)


@functools.cache
def matmul_kernel(format: Format) -> Kernel:
    multiply_tiles = _quantized_tiles(format) if format.bits else _float_tiles(format)
    record_size = RECORD_SIZE if format.bits else 32

    def matmul(
        task: int,
        tasks: int,
        out: Rows,
        records: Bytes,
        matrices: Words,
        jobs: Words,
        add: int,
        edges: Words,
        parts: int,
        columns: int,
        tile_size: int,
        streams: int,
        ahead: int,
        tries: int,
    ) -> None:
        """A job is (matrix, first row, row count). Its tiles are cut at `edges` into `parts` tasks."""
        job = jobs + 3 * (task // parts)
        first, count = job[1], job[2]
        if count == 0:
            return
        sums = scratch(SUM_VECTORS * LANES)
        # The task's tiles are cut into streams, and each turn of the loop takes the next tile of every stream.
        start, stop = edges[task % parts], edges[task % parts + 1]
        streams = min(streams, SUM_VECTORS // count)
        length = (stop - start + streams - 1) // streams  # tiles in each stream
        for index in range(start, start + length):
            tiles = (stop - index + length - 1) // length
            for i in range(tiles * count):
                store(sums + i * LANES, splat(0.0))
            weights, x = as_bytes(matrices[job[0]]) + index * tile_size, records + first * record_size
            multiply_tiles(sums, weights, (tiles, length * tile_size, ahead, tries), x, count, out.size, columns)
            for tile in range(tiles):
                at = (index + tile * length) * LANES
                for i in range(count):
                    target, result = row(out, first + i) + at, load(sums + (tile * count + i) * LANES)
                    store_some(target, result + load_some(target, out.width - at) if add else result, out.width - at)

    return Kernel(matmul, _matmul_twin, f"_{format.type.name}")


def make_jobs(runs: list[tuple[int, int]]) -> list[tuple[int, int, int]]:
    """Jobs for consecutive runs of rows, each given as (matrix, row count)."""
    jobs, first = [], 0
    for index, count in runs:
        jobs += [(index, first + at, min(JOB_ROWS, count - at)) for at in range(0, count, JOB_ROWS)]
        first += count
    return jobs


def cut_into_tasks(tiles: int, largest: int, threads: int) -> np.ndarray:
    """The tasks' edges. They shrink toward the end, so that quick and slow threads finish together."""
    edges = [0]
    while left := tiles - edges[-1]:
        edges.append(edges[-1] + min(left, max(1, min(largest, max(largest // TAPER, left // (2 * threads))))))
    return np.array(edges, np.int64)


def matmul(
    tape: Tape,
    x: np.ndarray,
    matrices: list[Matrix],
    outs: list[np.ndarray],
    *,
    add: bool = False,
    jobs: np.ndarray | None = None,
    order: np.ndarray | None = None,
    reading: Reading | None = None,
) -> None:
    """Write x times each matrix to its `out`, or add it. An `out` that is too narrow takes the first rows.

    For a stack of matrices, `jobs` says which one serves which rows, and `order` which row of x each of them is.
    Both are read when the tape runs. `reading` replaces the backend's own choice.
    """
    order = np.arange(math.prod(x.shape[:-1])) if order is None else order
    rows, threads = len(order), tape.backend.threads
    jobs = np.array(make_jobs([(0, rows)])) if jobs is None else jobs
    job_rows = max(1, rows // len(jobs))
    reading = reading or tape.backend.tuning.reading(job_rows)
    records = {kind: make_records(tape, x, order, kind) for kind in {matrix.format.bits > 0 for matrix in matrices}}
    for i, (matrix, out) in enumerate(zip(matrices, outs, strict=True)):
        assert x.shape[-1] == matrix.columns and out.shape[-1] <= matrix.rows and math.prod(out.shape[:-1]) == rows
        if matrix.packed is None and tape.backend.compiled:
            room = tape.empty(min(matrix.count, len(jobs)), matrix.size, dtype=np.uint8)
            tape.host(_pack_for_jobs, tape.backend, matrix, jobs, room)
        tile_work = matrix.tile_size * max(1, job_rows // 8)
        edges = cut_into_tasks(math.ceil(out.shape[-1] / LANES), reading.task_bytes // tile_work, threads)
        sizes = edges, len(edges) - 1, matrix.columns, matrix.tile_size, reading.streams, reading.ahead, reading.tries
        arguments = out, records[matrix.format.bits > 0], matrix, jobs, add, *sizes
        tape.add(matmul_kernel(matrix.format), len(jobs) * (len(edges) - 1), *arguments, joined=i > 0)


def _pack_for_jobs(backend: Backend, matrix: Matrix, jobs: np.ndarray, room: np.ndarray) -> None:
    for index, target in zip(np.unique(jobs[jobs[:, 2] > 0, 0]), room, strict=False):
        matrix.place(backend, index, target)
