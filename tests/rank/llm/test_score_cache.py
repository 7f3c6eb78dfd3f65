"""The score cache, against a list of all that it was given."""

import os

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from exo_jupyter.rank.llm.scheduling import score_cache
from exo_jupyter.rank.llm.scheduling.score_cache import ScoreCache, Scores

REQUESTS = st.tuples(
    st.lists(st.integers(0, 1), min_size=2, max_size=10).map(lambda end: [7, 7, 7, *end]),
    st.sampled_from(["", "pirate"]),
    st.integers(0, 1),
)


def scores_of(prompt, adapter, count):
    """Each row follows from its token and from all before that, as a model's does."""
    rows = [
        int("".join(map(str, prompt[3:stop])) or "0", 2) + len(adapter) for stop in range(2, len(prompt) + 1)
    ]
    table = np.array(rows)[:, None] + np.arange(1 + count)
    return Scores(table.astype(np.float32), table[:, 1:].astype(np.int32))


@given(st.lists(REQUESTS, max_size=12))
def test_it_knows_the_rows_that_an_earlier_prompt_shares_and_no_others(requests):
    cache = ScoreCache()
    for number, (prompt, *kind) in enumerate(requests):
        earlier = (each for each, *its in requests[:number] if its == kind)
        shared = max((len(os.path.commonprefix([each, prompt[:-1]])) for each in earlier), default=0)  # noqa: RUF071
        known, right = cache.known(np.array(prompt, np.int32), *kind), scores_of(prompt, *kind)
        np.testing.assert_equal(known, right.first(shared - 1 if shared >= 4 else 0))
        cache.keep(np.array(prompt, np.int32), kind[0], right)


def test_it_forgets_the_prompt_that_was_used_longest_ago(monkeypatch):
    monkeypatch.setattr(score_cache, "_MOST_PROMPTS", 2)
    cache, prompts = ScoreCache(), [np.full(8, token, np.int32) for token in range(3)]
    for number in (0, 1, 0, 2):
        cache.keep(prompts[number], "", Scores(np.zeros((7, 1), np.float32), np.zeros((7, 0), np.int32)))
        cache.known(prompts[number], "", 0)
    assert [len(cache.known(prompt, "", 0).logprobs) for prompt in prompts] == [6, 0, 6]
