from itertools import combinations, pairwise

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from exo_jupyter import Host, LoadError
from exo_jupyter.cluster.weights.transfer_plan import needed_files
from exo_jupyter.config.load_options import load_options
from exo_jupyter.planning.draft import Draft, require_rewinding
from exo_jupyter.planning.memory_sharing import Tenant, spare_shares, usable_memory
from exo_jupyter.planning.planner import make_plan
from exo_jupyter.planning.slots import HostOffer, RankSlot, arrange, narrowed
from exo_jupyter.protocol.description import Description
from exo_jupyter.protocol.files import File, Manifest
from exo_jupyter.protocol.messages.agent import HostEngine
from exo_jupyter.protocol.model_spec import (
    CacheCost,
    EngineFacts,
    ModelFacts,
    Structure,
    TensorGroup,
    cache_bytes,
)
from tests.support.engines import as_surveyed
from tests.support.macs import ON_A_MAC, ON_LINUX

GB = 10**9
PROCESS, TOKENIZER = 110e6, 130e6


def model(layer_bytes, *, cuts=None, embedding=0, head=0, per_token=0, context=8192, tied=False, **changes):
    count = len(layer_bytes)
    cuts = tuple(range(1, count) if cuts is None else sorted(cuts))
    engine = EngineFacts(((CacheCost(per_token),),) * count)
    facts = ModelFacts(
        description=Description("toy", {}, context=context, tied=tied),
        structure=Structure(count, 100, cuts, "layers 2 to 5 share their keys", plain_cuts=cuts),
        layers=tuple(
            TensorGroup(size, size, (f"model-{n // 2}.safetensors",)) for n, size in enumerate(layer_bytes)
        ),
        embedding=TensorGroup(embedding, 0, ("model-first.safetensors",)),
        head=TensorGroup(head, head, ("model-last.safetensors",)),
        bits=16,
        work_bytes=0,
        engines={"cpu": engine, "mlx": engine},
    )
    return msgspec.structs.replace(facts, **changes)


def options(**given):
    return load_options({"source": "lab/toy"} | given)


def offer(host, usable=0, engines=ON_LINUX, **given):
    return HostOffer(host=host, total_memory=0, usable_memory=int(usable), engines=engines, **given)


def plan(facts, hosts=None, **given):
    """`hosts` maps names to usable memory and speed, in GB and GB/s."""
    hosts = hosts or {"a": (1000, 10)}
    machines = [offer(name, usable * GB) for name, (usable, _) in hosts.items()]
    slots, facts, _ = arrange(options(**given), machines, as_surveyed(facts))
    measured = [
        RankSlot(s.machine, s.engine, s.threads, s.sharers, hosts[s.machine.host][1] * GB) for s in slots
    ]
    return make_plan(facts, measured, options(**given))


def shares(found):
    return [(rank.host, rank.stop - rank.start) for rank in found.ranks]


def test_a_draft_takes_rank_0s_memory_and_needs_models_that_can_rewind():
    facts, small = model([GB] * 8), model([GB] * 2)
    offers = [offer(name, 6 * GB) for name in "ab"]
    slots = arrange(options(ranks=2), offers, as_surveyed(facts)).slots
    assert shares(make_plan(facts, slots, options(ranks=2), Draft("lab/small", as_surveyed(small)))) == [
        ("a", 3),
        ("b", 5),
    ]
    recurrent = model([GB], engines={"mlx": EngineFacts(((CacheCost(fixed=100),),))})
    for pair, subject in (((recurrent, small), "The model"), ((facts, recurrent), "It")):
        with pytest.raises(LoadError, match=f"^{subject} has recurrent layers"):
            require_rewinding(*pair)


def every_placement(facts, hosts, ranks):
    """By brute force: for each, its hosts with the bytes that they need and read."""
    count = len(facts.layers)
    for size in [ranks] if ranks else range(1, len(hosts) + 1):
        for names in combinations(hosts, size):
            for cuts in combinations(facts.structure.cuts, size - 1):
                placement = []
                for name, (start, stop) in zip(names, pairwise([0, *cuts, count]), strict=True):
                    read = sum(part.nbytes for part in facts.layers[start:stop]) + facts.head.nbytes * (
                        stop == count
                    )
                    placement.append(
                        (name, read + PROCESS + (facts.embedding.nbytes + TOKENIZER) * (start == 0), read)
                    )
                yield placement


@given(
    st.lists(st.integers(1, 4), min_size=2, max_size=7),
    st.lists(st.tuples(st.integers(1, 14), st.sampled_from([5, 20, 400])), min_size=1, max_size=4),
    st.data(),
)
def test_a_plan_fits_whenever_any_placement_does_and_is_nearly_the_fastest(layers, machines, data):
    cuts = data.draw(st.sets(st.integers(1, len(layers) - 1)))
    ends = {name: data.draw(st.integers(0, 3)) * GB for name in ("embedding", "head")}
    facts = model([size * GB for size in layers], cuts=cuts, **ends)
    hosts = dict(zip("abcd", machines, strict=False))
    ranks = data.draw(st.none() | st.integers(1, min(len(hosts), len(cuts) + 1)))

    found = plan(facts, hosts, ranks=ranks)

    assert [layer for rank in found.ranks for layer in range(rank.start, rank.stop)] == list(
        range(len(layers))
    )
    assert all(rank.start < rank.stop and rank.start in {0, *cuts} for rank in found.ranks)
    assert len(found.ranks) == (ranks or len(found.ranks))
    fitting = [
        placement
        for placement in every_placement(facts, hosts, ranks)
        if all(needed <= hosts[name][0] * GB for name, needed, _ in placement)
    ]
    assert bool(fitting) == (not found.problem)
    if fitting:
        assert all(rank.memory <= hosts[rank.host][0] * GB for rank in found.ranks)
    if fitting and ranks is None:
        best = min(sum(read / (hosts[name][1] * GB) + 0.0007 for name, _, read in each) for each in fitting)
        assert best * 0.999 <= 1 / found.tokens_per_second <= best * 1.101


@given(st.floats(4.3, 20), st.integers(1, 3), st.sampled_from([1000, 8192, 100_000]))
def test_the_context_is_the_longest_that_fits_and_the_budget_holds_it(usable, ranks, longest):
    facts = model([GB] * 4, per_token=100_000, context=longest)
    found = plan(facts, {"a": (usable, 10)}, ranks=ranks)
    context, used = found.limits.context, sum(rank.memory for rank in found.ranks)
    if not found.problem:
        assert used <= usable * GB
        floor = min(longest, 8192)
        assert context >= floor or used + 4 * 100_000 * 256 > usable * GB
        if context > floor:  # beyond that, it takes at most half of what was left
            assert 4 * 100_000 * (context - floor) <= usable * GB - used + ranks
        assert all(cache_bytes(each.costs, context, 512) <= each.room for each in found.limits.budgets)
        caches = sum(rank.cache_bytes for rank in found.ranks)
        assert used - caches + sum(found.rooms(found.spare)) <= usable * GB


@pytest.mark.parametrize(("layers", "ranks"), [(7, 2), (10, 3), (9, 4), (61, 16), (5, 5)])
def test_equal_layers_are_shared_within_one(layers, ranks):
    counts = [count for _, count in shares(plan(model([GB] * layers), ranks=ranks))]
    assert max(counts) - min(counts) <= 1


def test_the_last_rank_gives_up_layers_for_its_head_and_the_first_none_for_its_embedding():
    assert shares(plan(model([GB] * 30, embedding=6 * GB), ranks=2)) == [("a", 15), ("a", 15)]
    assert shares(plan(model([GB] * 30, embedding=6 * GB, head=6 * GB), ranks=2)) == [("a", 17), ("a", 13)]


def test_an_engine_that_widens_the_weights_gets_fewer_layers():
    facts = model([GB] * 12)
    facts.engines["mlx"] = msgspec.structs.replace(facts.engines["mlx"], weight_scale=2)
    assert shares(plan(facts, engine=["cpu", "mlx"])) == [("a", 8), ("a", 4)]


def test_a_host_that_would_only_slow_things_is_left_out_unless_asked_for():
    facts, hosts = model([GB] * 12), {"slow": (100, 10), "fast": (100, 30), "tiny": (0.5, 900)}
    assert shares(plan(facts, hosts)) == [("fast", 12)]
    assert shares(plan(facts, hosts, ranks=2)) == [("slow", 3), ("fast", 9)]


def test_layers_move_away_from_a_host_that_is_short():
    facts, hosts = model([GB] * 26), {"small": (12, 10), "large": (40, 10)}
    assert shares(plan(facts, hosts, ranks=2)) == [("small", 11), ("large", 15)]


def test_a_refusal_names_the_host_the_shortfall_and_what_would_fit():
    facts = model([GB] * 12 + [int(GB - PROCESS - TOKENIZER)] + [GB] * 13)
    problem = plan(facts, {"small": (12, 10), "large": (40, 10)}, split=[13, 13]).problem
    assert "1.0 GB short" in problem
    assert "small needs 13.0 GB and has 12.0 GB usable" in problem
    assert "a checkpoint quantised to 8 bits, or leaving ranks and split to the plan" in problem

    facts = msgspec.structs.replace(model([GB] * 4), quantisable=True)
    assert "What would fit: bits=4" in plan(facts, {"a": (1.6, 10)}).problem

    facts, hosts = model([GB] * 4, per_token=250_000), {"a": (4.76, 10)}
    assert "What would fit: context=512" in plan(facts, hosts, context=4096).problem
    assert plan(facts, hosts).limits.context == 512
    assert "Free some memory, or add a host" in plan(model([GB] * 4, bits=3.5), {"a": (1, 10)}).problem


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"ranks": 7}, "6 layers, too few for 7 ranks.*at most 3"),
        ({"ranks": 4}, "share their keys. Use at most 3"),
        ({"split": [2, 2]}, "covers 4 layers, but the model has 6"),
        ({"split": [3, 3]}, "at layer 3.*share their keys. A rank can start at layer 1, 2"),
        ({"context": 9000}, "9,000 is more than the 8,192"),
    ],
)
def test_what_cannot_be_right_is_refused(given, message):
    with pytest.raises(LoadError, match=message):
        plan(model([1] * 6, cuts=[1, 2]), **given)


def test_rank_slots_follow_slots_and_each_hosts_hardware():
    machines = [
        offer("mac", cores=8, engines=ON_LINUX | {"mlx": HostEngine(gpu="CUDA")}),
        offer("box", cores=12, slots=3),
    ]

    def slots(facts, **given):
        return [
            (slot.machine.host, slot.engine, slot.threads)
            for slot in arrange(options(**given), machines, as_surveyed(facts)).slots
        ]

    facts = model([1] * 8)
    assert slots(facts, ranks=4) == [("mac", "mlx", 8), *[("box", "cpu", 4)] * 3]
    assert slots(facts, split=[8]) == [("mac", "mlx", 8)]
    wrong_on_mlx = model([1] * 8, declined={"mlx": "It passes over hidden_act."})
    assert slots(wrong_on_mlx) == [("mac", "cpu", 8), ("box", "cpu", 12)]
    with pytest.raises(LoadError, match=r"passes over hidden_act.*engine='cpu'"):
        slots(wrong_on_mlx, engine=["mlx", "cpu"])
    machines[0] = offer("mac", engines=ON_A_MAC)
    with pytest.raises(LoadError, match="passes over hidden_act"):
        slots(wrong_on_mlx)


def test_only_a_gpu_widens_weights_for_float32_and_the_plan_says_so():
    facts = model([GB] * 4)
    facts.engines["mlx"] = msgspec.structs.replace(facts.engines["mlx"], gpu_weight_scale=2)
    given = options(engine="mlx", dtype="float32")
    for gpu, weights in [(False, 4 * GB), (True, 8 * GB)]:
        slots, _, note = arrange(
            given, [offer("a", 100 * GB, ON_A_MAC if gpu else ON_LINUX)], as_surveyed(facts)
        )
        assert make_plan(facts, slots, given).ranks[0].weight_bytes == weights
        assert ("weights in float32" in note) == gpu


def test_loaded_models_keep_their_memory_and_a_replaced_one_gives_it_back():
    tenants = [
        Tenant("other", "a", 5 * GB, 3 * GB),
        Tenant("mine", "a", 9 * GB, GB),
        Tenant("other", "b", GB, 0),
    ]
    assert usable_memory(Host("a"), 10 * GB, tenants, "mine") == 9 * GB
    assert usable_memory(Host("a", memory="12GB"), 10 * GB, tenants, "mine") == 7 * GB


def test_models_share_what_the_last_plan_left():
    tenants = [
        Tenant("old", "a", 0, 0, 9 * GB),
        Tenant("old", "b", 0, 0, GB),
        *[Tenant("new", "a", 0, 0, 4 * GB)] * 2,
    ]
    assert spare_shares(tenants) == {"a": 2 * GB, "b": GB}


def test_a_host_needs_only_the_files_of_its_layers():
    facts = model([GB] * 6)
    names = ["config.json", *(f"model-{part}.safetensors" for part in ("first", 0, 1, 2, "last", "unused"))]
    manifest = Manifest("lab/toy", "abc", "", tuple(File(name, 1) for name in names))
    needs = needed_files(manifest, facts, plan(facts, {"a": (9, 1), "b": (9, 1)}, split=[3, 3]).ranks)
    assert needs == {"a": {names[0], *names[1:4]}, "b": {names[0], *names[3:6]}}


def test_a_lost_hosts_ranks_move_or_are_dropped():
    facts, hosts = model([GB] * 6), dict.fromkeys("abc", (9, 1))
    first = plan(facts, hosts, split=[2, 2, 2]).ranks
    given = options(split=[2, 2, 2], engine=["cpu", "cpu", "mlx"])
    fewer = narrowed(given, first, [offer("a"), offer("c")])
    assert (fewer.ranks, fewer.split, fewer.engine) == (2, None, ("cpu", "mlx"))
    first = plan(facts, hosts, split=[3, 3]).ranks
    assert narrowed(options(ranks=2), first, [offer("a"), offer("c")]).ranks == 2
    assert narrowed(options(split=[3, 3]), first, [offer("a"), offer("b")]).split == (3, 3)


@pytest.mark.parametrize(("spare", "engines"), [(ON_LINUX, ("mlx", "cpu")), (ON_A_MAC, ("mlx", "auto"))])
def test_a_rank_that_moves_keeps_its_engine_if_its_new_host_has_it(spare, engines):
    given = {"engine": ["cpu", "mlx"]}
    first = plan(model([GB] * 6), dict.fromkeys("abc", (9, 1)), **given).ranks
    assert narrowed(options(**given), first, [offer("b"), offer("c", engines=spare)]).engine == engines
