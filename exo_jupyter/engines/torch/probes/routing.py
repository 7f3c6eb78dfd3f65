"""Catches a mixture of experts as it is told which to run, and weighs them anew.

transformers calls a layer's routed experts with three tensors: their inputs, [tokens, width], and the chosen
experts and their weights, both [tokens, slots]. It gets back the weighted sum.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import nn

from exo_jupyter.engines.torch.probes.watcher import Call


def count_experts(module: nn.Module, call: Call) -> int:
    """How many experts a module has, if it is called in that way; otherwise 0."""
    given = list(call.arguments.values())
    if len(given) != 3 or not all(isinstance(each, torch.Tensor) for each in given):
        return 0
    inputs, chosen, weights = given
    is_routed = (
        chosen.ndim == 2 and chosen.shape == weights.shape and inputs.shape[:-1].numel() == len(chosen)
    )
    if not is_routed or chosen.is_floating_point() or not weights.is_floating_point():
        return 0
    return int(getattr(module, "num_experts", 0))


def reweighed(
    call: Call, experts: int, edit: Callable[[torch.Tensor], torch.Tensor], *, runs_all: bool
) -> torch.Tensor:
    """The mixture with the weights that `edit` makes of those of all experts, [tokens, experts].

    Experts that were not chosen run in a second call, if they now have a weight or if it `runs_all`.
    """

    def run(*given: torch.Tensor) -> torch.Tensor:
        return replace(call, arguments=dict(zip(call.arguments, given, strict=True))).run()

    inputs, chosen, weights = call.arguments.values()
    router = weights.new_zeros(len(chosen), experts).scatter(1, chosen.long(), weights)
    edited = edit(router)
    if edited is router:
        return call.run()
    total = run(inputs, chosen, edited.gather(1, chosen.long()))
    tokens, others = ((edited != 0) | runs_all).scatter(1, chosen.long(), 0).nonzero(as_tuple=True)
    if not len(tokens):
        return total
    each = run(inputs[..., tokens, :], others[:, None].to(chosen.dtype), edited[tokens, others][:, None])
    return total.float().index_add(-2, tokens, each.float()).to(total.dtype)
