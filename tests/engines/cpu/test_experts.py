"""Mixtures of experts. `test_families.py` compares their published layouts with transformers."""

import re
import tracemalloc

import numpy as np
import pytest
from mlx_lm import convert
from numpy.testing import assert_allclose, assert_array_equal

from exo_jupyter.conformance.checkpoints import write_tokenizer
from exo_jupyter.conformance.recorder import Recorder
from exo_jupyter.engines.base import Segment, TensorShare
from exo_jupyter.engines.checkpoint.folder import Checkpoint
from exo_jupyter.engines.checkpoint.tensor_names import ROUTER
from exo_jupyter.protocol.errors import LoadError
from exo_jupyter.protocol.model_spec import Portion
from exo_jupyter.rank.distributed.collectives import Collectives
from exo_jupyter.rank.runtime.vitals import Vitals
from tests.engines.cpu import driver, tiny
from tests.engines.cpu.test_quantised import TOKENS, TOLERANCE, converted, plain, stock_logits
from tests.engines.cpu.tiny import decline_reason
from tests.engines.mlx.conftest import _no_kernel_compiler  # noqa: F401
from tests.rank.distributed.tensor_parallel.tour import Case
from tests.support.engines import surveyed
from tests.support.memory_transport import MemoryTransport
from tests.support.ranks import in_threads

_PACKABLE = {"hidden_size": 64, "head_dim": 16, "intermediate_size": 128, "num_key_value_heads": 4}


def facts_of(folder, bits=None):
    return surveyed(folder, bits=bits)


def as_transformers_holds_them(tensors):
    """What it saves with `save_original_format=False`."""
    renames = {
        r"input_linear\.weight": "experts.gate_up_proj",
        r"output_linear\.weight": "experts.down_proj",
        r"router\.layer": "router",
        r"block_sparse_moe\.gate": "mlp.gate",
    }
    held, stacks = {}, {}
    for name, (dtype, array) in tensors.items():
        if found := re.fullmatch(r"(.*)\.\w+\.experts\.\d+\.(\w+)\.weight", name):
            matrix = "down_proj" if found[2] in ("down_proj", "w2") else "gate_up_proj"
            stacks.setdefault(f"{found[1]}.mlp.experts.{matrix}", []).append(array)
            continue
        for pattern, replacement in renames.items():
            name = re.sub(pattern, replacement, name)
        held[name] = dtype, array
    for name, arrays in stacks.items():
        rows, depth = arrays[0].shape
        held[name] = "BF16", np.reshape(arrays, (-1, rows * (1 + ("gate_up" in name)), depth))
    return held


@pytest.mark.parametrize("variant", ["qwen3-moe", "mixtral", "granite-moe"])
def test_fused_and_stacked_experts_give_the_same_bits(variant, tmp_path):
    config, tensors = tiny.model(variant)
    published = tiny.write(tmp_path / "published", config, tensors)
    fused = tiny.write(tmp_path / "fused", config, as_transformers_holds_them(tensors))
    write_tokenizer(published)
    convert(str(published), str(tmp_path / "stacked"))
    wanted = driver.logits([driver.load(published)], TOKENS)
    for folder, mark in [(fused, "gate_up_proj"), (tmp_path / "stacked", "switch_mlp")]:
        assert any(mark in name for name in Checkpoint(folder).names)
        assert_array_equal(driver.logits(driver.pipeline(folder, [2]), TOKENS), wanted)


@pytest.mark.parametrize(
    ("variant", "bits", "settings"),
    [
        ("qwen3-moe", 4, {"moe_intermediate_size": 64, "use_sliding_window": False, "sliding_window": None}),
        ("granite-moe", 4, {}),
        ("mixtral", 8, {"intermediate_size": 83, "sliding_window": None}),  # its way down is not quantised
    ],
    ids=["qwen3-moe", "granite-moe", "mixtral"],
)
def test_converted_experts_and_bits_both_give_stock_logits(tmp_path, variant, bits, settings):
    source = plain(tmp_path, variant, **_PACKABLE | settings)
    folder = converted(source, q_bits=bits)
    logits = driver.logits([driver.load(folder)], TOKENS)
    assert_allclose(logits, stock_logits(folder), rtol=0, atol=TOLERANCE)
    split = driver.pipeline(source, [1, 3], threads=3, bits=bits)
    assert_array_equal(driver.logits(split, TOKENS, starts=[1, 3, 20]), logits)
    # The plan knows which matrices stay at 8 bits.
    planned, stored = facts_of(source, bits), facts_of(folder)
    assert [part.nbytes for part in (*planned.layers, planned.head)] == [
        part.nbytes for part in (*stored.layers, stored.head)
    ]


def test_an_experts_three_matrices_may_be_packed_differently(tmp_path):
    packings = {"gate_proj": {"bits": 8, "group_size": 32}, "up_proj": False}
    source = plain(tmp_path, "mixtral", **_PACKABLE, sliding_window=None)
    folder = converted(source, quant_predicate=lambda path, *_: packings.get(path.rpartition(".")[2], True))
    logits = driver.logits([driver.load(folder, threads=2)], TOKENS)
    assert_allclose(logits, stock_logits(folder), rtol=0, atol=TOLERANCE)


@pytest.mark.parametrize(("dtype", "bits"), [("auto", 4), ("bfloat16", None)])
def test_narrow_inputs_stay_close_and_depend_on_no_split(tmp_path, dtype, bits):
    """Every token takes all experts, so that no choice can tip over."""
    source = plain(tmp_path, "mixtral", **_PACKABLE, num_experts_per_tok=3, stored=["F32"])
    narrow = driver.logits([driver.load(source, dtype=dtype, bits=bits)], TOKENS)
    assert_allclose(narrow, driver.logits([driver.load(source, bits=bits)], TOKENS), rtol=0, atol=0.2)
    split = driver.pipeline(source, [2], threads=3, dtype=dtype, bits=bits)
    assert_array_equal(driver.logits(split, TOKENS, starts=[1, 3, 20]), narrow)


@pytest.mark.parametrize("variant", ["mixtral", "granite-moe"])
def test_bfloat16_leaves_the_router_as_it_is(tmp_path, variant):
    """Only the routers are stored in float32."""
    config, tensors = tiny.model(variant)
    exact = {n: each for n, each in tiny.model(variant, stored=["F32"])[1].items() if ROUTER.search(n)}
    assert len(exact) == 4
    folders = [
        tiny.write(tmp_path / str(n), config, each) for n, each in enumerate([tensors, tensors | exact])
    ]
    narrow, wide = (driver.load(folder, dtype="bfloat16").weight_bytes for folder in folders)
    assert wide - narrow == 4 * 2 * 16 * config["hidden_size"]  # a panel in each layer


@pytest.mark.parametrize(
    ("variant", "settings", "width"),
    [("qwen3-moe", {"intermediate_size": 63}, 21), ("granite-moe", {}, 83), ("olmoe", {}, 83)],
    ids=["with wider dense layers", "fused", "olmoe"],
)
def test_a_tensor_split_gives_the_logits_of_the_whole(tmp_path, variant, settings, width):
    portions = [Portion((0, 3), (0, 16), (0, 16)), Portion((3, 6), (16, width), (16, 37))]
    case = Case(str(tiny.write(tmp_path, *tiny.model(variant, **settings))), "cpu", None, 4, portions)

    def columns(transport):
        engine = case.load(TensorShare(portions[transport.rank], Collectives(transport, Vitals())))
        return driver.logits([engine], TOKENS)

    logits = np.hstack(in_threads(columns, MemoryTransport.group(2, "tensor")))
    assert_allclose(logits, driver.logits([case.load()], TOKENS), rtol=0, atol=driver.TOLERANCE)


def test_widths_without_a_common_divisor_have_no_tensor_split(tmp_path):
    folder = tiny.write(tmp_path, *tiny.model("qwen3-moe"))
    split = surveyed(folder, strategy="tensor").engines["cpu"].tensor_split
    assert split.counts == [1]
    assert "common divisor of its MLPs' widths is only 1" in split.reason


def test_a_step_larger_than_the_kept_memory_changes_no_bit(tmp_path):
    engine = driver.load(tiny.write(tmp_path, *tiny.model("olmoe")), threads=2)
    alone = driver.logits([engine])
    for logits in driver.step([engine], [(sequence, 0, tiny.TOKENS) for sequence in range(4)]):
        assert_array_equal(logits, alone)


def test_experts_that_are_not_chosen_are_not_read(tmp_path):
    """With a router of zeros all scores are equal, and the first experts win."""
    config, tensors = tiny.model("mixtral", stored=["F32"])
    for name, (_, array) in tensors.items():
        if name.endswith(".gate.weight"):
            array[:] = 0
        elif ".experts.2." in name:
            array[:] = np.nan
    assert np.isfinite(driver.logits([driver.load(tiny.write(tmp_path, config, tensors))], TOKENS)).all()


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e18])
def test_a_wild_token_is_routed_and_spoils_no_other(tmp_path, value):
    engine = driver.load(tiny.write(tmp_path, *tiny.model("qwen3-moe")), threads=2)
    alone = driver.logits([engine], TOKENS)
    probe = Recorder(frozenset({("attention_output", 0)}), edit=lambda *seen: np.full_like(seen[2], value))
    rows = range(len(TOKENS))
    wild, tame = engine.forward([Segment(1, 0, TOKENS, rows, probe=probe), Segment(2, 0, TOKENS, rows)])
    assert (np.isfinite(wild) == np.isfinite(value)).all()
    assert_array_equal(tame, alone)


def test_mlp_output_is_what_the_experts_add_and_can_be_edited(tmp_path):
    config, tensors = tiny.model("granite-moe", stored=["F32"])
    engine, rows = driver.load(tiny.write(tmp_path / "whole", config, tensors), threads=2), range(len(TOKENS))
    probe = Recorder(frozenset({("mlp_output", 1)}), edit=lambda *seen: 0 * seen[2])
    (edited,) = engine.forward([Segment(0, 0, TOKENS, rows, probe=probe)])
    assert np.abs(edited - driver.logits([engine], TOKENS)).max() > 0.01
    tensors["model.layers.1.block_sparse_moe.output_linear.weight"][1][:] = 0
    silenced = driver.load(tiny.write(tmp_path / "silenced", config, tensors))
    assert_array_equal(edited, driver.logits([silenced], TOKENS))


@pytest.mark.parametrize("variant", ["olmoe", "granite-moe"])
def test_the_plan_counts_only_the_chosen_experts_for_speed(tmp_path, variant):
    config, tensors = tiny.model(variant)
    layer = facts_of(tiny.write(tmp_path, config, tensors)).layers[0]
    experts = config.get("num_experts") or config["num_local_experts"]
    idle = (experts - config["num_experts_per_tok"]) * 3 * config["intermediate_size"] * config["hidden_size"]
    assert layer.nbytes - layer.read_bytes == pytest.approx(2 * idle, abs=2)


def test_the_plan_covers_the_experts_working_rows(tmp_path):
    sizes = {"hidden_size": 192, "intermediate_size": 32, "num_experts_per_tok": 16, "num_hidden_layers": 2}
    folder = tiny.write(tmp_path, *tiny.model("olmoe", num_experts=16, **sizes))
    engine, batch = driver.load(folder, range(2)), [Segment(s, 0, tiny.TOKENS, [0]) for s in range(8)]
    tracemalloc.start()
    try:
        engine.forward(batch)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    # It is off by the padding, which shows in rows this short.
    assert peak == pytest.approx(facts_of(folder).work_bytes * 8 * len(tiny.TOKENS), rel=0.15)


@pytest.mark.parametrize(
    ("variant", "settings", "reason"),
    [
        ("olmoe", {"clip_qkv": 8.0}, "sets clip_qkv to 8.0"),
        ("olmoe", {"hidden_act": "gelu"}, "sets hidden_act to 'gelu'"),
        ("mixtral", {"num_experts_per_tok": 4}, "num_experts_per_tok, 4, is more than its 3 experts"),
        ("mixtral", {"layer_types": ["full_attention", "sliding_attention"] * 2}, "sets layer_types"),
        ("mixtral", {"num_local_experts": 2}, "unfamiliar tensor model.layers.0.block_sparse_moe.experts.2."),
        ("qwen3-moe", {"mlp_only_layers": []}, "unfamiliar tensor model.layers.1.mlp.down_proj"),
    ],
)
def test_what_it_cannot_honour_is_declined_by_name(tmp_path, variant, settings, reason):
    config, tensors = tiny.model(variant)
    assert reason in decline_reason(Checkpoint(tiny.write(tmp_path, config | settings, tensors)), "auto")


def test_a_stack_of_another_shape_is_refused(tmp_path):
    config, tensors = tiny.model("granite-moe")
    name = "model.layers.2.block_sparse_moe.input_linear.weight"
    tensors[name] = "BF16", tensors[name][1].swapaxes(1, 2)
    with pytest.raises(LoadError, match=r"input_linear.* \[5, 60, 166\], but .* \[5, 166, 60\]"):
        driver.load(tiny.write(tmp_path, config, tensors))
