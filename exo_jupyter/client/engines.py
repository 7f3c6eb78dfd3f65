"""The engines that are installed here, and what each can do."""

from dataclasses import dataclass

from exo_jupyter.client.presenter import DisplayedAsHtml, DisplayList, presenter
from exo_jupyter.plugins.registry import Plugin, plugins, rediscover


@dataclass(frozen=True, repr=False)
class EngineInfo(DisplayedAsHtml):
    """An engine that `load` can be asked for, as it stands on this machine."""

    name: str
    available: bool
    capabilities: tuple[str, ...]  # beyond generating, such as "probes"
    summary: str
    package: str  # that declares it
    gpu: str | None  # the kind that its build would use here, such as "CUDA"
    reason: str | None  # why it is not available
    install: str | None  # the shell command that would make it so

    def __repr__(self) -> str:
        state = f"on {self.gpu or 'the CPU'}" if self.available else f"not available, since {self.reason}"
        return f"<EngineInfo {self.name!r}: {state}; {', '.join(self.capabilities) or 'the core only'}>"


class Engines(DisplayList[EngineInfo]):
    """A list of engines, exo-jupyter's own first."""

    def __str__(self) -> str:
        return presenter().bundle_of(self)["text/plain"]


def list_engines() -> Engines:
    """Every engine that is declared in this Python's environment, whether it can run or not.

    None is imported. `%exo doctor` says which of them each host has.
    """
    rediscover()
    return Engines(map(_described, plugins()))


def _described(plugin: Plugin) -> EngineInfo:
    declaration, lack = plugin.declaration, plugin.lack()
    gpu = None if lack else plugin.gpu()
    return EngineInfo(
        name=plugin.name,
        available=not lack,
        capabilities=tuple(declaration.capabilities) if declaration else (),
        summary=declaration.summary if declaration else "",
        package=plugin.distribution,
        gpu=gpu.kind if gpu else None,
        reason=lack.reason if lack else None,
        install=(lack.install or None) if lack else None,
    )
