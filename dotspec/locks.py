"""One writer at a time for a file, across processes. The system releases a lock when its process dies."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path

from dotspec.errors import RequestError


@contextlib.contextmanager
def exclusive(path: Path, *, wait: bool = False) -> Iterator[None]:
    """Hold the right to write `path`, whose folder is created. If another process has it, refuse or wait."""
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
