"""Builds transformers' own model for a checkpoint, with parameters that take no memory."""

from typing import Any

import torch
from torch import nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
from transformers.utils import ContextManagers

from exo_jupyter.engines.checkpoint.config_reader import Unsupported
from exo_jupyter.engines.checkpoint.description import parse
from exo_jupyter.engines.checkpoint.folder import Checkpoint, quantization_of
from exo_jupyter.engines.checkpoint.tensor_names import is_spare
from exo_jupyter.engines.torch.loading.devices import compute_dtype
from exo_jupyter.protocol.model_spec import Dtype

Model = Any  # a PreTrainedModel with a head


def skeleton(checkpoint: Checkpoint, dtype: Dtype = "auto", trust_remote_code: bool = False) -> Model:
    """The model as `from_pretrained` makes it, but with all that a checkpoint stores on the meta device.

    Buffers that are computed, such as RoPE's frequencies, are on the CPU. Raises Unsupported.
    """
    if checkpoint.bits or quantization_of(checkpoint.config):
        raise Unsupported("it runs no quantised weights")
    config = parse(checkpoint.written)
    mappings = (MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING)
    kind = next((each[type(config)] for each in mappings if type(config) in each), None)
    if kind is None:
        raise Unsupported(f"transformers has no causal language model of the type {checkpoint.model_type!r}")
    if kind.config_class is config.sub_configs.get("text_config"):
        config = config.get_text_config()
    config.dtype = compute_dtype(checkpoint, dtype)
    for each in (config, config.get_text_config()):
        each.dtype, each.tie_word_embeddings = config.dtype, checkpoint.description.tied
    with ContextManagers(kind.get_init_context(config.dtype, False, False, False, config)):
        model = kind(config)
    model.tie_weights(recompute_mapping=False)
    for tensor in model.state_dict(keep_vars=True).values():
        tensor._is_hf_initialized = True  # noqa: SLF001
    for name, buffer in list(model.named_non_persistent_buffers()):
        path, _, leaf = name.rpartition(".")
        setattr(model.get_submodule(path), leaf, torch.empty_like(buffer, device="cpu"))
    model.initialize_weights()
    return model.eval().requires_grad_(False)


def layer_lists(model: Model) -> dict[str, nn.ModuleList]:
    """The lists that have an entry for each decoder layer, by path. Few models have more than one."""
    lists = {
        path: module
        for path, module in model.named_modules()
        if isinstance(module, nn.ModuleList) and not is_spare(path)
    }
    outer = {path: each for path, each in lists.items() if not any(path.startswith(f"{x}.") for x in lists)}
    sizes = {path: sum(each.numel() for each in outer[path].parameters()) for path in outer}
    ordered = sorted(outer, key=sizes.__getitem__, reverse=True)
    if not ordered:
        raise Unsupported("its model has no list of layers")
    return {path: outer[path] for path in ordered if len(outer[path]) == len(outer[ordered[0]])}


def decoder_layers(model: Model) -> nn.ModuleList:
    return next(iter(layer_lists(model).values()))
