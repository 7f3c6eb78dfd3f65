"""All that can be learnt about a model by running its code without its weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import torch

from exo_jupyter.engines.checkpoint.config_reader import Unsupported
from exo_jupyter.engines.checkpoint.folder import Checkpoint
from exo_jupyter.engines.cuts import SHARE
from exo_jupyter.engines.torch.dataflow import Dataflow, structure_of, trace
from exo_jupyter.engines.torch.kv_cache.layout import CacheLayout, trace_caches
from exo_jupyter.engines.torch.kv_cache.trials import try_by_position
from exo_jupyter.engines.torch.loading.devices import compute_dtype
from exo_jupyter.engines.torch.loading.skeleton import Model, skeleton
from exo_jupyter.engines.torch.mock_weights import mock_weights
from exo_jupyter.engines.torch.runner import Manner
from exo_jupyter.engines.torch.trials import check_causal, try_out
from exo_jupyter.protocol.errors import LoadError
from exo_jupyter.protocol.model_spec import Dtype


class DryRun(NamedTuple):
    """Its skeleton is never loaded: a model's code may keep what it has computed from the mock weights."""

    model: Model  # in float32, for further trials under `mock_weights`
    flow: Dataflow
    layout: CacheLayout
    manner: Manner


def dry_run(
    checkpoint: Checkpoint, dtype: Dtype, trust_remote_code: bool, layers: range | None = None
) -> DryRun:
    """Trace a model and try it out, at the cuts around `layers` or else at all. Raises Unsupported."""
    model = skeleton(checkpoint, "float32", trust_remote_code)
    try:
        flow, layout = _traced(model)
        cuts = [
            cut for cut in structure_of(flow).cuts if layers is None or cut in (layers.start, layers.stop)
        ]
        verdict = try_out(model, flow, layout, cuts)
    except Exception:
        check_causal(model)  # which is the better reason
        raise
    with mock_weights(model):
        by_position = try_by_position(model, layout, stepwise=verdict.manner.stepwise) if layers else None
    if compute_dtype(checkpoint, dtype) != torch.float32:  # for the types of the results and the caches
        flow, layout = _traced(skeleton(checkpoint, dtype, trust_remote_code))
    flow.shared += [(cut - 1, cut, "give other logits when they are apart") for cut in verdict.wrong_cuts]
    return DryRun(model, flow, replace(layout, by_position=by_position), verdict.manner)


@contextmanager
def as_refusal() -> Iterator[None]:
    """Turn a failure of transformers' code, for want of an input or a package, into Unsupported."""
    try:
        yield
    except (Unsupported, LoadError):
        raise
    except Exception as error:
        words = " ".join(str(error).split()).rstrip(".")
        raise Unsupported(
            f"transformers' code for it fails on plain text ({type(error).__name__}: {words:.300})"
        ) from error


def _traced(model: Model) -> tuple[Dataflow, CacheLayout]:
    with mock_weights(model):
        layout = trace_caches(model)
        flow = trace(model)
    flow.shared += [(tied[0], tied[-1], SHARE) for tied in layout.ties]
    return flow, layout
