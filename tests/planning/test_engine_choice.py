"""Which engine each rank gets, and which engines have to be surveyed for that."""

import pytest
from msgspec.structs import replace

from exo_jupyter.planning.draft import draft_choice
from exo_jupyter.planning.planner import make_plan
from exo_jupyter.planning.slots import RankSlot, arrange, engine_choice
from exo_jupyter.protocol.errors import LoadError
from exo_jupyter.protocol.messages.agent import HostEngine
from exo_jupyter.protocol.surveys import Surveyed
from tests.planning.test_planner import GB, model, offer, options
from tests.support.macs import ON_A_MAC, ON_LINUX

EXTRAS = {"torch": HostEngine(), "tinygrad": HostEngine()}
LINUX, MAC = ON_LINUX | EXTRAS, ON_A_MAC | EXTRAS | {"torch": HostEngine(gpu="MPS")}
TORCH_ON_CUDA = LINUX | {"torch": HostEngine(gpu="CUDA")}
BOTH_ON_CUDA = TORCH_ON_CUDA | {"mlx": HostEngine(gpu="CUDA")}
NO_TORCH = LINUX | {"torch": HostEngine(lack="torch is not installed", remedy="Run setup.")}
FACTS = model([1] * 6)


def arranged(hosts, declining=(), structures=None, has_adapters=False, **given):
    """The arrangement, and the engines that were asked on the way. `structures` changes some engines'."""
    machines = [offer(name, GB, engines) for name, engines in zip("ab", hosts, strict=False)]
    choice, found, asked = (
        engine_choice(options(**given), machines, has_adapters=has_adapters),
        Surveyed(),
        [],
    )
    while orders := choice.orders(found):
        asked.append(name := orders[0][0])
        structure = replace(FACTS.structure, **(structures or {}).get(name, {}))
        own = replace(FACTS, structure=structure, engines={name: FACTS.engines["cpu"]})
        found |= Surveyed(declined={name: f"{name} says no"}) if name in declining else Surveyed({name: own})
    return arrange(options(**given), machines, found, choice), asked


def engines(*arguments, **given):
    return [slot.engine for slot in arranged(*arguments, **given)[0].slots]


@pytest.mark.parametrize(
    ("host", "order"),
    [
        (LINUX, ["cpu", "torch", "mlx"]),
        (ON_LINUX, ["cpu", "mlx"]),
        (MAC, ["mlx", "torch"]),
        (TORCH_ON_CUDA, ["cpu", "torch", "mlx"]),
        (BOTH_ON_CUDA, ["mlx", "torch", "cpu"]),
    ],
)
def test_auto_takes_the_first_engine_that_accepts_and_asks_no_further(host, order):
    for count, name in enumerate(order):
        (slots, _, note), asked = arranged([host], order[:count])
        assert (slots[0].engine, asked) == (name, order[: count + 1])
        assert [f"{each} says no." in note for each in order] == [n < count for n in range(len(order))]
    with pytest.raises(LoadError, match="\n".join(f"{name}: {name} says no." for name in order) + "$"):
        arranged([host], order)


@pytest.mark.parametrize(
    ("given", "reason"),
    [({"bits": 4}, "bits=4"), ({"strategy": "tensor"}, "tensor"), ({"has_adapters": True}, "no adapters")],
)
def test_an_option_that_torch_lacks_rules_it_out_unasked(given, reason):
    (slots, _, note), asked = arranged([LINUX], ["cpu"], **given)
    assert (slots[0].engine, asked, reason in note) == ("mlx", ["cpu", "mlx"], True)
    with pytest.raises(LoadError, match=f"The torch engine cannot .*{reason}.*engine='cpu', which runs it"):
        arranged([LINUX], engine="torch", **given)


def test_the_plan_names_a_gpu_that_another_engine_would_use():
    assert "engine='torch' would use the CUDA GPU of a" in arranged([TORCH_ON_CUDA])[0].note
    for host, given in [(TORCH_ON_CUDA, {"bits": 4}), (TORCH_ON_CUDA, {"engine": "cpu"}), (MAC, {})]:
        assert arranged([host], **given)[0].note == ""


def test_the_plan_has_no_traceback_of_an_engine_that_was_passed_over():
    crash = "its survey failed.\n  Traceback:\n    import torch\n  ImportError: libcudnn"
    found = Surveyed({"mlx": FACTS}, {"cpu": "", "torch": crash})
    note = arrange(options(), [offer("a", GB, LINUX)], found).note
    assert note == "The torch engine declined this model: its survey failed. ImportError: libcudnn."


def test_a_rank_is_given_no_more_threads_than_its_engine_uses():
    slots = arranged([LINUX], engine=["tinygrad", "cpu"], threads=4)[0].slots
    assert [slot.threads for slot in slots] == [1, 4]


def test_hosts_may_have_different_engines():
    assert engines([LINUX, NO_TORCH], ["cpu"]) == ["torch", "mlx"]
    with pytest.raises(LoadError, match=r"(?s)No engine on b .*it would run this model, but .* Run setup"):
        engines([LINUX, NO_TORCH], ["cpu", "mlx"])
    with pytest.raises(LoadError, match=r"The torch engine cannot run on b: .* Run setup"):
        engines([LINUX, NO_TORCH], engine="torch")


def test_a_mixed_pipeline_is_cut_only_where_every_engine_passes_a_plain_residual():
    structures = {"torch": {"plain_cuts": (1, 2, 5)}, "mlx": {"cuts": (4, 5), "plain_cuts": (4, 5)}}
    given = {"engine": ["torch", "mlx"]}
    slots, facts, _ = arranged([LINUX], (), structures, **given)[0]
    assert [rank.start for rank in make_plan(facts, slots, options(**given)).ranks] == [0, 5]
    with pytest.raises(LoadError, match=r"layer 4, .* mixes the engines torch and mlx.* start at layer 5\."):
        make_plan(facts, slots, options(**given, split=[4, 2]))


@pytest.mark.parametrize(
    ("structure", "refusal"),
    [
        ({"plain_cuts": ()}, "torch passes on more than the residual stream"),
        ({"n_layers": 3}, "do not find the same layers"),
        ({"vocab_size": 128}, "do not find the same layers and vocabulary"),
    ],
)
def test_auto_never_mixes_engines_that_do_not_go_together(structure, refusal):
    structures = {"torch": structure}
    assert engines([MAC, LINUX], ["cpu"]) == ["mlx", "torch"]
    assert engines([MAC, LINUX], ["cpu"], structures) == ["mlx", "mlx"]
    assert engines([LINUX], ["cpu"], structures, engine=["auto", "mlx"]) == ["mlx", "mlx"]

    def plan(**given):
        slots, facts, _ = arranged([LINUX], (), structures, **given)[0]
        return make_plan(facts, slots, options(**given))

    with pytest.raises(LoadError, match=refusal):
        plan(engine=["mlx", "torch"])


def test_a_draft_runs_on_rank_0s_engine_or_on_one_that_can_share_its_process():
    def order(engine):
        return draft_choice(RankSlot(offer("a", GB, LINUX), engine, 1)).order

    assert (order("torch"), order("mlx")) == (("torch", "cpu", "mlx"), ("mlx", "cpu"))
