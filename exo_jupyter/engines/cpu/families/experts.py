"""Mixtures of experts: Qwen3-MoE, Mixtral, Granite MoE and OLMoE."""

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from exo_jupyter.engines.checkpoint.config_reader import ConfigReader, Unsupported
from exo_jupyter.engines.checkpoint.tensor_names import name_in_layer
from exo_jupyter.engines.cpu.experts import EACH, ExpertMlp
from exo_jupyter.engines.cpu.families.decoder import (
    LAYOUT,
    QUERY_KEY_NORMS,
    read_decoder,
    read_layout,
    read_mlp,
    with_multipliers,
)
from exo_jupyter.engines.cpu.spec import Spec
from exo_jupyter.protocol.description import Description

_MOST_EXPERTS = 4096  # so that a mistyped config cannot exhaust the memory


class _Stored(NamedTuple):
    """A way to store experts, in the terms of an ExpertMlp."""

    holder: str
    up: tuple[str, ...] = ("gate_proj", "up_proj")
    down: str = "down_proj"
    suffix: str = ".weight"


def _ways(block: str) -> tuple[_Stored, _Stored]:
    """As mlx-lm saves experts, and as transformers holds them."""
    return _Stored(f"{block}.switch_mlp"), _Stored(f"{block}.experts", ("gate_up_proj",), suffix="")


# For each family, the names of its router and the ways to store its experts. The published ones come first.
_USUAL = ("mlp.gate",), (_Stored(f"mlp.experts.{EACH}"), *_ways("mlp"))
_BLOCK = "block_sparse_moe"
_NAMES = {
    "qwen3_moe": _USUAL,
    "olmoe": _USUAL,
    "mixtral": (
        (f"{_BLOCK}.gate", "mlp.gate"),
        (_Stored(f"{_BLOCK}.experts.{EACH}", ("w1", "w3"), "w2"), *_ways(_BLOCK), *_ways("mlp")),
    ),
    "granitemoe": (
        (f"{_BLOCK}.router.layer", f"{_BLOCK}.router"),
        (_Stored(_BLOCK, ("input_linear",), "output_linear"), *_ways(_BLOCK)),
    ),
}
MODEL_TYPES = tuple(_NAMES)


def read(description: Description, config: ConfigReader, tensors: Collection[str]) -> Spec:
    family = description.model_type
    config.expect("hidden_act", "silu", "swish")
    # transformers gives all of these models' layers one window, if the family has any.
    window = config.get("sliding_window", 0) if family in ("mixtral", "qwen3_moe") else 0
    if set(description.windows) - {window}:
        raise config.refusal("layer_types")
    mlp = _experts(description, config, tensors)
    if family == "mixtral":
        config.get("router_jitter_noise")  # for training
        return read_decoder(description, config, LAYOUT, mlp)
    layout = read_layout(config)
    if family == "olmoe":
        config.expect("clip_qkv")
        return read_decoder(description, config, replace(layout, wide_norms=QUERY_KEY_NORMS), mlp)
    if family == "granitemoe":
        return with_multipliers(read_decoder(description, config, layout, mlp), config)
    config.expect("use_qk_norm", True)  # Qwen3-Coder spells out these two, which the family has anyway
    config.expect("shared_expert_intermediate_size", 0)
    layout = replace(layout, head_norms=QUERY_KEY_NORMS)
    return _with_dense_layers(read_decoder(description, config, layout, mlp), config)


def _experts(description: Description, config: ConfigReader, tensors: Collection[str]) -> ExpertMlp:
    family = description.model_type
    setting = "num_experts" if "num_experts" in description.settings else "num_local_experts"
    experts, chosen = config.count(setting, most=_MOST_EXPERTS), config.count("num_experts_per_tok")
    if chosen > experts:
        raise Unsupported(f"its num_experts_per_tok, {chosen}, is more than its {experts} experts")
    (routers, ways), names = _NAMES[family], set(map(name_in_layer, tensors))
    stored = next((w for w in ways if f"{w.holder.format(0)}.{w.down}{w.suffix}" in names), ways[0])
    return ExpertMlp(
        hidden=config.count("hidden_size"),
        inner=config.count("moe_intermediate_size" if family == "qwen3_moe" else "intermediate_size"),
        experts=experts,
        chosen=chosen,
        normalised=family in ("mixtral", "granitemoe") or config.flag("norm_topk_prob"),
        router=next((router for router in routers if f"{router}.weight" in names), routers[0]),
        **stored._asdict(),
    )


def _with_dense_layers(spec: Spec, config: ConfigReader) -> Spec:
    dense, step = read_mlp(config), config.count("decoder_sparse_step")
    listed = config.get("mlp_only_layers", ())
    mlps = (dense if layer in listed or (layer + 1) % step else mlp for layer, mlp in enumerate(spec.mlps))
    return replace(spec, mlps=tuple(mlps))
