"""GPT-NeoX and Pythia: LayerNorm, attention beside the MLP, and RoPE on a part of each head."""

from collections.abc import Collection

from exo_jupyter.engines.checkpoint.config_reader import ConfigReader
from exo_jupyter.engines.cpu.families.decoder import read_gelu, read_ropes
from exo_jupyter.engines.cpu.mlp import DenseMlp
from exo_jupyter.engines.cpu.spec import MAX_HEAD_DIM, Norms, Spec, TensorNames
from exo_jupyter.protocol.description import Description

MODEL_TYPES = ("gpt_neox",)
_QKV, _OUTPUT = "attention.query_key_value", "attention.dense"
_UP, _DOWN = "mlp.dense_h_to_4h", "mlp.dense_4h_to_h"


def read(description: Description, config: ConfigReader, tensors: Collection[str]) -> Spec:
    heads = config.count("num_attention_heads")
    hidden = config.count("hidden_size", most=heads * MAX_HEAD_DIM)  # transformers checks the rest
    config.expect("num_key_value_heads", heads)
    config.expect("layer_types")
    config.get("partial_rotary_factor")  # it counts as far as it has come into the RoPE
    # transformers 4 saved a copy of `rotary_emb_base` under this name.
    config.expect("rope_theta", *(rope.base for rope in description.ropes if rope))
    mlp = DenseMlp(
        hidden=hidden,
        inner=config.count("intermediate_size"),
        up=(_UP,),
        down=_DOWN,
        activation=read_gelu(config, "hidden_act"),
        gated=False,
        biased=frozenset({_UP, _DOWN}),
    )
    return Spec(
        vocab=config.count("vocab_size"),
        hidden=hidden,
        heads=heads,
        kv_heads=heads,
        head_dim=hidden // heads,
        epsilon=config.positive("layer_norm_eps"),
        centred=True,
        parallel=config.flag("use_parallel_residual"),
        tied=description.tied,
        layout=_layout(config, tensors),
        ropes=read_ropes(description, hidden // heads, partial=True),
        windows=description.windows,
        mlps=(mlp,) * config.count("num_hidden_layers"),
    )


def _layout(config: ConfigReader, tensors: Collection[str]) -> TensorNames:
    decoder, layers, head = "gpt_neox", "layers", "lm_head" if "lm_head.weight" in tensors else "embed_out"
    if "model.embed_in.weight" in tensors:  # as mlx-lm saves it
        decoder, layers, head = "model", "h", "model.embed_out"
    return TensorNames(
        embedding=f"{decoder}.embed_in.weight",
        head=f"{head}.weight",
        final_norm=f"{decoder}.final_layer_norm",
        layers=f"{decoder}.{layers}",
        attention_norms=Norms("input_layernorm"),
        qkv=(_QKV,),
        qkv_by_head=True,
        output=_OUTPUT,
        mlp_norms=Norms("post_attention_layernorm"),
        biased=frozenset({_QKV, _OUTPUT} if config.flag("attention_bias") else ()),
    )
