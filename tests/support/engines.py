"""The engines that this platform has, and stock mlx-lm as the reference for both."""

import importlib.util
import os

import numpy as np
import pytest
from msgspec.structs import replace

from exo_jupyter.plugins.registry import find_plugin
from exo_jupyter.protocol.errors import LoadError
from exo_jupyter.protocol.model_spec import Survey
from exo_jupyter.protocol.surveys import Surveyed

HAS_CPU = importlib.util.find_spec("numba") is not None
needs_cpu = pytest.mark.skipif(not HAS_CPU, reason="the cpu engine is installed on Linux only")
ENGINES = ["mlx", pytest.param("cpu", marks=needs_cpu)]


def needs(*engines):
    """A mark that skips a test unless all these engines can run here. In CI it runs anyway, and so fails."""
    lacks = [f"{name}: {lack.reason}" for name in engines if (lack := find_plugin(name).lack())]
    return pytest.mark.skipif(bool(lacks) and not os.environ.get("CI"), reason="; ".join(lacks))


def surveyed(folder, dtype="auto", *, engines=("cpu", "mlx"), every=False, headers=None, **options):
    """What the survey finds if it asks `engines` until one accepts, or else `every` one of them."""
    from exo_jupyter.engines.survey import survey

    orders = tuple((name,) for name in engines) if every else (tuple(engines),)
    found = survey(Survey(str(folder), headers and str(headers), dtype, orders=orders, **options))
    if not found.accepted:
        raise LoadError(found.declined[engines[-1]])
    each = {name: facts.engines[name] for name, facts in found.accepted.items()}
    return replace(found.facts(list(each)[-1:]), engines=each)


def as_surveyed(facts):
    """As if each of the engines of `facts` had been asked."""
    accepted = [name for name in facts.engines if name not in facts.declined]
    return Surveyed(
        {name: replace(facts, engines={name: facts.engines[name]}) for name in accepted}, facts.declined
    )


def stock_logits(folder, tokens):
    """[tokens, vocab] from unsplit mlx-lm, in one pass."""
    import mlx.core as mx
    from mlx_lm.utils import load_model

    model, _ = load_model(folder)
    return np.array(model(mx.array([list(tokens)]))[0].astype(mx.float32))


def log_softmax(logits):
    logits = np.asarray(logits, np.float64)
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)
