"""Runs one pass over a prompt, and holds the activations that were asked for."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import psutil
from msgspec.structs import replace
from numpy.typing import NDArray

from exo_jupyter.client.facade import Facade, inner
from exo_jupyter.client.interventions.edits import packed
from exo_jupyter.client.presenter import Displayed
from exo_jupyter.client.rpc.model_proxy import ModelProxy, RowCollector
from exo_jupyter.config.validation import indices, prompt_of
from exo_jupyter.protocol.arrays import Floats, Tensor
from exo_jupyter.protocol.checks import Checks
from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.llm import requests
from exo_jupyter.protocol.llm.interventions import Found, HookCode
from exo_jupyter.protocol.llm.requests import Converted, Finished, Spell, Tracing, token_bytes
from exo_jupyter.protocol.messages.client import Response
from exo_jupyter.protocol.model_spec import SITES, Site

_MAX_TOP_K = 1000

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
        self._site = site
        self._arrays = arrays
        self._n_layers = n_layers
        self._unserved = unserved

    def __getitem__(self, layer: int) -> Floats:
        index = layer + self._n_layers if isinstance(layer, int | np.integer) and layer < 0 else layer
        if isinstance(index, int | np.integer) and index in self._arrays:
            return self._arrays[index]
        why = f": {self._unserved[index]}" if isinstance(index, int) and index in self._unserved else ""
        raise NoSuchLayer(f"The trace has no {self._site} for layer {layer!r}{why}. It has {list(self)}.")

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
        return f"<{self._site} of layers {list(self)}, each {shapes}>"


class LensBytes(NamedTuple):
    """A lens's tokens as bytes, which tell parts of characters apart."""

    predicted: NDArray[Any]  # like `Lens.pieces`
    inputs: list[bytes]
    positions: list[int]  # of the inputs


@dataclass(frozen=True, eq=False, repr=False)
class Lens(Displayed):
    """What the model would predict if each layer were its last.

    Attributes:
        tokens: [layers, tokens, top_k], the likeliest first.
        probs: Their probabilities.
        pieces: Their texts, as an array of strings.
        layers: The layer of each index on the first axis.
        inputs: The text of each token that is read.
    """

    tokens: NDArray[np.int64]
    probs: Floats
    pieces: NDArray[Any]
    layers: list[int]
    inputs: list[str]
    _bytes: LensBytes

    def __repr__(self) -> str:
        return "<Lens of {} layers by {} tokens, top {}>".format(*self.tokens.shape)


@dataclass(frozen=True)
class TraceRecord:
    """What is behind a `Trace`: its captures by site and layer, and the request that can run it again."""

    header: Tracing
    arrays: dict[str, dict[int, Floats]]
    edit_count: int
    origin: tuple[ModelProxy, requests.TraceRequest, Sequence[HookCode]] | None  # None in a copy


class Trace(Facade[TraceRecord], Displayed):
    """What `Model.trace` found. Its arrays are in this process, and outlast the model.

    It can be pickled, and so be used in a Hook. Such a copy has all but `lens`.

    Attributes:
        tokens: The ids of the whole prompt.
        pieces: Their texts.
        positions: The position of each row of the logits and the captures.
        logits: [positions, vocab].
    """

    def __init__(self, model: ModelProxy, work: requests.TraceRequest, hooks: Sequence[HookCode]) -> None:
        collector = _Collector()
        model.ask(work, Finished, collector, hooks)
        self._inner = TraceRecord(collector.header, collector.arrays, len(work.edits), (model, work, hooks))
        self.tokens = list(collector.header.tokens)
        self.pieces = list(collector.header.pieces)
        self.positions = list(collector.header.positions)
        self.logits = collector.logits.array

    @property
    def embedding(self) -> Floats:
        """[tokens, hidden]: the first layer's input."""
        return self._capture("embedding")[0]

    @property
    def residual(self) -> Capture:
        """By layer, [tokens, hidden]: the layer's output. The last one's is before the final norm."""
        return self._capture("residual")

    @property
    def attention_output(self) -> Capture:
        """By layer, [tokens, hidden]: what attention adds to the residual stream."""
        return self._capture("attention_output")

    @property
    def mlp_output(self) -> Capture:
        """By layer, [tokens, hidden]: what the MLP adds to the residual stream."""
        return self._capture("mlp_output")

    @property
    def heads(self) -> Capture:
        """By layer, [tokens, heads, head_dim]: before the output projection."""
        return self._capture("heads")

    @property
    def attention(self) -> Capture:
        """By layer, [heads, tokens, all tokens]: each query's weights. Masked places are 0."""
        return self._capture("attention")

    def lens(self, top_k: int = 5) -> Lens:
        """Put each traced layer's output through the model's own final norm and head, on the ranks.

        If "residual" was not captured, the prompt runs again, with its edits.
        """
        most = min(_MAX_TOP_K, self.logits.shape[1])
        return lens_of(self, _check.whole("top_k", top_k, 1, most), slice(None))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_inner": dataclasses.replace(self._inner, origin=None)}

    def __repr__(self) -> str:
        sites = ", ".join(site for site, arrays in self._inner.arrays.items() if arrays) or "logits only"
        return f"<Trace of {len(self.tokens)} tokens and {len(self._inner.header.layers)} layers: {sites}>"

    def _capture(self, site: Site) -> Capture:
        unserved = self._inner.header.unserved.get(site, {})
        if self._inner.arrays[site]:
            return Capture(site, self._inner.arrays[site], self._inner.header.n_layers, unserved)
        if unserved:
            raise NotCaptured(f"This model has no {site} to capture: {next(iter(unserved.values()))}.")
        raise NotCaptured(f"This trace did not capture {site}. Trace again with capture=[{site!r}].")


class _Collector:
    """Puts a trace's arrays together from the parts in which they arrive."""

    header: Tracing

    def __init__(self) -> None:
        self.logits = RowCollector()
        self.arrays: dict[str, dict[int, Floats]] = defaultdict(dict)
        self._rows: dict[int, list[int]] = {}  # by position

    def __call__(self, part: Response) -> None:
        self.logits(part)
        if isinstance(part, Tracing):
            self.header, self._rows = part, defaultdict(list)
            for row, position in enumerate(part.positions):
                self._rows[position].append(row)
        elif isinstance(part, Found):
            self._place(part)

    def _place(self, part: Found) -> None:
        pairs = [
            (row, index) for index, position in enumerate(part.positions) for row in self._rows[position]
        ]
        rows, sources = map(list, zip(*pairs, strict=True))
        values, arrays, count = part.values.raw()[sources], self.arrays[part.name], len(self.header.positions)
        is_attention = part.name == "attention"  # it comes as [queries, heads, keys so far]
        if part.layer not in arrays:
            attention_shape = values.shape[1], count, len(self.header.tokens)
            shape = attention_shape if is_attention else (count, *values.shape[1:])
            arrays[part.layer] = np.zeros(shape, np.float32)
        if is_attention:
            arrays[part.layer][:, rows, : values.shape[2]] = values.swapaxes(0, 1)
        else:
            arrays[part.layer][rows] = values


def lens_of(trace: Trace, top_k: int, rows: slice) -> Lens:
    """`Trace.lens` for some of the rows."""
    record = inner(trace)
    if not record.origin:
        raise RequestError(
            "The lens runs on the ranks, and a copied or unpickled trace has none. "
            "Call lens() on the original: its result can be pickled too."
        )
    (model, work, hooks), positions = record.origin, trace.positions[rows]
    if not record.arrays["residual"]:
        work = replace(work, capture=("residual",), positions=tuple(positions))
        return Trace(model, work, hooks).lens(top_k)
    shape = len(trace.residual), len(positions), top_k
    arrays: dict[str, NDArray[Any]] = {
        "tokens": np.empty(shape, np.int64),
        "probs": np.empty(shape, np.float32),
    }
    for index, residuals in enumerate(trace.residual.values()):

        def place(part: Response, index: int = index) -> None:
            if isinstance(part, Found):
                arrays[part.name][index, list(part.positions)] = part.values.raw()

        model.ask(requests.LensRequest(Tensor.of(residuals[rows]), top_k), Finished, place)
    distinct, places = np.unique(arrays["tokens"], return_inverse=True)
    spelt, prompt = model.ask(Spell(tuple(distinct.tolist())), Converted), trace_bytes(trace)
    predicted = np.array(token_bytes(distinct.tolist(), spelt.pieces, spelt.fragments), object)
    return Lens(
        arrays["tokens"],
        arrays["probs"],
        np.array(spelt.pieces, object)[places],
        list(record.arrays["residual"]),
        [trace.pieces[position] for position in positions],
        LensBytes(predicted[places], [prompt[position] for position in positions], positions),
    )


def trace_bytes(trace: Trace) -> list[bytes]:
    """The bytes of each token of the prompt."""
    header = inner(trace).header
    return token_bytes(header.tokens, header.pieces, header.fragments)


def lens_bytes(lens: Lens) -> LensBytes:
    return lens._bytes  # noqa: SLF001 (a public field would be part of the interface)


def run_trace(
    model: ModelProxy, prompt: object, capture: object, layers: object, positions: object, edits: object
) -> Trace:
    sites = None
    if capture is not None:
        listed = [capture] if isinstance(capture, str) else capture
        names = _check.items("capture", listed, "a list of names", 100)
        sites = tuple(_check.choice("A capture", name, SITES) for name in names)
    if (rows := indices("positions", positions)) == ():
        raise RequestError("positions is empty. Name at least one, or leave it out for all.")
    wire, hooks = packed(edits)
    room = psutil.virtual_memory().available // 2
    work = requests.TraceRequest(prompt_of(prompt), sites, indices("layers", layers), rows, wire, room)
    return Trace(model, work, hooks)
