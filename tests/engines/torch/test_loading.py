"""What a rank reads from a checkpoint, against what `from_pretrained` makes of the same files."""

import json
import os
import shutil
import subprocess
import sys
from itertools import pairwise

import pytest

pytest.importorskip("torch")

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

from exo_jupyter.cluster.weights.transfer_plan import needed_files
from exo_jupyter.conformance import checkpoints
from exo_jupyter.engines.base import Segment, Shard
from exo_jupyter.engines.checkpoint.config_reader import Unsupported
from exo_jupyter.engines.checkpoint.folder import Checkpoint
from exo_jupyter.engines.checkpoint.weight_digests import layer_digests
from exo_jupyter.engines.checkpoint.weight_map import divide
from exo_jupyter.engines.torch.engine import TorchEngine
from exo_jupyter.engines.torch.loading.footprint import Footprint
from exo_jupyter.engines.torch.loading.skeleton import decoder_layers, skeleton, text_part
from exo_jupyter.engines.torch.loading.weights import check_tensors, read_parameters
from exo_jupyter.plugins.torch import ENGINE
from exo_jupyter.protocol.errors import LoadError
from exo_jupyter.protocol.files import File, Manifest
from exo_jupyter.protocol.plans import PlannedRankInfo
from tests.engines.reference import on_torch, oracle, tiny
from tests.engines.reference.configs.causal import MODEL_TYPES
from tests.support.engines import surveyed

pytestmark = pytest.mark.slow

CPU, TOKENS = torch.device("cpu"), tiny.TOKENS[:9]
# Fused experts, float32 modules, a tied bias, a wrapper, a buffer that is reset, sinusoids, split tensors.
QUICK = ("mixtral", "gpt_oss", "roberta", "llava", "zaya", "xglm", "hrm_text")
OWN_CODE = """
from pathlib import Path
import torch
from transformers import LlamaForCausalLM

Path({mark!r}).touch()

class {name}(LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        {extra}

    def forward(self, *args, **kwargs):
        output = super().forward(*args, **kwargs)
        output.logits = 2 * output.logits
        return output
"""


def quietly(*_):
    pass


def loaded(folder, dtype="auto", trust=False):
    checkpoint = Checkpoint(folder)
    model = skeleton(checkpoint, dtype, trust)
    check_tensors(model, checkpoint)
    read_parameters(model, checkpoint, list(filter(text_part(model), model.state_dict())), CPU, quietly)
    return model


def tensors_of(model):
    return dict(model.named_parameters(remove_duplicate=False)) | dict(
        model.named_buffers(remove_duplicate=False)
    )


def assert_as_from_pretrained(folder, dtype="float32"):
    ours = loaded(folder, dtype)
    theirs = tensors_of(type(ours).from_pretrained(folder, dtype=dtype))
    wanted = {name: theirs[name] for name in filter(text_part(ours), theirs)}
    assert len(wanted) > 5
    torch.testing.assert_close({name: tensors_of(ours)[name] for name in wanted}, wanted, rtol=0, atol=0)


def rewrite(folder, change=lambda weights: weights, writer="pt", **settings):
    weights = change(load_file(folder / "model.safetensors"))
    save_file({name: each.clone() for name, each in weights.items()}, folder / "new", {"format": writer})
    (folder / "new").replace(folder / "model.safetensors")
    (folder / "config.json").write_text(
        json.dumps(json.loads((folder / "config.json").read_text()) | settings)
    )
    return folder


def without(name):
    return lambda weights: {key: each for key, each in weights.items() if key != name}


def saved(model_type, folder):
    on_torch.make(model_type, folder)
    return folder


@pytest.fixture
def llama(tmp_path):
    return checkpoints.write_random(tmp_path / "llama", layers=2)


@pytest.mark.parametrize("model_type", QUICK)
def test_every_parameter_and_buffer_is_what_transformers_loads(model_type, tmp_path):
    assert_as_from_pretrained(saved(model_type, tmp_path), "float16")


@pytest.mark.exhaustive
@pytest.mark.parametrize("model_type", sorted({*MODEL_TYPES} - {*QUICK}))
def test_so_it_is_in_every_architecture_that_transformers_can_load_again(model_type, tmp_path):
    if on_torch.make(model_type, tmp_path) is None:
        pytest.skip("transformers cannot save it")
    if model_type == "emu3":  # its decoder's class would keep random weights
        np.testing.assert_allclose(
            oracle.logits(loaded(tmp_path), TOKENS), oracle.logits(oracle.load(tmp_path), TOKENS), atol=1e-5
        )
    else:
        assert_as_from_pretrained(tmp_path, "float16")


def test_old_spellings_load_too(tmp_path):
    def as_of_old(weights):
        bare = {name.removeprefix("transformer."): each for name, each in weights.items()}
        return bare | {"h.0.attn.bias": torch.ones(1, 1, 4, 4)}

    assert_as_from_pretrained(rewrite(saved("gpt2", tmp_path), as_of_old))


def test_a_tensor_larger_than_a_chunk_is_cast_whole(tmp_path):
    assert_as_from_pretrained(checkpoints.write_random(tmp_path, layers=1, vocab=20_000), "bfloat16")


def test_a_tied_head_is_held_once_and_a_head_of_its_own_is_used(llama):
    assert_as_from_pretrained(rewrite(llama, tie_word_embeddings=True))
    model = loaded(rewrite(llama, without("lm_head.weight")))
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_a_tied_matrix_that_is_stored_as_the_head_serves_the_first_rank_too(llama):
    rewrite(llama, without("model.embed_tokens.weight"), tie_word_embeddings=True)
    ours = on_torch.Pipeline(Checkpoint(llama), [0, 1, 2]).run(0, [TOKENS])
    assert tiny.compare(ours, oracle.logits(oracle.load(llama), TOKENS)) == tiny.Verdict("right")
    matrix = Checkpoint(llama).tensors["lm_head.weight"]
    assert divide(Checkpoint(llama), 2, 1).embedding.nbytes == matrix.nbytes


def test_tied_tensors_that_are_stored_with_other_values_stay_apart(tmp_path):
    folder = saved("roberta", tmp_path)
    rewrite(folder, lambda weights: weights | {"lm_head.decoder.bias": weights["lm_head.bias"] + 1})
    assert_as_from_pretrained(folder)


def test_only_what_is_asked_for_is_read(llama):
    checkpoint = Checkpoint(llama)
    model, name = skeleton(checkpoint), "model.layers.1.mlp.up_proj.weight"
    assert read_parameters(model, checkpoint, [name], CPU, quietly) == 128 * 64 * 4
    assert [key for key, each in model.state_dict().items() if not each.is_meta] == [name]


def test_a_file_that_is_overwritten_after_the_load_changes_nothing(llama):
    wanted, model = oracle.logits(oracle.load(llama), TOKENS), loaded(llama)
    with (llama / "model.safetensors").open("r+b") as file:
        file.write(bytes(os.fstat(file.fileno()).st_size))
    np.testing.assert_allclose(oracle.logits(model, TOKENS), wanted, atol=1e-5)


def test_a_file_that_is_cut_short_during_the_load_is_named(llama):
    checkpoint = Checkpoint(llama)
    model = skeleton(checkpoint)
    os.truncate(llama / "model.safetensors", 100_000)
    with pytest.raises(LoadError, match=r"could not be read from .*model\.safetensors"):
        read_parameters(model, checkpoint, model.state_dict(), CPU, quietly)


NORM, UP = "model.norm.weight", "model.layers.0.mlp.up_proj.weight"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (without(NORM), f"lacks the tensor {NORM}"),
        (lambda w: w | {"model.layers.0.mlp.up_proj.bias": w[NORM]}, "does not call for: .*up_proj.bias"),
        (lambda w: w | {UP: w[UP].T.contiguous()}, rf"{UP} .* has the shape \(64, 128\)"),
        (lambda w: w | {"norm.weight": w[NORM]}, "stand for the same weights"),
        (lambda w: w | {UP: w[UP].to(torch.int8)}, f"{UP} .* is stored as I8"),
        (lambda w: w | {UP: w[UP].to(torch.float8_e4m3fn)}, f"{UP} .* is stored as F8_E4M3"),
    ],
)
def test_tensors_that_do_not_fit_are_refused_by_name_from_the_headers(llama, tmp_path, change, message):
    data = (rewrite(llama, change) / "model.safetensors").read_bytes()
    (headers := tmp_path / "headers").mkdir()
    (llama / "model.safetensors").unlink()
    (headers / "model.safetensors").write_bytes(data[: 8 + int.from_bytes(data[:8], "little")])
    checkpoint = Checkpoint(llama, headers)
    with pytest.raises(LoadError, match=message):
        check_tensors(skeleton(checkpoint), checkpoint)


def test_a_missing_expert_is_refused(tmp_path):
    folder = rewrite(
        saved("mixtral", tmp_path), without("model.layers.1.block_sparse_moe.experts.2.w3.weight")
    )
    with pytest.raises(LoadError, match=r"layers\.1\.mlp\.experts\.gate_up_proj"):
        loaded(folder)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quantization": {"bits": 4, "group_size": 64}}, r"quantised \(MLX\)"),
        ({"quantization_config": {"quant_method": "bitnet"}}, r"quantised \(bitnet\)"),
        ({"model_type": "gemma", "writer": "mlx"}, "converted for MLX"),
        ({"model_type": "kimi_k9"}, "no causal language model of the type 'kimi_k9'"),
        ({"model_type": "t5"}, "no causal language model of the type 't5'"),
        ({"model_type": "mpt", "attn_config": {"alibi_bias_max": 16}}, "alibi_bias_max is 16, .* were 8"),
        ({"model_type": "mpt", "logit_scale": "inv_sqrt_d_model"}, "logit_scale is 'inv_sqrt_d_model'"),
        ({"model_file": "model.py"}, "its own code for MLX"),
        ({"hidden_act": "nonsense"}, "cannot build it from its config .*nonsense"),
        ({"auto_map": {"AutoModelForCausalLM": "someone/else--code.Model"}}, "in another repository"),
    ],
)
def test_what_it_cannot_run_is_declined_with_the_reason(llama, settings, message):
    with pytest.raises(Unsupported, match=message):
        skeleton(Checkpoint(rewrite(llama, **settings)), trust_remote_code="auto_map" in settings)


def test_settings_that_leave_the_numbers_alone_are_no_obstacle(llama):
    wanted = oracle.logits(oracle.load(llama), TOKENS)
    settings = {"quantization_config": {"quant_method": "fp8"}, "return_dict": False, "writer": "mlx"}
    model = loaded(rewrite(llama, attn_implementation="kernels-community/flash-attn", **settings))
    np.testing.assert_allclose(oracle.logits(model, TOKENS), wanted, atol=1e-5)


@pytest.fixture
def with_own_code(llama, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", [*sys.path])

    def add(name, extra=""):
        (llama / "code.py").write_text(OWN_CODE.format(mark=str(tmp_path / "ran"), name=name, extra=extra))
        return rewrite(llama, auto_map={"AutoModelForCausalLM": f"code.{name}"})

    yield add
    for name in [name for name in sys.modules if name.startswith("transformers_modules")]:
        del sys.modules[name]


def test_a_models_own_code_runs_only_if_trusted_and_is_not_replaced(llama, with_own_code, tmp_path):
    plain, folder = oracle.logits(oracle.load(llama), TOKENS), with_own_code("Doubled")
    with pytest.raises(Unsupported, match=r"code\.Doubled.*trust_remote_code=True"):
        loaded(folder)
    assert not (tmp_path / "ran").exists()
    np.testing.assert_allclose(oracle.logits(loaded(folder, trust=True), TOKENS), 2 * plain, atol=1e-5)


def test_a_copy_of_a_class_that_transformers_has_taken_in_is_not_needed(with_own_code, tmp_path):
    assert type(loaded(with_own_code("LlamaForCausalLM"))) is transformers.LlamaForCausalLM
    assert not (tmp_path / "ran").exists()


def test_a_buffer_that_transformers_would_leave_as_garbage_is_refused(with_own_code):
    folder = with_own_code("Scaled", 'self.register_buffer("scale", torch.ones(3), persistent=False)')
    with pytest.raises(Unsupported, match="leaves the buffer scale without values"):
        loaded(folder, trust=True)


@pytest.mark.parametrize(
    ("stored", "dtype", "held", "scale"),
    [
        (torch.float16, "auto", torch.float32, 2),
        (torch.bfloat16, "auto", torch.bfloat16, 1),
        (torch.float32, "auto", torch.float32, 1),
        (torch.float32, "float16", torch.float16, 0.5),
    ],
)
def test_the_planner_is_told_what_the_dtype_does_to_the_weights(llama, stored, dtype, held, scale):
    checkpoint = Checkpoint(rewrite(llama, lambda w: {name: each.to(stored) for name, each in w.items()}))
    model = skeleton(checkpoint, dtype)
    assert {each.dtype for each in model.parameters()} == {held}
    assert Footprint(model, checkpoint).weight_scale == scale


@pytest.mark.parametrize(
    ("model_type", "path"), [("gemma3", "model.language_model.layers"), ("bert", "bert.encoder.layer")]
)
def test_the_decoders_layers_are_found_and_not_a_towers(model_type, path, tmp_path):
    model = skeleton(Checkpoint(saved(model_type, tmp_path)))
    assert decoder_layers(model) is model.get_submodule(path)


def test_robertas_context_ends_with_its_table_of_positions(tmp_path):
    context, model = Checkpoint(saved("roberta", tmp_path)).description.context, oracle.load(tmp_path)
    oracle.logits(model, [5] * context)
    with pytest.raises((IndexError, RuntimeError)):
        oracle.logits(model, [5] * (context + 1))


def scatter(folder):
    """A file for each tensor."""
    weights = load_file(folder / "model.safetensors")
    files = {name: f"model-{name}.safetensors" for name in weights}
    for name, file in files.items():
        save_file({name: weights[name]}, folder / file)
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


def in_two_blocks(weights):
    """As Dory is published: attention and MLP are each numbered as a layer."""
    parts = {
        "self_attn": (0, "mixer"),
        "lambda_1": (0, "attn_alpha"),
        "mlp": (1, "mixer"),
        "lambda_2": (1, "mlp_alpha"),
    }
    renamed = {}
    for name, each in weights.items():
        if (words := name.split("."))[1:2] == ["layers"]:
            block, words[3] = parts[words[3]]
            words[2] = str(2 * int(words[2]) + block)
        renamed[".".join(words)] = each
    return renamed


def test_the_digests_cover_layers_that_are_stored_as_two(tmp_path):
    folder = rewrite(saved("dory", tmp_path), in_two_blocks)
    name = next(name for name in Checkpoint(folder).names if ".layers.7." in name)
    before = layer_digests(Checkpoint(folder), range(4), True, quietly)
    rewrite(folder, lambda weights: weights | {name: weights[name] + 1})
    assert layer_digests(Checkpoint(folder), range(4), True, quietly) != before


SCATTERED = (
    "gemma3n",
    "roberta",
    "dory",
    "inkling2_text",
    "opt",
    "modernbert-decoder",
    "mixtral",
    "bloom",
    "llava",
)


@pytest.mark.parametrize(
    "model_type",
    ["zamba2", *(pytest.param(each, marks=pytest.mark.exhaustive) for each in SCATTERED)],
)
def test_every_shard_runs_from_just_the_files_that_its_host_is_given(model_type, tmp_path):
    whole = saved(model_type, tmp_path / "whole")
    if model_type == "dory":
        rewrite(whole, in_two_blocks)
    wanted = oracle.logits(oracle.load(whole), TOKENS)
    scatter(whole)
    facts = surveyed(whole, engines=("torch",))
    edges = [0, *facts.structure.cuts[-2:], facts.structure.n_layers]
    sizes = dict.fromkeys(("threads", "weight_bytes", "cache_bytes", "memory"), 1)
    ranks = [
        PlannedRankInfo(rank=n, host=f"host{n}", start=start, stop=stop, engine="torch", **sizes)
        for n, (start, stop) in enumerate(pairwise(edges))
    ]
    manifest = Manifest(str(whole), None, str(whole), tuple(File(file.name, 0) for file in whole.iterdir()))
    needs, result = needed_files(manifest, facts, ranks), None
    for rank in ranks:
        (folder := tmp_path / rank.host).mkdir()
        for file in needs[rank.host]:
            shutil.copy(whole / file, folder)
        checkpoint, layers = Checkpoint(folder, description=facts.description), range(rank.start, rank.stop)
        engine = TorchEngine(checkpoint, Shard(layers), quietly)
        (result,) = engine.forward([Segment(0, 0, TOKENS, range(len(TOKENS)), result)])
        assert len(ranks) == 1 or len(needs[rank.host]) < len(manifest.files)
    assert tiny.compare(result, wanted).outcome == "right"


HIDDEN_FIRST = """
import sys
from pathlib import Path
from exo_jupyter.engines.checkpoint.folder import Checkpoint
from exo_jupyter.rank.text_worker.tokenizer import load_tokenizer
folder = Path(sys.argv[1])
checkpoint, tokenizer = Checkpoint(folder), load_tokenizer(folder, "llama")
print("torch" in sys.modules)
from exo_jupyter.engines.torch.loading.skeleton import skeleton
import transformers
print(type(skeleton(checkpoint)).__name__, tokenizer.decode(tokenizer.encode("works")))
print(transformers.utils.is_kernels_available())
"""


def test_a_process_that_hid_pytorch_still_builds_a_model_and_can_fetch_no_kernel(llama):
    said = subprocess.check_output([sys.executable, "-c", HIDDEN_FIRST, llama], text=True)
    assert said.split() == ["False", "LlamaForCausalLM", "<s>works", "False"]


@pytest.mark.parametrize(
    ("device", "gpu", "lacks"), [("", "MPS", False), ("CPU", None, False), ("cuda:1", "MPS", True)]
)
def test_a_variable_keeps_ranks_off_the_gpu_and_a_wrong_value_is_named(monkeypatch, device, gpu, lacks):
    monkeypatch.setattr("platform.system", lambda: "Darwin")
    monkeypatch.setattr("platform.machine", lambda: "arm64")
    monkeypatch.setenv("EXO_JUPYTER_TORCH_DEVICE", device)
    assert getattr(ENGINE.gpu(), "kind", None) == gpu
    assert ("EXO_JUPYTER_TORCH_DEVICE is 'cuda:1'" in str(ENGINE.check())) == lacks
