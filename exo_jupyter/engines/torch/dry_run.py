"""All that can be learnt about a model by running its code without its weights."""

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import torch

from exo_jupyter.engines.checkpoint.config_reader import Unsupported
from exo_jupyter.engines.checkpoint.folder import Checkpoint
from exo_jupyter.engines.cuts import SHARE
from exo_jupyter.engines.torch.dataflow import Dataflow, structure_of, trace
from exo_jupyter.engines.torch.kv_cache.layout import CacheLayout
from exo_jupyter.engines.torch.kv_cache.tracing import trace_caches
from exo_jupyter.engines.torch.kv_cache.trials import try_by_position
from exo_jupyter.engines.torch.loading.devices import compute_dtype
from exo_jupyter.engines.torch.loading.skeleton import Model, skeleton
from exo_jupyter.engines.torch.mock_weights import mock_weights
from exo_jupyter.engines.torch.recurrence import shorten_scans
from exo_jupyter.engines.torch.runner import Manner
from exo_jupyter.engines.torch.trials import WINDOW, check_causal, try_out
from exo_jupyter.protocol.errors import LoadError
from exo_jupyter.protocol.model_spec import Dtype

_WINDOW_KEYS = ("sliding_window", "attention_chunk_size")


class DryRun(NamedTuple):
    """Its skeleton is never loaded: a model's code may keep what it has computed from the mock weights."""

    model: Model  # in float32, for further trials under `mock_weights`
    flow: Dataflow
    layout: CacheLayout
    manner: Manner


def dry_run(
    checkpoint: Checkpoint, dtype: Dtype, trust_remote_code: bool, layers: range | None = None
) -> DryRun:
    """Trace a model and try it out. Raises Unsupported.

    A survey tries every cut. A rank gives its `layers`, and tries its own cuts, and batches.
    """
    model = skeleton(checkpoint, "float32", trust_remote_code)
    try:
        flow, layout = _traced(model)
        ends = layers and (layers.start, layers.stop)
        verdict = try_out(model, flow, layout, [x for x in structure_of(flow).cuts if not ends or x in ends])
    except Exception:
        check_causal(model)  # which is the better reason
        raise
    by_position = None
    if layers:
        with mock_weights(model):
            by_position = try_by_position(model, layout)
    else:
        _check_windows(checkpoint, trust_remote_code, flow, layout)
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
    shorten_scans(model, WINDOW)
    modules = list(model.modules())
    with mock_weights(model):
        layout = trace_caches(model)
        flow = trace(model)
    if list(model.modules()) != modules:  # BigBird's sparse attention
        raise Unsupported(
            "its code exchanges its modules for others, depending on the length of its input "
            "(if its config.json has an attention_type, set that to 'original_full')"
        )
    flow.shared += [(tied[0], tied[-1], SHARE) for tied in layout.ties]
    return flow, layout


def _check_windows(
    checkpoint: Checkpoint, trust_remote_code: bool, flow: Dataflow, layout: CacheLayout
) -> None:
    """transformers gives a cache a window if the config names one, even if the model's masks have none.

    No trial is as long as a real window, so this one is of a model whose windows are narrowed.
    """
    context = checkpoint.description.context or math.inf
    windows = {slot.window for slot in layout.slots.values() if WINDOW < slot.window < context}
    if not (narrowed := {key: WINDOW for key in _WINDOW_KEYS if checkpoint.config.get(key) in windows}):
        return
    twin = copy.copy(checkpoint)
    text = checkpoint.written.get("text_config")
    twin.written = checkpoint.written | ({"text_config": text | narrowed} if text else narrowed)
    model = skeleton(twin, "float32", trust_remote_code)
    shorten_scans(model, WINDOW)
    with mock_weights(model):
        layout = trace_caches(model)
    try:
        try_out(model, flow, layout, ())
    except Unsupported:
        raise Unsupported(
            f"transformers' code for it keeps to its {' and '.join(narrowed)} when it goes on from a cache, "
            "but not in one pass (set that to null in config.json, if the model has no window)"
        ) from None
