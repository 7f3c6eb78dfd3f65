"""Which models the engine accepts, and what they cost. It reads no weights, and does not import tinygrad."""

import math
from dataclasses import dataclass

from exo_jupyter.engines.checkpoint.config_reader import ConfigReader, Unsupported
from exo_jupyter.engines.checkpoint.folder import Checkpoint, quantization_of
from exo_jupyter.engines.checkpoint.rope import frequencies
from exo_jupyter.engines.checkpoint.weight_files import FLOAT_BYTES
from exo_jupyter.protocol.model_spec import CacheCost, EngineFacts, Structure, Survey

MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")
EMBEDDING, FINAL_NORM = "model.embed_tokens.weight", "model.norm.weight"
Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """All that a config decides about the arithmetic."""

    vocab: int
    hidden: int
    inner: int  # the MLP's width
    heads: int
    kv_heads: int
    head_dim: int
    epsilon: float
    frequencies: tuple[float, ...]  # of RoPE: radians for each position, [head_dim / 2]
    amplitude: float  # of its cosines and sines
    windows: tuple[int, ...]  # for each layer, the positions that a token sees; 0 for all
    biased: tuple[str, ...]  # the projections that have a bias
    head_norms: bool  # whether each query and key is normalised
    head: str  # the tensor that makes logits, which may be the embedding

    def layer_shapes(self) -> Shapes:
        """The tensors of one layer, by their names within it."""
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        modules: Shapes = {
            "input_layernorm": (self.hidden,),
            "self_attn.q_proj": (queries, self.hidden),
            "self_attn.k_proj": (keys, self.hidden),
            "self_attn.v_proj": (keys, self.hidden),
            "self_attn.o_proj": (self.hidden, queries),
            "post_attention_layernorm": (self.hidden,),
            "mlp.gate_proj": (self.inner, self.hidden),
            "mlp.up_proj": (self.inner, self.hidden),
            "mlp.down_proj": (self.hidden, self.inner),
        }
        if self.head_norms:
            modules |= dict.fromkeys(("self_attn.q_norm", "self_attn.k_norm"), (self.head_dim,))
        biases = {f"{module}.bias": modules[module][:1] for module in self.biased}
        return {f"{module}.weight": shape for module, shape in modules.items()} | biases

    def shapes(self, layers: range) -> Shapes:
        """The tensors of the shard that holds these layers, by their names in the checkpoint."""
        each = self.layer_shapes()
        shapes = {f"model.layers.{layer}.{name}": each[name] for layer in layers for name in each}
        if layers.start == 0:
            shapes[EMBEDDING] = (self.vocab, self.hidden)
        if layers.stop == len(self.windows):
            shapes |= {FINAL_NORM: (self.hidden,), self.head: (self.vocab, self.hidden)}
        return shapes


def survey(checkpoint: Checkpoint, request: Survey) -> tuple[Structure, EngineFacts]:
    """Raises Unsupported to decline the checkpoint or an option."""
    if request.dtype not in ("auto", "float32"):
        raise Unsupported(f"dtype is {request.dtype}, and the tinygrad engine computes in float32")
    if request.cache_bits:
        raise Unsupported(f"cache_bits is {request.cache_bits}, and the tinygrad engine's caches are float32")
    model = read_architecture(checkpoint)
    cuts = tuple(range(1, len(model.windows)))
    structure = Structure(len(model.windows), model.vocab, cuts, plain_cuts=cuts)
    per_token = 2 * model.kv_heads * model.head_dim * 4  # bytes of a key and a value for each head
    caches = tuple((CacheCost(per_token, window),) for window in model.windows)
    return structure, EngineFacts(caches, weight_scale=_widening(checkpoint))


def read_architecture(checkpoint: Checkpoint) -> Architecture:
    """Raises Unsupported unless every setting and every tensor is accounted for."""
    if checkpoint.model_type not in MODEL_TYPES:
        raise Unsupported(
            f"its architecture, {checkpoint.model_type}, is not one of {', '.join(MODEL_TYPES)}"
        )
    if quantization_of(checkpoint.config):
        raise Unsupported("its weights are quantised")
    if checkpoint.config.get("model_file"):
        raise Unsupported("it comes with its own model code")
    model = _read_settings(checkpoint)
    expected = model.shapes(range(len(model.windows)))
    for name in sorted(checkpoint.names):
        if name not in expected:
            raise Unsupported(f"it has the unfamiliar tensor {name}")
        info = checkpoint.tensors.get(name)  # a rank may lack the files of other ranks' layers
        if info and info.dtype not in FLOAT_BYTES:
            raise Unsupported(f"its tensor {name} is stored as {info.dtype}")
        if info and info.shape != expected[name]:
            raise Unsupported(f"its tensor {name} is {info.shape}, and its config calls for {expected[name]}")
    return model


def _read_settings(checkpoint: Checkpoint) -> Architecture:
    description = checkpoint.description
    config = ConfigReader(description.wrapper | description.settings)
    config.count("num_hidden_layers")
    config.expect("hidden_act", "silu", "swish")
    if set(config.get("layer_types", ())) - {"full_attention", "sliding_attention"}:
        raise config.refusal("layer_types")
    hidden, heads = config.count("hidden_size"), config.count("num_attention_heads")
    kv_heads = config.count("num_key_value_heads", heads)
    head_dim = config.count("head_dim", hidden // heads, most=4096)
    if heads % kv_heads:
        raise Unsupported(f"its {heads} heads do not share its {kv_heads} key heads evenly")
    rope, *others = set(description.ropes)
    if rope is None or others or rope.fraction != 1 or head_dim % 2:
        raise Unsupported("its RoPE does not turn whole heads, and alike in all layers")
    model = Architecture(
        vocab=config.count("vocab_size"),
        hidden=hidden,
        inner=config.count("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        epsilon=config.positive("rms_norm_eps"),
        frequencies=tuple(frequencies(rope, head_dim)),
        amplitude=rope.amplitude,
        windows=description.windows,
        biased=_biased(config, checkpoint.model_type),
        head_norms=checkpoint.model_type == "qwen3",
        head=EMBEDDING if description.tied else "lm_head.weight",
    )
    config.decline_unread()
    return model


def _widening(checkpoint: Checkpoint) -> float:
    """How many times larger the weights are in float32 than in their files."""
    infos = [checkpoint.tensors[name] for name in checkpoint.names if name in checkpoint.tensors]
    held, stored = sum(4 * math.prod(info.shape) for info in infos), sum(info.nbytes for info in infos)
    return held / stored if stored else 1.0


def _biased(config: ConfigReader, family: str) -> tuple[str, ...]:
    attention = tuple(f"self_attn.{name}_proj" for name in "qkvo")
    if family == "qwen2":
        config.get("attention_bias")  # transformers ignores it
        return attention[:3]
    biased = attention if family != "mistral" and config.flag("attention_bias") else ()
    if family == "llama" and config.flag("mlp_bias"):
        biased += ("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")
    return biased
