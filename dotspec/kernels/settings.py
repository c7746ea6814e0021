"""The settings that change a matmul's speed and none of its bits. tuner.py finds a machine's best."""

from typing import NamedTuple


class Reading(NamedTuple):
    """How weights are read."""

    streams: int = 2  # places that one task reads from in turn; some cores need several to reach their bandwidth
    ahead: int = 4096  # bytes by which each is prefetched
    tries: int = 2  # to prefetch a line, each `ahead` bytes nearer. Some cores drop a request when they are busy.
    task_bytes: int = 1 << 20  # at most; every task has to start its streams cold


# A prompt is bound by arithmetic. Small tasks, which may suit a few rows, would have it fetch its records too often.
MANY_ROWS = 32
FOR_MANY_ROWS = Reading(tries=1, task_bytes=4 << 20)


class Tuning(NamedTuple):
    one_row: Reading = Reading()  # bound by memory alone
    more_rows: Reading = Reading()  # where reading has to overlap with arithmetic
    timed: bool = False  # on this machine; if not, these are the defaults

    def reading(self, rows: int) -> Reading:
        return self.one_row if rows == 1 else self.more_rows if rows < MANY_ROWS else FOR_MANY_ROWS
