"""Turns the body of a POST into the work for a model."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from exo_jupyter.config.validation import checked_generate
from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.llm.requests import Conversation, Echo, Generate
from exo_jupyter.protocol.llm.sampling_params import SAMPLING_OPTIONS
from exo_jupyter.server.base import RouteError
from exo_jupyter.server.v1.parameters import check, in_route_words, read_parameters, required, unsupported
from exo_jupyter.server.v1.tools import read_tool_choice

_MOST_CHOICES = 128
_MOST_COPIED_BYTES = 64 * 2**20  # each of the n choices takes its own copy of the prompt to the ranks
_COMPLETION_TOKENS = 16  # OpenAI's default, on the completions route only
_ROLES = ("system", "developer", "user", "assistant", "tool")
_OWN_RULES = ("seed", "top_logprobs")  # where OpenAI's options differ from ours
_AS_THEY_ARE = (
    *(name for name in SAMPLING_OPTIONS if name not in _OWN_RULES),
    "stop",
    "ignore_eos",
    "regex",
    "choices",
)
_COMMON = (
    *("model", "user", "stream", "stream_options", "n", "seed", "max_tokens", "logprobs", "logit_bias"),
    *("reasoning_effort", "chat_template_kwargs", "continue_final_message", *_AS_THEY_ARE),
)
_CHAT = (
    *("messages", *_COMMON, "max_completion_tokens", "top_logprobs", "response_format"),
    *("tools", "tool_choice", "parallel_tool_calls", "thinking", "add_generation_prompt"),
)

Given = Mapping[str, Any]


@dataclass(frozen=True)
class CompletionRequest:
    model: str
    generations: tuple[Generate, ...]  # one for each choice: n for the first prompt, then n for the next
    n: int
    stream: bool
    include_usage: bool
    user: str  # with the remote address, it names a client, and clients take turns
    logprobs: bool = False
    demands_call: bool = False
    one_call: bool = False  # at most
    echo: bool = False
    generates: bool = True  # false with max_tokens=0, and `generations` then only say what to read

    def echo_of(self, choice: int) -> Echo | None:
        """What has to run before a choice's generation, or in its place."""
        work = self.generations[choice]
        if isinstance(work.prompt, Conversation) or (self.generates and not self.echo):
            return None
        count = work.sampling.top_logprobs if self.echo and self.logprobs else None
        return Echo(work.prompt, count, work.adapter)


def read_chat_request(body: bytearray) -> CompletionRequest:
    given = read_parameters(body, _CHAT)
    with _refusing(given):
        tool_choice, schema = read_tool_choice(given), _schema(given.get("response_format", {"type": "text"}))
        logprobs = check.flag("logprobs", given.get("logprobs", False))
        if given.get("top_logprobs") and not logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.")
        _check_generation_prompt(given)
        work = _work(
            _messages(required(given, "messages")),
            given,
            max_tokens=_max_tokens(given),
            top_logprobs=given.get("top_logprobs"),
            tools=tool_choice.tools,
            schema=tool_choice.call_schema() if tool_choice.demanded else schema,
            thinking=given.get("thinking"),
        )
        if tool_choice.demanded and isinstance(work.prompt, Conversation):  # the schema's JSON is the call
            work = msgspec.structs.replace(work, prompt=msgspec.structs.replace(work.prompt, may_call=False))
        one_call = not check.flag("parallel_tool_calls", given.get("parallel_tool_calls", True))
        completion = _completion_request([work], given, len(body))
        return replace(completion, logprobs=logprobs, demands_call=tool_choice.demanded, one_call=one_call)


def read_completion_request(body: bytearray) -> CompletionRequest:
    given = read_parameters(body, ("prompt", "echo", *_COMMON))
    with _refusing(given):
        alternatives = SAMPLING_OPTIONS["top_logprobs"].checked(check, "logprobs", given.get("logprobs", 0))
        longest = check.whole("max_tokens", given.get("max_tokens", _COMPLETION_TOKENS), 0, 10**12)
        echo, logprobs = check.flag("echo", given.get("echo", False)), "logprobs" in given
        prompts = _prompts(required(given, "prompt"))
        works = (_work(each, given, max_tokens=longest or 1, top_logprobs=alternatives) for each in prompts)
        # A harness takes the last of an echo's logprobs for the reply's, so an end token must have one too.
        generations = [msgspec.structs.replace(work, reports_end=echo and logprobs) for work in works]
        completion = _completion_request(generations, given, len(body))
        return replace(completion, logprobs=logprobs, echo=echo, generates=longest > 0)


@contextlib.contextmanager
def _refusing(given: Given) -> Iterator[None]:
    """Answers a RequestError with 400. A check's message begins with the parameter that it is about."""
    try:
        yield
    except RequestError as error:
        message = in_route_words(str(error))
        subject = message.split()[0]
        raise RouteError(400, message, subject if subject in given else None, "invalid_value") from None


def _work(prompt: object, given: Given, **options: object) -> Generate:
    if "seed" in given:  # OpenAI's is signed
        options["seed"] = check.whole("seed", given["seed"], -(2**63), 2**64 - 1) % 2**64
    options |= {
        name: given.get(name) for name in (*_AS_THEY_ARE, "reasoning_effort", "continue_final_message")
    }
    options["template_options"] = given.get("chat_template_kwargs")
    return checked_generate(prompt, logit_bias=_logit_bias(given.get("logit_bias", {})), **options)


def _logit_bias(bias: object) -> list[tuple[int, object]]:
    """JSON has the ids as strings."""
    if not isinstance(bias, dict) or not all(re.fullmatch("[0-9]{1,10}", key) for key in bias):
        check.refuse("logit_bias", 'like {"50256": -100}, whose keys are the ids of tokens', bias)
    return [(int(token), amount) for token, amount in bias.items()]


def _check_generation_prompt(given: Given) -> None:
    """vLLM wants add_generation_prompt to be false beside continue_final_message, so its clients send it."""
    continues = bool(given.get("continue_final_message"))
    if check.flag("add_generation_prompt", given.get("add_generation_prompt", not continues)) == continues:
        raise unsupported(
            "add_generation_prompt",
            "add_generation_prompt is false with continue_final_message, and true without. Leave it out.",
        )


def _completion_request(generations: list[Generate], given: Given, size: int) -> CompletionRequest:
    n = check.whole("n", given.get("n", 1), 1, max(1, _MOST_CHOICES // len(generations)))
    if n * size > _MOST_COPIED_BYTES:
        raise RequestError(f"n times the body's size is over {_MOST_COPIED_BYTES:,} bytes. Ask for fewer.")
    options = given.get("stream_options", {})
    if not isinstance(options, dict) or options.keys() - {"include_usage", "include_obfuscation"}:
        check.refuse("stream_options", 'like {"include_usage": true}', options)
    return CompletionRequest(
        check.label("model", required(given, "model"), 4096),
        tuple(_reseeded(work, step) for work in generations for step in range(n)),
        n,
        check.flag("stream", given.get("stream", False)),
        check.flag("include_usage", options.get("include_usage") or False),
        str(given.get("user", "")),
    )


def _reseeded(work: Generate, step: int) -> Generate:
    sampling = msgspec.structs.replace(work.sampling, seed=(work.sampling.seed + step) % 2**64)
    return msgspec.structs.replace(work, sampling=sampling)


def _prompts(value: object) -> list[Any]:
    several = isinstance(value, list) and value and isinstance(value[0], str | list)
    prompts = check.items("prompt", value, "", _MOST_CHOICES) if several else [value]
    for prompt in prompts:
        if not isinstance(prompt, str | list) or (prompt and isinstance(prompt[0], dict)):
            check.refuse("prompt", "a string, a list of token ids, or a list of either", value)
    return prompts


def _messages(value: object) -> list[dict[str, Any]]:
    if not isinstance(value, list) or not value or not all(isinstance(each, dict) for each in value):
        check.refuse("messages", 'a list such as [{"role": "user", "content": "Hello"}]', value)
    for index, message in enumerate(value):
        check.choice(f"The role of message {index}", message.get("role"), _ROLES)
        if lacking := [key for key in ("audio", "function_call") if message.get(key)]:
            raise unsupported("messages", f"The {lacking[0]} of message {index} is not supported. Remove it.")
    return [each | {"role": "system"} if each["role"] == "developer" else each for each in value]


def _max_tokens(given: Given) -> int | None:
    names = [name for name in ("max_completion_tokens", "max_tokens") if name in given]
    return min((check.whole(name, given[name], 1, 10**12) for name in names), default=None)


def _schema(response_format: object) -> object:
    match response_format:
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema
    wanted = 'of type "text" or "json_object", or {"type": "json_schema", "json_schema": {"schema": {...}}}'
    return check.refuse("response_format", wanted, response_format)
