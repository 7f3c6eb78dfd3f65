"""A model's weights and its sizes, fetched from its ranks."""

import difflib
import math
import re
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from exo_jupyter.client.arguments import AdapterLike
from exo_jupyter.client.facade import Facade
from exo_jupyter.client.interventions.captures import room_for_arrays
from exo_jupyter.client.presenter import Displayed
from exo_jupyter.client.rpc.model_proxy import ModelProxy
from exo_jupyter.config.validation import adapter_choice, integer
from exo_jupyter.protocol.arrays import Floats
from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.llm.requests import AdapterChoice, Outlined
from exo_jupyter.protocol.llm.weights import (
    ListTensors,
    MatrixRole,
    ReadMatrix,
    ReadTensor,
    TensorList,
    WeightRows,
)
from exo_jupyter.protocol.model_spec import LayerFacts, layer_index
from exo_jupyter.protocol.units import size

HeadSize = Literal["heads", "kv_heads", "head_dim"]


class WeightsProxy:
    """What stands behind `Weights`, and behind a model's sizes. It keeps only what is small."""

    def __init__(self, model: ModelProxy, adapter: AdapterChoice = None) -> None:
        self.model, self._adapter = model, adapter

    @cached_property
    def outline(self) -> Outlined:
        return self.model.outline()

    @property
    def layers(self) -> list[LayerFacts]:
        return [layer.facts for layer in self.outline.layers]

    @cached_property
    def names(self) -> Sequence[str]:
        return sorted(self.model.ask(ListTensors(), TensorList).names, key=_in_numbers)

    def head_size(self, name: HeadSize) -> int:
        """What all layers with attention agree on; 0 if there are none."""
        sizes = {getattr(facts, name): layer for layer, facts in reversed(list(enumerate(self.layers)))}
        sizes.pop(0, None)
        if len(sizes) > 1:
            each = ", ".join(
                f"{value} in layer {sizes[value]}" for value in sorted(sizes, key=sizes.__getitem__)
            )
            raise RequestError(f"This model's layers differ in their {name}: {each}. See model.config.")
        if not sizes and any(facts.rows != "none" for facts in self.layers):
            raise RequestError(f"The {name} of this model's attention could not be found. See model.config.")
        return int(next(iter(sizes), 0))

    def matrix(self, role: MatrixRole, layer: int) -> Floats:
        """[rows, hidden]."""
        work = partial(ReadMatrix, role, self._index(layer), adapter=self._adapter)
        return self.fetch(f"The {role} matrix", work)

    def by_head(self, role: MatrixRole, layer: int) -> Floats:
        """[heads or kv_heads, head_dim, hidden]."""
        matrix, facts = self.matrix(role, layer), self.layers[self._index(layer)]
        heads = facts.kv_heads if role in ("key", "value") else facts.heads
        return matrix.reshape(heads, -1, matrix.shape[1])

    def fetch(self, title: str, work: Callable[[int], ReadMatrix | ReadTensor]) -> NDArray[Any]:
        """Ask for one part after another. `work` is given the first row that is missing."""
        first = self.model.ask(work(0), WeightRows)
        part = first.values.raw()
        needed, room = math.prod(first.shape) * part.itemsize, room_for_arrays()
        if needed > room:
            raise RequestError(
                f"{title} would take {size(needed)}, and there is room for {size(room)} (half of this "
                "machine's free memory). Free some, such as by deleting the weights that you have fetched."
            )
        rows = np.empty((math.prod(first.shape[:-1]), part.shape[1]), part.dtype)
        rows[: (done := len(part))] = part
        while done < len(rows):
            part = self.model.ask(work(done), WeightRows).values.raw()
            rows[done : done + len(part)] = part
            done += len(part)
        return rows.reshape(first.shape)

    def _index(self, layer: int) -> int:
        return layer_index(integer("layer", layer), len(self.layers))


class Weights(Facade[WeightsProxy], Displayed):
    """A model's weights, in the same layout for every family. Get them as `model.weights`.

    Each use fetches a new float32 copy from the ranks, so keep it in a variable. The named matrices are
    those that the model computes with, dequantised. No norm, multiplier or bias is folded into them, but
    an adapter that the model was loaded from is.
    """

    def __init__(self, proxy: WeightsProxy) -> None:
        self._inner = proxy

    def with_adapter(self, adapter: AdapterLike) -> "Weights":
        """Those of `generate(adapter=...)`: its updates are in the named matrices, but not in `[name]`."""
        self._inner.model.adapter(choice := adapter_choice(adapter))
        return Weights(WeightsProxy(self._inner.model, choice))

    @property
    def embedding(self) -> Floats:
        """Each token's vector, [vocab, hidden]."""
        return self._inner.matrix("embedding", 0)

    @property
    def unembedding(self) -> Floats:
        """The direction of each token's logit after the final norm, [vocab, hidden]."""
        return self._inner.matrix("unembedding", -1)

    def query(self, layer: int) -> Floats:
        """[heads, hidden, head_dim]: `x @ query[head]` is that head's query, before any norm and RoPE."""
        return self._inner.by_head("query", layer).swapaxes(1, 2)

    def key(self, layer: int) -> Floats:
        """[kv_heads, hidden, head_dim]. Query head h reads the key-value head `h * kv_heads // heads`."""
        return self._inner.by_head("key", layer).swapaxes(1, 2)

    def value(self, layer: int) -> Floats:
        """[kv_heads, hidden, head_dim]."""
        return self._inner.by_head("value", layer).swapaxes(1, 2)

    def output(self, layer: int) -> Floats:
        """[heads, head_dim, hidden]: what each dimension of `trace.heads` writes."""
        return self._inner.by_head("output", layer)

    def mlp_output(self, layer: int) -> Floats:
        """[neurons, hidden]: what each of `trace.neurons` writes."""
        return self._inner.matrix("mlp_output", layer)

    @property
    def names(self) -> list[str]:
        """The text model's tensors, as its checkpoint names them."""
        return list(self._inner.names)

    def __getitem__(self, name: str) -> NDArray[Any]:
        """A tensor as the checkpoint has it, but dequantised: float32, unless it holds plain integers."""
        if name not in self:
            raise RequestError(_no_tensor(name, self._inner.names))
        return self._inner.fetch(f"The tensor {name}", partial(ReadTensor, name))

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and name in self._inner.names

    def __iter__(self) -> Iterator[str]:
        return iter(self._inner.names)

    def __len__(self) -> int:
        return len(self._inner.names)

    def __repr__(self) -> str:
        return (
            f"<Weights of {self._inner.model.known.name!r}: .embedding, .unembedding, .query(layer), "
            ".key(layer), .value(layer), .output(layer), .mlp_output(layer), .names, [name]>"
        )


def _in_numbers(name: str) -> list[str]:
    """A key by which layer 2 sorts before layer 10."""
    return [part.zfill(9) if part.isdigit() else part for part in re.split(r"(\d+)", name)]


def _no_tensor(name: object, names: Sequence[str]) -> str:
    if not isinstance(name, str):
        return f"A tensor is chosen by its name, not by {name!r:.60}. See model.weights.names."
    if name == "lm_head.weight":
        return (
            f"The model has no tensor {name!r}. Use model.weights.unembedding, which serves tied heads too."
        )
    close = difflib.get_close_matches(name[:200], names, 1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    return f"The model has no tensor {name!r:.200}.{hint} See model.weights.names."
