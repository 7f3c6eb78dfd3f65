"""Where mlx-lm's code for one family differs from transformers', in ways that no general mechanism mends.

The sweep in tests/engines/reference finds them. Each entry says what differs.
"""

from exo_jupyter.engines.mlx.corrections import (
    delta_rule,
    dense,
    experts,
    hybrid,
    latent,
    multimodal,
    state_space,
    windowed_experts,
)
from exo_jupyter.engines.mlx.corrections.correction import Correction
from exo_jupyter.protocol.description import Description

_GROUPS = (dense, experts, latent, windowed_experts, hybrid, delta_rule, state_space, multimodal)
_BY_TYPE = {kind: each for group in _GROUPS for kind, each in group.CORRECTIONS.items()}


def corrections_for(description: Description) -> list[Correction]:
    """The decoder's, and then those of a multimodal model around it."""
    if description.config.get("model_file"):
        return []
    decoder = description.settings.get("model_type") if description.defaults else None
    kinds = [decoder, description.model_type] if description.wrapper else [decoder or description.model_type]
    return [_BY_TYPE[kind] for kind in dict.fromkeys(kinds) if kind in _BY_TYPE]
