"""Any history of steps and cache operations, drawn by Hypothesis, which shortens one that fails."""

from typing import ClassVar

import hypothesis
import pytest
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from exo_jupyter.conformance.driver import Pipeline, Twin, some_heads
from exo_jupyter.conformance.models import LAYERS, TOKENS, WINDOW
from exo_jupyter.conformance.parts.part import Part
from exo_jupyter.conformance.plain import Plain

# Whatever is drawn is taken modulo the choices that there are by then, so that every step stays legal when
# an earlier one is left out.
ANY = st.integers(0, 250)
COUNTS = st.sampled_from([1, 1, 2, 7, 16, 45])


class History(RuleBasedStateMachine):
    """Does only what rank 0 might ask of this engine. Each Twin checks what comes of it."""

    def __init__(self, model: Pipeline, empty: Plain, *, is_windowed: bool) -> None:
        super().__init__()
        self.model, self._is_windowed = model, is_windowed
        self._twins = [Twin(model, empty.fork()).extend(TOKENS[n : 2 * n]) for n in (3, 17)]
        self._last = self._twins[0]

    def _twin(self, which: int) -> Twin:
        self._last = self._twins[which % len(self._twins)]
        return self._last

    def _shorter(self, twin: Twin, by: int) -> int:
        length = twin.plain.length
        is_fixed = (self._is_windowed and length > WINDOW) or not self.model.can("rewind")
        return length if is_fixed else length - by % length

    @rule(which=ANY, count=COUNTS, at=ANY)
    def extend(self, which: int, count: int, at: int) -> None:
        self._twin(which).extend(TOKENS[at : at + count])

    @rule(first=ANY, counts=st.just([1] * 4) | st.lists(COUNTS, min_size=2, max_size=4))
    def batch(self, first: int, counts: list[int]) -> None:
        chosen = {self._twin(first + n): TOKENS[first + n :][:count] for n, count in enumerate(counts)}
        jobs = [(twin.sequence, twin.plain.length, tokens, None, False) for twin, tokens in chosen.items()]
        for (twin, tokens), logits in zip(chosen.items(), self.model.forward(*jobs), strict=True):
            twin.close(logits, twin.plain.extend(tokens))

    @rule(which=ANY, by=st.just(0) | ANY)
    def fork(self, which: int, by: int) -> None:
        self._twins.append((twin := self._twin(which)).fork(self._shorter(twin, by)))

    @precondition(lambda self: self.model.can("rewind"))
    @rule(which=ANY, by=ANY)
    def rewind(self, which: int, by: int) -> None:
        (twin := self._twin(which)).rewind(self._shorter(twin, by))

    @precondition(lambda self: self.model.can("reread"))
    @rule(which=ANY, more=ANY)
    def reread(self, which: int, more: int) -> None:
        (twin := self._twin(which)).reread(twin.plain.length - self._shorter(twin, more % 20) + 1)

    @rule(which=ANY)
    def free(self, which: int) -> None:
        if self._twins[2:]:
            self.model.each("free", self._twins.pop(which % len(self._twins)).sequence)
            self._twin(which)

    @precondition(lambda self: self.model.can("evict"))
    @rule(which=ANY, start=ANY, count=ANY, step=st.integers(1, 3), heads=st.none() | ANY)
    def evict(self, which: int, start: int, count: int, step: int, heads: int | None) -> None:
        length = (twin := self._twin(which)).plain.length
        positions = range(start % length, length, step)[: 1 + count]
        twin.thin(positions, None if heads is None else some_heads(len(positions), heads))

    @precondition(lambda self: self.model.can("save"))
    @rule(which=ANY, layer=st.sampled_from(LAYERS))
    def write(self, which: int, layer: int) -> None:
        self._twin(which).write(layer, which)

    @precondition(lambda self: self.model.can("save"))
    @rule(which=ANY)
    def restore(self, which: int) -> None:
        self._twins.append(self._twin(which).restored(self.model))

    @precondition(lambda self: self.model.can("swap"))
    @rule(which=ANY, keeps=st.lists(ANY, min_size=1, max_size=2))
    def swap(self, which: int, keeps: list[int]) -> None:
        length = (twin := self._twin(which)).plain.length
        twin.swap(*sorted((keep % (length + 1) for keep in keeps), reverse=True))

    @invariant()
    def rows_are_the_references(self) -> None:
        self._last.check_rows()

    def teardown(self) -> None:
        """One that an operation on another has harmed may not have run since."""
        for twin in self._twins:
            twin.extend([1]).check_rows().model.each("free", twin.sequence)


class Histories(Part):
    """A subclass can ask for more of them, or for others."""

    examples: ClassVar[int] = 3
    seed: ClassVar[int] = 0

    @pytest.mark.parametrize(
        ("attention_kind", "cache_bits"), [("full", None), ("windowed", None), ("full", 8)]
    )
    def test_any_history_equals_the_reference(
        self, shards: Pipeline, attention_kind: str, cache_bits: int | None
    ) -> None:
        empty = Plain(shards.folder, cache_bits)

        @hypothesis.seed(self.seed + len(attention_kind) + (cache_bits or 0))
        def history() -> History:
            return History(shards, empty, is_windowed=attention_kind == "windowed")

        settings = hypothesis.settings(
            max_examples=self.examples,
            stateful_step_count=20,
            database=None,
            deadline=None,
            report_multiple_bugs=False,
            suppress_health_check=list(hypothesis.HealthCheck),
        )
        run_state_machine_as_test(history, settings=settings)  # type: ignore[arg-type]
