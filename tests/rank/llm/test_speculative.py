"""Speculation through the real command stream and scheduler, with simulated ranks."""

from collections import deque
from typing import NamedTuple

import pytest
from hypothesis import given
from hypothesis import strategies as st

from exo_jupyter.protocol.messages.step import RewindSequence, Sampled, StepResult, StepSegment
from exo_jupyter.rank.llm.command_stream import CommandStream
from exo_jupyter.rank.llm.scheduling.draft_cost import DraftCost
from exo_jupyter.rank.llm.scheduling.kv_cache_manager import Claim
from exo_jupyter.rank.llm.scheduling.scheduler import Entry
from exo_jupyter.rank.llm.scheduling.speculative import NgramDrafter
from exo_jupyter.rank.llm.scheduling.task import Task
from tests.rank.llm.scheduling import Client, model_of


class Played(NamedTuple):
    reply: list[int]
    steps: list[StepSegment]
    seconds: float


def play(text, prompt_length, *, limit=10**6, ranks=1, run_ahead=False, token_seconds=0.1):
    """A model that writes `text`, and -1 once it has read anything else. Its ranks share a step's time."""
    commands = CommandStream(*model_of(ranks), attempting=None, run_ahead=run_ahead)
    commands._scheduler.add(entry := Entry(Client(), 0, Claim(length=prompt_length)))
    commands._scheduler.admit()
    prompt, reply, cache, steps, results = text[:prompt_length], [], [], [], deque()
    busy_until = [0.0] * ranks

    def consume(_, result):
        if result.outcome:
            reply.extend(sample.token for sample in (result.outcome, *result.outcome.further))

    def run(part):
        assert part.start == len(cache)
        cache.extend(part.tokens or [text[len(cache)]])
        assert len(cache) < len(text)
        assert not (part.drafted or part.assumed) or len(cache) <= limit
        is_void = part.assumed and cache[: part.start + 1] != text[: part.start + 1]
        samples = []
        for end in (part.start + row + 1 for row in part.rows if not is_void):
            samples.append(text[end] if cache[:end] == text[:end] else -1)
            if cache[end : end + 1] != samples[-1:]:
                break
        seconds, ready = (1 + token_seconds * part.drafted) / ranks, 0.0
        for rank in range(ranks):
            is_left_out = is_void and rank == ranks - 1
            ready = busy_until[rank] = max(ready, busy_until[rank]) + seconds * (not is_left_out)
        further = tuple(Sampled(token, 0.0) for token in samples[1:])
        return StepResult((Sampled(samples[0], 0.0, (), further) if samples else None,), seconds), ready

    most = len(text) - prompt_length
    commands.schedule(
        entry,
        Task(prompt, "sample", [prompt_length - 1], max_tokens=most, drafter=NgramDrafter(prompt, limit)),
        consume,
    )
    while (issued := commands.next_commands()) or results:
        for command in issued:
            if isinstance(command, RewindSequence):
                del cache[command.length :]
            else:
                steps.append(part := command.segments[0])
                results.append(run(part))
        if not issued:
            result, arrived = results.popleft()
            busy_until[0] = max(busy_until[0], arrived)
            commands.deliver(result)
    assert entry.progress.added == len(cache)
    return Played(reply, steps, busy_until[-1])


@given(
    st.lists(st.sampled_from([[1, 2, 3, 4, 5, 6], [1, 2, 7], [8], [9, 9, 9]]), min_size=3, max_size=30),
    st.integers(1, 100),
    st.sampled_from([{}, {"run_ahead": True}, {"ranks": 2}, {"ranks": 4}]),
)
def test_drafts_never_change_the_reply(phrases, limit, layout):
    text = [token for phrase in phrases for token in phrase]
    assert play(text, 2, limit=limit, **layout).reply == text[2:]


def test_a_copy_takes_a_fraction_of_the_steps():
    for run_ahead in (False, True):
        steps = play(list(range(10)) + list(range(100, 300)) * 2, 210, run_ahead=run_ahead).steps
        assert len([part for part in steps if part.rows]) < 30


def test_one_rewriting_reply_keeps_a_whole_pipeline_at_work():
    original = list(range(100, 400))
    text = original + [token + 1000 * (token % 30 == 0) for token in original]
    one, two, four = (play(text, 300, ranks=ranks).seconds for ranks in (1, 2, 4))
    assert one > 1.3 * two > 1.5 * four


def test_wrong_guesses_cost_two_ranks_no_time():
    text = [token for n in range(100, 200) for token in (1, n)]
    played = play(text, 2, ranks=2)
    assert any(part.assumed for part in played.steps)
    assert played.seconds == play(text, 2).seconds


def test_it_backs_off_when_guesses_are_wrong_or_dear():
    misleading = [token for n in range(100, 300) for token in (1, 2, 3, 4, n)]
    wrong = [part for part in play(misleading, 10).steps[-100:] if part.drafted and part.tokens[0] == 4]
    assert not wrong
    copy = list(range(100, 900)) * 2
    assert sum(part.drafted for part in play(copy, 700, token_seconds=2.0).steps) < 200


def test_a_full_step_leaves_less_to_gain():
    drafter, cost = NgramDrafter([1, 2, 3, 4, 5, 6, 1, 2, 3, 4], 100), DraftCost()
    assert drafter.draft(cost.per_token(1), 10)[:1] == [5]
    assert drafter.draft(cost.per_token(32), 10) == []


def test_a_draft_continues_after_the_guesses_in_flight_which_leave_no_trace():
    drafter = NgramDrafter([*range(30), 50, 51, 52, 53, *range(10)], limit=100)
    whole = drafter.draft(0.0, 6)
    assert whole == [10, 11, 12, 13, 14, 15]
    assert drafter.draft(0.0, 3, assumed=whole[:3]) == whole[3:]
    assert drafter.draft(0.0, 2, assumed=[50]) == [51, 52]  # another drafter's guesses
    assert drafter.draft(0.0, 2, assumed=[99]) == []
    assert drafter.draft(0.0, 6) == whole
    assert NgramDrafter([*range(20), *range(10)], limit=33).draft(0.0, 6, assumed=[10, 11]) == [12]


@pytest.mark.parametrize(
    ("streams", "depth", "seconds"), [(1, 1, 0.1), (1, 4, 0.4), (2, 4, 0.2), (4, 4, 0.1), (2, 1, 0.0625)]
)
def test_a_tokens_time_is_that_of_all_ranks_shared_among_the_streams(streams, depth, seconds):
    cost = DraftCost()
    cost.observe(1, 0.1)
    assert cost.pace(streams, depth).seconds == pytest.approx(seconds)
