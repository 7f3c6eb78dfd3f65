"""Serves the routes under exo/api/hosts, which list, save, check and remove hosts."""

import asyncio

from jupyter_server.auth.decorator import authorized
from tornado import web

from exo_jupyter.cluster.hosts.monitor import HostMonitor
from exo_jupyter.cluster.hosts.saved_hosts import add_saved, remove_saved
from exo_jupyter.protocol.hosts import Host
from exo_jupyter.protocol.status import HostInfo
from exo_jupyter.server.base import Handler, RouteError
from exo_jupyter.server.bodies import read_host


class HostsHandler(Handler):
    @web.authenticated
    @authorized
    async def get(self) -> None:
        self.reply(200, {"hosts": await self.ask(lambda manager: manager.monitor.refresh())})

    @web.authenticated
    @authorized(action="execute")
    async def post(self) -> None:
        host = await asyncio.to_thread(read_host, self.body)
        self.reply(201, await self.ask(lambda manager: _add(manager.monitor, host)))


class HostHandler(Handler):
    @web.authenticated
    @authorized(action="execute")
    async def delete(self, address: str) -> None:
        await self.ask(lambda manager: _remove(manager.monitor, address))
        self.reply_nothing()


class CheckHandler(Handler):
    @web.authenticated
    @authorized(action="execute")
    async def post(self, address: str) -> None:
        """Checks a listed host. To check any other would be to run ssh to wherever the caller says."""
        if not (checked := await self.ask(lambda manager: manager.monitor.check(address))):
            raise _unknown(address)
        self.reply(200, checked)


async def _add(monitor: HostMonitor, host: Host) -> HostInfo:
    async with monitor.editing() as listed:
        if host.address in listed:  # its entry may have settings that the caller cannot see
            message = f"{host.address} is among the hosts already. To change a saved host, remove it first."
            raise RouteError(409, message, code="name_in_use")
        await asyncio.to_thread(add_saved, host)
    return monitor.info(host)


async def _remove(monitor: HostMonitor, address: str) -> None:
    async with monitor.editing() as listed:
        if not (address in listed and listed[address].saved):
            raise _unknown(address)
        await asyncio.to_thread(remove_saved, address)


def _unknown(address: str) -> RouteError:
    return RouteError(404, f"{address[:320]!r} is not a saved host. It may have been removed already.")
