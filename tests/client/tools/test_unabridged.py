"""Large values reach a model whole, or not at all."""

import re

import mlx.core as mx
import numpy as np
import pandas as pd
import pytest

from exo_jupyter.client.tools.calls import ToolCall
from exo_jupyter.client.tools.execute import result_of
from exo_jupyter.commands.flags import UsageError
from exo_jupyter.notebook.variables import inserted

NUMBERS = np.arange(100_000, 103_000)
TABLE = pd.DataFrame(NUMBERS.reshape(100, 30))


def numbers_in(text):
    return sorted(map(int, re.findall(r"\b\d{6}\b", text)))


@pytest.mark.parametrize(
    "value",
    [
        TABLE,
        pd.Series(NUMBERS),
        pd.Index(NUMBERS.tolist()),
        pd.Categorical(NUMBERS),
        pd.DataFrame({"text": [" ".join(map(str, NUMBERS))]}),
        NUMBERS.reshape(3, -1),
        {"first": [TABLE[:70]], "rest": NUMBERS[2100:]},
        mx.array(NUMBERS),
    ],
    ids=lambda value: type(value).__name__,
)
def test_every_entry_is_inserted(value):
    before = str(value)
    assert numbers_in(inserted("%exo{x}", {"x": value}, 4096)) == NUMBERS.tolist() != numbers_in(before)
    assert str(value) == before  # the user's display options are as they were


@pytest.mark.parametrize(
    ("value", "problem"),
    [
        (TABLE, "it has 3,000 entries, and there is room for at most 2,048"),
        ([np.broadcast_to(0, (10**6, 10**6))], "it has 1,000,000,000,000 entries"),
        ([mx.arange(100)], "leaves entries out of its text"),
    ],
)
def test_what_cannot_be_inserted_whole_is_refused(value, problem):
    with pytest.raises(UsageError, match=f"%exo{{x}} cannot be inserted whole: .*{problem}"):
        inserted("%exo{x}", {"x": value}, 2048)


def test_a_table_that_a_tool_returns_is_whole():
    call = ToolCall("call", "look_up", {}, "")
    for value in (TABLE, {"rows": TABLE}):
        assert numbers_in(result_of(call, value).content.replace("\\n", " ")) == NUMBERS.tolist()
