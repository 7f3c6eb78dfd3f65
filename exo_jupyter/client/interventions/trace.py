"""Runs one pass over a prompt, and holds the activations that were asked for."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from exo_jupyter.client.facade import Facade, inner
from exo_jupyter.client.interventions import trace_file
from exo_jupyter.client.interventions.attribution import Attribution, Attributor
from exo_jupyter.client.interventions.captures import (
    Arrays,
    Capture,
    CaptureCollector,
    CapturedSites,
    NotCaptured,
    capture_spec,
    reads_of,
)
from exo_jupyter.client.interventions.edit_specs import packed
from exo_jupyter.client.interventions.gradients import GradientCollector, Gradients, metric_spec
from exo_jupyter.client.interventions.lens import Lens, LensChoice, lens_over
from exo_jupyter.client.interventions.routing import RoutedTokens, Routing
from exo_jupyter.client.interventions.tokens import token_id
from exo_jupyter.client.interventions.trace_contents import TraceContents, TraceOrigin
from exo_jupyter.client.presenter import Displayed
from exo_jupyter.client.record import recording
from exo_jupyter.client.rpc.model_proxy import ModelProxy, RowCollector
from exo_jupyter.client.user_files import PathLike
from exo_jupyter.config.validation import adapter_choice, integer, prompt_of
from exo_jupyter.protocol.checks import Checks
from exo_jupyter.protocol.errors import CACHE_CHANGED, CACHE_FREED, RequestError
from exo_jupyter.protocol.llm.interventions import READ_PREFIX, Found, HookCode
from exo_jupyter.protocol.llm.requests import Finished, Resolved, TraceRequest, Tracing, token_bytes
from exo_jupyter.protocol.messages.client import Response
from exo_jupyter.protocol.model_spec import Site

_OPTIONS = ("capture", "layers", "positions", "adapter", "edits", "logits", "gradient")

_check = Checks(RequestError)


class Trace(Facade[TraceContents], CapturedSites, Displayed):
    """The activations of one pass. Its arrays are in this process, and outlast the model.

    It can be pickled, and so be used in a Hook. Such a copy has all but what runs on the ranks.

    Attributes:
        tokens: The ids of the whole sequence.
        pieces: Their texts.
        positions: The position of each row of the logits and the captures.
        reads: What each Read has returned, by its name.
    """

    def __init__(self, contents: TraceContents) -> None:
        self._inner = contents
        self.tokens = list(contents.header.tokens)
        self.pieces = list(contents.header.pieces)
        self.positions = list(contents.header.positions)
        self.reads = contents.reads

    @property
    def adapter(self) -> str | None:
        """The name of the adapter that it ran with; None for the base model."""
        return self._inner.header.adapter or None

    @property
    def gradients(self) -> Gradients:
        """The gradient of the metric by each capture, such as `gradients.residual[layer]`."""
        if self._inner.gradients is None:
            raise NotCaptured("This trace has no metric. Trace again with gradient=exo.Loss(), or another.")
        return self._inner.gradients

    @property
    def metric(self) -> float:
        """The value of what was given as `gradient`."""
        return self.gradients.metric

    @property
    def record(self) -> dict[str, Any]:
        """How it was made, as data for JSON. `Model.replay` makes the trace again from that."""
        return self._inner.recording.record()

    def save(self, path: PathLike) -> None:
        """Write its tokens, arrays, reads and record to a safetensors file, for `open_trace`."""
        trace_file.write(path, self._inner)

    def lens(self, top_k: int = 5, *, tokens: Sequence[int | str] | None = None) -> Lens:
        """Put each traced layer's output through the model's own final norm and head, on the ranks.

        If "residual" was not captured, the prompt runs again, with its edits.

        Args:
            top_k: How many of the likeliest tokens to report.
            tokens: Follow these in place of the likeliest: ids, or strings that are one token each.
        """
        return lens_of(self, LensChoice.of(origin_of(self, "lens").model, top_k, tokens), slice(None))

    def attribute(
        self, token: int | str, *, minus: int | str | None = None, position: int = -1
    ) -> Attribution:
        """Split a token's logit among the heads, the MLPs and the embedding that wrote it.

        Each goes through the final norm with its scale frozen. If captures are lacking, the prompt runs
        again, with its edits.

        Args:
            token: An id, or a string that is one token.
            minus: Another, whose logit is subtracted.
            position: That of the token after which the logit is taken.
        """
        targets = {"token": token} | ({} if minus is None else {"minus": minus})
        return _attribution_of(self, targets, integer("position", position))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_inner": dataclasses.replace(self._inner, origin=None)}

    def __repr__(self) -> str:
        names = [site for site, arrays in self._inner.arrays.items() if arrays and site != "logits"]
        held = ", ".join([*names, *(f"reads[{name!r}]" for name in self.reads)]) or "logits only"
        held += f", with the adapter {self.adapter!r}" * bool(self.adapter)
        held += ", with gradients" * (self._inner.gradients is not None)
        return f"<Trace of {len(self.tokens)} tokens and {len(self._inner.header.layers)} layers: {held}>"

    def _capture(self, site: Site) -> Capture:
        unserved = self._inner.header.unserved.get(site, {})
        if site == "router" and (arrays := self._inner.arrays.get(site)):
            prompt = trace_bytes(self)
            rows = RoutedTokens([prompt[position] for position in self.positions], self.positions)
            return Routing(arrays, self._inner.header.n_layers, unserved, rows)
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
        if isinstance(part, Resolved):
            self._resolved = part
        elif isinstance(part, Tracing):
            self._header, self._captures = part, CaptureCollector(part)
            self._gradients = GradientCollector(part)
        elif isinstance(part, Found) and self._gradients.takes(part):
            self._gradients.place(part)
        elif isinstance(part, Found) and part.name.startswith(READ_PREFIX):
            self._reads.append(part)
        elif isinstance(part, Found):
            self._captures.place(part)

    def result(self) -> Trace:
        header, arrays, edits = self._header, dict(self._captures.arrays), self.work.edits
        if self.work.logits:
            arrays["logits"] = {header.n_layers - 1: self._logits.array}
        origin = TraceOrigin(self._model, replace(self.work, revision=header.revision), self.hooks)
        reads = reads_of(edits, self._reads, self.work.reply_from or len(header.tokens), len(header.tokens))
        gradients = self._gradients.result(arrays) if self.work.gradient else None
        recorded = recording("trace", self.work, self.hooks, self._resolved)
        return Trace(TraceContents(header, arrays, reads, len(edits), recorded, origin, gradients))


def open_trace(path: PathLike) -> Trace:
    """Read what `Trace.save` wrote. That needs no model, but `lens` and `attribute` do."""
    return Trace(trace_file.read(path))


def trace_call(model: ModelProxy, prompt: object, /, **options: Any) -> TraceCall:
    """The call for `prompt` with the options of `Model.trace`."""
    _check.known_options(options, _OPTIONS)
    capture = capture_spec(*(options.get(name) for name in ("capture", "layers", "positions")))
    logits = _check.flag("logits", options.get("logits", True))
    if capture.sites and "logits" in capture.sites:  # a trace has its own way for them
        capture, logits = replace(capture, sites=tuple(s for s in capture.sites if s != "logits")), True
    edits, hooks = packed(options.get("edits"))
    gradient = metric_spec(model, options.get("gradient"))
    adapter = adapter_choice(options.get("adapter"))
    work = TraceRequest(prompt_of(prompt), capture, edits, logits, gradient=gradient, adapter=adapter)
    return TraceCall(model, work, hooks)


def origin_of(trace: Trace, method: str) -> TraceOrigin:
    """For a method of the trace that runs on the ranks."""
    if origin := inner(trace).origin:
        return origin
    raise RequestError(
        f"{method}() runs on the ranks, and a copied or unpickled trace has none, nor has one from a file. "
        "Call it on the original, whose result can be pickled too, or on model.replay(trace.record)."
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
    work = replace(work, capture=capture, edits=edits, logits="logits" in sites, gradient=None)
    try:
        return TraceCall(model, work, hooks).run()
    except RequestError as error:
        if error.code not in (CACHE_CHANGED, CACHE_FREED):
            raise
        fate = "changed" if error.code == CACHE_CHANGED else "been freed"
        raise RequestError(
            f"{method}() needs captures that this trace lacks, so its tokens must run again on their cache, "
            f"which has {fate} since. Keep the cache in a variable and as it is, or trace with "
            f"capture={list(sites)}.",
            code=error.code,
        ) from None


def lens_of(trace: Trace, choice: LensChoice, rows: slice) -> Lens:
    """`Trace.lens` for some of the rows."""
    model, positions = origin_of(trace, "lens").model, trace.positions[rows]
    if not positions:
        raise RequestError("This trace has no rows: the reply ended before any of its positions.")
    if "residual" not in inner(trace).arrays:
        trace, rows = retraced(trace, "lens", ["residual"], positions), slice(None)
    residuals = {layer: each[rows] for layer, each in inner(trace).arrays["residual"].items()}
    prompt, adapter = trace_bytes(trace), inner(trace).header.adapter
    return lens_over(model, residuals, choice, adapter, [prompt[at] for at in positions], positions)


def _attribution_of(trace: Trace, targets: Mapping[str, object], position: int) -> Attribution:
    """`Trace.attribute`. `targets` has the tokens by the names of their arguments."""
    model, length = origin_of(trace, "attribute").model, len(trace.tokens)
    at = _check.whole("position", position, -length, length - 1) % length
    tokens = [token_id(model, name, each) for name, each in targets.items()]
    adapter = inner(trace).header.adapter

    def traced(prompt: object, **options: Any) -> Arrays:
        return inner(trace_call(model, prompt, adapter=adapter or False, **options).run()).arrays

    attributor = Attributor(model, adapter, traced)
    is_edited, arrays = inner(trace).edit_count > 0 or inner(trace).header.is_edited, inner(trace).arrays
    needed = attributor.points(is_edited=is_edited)
    if at not in trace.positions or any(
        n not in arrays.get(site, {}) for site in needed for n in needed[site]
    ):
        trace = retraced(trace, "attribute", list(needed), [at], every_layer=True)
    read = at, trace_bytes(trace)[at]
    return attributor.attribute(
        inner(trace).arrays, trace.positions.index(at), tokens, read=read, is_edited=is_edited
    )


def trace_bytes(trace: Trace) -> list[bytes]:
    """The bytes of each token of the prompt."""
    header = inner(trace).header
    return token_bytes(header.tokens, header.pieces, header.fragments)
