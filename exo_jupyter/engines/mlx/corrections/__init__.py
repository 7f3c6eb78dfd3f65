"""Where mlx-lm's code for one family differs from transformers', in ways that no general mechanism mends.

The sweep in tests/engines/reference finds them. Each entry says what differs.
"""

from exo_jupyter.engines.mlx.corrections import dense, experts, hybrid, multimodal
from exo_jupyter.engines.mlx.corrections.correction import Correction
from exo_jupyter.protocol.description import Description

_BY_TYPE = dense.CORRECTIONS | experts.CORRECTIONS | hybrid.CORRECTIONS | multimodal.CORRECTIONS


def corrections_for(description: Description) -> list[Correction]:
    """The decoder's, and then those of a multimodal model around it."""
    if description.config.get("model_file"):
        return []
    decoder = description.settings.get("model_type") if description.defaults else None
    kinds = [decoder, description.model_type] if description.wrapper else [decoder or description.model_type]
    return [_BY_TYPE[kind] for kind in dict.fromkeys(kinds) if kind in _BY_TYPE]
