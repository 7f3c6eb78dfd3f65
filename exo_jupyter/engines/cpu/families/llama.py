"""Llama, and the families that vary it a little."""

from collections.abc import Collection
from dataclasses import replace

from exo_jupyter.engines.checkpoint.config_reader import ConfigReader, Unsupported
from exo_jupyter.engines.cpu.families.decoder import (
    LAYOUT,
    QUERY_KEY_NORMS,
    read_decoder,
    read_layout,
    read_mlp,
)
from exo_jupyter.engines.cpu.spec import Rotations, Spec, TensorNames
from exo_jupyter.protocol.description import Description

MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3", "smollm3")


def read(description: Description, config: ConfigReader, tensors: Collection[str]) -> Spec:
    family = description.model_type
    if len(set(description.ropes)) > 1:
        raise Unsupported("its rope_parameters are not the same for all layers")
    mlp = read_mlp(config, biased=family not in ("qwen2", "qwen3") and config.flag("mlp_bias"))
    spec = read_decoder(description, config, _layout(config, family), mlp, layer_types=True)
    return replace(
        spec,
        interleaved=family != "qwen3" and config.flag("rope_traditional"),
        ropes=_marked_ropes(config, spec) if family == "smollm3" else spec.ropes,
    )


def _layout(config: ConfigReader, family: str) -> TensorNames:
    if family == "qwen2":
        config.get("attention_bias")  # both libraries ignore it
        return replace(LAYOUT, biased=frozenset(LAYOUT.qkv))
    return replace(read_layout(config), head_norms=QUERY_KEY_NORMS if family == "qwen3" else ())


def _marked_ropes(config: ConfigReader, spec: Spec) -> tuple[Rotations | None, ...]:
    config.get("no_rope_layer_interval")  # transformers has made the list from it
    marks = config.get("no_rope_layers")  # despite its name, 1 marks a layer that has RoPE
    if len(marks) < spec.n_layers:
        raise config.refusal("no_rope_layers")
    return tuple(rope if mark else None for rope, mark in zip(spec.ropes, marks, strict=False))
