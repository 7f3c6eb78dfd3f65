"""Checks a request's edits against the model and the prompt, and brings them into one form. Pure."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence

import numpy as np
from msgspec.structs import replace

from exo_jupyter.protocol.arrays import Floats, Tensor
from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.llm.interventions import (
    MAX_EDIT_BYTES,
    MAX_EDITS,
    EditSpec,
    PositionSlice,
    Selection,
    positions_of,
    unit_of,
)
from exo_jupyter.protocol.model_spec import PAIR_SITES, layer_index
from exo_jupyter.rank.llm.capabilities import ModelCapabilities
from exo_jupyter.rank.llm.selections import Extent

_NO_READS = (
    "This call has no place for what it returns. Pass it to trace(), generate() or stream(), whose results "
    "have `reads`."
)


def resolve(
    edits: Sequence[EditSpec], capabilities: ModelCapabilities, extent: Extent, *, may_read: bool = False
) -> Iterator[EditSpec]:
    """Check and normalise edits. One that names several layers becomes one for each."""
    count = size = 0
    for index, edit in enumerate(edits):
        try:
            if edit.kind == "Read" and not may_read:
                raise RequestError(_NO_READS)
            for each in _by_layer(edit, capabilities):
                count, size = count + 1, size + (each.values.data.nbytes if each.values else 0)
                if edit.layers and (count > MAX_EDITS or size > MAX_EDIT_BYTES):
                    raise RequestError(
                        f"Counted for each layer, the edits pass the limit of {MAX_EDITS:,}, with "
                        f"{MAX_EDIT_BYTES // 2**30} GiB of arrays. Pass fewer."
                    )
                yield _resolve(each, capabilities, extent)
        except RequestError as error:
            raise RequestError(f"edits[{index}], a {edit.kind}, is refused. {error}") from None


def restricted(edits: Sequence[EditSpec], positions: Sequence[int]) -> tuple[EditSpec, ...]:
    """What resolved edits do at `positions`, which ascend. Those that do nothing there are left out."""
    wanted, parts = set(positions), []
    for edit in edits:
        own, values = positions_of(edit.positions), edit.values
        if isinstance(own, range):
            chosen = tuple(position for position in positions if position in own)
        else:
            rows = [row for row, position in enumerate(own) if position in wanted]
            chosen = tuple(own[row] for row in rows)
            if rows and values and values.shape[0] > 1:
                values = Tensor.of(values.raw()[rows])
        keys = None
        if chosen and edit.kind == "Mask":
            hidden = positions_of(edit.keys)
            keys = tuple(hidden[: bisect_right(hidden, chosen[-1])])
        if chosen and keys != ():
            parts.append(replace(edit, positions=chosen, values=values, keys=keys))
    return tuple(parts)


def with_remembered(
    edits: Sequence[EditSpec], remembered: Sequence[EditSpec], span: range
) -> tuple[EditSpec, ...]:
    """`edits` for `span`, merged with those that its first token has run with. It gets none of those twice.

    So a reply that goes on with the edits of its prompt is as it would be from one request. The remembered
    ones keep their order, and come as early as those that are repeated allow.
    """
    had: list[EditSpec | None] = list(map(_as_written, remembered))
    repeats: dict[int, int] = {}  # from an index into `edits` to one into `remembered`
    for index, edit in enumerate(edits):
        if (first := restricted([edit], span[:1])) and (written := _as_written(first[0])) in had:
            repeats[index] = had.index(written)
            had[repeats[index]] = None
    merged, done = list[EditSpec](), 0
    for index, edit in enumerate(edits):
        due = max(done, repeats.get(index, -1) + 1)
        while due < len(had) and had[due] is not None:
            due += 1
        merged += remembered[done:due]
        merged += _after(edit, span) if index in repeats else [edit]
        done = due
    return (*merged, *remembered[done:])


def _after(edit: EditSpec, span: range) -> tuple[EditSpec, ...]:
    """An edit that touches the first of `span`, for the rest of it. That may be very long."""
    if isinstance(own := positions_of(edit.positions), range):
        return (replace(edit, positions=PositionSlice(span.start + own.step, own.stop, own.step)),)
    return restricted([edit], [position for position in own if position in span[1:]])


def _as_written(edit: EditSpec) -> EditSpec:
    """Without what differs from one request to the next. A seed of its own is in its digest."""
    return replace(edit, hook=0, kept_at=None, seed=0)


def _by_layer(edit: EditSpec, capabilities: ModelCapabilities) -> Iterator[EditSpec]:
    own = capabilities.only_layer(edit.site)
    if edit.layers == "all":
        layers = capabilities.serving(edit.site, None if own is None else [own])
        if own is None and (why := capabilities.why_not("probe")):  # or the result would depend on the split
            raise RequestError(
                f'An edit of "all" layers would miss some: {why}. Name those to edit, among {layers}.'
            )
    else:
        layers = [layer_index(each, len(capabilities.layers)) for each in edit.layers or [edit.layer]]
        capabilities.serving(edit.site, layers)
    if len(set(layers)) < len(layers):
        raise RequestError(f"The layers {list(edit.layers or ())} name one twice. Name each once.")
    for number, layer in enumerate(layers):
        if own is not None and layer != own:
            what, name = ("input", 0) if edit.site == "embedding" else ("outcome", -1)
            raise RequestError(
                f"The {edit.site} is the {what} of layer {name}, not of layer {layer}. Name layer {name}."
            )
        values = Tensor.of(edit.values.raw()[number]) if edit.values and edit.is_stacked else edit.values
        yield replace(edit, layer=layer, layers=None, is_stacked=False, values=values)


def _resolve(edit: EditSpec, capabilities: ModelCapabilities, extent: Extent) -> EditSpec:
    shape = capabilities.shape(edit.site, edit.layer)
    if edit.site in PAIR_SITES:
        shape = (capabilities.layers[edit.layer].heads, extent.prompt.stop)
    units = None if edit.units is None else _units(edit, edit.units, shape[0])
    positions, values = extent.resolved(edit.positions), None
    if edit.values:
        if edit.site == "scores":
            shape = (shape[0], _key_count(edit.values.shape[-1], positions, extent))
        values = _with_all_axes(edit, shape, units, extent.listed(positions), extent.prompt)
        if len(values) > 1 or _is_rows(edit, shape):
            positions = _with_rows(positions, extent, len(values))
            values = _rows(values, positions, extent.prompt)
        if edit.kind in ("Project", "Clamp") and not values.any(axis=-1).all():
            raise RequestError("Its direction is all zeros, which is no direction. Pass another.")
    if isinstance(positions, tuple):
        unique, first = np.unique(positions, return_index=True)
        positions = tuple(unique.tolist())
        values = values if values is None or len(values) == 1 else values[first]
    if values is not None and units:  # in ascending order, so that resolving it again changes nothing
        values = values[:, np.argsort(units)] if values.shape[1] > 1 else values
    keys = extent._replace(prompt=range(extent.prompt.stop)).resolved(edit.keys)
    return replace(
        edit,
        units=units if edit.has_function else units and tuple(sorted(units)),
        positions=positions,
        values=None if values is None else Tensor.of(values),
        keys=tuple(sorted(set(keys))) if isinstance(keys, tuple) else keys,
    )


def _is_rows(edit: EditSpec, shape: tuple[int, ...]) -> bool:
    """One captured row that is patched in at no named position is a mistake, unless the prompt is as long."""
    assert edit.values
    return edit.kind == "Patch" and len(edit.values.shape) > len(shape) and edit.positions is None


def _with_rows(positions: Selection, extent: Extent, rows: int) -> tuple[int, ...]:
    """The positions of an array with a row for each. They never depend on how far a reply may go."""
    if isinstance(positions, tuple):
        return positions
    own = positions_of(positions)
    if extent.reach and len(own) == rows:
        return tuple(own)
    if in_prompt := Extent(extent.prompt).listed(positions):
        return tuple(in_prompt)
    raise RequestError(
        f"Its array has rows for {rows:,} tokens of the reply. Say which with as many positions, such as "
        f"positions=slice({own[0]}, {own[0] + rows}), and leave out any rows of a prompt."
    )


def _units(edit: EditSpec, given: Sequence[int], count: int) -> tuple[int, ...]:
    unit = unit_of(edit.site)
    name = "key-value head" if edit.site in ("keys", "values") else unit
    for each in given:
        if not -count <= each < count:
            raise RequestError(f"There is no {name} {each}: the layer has {count}. Use 0 to {count - 1}.")
    units = tuple(each % count for each in given)
    if len(set(units)) < len(units):
        raise RequestError(f"{unit}s={list(given)[:20]} names a {unit} twice. Name each once.")
    return units


def _key_count(given: int, positions: Selection, extent: Extent) -> int:
    """The keys that an array of scores must have: at least those that its queries see of the prompt."""
    seen = 1 + max(positions) if isinstance(positions, tuple) else extent.prompt.stop
    return given if given >= min(seen, extent.prompt.stop) else extent.prompt.stop


def _with_all_axes(
    edit: EditSpec, shape: tuple[int, ...], units: Sequence[int] | None, chosen: Sequence[int], prompt: range
) -> Floats:
    """[rows, *shape], with only the chosen units. Rows, heads and chosen units may be 1 for all."""
    assert edit.values
    values, has_heads = edit.values.floats(), len(shape) == 2
    given = values.swapaxes(0, 1).shape if edit.site == "scores" and values.ndim == 3 else values.shape
    if (
        has_heads
        and values.ndim == 2
        and len(values) > 1
        and (edit.site == "scores" or len(units or ()) == 1)
    ):
        lengths = {len(prompt if edit.positions is None else chosen), prompt.stop}
        values = _two_axes(values, shape[0], lengths, units)
    values = values.reshape((1,) * (1 + len(shape) - values.ndim) + values.shape)
    counts = {shape[0], len(units or ()), int(has_heads or bool(units))} - {0}
    if values.shape[2:] != shape[1:] or values.shape[1] not in counts:
        one = ", ".join(map(str, shape))
        whole = f"{shape[0]}, tokens, {shape[1]}" if edit.site == "scores" else f"tokens, {one}"
        raise RequestError(
            f"Its array has the shape {given}, but {edit.site!r} has [{whole}] at this layer. "
            f"Pass that, or [{one}] for the same at each position."
        )
    values = values[:, units] if units and values.shape[1] == shape[0] else values
    # A direction among the chosen neurons needs its whole length.
    return np.repeat(values, len(units), 1) if units and not has_heads and values.shape[1] == 1 else values


def _two_axes(values: Floats, heads: int, lengths: set[int], units: Sequence[int] | None) -> Floats:
    """The first of two axes may be that of tokens as well as that of heads."""
    is_heads = len(values) in (heads, len(units or ()))
    if is_heads and len(values) in lengths:
        raise RequestError(
            f"The first axis of an array of the shape {values.shape} may be that of tokens or of heads. "
            "Pass all three axes of the captured shape, where either of those may be 1."
        )
    return values if is_heads else values[:, None]


def _rows(values: Floats, positions: Sequence[int], prompt: range) -> Floats:
    if len(values) == len(positions):
        return values
    if positions and len(values) == prompt.stop > max(positions):  # a capture of a prompt as long as this
        return values[list(positions)]
    raise RequestError(
        f"Its array has rows for {len(values):,} tokens, but it applies to {len(positions):,} positions of a "
        f"prompt of {prompt.stop:,}. Pass a row for each position, or choose as many with positions=."
    )
