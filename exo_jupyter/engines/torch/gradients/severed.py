"""Notices where a model's code cuts a gradient, which autograd does without an error."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

_Tensor = torch.Tensor
_DETACHING = (torch.detach, _Tensor.detach, _Tensor.detach_, _Tensor.data.__get__, torch.tensor)
_LEAVING = (_Tensor.item, _Tensor.tolist, _Tensor.numpy, _Tensor.__array__, _Tensor.__float__)


class SeveredValues(TorchFunctionMode):  # type: ignore[misc]
    """Follows the floats that are computed from a differentiated tensor while autograd does not look.

    That is by `detach`, under `no_grad`, or outside PyTorch. Indices and masks are not followed: a choice,
    such as of experts, has no slope anyway.
    """

    def __init__(self) -> None:
        super().__init__()
        self._severed: dict[int, torch.Tensor] = {}  # held, so that no id is used twice
        self._has_left = False  # whether any became a number of Python's, which cannot be followed

    def reach(self, results: Sequence[torch.Tensor]) -> bool:
        """Whether any of these is computed from such a value."""
        return self._has_left or any(map(self._is_severed, results))

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        given = _floats((args, kwargs))
        is_unseen = function in _DETACHING + _LEAVING or not torch.is_grad_enabled()
        severs = any(self._is_severed(each) or (is_unseen and each.requires_grad) for each in given)
        versions = {id(each): each._version for each in given if function is not _Tensor.detach_}  # noqa: SLF001
        result = function(*args, **(kwargs or {}))
        if severs:
            self._has_left |= function in _LEAVING
            for each in _floats(args[0] if function is _Tensor.__setitem__ else result):
                self._mark(each, versions.get(id(each)))
        return result

    def _mark(self, result: torch.Tensor, version: int | None) -> None:
        """`version` is the one that it had as an argument, if it was one. `to` may return that unchanged."""
        if result._version != version:  # noqa: SLF001
            written = None if version is None else result._base  # noqa: SLF001
            self._severed |= {id(each): each for each in (result, written) if each is not None}

    def _is_severed(self, tensor: torch.Tensor) -> bool:
        """An `autograd.Function` computes unseen, but then gives its result a backward rule of its own."""
        is_marked = id(tensor) in self._severed or id(tensor._base) in self._severed  # noqa: SLF001
        return is_marked and not isinstance(tensor.grad_fn, BackwardCFunction)


def _floats(nested: Any) -> list[torch.Tensor]:
    return [x for x in tree_leaves(nested) if isinstance(x, torch.Tensor) and x.is_floating_point()]
