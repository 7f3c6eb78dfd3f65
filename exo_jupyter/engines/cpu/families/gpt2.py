"""GPT-2: LayerNorm, learned positions, GELU, and a bias on everything."""

from collections.abc import Collection

from exo_jupyter.engines.checkpoint.config_reader import ConfigReader, Unsupported
from exo_jupyter.engines.cpu.families.decoder import read_gelu
from exo_jupyter.engines.cpu.mlp import DenseMlp
from exo_jupyter.engines.cpu.spec import MAX_HEAD_DIM, Norms, Spec, TensorNames
from exo_jupyter.protocol.description import Description

MODEL_TYPES = ("gpt2",)
_MLX_PREFIX = "model."  # mlx-lm saves under this name, with its matrices as [outputs, inputs]
_INERT = (
    *("n_ctx", "n_special", "predict_special_tokens", "output_past"),  # no longer read
    *("summary_type", "summary_use_proj", "summary_activation", "summary_proj_to_labels"),  # a classifier's
    "reorder_and_upcast_attn",  # to float32
)


def read(description: Description, config: ConfigReader, tensors: Collection[str]) -> Spec:
    hidden, heads = config.count("n_embd"), config.count("n_head")
    n_layers, positions = config.count("n_layer"), config.count("n_positions")
    if hidden % heads or hidden // heads > MAX_HEAD_DIM:
        raise Unsupported(f"its {hidden} dimensions cannot be shared among its {heads} heads")
    config.expect("scale_attn_weights", True)
    config.expect("num_key_value_heads", heads)
    for name in _INERT:
        config.get(name)
    layout = _layout(tensors)
    mlp = DenseMlp(
        hidden=hidden,
        inner=config.count("n_inner", 4 * hidden),
        up=("mlp.c_fc",),
        down="mlp.c_proj",
        activation=read_gelu(config, "activation_function"),
        gated=False,
        biased=frozenset({"mlp.c_fc", "mlp.c_proj"}),
        transposed=layout.transposed,
    )
    return Spec(
        vocab=config.count("vocab_size"),
        hidden=hidden,
        heads=heads,
        kv_heads=heads,
        head_dim=hidden // heads,
        epsilon=config.positive("layer_norm_epsilon", 1e-5),
        centred=True,
        tied=description.tied,
        layout=layout,
        positions=positions,
        ropes=(None,) * n_layers,
        mlps=(mlp,) * n_layers,
        windows=(0,) * n_layers,
    )


def _layout(tensors: Collection[str]) -> TensorNames:
    prefixes = ("transformer.", _MLX_PREFIX)
    prefix = next((each for each in prefixes if any(name.startswith(each) for name in tensors)), "")
    return TensorNames(
        embedding=f"{prefix}wte.weight",
        positions=f"{prefix}wpe.weight",
        final_norm=f"{prefix}ln_f",
        layers=f"{prefix}h",
        attention_norms=Norms("ln_1"),
        qkv=("attn.c_attn",),
        output="attn.c_proj",
        mlp_norms=Norms("ln_2"),
        biased=frozenset({"attn.c_attn", "attn.c_proj"}),
        transposed=prefix != _MLX_PREFIX,
    )
