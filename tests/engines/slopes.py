"""Takes the gradient by every site that some shards serve, and checks it against finite differences."""

from itertools import pairwise

import numpy as np

from exo_jupyter.engines.base import Segment
from exo_jupyter.protocol.model_spec import ENGINE_SITES

TOKENS = [3, 14, 15, 9, 26, 5, 35, 8, 36]
ROWS = [2, 8]


def weights_of(logits):
    """The metric is the sum of the logits of ROWS, each times its weight."""
    return np.random.default_rng(0).standard_normal(tuple(logits.shape), np.float32)


class Gatherer:
    """A gradient probe."""

    def __init__(self, points):
        self.points, self.values, self.gradients = frozenset(points), {}, {}

    def visit(self, site, layer, values):
        self.values[site, layer] = values

    def backward(self, site, layer, gradient):
        self.gradients[site, layer] = gradient
        return weights_of(gradient) if site == "logits" else None


class Nudge:
    """A probe that adds to one site."""

    queries = range(len(TOKENS))

    def __init__(self, point, change):
        self.points, self._change = frozenset([point]), change

    def visit(self, site, layer, values):
        return values + self._change

    def score(self, layer, scores, positions):
        return scores + self._change.swapaxes(0, 1)


class Shards:
    def __init__(self, engines, edges):
        self.engines = {range(*ends): each for ends, each in zip(pairwise(edges), engines, strict=True)}
        self.depth = edges[-1]

    def owner(self, layer):
        return next(engine for layers, engine in self.engines.items() if layer in layers)

    def served(self):
        points = [(site, layer) for layer in range(self.depth) for site in ENGINE_SITES[layer > 0 :]]
        return [(site, n) for site, n in points if site not in self.owner(n).describe(n).unserved]

    def run(self, start, stop, rows=(), nudge=None, **options):
        result = None
        for layers, engine in self.engines.items():
            probe = nudge if nudge and min(nudge.points)[1] in layers else None
            (result,) = engine.forward(
                [Segment(0, start, TOKENS[start:stop], rows, result, probe, **options)]
            )
            assert not isinstance(result, Exception), result
        return result

    def gathered(self):
        for engine in self.engines.values():
            engine.check_gradient(len(TOKENS))
        for start, stop in pairwise([0, 5, 6, len(TOKENS)]):
            self.run(start, stop, for_gradient=True)
        probe = Gatherer(self.served())
        layer, gradients = self.owner(self.depth - 1).backward_head(0, ROWS, probe)
        while layer:
            layer, gradients = self.owner(layer - 1).backward(0, layer - 1, probe, gradients)
        return probe

    def slope(self, point, direction, step):
        ahead, behind = (
            np.array(self.run(0, len(TOKENS), ROWS, Nudge(point, sign * step * direction)), np.float64)
            for sign in (1, -1)
        )
        return ((ahead - behind) * weights_of(ahead)).sum() / (2 * step)


def check_gradients(model, layers=(0, 1)):
    """Returns the probe that has gathered them."""
    probe, noise = model.gathered(), np.random.default_rng(1)
    assert probe.gradients.keys() == {*model.served(), ("logits", model.depth - 1)}
    for (site, layer), gradient in probe.gradients.items():
        values = probe.values[site, layer]
        assert gradient.shape == values.shape
        assert np.isfinite(gradient).all(), (site, layer)
        if site == "attention":  # it cannot be edited, but the softmax ties it to the scores
            of_scores = values * (gradient - (values * gradient).sum(axis=-1, keepdims=True))
            np.testing.assert_allclose(
                probe.gradients["scores", layer], of_scores, atol=1e-5 * abs(gradient).max()
            )
        elif site != "logits" and layer in layers:
            assert is_slope(model, probe, (site, layer), noise), (site, layer)
    return probe


def is_slope(model, probe, point, noise):
    """Whether a gradient that `probe` has gathered gives the slope in a random direction."""
    site, values, gradient = point[0], probe.values[point], probe.gradients[point]
    is_live = values != 0 if site == "router" else np.isfinite(values)
    direction = noise.standard_normal(values.shape, np.float32) * np.isfinite(values)
    scale = 1.0 if site == "scores" else float(np.sqrt(np.mean(values[is_live] ** 2)))
    expected, allowed = (gradient * direction).sum(), 0.01 * np.linalg.norm(gradient) + 2e-4 / scale
    # A long step may change which experts or keys are chosen, and a short one drowns in rounding.
    slopes = (model.slope(point, direction, step * scale) for step in (1e-2, 2e-3, 4e-4, 1e-4))
    return any(abs(slope - expected) < allowed for slope in slopes)
