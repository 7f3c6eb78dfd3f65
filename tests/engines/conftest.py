import pytest

from exo_jupyter.conformance.models import KINDS, model_folder
from tests.support.engines import ENGINES


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    return {kind: model_folder(tmp_path_factory.getbasetemp() / "conformance", kind) for kind in KINDS}


@pytest.fixture(params=ENGINES)
def engine_name(request):
    return request.param
