"""Phi-3 and Phi-4: fused matrices, and RoPE on all or a part of each head."""

from collections.abc import Collection
from dataclasses import replace

from exo_jupyter.engines.checkpoint.config_reader import ConfigReader
from exo_jupyter.engines.cpu.families.decoder import LAYOUT, read_decoder, read_mlp
from exo_jupyter.engines.cpu.spec import Spec
from exo_jupyter.protocol.description import Description

MODEL_TYPES = ("phi3",)


def read(description: Description, config: ConfigReader, tensors: Collection[str]) -> Spec:
    config.get("partial_rotary_factor")  # it counts as far as it has come into the RoPE
    for name in ("full_attn_mod", "interpolate_factor"):  # Phi-4-mini has these, and no code reads them
        config.expect(name, 1)
    layout = replace(LAYOUT, qkv=("self_attn.qkv_proj",))
    mlp = replace(read_mlp(config), up=("mlp.gate_up_proj",))
    return read_decoder(description, config, layout, mlp, partial_rope=True)
