"""Runs a layer on made-up outputs of its matrices, as `engines/projections.py` asks. Its input is NaN."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from unittest import mock

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from exo_jupyter.engines.intercept import Model, calls_intercepted, first_argument, overridden
from exo_jupyter.engines.mlx.boundary import new_handles, to_host
from exo_jupyter.engines.mlx.dataflow import Dataflow
from exo_jupyter.engines.mlx.graph import dependencies
from exo_jupyter.engines.mlx.kv_cache.sequence_caches import SequenceCaches
from exo_jupyter.engines.mlx.parallel.pipeline_parallel import PipelineStage
from exo_jupyter.engines.mlx.probes.prober import Prober
from exo_jupyter.engines.projections import (
    Found,
    MadeUpOutputs,
    Projection,
    Witness,
    find_projection,
    leave_with,
)
from exo_jupyter.protocol.arrays import Floats
from exo_jupyter.protocol.model_spec import Site


@dataclass(frozen=True)
class ProjectionFinder:
    """Works on a loaded shard, and leaves it as it was."""

    model: Model
    flow: Dataflow
    stage: PipelineStage
    prober: Prober
    new_caches: Callable[[], SequenceCaches]

    def find(self, site: Site, layer: int) -> Projection[nn.Module] | None:
        """None if the site is not simply some outputs of one matrix that reads the layer's input."""
        return find_projection(partial(self._seen, site, layer))

    def _seen(self, site: Site, layer: int, made_up: MadeUpOutputs[nn.Module]) -> Floats | None:
        module, caches = self.model.layers[layer], self.new_caches()
        parts = module.modules()
        norms = [part for part in parts if "Norm" in type(part).__name__ and len(part.modules()) == 1]
        received = new_handles(self.flow.results[layer - 1][1]) if layer else None
        try:
            with (
                _compiling_off(),
                mock.patch.multiple(mx.fast, rms_norm=_unchanged, layer_norm=_unchanged),
                calls_intercepted(norms, lambda _, __, x, *args, **kwargs: x),
                calls_intercepted(list(filter(is_linear, parts)), _Products(made_up).product),
                overridden(module, _on_nan),
                self.prober.attached(Witness(site, layer, leave_with), caches, 1),
            ):
                self.stage.rerun(range(layer, layer + 1), mx.zeros(1, mx.int32), caches, received)
        except Found as found:
            return to_host(found.args[0].astype(mx.float32))
        return None


def is_linear(module: nn.Module) -> bool:
    """Whether it is one of MLX's own matrices. A subclass may compute anything, but a hook keeps the name."""
    kinds = [(kind.__module__, kind.__name__) for kind in (nn.Linear, nn.QuantizedLinear)]
    return (type(module).__module__, type(module).__name__) in kinds and module.get("global_scale") is None


@dataclass
class _Products:
    """Gives the made-up outputs to the model's code."""

    made_up: MadeUpOutputs[nn.Module]
    _outputs: list[mx.array] = field(default_factory=list)

    def product(self, _: Any, matrix: nn.Module, x: mx.array) -> mx.array:
        reads_another = self._outputs and dependencies([[x]], self._outputs) != [set()]
        values = self.made_up.of(matrix, len(matrix.weight), reads_input=not reads_another)
        self._outputs.append(mx.broadcast_to(mx.array(values), (*x.shape[:-1], len(values))))
        return mx.array(self._outputs[-1])


def _unchanged(x: mx.array, *_: Any, **__: Any) -> mx.array:
    return x


def _on_nan(original: Any, layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    x, run = first_argument(partial(original, layer), args, kwargs)
    return run(mx.full(x.shape, np.nan, mx.float32))


@contextmanager
def _compiling_off() -> Iterator[None]:
    """A compiled function would keep the stand-ins that it met. MLX tells its state only by what it does."""
    calls: list[mx.array] = []
    counting = mx.compile(calls.append)
    for _ in range(2):
        counting(mx.array(0))
    mx.disable_compile()
    try:
        yield
    finally:
        if len(calls) == 1:
            mx.enable_compile()
