"""Finds a shard's matrices by watching the products that the model's code makes, and reads them back.

A matrix is a view of a parameter, [outputs, inputs], so it does not matter which kind of module holds it, or
which way round. One that the code computes first, as by rounding or normalising, is not found.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from exo_jupyter.engines.intercept import first_argument, overridden
from exo_jupyter.engines.matrices import Matrices
from exo_jupyter.engines.projections import (
    Found,
    MadeUpOutputs,
    Projection,
    Witness,
    find_projection,
    leave_with,
)
from exo_jupyter.engines.torch.boundary import leaves
from exo_jupyter.engines.torch.dataflow import ties_of
from exo_jupyter.engines.torch.loading.skeleton import decoder_layers
from exo_jupyter.engines.torch.scratch_passes import ScratchPasses
from exo_jupyter.protocol.arrays import Floats
from exo_jupyter.protocol.llm.weights import MatrixRole
from exo_jupyter.protocol.model_spec import LayerFacts, Site

_DECODE = -1  # the dry run's pass of one token
_SAME_DIRECTION = 0.9999  # a cosine that rounding to bfloat16 stays above
_LOUD = 16  # so that adding a position's embedding rounds little of a token's away
# The place of the left factor among a product's arguments. The right one follows it.
_PRODUCTS = {
    **dict.fromkeys([nn.functional.linear, torch.mm, torch.matmul, Tensor.matmul, Tensor.__matmul__], 0),
    torch.addmm: 1,
}


class TorchMatrices(Matrices[Tensor]):
    """Does the work of `SupportsWeights`."""

    def __init__(self, passes: ScratchPasses, facts: Mapping[int, LayerFacts]) -> None:
        super().__init__(facts, passes.flow.vocab_size)
        self._passes, self._ties = passes, ties_of(passes.flow)

    def read(self, role: MatrixRole, layer: int, rows: slice) -> Floats:
        matrix, outputs = self._place(role, layer)
        part = (
            matrix.T[rows] if outputs is None else matrix[torch.tensor(outputs[rows], device=matrix.device)]
        )
        return np.array(part.float().numpy(force=True), order="C")

    def _shape(self, matrix: Tensor) -> tuple[int, int]:
        return matrix.shape[0], matrix.shape[1]

    def _at_end(self, role: MatrixRole) -> list[Tensor]:
        passes, found = self._passes, list[Tensor]()
        if role == "embedding":
            table = passes.model.get_input_embeddings()
            return [table.weight] if isinstance(table, nn.Embedding) and self._enters_as_it_is(table) else []
        if (depth := len(passes.flow.layers)) in self._ties:
            return []

        def note(matrix: Tensor, reads_marker: bool) -> Tensor | None:
            found.extend([matrix] * reads_marker)
            return torch.zeros(len(matrix), dtype=matrix.dtype) if reads_marker else None

        products, received = _Products(note), passes.sample_input(depth, _DECODE)
        _, stream = next(leaves(received))
        stream.copy_(products.mark(stream))
        # A head that cannot do without its norms has read nothing.
        with suppress(RuntimeError), torch.no_grad(), _without_norms(passes.model), products:
            passes.logits([0], received, [0])
        return found

    def _enters_as_it_is(self, table: nn.Embedding) -> bool:
        """Whether a row of the table is added to the first layer's input, at most scaled and normalised."""

        def on_layer(original: Any, _: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            return leave_with(first_argument(original, args, kwargs)[0])

        def stream_with(row: Tensor) -> Tensor:
            with (
                torch.no_grad(),
                _without_norms(passes.model),
                table.register_forward_hook(lambda _, __, x: torch.zeros_like(x) + row.to(x.dtype)),
                overridden(decoder_layers(passes.model)[0], on_layer),
                suppress(RuntimeError),
            ):
                try:
                    passes.run(range(1), [0], None)
                except Found as found:
                    return found.args[0].flatten()[: len(row)].float()
            return torch.zeros_like(row)

        passes, marker = self._passes, _random(table.embedding_dim, self._passes.device)
        return _is_multiple(stream_with(_LOUD * marker) - stream_with(0 * marker), marker)

    def _reading(self, site: Site, layer: int) -> Tensor | None:
        products = _Products(lambda matrix, reads_marker: leave_with(matrix) if reads_marker else None)
        return self._search(layer, Witness(site, layer, products.mark), products)

    def _making(self, site: Site, layer: int) -> Projection[Tensor] | None:
        return find_projection(partial(self._seen, site, layer))

    def _seen(self, site: Site, layer: int, made_up: MadeUpOutputs[Tensor]) -> Floats | None:
        def make_up(matrix: Tensor, reads_marker: bool) -> Tensor:
            return torch.from_numpy(made_up.of(matrix, len(matrix), reads_input=reads_marker))

        def on_marker(original: Any, this: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            x, run = first_argument(partial(original, this), args, kwargs)
            return run(products.mark(x.float()))  # 16 bits would not hold the labels

        module, products = decoder_layers(self._passes.model)[layer], _Products(make_up)
        with _without_norms(module), overridden(module, on_marker):
            seen = self._search(layer, Witness(site, layer, leave_with), products)
        return None if seen is None else seen.float().numpy(force=True)

    def _search(self, layer: int, witness: Witness[Tensor], products: "_Products") -> Tensor | None:
        """Run a layer on one token, after any that it cannot do without, until something is found."""
        start = max(cut for cut in range(layer + 1) if cut == 0 or cut not in self._ties)
        received = self._passes.sample_input(start, _DECODE)
        try:
            with torch.no_grad(), products:
                self._passes.run(range(start, layer + 1), [0], received, witness)
        except Found as found:
            return found.args[0]
        return None


class _Products(TorchFunctionMode):  # type: ignore[misc]
    """Once a marker is out, asks `answer` for each product with a parameter. None has it computed."""

    def __init__(self, answer: Callable[[Tensor, bool], Tensor | None]) -> None:
        """`answer` is given the matrix, and whether its input is a multiple of the marker."""
        super().__init__()
        self._answer = answer
        self._marker: Tensor | None = None

    def mark(self, like: Tensor) -> Tensor:
        """Random values, to be put in the place of `like`."""
        self._marker = _random(like.numel(), like.device)
        return self._marker.to(like.dtype, copy=True).reshape(like.shape)

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if self._marker is not None and function in _PRODUCTS and len(args) > _PRODUCTS[function] + 1:
            x, weight = args[_PRODUCTS[function] :][:2]
            if weight.ndim == 2 and _is_stored(weight):
                matrix = weight if function is nn.functional.linear else weight.T
                if (outputs := self._answer(matrix, _is_multiple(x, self._marker))) is not None:
                    return outputs.to(x.device).repeat(*x.shape[:-1], 1)
        return function(*args, **(kwargs or {}))


def _random(count: int, device: torch.device) -> Tensor:
    return torch.randn(count, generator=torch.Generator().manual_seed(0)).to(device)


def _is_stored(weight: Tensor) -> bool:
    """Whether it is a parameter, or a view of one."""
    return isinstance(weight, nn.Parameter) or isinstance(weight._base, nn.Parameter)  # noqa: SLF001


def _is_multiple(x: Tensor, marker: Tensor) -> bool:
    if not x.shape[-1] == x.numel() == len(marker):
        return False
    return bool(torch.cosine_similarity(x.float().flatten(), marker, dim=0) > _SAME_DIRECTION)


@contextmanager
def _without_norms(module: nn.Module) -> Iterator[None]:
    with ExitStack() as stack:
        for part in module.modules():
            if "Norm" in type(part).__name__ and not any(part.children()):
                stack.enter_context(overridden(part, lambda _, __, x, *args, **kwargs: x))
        yield
