"""transformers is imported afresh only where that brings PyTorch's models."""

import sys

import pytest

from exo_jupyter.engines.torchless import import_transformers


def test_asking_for_a_pytorch_that_is_missing_leaves_transformers_as_it_was(monkeypatch):
    import_transformers()
    before = sys.modules["transformers"]
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ImportError):
        import_transformers(with_torch=True)
    assert sys.modules["transformers"] is before
