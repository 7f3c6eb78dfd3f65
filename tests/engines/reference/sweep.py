"""Our verdicts on what transformers saves: a model type's tiny config, and each variation of it."""

import shutil
from typing import NamedTuple

import mlx.core as mx
import numpy as np
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

import exo_jupyter as exo
from tests.engines.reference import converted, oracle, tiny
from tests.engines.reference.configs.shared import tiny_settings
from tests.engines.reference.variations import variations

# MiniMax stores these beside its weights, and they must agree with each other.
_COMPUTED = ("slope_rate", "query_decay", "key_decay", "diagonal_decay")


class Check(NamedTuple):
    label: str
    verdicts: dict[str, tiny.Verdict]  # by engine
    may_refuse: bool = False


def make(model_type, settings, folder, dtype=mx.float32, **options):
    """Writes the checkpoint. Returns its config, its tensors' shapes, and transformers' logits."""
    shutil.rmtree(folder, ignore_errors=True)
    config, shapes = oracle.save(model_type, settings, folder, **options)
    saved = mx.load(str(folder / "model.safetensors"))
    tables = {
        name: each
        for name, each in saved.items()
        if name.endswith(_COMPUTED) or not mx.issubdtype(each.dtype, mx.floating)
    }
    mx.eval(tables)  # before their file is written again
    tiny.write(folder, config, shapes, dtype, tables)
    return config, shapes, oracle.reference(folder)


def storings(model_type, folder):
    """Checks of the ways in which one model is stored."""
    settings = tiny_settings(model_type)
    *_, reference = make(model_type, settings, folder, mx.bfloat16)
    yield Check("in bfloat16", tiny.verdicts(folder, reference))
    if converted.convert(folder):
        lossy = model_type == "ernie4_5_moe"  # the conversion drops its routing's bias
        yield Check("converted by mlx-lm", tiny.verdicts(folder, reference), lossy)
        yield Check("quantised by mlx-lm", converted.quantised_verdicts(folder), lossy)
    *_, reference = make(model_type, settings, folder, save_original_format=False)
    yield Check("under its modules' names", tiny.verdicts(folder, reference), may_refuse=True)


def on_ranks(model_type, folder):
    *_, reference = make(model_type, tiny_settings(model_type), folder)
    Tokenizer(WordLevel({"?": 3}, unk_token="?")).save(str(folder / "tokenizer.json"))
    try:
        facts = tiny.facts_of(folder)
    except exo.LoadError as error:
        yield Check("on ranks", {"mlx": tiny.refusal(error, folder)})
        return
    ranks = 2 if facts.structure.cuts else 1
    for engine in {"mlx", *facts.engines}:
        with exo.load(folder, ranks=ranks, hosts=["localhost"], engine=engine, dtype="float32") as model:
            first, *others = tiny.chunked(model.context)
            cache = model.prefill(first[:1])
            ours = np.concatenate([cache.extend(chunk, all_logits=True) for chunk in (first[1:], *others)])
        yield Check(f"on {ranks} ranks", {engine: tiny.compare(ours, reference(len(ours) + 1)[1:])})


def varied(model_type, folder, chosen=""):
    for label, reference in variants(model_type, tiny_settings(model_type), folder, chosen):
        yield Check(label, tiny.verdicts(folder, reference), may_refuse=True)


def variants(model_type, settings, folder, chosen):
    """Writes each variation that transformers runs, and yields its label and its reference."""
    saved, _, base = make(model_type, settings, folder)
    for label, changed in variations(model_type, settings, saved):
        if chosen not in label:
            continue
        try:
            *_, reference = make(model_type, changed, folder)
            logits = reference(sum(tiny.CHUNKS))
        except Exception:  # it does not make a valid model
            continue
        if np.isfinite(logits).all():
            moved = not np.array_equal(logits, base(sum(tiny.CHUNKS)))
            yield label + " (inert)" * (not moved), reference
