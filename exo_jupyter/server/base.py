"""Gives all routes a bounded body, the way to the Manager, and errors as JSON."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, cast

import msgspec
from jupyter_server.base.handlers import APIHandler
from tornado import web
from tornado.http1connection import HTTP1Connection

from exo_jupyter.cluster.manager import Manager
from exo_jupyter.cluster.service import Service, StoppingError
from exo_jupyter.protocol.errors import ExoError, LoadError, NameInUseError

PATIENCE_SECONDS = 300  # for a client to send its body, or to take what was written to it


class RouteError(web.HTTPError):
    """An HTTP error.

    `param` names the parameter at fault, `code` is a word for the cause (OpenAI's, where it has one), and
    `failure` is the id under which the server keeps it.
    """

    def __init__(
        self,
        status: int,
        reason: object,
        param: str | None = None,
        code: str | None = None,
        *,
        failure: str | None = None,
    ) -> None:
        self.message, self.param, self.code, self.failure = str(reason), param, code, failure
        super().__init__(status, "%s", self.message)  # its percent signs are no log format


@web.stream_request_body  # tornado would otherwise buffer 512 MiB before anyone is authenticated
class Handler(APIHandler):
    """The base of every HTTP route. It authenticates a request before it takes the body."""

    auth_resource = "exo"
    largest_body = 64 * 1024

    def initialize(self) -> None:
        self.body = bytearray()
        self._gone = asyncio.Event()

    @property
    def service(self) -> Service:
        return cast(Service, self.settings["exo_service"])

    @property
    def connection(self) -> HTTP1Connection:
        return cast(HTTP1Connection, self.request.connection)

    async def prepare(self) -> None:  # type: ignore[override]
        await super().prepare()
        if not self.current_user and self.request.method != "OPTIONS":  # a browser's preflight has no token
            raise web.HTTPError(403)
        length = self.request.headers.get("Content-Length", "")[:20]
        if length.isdecimal() and int(length) > self.largest_body:
            raise self._too_large()
        self.connection.set_body_timeout(PATIENCE_SECONDS)

    def data_received(self, chunk: bytes) -> None:
        if len(self.body) + len(chunk) <= self.largest_body:
            self.body += chunk
        else:  # a chunked body states no length
            self.send_error(413, exc_info=(RouteError, self._too_large(), None))

    async def ask(self, question: Callable[[Manager], Any]) -> Any:
        """Call `question` on the Manager's own loop."""

        async def answer() -> Any:
            result = question(self.service.manager)
            return await result if isinstance(result, Awaitable) else result

        try:
            return await self.service.call(answer)
        except StoppingError as error:
            raise RouteError(503, error, code="server_stopping") from None
        except NameInUseError as error:
            raise RouteError(409, error, code="name_in_use") from None
        except LoadError as error:
            raise RouteError(422, error) from None
        except ExoError as error:
            raise RouteError(404, error, "model", "model_not_found") from None

    async def while_connected(self, work: Awaitable[Any]) -> Any:
        """Awaits `work`, or cancels it and gives None once the caller has left."""
        working, leaving = asyncio.ensure_future(work), asyncio.ensure_future(self._gone.wait())
        try:
            await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
            return working.result() if working.done() else None
        finally:
            working.cancel()
            leaving.cancel()

    def on_connection_close(self) -> None:
        super().on_connection_close()
        self._gone.set()

    def reply(self, status: int, body: object) -> None:
        self.set_status(status)
        self.finish(msgspec.json.encode(body))

    def reply_nothing(self) -> None:
        self.set_status(204)
        self.finish()

    def write_error(self, status_code: int, **kwargs: Any) -> None:
        error = kwargs.get("exc_info", (None, None))[1]
        if isinstance(error, RouteError):
            self.reply(status_code, {"message": error.message, "code": error.code, "failure": error.failure})
        else:
            super().write_error(status_code, **kwargs)

    def _too_large(self) -> RouteError:
        message = f"The body is too large: the limit is {self.largest_body:,} bytes. Shorten it."
        return RouteError(413, message, code="request_too_large")
