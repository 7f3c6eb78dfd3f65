"""All that differs between model families. Each module turns a config and tensor names into a Spec."""

import re
from collections.abc import Collection

from exo_jupyter.engines.checkpoint.config_reader import ConfigReader, Unsupported
from exo_jupyter.engines.cpu.families import experts, gemma, gpt2, gpt_neox, granite, llama, olmo2, phi3
from exo_jupyter.engines.cpu.spec import Spec
from exo_jupyter.protocol.description import Description

_MODULES = (llama, experts, gemma, gpt2, gpt_neox, granite, olmo2, phi3)
_FAMILIES = {model_type: module for module in _MODULES for model_type in module.MODEL_TYPES}
MODEL_TYPES = tuple(_FAMILIES)
# Phi-3's checkpoints still name the code that they came with, which has since become transformers' own.
_ADOPTED = re.compile(r"(microsoft/[\w.-]+--)?(configuration|modeling)_phi3\.Phi3\w+")


def read_spec(description: Description, tensors: Collection[str]) -> Spec:
    """Read a description into a Spec. Raises Unsupported unless every setting is understood."""
    config = ConfigReader(description.wrapper | description.settings)
    family = description.model_type
    if family not in _FAMILIES:
        raise Unsupported(f"its architecture, {family}, is not one of {', '.join(MODEL_TYPES)}")
    own, foreign = config.get("quantization"), config.get("quantization_config")  # mlx-lm writes both
    if (own or foreign) and not (own and isinstance(own, dict)):
        raise Unsupported("its weights are quantised in another format than MLX's")
    if config.get("model_file") or _maps_to_own_code(config, family):
        raise Unsupported("it comes with its own model code")
    spec: Spec = _FAMILIES[family].read(description, config, tensors)
    config.decline_unread()
    return spec


def _maps_to_own_code(config: ConfigReader, family: str) -> bool:
    if not isinstance(classes := config.get("auto_map", {}), dict):
        raise config.refusal("auto_map")
    codes = [str(code) for name, code in classes.items() if name != "AutoTokenizer"]
    return not all(family == "phi3" and _ADOPTED.fullmatch(code) for code in codes)
