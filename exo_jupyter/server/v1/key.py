"""Authenticates a request under exo/v1 by the API key."""

import secrets

from jupyter_server.auth import IdentityProvider, User
from jupyter_server.base.handlers import JupyterHandler
from tornado import web

from exo_jupyter.protocol.api_key import PREFIX, read_key
from exo_jupyter.protocol.errors import ExoError


class KeyHolder(IdentityProvider):
    """Stands in for the server's provider, for one request that has shown the key."""

    def get_user(self, handler: web.RequestHandler) -> User:
        return User("exo-api-key")

    def is_token_authenticated(self, handler: web.RequestHandler) -> bool:
        """No browser adds the key by itself, so like the token it needs no check of origin or XSRF."""
        return True


def has_key(handler: JupyterHandler) -> bool:
    """Whether the request shows the key. The file is read each time, so that a rotation holds at once."""
    scheme, _, given = handler.request.headers.get("Authorization", "").partition(" ")
    if scheme.lower() not in ("bearer", "token") or not (given := given.strip()).startswith(PREFIX):
        return False
    try:
        key = read_key(handler.settings["exo_key_path"])
    except ExoError as error:
        handler.log.warning("%s", error)
        return False
    return key is not None and secrets.compare_digest(given.encode(errors="replace"), key.encode())
