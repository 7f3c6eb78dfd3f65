import gc

import pytest

import exo_jupyter as exo
from tests.support.engines import needs_cpu


@pytest.fixture(
    scope="module",
    params=[
        pytest.param("mlx", marks=pytest.mark.slow),
        pytest.param("cpu mlx cpu", marks=needs_cpu),
        pytest.param("cpu", marks=[needs_cpu, pytest.mark.exhaustive]),
    ],
)
def layout(request, tiny_folder):
    with exo.load(tiny_folder, engine=request.param.split(), name="inside") as model:
        yield model


@pytest.fixture
def model(layout):
    """The tiny Llama, holding nothing."""
    gc.collect()
    layout.clear_prefixes()
    return layout
