"""Finding the legal cuts, also in model code that the survey was not written for."""

import json

import mlx.core as mx
import pytest

from exo_jupyter.engines.checkpoint.folder import Checkpoint
from exo_jupyter.engines.mlx.survey import survey
from exo_jupyter.protocol.errors import LoadError
from exo_jupyter.protocol.model_spec import Survey
from tests.engines.mlx.architectures import config_of, random_weights, save_checkpoint, write_checkpoint
from tests.engines.mlx.pipeline import assert_same, load_shard, load_shards, split_logits, whole_logits

_OWN_CODE = """
import mlx.core as mx
from mlx_lm.models import llama
from mlx_lm.models.llama import ModelArgs

class Model(llama.Model):
    def __call__(self, tokens, cache):
        h = self.model.embed_tokens(tokens)
        mask = llama.create_attention_mask(h, cache[0])
        seen = []
        for i, layer in enumerate(self.layers):
            h = layer(h, mask, cache[i])
            seen.append(mx.array(h))
            {between}
        return self.lm_head(self.model.norm({final}))
"""


def with_own_code(folder, between="pass", final="h"):
    write_checkpoint("llama", folder, model_file="own.py")
    (folder / "own.py").write_text(_OWN_CODE.format(between=between, final=final))
    return folder


def without_weights(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors").write_bytes(b"")
    return Checkpoint(folder)


@pytest.mark.parametrize(
    ("code", "cuts"),
    [
        ({"between": "h *= 0.5"}, (1, 2, 3)),
        ({"between": "if i == 1: h = h + seen[0]"}, (1, 3)),
        ({"final": "h + seen[1]"}, (1, 2)),
        ({"between": "if i == 2: h = h * cache[1].offset"}, (1,)),
        ({"between": "if i == 2 and tokens.size == 1: h = h + seen[0]"}, (1,)),
        ({"between": "if i < 3: h = self.layers[i + 1].input_layernorm(h)"}, (1, 2, 3)),
        ({"final": "mx.cumsum(h, axis=1)"}, (1, 2, 3)),
    ],
    ids=["in place", "skip", "skip to the head", "late offset", "skip in decoding", "norm", "mixing head"],
)
def test_cuts_in_a_models_own_code(code, cuts, tmp_path):
    folder = with_own_code(tmp_path, **code)
    assert survey(Checkpoint(folder), Survey(str(folder), trust_remote_code=True))[0].cuts == cuts
    expected = whole_logits(folder)
    for cut in cuts:
        assert_same(split_logits(load_shards(folder, [0, cut, 4], trust_remote_code=True)), expected)


def test_a_models_own_code_does_not_run_without_trust(tmp_path):
    folder = with_own_code(tmp_path)
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w').close()")
    with pytest.raises(LoadError, match="trust_remote_code=True"):
        survey(Checkpoint(folder), Survey(str(folder)))[0]
    with pytest.raises(LoadError, match="trust_remote_code=True"):
        load_shard(folder, range(4))
    assert not (folder / "ran").exists()


@pytest.mark.parametrize(
    ("name", "layers", "message"),
    [
        ("gemma3n", range(3), r"before layer 3: layers 2 to 5 share keys .* one of \[1, 2\]"),
        ("nanbeige+looped", range(2, 4), r"before layer 2: .* each of its layers once.* Use one rank"),
        ("llama", range(2, 5), r"layers 2 to 4 of a model that has 4"),
    ],
)
def test_the_engine_refuses_an_illegal_range_with_the_reason(name, layers, message, tmp_path):
    with pytest.raises(LoadError, match=message):
        load_shard(write_checkpoint(name, tmp_path), layers)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "made_up"}, "'made_up'.* is not supported"),
        ({"model_type": "cache"}, "'cache'.* is not supported"),
        ({"model_type": "qwen", "num_attention_heads": "two"}, "cannot build the qwen model"),
    ],
)
def test_a_config_that_cannot_be_built_is_a_load_error(change, message, tmp_path):
    config = config_of("llama")
    folder = save_checkpoint(tmp_path, config | change, random_weights(config))
    with pytest.raises(LoadError, match=message):
        survey(Checkpoint(folder), Survey(str(folder)))[0]
    with pytest.raises(LoadError, match=message):
        load_shard(folder, range(4))


@pytest.mark.skipif(mx.metal.is_available(), reason="the model runs here")
def test_a_model_that_needs_metal_says_so(tmp_path):
    checkpoint = without_weights(tmp_path, config_of("llama") | {"model_type": "bitnet"})
    with pytest.raises(LoadError, match="'bitnet' needs Metal"):
        survey(checkpoint, Survey(str(checkpoint.folder)))[0]


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("deepseek_v32", {"hidden_size": 7168, "n_routed_experts": 256, "moe_intermediate_size": 2048}),
        ("dbrx", {"d_model": 1024, "n_layers": 61}),  # its code evaluates in mid-pass
    ],
)
def test_a_large_model_is_surveyed_from_its_config_and_nothing_is_computed(name, sizes, tmp_path):
    checkpoint = without_weights(tmp_path, config_of(name, 129280, num_hidden_layers=61, **sizes))
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    found = survey(checkpoint, Survey(str(checkpoint.folder)))[0]
    assert (found.n_layers, found.vocab_size, found.cuts) == (61, 129280, tuple(range(1, 61)))
    assert mx.get_peak_memory() - before < 200e6  # pages of the many scalars in the graph
