"""Edits of activations, and what is read from inside a model."""

from collections.abc import Sequence
from typing import Literal

from exo_jupyter.protocol.arrays import Tensor
from exo_jupyter.protocol.model_spec import SITES, Site
from exo_jupyter.protocol.wire import Message, Record

EditKind = Literal["Steer", "Patch", "Ablate", "Project", "Clamp", "Noise", "Mask", "Hook", "Read"]
MAX_EDITS, MAX_EDIT_BYTES = 10_000, 2**30  # in one request
ENDLESS = 2**62  # a position that no sequence reaches
READ_PREFIX = "reads."  # begins the name of a Found that a Read has returned
GRADIENT_PREFIX = "gradients."  # and that of a gradient, which ends with its site


class PositionSlice(Record, frozen=True):
    """A slice of positions. A negative end counts from the end of the prompt, until rank 0 resolves it."""

    start: int | None = None
    stop: int = ENDLESS
    step: int = 1


Selection = tuple[int, ...] | PositionSlice | Literal["prompt", "reply"] | None  # of positions; None: all


def positions_of(resolved: Selection) -> Sequence[int]:
    """The ascending positions of a selection that rank 0 has resolved. They may be endless."""
    assert not isinstance(resolved, str)
    if isinstance(resolved, PositionSlice):
        return range(resolved.start or 0, resolved.stop, resolved.step)
    return range(ENDLESS) if resolved is None else resolved


def unit_of(site: Site) -> str:
    """What an edit can choose among at a site, or ""."""
    if site in ("queries", "keys", "values", "scores", "attention", "heads"):
        return "head"
    return {"neurons": "neuron", "router": "expert"}.get(site, "")


class EditSpec(Record, frozen=True):
    """One edit of activations.

    A client's is as its user gave it. Rank 0 checks it, and passes it on in one form, for one layer.

    In that form nothing is negative, positions ascend, and so do units, but for a function's. `values` has
    the site's number of axes: the first is 1 long or has a row for each of `positions`, and the second is 1
    long or follows `units`.
    At "scores" the axes are queries, heads and keys.
    """

    kind: EditKind
    layer: int
    site: Site
    positions: Selection = None
    units: tuple[int, ...] | None = None  # the site's heads, neurons or experts; None: all
    values: Tensor | None = None  # float32
    hook: int = 0  # an index into the request's hooks
    digest: bytes = b""  # of a hook's code and of an edit's own seed: it tells whether two are the same
    kept_at: int | None = None  # of an edit that a held cache remembers: where its request began to append
    amount: float = 0.0  # a Clamp's value, or a Noise's standard deviation
    seed: int = 0  # a Noise's
    keys: Selection = None  # that a Mask hides
    name: str = ""  # of a Read
    layers: tuple[int, ...] | Literal["all"] | None = None  # a client's, in place of `layer`
    is_stacked: bool = False  # whether `values` has one more axis in front, which follows `layers`

    @property
    def has_function(self) -> bool:
        return self.kind in ("Hook", "Read")


class CaptureSpec(Record, frozen=True):
    """The activations that a client wants back."""

    sites: tuple[Site, ...] | None  # None: the usual ones, where the model has them
    layers: tuple[int, ...] | None
    positions: Selection
    most_bytes: int  # that the client has room for


def model_order(point: tuple[Site, int]) -> tuple[int, int]:
    """Sorts sites, each with its layer, as the model reaches them."""
    return point[1], SITES.index(point[0])


class MetricSpec(Record, frozen=True):
    """A number to differentiate. Rank 0 resolves it: nothing is then negative, and the positions ascend."""

    kind: Literal["LogitDiff", "LogProb", "Loss", "Direction"]
    positions: Selection
    tokens: tuple[int, ...] = ()  # a resolved Loss has the one that follows each position
    layer: int = -1
    vector: Tensor | None = None  # a Direction's

    @property
    def point(self) -> tuple[Site, int]:
        """What it is computed from."""
        return "residual" if self.kind == "Direction" else "logits", self.layer

    def follows(self, point: tuple[Site, int]) -> bool:
        """Whether the model reaches a site in time for it to bear on the metric."""
        return model_order(point) <= model_order(self.point)


class GradientSpec(Record, frozen=True):
    """A resolved metric, and the captures that it follows. Any others have a gradient of 0."""

    metric: MetricSpec
    points: tuple[tuple[Site, int], ...]

    @property
    def first(self) -> tuple[Site, int]:
        """Where the backward pass may end."""
        return min(self.points, key=model_order, default=self.metric.point)


class HookCode(Record, frozen=True):
    """A user's function. It goes from the Manager straight to the rank that runs it, and to no other."""

    # A stream of pickles: the function; any number of (module, name, value), which fill the user's own
    # modules; then a list of those modules, and of the random generators that the function can reach.
    pickled: bytes
    own: tuple[str, ...]  # the user's own packages, of which a rank must never load a copy from its disk
    python: tuple[int, int]  # bytecode differs between minor versions
    file: str  # where it was defined, and the text there, for tracebacks: a notebook's cell is no file
    source: str
    seed: int = 0  # with the layer, the site and a call's first position, it decides what the function draws


class Probes(Record, frozen=True):
    """What is attached to a sequence for one request."""

    edits: tuple[EditSpec, ...] = ()
    captures: tuple[tuple[Site, int], ...] = ()  # each with its layer
    positions: Selection = ()  # resolved: the tokens that are captured, or whose attention is summed
    summed: tuple[int, ...] = ()  # the layers in which attention received is summed
    keys: tuple[int, ...] = ()  # ascending: the positions that receive it
    depth: int | None = None  # the number of layers that run, if nothing is wanted of the others
    gradient: GradientSpec | None = None

    @property
    def has_hook(self) -> bool:
        return any(edit.has_function for edit in self.edits)

    @property
    def finds(self) -> bool:
        """Whether its steps bring arrays back."""
        return bool(self.captures) or any(edit.kind == "Read" for edit in self.edits)


class Found(Message, frozen=True):
    """An array that a rank has read. A capture has a row for each of `positions`."""

    name: str
    layer: int
    values: Tensor
    positions: tuple[int, ...] = ()
