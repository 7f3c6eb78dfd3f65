"""A model with its checkpoint's weights in place, of which only the needed ones are checked and read."""

import contextlib
import io
import json
import re
import tempfile
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten, tree_unflatten
from mlx_lm.utils import load_model, quantize_model

from exo_jupyter.engines.base import OnProgress
from exo_jupyter.engines.checkpoint.folder import GROUP, Checkpoint
from exo_jupyter.engines.checkpoint.tensor_names import HEAD
from exo_jupyter.engines.intercept import Model, override, restore
from exo_jupyter.engines.mlx.corrections import corrections_for
from exo_jupyter.engines.mlx.corrections.correction import Weights
from exo_jupyter.engines.mlx.dataflow import unevaluated
from exo_jupyter.engines.mlx.graph import dependencies, unreached
from exo_jupyter.engines.mlx.loading import dtypes, lazy_tensors
from exo_jupyter.engines.mlx.loading.architecture import mended, model_classes
from exo_jupyter.engines.mlx.loading.dtypes import is_float
from exo_jupyter.engines.mlx.loading.matching import Sanitize, matched, use_added_head
from exo_jupyter.engines.mlx.loading.model_args import arguments
from exo_jupyter.protocol.errors import LoadError
from exo_jupyter.protocol.files import read_json
from exo_jupyter.protocol.model_spec import Dtype


class LazyModel:
    """Builds a model on a checkpoint's tensors, and later reads those that a shard needs.

    Attributes:
        model: Its parameters are unevaluated. Those that the checkpoint cannot supply are still random,
            which only serves to trace it: `read` refuses them.
    """

    def __init__(self, checkpoint: Checkpoint, dtype: Dtype, trust_remote_code: bool) -> None:
        dtype = dtypes.resolved(checkpoint, dtype)
        self._checkpoint = checkpoint
        self._lost: dict[str, str] = {}  # for a module, a tensor of an unreadable file that it is made from
        self._lost_dtypes: dict[str, Any] = {}
        self.model, supplied = _build(checkpoint, trust_remote_code, partial(self._matched, dtype))
        self._fit = _Fit(checkpoint, self.model, supplied)
        self._install(supplied)
        if checkpoint.bits:
            self._quantise(checkpoint.bits)
        if dtype == "float32":
            dtypes.widen(self.model)
        elif dtype != "auto":
            dtypes.narrow(self.model, getattr(mx, dtype))
        use_added_head(self.model)

    def require_known_head(self) -> None:
        """Refuse if an unreadable file may hold a head: some models tie theirs if they find none."""
        if not self._checkpoint.index:
            self._checkpoint.require_headers()

    def read(self, needed: Collection[str], report: OnProgress) -> int:
        """Check the parameters with these names and bring them into memory. Returns their bytes."""
        weights = {name: w for name, w in tree_flatten(self.model.parameters()) if name in needed}
        for name in weights:  # scales that are made while loading stand for their matrix
            parameter = name if name in self._fit.wanted else f"{_module(name)}.weight"
            self._fit.check(parameter, self._lost.get(_module(name)))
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

    def _matched(self, dtype: Dtype, match: Sanitize) -> Weights:
        blanks = lazy_tensors.blanks(self._checkpoint)
        handles = {name: mx.array(blank) for name, blank in blanks.items()}  # `sanitize` may assign into them
        weights = lazy_tensors.readable(self._checkpoint) | handles
        if dtype == "float32":  # now, since `sanitize` computes with some, as in adding 1 to a norm
            vectors = (name for name, each in weights.items() if each.ndim == 1 and is_float(each.dtype))
            weights |= {name: weights[name].astype(mx.float32, stream=mx.cpu) for name in vectors}
        try:
            weights = match(weights)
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
        usual = lazy_tensors.main_dtype(self._checkpoint)
        for name, weight in parameters.items():
            if name in supplied and supplied[name].shape == weight.shape:
                weight = supplied[name]
            elif is_float(weight.dtype):
                # The trace must find the types that the ranks which do hold this weight will produce.
                known = self._lost_dtypes.get(name, usual)
                weight = weight.astype(known if is_float(known) else usual)
            parameters[name] = weight
        self.model.update(tree_unflatten(list(parameters.items())))

    def _quantise(self, bits: int) -> None:
        """As mlx_lm.convert does. It stays lazy, so `read` holds only one unquantised tensor at a time."""
        if stored := self._checkpoint.cast_type():
            dtypes.narrow(self.model, lazy_tensors.FLOATS[stored])
        with mx.stream(mx.cpu), contextlib.redirect_stdout(io.StringIO()):
            quantize_model(self.model, {}, GROUP, bits)


def check_tensors(checkpoint: Checkpoint, trust_remote_code: bool) -> None:
    """From headers alone: that every tensor has a use, and every parameter a tensor of its shape."""
    if not checkpoint.names or not checkpoint.tensors.keys() >= {*checkpoint.names}:
        return  # a file is damaged, and the rank that needs it says so
    blanks = lazy_tensors.outlines(checkpoint)
    handles = {name: mx.array(blank) for name, blank in blanks.items()}
    with unevaluated():
        model, supplied = _build(checkpoint, trust_remote_code, lambda match: match(handles))
    fit = _Fit(checkpoint, model, supplied)
    description, names = checkpoint.description, list(blanks)
    dropped = [names[index] for index in unreached(list(supplied.values()), list(blanks.values()))]
    if not description.defaults:  # only mlx-lm knows which tensors are spare, but we have promised the head
        dropped = [name for name in dropped if description.warning and HEAD.search(name)]
    known = [each.unused for each in corrections_for(description) if each.unused]
    checkpoint.refuse_unused([name for name in dropped if not any(re.search(k, name) for k in known)])
    for name in fit.wanted:
        fit.check(name)


def _build(
    checkpoint: Checkpoint, trust_remote_code: bool, supply: Callable[[Sanitize], Weights]
) -> tuple[Model, Weights]:
    """Use mlx-lm's loader, for all the kinds of quantisation that it knows, but on our own tensors.

    It would open every weight file in a folder. So it is shown an empty one, and we hand it the weights
    and take them back. `supply` is given the function that matches tensors to the model's parameters.
    """
    model_class, args_class = model_classes(checkpoint, trust_remote_code)
    supplied: Weights = {}

    def make(args: Any) -> Model:
        model = mended(model_class, args, checkpoint.description)
        sanitize = getattr(model, "sanitize", lambda weights: weights)
        match = partial(matched, model, description=checkpoint.description, sanitize=sanitize)
        override(model, "sanitize", lambda *_: supply(match))
        override(model, "load_weights", lambda _, weights, strict: supplied.update(weights))
        return model

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "config.json").write_text(
            json.dumps(arguments(checkpoint.description) | {"model_file": None})
        )
        if settings := read_json(checkpoint.folder / "hf_quant_config.json"):
            (folder / "hf_quant_config.json").write_text(json.dumps(settings))
        model, _ = load_model(
            folder, lazy=True, strict=False, get_model_classes=lambda config: (make, args_class)
        )
    restore(model)
    restore(model)
    weights = dict(supplied)
    supplied.clear()  # the overrides' classes outlive this call, and would keep each tensor beside its cast
    return model, weights


class _Fit:
    """How the tensors fit the parameters. Making it refuses those for which there is none."""

    def __init__(self, checkpoint: Checkpoint, model: Model, supplied: Weights) -> None:
        self._checkpoint = checkpoint
        self._shapes = {name: array.shape for name, array in supplied.items()}
        self.wanted = {name: weight.shape for name, weight in tree_flatten(model.parameters())}
        checkpoint.refuse_unused(self._shapes.keys() - self.wanted.keys())

    def check(self, name: str, lost: str | None = None) -> None:
        """`lost` is a tensor of an unreadable file that the parameter `name` is made from."""
        if name not in self._shapes:
            self._checkpoint.require(lost or name)
            raise LoadError(
                f"mlx-lm found no use for the tensor {name} in {self._checkpoint.folder}, and so lacks it. "
                "Convert the checkpoint again."
            )
        self._checkpoint.require_shape(name, self._shapes[name], self.wanted[name])


def _module(parameter: str) -> str:
    return parameter.rpartition(".")[0]
