"""Changes to a model's activations, for one request."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from exo_jupyter.client.interventions.captures import Capture
from exo_jupyter.config.validation import floats_of, indices, integer, selection
from exo_jupyter.protocol.arrays import Floats, from_framework
from exo_jupyter.protocol.checks import Checks
from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.llm.interventions import (
    ENDLESS,
    PositionSlice,
    Selection,
    unit_of,
)
from exo_jupyter.protocol.model_spec import SITES, Site

Indices = int | Sequence[int] | np.ndarray[Any, Any] | None
Layers = int | Sequence[int] | np.ndarray[Any, Any] | Literal["all"]
Positions = Indices | slice | Literal["prompt", "reply"]

_IMPLIED: dict[str, Site] = {"heads": "heads", "neurons": "neurons", "experts": "router"}

_check = Checks(RequestError)


class Edit:
    """What all edits have in common. They apply in list order.

    Attributes:
        layer: One, several, or "all" that have the site. A negative one counts from the end.
        site: "residual" by default. "embedding" goes with layer 0, and "logits" with layer -1.
        positions: Absolute; a negative one counts from the end of the prompt. A list, a slice, "prompt" or
            "reply". None: all, a reply's too.
        heads: At a site that has them; "heads" by default. None: all.
        neurons: Naming some implies the site "neurons".
        experts: Naming some implies the site "router".
    """

    def __init__(
        self,
        layer: Layers,
        *,
        site: Site | None = None,
        positions: Positions = None,
        heads: Indices = None,
        neurons: Indices = None,
        experts: Indices = None,
    ) -> None:
        self.layer = _layers(layer)
        self.positions = _as_given(selection("positions", positions))
        self.heads, self.neurons = indices("heads", heads), indices("neurons", neurons)
        self.experts = indices("experts", experts)
        named = [name for name in _IMPLIED if getattr(self, name) is not None]
        usual = _IMPLIED[named[0]] if named else "residual"
        self.site: Site = _check.choice("site", usual if site is None else site, SITES)
        if site == "attention" and not isinstance(self, Read):
            raise RequestError(
                'Attention weights can be read, but not edited. Use exo.Mask, or site="scores" or "heads".'
            )
        for name in named:
            if name != f"{unit_of(self.site)}s":
                raise RequestError(f"The site {self.site!r} has no {name}. Leave out either site or {name}.")
        for name in ("positions", *named):
            if getattr(self, name) == ():
                raise RequestError(f"An edit with no {name} would do nothing. Pass None for all.")

    def __repr__(self) -> str:
        chosen = {name: getattr(self, name) for name in ("positions", *_IMPLIED)}
        is_implied = self.site == next((_IMPLIED[name] for name in _IMPLIED if chosen[name]), "residual")
        return _written(self, self._arguments(), {"site": None if is_implied else self.site} | chosen)

    def _arguments(self) -> list[str]:
        return []


class Steer(Edit):
    """Adds `scale` times `vector`, which is one token's worth, or has a row for each position."""

    def __init__(
        self,
        layer: Layers,
        vector: ArrayLike | Mapping[int, ArrayLike],
        scale: float = 1.0,
        *,
        site: Site | None = None,
        positions: Positions = None,
        heads: Indices = None,
        neurons: Indices = None,
        experts: Indices = None,
    ) -> None:
        site = _site_of(vector, site)
        super().__init__(layer, site=site, positions=positions, heads=heads, neurons=neurons, experts=experts)
        self.vector = _arrays("vector", vector, self)
        self.scale = _check.real("scale", _number(scale), -1e12, 1e12)
        for array in arrays_in(self.vector):
            is_finite = np.isfinite(array)
            largest = float(np.abs(array[is_finite]).max(initial=0))
            if abs(self.scale) * largest > float(np.finfo(np.float32).max):
                raise RequestError("scale times vector is too large for float32. Make either smaller.")
            if self.scale <= 0 and not is_finite.all():
                raise RequestError("vector holds -inf, which needs a scale above 0.")

    def _arguments(self) -> list[str]:
        return [_shown(self.vector), f"scale={self.scale:g}"]


class Patch(Edit):
    """Replaces activations.

    `values` has the captured shape, with a row for each token of the prompt or for each of `positions`, and
    with all heads, neurons or experts, or the chosen ones. One token's worth is put in at every position.
    It may also be a whole capture, such as `trace.heads`, which implies its site.
    """

    def __init__(
        self,
        layer: Layers,
        values: ArrayLike | Mapping[int, ArrayLike],
        *,
        site: Site | None = None,
        positions: Positions = None,
        heads: Indices = None,
        neurons: Indices = None,
        experts: Indices = None,
    ) -> None:
        site = _site_of(values, site)
        super().__init__(layer, site=site, positions=positions, heads=heads, neurons=neurons, experts=experts)
        self.values = _arrays("values", values, self)

    def _arguments(self) -> list[str]:
        return [_shown(self.values)]


class Ablate(Edit):
    """Sets activations to zero."""


class Clamp(Edit):
    """Sets the component along `direction` to `value`. The direction's length does not matter."""

    def __init__(
        self,
        layer: Layers,
        direction: ArrayLike | Mapping[int, ArrayLike],
        value: float,
        *,
        site: Site | None = None,
        positions: Positions = None,
        heads: Indices = None,
        neurons: Indices = None,
        experts: Indices = None,
    ) -> None:
        site = _site_of(direction, site)
        super().__init__(layer, site=site, positions=positions, heads=heads, neurons=neurons, experts=experts)
        self.direction = _direction(direction, self)
        self.value = _check.real("value", _number(value), -1e30, 1e30)

    def _arguments(self) -> list[str]:
        return [_shown(self.direction), f"value={self.value:g}"]


class Project(Edit):
    """Removes the component along `direction`. At a site with heads, it does so in each head."""

    def __init__(
        self,
        layer: Layers,
        direction: ArrayLike | Mapping[int, ArrayLike],
        *,
        site: Site | None = None,
        positions: Positions = None,
        heads: Indices = None,
        neurons: Indices = None,
        experts: Indices = None,
    ) -> None:
        site = _site_of(direction, site)
        super().__init__(layer, site=site, positions=positions, heads=heads, neurons=neurons, experts=experts)
        self.direction = _direction(direction, self)

    def _arguments(self) -> list[str]:
        return [_shown(self.direction)]


class Noise(Edit):
    """Adds Gaussian noise with the standard deviation `std`.

    Attributes:
        seed: With the layer and the position, it decides the noise. None: the request's, or else a new one.
    """

    def __init__(
        self,
        layer: Layers,
        std: float,
        seed: int | None = None,
        *,
        site: Site | None = None,
        positions: Positions = None,
        heads: Indices = None,
        neurons: Indices = None,
        experts: Indices = None,
    ) -> None:
        super().__init__(layer, site=site, positions=positions, heads=heads, neurons=neurons, experts=experts)
        self.std = _check.real("std", _number(std), 0, 1e12)
        self.seed = _seed(seed)

    def _arguments(self) -> list[str]:
        return [f"std={self.std:g}", *([] if self.seed is None else [f"seed={self.seed}"])]


class Mask(Edit):
    """Keeps the tokens at `queries` from attending to those at `keys`. The others' weights then sum to 1.

    Both are given as `positions` is to other edits. None for `queries` or `heads` means all.
    """

    def __init__(
        self, layer: Layers, *, keys: Positions, queries: Positions = None, heads: Indices = None
    ) -> None:
        hidden = selection("keys", keys)
        if not hidden or selection("queries", queries) == ():
            raise RequestError("A Mask needs some keys, and some queries or None for all.")
        super().__init__(layer, site="scores", positions=queries, heads=heads)
        self.keys = _as_given(hidden)

    @property
    def queries(self) -> Positions:
        return self.positions

    def __repr__(self) -> str:
        return _written(self, [], {"heads": self.heads, "queries": self.queries, "keys": self.keys})


class FunctionEdit(Edit):
    """An edit with a user's function, a copy of which runs on the layer's rank."""

    def __init__(
        self,
        layer: Layers,
        function: Callable[..., ArrayLike],
        *,
        site: Site | None = None,
        positions: Positions = None,
        heads: Indices = None,
        neurons: Indices = None,
        experts: Indices = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(layer, site=site, positions=positions, heads=heads, neurons=neurons, experts=experts)
        self.seed = _seed(seed)
        if not callable(function):
            _check.refuse("function", "a function from an array to an array", function)
        self.function = function

    def _arguments(self) -> list[str]:
        return [_name_of(self.function)]


class Hook(FunctionEdit):
    """Replaces activations by what `function` returns for them. A copy of it runs on the layer's rank.

    It gets a float32 array with a row for each chosen position: once for a prompt (or for each chunk of a
    long one), and once for each later token. If it has a parameter `positions` or `layer`, it gets that too.

    Attributes:
        seed: Decides what it draws from random generators. None: the request's seed, or else a new one.
    """


class Read(FunctionEdit):
    """Brings back what `function` makes of activations, and changes none. It is called as a Hook's is.

    It returns a row for each position that it is given. They arrive in `reads[name]` of the reply or trace.

    Attributes:
        name: By default, the function's.
    """

    def __init__(
        self,
        layer: Layers,
        function: Callable[..., ArrayLike],
        name: str | None = None,
        *,
        site: Site | None = None,
        positions: Positions = None,
        heads: Indices = None,
        neurons: Indices = None,
        experts: Indices = None,
        seed: int | None = None,
    ) -> None:
        units: dict[str, Any] = {"heads": heads, "neurons": neurons, "experts": experts}
        super().__init__(layer, function, site=site, positions=positions, seed=seed, **units)
        self.name = _check.label("name", _name_of(function) if name is None else name, 200)

    def _arguments(self) -> list[str]:
        return [*super()._arguments(), f"name={self.name!r}"]


def _site_of(arrays: object, site: Site | None) -> Site | None:
    """A whole capture implies its site."""
    return arrays.site if site is None and isinstance(arrays, Capture) else site


def _seed(given: object) -> int | None:
    return None if given is None else _check.whole("seed", given, 0, 2**64 - 1)


def _layers(given: object) -> int | tuple[int, ...] | Literal["all"]:
    if isinstance(given, str) and given == "all":
        return "all"
    if not (isinstance(given, list | tuple | range) or np.ndim(from_framework(given))):
        return integer("layer", given)
    return indices("layer", given) or _check.refuse("layer", 'a number, some numbers or "all"', given)


def _as_given(chosen: Selection) -> tuple[int, ...] | slice | Literal["prompt", "reply"] | None:
    if not isinstance(chosen, PositionSlice):
        return chosen
    return slice(chosen.start, None if chosen.stop == ENDLESS else chosen.stop, chosen.step)


def _number(given: object) -> object:
    """A statistic of a tensor is a tensor itself."""
    return float(floats_of("A number", given)) if getattr(given, "ndim", None) == 0 else given


def _direction(given: object, edit: Edit) -> Floats | dict[int, Floats]:
    if edit.site == "scores":
        raise RequestError(
            "Scores have no directions, since each token has other keys. Use exo.Mask or Steer."
        )
    direction = _arrays("direction", given, edit)
    if not all(np.isfinite(each).all() for each in arrays_in(direction)):
        raise RequestError("direction holds infinity. Pass finite numbers.")
    return direction


def _arrays(name: str, given: object, edit: Edit) -> Floats | dict[int, Floats]:
    """An array for all of the edit's layers, or one for each, from a mapping such as a capture."""
    if not isinstance(given, Mapping):
        return _array(name, given, edit)
    layers = (
        list(given) if edit.layer == "all" else [edit.layer] if isinstance(edit.layer, int) else edit.layer
    )
    if missing := [layer for layer in layers if layer not in given] or [None] * (not layers):
        raise RequestError(f"{name} has no array for layer {missing[0]}. It has {list(given)}.")
    arrays = {integer(f"A layer of {name}", layer): _array(name, given[layer], edit) for layer in layers}
    if len({each.shape for each in arrays.values()}) > 1:
        raise RequestError(f"The arrays of {name} differ in shape. Make an edit for each layer.")
    return arrays


def _array(name: str, value: object, edit: Edit) -> Floats:
    array = floats_of(name, value)
    array = np.atleast_1d(array) if edit.neurons or edit.experts else array
    if not (1 <= array.ndim <= 3 and array.size):
        _check.refuse(name, "an array with one to three axes, none of them empty", value)
    if not (array < np.inf if edit.site in ("scores", "logits") else np.isfinite(array)).all():
        raise RequestError(f"{name} holds NaN or infinity. Pass finite numbers.")
    return array


def arrays_in(arrays: Floats | dict[int, Floats]) -> list[Floats]:
    """The one array of an edit, or that of each layer."""
    return list(arrays.values()) if isinstance(arrays, dict) else [arrays]


def _name_of(function: Callable[..., object]) -> str:
    return getattr(function, "__name__", type(function).__name__)


def _shown(arrays: Floats | dict[int, Floats]) -> str:
    return (
        f"<{len(arrays)} arrays {arrays_in(arrays)[0].shape}>"
        if isinstance(arrays, dict)
        else f"<array {arrays.shape}>"
    )


def _written(edit: Edit, arguments: list[str], options: Mapping[str, object]) -> str:
    named = [f"{name}={_shortened(value)}" for name, value in options.items() if value is not None]
    return f"{type(edit).__name__}({', '.join([_shortened(edit.layer), *arguments, *named])})"


def _shortened(value: object) -> str:
    if isinstance(value, slice) and value.step == 1:
        return f"slice({value.start}, {value.stop})"
    if not isinstance(value, tuple):
        return repr(value)
    return str(list(value)) if len(value) <= 8 else f"[{value[0]}, {value[1]}, ..., {value[-1]}]"
