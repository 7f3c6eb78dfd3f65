"""Serves the routes under exo/api, which the sidebar uses."""

import asyncio
from typing import Any

import msgspec
from jupyter_server.auth.decorator import authorized
from tornado import web

from exo_jupyter.cluster.deployment.deployment import Deployment
from exo_jupyter.cluster.manager import Manager
from exo_jupyter.config.load_options import load_options
from exo_jupyter.config.model_cards import catalog_request
from exo_jupyter.protocol.checks import Checks
from exo_jupyter.protocol.errors import ExoError, LoadError
from exo_jupyter.protocol.llm.kv_cache import ClearPrefixes, ListCaches
from exo_jupyter.protocol.llm.requests import Output
from exo_jupyter.protocol.messages.client import Load, MakePlan, ModelRef
from exo_jupyter.server.base import Handler, RouteError
from exo_jupyter.server.code import load_code
from exo_jupyter.server.events import EventsHandler

_RANK_SECONDS = 10


class ModelsHandler(Handler):
    @web.authenticated
    @authorized
    async def get(self) -> None:
        self.reply(200, {"models": await self.ask(Manager.models)})

    @web.authenticated
    @authorized(action="execute")
    async def post(self) -> None:
        """Loads a model, and answers when it is ready. If the caller leaves it goes on; DELETE cancels it."""
        request = await asyncio.to_thread(_parse_load, self.body)  # it reads cards and hostfiles
        loaded = await self.ask(lambda manager: manager.load(request))
        self.reply(201 if loaded.started else 200, loaded.info)


class ModelHandler(Handler):
    @web.authenticated
    @authorized
    async def get(self, name: str) -> None:
        self.reply(200, await self.ask(lambda manager: manager.find(ModelRef(name)).info()))

    @web.authenticated
    @authorized(action="execute")
    async def delete(self, name: str) -> None:
        await self.ask(lambda manager: manager.unload(ModelRef(name)))
        self.set_status(204)
        self.finish()


class RestartHandler(Handler):
    @web.authenticated
    @authorized(action="execute")
    async def post(self, name: str) -> None:
        self.reply(202, await self.ask(lambda manager: manager.restart(ModelRef(name))))


class LogHandler(Handler):
    @web.authenticated
    @authorized
    async def get(self, name: str) -> None:
        self.reply(200, {"lines": await self.ask(lambda manager: manager.logs(ModelRef(name)))})


class CodeHandler(Handler):
    @web.authenticated
    @authorized(action="execute")  # it quotes the hosts' ssh options
    async def get(self, name: str) -> None:
        self.reply(200, {"code": await self.ask(lambda manager: load_code(manager.find(ModelRef(name))))})


class CachesHandler(Handler):
    @web.authenticated
    @authorized
    async def get(self, name: str) -> None:
        listed = await self.ask(lambda manager: _ask_rank(manager.find(ModelRef(name)), ListCaches()))
        caches = [  # without their tokens, which are someone's conversation
            {"kind": each.kind, "tokens": len(each.tokens), "rank_bytes": each.rank_bytes}
            for each in listed.caches
        ]
        self.reply(200, {"caches": caches})


class PrefixesHandler(Handler):
    @web.authenticated
    @authorized(action="execute")
    async def delete(self, name: str) -> None:
        await self.ask(lambda manager: _ask_rank(manager.find(ModelRef(name)), ClearPrefixes()))
        self.set_status(204)
        self.finish()


class RequestHandler(Handler):
    @web.authenticated
    @authorized(action="execute")
    async def delete(self, ticket: str) -> None:
        """Cancels a request. One may end at any moment, so it is no error that it has."""
        self.reply(200, {"cancelled": await self.ask(lambda manager: manager.revoke(ticket))})


class PlanHandler(Handler):
    @web.authenticated
    @authorized(action="execute")
    async def post(self) -> None:
        request = MakePlan((await asyncio.to_thread(_parse_load, self.body)).options, {})
        if plan := await self.while_connected(self.ask(lambda manager: manager.plan(request))):
            self.reply(200, msgspec.structs.asdict(plan))


class HostsHandler(Handler):
    @web.authenticated
    @authorized
    async def get(self) -> None:
        self.reply(200, {"hosts": await self.ask(lambda manager: manager.monitor.refresh())})


class CatalogHandler(Handler):
    @web.authenticated
    @authorized
    async def get(self) -> None:
        """Fits the cards to the saved hosts. To name others would be to run ssh with the caller's options."""
        request = await asyncio.to_thread(catalog_request, None)
        info = await self.ask(lambda manager: manager.catalog(request))
        cards = [fit.fields() for fit in info.cards]
        self.reply(200, {"cards": cards, "hosts": info.hosts, "problems": info.problems})


async def _ask_rank(deployment: Deployment, work: ListCaches | ClearPrefixes) -> Output:
    """Runs the work on rank 0, and gives its ending. It waits behind the current step, and for a restart."""
    try:
        async with asyncio.timeout(_RANK_SECONDS):
            return (await deployment.ask(work))[-1]
    except TimeoutError:
        raise RouteError(503, f"The ranks did not answer within {_RANK_SECONDS} s. Try again.") from None
    except ExoError as error:
        raise RouteError(503, error) from None


def _parse_load(body: bytearray) -> Load:
    try:
        given = msgspec.json.decode(body, type=dict[str, Any])
    except (ValueError, RecursionError) as error:
        example = '{"source": "HuggingFaceTB/SmolLM2-135M-Instruct", "ranks": 2}'
        raise RouteError(400, f"The body must be a JSON object such as {example} ({error}).") from None
    try:
        replace = Checks(LoadError).flag("replace", given.pop("replace", False))
        return Load(load_options(given), "always" if replace else "never", {})
    except LoadError as error:
        raise RouteError(400, error) from None


ROUTES = [
    (r"/exo/api/models/?", ModelsHandler),
    (r"/exo/api/models/([^/]+)", ModelHandler),
    (r"/exo/api/models/([^/]+)/restart", RestartHandler),
    (r"/exo/api/models/([^/]+)/log", LogHandler),
    (r"/exo/api/models/([^/]+)/code", CodeHandler),
    (r"/exo/api/models/([^/]+)/caches", CachesHandler),
    (r"/exo/api/models/([^/]+)/prefixes", PrefixesHandler),
    (r"/exo/api/requests/([^/]+)", RequestHandler),
    (r"/exo/api/plan/?", PlanHandler),
    (r"/exo/api/hosts/?", HostsHandler),
    (r"/exo/api/events/?", EventsHandler),
    (r"/exo/api/catalog/?", CatalogHandler),
]
