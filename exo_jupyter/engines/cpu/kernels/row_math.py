"""Arithmetic on one row of floats."""

import math

from numba import float32

from exo_jupyter.engines.cpu.kernels.language import floats, kernel
from exo_jupyter.engines.cpu.kernels.vector import exp, largest, load, maximum, splat, store, tanh, total
from exo_jupyter.engines.cpu.records import LANES


@kernel
def accumulate(target: int, source: int, width: int) -> None:
    """`width` is a whole number of vectors."""
    for i in range(0, width, LANES):
        store(target, i, load(target, i) + load(source, i))


@kernel
def product(target: int, source: int, width: int) -> None:
    """`width` is a whole number of vectors."""
    for i in range(0, width, LANES):
        store(target, i, load(target, i) * load(source, i))


@kernel
def swiglu(gate: int, up: int, width: int) -> None:
    """`width` is a whole number of vectors."""
    for i in range(0, width, LANES):
        x = load(gate, i)
        store(gate, i, x / (splat(1) + exp(splat(0) - x)) * load(up, i))


@kernel
def gelu(target: int, width: int) -> None:
    """x * (1 + tanh(z)) / 2, which is x / (1 + exp(-2 * z)). `width` is a whole number of vectors."""
    for i in range(0, width, LANES):
        x = load(target, i)
        exponent = splat(-math.sqrt(8 / math.pi)) * (x + splat(0.044715) * x * x * x)
        store(target, i, x / (splat(1) + exp(exponent)))


@kernel
def exact_gelu(target: int, width: int) -> None:
    """x times the normal distribution below x. `width` is a whole number of vectors.

    The distribution's tail is formula 26.2.17 of Abramowitz and Stegun, which is right to 7.5e-8.
    """
    for i in range(0, width, LANES):
        x = load(target, i)
        size = maximum(x, splat(0) - x)
        t = splat(1) / (splat(1) + splat(0.2316419) * size)
        series = splat(0)
        for coefficient in (1.330274429, -1.821255978, 1.781477937, -0.356563782, 0.319381530):
            series = (series + splat(coefficient)) * t
        tail = series * exp(splat(-0.5) * x * x) * splat(1 / math.sqrt(2 * math.pi))
        store(target, i, maximum(x, splat(0)) - size * tail)


@kernel
def soft_cap(target: int, cap: float, width: int) -> None:
    """`width` is a whole number of vectors."""
    for i in range(0, width, LANES):
        store(target, i, splat(cap) * tanh(load(target, i) * splat(1 / cap)))


@kernel
def rescale(target: int, source: int, factor: float, width: int) -> None:
    whole = width - width % LANES
    for i in range(0, whole, LANES):
        store(target, i, load(source, i) * splat(factor))
    for i in range(width % LANES):
        floats(target)[whole + i] = floats(source)[whole + i] * factor


@kernel
def has_nan(source: int, width: int) -> int:
    """Or opposite infinities. `width` is a whole number of vectors."""
    sums = splat(0)
    for i in range(0, width, LANES):
        sums = sums + load(source, i)
    return math.isnan(total(sums))


@kernel
def sum_of_squares(source: int, width: int) -> float:
    whole = width - width % LANES
    sums = splat(0)
    for i in range(0, whole, LANES):
        sums = sums + load(source, i) * load(source, i)
    squares: float = total(sums)
    for i in range(width % LANES):
        squares += floats(source)[whole + i] * floats(source)[whole + i]
    return squares


@kernel
def weigh(target: int, source: int, factor: float, weights: int, width: int) -> None:
    whole = width - width % LANES
    for i in range(0, whole, LANES):
        store(target, i, load(source, i) * splat(factor) * load(weights, i))
    for i in range(width % LANES):
        floats(target)[whole + i] = floats(source)[whole + i] * factor * floats(weights)[whole + i]


@kernel
def rms_norm(target: int, source: int, weights: int, width: int, epsilon: float) -> None:
    weigh(target, source, 1 / math.sqrt(sum_of_squares(source, width) / width + epsilon), weights, width)


@kernel
def layer_norm(target: int, source: int, weights: int, bias: int, width: int, epsilon: float) -> None:
    """`target` and `bias` are filled up to a whole number of vectors."""
    whole = width - width % LANES
    sums = splat(0)
    for i in range(0, whole, LANES):
        sums = sums + load(source, i)
    mean = total(sums)
    for i in range(whole, width):
        mean += floats(source)[i]
    mean = float32(mean / width)
    for i in range(0, whole, LANES):
        store(target, i, load(source, i) - splat(mean))
    for i in range(whole, width):
        floats(target)[i] = floats(source)[i] - mean
    rms_norm(target, target, weights, width, epsilon)
    accumulate(target, bias, width)


@kernel
def exponentiate(scores: int, begin: int, end: int, width: int) -> float:
    """Turn scores[begin:end] into a softmax's numerators and the rest into 0. Returns the denominator.

    `width` is a whole number of vectors. Zeros change no sum, so their number does not show in the result.
    """
    for i in range(begin):
        floats(scores)[i] = -math.inf
    for i in range(end, width):
        floats(scores)[i] = -math.inf
    peaks = splat(-math.inf)
    for i in range(0, width, LANES):
        peaks = maximum(peaks, load(scores, i))
    peak, sums = splat(largest(peaks)), splat(0)
    for i in range(0, width, LANES):
        numerators = exp(load(scores, i) - peak)
        store(scores, i, numerators)
        sums = sums + numerators
    denominator: float = total(sums)
    return denominator
