"""What must hold of the sites of any model, and in which ways a model may differ from the plain decoder."""

from bisect import bisect
from collections import defaultdict
from itertools import pairwise

import numpy as np
import pytest

from exo_jupyter.engines.base import Segment, Shard
from exo_jupyter.engines.checkpoint.folder import Checkpoint
from exo_jupyter.engines.registry import engine_survey, make_engine
from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.model_spec import ENGINE_SITES, PAIR_SITES, Survey
from tests.engines.mlx.test_caches import TOKENS
from tests.engines.mlx.test_probes import Recorder, run_with, served

SPANS = list(pairwise([0, 11, 12, 13, 16]))  # a chunk that is longer than a window, two tokens, and a chunk
_UPSTREAM = {"embedding", "queries", "keys", "values", "scores", "heads"}  # of the attention's output


class Model:
    """A checkpoint on one engine, cut in the middle if it can be."""

    def __init__(self, folder, engine="torch", dtype="float32", edges=(), cache_bits=None):
        checkpoint, self.folder, self.edges = Checkpoint(folder), folder, edges
        if not edges:
            structure, _ = engine_survey(engine)(checkpoint, Survey(str(folder), dtype=dtype))
            self.edges = [0, *structure.cuts[len(structure.cuts) // 2 :][:1], structure.n_layers]
        self._parts = [range(*ends) for ends in pairwise(self.edges)]
        self.engines = [
            make_engine(engine, checkpoint, Shard(each, dtype, cache_bits=cache_bits), lambda *_: None)
            for each in self._parts
        ]
        self.facts = [self.owner(layer).describe(layer) for layer in range(self.edges[-1])]

    def owner(self, layer):
        return self.engines[bisect(self.edges, layer) - 1]

    def run(self, start, tokens, *, probe=None, sequence=0):
        result = None
        for layers, engine in zip(self._parts, self.engines, strict=True):
            share = probe and probe.within(layers)
            (result,) = engine.forward([Segment(sequence, start, tokens, range(len(tokens)), result, share)])
            if isinstance(result, Exception):
                raise result
        return self.engines[-1].fetch(result)

    def traced(self, points):
        """For each of the spans, its logits and a probe that has seen `points`."""
        probes = [Recorder(points, range(stop - start)) for start, stop in SPANS]
        return [
            (self.run(a, TOKENS[a:b], probe=each), each) for (a, b), each in zip(SPANS, probes, strict=True)
        ]


def near(ours, theirs, tolerance=1e-4):
    """Within a share of the largest value, and masked in the same places."""
    shown = np.isfinite(theirs)
    if ours.shape != theirs.shape or not np.array_equal(ours[~shown], theirs[~shown]):
        return False
    return np.abs(ours[shown] - theirs[shown]).max() <= tolerance * np.abs(theirs[shown]).max()


def lacking(model):
    """The sites that no layer serves, beyond the router of a dense model and the neurons of a mixture."""
    sites = set(ENGINE_SITES) - {site for site, _ in served(model)}
    return sites - {"router", "neurons"} if {"router", "neurons"} - sites else sites


def peculiarities(model):
    """Asserts what holds for every model. Returns the names of the other identities that this one breaks."""
    points, found = served(model), set()
    rows = defaultdict(list)  # the keys and values of all tokens so far
    for (start, stop), (logits, probe) in zip(SPANS, model.traced(points), strict=True):
        np.testing.assert_array_equal(logits, model.run(start, TOKENS[start:stop], sequence=1))
        assert probe.seen.keys() == set(points)
        for (site, layer), values in probe.seen.items():
            assert site in PAIR_SITES or values.shape == (stop - start, *model.facts[layer].shape(site))
            rows[site, layer] += list(values) if site in ("keys", "values") else []
        for layer in probe.positions:
            found.update(_in_attention(probe, layer, rows, start))
        found.update(_in_sums(model, probe.seen))
        _check_lens(model, probe.seen, logits)
    found.update(_in_edits(model, points) if points else (), _in_router(model, points))
    return found


def _in_attention(probe, layer, rows, start):
    seen, positions = probe.seen, probe.positions[layer]
    scores, weights = seen["scores", layer], seen["attention", layer]
    heads, tokens, _ = weights.shape
    assert (np.diff(positions) > 0).all()
    assert positions[-1] == start + tokens - 1
    assert np.isneginf(scores[:, np.arange(start, start + tokens)[:, None] < positions]).all()
    assert not weights[np.isneginf(scores)].any()
    powers, share = np.exp(scores - scores.max(axis=-1, keepdims=True)), weights.sum(axis=-1, keepdims=True)
    assert near(powers / powers.sum(axis=-1, keepdims=True) * share, weights)
    if not np.allclose(share, 1, atol=1e-4):
        yield "sinks"

    def by_head(site):
        held = np.array(rows[site, layer])[positions]
        return held.repeat(heads // held.shape[1], axis=1)

    if rows["values", layer] and not near(
        np.einsum("hqk,khd->qhd", weights, by_head("values")), seen["heads", layer]
    ):
        yield "gated heads"
    if rows["keys", layer] and ("queries", layer) in seen:
        shown = np.isfinite(scores)
        products = np.einsum("qhd,khd->hqk", seen["queries", layer], by_head("keys"))[shown]
        scale = products @ scores[shown] / (products @ products)
        if not near(scale * products, scores[shown]):
            yield "capped or biased scores"
        elif np.isclose(scale, 1):
            yield "unscaled scores"


def _in_sums(model, seen):
    for layer in range(len(model.facts)):
        before = seen.get(("residual", layer - 1) if layer else ("embedding", 0))
        outputs = [seen[site, layer] for site in ("attention_output", "mlp_output") if (site, layer) in seen]
        if before is None or not outputs:
            continue
        if ("residual", layer) in seen and not near(before + sum(outputs), seen["residual", layer]):
            yield "more than a sum"
        if ("residual_mid", layer) in seen and not near(before + outputs[0], seen["residual_mid", layer]):
            yield "more than attention before the middle"


def _check_lens(model, seen, logits):
    if (residuals := seen.get(("residual", len(model.facts) - 1))) is None:
        with pytest.raises(RequestError, match="no logit lens"):
            model.engines[-1].unembed(np.zeros((1, model.facts[-1].hidden), np.float32))
    else:
        assert near(model.engines[-1].unembed(residuals[::-1]), logits[::-1])


def _in_edits(model, points):
    """An edit acts on what follows its site, and on nothing else."""
    logits, plain = run_with(model, points[0], None, *points)
    same = Recorder(points, range(3), lambda point, _: plain[point])
    assert near(model.run(0, TOKENS[:3], probe=same), logits, 1e-5)
    for site, layer in {
        site: (site, layer) for site, layer in reversed(points) if site != "attention"
    }.values():
        values, output = plain[site, layer], {("attention_output", layer)} & set(points)
        edited, seen = run_with(model, (site, layer), np.where(np.isinf(values), 0, -values), *output)
        assert not near(edited, logits, 1e-5), site
        for each in output:
            assert np.array_equal(seen[each], plain[each]) == (site not in _UPSTREAM), site
    for site, layer in points:
        if site == "residual_mid" and model.facts[layer].heads:  # all that follows goes by it alone
            _, seen = run_with(model, (site, layer), plain[site, layer][::-1], ("mlp_output", layer))
            if not near(seen["mlp_output", layer], plain["mlp_output", layer][::-1]):
                yield "MLP reads more than the middle"


def _in_router(model, points):
    """The mixture is linear in the weights, also in those of experts that were not chosen."""
    for point in [point for point in points if point[0] == "router"][:1]:
        output, router = ("mlp_output", point[1]), run_with(model, point, None)[1][point]
        others = np.where(router == 0, np.float32([[0.5], [0], [-2]]), 0)
        none, chosen, unchosen, every = (
            run_with(model, point, weights, output)[1][output]
            for weights in (0 * router, router, others, router + others)
        )
        assert (unchosen != none)[::2].any(axis=1).all()
        if (unchosen != none)[1].any():
            yield "MLP reads more than the middle"
        if not near(chosen + unchosen, every + none):
            yield "normed mixture"


def unlike_transformers(model, candidates, tokens):
    """The sites that are none of the arrays that hooks have caught there, as `reference.sites` has them."""
    probe = Recorder([point for point in served(model) if point[0] in candidates], range(len(tokens)))
    model.run(0, tokens, probe=probe)
    return {
        f"{site} unlike transformers'"
        for (site, _), values in probe.seen.items()
        if not any(near(values, each) for each in candidates[site])
    }


def unlike_mlx(model, other):
    """The sites whose captures differ where both engines serve them, and those that only `other` serves."""
    points = sorted({*served(model)} & {*served(other)})
    found = {f"{site} only on mlx" for site, _ in {*served(other)} - {*points}}
    for (_, ours), (_, theirs) in zip(model.traced(points), other.traced(points), strict=True):
        found |= {
            f"{each[0]} unlike mlx's"
            for each in points
            if not near(_by_position(ours, each), _by_position(theirs, each))
        }
    return found


def _by_position(probe, point):
    """An engine may leave out keys that no query sees."""
    (site, layer), values = point, probe.seen[point]
    if site not in PAIR_SITES or layer not in probe.positions:
        return values
    whole = np.full((*values.shape[:2], SPANS[-1][1]), -np.inf if site == "scores" else 0, np.float32)
    whole[..., probe.positions[layer]] = values
    return whole
