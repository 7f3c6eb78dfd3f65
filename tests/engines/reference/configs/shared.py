"""A tiny config for each model type that transformers shares with mlx-lm. It needs PyTorch."""

import pkgutil

import mlx_lm.models
from mlx_lm.utils import MODEL_REMAPPING
from transformers.models.auto import modeling_auto

from tests.engines.reference.configs import dense, experts, hybrid, multimodal
from tests.engines.reference.configs.common import settings_for

_CODE = {module.name for module in pkgutil.iter_modules(mlx_lm.models.__path__)}
_GENERATING = {
    *modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    *modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
}
_SHARED = sorted(kind for kind in _GENERATING if MODEL_REMAPPING.get(kind, kind) in _CODE)
_OVERRIDES = dense.OVERRIDES | experts.OVERRIDES | hybrid.OVERRIDES | multimodal.OVERRIDES
MODEL_TYPES = sorted({*_SHARED, *_OVERRIDES})


def tiny_settings(model_type):
    return settings_for(model_type, **_OVERRIDES.get(model_type, {}))
