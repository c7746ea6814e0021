"""Which instruction set the kernels are compiled for.

The best one that this CPU has is used. DOTSPEC_ISA forces a lower one, so that tests can cover them all.
"""

import os
from typing import NamedTuple

import llvmlite.binding as llvm
import numba
from numba.core.codegen import get_host_cpu_features

from dotspec.errors import DotspecError


class Isa(NamedTuple):
    name: str
    features: tuple[str, ...]  # LLVM's names: the CPU must have them all, and the code uses no others
    register: int  # 32-bit lanes in one register
    lanes: int  # lanes in one of our vectors: eight of them must fit in half of the registers


_AVX2 = ("avx", "avx2", "fma", "f16c", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")

ALL = (  # best first
    Isa("avx512vnni", (*_AVX512, "avx512vnni"), 16, 32),
    Isa("avx512", _AVX512, 16, 32),
    Isa("avxvnni", (*_AVX2, "avxvnni"), 8, 8),
    Isa("avx2", _AVX2, 8, 8),
    Isa("neon", ("neon", "dotprod"), 4, 8),
    Isa("portable", (), 4, 8),
)


def available() -> list[Isa]:
    """The instruction sets that this CPU can run, best first.

    numba first compiles each kernel for its own target, and LLVM aborts the process at an instruction which that
    lacks. So settings such as NUMBA_CPU_NAME=generic and NUMBA_ENABLE_AVX=0 narrow the choice.
    """
    settings = vars(numba.config)
    host = set(get_host_cpu_features().split(","))  # such as "+avx2"; empty where LLVM cannot list them
    if settings["CPU_FEATURES"] is not None:
        host &= set(settings["CPU_FEATURES"].split(","))
    host = {feature[1:] for feature in host if feature.startswith("+")}
    if llvm.get_process_triple().startswith(("arm64-apple", "aarch64-apple")) and not settings["CPU_NAME"]:
        host |= {"neon", "dotprod"}
    return [isa for isa in ALL if host.issuperset(isa.features)]


def _choose() -> Isa:
    choices = {isa.name: isa for isa in available()}
    name = os.environ.get("DOTSPEC_ISA") or next(iter(choices))
    if name not in choices:
        raise DotspecError(f"DOTSPEC_ISA is {name!r}, but this CPU, as numba sees it, runs only: {', '.join(choices)}")
    return choices[name]


ISA = _choose()
IS_ZEN = llvm.get_host_cpu_name().startswith("znver")
