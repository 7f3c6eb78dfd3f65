"""Rank 0's part in a gradient: it checks the metric, and then leads the backward pass, last layer first."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from exo_jupyter.protocol.arrays import Tensor
from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.llm.interventions import (
    GRADIENT_PREFIX,
    Found,
    GradientSpec,
    MetricSpec,
    model_order,
    positions_of,
)
from exo_jupyter.protocol.llm.kv_cache import MAX_READ_BYTES
from exo_jupyter.protocol.messages.step import Backward
from exo_jupyter.protocol.model_spec import PAIR_SITES
from exo_jupyter.protocol.units import size
from exo_jupyter.rank.llm.capabilities import ModelCapabilities
from exo_jupyter.rank.llm.command_stream import CommandStream
from exo_jupyter.rank.llm.plan_captures import CapturePlan
from exo_jupyter.rank.llm.scheduling.scheduler import MAX_LOGITS_PER_STEP
from exo_jupyter.rank.llm.selections import Extent
from exo_jupyter.rank.runtime.futures import Request


def plan_gradient(
    given: MetricSpec,
    plan: CapturePlan,
    capabilities: ModelCapabilities,
    tokens: Sequence[int],
    *,
    with_logits: bool,
) -> GradientSpec:
    """Resolve the metric, and refuse a gradient that cannot be had."""
    metric = _resolved(given, capabilities, tokens)
    captured = list(plan.probes.captures)
    if with_logits:
        captured.append(("logits", plan.n_layers - 1))
    gradient = GradientSpec(metric, tuple(filter(metric.follows, captured)))
    for edit in plan.probes.edits:
        point = edit.site, edit.layer
        if edit.kind == "Hook" and model_order(gradient.first) < model_order(point) and metric.follows(point):
            raise RequestError(
                f"The gradient by {gradient.first[0]!r} of layer {gradient.first[1]} would have to pass the "
                f"Hook at {edit.site!r} of layer {edit.layer}, and a function has no derivative. Capture "
                "only from that site on, or use Steer, Patch, Project or Clamp in its place."
            )
    _check_size(gradient, capabilities, len(set(plan.order)), len(tokens))
    return gradient


async def backpropagate(
    request: Request, commands: CommandStream, gradient: GradientSpec, sequence: int
) -> None:
    """Send the metric and its gradients, once the sequence has run. Others get their steps between layers."""
    value, passed = 0.0, tuple[Tensor, ...]()

    async def ask(query: Backward) -> int:
        nonlocal value, passed
        _, found = await request.wait(commands.gather(request, query))
        request.send(*(each for each in found if each.name.startswith(GRADIENT_PREFIX)))
        value += sum(each.values.raw().item() for each in found if each.name == "metric")
        passed = tuple(each.values for each in found if each.name == "passed")
        return next(each.layer for each in found if each.name == "reached")

    site, last = gradient.metric.point
    if site == "logits":
        rows = positions_of(gradient.metric.positions)
        most = max(1, MAX_LOGITS_PER_STEP // commands.limits.vocab_size)
        for start in range(0, len(rows), most):
            await ask(Backward(sequence, last, tuple(rows[start : start + most])))
    layer = last + 1
    while gradient.first[0] != "logits" and layer > gradient.first[1]:
        layer = await ask(Backward(sequence, layer - 1, passed=passed))
    request.send(Found("metric", last, Tensor.of(np.array([value]))))


def _resolved(metric: MetricSpec, capabilities: ModelCapabilities, tokens: Sequence[int]) -> MetricSpec:
    extent, layer = Extent(range(len(tokens))), capabilities.index(metric.layer)
    positions = sorted(set(extent.listed(extent.resolved(metric.positions))))
    if metric.kind == "Loss":
        if positions[-1] == len(tokens) - 1:
            if len(positions) == 1 or isinstance(metric.positions, tuple):
                raise RequestError(
                    f"Loss needs the token that follows position {positions[-1]}, but that is the prompt's "
                    "last. Choose earlier positions, or name the next token with exo.LogProb."
                )
            positions.pop()
        metric = replace(metric, tokens=tuple(tokens[position + 1] for position in positions))
    if metric.vector:
        capabilities.serving("residual", [layer])
        if metric.vector.shape != (shape := capabilities.shape("residual", layer)):
            raise RequestError(
                f"The Direction's vector has the shape {metric.vector.shape}, but a residual has {shape}. "
                "Give one of that shape."
            )
    if not all(0 <= token < capabilities.vocab_size for token in metric.tokens):
        raise RequestError(f"A metric's tokens must be ids from 0 to {capabilities.vocab_size - 1:,}.")
    return replace(metric, layer=layer, positions=tuple(positions))


def _check_size(gradient: GradientSpec, capabilities: ModelCapabilities, rows: int, length: int) -> None:
    floats = Counter[int]()
    for site, layer in gradient.points:
        if site in PAIR_SITES:
            floats[layer] += rows * capabilities.layers[layer].heads * length
        elif site != "logits":  # those come a few rows at a time
            floats[layer] += rows * math.prod(capabilities.shape(site, layer))
    if (needed := 4 * max(floats.values(), default=0)) > MAX_READ_BYTES // 2:
        raise RequestError(
            f"One layer's gradients would take {size(needed)}, and the limit is {size(MAX_READ_BYTES // 2)}. "
            "Choose less with capture= or positions=."
        )
