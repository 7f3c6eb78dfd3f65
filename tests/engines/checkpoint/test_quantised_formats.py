"""Other tools' quantisations give the logits of the weights that they stand for, or are refused by name."""

import json
import re
from functools import partial

import numpy as np
import pytest

from exo_jupyter.conformance import checkpoints
from exo_jupyter.engines.checkpoint.folder import Checkpoint
from exo_jupyter.engines.checkpoint.quantised_formats import require_readable
from exo_jupyter.engines.checkpoint.weight_files import WeightFiles
from exo_jupyter.protocol.errors import LoadError
from tests.engines import packing
from tests.engines.mlx.architectures import CONFIGS, config_of, random_weights
from tests.engines.mlx.pipeline import load_shard, split_logits
from tests.support.engines import surveyed

AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM", "zero_point": True}
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
PROJECTIONS = r"\.(q|k|v|o|gate|up|down|q_a|q_b|kv_b)_proj\.weight|experts\.\d+\.w\d"
EXPERTS = r"experts\.\d"
WIDE = {"hidden_size": 160, "intermediate_size": 160, "moe_intermediate_size": 160}  # a block and a quarter
FUSED = {"gate_up_proj": ["gate_proj", "up_proj"], "down_proj": ["down_proj"]}
_NUMBERED = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}


def compressed(layout="pack-quantized", group=None, **weights):
    scheme = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 32}
    groups = {"group_0": {"weights": scheme | weights, "input_activations": None} | (group or {})}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}


def published(name, **sizes):
    """A tiny model with a matrix for each expert, and one kv_b_proj, as their authors store them."""
    config = config_of(name, **sizes)
    weights = {key: np.array(weight) for key, weight in random_weights(config).items()}
    for key in list(weights):
        if found := re.fullmatch(r"(.*)\.(mlp|block_sparse_moe)\.switch_mlp\.(\w+)\.weight", key):
            layer, block, matrix = found.groups()
            if name in ("minimax", "minimax_m3_vl", "kimi_k3"):
                block, matrix = "block_sparse_moe", _NUMBERED[matrix]
            weights |= {
                f"{layer}.{block}.experts.{n}.{matrix}.weight": w for n, w in enumerate(weights.pop(key))
            }
        elif key.endswith("embed_q.weight"):
            both = [weights.pop(key).swapaxes(1, 2), weights.pop(key.replace("embed_q", "unembed_out"))]
            weights[key.replace("embed_q", "kv_b_proj")] = np.concatenate(both, 1).reshape(
                -1, both[1].shape[2]
            )
    return config, weights


def twins(config, weights, settings, pack, which, folder):
    """The checkpoint with the matrices that match `which` packed, and the same with what they stand for."""
    random, packed, plain = np.random.default_rng(0), dict(weights), dict(weights)
    for key, weight in weights.items():
        if re.search(which, key) and weight.ndim == 2:
            del packed[key]
            stored, plain[key] = pack(random, key, weight.shape)
            packed |= stored
            plain[key] = plain[key].astype(np.float32)
    return (
        packing.save(folder / "packed", config | {"quantization_config": settings}, packed),
        packing.save(folder / "plain", config, plain),
    )


def assert_same_logits(packed, plain):
    require_readable(WeightFiles(packed))
    actual, expected = (
        split_logits([load_shard(each, range(4), dtype="float32")]) for each in (packed, plain)
    )
    assert expected.std(axis=0).mean() > 0.01
    np.testing.assert_allclose(actual, expected, atol=1e-3 * np.abs(expected).max())


def rarely(*case):
    return pytest.param(*case, marks=pytest.mark.exhaustive)


def in_float16(config, weights):
    """AWQ's other tensors have the type of its scales."""
    return config, {
        key: weight.astype(np.float16) if weight.dtype == np.float32 else weight
        for key, weight in weights.items()
    }


@pytest.mark.parametrize(
    ("name", "settings", "pack", "which"),
    [
        ("llama", AWQ, packing.awq, PROJECTIONS),
        ("deepseek_v3", FP8, packing.block_fp8, PROJECTIONS),
        ("kimi_k25", compressed(), packing.int4, EXPERTS),
        rarely("deepseek_v3", compressed(), packing.int4, EXPERTS),
        rarely("mistral4", compressed(), packing.int4, EXPERTS),
        rarely("mistral4", FP8 | {"weight_block_size": None}, packing.whole_fp8, PROJECTIONS),
        *(
            rarely(name, FP8, packing.block_fp8, PROJECTIONS)
            for name in ("kimi_k25", "deepseek_v32", "glm_moe_dsa", "mimo_v2_flash", "minimax", "mistral4")
        ),
        rarely("minimax_m3_vl", {"quant_method": "mxfp8"}, packing.mxfp8, PROJECTIONS),
        rarely("kimi_k3", compressed("mxfp4-pack-quantized", type="float"), packing.mxfp4, EXPERTS),
    ],
    ids=lambda value: (
        value.get("quant_method") if isinstance(value, dict) else str(value) * (value in CONFIGS)
    ),
)
def test_packed_weights_give_the_logits_of_what_they_stand_for(name, settings, pack, which, tmp_path):
    model = published(name, **WIDE)
    assert_same_logits(
        *twins(*(in_float16(*model) if settings is AWQ else model), settings, pack, which, tmp_path)
    )


def test_gpt_oss_as_published_gives_the_logits_of_what_its_experts_stand_for(tmp_path):
    config, random = config_of("gpt_oss", hidden_size=64), np.random.default_rng(0)
    plain = {key: np.array(weight) for key, weight in random_weights(config).items()}
    packed = {key: weight for key, weight in plain.items() if ".experts." not in key}
    for experts in (f"model.layers.{layer}.mlp.experts" for layer in range(4)):
        for matrix, parts in FUSED.items():
            shape, name = (4, 64 * len(parts), 64), f"{experts}.{matrix}"
            stored, values = packing.mxfp4(random, name, shape, "_blocks", "_scales")
            bias = random.normal(0, 0.1, shape[:2]).astype(np.float32)
            blocks = stored[f"{name}_blocks"].reshape(*shape[:2], -1, 16)
            packed |= stored | {f"{name}_blocks": blocks, f"{name}_bias": bias}
            for first, part in enumerate(parts):  # the gate's rows and the others alternate
                plain[f"{experts}.{part}.weight"] = values[:, first :: len(parts)].astype(np.float32)
                plain[f"{experts}.{part}.bias"] = bias[:, first :: len(parts)]
    assert_same_logits(
        packing.save(
            tmp_path / "packed", config | {"quantization_config": {"quant_method": "mxfp4"}}, packed
        ),
        packing.save(tmp_path / "plain", config, plain),
    )


def test_mistral4s_fused_fp8_experts_give_the_logits_of_what_they_stand_for(tmp_path):
    config, random = config_of("mistral4"), np.random.default_rng(0)
    plain = {key: np.array(weight) for key, weight in random_weights(config).items()}
    packed = {key: weight for key, weight in plain.items() if ".switch_mlp." not in key}
    for mlp in (f"model.layers.{layer}.mlp" for layer in (1, 2, 3)):
        for matrix, parts in FUSED.items():
            name = f"{mlp}.experts.{matrix}"
            stored, values = packing.whole_fp8(random, name, (4, 32 * len(parts), 32))
            packed |= stored
            for part, rows in zip(parts, np.split(values.astype(np.float32), len(parts), 1), strict=True):
                plain[f"{mlp}.switch_mlp.{part}.weight"] = rows
    assert_same_logits(
        packing.save(tmp_path / "packed", config | {"quantization_config": {"quant_method": "fp8"}}, packed),
        packing.save(tmp_path / "plain", config, plain),
    )


@pytest.mark.exhaustive
def test_deepseek_v41_as_published_gives_the_logits_of_what_its_matrices_stand_for(tmp_path):
    def pack(random, name, shape):
        if re.search(EXPERTS, name):
            return packing.mxfp4(random, name, shape, "weight", "scale")
        return packing.mxfp8(random, name, shape, 32, "scale")

    config, weights = config_of("deepseek_v41", hidden_size=64), {}
    for key, weight in random_weights(config).items():
        key, weight = key.removeprefix("model."), np.array(weight)
        if found := re.fullmatch(r"(.*)\.mlp\.experts\.switch_mlp\.(\w+)\.weight", key):
            weights |= {
                f"{found[1]}.ffn.experts.{n}.{_NUMBERED[found[2]]}.weight": w for n, w in enumerate(weight)
            }
        else:
            weights[key.replace("lm_head", "head")] = weight
    settings = {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [32, 32]}
    assert_same_logits(
        *twins(config, weights, settings, pack, rf"{EXPERTS}|shared_experts|q_b_proj", tmp_path)
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", [name for name in CONFIGS if "+" not in name])
def test_awq_is_right_or_refused_in_every_architecture(name, tmp_path):
    def pack(random, key, shape):
        return (
            packing.awq(random, key, shape)
            if shape[1] % 32 == shape[0] % 8 == 0
            else ({key: weights[key]}, weights[key])
        )

    config = config_of(name)
    config, weights = in_float16(config, {key: np.array(w) for key, w in random_weights(config).items()})
    packed, plain = twins(config, weights, AWQ, pack, r"\d\..*(_proj|dense|fc\d?)\.weight", tmp_path)
    try:
        facts = surveyed(packed, "float32", every=True)
    except LoadError:
        return
    layers = range(facts.structure.n_layers)
    actual, expected = (split_logits([load_shard(each, layers, dtype="float32")]) for each in (packed, plain))
    np.testing.assert_allclose(actual, expected, atol=1e-2 * np.abs(expected).max())


def test_fp8_is_planned_at_the_size_that_it_is_widened_to(tmp_path):
    packed, _ = twins(*published("deepseek_v3"), FP8, packing.block_fp8, PROJECTIONS, tmp_path)
    checkpoint = Checkpoint(packed)
    layer = [info for name, info in checkpoint.tensors.items() if ".layers.1." in name]
    planned = sum(sum(checkpoint.held_bytes(info)) for info in layer)
    assert planned == pytest.approx(load_shard(packed, range(1, 2)).weight_bytes, rel=0.01)


def stored_as(dtype, kind=np.uint8):
    return lambda random, name, shape: ({name: (dtype, np.zeros(shape, kind))}, np.zeros(shape))


def also(pack, part, dtype=np.int32):
    def packed(random, name, shape):
        stored, values = pack(random, name, shape)
        return stored | {name.removesuffix("weight") + part: np.zeros(shape[1], dtype)}, values

    return packed


def with_exponents(random, name, shape):
    stored, values = packing.block_fp8(random, name, shape)
    return stored | {f"{name}_scale_inv": ("F8_E8M0", np.zeros((1, 1), np.uint8))}, values


@pytest.mark.parametrize(
    ("model_type", "settings", "pack", "message"),
    [
        ("llama", {"quant_method": "gptq", "bits": 4, "desc_act": False}, packing.awq, "with GPTQ"),
        ("llama", {"quant_method": "bitsandbytes"}, stored_as("U8"), "with bitsandbytes"),
        ("llama", {"load_in_8bit": True}, stored_as("I8"), "with bitsandbytes"),
        ("llama", {"quant_method": "hqq"}, stored_as("F32", np.float32), "with hqq"),
        ("llama", {"quant_method": "modelopt"}, stored_as("U8"), "ModelOpt.* model_type 'llama'"),
        ("llama", {"quant_method": "mxfp4"}, packing.mxfp4, "MXFP4.* model_type 'llama'"),
        ("llama", {"quant_method": "bitnet", "quantization_mode": "online"}, packing.awq, "mode is 'online'"),
        ("llama", AWQ | {"bits": 8}, packing.awq, "AWQ.*bits is 8"),
        ("llama", AWQ | {"version": "gemv"}, packing.awq, "AWQ.*version is 'gemv'"),
        ("llama", AWQ, partial(packing.awq, group=16), r"AWQ.*qweight .* with F16 scales \[8, 64\]"),
        ("llama", AWQ, also(packing.awq, "act.scales", np.float16), r"AWQ.*act\.scales"),
        ("llama", AWQ, also(packing.awq, "g_idx"), "AWQ.*g_idx"),
        ("falcon_h1", AWQ, packing.awq, "AWQ.* model_type 'falcon_h1'"),
        ("qwen3", FP8, packing.block_fp8, "FP8.* model_type 'qwen3'"),
        ("ministral3", FP8, packing.whole_fp8, "FP8.* model_type 'ministral3'"),
        ("deepseek_v3", FP8, stored_as("F8_E4M3"), r"FP8.*down_proj\.weight .*without its scales"),
        ("deepseek_v3", FP8, with_exponents, "FP8.*F8_E8M0 scales"),
        ("deepseek_v3", FP8 | {"weight_block_size": [1, 32]}, packing.block_fp8, r"block_size is \[1, 32\]"),
        ("deepseek_v3", None, partial(packing.block_fp8, block=64), r"FP8.*scales \[1, 2\]"),
        ("llama", compressed(), packing.int4, "compressed-tensors.* model_type 'llama'"),
        ("deepseek_v3", compressed("float-quantized"), stored_as("F8_E4M3"), "format is 'float-quantized'"),
        ("deepseek_v3", compressed(num_bits=8), packing.int4, "num_bits is 8"),
        ("deepseek_v3", compressed(symmetric=False), packing.int4, "symmetric is False"),
        ("deepseek_v3", compressed(), also(packing.int4, "weight_g_idx"), "weight_g_idx"),
        (
            "deepseek_v3",
            compressed(group={"input_activations": {"num_bits": 8}}),
            packing.int4,
            "activations",
        ),
        ("llama", None, stored_as("F8_E4M3"), r"down_proj\.weight is stored as F8_E4M3"),
        ("llama", None, stored_as("F8_E5M2"), "stored as F8_E5M2"),
        ("llama", None, stored_as("I8"), "stored as I8"),
        ("llama", None, stored_as("F64", np.float64), "stored as F64"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_format_or_variant_is_refused_by_name(model_type, settings, pack, message, tmp_path):
    model = checkpoints.llama(layers=1, model_type=model_type)
    packed, _ = twins(*model, settings, pack, "down_proj", tmp_path)
    with pytest.raises(LoadError, match=f"{message}.*bits=4"):
        require_readable(WeightFiles(packed))


def test_modelopts_own_settings_file_is_read(tmp_path):
    folder = checkpoints.write_random(tmp_path, layers=1)
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))
    with pytest.raises(LoadError, match="NVIDIA ModelOpt"):
        require_readable(WeightFiles(folder))


def test_unpacked_weights_load_although_the_config_still_names_their_format(tmp_path):
    config, weights = checkpoints.llama(layers=1, quantization_config=FP8)
    mask = {"model.layers.0.attn.bias": np.ones((4, 4), np.uint8)}
    require_readable(WeightFiles(packing.save(tmp_path, config, weights | mask)))
