"""Which weights a shard reads, in which forms, and which checkpoints it refuses."""

import gc
import json

import mlx.core as mx
import pytest
from mlx_lm import convert
from tokenizers import Tokenizer, models

from exo_jupyter.engines.base import Shard
from exo_jupyter.engines.checkpoint.folder import Checkpoint
from exo_jupyter.engines.checkpoint.tensor_names import layer_of
from exo_jupyter.engines.mlx.engine import MlxEngine
from exo_jupyter.protocol.errors import LoadError
from tests.engines.mlx.architectures import config_of, random_weights, save_checkpoint, write_checkpoint
from tests.engines.mlx.pipeline import assert_same, load_shard, load_shards, split_logits, whole_logits


def converted(name, folder, **options):
    sizes = {"hidden_size": 64, "head_dim": 32, "moe_intermediate_size": 64}
    source = write_checkpoint(name, folder / "source", dtype="bfloat16", **sizes)
    Tokenizer(models.WordLevel({"a": 0}, unk_token="a")).save(str(source / "tokenizer.json"))
    (source / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))
    convert(str(source), str(folder / "converted"), quantize=True, **options)
    return folder / "converted"


def edited(name, folder, edit, **options):
    config = config_of(name)
    weights = random_weights(config)
    edit(weights)
    return save_checkpoint(folder, config, weights, **options)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {"q_bits": 4}),
        ("llama+tied", {"q_bits": 8}),
        ("llama", {"quant_predicate": "mixed_3_6"}),
        ("llama", {"q_mode": "mxfp4"}),
        ("qwen3_moe", {"q_bits": 4}),
        ("gpt_oss", {"q_mode": "mxfp4"}),
    ],
    ids=str,
)
def test_quantised_checkpoints_give_whole_logits_and_stay_packed(name, options, tmp_path):
    folder = converted(name, tmp_path, **options)
    assert_same(split_logits(load_shards(folder, [0, 1, 3, 4])), whole_logits(folder))
    tensors = Checkpoint(folder).tensors.values()
    assert any(info.dtype == "U32" for info in tensors)
    middle = sum(info.nbytes for info in tensors if layer_of(info.name) in (1, 2))
    assert load_shard(folder, range(1, 3)).weight_bytes == middle


@pytest.mark.parametrize(("name", "bits"), [("llama+tied", 8), ("qwen3_moe", 4)])
def test_quantising_while_loading_gives_what_converting_does(name, bits, tmp_path):
    folder = converted(name, tmp_path, q_bits=bits)
    shards = load_shards(tmp_path / "source", [0, 1, 3, 4], bits=bits)
    assert_same(split_logits(shards), whole_logits(folder))
    assert shards[1].weight_bytes == load_shard(folder, range(1, 3)).weight_bytes


def test_float32_widens_the_scales_of_a_quantised_checkpoint_and_not_its_packed_weights(tmp_path):
    folder = converted("llama", tmp_path, q_bits=4)
    assert_same(
        split_logits(load_shards(folder, [0, 2, 4], dtype="float32")), whole_logits(folder, dtype=mx.float32)
    )


def test_packed_weights_whose_scales_are_in_an_absent_file_fail_only_their_own_shard(tmp_path):
    folder = converted("llama", tmp_path, q_bits=4)
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    weights = mx.load(str(folder / "model.safetensors"))
    scales = "model.layers.3.mlp.up_proj.scales"
    del weights[scales]
    mx.eval(weights)
    mx.save_safetensors(str(folder / "model.safetensors"), weights)
    index["weight_map"][scales] = "model-scales.safetensors"
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    load_shard(folder, range(3))
    with pytest.raises(LoadError, match=r"model-scales\.safetensors"):
        load_shard(folder, range(3, 4))


@pytest.fixture(scope="module")
def wide_folder(tmp_path_factory):
    sizes = {"hidden_size": 256, "intermediate_size": 512}
    return write_checkpoint("llama", tmp_path_factory.mktemp("wide"), 1024, dtype="bfloat16", **sizes)


@pytest.mark.parametrize("dtype", ["auto", "float16", "float32"])
@pytest.mark.parametrize(
    ("layers", "outside"),
    [
        (range(1), {"model.embed_tokens.weight"}),
        (range(1, 3), set()),
        (range(3, 4), {"model.norm.weight", "lm_head.weight"}),
    ],
)
def test_a_shard_reads_and_holds_only_its_own_weights(layers, outside, dtype, wide_folder):
    checkpoint = Checkpoint(wide_folder)
    sizes = [
        info.nbytes
        * (2 if dtype == "float32" and (len(info.shape) == 1 or mx.default_device() != mx.cpu) else 1)
        for name, info in checkpoint.tensors.items()
        if name in outside or layer_of(name) in layers
    ]
    total, reports = sum(sizes), []
    gc.collect()
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    engine = MlxEngine(checkpoint, Shard(layers, dtype), lambda *report: reports.append(report))
    assert engine.weight_bytes == total
    assert total <= mx.get_active_memory() - before < 1.1 * total
    assert mx.get_peak_memory() - before < 1.1 * total + max(sizes)
    assert (reports[0], reports[-1]) == (("reading weights", 0, total), ("reading weights", total, total))


@pytest.mark.parametrize("kept", [None, 0, 20, -1], ids=["absent", "empty", "half a header", "truncated"])
def test_a_damaged_file_fails_only_the_shard_that_needs_it(kept, tmp_path):
    folder = write_checkpoint("llama", tmp_path, file_per_layer=True)
    expected, last = whole_logits(folder), load_shard(folder, range(2, 4))
    file = folder / "model-3.safetensors"
    content = file.read_bytes()
    file.unlink()
    if kept is not None:
        file.write_bytes(content[:kept])
    assert_same(split_logits([load_shard(folder, range(2)), last]), expected)
    with pytest.raises(LoadError, match=r"model-3\.safetensors"):
        load_shard(folder, range(2, 4))


def test_experts_are_stacked_although_the_first_layers_file_is_absent(tmp_path):
    def unstack(weights):
        for name in [name for name in weights if ".switch_mlp." in name]:
            for number, expert in enumerate(weights.pop(name)):
                weights[name.replace("switch_mlp", f"experts.{number}")] = expert

    folder = edited("qwen3_moe", tmp_path, unstack, file_per_layer=True)
    expected, first = whole_logits(folder), load_shard(folder, range(1))
    (folder / "model-0.safetensors").unlink()
    assert_same(split_logits([first, load_shard(folder, range(1, 4))]), expected)


@pytest.mark.parametrize("indexed", [True, False])
def test_a_head_in_an_unreadable_file_is_not_taken_for_a_tied_one(indexed, tmp_path):
    folder = edited("gemma3_text", tmp_path, lambda weights: weights.pop("lm_head.weight"))
    (folder / "model.safetensors").rename(folder / "model-1.safetensors")
    (folder / "model-2.safetensors").write_bytes(b"")
    if indexed:
        places = dict.fromkeys(Checkpoint(folder).tensors, "model-1.safetensors")
        index = {"weight_map": places | {"lm_head.weight": "model-2.safetensors"}}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    load_shard(folder, range(2))
    with pytest.raises(LoadError, match=r"model-2\.safetensors"):
        load_shard(folder, range(2, 4))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (
            lambda w: w.pop("model.layers.2.mlp.up_proj.weight"),
            r"lacks the tensor model\.layers\.2\.mlp\.up_proj",
        ),
        (lambda w: w.pop("lm_head.weight"), r"lacks the tensor lm_head\.weight"),
        (lambda w: w.update({"model.norm.weight": mx.ones(1)}), r"model\.norm\.weight.*\(1,\).*\(32,\)"),
        (
            lambda w: w.update({"model.layers.2.mlp.up_proj.bias": mx.ones(64)}),
            r"not call for: .*up_proj\.bias",
        ),
    ],
    ids=["lacks a layer's tensor", "lacks the head", "wrong shape", "unknown tensor"],
)
def test_a_checkpoint_that_does_not_match_its_config_is_refused(edit, message, tmp_path):
    with pytest.raises(LoadError, match=message):
        load_shard(edited("llama", tmp_path, edit), range(2, 4))


def test_gpt2_as_transformers_saves_it(tmp_path):
    def respell(weights):
        for name in list(weights):
            weight = weights.pop(name)
            is_conv1d = ".h." in name and weight.ndim == 2
            weights[name.replace("model.", "transformer.", 1)] = weight.T if is_conv1d else weight
        weights["lm_head.weight"] = weights["transformer.wte.weight"]
        weights["transformer.h.0.attn.bias"] = mx.ones((1, 1, 8, 8))
        weights["transformer.h.0.attn.masked_bias"] = mx.array(-1e4)

    engines = load_shards(edited("gpt2", tmp_path / "prefixed", respell), [0, 2, 4])
    assert_same(split_logits(engines), whole_logits(write_checkpoint("gpt2", tmp_path / "plain")))


def test_the_newer_spelling_of_rope_settings_is_honoured(tmp_path):
    rope = {"rope_type": "default", "rope_theta": 10.0}
    engines = load_shards(write_checkpoint("llama", tmp_path / "new", rope_parameters=rope), [0, 4])
    assert_same(
        split_logits(engines), whole_logits(write_checkpoint("llama", tmp_path / "old", rope_theta=10.0))
    )
