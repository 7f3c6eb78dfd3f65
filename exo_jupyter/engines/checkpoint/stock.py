"""Tells without PyTorch whether transformers has the code to run a checkpoint."""

from exo_jupyter.engines.checkpoint.config_reader import Unsupported
from exo_jupyter.engines.checkpoint.description import parse
from exo_jupyter.engines.checkpoint.folder import Checkpoint, quantization_of


def require_stock(checkpoint: Checkpoint) -> None:
    """Raises Unsupported unless its weights are plain numbers for one of transformers' causal models."""
    if quantization_of(checkpoint.config):
        raise Unsupported("it runs no quantised weights")
    kind = getattr(parse(checkpoint.written), "model_type", None)
    from transformers.models.auto import modeling_auto as auto  # after `parse`, which keeps PyTorch out

    if kind not in auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES | auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        raise Unsupported(f"transformers has no causal language model of the type {checkpoint.model_type!r}")
