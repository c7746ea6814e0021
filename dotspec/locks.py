"""Writing a file safely: one process at a time, and whole or not at all."""

import contextlib
import logging
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from dotspec.errors import RequestError


@contextlib.contextmanager
def exclusive(path: Path, *, wait: bool = False) -> Iterator[None]:
    """Hold the right to write `path`, whose folder is created. If another process has it, refuse or wait.

    The system releases the lock when its process dies.
    """
    import filelock  # slow to import

    real = path.resolve()
    real.parent.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(real.with_name(f".{real.name}.lock"))
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        if not wait:
            raise RequestError(f"Another run of dotspec is writing {path}. Wait for it to end, or stop it.") from None
        logging.getLogger("dotspec").warning(f"Waiting for another run of dotspec, which is writing {path}.")
        lock.acquire()
    try:
        yield
    finally:
        with contextlib.suppress(OSError):  # Windows refuses, and there `release` removes it
            Path(lock.lock_file).unlink()
        lock.release()


@contextlib.contextmanager
def replacing(path: Path, like: Path | None = None, mode: int = 0o666) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is whole. It keeps the permissions of `path`, or else of `like`."""
    real = path.resolve()
    staged = real.with_name(f".{real.name}.part")
    staged.unlink(missing_ok=True)
    if model := next((each for each in (real, like) if each and each.exists()), None):
        mode = stat.S_IMODE(model.stat().st_mode)
    try:
        with open(staged, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        try:
            staged.replace(real)
        except PermissionError:  # as on Windows, while a spreadsheet has it open
            raise RequestError(f"Cannot replace {path}: it is protected or in use. Close it, and try again.") from None
    finally:
        staged.unlink(missing_ok=True)
