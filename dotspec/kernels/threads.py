"""A thread pool that runs a whole list of kernel calls without returning to Python.

A *program* is a table with a row per call. Calls form *stages*, and a stage starts when the last has finished.
Every task has a ticket. Threads claim tickets until the stage has none left, and whoever finishes its last task
opens the next stage. Nobody waits for a particular thread, so one that is asleep or descheduled costs little.
"""

from __future__ import annotations

import ctypes
import sys
import threading
import time
from queue import SimpleQueue

import numpy as np
from llvmlite import ir

from dotspec.kernels.compiler import machine_code, to_llvm
from dotspec.kernels.isa import ISA, RUNS_ON_ARM
from dotspec.kernels.simd import (
    VOID,
    Builder,
    IrValue,
    Words,
    address_of,
    as_words,
    call,
    i1,
    i32,
    i64,
    jit,
    leaf,
    scratch,
)

WINDOWS = sys.platform == "win32"

# Columns of a program. STAGE is the stage's task count on its first call, JOINED on the others, and 0 at the end.
FUNCTION, ARGUMENTS, TASKS, STAGE, COLUMNS = range(5)
JOINED = -1

# The words that threads share. The ticket counters only ever grow, so a late thread cannot claim an old ticket.
# Every task writes the first two, so each has a cache line of its own, apart from what idle threads watch.
LINE = 16  # words; lines are 128 bytes on Apple's cores, and others fetch them in pairs
CLAIMED = 0
FINISHED = LINE
OPENED, FIRST_TICKET, FIRST_CALL, BUSY = range(2 * LINE, 2 * LINE + 4)
GIVE_WAY, CLOCK, CLOCK_ID, TURN, PATIENCE = range(3 * LINE, 3 * LINE + 5)  # never change; the last two are in ticks

SPINS = 256  # idle turns between offers of the core to another thread; some 10 µs
# A thread that loses its core in the middle of a task holds all the others up. So it offers the core between tasks,
# before the system would take it.
TURN_SECONDS = 0.0005
PATIENCE_SECONDS = 0.003  # before an idle worker sleeps: long enough to bridge the Python between two passes

_load = leaf(i64)(lambda b, p: b.load_atomic(p, "acquire", 8))
_store = leaf(VOID)(lambda b, p, value: b.store_atomic(value, p, "release", 8))
_increment = leaf(i64)(lambda b, p: b.add(b.atomic_rmw("add", p, i64(1), "acq_rel"), i64(1)))


@leaf(i1)
def _claim(b: Builder, counter: IrValue, ticket: IrValue) -> IrValue:
    return b.extract_value(b.cmpxchg(counter, ticket, b.add(ticket, i64(1)), "acq_rel", "acquire"), 1)


@leaf(VOID)
def _invoke(b: Builder, function: IrValue, arguments: IrValue, task: IrValue, tasks: IrValue) -> None:
    kind = ir.FunctionType(VOID, [i64] * 3)
    b.call(b.inttoptr(function, kind.as_pointer()), [arguments, task, tasks])


@leaf(VOID)
def _pause(b: Builder) -> None:
    if ISA.is_x86:
        call(b, "llvm.x86.sse2.pause", VOID)
    elif RUNS_ON_ARM:  # `yield` does nothing on most cores, and this takes about as long as x86's pause
        call(b, "llvm.aarch64.isb", VOID, i32(15))


@jit
def _now(shared: Words, room: Words) -> int:
    """In the system clock's ticks. It writes to two words of `room`."""
    if WINDOWS:
        _invoke(shared[CLOCK], address_of(room), 0, 0)
        return room[0]
    _invoke(shared[CLOCK], shared[CLOCK_ID], address_of(room), 0)
    return room[0] * 10**9 + room[1]


@jit
def _open_stage(shared: Words, step: Words) -> None:
    while step[STAGE] == 1:  # not worth telling the others
        _invoke(step[FUNCTION], step[ARGUMENTS], 0, 1)
        step += COLUMNS
    if step[STAGE] == 0:
        _store(shared + BUSY, 0)
    else:
        shared[FIRST_CALL] = address_of(step)
        shared[FIRST_TICKET] = shared[OPENED]
        _store(shared + OPENED, shared[OPENED] + step[STAGE])


@jit
def _run_ticket(shared: Words, ticket: int) -> None:
    step = as_words(shared[FIRST_CALL])
    task = ticket - shared[FIRST_TICKET]
    last = shared[OPENED]
    while task >= step[TASKS]:
        task -= step[TASKS]
        step += COLUMNS
    _invoke(step[FUNCTION], step[ARGUMENTS], task, step[TASKS])
    if _increment(shared + FINISHED) == last:
        step += COLUMNS
        while step[STAGE] == JOINED:
            step += COLUMNS
        _open_stage(shared, step)


def _work(shared: Words, program: int, _: int) -> None:
    """The caller passes a program and returns when it is done. Workers pass 0, and return when they are bored."""
    room = as_words(address_of(scratch(4)))
    idle = 0
    offered = worked = now = _now(shared, room)  # when the core was last offered, and when there was last a program
    if program:
        _open_stage(shared, as_words(program))
    while True:
        if _load(shared + BUSY):
            worked = now
        elif program or now - worked > shared[PATIENCE]:
            return
        ticket = _load(shared + CLAIMED)
        if ticket >= _load(shared + OPENED):
            idle += 1
            _pause()
        elif _claim(shared + CLAIMED, ticket):
            _run_ticket(shared, ticket)
            idle = 0
            now = _now(shared, room)
        if idle == SPINS or now - offered > shared[TURN]:
            _invoke(shared[GIVE_WAY], 0, 0, 0)
            idle = 0
            now = _now(shared, room)
            offered = now


def _system() -> list[int]:
    """The words from GIVE_WAY on."""
    if sys.platform == "win32":
        library = ctypes.CDLL("kernel32")
        clock_id = 0
        ticks = ctypes.c_int64()
        library.QueryPerformanceFrequency(ctypes.byref(ticks))
        functions = library.SwitchToThread, library.QueryPerformanceCounter
    else:
        library = ctypes.CDLL(None)
        clock_id = time.CLOCK_MONOTONIC
        ticks = ctypes.c_int64(10**9)
        functions = library.sched_yield, library.clock_gettime
    addresses = [ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions]
    return [*addresses, clock_id, int(TURN_SECONDS * ticks.value), int(PATIENCE_SECONDS * ticks.value)]


class Pool:
    """`threads` counts the caller, who works too. One program runs at a time."""

    def __init__(self, threads: int) -> None:
        signature = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)  # calls drop the GIL
        self._work = signature(machine_code("pool", lambda: to_llvm("pool", _work)))
        words = np.zeros(5 * LINE, np.int64)
        self._shared = words[-words.ctypes.data % (8 * LINE) // 8 :]
        self._shared[GIVE_WAY : PATIENCE + 1] = _system()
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
            self._work(self._address, program, 0)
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
        self._shared[:GIVE_WAY] = 0
        self._bells = []
        self._workers = []

    def _serve(self, bell: SimpleQueue[bool]) -> None:
        while bell.get():
            if self._shared[BUSY]:
                self._work(self._address, 0, 0)
