"""Serves the OpenAI-compatible routes under exo/v1, which the API key opens too."""

import asyncio
import functools
import secrets
from dataclasses import replace
from http.client import responses
from typing import Any

from jupyter_server.auth import IdentityProvider, User
from jupyter_server.auth.decorator import authorized
from jupyter_server.base.handlers import JupyterHandler
from msgspec import structs
from tornado import web
from tornado.iostream import StreamClosedError

from exo_jupyter.cluster.owners import Owner
from exo_jupyter.protocol.api_key import PREFIX, read_key
from exo_jupyter.protocol.errors import ExoError
from exo_jupyter.server.base import PATIENCE_SECONDS, Handler, RouteError
from exo_jupyter.server.v1 import openai_json
from exo_jupyter.server.v1.output_queue import OutputQueue
from exo_jupyter.server.v1.responses import ResponseBuilder
from exo_jupyter.server.v1.served_models import find_served, served_models

_MOST_OPEN = 256
_LONGEST_NAME = 60  # characters of what a client says of itself
_NO_KEY = (
    "The API key is missing or wrong. `exo-jupyter key`, in a terminal of this Jupyter server, shows it."
)


class _KeyHolder(IdentityProvider):
    """Stands in for the server's provider, for one request that has shown the key."""

    def get_user(self, handler: web.RequestHandler) -> User:
        return User("exo-api-key")

    def is_token_authenticated(self, handler: web.RequestHandler) -> bool:
        """No browser adds the key by itself, so like the token it needs no check of origin or XSRF."""
        return True


def _has_key(handler: JupyterHandler) -> bool:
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


class _Handler(Handler):
    largest_body = 8 * 2**20

    @functools.cached_property
    def identity_provider(self) -> IdentityProvider:
        """Lets the API key in.

        The server's own never learns of the key, so the key opens no other route, and sets no cookie.
        """
        return _KeyHolder() if _has_key(self) else super().identity_provider

    def write_error(self, status_code: int, **kwargs: Any) -> None:
        error = kwargs.get("exc_info", (None, None))[1]
        if status_code == 403 and not self.current_user and self.check_host():
            error = RouteError(401, _NO_KEY, code="invalid_api_key")
            self.set_header("WWW-Authenticate", "Bearer")
        elif not isinstance(error, RouteError):
            stated = error.log_message if isinstance(error, web.HTTPError) and not error.args else None
            error = RouteError(status_code, stated or responses.get(status_code, "Error"))
        self.reply(error.status_code, openai_json.error(error))


class ServedModelsHandler(_Handler):
    @web.authenticated
    @authorized
    async def get(self) -> None:
        self.reply(
            200, {"object": "list", "data": list(map(openai_json.model, await self.ask(served_models)))}
        )


class ServedModelHandler(_Handler):
    @web.authenticated
    @authorized
    async def get(self, name: str) -> None:
        self.reply(200, openai_json.model(await self.ask(lambda manager: find_served(manager, name))))


class UnknownHandler(_Handler):
    async def prepare(self) -> None:  # type: ignore[override]
        await super().prepare()
        if self.request.method != "OPTIONS":
            known = "Under exo/v1 there are models, chat/completions and completions."
            raise RouteError(404, f"There is no route {self.request.path[:200]}. {known}", code="unknown_url")


class GenerationHandler(_Handler):
    """Serves chat/completions and completions, which differ only in their `route_format`."""

    def initialize(self, route_format: openai_json.RouteFormat, serving: set[Handler]) -> None:  # type: ignore[override]
        super().initialize()
        self._route_format = route_format
        self._serving = serving

    async def prepare(self) -> None:  # type: ignore[override]
        await super().prepare()
        if self.request.method == "POST":
            if len(self._serving) >= _MOST_OPEN:
                message = f"The server has {_MOST_OPEN} open requests, its limit. Wait for some to finish."
                raise RouteError(429, message, code="rate_limit_exceeded")
            self._serving.add(self)

    @web.authenticated
    @authorized(action="execute")
    async def post(self) -> None:
        if self.connection.stream.closed():  # too early for tornado to have told us
            return
        try:
            await self.while_connected(self._answer())
        except (StreamClosedError, TimeoutError):
            self.connection.close()

    def on_connection_close(self) -> None:
        super().on_connection_close()
        self._serving.discard(self)

    def on_finish(self) -> None:
        self._serving.discard(self)

    async def _answer(self) -> None:
        # A long prompt takes a while to check.
        completion = await asyncio.to_thread(self._route_format.read, self.body)
        self.body = bytearray()
        served = await self.ask(lambda manager: find_served(manager, completion.model))
        adapted = tuple(structs.replace(each, adapter=served.adapter) for each in completion.generations)
        completion = replace(completion, generations=adapted)
        response = ResponseBuilder(self._route_format, completion, served.id)
        self.set_header("Cache-Control", "no-cache")
        self.set_header("X-Accel-Buffering", "no")  # nginx would hold a stream back
        self.set_header(
            "Content-Type", "text/event-stream; charset=utf-8" if completion.stream else "application/json"
        )
        address, owner = self.request.remote_ip or "", self._owner(completion.user)
        with OutputQueue(self.service, served.deployment, completion, address, owner) as outputs:
            if completion.stream:
                async for events in response.events(outputs):
                    await self._send(events)
            else:
                await self._send(await response.whole(outputs))

    def _owner(self, user: str | None) -> Owner:
        program = self.request.headers.get("User-Agent", "").partition(" ")[0]
        known = ", ".join(each[:_LONGEST_NAME] for each in (user, program) if each)
        return Owner(f"HTTP ({known})" if known else "HTTP", "http")

    async def _send(self, data: bytes) -> None:
        """Writes and waits for the client, so that what it has not taken stays under the limits."""
        self.write(data)
        async with asyncio.timeout(PATIENCE_SECONDS):  # wait_for may swallow a cancellation
            await self.flush()


def routes() -> list[tuple[Any, ...]]:
    serving: set[Handler] = set()
    return [
        (r"/exo/v1/models/?", ServedModelsHandler),
        (r"/exo/v1/models/(.+)", ServedModelHandler),
        (
            r"/exo/v1/chat/completions/?",
            GenerationHandler,
            {"route_format": openai_json.CHAT, "serving": serving},
        ),
        (r"/exo/v1/completions/?", GenerationHandler, {"route_format": openai_json.TEXT, "serving": serving}),
        (r"/exo/v1(?:/.*)?", UnknownHandler),
        # lm-evaluation-harness looks for this route of vLLM's, and would take Jupyter's login page for it.
        (r"/exo/tokenizer_info", UnknownHandler),
    ]
