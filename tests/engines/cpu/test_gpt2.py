"""What is special to GPT-2. Its arithmetic is tested with the other families'."""

import numpy as np
import pytest
from msgspec.structs import replace
from numpy.testing import assert_allclose, assert_array_equal

from exo_jupyter.conformance.driver import Pipeline, shard_of
from exo_jupyter.conformance.recorder import Recorder
from exo_jupyter.engines.checkpoint.folder import Checkpoint
from exo_jupyter.protocol.errors import RequestError
from tests.engines.cpu import driver, tiny
from tests.engines.cpu.tiny import decline_reason
from tests.support.engines import surveyed

MASKS = {
    "h.0.attn.bias": ("F32", np.tri(150, dtype=np.float32)[None, None]),
    "h.1.attn.bias": ("BOOL", np.tri(150, dtype=bool)[None, None]),
    "h.1.attn.masked_bias": ("F32", np.array(-1e4, np.float32)),
}


@pytest.fixture
def folder(tmp_path):
    return tiny.write(tmp_path / "gpt2", *tiny.model("gpt2"))


def test_masks_and_old_settings_are_neither_read_nor_planned_for(tmp_path, folder):
    config, tensors = tiny.model("gpt2")
    config |= {"n_special": 0, "summary_type": "cls_index", "n_inner": None, "scale_attn_weights": True}
    masked = tiny.write(tmp_path / "masked", config, tensors | MASKS)
    assert driver.error_from_reference("gpt2", driver.logits([driver.load(masked)])) < driver.TOLERANCE
    facts, expected = (surveyed(each) for each in (masked, folder))
    facts = replace(facts, description=replace(facts.description, settings=expected.description.settings))
    assert (facts, list(facts.engines), facts.description.context) == (expected, ["cpu"], 150)


def test_as_mlx_lm_saves_it(tmp_path, folder):
    from mlx_lm.utils import load_model, save_model

    saved = tmp_path / "saved"
    save_model(saved, load_model(folder)[0])
    (saved / "config.json").write_text((folder / "config.json").read_text())
    assert Checkpoint(saved).tensors["model.h.0.mlp.c_fc.weight"].shape == (240, 60)
    assert_array_equal(driver.logits([driver.load(saved)]), driver.logits([driver.load(folder)]))


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"activation_function": "relu"}, "activation_function"),
        ({"scale_attn_weights": False}, "scale_attn_weights"),
        ({"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ({"add_cross_attention": True}, "add_cross_attention"),
        ({"num_key_value_heads": 2}, "num_key_value_heads"),
        ({"n_head": 7}, "7 heads"),
    ],
)
def test_what_is_not_implemented_is_declined(tmp_path, settings, reason):
    config, tensors = tiny.model("gpt2")
    assert reason in decline_reason(Checkpoint(tiny.write(tmp_path, config | settings, tensors)), "auto")


def test_positions_that_were_not_learned_are_refused(folder):
    engines = [driver.load(folder)]
    driver.logits(engines, tiny.TOKENS[:149])
    engines[0].evict(0, range(100))
    with pytest.raises(RequestError, match="150 positions, too few for 151 tokens"):
        driver.step(engines, [(0, 149, [1, 2])])
    assert np.isfinite(driver.step(engines, [(0, 149, [1])])).all()


@pytest.mark.parametrize("layers", [range(1), range(1, 4)], ids=str)
def test_it_shares_a_pipeline_with_the_mlx_engine(folder, layers):
    shards = Pipeline("cpu", folder).shards | {layers: shard_of("mlx", folder, layers)}
    head, tail = shards.values()
    logits = [
        tail.fetch(*driver.step([head, tail], [(0, a, tiny.TOKENS[a:b])])) for a, b in [(0, 99), (99, 150)]
    ]
    assert driver.error_from_reference("gpt2", np.concatenate(logits)) < driver.TOLERANCE


def test_sites_include_positions_and_biases(folder):
    weights, probe = {name: array for name, (_, array) in tiny.model("gpt2")[1].items()}, Recorder()
    model = Pipeline("cpu", folder)
    model.run(0, 0, tiny.TOKENS[:5])
    model.run(0, 5, tiny.TOKENS[5:9], probe)
    seen = {site: values for site, layer, values in probe.seen if layer == 0}
    assert_array_equal(
        seen["embedding"], weights["wte.weight"][tiny.TOKENS[5:9]] + weights["wpe.weight"][5:9]
    )
    projected = seen["heads"].reshape(4, 60) @ weights["h.0.attn.c_proj.weight"]
    assert_allclose(seen["attention_output"], projected + weights["h.0.attn.c_proj.bias"], atol=1e-5)
    assert_array_equal(seen["residual"], seen["embedding"] + seen["attention_output"] + seen["mlp_output"])
