"""The logit lens: what the model's own final norm and head make of a vector of the residual stream."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from exo_jupyter.client.interventions.tokens import token_id
from exo_jupyter.client.presenter import Displayed
from exo_jupyter.client.rpc.model_proxy import ModelProxy
from exo_jupyter.config.validation import floats_of, indices
from exo_jupyter.protocol.arrays import Floats, Tensor
from exo_jupyter.protocol.checks import Checks
from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.llm.interventions import Found
from exo_jupyter.protocol.llm.requests import (
    AdapterChoice,
    Converted,
    Finished,
    LensRequest,
    Spell,
    token_bytes,
)
from exo_jupyter.protocol.messages.client import Response

_MOST_TOKENS = 1000  # for each vector
_REQUEST_BYTES = 2**25
_TYPES = {"tokens": np.int64, "probs": np.float32, "logits": np.float32, "ranks": np.int64}

_check = Checks(RequestError)


class LensChoice(NamedTuple):
    """The tokens that are reported for each vector: those that are followed, or else the likeliest."""

    top_k: int
    followed: tuple[int, ...] = ()

    @classmethod
    def of(cls, model: ModelProxy, top_k: object, tokens: object) -> "LensChoice":
        """From a user's arguments."""
        if tokens is None:
            return cls(_check.whole("top_k", top_k, 1, min(_MOST_TOKENS, model.settled().vocab_size)))
        given = [tokens] if isinstance(tokens, str) else tokens
        listed = given if isinstance(given, list | tuple) else indices("tokens", given)
        if not (items := _check.items("tokens", listed, "a list of tokens", _MOST_TOKENS)):
            raise RequestError("tokens is empty. Name at least one, or leave it out for the likeliest.")
        return cls(0, tuple(token_id(model, f"tokens[{index}]", each) for index, each in enumerate(items)))


class LensBytes(NamedTuple):
    """Tokens as bytes, which tell parts of characters apart."""

    predicted: NDArray[Any]  # like `pieces`
    is_followed: bool
    inputs: Sequence[bytes] = ()  # of a trace
    positions: Sequence[int] = ()  # of the inputs


@dataclass(frozen=True, eq=False, repr=False)
class Predictions(Displayed):
    """The tokens that some vectors stand for. The last axis has the likeliest first, or those that you named.

    Attributes:
        tokens: Their ids, [vectors, top_k].
        probs: Their probabilities.
        pieces: Their texts, as an array of strings.
        logits: Their logits.
        ranks: How many tokens are likelier, so 0 for the likeliest.
    """

    tokens: NDArray[np.int64]
    probs: Floats
    pieces: NDArray[Any]
    logits: Floats
    ranks: NDArray[np.int64]
    _bytes: LensBytes

    def __repr__(self) -> str:
        first = self.pieces.reshape(-1, self.pieces.shape[-1])[0]
        listed = ", ".join(map(repr, first[:5])) + ", ..." * (len(first) > 5)
        vectors = f" for {len(self.pieces):,} vectors, the first" * (self.pieces.ndim > 1)
        return f"<Predictions{vectors}: {listed}>"


@dataclass(frozen=True, eq=False, repr=False)
class Lens(Predictions):
    """What the model would predict if each layer were its last. Its arrays are [layers, tokens, top_k].

    Attributes:
        layers: The layer of each index on the first axis.
        inputs: The text of each token that is read.
    """

    layers: list[int]
    inputs: list[str]

    def __repr__(self) -> str:
        kind = "following" if self._bytes.is_followed else "top"
        return "<Lens of {} layers by {} tokens, {kind} {}>".format(*self.tokens.shape, kind=kind)


def lens_bytes(predictions: Predictions) -> LensBytes:
    return predictions._bytes  # noqa: SLF001 (a public field would be part of the interface)


def read_head(
    model: ModelProxy, vectors: Floats, choice: LensChoice, adapter: AdapterChoice
) -> dict[str, NDArray[Any]]:
    """The arrays of a `Predictions`, but its pieces, for `vectors` [rows, hidden]."""
    shape = len(vectors), len(choice.followed) or choice.top_k
    arrays: dict[str, NDArray[Any]] = {name: np.empty(shape, kind) for name, kind in _TYPES.items()}
    step = max(1, _REQUEST_BYTES // vectors[0].nbytes)
    for start in range(0, len(vectors), step):

        def place(part: Response, start: int = start) -> None:
            if isinstance(part, Found):
                arrays[part.name][start + np.array(part.positions)] = part.values.raw()

        part = Tensor.of(vectors[start : start + step])
        model.ask(LensRequest(part, choice.top_k, choice.followed, adapter), Finished, place)
    return arrays


def unembed(model: ModelProxy, vectors: object, choice: LensChoice, adapter: AdapterChoice) -> Predictions:
    """`Model.unembed`."""
    given, last = floats_of("vectors", vectors), model.outline().layers[-1].facts
    if why := last.unserved.get("residual"):
        raise RequestError(f"This model has no logit lens: {why}.")
    hidden = last.hidden
    if given.ndim not in (1, 2) or given.shape[-1] != hidden or not given.size:
        raise RequestError(
            f"vectors must be [{hidden}], or [n, {hidden}] with at least one row, not {list(given.shape)}. "
            "The last axis is that of the residual stream."
        )
    if not np.isfinite(given).all():
        raise RequestError("vectors has a value that is NaN or infinite. Leave out those rows.")
    found = read_head(model, given.reshape(-1, hidden), choice, adapter)
    arrays = {name: each.reshape(*given.shape[:-1], -1) for name, each in found.items()}
    pieces, predicted = _spelt(model, arrays["tokens"])
    return Predictions(**arrays, pieces=pieces, _bytes=LensBytes(predicted, bool(choice.followed)))


def lens_over(
    model: ModelProxy,
    residuals: Mapping[int, Floats],
    choice: LensChoice,
    adapter: str,
    inputs: Sequence[bytes],
    positions: Sequence[int],
) -> Lens:
    """The lens of `residuals`, each [tokens, hidden]. `inputs` and `positions` are those of their rows."""
    found = [read_head(model, each, choice, adapter) for each in residuals.values()]
    arrays = {name: np.stack([each[name] for each in found]) for name in _TYPES}
    pieces, predicted = _spelt(model, arrays["tokens"])
    return Lens(
        **arrays,
        pieces=pieces,
        _bytes=LensBytes(predicted, bool(choice.followed), inputs, positions),
        layers=list(residuals),
        inputs=[each.decode(errors="replace") for each in inputs],
    )


def _spelt(model: ModelProxy, tokens: NDArray[np.int64]) -> tuple[NDArray[Any], NDArray[Any]]:
    """The text and the bytes of each of `tokens`, in their shape."""
    distinct, places = np.unique(tokens, return_inverse=True)
    spelt = model.ask(Spell(tuple(distinct.tolist())), Converted)
    whole = token_bytes(distinct.tolist(), spelt.pieces, spelt.fragments)
    return np.array(spelt.pieces, object)[places], np.array(whole, object)[places]
