"""Turns what a user calls a token, an id or its text, into an id."""

from exo_jupyter.client.rpc.model_proxy import ModelProxy
from exo_jupyter.config.validation import integer
from exo_jupyter.protocol.checks import Checks
from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.llm.requests import Converted, Text, Tokenize

_LONGEST = 1024  # characters
_MOST_SHOWN = 8  # pieces

_check = Checks(RequestError)


def checked_token(name: str, token: object) -> int | str:
    """What can be checked without a model. `name` is the argument's, for errors."""
    if not isinstance(token, str):
        try:
            return integer(name, token)
        except RequestError:
            _check.refuse(name, "a token's id, or a string that is one token", token)
    if not token:
        raise RequestError(f"{name} is an empty string. Give the text of one token, or its id.")
    return _check.text(name, token, _LONGEST)


def token_id(model: ModelProxy, name: str, token: object) -> int:
    """The id of `token`. A string is read as it would be after other text, so its leading space counts."""
    token = checked_token(name, token)
    if isinstance(token, int):
        model.spell([token])  # refuses an id that the model lacks
        return token
    encoded = model.ask(Tokenize(Text(token), continues=True), Converted).ids
    ids: list[int] = encoded.raw().tolist() if encoded else []
    if len(ids) != 1:
        shown = ids[:_MOST_SHOWN]
        pieces = ", ".join(
            f"{piece!r} ({each})" for piece, each in zip(model.spell(shown), shown, strict=True)
        )
        raise RequestError(
            f"{name} must be one token, but {token!r} is {len(ids)}: {pieces}{', ...' * (ids != shown)}. "
            "Give one of those, by its text or its id."
        )
    return ids[0]
