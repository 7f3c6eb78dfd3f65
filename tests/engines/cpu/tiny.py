"""Tiny random models, made from a seed. `make_reference.py` runs the same files through transformers."""

import json
import zlib

import numpy as np

from exo_jupyter.engines.checkpoint.config_reader import Unsupported
from exo_jupyter.engines.cpu.survey import survey
from exo_jupyter.protocol.model_spec import Survey

TOKENS = np.random.default_rng(0).integers(0, 37, 150).tolist()
ROWS = [0, 1, 7, 15, 16, 17, 31, 32, 40, 63, 64, 65, 100, 127, 148, 149]  # those in the reference

# No size is a multiple of the vector width.
_BASE = {
    "vocab_size": 37,
    "hidden_size": 60,
    "intermediate_size": 83,
    "num_hidden_layers": 4,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "rms_norm_eps": 0.01,  # large enough to show
    "rope_theta": 500.0,
    "tie_word_embeddings": False,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_GPT2 = {
    "vocab_size": 37,
    "n_embd": 60,
    "n_layer": 4,
    "n_head": 6,
    "n_ctx": 150,
    "n_positions": 150,
    "layer_norm_epsilon": 0.01,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
_LLAMA3 = {**_YARN, "rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_ALTERNATING = ["sliding_attention", "full_attention"] * 2
_WINDOW = {"use_sliding_window": True, "sliding_window": 21}
_WIDE = {"hidden_size": 128, "intermediate_size": 352, "num_attention_heads": 4, "num_key_value_heads": 4}
_GEMMA = {"head_dim": 18, "query_pre_attn_scalar": 7, "sliding_window": 21, "tie_word_embeddings": True}
_GEMMA3 = {"sliding_window_pattern": 2, "rope_local_base_freq": 30.0, "final_logit_softcapping": 2.0}
_NEOX = {"num_key_value_heads": 6, "layer_norm_eps": 0.01, "rotary_emb_base": 90}
_LONGROPE = {"type": "longrope", "short_factor": [1.0, 1.5, 4.0], "long_factor": [9.0] * 3}
_PHI4 = {"rope_scaling": _LONGROPE, "original_max_position_embeddings": 160, "partial_rotary_factor": 0.6}
_MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.15,
    "residual_multiplier": 0.4,
    "logits_scaling": 1.5,
}
_QWEN_EXPERTS = {"num_experts": 19, "num_experts_per_tok": 3, "moe_intermediate_size": 21, "head_dim": 18}
_QWEN_EXPERTS |= {"decoder_sparse_step": 1, "mlp_only_layers": []}
_GRANITE_EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 3, "attention_bias": False}

# name: (family, settings). "stored" lists the types that tensors take in turn, and "prefix" begins
# GPT-2's names. Neither is in the config.
VARIANTS = {
    "llama": ("llama", {}),
    "tied": ("llama", {"tie_word_embeddings": True}),
    "whole-vectors": ("llama", _WIDE),
    "one-key-head": ("llama", {"hidden_size": 60, "num_attention_heads": 30, "num_key_value_heads": 1}),
    "head-dim": ("llama", {"head_dim": 22}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "float16": ("llama", {"stored": ["F16"], "tie_word_embeddings": True}),
    "float32": ("llama", {"stored": ["F32"]}),
    "mixed": ("llama", {"stored": ["F16", "BF16", "F32"], "attention_bias": True, "mlp_bias": True}),
    "interleaved": ("llama", {"rope_traditional": True}),
    "linear": ("llama", {"rope_scaling": {"type": "linear", "factor": 3.0}}),
    "llama3": ("llama", {"rope_scaling": _LLAMA3, "head_dim": 32}),
    "rope-parameters": ("llama", {"rope_parameters": {**_LLAMA3, "rope_theta": 90.0}}),
    "yarn": ("qwen2", {"rope_scaling": _YARN}),
    "yarn-tuned": (
        "qwen3",
        {"rope_scaling": {**_YARN, "beta_fast": 4, "beta_slow": 0.5, "truncate": False}, "head_dim": 32},
    ),
    "yarn-mscale": ("llama", {"rope_scaling": {**_YARN, "mscale": 2.0, "mscale_all_dim": 0.5}}),
    "yarn-amplitude": ("llama", {"rope_scaling": {**_YARN, "attention_factor": 0.8}}),
    "mistral": ("mistral", {"sliding_window": None}),
    "mistral-window": ("mistral", {"sliding_window": 21}),
    "mistral-alternating": ("mistral", {"sliding_window": 16, "layer_types": _ALTERNATING, "head_dim": 10}),
    "qwen2": ("qwen2", {"use_sliding_window": False, "sliding_window": 21, "max_window_layers": 1}),
    "qwen2-window": ("qwen2", {**_WINDOW, "max_window_layers": 2}),
    "qwen3": ("qwen3", {"head_dim": 18}),
    "qwen3-biases": ("qwen3", {"head_dim": 18, "attention_bias": True}),
    "qwen3-window": ("qwen3", {**_WINDOW, "head_dim": 16, "layer_types": _ALTERNATING}),
    "smollm3": ("smollm3", {"tie_word_embeddings": True}),
    "smollm3-window": ("smollm3", {**_WINDOW, "no_rope_layers": [0, 1, 0, 1]}),
    "gpt2": ("gpt2", {"stored": ["F32"]}),
    "gpt2-prefixed": ("gpt2", {"prefix": "transformer.", "activation_function": "gelu_pytorch_tanh"}),
    "gpt2-wide": ("gpt2", {"n_embd": 192, "n_head": 3, "stored": ["F32", "F16"]}),
    "gpt2-inner": ("gpt2", {"n_inner": 83, "n_head": 4, "activation_function": "gelu_fast"}),
    "gpt2-untied": ("gpt2", {"prefix": "transformer.", "tie_word_embeddings": False}),
    "gemma2": ("gemma2", {**_GEMMA, "attn_logit_softcapping": 3.0, "final_logit_softcapping": 2.0}),
    "gemma3": ("gemma3_text", {**_GEMMA, **_GEMMA3, "rope_scaling": {"rope_type": "linear", "factor": 3.0}}),
    "granite": ("granite", {**_MULTIPLIERS, "attention_bias": True, "mlp_bias": True}),
    "neox": ("gpt_neox", {**_NEOX, "rotary_pct": 0.4}),
    "neox-serial": ("gpt_neox", {**_NEOX, "rotary_pct": 1.0, "use_parallel_residual": False}),
    "olmo2": ("olmo2", {"attention_bias": True}),
    "phi3": ("phi3", {**_PHI4, "sliding_window": 21}),
    "qwen3-moe": ("qwen3_moe", {**_QWEN_EXPERTS, **_WINDOW, "mlp_only_layers": [1], "norm_topk_prob": True}),
    "qwen3-moe-alternating": ("qwen3_moe", {**_QWEN_EXPERTS, "decoder_sparse_step": 2}),
    # Each of so few experts has more tokens than one group takes.
    "mixtral": ("mixtral", {"num_local_experts": 3, "num_experts_per_tok": 2, "sliding_window": 21}),
    "granite-moe": ("granitemoe", {**_MULTIPLIERS, **_GRANITE_EXPERTS}),
    "olmoe": ("olmoe", {"num_experts": 6, "num_experts_per_tok": 1, "attention_bias": True}),
}


def model(variant, **changes):
    """A config, and tensors as {name: (safetensors type, array)}."""
    family, settings = VARIANTS[variant]
    config = {"model_type": family, **(_GPT2 if family == "gpt2" else _BASE), **settings, **changes}
    if family == "gpt_neox":
        del config["rms_norm_eps"], config["rope_theta"]
        shapes = _neox_shapes(config)
    else:
        shapes = _gpt2_shapes(config, config.pop("prefix", "")) if family == "gpt2" else _shapes(config)
    stored = config.pop("stored", ["BF16"])
    tensors = {}
    for index, (name, shape) in enumerate(shapes.items()):
        # RandomState's stream is frozen, so the reference outlives NumPy's releases.
        values = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape).astype(np.float32)
        is_norm = "norm" in name or "ln_" in name
        usual = not family.startswith("gemma")  # its norms add 1 to their weights
        values = usual + values / 4 if is_norm else values / np.float32(shape[-1] ** 0.5)
        tensors[name] = _store(values, stored[index // 3 % len(stored)])
    return config, tensors


def write(folder, config, tensors, n_files=1):
    """Save a model. Several files take consecutive shares of the tensors, and get an index."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    index = {}
    for number, names in enumerate(np.array_split(list(tensors), n_files)):
        file = "model.safetensors" if n_files == 1 else f"model-{number}.safetensors"
        header, data = {}, b""
        for name in names:
            dtype, array = tensors[name]
            offsets = [len(data), len(data) + array.nbytes]
            header[name], index[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": offsets}, file
            data += array.tobytes()
        text = json.dumps(header).encode()
        (folder / file).write_bytes(len(text).to_bytes(8, "little") + text + data)
    if n_files > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    return folder


def _store(values, dtype):
    if dtype == "BF16":
        return dtype, (values.view(np.uint32) >> 16).astype(np.uint16)
    return dtype, values.astype(np.float16 if dtype == "F16" else np.float32)


def _gpt2_shapes(config, prefix):
    hidden, inner = config["n_embd"], config.get("n_inner", 4 * config["n_embd"])
    layer = {
        "ln_1": (hidden,),
        "attn.c_attn": (hidden, 3 * hidden),
        "attn.c_proj": (hidden, hidden),
        "ln_2": (hidden,),
        "mlp.c_fc": (hidden, inner),
        "mlp.c_proj": (inner, hidden),
    }
    modules = {f"h.{index}.{name}": layer[name] for index in range(config["n_layer"]) for name in layer}
    shapes = {"wte.weight": (config["vocab_size"], hidden), "wpe.weight": (config["n_positions"], hidden)}
    for name, shape in (modules | {"ln_f": (hidden,)}).items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    head = {} if config.get("tie_word_embeddings", True) else {"lm_head.weight": shapes["wte.weight"]}
    return {prefix + name: shape for name, shape in shapes.items()} | head


def _neox_shapes(config):
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    layer = {
        "input_layernorm": (hidden,),
        "attention.query_key_value": (3 * hidden, hidden),
        "attention.dense": (hidden, hidden),
        "post_attention_layernorm": (hidden,),
        "mlp.dense_h_to_4h": (inner, hidden),
        "mlp.dense_4h_to_h": (hidden, inner),
    }
    layers = range(config["num_hidden_layers"])
    modules = {f"layers.{index}.{name}": layer[name] for index in layers for name in layer}
    shapes = dict.fromkeys(["gpt_neox.embed_in.weight", "embed_out.weight"], (config["vocab_size"], hidden))
    for name, shape in (modules | {"final_layer_norm": (hidden,)}).items():
        shapes |= {f"gpt_neox.{name}.weight": shape, f"gpt_neox.{name}.bias": shape[:1]}
    return shapes


def _shapes(config):
    hidden, inner, family = config["hidden_size"], config["intermediate_size"], config["model_type"]
    size = config.get("head_dim", hidden // config["num_attention_heads"])
    queries, keys = size * config["num_attention_heads"], size * config["num_key_value_heads"]
    attention = {"q": (queries, hidden), "k": (keys, hidden), "v": (keys, hidden), "o": (hidden, queries)}
    mlp = {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}
    if family == "phi3":
        attention = {"qkv": (queries + 2 * keys, hidden), "o": attention["o"]}
        mlp = {"gate_up": (2 * inner, hidden), "down": mlp["down"]}
    norms = ["post_feedforward" if family == "olmo2" else "input", "post_attention"]
    norms += ["pre_feedforward", "post_feedforward"] * family.startswith("gemma")
    layer = {f"{name}_layernorm.weight": (hidden,) for name in norms}
    for name, shape in attention.items():
        layer[f"self_attn.{name}_proj.weight"] = shape
        if config.get("attention_bias") or (family == "qwen2" and name != "o"):
            layer[f"self_attn.{name}_proj.bias"] = shape[:1]
    for name, shape in mlp.items():
        layer[f"mlp.{name}_proj.weight"] = shape
        if config.get("mlp_bias"):
            layer[f"mlp.{name}_proj.bias"] = shape[:1]
    if family in ("qwen3", "qwen3_moe", "gemma3_text"):
        layer |= {"self_attn.q_norm.weight": (size,), "self_attn.k_norm.weight": (size,)}
    if family in ("olmo2", "olmoe"):
        layer |= {"self_attn.q_norm.weight": (queries,), "self_attn.k_norm.weight": (keys,)}
    shapes = {"model.embed_tokens.weight": (config["vocab_size"], hidden)}
    for index in range(config["num_hidden_layers"]):
        each = layer
        if experts := _expert_shapes(config, index):
            each = {name: shape for name, shape in layer.items() if not name.startswith("mlp.")} | experts
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in each.items()}
    shapes["model.norm.weight"] = (hidden,)
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = (config["vocab_size"], hidden)
    return shapes


def _expert_shapes(config, index):
    """As each family is published. Nothing for a dense layer."""
    count, family = config.get("num_experts") or config.get("num_local_experts"), config["model_type"]
    if (
        not count
        or index in config.get("mlp_only_layers", ())
        or (index + 1) % config.get("decoder_sparse_step", 1)
    ):
        return {}
    hidden, inner = config["hidden_size"], config.get("moe_intermediate_size", config["intermediate_size"])
    if family == "granitemoe":
        return {
            "block_sparse_moe.router.layer.weight": (count, hidden),
            "block_sparse_moe.input_linear.weight": (count, 2 * inner, hidden),
            "block_sparse_moe.output_linear.weight": (count, hidden, inner),
        }
    block, names = "mlp", ("gate_proj", "up_proj", "down_proj")
    if family == "mixtral":
        block, names = "block_sparse_moe", ("w1", "w3", "w2")
    matrices = dict(zip(names, [(inner, hidden), (inner, hidden), (hidden, inner)], strict=True))
    experts = {
        f"{block}.experts.{n}.{name}.weight": matrices[name] for n in range(count) for name in matrices
    }
    return {f"{block}.gate.weight": (count, hidden)} | experts


def decline_reason(checkpoint, dtype):
    try:
        survey(checkpoint, Survey(str(checkpoint.folder), dtype=dtype))
    except Unsupported as reason:
        return str(reason)
    return None
