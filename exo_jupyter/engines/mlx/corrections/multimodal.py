"""Corrections for multimodal models, and the decoders that only they have."""

from exo_jupyter.engines.mlx.corrections.correction import Correction

CORRECTIONS: dict[str, Correction] = {}
