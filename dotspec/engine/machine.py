"""How many cores and how much memory this process may use."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

from dotspec.errors import DotspecError


def default_threads(root: Path = Path("/")) -> int:
    """One thread per physical core that affinity and the cgroup quota allow."""
    if not hasattr(os, "sched_getaffinity"):
        return psutil.cpu_count(logical=False) or 1
    topology = root / "sys/devices/system/cpu"
    cores = {_read(topology / f"cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in os.sched_getaffinity(0)}
    limits = [len(cores)]
    for group in _cgroups(root, "cpu"):
        version_1 = [_read(group / "cpu.cfs_quota_us"), _read(group / "cpu.cfs_period_us")]
        quota, period = _read(group / "cpu.max").split() or version_1
        if quota.isdigit() and period.isdigit():  # "max" and -1 mean no limit
            limits.append(int(quota) // int(period))
    return max(1, min(limits))


def free_memory(root: Path = Path("/")) -> int:
    """Bytes that a model may fill. DOTSPEC_MEMORY_MB overrides the estimate."""
    if chosen := os.environ.get("DOTSPEC_MEMORY_MB"):
        if not chosen.isdecimal():
            raise DotspecError(f"DOTSPEC_MEMORY_MB is {chosen!r}; it must be a whole number of megabytes")
        return int(chosen) << 20
    files = (group / name for group in _cgroups(root, "memory") for name in ("memory.max", "memory.limit_in_bytes"))
    used = psutil.Process().memory_info().rss
    limits = [int(limit) - used for limit in map(_read, files) if limit.isdigit()]
    return max(0, min([psutil.virtual_memory().available, *limits]))


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of its ancestors, in version 1 and version 2."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            for level in (group, *group.parents):
                yield root / "sys/fs/cgroup" / (controller if controllers else "") / level


def _read(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text().strip()
    return ""
