"""Which instruction set the kernels are compiled for.

The best one that this CPU has is used. DOTSPEC_ISA forces a lower one, so that tests can cover them all.
"""

import ctypes
import os
import sys
from typing import NamedTuple

import llvmlite.binding as llvm

from dotspec.errors import DotspecError

RUNS_ON_ARM = llvm.get_process_triple().startswith(("arm64", "aarch64"))


class Isa(NamedTuple):
    name: str
    features: tuple[str, ...]  # LLVM's names: the CPU must have them all, and the code uses no others
    register: int  # 32-bit lanes in one register
    lanes: int  # lanes in a vector of simd.py: eight of them must fit in half of the registers
    tile_rows: int  # the most rows whose sums a matmul keeps in registers

    @property
    def is_x86(self) -> bool:
        return self.name.startswith("avx")

    @property
    def has_neon(self) -> bool:
        return self.name in ("neon", "i8mm")


_AVX2 = ("avx", "avx2", "fma", "f16c", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")

ALL = (  # best first
    Isa("avx512vnni", (*_AVX512, "avx512vnni"), 16, 32, 6),
    Isa("avx512", _AVX512, 16, 32, 6),
    Isa("avxvnni", (*_AVX2, "avxvnni"), 8, 8, 5),
    Isa("avx2", _AVX2, 8, 8, 5),
    Isa("i8mm", ("neon", "dotprod", "i8mm"), 4, 8, 4),
    Isa("neon", ("neon", "dotprod"), 4, 8, 4),
    Isa("portable", (), 4, 8, 2),
)


def available() -> list[Isa]:
    """The instruction sets that this CPU can run, best first."""
    host = arm_features() if RUNS_ON_ARM else x86_features()
    return [isa for isa in ALL if host.issuperset(isa.features)]


def x86_features() -> set[str]:
    """numba first compiles each of its kernels for its own target, and may abort the process where that lacks F16C.

    So settings such as NUMBA_CPU_NAME=generic and NUMBA_ENABLE_AVX=0 narrow the choice.
    """
    listed = set(llvm.get_host_cpu_features().flatten().split(","))  # such as "+avx2"
    is_set = os.environ.keys() & {"NUMBA_CPU_NAME", "NUMBA_CPU_FEATURES", "NUMBA_ENABLE_AVX"}
    if is_set or os.path.exists(".numba_config.yaml"):
        from numba.core import codegen, config

        chosen = vars(config)["CPU_FEATURES"]
        listed &= set((codegen.get_host_cpu_features() if chosen is None else chosen).split(","))
    return {feature[1:] for feature in listed if feature.startswith("+")}


def arm_features() -> set[str]:
    """LLVM does not list these extensions, so the system is asked."""
    dotprod = i8mm = False
    if sys.platform == "linux":
        getauxval = ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", ctypes.CDLL(None)))
        dotprod, i8mm = getauxval(16) >> 20 & 1, getauxval(26) >> 13 & 1  # HWCAP_ASIMDDP, HWCAP2_I8MM
    elif sys.platform == "win32":
        has = ctypes.CDLL("kernel32").IsProcessorFeaturePresent
        dotprod, i8mm = has(43), has(66)  # PF_ARM_V82_DP_ and PF_ARM_V82_I8MM_INSTRUCTIONS_AVAILABLE
    elif sys.platform == "darwin":
        value = ctypes.c_int(0)
        size = ctypes.c_size_t(4)
        arguments = ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0)
        ctypes.CDLL(None).sysctlbyname(b"hw.optional.arm.FEAT_I8MM", *arguments)
        dotprod = True
        i8mm = bool(value.value)
    return {name for name, present in (("neon", True), ("dotprod", dotprod), ("i8mm", i8mm)) if present}


def _choose() -> Isa:
    choices = {isa.name: isa for isa in available()}
    name = os.environ.get("DOTSPEC_ISA") or next(iter(choices))
    if name not in choices:
        raise DotspecError(f"DOTSPEC_ISA is {name!r}, but this CPU, as numba sees it, runs only: {', '.join(choices)}")
    return choices[name]


ISA = _choose()
