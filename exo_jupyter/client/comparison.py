"""Compares two models on the same texts: how far their residual streams and their predictions are apart."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from exo_jupyter.client.arguments import AdapterLike, PromptLike
from exo_jupyter.client.batch import Batch, check_not_table, numbered_prompt
from exo_jupyter.client.facade import Facade, inner
from exo_jupyter.client.interventions.captures import room_for_arrays
from exo_jupyter.client.interventions.trace import Trace, TraceCall, trace_call
from exo_jupyter.client.model import Model
from exo_jupyter.client.presenter import Displayed
from exo_jupyter.client.rpc.model_proxy import ModelProxy
from exo_jupyter.config.validation import adapter_choice
from exo_jupyter.protocol.arrays import Floats
from exo_jupyter.protocol.checks import Checks
from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.llm.requests import TokenIds
from exo_jupyter.protocol.units import counted, size

_RENAMED = 0.01  # the share of tokens that two tokenizers may spell differently: tuning renames spare ones
_LOGITS_AT_ONCE = 2**20  # in float64


class ComparedModels(NamedTuple):
    """What is behind a `Comparison`."""

    names: tuple[str, str]
    drift: Floats | None
    no_drift: str  # why it is None, as a sentence
    spelling: Mapping[int, bytes]  # of the tokens in the texts


class Comparison(Facade[ComparedModels], Displayed):
    """How a tuned model differs from its base on some texts.

    Attributes:
        kl: For each text, [tokens]: KL(base ‖ tuned) of the predictions after each token, in nats.
        tokens: For each text, its ids.
        mean_kl: Over all tokens.
    """

    def __init__(self, record: ComparedModels, kl: list[Floats], tokens: list[NDArray[np.int32]]) -> None:
        self._inner, self.kl, self.tokens = record, kl, tokens
        self.mean_kl = float(sum(each.sum(dtype=np.float64) for each in kl) / sum(map(len, kl)))

    @property
    def drift(self) -> Floats:
        """[layers]: the mean over all tokens of `|tuned - base| / |base|`, for each layer's output."""
        if self._inner.drift is None:
            raise _NoDrift(self._inner.no_drift)
        return self._inner.drift

    def __repr__(self) -> str:
        (base, tuned), drift = self._inner.names, self._inner.drift
        most = "" if drift is None else f", drift up to {drift.max():.3g} in layer {drift.argmax()}"
        texts = counted(len(self.kl), "text")
        return f"<Comparison of {tuned!r} with {base!r} on {texts}: mean KL {self.mean_kl:.3g}{most}>"


class _NoDrift(RequestError, AttributeError):
    pass


def compare(
    base: Model,
    tuned: Model,
    texts: Iterable[PromptLike],
    *,
    adapter: AdapterLike = None,
    base_adapter: AdapterLike = None,
    progress: bool = True,
) -> Comparison:
    """Run `texts` through both models, and measure where they differ.

    Both get the ids that `base` makes of a text, so they need the same vocabulary. If their depths or widths
    differ, there is only the KL divergence. `texts` may be any iterable: only a few are in memory at once.

    Args:
        adapter: That of `tuned`, as for `Model.generate`. So `compare(model, model, texts, adapter="pirate")`
            measures what one adapter changes.
        base_adapter: That of `base`.
    """
    for name, model in ("base", base), ("tuned", tuned):
        if not isinstance(model, Model):
            Checks(RequestError).refuse(name, "a Model, as exo.load returns it", model)
    check_not_table("texts", texts)
    if isinstance(texts, str | bytes | Mapping) or not isinstance(texts, Iterable):
        raise RequestError(
            f"texts must be a list of texts, not {type(texts).__name__}. For one, pass [text]."
        )
    pair = _Pair(inner(base), inner(tuned))
    choices = adapter_choice(base_adapter, "base_adapter"), adapter_choice(adapter)
    adapters = [
        found.name if (found := m.adapter(c)) else "" for m, c in zip(pair.models, choices, strict=True)
    ]
    batches = [
        Batch(model, "texts", len(texts) if isinstance(texts, Sized) else None) for model in pair.models
    ]
    kl, tokens, distances = [], [], np.zeros(base.n_layers)
    with batches[0].running(progress), batches[1].running(False):
        sources = zip(batches, pair.models, adapters, itertools.tee(pair.tokenized(texts)), strict=True)
        traces = [
            batch.in_order(pair.calls(model, its, ids), pair.nbytes) for batch, model, its, ids in sources
        ]
        for first, second in zip(*traces, strict=True):
            kl.append(_divergence(first.logits, second.logits))
            tokens.append(np.array(first.tokens, np.int32))
            distances += 0 if pair.no_drift else _distances(first, second)
            batches[0].count(len(first.tokens))
    if not kl:
        raise RequestError("texts is empty. Pass at least one.")
    drift = None if pair.no_drift else (distances / batches[0].tokens).astype(np.float32)
    spelling = {token: pair.spelling[token] for each in tokens for token in each.tolist()}
    names = _named(base, adapters[0]), _named(tuned, adapters[1])
    return Comparison(ComparedModels(names, drift, pair.no_drift, spelling), kl, tokens)


def _named(model: Model, adapter: str) -> str:
    return model.name if adapter in ("", model.name) else f"{model.name} + {adapter}"


class _Pair:
    """Two models that can be compared. Making it refuses those that cannot."""

    def __init__(self, *models: ModelProxy) -> None:
        self.models = models
        self.spelling = _shared_vocabulary(*models)
        layers = [[layer.facts for layer in model.outline().layers] for model in models]
        unserved = next(
            (why for each in itertools.chain(*layers) if (why := each.unserved.get("residual"))), ""
        )
        base, tuned = (f"{len(each)} layers of width {each[-1].hidden:,}" for each in layers)
        why = unserved or f"base has {base}, and tuned has {tuned}" * (base != tuned)
        self.no_drift = why and f"There is no drift between these models, only the KL divergence: {why}."
        self._token_bytes = 4 * (len(self.spelling) + sum(each.hidden for each in layers[0] if not why))

    def tokenized(self, texts: Iterable[object]) -> Iterator[list[int]]:
        most = room_for_arrays() // (4 * self._token_bytes)  # both models' arrays, for this text and the last
        for number, text in enumerate(texts):
            prompt = numbered_prompt("texts", number, text)
            try:
                ids = self.models[0].tokenize(prompt)
            except RequestError as error:
                error.add_note(f"That was texts[{number}].")
                raise
            if len(ids) > most:
                raise RequestError(
                    f"texts[{number}] has {len(ids):,} tokens, each with {size(self._token_bytes)} of arrays "
                    f"from each model. This machine has room for {most:,}. Cut it into shorter texts."
                )
            yield ids

    def calls(self, model: ModelProxy, adapter: str, prompts: Iterable[list[int]]) -> Iterator[TraceCall]:
        capture = [] if self.no_drift else ["residual"]
        return (trace_call(model, ids, capture=capture, adapter=adapter or False) for ids in prompts)

    def nbytes(self, call: TraceCall) -> int:
        assert isinstance(call.work.prompt, TokenIds)
        return len(call.work.prompt.ids) * self._token_bytes


def _shared_vocabulary(base: ModelProxy, tuned: ModelProxy) -> list[bytes]:
    """The bytes of each token, if its id means the same in both models."""
    needs = "Only models with the same tokenizer can be compared token by token"
    advice = "For others, compare the sums of model.score(text)."
    first, second = base.settled().vocab_size, tuned.settled().vocab_size
    if first != second:
        raise RequestError(f"{needs}, and these have {first:,} and {second:,} logits. {advice}")
    ours, theirs = base.token_bytes(range(first)), tuned.token_bytes(range(first))
    differing = [token for token in range(first) if ours[token] != theirs[token]]
    if len(differing) > _RENAMED * first:
        token = differing[0]
        one, other = (each[token].decode(errors="replace") for each in (ours, theirs))
        raise RequestError(
            f"{needs}, and {len(differing):,} of these two's ids differ: {token} is {one!r} in base, and "
            f"{other!r} in tuned. {advice}"
        )
    return ours


def _divergence(base: Floats, tuned: Floats) -> Floats:
    """[tokens], from logits [tokens, vocab]. In float32 a small one would drown in rounding."""
    kl, step = np.empty(len(base), np.float32), max(1, _LOGITS_AT_ONCE // base.shape[1])
    for start in range(0, len(base), step):
        rows = slice(start, start + step)
        p, q = _log_softmax(base[rows]), _log_softmax(tuned[rows])
        kl[rows] = np.maximum((np.exp(p) * (p - q)).sum(axis=1), 0)
    return kl


def _log_softmax(logits: Floats) -> NDArray[np.float64]:
    shifted = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
    logprobs: NDArray[np.float64] = shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    return logprobs


def _distances(base: Trace, tuned: Trace) -> NDArray[np.float64]:
    """[layers]: the sum over a text's tokens of the relative distance between the residual streams."""

    def summed(ours: Floats, theirs: Floats) -> float:
        apart, length = np.linalg.norm(theirs - ours, axis=1), np.linalg.norm(ours, axis=1)
        return float(np.divide(apart, length, out=np.zeros(len(ours)), where=apart != 0).sum())

    return np.array(list(map(summed, base.residual.values(), tuned.residual.values())))
