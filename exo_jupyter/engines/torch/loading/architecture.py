"""From a checkpoint's config to the class that runs it: transformers' own, or the checkpoint's if trusted."""

import copy
import re
from operator import attrgetter
from typing import Any

from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, __version__
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from exo_jupyter.engines.checkpoint.config_reader import Unsupported
from exo_jupyter.engines.checkpoint.description import parse
from exo_jupyter.engines.checkpoint.folder import Checkpoint
from exo_jupyter.engines.checkpoint.stock import require_decoder_only, require_plain_weights

Config = Any  # a PreTrainedConfig

# Settings that transformers' config accepts and its code never reads, with the values that it assumes.
_ASSUMED: dict[str, dict[str, tuple[object, ...]]] = {
    "mpt": {
        "attn_config.alibi": (True,),
        "attn_config.alibi_bias_max": (8,),
        "logit_scale": (None, 1),
        "norm_type": ("low_precision_layernorm", "layernorm"),
    },
}


def architecture(checkpoint: Checkpoint, trust_remote_code: bool) -> tuple[Any, Config]:
    """The model's class, and the config to call it with. Raises Unsupported."""
    require_plain_weights(checkpoint)
    require_decoder_only(checkpoint)
    if model_file := checkpoint.written.get("model_file"):
        raise Unsupported(f"it brings its own code for MLX, {model_file}")
    own = named if isinstance(named := checkpoint.written.get("auto_map"), dict) else {}
    own_class = own.get("AutoModelForCausalLM") or own.get("AutoModelForImageTextToText")
    if own_class and trust_remote_code:
        config_class = _import_own(checkpoint, own["AutoConfig"]) if "AutoConfig" in own else None
        written = copy.deepcopy(checkpoint.written)
        config = config_class.from_dict(written) if config_class else parse(written)
        return _import_own(checkpoint, own_class), config
    config = parse(checkpoint.written)
    kind = _class_for(config)
    if own_class and not (kind and _is_same_name(kind.__name__, str(own_class))):
        other = f", or take auto_map out of config.json to run transformers' {kind.__name__}" if kind else ""
        raise Unsupported(
            f"it brings its own Python code, {own_class}. Read that, and pass trust_remote_code=True if you "
            f"want it to run{other}"
        )
    if kind is None:
        raise Unsupported(
            f"transformers {__version__} has no causal language model of the type {checkpoint.model_type!r}"
        )
    for name, assumed in _ASSUMED.get(config.model_type, {}).items():
        if (value := attrgetter(name)(config)) not in assumed:
            raise Unsupported(
                f"its {name} is {value!r:.60}, and transformers' code acts as if it were {assumed[0]!r}"
            )
    is_text_only = kind.config_class is config.sub_configs.get("text_config")
    return kind, config.get_text_config() if is_text_only else config


def _class_for(config: Config) -> Any:
    """A multimodal model runs whole, as its wrapper may treat text otherwise than its decoder alone does."""
    if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING:
        return MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    if type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and not config.is_encoder_decoder:
        return MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
    return None


def _is_same_name(ours: str, reference: str) -> bool:
    """Whether transformers has taken this class in. Many checkpoints still carry the copy from before."""
    first, second = (re.sub(r".*\.|_", "", name).casefold() for name in (ours, reference))
    return first == second


def _import_own(checkpoint: Checkpoint, reference: str) -> Any:
    if "--" in reference:
        raise Unsupported(
            f"its code, {reference}, is in another repository. Copy that into the model's folder, and "
            "name it so in the auto_map of config.json"
        )
    return get_class_from_dynamic_module(reference, checkpoint.folder, local_files_only=True)
