"""Direct logit attribution: what each head and each MLP writes towards a token's logit."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from exo_jupyter.client.facade import Facade
from exo_jupyter.client.interventions.captures import Arrays
from exo_jupyter.client.interventions.edits import Patch
from exo_jupyter.client.interventions.frozen_norms import (
    EXTRA_TRIALS,
    Doubles,
    FrozenHead,
    HeadShares,
    NotLinear,
    centring_trials,
    head_trials,
    is_centred,
    require_equal,
    split_heads,
)
from exo_jupyter.client.interventions.lens import LensChoice, read_head
from exo_jupyter.client.presenter import Displayed
from exo_jupyter.client.rpc.model_proxy import ModelProxy
from exo_jupyter.protocol.arrays import Floats
from exo_jupyter.protocol.checks import Checks
from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.model_spec import Site

_SITES: tuple[Site, ...] = ("embedding", "heads", "attention_output", "mlp_output", "residual", "logits")
# How far a sum may be from its whole, as a share of their size: in float32, and with 8 or 16 bits.
_EXACT, _ROUNDED = 1e-4, 0.03
_TRIAL_BYTES = 2**28  # in one request, each way
_WITNESSES = 32  # further tokens, whose logits show what kind of norm the head has


class AttributedLogit(NamedTuple):
    """What an `Attribution` is of."""

    targets: Sequence[bytes]  # the token, and any that is subtracted
    input: bytes  # the token at the position
    head_counts: Sequence[int]  # of each layer


class Attribution(Facade[AttributedLogit], Displayed):
    """A logit, or a difference of two, split by where in the model it was written.

    `heads.sum() + mlps.sum() + embedding + rest` is `total`.

    Attributes:
        heads: [layers, heads]. A head that a layer lacks has 0.
        mlps: [layers], with their biases. A layer's experts count as its MLP.
        embedding: The share of the first layer's input.
        rest: The sum of `rest_parts`.
        total: The model's own logit, or difference.
        attention: [layers]: all that each layer's attention adds, or its recurrent mixer.
        rest_parts: By name: "biases" (of attention's output, the final norm and the head), "mixers" (of
            layers without heads), "edits", "cap" (what a soft cap on the logits takes off) and "rounding".
        position: That of the token after which the logit is taken.
    """

    def __init__(self, subject: AttributedLogit, position: int, shares: "_Shares", total: float) -> None:
        self._inner = subject
        self.heads = shares.heads.astype(np.float32)
        self.mlps = shares.mlps.astype(np.float32)
        self.attention = shares.attention.astype(np.float32)
        self.embedding, self.total, self.position = shares.embedding, total, position
        self.rest_parts = shares.rest | {"rounding": total - shares.sum()}
        self.rest = sum(self.rest_parts.values())

    def top_heads(self, k: int = 10) -> list[tuple[int, int, float]]:
        """The layer, head and share of the `k` heads whose shares are largest, of either sign."""
        order = np.argsort(-np.abs(self.heads), axis=None, kind="stable")
        places = (divmod(int(index), self.heads.shape[1]) for index in order)
        held = (
            (n, head, float(self.heads[n, head])) for n, head in places if head < self._inner.head_counts[n]
        )
        return list(itertools.islice(held, Checks(RequestError).whole("k", k, 1, 10**9)))

    def __repr__(self) -> str:
        target = " minus ".join(repr(each.decode(errors="replace")) for each in self._inner.targets)
        return (
            f"<Attribution of {target} at position {self.position}: {self.total:.2f} = heads "
            f"{self.heads.sum():+.2f}, mlps {self.mlps.sum():+.2f}, embedding {self.embedding:+.2f}, "
            f"rest {self.rest:+z.2f}>"
        )


@dataclass
class _Shares:
    """The parts of a logit that have been measured."""

    heads: Doubles
    mlps: Doubles
    attention: Doubles
    embedding: float
    rest: dict[str, float]

    def sum(self) -> float:
        return float(self.heads.sum() + self.mlps.sum() + self.embedding + sum(self.rest.values()))


class Attributor:
    """Splits one model's logits. Making it refuses a model that lacks the sites."""

    def __init__(self, model: ModelProxy, adapter: str, trace: Callable[..., Arrays]) -> None:
        """`trace` takes the arguments of `Model.trace`, and runs with `adapter`."""
        self._unembed = partial(_logits, model, adapter)
        self._model, self._trace, self._info = model, trace, model.settled()
        outline = model.outline()
        self._layers = [layer.facts for layer in outline.layers]
        self._cap = outline.logit_cap  # if the model has another, the last check fails
        self._tolerance = _EXACT if self._info.dtype == "float32" else _ROUNDED
        self._head_counts = [0 if "heads" in facts.unserved else facts.heads for facts in self._layers]
        for layer, facts in enumerate(self._layers):
            lacks_both = {"attention_output", "mlp_output"} <= facts.unserved.keys()
            if why := facts.unserved.get("mlp_output" if lacks_both else "residual"):
                raise RequestError(f"This model's logits cannot be split by layer. In layer {layer}, {why}.")
        if (needed := max(self._head_counts) + EXTRA_TRIALS) > self._info.context:
            raise RequestError(
                f"Attribution runs {needed} tokens at once. Load the model with context={needed}."
            )

    def points(self, *, is_edited: bool) -> dict[Site, list[int]]:
        """The layers in which each site must have been captured. Only the logits show an edit of theirs."""
        points = {s: [n for n, facts in enumerate(self._layers) if s not in facts.unserved] for s in _SITES}
        points |= {"embedding": [0], "logits": [len(self._layers) - 1] * is_edited}
        return {site: layers for site, layers in points.items() if layers}

    def attribute(
        self, arrays: Arrays, row: int, tokens: Sequence[int], *, read: tuple[int, bytes], is_edited: bool
    ) -> Attribution:
        """Split the first of `tokens`' logit, less any second's. `read` is the row's position and token."""
        seen = _Activations(arrays, row)
        if not np.isfinite(seen.stream(len(self._layers))).all():
            raise RequestError(
                "The residual stream is not finite there. Use smaller edits, or dtype='float32'."
            )
        if not np.ptp(seen.stream(len(self._layers))):
            raise RequestError("The edits leave nothing in the last residual, so no logit is written there.")
        self._require_additive(self._unedited() if is_edited else seen)
        residual = seen.stream(len(self._layers))
        meter = _LogitMeter(self._unembed, self._info.vocab_size, tokens, residual, self._cap)
        shares = self._shares(seen, meter, is_edited=is_edited)
        shares.rest["biases"] += meter.bias
        shares.rest["cap"] = meter.logit - meter.uncapped
        total = meter.combined(seen.logits[list(tokens)]) if "logits" in arrays else meter.logit
        error = shares.sum() - (meter.logit if is_edited else total)
        if not abs(error) <= self._tolerance * meter.magnitude():
            raise RequestError(
                self._refusal("the head does more than norm and project", f"they are off by {error:.3g}")
            )
        if is_edited:
            shares.rest["edits"] += total - meter.logit
        subject = AttributedLogit(self._model.token_bytes(tokens), read[1], self._head_counts)
        return Attribution(subject, read[0], shares, total)

    def _shares(self, seen: "_Activations", meter: "_LogitMeter", *, is_edited: bool) -> _Shares:
        count, rest = len(self._layers), dict.fromkeys(("biases", "mixers", "edits"), 0.0)
        heads, embedding = np.zeros((count, max(self._head_counts))), meter.measure(seen.stream(0))[0]
        shares = _Shares(heads, np.zeros(count), np.zeros(count), float(embedding), rest)
        edited = np.zeros_like(seen.stream(0))
        for layer, split in self._splits(seen):
            attention, mlp = seen.updates(layer)
            edited += seen.stream(layer + 1) - seen.stream(layer) - attention - mlp
            if split is None:
                shares.attention[layer], shares.mlps[layer] = meter.measure(attention, mlp)
                rest["mixers"] += float(shares.attention[layer])
                continue
            if not is_edited:
                with self._checked(f"layer {layer}'s attention adds more than its heads"):
                    require_equal(attention, split.whole[None], self._tolerance)
            edited += attention - split.whole
            shares.attention[layer], shares.mlps[layer], bias, *each = meter.measure(
                attention, mlp, split.bias, split.heads
            )
            heads[layer, : len(each)] = each
            rest["biases"] += float(bias)
        if is_edited:
            rest["edits"] = float(meter.measure(edited)[0])
        return shares

    def _splits(self, seen: "_Activations") -> Iterator[tuple[int, HeadShares | None]]:
        """Each layer's attention by head. A short run has each head alone patched in at one of its tokens."""
        rows = max(self._head_counts) + EXTRA_TRIALS
        widest = max(max(facts.hidden, facts.heads * facts.head_dim) for facts in self._layers)
        step = max(1, _TRIAL_BYTES // (4 * rows * widest))
        prompt = [token % self._info.vocab_size for token in range(rows)]
        for start in range(0, len(self._layers), step):
            layers = range(len(self._layers))[start : start + step]
            trials = {n: head_trials(seen.heads[n]) for n in layers if self._head_counts[n]}
            edits = [Patch(n, each, site="heads", positions=range(len(each))) for n, each in trials.items()]
            options = {"capture": "attention_output", "layers": list(trials), "edits": edits, "logits": False}
            outputs = self._trace(prompt, **options)["attention_output"] if trials else {}
            for n in layers:
                with self._checked(f"layer {n}'s attention is no sum of its heads"):
                    split = (
                        split_heads(outputs[n][: len(trials[n])], self._tolerance) if n in trials else None
                    )
                yield n, split

    def _unedited(self) -> "_Activations":
        """Those of any plain token. In an edited run, an edit could pass for what a layer does."""
        sites = list(self.points(is_edited=False))
        return _Activations(self._trace([0, 1], capture=sites, positions=[1], logits=False), 0)

    def _require_additive(self, seen: "_Activations") -> None:
        for layer in range(len(self._layers)):
            with self._checked(
                f"layer {layer} does more than add attention's output and the MLP's to the stream"
            ):
                parts = np.stack([seen.stream(layer), *seen.updates(layer)])
                require_equal(seen.stream(layer + 1), parts, self._tolerance / 3)  # a sum rounds less

    @contextmanager
    def _checked(self, cause: str) -> Iterator[None]:
        try:
            yield
        except NotLinear as error:
            raise RequestError(self._refusal(cause, str(error))) from None

    def _refusal(self, cause: str, finding: str) -> str:
        rounding = "If rounding is the cause, load it with dtype='float32'. " * (self._tolerance != _EXACT)
        return (
            f"This model's logits cannot be split into parts: {cause} ({finding}). "
            f"{rounding}Ablate measures the effect of a head or an MLP in any model."
        )


class _Activations:
    """One token's captures."""

    def __init__(self, arrays: Arrays, row: int) -> None:
        self._sites: Arrays = {
            site: {n: each[row] for n, each in arrays.get(site, {}).items()} for site in _SITES
        }
        self.heads = self._sites["heads"]

    @property
    def logits(self) -> Floats:
        return next(iter(self._sites["logits"].values()))

    def stream(self, layer: int) -> Doubles:
        """The residual stream before a layer."""
        return (self._sites["residual"][layer - 1] if layer else self._sites["embedding"][0]).astype(
            np.float64
        )

    def updates(self, layer: int) -> tuple[Doubles, Doubles]:
        """What a layer's attention and its MLP add. One that it lacks adds zeros."""
        zeros = np.zeros_like(self.stream(0))
        attention, mlp = (
            zeros + self._sites[site].get(layer, 0) for site in ("attention_output", "mlp_output")
        )
        return attention, mlp


class _LogitMeter:
    """Measures what vectors add to one logit, or to a difference of two, at one residual.

    Attributes:
        logit: What the head makes of the residual.
        uncapped: The same before any soft cap.
        bias: What it makes of zeros, before any soft cap.
    """

    def __init__(
        self,
        unembed: Callable[[Sequence[int], Doubles], Doubles],
        vocab_size: int,
        tokens: Sequence[int],
        residual: Doubles,
        cap: float,
    ) -> None:
        self._signs = np.array([1.0, -1.0][: len(tokens)])
        witnesses = np.linspace(0, vocab_size - 1, _WITNESSES, dtype=int).tolist()
        trials = unembed([*tokens, *witnesses], centring_trials(residual))
        self._head = FrozenHead(partial(unembed, tokens), cap, is_centred(trials), residual)
        self._typical, self._squares = float(np.sqrt(np.mean(trials[1] ** 2))), 0.0
        self.logit, self.bias = self.combined(trials[1, : len(tokens)]), self.combined(self._head.bias)
        whole = float(self.measure(residual)[0])
        self.uncapped = self.bias + whole if cap else self.logit

    def combined(self, logits: Any) -> float:
        return float(logits @ self._signs)

    def measure(self, *vectors: Doubles) -> Doubles:
        """The share of each row of `vectors`."""
        shares = self._head.shares(parts := np.vstack(vectors))
        self._squares += float(np.sum(shares**2) + np.sum((self._head.sizes(parts) * self._typical) ** 2))
        signed: Doubles = shares @ self._signs
        return signed

    def magnitude(self) -> float:
        """The size of all the logits that were measured, to which their rounding is proportional."""
        return float(np.sqrt(self._squares))


def _logits(model: ModelProxy, adapter: str, tokens: Sequence[int], vectors: Doubles) -> Doubles:
    choice = LensChoice(0, tuple(tokens))
    logits: Floats = read_head(model, vectors.astype(np.float32), choice, adapter)["logits"]
    return logits.astype(np.float64)
