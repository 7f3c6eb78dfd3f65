"""Runs one pass over a prompt, and holds the activations that were asked for."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from exo_jupyter.client.facade import Facade, inner
from exo_jupyter.client.interventions.captures import (
    Arrays,
    Capture,
    CaptureCollector,
    CapturedSites,
    NotCaptured,
    capture_spec,
    reads_of,
)
from exo_jupyter.client.interventions.edits import packed
from exo_jupyter.client.presenter import Displayed
from exo_jupyter.client.rpc.model_proxy import ModelProxy, RowCollector
from exo_jupyter.config.validation import prompt_of
from exo_jupyter.protocol.arrays import Floats, Tensor
from exo_jupyter.protocol.checks import Checks
from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.llm import requests
from exo_jupyter.protocol.llm.interventions import READ_PREFIX, Found, HookCode
from exo_jupyter.protocol.llm.requests import Converted, Finished, Spell, TraceRequest, Tracing, token_bytes
from exo_jupyter.protocol.messages.client import Response
from exo_jupyter.protocol.model_spec import Site

_MAX_TOP_K = 1000
_OPTIONS = ("capture", "layers", "positions", "edits", "logits")

_check = Checks(RequestError)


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


class TraceOrigin(NamedTuple):
    """Where a trace came from."""

    model: ModelProxy
    work: TraceRequest | None  # that runs it again; None if nothing can
    hooks: Sequence[HookCode]


@dataclass(frozen=True)
class TraceRecord:
    """What is behind a `Trace`."""

    header: Tracing
    arrays: Arrays
    reads: dict[str, Any]
    edit_count: int
    origin: TraceOrigin | None  # None in a copy


class Trace(Facade[TraceRecord], CapturedSites, Displayed):
    """The activations of one pass. Its arrays are in this process, and outlast the model.

    It can be pickled, and so be used in a Hook. Such a copy has all but what runs on the ranks.

    Attributes:
        tokens: The ids of the whole sequence.
        pieces: Their texts.
        positions: The position of each row of the logits and the captures.
        reads: What each Read has returned, by its name.
    """

    def __init__(self, record: TraceRecord) -> None:
        self._inner = record
        self.tokens = list(record.header.tokens)
        self.pieces = list(record.header.pieces)
        self.positions = list(record.header.positions)
        self.reads = record.reads

    def lens(self, top_k: int = 5) -> Lens:
        """Put each traced layer's output through the model's own final norm and head, on the ranks.

        If "residual" was not captured, the prompt runs again, with its edits.
        """
        most = min(_MAX_TOP_K, origin_of(self, "lens").model.settled().vocab_size)
        return lens_of(self, _check.whole("top_k", top_k, 1, most), slice(None))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_inner": dataclasses.replace(self._inner, origin=None)}

    def __repr__(self) -> str:
        names = [site for site, arrays in self._inner.arrays.items() if arrays and site != "logits"]
        held = ", ".join([*names, *(f"reads[{name!r}]" for name in self.reads)]) or "logits only"
        return f"<Trace of {len(self.tokens)} tokens and {len(self._inner.header.layers)} layers: {held}>"

    def _capture(self, site: Site) -> Capture:
        unserved = self._inner.header.unserved.get(site, {})
        if arrays := self._inner.arrays.get(site):
            return Capture(site, arrays, self._inner.header.n_layers, unserved)
        if unserved:
            raise NotCaptured(f"This model has no {site} to capture: {next(iter(unserved.values()))}.")
        raise NotCaptured(f"This trace did not capture {site}. Trace again with capture=[{site!r}].")


class TraceCall:
    """One request for a trace. It takes the parts that come back, and then gives the `Trace`."""

    def __init__(self, model: ModelProxy, work: TraceRequest, hooks: Sequence[HookCode]) -> None:
        self._model, self.work, self.hooks = model, work, hooks
        self._logits = RowCollector()
        self._reads: list[Found] = []

    def run(self) -> Trace:
        self._model.ask(self.work, Finished, self.collect, self.hooks)
        return self.result()

    def collect(self, part: Response) -> None:
        self._logits(part)
        if isinstance(part, Tracing):
            self._header, self._captures = part, CaptureCollector(part)
        elif isinstance(part, Found) and part.name.startswith(READ_PREFIX):
            self._reads.append(part)
        elif isinstance(part, Found):
            self._captures.place(part)

    def result(self) -> Trace:
        header, arrays, edits = self._header, dict(self._captures.arrays), self.work.edits
        if self.work.logits:
            arrays["logits"] = {header.n_layers - 1: self._logits.array}
        origin = TraceOrigin(self._model, replace(self.work, revision=header.revision), self.hooks)
        reads = reads_of(edits, self._reads, len(header.tokens))
        return Trace(TraceRecord(header, arrays, reads, len(edits), origin))


def trace_call(model: ModelProxy, prompt: object, /, **options: Any) -> TraceCall:
    """The call for `prompt` with the options of `Model.trace`."""
    _check.known_options(options, _OPTIONS)
    capture = capture_spec(*(options.get(name) for name in ("capture", "layers", "positions")))
    logits = _check.flag("logits", options.get("logits", True))
    if capture.sites and "logits" in capture.sites:  # a trace has its own way for them
        capture, logits = replace(capture, sites=tuple(s for s in capture.sites if s != "logits")), True
    edits, hooks = packed(options.get("edits"))
    return TraceCall(model, TraceRequest(prompt_of(prompt), capture, edits, logits), hooks)


def origin_of(trace: Trace, method: str) -> TraceOrigin:
    """For a method of the trace that runs on the ranks."""
    if origin := inner(trace).origin:
        return origin
    raise RequestError(
        f"{method}() runs on the ranks, and a copied or unpickled trace has none. "
        "Call it on the original: its result can be pickled too."
    )


def retraced(
    trace: Trace, method: str, sites: Sequence[Site], positions: Sequence[int], *, every_layer: bool = False
) -> Trace:
    """The same pass with the same edits, for a method that needs other captures."""
    model, work, hooks = origin_of(trace, method)
    if work is None:
        raise RequestError(
            f"{method}() needs captures that this trace lacks, and a reply from a cache or with a budget "
            f"cannot run again. Generate it with capture={list(sites)}."
        )
    layers = None if every_layer else work.capture.layers
    engine_sites = tuple(site for site in sites if site != "logits")
    capture = replace(work.capture, sites=engine_sites, layers=layers, positions=tuple(positions))
    edits = tuple(edit for edit in work.edits if edit.kind != "Read")
    work = TraceRequest(
        work.prompt, capture, edits, "logits" in sites, work.reply_from, work.cache, work.revision
    )
    return TraceCall(model, work, hooks).run()


def lens_of(trace: Trace, top_k: int, rows: slice) -> Lens:
    """`Trace.lens` for some of the rows."""
    record, model, positions = inner(trace), origin_of(trace, "lens").model, trace.positions[rows]
    top_k = min(top_k, model.settled().vocab_size)
    if "residual" not in record.arrays:
        return retraced(trace, "lens", ["residual"], positions).lens(top_k)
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
