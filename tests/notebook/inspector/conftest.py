import gc

import pytest

from tests.notebook.inspector.page import Page, is_idle
from tests.support.processes import eventually


@pytest.fixture(autouse=True)
def _closed_pages():
    yield
    while Page.opened:
        Page.opened.pop().close()
    eventually(is_idle)
    gc.collect()
