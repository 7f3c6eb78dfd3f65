"""The inspector on a host with no memory to spare. Any other model would count against its limit."""

import pytest

import exo_jupyter as exo
from exo_jupyter.conformance import checkpoints
from tests.notebook.inspector.page import inspect

pytestmark = pytest.mark.ranks_in_threads


@pytest.mark.slow
def test_without_memory_for_undo_it_asks_first(tmp_path):
    folder = checkpoints.write_random(tmp_path / "wide", layers=2, hidden=1024, context=4096)
    host = exo.Host("localhost", memory=exo.plan(folder, context=1024).ranks[0].memory + 100_000)
    with exo.load(folder, context=1024, hosts=[host]) as model:
        cache = model.prefill([5] * 600)
        page = inspect(cache)
        refused = page.act("evict", 7)
        assert "no copy can be kept for undo" in refused["value"]
        assert len(cache) == 600
        page.act("evict", 7, undoable=False)
        assert (len(cache), page.widget.undo["steps"]) == (599, 0)
        page.widget.close()
