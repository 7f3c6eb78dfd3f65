"""A tensor split between hosts."""

import signal

import pytest

import exo_jupyter as exo
from exo_jupyter.conformance import checkpoints
from exo_jupyter.conformance.plain import Plain
from tests.campaign.faults import job_processes
from tests.rank.distributed.tensor_parallel.test_faults import LONG, while_others_wait
from tests.support.caches import assert_close, ids
from tests.support.processes import SHORT_TIMEOUTS, eventually


def test_three_hosts_give_the_right_logits_and_outlast_a_rank_that_freezes_in_a_step(lab, tmp_path):
    folder = checkpoints.write_random(
        tmp_path / "odd", hidden=96, context=1024, num_attention_heads=6, num_key_value_heads=3
    )
    hosts = "localhost,me@studio,attic"
    with (
        lab.manager(SHORT_TIMEOUTS),
        exo.load(folder, strategy="tensor", hosts=hosts, ranks=3, threads=1) as model,
    ):
        assert [(rank.host, len(rank.heads)) for rank in model.ranks] == [
            (host, 2) for host in hosts.split(",")
        ]
        assert_close(model.logits(ids(900)), Plain(folder).extend(ids(900)))
        expected = model.generate(ids(20), **LONG)
        freeze = while_others_wait(signal.SIGSTOP, model.ranks[2].pid, tmp_path / "once")
        with pytest.warns(exo.RestartWarning, match="Rank 2 on attic has sent no heartbeat"):
            assert model.generate(ids(20), edits=freeze, **LONG).tokens == expected.tokens
    eventually(lambda: not job_processes(lab))
