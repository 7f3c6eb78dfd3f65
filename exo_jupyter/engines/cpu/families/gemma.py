"""Gemma 2 and 3: norms on both sides of each sublayer, GELU in the gate, and soft caps or norms of heads."""

import math
from collections.abc import Collection
from dataclasses import replace

from exo_jupyter.engines.checkpoint.config_reader import ConfigReader
from exo_jupyter.engines.cpu.families.decoder import (
    QUERY_KEY_NORMS,
    gated_mlp,
    read_decoder,
    read_gelu,
    read_layout,
)
from exo_jupyter.engines.cpu.spec import Norms, Spec, TensorNames
from exo_jupyter.protocol.description import Description

MODEL_TYPES = ("gemma2", "gemma3", "gemma3_text")
_INERT = (
    *("hidden_act", "sliding_window_size"),  # published, but read by neither library
    "sliding_window_pattern",  # transformers has made `layer_types` from it
    *("vision_config", "mm_tokens_per_image"),
)
# Where the decoder and the head lie: as transformers holds them, and as it and mlx-vlm save them.
_WRAPPED = {"model.language_model": "lm_head.weight", "language_model.model": "language_model.lm_head.weight"}


def read(description: Description, config: ConfigReader, tensors: Collection[str]) -> Spec:
    family = description.model_type
    config.expect("model_type", "gemma3_text" if family == "gemma3" else family)
    config.expect("use_bidirectional_attention", False)
    for name in _INERT:
        config.get(name)
    layout = replace(
        _placed(read_layout(config), tensors),
        attention_norms=Norms("input_layernorm", "post_attention_layernorm"),
        mlp_norms=Norms("pre_feedforward_layernorm", "post_feedforward_layernorm"),
        head_norms=() if family == "gemma2" else QUERY_KEY_NORMS,
    )
    mlp = replace(gated_mlp(config), activation=read_gelu(config, "hidden_activation"))
    spec = read_decoder(description, config, layout, mlp)
    score_cap, logit_cap = _cap(config, "attn_logit_softcapping"), _cap(config, "final_logit_softcapping")
    return replace(
        spec,
        norm_offset=1,
        embedding_scale=math.sqrt(spec.hidden),
        score_scale=1 / math.sqrt(config.positive("query_pre_attn_scalar")),
        # transformers applies neither to Gemma 3's scores, nor to the logits of the multimodal model.
        score_cap=score_cap if family == "gemma2" else 0,
        logit_cap=logit_cap if family != "gemma3" else 0,
    )


def _cap(config: ConfigReader, name: str) -> float:
    return 0 if config.get(name) is None else config.positive(name)


def _placed(layout: TensorNames, tensors: Collection[str]) -> TensorNames:
    for decoder, head in _WRAPPED.items():
        if (embedding := f"{decoder}.embed_tokens.weight") in tensors:
            layers, final_norm = f"{decoder}.layers", f"{decoder}.norm"
            return replace(layout, embedding=embedding, layers=layers, final_norm=final_norm, head=head)
    return layout
