"""A mixture of experts against a dense model with the same active weights. Both are random."""

import importlib.util
import json
import math
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import exo_jupyter as exo
from benchmarks.figures import PROMPT_TOKENS, Figure, medians, random_tokens
from benchmarks.speed import time_a_stream
from exo_jupyter.conformance.checkpoints import write_tokenizer
from exo_jupyter.engines.checkpoint.description import describe
from exo_jupyter.engines.checkpoint.folder import GROUP
from exo_jupyter.engines.cpu.families import read_spec
from exo_jupyter.engines.cpu.loading.packing import Packing
from exo_jupyter.engines.speed import bfloat_header
from exo_jupyter.protocol.safetensors_header import TensorEntry, encode_header

THREADS = 2
TARGETS = {"prefill": 0.6, "decode": 0.8}
_CHOSEN = 8
_VOCABULARY = 320  # so small that the head, which both have, does not hide the difference
# A few layers of two published models: enough that no processor's cache holds even the active weights.
SIZES = {
    "Granite 1B-A400M": {
        "num_hidden_layers": 8,
        "hidden_size": 1024,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "num_experts": 32,
        "moe_intermediate_size": 512,
    },
    "Qwen3 30B-A3B": {
        "num_hidden_layers": 2,
        "hidden_size": 2048,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts": 128,
        "moe_intermediate_size": 768,
    },
}
_SPREAD = 0.01  # of the layers' weights: a token's embedding stays on top, so every expert gets its share
_NOISE = 1_000_003  # random numbers, which a larger tensor repeats


def against_dense(rounds: int, widths: Sequence[int] = (16, 8, 4)) -> Iterator[Figure]:
    if not importlib.util.find_spec("numba"):
        print("Experts are left out: the cpu engine is installed only on Linux.", file=sys.stderr)
        return
    for name, sizes in SIZES.items():
        for bits in widths:
            runs = _measure(sizes, bits, rounds)
            for phase, target in TARGETS.items():
                rates = medians([(sparse[phase], dense[phase]) for sparse, dense in runs])
                title = (
                    f"{phase.capitalize()} of layers like {name}'s at {bits} bits, tokens/s, against dense"
                )
                yield Figure(title, *rates, at_least=target)


def configs(sizes: dict[str, int]) -> list[dict[str, Any]]:
    """The mixture, and its dense twin."""
    common = {"vocab_size": _VOCABULARY, "intermediate_size": _CHOSEN * sizes["moe_intermediate_size"]}
    dense = {
        name: size for name, size in sizes.items() if name not in ("num_experts", "moe_intermediate_size")
    }
    return [
        {"model_type": "qwen3_moe", "num_experts_per_tok": _CHOSEN, **common, **sizes},
        {"model_type": "qwen3", **common, **dense},
    ]


def _measure(sizes: dict[str, int], bits: int, rounds: int) -> list[list[dict[str, float]]]:
    options: dict[str, Any] = {"engine": "cpu", "ranks": 1, "threads": THREADS, "context": 1024}
    with tempfile.TemporaryDirectory() as scratch:
        folders = [write(Path(scratch, each["model_type"]), each, bits) for each in configs(sizes)]
        with exo.load(folders[0], **options) as sparse, exo.load(folders[1], **options) as dense:
            prompts = ([t % 256 for t in random_tokens(PROMPT_TOKENS, seed)] for seed in range(rounds + 1))
            runs = [[time_a_stream(model, prompt) for model in (sparse, dense)] for prompt in prompts]
    return runs[1:]  # the first touches the working memory


def write(folder: Path, config: dict[str, Any], bits: int) -> Path:
    """A random checkpoint as mlx-lm would save it. Packed weights are made directly, which is quicker."""
    spec = read_spec(describe(config), ["model.layers.0.mlp.switch_mlp.down_proj.weight"])
    shapes, packed = spec.shapes(range(spec.n_layers)), {}
    if bits < 16:
        config = config | {"quantization": {"bits": bits, "group_size": GROUP}}
        packed = {n: Packing(bits, GROUP) for n, shape in shapes.items() if len(shape) > 1 and "layers" in n}
    header, _ = bfloat_header(shapes, packed)
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    write_tokenizer(folder)
    random = np.random.default_rng(0)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(encode_header(header))
        for name, entry in header.items():
            count = math.prod(entry.shape)
            block = _values(name, entry, bits, min(count, _NOISE), random)
            for done in range(0, count, len(block)):
                file.write(block[: count - done].data)
    return folder


def _values(name: str, entry: TensorEntry, bits: int, count: int, random: np.random.Generator) -> Any:
    if entry.dtype == "U32":
        return random.integers(0, 2**32, count, np.uint32)
    if name.endswith(".scales"):
        values = np.full(count, 4 * _SPREAD / (2**bits - 1))
    elif name.endswith(".biases"):
        values = np.full(count, -2 * _SPREAD)
    elif len(entry.shape) == 1:
        values = np.ones(count)
    else:
        values = random.normal(0, 10 if "embed" in name else _SPREAD, count)
    return (values.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)
