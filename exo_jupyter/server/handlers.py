"""Serves the routes under exo/api that concern models, and lists all that the sidebar uses."""

import asyncio
from collections.abc import Callable
from typing import Any, cast

import msgspec
from jupyter_server.auth.decorator import authorized
from tornado import web

from exo_jupyter.cluster.deployment.deployment import Deployment
from exo_jupyter.cluster.deployment.replacement import name_in_use
from exo_jupyter.cluster.manager import Manager
from exo_jupyter.config.model_cards import catalog_request
from exo_jupyter.protocol.errors import ExoError, LoadError
from exo_jupyter.protocol.llm.kv_cache import CacheList, ClearPrefixes, ListCaches
from exo_jupyter.protocol.llm.requests import Output
from exo_jupyter.protocol.messages.client import MakePlan, ModelRef
from exo_jupyter.protocol.status import LogLine
from exo_jupyter.protocol.widget_parts import widget_part
from exo_jupyter.server.actions import Actions, shown
from exo_jupyter.server.base import Handler, RouteError
from exo_jupyter.server.bodies import LoadBody, read_load
from exo_jupyter.server.code import load_code
from exo_jupyter.server.events import EventsHandler
from exo_jupyter.server.host_handlers import CheckHandler, HostHandler, HostsHandler

_RANK_SECONDS = 10


class _Handler(Handler):
    @property
    def actions(self) -> Actions:
        return cast(Actions, self.settings["exo_actions"])

    def target(self, name: str) -> ModelRef:
        return ModelRef(name, self.get_query_argument("id", None))

    async def ask_model(self, name: str, question: Callable[[Deployment], Any]) -> Any:
        """Call `question`, on the Manager's loop, with the load that this request names."""
        target = self.target(name)
        return await self.ask(lambda manager: question(shown(manager, target)))

    async def name_owners(self) -> None:
        paths = await self.settings["exo_notebooks"].paths()
        await self.ask(lambda manager: manager.name_owners(paths))

    async def load_body(self) -> LoadBody:
        return await asyncio.to_thread(read_load, self.body, self.settings["serverapp"].root_dir)


class ModelsHandler(_Handler):
    @web.authenticated
    @authorized
    async def get(self) -> None:
        await self.name_owners()
        self.reply(200, {"models": await self.ask(Manager.models)})

    @web.authenticated
    @authorized(action="execute")
    async def post(self) -> None:
        """Loads a model, and answers when it is ready. If the caller leaves it goes on; DELETE cancels it."""
        body = await self.load_body()
        loaded = await self.ask(lambda _: self.actions.load(body))
        self.reply(201 if loaded.started else 200, loaded.info)


class ModelHandler(_Handler):
    @web.authenticated
    @authorized
    async def get(self, name: str) -> None:
        await self.name_owners()
        self.reply(200, await self.ask_model(name, self.service.manager.describe))

    @web.authenticated
    @authorized(action="execute")
    async def delete(self, name: str) -> None:
        target = self.target(name)
        only_loading = self.get_query_argument("loading", "") == "1"
        await self.ask(lambda _: self.actions.unload(target, only_loading=only_loading))
        self.reply_nothing()


class RestartHandler(_Handler):
    @web.authenticated
    @authorized(action="execute")
    async def post(self, name: str) -> None:
        target = self.target(name)
        self.reply(202, await self.ask(lambda _: self.actions.restart(target)))


class LogHandler(_Handler):
    @web.authenticated
    @authorized
    async def get(self, name: str) -> None:
        target = self.target(name)

        def lines(manager: Manager) -> list[LogLine]:
            if target.id is None:
                return manager.logs(target)
            return list(shown(manager, target, or_ended=True).log.lines)

        self.reply(200, {"lines": await self.ask(lines)})


class CodeHandler(_Handler):
    @web.authenticated
    @authorized(action="execute")  # it quotes the hosts' ssh options
    async def get(self, name: str) -> None:
        self.reply(200, {"code": await self.ask_model(name, load_code)})


class CachesHandler(_Handler):
    @web.authenticated
    @authorized
    async def get(self, name: str) -> None:
        await self.name_owners()
        self.reply(200, {"caches": await self.ask_model(name, _caches)})


class PrefixesHandler(_Handler):
    @web.authenticated
    @authorized(action="execute")
    async def delete(self, name: str) -> None:
        await self.ask_model(name, lambda deployment: _ask_rank(deployment, ClearPrefixes()))
        self.reply_nothing()


class RequestHandler(Handler):
    @web.authenticated
    @authorized(action="execute")
    async def delete(self, ticket: str) -> None:
        """Cancels a request. One may end at any moment, so it is no error that it has."""
        self.reply(200, {"cancelled": await self.ask(lambda manager: manager.revoke(ticket))})


class PartHandler(Handler):
    @web.authenticated
    @authorized
    async def get(self, file: str) -> None:
        """Gives a widget its maths or its highlighting, which a kernel that runs a cell cannot."""
        try:
            source = await asyncio.to_thread(widget_part, file)
        except ExoError as error:
            raise RouteError(404, error) from None
        self.set_header("Cache-Control", "private, max-age=31536000, immutable")
        self.finish(source, set_content_type="text/javascript; charset=utf-8")


class FailureHandler(Handler):
    @web.authenticated
    @authorized(action="execute")
    async def delete(self, failure: str) -> None:
        await self.ask(lambda manager: manager.failures.dismiss(failure))
        self.reply_nothing()


class FailureLogHandler(Handler):
    @web.authenticated
    @authorized
    async def get(self, failure: str) -> None:
        if (lines := await self.ask(lambda manager: manager.failures.log(failure))) is None:
            raise RouteError(404, "This failure has been dismissed, and its log with it.")
        self.reply(200, {"lines": lines})


class PlanHandler(_Handler):
    @web.authenticated
    @authorized(action="execute")
    async def post(self) -> None:
        body = await self.load_body()
        if plan := await self.while_connected(self.ask(lambda manager: _plan(manager, body))):
            self.reply(200, plan)


class CatalogHandler(Handler):
    @web.authenticated
    @authorized
    async def get(self) -> None:
        """Fits the cards to the saved hosts. To name others would be to run ssh with the caller's options."""
        request = await asyncio.to_thread(catalog_request, None, {})
        info = await self.ask(lambda manager: manager.catalog(request))
        cards = [fit.fields() for fit in info.cards]
        self.reply(200, {"cards": cards, "hosts": info.hosts, "problems": info.problems})


async def _plan(manager: Manager, body: LoadBody) -> dict[str, Any]:
    try:
        plan = await manager.plan(MakePlan(body.options, {}))
    except LoadError as error:
        raise RouteError(422, body.explain(error)) from None
    in_use = name_in_use(body.options, manager.holders(body.options.name))
    return msgspec.structs.asdict(plan) | {"name_in_use": in_use}


async def _caches(deployment: Deployment) -> list[dict[str, Any]]:
    """The largest first, and without their tokens, which are someone's conversation."""
    listed = await _ask_rank(deployment, ListCaches())
    assert isinstance(listed, CacheList)
    return [
        {
            "kind": each.kind,
            "tokens": len(each.tokens),
            "rank_bytes": each.rank_bytes,
            "owner": "" if each.cache is None else deployment.owner_of(each.cache),
        }
        for each in sorted(listed.caches, key=lambda each: (-sum(each.rank_bytes), -len(each.tokens)))
    ]


async def _ask_rank(deployment: Deployment, work: ListCaches | ClearPrefixes) -> Output:
    """Runs the work on rank 0, and gives its ending. It waits behind the current step, and for a restart."""
    try:
        async with asyncio.timeout(_RANK_SECONDS):
            return (await deployment.ask(work))[-1]
    except TimeoutError:
        raise RouteError(503, f"The ranks did not answer within {_RANK_SECONDS} s. Try again.") from None
    except ExoError as error:
        raise RouteError(503, error) from None


ROUTES = [
    (r"/exo/api/models/?", ModelsHandler),
    (r"/exo/api/models/([^/]+)", ModelHandler),
    (r"/exo/api/models/([^/]+)/restart", RestartHandler),
    (r"/exo/api/models/([^/]+)/log", LogHandler),
    (r"/exo/api/models/([^/]+)/code", CodeHandler),
    (r"/exo/api/models/([^/]+)/caches", CachesHandler),
    (r"/exo/api/models/([^/]+)/prefixes", PrefixesHandler),
    (r"/exo/api/requests/([^/]+)", RequestHandler),
    (r"/exo/api/failures/([^/]+)", FailureHandler),
    (r"/exo/api/failures/([^/]+)/log", FailureLogHandler),
    (r"/exo/api/parts/([^/]+)", PartHandler),
    (r"/exo/api/plan/?", PlanHandler),
    (r"/exo/api/hosts/?", HostsHandler),
    (r"/exo/api/hosts/([^/]+)", HostHandler),
    (r"/exo/api/hosts/([^/]+)/check", CheckHandler),
    (r"/exo/api/events/?", EventsHandler),
    (r"/exo/api/catalog/?", CatalogHandler),
]
