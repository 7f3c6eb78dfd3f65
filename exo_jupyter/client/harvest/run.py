"""Runs `Model.harvest`: texts are tokenised, traced and written, each stage a little ahead of the next."""

import contextlib
import math
import operator
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from exo_jupyter.client.batch import Batch, check_not_table, numbered_prompt
from exo_jupyter.client.facade import inner
from exo_jupyter.client.harvest.layout import Manifest
from exo_jupyter.client.harvest.reader import Harvest, open_harvest
from exo_jupyter.client.harvest.writer import Harvested, HarvestWriter
from exo_jupyter.client.interventions.edit_specs import packed
from exo_jupyter.client.interventions.trace import TraceCall, trace_bytes, trace_call
from exo_jupyter.client.journal import digest_of
from exo_jupyter.client.journal_settings import edits_setting, model_settings, prompt_bytes
from exo_jupyter.client.rpc.model_proxy import ModelProxy
from exo_jupyter.client.user_files import located
from exo_jupyter.config.validation import adapter_choice, indices, selection
from exo_jupyter.protocol.checks import Checks
from exo_jupyter.protocol.errors import CONTEXT_LENGTH_EXCEEDED, RequestError
from exo_jupyter.protocol.llm.interventions import ENDLESS, PositionSlice
from exo_jupyter.protocol.llm.requests import (
    Converted,
    Outlined,
    Text,
    TokenIds,
    Tokenize,
)
from exo_jupyter.protocol.messages.client import Response
from exo_jupyter.protocol.model_spec import PAIR_SITES, SITES, Site, layer_index
from exo_jupyter.protocol.status import AdapterInfo
from exo_jupyter.protocol.units import counted

_ROW_SITES = tuple(site for site in SITES if site not in PAIR_SITES)

_check = Checks(RequestError)


def run_harvest(
    model: ModelProxy,
    texts: object,
    *,
    to: object,
    layers: object,
    site: object,
    positions: object,
    max_tokens: object,
    adapter: object,
    edits: object,
    progress: object,
) -> Harvest:
    if isinstance(texts, str | bytes | Mapping) or not isinstance(texts, Iterable):
        raise RequestError(f"texts must be a list or a generator of texts, not {type(texts).__name__}.")
    check_not_table("texts", texts)
    if not (isinstance(to, str | os.PathLike) and to):
        _check.refuse("to", "the name of a folder", to)
    folder, outline, is_shown = located(to), model.outline(), _check.flag("progress", progress)
    manifest = _manifest(model, outline, _site(site), layers, max_tokens)
    plan = _Plan(model, manifest, _positions(positions), model.adapter(adapter_choice(adapter)), edits)
    writer = HarvestWriter(folder, manifest, plan.settings(outline))
    total = operator.length_hint(texts) or None
    readings = (_TokenizeCall(number, text) for number, text in enumerate(texts))
    with writer:
        batch = Batch(model, "texts", total, first=writer.counts.texts)
        try:
            with batch.running(is_shown):
                _pass_done(readings, writer.earlier, batch, folder)
                calls = map(plan.call_for, batch.in_order(readings, operator.attrgetter("nbytes")))
                for text in batch.in_order(calls, operator.attrgetter("nbytes")):
                    writer.add(text)
                    batch.count(len(text.tokens))
                writer.finish()
        except BaseException as error:
            writer.salvage()
            _tell_what_is_kept(error, folder)
            raise
        return open_harvest(folder)


class _TokenizeCall:
    """Turns one text into ids. Only then is it known how much of it runs, and how large its rows are."""

    hooks = ()

    def __init__(self, number: int, text: object) -> None:
        prompt = numbered_prompt("texts", number, text)
        data = prompt_bytes(prompt)
        self.number, self.digest, self.nbytes = number, digest_of(data), len(data)
        self.ids = np.array(prompt.ids if isinstance(prompt, TokenIds) else (), np.int64)
        self.work = None if isinstance(prompt, TokenIds) or prompt == Text("") else Tokenize(prompt)

    def collect(self, part: Response) -> None:
        if isinstance(part, Converted) and part.ids:
            self.ids = part.ids.raw()

    def result(self) -> Self:
        return self


class _TextCall:
    """Traces one text, unless none of its tokens is wanted."""

    def __init__(self, text: _TokenizeCall, trace: TraceCall | None, site: Site, nbytes: int) -> None:
        self._untraced, self._trace, self._site = Harvested(text.digest, len(text.ids)), trace, site
        self.work = trace.work if trace else None
        self.hooks = trace.hooks if trace else ()
        self.nbytes = nbytes

    def collect(self, part: Response) -> None:
        assert self._trace
        self._trace.collect(part)

    def result(self) -> Harvested:
        if not self._trace:
            return self._untraced
        trace = self._trace.result()
        rows = inner(trace).arrays[self._site]
        return self._untraced._replace(
            tokens=trace.tokens, pieces=trace_bytes(trace), positions=trace.positions, activations=rows
        )


@dataclass(frozen=True)
class _Plan:
    """What is done with every text."""

    model: ModelProxy
    manifest: Manifest
    positions: tuple[int, ...] | slice
    adapter: AdapterInfo | None
    edits: object

    def settings(self, outline: Outlined) -> dict[str, str]:
        """All that decides the rows. The split and the engine do not."""
        if any(edit.kind == "Read" for edit in packed(self.edits).edits):
            raise RequestError("A harvest has no place for what a Read returns. Use map_trace for that.")
        positions = self.positions
        return {
            "site": self.manifest.site,
            "layers": str(list(self.manifest.row_shapes)),
            "positions": str(positions if isinstance(positions, slice) else list(positions)),
            "edits": edits_setting(self.edits),
        } | model_settings(self.model.settled(), outline, self.adapter)

    def call_for(self, text: _TokenizeCall) -> _TextCall:
        site, shapes, ids = self.manifest.site, self.manifest.row_shapes, text.ids[: self.manifest.max_tokens]
        if len(ids) > (context := self.model.settled().context):
            raise RequestError(
                f"texts[{text.number}] has {len(text.ids):,} tokens, but the context holds {context:,}. "
                f"Repeat the call with max_tokens={context} to cut such texts, or split them.",
                code=CONTEXT_LENGTH_EXCEEDED,
            )
        positions = range(len(ids))[self.positions] if isinstance(self.positions, slice) else self.positions
        if not (len(ids) and positions):
            return _TextCall(text, None, site, 0)
        options = {"layers": list(shapes), "positions": self.positions, "edits": self.edits}
        adapter = self.adapter.name if self.adapter else False
        trace = trace_call(self.model, ids, capture=site, logits=False, adapter=adapter, **options)
        return _TextCall(text, trace, site, 4 * len(positions) * sum(map(math.prod, shapes.values())))


def _pass_done(texts: Iterator[_TokenizeCall], digests: Iterable[bytes], batch: Batch, folder: Path) -> None:
    """Take the texts that the folder has already, and see that they are the same."""
    for number, digest in enumerate(digests):
        if (text := next(texts, None)) is None:
            raise RequestError(
                f"{folder} holds {counted(batch.first, 'text')}, but only {number:,} came. Pass all of them "
                "again, from the first, or read it as it is with exo.open_harvest."
            )
        if text.digest != digest:
            raise RequestError(
                f"texts[{number}] is not the text that {folder} has at that place. Pass the same texts in "
                "the same order, with any new ones at the end, or harvest into another folder."
            )
        batch.redraw()


def _tell_what_is_kept(error: BaseException, folder: Path) -> None:
    with contextlib.suppress(RequestError):
        kept = error.partial = open_harvest(folder)  # type: ignore[attr-defined]
        error.add_note(
            f"{folder} keeps {counted(kept.n_texts, 'text')}, as does this exception's .partial. Another "
            "call with the same texts goes on from there."
        )


def _manifest(
    model: ModelProxy, outline: Outlined, site: Site, given: object, max_tokens: object
) -> Manifest:
    info, facts = model.settled(), [layer.facts for layer in outline.layers]
    homes = {"embedding": [0], "logits": [len(facts) - 1]}.get(site, range(len(facts)))
    having = [layer for layer in homes if site not in facts[layer].unserved]
    if (layers := None if isinstance(given, str) and given == "all" else indices("layers", given)) == ():
        raise RequestError("layers is empty. Name at least one, or leave it out for all.")
    chosen = sorted({layer_index(layer, len(facts)) for layer in layers}) if layers else having or homes
    for layer in chosen:
        if layer not in having:
            why = facts[layer].unserved.get(site, "only one layer has that")
            remedy = f"Layers that have: {', '.join(map(str, having))}." if having else "No layer has."
            raise RequestError(f"Layer {layer} has no {site!r} to harvest: {why}. {remedy}")
    shapes = {layer: (info.vocab_size,) if site == "logits" else facts[layer].shape(site) for layer in chosen}
    limit = None if max_tokens is None else _check.whole("max_tokens", max_tokens, 1, 10**12)
    return Manifest(info.source, len(facts), site, shapes, limit)


def _site(given: object) -> Site:
    if isinstance(given, str) and given in PAIR_SITES:
        raise RequestError(
            f"The rows of {given!r} are as long as their text, so they fit no array. Use map_trace."
        )
    site: Site = _check.choice("site", given, _ROW_SITES)
    return site


def _positions(given: object) -> tuple[int, ...] | slice:
    match chosen := selection("positions", given):
        case None | "prompt":
            return slice(0, None, 1)
        case PositionSlice(start, stop, step):
            return slice(start or 0, None if stop == ENDLESS else stop, step)
        case tuple() if chosen:
            return chosen
    raise RequestError(f"positions={given!r} chooses no token of a text. Leave it out for all.")
