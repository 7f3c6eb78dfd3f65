"""What SupportsSwap promises."""

import pytest
from numpy.testing import assert_array_equal

from exo_jupyter.conformance.driver import Twin, some_heads
from exo_jupyter.conformance.models import TOKENS
from exo_jupyter.conformance.parts.part import Part, at_any_bits, needs


@needs("swap")
class Swap(Part):
    @at_any_bits
    @pytest.mark.parametrize("keeps", [[0], [70], [100, 40, 0]], ids=str)
    def test_a_swapped_sequence_goes_on_as_if_it_had_stayed(self, twin: Twin, keeps: list[int]) -> None:
        twin.extend(TOKENS[:90]).thin(range(20, 90), some_heads(70)).extend(TOKENS[90:100])
        stayed = twin.fork(100)
        twin.swap(*keeps).swap(0)
        swapped, usual = (twin.model.run(each.sequence, 100, [7, 8]) for each in (twin, stayed))
        assert_array_equal(swapped, usual)
        twin.close(swapped, twin.plain.extend([7, 8]))

    def test_swapping_releases_memory_and_a_swapped_sequence_can_be_freed(self, twin: Twin) -> None:
        twin.model.require("swap")
        others = twin.model.nbytes
        held = twin.extend(TOKENS[:70]).nbytes
        assert twin.model.nbytes >= others + held > others
        twin.model.each("swap_out", twin.sequence, 0)
        assert twin.nbytes == 0
        assert twin.model.nbytes <= others
        twin.model.each("free", twin.sequence)
        assert twin.nbytes == 0
        assert twin.model.nbytes <= others

    def test_sequences_come_back_in_any_order_while_their_forks_go_on(self, twin: Twin) -> None:
        twin.model.require("swap")
        fork = twin.extend(TOKENS[:15]).fork(15)
        away = [twin, twin.fork(9).extend(TOKENS[100:130]), twin.fork(15).extend([1])]
        for each in away:
            twin.model.each("swap_out", each.sequence, 0)
        fork.extend(TOKENS[200:230])
        twin.model.each("free", away.pop().sequence)
        for each in away:
            twin.model.each("swap_in", each.sequence)
            each.extend([2]).swap(0).extend([3])
