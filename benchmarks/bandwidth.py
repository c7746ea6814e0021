"""How fast this machine reads memory, which is the limit of plain decoding."""

from __future__ import annotations

from time import perf_counter

import numpy as np

from dotspec.kernels.kernel import Kernel
from dotspec.kernels.simd import LANES, Floats, keep_rolled, load, maximum, prefetcher, splat, store
from dotspec.kernels.tape import Backend, Tape, aligned_zeros

SIZE = 1 << 30  # far past any cache
# Streams, floats to prefetch ahead, and how many times.
PATTERNS = (1, 0, 0), (1, 1024, 1), (1, 1024, 3), (2, 1024, 2), (3, 256, 1), (4, 0, 0), (4, 512, 1), (8, 256, 1)

prefetch_lines = prefetcher(4)


def read(task: int, tasks: int, out: Floats, x: Floats, count: int, streams: int, ahead: int, tries: int) -> None:
    length, largest = count // tasks // streams // 64 * 64, splat(0.0)
    for at in range(0, length, 64):
        for stream in range(streams):
            p = x + ((task * streams + stream) * length + at)
            for attempt in range(1, tries + 1):
                keep_rolled()
                prefetch_lines(p + attempt * ahead, 4)
            for lane in range(0, 64, LANES):
                largest = maximum(largest, load(p + lane))
    store(out, largest)


class Bandwidth:
    """Bytes a second on huge pages, by whichever of several access patterns is quickest at the moment of the call."""

    def __init__(self, threads: int) -> None:
        memory, backend = aligned_zeros((SIZE,), np.uint8), Backend(threads)
        memory[:] = 1
        self.tapes = []
        for pattern in PATTERNS:
            self.tapes.append(Tape(backend))
            arguments = np.zeros(LANES, np.float32), memory, SIZE // 4, *pattern
            self.tapes[-1].add(Kernel(read, lambda *arguments: None), threads, *arguments)

    def __call__(self) -> float:
        speeds = []
        for tape in self.tapes:
            started = perf_counter()
            for _ in range(2):
                tape.run()
            speeds.append(2 * SIZE / (perf_counter() - started))
        return max(speeds)
