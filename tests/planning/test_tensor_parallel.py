"""Which tensor splits exist, and how the plan sizes the slices."""

from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

import exo_jupyter as exo
from exo_jupyter.commands.flags import LOAD, Syntax
from exo_jupyter.engines.shard_constraints import dense_split
from exo_jupyter.planning.slots import arrange, narrowed
from tests.cluster.weights.test_fetch import hub  # noqa: F401 - a fixture
from tests.engines.cpu import tiny
from tests.engines.mlx.architectures import write_checkpoint
from tests.planning.test_planner import GB, model, offer, options, plan
from tests.support.engines import as_surveyed, surveyed
from tests.support.hub import REPOSITORY
from tests.support.macs import ON_A_MAC


def dense(kv_heads=3, group=1, mlp=1536, all_reduces=2):
    """Ten layers of 1 GB, shaped like SmolLM2-135M's."""
    sizes = {
        "heads": 3 * kv_heads,
        "kv_heads": kv_heads,
        "head_dim": 64,
        "mlps": [mlp],
        "mlp_weights": 3 * mlp,
    }
    tensor_split = dense_split(**sizes, output_group=group, down_group=group, all_reduces=all_reduces)
    facts = model([GB] * 10, head=GB, per_token=3000)
    return replace(
        facts,
        engines={name: replace(each, tensor_split=tensor_split) for name, each in facts.engines.items()},
    )


def split(facts, hosts=None, **given):
    return plan(facts, hosts, strategy="tensor", **given)


def widths(found, part):
    return [len(range(*getattr(rank.portion, part))) for rank in found.ranks]


@given(
    st.integers(1, 8).map(lambda pairs: 2 * pairs),
    st.sampled_from([1, 64, 128]),
    st.lists(st.tuples(st.floats(1, 20), st.floats(1, 20)), min_size=2, max_size=4),
)
def test_slices_cover_the_model_in_whole_groups(kv_heads, group, machines):
    facts, hosts = dense(kv_heads, group), dict(zip("abcd", machines, strict=False))
    if len(hosts) > (kv_heads // 2 if group == 128 else kv_heads):
        with pytest.raises(exo.LoadError, match=f"no tensor split over {len(hosts)} ranks"):
            split(facts, hosts, ranks=len(hosts))
        return
    found = split(facts, hosts, ranks=len(hosts))
    for part, whole in [("heads", 3 * kv_heads), ("mlp", 1536), ("vocabulary", 100)]:
        spans = [getattr(rank.portion, part) for rank in found.ranks]
        assert spans == list(pairwise([0, *(stop for _, stop in spans[:-1]), whole]))
        assert min(widths(found, part)) > 0
    assert all(heads % 3 == 0 and heads * 64 % group == 0 for heads in widths(found, "heads"))
    assert all(width % group == 0 for width in widths(found, "mlp"))
    assert sum(rank.weight_bytes for rank in found.ranks) == pytest.approx(11 * GB)


def test_the_mlp_follows_speed_unless_it_must_make_up_for_the_heads():
    roomy = split(dense(), {"a": (50, 10), "b": (50, 10)}, ranks=2)
    assert (widths(roomy, "heads"), widths(roomy, "mlp")) == ([6, 3], [768, 768])
    assert [budget.costs[0].per_token for budget in roomy.limits.budgets] == [2000, 1000]
    assert 1.7 < roomy.tokens_per_second / plan(dense()).tokens_per_second < 1.9
    assert widths(split(dense(), {"a": (50, 10), "b": (50, 30)}, ranks=2), "mlp") == [384, 1152]
    tight = split(dense(), {"a": (5.96, 10), "b": (5.96, 10)}, ranks=2, context=8192)
    assert not tight.problem
    assert dict(zip(widths(tight, "heads"), widths(tight, "mlp"), strict=True))[6] < 700


def test_norms_across_heads_cost_a_third_all_reduce(tmp_path):
    def seconds(variant):
        folder = tiny.write(tmp_path / variant, *tiny.model(variant))
        found = surveyed(folder, strategy="tensor").engines["cpu"]
        facts = dense(all_reduces=found.tensor_split.all_reduces)
        return 1 / split(facts, {"a": (50, 10), "b": (50, 10)}, ranks=2).tokens_per_second

    assert seconds("olmo2") > seconds("granite")


def test_hosts_are_used_while_they_help():
    hosts = {"a": (50, 10), "b": (50, 0.1), "c": (50, 10)}
    assert [rank.host for rank in split(dense(), hosts).ranks] == ["a", "c"]
    assert [rank.portion for rank in split(dense()).ranks] == [None]
    assert "short of memory" in split(dense(), {"a": (4, 10), "b": (4, 10)}).problem


def test_survivors_are_planned_afresh():
    first = split(dense(), dict.fromkeys("abc", (50, 10)), ranks=3)
    assert narrowed(options(strategy="tensor", ranks=3), first.ranks, [offer("a"), offer("c")]) == options(
        strategy="tensor"
    )
    alone = options(strategy="tensor", ranks=1)  # its model may have no split at all
    assert narrowed(alone, first.ranks[:1], [offer("b"), offer("c")]) == alone


def test_one_host_that_needs_mlx_decides_for_all():
    machines = [offer("linux", GB), offer("mac", GB, ON_A_MAC)]
    slots, _, note = arrange(options(strategy="tensor"), machines, as_surveyed(dense()))
    assert [slot.engine for slot in slots] == ["mlx", "mlx"]
    assert "one engine" in note


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"strategy": "data"}, "strategy.*pipeline.*tensor"),
        ({"strategy": "tensor", "split": [2, 2]}, "Leave out split"),
        ({"strategy": "tensor", "engine": ["cpu", "mlx"]}, "the same engine"),
    ],
)
def test_options_that_make_no_sense_are_refused(given, message):
    with pytest.raises(exo.LoadError, match=message):
        options(**given)


def test_the_flag_reaches_a_plan(tiny_folder):
    given = Syntax("plan", "", "", LOAD).parse(["--strategy", "tensor", "--ranks", "2"])
    found = exo.plan(tiny_folder, **given)
    assert [(rank.layers, rank.heads) for rank in found.ranks] == [
        (range(4), range(2)),
        (range(4), range(2, 4)),
    ]
    assert "tensor split" in str(found)


@pytest.mark.parametrize(
    ("name", "sizes", "bits", "message"),
    [
        (
            "deepseek_v3",
            {"num_attention_heads": 8},
            None,
            "equal part of its 8 heads.*Use 1, 2, 4 or 8 ranks",
        ),
        (
            "deepseek_v3",
            {"num_attention_heads": 8, "moe_intermediate_size": 128, "intermediate_size": 128},
            4,
            "groups. Use 1 or 2 ranks",
        ),
        ("qwen3_moe", {"num_attention_heads": 6, "num_key_value_heads": 2}, None, "Use 1 or 2 ranks"),
        ("mamba", {}, None, "no code to divide its layers. Use 1 rank, or strategy='pipeline'"),
    ],
)
def test_a_refusal_lists_the_counts_that_work(tmp_path, name, sizes, bits, message):
    folder = write_checkpoint(name, tmp_path, **sizes)
    facts = surveyed(folder, every=True, bits=bits, strategy="tensor")
    with pytest.raises(exo.LoadError, match=message):
        split(facts, ranks=3)


def test_a_refusal_comes_before_the_download(hub):  # noqa: F811
    with pytest.raises(exo.LoadError, match=r"over 3 ranks: .* and the model has 2\. Use 1 or 2 ranks"):
        exo.load(REPOSITORY, strategy="tensor", ranks=3)
    assert hub.sent["model.safetensors"] < len(hub.files["model.safetensors"]) / 10
