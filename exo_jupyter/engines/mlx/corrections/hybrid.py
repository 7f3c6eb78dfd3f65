"""Corrections for recurrent and hybrid models."""

from exo_jupyter.engines.mlx.corrections.correction import Correction

CORRECTIONS: dict[str, Correction] = {}
