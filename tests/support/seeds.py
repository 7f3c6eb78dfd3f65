"""A plugin with which `--hypothesis-seed` decides all that the tests of this process leave to chance.

A test that fails on one draw in thousands then fails always or never, and another seed tries other draws.
"""

import random
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers
from hypothesis.internal.constants_ast import Constants

from exo_jupyter.client.interventions import edit_specs
from exo_jupyter.config import validation

settings.register_profile(
    "seeded", derandomize=False, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")

_default_seeds = random.Random(0)  # of requests and edits that name none


@pytest.fixture(scope="session", autouse=True)
def _no_other_source_of_chance():
    with pytest.MonkeyPatch.context() as patch:
        # Hypothesis also draws constants from whatever source is imported, which earlier tests decide.
        patch.setattr(providers, "_get_local_constants", Constants)
        for module in (validation, edit_specs):
            patch.setattr(module, "secrets", SimpleNamespace(randbits=_default_seeds.getrandbits))
        yield


@pytest.hookimpl(tryfirst=True)
def pytest_fixture_setup(fixturedef, request):
    """By its own name, since any test may be the first to need a shared one."""
    _reseed(request.config, fixturedef.argname)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call(item):
    _reseed(item.config, item.name)


def _reseed(config, name):
    _default_seeds.seed(f"{config.getoption('hypothesis_seed')} {name}")
