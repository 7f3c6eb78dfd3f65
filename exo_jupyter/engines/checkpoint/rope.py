"""Rotary position embeddings of every kind: what a config asks for, and the frequencies that this gives."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from exo_jupyter.engines.checkpoint.config_reader import ConfigReader, Unsupported
from exo_jupyter.protocol.description import LinearScaling, Llama3Scaling, NtkScaling, Rope, YarnScaling

Doubles = NDArray[np.float64]

_ORIGINAL = "original_max_position_embeddings"


def read_rope(parameters: Mapping[str, Any], model_type: str, context: int | None) -> Rope:
    """Read transformers' `rope_parameters`. As there, keys that this kind has no use for are passed over."""
    given = ConfigReader(parameters)
    base, fraction = given.positive("rope_theta"), given.positive("partial_rotary_factor", 1)
    if base <= 1:
        raise given.refusal("rope_theta")
    kind = given.get("rope_type", "default")
    match kind:
        case "default" | "mrope":  # text has the same position on each of M-RoPE's axes
            return Rope(base, fraction)
        case "linear":
            return Rope(base, fraction, LinearScaling((given.positive("factor"),)))
        case "proportional":
            return Rope(base, 1.0, LinearScaling((given.positive("factor", 1),), turning=fraction))
        case "llama3":
            few, many = given.positive("low_freq_factor"), given.positive("high_freq_factor")
            if many < few:
                raise given.refusal("high_freq_factor")
            return Rope(
                base, fraction, Llama3Scaling(given.positive("factor"), given.positive(_ORIGINAL), few, many)
            )
        case "yarn":
            return _yarn(given, base, fraction, context)
        case "longrope":
            return _longrope(given, base, fraction, context, model_type)
        case "dynamic":  # it sets in only beyond the stated context
            stretched = model_type.startswith("hunyuan") and given.get("alpha")
            scaling = NtkScaling(given.positive("alpha")) if stretched else None
            return Rope(base, fraction, scaling, limit=context or 0)
    raise Unsupported(f"its rope_type is {kind!r:.60}")


def frequencies(rope: Rope, dims: int) -> Doubles:
    """The radians for each position, [dims / 2]. `dims` are the dimensions that it covers."""
    pairs = np.arange(dims // 2, dtype=np.float64)
    plain: Doubles = rope.base ** (-2 * pairs / dims)
    match rope.scaling:
        case LinearScaling(factors, turning):
            if len(factors) not in (1, len(pairs)):
                raise Unsupported(f"its short_factor has {len(factors)} numbers for {len(pairs)} pairs")
            return np.where(pairs < turning * dims // 2, plain / np.array(factors), 0)
        case NtkScaling(alpha):
            return plain / alpha ** (2 * pairs / (dims - 2))
        case Llama3Scaling(factor, context, few, many):
            ramp = many - few or 1e-9  # Llama 4 Scout has a step
            return _slowed(plain, factor, (many - context * plain / math.tau) / ramp)
        case YarnScaling(factor, context, few, many, truncate):
            first, last = (
                dims / 2 * math.log(context / (turns * math.tau), rope.base) for turns in (many, few)
            )
            if truncate:
                first, last = math.floor(first), math.ceil(last)
            first, last = max(first, 0), min(last, dims - 1)
            return _slowed(plain, factor, (pairs - first) / (last - first or 0.001))
    return plain


def _slowed(plain: Doubles, factor: float, share: Doubles) -> Doubles:
    """Each frequency, slowed down by `factor` to the extent of its `share`."""
    share = share.clip(0, 1)
    return plain * (1 - share + share / factor)


def _stretch(given: ConfigReader, context: int | None) -> float:
    return given.positive("factor", context and context / given.positive(_ORIGINAL))


def _yarn(given: ConfigReader, base: float, fraction: float, context: int | None) -> Rope:
    factor = _stretch(given, context)
    growth = 0.1 * math.log(max(factor, 1))
    amplitude = 1 + growth
    if given.get("mscale") and given.get("mscale_all_dim"):
        amplitude = (1 + growth * given.positive("mscale")) / (1 + growth * given.positive("mscale_all_dim"))
    few, many = (
        given.positive(name) if given.get(name) else usual
        for name, usual in [("beta_slow", 1.0), ("beta_fast", 32.0)]
    )
    scaling = YarnScaling(factor, given.positive(_ORIGINAL), few, many, given.flag("truncate", True))
    return Rope(base, fraction, scaling, given.positive("attention_factor", amplitude))


def _longrope(
    given: ConfigReader, base: float, fraction: float, context: int | None, model_type: str
) -> Rope:
    """Read a LongRoPE. It stops at the original length, beyond which every row turns by the long factors."""
    original = given.count(_ORIGINAL, least=2)
    short, long = given.numbers("short_factor"), given.numbers("long_factor")
    usual = math.sqrt(1 + math.log(max(_stretch(given, context), 1), original))
    within = beyond = given.positive("attention_factor", usual)
    if model_type == "phimoe":
        within, beyond = given.positive("short_mscale"), given.positive("long_mscale")
    changes = (short, within) != (long, beyond)
    return Rope(base, fraction, LinearScaling(short), within, limit=original * changes)
