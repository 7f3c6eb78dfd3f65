"""From a config to the model code that runs it."""

import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx_lm import __version__ as mlx_lm_version
from mlx_lm.utils import _get_classes

from exo_jupyter.engines.checkpoint.config_reader import Unsupported
from exo_jupyter.engines.checkpoint.folder import Checkpoint
from exo_jupyter.engines.intercept import Model
from exo_jupyter.engines.mlx.corrections import corrections_for
from exo_jupyter.engines.mlx.loading.model_args import arguments, check_requirements, settings_of
from exo_jupyter.engines.mlx.loading.rope import install_ropes
from exo_jupyter.engines.mlx.loading.windows import install_windows
from exo_jupyter.protocol.description import Description
from exo_jupyter.protocol.errors import LoadError


def model_classes(checkpoint: Checkpoint, trust_remote_code: bool) -> tuple[Any, Any]:
    """The `Model` and `ModelArgs` classes of a checkpoint, as mlx-lm or the checkpoint has them."""
    if (model_file := checkpoint.config.get("model_file")) is not None:
        if not trust_remote_code:
            raise LoadError(
                f"The model in {checkpoint.folder} brings its own Python code, {model_file}. "
                "Read that file, and pass trust_remote_code=True if you want it to run."
            )
        return _import_classes(checkpoint.folder / str(model_file))
    model_type = checkpoint.model_type
    check_requirements(checkpoint.description)
    try:
        model_class, args_class = _get_classes(arguments(checkpoint.description))
    except SystemExit:  # how mlx-lm's olmo reports a missing package
        raise LoadError(
            f"mlx-lm needs a package that is not installed to run the model_type {model_type!r}. "
            "The log names it."
        ) from None
    except (ValueError, AttributeError):
        raise LoadError(
            f"The model_type {model_type!r} of {checkpoint.folder} is not supported: "
            f"mlx-lm {mlx_lm_version} has no code for it. Choose a model that mlx-lm runs."
        ) from None
    return model_class, args_class


def skeleton(checkpoint: Checkpoint, trust_remote_code: bool) -> Model:
    """The model as its config alone describes it. Its random weights are lazy, and must stay so."""
    model_class, args_class = model_classes(checkpoint, trust_remote_code)
    args = args_class.from_dict(arguments(checkpoint.description))
    return mended(model_class, args, checkpoint.description)


def mended(model_class: Any, args: Any, description: Description) -> Model:
    """mlx-lm's model, made to compute what the description says."""
    # Each lazy random weight lengthens one chain of keys, which MLX walks recursively until the stack ends.
    mx.random.seed(0)
    model = model_class(args)
    for correction in corrections_for(description):
        correction.modules(model, settings_of(description))
    install_ropes(model.layers, description.ropes)
    install_windows(model, description.windows)
    model.eval()
    return model


@contextmanager
def as_load_error(checkpoint: Checkpoint) -> Iterator[None]:
    """Put failures into words: model code checks little, and meets a bad config with any exception."""
    try:
        yield
    except (LoadError, MemoryError):
        raise
    except Unsupported as reason:
        raise LoadError(
            f"The mlx engine cannot run the {checkpoint.model_type} model in {checkpoint.folder}: {reason}. "
            "It would not give transformers' results. Choose another model."
        ) from None
    except Exception as error:
        if "No Metal back-end" in str(error):
            raise LoadError(
                f"mlx-lm's code for the model_type {checkpoint.model_type!r} needs Metal. "
                "Run this model on Macs with Apple silicon."
            ) from error
        raise LoadError(
            f"mlx-lm cannot build the {checkpoint.model_type} model in {checkpoint.folder} "
            f"({type(error).__name__}: {error}). Check that config.json is complete and matches the weights."
        ) from error


def _import_classes(path: Path) -> tuple[Any, Any]:
    spec = importlib.util.spec_from_file_location("custom_model", path)
    if spec is None or spec.loader is None or not path.is_file():
        raise LoadError(f"config.json names {path} as the model's code, but that is not a Python file.")
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module  # dataclasses look their module up
    spec.loader.exec_module(module)
    return module.Model, module.ModelArgs
