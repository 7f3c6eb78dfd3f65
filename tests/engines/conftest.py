import pytest

from exo_jupyter.conformance.checkpoints import write_random
from exo_jupyter.conformance.plain import Plain
from tests.engines.conformance import WINDOW, Twin, pipeline
from tests.support.engines import ENGINES


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    windowed = {"sliding_window": WINDOW, "layer_types": ["full_attention", "sliding_attention"] * 2}
    return {
        kind: write_random(tmp_path_factory.mktemp(kind), context=1024, **settings)
        for kind, settings in {"full": {}, "windowed": windowed}.items()
    }


@pytest.fixture(params=ENGINES)
def engine_name(request):
    return request.param


@pytest.fixture(params=["full", "windowed"])
def attention_kind(request):
    return request.param


@pytest.fixture
def cache_bits():
    return None


@pytest.fixture
def shards(engine_name, attention_kind, folders, cache_bits):
    return pipeline(engine_name, folders[attention_kind], cache_bits)


@pytest.fixture
def twin(shards, cache_bits):
    return Twin(shards, Plain(shards.folder, cache_bits))
