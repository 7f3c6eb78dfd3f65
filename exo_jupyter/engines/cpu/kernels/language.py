"""What kernels need beyond plain Numba: typed definitions, raw memory and atomics."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from exo_jupyter.engines.cpu.records import (
    AdaptedSpan,
    Exchange,
    ExpertGroup,
    ExpertMatrix,
    Geometry,
    HeadCache,
    KernelStep,
    KernelToken,
    LowRank,
    Mixture,
    Operation,
    Span,
    dtype_of,
)

_Function = TypeVar("_Function", bound=Callable[..., Any])
Emitter = Callable[..., Any]  # takes an IR builder and IR values, and returns an IR value or None

I8, I16, I32, I64, F32 = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()


def _numba_type(annotation: Any) -> Any:
    scalars = {int: types.int64, float: types.float32, None: types.void}
    return scalars[annotation] if annotation in scalars else numba.from_dtype(dtype_of(annotation))


def kernel(function: _Function) -> _Function:
    """Compile `function` once, for its annotations. `int` is int64 and `float` is float32."""
    hints = {name: _numba_type(annotation) for name, annotation in function.__annotations__.items()}
    signature = hints.pop("return")(*hints.values())
    options = {"_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True, "error_model": "numpy"}
    return cast(_Function, numba.njit(signature, **options)(function))


def llvm_source(compiled: Any) -> tuple[str, str]:
    """The optimised LLVM module of a kernel, with all that it calls, and its name in there."""
    (signature,) = compiled.signatures
    return compiled.inspect_llvm(signature), compiled.overloads[signature].fndesc.llvm_func_name


def primitive(result: Any, *parameters: Any) -> Callable[[Emitter], Callable[..., Any]]:
    """Make an emitter of LLVM instructions callable from kernels, with these Numba types."""

    def define(emit: Emitter) -> Callable[..., Any]:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            given = zip(
                cgutils.unpack_tuple(builder, arguments[0]), signature.args[0], parameters, strict=True
            )
            value = emit(builder, *(context.cast(builder, *argument) for argument in given))
            return context.get_dummy_value() if result is types.void else value

        def typer(context: Any, *arguments: Any) -> Any:
            return result(types.StarArgTuple.from_types(arguments)), generate

        return cast(Callable[..., Any], intrinsic(typer))

    return define


def call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    """Emit a call to an LLVM intrinsic or a C library function."""
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    function = builder.module.globals.get(name) or ir.Function(builder.module, signature, name)
    return builder.call(function, arguments)


def pointer(builder: Any, address: Any, pointee: Any) -> Any:
    return builder.inttoptr(address, pointee.as_pointer())


@primitive(types.int64, types.int64, types.int64)
def at(builder: Any, address: Any, index: Any) -> Any:
    """The address `index` floats further on."""
    return builder.add(address, builder.mul(index, I64(4)))


def _array_of(kind: Any, element: Any) -> Callable[..., Any]:
    """Makes an address indexable."""
    return primitive(types.CPointer(kind), types.int64)(lambda builder, to: pointer(builder, to, element))


floats, int32s = _array_of(types.float32, F32), _array_of(types.int32, I32)
int64s = _array_of(types.int64, I64)
uint16s, int8s = _array_of(types.uint16, I16), _array_of(types.int8, I8)


def emit_prefetch(builder: Any, address: Any) -> None:
    """Only a hint, so any address is harmless."""
    read, keep, data = I32(0), I32(3), I32(1)
    call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer(builder, address, F32), read, keep, data)


prefetch = primitive(types.void, types.int64)(emit_prefetch)


def _element_of(record: type) -> Callable[..., Any]:
    size = dtype_of(record).itemsize

    def emit(builder: Any, address: Any, index: Any) -> Any:
        element = builder.add(address, builder.mul(index, I64(size)))
        return pointer(builder, element, ir.ArrayType(ir.IntType(8), size))

    return primitive(_numba_type(record), types.int64, types.int64)(emit)


adapted_span_at: Callable[[int, int], AdaptedSpan] = _element_of(AdaptedSpan)
exchange_at: Callable[[int, int], Exchange] = _element_of(Exchange)
expert_group_at: Callable[[int, int], ExpertGroup] = _element_of(ExpertGroup)
expert_matrix_at: Callable[[int, int], ExpertMatrix] = _element_of(ExpertMatrix)
geometry_at: Callable[[int, int], Geometry] = _element_of(Geometry)
head_cache_at: Callable[[int, int], HeadCache] = _element_of(HeadCache)
low_rank_at: Callable[[int, int], LowRank] = _element_of(LowRank)
mixture_at: Callable[[int, int], Mixture] = _element_of(Mixture)
operation_at: Callable[[int, int], Operation] = _element_of(Operation)
span_at: Callable[[int, int], Span] = _element_of(Span)
step_at: Callable[[int, int], KernelStep] = _element_of(KernelStep)
token_at: Callable[[int, int], KernelToken] = _element_of(KernelToken)


@primitive(types.int64, types.int64)
def increment(builder: Any, address: Any) -> Any:
    """Add one to a shared counter, publishing this thread's writes, and return its earlier value."""
    return builder.atomic_rmw("add", pointer(builder, address, I64), I64(1), "acq_rel")


@primitive(types.void, types.int64, types.int64)
def publish(builder: Any, address: Any, value: Any) -> None:
    """Set a shared counter, publishing this thread's writes."""
    builder.store_atomic(value, pointer(builder, address, I64), "release", 8)


@primitive(types.int64, types.int64)
def observe(builder: Any, address: Any) -> Any:
    """Read a shared counter, and with it the writes of the threads that raised it."""
    return builder.load_atomic(pointer(builder, address, I64), "acquire", 8)
