"""transformers on PyTorch builds, saves and runs a tiny model. Its numbers are the reference."""

import copy
import json
from functools import cache

import torch
import transformers
from safetensors import safe_open
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
from transformers.models.gemma3n import modeling_gemma3n

from tests.engines.reference import tiny

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
torch.set_num_threads(1)


class _WithoutTimm:
    """Gemma 3n's vision tower needs timm. No text passes through it, so an empty module stands in."""

    @staticmethod
    def from_config(config):
        is_tower = config.model_type == "gemma3n_vision"
        return torch.nn.Identity() if is_tower else transformers.AutoModel.from_config(config)


modeling_gemma3n.AutoModel = _WithoutTimm


def _auto_class(config):
    multimodal = config.model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    return transformers.AutoModelForImageTextToText if multimodal else transformers.AutoModelForCausalLM


def save(model_type, settings, folder, **options):
    """The config and the tensors' shapes, as `save_pretrained` writes them with these `options`."""
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(settings))
    _auto_class(config).from_config(config).save_pretrained(folder, **options)
    with safe_open(folder / "model.safetensors", "pt") as file:
        shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
    return json.loads((folder / "config.json").read_text()), shapes


def load(folder, dtype="float32"):
    config = transformers.AutoConfig.from_pretrained(folder)
    return _auto_class(config).from_pretrained(folder, dtype=dtype, attn_implementation="eager").eval()


def reference(folder):
    """A function from a number of the tokens to their logits, in one pass."""
    model = load(folder)
    return cache(lambda count: logits(model, tiny.TOKENS[:count]))


def logits(model, tokens):
    with torch.no_grad():
        return model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0].float().numpy()
