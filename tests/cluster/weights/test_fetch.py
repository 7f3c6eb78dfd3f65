"""Hub ids, against a Hub of the test's own."""

import asyncio
import contextlib
import json
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import exo_jupyter as exo
from exo_jupyter.client import loading
from exo_jupyter.cluster.weights import transfer
from exo_jupyter.cluster.weights.header_cache import header_folder
from exo_jupyter.cluster.weights.transfer_plan import TransferPlan
from exo_jupyter.config.load_options import load_options
from exo_jupyter.conformance import checkpoints
from exo_jupyter.conformance.plain import Plain
from exo_jupyter.protocol.files import File, Manifest
from exo_jupyter.protocol.messages.agent import Digest
from tests.support import loras
from tests.support.hub import REPOSITORY, Hub, header_bytes
from tests.support.processes import descendants, eventually

pytestmark = [pytest.mark.slow, pytest.mark.ranks_in_threads]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    folder = checkpoints.write_random(tmp_path / "source", vocab=48_000)  # several blocks of a download
    with contextlib.closing(Hub(folder)) as hub:
        hub.files["pytorch_model.bin"] = hub.files["code.py"] = hub.files["onnx/config.json"] = b"unwanted"
        hub.files["model_old.safetensors"] = b"unwanted"
        hub.files["additional_chat_templates/tool_use.jinja"] = checkpoints.TEMPLATE.encode()
        for name, value in {"ENDPOINT": hub.url, "HOME": tmp_path, "HUB_CACHE": tmp_path / "hub"}.items():
            monkeypatch.setenv(f"HF_{name}", str(value))
        monkeypatch.setenv("HF_HUB_OFFLINE", "0")
        monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        yield hub
    shutil.rmtree(header_folder(REPOSITORY, ""), ignore_errors=True)


class Enough(Exception):
    pass


def fetched_revision(**options):
    """Load only as far as finding the revision."""

    def watch(info):
        if info.stages and info.stages[0].finished:
            raise Enough(info.stages[0].activity.removeprefix("revision "))

    with pytest.raises(Enough) as caught:
        loading.start(load_options({"source": REPOSITORY} | options), "never", watch)
    return str(caught.value)


def test_a_model_is_fetched_once_with_progress_and_then_needs_no_hub(hub):
    seen = []
    with loading.start(load_options({"source": REPOSITORY, "ranks": 2}), "never", seen.append) as model:
        assert loading.listing()[0].revision == hub.commit
        expected = model.generate("Hi", max_tokens=3).tokens
    wanted = {name: len(data) for name, data in hub.files.items() if data != b"unwanted"}
    assert hub.sent == {name: size + header_bytes(name, hub.files[name]) for name, size in wanted.items()}
    assert hub.ranges == {"model.safetensors": 2}  # for the header. The Hub's client asks for the whole file
    stages = [stage for info in seen for stage in info.stages]
    labels = list(dict.fromkeys(stage.label for stage in stages))
    assert labels == ["model", "plan", "download", "rank 0", "rank 1", "warm-up"]
    assert {stage.total for stage in stages if stage.label == "download"} == {0, wanted["model.safetensors"]}

    hub.requests = 0
    with exo.load(REPOSITORY) as model:
        assert model.generate("Hi", max_tokens=3).tokens == expected
    assert hub.requests == 0


def test_a_named_branch_is_looked_up_but_moves_only_when_its_weights_are_there(hub, tmp_path, monkeypatch):
    exo.load(REPOSITORY).unload()
    hub.commit = "b" * 40
    assert fetched_revision() == "aaaaaaaa"
    assert fetched_revision(revision="main") == "bbbbbbbb"
    (reference,) = tmp_path.glob("hub/*/refs/main")
    assert (fetched_revision(), reference.read_text()) == ("aaaaaaaa", "a" * 40)

    hub.sent.clear()
    exo.load(REPOSITORY, revision="main").unload()
    assert (hub.sent, reference.read_text()) == ({}, "b" * 40)  # the two revisions share their weights
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert fetched_revision(revision="main") == "bbbbbbbb"
    assert fetched_revision(revision="a" * 40) == "aaaaaaaa"


def test_an_interrupted_download_leaves_no_process_and_is_resumed(hub, tmp_path):
    def interrupt(info):
        if any(stage.label == "download" and stage.done for stage in info.stages):
            raise KeyboardInterrupt

    before, size = descendants(), len(hub.files["model.safetensors"])
    hub.flowing.clear()
    with pytest.raises(KeyboardInterrupt):
        loading.start(load_options({"source": REPOSITORY}), "never", interrupt)
    eventually(lambda: descendants() <= before and not exo.models())
    (partial,) = tmp_path.glob("hub/*/blobs/*.incomplete")
    held = partial.stat().st_size

    hub.sent.clear()
    hub.drops = 2  # the interrupted connection, and the next
    hub.flowing.set()
    with exo.load(REPOSITORY) as model:
        assert model.n_layers == 4
    assert size - held <= hub.sent["model.safetensors"] < size
    (stored,) = tmp_path.glob("hub/*/snapshots/*/model.safetensors")
    assert stored.read_bytes() == hub.files["model.safetensors"]
    assert not list(tmp_path.rglob("*.incomplete"))


def test_a_file_with_the_wrong_checksum_is_never_kept(hub, tmp_path):
    hub.corrupt = True
    with pytest.raises(
        exo.LoadError, match=r"model\.safetensors arrived on localhost with the wrong checksum"
    ):
        exo.load(REPOSITORY)
    assert not [path for path in (tmp_path / "hub").rglob("*") if path.stat().st_size > 10**6]


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("lab/typo", {}, "the Hub offers no such model .* Check the spelling"),
        ("smolm2-135m", {}, "Did you mean 'smollm2-135m', from the catalog"),
        (REPOSITORY, {"revision": "v9"}, "has no revision 'v9'"),
    ],
)
def test_what_the_hub_lacks_is_named(hub, source, options, message):
    with pytest.raises(exo.LoadError, match=message):
        exo.load(source, **options)


def test_other_weight_formats_are_refused_before_any_download(hub):
    del hub.files["model.safetensors"]
    with pytest.raises(exo.LoadError, match=r"(?s)PyTorch pickle.*hf download lab/tiny"):
        exo.load(REPOSITORY)
    assert set(hub.sent) == {"config.json"}


@pytest.mark.parametrize("weights", ["pytorch_model.bin", "tiny.gguf"])
def test_a_remedy_fetches_the_revision_that_was_asked_for(hub, weights):
    del hub.files["model.safetensors"], hub.files["model_old.safetensors"], hub.files["pytorch_model.bin"]
    hub.files[weights] = b"unwanted"
    with pytest.raises(exo.LoadError, match=rf"--revision {hub.commit} --local-dir \./tiny-{hub.commit}"):
        exo.load(REPOSITORY, revision=hub.commit)


def test_a_quantisation_that_is_not_read_is_refused_before_any_download(hub):
    settings = {"quantization_config": {"quant_method": "gptq", "bits": 4}}
    hub.files["config.json"] = json.dumps(json.loads(hub.files["config.json"]) | settings).encode()
    with pytest.raises(exo.LoadError, match="GPTQ"):
        exo.load(REPOSITORY)
    assert hub.sent["model.safetensors"] == header_bytes("model.safetensors", hub.files["model.safetensors"])


def test_a_rate_limit_and_an_outage_are_waited_for_and_shown_at_every_step(hub):
    def watch(info):
        waits.update((stage.label, stage.activity) for stage in info.stages if "1 s" in stage.activity)
        if any(stage.label == "download" and stage.finished for stage in info.stages):
            raise Enough

    waits = set()
    hub.refusals += [
        ("/api/", 429, {"RateLimit": '"api";r=0;t=1'}),
        ("HEAD .*safetensors", 503, {"Retry-After": 1}),
    ]
    with pytest.raises(Enough):
        loading.start(load_options({"source": REPOSITORY}), "never", watch)
    assert waits == {
        ("model", "waiting 1 s for the Hub's rate limit"),
        ("download", "the Hub answers HTTP 503; retry 1 of 5 after 1 s"),
    }


@pytest.mark.parametrize(
    ("refusal", "message"),
    [
        (
            ("config.json", 403, {"X-Error-Message": "Enable gated access."}),
            "403: Enable gated access.*auth login",
        ),
        (
            ("HEAD .*safetensors", 403, {"X-Error-Code": "GatedRepo", "X-Error-Message": "Under review"}),
            "is gated .HTTP 403: Under review.*Accept its terms",
        ),
        (("/api/", 429, {"Retry-After": 7200}), "rate limit .* 7,200 s.*again later"),
        (("/api/", 503, {"Retry-After": 7200}), "out of order .HTTP 503.*again later"),
    ],
    ids=["a small file", "the weights", "too long a wait", "too long an outage"],
)
def test_a_denial_gives_the_hubs_reason_and_is_not_tried_again(hub, refusal, message):
    hub.refusals.append(refusal)  # a second try would succeed
    with pytest.raises(exo.LoadError, match=message):
        exo.load(REPOSITORY)


def test_a_model_that_the_first_release_listed_gets_its_further_templates(hub, tmp_path):
    template = "additional_chat_templates/tool_use.jinja"
    fetched_revision()
    outline = header_folder(REPOSITORY, hub.commit)
    listed = [file for file in json.loads((outline / "listing.json").read_text()) if file["name"] != template]
    (outline / "files.json").write_text(json.dumps(listed))
    (outline / "listing.json").unlink()
    (stored,) = tmp_path.glob(f"hub/*/snapshots/*/{template}")
    stored.unlink()
    hub.refusals.append(("/api/", 500, {}))
    assert (fetched_revision(), stored.exists()) == ("aaaaaaaa", False)
    assert (fetched_revision(), stored.exists()) == ("aaaaaaaa", True)


def test_being_offline_without_a_copy_is_explained(hub, monkeypatch):
    hub.close()
    with pytest.raises(
        exo.LoadError, match=r"not wholly in the cache, and fetching it failed .*Check the connection"
    ):
        exo.load(REPOSITORY)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with pytest.raises(exo.LoadError, match="HF_HUB_OFFLINE is set"):
        exo.load(REPOSITORY)


def test_two_loads_can_fetch_the_same_file_at_once(hub):
    hub.flowing.clear()
    with ThreadPoolExecutor() as threads:
        loads = [threads.submit(exo.load, REPOSITORY, name=name) for name in "ab"]
        eventually(lambda: hub.sent["model.safetensors"] >= len(hub.files["model.safetensors"]))
        hub.flowing.set()
        with loads[0].result() as first, loads[1].result() as second:
            assert first.score("Hi").tolist() == second.score("Hi").tolist()


def test_a_transfer_is_not_silent_while_a_slow_disk_verifies_a_file(monkeypatch):
    told, file = [], File("model.safetensors", 10**11, "digest")

    class SlowDisk:
        async def ask(self, *question):
            while len(told) < 3:  # noqa: ASYNC110
                await asyncio.sleep(0.001)
            return Digest(file.sha256)

    monkeypatch.setattr(transfer, "tell", told.append)
    monkeypatch.setattr(transfer, "_REMINDER_SECONDS", 0.001)
    moving = transfer._Transfer(TransferPlan(Manifest(REPOSITORY, "commit", "", (file,)), (), ()))
    moving._links["attic"] = SlowDisk()
    assert asyncio.run(asyncio.wait_for(moving._verify(file, None, ["attic"]), 30)) == []
    assert {each.progress.activity for each in told} == {"verifying model.safetensors"}


@pytest.mark.filterwarnings("ignore::exo_jupyter.RestartWarning")
def test_a_relaunch_leaves_out_a_draft_that_cannot_be_fetched_again(hub, tmp_path):
    with exo.load(tmp_path / "source", draft=REPOSITORY) as model:
        expected = model.generate("Hi", max_tokens=3, temperature=0).tokens
        shutil.rmtree(tmp_path / "hub")
        del hub.files["model.safetensors"]
        os.kill(model.ranks[0].pid, signal.SIGKILL)
        eventually(lambda: any("draft: left out" in line.text for line in loading.logs(model.name)))
        assert model.generate("Hi", max_tokens=3, temperature=0).tokens == expected


def assert_is_tuned(logits, base):
    np.testing.assert_allclose(
        logits, Plain(loras.merged(base.parent / "m", base, 1)).extend([5, 6]), atol=1e-3
    )


def test_an_adapter_is_fetched_once_and_a_plan_reads_only_its_header(hub, tmp_path):
    base, weights = tmp_path / "source", "adapter_model.safetensors"
    hub.files = {file.name: file.read_bytes() for file in loras.write_peft(tmp_path / "a", base, 1).iterdir()}
    hub.files["training_args.bin"] = hub.files["trainer_state.json"] = b"unwanted"
    assert exo.plan(base, adapters={"pirate": f"{REPOSITORY}@main"}).fits
    assert hub.sent[weights] <= header_bytes(weights, hub.files[weights]) + 8
    with exo.load(REPOSITORY) as model:
        assert_is_tuned(model.logits([5, 6]), base)
        assert model.revision == model.adapters["tiny"].revision == hub.commit
    assert set(hub.sent) == {"adapter_config.json", weights}
    asked = hub.requests
    exo.load(base, adapters=[REPOSITORY]).unload()
    assert hub.requests == asked


@pytest.mark.exhaustive
def test_an_adapters_base_is_fetched_at_the_revision_that_it_names(hub, tmp_path):
    def naming(revision):
        settings = {"base_model_name_or_path": REPOSITORY, "revision": revision}
        return loras.write_peft(tmp_path / "lora", tmp_path / "source", seed=1, **settings)

    with pytest.raises(exo.LoadError, match=r"(?s)base of .* has no revision 'v9'.* as base="):
        exo.load(naming("v9"))
    with exo.load(naming(hub.commit)) as model:
        assert_is_tuned(model.logits([5, 6]), tmp_path / "source")
        assert f"adapter of {REPOSITORY}" in model._repr_mimebundle_()["text/plain"]
