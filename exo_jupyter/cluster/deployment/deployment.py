"""A deployment is one load of a model, from its options to its end, through any relaunches."""

import asyncio
import contextlib
import secrets
import time
import traceback
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import msgspec

from exo_jupyter.cluster.deployment.cache_swap import CacheSwap
from exo_jupyter.cluster.deployment.prepare import Preparation, Prepared
from exo_jupyter.cluster.deployment.request_log import OWN_CLIENT, RequestLog
from exo_jupyter.cluster.deployment.restarts import Restarts
from exo_jupyter.cluster.deployment.supervisor import Job, Loss
from exo_jupyter.cluster.hosts.agent_pool import AgentPool
from exo_jupyter.cluster.hosts.saved_hosts import are_the_same
from exo_jupyter.cluster.model_log import LoadProgress, ModelLog
from exo_jupyter.cluster.owners import Owner
from exo_jupyter.cluster.weights.local_folder import altered_files, changed_files, require_unaltered
from exo_jupyter.config.load_options import call_for_gradients
from exo_jupyter.planning.memory_sharing import Tenant
from exo_jupyter.protocol.errors import (
    NO_GRADIENTS_AS_LOADED,
    RANK_CRASHED,
    ExoError,
    Failure,
    LoadError,
    RankError,
    RequestError,
)
from exo_jupyter.protocol.files import File
from exo_jupyter.protocol.hosts import LOCALHOST
from exo_jupyter.protocol.llm.interventions import HookCode
from exo_jupyter.protocol.llm.requests import Ending, Notice, Output, TraceRequest, Work
from exo_jupyter.protocol.load_options import LoadOptions
from exo_jupyter.protocol.status import Action, ModelInfo, Status
from exo_jupyter.protocol.timeouts import timeouts

# For remote hosts to confirm that their processes are gone. One that is cut off ends them by itself.
_GENTLE_SECONDS, _ABRUPT_SECONDS = 10.0, 1.5

_Lose = Callable[[Loss | LoadError | None], None]  # None: the ranks are stopped on purpose


class Submission(NamedTuple):
    """Steers one request. Once that has ended, neither function does anything."""

    cancel: Callable[[], None]
    set_paused: Callable[[bool], None]


class Deployment:
    """Keeps one model served: it launches a Job, and another whenever that is lost or stopped.

    The requests and held caches are its own, and so outlast the ranks. It starts loading when it is made.

    Attributes:
        identity: Equal for loads that give the same results. It is empty until it has been ready.
        users: The connected clients that have loaded it or sent it work.
        settled: Set once it is ready, or has ended without getting there.
        ending: Why it is ending, from the moment that is decided. `status` changes when the ranks are gone.
        suspended_for: The replacement that has its memory. Its requests and caches wait for `resume`.
    """

    def __init__(
        self,
        options: LoadOptions,
        hub_settings: Mapping[str, str],
        make_room: Callable[["Deployment", Prepared], Awaitable[None]],
        take_over: Callable[["Deployment"], None],
        tenants: Callable[[], list[Tenant]],
    ) -> None:
        """`make_room` comes before its ranks start, and `take_over` once they work. Either may refuse."""
        self.options = options
        self.id = secrets.token_hex(8)
        self.identity = ""
        self.was_replaced = False  # while it ran
        self.status: Status = "loading"
        self.ending: Failure | None = None
        self.users: set[Owner] = set()
        self.settled = asyncio.Event()
        self.log = ModelLog()
        self.progress = LoadProgress(self.log)
        self.hub_settings = hub_settings
        self.suspended_for: Deployment | None = None
        self._make_room = make_room
        self._take_over = take_over
        self.preparation = Preparation(options, hub_settings, self.progress, tenants)
        self._request_log = RequestLog()
        self._swap = CacheSwap()
        self._is_restart_due = False  # from when one is asked for, until it is ready again or was refused
        self._stopping = asyncio.Lock()  # one restart or suspension at a time
        self._changed = asyncio.Event()  # set and replaced whenever something that `_until` reads changes
        # Of the current launch, each from when it exists until the ranks are gone.
        self._pool: AgentPool | None = None
        self._planned: Prepared | None = None
        self._job: Job | None = None
        self._shares: Mapping[str, int] = {}  # of each host's spare memory
        self._prepared: Prepared | None = None  # of the last launch that became ready
        self._has_chat_template = False
        self._adapter_digests: dict[str, str] = {}
        self._restarts = Restarts(options.name, options.restarts)
        self.planned_at = 0.0  # when its latest launch began
        self._final_status: asyncio.Future[Status] = asyncio.get_running_loop().create_future()
        self._lose: _Lose = lambda _: None  # ends the current launch
        self._life = asyncio.create_task(self._live())

    @property
    def is_busy(self) -> bool:
        return self.status in ("loading", "restarting") or len(self._request_log) > 0

    @property
    def has_failed(self) -> bool:
        """Whether it ends by a failure, rather than because it was unloaded, cancelled or replaced."""
        return self._final_status.done() and self._final_status.result() == "failed"

    @property
    def action(self) -> Action:
        if self.ending and not self.has_failed and self.status != "stopped":
            return "unloading"
        return "restarting" if self._is_restart_due else ""

    @contextlib.contextmanager
    def being_loaded_again(self) -> Iterator[None]:
        """Within this, a model that has failed shows that it is restarting."""
        self._is_restart_due = True
        try:
            yield
        finally:
            self._is_restart_due = False

    def interruption(self) -> str:
        """Why its requests have to wait now, if they do."""
        name, loss = self.options.name, self._restarts.loss
        if self.status != "restarting":
            return f"The model {name!r} is loading." * (self.status == "loading")
        if self.suspended_for:
            return f"The model {name!r} is being replaced."
        headline = str(loss or "").partition("\n")[0]
        return f"The model {name!r} is restarting. {headline}".strip()

    def differences(self, options: LoadOptions) -> list[str]:
        """How it differs from what `options` ask for. One rank on one host is the same, asked for or not."""
        mine, prepared = self.options, self._prepared
        if prepared and len(prepared.info.hosts) == 1 and {mine.ranks, options.ranks} == {1, None}:
            mine = msgspec.structs.replace(mine, ranks=options.ranks)
        if are_the_same(mine.hosts, options.hosts):
            mine = msgspec.structs.replace(mine, hosts=options.hosts)
        changed = prepared and any(changed_files(each) for each in prepared.manifests if not each.revision)
        differences = mine.differences(options) + ["files that have changed since"] * bool(changed)
        if prepared and mine.draft and mine.draft == options.draft:
            if not prepared.draft:
                differences.append("its draft left out by a relaunch")
            elif not prepared.draft.revision and changed_files(prepared.draft):
                differences.append("a draft whose files have changed since")
        return differences

    def altered_files(self) -> list[File]:
        """Its folders' changed files. While there are any, only the running ranks have this model."""
        manifests = self._prepared.manifests if self._prepared else []
        return [file for each in manifests for file in altered_files(each)]

    def submit(
        self,
        work: Work,
        deliver: Callable[[Output], None],
        hooks: Sequence[HookCode] = (),
        user: Owner | None = None,
        ticket: str = "",
        client: int = OWN_CLIENT,
        paused: bool = False,
    ) -> Submission:
        """Queue a request. Each `client` gets its turns on the ranks, and has a quota in the queue."""
        if self.ending:
            raise self.ending.error()
        requests = self._request_log
        if isinstance(work, TraceRequest) and work.gradient:
            deliver = partial(self._deliver_with_remedy, deliver)
        request = requests.submit(work, deliver, hooks, user, ticket, client, paused)
        return Submission(partial(requests.cancel, request), partial(requests.set_paused, request))

    def _deliver_with_remedy(self, deliver: Callable[[Output], None], output: Output) -> None:
        """The ranks know why they have no gradients, but not how they were loaded."""
        if (
            isinstance(output, Failure)
            and output.code == NO_GRADIENTS_AS_LOADED
            and (prepared := self._prepared)
            and (line := call_for_gradients(self.options, prepared.facts))
        ):
            remedy = f"This loads the model again, for everyone who uses it, so that it has them:\n{line}"
            output = msgspec.structs.replace(output, message=f"{output.message} {remedy}")
        deliver(output)

    async def ask(self, work: Work) -> list[Output]:
        """Run a request to its end, and return its outputs. Raises the error that it fails with."""
        queue: asyncio.Queue[Output] = asyncio.Queue()
        submission = self.submit(work, queue.put_nowait)
        try:
            outputs = [await queue.get()]
            while not isinstance(outputs[-1], Ending):
                outputs.append(await queue.get())
        finally:
            submission.cancel()
        if isinstance(outputs[-1], Failure):
            raise outputs[-1].error()
        return outputs

    def begin_map(self, ticket: str, owner: Owner, total: int) -> Callable[[], None]:
        """Show and cancel the requests with this ticket as one, until the result is called."""
        self._request_log.begin_map(ticket, owner, total)
        return partial(self._request_log.end_map, ticket)

    def owner_of(self, cache: int) -> str:
        owner = self._request_log.cache_log.owner_of(cache)
        return owner.name if owner else ""

    def revoke(self, ticket: str) -> bool:
        return self._request_log.revoke(ticket)

    async def restart(self) -> None:
        """Begin to launch new ranks, if it is ready. Its requests and held caches carry on there.

        Raises LoadError, with the ranks untouched, if it can be seen that something would be lost.
        """
        job = self._job
        async with self._stopping:
            if not self._is_serving(job):
                return
            self._is_restart_due = True
            try:
                await self._unless_ended(self._restart(job))
            except BaseException as error:
                self._is_restart_due = False
                if not isinstance(error, ExoError):
                    raise
                self.log.add(message := f"{self.options.name!r} was not restarted. {error}")
                raise LoadError(message) from None

    async def suspend(self, replacement: "Deployment") -> None:
        """Stop its ranks until `resume`. Raises LoadError, with them untouched, if a cache would be lost."""
        async with self._stopping:
            if self._is_serving(self._job) and not self.altered_files():  # else there is no way back
                await self._swap_out()
            self.suspended_for = replacement
            self.log.add("Stopping the ranks, to make room for a replacement.")
            self._stop_ranks()
        await self._until(lambda: self._pool is None)

    def resume(self) -> None:
        self.suspended_for = None
        self._restarts.note_intended("Its ranks were stopped for a replacement that did not load.")
        self._note_change()

    async def recovered(self) -> None:
        """Return once it is ready, or ending."""
        await self._until(lambda: self.status == "ready" or bool(self.ending))

    def forget(self, user: Owner) -> None:
        self.users.discard(user)
        if not self.ending:
            self._request_log.forget(user)

    def end(self, reason: str, code: str) -> None:
        """Begin to stop. `reason` completes "The model ...", for those who still try to use it.

        `code` is for those who wait for it to load.
        """
        message = f"The model {self.options.name!r} {reason}."
        self._decide(
            "stopped", LoadError(message, code=code) if self.status == "loading" else RequestError(message)
        )
        if self.status == "failed":
            self.status = "stopped"

    async def ended(self) -> None:
        await asyncio.shield(self._life)

    def tenants(self) -> list[Tenant]:
        if not self._planned:
            return []
        plan, job = self._planned.plan, self._job
        held = [rank.memory for rank in job.ranks()] if job else [0] * len(plan.ranks)
        return [
            Tenant(
                self.options.name, rank.host, reserved=rank.memory, held=memory, spare=plan.spare[rank.host]
            )
            for rank, memory in zip(plan.ranks, held, strict=True)
        ]

    def use_spare_memory(self, shares: Mapping[str, int]) -> None:
        self._shares = shares
        if self._job:
            self._job.use_spare_memory(shares)

    def info(self) -> ModelInfo:
        prepared, job = self._planned or self._prepared, self._job
        plan, adapters = (prepared.info, prepared.adapters) if prepared else (None, ())
        running, more_running = self._request_log.running()
        return ModelInfo(
            name=self.options.name,
            id=self.id,
            identity=self.identity,
            source=self.options.source,
            revision=plan.revision if plan else None,
            status=self.status,
            error=self.ending.message if self.ending and self.status == "failed" else None,
            model_type=plan.model_type if plan else "",
            n_layers=plan.n_layers if plan else 0,
            vocab_size=prepared.facts.structure.vocab_size if prepared else 0,
            context=plan.context if plan else 0,
            dtype=self.options.dtype,
            bits=self.options.bits,
            cache_bits=self.options.cache_bits,
            draft=self.options.draft if not plan or plan.draft else None,
            adapters=tuple(each.info(self._adapter_digests.get(each.name, "")) for each in adapters),
            base=plan.base if plan else None,
            base_revision=prepared.manifest.revision if prepared and prepared.info.base else None,
            has_chat_template=self._has_chat_template,
            engine_note=plan.engine_note if plan else "",
            warning=plan.warning if plan else "",
            paused=self._request_log.paused and not self.ending,
            transport=plan.transport.name if plan else None,
            exposure=plan.transport.exposure if plan else "",
            ranks=job.ranks() if job else (),
            stages=self.progress.snapshot() if self.status in ("loading", "restarting") else (),
            requests=len(self._request_log),
            restarts=self._restarts.total,
            last_loss=str(self._restarts.loss) if self._restarts.loss else None,
            slowest_rank=job.slowest_rank() if job else None,
            left_out=tuple(host for host in plan.hosts if host.left_out) if plan else (),
            running=running,
            more_running=more_running,
            tokens_per_second=self._request_log.throughput.rate() if self.status == "ready" else 0.0,
            generated_tokens=self._request_log.throughput.total,
            held_caches=len(self._request_log.cache_log),
            action=self.action,
        )

    async def _live(self) -> None:
        """Launch until the model ends. Nothing cancels this task, so the clean-up always runs to its end."""
        suspect = None
        try:
            while not self.ending:
                suspect = await self._attempt(suspect)
                await self._until(lambda: not self.suspended_for or bool(self.ending))
        except Exception as error:
            self._decide("failed", self._internal(error))
        assert self.ending
        self._pool = self._planned = self._job = None
        self.status = self._final_status.result()
        self.preparation.close()
        self._request_log.fail(self.ending)
        self._swap.clear()
        self.settled.set()
        self._note_change()

    async def _attempt(self, suspect: str | None) -> str | None:
        """One launch, until it is lost or the model ends. Returns the host that the next should avoid."""
        lost: asyncio.Future[Loss | LoadError | None] = asyncio.get_running_loop().create_future()

        def lose(cause: Loss | LoadError | None) -> None:
            if not lost.done():
                lost.set_result(cause)

        self._lose = lose
        self.progress.clear()
        self.planned_at = time.monotonic()
        pool = self._pool = AgentPool(self.hub_settings)
        starting = asyncio.create_task(self._start(pool, suspect, lose))
        endings: list[asyncio.Future[Any]] = [lost, self._final_status]
        await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
        starting.cancel()
        was_ready = self.status == "ready"
        cause = lost.result() if lost.done() else None
        culprits = self._investigate(cause) if isinstance(cause, Loss) else {}
        self._request_log.detach(cause.error if isinstance(cause, Loss) else None)
        if cause and not self.ending:
            self._respond_to(cause, culprits, pool)
        elif not self.ending:
            self._respond_to_request()
        await asyncio.wait([starting])
        gently = was_ready and not cause
        try:
            if self._job:
                await self._job.stop(gently=gently)
        finally:
            await pool.close((_GENTLE_SECONDS if gently else _ABRUPT_SECONDS) if self._job else 0)
        self._pool = self._planned = self._job = None
        self._note_change()
        if not was_ready and cause:
            await asyncio.wait([self._final_status], timeout=timeouts().retry)
        return cause.suspect if isinstance(cause, Loss) else None

    async def _start(self, pool: AgentPool, suspect: str | None, lose: _Lose) -> None:
        """The steps of a launch: plan, bring the files, make room, start a job, and give it the requests."""
        requests = self._request_log
        requests.pause()
        try:
            prepared = self._planned = await self.preparation.plan_launch(pool, suspect)
            used = {rank.host for rank in prepared.plan.ranks}
            wiring = await pool.wire(used, self.options.interface)
            supplied = await self.preparation.supply(pool, prepared)
            await pool.dismiss(keep=used - {LOCALHOST})
            await self._make_room(self, prepared)  # only now, so that a mistake costs no running model
            if exposure := prepared.info.transport.exposure:
                self.log.add(exposure)
            job = self._job = Job(self.options, prepared, pool, wiring, self.progress, lose)
            await job.start(supplied)
            job.serve(requests, self._shares)
            problems = await self._swap.swap_in(requests.ask, requests.cache_log.untraceable())
            if self.ending or self.suspended_for:  # this task is about to be cancelled
                return
            self._take_over(self)
        except Exception as error:
            lose(
                LoadError(str(error), code=error.code)
                if isinstance(error, ExoError)
                else self._internal(error)
            )
        else:
            self._prepared, self._has_chat_template = prepared, job.has_chat_template
            self.identity, self._adapter_digests = prepared.identity(self.options), job.adapter_digests
            for cache in filter(problems.__getitem__, problems):
                why = f"it was set aside and could not be put back ({problems[cache].rstrip('.')})"
                requests.cache_log.give_up(cache, why)
            self._swap.clear()
            requests.resume(present={cache for cache, problem in problems.items() if not problem})
            self.status, self._is_restart_due = "ready", False
            self._restarts.note_ready()
            self.settled.set()
            self._note_change()

    def _is_serving(self, job: Job | None) -> bool:
        return self.status == "ready" and job is self._job and not (self.ending or self.suspended_for)

    async def _restart(self, job: Job | None) -> None:
        """Stop the ranks, but only after every step of a launch that needs no rank has worked."""
        assert self._prepared
        for manifest in self._prepared.manifests:
            require_unaltered(manifest)
        async with AgentPool(self.hub_settings) as pool:
            prepared = await self.preparation.plan_launch(pool)
            await self.preparation.supply(pool, prepared)
        if self._is_serving(job):  # else a loss has already brought new ranks
            await self._swap_out(prepared.plan.limits.context)
        if self._is_serving(job):
            self._stop_ranks()

    async def _swap_out(self, context: int | None = None) -> None:
        """Pause the requests, and set caches aside, for ranks with this context. A refusal undoes both."""
        job = self._job

        async def ask(work: Work) -> list[Output]:
            if not self._is_serving(job):
                raise RankError("The ranks are gone.")
            return await self._request_log.ask(work)

        self._request_log.pause()
        try:
            with contextlib.suppress(RankError):  # what has been set aside until then still comes back
                await self._swap.swap_out(ask, self._request_log.cache_log.untraceable)
            if context and (self._swap.longest > context or self._request_log.outgrows(context)):
                raise LoadError(
                    f"It would come back with a context of only {context:,} tokens, too few for a cache or a "
                    "request that it has. Free some memory, and check its hosts with `%exo doctor`."
                )
        except BaseException:
            if self._is_serving(job):
                self._swap.clear()
                self._request_log.resume()
            raise

    def _stop_ranks(self) -> None:
        # At once: a cache that changed from now on would not have been set aside.
        self._request_log.detach(None)
        self._lose(None)

    async def _unless_ended(self, coroutine: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(coroutine)
        endings: list[asyncio.Future[Any]] = [task, self._final_status]
        try:
            await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
        finally:
            task.cancel()
            await asyncio.wait([task])
        if not task.cancelled():
            task.result()

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await self._changed.wait()

    def _note_change(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    def _investigate(self, loss: Loss) -> dict[int, Failure]:
        """The requests that are blamed for a loss, with their endings. It must come before `detach`."""
        requests, error = self._request_log, loss.error

        def failure(why: str, code: str | None = None) -> Failure:
            return Failure("rank", f"{error}\n{why}", error.rank, error.host, code)

        hooked = failure("This request's Hook or Read ran on that rank, so it is not run again.")
        culprits = dict.fromkeys(requests.hooked_at(error.rank), hooked)
        if loss.is_own and (attempt := requests.attempt):
            self._restarts.refund(attempt.earlier_loss)
            why = (
                "The ranks were running only this request, to find what had crashed one before. So it is not "
                "run again, but the model is being restarted. Change the request before you repeat it."
            )
            return {attempt.request: failure(why, RANK_CRASHED)} | culprits
        if loss.is_own:
            requests.suspect(error)
        stalled = failure("This request is not run again, but the model is being restarted.")
        return culprits | {request: stalled for request in loss.culprits if request in requests}

    def _respond_to(self, cause: Loss | LoadError, culprits: Mapping[int, Failure], pool: AgentPool) -> None:
        """End the model, or tell its requests that it will be back."""
        error = cause.error if isinstance(cause, Loss) else cause
        final: ExoError | None
        if self.status == "loading":
            final = LoadError(str(error), code=error.code)
        elif isinstance(cause, Loss):  # no request explains a lost host or a dead link
            tokens, is_explained = self._request_log.throughput.total, bool(culprits) and not cause.suspect
            final = self._restarts.after_loss(cause.error, tokens, is_explained=is_explained)
        else:
            final = self._restarts.after_refusal(cause, hosts_absent=bool(pool.absent))
        rank = cause.error.rank if isinstance(cause, Loss) else None  # a rank's own log ends with its loss
        if final:
            return self._decide("failed", final, rank)
        self.status = "restarting"
        self.log.add(str(error), rank)
        if isinstance(cause, Loss):
            for request, failure in culprits.items():
                self._request_log.fail(failure, [request])
            self._request_log.announce(Notice(self._restarts.notice()))
        return None

    def _respond_to_request(self) -> None:
        self.status = "restarting"
        if self.suspended_for:
            notice = (
                f"{self.options.name!r} is being replaced; this request will carry on only if that fails."
            )
        else:
            self._restarts.note_intended("Its ranks were restarted on request.")
            self.log.add("Restarting on request.")
            notice = f"Restarting {self.options.name!r} on request; this request will carry on."
        self._request_log.announce(Notice(notice))

    def _internal(self, error: Exception) -> LoadError:
        self.log.add("".join(traceback.format_exception(error)))
        return LoadError(f"The Manager met an internal error: {type(error).__name__}: {error}")

    def _decide(self, status: Status, error: ExoError, rank: int | None = None) -> None:
        if self.ending is None:
            self.ending, self._is_restart_due = Failure.of(error), False
            self.log.add(str(error), rank)
            self._final_status.set_result(status)
            self._note_change()
