"""Every architecture, cut wherever the survey allows, against the whole model."""

import shutil

import mlx.core as mx
import numpy as np
import pytest

from exo_jupyter.engines.checkpoint.config_reader import first_count
from exo_jupyter.engines.checkpoint.folder import Checkpoint
from exo_jupyter.engines.mlx.survey import survey
from exo_jupyter.protocol.model_spec import Survey
from tests.engines.mlx.architectures import CONFIGS, N_LAYERS, RESTRICTED_CUTS, write_checkpoint
from tests.engines.mlx.pipeline import (
    assert_same,
    batched_logits,
    load_shard,
    load_shards,
    model_logits,
    split_logits,
    whole_logits,
    whole_model,
)

# One of each way in which a model's loop treats its layers and caches, and then the best-known others.
_VARIED = {"deepseek_v32", "gemma3n", "gpt2", "gpt_oss", "nemotron_h"}
_QUICK = {*_VARIED, *RESTRICTED_CUTS}
_QUICK.update(
    [
        "baichuan_m1",
        "bailing_moe_linear",
        "deepseek_v3",
        "falcon_h1",
        "gemma3_text",
        "hunyuan+shared",
        "jamba",
    ],
    [
        "kimi_k3+residuals",
        "lfm2",
        "llama",
        "llama+sliding",
        "llama4",
        "longcat_flash_ngram",
        "mamba2",
        "minimax",
    ],
    ["nemotron-nas", "openelm", "qwen3_5", "qwen3_moe", "recurrent_gemma", "rwkv7", "talkie"],
)
# Two sequences that prefill together, and then decode at different positions, each beside the other's chunk.
_RAGGED = [
    [([3, 14, 15, 9, 26], [4]), ([8], [0]), ([32], [0]), ([38, 2], [1])],
    [([7, 1], []), ([40], [0]), ([5, 6, 11], [0, 2]), ([19], [0])],
]


def every_architecture(quick):
    others = pytest.mark.exhaustive
    names = [pytest.param(name, marks=() if name in quick else others) for name in sorted(CONFIGS)]
    return pytest.mark.parametrize("name", names)


def shape_of(name):
    n_layers = first_count(CONFIGS[name], "num_layers", "num_hidden_layers") or N_LAYERS
    return n_layers, RESTRICTED_CUTS.get(name, tuple(range(1, n_layers)))


@every_architecture(_QUICK)
def test_all_legal_cuts_at_once_give_whole_logits_alone_and_in_a_batch(name, tmp_path):
    folder = write_checkpoint(name, tmp_path)
    n_layers, cuts = shape_of(name)
    mx.enable_compile()  # as in real use: it changes the graph, and the survey evaluates none of it
    found = survey(Checkpoint(folder), Survey(str(folder)))[0]
    mx.disable_compile()
    assert (found.n_layers, found.vocab_size, found.cuts) == (n_layers, 64, cuts)
    assert bool(found.cuts_reason) == (name in RESTRICTED_CUTS)
    engines = load_shards(folder, [0, *cuts, n_layers])
    model = whole_model(folder)
    assert_same(split_logits(engines), model_logits(model))
    for logits, steps in zip(batched_logits(engines, _RAGGED), _RAGGED, strict=True):
        assert_same(logits, model_logits(model, steps))


@every_architecture(_VARIED)
def test_no_cut_and_each_cut_alone_give_whole_logits(name, tmp_path):
    folder = write_checkpoint(name, tmp_path)
    n_layers, cuts = shape_of(name)
    expected = whole_logits(folder)
    for edges in [[0, n_layers], *([0, cut, n_layers] for cut in cuts)]:
        assert_same(split_logits(load_shards(folder, edges)), expected)


@every_architecture(_VARIED)
def test_bfloat16_shards_with_only_their_own_files_equal_one_rank_bit_for_bit(name, tmp_path):
    whole = write_checkpoint(name, tmp_path / "whole", dtype="bfloat16", file_per_layer=True)
    n_layers, cuts = shape_of(name)
    cut = cuts[len(cuts) // 2] if cuts else n_layers
    engines = []
    for layers in filter(None, [range(cut), range(cut, n_layers)]):
        folder = shutil.copytree(whole, tmp_path / str(layers.start))
        for layer in set(range(n_layers)) - set(layers):
            (folder / f"model-{layer}.safetensors").unlink(missing_ok=True)
        engines.append(load_shard(folder, layers))
    expected = split_logits(load_shards(whole, [0, n_layers]))
    assert np.isfinite(expected).all()
    np.testing.assert_array_equal(split_logits(engines), expected)
