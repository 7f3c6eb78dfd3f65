"""A vector of floats as a Numba type, lowered to portable LLVM instructions."""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import lower_builtin, models, register_model, type_callable

from exo_jupyter.engines.cpu.kernels.language import F32, I32, call, pointer, primitive
from exo_jupyter.engines.cpu.records import LANES

FLOATS, INTEGERS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)


class _VectorType(types.Type):  # type: ignore[misc]
    pass


vector = _VectorType("vector")
register_model(_VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, FLOATS))


def _define(function: Callable[[Any, Any], Any], instruction: str) -> None:
    type_callable(function)(lambda _: lambda a, b: vector if a == b == vector else None)
    lower_builtin(function, vector, vector)(
        lambda context, builder, signature, operands: getattr(builder, instruction)(*operands)
    )


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
_define(operator.truediv, "fdiv")


def constant(value: float, kind: Any = FLOATS) -> Any:
    return kind([value] * kind.count)


def shuffle(builder: Any, a: Any, b: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(a, b, ir.VectorType(I32, len(lanes))(lanes))


def emit_splat(builder: Any, value: Any, lanes: int = LANES) -> Any:
    first = builder.insert_element(ir.VectorType(value.type, lanes)(ir.Undefined), value, I32(0))
    return shuffle(builder, first, first, [0] * lanes)


def emit_fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b + c. Unlike llvm.fma, it is not a library call on a processor that cannot fuse them."""
    return call(builder, f"llvm.fmuladd.v{a.type.count}f32", a.type, a, b, c)


def _emit_maximum(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _emit_fold(builder: Any, value: Any, combine: Callable[[Any, Any], Any]) -> Any:
    distance = LANES
    while distance := distance // 2:
        value = combine(value, shuffle(builder, value, value, [lane ^ distance for lane in range(LANES)]))
    return builder.extract_element(value, I32(0))


splat = primitive(vector, types.float32)(emit_splat)
maximum = primitive(vector, vector, vector)(_emit_maximum)


@primitive(vector, types.int64, types.int64)
def load(builder: Any, address: Any, index: Any) -> Any:
    element = builder.gep(pointer(builder, address, F32), [index])
    return builder.load(builder.bitcast(element, FLOATS.as_pointer()), align=4)


@primitive(types.void, types.int64, types.int64, vector)
def store(builder: Any, address: Any, index: Any, value: Any) -> None:
    element = builder.gep(pointer(builder, address, F32), [index])
    builder.store(value, builder.bitcast(element, FLOATS.as_pointer()), align=4)


@primitive(types.float32, vector)
def total(builder: Any, value: Any) -> Any:
    return _emit_fold(builder, value, builder.fadd)


@primitive(types.float32, vector)
def largest(builder: Any, value: Any) -> Any:
    return _emit_fold(builder, value, lambda a, b: _emit_maximum(builder, a, b))


def _emit_exp(builder: Any, x: Any) -> Any:
    """e**x as 2**n * e**r, with |r| <= ln(2) / 2. Exactly 0 below -80, which keeps slow subnormals away."""
    too_small = builder.fcmp_ordered("<", x, constant(-80.0))
    x = builder.select(builder.fcmp_ordered(">", x, constant(88.0)), constant(88.0), x)
    rounder = constant(1.5 * 2**23)  # adding it leaves the nearest integer in the low bits
    rounded = emit_fma(builder, x, constant(1 / math.log(2)), rounder)
    n = builder.fsub(rounded, rounder)
    coarse = 355 / 512  # ln(2) in so few bits that its product with n is exact
    r = emit_fma(builder, n, constant(coarse - math.log(2)), emit_fma(builder, n, constant(-coarse), x))
    series = constant(1 / math.factorial(7))
    for power in reversed(range(7)):
        series = emit_fma(builder, series, r, constant(1 / math.factorial(power)))
    exponent = builder.add(builder.bitcast(rounded, INTEGERS), constant(127, INTEGERS))
    scale = builder.bitcast(builder.shl(exponent, constant(23, INTEGERS)), FLOATS)
    return builder.select(too_small, constant(0.0), builder.fmul(series, scale))


exp = primitive(vector, vector)(_emit_exp)


@primitive(vector, vector)
def tanh(builder: Any, x: Any) -> Any:
    """1 - 2 / (e**2x + 1). Near 0 that loses digits, so Taylor's series takes its place."""
    power = _emit_exp(builder, builder.fadd(x, x))
    far = builder.fsub(constant(1.0), builder.fdiv(constant(2.0), builder.fadd(power, constant(1.0))))
    square, series = builder.fmul(x, x), constant(62 / 2835)
    for coefficient in (-17 / 315, 2 / 15, -1 / 3, 1.0):
        series = emit_fma(builder, series, square, constant(coefficient))
    return builder.select(builder.fcmp_ordered("<", square, constant(1 / 16)), builder.fmul(x, series), far)
