"""A model with its checkpoint's weights in place, of which only the needed ones are checked and read."""

import contextlib
import io
import json
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten, tree_unflatten
from mlx_lm.utils import load_model, quantize_model

from exo_jupyter.engines.checkpoint import Checkpoint
from exo_jupyter.engines.interface import Report
from exo_jupyter.engines.mlx import files
from exo_jupyter.engines.mlx.architecture import Model, model_classes
from exo_jupyter.engines.mlx.files import Weights
from exo_jupyter.engines.mlx.graph import dependencies
from exo_jupyter.engines.quantising import GROUP, cast_of
from exo_jupyter.engines.weight_files import read_json
from exo_jupyter.protocol.errors import LoadError
from exo_jupyter.protocol.facts import Dtype


class LazyModel:
    """
    Attributes:
        model: Its parameters are unevaluated. Those that the checkpoint cannot supply are still random,
            which only serves to trace it: `read` refuses them.
    """

    def __init__(self, checkpoint: Checkpoint, dtype: Dtype, trust_remote_code: bool) -> None:
        self._checkpoint = checkpoint
        self._lost: dict[str, str] = {}  # for a module, a tensor of an unreadable file that it is made from
        self._lost_dtypes: dict[str, Any] = {}
        self.model, supplied = self._build(trust_remote_code)
        self._shapes = {name: array.shape for name, array in supplied.items()}
        self._wanted = {name: weight.shape for name, weight in tree_flatten(self.model.parameters())}
        self._install(supplied)
        if checkpoint.bits:
            self._quantise(checkpoint.bits)
        if dtype != "auto":
            self._cast(getattr(mx, dtype), everything=dtype == "float32")

    def require_known_head(self) -> None:
        """Some models tie their head if they find none. With no index, an unreadable file may hold one."""
        if self._checkpoint.damaged and not self._checkpoint.index:
            described = {info.file for info in self._checkpoint.tensors.values()}
            for file, fault in self._checkpoint.damaged.items():
                if file not in described:
                    raise LoadError(f"{file} {fault}. Delete it and download or copy it again.")

    def read(self, needed: Collection[str], report: Report) -> int:
        """Check the parameters with these names and bring them into memory. Returns their bytes."""
        weights = {name: w for name, w in tree_flatten(self.model.parameters()) if name in needed}
        for name in weights:  # scales that are made while loading stand for their matrix
            self._check(name if name in self._wanted else f"{_module(name)}.weight")
        activity = "quantising weights" if self._checkpoint.bits else "reading weights"
        total, done = sum(weight.nbytes for weight in weights.values()), 0
        report(activity, done, total)
        for name, weight in weights.items():
            try:
                mx.eval(weight)
            except RuntimeError as error:
                raise LoadError(f"{name} could not be read from {self._checkpoint.folder}: {error}") from None
            mx.clear_cache()  # what a cast or a stack was made from
            done += weight.nbytes
            report(activity, done, total)
        return total

    def _build(self, trust_remote_code: bool) -> tuple[Model, Weights]:
        """Use mlx-lm's loader, for all the kinds of quantisation that it knows, but on our own tensors.

        It would open every weight file in a folder. So it is shown an empty one, and a subclass of the
        model hands it the weights and takes them back.
        """
        model_class, args_class = model_classes(self._checkpoint, trust_remote_code)
        supplied: Weights = {}
        methods = {
            "sanitize": lambda model, _: self._sanitized(model, model_class),
            "load_weights": lambda _, weights, strict: supplied.update(weights),
        }
        subclass = type(model_class.__name__, (model_class,), methods)
        config = self._checkpoint.config | {"model_file": None}
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            (folder / "config.json").write_text(json.dumps(config))
            if settings := read_json(self._checkpoint.folder / "hf_quant_config.json"):
                (folder / "hf_quant_config.json").write_text(json.dumps(settings))
            model, _ = load_model(
                folder, lazy=True, strict=False, get_model_classes=lambda config: (subclass, args_class)
            )
        object.__setattr__(model, "__class__", model_class)
        weights = dict(supplied)
        supplied.clear()  # the subclass outlives this call, and would keep each tensor beside its cast
        return model, weights

    def _sanitized(self, model: Model, model_class: Any) -> Weights:
        blanks = files.blanks(self._checkpoint)
        handles = {name: mx.array(blank) for name, blank in blanks.items()}  # `sanitize` may assign into them
        weights = files.respelled(files.readable(self._checkpoint) | handles, self._checkpoint.config)
        if hasattr(model_class, "sanitize"):
            try:
                weights = model_class.sanitize(model, weights)
            except Exception:
                for name in blanks:
                    self._checkpoint.require(name)
                raise
        if not blanks:
            return weights
        names = list(blanks)
        found = dependencies([[array] for array in weights.values()], list(blanks.values()))
        for (name, array), sources in zip(weights.items(), found, strict=True):
            if sources:
                self._lost[_module(name)] = names[min(sources)]
                self._lost_dtypes[name] = array.dtype
        # A module goes whole, as packed weights mean nothing without their scales.
        return {name: array for name, array in weights.items() if _module(name) not in self._lost}

    def _install(self, supplied: Weights) -> None:
        parameters = dict(tree_flatten(self.model.parameters()))
        if unknown := sorted(supplied.keys() - parameters.keys()):
            more = f" and {len(unknown) - 3} more" if len(unknown) > 3 else ""
            raise LoadError(
                f"The checkpoint in {self._checkpoint.folder} has tensors that its config.json does not call "
                f"for: {', '.join(unknown[:3])}{more}. Download or convert it again."
            )
        usual = files.main_dtype(self._checkpoint)
        for name, weight in parameters.items():
            if self._shapes.get(name) == weight.shape:
                weight = supplied[name]
            elif _is_float(weight.dtype):
                # The trace must find the types that the ranks which do hold this weight will produce.
                known = self._lost_dtypes.get(name, usual)
                weight = weight.astype(known if _is_float(known) else usual)
            parameters[name] = weight
        self.model.update(tree_unflatten(list(parameters.items())))

    def _quantise(self, bits: int) -> None:
        """As mlx_lm.convert does. It stays lazy, so `read` holds only one unquantised tensor at a time."""
        if stored := cast_of(self._checkpoint):
            self._cast(files.FLOATS[stored], everything=False)
        with mx.stream(mx.cpu), contextlib.redirect_stdout(io.StringIO()):
            quantize_model(self.model, {}, GROUP, bits)

    def _cast(self, dtype: Any, everything: bool) -> None:
        """Not on the GPU: Metal ends a command buffer that waits some seconds for a slow disk."""
        may_narrow = getattr(self.model, "cast_predicate", lambda _: True)
        parameters = dict(tree_flatten(self.model.parameters()))
        for name, weight in parameters.items():
            if _is_float(weight.dtype) and (
                everything or (may_narrow(name) and not name.endswith(".global_scale"))
            ):
                parameters[name] = weight.astype(dtype, stream=mx.cpu)
        self.model.update(tree_unflatten(list(parameters.items())))

    def _check(self, name: str) -> None:
        if name not in self._shapes:
            self._checkpoint.require(self._lost.get(_module(name), name))
            raise LoadError(
                f"mlx-lm found no use for the tensor {name} in {self._checkpoint.folder}, and so lacks it. "
                "Convert the checkpoint again."
            )
        if self._shapes[name] != self._wanted[name]:
            raise LoadError(
                f"The tensor {name} in {self._checkpoint.folder} has the shape {self._shapes[name]}, but "
                f"config.json calls for {self._wanted[name]}. Download or convert it again."
            )


def _module(parameter: str) -> str:
    return parameter.rpartition(".")[0]


def _is_float(dtype: Any) -> bool:
    return bool(mx.issubdtype(dtype, mx.floating))
