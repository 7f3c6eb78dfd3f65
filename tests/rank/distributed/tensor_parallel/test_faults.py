"""A tensor split's ranks wait for each other in every layer. Each such wait must end."""

import os
import signal

import pytest

import exo_jupyter as exo
from tests.support import faulty
from tests.support.caches import ids
from tests.support.processes import descendants, eventually

LONG = {"max_tokens": 60, "ignore_eos": True, "temperature": 1.0, "seed": 5}


def while_others_wait(signal_number, pid, once):
    """Hooks run on rank 0 in mid-layer, so the others are then inside a collective."""

    def hook(x, positions):
        if positions[-1] == 40 and not once.exists():
            once.touch()
            os.kill(pid, signal_number)
        return x

    return [exo.Hook(1, hook, site="heads")]


@pytest.mark.slow
@pytest.mark.parametrize("transport", ["mpi", pytest.param("encrypted", marks=pytest.mark.exhaustive)])
def test_a_reply_carries_on_after_a_rank_is_killed_in_a_step(tiny_folder, tmp_path, transport):
    with exo.load(tiny_folder, strategy="tensor", ranks=2, transport=transport) as model:
        expected, cache = model.generate(ids(20), **LONG), model.prefill(ids(9))
        keys, pids = cache.keys(2), [rank.pid for rank in model.ranks]
        edits = while_others_wait(signal.SIGKILL, pids[1], tmp_path / "once")
        with pytest.warns(exo.RestartWarning, match="Rank 1 on localhost was killed"):
            assert model.generate(ids(20), edits=edits, **LONG).tokens == expected.tokens
        assert (cache.keys(2) == keys).all()
        eventually(lambda: not {*pids} & {process.pid for process in descendants()})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("token", "what"), [(faulty.HANGS, "stalled"), (faulty.RAISES, "crashed:(?s:.*)ZeroDivisionError")]
)
def test_the_rank_that_is_in_trouble_is_named_and_not_one_that_waits_for_it(tmp_path, token, what):
    folder = faulty.write_faulty(tmp_path / "faulty")
    code = (folder / "faulty.py").read_text()
    only_there = "if inputs.size > 1 and __import__('os').getenv('EXO_JUPYTER_RANK') == '1'"
    (folder / "faulty.py").write_text(code.replace("if inputs.size > 1", only_there))
    options = {"strategy": "tensor", "ranks": 2, "restarts": 0, "step_timeout": 3, "trust_remote_code": True}
    with (
        exo.load(folder, transport="encrypted", **options) as model,
        pytest.raises(exo.RankError, match=f"Rank 1 on localhost {what}"),
    ):
        model.generate([1, token])
