"""The one mechanism by which `torch` splits transformers' models, on families that strain it in turn."""

import json
from functools import cache, partial

import numpy as np
import pytest
from safetensors.numpy import load_file

from exo_jupyter.engines.base import Segment, Shard
from exo_jupyter.engines.checkpoint.config_reader import Unsupported
from exo_jupyter.engines.checkpoint.folder import Checkpoint
from exo_jupyter.engines.registry import engine_survey, make_engine
from exo_jupyter.protocol.arrays import Boundary, Tensor
from exo_jupyter.protocol.errors import LoadError
from exo_jupyter.protocol.model_spec import Survey
from tests.engines.reference import tiny
from tests.engines.reference.tiny import TOKENS
from tests.support.engines import needs

pytestmark = [pytest.mark.slow, needs("torch")]

RIGHT = tiny.Verdict("right")
rarely = partial(pytest.param, marks=pytest.mark.exhaustive)


class Tiny:
    """A tiny checkpoint, with transformers' logits for it. Its shards are loaded once."""

    def __init__(self, model_type, folder, **settings):
        from tests.engines.reference import sweep
        from tests.engines.reference.configs.causal import tiny_settings

        self.folder = folder
        self.reference = sweep.make(model_type, tiny_settings(model_type) | settings, folder)[-1]
        self.shard = cache(self._shard)

    def structure(self, **options):
        return engine_survey("torch")(Checkpoint(self.folder), Survey(str(self.folder), **options))[0]

    def _shard(self, start, stop, dtype="float32"):
        shard = Shard(range(start, stop), dtype)
        return make_engine("torch", Checkpoint(self.folder), shard, lambda *_: None)


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    return cache(lambda kind, **settings: Tiny(kind, tmp_path_factory.mktemp(kind), **settings))


def run(shards, start, stop, rows=None, **options):
    """What the last of these shards yields for some of the tokens."""
    result, rows = None, range(stop - start) if rows is None else rows
    for shard in shards:
        (result,) = shard.forward([Segment(0, start, TOKENS[start:stop], rows, result, **options)])
        if isinstance(result, Exception):
            raise result
    return result


def in_chunks(shards):
    return np.concatenate([run(shards, *ends) for ends in [(0, 9), (9, 20), (20, 21), (21, 22)]])


@pytest.mark.parametrize(
    "model_type",
    [
        "llama",
        "bloom",  # its layers return tuples
        rarely("lfm2"),  # its positions come from a recurrent layer's count
        "mamba",  # its mixers forget their state if a later chunk has several tokens
        rarely("bamba"),  # it begins each chunk at position 0, unless it is told
        rarely("mamba2"),  # its decode step passes over time_step_limit
        rarely("gemma3n_text"),  # four streams cross a cut, and every layer reads the embeddings
    ],
)
def test_two_shards_give_the_logits_of_one_pass_of_transformers(load, model_type):
    model = load(model_type)
    count = json.loads((model.folder / "config.json").read_text()).get("num_hidden_layers", 4)
    assert tiny.compare(in_chunks([model.shard(0, 2), model.shard(2, count)]), model.reference(22)) == RIGHT


def test_what_the_loop_does_between_layers_is_done_once(load, monkeypatch):
    """No model that can be cut does so today. Llama's loop takes a slice of its list, which is the way in."""
    import torch

    def scaling(layer):
        return lambda hidden, **more: layer(hidden.mul_(1.5), **more)

    model, plain = load("llama"), torch.nn.ModuleList.__getitem__
    unscaled = model.reference(22)
    monkeypatch.setattr(
        torch.nn.ModuleList,
        "__getitem__",
        lambda self, at: map(scaling, plain(self, at)) if isinstance(at, slice) else plain(self, at),
    )
    wanted = model.reference.__wrapped__(22)
    assert tiny.compare(wanted, unscaled) != RIGHT
    assert tiny.compare(in_chunks([model.shard(0, 3), model.shard(3, 4)]), wanted) == RIGHT


def test_a_shard_holds_only_its_own_weights(load):
    model = load("llama")
    stored = load_file(model.folder / "model.safetensors")
    later = ("model.layers.2.", "model.layers.3.", "model.norm.", "lm_head.")
    assert model.shard(2, 4).weight_bytes == sum(x.nbytes for k, x in stored.items() if k.startswith(later))


def test_a_weight_that_is_not_loaded_cannot_be_read(load):
    import torch

    from exo_jupyter.engines.torch.absent_weights import mark_absent
    from exo_jupyter.engines.torch.loading.skeleton import skeleton

    model = skeleton(Checkpoint(load("llama").folder))
    mark_absent(model, torch.device("cpu"))
    with pytest.raises(
        RuntimeError, match=r"reads model\.layers\.1\.mlp\.gate_proj\.weight, which this rank"
    ):
        model.model.layers[1].mlp(torch.ones(1, 1, model.config.hidden_size))


def test_only_the_wanted_rows_are_returned(load):
    model = load("gpt2")  # its head goes by the shape of the tokens
    shards = [model.shard(0, 2), model.shard(2, 4)]
    assert tiny.compare(run(shards, 0, 9, [2, 8]), model.reference(22)[[2, 8]]) == RIGHT
    assert run(shards, 9, 12, []).shape == (0, 64)


def test_a_pass_stops_at_its_depth(load):
    shard = load("llama").shard(0, 2)
    run([shard], 0, 9, [])
    both = shard.cache_bytes(0)
    run([shard], 0, 9, [], depth=1)
    run([shard], 9, 10, [], depth=1)
    assert shard.cache_bytes(0) == both // 2


def test_a_residual_crosses_plainly_and_is_taken_in_any_float_type(load):
    model = load("bloom")
    sent = run([model.shard(0, 2, "bfloat16")], 0, 9)
    assert (sent.layout, [(x.dtype, x.shape) for x in sent.tensors]) == (None, [("bfloat16", (1, 9, 32))])
    widened = Boundary((Tensor.of(sent.tensors[0].floats()),))
    last = model.shard(2, 4)
    ours = last.forward([Segment(n, 0, TOKENS[:9], [8], each) for n, each in enumerate([sent, widened])])
    assert np.array_equal(*ours)
    assert tiny.compare(ours[0], model.reference(22)[8:9], 0.05) == RIGHT


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"tokens": [64]}, "ids go from 0 to 63"),
        ({"rows": [1]}, "not within a segment of 1"),
        ({"start": 12}, "cannot go on at position 12"),
        ({"hidden": None}, "no hidden state"),
        ({"hidden": Boundary((Tensor.of(np.ones((1, 1, 31), np.float32)),))}, r"(1, 1, 31)"),
    ],
)
def test_a_segment_fails_alone(load, changes, words):
    model = load("llama")
    first, last = model.shard(0, 2), model.shard(2, 4)
    run([first, last], 0, 9)
    last.fork(0, 1, 9)
    good = {"start": 9, "tokens": TOKENS[9:10], "rows": [0], "hidden": run([first], 9, 10)}
    failure, logits = last.forward([Segment(1, **good | changes), Segment(0, **good)])
    assert words in str(failure)
    assert tiny.compare(logits, model.reference(22)[9:10]) == RIGHT


def test_a_token_that_takes_no_position_is_refused(load):
    model = load("roberta", pad_token_id=1)
    (failure,) = model.shard(0, 2).forward([Segment(0, 0, [5, 1, 9])])
    assert "padding token, 1, no position" in str(failure)


def test_layers_that_share_keys_are_not_parted(load):
    model = load("gemma3n_text")
    structure = model.structure()
    assert (structure.cuts, structure.plain_cuts, structure.all_embed) == ((1, 2), (), True)
    with pytest.raises(LoadError, match="before layer 4: layers 2 to 5 share keys"):
        model.shard(0, 4)


@pytest.mark.exhaustive
def test_a_model_that_repeats_its_layers_runs_on_one_rank(load):
    model = load("hrm_text", H_cycles=1, L_cycles=2)
    structure = model.structure()
    assert not structure.cuts
    assert tiny.compare(in_chunks([model.shard(0, structure.n_layers)]), model.reference(22)) == RIGHT


@pytest.mark.parametrize(
    ("model_type", "settings", "words"),
    [
        ("bert", {"is_decoder": False}, "not a causal language model"),
        rarely("recurrent_gemma", {}, "state in themselves"),
        rarely("moshi", {"sliding_window": 4}, "other logits when it goes on from a cache"),
        ("llama", {"sliding_window": 16}, "keeps to its sliding_window"),  # longer than a trial
        rarely("big_bird", {"attention_type": "block_sparse"}, "exchanges its modules"),
    ],
)
def test_a_model_that_cannot_be_right_is_refused(load, model_type, settings, words):
    with pytest.raises(Unsupported, match=words):
        load(model_type, **settings).structure()


@pytest.mark.parametrize("options", [{"strategy": "tensor"}, {"cache_bits": 8}])
def test_an_option_that_cannot_be_served_is_declined(load, options):
    with pytest.raises(Unsupported, match=r"divide a layer|no keys or values"):
        load("mamba").structure(**options)


def test_products_with_mock_weights_are_those_of_the_matrices_written_out():
    import torch

    from exo_jupyter.engines.torch.mock_weights import mock_weights

    model = torch.nn.Linear(300, 200, device="meta")
    inputs = torch.randn(5, 300, generator=torch.Generator().manual_seed(0))
    with mock_weights(model):
        weight, bias = model.weight, model.bias
        found = [model(inputs), weight @ inputs.T, inputs.double() @ weight.double().T]
    assert model.weight.is_meta
    assert weight.untyped_storage().nbytes() < weight.numel() / 10
    product = inputs.numpy() @ weight.numpy().T
    for ours, wanted in zip(found, [product + bias.numpy(), product.T, product], strict=True):
        np.testing.assert_allclose(ours.numpy(), wanted, atol=1e-5)


@pytest.mark.exhaustive
def test_a_model_of_hundreds_of_billions_of_weights_is_traced_without_them(tmp_path):
    from transformers import DeepseekV3Config

    from exo_jupyter.engines.torch.dataflow import structure_of
    from exo_jupyter.engines.torch.dry_run import dry_run

    DeepseekV3Config(
        num_hidden_layers=4, first_k_dense_replace=1, moe_intermediate_size=16384
    ).save_pretrained(tmp_path)
    tiny.write(tmp_path, json.loads((tmp_path / "config.json").read_text()), {"lm_head.weight": (1, 1)})
    found = dry_run(Checkpoint(tmp_path), "bfloat16", trust_remote_code=False)
    assert found.model.num_parameters() > 200e9
    assert structure_of(found.flow).plain_cuts == (1, 2, 3)
