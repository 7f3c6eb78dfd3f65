"""The wire form of what a layer returns."""

from collections.abc import Collection
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from exo_jupyter.engines.mlx.nesting import Place, is_record, with_fields
from exo_jupyter.protocol.arrays import Boundary, Tensor


def pack(value: Any, unread: Collection[Place] = ()) -> Boundary:
    """Evaluate a layer's result, bit for bit. Of the `unread` arrays only the shapes travel."""
    if isinstance(value, mx.array):
        return Boundary((to_tensor(value),))
    arrays: list[mx.array] = []

    def describe(item: Any, place: Place) -> list[Any]:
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
