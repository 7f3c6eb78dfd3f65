"""What it costs to mix LoRA adapters in one batch."""

import json
import tempfile
from collections.abc import Iterator, Sequence
from itertools import cycle, islice
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors import safe_open
from safetensors.numpy import save_file

import exo_jupyter as exo
from benchmarks.batching import steady_rate
from benchmarks.figures import NEW_TOKENS, PROMPT_TOKENS, SMALL, Figure, medians, random_tokens

_NAMES, _RANK = ("first", "second", "third"), 16


def mixed_batch(rounds: int) -> Iterator[Figure]:
    """The requests take the adapters in turn. Both sides run on one model."""
    with tempfile.TemporaryDirectory() as scratch:
        adapters = {name: _write(Path(scratch, name), seed) for seed, name in enumerate(_NAMES)}
        with exo.load(SMALL, adapters=adapters) as model:
            *tuned, plain = (
                model.prefill(random_tokens(PROMPT_TOKENS), adapter=each) for each in (*_NAMES, False)
            )
            for streams in (3, 8, 16):
                runs = [[_rate(prompts, streams) for prompts in (tuned, [plain] * 3)] for _ in range(rounds)]
                name = f"Decode of {streams} requests with 3 adapters of rank {_RANK}, 135M"
                yield Figure(f"{name}, tokens/s, against none", *medians(runs), at_least=0.85)


def _rate(prompts: Sequence[exo.KVCache], streams: int) -> float:
    return steady_rate([*islice(cycle(prompts), streams)], NEW_TOKENS)


def _write(folder: Path, seed: int) -> Path:
    """As PEFT saves one for all the linear layers, in float32."""
    random, tensors = np.random.default_rng(seed), {}
    with safe_open(hf_hub_download(SMALL, "model.safetensors"), "numpy") as base:
        for name in sorted(base.keys()):
            if name.endswith("_proj.weight"):
                outputs, inputs = base.get_slice(name).get_shape()
                for factor, shape in [("A", (_RANK, inputs)), ("B", (outputs, _RANK))]:
                    key = f"base_model.model.{name.removesuffix('.weight')}.lora_{factor}.weight"
                    tensors[key] = 0.02 * random.standard_normal(shape, np.float32)
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": _RANK, "lora_alpha": 2 * _RANK, "target_modules": "all-linear"}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder
