"""Our own engines go through the suite as any other does."""

import pytest

from exo_jupyter.conformance import suite_for
from exo_jupyter.plugins.registry import find_plugin


def suite(name, *peers):
    lack = find_plugin(name).lack()
    tests = suite_for(name, peers=[peer for peer in peers if not find_plugin(peer).lack()])
    return pytest.mark.skipif(bool(lack), reason=lack.reason if lack else "")(tests)


TestCpu = suite("cpu")
TestMlx = suite("mlx", "cpu")
TestTorch = pytest.mark.slow(suite("torch", "cpu", "mlx"))
TestTinygrad = pytest.mark.slow(suite("tinygrad", "cpu"))
