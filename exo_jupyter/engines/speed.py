"""Times an engine's decoding on this machine, and prints the bytes of weights that it gets through a second.

python -m exo_jupyter.engines.speed ENGINE THREADS BITS
"""

import json
import math
import statistics
import sys
import tempfile
import time
from pathlib import Path

from exo_jupyter.engines.base import Segment, Shard
from exo_jupyter.engines.checkpoint.config_reader import Unsupported
from exo_jupyter.engines.checkpoint.description import describe
from exo_jupyter.engines.checkpoint.folder import GROUP, Checkpoint
from exo_jupyter.engines.cpu.families import read_spec
from exo_jupyter.engines.cpu.loading.packing import Packing, stored_shapes
from exo_jupyter.engines.cpu.loading.shapes import Shapes
from exo_jupyter.engines.registry import engine_survey, make_engine
from exo_jupyter.plugins.registry import declaration_of
from exo_jupyter.protocol.model_spec import Survey
from exo_jupyter.protocol.safetensors_header import TensorEntry, encode_header

_SECONDS, _FEWEST_STEPS = 1.0, 4
_LAYERS = {16: 6, 8: 10, 4: 14}  # by bits: 240 to 370 MB of weights, well beyond a processor's caches
_CONFIG = {
    "model_type": "llama",
    "hidden_size": 1536,
    "intermediate_size": 4608,
    "num_attention_heads": 12,
    "num_key_value_heads": 12,
    "rms_norm_eps": 1e-5,
    "vocab_size": 256,
    "tie_word_embeddings": True,
}


def measure(name: str, threads: int, bits: int) -> float:
    """0 for an engine that does not run the Llama that is timed."""
    layers, survey = range(_LAYERS[bits]), engine_survey(name) if declaration_of(name).isolated else None
    with tempfile.TemporaryDirectory() as folder:
        _write_zeros(Path(folder), layers, bits)
        checkpoint = Checkpoint(Path(folder))
        try:
            if survey:
                survey(checkpoint, Survey(folder))
        except Unsupported:
            return 0.0
        engine = make_engine(name, checkpoint, Shard(layers, threads=threads), lambda *_: None)
    times: list[float] = []
    while len(times) < _FEWEST_STEPS or sum(times[1:]) < _SECONDS:
        began = time.perf_counter()
        (logits,) = engine.forward([Segment(0, len(times), [0], [0])])
        engine.fetch(logits)
        times.append(time.perf_counter() - began)
    return engine.weight_bytes / statistics.median(times[1:])


def bfloat_header(shapes: Shapes, packed: dict[str, Packing]) -> tuple[dict[str, TensorEntry], int]:
    """The header of a file that holds these weights in bfloat16 or packed, and the bytes of its data."""
    header, end = {}, 0
    for name, shape in stored_shapes(shapes, packed).items():
        dtype, size = ("U32", 4) if name in packed else ("BF16", 2)
        begin, end = end, end + size * math.prod(shape)
        header[name] = TensorEntry(dtype, shape, (begin, end))
    return header, end


def _write_zeros(folder: Path, layers: range, bits: int) -> None:
    """Write a model as a sparse file, which takes no room. Zeros are no quicker to multiply than others."""
    config = _CONFIG | {"num_hidden_layers": len(layers)}
    shapes, packed = read_spec(describe(config), tensors=()).shapes(layers), {}
    if bits < 16:
        config["quantization"] = {"bits": bits, "group_size": GROUP}
        packed = {name: Packing(bits, GROUP) for name, shape in shapes.items() if len(shape) == 2}
    header, end = bfloat_header(shapes, packed)
    (folder / "config.json").write_text(json.dumps(config))
    with (folder / "model.safetensors").open("wb") as file:
        file.truncate(file.write(encode_header(header)) + end)


if __name__ == "__main__":
    print(measure(sys.argv[1], int(sys.argv[2]), int(sys.argv[3])))
