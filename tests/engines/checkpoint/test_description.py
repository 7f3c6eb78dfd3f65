"""What is made of a checkpoint whose config and tensors ask for something unusual, or disagree."""

import json
import subprocess
import sys

import mlx.core as mx
import numpy as np
import pytest

import exo_jupyter as exo
from exo_jupyter.conformance import checkpoints
from exo_jupyter.conformance.plain import Plain
from exo_jupyter.engines.checkpoint.folder import Checkpoint
from tests.engines.mlx.architectures import write_checkpoint
from tests.engines.reference import stored, tiny
from tests.engines.reference.conftest import _no_kernel_compiler  # noqa: F401
from tests.support.engines import surveyed

pytestmark = pytest.mark.ranks_in_threads


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps(config))
    return config


def survey_before_the_download(folder, extra=()):
    """With only the header of the weights at hand, which gains a tensor for each name in `extra`."""
    file = folder / "model.safetensors"
    weights = mx.load(str(file)) | {name: mx.ones((4, 4)) for name in extra}
    (headers := folder / "headers").mkdir()
    mx.save_safetensors(str(headers / file.name), weights)
    data = (headers / file.name).read_bytes()
    (headers / file.name).write_bytes(data[: 8 + int.from_bytes(data[:8], "little")])
    file.unlink()
    return surveyed(folder, every=True, headers=headers)


@pytest.mark.parametrize(
    ("name", "setting", "value"),
    [("olmo2", "hidden_act", "relu"), ("phi", "qk_layernorm", True), ("granite", "is_causal", False)],
)
def test_a_setting_that_no_engine_honours_is_refused_by_name_while_planning(name, setting, value, tmp_path):
    stored.checkpoint(name, tmp_path)
    edit_config(tmp_path, **{setting: value})
    with pytest.raises(exo.LoadError, match=f"sets {setting} to {value!r}"):
        survey_before_the_download(tmp_path)


def test_a_model_of_several_models_is_refused(tmp_path):
    parts = {"text_encoder": {"model_type": "t5"}, "audio_encoder": {"model_type": "encodec"}, "decoder": {}}
    checkpoints.write_random(tmp_path)
    edit_config(tmp_path, model_type="musicgen", **parts)
    with pytest.raises(exo.LoadError, match="none is a text decoder"):
        tiny.facts_of(tmp_path)


def test_a_null_base_is_named(tmp_path):
    with pytest.raises(exo.LoadError, match="rope_theta is null"):
        tiny.facts_of(checkpoints.write_random(tmp_path, rope_theta=None))


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("olmo2", "model.layers.1.self_attn.q_proj.lora_A.weight"),
        ("olmo2", "model.layers.4.mlp.up_proj.weight"),
        ("olmo2", "model.layers.0.mlp.up_proj.bias"),
        ("deepseek_v3", "model.layers.61.mlp.up_proj.weight"),  # mlx-lm drops this one
    ],
)
def test_a_tensor_without_a_use_is_refused_while_planning(name, tensor, tmp_path):
    stored.checkpoint(name, tmp_path)
    with pytest.raises(exo.LoadError, match=f"does not call for: {tensor}"):
        survey_before_the_download(tmp_path, [tensor])


def test_towers_prediction_heads_and_buffers_are_neither_refused_nor_planned_for(tmp_path):
    spare = ["model.layers.4.eh_proj.weight", "mtp.fc.weight", "model.layers.0.self_attn.rotary_emb.inv_freq"]
    spare.append("vision_tower.encoder.layers.0.mlp.fc1.weight")
    facts = []
    for extra in ([], spare):
        stored.checkpoint("deepseek_v3", folder := tmp_path / str(len(extra)))
        facts.append(survey_before_the_download(folder, extra))
    assert facts[0] == facts[1]


def test_a_head_that_the_config_calls_for_is_not_replaced_by_the_embedding(tmp_path):
    stored.checkpoint("gemma", tmp_path)
    edit_config(tmp_path, tie_word_embeddings=False)
    with pytest.raises(exo.LoadError, match=r"lacks the tensor lm_head\.weight"):
        survey_before_the_download(tmp_path)


def test_a_trained_head_is_used_with_a_warning_though_the_config_says_tied(tmp_path, tiny_folder):
    folder = checkpoints.write_random(tmp_path / "merged", tie_word_embeddings=True)
    with pytest.warns(UserWarning, match="tie_word_embeddings.*lm_head.weight. That head is used"):
        model = exo.load(folder, ranks=2, engine=["mlx", "auto"])
    with model:
        np.testing.assert_allclose(model.logits([1, 2, 3]), Plain(tiny_folder).extend([1, 2, 3]), atol=1e-4)
        assert "That head is used" in model._repr_mimebundle_()["text/plain"]


def test_so_is_that_of_a_type_that_transformers_lacks(tmp_path):
    folder = write_checkpoint("internlm2", tmp_path)
    untied = tiny.logits_of(folder, tiny.facts_of(folder), "mlx")
    edit_config(folder, tie_word_embeddings=True)
    facts = tiny.facts_of(folder)
    assert "That head is used" in facts.description.warning
    np.testing.assert_array_equal(tiny.logits_of(folder, facts, "mlx"), untied)


def test_a_mere_copy_of_the_embedding_is_not_held_twice(tmp_path):
    config, weights = checkpoints.llama(tie_word_embeddings=True)
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].copy()
    found = Checkpoint(checkpoints.write(tmp_path, config, weights))
    assert (found.description.tied, found.description.warning) == (True, "")
    assert "lm_head.weight" not in found.names


def test_longrope_ends_the_context_where_its_factors_change_and_the_remedy_lifts_that(tmp_path):
    config, *_ = stored.checkpoint("phi3", tmp_path)
    with pytest.raises(
        exo.LoadError, match=r"more than the 16 positions.*LongRoPE.*long_factor as its short"
    ):
        exo.plan(tmp_path, context=17)
    rope = config["rope_parameters"]
    edit_config(tmp_path, rope_parameters=rope | {"short_factor": rope["long_factor"]})
    assert Checkpoint(tmp_path).description.context == 64


def test_plamo3_does_not_depend_on_the_chunks(tmp_path):
    facts = tiny.facts_of(write_checkpoint("plamo3", tmp_path))
    whole, chunked = (tiny.logits_of(tmp_path, facts, "mlx", sizes) for sizes in [(36,), tiny.CHUNKS])
    assert tiny.compare(chunked, whole) == tiny.Verdict("right")


def test_a_config_with_a_byte_order_mark_and_other_line_ends_is_the_same(tmp_path):
    config, *_ = stored.checkpoint("olmo2", tmp_path)
    clean = Checkpoint(tmp_path).description
    (tmp_path / "config.json").write_text(json.dumps(config, indent=2), "utf-8-sig", newline="\r\n")
    assert Checkpoint(tmp_path).description == clean


def test_a_config_is_read_by_transformers_only_once(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    script = (
        "import sys, pathlib; from exo_jupyter.engines.checkpoint.folder import Checkpoint;"
        "print(Checkpoint(pathlib.Path(sys.argv[1])).description, 'transformers' in sys.modules)"
    )
    command = [sys.executable, "-c", script, checkpoints.write_random(tmp_path / "model")]
    first, second = (subprocess.check_output(command, text=True).rsplit(maxsplit=1) for _ in range(2))
    assert (first[0], first[1], second[1]) == (second[0], "True", "False")
