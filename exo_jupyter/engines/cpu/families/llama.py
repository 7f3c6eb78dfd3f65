"""Llama, and the families that vary it."""

from collections.abc import Collection

from exo_jupyter.engines.checkpoint.config_reader import ConfigReader, Unsupported
from exo_jupyter.engines.checkpoint.rope import frequencies
from exo_jupyter.engines.cpu.spec import MAX_HEAD_DIM, Rotations, Spec, TensorNames
from exo_jupyter.protocol.description import Description

MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3", "smollm3")
_QKV, _OUTPUT = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"), "self_attn.o_proj"
_UP, _DOWN = ("mlp.gate_proj", "mlp.up_proj"), "mlp.down_proj"


def read(description: Description, config: ConfigReader, tensors: Collection[str]) -> Spec:
    family = description.model_type
    config.expect("hidden_act", "silu", "swish")
    hidden, heads = config.count("hidden_size"), config.count("num_attention_heads")
    kv_heads = config.count("num_key_value_heads", heads)
    head_dim = config.count("head_dim", hidden // heads, most=MAX_HEAD_DIM)
    if heads % kv_heads:
        raise Unsupported(f"its {heads} heads do not share its {kv_heads} key heads evenly")
    if head_dim % 2:
        raise Unsupported(f"its heads have an odd size, {head_dim}")
    n_layers = config.count("num_hidden_layers")
    if set(config.get("layer_types", ())) - {"full_attention", "sliding_attention"}:
        raise config.refusal("layer_types")
    rotates = _rotates(config, n_layers) if family == "smollm3" else (True,) * n_layers
    return Spec(
        vocab=config.count("vocab_size"),
        hidden=hidden,
        intermediate=config.count("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        epsilon=config.positive("rms_norm_eps"),
        tied=description.tied,
        layout=_layout(config, family),
        rope=_rotations(description, head_dim),
        interleaved=family != "qwen3" and config.flag("rope_traditional"),
        rotates=rotates,
        windows=description.windows,
    )


def _layout(config: ConfigReader, family: str) -> TensorNames:
    return TensorNames(
        embedding="model.embed_tokens.weight",
        final_norm="model.norm",
        layers="model.layers",
        attention_norm="input_layernorm",
        qkv=_QKV,
        head_norms=("self_attn.q_norm", "self_attn.k_norm") if family == "qwen3" else (),
        output=_OUTPUT,
        mlp_norm="post_attention_layernorm",
        up=_UP,
        down=_DOWN,
        biased=_biased(config, family),
    )


def _biased(config: ConfigReader, family: str) -> frozenset[str]:
    if family == "qwen2":
        config.get("attention_bias")  # both libraries ignore it
        return frozenset(_QKV)
    attention = (*_QKV, _OUTPUT) if config.flag("attention_bias") else ()
    mlp = (*_UP, _DOWN) if family != "qwen3" and config.flag("mlp_bias") else ()
    return frozenset([*attention, *mlp])


def _rotates(config: ConfigReader, n_layers: int) -> tuple[bool, ...]:
    config.get("no_rope_layer_interval")  # transformers has made the list from it
    marks = config.get("no_rope_layers")  # despite its name, 1 marks a layer that has RoPE
    if len(marks) < n_layers:
        raise config.refusal("no_rope_layers")
    return tuple(map(bool, marks[:n_layers]))


def _rotations(description: Description, head_dim: int) -> Rotations:
    rope, *others = set(description.ropes)
    if rope is None or others:
        raise Unsupported("its rope_parameters are not the same for all layers")
    if rope.fraction != 1:
        raise Unsupported(f"its config sets partial_rotary_factor to {rope.fraction}")
    return Rotations(frequencies(rope, head_dim).astype("float32"), rope.amplitude)
