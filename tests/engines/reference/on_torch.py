"""The `torch` engine in every way that ranks run a model, against one uncached pass of transformers."""

import copy
import shutil
from itertools import pairwise

import numpy as np
import transformers
from safetensors.numpy import save_file

from exo_jupyter.engines.base import Segment, Shard
from exo_jupyter.engines.checkpoint.config_reader import Unsupported
from exo_jupyter.engines.checkpoint.folder import Checkpoint
from exo_jupyter.engines.registry import engine_survey, make_engine
from exo_jupyter.protocol.errors import LoadError
from exo_jupyter.protocol.model_spec import Survey
from tests.engines.reference import oracle, sweep, tiny
from tests.engines.reference.configs.causal import tiny_settings
from tests.engines.reference.sweep import Check

_UNSAVABLE = ("musicgen", "musicgen_melody")  # transformers lists them as causal, and cannot build them so
_OTHER_TOKENS = tiny.TOKENS[::-1][:40]


class Pipeline:
    """The shards between `edges`, each on its engine."""

    def __init__(self, checkpoint, edges, engines=("torch", "torch"), dtype="float32"):
        parts = zip(engines, pairwise(edges), strict=False)
        self.shards = [
            make_engine(name, checkpoint, Shard(range(*ends), dtype), lambda *_: None) for name, ends in parts
        ]
        self.layers = [
            s.describe(n) for s, ends in zip(self.shards, pairwise(edges), strict=True) for n in range(*ends)
        ]

    def can(self, ability):
        return not any(ability in each.unable for each in self.layers)

    def each(self, method, *arguments):
        for shard in self.shards:
            getattr(shard, method)(*arguments)

    def step(self, *jobs, last_only=False, reread=False):
        """The logits of each (sequence, start, tokens)."""
        results = [None] * len(jobs)
        for shard in self.shards:
            rows = [range(len(tokens))[-1 if last_only else 0 :] for *_, tokens in jobs]
            parts = zip(jobs, rows, results, strict=True)
            results = shard.forward([Segment(*job, *rest, reread=reread) for job, *rest in parts])
            if error := next((each for each in results if isinstance(each, Exception)), None):
                raise error
        return [self.shards[-1].fetch(each) for each in results]

    def run(self, sequence, chunks, start=0):
        starts = np.cumsum([start, *map(len, chunks)]).tolist()
        return np.concatenate([self.step((sequence, *job))[0] for job in zip(starts, chunks, strict=False)])


def structure_of(engine, checkpoint):
    return engine_survey(engine)(checkpoint, Survey(str(checkpoint.folder), dtype="float32"))[0]


def make(model_type, folder):
    """Writes the checkpoint. Returns transformers' logits, as `oracle.reference` does."""
    if model_type not in _UNSAVABLE:
        return sweep.make(model_type, tiny_settings(model_type), folder)[-1]
    shutil.rmtree(folder, ignore_errors=True)
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(tiny_settings(model_type)))
    config.save_pretrained(folder)
    save_file({"decoder.lm_heads.0.weight": np.ones((64, 32), np.float32)}, folder / "model.safetensors")
    return None


def verdict(folder, reference):
    """That of a model which is cut in the middle, over two prefill chunks and decoding."""
    return next(_checks(folder, reference)).verdicts["torch"]


def checks(model_type, folder):
    return _checks(folder, make(model_type, folder))


def _checks(folder, reference):
    try:
        checkpoint = Checkpoint(folder)
        structure = structure_of("torch", checkpoint)
    except (LoadError, Unsupported) as error:
        yield Check("cut in the middle", {"torch": tiny.refusal(error, folder)})
        return
    chunks = tiny.chunked(checkpoint.description.context)
    wanted = reference(sum(map(len, chunks)))
    edges = [0, *structure.cuts[len(structure.cuts) // 2 :][:1], structure.n_layers]

    def check(label, ours, wanted=wanted):
        found = tiny.compare(ours, wanted)
        is_uncut = found.outcome == "right" and not structure.cuts
        return Check(label, {"torch": found._replace(detail=structure.cuts_reason) if is_uncut else found})

    halves = Pipeline(checkpoint, edges)
    yield check("cut in the middle", halves.run(20, chunks))
    yield check("in a batch", *_batched(halves, oracle.load(folder), len(wanted)))
    for label, ours, rows in _reused(halves, len(wanted)):
        yield check(label, ours, wanted[rows])
    if edges[1] in structure.plain_cuts and edges[1] in _plain_cuts_on_mlx(checkpoint, structure.n_layers):
        ours, theirs = halves.shards, Pipeline(checkpoint, edges, ["mlx", "mlx"]).shards
        halves.shards = [theirs[0], ours[1]]
        yield check("after mlx", halves.run(21, chunks))
        halves.shards = [ours[0], theirs[1]]
        yield check("before mlx", halves.run(22, chunks))
    every = [0, *structure.cuts, structure.n_layers]
    yield check("cut everywhere", Pipeline(checkpoint, every, ["torch"] * len(every)).run(0, chunks))
    narrow = Pipeline(checkpoint, edges, dtype="bfloat16").run(0, chunks)
    yield Check("in bfloat16", {"torch": _as_near_as_transformers(narrow, wanted, folder)})


def varied(model_type, folder, chosen=""):
    for label, reference in sweep.variants(model_type, tiny_settings(model_type), folder, chosen):
        yield Check(label, {"torch": verdict(folder, reference)}, may_refuse=True)


def _batched(pipeline, model, length):
    """Three sequences of different lengths decode together. Of a prompt, only the last row is wanted."""
    sequences = [tiny.TOKENS[:length], _OTHER_TOKENS[: length // 2], _OTHER_TOKENS[3:9]]
    steps = [pipeline.step(*((n, 0, each[:-4]) for n, each in enumerate(sequences)), last_only=True)]
    for back in (4, 3, 2, 1):
        steps.append(
            pipeline.step(*((n, len(each) - back, [each[-back]]) for n, each in enumerate(sequences)))
        )
    wanted = [oracle.logits(model, each)[-5:] for each in sequences]
    return np.concatenate(steps, axis=1), np.stack(wanted)


def _reused(pipeline, length):
    """What the prefix cache, speculation and held caches do. Yields labels, logits, and their positions."""
    tokens, half = tiny.TOKENS[:length], length // 2
    pipeline.run(10, [tokens[:half]])
    pipeline.each("fork", 10, 11, half)
    pipeline.run(10, [_OTHER_TOKENS[:1], _OTHER_TOKENS[1:4]], half)
    yield (
        "in a fork",
        pipeline.run(11, [tokens[half : half + 1], tokens[half + 1 :]], half),
        slice(half, None),
    )
    if pipeline.can("reread"):
        (again,) = pipeline.step((11, length - 1, tokens[-1:]), reread=True)
        yield "reread", again, slice(-1, None)
    if pipeline.can("rewind"):
        most = min([half, *(each.window for each in pipeline.layers if each.window)])
        pipeline.run(12, [tokens[:2] + _OTHER_TOKENS[: most - 2]])
        pipeline.each("rewind", 12, 2)
        yield "rewound", pipeline.run(12, [tokens[2:3], tokens[3:]], 2), slice(2, None)


def _as_near_as_transformers(ours, wanted, folder):
    """By a quartile: in 16 bits a token may take other experts or keys, and move later ones."""
    theirs = oracle.logits(oracle.load(folder, "bfloat16"), tiny.TOKENS[: len(wanted)])
    gap, usual = (np.quantile(np.abs(each - wanted).max(axis=1), 0.25) for each in (ours, theirs))
    is_near = np.isfinite(ours).all() and gap <= 3 * usual
    return tiny.Verdict("right") if is_near else tiny.Verdict("wrong", f"{gap / usual:.0f} times as far off")


def _plain_cuts_on_mlx(checkpoint, n_layers):
    try:
        structure = structure_of("mlx", checkpoint)
    except (LoadError, Unsupported):
        return ()
    return structure.plain_cuts if structure.n_layers == n_layers else ()
