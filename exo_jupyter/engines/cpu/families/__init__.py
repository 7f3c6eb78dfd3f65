"""All that differs between model families. Each module turns a config and tensor names into a Spec."""

from collections.abc import Collection

from exo_jupyter.engines.checkpoint.config_reader import ConfigReader, Unsupported, is_inert
from exo_jupyter.engines.cpu.families import gpt2, llama
from exo_jupyter.engines.cpu.spec import Spec
from exo_jupyter.protocol.description import Description

_FAMILIES = dict.fromkeys(llama.MODEL_TYPES, llama) | {"gpt2": gpt2}
MODEL_TYPES = tuple(_FAMILIES)
# The description has turned these into its windows, its RoPEs and whether the head is tied.
_DESCRIBED = {
    *("model_type", "tie_word_embeddings", "rope_parameters"),
    *("layer_types", "sliding_window", "use_sliding_window", "max_window_layers"),
}


def read_spec(description: Description, tensors: Collection[str]) -> Spec:
    """Read a description into a Spec. Raises Unsupported unless every setting is understood."""
    config = ConfigReader(description.settings)
    family = description.model_type
    if family not in _FAMILIES:
        raise Unsupported(f"its architecture, {family}, is not one of {', '.join(MODEL_TYPES)}")
    own, foreign = config.get("quantization"), config.get("quantization_config")  # mlx-lm writes both
    if (own or foreign) and not (own and isinstance(own, dict)):
        raise Unsupported("its weights are quantised in another format than MLX's")
    if config.get("model_file") or any(name != "AutoTokenizer" for name in _auto_classes(config)):
        raise Unsupported("it comes with its own model code")
    config.expect("is_causal", True)
    spec: Spec = _FAMILIES[family].read(description, config, tensors)
    for name in config.unread():
        if not is_inert(name) and name not in _DESCRIBED:
            raise Unsupported(f"its config has the unfamiliar setting {name}")
    return spec


def _auto_classes(config: ConfigReader) -> list[str]:
    if not isinstance(classes := config.get("auto_map", {}), dict):
        raise config.refusal("auto_map")
    return list(classes)
