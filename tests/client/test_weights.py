"""A model's weights, settings and sizes. `tests/references` compares them with transformers'."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import exo_jupyter as exo
from exo_jupyter.conformance import checkpoints
from exo_jupyter.rank.llm import model_runner
from exo_jupyter.rank.llm import weights as served
from tests.engines.mlx.architectures import write_checkpoint
from tests.support.engines import needs_cpu
from tests.support.losses import kill_in_next_call

pytestmark = pytest.mark.ranks_in_threads

CONFIG, TENSORS = checkpoints.llama()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return checkpoints.write(tmp_path_factory.mktemp("weights"), CONFIG, TENSORS, lambda name: len(name) % 3)


@pytest.fixture(
    scope="module",
    params=[
        pytest.param({"engine": ["cpu", "mlx", "cpu"]}, marks=needs_cpu, id="pipeline"),
        pytest.param({"engine": "cpu", "ranks": 2, "strategy": "tensor"}, marks=needs_cpu, id="tensor"),
        pytest.param({"engine": "mlx", "ranks": 1}, marks=pytest.mark.slow, id="mlx"),
    ],
)
def model(request, folder):
    with exo.load(folder, name="weights", **request.param) as model:
        yield model


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(served, "PART_VALUES", 64 * 23)


def test_the_matrices_are_the_files_in_one_layout(model, small_parts):
    w = model.weights
    assert_array_equal(w.embedding, TENSORS["model.embed_tokens.weight"], strict=True)
    assert_array_equal(w.unembedding, TENSORS["lm_head.weight"], strict=True)
    for layer in 0, 2, -1:
        stored = {n.split(".")[-2]: each for n, each in TENSORS.items() if f".{layer % 4}." in n}
        for name, matrix in ("q_proj", w.query(layer)), ("k_proj", w.key(layer)), ("v_proj", w.value(layer)):
            assert matrix.shape == (4 if name == "q_proj" else 2, 64, 16)
            assert_array_equal(matrix[1], stored[name][16:32].T)
        assert_array_equal(w.output(layer), stored["o_proj"].T.reshape(4, 16, 64))
        assert_array_equal(w.mlp_output(layer), stored["down_proj"].T)


def test_every_tensor_comes_as_the_checkpoint_has_it(model, small_parts):
    w = model.weights
    assert sorted(w.names) == sorted(TENSORS) == sorted(w)
    for name, tensor in TENSORS.items():
        assert_array_equal(w[name], tensor, strict=True)


def test_the_settings_and_sizes(model):
    assert (model.hidden_size, model.n_heads, model.n_kv_heads, model.head_dim) == (64, 4, 2, 16)
    assert (model.config["intermediate_size"], model.config["hidden_act"]) == (128, "silu")
    model.config.clear()
    assert model.config["model_type"] == "llama"


def test_it_displays_its_shapes(model):
    text = model.weights._repr_mimebundle_()["text/plain"]
    assert all(each in text for each in ("key(layer)", "(2, 64, 16)", "model.layers.*.mlp.up_proj.weight"))
    assert ".mlp_output(layer)" in repr(model.weights)


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda w: w.query(4), "There is no layer 4"),
        (lambda w: w.output("all"), "layer must be a whole number"),
        (lambda w: w["model.norm.weights"], "Did you mean 'model.norm.weight'"),
        (lambda w: w[0], "chosen by its name"),
    ],
)
def test_a_mistake_is_refused(model, ask, message):
    with pytest.raises(exo.RequestError, match=message):
        ask(model.weights)


def test_an_array_that_would_not_fit_is_refused(model, monkeypatch):
    monkeypatch.setattr("exo_jupyter.client.weights.room_for_arrays", lambda: 50_000)
    assert model.weights.output(0).nbytes < 50_000
    with pytest.raises(exo.RequestError, match="The embedding matrix would take"):
        model.weights.embedding  # noqa: B018


@pytest.mark.parametrize("engine", [pytest.param("cpu", marks=needs_cpu), "mlx"])
def test_matrices_that_were_quantised_while_loading_are_those_that_it_computes_with(folder, engine):
    name = "model.layers.3.mlp.down_proj.weight"
    with exo.load(folder, ranks=2, engine=engine, bits=4, dtype="float32", name="rounded") as model:
        trace = model.trace("Some text", capture=["neurons", "mlp_output"])
        matrix = model.weights.mlp_output(3)
        assert_array_equal(model.weights[name], TENSORS[name])
    np.testing.assert_allclose(trace.neurons[3] @ matrix, trace.mlp_output[3], atol=1e-3)
    assert 0.005 < np.abs(matrix - TENSORS[name].T).max() < 0.1


@pytest.mark.slow
def test_a_layer_that_lacks_a_matrix_says_why(tmp_path):
    checkpoints.write_tokenizer(write_checkpoint("qwen3_next", tmp_path, 260))
    with exo.load(tmp_path, engine="mlx", ranks=1, name="hybrid") as model:
        assert model.weights.output(3).shape == (model.n_heads, model.head_dim, model.hidden_size)
        for ask, message in (model.weights.query, "no query matrix"), (model.weights.mlp_output, "experts"):
            with pytest.raises(exo.RequestError, match=message):
                ask(0)


def test_they_outlast_a_lost_rank_but_an_overwritten_file_is_not_read(tmp_path, monkeypatch):
    with exo.load(checkpoints.write(tmp_path, CONFIG, TENSORS), ranks=2, name="changing") as model:
        kill_in_next_call(monkeypatch, model_runner, "tensor_part", model.ranks[1].pid)
        with pytest.warns(exo.RestartWarning):  # so the relaunch is over before the files change
            assert_array_equal(model.weights["model.norm.weight"], np.ones(64))
        checkpoints.write(tmp_path, CONFIG, {name: 2 * each for name, each in TENSORS.items()})
        with pytest.raises(exo.RequestError, match="has changed or gone since the model was loaded"):
            model.weights["model.norm.weight"]
        assert_array_equal(model.weights.unembedding, TENSORS["lm_head.weight"])
