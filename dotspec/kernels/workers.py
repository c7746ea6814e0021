"""Compiling on other cores, while this process downloads or loads a model.

numba and LLVM each hold a global lock, so it takes processes. A worker compiles its kernels into the cache and ends.
Whatever it fails to deliver is compiled here when it is needed, so nothing depends on it.
"""

import atexit
import contextlib
import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from dotspec.kernels import cache

MOST_WORKERS = 4  # each takes a second and 200 MB to start, and one kernel alone is a third of the work

_PROGRAM = """
import sys
sys.path[:] = sys.argv[2:]
import importlib, json
for module, name in json.loads(sys.argv[1]):
    getattr(importlib.import_module(module), name).address
"""

assigned: dict[str, subprocess.Popen[bytes]] = {}  # by the kernel's name


def can_start() -> bool:
    """An embedded or frozen Python's executable is some other program."""
    is_python = Path(sys.executable or "").name.lower().startswith("python") and not getattr(sys, "frozen", False)
    return is_python and cache.folder() is not None


def start(functions: dict[str, Any], count: int) -> None:
    """Share kernels out among at most `count` workers. Each is given by its name and its module-level function."""
    sizes = {name: len(function.__code__.co_code) for name, function in functions.items()}  # a guide to the time
    shares: list[list[str]] = [[] for _ in range(min(count, len(functions), MOST_WORKERS))]
    for name in sorted(sizes, key=sizes.__getitem__, reverse=True):
        min(shares, key=lambda share: sum(map(sizes.__getitem__, share))).append(name)
    for names in shares:
        places = [(functions[name].__module__, functions[name].__name__) for name in names]
        command = [sys.executable, "-c", _PROGRAM, json.dumps(places), *map(str, sys.path)]
        with contextlib.suppress(OSError):
            quiet = subprocess.DEVNULL
            worker = subprocess.Popen(command, stdin=quiet, stdout=quiet, stderr=quiet)
            atexit.register(_stop, worker)
            assigned.update(dict.fromkeys(names, worker))


def wait_for(name: str) -> None:
    while name in assigned and assigned[name].poll() is None and cache.read(name) is None:
        time.sleep(0.02)


def _stop(worker: subprocess.Popen[bytes]) -> None:
    worker.kill()
    worker.wait()
