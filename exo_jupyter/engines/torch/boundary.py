"""What a layer returns, and its wire form. A result is a tensor, or a tuple of tensors and Nones."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from exo_jupyter.engines.cuts import PASSES, LeafPath
from exo_jupyter.protocol.arrays import Boundary, Floats, Tensor


def leaves(result: Any) -> Iterator[tuple[LeafPath, Any]]:
    """The parts of a layer's result, each with its place. The first is the residual stream."""
    if type(result) in (tuple, list):
        yield from (((index,), item) for index, item in enumerate(result))
    else:
        yield (), result


def map_leaves(function: Callable[[LeafPath, Any], Any], result: Any) -> Any:
    """A copy of `result` with each part replaced."""
    items = [function(place, item) for place, item in leaves(result)]
    return type(result)(items) if type(result) in (tuple, list) else items[0]


def map_tensors(function: Callable[[LeafPath, torch.Tensor], Any], result: Any) -> Any:
    return map_leaves(lambda at, item: function(at, item) if isinstance(item, torch.Tensor) else item, result)


def with_stream(result: Any, edit: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """What a layer returned, with the residual stream passed through `edit`."""
    return edit(result) if isinstance(result, torch.Tensor) else type(result)([edit(result[0]), *result[1:]])


class BoundaryFormat(NamedTuple):
    """How the result of one layer crosses to another rank. Both ranks know it from their own dry runs."""

    like: Any  # what the layer returned for a prefill
    places: Sequence[LeafPath]  # of the parts that later layers read. The others arrive as None

    @property
    def is_plain(self) -> bool:
        """Whether it is only a residual stream, [1, tokens, hidden], as any engine sends and takes."""
        return self.is_batched and [each.ndim for each in self._tensors(self.like)] == [3]

    @property
    def is_batched(self) -> bool:
        """Whether its tensors begin with the axes of sequences and tokens."""
        return all(each is not None and each.shape[:2] == (1, PASSES[0]) for each in self._tensors(self.like))

    def pack(self, result: Any, sequences: int = 1) -> list[Boundary]:
        """A Boundary for each sequence, bit for bit. The layout says which of `places` have a tensor."""
        for (place, part), (_, like) in zip(leaves(result), leaves(self.like), strict=True):
            if like is None and part is not None and place not in self.places:
                raise RuntimeError(
                    "At this length the model's layers exchange more than in a dry run. Use one rank."
                )
        tensors = self._tensors(result)
        layout = None if self.is_plain else [each is not None for each in tensors]
        on_host = [each.cpu() for each in tensors if each is not None]
        parts = zip(*(each.chunk(sequences) for each in on_host), strict=True)
        return [Boundary(tuple(map(to_wire, each)), layout) for each in parts]

    def unpack(self, boundaries: Sequence[Boundary | None], tokens: int, device: torch.device) -> Any:
        """The inverse of `pack`, in the types that the layer returns here. It shares no message's memory."""
        received = [self._received(each, tokens) for each in boundaries]

        def joined(place: LeafPath, like: torch.Tensor | None) -> torch.Tensor | None:
            if place not in received[0]:
                return None
            parts = [from_wire(each[place]) for each in received]
            dtype = parts[0].dtype if like is None else like.dtype
            return torch.cat([part.to(dtype) for part in parts]).to(device)

        return map_leaves(joined, self.like)

    def _tensors(self, result: Any) -> list[Any]:
        parts = dict(leaves(result))
        return [parts[place] for place in self.places]

    def _received(self, boundary: Boundary | None, tokens: int) -> dict[LeafPath, Tensor]:
        if boundary is None:
            raise ValueError("This shard does not start at layer 0, and was given no hidden state.")
        shapes = [tuple(each.shape) for each in boundary.tensors]
        if self.is_plain:
            fits = boundary.layout is None and shapes == [(1, tokens, self._tensors(self.like)[0].shape[-1])]
        else:
            fits = [type(each) for each in boundary.layout or ()] == [bool] * len(self.places)
        if not fits:
            raise ValueError(
                f"The previous rank sent tensors of the shapes {shapes} for {tokens} tokens, which is not "
                "what this model's layers exchange on the torch engine. Use one engine on both ranks."
            )
        sent = [place for place, has in zip(self.places, boundary.layout or [True], strict=True) if has]
        return dict(zip(sent, boundary.tensors, strict=True))


def to_wire(tensor: torch.Tensor) -> Tensor:
    """It may share the memory of a tensor on the CPU."""
    bits = tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor
    return Tensor.of(bits.numpy(force=True), str(tensor.dtype).removeprefix("torch."))


def from_wire(tensor: Tensor) -> torch.Tensor:
    """A copy, on the CPU."""
    values = torch.from_numpy(np.array(tensor.raw()))
    return values.view(torch.bfloat16) if tensor.dtype == "bfloat16" else values


def to_device(values: Floats, device: torch.device) -> torch.Tensor:
    """A copy, which the model may change in place. PyTorch takes no array with a negative stride."""
    return torch.from_numpy(np.array(values, np.float32, order="C")).to(device)
