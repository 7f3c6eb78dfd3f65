"""Tells without PyTorch whether transformers has the code to run a checkpoint."""

import importlib

from exo_jupyter.engines.checkpoint.config_reader import Unsupported
from exo_jupyter.engines.checkpoint.description import parse
from exo_jupyter.engines.checkpoint.folder import Checkpoint, quantization_of
from exo_jupyter.engines.checkpoint.quantised_formats import OFTEN_LEFT
from exo_jupyter.engines.checkpoint.weight_files import FLOAT_BYTES
from exo_jupyter.protocol.model_spec import Survey

# mlx-lm's converter may shift a norm or reorder a matrix, and keep its name and shape. These it only copies.
_KEPT_BY_MLX = ("llama", "mistral", "qwen2", "qwen3", "smollm3")


def require_stock(checkpoint: Checkpoint, request: Survey) -> None:
    """Raises Unsupported unless its weights are plain numbers for one of transformers' causal models."""
    require_plain_weights(checkpoint)
    require_decoder_only(checkpoint)
    if request.trust_remote_code and "auto_map" in checkpoint.written:
        return
    kind = getattr(parse(checkpoint.written), "model_type", None)
    # Its package refuses to hand this module out without PyTorch, though only its tables of names are read.
    auto = importlib.import_module("transformers.models.auto.modeling_auto")
    if kind not in auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES | auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        raise Unsupported(f"transformers has no causal language model of the type {checkpoint.model_type!r}")


def require_decoder_only(checkpoint: Checkpoint) -> None:
    """transformers counts BART's and Whisper's decoders as causal models, though they need an encoder."""
    if checkpoint.written.get("is_encoder_decoder") and any("encoder." in name for name in checkpoint.names):
        raise Unsupported("it is an encoder-decoder model, and only decoder-only models can be run")


def require_plain_weights(checkpoint: Checkpoint) -> None:
    """Tools that unpack weights often leave their setting in the config, so the tensors decide."""
    if checkpoint.bits:
        raise Unsupported("it does not quantise weights")
    if settings := quantization_of(checkpoint.config):
        method = settings.get("quant_method", "MLX")
        is_packed = any(info.dtype not in FLOAT_BYTES for info in checkpoint.tensors.values())
        if is_packed or method not in OFTEN_LEFT:
            raise Unsupported(f"its weights are quantised ({method})")
    if "mlx" in checkpoint.formats and checkpoint.model_type not in _KEPT_BY_MLX:
        raise Unsupported(
            "its weights were converted for MLX, which may have changed what they mean. Load the model that "
            "they were made from"
        )
