import pytest

import exo_jupyter as exo
from exo_jupyter.conformance.checkpoints import write_random
from tests.notebook.chat.page import Page
from tests.support.talker import write_talker


@pytest.fixture(scope="module")
def talker(tmp_path_factory):
    with exo.load(write_talker(tmp_path_factory.mktemp("chat") / "talker"), ranks=2) as model:
        yield model


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """Its probabilities depend on all that it has read, and its tokens are bytes."""
    with exo.load(write_random(tmp_path_factory.mktemp("chat") / "scored")) as model:
        yield model


@pytest.fixture
def shown():
    pages = []
    yield lambda chat: pages.append(Page(chat)) or pages[-1]
    for page in pages:
        page.chat.cancel()
        page.close()
