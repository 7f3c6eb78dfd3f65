"""Multimodal models in the spellings in which they are published, which transformers does not save."""

import mlx.core as mx
import numpy as np
import pytest

from exo_jupyter.engines.checkpoint.description import describe
from exo_jupyter.engines.checkpoint.rope import frequencies
from exo_jupyter.engines.checkpoint.tensor_names import is_spare
from exo_jupyter.engines.mlx.corrections.correction import renamed
from tests.engines.mlx.architectures import config_of, random_weights, save_checkpoint
from tests.engines.reference.tiny import facts_of, logits_of


def assert_same_logits(folder, *checkpoints):
    folders = [save_checkpoint(folder / str(number), *each) for number, each in enumerate(checkpoints)]
    np.testing.assert_allclose(*(logits_of(each, facts_of(each), "mlx") for each in folders), atol=1e-5)


@pytest.mark.parametrize(
    "name",
    [
        "aligner.w1.weight",
        "image_start",
        "mm_projector.proj.0.weight",
        "model.audio_tower.conformer.0.norm.weight",
        "model.embed_vision.embedding.weight",
        "model.vision_embedder.pos_embedding",
        "model.visual.blocks.0.attn.qkv.weight",
        "multi_modal_projector.linear_1.weight",
        "patch_merge_mlp.linear_1.weight",
        "vision.blocks.0.norm1.weight",
        "vision_model.model.layers.0.mlp.fc1.weight",
        "vit_large_projector.weight",
    ],
)
def test_towers_are_spare(name):
    assert is_spare(name)


def test_a_flat_config_means_the_same_as_a_nested_one(tmp_path):
    nested = config_of("qwen2_vl")
    flat = nested["text_config"] | {
        "model_type": "qwen2_5_vl",
        "rope_scaling": {"type": "mrope", "mrope_section": [2, 1, 1]},
    }
    weights = random_weights(nested)
    assert_same_logits(tmp_path, (nested, weights), (flat, renamed(weights, (r"^language_model\.", ""))))


def test_qwen3_vl_has_its_experts_transposed(tmp_path):
    config = config_of("qwen3_vl_moe", moe_intermediate_size=24)
    weights = random_weights(config)
    published = dict(weights)
    for name in [name for name in weights if name.endswith("switch_mlp.gate_proj.weight")]:
        block = name.removesuffix("switch_mlp.gate_proj.weight")
        gate, up, down = (published.pop(f"{block}switch_mlp.{m}_proj.weight") for m in ("gate", "up", "down"))
        published[f"{block}experts.gate_up_proj"] = mx.concatenate([gate, up], axis=1).swapaxes(1, 2)
        published[f"{block}experts.down_proj"] = down.swapaxes(1, 2)
    assert published.keys() != weights.keys()
    assert_same_logits(tmp_path, (config, weights), (config, published))


@pytest.mark.parametrize("name", ["gemma3n", "gemma4_text+shared"])
def test_layers_that_share_keys_may_still_hold_matrices_for_them(name, tmp_path):
    config = config_of(name)
    weights = random_weights(config)
    keys = {name: array for name, array in weights.items() if ".layers.0.self_attn.k_" in name}
    spare = renamed(keys, (r"\.layers\.0\.", ".layers.5."))
    assert not spare.keys() <= weights.keys()
    assert_same_logits(tmp_path, (config, weights), (config, weights | spare))


def test_llama_4_scout_as_it_was_published():
    scaling = {"rope_type": "llama3", "factor": 16.0, "low_freq_factor": 1.0, "high_freq_factor": 1.0}
    text = {"attn_temperature_tuning": 4, "no_rope_layers": [], "rope_theta": 500000.0}
    text["rope_scaling"] = scaling | {"original_max_position_embeddings": 8192}
    description = describe({"model_type": "llama4", "text_config": text})
    assert description.settings["attn_temperature_tuning"] is True
    plain = 500000.0 ** -(np.arange(64) / 64)
    wanted = np.where(2 * np.pi / plain > 8192, plain / 16, plain)
    np.testing.assert_allclose(frequencies(description.ropes[0], 128), wanted)


def test_step_3_5_lists_the_layers_that_only_predict():
    written = {"model_type": "step3p5", "num_hidden_layers": 4, "layer_types": ["full_attention"] * 7}
    assert describe(written).settings["num_nextn_predict_layers"] == 3
