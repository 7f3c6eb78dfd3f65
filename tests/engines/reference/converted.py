"""Checkpoints as mlx_lm.convert leaves them: after mlx-lm's own `sanitize`, under its names."""

import contextlib
import io
import json

import mlx.core as mx
from mlx.utils import tree_flatten
from mlx_lm.utils import load_model, quantize_model

from exo_jupyter.engines.checkpoint.folder import Checkpoint
from exo_jupyter.engines.checkpoint.tensor_names import is_spare
from exo_jupyter.engines.mlx.corrections import corrections_for
from exo_jupyter.engines.mlx.loading.model_args import arguments, settings_of
from exo_jupyter.protocol.errors import LoadError
from tests.engines.reference import tiny

# The cpu engine rounds the inputs of quantised matrices to 16 bits, which errs about 256 times as much as
# float32: up to 0.002 in these random models.
_TOLERANCES = {"cpu": 4e-3, "mlx": tiny.TOLERANCE}


def convert(folder):
    """In place, and in float32. False if mlx-lm cannot, as for a setting that it lacks."""
    stored = mx.load(str(folder / "model.safetensors"))
    weights = {name: each.astype(mx.float32) for name, each in stored.items()}
    for spelling in (weights, _as_published(weights, Checkpoint(folder).description)):
        _save(folder, spelling)
        with contextlib.suppress(Exception):
            _save(folder, dict(tree_flatten(_stock(folder).parameters())), "mlx")
            return True
    return False


def _as_published(weights, description):
    """For some families, such as gpt-oss, mlx-lm reads only another spelling than transformers saves."""
    weights = {name: each for name, each in weights.items() if not is_spare(name)}
    for correction in reversed(corrections_for(description)):
        weights = correction.tensors(weights, settings_of(description))
    return weights


def quantised_verdicts(folder):
    """Quantises a converted checkpoint. It must give the logits of the floats that its weights stand for."""
    config, model = json.loads((folder / "config.json").read_text()), _stock(folder)

    def in_small_groups(path, module):
        choice = model.quant_predicate(path, module) if getattr(model, "quant_predicate", None) else True
        return choice | {"group_size": 32} if isinstance(choice, dict) else choice

    with contextlib.redirect_stdout(io.StringIO()):
        _, quantised_config = quantize_model(model, config, 32, 4, quant_predicate=in_small_groups)
    packed = dict(tree_flatten(model.parameters()))
    floats = dict(packed)
    for path, module in model.named_modules():
        if "scales" in module:
            parts = [floats.pop(f"{path}.{part}") for part in ("weight", "scales", "biases")]
            floats[f"{path}.weight"] = mx.dequantize(*parts, module.group_size, module.bits)
    assert floats.keys() != packed.keys()
    logits = []
    for settings, weights in [(config, floats), (quantised_config, packed)]:
        (folder / "config.json").write_text(json.dumps(settings))
        _save(folder, weights, "mlx")
        try:
            facts = tiny.facts_of(folder)
            logits.append({engine: tiny.logits_of(folder, facts, engine) for engine in facts.engines})
        except LoadError as error:
            return {"mlx": tiny.refusal(error, folder)}
    wanted, ours = logits
    return {engine: tiny.compare(ours[engine], wanted[engine], _TOLERANCES[engine]) for engine in wanted}


def _stock(folder):
    """Published configs have the older spellings, without which mlx-lm could not have converted them."""
    return load_model(folder, model_config=arguments(Checkpoint(folder).description))[0]


def _save(folder, weights, made_by="pt"):
    mx.eval(weights)  # before their file is written over
    mx.save_safetensors(str(folder / "model.safetensors"), weights, {"format": made_by})
