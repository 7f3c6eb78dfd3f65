"""Everything that a rank asks of an engine. Run under mpirun, it takes many tensor splits through that.

mpirun -n N python -m tests.rank.distributed.tensor_parallel.tour CASES_FILE
"""

import sys
from contextlib import suppress
from pathlib import Path
from typing import get_args

import msgspec
import numpy as np

from exo_jupyter.engines.base import Segment, Shard, TensorShare
from exo_jupyter.engines.checkpoint.adapter import read_adapter
from exo_jupyter.engines.checkpoint.folder import Checkpoint
from exo_jupyter.engines.registry import make_engine
from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.llm.weights import MatrixRole
from exo_jupyter.protocol.messages.step import Exit
from exo_jupyter.protocol.model_spec import ENGINE_SITES, PAIR_SITES, Portion
from exo_jupyter.protocol.wire import encode
from exo_jupyter.rank.distributed.collectives import Collectives
from exo_jupyter.rank.distributed.tensor_parallel import TensorParallelEngine, TensorParallelWorker
from exo_jupyter.rank.runtime.vitals import Vitals

TOKENS = [3, 14, 15, 9, 26, 5, 35, 8, 36, 0, 32]


class Case(msgspec.Struct):
    folder: str
    engine: str
    bits: int | None
    n_layers: int
    portions: list[Portion]

    def load(self, share=None):
        shard = Shard(range(self.n_layers), "float32", share=share)
        return make_engine(self.engine, Checkpoint(Path(self.folder), bits=self.bits), shard, lambda *_: None)

    def adapt(self, engine):
        """Returns the bytes of its weights without the adapter."""
        held, folder = engine.weight_bytes, Path(self.folder)
        engine.load_adapter("tuned", read_adapter(folder / "adapter", Checkpoint(folder)))
        return held


class Meddler:
    """A probe that records every site, and gives each head and each channel a factor of its own."""

    queries = (0, 1)

    def __init__(self, points, seen):
        self.points, self.seen = frozenset(points), seen

    def visit(self, site, layer, values):
        self.seen[f"{site} {layer}"] = values.copy()
        return values * np.linspace(0.8, 1.2, values[0].size, dtype=np.float32).reshape(values.shape[1:])

    def score(self, layer, scores, positions):
        self.seen[f"scores {layer}"] = scores.copy()
        return scores * np.linspace(0.8, 1.2, len(scores), dtype=np.float32)[:, None, None]

    def attend(self, layer, weights, positions):
        self.seen |= {f"attention {layer}": weights, f"positions {layer}": positions}


def tour(engine, n_layers):
    facts = [engine.describe(layer) for layer in range(n_layers)]
    seen = {"facts": np.frombuffer(encode(facts), np.uint8)}

    def run(*segments):
        results = engine.forward(segments)
        assert not any(isinstance(each, Exception) for each in results), results
        return np.concatenate([engine.fetch(each) for each in results])

    chunks = [run(Segment(0, a, TOKENS[a:b], range(b - a))) for a, b in [(0, 7), (7, 8), (8, len(TOKENS))]]
    seen["logits"], length = np.concatenate(chunks), len(TOKENS)
    saved = [engine.read(0, layer) for layer in range(n_layers)]
    for layer, tensors in enumerate(saved):
        seen |= {f"{name} {layer}": tensor.floats() for name, tensor in tensors.items()}
        if facts[layer].rows != "none":
            seen[f"norms {layer}"] = np.stack(engine.norms(0, layer))
    if any("save" in each.unable for each in facts):
        engine.fork(0, 1, length)
    else:
        engine.create(1, length, range(length))
        for layer, tensors in enumerate(saved):
            engine.write(1, layer, tensors)
    seen["batch"] = run(Segment(1, length, [7], [0]), Segment(2, 0, [1, 2, 3]), Segment(3, 0, [4, 5], [1]))
    for step in range(2):
        lengths = {1: length + 1, 2: 3, 3: 2}
        seen[f"decode {step}"] = run(*(Segment(n, at + step, [n + step], [0]) for n, at in lengths.items()))
    points = [
        (site, n) for n in range(n_layers) for site in ENGINE_SITES[n > 0 :] if site not in facts[n].unserved
    ]
    seen["edited"] = run(Segment(0, length, [20, 21], [0, 1], probe=Meddler(points, seen)))
    if ("residual", n_layers - 1) in points:
        seen["lens"] = engine.fetch(engine.unembed(seen["residual 0"]))
    if not any("evict_heads" in each.unable for each in facts):
        gone = np.random.default_rng(0).random((n_layers, max(each.kv_heads for each in facts), length)) < 0.5
        engine.evict(1, range(length), gone)
        seen["keys by head"] = engine.read(1, 1)["keys"].floats()
        engine.write(1, 1, engine.read(1, 1))
        probe = Meddler([point for point in points if point[0] in PAIR_SITES], {})
        seen["by head"] = run(Segment(1, length + 3, [5, 6], [0, 1], probe=probe))
        seen |= {f"{name} by head": values for name, values in probe.seen.items()}
    return seen


def adapted_tour(engine, n_layers):
    seen = {}
    names = dict(enumerate(["tuned", None, "tuned"], 4))
    for start, tokens in [(0, TOKENS), (len(TOKENS), [7])]:
        results = engine.forward(
            [Segment(n, start, tokens, [len(tokens) - 1], adapter=names[n]) for n in names]
        )
        seen[f"adapted {start}"] = np.concatenate([engine.fetch(each) for each in results])
    for role in get_args(MatrixRole):
        with suppress(RequestError):  # not every family has them all
            layer = n_layers - 1 if role == "unembedding" else 0
            seen[f"adapted {role}"] = engine.matrix(role, layer, adapter="tuned")
    with suppress(RequestError):  # nor a lens
        residuals = np.random.default_rng(0).standard_normal((2, engine.layer_facts(0).hidden), np.float32)
        seen["adapted lens"] = engine.fetch(engine.unembed(residuals, "tuned"))
    return seen


def main(cases):
    from exo_jupyter.rank.distributed.transports.mpi import MpiTransport

    transport, vitals = MpiTransport("tensor"), Vitals()
    collectives = Collectives(transport, vitals)
    for case in cases:
        own = case.load(TensorShare(case.portions[collectives.rank], collectives))
        held = case.adapt(own)
        if collectives.rank:
            TensorParallelWorker(own, collectives).follow(vitals)
        else:
            engine = TensorParallelEngine(own, collectives, vitals)
            seen = tour(engine, case.n_layers) | adapted_tour(engine, case.n_layers)
            np.savez(Path(case.folder, "seen.npz"), weight_bytes=held, **seen)
            collectives.broadcast(Exit())
    transport.close()


if __name__ == "__main__":
    main(msgspec.json.decode(Path(sys.argv[1]).read_bytes(), type=list[Case]))
