"""Published mixtures of experts, where they are stored otherwise than transformers would save them."""

import mlx.core as mx
import numpy as np
import pytest

from exo_jupyter.engines.checkpoint.description import describe
from exo_jupyter.protocol.errors import LoadError
from tests.engines.mlx.architectures import config_of, random_weights, save_checkpoint
from tests.engines.reference import tiny


def logits(folder, config, weights):
    save_checkpoint(folder, config, weights)
    return tiny.logits_of(folder, tiny.facts_of(folder), "mlx")


def test_gpt_oss_in_mxfp4_gives_the_logits_of_the_weights_that_it_stands_for(tmp_path):
    config = config_of("gpt_oss")
    common = {name: each for name, each in random_weights(config).items() if ".experts." not in name}
    packed, plain = dict(common), dict(common)
    for layer in range(config["num_hidden_layers"]):
        for matrix, shape in {"gate_up_proj": (4, 128, 32), "down_proj": (4, 32, 64)}.items():
            name = f"model.layers.{layer}.mlp.experts.{matrix}"
            words, scales = mx.quantize(tiny.seeded(name, shape), mode="mxfp4")
            packed[f"{name}_blocks"] = mx.unflatten(words.view(mx.uint8), -1, (-1, 16))
            packed[f"{name}_scales"] = scales
            plain[name] = mx.dequantize(words, scales, mode="mxfp4").swapaxes(1, 2)
            packed[f"{name}_bias"] = plain[f"{name}_bias"] = tiny.seeded(f"{name}_bias", shape[:2])
    published = config | {"quantization_config": {"quant_method": "mxfp4"}}
    ours, wanted = logits(tmp_path / "packed", published, packed), logits(tmp_path / "plain", config, plain)
    assert tiny.compare(ours, wanted).outcome == "right"


def test_dbrx_has_the_rope_base_of_its_attn_config():
    config = config_of("dbrx", attn_config={"kv_n_heads": 1, "clip_qkv": 8, "rope_theta": 500000})
    del config["rope_theta"]
    assert {rope.base for rope in describe(config).ropes} == {500000}


def test_an_ernie_whose_conversion_lost_the_routing_bias_is_refused(tmp_path):
    config = config_of("ernie4_5_moe", moe_use_aux_free=True)
    weights = {name: each for name, each in random_weights(config).items() if "routing_bias" not in name}
    with pytest.raises(LoadError, match="dropped e_score_correction_bias"):
        logits(tmp_path, config, weights)


def test_a_deepseek_v3_may_have_more_layers_than_the_first(tmp_path):
    config = config_of("deepseek_v3", num_hidden_layers=62, first_k_dense_replace=61)
    assert np.isfinite(logits(tmp_path, config, random_weights(config))).all()
