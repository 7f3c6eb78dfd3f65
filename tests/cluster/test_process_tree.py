import asyncio
import sys
from types import SimpleNamespace

import pytest

from exo_jupyter.cluster.model_log import ModelLog
from exo_jupyter.cluster.ranks.launchers import MpiLauncher
from exo_jupyter.protocol.plans import PlannedRankInfo
from exo_jupyter.protocol.transports import TransportPlan


@pytest.mark.parametrize(
    ("said", "blamed"), [("prterun has exited due to process rank 0 with PID 7", 1), ("no reason", None)]
)
def test_a_rank_that_only_met_the_loss_of_its_neighbour_is_not_blamed(tmp_path, monkeypatch, said, blamed):
    mpirun = tmp_path / "mpirun"
    mpirun.write_text(f"#!/bin/sh\necho {said}; exit 14\n")
    mpirun.chmod(0o755)
    monkeypatch.setenv("EXO_JUPYTER_MPIRUN", str(mpirun))
    ranks = [
        PlannedRankInfo(
            rank=rank,
            host="localhost",
            start=rank,
            stop=rank + 1,
            engine="cpu",
            threads=1,
            weight_bytes=0,
            cache_bytes=0,
            memory=0,
        )
        for rank in range(2)
    ]
    here = SimpleNamespace(report=SimpleNamespace(python=sys.executable))

    async def verdict():
        pool = SimpleNamespace(members={"localhost": here})
        launcher = MpiLauncher(ranks, TransportPlan("mpi"), pool, None, ModelLog())
        try:
            launcher.start(b"")
            assert await launcher.end_within(60)
            return await launcher.postmortem(first_lost=1)
        finally:
            await launcher.stop(gently=False)

    assert asyncio.run(verdict()).rank == blamed
