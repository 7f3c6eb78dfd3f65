"""Chooses the tests that apply to an engine."""

from collections.abc import Sequence
from inspect import getmembers

from exo_jupyter.conformance.parts.adapters import Adapters
from exo_jupyter.conformance.parts.cache_access import CacheAccess
from exo_jupyter.conformance.parts.core import Core
from exo_jupyter.conformance.parts.gradients import Gradients
from exo_jupyter.conformance.parts.histories import Histories
from exo_jupyter.conformance.parts.probes import Probes
from exo_jupyter.conformance.parts.survey import Survey
from exo_jupyter.conformance.parts.swap import Swap
from exo_jupyter.conformance.parts.tensor_parallel import TensorParallel
from exo_jupyter.conformance.parts.weights import Weights
from exo_jupyter.plugins.registry import declaration_of

PARTS = (Survey, Core, CacheAccess, Swap, Probes, Weights, Gradients, Adapters, TensorParallel, Histories)


def assemble(engine: str, peers: Sequence[str]) -> type:
    declaration = declaration_of(engine)
    declared = {*declaration.capabilities, *["quantises"] * declaration.quantises}

    def applies(part_or_test: object) -> bool:
        return declared.issuperset(getattr(part_or_test, "needs", ()))

    parts = {}
    for part in filter(applies, PARTS):
        left_out = {name: None for name, member in getmembers(part) if not applies(member)}
        name = f"Test{part.__name__}"
        parts[name] = type(name, (part,), left_out | {"engine": engine, "peers": tuple(peers)})
    return type("Conformance", (), parts)
