"""Checkpoints with seeded weights, and our verdict on one. Nothing here needs PyTorch."""

import json
import math
import zlib
from itertools import accumulate, pairwise
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from exo_jupyter.engines.base import Segment, Shard
from exo_jupyter.engines.checkpoint.folder import Checkpoint
from exo_jupyter.engines.cpu import families
from exo_jupyter.engines.registry import make_engine
from exo_jupyter.protocol.errors import LoadError
from tests.support.engines import surveyed

TOKENS = [(7 * place * place + 3 * place + 5) % 53 + 3 for place in range(160)]
CHUNKS = (13, 19, 1, 1, 1, 1)  # well past the window and the original RoPE length of every tiny config
LONG_CHUNKS = (70, 86, 1, 1, 1, 1)
TOLERANCE = 1e-4  # of the largest logit


class Verdict(NamedTuple):
    outcome: str  # "right", "refused" or "wrong"
    detail: str = ""


def seeded(name, shape):
    """Of a size that keeps every part of a model in play, and exact in bfloat16."""
    noise = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
    if len(shape) > 1 and not name.endswith("bias"):
        values = noise / math.sqrt(shape[-1])
    else:
        values = 0.25 * noise + (not name.endswith(("bias", "A_log")))
    return mx.array(np.asarray(values, np.float32)).astype(mx.bfloat16)


def write(folder, config, shapes, dtype=mx.float32, tables=()):
    """`tables` are tensors of integers, which stay as they are."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    weights = {name: seeded(name, shape).astype(dtype) for name, shape in shapes.items()}
    mx.save_safetensors(str(folder / "model.safetensors"), weights | dict(tables), {"format": "pt"})
    return folder


def facts_of(folder, dtype="float32"):
    return surveyed(folder, dtype, every=True)


def chunked(context, sizes=CHUNKS):
    """As many of the tokens as the context takes."""
    tokens = TOKENS[:context]
    return list(filter(None, (tokens[a:b] for a, b in pairwise(accumulate(sizes, initial=0)))))


def logits_of(folder, facts, engine, sizes=CHUNKS, *, adapter=None, dtype="float32"):
    """On two shards if the model can be cut."""
    cuts, n_layers = facts.structure.cuts, facts.structure.n_layers
    cut = cuts[len(cuts) // 2] if cuts else n_layers
    checkpoint = Checkpoint(folder, description=facts.description)
    shards = [
        make_engine(engine, checkpoint, Shard(layers, dtype, 1), lambda *_: None)
        for layers in filter(None, [range(cut), range(cut, n_layers)])
    ]
    for shard in shards if adapter else ():
        shard.load_adapter("tuned", adapter)
    start, rows, name = 0, [], adapter and "tuned"
    for chunk in chunked(facts.description.context, sizes):
        result = None
        for shard in shards:
            (result,) = shard.forward([Segment(0, start, chunk, range(len(chunk)), result, adapter=name)])
            if isinstance(result, Exception):
                raise result
        rows.append(shards[-1].fetch(result))
        start += len(chunk)
    return np.concatenate(rows)


def compare(ours, wanted, tolerance=TOLERANCE):
    gap = np.abs(ours - wanted).max() / np.abs(wanted).max()
    return (
        Verdict("right") if gap <= tolerance else Verdict("wrong", f"off by {gap:.1e} of the largest logit")
    )


def refusal(error, folder):
    return Verdict("refused", str(error).replace(str(folder), "FOLDER"))


def verdicts(folder, reference):
    """For each engine. `reference` gives transformers' logits for a number of the tokens."""
    try:
        facts = facts_of(folder)
    except LoadError as error:
        return {"mlx": refusal(error, folder)}
    claims = {"mlx", "cpu"} if facts.description.model_type in families.MODEL_TYPES else {"mlx"}
    found = {engine: refusal(reason, folder) for engine, reason in facts.declined.items() if engine in claims}
    for engine in facts.engines:
        ours = logits_of(folder, facts, engine)
        found[engine] = compare(ours, reference(len(ours)))
    return found
