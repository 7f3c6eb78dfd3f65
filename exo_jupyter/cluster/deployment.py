"""One load of a model, from its options to the end of its processes, through any relaunches."""

import asyncio
import secrets
import time
import traceback
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import Any

import msgspec

from exo_jupyter.cluster.hosts.crew import Crew
from exo_jupyter.cluster.job import Job, Loss
from exo_jupyter.cluster.journal import Journal
from exo_jupyter.cluster.launch import Launch
from exo_jupyter.cluster.log import Log
from exo_jupyter.cluster.preparation import Preparation, Prepared
from exo_jupyter.cluster.restarts import Restarts
from exo_jupyter.cluster.stages import Stages
from exo_jupyter.cluster.weights.supply import changed_files
from exo_jupyter.planning.tenancy import Tenant
from exo_jupyter.protocol.errors import ExoError, Failure, LoadError, RankError, RequestError
from exo_jupyter.protocol.options import LoadOptions
from exo_jupyter.protocol.probes import HookCode
from exo_jupyter.protocol.requests import Notice, Output, Work
from exo_jupyter.protocol.status import ModelInfo, Status

_RETRY_SECONDS = 3  # between attempts that fail: a network may be on its way back

_Lose = Callable[[Loss | LoadError | None], None]  # None: a user wants new ranks


class Deployment:
    """Starts loading when it is made.

    Attributes:
        users: The connected clients that have loaded it or sent it work.
        settled: Set once it is ready, or has ended without getting there.
        ending: Why it is ending, from the moment that is decided. `status` changes when the ranks are gone.
    """

    def __init__(
        self,
        options: LoadOptions,
        hub_settings: Mapping[str, str],
        make_room: Callable[["Deployment"], Awaitable[None]],
        tenants: Callable[[], list[Tenant]],
    ) -> None:
        self.options = options
        self.id = secrets.token_hex(8)
        self.status: Status = "loading"
        self.ending: Failure | None = None
        self.users: set[object] = set()
        self.settled = asyncio.Event()
        self.log = Log()
        self.stages = Stages(self.log)
        self.hub_settings = hub_settings
        self._make_room = make_room
        self._preparation = Preparation(options, hub_settings, self.log, self.stages, tenants)
        self._journal = Journal()
        self._launch: Launch | None = None
        self._prepared: Prepared | None = None  # of the last launch that became ready
        self._has_chat_template = False
        self._restarts = Restarts(options.name, options.restarts)
        self.planned_at = 0.0  # when its latest launch began
        self._final_status: asyncio.Future[Status] = asyncio.get_running_loop().create_future()
        self._lose: _Lose = lambda _: None  # ends the current launch
        self._life = asyncio.create_task(self._live())

    @property
    def is_busy(self) -> bool:
        return self.status in ("loading", "restarting") or len(self._journal) > 0

    def differences(self, options: LoadOptions) -> list[str]:
        """How it differs from what `options` ask for. One rank on one host is the same, asked for or not."""
        mine, prepared = self.options, self._prepared
        if prepared and len(prepared.info.hosts) == 1 and {mine.ranks, options.ranks} == {1, None}:
            mine = msgspec.structs.replace(mine, ranks=options.ranks)
        changed = prepared and mine.is_folder and changed_files(prepared.manifest)
        return mine.differences(options) + ["files that have changed since"] * bool(changed)

    def submit(
        self,
        work: Work,
        deliver: Callable[[Output], None],
        hooks: Sequence[HookCode] = (),
        user: object = None,
        ticket: str = "",
    ) -> Callable[[], None]:
        """Returns the function that cancels it."""
        if self.ending:
            raise self.ending.error()
        return partial(self._journal.cancel, self._journal.submit(work, deliver, hooks, user, ticket))

    def revoke(self, ticket: str) -> bool:
        return self._journal.revoke(ticket)

    def restart(self) -> None:
        """Begin to launch new ranks, if it is ready. Its requests and held caches carry on there."""
        if self.status == "ready" and not self.ending:
            self._lose(None)

    def forget(self, user: object) -> None:
        self.users.discard(user)
        if not self.ending:
            self._journal.forget(user)

    def end(self, reason: str) -> None:
        """Begin to stop. `reason` completes "The model ...", for those who still try to use it."""
        kind = LoadError if self.status == "loading" else RequestError
        self._decide("stopped", kind(f"The model {self.options.name!r} {reason}."))
        if self.status == "failed":
            self.status = "stopped"

    async def ended(self) -> None:
        await asyncio.shield(self._life)

    def tenants(self) -> list[Tenant]:
        if not (self._launch and self._launch.prepared):
            return []
        plan, job = self._launch.prepared.plan, self._launch.job
        held = [rank.memory for rank in job.ranks()] if job else [0] * len(plan.ranks)
        return [
            Tenant(self.options.name, rank.host, rank.memory, memory, plan.spare[rank.host])
            for rank, memory in zip(plan.ranks, held, strict=True)
        ]

    def use_spare_memory(self, shares: Mapping[str, int]) -> None:
        if self._launch:
            self._launch.use_spare_memory(shares)

    def info(self) -> ModelInfo:
        prepared = (self._launch and self._launch.prepared) or self._prepared
        plan = prepared.info if prepared else None
        job: Job | None = self._launch.job if self._launch else None
        return ModelInfo(
            name=self.options.name,
            id=self.id,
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
            has_chat_template=self._has_chat_template,
            engine_note=plan.engine_note if plan else "",
            warning=plan.warning if plan else "",
            transport=plan.transport.name if plan else None,
            exposure=plan.transport.exposure if plan else "",
            ranks=job.ranks() if job else (),
            stages=self.stages.snapshot() if self.status in ("loading", "restarting") else (),
            requests=len(self._journal),
            restarts=self._restarts.total,
            last_loss=str(self._restarts.loss) if self._restarts.loss else None,
            slowest_rank=job.slowest_rank() if job else None,
            left_out=tuple(host for host in plan.hosts if host.left_out) if plan else (),
            running=self._journal.running(),
            tokens_per_second=self._journal.throughput.rate(),
            generated_tokens=self._journal.throughput.total,
            held_caches=self._journal.held_caches,
        )

    async def _live(self) -> None:
        """Nothing cancels this task, so the clean-up always runs to its end."""
        suspect = None
        try:
            while not self.ending:
                suspect = await self._attempt(suspect)
        except Exception as error:
            self._decide("failed", self._internal(error))
        assert self.ending
        self._launch = None
        self.status = self._final_status.result()
        self._journal.fail(self.ending)
        self.settled.set()

    async def _attempt(self, suspect: str | None) -> str | None:
        """One launch, until it is lost or the model ends. Returns the host that the next should avoid."""
        lost: asyncio.Future[Loss | LoadError | None] = asyncio.get_running_loop().create_future()

        def lose(cause: Loss | LoadError | None) -> None:
            if not lost.done():
                lost.set_result(cause)

        self._lose = lose
        self.stages.clear()
        self.planned_at = time.monotonic()
        launch = self._launch = Launch(
            self.options, self._preparation, Crew(self.hub_settings), self.log, self.stages
        )
        starting = asyncio.create_task(self._start(launch, suspect, lose))
        endings: list[asyncio.Future[Any]] = [lost, self._final_status]
        await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
        starting.cancel()
        was_ready = self.status == "ready"
        cause = lost.result() if lost.done() else None
        self._journal.detach(cause.error if isinstance(cause, Loss) else None)
        if cause and not self.ending:
            self._respond_to(cause, launch)
        elif not self.ending:
            self._respond_to_request()
        await asyncio.wait([starting])
        await launch.stop(gently=was_ready and not cause)
        self._launch = None
        if not was_ready:
            await asyncio.wait([self._final_status], timeout=_RETRY_SECONDS)
        return cause.suspect if isinstance(cause, Loss) else None

    async def _start(self, launch: Launch, suspect: str | None, lose: _Lose) -> None:
        try:
            await launch.run(self._journal, suspect, partial(self._make_room, self), lose)
        except Exception as error:
            lose(LoadError(str(error)) if isinstance(error, ExoError) else self._internal(error))
        else:
            assert launch.job
            self._prepared, self._has_chat_template = launch.prepared, launch.job.has_chat_template
            self.status = "ready"
            self._restarts.note_ready()
            self.settled.set()

    def _respond_to(self, cause: Loss | LoadError, launch: Launch) -> None:
        """End the model, or tell its requests that it will be back."""
        error = cause.error if isinstance(cause, Loss) else cause
        final: ExoError | None
        if self.status == "loading":
            final = LoadError(str(error))
        elif isinstance(error, RankError):
            final = self._restarts.after_loss(error)
        else:
            final = self._restarts.after_refusal(error, hosts_absent=launch.hosts_absent)
        if final:
            return self._decide("failed", final)
        self.status = "restarting"
        self.log.add(str(error))
        if isinstance(cause, Loss):
            error = cause.error
            message = f"{error}\nThis request is not run again, but the model is being restarted."
            self._journal.fail(Failure.of(self._restarts.blame(message)), cause.culprits)
            message = f"{error}\nThis request's Hook ran on that rank, so it is not run again."
            self._journal.fail(Failure.of(self._restarts.blame(message)), self._journal.hooked_at(error.rank))
            self._journal.announce(Notice(self._restarts.notice()))
        return None

    def _respond_to_request(self) -> None:
        self.status = "restarting"
        self._restarts.note_asked()
        self.log.add("Restarting on request.")
        notice = f"Restarting {self.options.name!r} on request; this request will carry on."
        self._journal.announce(Notice(notice))

    def _internal(self, error: Exception) -> LoadError:
        self.log.add("".join(traceback.format_exception(error)))
        return LoadError(f"The Manager met an internal error: {type(error).__name__}: {error}")

    def _decide(self, status: Status, error: ExoError) -> None:
        if self.ending is None:
            self.ending = Failure.of(error)
            self.log.add(str(error))
            self._final_status.set_result(status)
