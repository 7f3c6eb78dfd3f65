"""Widening vectors of 16-bit floats."""

from typing import Any

from llvmlite import ir

from exo_jupyter.engines.cpu.kernels.language import F32, I32
from exo_jupyter.engines.cpu.kernels.vector import constant
from exo_jupyter.engines.cpu.target import CompileTarget


def split_bfloats(builder: Any, words: Any) -> list[Any]:
    """The low and the high half of each word. A bfloat16 is the upper half of a float."""
    low = builder.shl(words, constant(16, words.type))
    high = builder.and_(words, constant(-(1 << 16), words.type))
    return [builder.bitcast(half, ir.VectorType(F32, words.type.count)) for half in (low, high)]


def from_half(builder: Any, bits: Any, target: CompileTarget) -> Any:
    halves, words, floats = (ir.VectorType(kind, bits.type.count) for kind in (ir.HalfType(), I32, F32))
    if target.widens_halves:
        return builder.fpext(builder.bitcast(bits, halves), floats)

    # Elsewhere LLVM would call a compiler's support library, which this process may not have.
    def integers(value: int) -> Any:
        return constant(value, words)

    wide = builder.zext(bits, words)
    magnitude = builder.and_(wide, integers(0x7FFF))
    sign = builder.shl(builder.xor(wide, magnitude), integers(16))
    finite = builder.icmp_signed("<", magnitude, integers(0x7C00))
    rebias = builder.select(finite, integers((127 - 15) << 23), integers((255 - 31) << 23))
    normal = builder.add(builder.shl(magnitude, integers(13)), rebias)
    subnormal = builder.bitcast(
        builder.fmul(builder.sitofp(magnitude, floats), constant(2.0**-24, floats)), words
    )
    unsigned = builder.select(builder.icmp_signed("<", magnitude, integers(0x400)), subnormal, normal)
    return builder.bitcast(builder.or_(unsigned, sign), floats)
