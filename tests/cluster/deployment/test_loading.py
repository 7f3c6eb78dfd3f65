"""Loads that are unusual, shared, replaced or refused."""

import asyncio
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import exo_jupyter as exo
from exo_jupyter.client import loading
from exo_jupyter.cluster.deployment.supervisor import Job
from exo_jupyter.conformance import checkpoints
from exo_jupyter.engines.checkpoint.tensor_names import layer_of
from tests.support.delays import launches_held
from tests.support.engines import ENGINES, needs_cpu, stock_logits
from tests.support.processes import alive, descendants, eventually

pytestmark = pytest.mark.ranks_in_threads

PROMPT = list(range(40))


@pytest.fixture(autouse=True)
def nothing_is_left():
    before = descendants()
    yield
    assert descendants() <= before
    assert exo.models() == []


def launcher(tmp_path, monkeypatch, body):
    script = tmp_path / "mpirun"
    script.write_text(f"#!{sys.executable}\nimport os, subprocess, sys, time\n{body}\n")
    script.chmod(0o755)
    monkeypatch.setenv("EXO_JUPYTER_MPIRUN", str(script))


@pytest.mark.parametrize(("layers", "ranks"), [(7, 2), (10, 3)])
def test_uneven_splits_give_every_layer_one_owner(tmp_path, layers, ranks):
    folder = checkpoints.write_random(tmp_path / "a model's $folder; 100%", layers=layers)
    with exo.load(folder, ranks=ranks) as model:
        assert [layer for rank in model.ranks for layer in rank.layers] == list(range(model.n_layers))
        assert len(alive(rank.pid for rank in model.ranks)) == ranks
        total = (folder / "model.safetensors").stat().st_size
        assert 0.95 * total < sum(rank.weight_bytes for rank in model.ranks) < 1.05 * total
        np.testing.assert_allclose(model.logits(PROMPT), stock_logits(folder, PROMPT), atol=1e-3)


def test_more_ranks_than_layers_are_refused(tmp_path):
    with pytest.raises(exo.LoadError, match="3 layers, too few for 4 ranks"):
        exo.load(checkpoints.write_random(tmp_path / "three", layers=3), ranks=4)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("kept", [0.5, pytest.param(0.0001, marks=pytest.mark.slow)])
def test_a_truncated_file_is_named_with_its_rank_and_host(tmp_path, engine, kept):
    config, weights = checkpoints.llama()
    folder = checkpoints.write(
        tmp_path / "cut", config, weights, file_of=lambda name: 1 + (layer_of(name) == 3)
    )
    file = folder / "model-00002.safetensors"
    whole = file.read_bytes()
    file.write_bytes(whole[: int(len(whole) * kept)])

    named = f"Rank 1 on localhost .*{file.name} is truncated"
    with pytest.raises(exo.LoadError, match=named):
        exo.load(folder, ranks=2, engine=engine)
    assert any(file.name in line.text for line in loading.logs("cut"))

    file.write_bytes(whole)
    with exo.load(folder, ranks=2, engine=engine) as model:
        assert len(model.generate(PROMPT, max_tokens=2, ignore_eos=True).tokens) == 2


@pytest.mark.parametrize("engine", ENGINES)
def test_a_missing_tensor_is_never_made_up(tmp_path, engine):
    config, weights = checkpoints.llama()
    del weights["model.layers.3.mlp.up_proj.weight"]
    with pytest.raises(exo.LoadError, match=r"lacks .*layers\.3\.mlp\.up_proj"):
        exo.load(checkpoints.write(tmp_path / "lacking", config, weights), engine=engine)


@pytest.mark.ranks_in_processes
def test_a_ranks_own_reason_is_given_though_its_exit_is_noticed_first(tmp_path, monkeypatch):
    def held_up(handler):
        return lambda *arguments: asyncio.get_running_loop().call_later(0.7, handler, *arguments)

    for name in ("_hear", "_note_disconnect"):
        monkeypatch.setattr(Job, name, held_up(getattr(Job, name)))
    config, weights = checkpoints.llama()
    del weights["model.layers.3.mlp.up_proj.weight"]
    with pytest.raises(exo.LoadError, match=r"cannot load its shard.*lacks .*layers\.3\.mlp\.up_proj"):
        exo.load(checkpoints.write(tmp_path / "lacking", config, weights))


@pytest.mark.parametrize(
    ("removed", "message"),
    [
        ("config.json", "no config.json"),
        ("model.safetensors", "Only safetensors"),
        ("tokenizer.json", "no tokenizer"),
    ],
)
def test_an_incomplete_folder_is_explained(tmp_path, removed, message):
    folder = checkpoints.write_random(tmp_path / "incomplete")
    (folder / removed).unlink()
    with pytest.raises(exo.LoadError, match=message):
        exo.load(folder)


@needs_cpu
def test_auto_falls_back_to_mlx_and_says_why(tmp_path):
    from mlx_lm import convert

    folder = tmp_path / "quantised"
    convert(str(checkpoints.write_random(tmp_path / "plain")), str(folder), quantize=True, q_bits=6)
    with pytest.raises(exo.LoadError, match=r"cpu engine cannot run this model: .*quantised"):
        exo.load(folder, engine="cpu")
    with exo.load(folder, ranks=2) as model:
        assert [rank.engine for rank in model.ranks] == ["mlx", "mlx"]
        assert "quantised" in loading.listing()[0].engine_note
        np.testing.assert_allclose(model.logits(PROMPT), stock_logits(folder, PROMPT), atol=1e-3)


@needs_cpu
@pytest.mark.slow
def test_bits_quantise_alike_on_both_engines(tmp_path):
    from mlx_lm import convert

    source, folder = checkpoints.write_random(tmp_path / "plain"), tmp_path / "quantised"
    convert(str(source), str(folder), quantize=True, q_bits=4)
    with exo.load(source, engine=["cpu", "mlx"], bits=4, dtype="float32") as model:
        assert loading.listing()[0].bits == 4
        np.testing.assert_allclose(model.logits(PROMPT), stock_logits(folder, PROMPT), atol=2e-3)


@pytest.mark.ranks_in_processes
def test_groups_of_one_are_refused_before_any_weights_load(tiny_folder, tmp_path, monkeypatch):
    # What an mpirun from another MPI library does: it starts the processes, and each finds itself alone.
    launcher(
        tmp_path,
        monkeypatch,
        "os.environ.update(OMPI_MCA_pml='ob1', OMPI_MCA_btl='self')\n"
        "ranks = [subprocess.Popen(sys.argv[sys.argv.index('-P') - 1:]) for _ in range(2)]\n"
        "ranks[0].wait()",
    )
    with pytest.raises(exo.LoadError, match="group of 1, but 2 ranks were wanted"):
        exo.load(tiny_folder, ranks=2, transport="mpi")
    assert {line.text for line in loading.logs("tiny") if line.rank is not None} == {"starting"}


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            "print('still trying', flush=True); time.sleep(3600)",
            r"(?s)started 0 of 2 ranks in 2 s.*still trying",
        ),
        ("sys.exit('no such option')", r"(?s)mpirun on \S+ exited with status 1.*no such option"),
    ],
)
@pytest.mark.ranks_in_processes
def test_a_launcher_that_fails_is_quoted(tiny_folder, tmp_path, monkeypatch, body, message):
    launcher(tmp_path, monkeypatch, body)
    monkeypatch.setenv("EXO_JUPYTER_LAUNCH_TIMEOUT", "2")
    with pytest.raises(exo.LoadError, match=message):
        exo.load(tiny_folder, ranks=2, transport="mpi")


def test_names_are_shared_and_replaced_only_on_request(tiny_folder):
    with ThreadPoolExecutor() as threads:
        first, second = threads.map(lambda _: exo.load(tiny_folder), range(2))
    assert first == second == exo.get("tiny")
    (rank,) = first.ranks

    with exo.load(tiny_folder, ranks=1):
        pass
    with pytest.raises(exo.LoadError, match=r"already loaded with ranks=None\. Pass replace=True"):
        exo.load(tiny_folder, ranks=2)
    with pytest.raises(exo.LoadError, match="too few"):
        exo.load(tiny_folder, ranks=5, replace=True)
    assert (first.status, first.ranks[0].pid) == ("ready", rank.pid)

    with exo.load(tiny_folder, ranks=2, replace=True) as new, exo.load(tiny_folder, name="other") as other:
        assert exo.models() == [new, other]
        assert (first.status, len(first.ranks), alive([rank.pid])) == ("ready", 2, [])
        with pytest.warns(UserWarning, match=r"stays. To stop it: exo.get\('tiny'\)"):
            first.unload()

        options = {"max_tokens": 30, "ignore_eos": True, "temperature": 1.0, "seed": 1}
        streams = [model.stream(PROMPT, **options) for model in (new, other)]
        assert streams[0].result().tokens == streams[1].result().tokens

        running = new.stream(PROMPT, ignore_eos=True)
        next(running)
    with pytest.raises(exo.RequestError, match="was unloaded"):
        running.result()
    with pytest.raises(exo.ExoError, match="No model named 'tiny'"):
        exo.get("tiny")


@pytest.mark.ranks_in_processes
def test_a_lone_rank_opens_no_port(tiny_folder):
    with exo.load(tiny_folder) as model:
        assert psutil.Process(model.ranks[0].pid).net_connections("inet") == []


def test_a_loading_model_queues_requests(tiny_folder):
    with ThreadPoolExecutor() as threads:
        with launches_held():
            load = threads.submit(exo.load, tiny_folder)
            (model,) = eventually(exo.models)
            cancelled, waiting = (model.stream(PROMPT, max_tokens=2, ignore_eos=True) for _ in range(2))
            cancelled.cancel()
            assert (cancelled.result().finish_reason, model.status) == ("cancelled", "loading")
        assert (len(waiting.result().tokens), model.n_layers) == (2, 4)
        load.result().unload()


def test_a_folder_that_was_written_again_is_not_the_same_model(tmp_path):
    config, weights = checkpoints.llama()
    folder = checkpoints.write(tmp_path / "trained", config, weights)
    os.utime(folder / "model.safetensors", (10**9, 10**9))
    before = exo.load(folder).logits(PROMPT)
    checkpoints.write(folder, config, weights | {"lm_head.weight": 2 * weights["lm_head.weight"]})
    with pytest.raises(exo.LoadError, match="files that have changed since"):
        exo.load(folder)
    with exo.load(folder, replace=True) as model:
        np.testing.assert_allclose(model.logits(PROMPT), 2 * before, atol=1e-4)
