"""Activations by site and layer, and how they are put together from the parts in which they arrive."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import psutil
from numpy.typing import NDArray

from exo_jupyter.config.validation import indices, selection
from exo_jupyter.protocol.arrays import Floats
from exo_jupyter.protocol.checks import Checks
from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.llm.interventions import READ_PREFIX, CaptureSpec, EditSpec, Found, Selection
from exo_jupyter.protocol.llm.requests import Tracing
from exo_jupyter.protocol.model_spec import PAIR_SITES, SITES, Site

Arrays = dict[str, dict[int, Floats]]  # by site, and then by layer

_check = Checks(RequestError)


class NotCaptured(RequestError, AttributeError):
    pass


class NoSuchLayer(RequestError, KeyError):
    __str__ = Exception.__str__  # KeyError's would put the sentence in quotes


class _Layer(int):
    """A Capture's key. `np.stack` loops over its argument and consults only the items, which are these."""

    def __array_function__(self, function: Any, types: object, args: Any, kwargs: Any) -> Any:
        given = [list(each.values()) if isinstance(each, Capture) else each for each in args]
        return function.__wrapped__(*given, **kwargs)


class Capture(Mapping[int, Floats]):
    """Arrays by layer. A negative layer counts from the last. `np.array` and `np.stack` stack the arrays."""

    def __init__(
        self, site: Site, arrays: dict[int, Floats], n_layers: int, unserved: dict[int, str]
    ) -> None:
        self.site = site
        self._arrays = arrays
        self._n_layers = n_layers
        self._unserved = unserved

    def __getitem__(self, layer: int) -> Floats:
        index = layer + self._n_layers if isinstance(layer, int | np.integer) and layer < 0 else layer
        if isinstance(index, int | np.integer) and index in self._arrays:
            return self._arrays[index]
        why = f": {self._unserved[index]}" if isinstance(index, int) and index in self._unserved else ""
        raise NoSuchLayer(f"The trace has no {self.site} for layer {layer!r}{why}. It has {list(self)}.")

    def __iter__(self) -> Iterator[int]:
        return map(_Layer, self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        """The arrays, stacked. NumPy would otherwise make an array of the layers' numbers."""
        if copy is False:
            raise ValueError("The layers' arrays cannot be stacked without a copy.")
        return np.stack(list(self._arrays.values()), dtype=dtype)

    def __repr__(self) -> str:
        shapes = " or ".join(dict.fromkeys(str(array.shape) for array in self._arrays.values()))
        return f"<{self.site} of layers {list(self)}, each {shapes}>"


class CapturedSites:
    """An attribute for each site. One that was not captured raises NotCaptured."""

    def _capture(self, site: Site) -> Capture:
        raise NotImplementedError

    @property
    def embedding(self) -> Floats:
        """[tokens, hidden]: the first layer's input."""
        return self._capture("embedding")[0]

    @property
    def queries(self) -> Capture:
        """By layer, [tokens, heads, head_dim]: as attention uses them, so after any norm and RoPE."""
        return self._capture("queries")

    @property
    def keys(self) -> Capture:
        """By layer, [tokens, kv_heads, head_dim]: likewise."""
        return self._capture("keys")

    @property
    def values(self) -> Capture:
        """By layer, [tokens, kv_heads, head_dim]."""
        return self._capture("values")

    @property
    def scores(self) -> Capture:
        """By layer, [heads, tokens, all tokens]: scaled, before the softmax. Masked places are -inf."""
        return self._capture("scores")

    @property
    def attention(self) -> Capture:
        """By layer, [heads, tokens, all tokens]: each query's weights. Masked places are 0."""
        return self._capture("attention")

    @property
    def heads(self) -> Capture:
        """By layer, [tokens, heads, head_dim]: before the output projection."""
        return self._capture("heads")

    @property
    def attention_output(self) -> Capture:
        """By layer, [tokens, hidden]: what attention adds to the residual stream."""
        return self._capture("attention_output")

    @property
    def residual_mid(self) -> Capture:
        """By layer, [tokens, hidden]: the residual stream between attention and the MLP."""
        return self._capture("residual_mid")

    @property
    def router(self) -> Capture:
        """By layer, [tokens, experts]: the weight of each expert, which is 0 if it was not chosen."""
        return self._capture("router")

    @property
    def neurons(self) -> Capture:
        """By layer, [tokens, neurons]: the input of the MLP's last matrix."""
        return self._capture("neurons")

    @property
    def mlp_output(self) -> Capture:
        """By layer, [tokens, hidden]: what the MLP adds to the residual stream."""
        return self._capture("mlp_output")

    @property
    def residual(self) -> Capture:
        """By layer, [tokens, hidden]: the layer's output. The last one's is before the final norm."""
        return self._capture("residual")

    @property
    def logits(self) -> Floats:
        """[tokens, vocab]."""
        return self._capture("logits")[-1]


def capture_spec(capture: object, layers: object, positions: object) -> CaptureSpec:
    """The wire form of the options with these names."""
    sites = None
    if capture is not None:
        listed = [capture] if isinstance(capture, str) else capture
        names = _check.items("capture", listed, "a list of names", 100)
        sites = tuple(_check.choice("A capture", name, SITES) for name in names)
    if (rows := selection("positions", positions)) == ():
        raise RequestError("positions is empty. Name at least one, or leave it out for all.")
    is_all = isinstance(layers, str) and layers == "all"
    return CaptureSpec(sites, None if is_all else indices("layers", layers), rows, room_for_arrays())


def room_for_arrays() -> int:
    """The bytes that one call's results may take: half of the memory that is free."""
    return int(psutil.virtual_memory().available // 2)


class CaptureCollector:
    """Puts each part in its place. After the loss of a rank, a part may come again."""

    def __init__(self, header: Tracing) -> None:
        self.arrays: Arrays = defaultdict(dict)
        self._header = header
        self._rows: dict[int, list[int]] = defaultdict(list)  # by position
        for row, position in enumerate(header.positions):
            self._rows[position].append(row)
        for site, layer, shape in () if header.positions else header.shapes:
            empty = (*shape, 0, len(header.tokens)) if site in PAIR_SITES else (0, *shape)
            self.arrays[site][layer] = np.empty(empty, np.float32)

    def place(self, part: Found) -> None:
        pairs = [(row, index) for index, at in enumerate(part.positions) for row in self._rows[at]]
        if not pairs:
            return
        rows, sources = map(list, zip(*pairs, strict=True))
        values, arrays, count = part.values.raw(), self.arrays[part.name], len(self._header.positions)
        values = values if sources == list(range(len(values))) else values[sources]
        if part.name in PAIR_SITES:  # it comes as [queries, heads, keys so far]
            if part.layer not in arrays:
                fill = -np.inf if part.name == "scores" else 0  # for the keys that came after a query's step
                arrays[part.layer] = np.full(
                    (values.shape[1], count, len(self._header.tokens)), fill, np.float32
                )
            arrays[part.layer][:, rows, : values.shape[2]] = values.swapaxes(0, 1)
            return
        if part.layer not in arrays:
            arrays[part.layer] = np.zeros((count, *values.shape[1:]), np.float32)
        arrays[part.layer][rows] = values


def in_order(chosen: Selection, found: Collection[int], prompt_length: int) -> tuple[int, ...]:
    """The positions that were `found`, in the order in which a list has `chosen` them, or else ascending."""
    if not isinstance(chosen, tuple):
        return tuple(sorted(found))
    return tuple(filter(found.__contains__, (at + prompt_length if at < 0 else at for at in chosen)))


def reads_of(
    edits: Sequence[EditSpec], parts: Sequence[Found], prompt_length: int, length: int
) -> dict[str, Any]:
    """What each Read has returned for the positions before `length`: an array, or a dict of them by layer."""
    rows: dict[str, dict[int, dict[int, NDArray[Any]]]] = defaultdict(lambda: defaultdict(dict))
    for part in parts:
        if part.name.startswith(READ_PREFIX):
            pairs = zip(part.positions, part.values.raw(), strict=True)
            rows[part.name][part.layer].update(pair for pair in pairs if pair[0] < length)
    reads: dict[str, Any] = {}
    for edit in (edit for edit in edits if edit.kind == "Read"):
        arrays = {
            layer: np.stack([each[at] for at in in_order(edit.positions, each, prompt_length)])
            for layer, each in sorted(rows[READ_PREFIX + edit.name].items())
            if each
        }
        reads[edit.name] = arrays if edit.layers else next(iter(arrays.values()), np.empty(0, np.float32))
    return reads
