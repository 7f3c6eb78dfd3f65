"""Changes to a model's activations, for one request."""

import secrets
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import ArrayLike

from exo_jupyter.client.interventions.pickling import hook_code, hook_digest
from exo_jupyter.config.validation import floats_of, indices, integer
from exo_jupyter.protocol.arrays import Floats, Tensor
from exo_jupyter.protocol.checks import Checks
from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.llm import interventions
from exo_jupyter.protocol.model_spec import SITES, Site

Indices = int | Sequence[int] | np.ndarray[Any, Any] | None

_MAX_EDITS = 10_000
_MAX_BYTES = 2**30
_WANTED = "a list of exo.Steer, exo.Patch, exo.Ablate and exo.Hook"
_EDITABLE = tuple(site for site in SITES if site != "attention")

_check = Checks(RequestError)


class Edit:
    """What Steer, Patch, Ablate and Hook have in common. Edits apply in list order.

    Attributes:
        layer: A negative one counts from the end.
        site: "residual" (the default), "attention_output", "mlp_output", "heads", or "embedding" at layer 0.
        positions: Absolute; a negative one counts from the end of the prompt. None: all, a reply's too.
        heads: Naming some implies the site "heads". None: all.
    """

    def __init__(
        self, layer: int, *, site: Site | None = None, positions: Indices = None, heads: Indices = None
    ) -> None:
        self.layer = integer("layer", layer)
        self.positions = indices("positions", positions)
        self.heads = indices("heads", heads)
        if site == "attention":
            raise RequestError('Attention weights can be read, but not edited. Edit site="heads" instead.')
        usual = "residual" if heads is None else "heads"
        self.site: Site = _check.choice("site", usual if site is None else site, _EDITABLE)
        if heads is not None and self.site != "heads":
            raise RequestError(f"The site {site!r} has no heads. Leave out either site or heads.")
        if () in (self.positions, self.heads):
            raise RequestError("An edit with no positions or no heads would do nothing. Pass None for all.")

    def __repr__(self) -> str:
        chosen = {"positions": self.positions, "heads": self.heads}
        options = [f"{name}={_shortened(value)}" for name, value in chosen.items() if value]
        site = [] if self.heads or self.site == "residual" else [f"site={self.site!r}"]
        return f"{type(self).__name__}({', '.join([str(self.layer), *self._arguments(), *site, *options])})"

    def _arguments(self) -> list[str]:
        return []


class Steer(Edit):
    """Adds `scale` times `vector`, which is one token's worth, or has a row for each position."""

    def __init__(
        self,
        layer: int,
        vector: ArrayLike,
        scale: float = 1.0,
        *,
        site: Site | None = None,
        positions: Indices = None,
        heads: Indices = None,
    ) -> None:
        super().__init__(layer, site=site, positions=positions, heads=heads)
        self.vector = _array("vector", vector)
        self.scale = _check.real("scale", scale, -1e12, 1e12)
        if abs(self.scale) * float(np.abs(self.vector).max()) > float(np.finfo(np.float32).max):
            raise RequestError("scale times vector is too large for float32. Make either smaller.")

    def _arguments(self) -> list[str]:
        return [f"<array {self.vector.shape}>", f"scale={self.scale:g}"]


class Patch(Edit):
    """Replaces activations.

    `values` has the captured shape, with a row for each token of the prompt or for each of `positions`, and
    with all heads or those of `heads`. One token's worth is put in at every position.
    """

    def __init__(
        self,
        layer: int,
        values: ArrayLike,
        *,
        site: Site | None = None,
        positions: Indices = None,
        heads: Indices = None,
    ) -> None:
        super().__init__(layer, site=site, positions=positions, heads=heads)
        self.values = _array("values", values)

    def _arguments(self) -> list[str]:
        return [f"<array {self.values.shape}>"]


class Ablate(Edit):
    """Sets activations to zero."""


class Hook(Edit):
    """Replaces activations by what `function` returns for them. A copy of it runs on the layer's rank.

    It gets a float32 array with a row for each chosen position: once for a prompt (or for each chunk of a
    long one), and once for each later token. If it has a parameter `positions`, it gets those too.

    Attributes:
        seed: Decides what it draws from random generators. None: the request's seed, or else a new one.
    """

    def __init__(
        self,
        layer: int,
        function: Callable[..., ArrayLike],
        *,
        site: Site | None = None,
        positions: Indices = None,
        heads: Indices = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(layer, site=site, positions=positions, heads=heads)
        self.seed = None if seed is None else _check.whole("seed", seed, 0, 2**64 - 1)
        if not callable(function):
            _check.refuse("function", "a function from an array to an array", function)
        self.function = function

    def _arguments(self) -> list[str]:
        return [getattr(self.function, "__name__", type(self.function).__name__)]


class Packed(NamedTuple):
    edits: tuple[interventions.EditSpec, ...]
    hooks: tuple[interventions.HookCode, ...]


def packed(given: object, seed: int | None = None) -> Packed:
    """The wire form of an `edits` option. `seed` is the request's, if it has one."""
    listed = [] if given is None else [given] if isinstance(given, Edit) else given
    edits, hooks, size = [], list[interventions.HookCode](), 0
    for edit in _check.items("edits", listed, _WANTED, _MAX_EDITS):
        kind, tensor = _contents(edit)
        index, digest = len(hooks), b""
        if isinstance(edit, Hook):
            hooks.append(replace(hook_code(edit.function), seed=_seed_of(edit, seed, index)))
            digest = hook_digest(edit.function)
        place = edit.layer, edit.site, edit.positions, edit.heads
        edits.append(interventions.EditSpec(kind, *place, tensor, index, digest))
        if (size := size + (tensor.data.nbytes if tensor else 0)) > _MAX_BYTES:
            raise RequestError(f"The edits' arrays pass the limit of {_MAX_BYTES // 2**30} GiB. Pass fewer.")
    return Packed(tuple(edits), tuple(hooks))


def _contents(edit: object) -> tuple[Literal["Steer", "Patch", "Ablate", "Hook"], Tensor | None]:
    match edit:
        case Steer():
            return "Steer", Tensor.of(edit.vector * np.float32(edit.scale))
        case Patch():
            return "Patch", Tensor.of(edit.values)
        case Ablate():
            return "Ablate", None
        case Hook():
            return "Hook", None
    return _check.refuse("edits", _WANTED, edit)


def _seed_of(hook: Hook, request_seed: int | None, index: int) -> int:
    """The seed of a hook's generators. Hooks that share a request's seed must not share their noise."""
    if hook.seed is not None:
        return hook.seed
    if request_seed is None:
        return secrets.randbits(64)
    return int(np.random.SeedSequence((request_seed, index)).generate_state(1, np.uint64)[0])


def _array(name: str, value: object) -> Floats:
    array = floats_of(name, value)
    if not (1 <= array.ndim <= 3 and array.size):
        _check.refuse(name, "an array with one to three axes, none of them empty", value)
    if not np.isfinite(array).all():
        raise RequestError(f"{name} holds NaN or infinity. Pass finite numbers.")
    return array


def _shortened(numbers: Sequence[int]) -> str:
    return str(list(numbers)) if len(numbers) <= 8 else f"[{numbers[0]}, {numbers[1]}, ..., {numbers[-1]}]"
