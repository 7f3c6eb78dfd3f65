import pytest

from exo_jupyter import RankError, RequestError
from exo_jupyter.cluster.deployment import quotas
from exo_jupyter.cluster.deployment.request_log import Attempt, RequestLog
from exo_jupyter.cluster.owners import Owner
from exo_jupyter.protocol.errors import CONTEXT_LENGTH_EXCEEDED, Failure
from exo_jupyter.protocol.llm.cache_history import Appended, Evicted
from exo_jupyter.protocol.llm.interventions import HookCode
from exo_jupyter.protocol.llm.kv_cache import Changed, Decide, Evict, Release
from exo_jupyter.protocol.llm.requests import (
    Accepted,
    Emitted,
    Finished,
    Generate,
    Prefill,
    Prefilled,
    Text,
    Token,
)
from exo_jupyter.protocol.llm.sampling_params import Sampling
from exo_jupyter.protocol.messages.rank import Adopt, Noted, Pause, Produced

TOKEN = Emitted("x", "", Token(7, "x", 0.0), 0.0)


def relaunched(max_tokens, context, cache=None):
    """A prompt of 100 has had 2 tokens in a context of 1,000, and the model is back with `context`."""
    request_log, sent, outputs = RequestLog(), [], []
    request_log.attach(sent.append, 1000)
    request = request_log.submit(
        Generate(Text("Hi"), Sampling(seed=0), max_tokens, cache=cache), outputs.append
    )
    request_log.record(Produced(request, (Prefilled(100, 100), TOKEN, TOKEN)))
    request_log.detach(RankError("Rank 1 was lost.", 1, "attic"))
    request_log.record(Produced(request, (TOKEN,)))  # too late
    request_log.attach(sent.append, context)
    return request_log, request, sent, outputs


@pytest.mark.parametrize(("max_tokens", "cut_short"), [(None, True), (50, True), (3, False)])
def test_a_reply_that_a_shorter_context_ends_is_not_passed_off_as_whole(max_tokens, cut_short):
    request_log, request, sent, outputs = relaunched(max_tokens, context=103)
    assert sent[-1].resumed == (7, 7)
    request_log.record(Produced(request, (TOKEN, Finished("length"))))
    assert (outputs.count(TOKEN), len(request_log)) == (3, 0)
    assert (outputs[-1] != Finished("length")) == cut_short


@pytest.mark.parametrize("outputs", [(), (Accepted(),)])
def test_a_replay_must_leave_room_only_until_it_is_accepted(outputs):
    request_log, sent = RequestLog(), []
    request_log.attach(sent.append, 1000)
    work = Generate(Text("Hi"), Sampling(seed=0), confirm=True, leave_room=True)
    request_log.record(Produced(request_log.submit(work, lambda _: None), outputs))
    request_log.detach(RankError("Rank 1 was lost."))
    request_log.attach(sent.append, 500)
    assert sent[-1].work.leave_room == (not outputs)


def test_a_map_that_is_cancelled_between_two_of_its_requests_takes_no_more():
    request_log, owner = RequestLog(), Owner("a.ipynb")
    work = Generate(Text("Hi"), Sampling(seed=0))
    request_log.attach(lambda _: None, 1000)
    request_log.begin_map("map", owner, 40)
    first = request_log.submit(work, lambda _: None, owner=owner, ticket="map")
    for _ in range(25):
        request_log.submit(work, lambda _: None)
    request_log.record(Produced(first, (TOKEN, Finished("length"))))
    (row, *others), more = request_log.running()
    assert (row.kind, row.owner, row.done, row.total, row.tokens) == ("map", "a.ipynb", 1, 40, 1)
    assert (len(others), more) == (19, 6)
    assert request_log.revoke("map")
    with pytest.raises(RequestError, match="This map was cancelled"):
        request_log.submit(work, lambda _: None, owner=owner, ticket="map")


def test_a_request_that_no_longer_fits_names_the_loss():
    _, _, sent, outputs = relaunched(None, context=102)
    error = outputs[-1].error()
    assert (len(sent), error.rank, error.host) == (1, 1, "attic")
    assert "context of only 102" in str(error)


@pytest.mark.parametrize(
    "ending",
    [Finished("stop"), Finished("length"), Failure("request", "No room.", code=CONTEXT_LENGTH_EXCEEDED)],
)
def test_rank_0_decides_whether_a_caches_rows_fit_a_shorter_context(ending):
    request_log, request, sent, outputs = relaunched(None, context=64, cache=7)
    assert sent[-1].resumed == (7, 7)
    request_log.record(Produced(request, (ending,)))
    assert outputs[-1] == ending if ending == Finished("stop") else "only 64" in outputs[-1].message


@pytest.mark.parametrize("keep", [True, False])
@pytest.mark.parametrize("moment", ["before the change", "before the loss", "while away", "on the new ranks"])
def test_new_ranks_get_a_change_only_if_its_client_keeps_it(moment, keep):
    request_log, sent, made, evicted = RequestLog(), [], Appended((1, 2, 3)), Evicted((1,))

    def decide_if(now):
        if now == moment:
            request_log.submit(Decide(7, 99, keep), lambda _: None)

    request_log.attach(sent.append, 100)
    request = request_log.submit(Prefill(cache=7, prompt=Text("Hi")), lambda _: None)
    request_log.record(Produced(request, (Changed(7, (made,), 1), Finished("stop"))))
    request = request_log.submit(Evict(7, (1,), change_id=99), lambda _: None)
    decide_if("before the change")
    request_log.record(Produced(request, (Changed(7, (evicted,), 2), Finished("stop"))))
    decide_if("before the loss")
    request_log.detach(RankError("Rank 1 was lost."))
    decide_if("while away")
    request_log.attach(sent.append, 100)
    decide_if("on the new ranks")
    last = [message for message in sent if isinstance(message, Adopt)][-1]
    assert (last.history.changes, last.revision) == (((made, evicted), 2) if keep else ((made,), 1))


def attached():
    request_log, sent = RequestLog(), []
    request_log.attach(sent.append, 1000)
    return request_log, sent


def submit(request_log, text="Hi", **options):
    return request_log.submit(Generate(Text(text), Sampling(seed=0)), lambda _: None, **options)


def test_new_ranks_learn_of_a_requests_client_and_its_pause():
    request_log, sent = attached()
    held, freed = submit(request_log, client=3), submit(request_log, client=4, paused=True)
    request_log.set_paused(held, True)
    assert (sent[1].paused, sent[2]) == (True, Pause(held, True))
    request_log.detach(RankError("Rank 1 was lost."))
    request_log.set_paused(freed, False)
    request_log.attach(sent.append, 1000)
    assert [(each.client, each.paused, each.suspect) for each in sent[3:]] == [
        (3, True, False),
        (4, False, False),
    ]


def test_requests_are_suspects_until_those_of_a_crash_have_gone_on():
    (request_log, sent), crash = attached(), RankError("Rank 0 was killed.")
    request = submit(request_log)
    request_log.suspect(crash)
    request_log.detach(crash)
    submit(request_log)
    request_log.attach(sent.append, 1000)
    request_log.note_attempt(request)
    assert (request_log.attempt, sent.pop()) == (Attempt(request, crash), Noted())
    request_log.record(Produced(request, (TOKEN,)))
    request_log.note_attempt(None)
    assert (request_log.attempt, sent.pop()) == (None, Noted())
    submit(request_log)
    assert [start.suspect for start in sent] == [False, True, True, False]


def test_no_client_can_use_up_the_queue(monkeypatch):
    monkeypatch.setattr(quotas, "MAX_REQUESTS", 100)
    request_log, _ = attached()

    def fill(client):
        before = len(request_log)
        with pytest.raises(RequestError, match="requests for each client"):
            any(submit(request_log, client=client) is None for _ in range(1000))
        return len(request_log) - before

    assert [fill(client) for client in (1, 2, 3, 4)] == [100, 100, 2, 2]
    for work in (Release(7), Decide(7, 1, True)):
        request_log.submit(work, lambda _: None, client=1)
    request_log.fail(Finished("cancelled"))
    assert fill(3) == 100


def test_a_clients_bytes_are_bounded_but_for_its_largest_request(monkeypatch):
    monkeypatch.setattr(quotas, "MAX_BYTES", 100_000)
    request_log, _ = attached()
    hooks = [HookCode(bytes(40_000), (), (3, 12), "", "")]
    first = submit(request_log, "x" * 40_000)
    submit(request_log, hooks=hooks)
    submit(request_log, "x" * 110_000)
    with pytest.raises(RequestError, match="at most 100,000 bytes"):
        submit(request_log, hooks=hooks)
    request_log.record(Produced(first, (Finished("stop"),)))
    submit(request_log, hooks=hooks)
    submit(request_log, "x" * 10**6, client=1)
    submit(request_log, "x" * 10**6, client=2)
