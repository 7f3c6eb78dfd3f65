"""Tiny models of each kind of layer, which can be loaded on up to three ranks of either split."""

from exo_jupyter.conformance.checkpoints import write_tokenizer
from tests.engines.cpu import tiny

TOKENS = tiny.TOKENS[:28]  # more than a window holds
_SIZES = {"num_key_value_heads": 3, "intermediate_size": 96}
# mlx-lm divides this family itself, and only into equal parts.
_EVEN = _SIZES | {"num_attention_heads": 12, "num_key_value_heads": 6, "moe_intermediate_size": 96}
VARIANTS = {
    "mistral-alternating": _SIZES,
    "gemma2": _SIZES,
    "qwen3-moe": _EVEN,
    "mixtral": _SIZES,
    "granite-moe": _SIZES,
    "olmo2": _SIZES,
    "phi3": _SIZES,
    "neox": {"intermediate_size": 240},
}
RECORDED = ("gemma2", "qwen3-moe")


def write(folder, variant):
    folder = tiny.write(folder / variant, *tiny.model(variant, vocab_size=263, **VARIANTS[variant]))
    write_tokenizer(folder)
    return folder
