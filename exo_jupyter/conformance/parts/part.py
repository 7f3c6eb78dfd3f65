"""What the parts share: the engine's name, fixtures, and marks."""

from collections.abc import Callable
from pathlib import Path
from typing import ClassVar, Literal, TypeVar

import pytest

from exo_jupyter.conformance.driver import Pipeline, Twin, pipeline
from exo_jupyter.conformance.models import model_folder
from exo_jupyter.conformance.plain import Plain
from exo_jupyter.plugins.declaration import CapabilityName
from exo_jupyter.plugins.registry import declaration_of

Tested = TypeVar("Tested")

only_full = pytest.mark.parametrize("attention_kind", ["full"])
at_fewer_bits = pytest.mark.parametrize("cache_bits", [16, 8])
at_any_bits = pytest.mark.parametrize("cache_bits", [None, 16, 8])


def needs(*capabilities: CapabilityName | Literal["quantises"]) -> Callable[[Tested], Tested]:
    """Leaves a part, or one of its tests, out of the suite of an engine that does not declare them all."""

    def mark(tested: Tested) -> Tested:
        tested.needs = capabilities  # type: ignore[attr-defined]
        return tested

    return mark


class Part:
    """Tests of one side of the interface. One that takes `other` runs for the engine and for each peer."""

    engine: ClassVar[str]
    peers: ClassVar[tuple[str, ...]]
    needs: ClassVar[tuple[CapabilityName, ...]] = ()

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if "other" in metafunc.fixturenames:
            able = [peer for peer in self.peers if {*self.needs} <= {*declaration_of(peer).capabilities}]
            metafunc.parametrize("other", [self.engine, *able])

    @pytest.fixture
    def scratch(self, tmp_path_factory: pytest.TempPathFactory) -> Path:
        """Where the checkpoints lie that tests share."""
        return tmp_path_factory.getbasetemp() / "conformance"

    @pytest.fixture(params=["full", "windowed"])
    def attention_kind(self, request: pytest.FixtureRequest) -> str:
        return request.param

    @pytest.fixture
    def cache_bits(self) -> int | None:
        return None

    @pytest.fixture
    def shards(self, attention_kind: str, cache_bits: int | None, scratch: Path) -> Pipeline:
        return pipeline(self.engine, model_folder(scratch, attention_kind), cache_bits)

    @pytest.fixture
    def twin(self, shards: Pipeline, cache_bits: int | None) -> Twin:
        return Twin(shards, Plain(shards.folder, cache_bits))
