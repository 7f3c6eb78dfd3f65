"""Slices of positions mean what they do in Python."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from exo_jupyter.config.validation import selection
from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.rank.llm.selections import Extent

ENDS = st.none() | st.integers(-15, 15) | st.sampled_from([-(2**63) + 1, 2**63 - 1])


@given(st.integers(1, 10), ENDS, ENDS, st.none() | st.integers(1, 4))
def test_a_slice_of_a_prompt_is_pythons(length, start, stop, step):
    extent, chosen = Extent(range(length)), slice(start, stop, step)
    if expected := list(range(length))[chosen]:
        assert list(extent.listed(extent.resolved(selection("positions", chosen)))) == expected
    else:
        with pytest.raises(RequestError, match="has none of them"):
            extent.resolved(selection("positions", chosen))


def test_a_slice_counts_back_from_the_end_of_the_prompt_and_goes_on_into_the_reply():
    extent = Extent(range(4, 10), reach=13)
    for chosen, expected in [
        (slice(-2, None), range(8, 13)),
        (slice(-1), range(4, 9)),
        ("reply", range(10, 13)),
    ]:
        assert extent.listed(extent.resolved(selection("positions", chosen))) == expected
    with pytest.raises(RequestError, match=r"positions 4 to 12, and slice\(2, 6\) begins before them"):
        extent.resolved(selection("positions", slice(2, 6)))
