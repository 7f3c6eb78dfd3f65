"""Weights that take no memory and next to no time, so that a model of any size can be run for a few tokens.

A mock matrix is a view in which `w[i, j] = cycle[(i + j) % PERIOD]`. A product with it is computed from one
period and repeated. That is exact, so a model with such weights is a true model: whatever holds for all
weights, such as that chunks give what one pass gives, can be checked by value.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any
from weakref import WeakSet

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from exo_jupyter.engines.torch.absent_weights import meta_tensors, substitute
from exo_jupyter.engines.torch.loading.skeleton import Model, place

PERIOD = 88  # aligned as grouped products want it, and no divisor of a head's size, so that heads differ
_LARGEST_DENSE = 1 << 14  # elements. Smaller tensors are ordinary ones, which any code can reshape or change
_LONGEST_AXIS = 1 << 20  # along a longer one, as in a table of n-grams, all values are the same

aten = torch.ops.aten
_PRODUCTS = (aten.mm.default, aten.bmm.default, aten._grouped_mm.default)  # noqa: SLF001


@contextmanager
def mock_weights(model: Model, seed: int = 0) -> Iterator[None]:
    """Give a skeleton's meta tensors pseudo-random values on the CPU, for the time of a `with` block."""
    generator, products = torch.Generator().manual_seed(seed), _QuickProducts()

    def mock(name: str, tensor: torch.Tensor) -> torch.Tensor:
        values = _values(name, tensor, generator)
        if values.numel() <= _LARGEST_DENSE or values.ndim < 2:
            return values.contiguous()
        products.periodic.add(values.untyped_storage())
        return values

    originals = meta_tensors(model)
    try:
        _compute_buffers(model)
        substitute(model, mock)
        with torch.no_grad(), products:
            yield
    finally:
        for name, tensor in originals.items():
            place(model, name, tensor)


def _compute_buffers(model: Model) -> None:
    """Some stored buffers follow from the config, and must agree with each other (MiniMax's decays)."""
    for module in model.modules():
        buffers = module.named_buffers(recurse=False)
        if stored := {name: each for name, each in buffers if each.is_meta and each.is_floating_point()}:
            for name, buffer in stored.items():
                setattr(module, name, torch.ones_like(buffer, device="cpu"))
            with suppress(Exception):  # a model's own code need not be able to. Then ones will do
                model._init_weights(module)  # noqa: SLF001


def _values(name: str, like: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Large enough for every part of a model to matter, and too small to blow up errors of rounding."""
    cycle = 2 * torch.rand(PERIOD, generator=generator) - 1
    if not like.is_floating_point():
        cycle = torch.ones(PERIOD)  # a valid index, and a valid divisor
    elif like.ndim > 1:
        inputs = max(1, like.shape[-1])
        cycle *= (3 * min(inputs, PERIOD)) ** 0.5 / inputs  # a product keeps the size of a periodic input
    else:
        cycle = cycle / 8 + (0 if name.endswith("bias") else 0.5)
    strides = [int(size <= _LONGEST_AXIS) for size in like.shape]
    length = sum(size * stride for size, stride in zip(like.shape, strides, strict=True))
    return cycle.to(like.dtype).repeat(length // PERIOD + 1).as_strided(like.shape, strides)


class _QuickProducts(TorchDispatchMode):  # type: ignore[misc]
    """Computes with the mock matrices without writing them out."""

    def __init__(self) -> None:
        super().__init__()
        self.periodic: WeakSet[torch.UntypedStorage] = WeakSet()

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in _PRODUCTS and self._is_periodic(args[1]):
            return _product(lambda left, right: function(left, right, *args[2:], **kwargs), *args[:2])
        if function in _PRODUCTS[:2] and self._is_periodic(args[0]):
            return _product(function, args[1].mT, args[0].mT).mT.contiguous()
        if function is aten.addmm.default and self._is_periodic(args[2]) and not kwargs:
            return args[0] + _product(torch.mm, *args[1:])
        if function is aten._to_copy.default and self._is_periodic(args[0]):  # noqa: SLF001
            return self._cast(args[0], kwargs)
        return function(*args, **kwargs)

    def _is_periodic(self, tensor: torch.Tensor) -> bool:
        return tensor.untyped_storage() in self.periodic

    def _cast(self, matrix: torch.Tensor, kwargs: Mapping[str, Any]) -> torch.Tensor:
        stored = matrix.new_empty(0).set_(matrix.untyped_storage())
        cast = stored.to(kwargs.get("dtype") or matrix.dtype, copy=True)
        self.periodic.add(cast.untyped_storage())
        return cast.as_strided(matrix.shape, matrix.stride(), matrix.storage_offset())


def _product(multiply: Callable[..., torch.Tensor], left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """[..., rows, inputs] by a periodic [..., inputs, outputs]."""
    inputs, outputs = right.shape[-2:]
    if inputs > PERIOD:
        left = nn.functional.pad(left, (0, -inputs % PERIOD)).unflatten(-1, (-1, PERIOD)).sum(-2)
    period = multiply(left, right[..., :PERIOD, :PERIOD].contiguous())
    return period.tile(-(-outputs // PERIOD))[..., :outputs].contiguous()
