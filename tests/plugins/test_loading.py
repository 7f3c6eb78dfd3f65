"""Which engine a real load gets, and what it is told when it gets none."""

import numpy as np
import pytest

import exo_jupyter as exo
from exo_jupyter.client import hosts
from exo_jupyter.cluster import helper_process
from exo_jupyter.conformance import checkpoints
from exo_jupyter.plugins.registry import find_plugin
from tests.support.engines import needs, needs_cpu
from tests.support.plugins import LIKE_CPU, declaring, install  # noqa: F401

# ruff: noqa: F811

pytestmark = [pytest.mark.ranks_in_threads, needs_cpu]
without_torch = pytest.mark.skipif(not find_plugin("torch").missing(), reason="torch is installed")
PROMPT = list(b"Which engine?")


def write_arcee(folder):
    """A type that only transformers has code for. The survey reads no weights, so a Llama's will do."""
    return checkpoints.write_random(folder, model_type="arcee", hidden_act="relu2")


def write_lacking(folder):
    config, weights = checkpoints.llama(hidden_act="gelu")
    del weights["model.layers.3.mlp.up_proj.weight"]
    return checkpoints.write(folder, config, weights)


def write_truncated(folder):
    file = write_arcee(folder) / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    return folder


@pytest.fixture
def surveys(monkeypatch):
    """For each helper process, the engines that answered in it."""
    answered, run = [], helper_process.run_helper

    async def watched(module, *arguments, **settings):
        result = await run(module, *arguments, **settings)
        if module == "exo_jupyter.engines.survey":
            answered.append([*result.declined, *result.accepted])
        return result

    monkeypatch.setattr(helper_process, "run_helper", watched)
    return answered


def test_an_ordinary_load_asks_one_engine_once(tiny_folder, surveys):
    exo.load(tiny_folder, ranks=2).unload()
    assert surveys == [["cpu"]]


@without_torch
def test_without_torch_a_model_that_only_it_runs_is_refused_with_the_install_line(tmp_path, surveys):
    with pytest.raises(exo.LoadError, match=r"(?s)mlx: .*arcee.*torch: .*install.* 'exo-jupyter\[torch\]=="):
        exo.load(write_arcee(tmp_path))
    assert surveys == [["cpu", "mlx", "torch"]]
    for engine in ("mlx", "torch"):
        with pytest.raises(exo.LoadError, match=r"exo-jupyter\[torch\]"):
            exo.load(tmp_path, engine=engine)


@without_torch
@pytest.mark.parametrize(
    ("write", "options", "reason"),
    [
        (lambda folder: checkpoints.write_random(folder, model_type="made_up"), {}, "made_up"),
        (write_lacking, {}, "lacks the tensor"),
        (write_truncated, {}, "arcee"),
        (write_arcee, {"bits": 8}, "arcee"),
        (write_arcee, {"strategy": "tensor"}, "arcee"),
    ],
)
def test_the_install_line_is_not_given_where_it_would_not_help(tmp_path, write, options, reason):
    with pytest.raises(exo.LoadError, match=reason) as refusal:
        exo.load(write(tmp_path), **options)
    assert "exo-jupyter[" not in str(refusal.value)


def test_an_encoder_decoder_model_is_refused_as_such(tmp_path):
    config = {"model_type": "bart", "is_encoder_decoder": True}
    checkpoints.write(tmp_path, config, {"model.encoder.layers.0.fc1.bias": np.zeros(4, np.float32)})
    with pytest.raises(exo.LoadError, match="torch: it is an encoder-decoder model"):
        exo.load(tmp_path)


@needs("torch")
@pytest.mark.slow
def test_auto_takes_torch_for_what_cpu_declines_and_a_draft_runs_beside_it(tmp_path, tiny_folder, surveys):
    import torch
    from transformers import AutoModelForCausalLM

    folder = checkpoints.write_random(tmp_path / "gelu", hidden_act="gelu")
    with torch.no_grad():
        reference = AutoModelForCausalLM.from_pretrained(folder)
        greedy = reference.generate(torch.tensor([PROMPT]), max_new_tokens=5, do_sample=False)[0]
        expected = reference(torch.tensor([PROMPT])).logits[0].numpy()
    with exo.load(folder, ranks=2, draft=tiny_folder) as model:
        assert ([rank.engine for rank in model.ranks], surveys) == (["torch"] * 2, [["cpu"], ["torch"]])
        np.testing.assert_allclose(model.logits(PROMPT), expected, atol=1e-4)
        reply = model.generate(PROMPT, max_tokens=5, temperature=0)
        assert reply.tokens == greedy[len(PROMPT) :].tolist()
        assert reply.record["versions"].keys() == {"exo-jupyter", "python", "torch", "transformers"}
    with exo.load(folder, bits=8) as model:
        assert model.ranks[0].engine == "mlx"


@needs("torch")
@pytest.mark.slow
def test_auto_passes_over_torch_where_the_model_fits_only_without_it(tmp_path):
    small = [exo.Host("localhost", memory="400MB")]
    with exo.load(checkpoints.write_random(tmp_path, hidden_act="gelu"), hosts=small) as model:
        assert model.ranks[0].engine == "mlx"
        assert (
            "torch engine declined this model: it would need more memory" in model._inner.info().engine_note
        )
    with pytest.raises(exo.LoadError, match="memory"):
        exo.load(tmp_path, hosts=small, engine="torch")


@pytest.mark.slow
@pytest.mark.real_survey
def test_an_engine_whose_survey_crashes_is_passed_over_and_named(install, tiny_folder):
    source = declaring('engine="MODULE:Engine", survey="MODULE:survey", auto=AutoOrder(1, 1)')
    install("abacus", "beads", f"{source}def survey(*_):\n    import os; os._exit(3)\n")
    with exo.load(tiny_folder) as model:
        assert model.ranks[0].engine == "cpu"
        assert "The beads engine declined this model: its survey failed" in str(
            model._inner.info().engine_note
        )


def test_the_doctor_names_a_broken_plug_in_and_what_an_installed_engine_lacks(install, monkeypatch):
    async def skipped(member):
        return "takes seconds, and is tested with the doctor"

    for trial in ("_engine", "_mpi"):
        monkeypatch.setattr(f"exo_jupyter.cluster.doctor.{trial}", skipped)
    install("abacus", "beads", "raise OSError('no beads')")
    install("soroban", "rods", declaring(f"{LIKE_CPU}, check=lambda: Lack('it has no rods', 'buy rods')"))
    checks = {check.name: check for check in hosts.doctor().checks}
    assert checks["engines"].detail.startswith("cpu on the CPU, mlx on the CPU")
    assert [checks[name].outcome for name in ("beads", "rods")] == ["warning"] * 2
    assert ("no beads" in checks["beads"].detail, "`buy rods`" in checks["rods"].fix) == (True, True)
