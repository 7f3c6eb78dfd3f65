"""Turns the edits of a request into what is sent to the ranks."""

import secrets
from typing import NamedTuple, cast

import numpy as np
from msgspec.structs import replace

from exo_jupyter.client.interventions.edits import (
    Ablate,
    Clamp,
    Edit,
    FunctionEdit,
    Hook,
    Mask,
    Noise,
    Patch,
    Project,
    Read,
    Steer,
    arrays_in,
)
from exo_jupyter.client.interventions.pickling import hook_code, hook_digest
from exo_jupyter.config.validation import selection
from exo_jupyter.protocol.arrays import Floats, Tensor
from exo_jupyter.protocol.checks import Checks
from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.llm.interventions import (
    MAX_EDIT_BYTES,
    MAX_EDITS,
    EditKind,
    EditSpec,
    HookCode,
)

EDIT_CLASSES = (Steer, Patch, Ablate, Project, Clamp, Noise, Mask, Hook, Read)
_WANTED = "a list of edits, such as exo.Steer, exo.Patch, exo.Ablate and exo.Hook"

_check = Checks(RequestError)


class Packed(NamedTuple):
    edits: tuple[EditSpec, ...]
    hooks: tuple[HookCode, ...]


def packed(given: object, seed: int | None = None) -> Packed:
    """The wire form of an `edits` option. `seed` is the request's, if it has one."""
    listed = [] if given is None else [given] if isinstance(given, Edit) else given
    edits, hooks, size, noises = list[EditSpec](), list[HookCode](), 0, 0
    for edit in _check.items("edits", listed, _WANTED, MAX_EDITS):
        spec = _spec_of(edit)
        if isinstance(edit, FunctionEdit):
            spec = replace(spec, hook=len(hooks), digest=hook_digest(edit.function))
            hooks.append(replace(hook_code(edit.function), seed=_seed_of(edit.seed, seed, spec.hook)))
        elif isinstance(edit, Noise):
            spec, noises = replace(spec, seed=_seed_of(edit.seed, seed, MAX_EDITS + noises)), noises + 1
        if isinstance(edit, FunctionEdit | Noise) and edit.seed is not None:
            spec = replace(spec, digest=spec.digest + edit.seed.to_bytes(8))
        if spec.name and any(spec.name == other.name for other in edits):
            raise RequestError(f"Two Reads are named {spec.name!r}. Give each its own name=.")
        edits.append(spec)
        if (size := size + (spec.values.data.nbytes if spec.values else 0)) > MAX_EDIT_BYTES:
            raise RequestError(
                f"The edits' arrays pass the limit of {MAX_EDIT_BYTES // 2**30} GiB. Pass fewer."
            )
    return Packed(tuple(edits), tuple(hooks))


def _spec_of(edit: Edit) -> EditSpec:
    if (kind := next((each.__name__ for each in EDIT_CLASSES if isinstance(edit, each)), None)) is None:
        _check.refuse("edits", _WANTED, edit)
    units, positions = edit.heads or edit.neurons or edit.experts, selection("positions", edit.positions)
    spec = EditSpec(cast(EditKind, kind), 0, edit.site, positions, units)
    spec = (
        replace(spec, layer=edit.layer) if isinstance(edit.layer, int) else replace(spec, layers=edit.layer)
    )
    match edit:
        case Steer():
            return _with_values(spec, edit.vector, edit.scale)
        case Patch():
            return _with_values(spec, edit.values)
        case Project():
            return _with_values(spec, edit.direction)
        case Clamp():
            return replace(_with_values(spec, edit.direction), amount=edit.value)
        case Noise():
            return replace(spec, amount=edit.std)
        case Mask():
            return replace(spec, keys=selection("keys", edit.keys))
    return replace(spec, name=edit.name) if isinstance(edit, Read) else spec


def _with_values(spec: EditSpec, given: Floats | dict[int, Floats], scale: float = 1.0) -> EditSpec:
    is_captured = spec.site == "scores" and arrays_in(given)[0].ndim == 3
    arrays = [(each.swapaxes(0, 1) if is_captured else each) * np.float32(scale) for each in arrays_in(given)]
    if isinstance(given, dict):
        return replace(spec, layers=tuple(given), values=Tensor.of(np.stack(arrays)), is_stacked=True)
    return replace(spec, values=Tensor.of(arrays[0]))


def _seed_of(own: int | None, request_seed: int | None, index: int) -> int:
    """The seed of an edit's generators. Edits that share a request's seed must not share their noise."""
    if own is not None:
        return own
    if request_seed is None:
        return secrets.randbits(64)
    return int(np.random.SeedSequence((request_seed, index)).generate_state(1, np.uint64)[0])
