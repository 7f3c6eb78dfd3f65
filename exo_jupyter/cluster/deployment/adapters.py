"""Prepares a model's adapters: their files on every host, and the base of a source that is one itself."""

import os
from collections.abc import Awaitable, Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from exo_jupyter.agent.leases import Leases
from exo_jupyter.cluster.hosts.agent_pool import AgentPool
from exo_jupyter.cluster.model_log import LoadProgress
from exo_jupyter.cluster.tasks import all_of
from exo_jupyter.cluster.weights.supply import Needs, Supply
from exo_jupyter.config.adapter_files import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    adapter_files,
    has_base,
    named_base,
)
from exo_jupyter.config.load_options import default_name, split_revision
from exo_jupyter.protocol.cards import HUB_ID
from exo_jupyter.protocol.errors import LoadError
from exo_jupyter.protocol.files import Manifest
from exo_jupyter.protocol.load_options import LoadOptions
from exo_jupyter.protocol.messages.rank import AdapterFolder, AdapterSurvey, Progress
from exo_jupyter.protocol.model_spec import AdapterFacts, ModelFacts, SurveyedAdapters
from exo_jupyter.protocol.status import AdapterInfo

_GIVE_BASE = "Pass the folder or the Hub id of the model that it was trained on as base= (--base)."


class PreparedAdapter(NamedTuple):
    name: str
    manifest: Manifest
    facts: AdapterFacts
    is_default: bool  # it is the load's source

    def folder_here(self) -> AdapterFolder:
        return AdapterFolder(self.name, self.manifest.folder, self.is_default, self.manifest.headers)

    def info(self, digest: str) -> AdapterInfo:
        return AdapterInfo(
            name=self.name,
            source=self.manifest.source,
            revision=self.manifest.revision,
            digest=digest,
            rank=self.facts.rank,
            nbytes=sum(self.facts.layer_bytes),
            is_default=self.is_default,
        )


class AdapterPreparation:
    """The adapters' part in each launch of a model. Only its files show whether the source is one too."""

    def __init__(
        self,
        options: LoadOptions,
        helper: Callable[..., Awaitable[Any]],
        progress: LoadProgress,
        leases: Leases,
    ) -> None:
        self._options, self._helper, self._progress, self._leases = options, helper, progress, leases
        self._source = Supply(options, helper, progress, leases)
        self._base: Supply | None = None
        self._adapters = {
            name: self._supply(*split_revision(given), f"adapter {name}", is_trusted=False)
            for name, given in (options.adapters or {}).items()
        }
        self._prepared: tuple[PreparedAdapter, ...] = ()

    @property
    def base(self) -> Supply:
        """That of the model's own weights, after `list_files`."""
        return self._base or self._source

    @property
    def are_wanted(self) -> bool:
        """Known after `list_files`, since the source itself may be one."""
        return bool(self._adapters)

    async def list_files(self) -> None:
        await all_of([self._source.list_files(), *map(self._list_adapter, self._adapters)])
        options, names = self._options, self._source.manifest.names
        if not adapter_files(names):
            if options.base:
                raise LoadError(f"{options.source} is no adapter, so it has no base. Leave out base.")
            return
        if (name := default_name(options.source)) in (options.adapters or {}):
            raise LoadError(f"The source is an adapter, and has the name {name!r}. Rename that in adapters.")
        self._adapters = {name: self._source} | self._adapters
        if options.base or not has_base(names):
            await self._list_base()

    async def survey(self, facts: ModelFacts) -> tuple[PreparedAdapter, ...]:
        """Raises LoadError for one that does not fit the model."""
        if self._adapters and not self._prepared:
            on_progress = partial(self._progress.advance, "plan")
            on_progress(Progress("reading the adapters' settings and shapes"))
            unsurveyed = [
                PreparedAdapter(name, each.manifest, AdapterFacts(0, ()), each is self._source)
                for name, each in self._adapters.items()
            ]
            request = AdapterSurvey(
                model=self.base.manifest,
                description=facts.description,
                n_layers=facts.structure.n_layers,
                adapters=tuple(each.folder_here() for each in unsurveyed),
                trust_remote_code=self._options.trust_remote_code,
            )
            module = "exo_jupyter.rank.adapter_survey"
            found = await self._helper(module, SurveyedAdapters, request, on_progress=on_progress)
            self._prepared = tuple(each._replace(facts=found.facts[each.name]) for each in unsurveyed)
        return self._prepared

    async def take_stock(self, pool: AgentPool, hosts: Collection[str]) -> None:
        for name, supply in self._adapters.items():
            with _named(name):
                await supply.take_stock(pool, _needs(supply.manifest, hosts))

    async def deliver(self, pool: AgentPool, hosts: Collection[str]) -> dict[str, tuple[AdapterFolder, ...]]:
        """Returns where each host has them."""
        folders = {}
        for name, supply in self._adapters.items():
            with _named(name):
                folders[name] = await supply.deliver(pool, _needs(supply.manifest, hosts))
        return {
            host: tuple(AdapterFolder(a.name, folders[a.name][host], a.is_default) for a in self._prepared)
            for host in hosts
        }

    async def _list_adapter(self, name: str) -> None:
        with _named(name):
            await (supply := self._adapters[name]).list_files()
            if not adapter_files(supply.manifest.names):
                raise LoadError(
                    f"{supply.manifest.source} is a whole model, with no {' or '.join(ADAPTER_WEIGHTS)}. "
                    "Load it by itself, under a name of its own."
                )

    async def _list_base(self) -> None:
        adapter, given = self._source.manifest, self._options.base
        if self._base is None:
            source, revision = split_revision(given) if given else _own_base(adapter)
            self._base = self._supply(source, revision, "base", is_trusted=self._options.trust_remote_code)
        try:
            await self._base.list_files()
            if adapter_files(self._base.manifest.names):
                raise LoadError(f"{self._base.manifest.source} holds an adapter too, and they do not stack.")
        except LoadError as error:
            raise LoadError(f"The base of {adapter.source} cannot be loaded. {error}\n{_GIVE_BASE}") from None

    def _supply(self, source: str, revision: str | None, role: str, *, is_trusted: bool) -> Supply:
        options = replace(self._options, source=source, revision=revision, trust_remote_code=is_trusted)
        return Supply(options, self._helper, self._progress, self._leases, role)


def _own_base(adapter: Manifest) -> tuple[str, str | None]:
    """The source and revision that it names. The client has looked for a relative path, where it runs."""
    name, revision = named_base(Path(adapter.folder))
    if os.path.isabs(path := os.path.expanduser(name)) and os.path.isdir(path):
        return os.path.normpath(path), None
    if HUB_ID.fullmatch(name):
        return name, revision
    problem = f"names {name!r:.300}, which is no folder here and no Hub id" if name else "names no base model"
    raise LoadError(f"{adapter.source} is an adapter, and its {ADAPTER_CONFIG} {problem}. {_GIVE_BASE}")


def _needs(manifest: Manifest, hosts: Collection[str]) -> Needs:
    """Every host gets all of an adapter, but not the weights of a base that lies beside it."""
    names = {file.name for file in manifest.files if file.name in ADAPTER_WEIGHTS or not file.is_weights}
    return dict.fromkeys(hosts, names)


@contextmanager
def _named(name: str) -> Iterator[None]:
    try:
        yield
    except LoadError as error:
        raise LoadError(f"The adapter {name!r} cannot be used. {error}") from None
