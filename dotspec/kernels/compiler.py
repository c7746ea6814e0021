"""From a Python function to machine code, once per machine.

A kernel is `function(task, tasks, *arguments)`: it does part `task` of `tasks` of some job. Its annotations
say how each argument is laid out as 64-bit words, so that the thread pool can call every kernel the same way.

numba turns the function into LLVM IR. We emit the object code and cache it ourselves, because numba's own cache
does not notice an edit to a leaf in another file, and fails where it finds no folder to write to.
"""

import contextlib
import functools
import hashlib
import inspect
import os
import struct
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import llvmlite
import llvmlite.binding as llvm
import numba
import numpy as np
from llvmlite import ir
from numba import types

from dotspec.errors import DotspecError
from dotspec.kernels.isa import ISA
from dotspec.kernels.shelter import sheltered
from dotspec.kernels.simd import (
    BYTES,
    DISGUISE,
    FLOATS,
    WORDS,
    Builder,
    Floats,
    Value,
    f32,
    i8,
    i32,
    i64,
    jit,
    leaf,
    read,
)


class Rows(NamedTuple):
    """A float32 array (rows, width) or (rows, heads, width), seen as `count` vectors that are each contiguous."""

    data: Floats
    size: int  # rows * heads
    width: int
    heads: int
    row_stride: int
    head_stride: int


@jit
def row(x: Rows, i: int) -> Floats:
    if x.heads == 1:
        return x.data + i * x.row_stride
    return x.data + (i // x.heads * x.row_stride + i % x.heads * x.head_stride)


@jit
def share(count: int, task: int, tasks: int) -> range:
    """This task's part of range(count)."""
    return range(count * task // tasks, count * (task + 1) // tasks)


# How a value of each annotation is read from words: its numba type and its LLVM type.
_SCALARS = {
    "int": (types.int64, i64),
    "float": (types.float32, f32),
    "Floats": (FLOATS, f32.as_pointer()),
    "Bytes": (BYTES, i8.as_pointer()),
    "Words": (WORDS, i64.as_pointer()),
}
_ROWS = ["Floats", *["int"] * 5]


def reader(kinds: list[str], record: Any = None) -> Any:
    """A leaf that reads consecutive words as a tuple, or as the named tuple `record`."""

    def numba_type(kinds: list[str], record: Any) -> Any:
        members = [numba_type(_ROWS, Rows) if kind == "Rows" else _SCALARS[kind][0] for kind in kinds]
        return types.BaseTuple.from_types(members, record)

    def emit(b: Builder, kinds: list[str], words: Iterator[Value]) -> Value:
        members = [emit(b, _ROWS, words) if k == "Rows" else read(b, next(words), _SCALARS[k][1]) for k in kinds]
        alike = len(set(kinds)) == 1  # numba stores such a tuple as an array
        kind = ir.ArrayType(members[0].type, len(kinds)) if alike else ir.LiteralStructType([m.type for m in members])
        packed = kind(ir.Undefined)
        for index, member in enumerate(members):
            packed = b.insert_value(packed, member, index)
        return packed

    return leaf(numba_type(kinds, record))(lambda b, p: emit(b, kinds, (b.gep(p, [i32(i)]) for i in range(999))))


def _words(kind: str, value: Any) -> list[int]:
    if kind == "int":
        return [value]
    if kind == "float":
        return list(struct.unpack("i", struct.pack("f", value)))
    array = np.asarray(value)
    if kind != "Rows":
        assert array.flags.c_contiguous
        return [array.ctypes.data]
    assert array.dtype == np.float32 and (array.strides[-1] == 4 or array.shape[-1] == 1)
    array = array if array.ndim == 3 else array[:, None]
    rows, heads, width = array.shape
    return [array.ctypes.data, rows * heads, width, heads, array.strides[0] // 4, array.strides[1] // 4]


class Kernel:
    """A function to compile, and its `twin`: the same job in plain NumPy, given the same arguments."""

    def __init__(self, function: Callable[..., None], twin: Callable[..., None], variant: str = "") -> None:
        self.function, self.twin = function, twin
        self.name = function.__name__.strip("_") + variant
        # Kernel modules postpone their annotations, so these are names.
        self.kinds = [parameter.annotation for parameter in inspect.signature(function).parameters.values()][2:]

    def words(self, arguments: tuple[Any, ...]) -> list[int]:
        return [word for kind, value in zip(self.kinds, arguments, strict=True) for word in _words(kind, value)]

    def entry(self) -> Callable[..., None]:
        body, arguments = jit(self.function), reader(self.kinds)
        return lambda words, task, tasks: body(task, tasks, *arguments(words))

    @property
    def address(self) -> int:
        return machine_code(self.name, self.entry)


def kernel(twin: Callable[..., None]) -> Callable[[Callable[..., None]], Kernel]:
    return lambda function: Kernel(function, twin)


# Called with a kernel's name before it is compiled, which takes a second or so. Front ends replace it.
on_compile: Callable[[str], None] = lambda name: None  # noqa: E731

_lock = threading.Lock()
_loaded: dict[str, tuple[int, Any]] = {}  # name: the address, and the engine that owns the code
_llvm_is_stuck = False  # the process was forked while another thread held LLVM's and numba's locks


def _after_fork() -> None:
    global _llvm_is_stuck
    _llvm_is_stuck = _lock.locked()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def machine_code(name: str, entry: Callable[[], Callable[..., None]]) -> int:
    """The address of `entry()` as the C function `void name(int64 *, int64, int64)`."""
    if name not in _loaded:
        if _llvm_is_stuck:
            raise DotspecError("This process was forked while a kernel was loading. Fork between requests.")
        sheltered(lambda: _load(name, entry), "dotspec-compiler")  # Ctrl-C in numba or LLVM could leave a lock held
    return _loaded[name][0]


def _load(name: str, entry: Callable[[], Callable[..., None]]) -> None:
    with _lock:
        if name not in _loaded:
            code = read_cache(name)
            if code is None:
                on_compile(name)
                code = _target().emit_object(to_llvm(name, entry()))
                write_cache(name, code)
            engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target())
            engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            engine.finalize_object()
            _loaded[name] = engine.get_function_address(f"dotspec_{name}"), engine


def to_llvm(name: str, entry: Callable[..., None]) -> Any:
    # Kernels are vectorized by hand. LLVM's own attempts only turn strided copies into slow scatters.
    vectorize, numba.config.LOOP_VECTORIZE = numba.config.LOOP_VECTORIZE, False
    try:
        compiled = numba.cfunc(types.void(WORDS, types.int64, types.int64), error_model="numpy", _nrt=False)(entry)
    finally:
        numba.config.LOOP_VECTORIZE = vectorize
    module = llvm.parse_assembly(compiled.inspect_llvm().replace(f"{DISGUISE}llvm.", "llvm."))
    # The cached code runs in processes where numba has not registered its runtime.
    called = [f.name for f in module.functions if f.is_declaration]
    assert not [f for f in called if f.startswith(("Py", "numba", "NRT"))], f"{name} can raise or allocate: {called}"
    module.get_function(compiled.native_name).name = f"dotspec_{name}"
    return module


def _target() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    triple = llvm.get_process_triple()
    return llvm.Target.from_triple(triple).create_target_machine(
        features=",".join(f"+{feature}" for feature in ISA.features),
        opt=3,
        reloc="static" if triple.startswith("x86") else "default",
        jit=True,
    )


@functools.cache
def build_name() -> str:
    """Covers everything that the machine code depends on."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    versions = f"{numba.__version__} {llvmlite.__version__} {llvm.get_process_triple()} {llvm.get_host_cpu_name()}"
    return f"{ISA.name}-{hashlib.sha256(sources + versions.encode()).hexdigest()[:16]}"


@functools.cache
def _cache_folders() -> list[Path]:
    """Where compiled kernels may be kept, best first."""
    name = build_name()
    if chosen := os.environ.get("DOTSPEC_CACHE"):
        return [Path(chosen, name)]
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folders = [Path(home, "dotspec", name)] if os.path.isabs(home) else []
    with contextlib.suppress(OSError, AttributeError):  # no temporary folder, or no user ids
        if not (folders and _writable(folders[0])):
            private = Path(tempfile.gettempdir(), f"dotspec-{os.getuid()}")
            private.mkdir(mode=0o700, exist_ok=True)
            status = private.lstat()
            if status.st_uid == os.getuid() and not status.st_mode & 0o077:  # never run code that others could plant
                folders.append(private / name)
    return folders


def _writable(folder: Path) -> bool:
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return os.access(folder, os.W_OK)


def read_cache(name: str) -> bytes | None:
    for folder in _cache_folders():
        with contextlib.suppress(OSError):
            stored = (folder / name).read_bytes()
            if hashlib.sha256(stored[32:]).digest() == stored[:32]:
                return stored[32:]
    return None


def remove_cached(pattern: str) -> None:
    for folder in _cache_folders():
        for path in folder.glob(pattern):
            with contextlib.suppress(OSError):
                path.unlink()


def write_cache(name: str, code: bytes) -> None:
    for folder in filter(_writable, _cache_folders()):
        with contextlib.suppress(OSError):
            partial = folder / f"{name}.{os.getpid()}"
            partial.write_bytes(hashlib.sha256(code).digest() + code)
            partial.replace(folder / name)  # atomic, so two first runs cannot spoil each other
            return
