"""Each family as the planner slices it, over real MPI, against the unsplit model and a whole engine."""

from pathlib import Path

import mlx.core as mx
import msgspec
import numpy as np
import pytest
from mlx_lm.utils import load_model, quantize_model, save_config, save_model

from exo_jupyter.config.load_options import load_options
from exo_jupyter.conformance.low_rank import LowRank
from exo_jupyter.engines.checkpoint.folder import Checkpoint
from exo_jupyter.engines.checkpoint.stored_tensor import stored_shape
from exo_jupyter.planning.planner import make_plan
from exo_jupyter.planning.slots import arrange
from tests.engines.cpu import tiny
from tests.engines.mlx.architectures import write_checkpoint
from tests.engines.mlx.pipeline import whole_logits
from tests.planning.test_planner import offer
from tests.rank.distributed.tensor_parallel.tour import TOKENS, Case, adapted_tour, tour
from tests.support.engines import HAS_CPU, as_surveyed, surveyed
from tests.support.ranks import under_mpirun

ODD = {"num_attention_heads": 6, "num_key_value_heads": 3}
EVEN = {"num_attention_heads": 4, "num_key_value_heads": 2, "num_attention_groups": 2, "index_n_heads": 2}
BIASED = ODD | {"attention_bias": True, "mlp_bias": True}
# Two heads are one quantisation group, and the MLP has five.
PACKED = BIASED | {"hidden_size": 64, "head_dim": 32, "intermediate_size": 320}
WIDE = {"hidden_size": 192, "intermediate_size": 768, "stored": ["F32"]}  # as mlx-lm's code needs them
NEOX = WIDE | {"rotary_pct": 0.25}
PHI3 = WIDE | ODD | {"rope_scaling": None, "partial_rotary_factor": 0.5}
EXPERTS = EVEN | {"hidden_size": 64, "head_dim": 32, "moe_intermediate_size": 128}
PACKED_EXPERTS = {"num_attention_heads": 4, "hidden_size": 128, "intermediate_size": 192, "stored": ["F32"]}
TWO_WIDTHS = {
    "intermediate_size": 144,
    "moe_intermediate_size": 96,
    "num_experts": 4,
}  # dense, and an expert's


def random(name, **sizes):
    return lambda folder: write_checkpoint(name, folder, **sizes)


def stored(variant, **sizes):
    return lambda folder: tiny.write(folder, *tiny.model(variant, **sizes))


def packed(write, bits):
    def converted(folder):
        model, config = quantize_model(*load_model(write(folder / "source")), 64, bits)
        save_model(folder, model)
        save_config(config, folder / "config.json")

    return converted


DENSE = ["llama+sliding", "llama+tied", "qwen2", "qwen3", "smollm3", "ministral3", "gemma2", "gemma3"]
SHARDED = ["deepseek_v2", "deepseek_v3", "deepseek_v32", "deepseek_v41", "exaone_moe", "glm4_moe", "gpt_oss"]
SHARDED += [
    "glm4_moe_lite",
    "iquestloopcoder",
    "kimi_k25",
    "kimi_k3",
    "longcat_flash",
    "minimax",
]
SHARDED += ["longcat_flash_ngram", "minimax_m3_vl", "qwen3_5_moe", "qwen3_moe", "step3p5"]
# name: (ranks, engine, how it is written, bits to quantise to while loading)
CASES = {
    **{name: (2, "mlx", random(name, **ODD, hidden_size=48), None) for name in DENSE},
    **{name: (2, "mlx", random(name, **EVEN), None) for name in SHARDED},
    "mistral4": (2, "mlx", random("mistral4", **EVEN | {"num_key_value_heads": 4}), None),
    "qwen3_5 with shared keys": (2, "mlx", random("qwen3_5"), None),
    "llama with biases": (2, "mlx", random("llama", **BIASED), None),
    "llama in 4 bits": (2, "mlx", packed(random("llama", **PACKED), 4), None),
    "llama to 8 bits": (2, "mlx", random("llama+tied", **PACKED), 8),
    "qwen3_moe in 4 bits": (2, "mlx", packed(random("qwen3_moe", **EXPERTS), 4), None),
}
if HAS_CPU:
    CASES |= {
        "cpu llama in 4 bits": (2, "cpu", packed(stored("float32", **PACKED), 4), None),
        "cpu llama in 8 bits": (3, "cpu", packed(stored("float32", **PACKED), 8), None),
        "cpu llama to 4 bits": (2, "cpu", stored("tied", **PACKED), 4),
        "cpu llama with biases": (3, "cpu", stored("mixed", **ODD), None),
        "cpu qwen3": (2, "cpu", stored("qwen3-window", **ODD), None),
        "cpu qwen3_moe": (3, "cpu", stored("qwen3-moe", **ODD, **TWO_WIDTHS), None),
        "cpu olmoe": (2, "cpu", stored("olmoe", **ODD), None),
        "cpu granitemoe to 4 bits": (2, "cpu", stored("granite-moe", **PACKED_EXPERTS), 4),
        "cpu mixtral in 8 bits": (2, "cpu", packed(stored("mixtral", **PACKED_EXPERTS), 8), None),
        "cpu gpt2": (3, "cpu", stored("gpt2", n_head=5), None),
        "cpu gpt2 to 8 bits": (2, "cpu", stored("gpt2-wide"), 8),
        "cpu gpt2 in 4 bits": (2, "cpu", packed(stored("gpt2-wide", stored=["F32"]), 4), None),
        **{f"cpu {name}": (2, "cpu", stored(name, **ODD), None) for name in ("gemma2", "granite", "olmo2")},
        "cpu gemma3 to 8 bits": (3, "cpu", stored("gemma3", **WIDE | ODD, head_dim=32), 8),
        "cpu neox": (3, "cpu", stored("neox"), None),
        "cpu neox in 4 bits": (2, "cpu", packed(stored("neox", **NEOX), 4), None),
        "cpu olmo2 on three": (3, "cpu", stored("olmo2", **ODD), None),
        "cpu phi3": (3, "cpu", stored("phi3", **ODD), None),
        "cpu phi3 in 4 bits": (2, "cpu", packed(stored("phi3", **PHI3), 4), None),
    }

ADAPTED = r"""(?x) ^(?!.*\.(experts|switch_mlp|indexer)\.) .*
    (\.(q|k|v|o|gate|up|down|qkv|gate_up|q_b|out|c)_proj | in_proj_(qkv|z) | c_attn | c_fc | query_key_value
    | \.dense\w* | lm_head | embed_(tokens|in|out) | wte)$"""

pytestmark = pytest.mark.slow


def write_adapter(folder):
    base = Checkpoint(folder)
    shapes = {name: stored_shape(base, name) for name in base.names}
    if "h.0.attn.c_attn.weight" in shapes:  # GPT-2 as it is published
        shapes = {name: shape[::-1] if name.startswith("h.") else shape for name, shape in shapes.items()}
    LowRank.seeded(shapes, 0, modules=ADAPTED).write_mlx(folder / "adapter")


def planned(folder, ranks, engine, bits):
    options = load_options({"source": folder, "ranks": ranks, "engine": engine, "strategy": "tensor"})
    facts = surveyed(folder, "float32", every=engine == "mlx", bits=bits, strategy="tensor")
    slots = arrange(options, [offer("localhost", 10**10)], as_surveyed(facts)).slots
    plan = make_plan(facts, slots, options)
    case = Case(str(folder), engine, bits, len(facts.layers), [rank.portion for rank in plan.ranks])
    return case, plan.ranks[0].weight_bytes


@pytest.fixture(scope="module")
def toured(request, tmp_path_factory):
    """One launch for each number of ranks, with the cases that were selected."""
    mx.disable_compile()  # on a CPU, MLX runs a C++ compiler for each fused function
    root, cases = tmp_path_factory.mktemp("tour"), {}
    for name in (item.callspec.id for item in request.session.items if item.module is request.module):
        ranks, engine, write, bits = CASES[name]
        write(root / name)
        write_adapter(root / name)
        cases[name] = planned(root / name, ranks, engine, bits)
    for ranks in {len(case.portions) for case, _ in cases.values()}:
        listed = root / f"{ranks}.json"
        listed.write_bytes(
            msgspec.json.encode([case for case, _ in cases.values() if len(case.portions) == ranks])
        )
        under_mpirun(
            ranks,
            "tests.rank.distributed.tensor_parallel.tour",
            listed,
            variables={"MLX_DISABLE_COMPILE": "1"},
        )
    yield cases
    mx.enable_compile()


@pytest.mark.parametrize("name", CASES)
@pytest.mark.exhaustive
def test_slices_together_equal_the_whole(toured, name):
    case, planned_bytes = toured[name]
    whole, seen = case.load(), dict(np.load(Path(case.folder, "seen.npz")))
    whole_bytes = case.adapt(whole)
    expected = tour(whole, case.n_layers) | adapted_tour(whole, case.n_layers)
    # The cpu engine rounds the inputs of quantised matrices to 16 bits.
    tolerance = 1e-3 if case.engine == "cpu" and "bits" in name else 2e-5

    def assert_close(key, wanted):
        bound = tolerance * np.abs(wanted[np.isfinite(wanted)]).max(initial=1e-3)
        np.testing.assert_allclose(seen[key], wanted, rtol=0, atol=bound, strict=True, err_msg=key)

    held = seen.pop("weight_bytes")
    assert held < 0.85 * whole_bytes
    if case.engine == "cpu":  # it pads each matrix, which shows most in the narrow, unquantised ones
        assert 1 <= held / planned_bytes <= (1.1 if "bits" in name else 1.25)
    else:
        assert held == pytest.approx(planned_bytes, rel=0.1)
    assert seen.keys() == expected.keys()
    assert bytes(seen["facts"]) == bytes(expected["facts"])
    for key in expected:
        assert_close(key, expected[key])
    if case.engine == "mlx" and not case.bits:
        assert_close("logits", whole_logits(Path(case.folder), [(TOKENS, range(len(TOKENS)))]))
