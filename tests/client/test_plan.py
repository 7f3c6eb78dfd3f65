import pytest

import exo_jupyter as exo
from exo_jupyter.commands.cli import main


def test_a_plan_gives_each_rank_its_layers_and_starts_nothing(tiny_folder, capsys):
    before = exo.models()
    plan = exo.plan(tiny_folder, split=[1, 3], context=512, threads=1, replace=True)
    assert (plan.fits, plan.problem, plan.context, plan.revision, plan.n_layers) == (True, "", 512, None, 4)
    assert [(rank.rank, rank.host, rank.layers, rank.threads) for rank in plan.ranks] == [
        (0, "localhost", range(1), 1),
        (1, "localhost", range(1, 4), 1),
    ]
    first, second = plan.ranks
    assert second.cache_bytes == 3 * first.cache_bytes
    assert second.memory > second.weight_bytes > first.weight_bytes
    (host,) = plan.hosts
    assert first.memory + second.memory == host.planned_memory < host.usable_memory <= host.total_memory
    assert plan.tokens_per_second > 0
    assert repr(plan).startswith("<Plan 'tiny' fits: 2 ranks on 1 host, context 512, about ")
    assert exo.models() == before
    assert capsys.readouterr() == ("", "")


def test_the_command_exits_with_1_if_the_model_does_not_fit(tiny_folder, capsys):
    assert main(["plan", str(tiny_folder), "--ranks", "2", "--hosts", "localhost", "--context", "64"]) == 0
    assert capsys.readouterr().out.startswith("tiny · fits")
    assert main(["hosts", "add", "localhost", "--memory", "5MB"]) == 0
    try:
        assert main(["plan", str(tiny_folder)]) == 1
    finally:
        main(["hosts", "remove", "localhost"])
    assert "short of memory" in capsys.readouterr().out


@pytest.mark.slow
def test_a_plan_counts_the_weights_that_bits_leaves(tiny_folder):
    (planned,) = exo.plan(tiny_folder, bits=4).ranks
    with exo.load(tiny_folder, bits=4) as model:
        assert planned.weight_bytes == pytest.approx(model.ranks[0].weight_bytes, rel=0.01)


@pytest.mark.ranks_in_threads
def test_cache_bits_shrink_the_planned_cache_and_the_real_one(tiny_folder):
    planned, held = [], []
    for cache_bits in (None, 16):
        options = {"cache_bits": cache_bits, "dtype": "float32", "context": 512}
        planned.append(exo.plan(tiny_folder, **options).ranks[0].cache_bytes)
        with exo.load(tiny_folder, **options) as model:
            held.append(model.prefill([1] * 256).nbytes)
            assert ("16-bit cache" in model._repr_mimebundle_()["text/plain"]) == bool(cache_bits)
    assert (planned[0] / planned[1], held[0] / held[1]) == pytest.approx((2, 2), rel=0.05)


def test_an_unknown_option_is_refused():
    with pytest.raises(exo.LoadError, match="Did you mean 'ranks'"):
        exo.plan("a/b", rank=2)
