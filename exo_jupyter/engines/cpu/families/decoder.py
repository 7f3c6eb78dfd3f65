"""The decoder that most families vary: Llama's attention, norms and tensor names, around any MLP."""

from dataclasses import replace

from exo_jupyter.engines.checkpoint.config_reader import ConfigReader, Unsupported
from exo_jupyter.engines.checkpoint.rope import frequencies
from exo_jupyter.engines.cpu.mlp import DenseMlp
from exo_jupyter.engines.cpu.records import Kind
from exo_jupyter.engines.cpu.spec import MAX_HEAD_DIM, Mlp, Norms, Rotations, Spec, TensorNames
from exo_jupyter.protocol.description import Description, Rope

QUERY_KEY_NORMS = ("self_attn.q_norm", "self_attn.k_norm")
LAYOUT = TensorNames(
    embedding="model.embed_tokens.weight",
    final_norm="model.norm",
    layers="model.layers",
    attention_norms=Norms("input_layernorm"),
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    output="self_attn.o_proj",
    mlp_norms=Norms("post_attention_layernorm"),
    biased=frozenset(),
)
_GELUS = {"gelu": Kind.EXACT_GELU} | dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), Kind.GELU)


def read_decoder(
    description: Description,
    config: ConfigReader,
    layout: TensorNames,
    mlp: Mlp,
    *,
    partial_rope: bool = False,
    layer_types: bool = False,
) -> Spec:
    """A Spec with `mlp` in every layer, in which a family then replaces what it does differently.

    Args:
        partial_rope: Whether the family's code can turn only a part of a head.
        layer_types: Whether it has that setting although transformers does not declare it.
    """
    if not layer_types and "layer_types" not in description.defaults:
        config.expect("layer_types")  # the description's windows would follow it, and transformers does not
    hidden, heads = config.count("hidden_size"), config.count("num_attention_heads")
    kv_heads = config.count("num_key_value_heads", heads)
    head_dim = config.count("head_dim", hidden // heads, most=MAX_HEAD_DIM)
    if heads % kv_heads:
        raise Unsupported(f"its {heads} heads do not share its {kv_heads} key heads evenly")
    if set(config.get("layer_types", ())) - {"full_attention", "sliding_attention"}:
        raise config.refusal("layer_types")
    return Spec(
        vocab=config.count("vocab_size"),
        hidden=hidden,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        epsilon=config.positive("rms_norm_eps"),
        tied=description.tied,
        layout=layout,
        ropes=read_ropes(description, head_dim, partial=partial_rope),
        windows=description.windows,
        mlps=(mlp,) * config.count("num_hidden_layers"),
    )


def read_layout(config: ConfigReader) -> TensorNames:
    """The usual names, in a family that has `attention_bias`."""
    biased = (*LAYOUT.qkv, LAYOUT.output) if config.flag("attention_bias") else ()
    return replace(LAYOUT, biased=frozenset(biased))


def read_mlp(config: ConfigReader, *, biased: bool = False) -> DenseMlp:
    """SwiGLU under the usual names."""
    config.expect("hidden_act", "silu", "swish")
    return gated_mlp(config, biased=biased)


def gated_mlp(config: ConfigReader, *, biased: bool = False) -> DenseMlp:
    """The same, for a family that reads its activation itself."""
    up, down = ("mlp.gate_proj", "mlp.up_proj"), "mlp.down_proj"
    return DenseMlp(
        hidden=config.count("hidden_size"),
        inner=config.count("intermediate_size"),
        up=up,
        down=down,
        biased=frozenset([*up, down] if biased else []),
    )


def read_gelu(config: ConfigReader, name: str) -> Kind:
    """The form of GELU that a setting names."""
    if (form := _GELUS.get(str(config.get(name)))) is None:
        raise config.refusal(name)
    return form


def with_multipliers(spec: Spec, config: ConfigReader) -> Spec:
    """Granite's four."""
    return replace(
        spec,
        embedding_scale=config.positive("embedding_multiplier"),
        score_scale=config.positive("attention_multiplier"),
        update_scale=config.positive("residual_multiplier"),
        logit_scale=1 / config.positive("logits_scaling"),
    )


def read_ropes(description: Description, head_dim: int, *, partial: bool) -> tuple[Rotations, ...]:
    """Each layer's. Unless they may be `partial`, they must turn whole heads."""
    rotations = {rope: _rotations(rope, head_dim, partial) for rope in dict.fromkeys(description.ropes)}
    return tuple(rotations[rope] for rope in description.ropes)


def _rotations(rope: Rope | None, head_dim: int, partial: bool) -> Rotations:
    if rope is None:
        raise Unsupported("its rope_parameters leave out some layers")
    dims = int(head_dim * rope.fraction)
    if rope.fraction != 1 and (not partial or dims % 2 or dims > head_dim):
        raise Unsupported(f"its config sets partial_rotary_factor to {rope.fraction}")
    if dims % 2:
        raise Unsupported(f"its heads have an odd size, {head_dim}")
    return Rotations(frequencies(rope, dims).astype("float32"), rope.amplitude)
