"""An adapter's settings and tensors are honoured or refused by name."""

import json
import os

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file

from exo_jupyter.conformance.checkpoints import write_random
from exo_jupyter.conformance.low_rank import LowRank
from exo_jupyter.engines.checkpoint.adapter import read_adapter
from exo_jupyter.engines.checkpoint.adapter_config import read_config
from exo_jupyter.engines.checkpoint.config_reader import Unsupported
from exo_jupyter.engines.checkpoint.folder import Checkpoint
from exo_jupyter.protocol.errors import LoadError

QUERY = "base_model.model.model.layers.1.self_attn.q_proj"
COPY = "base_model.model.lm_head.base_layer.weight"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return Checkpoint(write_random(tmp_path_factory.mktemp("base")))


@pytest.fixture(scope="module")
def lora(base):
    return LowRank.of(base.folder, 0, modules="(q|v|up)_proj|lm_head")


def ones(*shape):
    return np.ones(shape, np.float32)


def pair(module, outputs=64, inputs=64):
    return {f"{module}.lora_A.weight": ones(4, inputs), f"{module}.lora_B.weight": ones(outputs, 4)}


def refusal(folder, base):
    with pytest.raises(LoadError, match=r"^The adapter in .* cannot be applied: .+\. [A-Z].+\.$") as caught:
        _ = read_adapter(folder, base).digest
    return str(caught.value)


def test_the_first_pattern_that_ends_a_modules_name_gives_its_rank_and_alpha(base, lora, tmp_path):
    patterns = {"rank_pattern": {"layers.1.self_attn.q_proj": 4, "[qv]_proj": 4, "up_proj": 4, "^lm_head": 4}}
    patterns["alpha_pattern"] = {"proj": 100, r"1\.self_attn\.v_proj": 6, "v_proj": 10}
    folder = lora.write_peft(tmp_path, r=9, lora_alpha=2, use_rslora=True, **patterns)
    updates = read_adapter(folder, base).updates
    places = [(1, "self_attn.v_proj"), (0, "self_attn.v_proj"), (1, "mlp.up_proj"), "head"]
    assert [updates[place].scale for place in places] == [3, 5, 1, 1]


@pytest.mark.parametrize(
    "setting",
    [
        {"peft_type": "IA3"},
        {"use_dora": True},
        {"lora_bias": True},
        {"modules_to_save": ["lm_head"]},
        {"trainable_token_indices": [0]},
        {"alora_invocation_tokens": [5, 6]},
        {"layer_replication": [[0, 2], [1, 4]]},
        {"target_parameters": ["mlp.experts.down_proj"]},
        {"use_qalora": True},
        {"of_a_later_version": 1},
        *({"init_lora_weights": each} for each in ("pissa_niter_4", "OLoRA", "loftq", "corda", "lora_ga")),
        # PEFT would pass over some of the tensors.
        {"target_modules": ["q_proj", "v_proj", "lm_head"]},
        {"target_modules": "q_proj"},
        {"exclude_modules": ".*up_proj"},
        {"layers_to_transform": [0, 1]},
        {"lora_alpha": "16"},
    ],
    ids=str,
)
def test_a_setting_that_is_not_honoured_is_refused_by_name(base, lora, setting, tmp_path):
    assert next(iter(setting)) in refusal(lora.write_peft(tmp_path, **setting), base).split("applied", 1)[1]


def test_settings_that_change_nothing_are_accepted(base, lora, tmp_path):
    inert = {
        "peft_type": " lora",
        "use_dora": False,
        "modules_to_save": [],
        "of_a_later_version": None,
        "lora_dropout": 0.1,
    }
    inert |= {"bias": "all", "fan_in_fan_out": True, "init_lora_weights": "gaussian", "qalora_group_size": 16}
    folders = lora.write_peft(tmp_path / "plain"), lora.write_peft(tmp_path / "inert", **inert)
    config = folders[1] / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()), indent=1), "utf-8-sig", newline="\r\n")
    assert len({read_adapter(folder, base).digest for folder in folders}) == 1


@pytest.mark.parametrize(
    ("setting", "named"),
    [
        ({"fine_tune_type": "dora"}, "'dora'"),
        ({"fine_tune_type": "full"}, "'full'"),
        ({"use_dora": True}, "use_dora"),
        ({"lora_parameters": {"rank": 4, "alpha": 8}}, "scale"),
        ({"lora_parameters": {"rank": 4, "scale": 2, "rslora": True}}, "rslora"),
        ({"lora_parameters": {"rank": 8, "scale": 2}}, "the rank 8"),
    ],
)
def test_mlx_lms_other_kinds_are_refused_by_name(base, lora, setting, named, tmp_path):
    assert named in refusal(lora.write_mlx(tmp_path, **setting), base).split("applied", 1)[1]


@pytest.mark.parametrize(
    ("tensors", "setting", "named"),
    [
        ({f"{QUERY}.lora_magnitude_vector": ones(64)}, {}, "lora_magnitude_vector"),
        ({f"{QUERY}.base_layer.bias": ones(64)}, {"bias": "lora_only"}, "sets bias to 'lora_only'"),
        ({f"{QUERY}.base_layer.weight": ones(64, 64)}, {}, "q_proj.base_layer.weight"),
        ({"base_model.model.model.norm.weight": ones(64)}, {}, "model.norm.weight"),
        ({"base_model.model.score.weight": ones(2, 64)}, {}, "changes score"),
        ({f"{QUERY}.lora_B.weight": None}, {}, "exactly one A and one B"),
        ({f"{QUERY}.lora_B.weight": ones(64, 5)}, {}, "the rank 4"),
        ({f"{QUERY}.lora_B.weight": ones(64, 4).astype(np.int8)}, {}, "I8"),
        ({f"{QUERY}.lora_B.weight": ones(64, 4) * np.nan}, {}, "NaN"),
        (pair(QUERY, inputs=96), {}, "[64, 96], but the model's is [64, 64]"),
        (pair("model.layers.1.self_attn.q_proj"), {}, "q_proj"),
        (pair("model.layers.4.self_attn.q_proj"), {}, "no matrix of that name"),
        (pair("model.layers.0.mlp.experts.0.up_proj"), {}, "experts"),
        ({COPY: ones(320, 64)}, {}, "differs from the weights"),
        ({"base_model.model.lm_head.base_layer.bias": ones(320)}, {}, "lm_head.base_layer.bias"),
        ({COPY: ones(322, 64)}, {}, "differs from the weights"),
    ],
)
def test_a_tensor_that_would_not_be_applied_is_refused(base, lora, tensors, setting, named, tmp_path):
    tensors = {name: each for name, each in (lora.peft_tensors() | tensors).items() if each is not None}
    assert named in refusal(lora.write_peft(tmp_path, tensors, **setting), base).split("applied", 1)[1]


def test_a_copy_of_the_head_and_a_vision_towers_tensors_change_nothing(base, lora, tmp_path):
    head = load_file(base.folder / "model.safetensors")["lm_head.weight"]
    more = {COPY: head.astype(np.float16)} | pair(
        "base_model.model.vision_tower.layers.0.self_attn.q_proj", 7
    )
    folders = (
        lora.write_peft(tmp_path / "plain"),
        lora.write_peft(tmp_path / "more", lora.peft_tensors() | more),
    )
    assert len({read_adapter(folder, base).digest for folder in folders}) == 1
    head[300] *= 1.02  # as for a token that was added
    assert COPY in refusal(lora.write_peft(tmp_path / "changed", lora.peft_tensors() | {COPY: head}), base)


def test_the_digest_follows_the_numbers_and_not_the_format(base, lora, tmp_path):
    nudged = lora.peft_tensors()
    nudged[f"{QUERY}.lora_A.weight"] = nudged[f"{QUERY}.lora_A.weight"] + np.eye(4, 64, 60, np.float32) / 1e6
    folders = [lora.write_peft(tmp_path / "peft"), lora.write_mlx(tmp_path / "mlx")]
    folders += [
        lora.write_peft(tmp_path / "alpha", lora_alpha=9),
        lora.write_peft(tmp_path / "nudged", nudged),
    ]
    peft, mlx, *others = (read_adapter(folder, base).digest for folder in folders)
    assert peft == mlx
    assert len({peft, *others}) == 3


def test_a_file_that_is_cut_short_saved_again_or_pickled_is_refused(base, lora, tmp_path):
    file = lora.write_peft(tmp_path) / "adapter_model.safetensors"
    adapter = read_adapter(tmp_path, base)
    os.truncate(file, file.stat().st_size - 1)
    with pytest.raises(LoadError, match="changed while it was being read"):
        adapter.factors(adapter.updates["head"])
    assert "is truncated" in refusal(tmp_path, base)
    file.rename(file.with_suffix(".bin"))
    assert "a pickle" in refusal(tmp_path, base)


_NAMES = (
    "r lora_alpha use_rslora rank_pattern alpha_pattern target_modules exclude_modules layers_to_transform"
)
_NAMES += " layers_pattern init_lora_weights bias lora_parameters fine_tune_type rank scale"
_WORDS = st.sampled_from([*_NAMES.split(), "q_proj", "(", "(?P<layer>.)", "a{99999999999}"]) | st.text(
    max_size=4
)
_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.just(10**400) | st.floats() | _WORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(_WORDS, inner, max_size=2),
    max_leaves=3,
)


@settings(max_examples=200, deadline=None)
@given(st.dictionaries(st.sampled_from(_NAMES.split()), _VALUES, max_size=2), st.booleans())
def test_any_config_gives_a_rank_and_a_finite_scale_or_a_reason(written, is_peft):
    written = ({"peft_type": "LORA"} if is_peft else {"lora_parameters": {"rank": 1, "scale": 1}}) | written
    try:
        rank, scale = read_config(written, []).rank_and_scale("model.layers.0.self_attn.q_proj")
    except Unsupported:
        return
    assert rank > 0
    assert np.isfinite(scale)
