"""Writes what the quick tests and the manual take from the sweep."""

import json

import numpy as np

from tests.engines.reference import on_torch, oracle, stored, sweep, tiny
from tests.engines.reference.configs import causal
from tests.engines.reference.configs.published import PUBLISHED
from tests.engines.reference.configs.shared import MODEL_TYPES, tiny_settings

# The best-known families, and one for each mechanism.
_QUICK = [
    "cohere2",
    "deepseek_v3",
    "falcon_h1",
    "gemma",
    "gemma2",
    "gemma3",
    "glm",
    "glm4",
    "gpt2",
    "gpt_neox",
    "gpt_oss",
    "granite",
    "granitemoe",
    "jamba",
    "llama4",
    "mistral",
    "mixtral",
    "olmo2",
    "phi",
    "phi3",
    "qwen2",
    "qwen3_5",
    "qwen3_moe",
    "starcoder2",
]
_VARIED = {
    "gemma2+head": {"tie_word_embeddings": False},
    "gpt2+scales": {"activation_function": "relu", "scale_attn_by_inverse_layer_idx": True},
    "llama+relu": {"hidden_act": "relu"},
    "phi+tied": {"tie_word_embeddings": True},
}


def record(folder):
    references, verdicts = {}, {}
    for model_type in MODEL_TYPES:
        config, shapes, reference = sweep.make(model_type, tiny_settings(model_type), folder)
        verdicts[model_type] = tiny.verdicts(folder, reference)["mlx"]
        if model_type in _QUICK:
            references |= stored.entries(model_type, config, shapes, reference, tiny.CHUNKS)
    for name, changes in _VARIED.items():
        model_type = name.partition("+")[0]
        made = sweep.make(model_type, tiny_settings(model_type) | changes, folder)
        references |= stored.entries(name, *made, tiny.CHUNKS)
    for name, config in PUBLISHED.items():
        settings = {key: value for key, value in config.items() if key != "model_type"}
        _, shapes, _ = sweep.make(config["model_type"], settings, folder)
        reference = oracle.reference(tiny.write(folder, config, shapes))
        references |= stored.entries(name, config, shapes, reference, tiny.LONG_CHUNKS)
    np.savez_compressed(stored.REFERENCES, **references)
    _write("mlx", verdicts)


def record_torch(folder):
    _write(
        "torch", {kind: on_torch.verdict(folder, on_torch.make(kind, folder)) for kind in causal.MODEL_TYPES}
    )


def _write(engine, verdicts):
    lines = (f"  {json.dumps(name)}: {json.dumps(verdict)}" for name, verdict in verdicts.items())
    stored.VERDICTS[engine].write_text("{\n" + ",\n".join(lines) + "\n}\n")
    stored.PAGE.write_text(stored.page_with_table())
