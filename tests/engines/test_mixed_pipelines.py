"""Pipelines whose ranks run different engines: their results, their losses, and the caches that they save."""

from contextlib import ExitStack
from itertools import permutations

import numpy as np
import pytest

import exo_jupyter as exo
from exo_jupyter.conformance import checkpoints
from exo_jupyter.conformance.plain import Plain
from tests.support.caches import GREEDY, WINDOWED, assert_close, greedy, ids
from tests.support.engines import needs
from tests.support.losses import kill_rank
from tests.test_accuracy import PROMPTS, SMOL, TOLERANCE, reference_for

slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive
LAYERS = {"tinygrad": 3, "torch": 11, "mlx": 3, "cpu": 13}  # of SmolLM2's 30, few for the slow engines
WITH_CACHE_ACCESS = ("cpu", "mlx", "torch", "torch cpu mlx", "mlx torch")


@needs(*LAYERS)
@pytest.mark.filterwarnings("ignore:.*this request will carry on")
@pytest.mark.parametrize(
    ("order", "victim"),
    [
        pytest.param("tinygrad torch mlx cpu", "torch", marks=slow),
        pytest.param("cpu mlx torch tinygrad", "tinygrad", marks=exhaustive),
        pytest.param("mlx tinygrad cpu torch", "mlx", marks=exhaustive),
        pytest.param("torch cpu tinygrad mlx", "cpu", marks=exhaustive),
    ],
)
def test_four_engines_give_transformers_greedy_tokens_also_after_one_is_killed(order, victim):
    """These orders have each engine at each place, and each handing over to each other."""
    reference, engines = reference_for(SMOL), order.split()
    options = {"temperature": 0, "max_tokens": len(reference["greedy"])}

    def check(reply):
        assert [rank.engine for rank in model.ranks] == engines
        assert reply.tokens == reference["greedy"].tolist()
        np.testing.assert_allclose(reply.logprobs, reference["greedy_logprobs"], **TOLERANCE)

    with exo.load(SMOL, engine=engines, split=[LAYERS[name] for name in engines], dtype="float32") as model:
        stream = model.stream(PROMPTS[SMOL], **options)
        next(iter(stream))
        kill_rank(model, engines.index(victim))
        check(stream.result())
        check(model.generate(PROMPTS[SMOL], reuse=False, **options))  # all on the new ranks, and undisturbed


@pytest.fixture(
    scope="module", params=[pytest.param(False, marks=slow), pytest.param(True, marks=exhaustive)]
)
def layouts(request, tmp_path_factory):
    """One model's folder, perhaps with windows, and that model loaded in each layout."""
    settings = WINDOWED | {"model_type": "mistral", "head_dim": 16} if request.param else {}
    folder = checkpoints.write_random(tmp_path_factory.mktemp("tiny"), **settings)
    with ExitStack() as stack:
        models = {
            layout: stack.enter_context(exo.load(folder, engine=layout.split(), name=f"layout-{number}"))
            for number, layout in enumerate(WITH_CACHE_ACCESS)
        }
        yield folder, models


@needs("cpu", "mlx", "torch")
@pytest.mark.ranks_in_threads
@pytest.mark.parametrize(("source", "target"), list(permutations(WITH_CACHE_ACCESS, 2)))
def test_a_cache_saved_on_one_layout_goes_on_in_another(layouts, tmp_path, source, target):
    (folder, models), path = layouts, tmp_path / "cache.safetensors"
    plain = Plain(folder)
    with models[source].prefill(ids(24)) as cache:
        plain.extend(ids(24))
        for each in (cache, plain):
            each.evict([2, 20])
            each.evict([5, 18], layers=[1, 2], heads=[1])
            each.extend([5, 6])
        cache.save(path)
    with models[target].restore(path) as cache:
        assert (cache.tokens, cache.positions) == (plain.tokens, plain.positions)
        assert_close(cache.extend(ids(5, 1), all_logits=True), logits := plain.extend(ids(5, 1)))
        assert cache.generate(max_tokens=3, **GREEDY).tokens == greedy(plain, 3, logits[-1])
