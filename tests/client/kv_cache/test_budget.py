import pytest

import exo_jupyter as exo
from tests.support import checkpoints
from tests.support.caches import GREEDY, ids

pytestmark = pytest.mark.ranks_in_threads


def test_caches_keep_within_the_memory_budget(tmp_path):
    folder = checkpoints.write_random(tmp_path / "wide", layers=2, hidden=1024, context=4096)
    plan = exo.plan(folder, context=1024)
    host = exo.Host("localhost", memory=plan.ranks[0].memory + 100_000)
    with exo.load(folder, context=1024, hosts=[host]) as model:
        for seed in range(8):
            model.generate(ids(20, seed), max_tokens=1)
        assert [each.tokens for each in model.caches()] == [ids(20, 6), ids(20, 7)]

        held = [model.prefill(ids(20, seed)) for seed in range(2)]
        reply = model.generate(ids(200), **GREEDY)
        assert (reply.finish_reason, len(reply.tokens)) == ("length", 312)  # as far as memory goes
        with pytest.raises(exo.RequestError, match=r"cache of 600 tokens.* room for 512\. Free or compress"):
            model.prefill(ids(600))
        held.clear()
        assert len(model.prefill(ids(600))) == 600
