"""The arithmetic of each kind of edit, forward and backward, on the rows of one step."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from exo_jupyter.protocol.arrays import Floats
from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.llm.interventions import EditSpec, positions_of

Positions = NDArray[np.intp]
HookCall = Callable[[Floats, Positions], NDArray[Any]]


def between(chosen: Sequence[int], start: int, stop: int) -> slice:
    """Where those of the ascending `chosen` lie that are from `start` up to `stop`."""
    return slice(bisect_left(chosen, start), bisect_left(chosen, stop))


class _Part(NamedTuple):
    """What an edit covers of a step's activations."""

    place: Any  # an index into them
    positions: Positions
    values: Floats  # the edit's, for that place


class Editor:
    """One resolved edit. Activations have a row for each of the ascending `positions` that come with them.

    At "scores" and "attention" they are [queries, heads, keys], with a key for every position so far.
    """

    def __init__(self, edit: EditSpec, hook: HookCall | None) -> None:
        self.edit, self._hook = edit, hook
        self.positions = positions_of(edit.positions)
        self._units = None if edit.units is None else np.array(edit.units)
        self._values = edit.values.floats() if edit.values else np.zeros(1, np.float32)
        if edit.kind in ("Project", "Clamp"):
            wide = self._values.astype(np.float64)  # a float32's square may overflow, or vanish
            self._values = (wide / np.linalg.norm(wide, axis=-1, keepdims=True)).astype(np.float32)
        self._clamps_all = edit.kind in ("Project", "Clamp") and edit.positions is edit.units is None

    def within(self, span: range) -> Sequence[int]:
        return self.positions[between(self.positions, span.start, span.stop)]

    def apply(self, activations: Floats, positions: Positions) -> None:
        """Edit `activations` in place."""
        if self._clamps_all:  # in every layer of every step, each call of NumPy shows
            _clamp(activations, self._values, self.edit.amount)
            return
        if (part := self._part(activations, positions)) is None:
            return
        old = activations[part.place]
        if self.edit.kind == "Noise":
            new = old + np.float32(self.edit.amount) * self._noise(activations.shape[1:], part.positions)
        else:
            new = self._edited(old, part)
        if self.edit.site == "scores":
            new = np.where(old == -np.inf, old, new)
            self._require_keys(new, part.positions)
        activations[part.place] = new

    def read(self, activations: Floats, positions: Positions) -> tuple[NDArray[Any], Positions] | None:
        """What a Read makes of `activations`, and the position of each row of that."""
        assert self._hook
        part = self._part(activations, positions)
        return part and (self._hook(activations[part.place], part.positions), part.positions)

    def backward(self, gradient: Floats, positions: Positions) -> None:
        """Turn the gradient by the edited activations into that by the unedited ones, in place."""
        if (part := self._part(gradient, positions)) is None:
            return
        match self.edit.kind:
            case "Patch" | "Ablate":
                gradient[part.place] = 0
            case "Project" | "Clamp":
                gradient[part.place] = _clamp(gradient[part.place], part.values, 0.0)
            case "Hook":
                raise RequestError(f"No gradient can pass the Hook at layer {self.edit.layer}.")

    def _part(self, activations: Floats, positions: Positions) -> _Part | None:
        values = self._values
        rows: Any = slice(None)
        if self.edit.positions is not None:
            near = between(self.positions, int(positions[0]), int(positions[-1]) + 1)
            positions, rows, ours = np.intersect1d(
                positions, np.array(self.positions[near], np.intp), assume_unique=True, return_indices=True
            )
            values = values if len(values) == 1 else values[near][ours]
        if not len(positions):
            return None
        if self._units is None:
            return _Part(rows, positions, values)
        return _Part((np.arange(len(activations))[rows, None], self._units), positions, values)

    def _edited(self, old: Floats, part: _Part) -> Floats:
        edit, values = self.edit, part.values
        if edit.site == "scores" and edit.values:  # keys that came after the edit's array stay as they are
            keys = min(old.shape[-1], values.shape[-1])
            new = old.copy()
            new[..., :keys] = values[..., :keys] + (old[..., :keys] if edit.kind == "Steer" else 0)
            return new
        match edit.kind:
            case "Steer":
                return old + values
            case "Project" | "Clamp":
                return _clamp(old, values, edit.amount)
            case "Mask":
                hidden, new = positions_of(edit.keys), old.copy()
                new[..., np.array(hidden[between(hidden, 0, old.shape[-1])], np.intp)] = -np.inf
                return new
        return self._hook(old, part.positions) if self._hook else np.broadcast_to(values, old.shape)

    def _noise(self, row_shape: tuple[int, ...], positions: Positions) -> Floats:
        """Each number follows from the seed, the point and its place, whatever the step and the units."""
        edit, noise = self.edit, np.zeros((len(positions), *row_shape), np.float32)
        for row, position in zip(noise, positions.tolist(), strict=True):
            seen = row[:, : position + 1] if edit.site == "scores" else row
            entropy = edit.seed, edit.layer, int.from_bytes(edit.site.encode()), position
            seen[:] = np.random.default_rng(entropy).standard_normal(seen.shape, np.float32)
        return noise if self._units is None else noise[:, self._units]

    def _require_keys(self, scores: Floats, positions: Positions) -> None:
        if (blind := (scores == -np.inf).all(axis=-1).any(axis=-1)).any():
            raise RequestError(
                f"The {self.edit.kind} at layer {self.edit.layer} leaves the token at position "
                f"{positions[blind][0]:,} nothing to attend to. Let it keep a key, or leave that token out, "
                f"as with {'queries' if self.edit.kind == 'Mask' else 'positions'}=slice(1, None)."
            )


def _clamp(rows: Floats, direction: Floats, value: float) -> Floats:
    """Set the component of `rows` along a unit `direction` to `value`, on the last axis and in place."""
    along = np.vecdot(rows, direction)[..., None]
    rows -= (along - value if value else along) * direction
    return rows
