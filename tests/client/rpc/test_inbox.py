import threading

import pytest

from exo_jupyter.client.rpc import inbox
from tests.support.processes import eventually


@pytest.mark.parametrize(("count", "puts"), [(1, [False]), (2, [False, False]), (9, [False, True])])
def test_a_caller_is_woken_by_its_count_or_by_the_end(monkeypatch, count, puts):
    monkeypatch.setattr(inbox, "_SIGNAL_SECONDS", 3600)  # polling would hide a missed wake
    box = inbox.Inbox()
    caller = threading.Thread(target=box.wait, args=(count,), daemon=True)
    caller.start()
    eventually(lambda: box._wakers)
    for last in puts:
        assert caller.is_alive()
        box.put("item", last)
    caller.join(30)
    assert not caller.is_alive()
