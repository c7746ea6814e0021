import os
from types import SimpleNamespace

import psutil
import pytest

from dotspec import DotspecError
from dotspec.engine.machine import default_threads, free_memory

V1, V2 = "4:cpu,cpuacct:/a/b\n3:memory:/a/b\n2:cpuset:/", "0::/a/b"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Eight CPUs, 1,000 free bytes and a process that holds 100, under the cgroup files that a test gives."""
    monkeypatch.delenv("DOTSPEC_MEMORY_MB", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)), raising=False)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=1000))
    monkeypatch.setattr(psutil.Process, "memory_info", lambda process: SimpleNamespace(rss=100))

    def build(membership="", files=None, under="sys/fs/cgroup"):
        named = {f"{under}/{name}": text for name, text in (files or {}).items()}
        for name, text in ({"proc/self/cgroup": membership} | named).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        return tmp_path

    return build


@pytest.mark.parametrize(
    ("membership", "files", "threads"),
    [
        ("", {}, 8),
        (V2, {"a/b/cpu.max": "max 100000"}, 8),
        (V2, {"a/b/cpu.max": "290000 100000"}, 2),
        (V2, {"a/b/cpu.max": "50000 100000"}, 1),
        (V2, {"a/b/cpu.max": "6400000 100000"}, 8),
        (V2, {"a/b/cpu.max": "600000 100000", "a/cpu.max": "300000 100000"}, 3),
        (V2, {"cpu.max": "400000 100000"}, 4),  # a container sees its own group as the root
        (V2, {"other/cpu.max": "100000 100000"}, 8),
        (V1, {"cpu/a/b/cpu.cfs_quota_us": -1, "cpu/a/b/cpu.cfs_period_us": 100000}, 8),
        (V1, {"cpu/a/b/cpu.cfs_quota_us": 175000, "cpu/a/b/cpu.cfs_period_us": 50000}, 3),
    ],
)
def test_threads_obey_the_quota_rounded_down(machine, membership, files, threads):
    assert default_threads(machine(membership, files)) == threads


@pytest.mark.parametrize(("affinity", "threads"), [(range(8), 4), ({0, 4}, 1), ({0, 1, 5}, 2)])
def test_threads_count_the_physical_cores_within_the_affinity(machine, monkeypatch, affinity, threads):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(affinity))
    siblings = {f"cpu{cpu}/topology/thread_siblings_list": f"{cpu % 4},{cpu % 4 + 4}" for cpu in range(8)}
    assert default_threads(machine(files=siblings, under="sys/devices/system/cpu")) == threads


@pytest.mark.parametrize(("cores", "threads"), [(6, 6), (None, 1)])
def test_threads_on_a_system_without_affinity(machine, monkeypatch, cores, threads):
    monkeypatch.delattr(os, "sched_getaffinity")
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: cores)
    assert default_threads(machine()) == threads


@pytest.mark.parametrize(
    ("membership", "files", "free"),
    [
        (V2, {"a/b/memory.max": "max"}, 1000),
        (V2, {"a/b/memory.max": 900, "a/memory.max": 500}, 400),
        (V2, {"memory.max": 50}, 0),
        (V1, {"memory/a/b/memory.limit_in_bytes": 700}, 600),
        (V1, {"memory/a/b/memory.limit_in_bytes": 2**63 - 4096}, 1000),
    ],
)
def test_free_memory_obeys_the_limit(machine, membership, files, free):
    assert free_memory(machine(membership, files)) == free


def test_free_memory_can_be_overridden(monkeypatch):
    monkeypatch.setenv("DOTSPEC_MEMORY_MB", "3")
    assert free_memory() == 3 << 20
    monkeypatch.setenv("DOTSPEC_MEMORY_MB", "3GB")
    with pytest.raises(DotspecError, match="DOTSPEC_MEMORY_MB"):
        free_memory()
