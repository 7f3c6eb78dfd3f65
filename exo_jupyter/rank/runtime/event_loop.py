"""Rank 0's loop: hear the Manager, take results, issue commands."""

import time
from collections.abc import Sequence
from functools import partial

from exo_jupyter.protocol.llm.requests import Finished, Output
from exo_jupyter.protocol.messages.rank import (
    Adopt,
    Cancel,
    Delivery,
    Order,
    Produced,
    Rebudget,
    Shutdown,
    Start,
)
from exo_jupyter.protocol.messages.step import Exit, StepResult
from exo_jupyter.rank.distributed.pipeline_parallel import Pipeline
from exo_jupyter.rank.llm.handlers import Desk
from exo_jupyter.rank.runtime.command_stream import Dispatch
from exo_jupyter.rank.runtime.futures import Request, Runner, ending_for
from exo_jupyter.rank.runtime.manager_link import Link
from exo_jupyter.rank.runtime.vitals import Vitals


class Coordinator:
    def __init__(
        self, link: Link, pipeline: Pipeline, dispatch: Dispatch, desk: Desk, vitals: Vitals
    ) -> None:
        self._link = link
        self._pipeline = pipeline
        self._dispatch = dispatch
        self._desk = desk
        self._vitals = vitals
        self._runner = Runner()
        self._requests: dict[int, Request] = {}
        self._gathered: list[Produced] | None = None  # while a step's result is being delivered

    def run(self) -> None:
        while not isinstance(order := self._work_until_order(), Shutdown):
            match order:
                case Start(request):
                    self._runner.spawn(self._serve(order))
                    with self._vitals.working((request,)):  # a template or a tokenizer may hang
                        self._runner.run()
                case Adopt(cache, history, revision):
                    self._desk.shelf.adopt(cache, history, revision)
                case Rebudget(rooms):
                    self._desk.space.set_rooms(rooms)
                case Cancel(request) if request in self._requests:
                    self._requests[request].cancel()
            self._runner.run()
        self._pipeline.issue(Exit())

    def _work_until_order(self) -> Order:
        active = time.perf_counter()
        while (order := self._link.poll()) is None:
            if result := self._pipeline.poll():
                self._deliver(result)
            elif commands := self._dispatch.next_commands():
                for command in commands:
                    self._pipeline.issue(command)
            else:
                self._vitals.expecting = self._dispatch.expecting
                if not (self._dispatch.expecting or self._pipeline.sending()):
                    return self._link.receive()
                if not (result := self._pipeline.wait(time.perf_counter() - active)):
                    continue
                self._deliver(result)
            active = time.perf_counter()
        return order

    def _deliver(self, result: StepResult) -> None:
        gathered = self._gathered = []
        self._dispatch.deliver(result)
        self._gathered = None
        if gathered:
            self._link.send(Delivery(tuple(gathered)))
        self._runner.run()

    async def _serve(self, start: Start) -> None:
        """Whatever happens, the request ends, and only once."""
        request = self._requests[start.request] = Request(start.request, partial(self._send, start.request))
        try:
            await self._desk.serve(request, start.work, start.resumed)
            request.send(Finished("stop"))
        except Exception as error:
            request.send(ending_for(error))
        finally:
            del self._requests[start.request]

    def _send(self, request: int, outputs: Sequence[Output]) -> None:
        produced = Produced(request, tuple(outputs))
        if self._gathered is None:
            self._link.send(Delivery((produced,)))
        else:
            self._gathered.append(produced)
