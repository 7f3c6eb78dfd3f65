"""Carries gradients across the edits that a probe makes on the host, where autograd cannot follow."""

from collections.abc import Sequence
from typing import Any

import torch

from exo_jupyter.engines.backpropagation import Edit
from exo_jupyter.engines.torch.boundary import to_device
from exo_jupyter.protocol.arrays import Floats


class Tape:
    """Records one pass. Each detour takes the link that the one before has left, and leaves its own.

    So the backward pass meets every one, in exactly the reverse order, also where a site depends on no input
    or no result depends on it.
    """

    def __init__(self, device: torch.device) -> None:
        self._start = self._link = torch.zeros((), device=device, requires_grad=True)

    def detour(self, values: torch.Tensor, forward: Edit, backward: Edit) -> torch.Tensor:
        """Float32 `values` after `forward`. In `pull_back`, their gradient goes through `backward`."""
        result, self._link = _Detour.apply(values.float(), self._link, forward, backward)
        return result

    def followed(self, values: torch.Tensor) -> torch.Tensor:
        """The same values, as ones that the backward pass has to reach."""
        return values + self._link

    def pull_back(
        self, inputs: Sequence[torch.Tensor], results: Sequence[torch.Tensor], gradients: Sequence[Floats]
    ) -> tuple[Floats, ...]:
        """The gradients by `inputs`, from those by `results`. Without any, they are 0."""
        pairs = zip(results, gradients, strict=True) if gradients else ()
        terms = ((result.float() * to_device(gradient, result.device)).sum() for result, gradient in pairs)
        # Or the probe would be called on the thread that autograd has for each GPU.
        with torch.autograd.set_multithreading_enabled(False):
            total = sum(terms, self._link)
            _, *found = torch.autograd.grad(total, [self._start, *inputs], materialize_grads=True)
        return tuple(map(_on_host, found))


class _Detour(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(
        context: Any, values: torch.Tensor, link: torch.Tensor, forward: Edit, backward: Edit
    ) -> tuple[torch.Tensor, torch.Tensor]:
        context.edit = backward
        return _edited(forward, values), torch.zeros_like(link)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor, link: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return _edited(context.edit, gradient), link, None, None


def _edited(edit: Edit, values: torch.Tensor) -> torch.Tensor:
    """Always a new tensor, which the model's code may change in place."""
    edited = edit(_on_host(values))
    return values.clone() if edited is None else to_device(edited, values.device)


def _on_host(tensor: torch.Tensor) -> Floats:
    array: Floats = tensor.detach().to("cpu", torch.float32, copy=True).numpy()
    return array
