"""What a layer returns, and its wire form: an array, or tuples, lists and records of arrays and values."""

import copy
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from exo_jupyter.engines.cuts import LeafPath
from exo_jupyter.protocol.arrays import Boundary, Tensor


def is_plain(leaf: Any) -> bool:
    """Whether a leaf can cross to another rank."""
    return leaf is None or isinstance(leaf, mx.array | bool | int | float | str)


def is_record(value: Any) -> bool:
    """Whether `value` is just a holder of plain fields (kimi_k3's residuals). A cache has a `state`."""
    if callable(value) or hasattr(type(value), "state"):
        return False
    fields = getattr(value, "__dict__", None)
    return bool(fields) and all(map(is_plain, vars(value).values()))


def leaves(value: Any, place: LeafPath = ()) -> Iterator[tuple[LeafPath, Any]]:
    if type(value) in (tuple, list):
        for index, item in enumerate(value):
            yield from leaves(item, (*place, index))
    elif is_record(value):
        yield from (((*place, name), item) for name, item in vars(value).items())
    else:
        yield place, value


def map_arrays(function: Callable[[LeafPath, mx.array], Any], value: Any, place: LeafPath = ()) -> Any:
    """A copy of `value` with each array replaced."""
    if isinstance(value, mx.array):
        return function(place, value)
    if type(value) in (tuple, list):
        return type(value)(map_arrays(function, item, (*place, index)) for index, item in enumerate(value))
    if is_record(value):
        fields = {name: map_arrays(function, item, (*place, name)) for name, item in vars(value).items()}
        return with_fields(value, fields)
    return value


def with_first(value: Any, array: Any) -> Any:
    """A copy of `value` with its first leaf replaced, which in a layer's result is the residual stream."""
    first, _ = next(leaves(value))
    return map_arrays(lambda place, old: array if place == first else old, value)


def with_fields(record: Any, fields: dict[str, Any]) -> Any:
    record = copy.copy(record)
    vars(record).update(fields)
    return record


def new_handles(value: Any) -> Any:
    """The same arrays, safe from `h[i] = ...` and `h *= ...`, which re-point the handle they are used on."""
    return map_arrays(lambda _, array: mx.array(array), value)


def pack(value: Any, unread: Collection[LeafPath] = ()) -> Boundary:
    """Evaluate a layer's result, bit for bit. Of the `unread` arrays only the shapes travel."""
    if isinstance(value, mx.array):
        return Boundary((to_tensor(value),))
    arrays: list[mx.array] = []

    def describe(item: Any, place: LeafPath) -> list[Any]:
        if type(item) in (tuple, list):
            return [type(item).__name__, [describe(part, (*place, i)) for i, part in enumerate(item)]]
        if is_record(item):
            return ["record", {name: describe(part, (*place, name)) for name, part in vars(item).items()}]
        if not isinstance(item, mx.array):
            return ["value", item]
        if place in unread:
            return ["blank", [item.shape, _dtype_name(item)]]
        arrays.append(item)
        return ["tensor", len(arrays) - 1]

    layout = describe(value, ())
    mx.eval(arrays)
    return Boundary(tuple(map(to_tensor, arrays)), layout)


def unpack(boundary: Boundary, like: Any) -> Any:
    """The inverse of `pack`. The result shares no memory with the message.

    `like` is a result of the same layer. Records take their class from it, so a message names none.
    """
    if boundary.layout is None:
        # Another engine's float32 takes the type that the layer would have returned here.
        return to_array(boundary.tensors[0]).astype(like.dtype)

    def build(layout: Any, like: Any) -> Any:
        kind, content = layout
        match kind:
            case "tuple" | "list":
                items = [build(item, like[i] if like else None) for i, item in enumerate(content)]
                return tuple(items) if kind == "tuple" else items
            case "record":
                return with_fields(like, {name: build(item, None) for name, item in content.items()})
            case "tensor":
                return to_array(boundary.tensors[content])
            case "blank":
                shape, dtype = content
                return mx.zeros(shape, mx.bool_ if dtype == "bool" else getattr(mx, dtype))
        return content

    return build(boundary.layout, like)


def join(boundaries: Sequence[Boundary]) -> Boundary:
    """Make a batch of those of single sequences, along the first axis."""
    tensors = []
    for parts in zip(*(each.tensors for each in boundaries), strict=True):
        if len({part.dtype for part in parts}) == 1:
            tensors.append(Tensor.of(np.concatenate([part.raw() for part in parts]), parts[0].dtype))
        else:
            tensors.append(Tensor.of(np.concatenate([part.floats() for part in parts])))
    return Boundary(tuple(tensors), boundaries[0].layout)


def split(batch: Boundary) -> list[Boundary]:
    """The inverse of `join`."""
    parts = ([Tensor.of(lane[None], each.dtype) for lane in each.raw()] for each in batch.tensors)
    return [Boundary(tensors, batch.layout) for tensors in zip(*parts, strict=True)]


def _dtype_name(array: mx.array) -> str:
    return str(array.dtype).rpartition(".")[2]


def to_host(array: mx.array) -> NDArray[Any]:
    mx.eval(array)  # inside NumPy's buffer protocol, a failure could not be raised
    return np.array(array)


def to_tensor(array: mx.array) -> Tensor:
    bits = array.view(mx.uint16) if array.dtype == mx.bfloat16 else array
    return Tensor.of(to_host(bits), _dtype_name(array))


def to_array(tensor: Tensor) -> mx.array:
    array = mx.array(np.require(tensor.raw(), requirements="A"))
    return array.view(mx.bfloat16) if tensor.dtype == "bfloat16" else array
