"""Experiments on the inside of a model, which both the public API and `hooked.py` can carry out.

An experiment is a function from either of them to named arrays. Nothing here needs PyTorch.
"""

import json
from collections.abc import Sequence
from operator import methodcaller
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import exo_jupyter as exo
from tests.support.engines import log_softmax

TOLERANCE = 0.0005  # of an array's largest value
# A norm magnifies the rounding in a stream that was set to zero. SmolLM2 misses TOLERANCE there, with 0.0006.
ILL_CONDITIONED = {"gradient-through Ablate residual_mid": 0.001}
HEAD_SITES = ("queries", "keys", "values", "scores", "heads")
HELD, EVICTED = 7, [1, 2, 5]


class Facts(NamedTuple):
    """What the reference has found of a model. The experiments are made from this alone."""

    tokens: list[int]
    n_layers: int
    # For each site, its layers, its shape, and the size of a usual value. A site that it lacks has no layers.
    sites: dict[str, tuple[list[int], list[int], float]]


class Edit(NamedTuple):
    kind: str
    site: str
    layers: Sequence[int]
    positions: Sequence[int]
    units: Sequence[int] | None  # heads or neurons
    array: np.ndarray | list[int] | None  # a Mask's keys
    amount: float = 0.0  # a Steer's scale, or a Clamp's value


class Metric(NamedTuple):
    kind: str
    arguments: tuple = ()
    position: int = -1


def experiments(facts):
    """By name, whose first word is the subject."""
    tokens, last = facts.tokens, facts.n_layers - 1
    layers = sorted({0, 1, facts.n_layers // 2, last})
    points = [(site, n) for site, (served, *_) in facts.sites.items() for n in served if n in (-1, *layers)]
    found = {
        "sites": methodcaller("trace", tokens, points),
        "lens": methodcaller("lens", tokens, layers),
        "cache": methodcaller("cache", tokens, layers, HELD, EVICTED),
        "attribution": methodcaller("attribution", tokens, tokens[0], tokens[2], -1),
        "attribution earlier": methodcaller("attribution", tokens, tokens[5], tokens[1], 4),
        "vocabulary": methodcaller("vocabulary"),
    }
    found |= {f"weights {layer}": methodcaller("weights", layer) for layer in (1, last)}
    edits = _edits(facts, layers)
    for name, edit in edits.items():
        found[f"edit {name}"] = methodcaller("trace", tokens, [(edit.site, edit.layers[-1])], [edit])

    hidden = facts.sites["residual"][1][-1]
    metrics = [
        Metric("LogitDiff", (tokens[0], tokens[2])),
        Metric("LogProb", (tokens[6],), position=5),
        Metric("Loss"),
        Metric("Direction", (layers[-2], _noise([hidden])), position=-2),
    ]
    points = [point for point in points if point[0] != "logits"]
    found |= {f"gradient {each.kind}": methodcaller("gradients", tokens, points, each) for each in metrics}
    for name, edit in edits.items():
        found[f"gradient-through {name}"] = methodcaller("gradients", tokens, points, Metric("Loss"), [edit])
    return found


def _noise(shape):
    return np.random.RandomState(0).standard_normal(shape).astype(np.float32)  # whose stream is frozen


def _edits(facts, layers):
    """Each acts in several layers, and so on several ranks. Some heads and positions are left alone."""
    count, found = len(facts.tokens), {}
    positions = [2, 3, 6, count - 2]
    for site, (served, shape, size) in facts.sites.items():
        chosen = [layer for layer in served if layer in (-1, *layers)]
        if site == "attention" or not served:
            continue
        heads = shape[0 if site == "scores" else 1]
        units = [head for head in range(heads) if head != 1] if site in HEAD_SITES else None
        some = units or (list(range(0, shape[1], 2)) if site == "neurons" else None)
        whole, direction = _noise(shape) * np.float32(size), _noise(shape[-1:])
        one = direction * np.float32(size) if site == "scores" else whole[0]
        made = [
            Edit("Steer", site, chosen, positions, units, one, -1.5),
            Edit("Patch", site, chosen, positions, some, whole),
            Edit("Ablate", site, chosen, positions, some, None),
            Edit("Project", site, chosen, positions, units, direction),
            Edit("Clamp", site, chosen, positions, units, direction, size * shape[-1] ** 0.5),
        ]
        if site == "scores":  # which have no direction, since the masked ones are infinite
            made[3:] = [Edit("Mask", site, chosen, positions, units, [0, 3, count - 3])]
        found |= {f"{edit.kind} {site}": edit for edit in made}
    return found


class Ours:
    """Carries out the experiments through the public API."""

    def __init__(self, model):
        self.model = model

    def trace(self, tokens, points, edits=()):
        trace = self._trace(tokens, points, edits)
        return _named(trace, points) | {"logprobs": log_softmax(trace.logits)}

    def gradients(self, tokens, points, metric, edits=()):
        where = {} if metric.position == -1 else {"position": metric.position}
        trace = self._trace(
            tokens, points, edits, gradient=getattr(exo, metric.kind)(*metric.arguments, **where)
        )
        return _named(trace.gradients, points) | {"metric": trace.metric}

    def _trace(self, tokens, points, edits, **options):
        sites = sorted({site for site, _ in points} - {"logits"})
        layers = sorted({layer for _, layer in points} - {-1})
        if not layers or {"neurons", "router"} <= {*sites}:  # no layer has both
            layers = None
        return self.model.trace(tokens, capture=sites, layers=layers, edits=[*map(_public, edits)], **options)

    def weights(self, layer):
        weights = self.model.weights
        found = {name: getattr(weights, name)(layer) for name in ("query", "key", "value", "output")}
        try:
            return found | {"mlp_output": weights.mlp_output(layer)}
        except exo.RequestError:  # the reference must then lack it too
            return found

    def vocabulary(self):
        return {name: getattr(self.model.weights, name) for name in ("embedding", "unembedding")}

    def attribution(self, tokens, token, minus, position):
        parts = self.model.trace(tokens, capture=[]).attribute(token, minus=minus, position=position)
        whole = np.array([parts.embedding, parts.rest, parts.total])
        return {"heads": parts.heads, "mlps": parts.mlps, "embedding, rest and total": whole}

    def lens(self, tokens, layers):
        lens = self.model.trace(tokens, capture="residual", layers=layers).lens(top_k=3)
        return {"probs": lens.probs, "tokens": lens.tokens}

    def cache(self, tokens, layers, held, evicted):
        with self.model.prefill(tokens[:held]) as cache:
            points = [(site, layer) for site in ("keys", "values") for layer in layers]
            found = {f"{site} {layer}": getattr(cache, site)(layer).swapaxes(0, 1) for site, layer in points}
            cache.evict(evicted)
            return found | {"logprobs": log_softmax(cache.extend(tokens[held:], all_logits=True))}


def _named(captures, points):
    return {
        f"{site} {layer}": getattr(captures, site)
        if site in ("embedding", "logits")
        else getattr(captures, site)[layer]
        for site, layer in points
    }


def _public(edit):
    if edit.kind == "Mask":
        return exo.Mask(edit.layers, heads=edit.units, queries=edit.positions, keys=edit.array)
    arguments = {"Ablate": [], "Steer": [edit.array, edit.amount]}.get(edit.kind, [edit.array])
    options = {"value": edit.amount} if edit.kind == "Clamp" else {}
    if edit.units:
        options["heads" if edit.site in HEAD_SITES else "neurons"] = edit.units
    return getattr(exo, edit.kind)(
        edit.layers, *arguments, site=edit.site, positions=edit.positions, **options
    )


def error(ours, theirs):
    """As a share of the largest value. The first token's can dwarf the rest, which so count alone too."""
    ours, theirs = np.asarray(ours), np.asarray(theirs)
    if ours.shape != theirs.shape or (np.isneginf(ours) != np.isneginf(theirs)).any():
        return np.inf
    if theirs.dtype.kind == "i":
        return float((ours != theirs).any())
    ours, theirs = (np.where(np.isneginf(each), 0, each) for each in np.atleast_1d(ours, theirs))
    gap, size = np.abs(ours - theirs), np.abs(theirs)
    return float(np.max([gap[n:].max() / (size[n:].max() or 1e-9) for n in {0, len(gap) > 1}]))


def sketch(array):
    """A few sums with random signs, to which every value contributes. A short first axis stays."""
    array = np.asarray(array)
    if array.size <= 128:
        return array
    masked = np.isneginf(array)
    rows = np.where(masked, -np.abs(array[~masked]).max(), array) if masked.any() else array
    rows = rows.reshape(len(array), -1).astype(np.float32, copy=False)
    rows = rows @ np.sign(_noise([rows.shape[1], 3]))
    return rows if len(rows) <= 32 else np.sign(_noise([16, len(rows)])) @ rows


class Recorded:
    """Sketches of what PyTorch gave in some experiments. `make_references.py` writes them."""

    reduce = staticmethod(sketch)

    def __init__(self, name):
        with np.load(self.path(name)) as file:
            facts, self._shapes = json.loads(file["index"].tobytes())
            self._values = {experiment: file[experiment] for experiment in self._shapes}
        self.facts, self.names = Facts(*facts), list(self._shapes)

    def __getitem__(self, experiment):
        shapes = self._shapes[experiment]
        ends = np.cumsum([np.prod(shape, dtype=int) for shape, _ in shapes.values()])
        parts = zip(shapes.items(), np.split(self._values[experiment], ends[:-1]), strict=True)
        return {name: values.reshape(shape).astype(dtype) for (name, (shape, dtype)), values in parts}

    @staticmethod
    def path(name):
        return Path(__file__).with_name(f"{name.split('/')[-1]}-inside.npz")

    @classmethod
    def write(cls, name, reference, experiments):
        shapes, values = {}, {}
        for experiment in experiments:
            arrays = {key: sketch(array) for key, array in reference[experiment].items()}
            shapes[experiment] = {key: (array.shape, array.dtype.name) for key, array in arrays.items()}
            values[experiment] = np.concatenate([*arrays.values()], axis=None).astype(np.float32)
        index = np.frombuffer(json.dumps([reference.facts, shapes]).encode(), np.uint8)
        np.savez_compressed(cls.path(name), index=index, **values)


def named(reference, *subjects):
    return [name for name in reference.names if name.split()[0] in subjects]


def check(model, reference, names):
    """Returns the error of each array. `reference` is a `Recorded`, or a `Live` of `hooked.py`."""
    every, errors = experiments(reference.facts), {}
    assert names
    for name in names:
        ours, theirs = every[name](Ours(model)), reference[name]
        assert ours.keys() == theirs.keys(), name
        errors |= {f"{name}: {key}": error(reference.reduce(ours[key]), theirs[key]) for key in theirs}
    limits = {name: ILL_CONDITIONED.get(name.partition(":")[0], TOLERANCE) for name in errors}
    beyond = [f"{name}: {each:.1e}" for name, each in errors.items() if not each <= limits[name]]
    assert not beyond, "\n".join(beyond)
    return errors


def check_lacking_sites(model, facts):
    for site in ("residual_mid", "neurons", "router"):
        for layer in sorted({*range(facts.n_layers)} - {*facts.sites[site][0]})[:1]:
            with pytest.raises(exo.RequestError, match=site):
                model.trace(facts.tokens, capture=site, layers=layer)
