"""What unpackers are written with: loading a packed block's fields, and looking values up in tables."""

from typing import Any

from llvmlite import ir

from dotspec.kernels.dot import BYTES, INTS
from dotspec.kernels.isa import ISA
from dotspec.kernels.simd import (
    I32,
    LANES,
    Builder,
    Bytes,
    Value,
    Vector,
    VectorType,
    call,
    concatenate,
    cut,
    i8,
    i16,
    i32,
    jit,
    leaf,
    read,
)

Group = tuple[Vector, Vector, Any]
Half = tuple[Vector, Vector, Vector, Any]

_SHUFFLE = {16: "llvm.x86.avx512.pshuf.b.512", 8: "llvm.x86.avx2.pshuf.b"}.get(ISA.register)


class _VolatileLoad(ir.LoadInstr):
    def descr(self, text: list[str]) -> None:
        super().descr(text)
        text[-1] = text[-1].replace("load", "load volatile", 1)


def _quad_loader(count: int) -> Any:
    """A leaf that loads `count` consecutive quads of every lane, as one long vector.

    Left to itself, LLVM loads the registers backwards. Hardware prefetchers lose the thread then, which costs Zen 5 a
    fifth of its bandwidth. Volatile loads stay in order.
    """

    def register(b: Builder, pointer: Value) -> Value:
        load = _VolatileLoad(b.block, b.bitcast(pointer, INTS.as_pointer()))
        load.align = 1
        b._insert(load)
        return load

    offsets = range(0, 4 * count * LANES, 4 * ISA.register)
    return leaf(VectorType(i32, count * LANES))(
        lambda b, pointer: concatenate(b, [register(b, b.gep(pointer, [i32(at)])) for at in offsets])
    )


bytes4 = leaf(I32)(lambda b, pointer: read(b, pointer, I32.llvm))
bytes16, bytes32 = _quad_loader(4), _quad_loader(8)
join = leaf(lambda x, y: VectorType(i32, 2 * x.llvm.count))(lambda b, x, y: concatenate(b, [x, y]))


@jit
def byte(field: Bytes, i: int) -> Vector:
    """Byte i of a field that is interleaved four bytes at a time."""
    return bytes4(field + (i & ~3) * LANES) >> 8 * (i & 3) & 0xFF


def byte_table(entries: list[int]) -> Any:
    """A leaf that replaces every byte, each 0 to 15, with its entry."""
    table = BYTES(entries * (BYTES.count // 16))

    def register(b: Builder, indices: Value) -> Value:
        if _SHUFFLE or ISA.has_neon:
            return call(b, _SHUFFLE or "llvm.aarch64.neon.tbl1.v16i8", BYTES, table, indices)
        found = BYTES(0)
        for index, entry in enumerate(entries):
            found = b.select(b.icmp_unsigned("==", indices, BYTES(index)), BYTES(entry), found)
        return found

    @leaf(lambda quads: quads)
    def look_up(b: Builder, quads: Value) -> Value:
        parts = (register(b, b.bitcast(part, BYTES)) for part in cut(b, quads, ISA.register))
        return concatenate(b, [b.bitcast(part, INTS) for part in parts])

    return look_up


def short_table(name: str, entries: list[int]) -> Any:
    """A leaf that replaces every lane with its 16-bit entry. The index must be in range, which is a power of two."""
    shorts = ir.VectorType(i16, LANES)

    def permute(b: Builder, indices: Value, part: list[int]) -> Value:
        """AVX-512 picks among 64 shorts in one instruction. A tree of those is quicker than a gather."""
        half = len(part) // 2
        if half == LANES:
            lower, upper = shorts(part[:half]), shorts(part[half:])
            return call(b, "llvm.x86.avx512.vpermi2var.hi.512", shorts, lower, indices, upper)
        is_upper = b.icmp_unsigned("!=", b.and_(indices, shorts(half)), shorts(0))
        return b.select(is_upper, permute(b, indices, part[half:]), permute(b, indices, part[:half]))

    def gather(b: Builder, indices: Value) -> Value:
        table = b.module.globals.get(name)
        if table is None:
            table = ir.GlobalVariable(b.module, ir.ArrayType(i32, len(entries)), name)
            table.initializer, table.global_constant, table.linkage = table.value_type(entries), True, "linkonce_odr"
        if ISA.register == 8:
            arguments = INTS(0), b.bitcast(table, i8.as_pointer()), indices, INTS(-1), i8(4)
            return call(b, "llvm.x86.avx2.gather.d.d.256", INTS, *arguments)
        found = I32.llvm(0)
        for lane in map(i32, range(LANES)):
            found = b.insert_element(found, b.load(b.gep(table, [i32(0), b.extract_element(indices, lane)])), lane)
        return found

    if ISA.register == 16:
        return leaf(I32)(lambda b, indices: b.zext(permute(b, b.trunc(indices, shorts), entries), I32.llvm))
    return leaf(I32)(gather)
