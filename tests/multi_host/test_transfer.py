"""Weights on their way to hosts that have no internet, from a Hub that only the desk can reach."""

import contextlib
import shutil

import numpy as np
import pytest

import exo_jupyter as exo
from exo_jupyter.client import loading
from exo_jupyter.config.load_options import load_options
from exo_jupyter.conformance import checkpoints
from exo_jupyter.conformance.plain import Plain
from exo_jupyter.engines.checkpoint.tensor_names import layer_of
from tests.campaign.faults import job_processes
from tests.support import loras
from tests.support.damage import damage
from tests.support.engines import stock_logits
from tests.support.hub import REPOSITORY, Hub, header_bytes
from tests.support.processes import eventually

PROMPT = list(range(30))
PAIR = {"hosts": "me@studio,attic", "split": [2, 2], "threads": 1}


def file_of(name):
    """1: the embedding and layer 0. 2: layers 1 and 2, which both ranks need. 3: layer 3 and the head."""
    return {0: 1, 1: 2, 2: 2, 3: 3}.get(layer_of(name), 1 if "embed" in name else 3)


def write(folder, scale=1):
    config, weights = checkpoints.llama(vocab=40_000)
    return checkpoints.write(
        folder, config, weights | {"lm_head.weight": scale * weights["lm_head.weight"]}, file_of
    )


def weights_on(machine, folder=".cache/huggingface/hub"):
    return sorted({int(path.stem[-1]) for path in (machine.home / folder).rglob("model-*.safetensors")})


@pytest.fixture(scope="module", autouse=True)
def _manager(lab):
    with lab.manager():
        yield


@pytest.fixture(autouse=True)
def _no_copies(lab):
    for machine in lab.machines:
        for folder in ("huggingface/hub/models--lab--tiny", "exo-jupyter/folders", "exo-jupyter/outlines"):
            shutil.rmtree(machine.home / ".cache" / folder, ignore_errors=True)


@pytest.fixture
def hub(lab, tmp_path, monkeypatch):
    with lab.desk.entered():
        hub = Hub(write(tmp_path / "source"))
    with contextlib.closing(hub):
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "desk-cache"))
        yield hub


def test_each_file_leaves_the_hub_once_and_goes_only_where_it_is_needed(lab, hub, tmp_path):
    seen = []
    with loading.start(load_options({"source": REPOSITORY} | PAIR), "never", seen.append) as model:
        np.testing.assert_allclose(model.logits(PROMPT), stock_logits(tmp_path / "source", PROMPT), atol=1e-3)
    assert hub.sent == {name: len(data) + header_bytes(name, data) for name, data in hub.files.items()}
    assert (weights_on(lab.studio), weights_on(lab.attic)) == ([1, 2], [2, 3])
    assert not list((tmp_path / "desk-cache").rglob("*.safetensors"))
    counted = {stage.label for info in seen for stage in info.stages if 0 < stage.done <= stage.total}
    assert counted >= {"copy to me@studio", "copy to attic"}

    # With the Hub gone and the order reversed, each gets what it lacks from the other.
    # A damaged copy does not spread.
    hub.close()
    (blob,) = (path.resolve() for path in (lab.attic.home / ".cache").rglob("model-00003.safetensors"))
    whole = blob.read_bytes()
    blob.write_bytes(whole[:-4] + b"oops")
    reversed_pair = PAIR | {"hosts": "attic,me@studio"}
    with pytest.raises(exo.LoadError, match="fetching it failed"):
        exo.load(REPOSITORY, **reversed_pair)
    assert weights_on(lab.studio) == [1, 2]
    blob.write_bytes(whole)
    with exo.load(REPOSITORY, **reversed_pair) as model:
        np.testing.assert_allclose(model.logits(PROMPT), stock_logits(tmp_path / "source", PROMPT), atol=1e-3)


@pytest.mark.exhaustive
def test_a_draft_goes_whole_to_the_host_of_rank_0_alone(lab, hub, tmp_path):
    seen, folder = [], tmp_path / "source"
    options = load_options({"source": folder, "draft": REPOSITORY} | PAIR)
    with loading.start(options, "never", seen.append) as model:
        assert len(model.generate(PROMPT, max_tokens=8, ignore_eos=True).tokens) == 8
    assert (weights_on(lab.studio), weights_on(lab.attic)) == ([1, 2, 3], [])
    assert "copy draft to me@studio" in {stage.label for info in seen for stage in info.stages}


@pytest.mark.exhaustive
def test_an_adapter_and_its_template_go_to_every_host(lab, tiny_folder, tmp_path):
    lora = loras.write_peft(tmp_path / "lora", tiny_folder, seed=1)
    (lora / "chat_template.jinja").write_text("<{{ messages[0].content }}>")
    expected = Plain(loras.merged(tmp_path / "merged", tiny_folder, seed=1)).extend(PROMPT)
    with exo.load(lora, **PAIR) as model:
        np.testing.assert_allclose(model.logits(PROMPT), expected, atol=1e-3)
        assert model.tokenize([{"role": "user", "content": "Hi"}]) == list(b"<Hi>")
    for host in (lab.studio, lab.attic):
        assert len(list(host.home.glob(".cache/exo-jupyter/folders/lora-*/adapter_model.safetensors"))) == 1


@pytest.mark.exhaustive
def test_hosts_that_hold_different_revisions_all_run_one(lab, hub, tmp_path):
    exo.load(REPOSITORY, hosts=["attic"]).unload()
    hub.commit = "b" * 40
    hub.files = {file.name: file.read_bytes() for file in write(tmp_path / "newer", scale=3).iterdir()}
    exo.load(REPOSITORY, hosts=["me@studio"], revision="main").unload()

    hub.sent.clear()
    with exo.load(REPOSITORY, **PAIR) as model:
        assert model.revision == hub.commit
        np.testing.assert_allclose(model.logits(PROMPT), stock_logits(tmp_path / "newer", PROMPT), atol=1e-3)
    assert not hub.sent


def test_a_folder_is_copied_resumed_and_kept_current(lab, tmp_path):
    def interrupt(info):
        if any(".safetensors from" in stage.activity and stage.done > 4e6 for stage in info.stages):
            raise KeyboardInterrupt

    folder, options = write(tmp_path / "my model"), PAIR | {"hosts": "localhost,attic"}
    (folder / "secret.txt").write_text("not the model's")
    template = folder / "additional_chat_templates" / "tool_use.jinja"
    template.parent.mkdir()
    template.write_text(checkpoints.TEMPLATE)
    lab.attic.throttle(40e6)
    with pytest.raises(KeyboardInterrupt):
        loading.start(load_options({"source": folder} | options), "never", interrupt)
    eventually(lambda: not job_processes(lab))
    lab.attic.throttle(None)
    (partial,) = (lab.attic.home / ".cache").rglob("*.incomplete")
    # Only a transfer that resumes, and then verifies, notices a change to what the first one left.
    with partial.open("r+b") as file:
        file.write(b"oops")

    with exo.load(folder, **options) as model:
        np.testing.assert_allclose(model.logits(PROMPT), stock_logits(folder, PROMPT), atol=1e-3)
        assert any("failed its checksum on attic" in line.text for line in loading.logs("my model"))
    assert weights_on(lab.attic, ".cache/exo-jupyter/folders") == [2, 3]
    assert not list(lab.attic.home.rglob("secret.txt"))
    (copied,) = lab.attic.home.glob(".cache/exo-jupyter/folders/*/additional_chat_templates/tool_use.jinja")

    template.unlink()
    exo.plan(write(folder, scale=3), **options)
    assert copied.exists()
    assert weights_on(lab.attic, ".cache/exo-jupyter/folders") == [2, 3]
    with exo.load(folder, **options) as model:
        np.testing.assert_allclose(model.logits(PROMPT), stock_logits(folder, PROMPT), atol=1e-3)
    assert not copied.exists()


@pytest.mark.exhaustive
@pytest.mark.parametrize("from_hub", [True, False])
def test_a_damaged_file_of_the_right_size_is_sent_again(lab, hub, tmp_path, from_hub):
    source = REPOSITORY if from_hub else tmp_path / "source"
    exo.load(source, hosts=["attic"]).unload()
    (file,) = (lab.attic.home / ".cache").rglob("model-00003.safetensors")
    damage(file)
    with exo.load(source, hosts=["attic"]) as model:
        np.testing.assert_allclose(model.logits(PROMPT), stock_logits(tmp_path / "source", PROMPT), atol=1e-3)


def test_a_full_disk_is_named_before_or_during_the_transfer(lab, hub):
    with (
        lab.attic.limit_disk(2**20),
        pytest.raises(exo.LoadError, match=r"disk of attic is too full.* 1 MB are free"),
    ):
        exo.load(REPOSITORY, **PAIR)
    with lab.attic.limit_disk(2**20):
        assert "disk of attic is too full" in exo.plan(REPOSITORY, **PAIR).problem
    assert sum(hub.sent.values()) < 10**5

    with lab.attic.limit_disk(2**24) as disk:

        def fill(info):
            if any(stage.label.startswith("copy") for stage in info.stages) and not hub.flowing.is_set():
                (disk / "other").write_bytes(bytes(12 * 2**20))
                hub.flowing.set()

        hub.flowing.clear()
        with pytest.raises(exo.LoadError, match=r"On attic: The disk is full while model-00003.*will resume"):
            loading.start(load_options({"source": REPOSITORY} | PAIR), "never", fill)
