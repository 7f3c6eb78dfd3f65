"""Sorts a request's parameters into those that are honoured, harmless and refused."""

import reprlib
from collections.abc import Collection, Mapping
from typing import Any

import msgspec

from exo_jupyter.protocol.checks import Checks
from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.server.base import RouteError

check = Checks(RequestError)

# They are about OpenAI's accounts, storage and speed, and cannot change a reply.
_HARMLESS = (
    *("safety_identifier", "metadata", "store", "service_tier", "prediction"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
)
# For each that is lacking: the values that ask for nothing, and what to do about others.
_LACKING: Mapping[str, tuple[tuple[object, ...], str]] = {
    "functions": (([],), "Use tools."),
    "function_call": (("none", "auto"), "Use tool_choice."),
    "modalities": ((["text"],), "Replies are text."),
    "audio": ((), "Replies are text."),
    "verbosity": (("medium",), "Ask for it in the prompt."),
    "moderation": ((), "Leave it out."),
    "web_search_options": ((), "Offer a search as one of tools."),
    "best_of": ((1,), "Use n with logprobs, and choose among the replies."),
    "echo": ((False,), "Only the route completions can echo its prompt."),
    "suffix": (("",), "Write the model's own fill-in-the-middle tokens in the prompt."),
}


def read_parameters(body: bytearray, honoured: Collection[str]) -> dict[str, Any]:
    """The parameters among `honoured` that are given and not null."""
    try:
        given = msgspec.json.decode(body, type=dict[str, Any])
    except RecursionError:
        raise RouteError(400, "The body is too deeply nested. Flatten it.") from None
    except ValueError as error:
        raise RouteError(400, f"The body must be a JSON object ({error}).") from None
    given = {name: value for name, value in given.items() if value is not None}
    for name, value in given.items():
        if name in honoured:
            continue
        if name in _LACKING and value not in _LACKING[name][0]:
            raise unsupported(name, f"{name}={reprlib.repr(value)} is not supported. {_LACKING[name][1]}")
        if name not in _LACKING and name not in _HARMLESS:
            try:
                check.known_options([name], honoured)
            except RequestError as error:
                raise RouteError(400, error, name[:100], "unknown_parameter") from None
    return {name: given[name] for name in honoured if name in given}


def required(given: Mapping[str, Any], name: str) -> Any:
    if name not in given:
        raise RouteError(400, f"The parameter {name} is missing.", name, "missing_required_parameter")
    return given[name]


def in_route_words(message: str) -> str:
    """A refusal, with the routes' name for the one option that Python calls otherwise."""
    return message.replace("template_options", "chat_template_kwargs")


def unsupported(name: str, message: str) -> RouteError:
    return RouteError(400, message, name, "unsupported_value")
