"""Adapters that PEFT itself makes and saves, against PEFT's logits. It prints each verdict that is not right.

python -m tests.engines.reference.adapters [MODEL_TYPE...] [settings] [real]
"""

import shutil
import sys
import tempfile
import warnings
from pathlib import Path

import peft  # with PyTorch, before the engines, which hide that from transformers
import torch

import mlx.core as mx  # isort: skip
import numpy as np  # isort: skip
from huggingface_hub import snapshot_download  # isort: skip

from exo_jupyter.engines.checkpoint.adapter import read_adapter
from exo_jupyter.engines.checkpoint.folder import Checkpoint
from exo_jupyter.protocol.errors import LoadError
from tests.engines.reference import converted, oracle, sweep, tiny
from tests.engines.reference.configs.shared import tiny_settings

REAL = ("HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2")
REAL_TOLERANCE = 0.005  # of a logit
_ALL = {"target_modules": "all-linear"}
# On a tied Llama.
HONOURED = {
    "the default modules": {},
    "rsLoRA": _ALL | {"use_rslora": True, "r": 18},
    "patterns": _ALL | {"rank_pattern": {"q_proj": 2, r"^model\.layers\.1\.mlp.*": 5}},
    "alphas": _ALL | {"alpha_pattern": {"1.self_attn.v_proj": 40, "v_proj": 3, "proj": 99}},
    "some layers": {"layers_to_transform": [1], "layers_pattern": "layers", "lora_dropout": 0.5},
    "layer 0": {"layers_to_transform": 0},
    "an expression": {"target_modules": r".*\.(o|up)_proj", "exclude_modules": ["0.mlp.up_proj"]},
    "the embedding": {"target_modules": ["embed_tokens"]},
    "the head": {"target_modules": ["lm_head"]},
    "both ends": {"target_modules": ["embed_tokens", "lm_head", "k_proj"]},
    "biases that the model lacks": {"bias": "all"},
    **{start: {"init_lora_weights": start} for start in ("gaussian", "orthogonal", "mica", "nora")},
}
# Each refusal names its first setting.
REFUSED = [
    {"use_dora": True},
    {"lora_bias": True},
    {"modules_to_save": ["norm"]},
    {"trainable_token_indices": [1, 2]},
    {"alora_invocation_tokens": [5], "task_type": "CAUSAL_LM"},
    {"layer_replication": [(0, 2), (1, 2)]},
    {"target_parameters": ["mlp.up_proj.weight"]},
    {"ensure_weight_tying": True, "target_modules": ["embed_tokens"]},
    *({"init_lora_weights": start} for start in ("pissa", "olora")),
]


def trained(base, folder, size=0.15, **settings):
    """Saves an adapter whose factors are all noise. Returns its logits as PEFT loads it, and the base's."""
    shutil.rmtree(folder, ignore_errors=True)
    torch.manual_seed(0)
    model = peft.get_peft_model(oracle.load(base), peft.LoraConfig(**{"r": 4, "lora_alpha": 8} | settings))
    tokens = torch.tensor([tiny.TOKENS[: sum(tiny.CHUNKS)][: Checkpoint(base).description.context]])
    for name, factor in model.named_parameters():
        if ".lora_" in name:
            torch.nn.init.normal_(factor, std=size / 2 if "_A" in name else size)
    model.save_pretrained(folder)
    model = peft.PeftModel.from_pretrained(oracle.load(base), folder).eval()
    with torch.no_grad():
        logits = model(input_ids=tokens, use_cache=False).logits[0].numpy()
        with model.disable_adapter():
            plain = model(input_ids=tokens, use_cache=False).logits[0].numpy()
    assert np.abs(logits - plain).max() > 0.01 * np.abs(plain).max(), "the adapter does nothing"
    return logits


def verdicts(base, folder, wanted, dtype="float32", tolerance=tiny.TOLERANCE):
    facts = tiny.facts_of(base, dtype)
    for engine in facts.engines:
        try:
            adapter = read_adapter(folder, Checkpoint(base))
            ours = tiny.logits_of(base, facts, engine, adapter=adapter, dtype=dtype)
            yield engine, tiny.compare(ours, wanted, tolerance)
        except LoadError as error:
            yield engine, tiny.refusal(error, folder)


def matrices_of(base):
    """The modules that a user who wants them all would name, but for experts and towers."""
    model = oracle.load(base)
    kinds = (torch.nn.Linear, peft.tuners.lora.layer.Conv1D)
    names = [name for name, module in model.named_modules() if isinstance(module, kinds)]
    names += [name for name, module in model.named_modules() if module is model.get_input_embeddings()]
    return [
        name
        for name in names
        if not name.endswith(("gate", "router", "router.layer")) and ".experts." not in name
    ]


def family(model_type, root):
    """Each matrix that is refused is left out, until the rest is applied."""
    base, folder = root / "base", root / "adapter"
    sweep.make(model_type, tiny_settings(model_type), base)
    modules = matrices_of(base)
    while modules:
        try:
            wanted = trained(base, folder, target_modules=modules)
        except ValueError as error:  # PEFT refuses some matrices of state-space layers
            reasons = str(error)
        else:
            found = dict(verdicts(base, folder, wanted))
            yield from ((f"{len(modules)} matrices on {engine}", each) for engine, each in found.items())
            reasons = " ".join(detail for outcome, detail in found.values() if outcome == "refused")
            if not reasons:
                break
        leaves = {module.rpartition(".")[2] for module in modules if module in reasons}
        leaves |= {leaf for leaf in ("out_proj", "conv1d") if f"'{leaf}'" in reasons}
        modules = [module for module in modules if module.rpartition(".")[2] not in leaves] if leaves else []
    # The conversion drops ERNIE's routing bias.
    if modules and model_type != "ernie4_5_moe" and converted.convert(base):
        yield from ((f"converted, on {engine}", each) for engine, each in verdicts(base, folder, wanted))


def settings(root):
    base, folder = root / "base", root / "adapter"
    sweep.make("llama", tiny_settings("llama") | {"tie_word_embeddings": True}, base)
    for label, each in HONOURED.items():
        for engine, verdict in verdicts(base, folder, trained(base, folder, **each)):
            yield (
                f"{label} on {engine}",
                verdict if verdict.outcome == "right" else verdict._replace(outcome="wrong"),
            )
    for each in REFUSED:
        name = next(iter(each))
        model = peft.get_peft_model(oracle.load(base), peft.LoraConfig(**each))
        model.save_pretrained(folder)
        try:
            read_adapter(folder, Checkpoint(base))
            yield name, tiny.Verdict("wrong", "it was accepted")
        except LoadError as error:
            yield name, tiny.Verdict("right") if name in str(error) else tiny.Verdict("wrong", str(error))


def real(root):
    for source in REAL:
        base = Path(snapshot_download(source, allow_patterns=["config.json", "model.safetensors"]))
        wanted = trained(base, root / "adapter", 0.03, r=16, lora_alpha=32, **_ALL)
        tolerance = REAL_TOLERANCE / np.abs(wanted).max()
        for dtype in ("float32", "auto"):
            for engine, verdict in verdicts(base, root / "adapter", wanted, dtype, tolerance):
                if (engine, dtype) != ("mlx", "auto"):  # whose activations have 16 bits
                    yield f"{source} on {engine} in {dtype}", verdict


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    mx.disable_compile()
    failed = False
    for name in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as scratch:
            own = {"settings": settings, "real": real}.get(name)
            checks = list(own(Path(scratch)) if own else family(name, Path(scratch)))
        for label, (outcome, detail) in checks:
            failed |= outcome == "wrong" or (outcome == "refused" and own is not None)
            if outcome != "right":
                print(name, label, outcome.upper(), detail)
        print(f"{name}: {sum(verdict.outcome == 'right' for _, verdict in checks)} right", flush=True)
    sys.exit(failed)
