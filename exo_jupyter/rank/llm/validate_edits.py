"""Checks a request's edits against the model and the prompt, and brings them into one form. Pure."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from exo_jupyter.protocol.arrays import Floats, Tensor
from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.llm.interventions import EditSpec, Probes
from exo_jupyter.protocol.llm.requests import TraceRequest
from exo_jupyter.protocol.model_spec import LayerFacts, Site
from exo_jupyter.protocol.units import size
from exo_jupyter.rank.interventions.hooks import HOOK_CHUNK
from exo_jupyter.rank.llm.capabilities import ModelCapabilities

_USUAL: tuple[Site, ...] = ("residual", "attention")
_STEP_BYTES = 2**25  # of captures in one step, which pass through every later rank
_HOOKED_STEP_BYTES = 10**9  # the most, where a hook's chunk may not be cut


@dataclass(frozen=True)
class Captures:
    layers: tuple[int, ...]
    points: tuple[tuple[Site, int], ...]
    unserved: dict[Site, dict[int, str]]
    most_rows: int  # in one step


def plan_captures(
    work: TraceRequest, capabilities: ModelCapabilities, length: int, rows: int, vocab_size: int
) -> Captures:
    layers = sorted(set(capabilities.chosen(work.layers, "", lambda _: "")))
    points: list[tuple[Site, int]] = []
    unserved: dict[Site, dict[int, str]] = {}
    for site in dict.fromkeys(_USUAL if work.capture is None else work.capture):
        wanted: Sequence[int] = [0] if site == "embedding" else layers
        if work.capture is not None:
            capabilities.serving(site, wanted if work.layers or site == "embedding" else None)
        unserved[site] = {n: why for n in wanted if (why := capabilities.layers[n].unserved.get(site))}
        points += [(site, layer) for layer in wanted if layer not in unserved[site]]
    if not points and work.capture is None and (why := capabilities.why_not("probe")):
        raise RequestError(f"There is nothing to trace: {why}.")
    row_bytes = 4 * sum(_row_floats(site, capabilities.layers[layer], length) for site, layer in points)
    if (needed := rows * (row_bytes + 4 * vocab_size)) > work.most_bytes:
        raise RequestError(
            f"This trace would take {size(needed)}, and there is room for {size(work.most_bytes)} (half of "
            "the memory that is free here). Choose less with capture=, layers= or positions=."
        )
    return Captures(tuple(layers), tuple(points), unserved, _most_rows(work, rows, row_bytes))


def _most_rows(work: TraceRequest, rows: int, row_bytes: int) -> int:
    if not Probes(work.edits).has_hook:
        return max(1, _STEP_BYTES // max(row_bytes, 1))
    if (needed := min(rows, HOOK_CHUNK) * row_bytes) > _HOOKED_STEP_BYTES:
        raise RequestError(
            f"A Hook takes up to {HOOK_CHUNK} tokens at once. Their captures would take "
            f"{size(needed)}, and the limit is {_HOOKED_STEP_BYTES / 1e9:g} GB. "
            "Choose less with capture=, layers= or positions=."
        )
    return HOOK_CHUNK


def _row_floats(site: Site, facts: LayerFacts, length: int) -> int:
    if site == "attention":
        return facts.heads * length
    return facts.heads * facts.head_dim if site == "heads" else facts.hidden


def resolve(
    edits: Sequence[EditSpec], capabilities: ModelCapabilities, prompt: range, reach: int = 0
) -> Iterator[EditSpec]:
    """Check and normalise edits. `prompt` has the given tokens' positions; a reply may go to `reach`."""
    for index, edit in enumerate(edits):
        try:
            yield _resolve(edit, capabilities, prompt, max(reach, prompt.stop))
        except RequestError as error:
            raise RequestError(f"edits[{index}], a {edit.kind}, is refused. {error}") from None


def restricted(edits: Sequence[EditSpec], positions: Sequence[int]) -> tuple[EditSpec, ...]:
    """What resolved edits do at `positions`, which ascend. Those that do nothing there are left out."""
    every, wanted, parts = tuple(positions), set(positions), []
    for edit in edits:
        if edit.positions is None:
            chosen, values = every, edit.values
        else:
            rows = [row for row, position in enumerate(edit.positions) if position in wanted]
            chosen, values = tuple(edit.positions[row] for row in rows), edit.values
            if rows and values and values.shape[0] > 1:
                values = Tensor.of(values.raw()[rows])
        if chosen:
            parts.append(replace(edit, positions=chosen, values=values))
    return tuple(parts)


def not_repeated(
    edits: Sequence[EditSpec], remembered: Sequence[EditSpec], span: range
) -> tuple[EditSpec, ...]:
    """`edits` for `span`, whose first token has run with `remembered`. It gets none of those a second time.

    So a reply that goes on with the edits of its prompt is as it would be from one request.
    """
    had, new = [replace(edit, hook=0, kept_at=None) for edit in remembered], list[EditSpec]()
    for edit in edits:
        first = [replace(each, hook=0) for each in restricted([edit], span[:1])]
        if first and first[0] in had:
            had.remove(first[0])
            new += restricted([edit], span[1:])
        else:
            new.append(edit)
    return tuple(new)


def _resolve(edit: EditSpec, capabilities: ModelCapabilities, prompt: range, reach: int) -> EditSpec:
    (layer,) = capabilities.serving(edit.site, [edit.layer])
    if edit.site == "embedding" and layer:
        raise RequestError(f"The embedding is the input of layer 0, not of layer {layer}. Name layer 0.")
    facts = capabilities.layers[layer]
    heads = None if edit.heads is None else _heads(edit.heads, facts.heads)
    positions = None if edit.positions is None else [_position(p, prompt, reach) for p in edit.positions]
    values = _with_all_axes(edit, facts, heads, prompt) if edit.values else None
    if values is not None and (len(values) > 1 or _is_rows(edit, positions)):
        positions = list(prompt) if positions is None else positions
        values = _rows(values, positions, prompt)
    if positions is not None:
        unique, first = np.unique(positions, return_index=True)
        positions = unique.tolist()
        values = values if values is None or len(values) == 1 else values[first]
    if values is not None and heads:  # in ascending order, so that resolving it again changes nothing
        values = values[:, np.argsort(heads)] if values.shape[1] > 1 else values
        heads = tuple(sorted(heads))
    return replace(
        edit,
        layer=layer,
        heads=heads,
        positions=None if positions is None else tuple(positions),
        values=None if values is None else Tensor.of(values),
    )


def _is_rows(edit: EditSpec, positions: list[int] | None) -> bool:
    """One captured row that is patched in at no named position is a mistake, unless the prompt is as long."""
    assert edit.values
    captured = len(edit.values.shape) == (3 if edit.site == "heads" else 2)
    return edit.kind == "Patch" and captured and positions is None


def _heads(given: Sequence[int], count: int) -> tuple[int, ...]:
    for head in given:
        if not -count <= head < count:
            raise RequestError(f"There is no head {head}: the layer has {count}. Use 0 to {count - 1}.")
    heads = tuple(head % count for head in given)
    if len(set(heads)) < len(heads):
        raise RequestError(f"heads={list(given)} names a head twice. Name each once.")
    return heads


def _position(given: int, prompt: range, reach: int) -> int:
    position = given + prompt.stop if given < 0 else given
    if not prompt.start <= position < reach:
        raise RequestError(
            f"Position {given} would never be run: this request runs positions {prompt.start} to "
            f"{reach - 1}. Use one of those, or a negative one to count from the end of the prompt."
        )
    return position


def _with_all_axes(edit: EditSpec, facts: LayerFacts, heads: Sequence[int] | None, prompt: range) -> Floats:
    """[rows, hidden], or [rows, heads, head_dim] with only the chosen heads. Rows and heads may be 1."""
    assert edit.values
    values = edit.values.floats()
    shape = (facts.heads, facts.head_dim) if edit.site == "heads" else (facts.hidden,)
    counts = {1, facts.heads, len(heads or ())} - {0}
    if edit.site == "heads" and values.ndim == 2 and heads and len(heads) == 1 and len(values) > 1:
        values = _one_head(values, facts, {len(edit.positions or prompt), prompt.stop})
    given, values = values.shape, values.reshape((1,) * (1 + len(shape) - values.ndim) + values.shape)
    fits = values.ndim == 1 + len(shape) and values.shape[-1] == shape[-1]
    if not fits or (edit.site == "heads" and values.shape[1] not in counts):
        wanted = ", ".join(map(str, shape))
        raise RequestError(
            f"Its array has the shape {given}, but {edit.site!r} has [tokens, {wanted}] at this layer. "
            f"Pass that, or [{wanted}] for the same at each position."
        )
    return values[:, heads] if heads and values.shape[1] == facts.heads else values


def _one_head(values: Floats, facts: LayerFacts, lengths: set[int]) -> Floats:
    """With one head chosen, two axes may be [tokens, head_dim] as well as [heads, head_dim]."""
    if len(values) in lengths and len(values) == facts.heads:
        raise RequestError(
            f"An array of the shape {values.shape} may be [tokens, head_dim] or [heads, head_dim]. "
            "Pass [tokens, heads, head_dim], where either of the first two may be 1."
        )
    return values if len(values) == facts.heads else values[:, None]


def _rows(values: Floats, positions: Sequence[int], prompt: range) -> Floats:
    if len(values) == len(positions):
        return values
    if len(values) == prompt.stop > max(positions):  # a capture of a whole prompt, as long as this one
        return values[positions]
    raise RequestError(
        f"Its array has rows for {len(values):,} tokens, but it applies to {len(positions):,} positions of a "
        f"prompt of {prompt.stop:,}. Pass a row for each position, or choose as many with positions=."
    )
