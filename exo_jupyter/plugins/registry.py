"""Finds the installed engines by their entry points. One that is broken leaves the others as they are."""

import functools
import re
from collections.abc import Callable
from importlib import metadata
from typing import NamedTuple, TypeVar

from exo_jupyter.plugins.declaration import (
    EngineDeclaration,
    Gpu,
    Lack,
    installed_version,
    pip_install,
)
from exo_jupyter.protocol.errors import LoadError

GROUP = "exo_jupyter.engines"
OWN_DISTRIBUTION = "exo-jupyter"
_NAME = re.compile(r"(?!auto$)[A-Za-z][\w.-]*")  # it goes into flags with commas, and into names of files

Answer = TypeVar("Answer")


class Plugin(NamedTuple):
    """An entry point, with its declaration or else the reason why it has none."""

    name: str
    distribution: str
    declaration: EngineDeclaration | None
    fault: str = ""  # a clause

    def lack(self) -> Lack | None:
        """Why it cannot run on this machine, if it cannot."""
        if not (declaration := self.declaration):
            return Lack(self.fault)
        if lack := _guarded(declaration.check, lambda error: Lack(f"its check of this machine {error}")):
            return lack if not lack.install else self._lacking_packages(lack)
        return self._lacking_packages(None)

    def gpu(self) -> Gpu | None:
        return _guarded(self.declaration.gpu, lambda _: None) if self.declaration else None

    def _lacking_packages(self, also: Lack | None) -> Lack | None:
        assert self.declaration
        missing = [name for name in self.declaration.requires if not installed_version(name)]
        if not missing:
            return also
        extra = self.declaration.extra
        reason = f"{' and '.join(missing)} {'are' if missing[1:] else 'is'} not installed"
        install = pip_install(*([f"{self.distribution}[{extra}]"] if extra else missing))
        if also:
            return Lack(f"{reason}, and {also.reason}", f"{install} && {also.install}")
        return Lack(reason, install)


def plugins() -> list[Plugin]:
    """Every entry point, ours first. Of those with one name, only ours can be used."""
    return [plugin for name in _entry_points() for plugin in _plugins_named(name)]


def engine_names() -> list[str]:
    """Also of those that are broken, or cannot run here. Nothing is imported."""
    return list(_entry_points())


def declarations() -> dict[str, EngineDeclaration]:
    return {each.name: each.declaration for each in plugins() if each.declaration}


def find_plugin(name: str) -> Plugin:
    """Raises LoadError if there is none. No other engine's declaration is imported."""
    if name not in _entry_points():
        raise LoadError(f"There is no engine {name!r}. {known_engines()}")
    return _plugins_named(name)[0]


def declaration_of(name: str) -> EngineDeclaration:
    """Raises LoadError if there is no such engine, or if it is broken."""
    plugin = find_plugin(name)
    if not plugin.declaration:
        raise LoadError(f"The {name} engine cannot be used: {plugin.fault}.")
    return plugin.declaration


def known_engines() -> str:
    """A sentence for whoever has named another."""
    if names := engine_names():
        return f"The engines are {', '.join(map(repr, names))}."
    return "No engine is registered, since exo-jupyter's installation is out of date. Install it again."


def engines_with(capability: str) -> list[str]:
    """Those that can run on this machine, or else all that have it."""
    having = [each for each in plugins() if each.declaration and capability in each.declaration.capabilities]
    return [each.name for each in having if not each.lack()] or [each.name for each in having]


def rediscover() -> None:
    """Look again at the next call, since a package may have been installed meanwhile."""
    _entry_points.cache_clear()
    _plugins_named.cache_clear()


@functools.cache
def _entry_points() -> dict[str, list[metadata.EntryPoint]]:
    found: dict[str, list[metadata.EntryPoint]] = {}
    points = metadata.entry_points(group=GROUP)
    for point in sorted(points, key=lambda each: (_owner(each) != OWN_DISTRIBUTION, each.name)):
        found.setdefault(point.name, []).append(point)
    return found


@functools.cache
def _plugins_named(name: str) -> list[Plugin]:
    points = _entry_points()[name]
    owners = list(map(_owner, points))
    clash = f"{' and '.join(owners)} each declare an engine of this name, so uninstall one of them"
    return [
        _load(point) if len(points) == 1 or owner == OWN_DISTRIBUTION else Plugin(name, owner, None, clash)
        for point, owner in zip(points, owners, strict=True)
    ]


def _load(point: metadata.EntryPoint) -> Plugin:
    def broken(how: str) -> Plugin:
        fault = f"the entry point {point.value} of the package {_owner(point)} {how}"
        return Plugin(point.name, _owner(point), None, fault)

    def load() -> Plugin:
        if not isinstance(declaration := point.load(), EngineDeclaration):
            return broken("is not an EngineDeclaration")
        return Plugin(point.name, _owner(point), declaration)

    if not _NAME.fullmatch(point.name):
        return broken("needs another name, of letters, digits, dots, dashes and underscores, and not 'auto'")
    return _guarded(load, broken)


def _guarded(call: Callable[[], Answer], otherwise: Callable[[str], Answer]) -> Answer:
    try:
        return call()
    except (Exception, SystemExit) as error:
        return otherwise(f"raised {type(error).__name__} ({error})")


def _owner(point: metadata.EntryPoint) -> str:
    return point.dist.name if point.dist else "an unknown package"
