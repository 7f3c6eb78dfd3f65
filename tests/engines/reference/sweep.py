"""Our verdicts on what transformers saves: a model type's tiny config, and each variation of it."""

import json
import shutil

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten
from mlx_lm.utils import load_model

from exo_jupyter.engines.checkpoint import Checkpoint
from exo_jupyter.engines.mlx.arguments import arguments
from tests.engines.reference import oracle, tiny
from tests.engines.reference.configs import tiny_settings
from tests.engines.reference.variations import variations


def make(model_type, settings, folder, dtype=mx.float32, **options):
    """Writes the checkpoint. Returns its config, its tensors' shapes, and transformers' logits."""
    shutil.rmtree(folder, ignore_errors=True)
    config, shapes = oracle.save(model_type, settings, folder, **options)
    tiny.write(folder, config, shapes, dtype)
    return config, shapes, oracle.reference(folder)


def storings(model_type, folder):
    """Labels and verdicts for the ways in which one model is stored."""
    settings = tiny_settings(model_type)
    *_, reference = make(model_type, settings, folder, mx.bfloat16)
    yield "in bfloat16", tiny.verdicts(folder, reference)
    if _convert(folder):
        yield "converted by mlx-lm", tiny.verdicts(folder, reference)
    *_, reference = make(model_type, settings, folder, save_original_format=False)
    yield "under its modules' names", tiny.verdicts(folder, reference)


def varied(model_type, folder, chosen=""):
    """Labels, verdicts, and whether transformers' logits moved, for the variations that transformers runs."""
    settings = tiny_settings(model_type)
    saved, _, base = make(model_type, settings, folder)
    for label, changed in variations(model_type, settings, saved):
        if chosen not in label:
            continue
        try:
            *_, reference = make(model_type, changed, folder)
            logits = reference(len(tiny.TOKENS))
        except Exception:  # it does not make a valid model
            continue
        if np.isfinite(logits).all():
            moved = not np.array_equal(logits, base(len(tiny.TOKENS)))
            yield label, tiny.verdicts(folder, reference), moved


def _convert(folder):
    """As mlx_lm.convert does, in float32: mlx-lm's own `sanitize`, and its names. False if it cannot."""
    file = str(folder / "model.safetensors")
    mx.save_safetensors(
        file, _evaluated({name: each.astype(mx.float32) for name, each in mx.load(file).items()})
    )
    try:  # published configs have the older spellings, which mlx-lm needs
        older = json.loads(json.dumps(arguments(Checkpoint(folder).description)))
        model, _ = load_model(folder, model_config=older)
    except Exception:
        return False
    mx.save_safetensors(file, dict(tree_flatten(model.parameters())), {"format": "mlx"})
    return True


def _evaluated(weights):
    mx.eval(weights)  # before their file is written over
    return weights
