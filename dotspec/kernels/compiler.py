"""From a Python function to machine code: numba makes LLVM IR of it, and LLVM an object file, which is cached."""

import os
import threading
from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm

from dotspec.errors import DotspecError
from dotspec.kernels import cache, workers
from dotspec.kernels.isa import ISA
from dotspec.kernels.shelter import sheltered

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


def machine_code(name: str, module: Callable[[], Any]) -> int:
    """The address of `void dotspec_NAME(int64 *, int64, int64)`. Unless it is cached, `module()` gives its LLVM IR."""
    if name not in _loaded:
        if _llvm_is_stuck:
            raise DotspecError("This process was forked while a kernel was loading. Fork between requests.")
        sheltered(lambda: _load(name, module), "dotspec-compiler")  # Ctrl-C in numba or LLVM could leave a lock held
    return _loaded[name][0]


def _load(name: str, module: Callable[[], Any]) -> None:
    with _lock:
        if name not in _loaded:
            workers.wait_for(name)
            code = cache.read(name)
            if code is None:
                on_compile(name)
                code = _target().emit_object(module())
                cache.write(name, code)
            engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target())
            engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            engine.finalize_object()
            _loaded[name] = engine.get_function_address(f"dotspec_{name}"), engine


def compile_ahead(functions: dict[str, Any], processes: int) -> None:
    """Have other processes compile the kernels, given by name, that are not at hand."""
    at_hand = _loaded.keys() | workers.assigned.keys()
    missing = {name: each for name, each in functions.items() if name not in at_hand and cache.read(name) is None}
    if missing and workers.can_start():
        for name in missing:
            on_compile(name)
        workers.start(missing, processes)


def to_llvm(name: str, entry: Callable[..., None]) -> Any:
    from dotspec.kernels import frontend  # it imports numba

    return frontend.to_llvm(name, entry)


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
