"""The config and headers of a model like DeepSeek V3.2 at 4 bits, and 64 unequal hosts to plan it on."""

import json
import math
import random
from collections.abc import Iterator
from pathlib import Path

from exo_jupyter.planning.slots import HostOffer
from exo_jupyter.protocol.messages.agent import HostEngine

_HIDDEN, _LAYERS, _EXPERTS, _VOCABULARY = 7168, 61, 256, 129_280
_FILE_BYTES = 5 * 2**30
_CONFIG = {
    "model_type": "deepseek_v32",
    "vocab_size": _VOCABULARY,
    "hidden_size": _HIDDEN,
    "num_hidden_layers": _LAYERS,
    "first_k_dense_replace": 3,
    "intermediate_size": 18_432,
    "moe_intermediate_size": 2048,
    "n_routed_experts": _EXPERTS,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "num_attention_heads": 128,
    "num_key_value_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 2048,
    "max_position_embeddings": 163_840,
    "quantization": {"group_size": 64, "bits": 4},
}


def write_outline(folder: Path) -> int:
    """The config goes into `folder`, and the headers into its "headers". Returns the size of the weights."""
    (folder / "headers").mkdir()
    (folder / "config.json").write_text(json.dumps(_CONFIG))
    headers: list[dict[str, object]] = [{}]
    total = end = 0
    for name, dtype, width, shape in _tensors():
        size = math.prod(shape) * width
        if end + size > _FILE_BYTES:
            headers, end = [*headers, {}], 0
        headers[-1][name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end + size]}
        total, end = total + size, end + size
    for number, header in enumerate(headers, 1):
        text = json.dumps(header).encode()
        (folder / f"headers/model-{number:05}.safetensors").write_bytes(
            len(text).to_bytes(8, "little") + text
        )
    return total


def hosts() -> dict[HostOffer, float]:
    """With the bytes of weights that each gets through in a second. No five of them could hold the model."""
    draw = random.Random(0).choice
    machines = {}
    for number in range(64):
        memory = draw([8, 16, 24, 32, 64]) * 10**9
        machine = HostOffer(
            host=f"host-{number}",
            total_memory=memory,
            usable_memory=memory * 3 // 4,
            cores=8,
            engines={"mlx": HostEngine(gpu="Metal")},
            latency=draw([1e-4, 1e-3]),
        )
        machines[machine] = draw([50e9, 100e9, 270e9, 400e9, 800e9])
    return machines


def _tensors() -> Iterator[tuple[str, str, int, tuple[int, ...]]]:
    """Each one's name, type, bytes for a number, and shape."""
    for module, (*rows, inputs) in _matrices():
        yield f"{module}.weight", "U32", 4, (*rows, inputs // 8)
        yield from ((f"{module}.{part}", "BF16", 2, (*rows, inputs // 64)) for part in ("scales", "biases"))
    yield "model.norm.weight", "BF16", 2, (_HIDDEN,)
    unquantised = {
        "input_layernorm.weight": (_HIDDEN,),
        "post_attention_layernorm.weight": (_HIDDEN,),
        "self_attn.q_a_layernorm.weight": (1536,),
        "self_attn.kv_a_layernorm.weight": (512,),
        "self_attn.indexer.k_norm.weight": (128,),
        "self_attn.indexer.k_norm.bias": (128,),
        "self_attn.indexer.weights_proj.weight": (64, _HIDDEN),
    }
    router = {"mlp.gate.weight": (_EXPERTS, _HIDDEN), "mlp.gate.e_score_correction_bias": (_EXPERTS,)}
    for layer in range(_LAYERS):
        for name, shape in (unquantised if layer < 3 else unquantised | router).items():
            yield f"model.layers.{layer}.{name}", "BF16", 2, shape


def _matrices() -> Iterator[tuple[str, tuple[int, ...]]]:
    attention = {
        "q_a_proj": (1536, _HIDDEN),
        "q_b_proj": (128 * 192, 1536),
        "kv_a_proj_with_mqa": (576, _HIDDEN),
        "kv_b_proj": (128 * 256, 512),
        "o_proj": (_HIDDEN, 128 * 128),
        "indexer.wq_b": (64 * 128, 1536),
        "indexer.wk": (128, _HIDDEN),
    }
    yield "model.embed_tokens", (_VOCABULARY, _HIDDEN)
    for layer in range(_LAYERS):
        yield from ((f"model.layers.{layer}.self_attn.{name}", shape) for name, shape in attention.items())
        sparse = {"mlp.switch_mlp": (_EXPERTS, 2048), "mlp.shared_experts": (2048,)}
        for module, (*experts, width) in ({"mlp": (18_432,)} if layer < 3 else sparse).items():
            for name, shape in (
                ("gate", (width, _HIDDEN)),
                ("up", (width, _HIDDEN)),
                ("down", (_HIDDEN, width)),
            ):
                yield f"model.layers.{layer}.{module}.{name}_proj", (*experts, *shape)
    yield "lm_head", (_VOCABULARY, _HIDDEN)
