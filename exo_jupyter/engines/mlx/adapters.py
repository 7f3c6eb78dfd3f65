"""Attaches LoRA adapters to mlx-lm's modules, in any family's code, or says why one would not be right.

An update is for a matrix as the checkpoint has it. mlx-lm may reorder or scale that while loading, divide it
among ranks in its own way, or use its weights without calling its module. So nothing is taken on trust: the
module's weights are compared with the checkpoint's, and a trial must call it.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from numpy.typing import NDArray

from exo_jupyter.engines.checkpoint.adapter import Adapter, Place, Update, place_of
from exo_jupyter.engines.checkpoint.folder import Checkpoint
from exo_jupyter.engines.checkpoint.stored_tensor import rounding_bound, stored_tensor
from exo_jupyter.engines.cuts import PASSES
from exo_jupyter.engines.intercept import Model, overridden, wrap
from exo_jupyter.engines.mlx.boundary import map_arrays
from exo_jupyter.engines.mlx.dataflow import Dataflow
from exo_jupyter.engines.mlx.kv_cache.sequence_caches import SequenceCaches
from exo_jupyter.engines.mlx.lora import Lora
from exo_jupyter.engines.mlx.parallel.pipeline_parallel import PipelineStage
from exo_jupyter.engines.mlx.parallel.tensor_parallel import ModelSlice
from exo_jupyter.engines.mlx.projections import is_linear
from exo_jupyter.engines.mlx.weight_rows import EMBEDDINGS, FOLDED, inputs_of, rows_of
from exo_jupyter.protocol.errors import RequestError

_Indices = NDArray[np.int64]
_SAMPLES = 12  # of a matrix's outputs and of its inputs, for the comparison


class _Target(NamedTuple):
    """The method that applies a matrix, and which of the whole matrix's outputs and inputs it holds."""

    module: nn.Module
    method: str
    outputs: _Indices
    inputs: _Indices  # the embedding's are tokens


@dataclass
class MlxAdapters:
    """Works on a loaded shard. A module is left alone until an adapter changes it."""

    model: Model
    checkpoint: Checkpoint
    flow: Dataflow
    layers: range
    stage: PipelineStage
    part: ModelSlice | None
    new_caches: Callable[[], SequenceCaches]
    names: set[str] = field(default_factory=set)
    _attached: dict[Place, tuple[_Target, Lora]] = field(default_factory=dict)

    def load(self, name: str, adapter: Adapter) -> int:
        """Returns the bytes that it takes."""
        updates = adapter.held_by(self.layers, len(self.flow.layers))
        modules = self._modules()
        if "embedding" in adapter.updates and self._embeds(modules["embedding"]):
            updates["embedding"] = adapter.updates["embedding"]
        factors = {place: adapter.factors(update) for place, update in updates.items()}
        # What training never reached changes nothing, such as keys in a layer that uses another's.
        updates = {place: updates[place] for place, (a, b) in factors.items() if a.any() and b.any()}
        targets = {place: self._target(adapter, place, updates[place], modules) for place in updates}
        if new := {place: each for place, each in targets.items() if place not in self._attached}:
            if missed := sorted(updates[place].module for place in new.keys() - self._called(new)):
                raise adapter.refusal(f"mlx-lm's code does not always apply {missed[0]} as a plain matrix")
            self._attach(new)
        nbytes = 0
        for place, update in updates.items():
            (a, b), (target, lora) = factors.pop(place), self._attached[place]
            # The embedding's update is added after a tensor split's sum, so every rank has all of it.
            a, b = a if place == "embedding" else a[:, target.inputs], b[target.outputs]
            lora.add(name, a, b * np.float32(update.scale))
            nbytes += a.nbytes + b.nbytes
        self.names.add(name)
        mx.clear_cache()
        return nbytes

    def update(
        self,
        name: str,
        module: nn.Module,
        *,
        is_embedding: bool,
        rows: Any = slice(None),
        columns: Any = slice(None),
    ) -> Any:
        """What an adapter adds to these rows and columns of a module's weight: an array, or 0."""
        for place, (target, lora) in self._attached.items():
            if target.module is module and (place == "embedding") == is_embedding:
                if is_embedding:
                    return np.transpose(lora.update(name, columns, target.inputs[rows]))
                return lora.update(name, rows, columns)
        return 0

    def _modules(self) -> dict[Place | None, list[tuple[str, nn.Module]]]:
        """The matrices that this shard holds, with their paths."""
        found: dict[Place | None, list[tuple[str, nn.Module]]] = defaultdict(list)
        for path, module in self.model.named_modules():
            if f"{path}.weight" in self.stage.weights and (
                is_linear(module) or isinstance(module, EMBEDDINGS)
            ):
                found[place_of(path)].append((path, module))
        found["head"] = found["head"] or found["embedding"]
        return found

    def _embeds(self, embeddings: Collection[tuple[str, nn.Module]]) -> bool:
        """Some models look the tokens up again on every shard."""
        stages = [self.flow.loop, *self.flow.layers[self.layers.start : self.layers.stop]]
        return any(f"{path}.weight" in stage.weights for path, _ in embeddings for stage in stages)

    def _target(
        self, adapter: Adapter, place: Place, update: Update, modules: dict[Place | None, list[Any]]
    ) -> _Target:
        found = [module for _, module in modules[place]]
        if len(found) != 1 or (isinstance(place, tuple) and not is_linear(found[0])):
            raise adapter.refusal(f"it adapts {update.module}, which is no plain matrix in mlx-lm's code")
        if adapter.config.library == "peft" and (reason := self._unlike_transformers(place, update)):
            raise adapter.refusal(reason)
        (module,) = found
        held = (len(module.weight), inputs_of(module))
        whole = update.shape[:: -1 if place == "embedding" else 1]
        if held != whole and not self.part:
            raise adapter.misfit(update, held[:: -1 if place == "embedding" else 1])
        rows, columns = (self._indices(place, *sizes) for sizes in zip(held, whole, strict=True))
        if place not in self._attached and not self._holds(module, update.matrix, rows, columns):
            if held != whole:
                reason = f"mlx-lm divides {update.module} among ranks in a way that is not followed"
                raise adapter.refusal(reason, "Use strategy='pipeline'")
            raise adapter.refusal(f"mlx-lm changes the weights of {update.module} while it loads them")
        if place == "embedding":
            return _Target(module, "__call__", columns, rows)
        return _Target(module, "__call__" if is_linear(module) else "as_linear", rows, columns)

    def _unlike_transformers(self, place: Place, update: Update) -> str | None:
        """Why PEFT's update would mean something else here. The sweep against PEFT finds these."""
        if self.checkpoint.model_type in FOLDED:
            return "mlx-lm folds this family's multipliers into its matrices"
        if update.module.endswith((".dt_proj", ".router.classifier")):
            return f"it adapts {update.module}, whose update transformers passes over"
        if place == "embedding" and self.checkpoint.model_type.startswith("muse_glimmer"):
            return f"it adapts {update.module}, whose update transformers adds after a norm"
        return None

    def _indices(self, place: Place, held: int, size: int) -> _Indices:
        return np.array(self.part.axis_indices(place, held, size) if self.part else range(size))

    def _holds(self, module: nn.Module, tensor: str, rows: _Indices, columns: _Indices) -> bool:
        """Whether a sample of its weights is the checkpoint's at these places, either way round."""
        try:
            stored = stored_tensor(self.checkpoint, tensor)
        except RequestError:
            return False
        if (len(rows), len(columns)) != (len(module.weight), inputs_of(module)):
            return False
        some_rows, some_columns = _sample(len(rows)), _sample(len(columns))
        held = rows_of(module, some_rows)
        # A cast of scales and offsets to 16 bits errs less than 8-bit weights do.
        bits = module.bits if self.checkpoint.bits and "scales" in module else 8
        bound = rounding_bound(np.abs(held).max(1, keepdims=True), bits)

        def differences(down: _Indices, across: _Indices, ours: Any) -> Any:
            if down.max() >= stored.shape[0] or across.max() >= stored.shape[1]:
                return np.inf
            return np.abs(np.vstack([stored.read(range(row, row + 1)) for row in down])[:, across] - ours)

        places, ours = (rows[some_rows], columns[some_columns]), held[:, some_columns]
        return bool(
            (differences(*places, ours) <= bound).all()
            or (differences(*places[::-1], ours.T) <= bound.T).all()
        )

    def _called(self, targets: dict[Place, _Target]) -> set[Place]:
        """The places whose modules each kind of pass calls, with its sequences along the first axis.

        All passes run twice, since compiled code would call them only once and then keep one adapter.
        """
        calls: Counter[Place] = Counter()
        seen: set[Place] = set()

        def note(place: Place, original: Any, module: nn.Module, x: mx.array) -> Any:
            if len(x) in (1, *PASSES):
                seen.add(place)
            return original(module, x)

        with ExitStack() as stack:
            for place, (module, method, *_) in targets.items():
                stack.enter_context(overridden(module, partial(note, place), method))
            for _ in self._trials():
                calls.update(seen)
                seen.clear()
        return {place for place, count in calls.items() if count == 2 * len(PASSES)}

    def _trials(self) -> Iterator[None]:
        """Run this shard on zeros, and yield after each pass. No other rank takes part."""
        start = self.layers.start
        for _ in range(2):
            caches = self.new_caches()
            for index, count in enumerate(PASSES):
                given = self.flow.results[start - 1][index] if start else None
                zeros = map_arrays(lambda _, array: mx.zeros(array.shape, array.dtype), given)
                self.stage.try_out(mx.zeros(count, mx.int32), caches, zeros)
                yield

    def _attach(self, targets: dict[Place, _Target]) -> None:
        with self.part.beneath_sums() if self.part else nullcontext():
            for place, target in targets.items():
                lora = Lora()
                wrap(target.module, lora.look_up if place == "embedding" else lora.project, target.method)
                self._attached[place] = target, lora


def _sample(size: int) -> _Indices:
    """Both ends, and some between them that follow no period."""
    return np.unique([0, size - 1, *np.random.default_rng(0).integers(0, size, _SAMPLES)])
