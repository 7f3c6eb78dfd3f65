"""Turns what a user calls a token, an id or its text, into an id."""

from exo_jupyter.client.rpc.model_proxy import ModelProxy
from exo_jupyter.config.validation import checked_token
from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.llm.requests import Converted, Text, Tokenize

_MOST_SHOWN = 8  # pieces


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
