"""The OpenAI-compatible routes of a real server, with the official client and by hand."""

import contextlib
import http.client
import json
import os
import resource
import signal
import socket
from urllib.parse import urlsplit

import numpy as np
import openai
import pytest

from exo_jupyter.conformance import checkpoints
from exo_jupyter.conformance.plain import Plain
from tests.support.engines import log_softmax
from tests.support.processes import eventually

CHAT, TEXT = "exo/v1/chat/completions", "exo/v1/completions"
HI = [{"role": "user", "content": "Hi"}]
PIECES = ["Hello", ", w", b"\xc3", b"\xb6rld", "\u2028!"]
GREETING = "Hello, wörld\u2028!"
ENDLESS = {"model": "tiny", "messages": HI, "ignore_eos": True}
TOOL = {"type": "function", "function": {"name": "f"}}

pytestmark = [
    pytest.mark.ranks_in_threads,
    pytest.mark.filterwarnings("ignore:deprecated"),  # OpenAI's word on client.completions
]


@pytest.fixture(scope="module", autouse=True)
def _models(server, tiny_folder):
    folder = checkpoints.write_scripted(server.root / "scripted", {"]": PIECES})
    cards = server.root / "config" / "exo-jupyter" / "cards"
    cards.mkdir(parents=True)
    (cards / "greeter.toml").write_text(f'version = 1\nid = "{folder}"\nbytes = 1_000_000')
    for body in ({"source": "greeter", "restarts": 0}, {"source": str(tiny_folder), "ranks": 2}):
        server.request("POST", "exo/api/models", json=body).raise_for_status()
    yield
    assert "Traceback" not in server.log.read_text()


def info(server, name="tiny"):
    return server.request("GET", f"exo/api/models/{name}").json()


def events(response):
    *blocks, rest = response.read().decode().split("\n\n")
    assert (blocks.pop(), rest) == ("data: [DONE]", "")
    assert all(len(block.splitlines()) == 1 for block in blocks)
    return [json.loads(block.removeprefix("data: ")) for block in blocks]


@contextlib.contextmanager
def begun(server, headers, path=CHAT):
    """A POST whose body is still to be sent, from a client with little room for the answer."""
    url = urlsplit(server.url)
    with contextlib.closing(http.client.HTTPConnection(url.hostname, url.port)) as connection:
        connection.sock = socket.socket()
        connection.sock.settimeout(120)
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
        connection.sock.connect((url.hostname, url.port))
        connection.putrequest("POST", url.path + path)
        for name, value in (server.headers | headers).items():
            connection.putheader(name, value)
        connection.endheaders()
        yield connection


@contextlib.contextmanager
def posted(server, body, path=CHAT):
    data = json.dumps(body).encode()
    with begun(server, {"Content-Length": len(data)}, path) as connection:
        connection.send(data)
        yield connection


def test_models_are_listed_and_found_by_any_of_their_names(client, server):
    assert [model.id for model in client.models.list()] == ["scripted", "tiny"]
    for name in ("scripted", "greeter", str(server.root / "scripted")):
        assert client.models.retrieve(name).id == "scripted"
    with pytest.raises(openai.NotFoundError, match="The loaded models are 'scripted', 'tiny'") as caught:
        client.chat.completions.create(model="gpt-5", messages=HI, stream=True)
    assert (caught.value.code, caught.value.param) == ("model_not_found", "model")


def test_the_catalog_is_served(server):
    catalog = server.request("GET", "exo/api/catalog").json()
    cards = {card["name"]: card for card in catalog["cards"]}
    assert (cards["greeter"]["fits"], cards["greeter"]["hosts"]) == (True, ["localhost"])
    assert cards["deepseek-v3.2-8bit"]["layers"] == 61
    assert ([host["host"] for host in catalog["hosts"]], catalog["problems"]) == (["localhost"], [])


@pytest.mark.parametrize(
    ("options", "text", "reason", "tokens"),
    [
        ({}, GREETING, "stop", 5),
        ({"max_completion_tokens": 2}, "Hello, w", "length", 2),
        ({"max_tokens": 1, "stop": "lo!"}, "Hello", "length", 1),
        ({"stop": ["o, "]}, "Hell", "stop", 2),
        ({"frequency_penalty": 0.0, "logit_bias": {}, "user": "me", "seed": None}, GREETING, "stop", 5),
    ],
)
def test_a_chat_is_the_same_whole_and_streamed(client, options, text, reason, tokens):
    request = {"model": "greeter", "messages": HI, **options}
    whole = client.chat.completions.create(**request)
    with client.chat.completions.stream(**request, stream_options={"include_usage": True}) as stream:
        list(stream)
        streamed = stream.current_completion_snapshot
    for reply in (whole, streamed):
        [choice], usage = reply.choices, reply.usage
        assert (choice.message.role, choice.message.content) == ("assistant", text)
        assert (reply.model, choice.finish_reason, choice.logprobs) == ("scripted", reason, None)
        assert usage.prompt_tokens == len("^[user]Hi[assistant]")
        assert (usage.completion_tokens, usage.total_tokens) == (tokens, usage.prompt_tokens + tokens)


@pytest.mark.parametrize(("path", "prompt"), [(CHAT, {"messages": HI}), (TEXT, {"prompt": "]"})])
def test_each_choice_of_a_stream_finishes_once_and_nothing_follows_done(server, path, prompt):
    with posted(server, {"model": "scripted", "stream": True, "n": 2, **prompt}, path) as connection:
        response = connection.getresponse()
        assert response.headers["Content-Type"].startswith("text/event-stream")
        chunks = events(response)
    assert len({chunk["id"] for chunk in chunks}) == 1
    for index in range(2):
        own = [choice for chunk in chunks for choice in chunk["choices"] if choice["index"] == index]
        assert [choice["finish_reason"] for choice in own] == [None] * (len(own) - 1) + ["stop"]
        assert "".join(c["text"] if path == TEXT else c["delta"].get("content", "") for c in own) == GREETING


def test_sampling_and_logprobs_are_those_of_the_python_api(client, server):
    messages = [{"role": "developer", "content": [{"type": "text", "text": "Be brief"}]}, *HI]
    options = {"temperature": 1.5, "top_p": 0.9, "max_tokens": 8, "top_logprobs": 3}
    own = {"top_k": 50, "ignore_eos": True}
    reply = client.chat.completions.create(
        model="tiny", messages=messages, seed=7, n=2, logprobs=True, extra_body=own, **options
    )
    with server.kernel() as kernel:
        kernel.run("import exo_jupyter as exo")
        prompt = [{"role": "system", "content": "Be brief"}, *HI]
        for choice, seed in zip(reply.choices, (7, 8), strict=True):
            kernel.run(f"r = exo.get('tiny').generate({prompt}, seed={seed}, **{options | own})")
            assert choice.message.content == kernel.value("r.text")
            content = choice.logprobs.content
            assert [each.token for each in content] == kernel.value("r.pieces")
            np.testing.assert_allclose(
                [e.logprob for e in content], kernel.value("r.logprobs.tolist()"), atol=1e-4
            )
            likeliest = [[other.token for other in each.top_logprobs] for each in content]
            assert likeliest == kernel.value("[[each.piece for each in top] for top in r.top_logprobs]")
    assert reply.choices[0].message.content != reply.choices[1].message.content
    assert reply.usage.completion_tokens == 16


def test_streamed_logprobs_have_bytes_only_for_whole_characters(client):
    stream = client.chat.completions.create(model="scripted", messages=HI, logprobs=True, stream=True)
    logprobs = filter(None, (chunk.choices[0].logprobs for chunk in stream))
    found = [each.bytes and bytes(each.bytes) for some in logprobs for each in some.content]
    assert found == [b"Hello", b", w", None, None, "\u2028!".encode()]


def test_completions_take_several_prompts_and_give_logprobs(client):
    reply = client.completions.create(model="scripted", prompt=["abc]", [93]], n=2, logprobs=2, stop=" wx")
    assert [(each.index, each.text) for each in reply.choices] == [(index, GREETING) for index in range(4)]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (5 + 1, 4 * 5)
    logprobs = reply.choices[0].logprobs
    assert (logprobs.tokens[:2], logprobs.text_offset) == (["Hello", ", w"], [4, 9, 12, 12, 16])
    assert logprobs.top_logprobs[0]["Hello"] == logprobs.token_logprobs[0] > -0.01
    assert len(logprobs.top_logprobs[0]) == 2


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_an_echo_has_the_logprobs_of_each_prompt_as_a_harness_reads_them(server, tiny_folder, max_tokens):
    question = [
        checkpoints.START,
        *f"Question {max_tokens}: what does the quick brown fox jump over?".encode(),
    ]
    prompts = [[*question, *answer] for answer in (b" A dog", b" A log", b" Nothing")] + [[97]]
    body = {"model": "tiny", "prompt": prompts, "echo": True, "logprobs": 1, "max_tokens": max_tokens}
    reply = server.request("POST", TEXT, json=body).json()
    for ids, choice in zip(prompts, reply["choices"], strict=True):
        rows, found = log_softmax(Plain(tiny_folder).extend(ids)), choice["logprobs"]
        written = [*ids, rows[-1].argmax()][: len(ids) + max_tokens]
        expected = rows[np.arange(len(written) - 1), written[1:]]
        assert (found["token_logprobs"][0], found["top_logprobs"][0]) == (None, None)
        np.testing.assert_allclose(found["token_logprobs"][1:], expected, atol=1e-3)
        likeliest = [max(top.values()) for top in found["top_logprobs"][1:]]
        np.testing.assert_allclose(likeliest, rows.max(axis=1)[: len(expected)], atol=1e-3)
    assert reply["choices"][0]["text"].startswith(f"<s>Question {max_tokens}: what")
    assert reply["usage"]["prompt_tokens"] == sum(map(len, prompts))


@pytest.mark.parametrize("stream", [False, True])
def test_an_echo_comes_before_the_reply_and_lists_its_end_token(server, stream):
    body = {"model": "scripted", "prompt": "aö]", "echo": True, "logprobs": 0, "stream": stream}
    with posted(server, body, TEXT) as connection:
        response = connection.getresponse()
        bodies = events(response) if stream else [json.load(response)]
    choices = [choice for each in bodies for choice in each["choices"]]
    tokens, offsets = (
        [value for choice in choices if choice["logprobs"] for value in choice["logprobs"][field]]
        for field in ("tokens", "text_offset")
    )
    assert "".join(choice["text"] for choice in choices) == f"aö]{GREETING}"
    assert tokens[:7] + tokens[-1:] == ["<s>", "a", "\ufffd", "\ufffd", "]", "Hello", ", w", "</s>"]
    assert offsets == [0, 0, 1, 1, 2, 3, 8, 11, 11, 15, 17]
    assert stream or bodies[0]["usage"]["completion_tokens"] == 5


@pytest.mark.parametrize(("echo", "text"), [(True, "x" * 511), (False, "")], ids=["echo", "none"])
def test_a_prompt_may_fill_the_context_if_no_token_is_asked_for(client, echo, text):
    reply = client.completions.create(model="scripted", prompt="x" * 511, max_tokens=0, echo=echo)
    assert [(each.text, each.finish_reason, each.logprobs) for each in reply.choices] == [
        (text, "length", None)
    ]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (512, 0)


def test_both_routes_take_a_bias_and_penalties(client):
    options = {"model": "tiny", "max_tokens": 5, "temperature": 0, "extra_body": {"top_k": -1}}
    options |= {"logit_bias": {"97": 100, "98": 75}, "presence_penalty": 10, "frequency_penalty": 30}
    # a leads by 25, and then lags by 15. The model's own logits differ by less.
    assert client.completions.create(prompt="Hi", **options).choices[0].text[:2] == "ab"
    assert client.chat.completions.create(messages=HI, **options).choices[0].message.content[:2] == "ab"


def test_a_chat_takes_an_effort_template_options_and_a_message_to_continue(client):
    begun = [*HI, {"role": "assistant", "content": "So]"}]
    own = {"chat_template_kwargs": {"enable_thinking": False}, "continue_final_message": True}
    for more in ({}, {"add_generation_prompt": False}):
        reply = client.chat.completions.create(model="scripted", messages=begun, extra_body=own | more)
        assert reply.usage.prompt_tokens == len("^[user]Hi[assistant]So]")
    reply = client.chat.completions.create(model="scripted", messages=HI, reasoning_effort="high")
    assert reply.choices[0].message.content == GREETING


def test_completions_stop_after_16_tokens_by_default(client):
    reply = client.completions.create(model="tiny", prompt="Hi", seed=-1, extra_body={"ignore_eos": True})
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (16, "length")


@pytest.mark.parametrize(
    ("path", "change", "param", "message"),
    [
        (CHAT, {"model": None}, "model", "is missing"),
        (CHAT, {"messages": []}, "messages", "must be a list"),
        (CHAT, {"messages": [1, 2]}, "messages", "must be a list"),
        (CHAT, {"messages": [{"role": "robot", "content": ""}]}, None, "role of message 0"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, None, "text parts"),
        (CHAT, {"messages": [HI[0] | {"x": json.loads("[" * 99 + "]" * 99)}]}, None, "deeply nested"),
        (CHAT, {"temperature": -1}, "temperature", "must be a number"),
        (CHAT, {"temprature": 1}, "temprature", "Did you mean 'temperature'?"),
        (CHAT, {"max_completion_tokens": 0}, "max_completion_tokens", "whole number"),
        (CHAT, {"presence_penalty": "high"}, "presence_penalty", "must be a number"),
        (CHAT, {"logit_bias": {"a": 5}}, "logit_bias", "the ids of tokens"),
        (CHAT, {"chat_template_kwargs": 1}, "chat_template_kwargs", "must be like"),
        (CHAT, {"chat_template_kwargs": {"chat_template": ""}}, None, "chat_template_kwargs cannot set"),
        (CHAT, {"add_generation_prompt": False}, "add_generation_prompt", "Leave it out"),
        (CHAT, {"echo": True}, "echo", "Only the route completions"),
        (CHAT, {"functions": [{"name": "f"}]}, "functions", "Use tools"),
        (CHAT, {"reasoning_effort": "huge"}, "reasoning_effort", "must be one of"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs", "needs logprobs"),
        (CHAT, {"n": 129}, "n", "from 1 to 128"),
        (CHAT, {"n": 128, "user": "x" * 2**20}, "n", "times the body's size"),
        (CHAT, {"stream_options": {"usage": True}}, "stream_options", "include_usage"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "response_format", "must be"),
        (CHAT, {"tool_choice": "required"}, "tool_choice", "no tools"),
        (CHAT, {"tool_choice": "always", "tools": [TOOL]}, "tool_choice", "must be"),
        (CHAT, {"tool_choice": TOOL}, "tool_choice", "'f', which is not among tools"),
        (CHAT, {"tools": [{"type": "custom", "custom": {"name": "f"}}]}, None, "Tool 0 must be"),
        (CHAT, {"tools": [TOOL | {"function": {"name": "f", "strict": "yes"}}]}, None, "strict"),
        (TEXT, {"prompt": None}, "prompt", "is missing"),
        (TEXT, {"prompt": HI}, "prompt", "must be a string"),
        (TEXT, {"prompt": ["fine", [99_999]]}, None, "outside the model's vocabulary"),
        (TEXT, {"echo": True, "logit_bias": {"9999": 1}}, None, "has the id 9999"),
        (TEXT, {"max_tokens": -1}, "max_tokens", "from 0 to"),
        (TEXT, {"best_of": 3}, "best_of", "not supported"),
    ],
)
def test_what_cannot_be_done_is_refused_before_a_stream_begins(server, path, change, param, message):
    body = {"model": "scripted", "stream": True} | ({"messages": HI} if path == CHAT else {"prompt": "]"})
    response = server.request("POST", path, json=body | change)
    error = response.json()["error"]
    assert (response.status_code, error["type"], error["param"]) == (400, "invalid_request_error", param)
    assert message in error["message"]


@pytest.mark.parametrize("length", [491 + 3, 600, 100_000])
def test_a_prompt_that_is_too_long_has_openais_code_and_words(client, length):
    with pytest.raises(openai.BadRequestError) as caught:
        client.chat.completions.create(model="scripted", messages=[{"role": "user", "content": "x" * length}])
    assert caught.value.code == "context_length_exceeded"
    assert "This model's maximum context length is 512 tokens." in caught.value.message


@pytest.mark.parametrize(
    "body",
    [b"", b"[]", b'{"model": "\xff"}', b'{"n":' + b"[" * 10**6],
    ids=["empty", "list", "bytes", "deep"],
)
def test_a_body_that_is_no_json_object_is_refused(server, body):
    response = server.request("POST", CHAT, data=body)
    assert (response.status_code, response.json()["error"]["message"][:8]) == (400, "The body")


@pytest.mark.parametrize(
    ("method", "path", "status"),
    [
        ("GET", "exo/v1/models", 200),
        ("GET", "exo/v1/models/tiny", 200),
        ("POST", CHAT, 403),
        ("POST", TEXT, 403),
        ("GET", CHAT, 405),
        ("POST", "exo/v1/embeddings", 404),
        ("GET", "exo/v1", 404),
        ("GET", "exo/tokenizer_info", 404),
    ],
)
def test_every_route_needs_the_key_and_generating_needs_execute(server, method, path, status):
    for headers in ({}, {"Authorization": "Bearer wrong"}):
        response = server.request(method, path, headers=headers)
        assert (response.status_code, response.json()["error"]["code"]) == (401, "invalid_api_key")
    reader = {"Authorization": f"Bearer {server.token}"}
    response = server.request(method, path, headers=reader)
    assert (response.status_code, "error" in response.json()) == (status, status != 200)
    if status == 200:
        assert server.request(method, path, headers=reader | {"X-May-Not-Read": "1"}).status_code == 403


def test_the_catalog_needs_the_token_and_read(server):
    for headers in ({}, server.headers | {"X-May-Not-Read": "1"}):
        assert server.request("GET", "exo/api/catalog", headers=headers).status_code == 403


@pytest.mark.parametrize(
    ("path", "headers", "status"),
    [(CHAT, {}, 413), ("exo/api/models", {}, 413), (CHAT, {"Authorization": "Bearer wrong"}, 401)],
)
def test_a_body_is_refused_before_it_is_sent(server, path, headers, status):
    with begun(server, {"Content-Length": 2**28} | headers, path) as connection:
        assert connection.getresponse().status == status


def test_the_client_hears_that_its_body_is_too_large(client, server):
    with pytest.raises(openai.APIStatusError, match="limit is 8,388,608 bytes"):
        client.completions.create(model="tiny", prompt="x" * 2**24)
    with begun(server, {"Transfer-Encoding": "chunked"}) as connection:
        connection.send(b"800001\r\n" + b" " * (2**23 + 1) + b"\r\n")
        assert connection.getresponse().status == 413


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_cancels_its_request(server, stream):
    steps = info(server)["ranks"][1]["steps"]
    with posted(server, ENDLESS | {"stream": stream, "n": 2}):
        eventually(lambda: info(server)["ranks"][1]["steps"] > steps + 5)
        assert info(server)["requests"] == 2
    eventually(lambda: not info(server)["requests"], 10)


def test_a_stream_that_is_not_read_is_paused_until_it_is(server):
    def are_paused():
        return [request["paused"] for request in info(server)["running"]] == [True] * 8

    with posted(
        server, ENDLESS | {"stream": True, "logprobs": True, "top_logprobs": 100, "n": 8}
    ) as connection:
        response = connection.getresponse()
        eventually(are_paused, 120)
        enough = info(server)["generated_tokens"] + 200
        while info(server)["generated_tokens"] < enough:
            assert b'"error"' not in (data := response.read(2**18))
            assert data
    eventually(lambda: not info(server)["requests"], 10)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_reply_that_is_too_large_for_one_body_is_refused(server):
    response = server.request("POST", CHAT, json=ENDLESS | {"logprobs": True, "top_logprobs": 100, "n": 16})
    assert (response.status_code, response.json()["error"]["code"]) == (400, "reply_too_large")
    eventually(lambda: not info(server)["requests"], 10)


def test_open_requests_are_limited_and_their_places_come_back(server):
    def status():
        return server.request("POST", CHAT, json={"model": "scripted", "messages": HI}).status_code

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 1024), hard))  # macOS starts with 256
    with contextlib.ExitStack() as stack:
        for count in range(256):
            # The server says "100 Continue" once the request has its place.
            held = stack.enter_context(begun(server, {"Content-Length": 2, "Expect": "100-continue"}))
            assert held.sock.recv(100).startswith(b"HTTP/1.1 100")
            if count == 254:
                assert status() == 200
        assert status() == 429
    eventually(lambda: status() == 200, 10)


@pytest.mark.slow
def test_a_stream_carries_on_through_a_restart(client, server, monkeypatch):
    # OpenAI has one type for a completion and its chunks, which forbids their null finish reasons.
    monkeypatch.setattr(client, "_strict_response_validation", False)
    request = {"model": "tiny", "prompt": "Hi", "max_tokens": 1500, "extra_body": {"ignore_eos": True}}
    expected, before = client.completions.create(**request), info(server)
    stream = client.completions.create(**request, stream=True, stream_options={"include_usage": True})
    first = next(stream)
    os.kill(before["ranks"][1]["pid"], signal.SIGKILL)
    *chunks, last = first, *stream
    assert "".join(chunk.choices[0].text for chunk in chunks) == expected.choices[0].text
    assert (last.usage.total_tokens, info(server)["restarts"]) == (1503, before["restarts"] + 1)


def test_a_rank_that_is_lost_in_mid_stream_is_an_error_event(client, server, tiny_folder):
    body = {"source": str(tiny_folder), "name": "doomed", "restarts": 0}
    [rank] = server.request("POST", "exo/api/models", json=body).json()["ranks"]
    stream = client.chat.completions.create(
        model="doomed", messages=HI, stream=True, extra_body={"ignore_eos": True}
    )
    next(stream)
    os.kill(rank["pid"], signal.SIGKILL)
    with pytest.raises(openai.APIError, match="Rank 0") as caught:
        assert not any(chunk.choices[0].finish_reason for chunk in stream)
    assert (caught.value.type, caught.value.code) == ("server_error", "model_unavailable")
    with pytest.raises(openai.InternalServerError, match="503"):
        client.chat.completions.create(model="doomed", messages=HI)
    assert "doomed" not in [model.id for model in client.models.list()]
    server.request("DELETE", "exo/api/models/doomed").raise_for_status()


def test_the_api_key_opens_these_routes_alone_and_is_rotated_at_once(server):
    def ask(key):
        return server.request("GET", "exo/v1/models", headers={"Authorization": f"Bearer {key}"})

    assert ask("exo-").status_code == 401  # there is none yet
    with server.kernel() as kernel:
        kernel.run(
            "%load_ext exo_jupyter\nimport os\nos.environ['XDG_CONFIG_HOME'] = os.path.abspath('other')"
        )
        cells = [kernel.run("key = %exo key"), kernel.run("import exo_jupyter as exo\nexo.api_key()")]
        key = kernel.value("key")
        assert all(key[-4:] in (saved := str(cell.outputs)) and key[:12] not in saved for cell in cells)

        headers = {"Authorization": f"Bearer {key}", "X-May-Execute": "yes", "Origin": "http://localhost:1"}
        answer = server.request("POST", CHAT, headers=headers, json={"model": "greeter", "messages": HI})
        assert answer.json()["choices"][0]["message"]["content"] == GREETING
        assert "Set-Cookie" not in answer.headers
        for path in ("exo/api/models", "exo/api/hosts", "api/kernels", "api/contents", "api/me"):
            assert server.request("GET", path, headers={"Authorization": f"Bearer {key}"}).status_code == 403
        assert (
            server.request("POST", "api/kernels", headers={"Authorization": f"token {key}"}).status_code
            == 403
        )
        assert server.request("GET", f"exo/v1/models?token={key}", headers={}).status_code == 401
        forbidden = {"Authorization": f"Bearer {key}", "X-May-Not-Read": "yes"}
        assert server.request("GET", "exo/v1/models", headers=forbidden).status_code == 403

        kernel.run("new = %exo key --rotate")
        new = kernel.value("new")
    tried = (new, server.token, key, new[:-1], new + "é")
    assert [ask(each).status_code for each in tried] == [200, 200, 401, 401, 401]
    assert key not in server.log.read_text()
    assert new[:-1] not in server.log.read_text()
