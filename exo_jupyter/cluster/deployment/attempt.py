"""One attempt to bring a model up: plan, supply, start, warm up."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Mapping

from exo_jupyter.cluster.deployment.log import ModelLog
from exo_jupyter.cluster.deployment.prepare import Preparation, Prepared
from exo_jupyter.cluster.deployment.progress import LoadProgress
from exo_jupyter.cluster.deployment.request_log import RequestLog
from exo_jupyter.cluster.hosts.agent_pool import AgentPool
from exo_jupyter.cluster.ranks.supervisor import Job, JobListener, Loss
from exo_jupyter.protocol.errors import Failure, LoadError
from exo_jupyter.protocol.hosts import LOCALHOST
from exo_jupyter.protocol.llm.requests import Conversation, Ending, Generate, Output, Prompt, Text
from exo_jupyter.protocol.llm.sampling_params import Sampling
from exo_jupyter.protocol.load_options import LoadOptions
from exo_jupyter.protocol.messages.rank import Assign, Produced, Progress, Rebudget

_GREETING = Conversation('[{"role": "user", "content": "Hi"}]')


async def warm_up(request_log: RequestLog, has_chat_template: bool, log: ModelLog) -> None:
    if has_chat_template:
        if (failure := await _generate(request_log, _GREETING)) is None:
            return
        # A template that fails, or a context too short for it, leaves the model good for plain text.
        log.add(f"The warm-up could not chat: {failure.message}")
    if failure := await _generate(request_log, Text("Hi")):
        raise LoadError(f"The model loaded, but cannot run a prompt. {failure.message}")


async def _generate(request_log: RequestLog, prompt: Prompt) -> Failure | None:
    outputs: asyncio.Queue[Output] = asyncio.Queue()
    sampling = Sampling(seed=0, temperature=1.0, top_p=0.9)
    request_log.submit(
        Generate(prompt, sampling, max_tokens=2, ignore_eos=True, reuse=False), outputs.put_nowait
    )
    while not isinstance(output := await outputs.get(), Ending):
        pass
    return output if isinstance(output, Failure) else None


# For remote hosts to confirm that their processes are gone. One that is cut off ends them by itself.
_GENTLE_SECONDS, _ABRUPT_SECONDS = 10.0, 1.5


class LaunchAttempt:
    """Whoever makes one must `stop` it."""

    def __init__(
        self,
        options: LoadOptions,
        preparation: Preparation,
        pool: AgentPool,
        log: ModelLog,
        stages: LoadProgress,
    ) -> None:
        self._options = options
        self._preparation = preparation
        self._pool = pool
        self._log = log
        self._stages = stages
        self._request_log = RequestLog()  # users' requests wait in their own until the warm-up is over
        self._shares: Mapping[str, int] = {}
        self.prepared: Prepared | None = None
        self.job: Job | None = None

    async def run(
        self,
        request_log: RequestLog,
        suspect: str | None,
        make_room: Callable[[], Awaitable[None]],
        on_loss: Callable[[Loss], None],
    ) -> None:
        """Return once the ranks serve `journal`. After reporting a loss, it waits to be cancelled."""
        prepared = self.prepared = await self._plan(suspect)
        ranks, options = prepared.plan.ranks, self._options
        used = {rank.host for rank in ranks}
        wiring = await self._pool.wire(used, options.interface)
        folders = await self._preparation.supply(self._pool, prepared)
        await self._pool.dismiss(keep=used - {LOCALHOST})
        await make_room()  # only now, so that a mistake in the options costs no running model

        listener = JobListener(self._on_progress, self._record, request_log.hand_out_hooks, on_loss)
        if exposure := prepared.info.transport.exposure:
            self._log.add(exposure)
        job = self.job = Job(ranks, prepared.info.transport, self._pool, wiring, self._log, listener)
        assignments = []
        for rank in ranks:
            self._on_progress(rank.rank, Progress("starting"))
            shard = rank.start, rank.stop, rank.engine, rank.threads, options.dtype, options.trust_remote_code
            settings = prepared.plan.limits, options.sampling, options.bits, rank.portion
            assignments.append(Assign(folders[rank.host], prepared.facts.description, *shard, *settings))
        await job.start(assignments, options.step_timeout)

        self._stages.advance("warm-up", Progress("running a prompt through every rank"))
        self._request_log.attach(job.send, prepared.plan.limits.context)
        await warm_up(self._request_log, job.has_chat_template, self._log)
        self._stages.finish("warm-up", "done")
        self._request_log, job.serving = request_log, True
        self.use_spare_memory(self._shares)
        request_log.attach(job.send, prepared.plan.limits.context)

    @property
    def hosts_absent(self) -> bool:
        return bool(self._pool.absent)

    def use_spare_memory(self, shares: Mapping[str, int]) -> None:
        self._shares = shares
        if self.prepared and self.job and self.job.serving:
            self.job.send(Rebudget(self.prepared.plan.rooms(shares)))

    async def stop(self, *, gently: bool) -> None:
        try:
            if self.job:
                await self.job.stop(gently=gently)
        finally:
            await self._pool.close((_GENTLE_SECONDS if gently else _ABRUPT_SECONDS) if self.job else 0)

    async def _plan(self, suspect: str | None) -> Prepared:
        if suspect:  # if the model cannot do well without that host, it gets another try
            with contextlib.suppress(LoadError):
                prepared = await self._preparation.plan(self._pool, shunned=[suspect])
                if self._preparation.is_worth_it(prepared.plan):
                    return prepared
        prepared = await self._preparation.plan(self._pool)
        if prepared.plan.problem:
            raise LoadError("\n".join([prepared.plan.problem, *map(str, self._pool.absent.values())]))
        return prepared

    def _record(self, produced: Produced) -> None:
        self._request_log.record(produced)

    def _on_progress(self, rank: int, progress: Progress | None) -> None:
        assert self.prepared
        planned = self.prepared.plan.ranks[rank]
        label = f"rank {rank}" if planned.host == LOCALHOST else f"rank {rank} on {planned.host}"
        if progress:
            self._stages.advance(label, progress, rank)
        else:
            start, stop = planned.portion.heads if planned.portion else (planned.start, planned.stop)
            held = f"{'heads' if planned.portion else 'layers'} {start} to {stop - 1}"
            self._stages.finish(label, f"{held} on {planned.engine}", rank)
