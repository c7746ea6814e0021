"""Compiled kernels on disk, so that a machine compiles each only once.

numba's own cache does not notice an edit to a leaf in another file, and fails where it finds no folder to write to.

These files are machine code that this process will run. So one is read only if nobody but this user or root could
have written it or put it in its place.
"""

import contextlib
import functools
import hashlib
import logging
import os
import stat
import tempfile
from importlib.util import find_spec
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm

from dotspec.folders import cache_folder
from dotspec.kernels.isa import ISA

HAS_OWNERS = hasattr(os, "getuid")  # Windows has access lists instead, and keeps a user's cache folder private
WRITABLE_BY_OTHERS = stat.S_IWGRP | stat.S_IWOTH


@functools.cache
def build_name() -> str:
    """Covers everything that the machine code depends on."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    numba = find_spec("numba")  # importing it, or even asking for its version, would slow every launch
    sources += Path(numba.origin).with_name("_version.py").read_bytes() if numba and numba.origin else b""
    versions = f"{llvmlite.__version__} {llvm.get_process_triple()} {llvm.get_host_cpu_name()}"
    return f"{ISA.name}-{hashlib.sha256(sources + versions.encode()).hexdigest()[:16]}"


@functools.cache
def folder() -> Path | None:
    """This build's folder. Without a usable cache folder, as in a container with no home, it is a temporary one."""
    found = _own_folder(cache_folder())
    if HAS_OWNERS and not os.environ.get("DOTSPEC_CACHE") and not (found and os.access(found, os.W_OK)):
        with contextlib.suppress(OSError):  # there may be no temporary folder either
            return _own_folder(Path(tempfile.gettempdir(), f"dotspec-{os.getuid()}")) or found
    return found


def read(name: str) -> bytes | None:
    """What was written under this name, unless it is missing, damaged or not safely ours."""
    if own := folder():
        with contextlib.suppress(OSError), (own / name).open("rb") as file:
            checksum = file.read(32)
            data = file.read()
            if _is_ours(os.fstat(file.fileno()), WRITABLE_BY_OTHERS) and checksum == _checksum(name, data):
                return data
    return None


def write(name: str, data: bytes) -> None:
    if own := folder():
        with contextlib.suppress(OSError):
            with tempfile.NamedTemporaryFile(dir=own, delete=False) as partial:
                partial.write(_checksum(name, data) + data)
            os.chmod(partial.name, 0o644)
            os.replace(partial.name, own / name)  # atomic, so two first runs cannot spoil each other


def remove(pattern: str) -> None:
    for path in own.glob(pattern) if (own := folder()) else ():
        with contextlib.suppress(OSError):
            path.unlink()


def _checksum(name: str, data: bytes) -> bytes:
    """It covers the names too, so that no file passes for another kernel's, or for another build's."""
    return hashlib.sha256(f"{build_name()}/{name}".encode() + data).digest()


def _own_folder(parent: Path) -> Path | None:
    own = parent / build_name()
    try:
        with contextlib.suppress(FileExistsError):
            parent.mkdir(0o755, parents=True)
        # A shared parent such as /tmp is safe if it is sticky, as nobody can then replace what another user made.
        status = parent.stat()
        unsafe = None if _is_ours(status, 0 if status.st_mode & stat.S_ISVTX else stat.S_IWOTH) else parent
        if not unsafe:
            own.mkdir(0o755, exist_ok=True)
            unsafe = None if _is_ours(own.lstat(), WRITABLE_BY_OTHERS) and not own.is_symlink() else own
    except OSError:
        return None
    if unsafe:
        logging.getLogger("dotspec").warning(
            f"Compiled kernels are not kept in {unsafe}, because another user owns it or can write to it. "
            "To avoid compiling again, set DOTSPEC_CACHE to a folder that only you can write to."
        )
    return None if unsafe else own


def _is_ours(status: os.stat_result, forbidden_mode: int) -> bool:
    return not HAS_OWNERS or (status.st_uid in (0, os.getuid()) and not status.st_mode & forbidden_mode)
