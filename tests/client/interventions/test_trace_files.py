"""Traces that are saved, and opened without a model."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import exo_jupyter as exo
from exo_jupyter.client.tensor_file import TensorWriter
from exo_jupyter.conformance import checkpoints
from exo_jupyter.conformance.plain import Plain
from exo_jupyter.notebook.widgets.inspector.trace import TraceInspector
from exo_jupyter.protocol.arrays import Tensor
from tests.support.caches import assert_close

pytestmark = pytest.mark.ranks_in_threads

FIXTURE = Path(__file__).parents[2] / "fixtures" / "trace-v1.safetensors"


@pytest.fixture(scope="module")
def model(tiny_folder):
    with exo.load(tiny_folder, name="trace-files", engine="mlx") as model:
        yield model


@pytest.fixture
def path(tmp_path):
    return tmp_path / "trace.safetensors"


def test_all_of_a_trace_comes_back_and_displays_as_it_did(model, path):
    reads = [exo.Read([0, 2], lambda x: x[:, :3], name="a.b"), exo.Read(1, lambda x: x > 0, name="<i>")]
    trace = model.trace(
        "né", capture=["scores", "heads"], layers=[1, 3], positions=[-1, 2], edits=reads, gradient=exo.Loss()
    )
    trace.save(path)
    opened = exo.open_trace(path)
    for name in ("tokens", "pieces", "positions", "metric", "record", "adapter"):
        assert getattr(opened, name) == getattr(trace, name)
    assert (repr(opened), opened._repr_mimebundle_()) == (repr(trace), trace._repr_mimebundle_())
    for pick in [
        lambda each: each.logits,
        lambda each: np.stack(each.scores),
        lambda each: each.heads[-1],
        lambda each: np.stack(each.gradients.heads),
        lambda each: each.reads["a.b"][2],
        lambda each: each.reads["<i>"],
    ]:
        np.testing.assert_array_equal(pick(opened), pick(trace), strict=True)
    assert opened.logits.flags.writeable
    np.testing.assert_array_equal(load_file(path)["heads.3"], trace.heads[3])


def test_what_needs_a_model_says_so_and_a_replay_has_one(model, path):
    trace = model.generate("Hi", max_tokens=3, ignore_eos=True, capture="residual").trace
    trace.save(path)
    opened = exo.open_trace(path)
    for method in opened.lens, lambda: opened.attribute(5):
        with pytest.raises(exo.RequestError, match=r"runs on the ranks.*model\.replay\(trace\.record\)"):
            method()
    assert_close(model.replay(opened.record).lens().probs, trace.lens().probs)


def test_a_trace_without_rows_is_saved(model, path):
    options = {
        "logit_bias": {checkpoints.END: 100},
        "positions": "reply",
        "edits": exo.Read(0, abs, positions="reply"),
    }
    model.generate("Hi", max_tokens=3, capture=["attention", "residual"], **options).trace.save(path)
    assert (exo.open_trace(path).residual[0].shape, exo.open_trace(path).reads["abs"].shape) == (
        (0, 64),
        (0,),
    )


def test_version_1_opens_with_the_references_activations(tiny_folder):
    trace, seen = exo.open_trace(FIXTURE), {}
    Plain(tiny_folder).extend(
        trace.tokens, lambda site, layer, values, _: seen.update({(site, layer): values})
    )
    assert (trace.record["prompt"], trace.positions, trace.attention[1].shape) == ("Grüß", [0, 6], (4, 2, 7))
    assert_close(trace.residual[1], seen["residual", 1][[0, 6]])
    assert trace.reads["top"].tolist() == seen["residual", 2].argmax(-1).tolist()


def test_the_inspector_shows_a_saved_traces_attention():
    overview = TraceInspector(exo.open_trace(FIXTURE)).overview
    assert (overview["layers"], overview["heads"], overview["positions"]) == ([1], [4], [0, 6])


def rewrite(path, version="1", **changes):
    """The fixture with other tensors, and a checksum that is right."""
    with path.with_name("spool").open("w+b") as spool, path.open("wb") as file:
        writer = TensorWriter(spool)
        for name, array in (load_file(FIXTURE) | changes).items():
            if array is not None:
                writer.add(name, Tensor.of(array))
        writer.finish(file, {"format": "exo-jupyter-trace", "version": version})


@pytest.mark.parametrize(
    ("write", "complaint"),
    [
        (lambda path: None, "cannot be read .No such file"),
        (lambda path: path.write_text(json.dumps({})), "damaged: it has no safetensors header"),
        (lambda path: path.write_bytes(FIXTURE.read_bytes()[:-1]), "damaged: it has .* bytes of data"),
        (lambda path: path.write_bytes(FIXTURE.read_bytes()[:-1] + b"x"), "damaged: .*checksum"),
        (lambda path: save_file({"a": np.ones(1)}, path, {"format": "pt"}), r"not written by trace\.save"),
        (lambda path: rewrite(path, version="2"), "version 2 .* Upgrade"),
        (lambda path: rewrite(path, tokens=None), "'tokens' is missing"),
        (lambda path: rewrite(path, record=np.ones(2, np.uint8)), "damaged"),
        (lambda path: rewrite(path, positions=np.array([0, 7], np.int32)), "do not agree"),
        (lambda path: rewrite(path, **{"residual.1": np.ones((3, 64), np.float32)}), "is malformed"),
        (lambda path: rewrite(path, **{"residual.4": np.ones((2, 64), np.float32)}), "stray tensor"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(path, write, complaint):
    write(path)
    with pytest.raises(exo.RequestError, match=complaint):
        exo.open_trace(path)


def test_a_save_that_fails_keeps_the_old_file(path, monkeypatch):
    def fill_disk(*arguments):
        raise OSError(28, "No space left on device")

    path.write_text("old")
    monkeypatch.setattr("os.fsync", fill_disk)
    with pytest.raises(exo.RequestError, match=r"cannot be saved .*No space left"):
        exo.open_trace(FIXTURE).save(path)
    assert (path.read_text(), list(path.parent.iterdir())) == ("old", [path])
