"""Corrections for mixtures of experts and latent attention."""

from exo_jupyter.engines.mlx.corrections.correction import Correction

CORRECTIONS: dict[str, Correction] = {}
