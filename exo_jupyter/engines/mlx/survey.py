"""What only a model's code knows about its shape, and whether that code runs the checkpoint rightly."""

from collections.abc import Sequence
from functools import partial

from exo_jupyter.engines.checkpoint.folder import Checkpoint, quantization_of
from exo_jupyter.engines.checkpoint.quantising import held_bytes
from exo_jupyter.engines.mlx.loading.architecture import as_load_error, skeleton
from exo_jupyter.engines.mlx.loading.dtypes import resolved
from exo_jupyter.engines.mlx.loading.lazy_tensors import main_dtype
from exo_jupyter.engines.mlx.loading.model_args import check_settings, reads_recorded
from exo_jupyter.engines.mlx.loading.weights import check_tensors
from exo_jupyter.engines.mlx.parallel.cuts import structure_of
from exo_jupyter.engines.mlx.parallel.dataflow import Dataflow, trace
from exo_jupyter.engines.mlx.parallel.tensor_splits import division
from exo_jupyter.protocol.model_spec import CacheCost, Dtype, EngineFacts, Strategy, Structure


def survey(
    checkpoint: Checkpoint, trust_remote_code: bool, dtype: Dtype = "auto", strategy: Strategy = "pipeline"
) -> tuple[Structure, EngineFacts]:
    """The layers, vocabulary, legal cuts and caches of a model, from its config and its files' headers."""
    build = partial(skeleton, checkpoint, trust_remote_code)
    with as_load_error(checkpoint):
        with reads_recorded() as read:
            flow = trace(build())
        check_settings(checkpoint.description, read)
        check_tensors(checkpoint, trust_remote_code)
    stored = main_dtype(checkpoint).size
    width = {"auto": stored, "float32": 4}.get(resolved(checkpoint, dtype), 2)
    by_layer = partial(_caches, flow, width)
    with as_load_error(checkpoint):
        divided = division(checkpoint, build, by_layer) if strategy == "tensor" else None
    caches = by_layer([use.cost for use in flow.caches])
    scale = _weight_scale(checkpoint, width / stored)
    # A CPU widens a matrix for each use. A quantised one has only its scales to widen, and holds them so.
    on_cpu = scale if checkpoint.bits or quantization_of(checkpoint.config) else min(scale, 1.0)
    return structure_of(flow), EngineFacts(caches, on_cpu, divided, gpu_weight_scale=scale)


def _weight_scale(checkpoint: Checkpoint, widening: float) -> float:
    infos = filter(None, map(checkpoint.tensors.get, checkpoint.names))
    sizes = [held_bytes(checkpoint, info) for info in infos]
    share = sum(floats for _, floats in sizes) / max(1, sum(map(sum, sizes)))  # packed ones stay so
    return 1 + share * (widening - 1)


def _caches(flow: Dataflow, width: int, costs: Sequence[CacheCost]) -> tuple[tuple[CacheCost, ...], ...]:
    """The skeleton ran in float32. Recurrent states mostly do so whatever the dtype."""
    layers: list[list[CacheCost]] = [[] for _ in flow.layers]
    for use, found in zip(flow.caches, costs, strict=True):
        cost = CacheCost(found.per_token * width // 4, found.window, found.fixed)
        layers[min(use.layers, default=0)].append(cost)
    return tuple(map(tuple, layers))
