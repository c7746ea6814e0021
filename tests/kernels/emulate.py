"""Run tests on an AVX2 CPU with another instruction set's kernels: python -m tests.kernels.emulate ISA PYTEST_ARGS...

The kernels keep that set's lanes and code paths, and each instruction that is missing here is spelt out. This checks
our use of the instructions as their manuals define them, not the hardware.
"""

import importlib
import os
import sys
import tempfile

import pytest
from llvmlite import ir

from dotspec.kernels import isa

IN_TWO_HALVES = {
    "llvm.x86.avx512.pmaddubs.w.512": "llvm.x86.avx2.pmadd.ub.sw",
    "llvm.x86.avx512.pmaddw.d.512": "llvm.x86.avx2.pmadd.wd",
    "llvm.x86.avx512.pshuf.b.512": "llvm.x86.avx2.pshuf.b",
}


def emulate(name):
    """Returns the set that gathers the instructions which kernels ask for."""
    asked = set()
    sets = {each.name: each for each in isa.ALL}
    isa.ISA = sets[name]._replace(features=sets["avx2"].features)
    simd = importlib.import_module("dotspec.kernels.simd")
    call = simd.call

    def add_four_products(b, widen_first, total, first, second):
        count = 4 * total.type.count
        narrow, wide = ir.VectorType(simd.i8, count), ir.VectorType(simd.i32, count)
        products = b.mul(widen_first(b.bitcast(first, narrow), wide), b.sext(b.bitcast(second, narrow), wide))
        for start in range(4):
            total = b.add(total, simd.pick(b, products, products, range(start, count, 4)))
        return total

    def two_by_two(b, total, rows, columns):
        """Each of two rows of eight bytes, times each of two columns."""
        wide = ir.VectorType(simd.i32, 32)
        left = simd.pick(b, rows, rows, [*range(8)] * 2 + [*range(8, 16)] * 2)
        products = b.mul(b.sext(left, wide), b.sext(simd.pick(b, columns, columns, [*range(16)] * 2), wide))
        for start in range(8):
            total = b.add(total, simd.pick(b, products, products, range(start, 32, 8)))
        return total

    def spelt_out(b, function, result, *arguments):
        if "vpdpbusd" in function or "sdot" in function:
            return add_four_products(b, b.sext if "sdot" in function else b.zext, *arguments)
        if "smmla" in function:
            return two_by_two(b, *arguments)
        if "tbl1" in function:  # the same for indices below 16
            return call(b, "llvm.x86.ssse3.pshuf.b.128", result, *arguments)
        half = ir.VectorType(result.element, result.count // 2)
        halves = zip(*(simd.cut(b, value, value.type.count // 2) for value in arguments), strict=True)
        return simd.concatenate(b, [call(b, IN_TWO_HALVES[function], half, *part) for part in halves])

    def emulated(b, function, result, *arguments):
        """Each instruction becomes a function of its own, as compiling it in every place would take minutes."""
        asked.add(function)
        if not function.startswith(("llvm.x86.avx512", "llvm.aarch64.neon")):
            return call(b, function, result, *arguments)
        name = function.replace(".", "_")
        if name not in b.module.globals:
            own = ir.Function(b.module, ir.FunctionType(result, [value.type for value in arguments]), name)
            own.linkage = "internal"
            inside = ir.IRBuilder(own.append_basic_block())
            inside.ret(spelt_out(inside, function, result, *own.args))
        return b.call(b.module.globals[name], arguments)

    simd.call = emulated
    importlib.import_module("dotspec.kernels.codegen").pin = lambda value: value  # its registers may not exist here
    return asked


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["DOTSPEC_CACHE"]:  # this code must not pass for the real set's
        asked = emulate(sys.argv[1])
        status = pytest.main(sys.argv[2:])
        print("INSTRUCTIONS", *asked)
        sys.exit(status)
