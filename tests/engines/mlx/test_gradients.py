"""The gradient by every site that is served, against finite differences of the ordinary forward pass."""

from itertools import pairwise

import numpy as np
import pytest

from exo_jupyter.engines.base import Segment
from exo_jupyter.engines.gradient_limit import Room
from exo_jupyter.engines.mlx import blas, gradients
from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.model_spec import ENGINE_SITES
from tests.engines.mlx.architectures import config_of, random_weights, save_checkpoint, write_checkpoint
from tests.engines.mlx.pipeline import load_shard
from tests.engines.mlx.test_survey import with_own_code
from tests.engines.mlx.test_sweep import every_architecture, shape_of

TOKENS = [3, 14, 15, 9, 26, 5, 35, 8, 36]
ROWS = [2, 8]
WEIGHTS = np.random.default_rng(0).standard_normal(
    (len(ROWS), 64), np.float32
)  # of the logits, in the metric
REFUSED = {"deepseek_v41", "iquestloopcoder", "nanbeige+looped"}  # docs/gradients.md has the same list


class Gatherer:
    """A gradient probe."""

    def __init__(self, points):
        self.points, self.values, self.gradients = frozenset(points), {}, {}

    def visit(self, site, layer, values):
        self.values[site, layer] = values

    def backward(self, site, layer, gradient):
        self.gradients[site, layer] = gradient
        return WEIGHTS if site == "logits" else None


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
    def __init__(self, folder, edges, **options):
        self.engines = {range(*ends): load_shard(folder, range(*ends), **options) for ends in pairwise(edges)}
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
        return ((ahead - behind) * WEIGHTS).sum() / (2 * step)


def check_gradients(model, layers=(0, 1)):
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
            is_live = values != 0 if site == "router" else np.isfinite(values)
            direction = noise.standard_normal(values.shape, np.float32) * np.isfinite(values)
            scale = 1.0 if site == "scores" else float(np.sqrt(np.mean(values[is_live] ** 2)))
            expected, allowed = (gradient * direction).sum(), 0.01 * np.linalg.norm(gradient) + 2e-4 / scale
            # A long step may change which experts or keys are chosen, and a short one drowns in rounding.
            slopes = (
                model.slope((site, layer), direction, step * scale) for step in (1e-2, 2e-3, 4e-4, 1e-4)
            )
            assert any(abs(slope - expected) < allowed for slope in slopes), (site, layer)


@every_architecture({"gemma2", "gpt_oss", "lfm2"})
def test_every_gradient_is_the_slope_of_the_forward_pass(name, tmp_path):
    n_layers, cuts = shape_of(name)
    # Noise in a constant would put a jump into apertus's activation.
    weights = random_weights(config := config_of(name))
    weights |= {key: 0 * each for key, each in weights.items() if key.endswith("act_fn.eps")}
    model = Shards(save_checkpoint(tmp_path, config, weights), [0, *cuts[1:2], n_layers])
    if name in REFUSED:
        with pytest.raises(RequestError, match="This model has no gradients: its layers"):
            model.gathered()
    else:
        check_gradients(model)


@pytest.mark.parametrize("is_large", [True, pytest.param(False, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize(("name", "bits"), [("llama+tied", None), ("mixtral", 4), ("mixtral", None)])
def test_gradients_pass_matrices_of_any_size_and_kind(name, bits, is_large, tmp_path, monkeypatch):
    if is_large:
        monkeypatch.setattr(blas, "_SMALLEST", 1)
        monkeypatch.setattr(blas, "_BLOCK", 1500)
    folder = write_checkpoint(name, tmp_path, hidden_size=64, num_hidden_layers=2)
    check_gradients(Shards(folder, [0, 2], bits=bits), layers=[0])


def test_the_limit_counts_every_expert_where_the_router_is_probed(tmp_path, monkeypatch):
    monkeypatch.setattr(gradients, "_room", lambda: Room(20_000_000, is_cpu=True))
    engine = load_shard(write_checkpoint("mixtral", tmp_path, num_experts=64, num_local_experts=64), range(4))
    engine.check_gradient(60)
    with pytest.raises(RequestError, match="or leave out the router"):
        engine.check_gradient(60, routed=True)


def test_what_could_cut_a_gradient_is_refused(tmp_path):
    folder = write_checkpoint("llama", tmp_path)
    with pytest.raises(RequestError, match="cache_bits"):
        load_shard(folder, range(4), cache_bits=8).check_gradient(5)
    with pytest.raises(RequestError, match=r"The prompt has 9,000 tokens, and a gradient can take \d"):
        load_shard(folder, range(4)).check_gradient(9000)
    with pytest.raises(RequestError, match="own code"):
        load_shard(with_own_code(tmp_path / "own"), range(4), trust_remote_code=True).check_gradient(5)
