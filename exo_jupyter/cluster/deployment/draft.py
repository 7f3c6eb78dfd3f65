"""Prepares a model's draft: its survey, and its files on the host of rank 0."""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from msgspec.structs import replace

from exo_jupyter.agent.leases import Leases
from exo_jupyter.cluster.deployment.surveys import survey_further
from exo_jupyter.cluster.hosts.agent_pool import AgentPool
from exo_jupyter.cluster.model_log import LoadProgress
from exo_jupyter.cluster.weights.local_folder import altered_files
from exo_jupyter.cluster.weights.supply import Needs, Supply
from exo_jupyter.config.adapter_files import adapter_files
from exo_jupyter.planning.draft import Draft, draft_choice, require_rewinding
from exo_jupyter.planning.slots import RankSlot
from exo_jupyter.protocol.errors import LoadError, unusable_draft
from exo_jupyter.protocol.files import Manifest
from exo_jupyter.protocol.load_options import LoadOptions
from exo_jupyter.protocol.messages.rank import DraftShard, Progress
from exo_jupyter.protocol.model_spec import DraftSurvey, ModelFacts, Survey
from exo_jupyter.protocol.plans import PlannedDraft
from exo_jupyter.protocol.surveys import Order, Surveyed


class DraftPreparation:
    """The draft's part in each launch of a model. Its errors say that they are the draft's."""

    def __init__(
        self,
        options: LoadOptions,
        helper: Callable[..., Awaitable[Any]],
        progress: LoadProgress,
        leases: Leases,
    ) -> None:
        assert options.draft
        self._options = replace(options, source=options.draft, revision=None)
        self._helper, self._progress = helper, progress
        self._files = Supply(self._options, helper, progress, leases, "draft")
        self._surveyed = Surveyed()

    @property
    def manifest(self) -> Manifest:
        return self._files.manifest

    async def list_files(self) -> None:
        with self._named():
            await self._files.list_files()
            if adapter_files(self.manifest.names):
                raise LoadError("It is an adapter. Give a whole model, such as that adapter's base.")

    async def survey(self, model: Manifest, facts: ModelFacts, slots: Sequence[RankSlot]) -> Draft:
        """The draft for this model."""
        own, choices = self.manifest, [draft_choice(slot) for slot in slots]
        on_progress = partial(self._progress.advance, "plan")

        async def run_helper(orders: tuple[Order, ...]) -> Surveyed:
            on_progress(Progress("reading the draft's structure and vocabulary"))
            survey = Survey(own.folder, own.headers, "auto", self._options.trust_remote_code, orders=orders)
            request = DraftSurvey(survey, model.folder, facts.description.model_type)
            module = "exo_jupyter.rank.draft_survey"
            found: Surveyed = await self._helper(module, Surveyed, request, on_progress=on_progress)
            return found

        with self._named():
            if altered := altered_files(own):
                raise LoadError(f"Its {altered[0].name} has changed or is gone.")
            while orders := self._surveyed.unsettled(choice.order for choice in choices):
                self._surveyed |= await survey_further(orders, run_helper)
            for choice in choices:
                require_rewinding(facts, self._surveyed.accepted[choice.take(self._surveyed)])
        return Draft(own.source, self._surveyed)

    async def take_stock(self, pool: AgentPool, host: str) -> None:
        with self._named():
            await self._files.take_stock(pool, self._needs(host))

    async def deliver(self, pool: AgentPool, host: str, plan: PlannedDraft) -> DraftShard:
        with self._named():
            folders = await self._files.deliver(pool, self._needs(host))
        return DraftShard(folders[host], self._surveyed.accepted[plan.engine].description, plan)

    def _needs(self, host: str) -> Needs:
        return {host: self.manifest.names}

    @contextmanager
    def _named(self) -> Iterator[None]:
        try:
            yield
        except LoadError as error:
            raise unusable_draft(self._options.source, error) from None
