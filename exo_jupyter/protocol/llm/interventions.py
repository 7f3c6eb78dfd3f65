"""Edits of activations, and what is read from inside a model."""

from typing import Literal

from exo_jupyter.protocol.arrays import Tensor
from exo_jupyter.protocol.model_spec import Site
from exo_jupyter.protocol.wire import Message, Record


class EditSpec(Record, frozen=True):
    """One edit of activations.

    A client's is as its user gave it. Rank 0 checks it, and passes it on in one form.

    In that form nothing is negative, `positions` ascend, and `values` has the site's number of axes: the
    first is 1 long or has a row for each of `positions`, and one of heads is 1 long or follows `heads`.
    """

    kind: Literal["Steer", "Patch", "Ablate", "Hook"]
    layer: int
    site: Site
    positions: tuple[int, ...] | None = None  # None: all
    heads: tuple[int, ...] | None = None
    values: Tensor | None = None  # float32
    hook: int = 0  # an index into the request's hooks
    digest: bytes = b""  # of a hook's code, which tells whether two hooks are the same
    kept_at: int | None = None  # of an edit that a held cache remembers: where its request began to append


class HookCode(Record, frozen=True):
    """A user's function. It goes from the Manager straight to the rank that runs it, and to no other."""

    # A stream of pickles: the function; any number of (module, name, value), which fill the user's own
    # modules; then a list of those modules, and of the random generators that the function can reach.
    pickled: bytes
    own: tuple[str, ...]  # the user's own packages, of which a rank must never load a copy from its disk
    python: tuple[int, int]  # bytecode differs between minor versions
    file: str  # where it was defined, and the text there, for tracebacks: a notebook's cell is no file
    source: str
    seed: int = 0  # with the position of a call's first token, it decides all that the function draws


class Probes(Record, frozen=True):
    """What is attached to a sequence for one request."""

    edits: tuple[EditSpec, ...] = ()
    captures: tuple[tuple[Site, int], ...] = ()  # each with its layer
    positions: tuple[int, ...] = ()  # ascending: the tokens that are captured, or whose attention is summed
    summed: tuple[int, ...] = ()  # the layers in which attention received is summed
    keys: tuple[int, ...] = ()  # ascending: the positions that receive it

    @property
    def has_hook(self) -> bool:
        return any(edit.kind == "Hook" for edit in self.edits)


class Found(Message, frozen=True):
    """An array that a rank has read. A capture has a row for each of `positions`."""

    name: str
    layer: int
    values: Tensor
    positions: tuple[int, ...] = ()
