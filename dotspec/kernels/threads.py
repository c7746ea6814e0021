"""A thread pool that runs a whole list of kernel calls without returning to Python.

A *program* is a table with a row per call. Calls form *stages*, and a stage starts when the last has finished.
Every task has a ticket. Threads claim tickets until the stage has none left, and whoever finishes its last task
opens the next stage. Nobody waits for a particular thread, so one that is asleep or descheduled costs little.
"""

from __future__ import annotations

import ctypes
import sys
import threading
from queue import SimpleQueue

import numpy as np
from llvmlite import ir
from numba import types

from dotspec.kernels.compiler import machine_code
from dotspec.kernels.isa import ISA
from dotspec.kernels.simd import Builder, Value, Words, address_of, as_words, call, i64, jit, leaf

# Columns of a program. STAGE is the stage's task count on its first call, JOINED on the others, and 0 at the end.
FUNCTION, ARGUMENTS, TASKS, STAGE, COLUMNS = range(5)
JOINED = -1

# The words that threads share. The ticket counters only ever grow, so a late thread cannot claim an old ticket.
CLAIMED, OPENED, FINISHED, FIRST_TICKET, FIRST_CALL, BUSY = range(6)

SPINS = 256  # idle turns between offers of the core to another thread; some 10 µs
PATIENCE = 200 * SPINS  # idle turns before a worker sleeps: long enough to bridge the Python between two passes

_load = leaf(types.int64)(lambda b, p: b.load_atomic(p, "acquire", 8))
_store = leaf(types.void)(lambda b, p, value: b.store_atomic(value, p, "release", 8))
_increment = leaf(types.int64)(lambda b, p: b.add(b.atomic_rmw("add", p, i64(1), "acq_rel"), i64(1)))


@leaf(types.boolean)
def _claim(b: Builder, counter: Value, ticket: Value) -> Value:
    return b.extract_value(b.cmpxchg(counter, ticket, b.add(ticket, i64(1)), "acq_rel", "acquire"), 1)


@leaf(types.void)
def _invoke(b: Builder, function: Value, arguments: Value, task: Value, tasks: Value) -> None:
    kind = ir.FunctionType(ir.VoidType(), [i64] * 3)
    b.call(b.inttoptr(function, kind.as_pointer()), [arguments, task, tasks])


@leaf(types.void)
def _pause(b: Builder) -> None:
    if ISA.name.startswith("avx"):
        call(b, "llvm.x86.sse2.pause", ir.VoidType())


@jit
def _open_stage(shared: Words, step: Words) -> None:
    while step[STAGE] == 1:  # not worth telling the others
        _invoke(step[FUNCTION], step[ARGUMENTS], 0, 1)
        step += COLUMNS
    if step[STAGE] == 0:
        _store(shared + BUSY, 0)
    else:
        shared[FIRST_CALL], shared[FIRST_TICKET] = address_of(step), shared[OPENED]
        _store(shared + OPENED, shared[OPENED] + step[STAGE])


@jit
def _run_ticket(shared: Words, ticket: int) -> None:
    step, task, last = as_words(shared[FIRST_CALL]), ticket - shared[FIRST_TICKET], shared[OPENED]
    while task >= step[TASKS]:
        task -= step[TASKS]
        step += COLUMNS
    _invoke(step[FUNCTION], step[ARGUMENTS], task, step[TASKS])
    if _increment(shared + FINISHED) == last:
        step += COLUMNS
        while step[STAGE] == JOINED:
            step += COLUMNS
        _open_stage(shared, step)


def _work(shared: Words, program: int, give_way: int) -> None:
    """The caller passes a program and returns when it is done. Workers pass 0, and return when they are bored."""
    if program:
        _open_stage(shared, as_words(program))
    idle = 0
    while _load(shared + BUSY) or (not program and idle < PATIENCE):
        ticket = _load(shared + CLAIMED)
        if ticket >= _load(shared + OPENED):
            idle += 1
            _pause()
            if idle % SPINS == 0:
                _invoke(give_way, 0, 0, 0)
        elif _claim(shared + CLAIMED, ticket):
            _run_ticket(shared, ticket)
            idle = 0


class Pool:
    """`threads` counts the caller, who works too. One program runs at a time."""

    def __init__(self, threads: int) -> None:
        signature = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)  # calls drop the GIL
        self._work = signature(machine_code("pool", lambda: _work))
        give_way = ctypes.CDLL("kernel32").SwitchToThread if sys.platform == "win32" else ctypes.CDLL(None).sched_yield
        self._give_way = ctypes.cast(give_way, ctypes.c_void_p).value
        words = np.zeros(24, np.int64)
        self._shared = words[-words.ctypes.data % 64 // 8 :]  # one cache line
        self._address = self._shared.ctypes.data
        # A worker sleeps on its bell. Ringing is one call into C, so Ctrl-C cannot leave a lock held.
        self._bells: list[SimpleQueue[bool]] = [SimpleQueue() for _ in range(threads - 1)]
        self._workers = [
            threading.Thread(target=self._serve, args=[bell], name="dotspec", daemon=True) for bell in self._bells
        ]
        for worker in self._workers:
            worker.start()

    def run(self, program: int) -> None:
        try:
            self._shared[BUSY] = 1
            for bell in self._bells:
                if bell.empty():
                    bell.put(True)
            self._work(self._address, program, self._give_way)
        finally:  # Ctrl-C may arrive before the program starts
            self._shared[BUSY] = 0

    def close(self) -> None:
        for bell in self._bells:
            bell.put(False)
        if threading.current_thread() not in self._workers:  # the garbage collector may run on any thread
            for worker in self._workers:
                worker.join(1)

    def after_fork(self) -> None:
        """The child has no workers, so its callers do all the work, and nobody will finish a program under way."""
        self._shared[:], self._bells, self._workers = 0, [], []

    def _serve(self, bell: SimpleQueue[bool]) -> None:
        while bell.get():
            if self._shared[BUSY]:
                self._work(self._address, 0, self._give_way)
