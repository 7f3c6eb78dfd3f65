"""What stands in the place of the weights that a rank has not loaded, so that none is ever read unnoticed."""

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, Self

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from exo_jupyter.engines.torch.loading.skeleton import Model, place

# True while the model's code computes for earlier ranks' layers, as it does when it embeds the tokens.
is_skipping: ContextVar[bool] = ContextVar("is_skipping", default=False)


class Absent(torch.Tensor):  # type: ignore[misc]
    """A weight that has a shape, a type and a device, but no values. To compute with it is an error.

    While `is_skipping`, an operation on it yields NaN at no cost instead. The dry run has shown that nothing
    needs that result, and if something does after all, it cannot pass for a right one.
    """

    path: str

    def __new__(cls, path: str, like: torch.Tensor, device: torch.device) -> Self:
        made: Self = torch.Tensor._make_wrapper_subclass(  # noqa: SLF001
            cls, like.shape, strides=like.stride(), dtype=like.dtype, device=device
        )
        made.path = path
        return made

    def __repr__(self) -> str:
        return f"<{self.path}, not loaded>"

    @classmethod
    def __torch_dispatch__(
        cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        first = next(each for each in tree_leaves((args, kwargs)) if isinstance(each, cls))
        if not (function.is_view or is_skipping.get()):
            raise RuntimeError(f"The model's code reads {first.path}, which this rank has not loaded.")
        if function is torch.ops.aten.embedding.default:  # in every step, and slow on the meta device
            return torch.full(
                (*args[1].shape, first.shape[1]), torch.nan, dtype=first.dtype, device=first.device
            )
        args, kwargs = tree_map_only(torch.Tensor, _on_meta, (args, kwargs or {}))
        result = function(*args, **kwargs)
        if function.is_view:
            return tree_map_only(torch.Tensor, lambda like: cls(first.path, like, first.device), result)
        return tree_map_only(torch.Tensor, lambda like: _spoilt(like, first.device), result)


def mark_absent(model: Model, device: torch.device) -> None:
    """Replace what is still on the meta device. PyTorch computes with such tensors, and yields garbage."""
    substitute(model, lambda name, tensor: Absent(name, tensor, device))


def substitute(model: Model, make: Callable[[str, torch.Tensor], torch.Tensor]) -> None:
    """Replace each of a model's meta tensors. Those that are tied stay so."""
    made: dict[int, torch.Tensor] = {}
    for name, tensor in meta_tensors(model).items():
        if id(tensor) not in made:
            new = make(name, tensor)
            made[id(tensor)] = nn.Parameter(new, False) if isinstance(tensor, nn.Parameter) else new
        place(model, name, made[id(tensor)])


def meta_tensors(model: Model) -> dict[str, torch.Tensor]:
    return {name: each for name, each in model.state_dict(keep_vars=True).items() if each.is_meta}


def _on_meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _spoilt(like: torch.Tensor, device: torch.device) -> torch.Tensor:
    return torch.full_like(like, torch.nan if like.is_floating_point() else 0, device=device)
