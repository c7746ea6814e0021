"""Rows of activations times a packed matrix: how the work is cut into tasks, and how a task reads its weights.

activations.py prepares the rows, packing.py the weights, and tiles.py has the arithmetic.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import gguf
import numpy as np

from dotspec.kernels.activations import RECORD, RecordType, make_records
from dotspec.kernels.codegen import (
    GeneratedKernel,
    Value,
    constant,
    load_some,
    loop,
    minimum,
    row,
    select,
    stack,
    store_some,
    when,
)
from dotspec.kernels.fields import FLOAT_VECTOR, TILE
from dotspec.kernels.formats import Format
from dotspec.kernels.kernel import Rows
from dotspec.kernels.matrix import Matrix
from dotspec.kernels.settings import Reading
from dotspec.kernels.simd import Bytes, Words, i8
from dotspec.kernels.tape import Backend, Tape
from dotspec.kernels.tiles import Segment, Turns, multiply

TAPER = 4  # a last task is at most this part of the largest that is allowed
JOB_ROWS = 64  # rows that share one reading of the weights; their records must stay in L2
SUM_VECTORS = 128  # running sums of a task, one for each stream and row; they must stay in L1


def _matmul_twin(out: np.ndarray, records: np.ndarray, matrix: Matrix, jobs: np.ndarray, add: int, *_: int) -> None:
    values = records["x"]
    if matrix.format.is_quantized:
        values = values * np.repeat(records["scales"], matrix.format.weights, -1)
    x = values.swapaxes(0, 1).reshape(records.shape[1], -1)[:, : matrix.columns]
    vectors = [out[at] for at in np.ndindex(out.shape[:-1])]
    for index, first, count in jobs[jobs[:, 2] > 0]:
        for start in range(0, out.shape[-1], 1024):  # in slabs, so that no matrix is ever whole in floats
            span = slice(start, min(start + 1024, out.shape[-1]))
            weights = gguf.dequantize(matrix.raw[index, span], matrix.tensor.type)
            for i in range(first, first + count):
                vectors[i][span] = weights @ x[i].copy() + (vectors[i][span] if add else 0)


@functools.cache
def matmul_kernel(format: Format) -> GeneratedKernel:
    record_size = RecordType.of(format).dtype.itemsize
    segment_size = RECORD // format.weights * format.size * TILE  # bytes of a tile that meet one record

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
        first = job[1]
        count = job[2]
        with when(count > 0):
            matrix = (matrices + job[0]).load(i8.as_pointer())
            turns = Turns.of(count)
            sums = stack(FLOAT_VECTOR, SUM_VECTORS)  # (streams, count)
            # The task's tiles are cut into streams, and each pass of the loop takes the next tile of every stream.
            start = edges[task % parts]
            total = edges[task % parts + 1] - start
            length = _ceil(total, minimum(SUM_VECTORS // count, streams))  # tiles in each stream
            for index in loop(length):
                tiles = _ceil(total - index, length)
                for i in loop(tiles * count):
                    (sums + i).store(constant(0.0, FLOAT_VECTOR))
                for step in loop(_ceil(columns, RECORD)):
                    x = records + (step * out.size + first) * record_size
                    for stream in loop(tiles):
                        weights = matrix + ((start + index + stream * length) * tile_size + step * segment_size)
                        segment = Segment(format, weights, minimum(columns - step * RECORD, RECORD))
                        multiply(segment, x, turns, sums + stream * count, ahead, tries)
                for i in loop(count):
                    target = row(out, first + i)
                    for stream in loop(tiles):
                        at = (start + index + stream * length) * TILE
                        _write(target + at, sums[stream * count + i], out.width - at, add)

    return GeneratedKernel(matmul, _matmul_twin, f"_{format.type.name}")


def _ceil(x: Any, y: Any) -> Value:
    return (x + y - 1) // y


def _write(target: Value, result: Value, room: Value, add: Any) -> None:
    with when(room > TILE - 1):
        target.store(select(add > 0, result + target.load(FLOAT_VECTOR), result))
    with when(room < TILE):  # masked stores are slow on AMD
        store_some(target, select(add > 0, result + load_some(target, TILE, room), result), room)


def make_jobs(runs: list[tuple[int, int]]) -> list[tuple[int, int, int]]:
    """Jobs for consecutive runs of rows, each given as (matrix, row count)."""
    jobs = []
    first = 0
    for index, count in runs:
        jobs += [(index, first + at, min(JOB_ROWS, count - at)) for at in range(0, count, JOB_ROWS)]
        first += count
    return jobs


@functools.lru_cache(1024)
def cut_into_tasks(tiles: tuple[int, ...], costs: tuple[int, ...], largest: int, threads: int) -> list[np.ndarray]:
    """The edges of the tasks of matrices that run together, given how many tiles each has, and a tile's cost.

    Tasks come in rounds, with one for each thread. A round takes half of what is left, so that quick and slow threads
    finish together. But each task starts its reading cold, so the last round takes all once its tasks are small.
    """
    ends = np.cumsum(np.multiply(tiles, costs))
    cuts = [0]
    while (left := math.ceil((ends[-1] - cuts[-1]) / threads)) > 0:
        size = left if left * TAPER <= largest else min(largest, math.ceil(left / 2))
        cuts += range(cuts[-1] + size, cuts[-1] + size * threads + 1, size)
    places = (count + np.rint((cuts - end) / cost) for count, cost, end in zip(tiles, costs, ends, strict=True))
    return [np.unique(own.clip(0, count)).astype(np.int64) for own, count in zip(places, tiles, strict=True)]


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
    rows = len(order)
    jobs = np.array(make_jobs([(0, rows)])) if jobs is None else jobs
    job_rows = max(1, rows // len(jobs))
    reading = reading or tape.backend.tuning.reading(job_rows)
    kinds = [RecordType.of(matrix.format) for matrix in matrices]
    records = {kind: make_records(tape, x, order, kind) for kind in dict.fromkeys(kinds)}
    tiles = tuple(math.ceil(out.shape[-1] / TILE) for out in outs)
    costs = tuple(matrix.tile_size * max(1, job_rows // 8) for matrix in matrices)
    all_edges = cut_into_tasks(tiles, costs, reading.task_bytes, math.ceil(tape.backend.threads / len(jobs)))
    for i, (matrix, out, edges) in enumerate(zip(matrices, outs, all_edges, strict=True)):
        assert x.shape[-1] == matrix.columns and out.shape[-1] <= matrix.rows and math.prod(out.shape[:-1]) == rows
        if matrix.packed is None and tape.backend.compiled:
            room = tape.empty(min(matrix.count, len(jobs)), matrix.size, dtype=np.uint8)
            tape.host(_pack_for_jobs, tape.backend, matrix, jobs, room)
        sizes = edges, len(edges) - 1, matrix.columns, matrix.tile_size, reading.streams, reading.ahead, reading.tries
        arguments = out, records[kinds[i]], matrix, jobs, add, *sizes
        tape.add(matmul_kernel(matrix.format), len(jobs) * (len(edges) - 1), *arguments, joined=i > 0)


def _pack_for_jobs(backend: Backend, matrix: Matrix, jobs: np.ndarray, room: np.ndarray) -> None:
    for index, target in zip(np.unique(jobs[jobs[:, 2] > 0, 0]), room, strict=False):
        matrix.place(backend, index, target)
