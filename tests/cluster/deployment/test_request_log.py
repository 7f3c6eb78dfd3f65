import pytest

from exo_jupyter import RankError
from exo_jupyter.cluster.deployment.request_log import RequestLog
from exo_jupyter.protocol.llm.cache_history import Appended, Evicted
from exo_jupyter.protocol.llm.kv_cache import Changed, Decide, Evict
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
from exo_jupyter.protocol.messages.rank import Adopt, Produced

TOKEN = Emitted("x", "", Token(7, "x", 0.0), 0.0)


def relaunched(max_tokens, context):
    """A prompt of 100 has had 2 tokens in a context of 1,000, and the model is back with `context`."""
    request_log, sent, outputs = RequestLog(), [], []
    request_log.attach(sent.append, 1000)
    request = request_log.submit(Generate(Text("Hi"), Sampling(seed=0), max_tokens), outputs.append)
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


def test_a_request_that_no_longer_fits_names_the_loss():
    _, _, sent, outputs = relaunched(None, context=102)
    error = outputs[-1].error()
    assert (len(sent), error.rank, error.host) == (1, 1, "attic")
    assert "context of only 102" in str(error)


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
