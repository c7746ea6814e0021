"""numba as the compiler's front end: it is taught simd.py's vectors, pointers and leaves, and makes LLVM IR.

Only this file imports numba, and only compiling imports this file. So a launch that finds its kernels cached is spared
the time and the memory.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm
import numba
from llvmlite import ir
from numba import types
from numba.core.registry import cpu_target
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable, typeof_impl

from dotspec.kernels.simd import VOID, WORDS, Builder, Helper, IrValue, Leaf, Members, f32, i1, i8, i16, i64, repeat

_SCALARS = {
    VOID: types.void,
    i1: types.boolean,
    i8: types.uint8,
    i16: types.uint16,
    i64: types.int64,
    f32: types.float32,
}


class VectorType(types.Type):
    def __init__(self, kind: ir.VectorType) -> None:
        self.llvm = kind
        super().__init__(str(kind))


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: VectorType) -> None:
        super().__init__(manager, vector, vector.llvm)


def _numba_type(kind: Any) -> Any:
    if isinstance(kind, Members):
        return types.BaseTuple.from_types(list(map(_numba_type, kind.types)), kind.named_tuple)
    if isinstance(kind, ir.VectorType):
        return VectorType(kind)
    return types.CPointer(_numba_type(kind.pointee)) if kind.is_pointer else _SCALARS[kind]


@functools.cache
def _for_numba(value: Helper | Leaf) -> Any:
    if isinstance(value, Helper):
        options = {"forceinline": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
        return numba.njit(value.function, error_model="numpy", _nrt=False, **options)
    emit = value.emit
    result = _numba_type(value.result)

    @functools.wraps(emit)
    def typer(_: Any, *arguments: Any) -> Any:
        return result(*arguments), lambda context, builder, signature, values: emit(builder, *values)

    defined = intrinsic(typer)
    cpu_target.typing_context.refresh()
    return defined


@typeof_impl.register(Helper)
@typeof_impl.register(Leaf)
def _typeof(value: Helper | Leaf, context: Any) -> Any:
    return cpu_target.typing_context.resolve_value_type(_for_numba(value))


def _define_operator(name: str, on_floats: str, on_integers: str) -> None:
    def typer(x: Any, y: Any) -> Any:
        if isinstance(x, types.CPointer):
            return x if name == "add" else None
        return x if isinstance(x, VectorType) else y if isinstance(y, VectorType) else None

    def on_vectors(context: Any, b: Builder, signature: Any, values: Any) -> IrValue:
        kind = signature.return_type.llvm
        return getattr(b, on_floats if kind.element == f32 else on_integers)(*(repeat(b, v, kind) for v in values))

    for function in (getattr(operator, f"__{name}__"), getattr(operator, f"__i{name}__")):
        type_callable(function)(lambda context: typer)
        for operands in ((VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType)):
            lower_builtin(function, *operands)(on_vectors)
        if name == "add":
            lower_builtin(function, types.CPointer, types.Integer)(lambda c, b, s, v: b.gep(v[0], [v[1]]))


for _operator in (
    ("add", "fadd", "add"),
    ("sub", "fsub", "sub"),
    ("mul", "fmul", "mul"),
    ("truediv", "fdiv", ""),
    ("and", "", "and_"),
    ("or", "", "or_"),
    ("xor", "", "xor"),
    ("lshift", "", "shl"),
    ("rshift", "", "lshr"),  # fills with zeros
):
    _define_operator(*_operator)


def to_llvm(name: str, entry: Callable[..., None]) -> Any:
    """The module with `entry` as the C function `void dotspec_NAME(int64 *, int64, int64)`."""
    signature = types.void(_numba_type(WORDS), types.int64, types.int64)
    # Kernels are vectorized by hand. LLVM's own attempts only turn strided copies into slow scatters.
    vectorize = numba.config.LOOP_VECTORIZE
    numba.config.LOOP_VECTORIZE = False
    try:
        compiled = numba.cfunc(signature, error_model="numpy", _nrt=False)(entry)
    finally:
        numba.config.LOOP_VECTORIZE = vectorize
    module = llvm.parse_assembly(compiled.inspect_llvm())
    # The cached code runs in processes where numba has not registered its runtime.
    called = [f.name for f in module.functions if f.is_declaration]
    assert not [f for f in called if f.startswith(("Py", "numba", "NRT"))], f"{name} can raise or allocate: {called}"
    module.get_function(compiled.native_name).name = f"dotspec_{name}"
    return module
