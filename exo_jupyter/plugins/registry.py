"""Finds the installed engines by their entry points. One that is broken leaves the others as they are."""

import contextlib
import functools
import importlib
import re
from collections.abc import Collection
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
    requirements: tuple[str, ...] = ()  # of its distribution, as that states them

    def missing(self) -> list[str]:
        """The distributions that it requires and this machine lacks."""
        required = self.declaration.requires if self.declaration else ()
        return [name for name in required if not installed_version(name)]

    def mismatches(self) -> list[str]:
        """A clause for each installed library that its extra would replace, as it may have come otherwise."""
        if not (self.declaration and (extra := self.declaration.extra)) or self.missing():
            return []
        from packaging.requirements import Requirement  # 20 ms, which a plain install need not spend
        from packaging.version import Version

        clauses = []
        for text in self.requirements:
            with contextlib.suppress(ValueError):  # a version or a requirement in no standard form
                need = Requirement(text)
                if (
                    (marker := need.marker)
                    and marker.evaluate({"extra": extra})
                    and not marker.evaluate({"extra": ""})
                ):
                    version = installed_version(need.name)
                    if version and Version(version).base_version not in need.specifier:
                        clauses.append(f"it needs {need.name}{need.specifier}, not {version}")
        return clauses

    def lack(self) -> Lack | None:
        """Why it cannot run on this machine, if it cannot."""
        if not self.declaration:
            return Lack(self.fault)
        try:
            other = _answer(self.declaration, "check", Lack)
            _answer(self.declaration, "gpu", Gpu)
        except _PluginError as error:
            return Lack(str(error))
        if missing := self.missing():
            reason = f"{' and '.join(missing)} {'are' if missing[1:] else 'is'} not installed"
        else:
            reason = ", and ".join(self.mismatches())
        if not reason or (other and not other.install):
            return other
        if other:
            return Lack(f"{reason}, and {other.reason}", f"{self.install_line()} && {other.install}")
        return Lack(reason, self.install_line())

    def install_line(self) -> str:
        """pip finds the extras of a distribution that is installed, even if no index has it.

        Without the version, an extra that cannot be met makes it take any other package of that name.
        """
        assert self.declaration
        if extra := self.declaration.extra:
            return pip_install(f"{self.distribution}[{extra}]=={installed_version(self.distribution)}")
        return pip_install(*self.declaration.requires)

    def gpu(self) -> Gpu | None:
        """Only for one that has no `lack`."""
        assert self.declaration
        return _answer(self.declaration, "gpu", Gpu)


class _PluginError(Exception):
    """A function of a declaration has failed. The message is a clause."""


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
    if name not in _entry_points() or not _plugins_named(name)[0].declaration:
        rediscover()
    if name not in _entry_points():
        known = ", ".join(map(repr, ["auto", *_entry_points()]))
        raise LoadError(f"engine must be one of {known}, not {name!r:.100}.")
    return _plugins_named(name)[0]


def declaration_of(name: str) -> EngineDeclaration:
    """Raises LoadError if there is no such engine, or if it is broken."""
    plugin = find_plugin(name)
    if not plugin.declaration:
        raise LoadError(f"The {name} engine cannot be used: {plugin.fault}.")
    return plugin.declaration


def packages_of(engines: Collection[str]) -> list[str]:
    """The distributions whose versions can change what these engines compute."""
    own = (declaration_of(name) for name in engines)
    named = (name for each in own for name in (*each.requires, *each.packages, each.model_code))
    outside = (find_plugin(name).distribution for name in engines)
    return [name for name in dict.fromkeys([*named, *outside]) if name and name != OWN_DISTRIBUTION]


def engines_with(capability: str) -> list[str]:
    """Those that can run on this machine, or else all that have it."""
    having = [each for each in plugins() if each.declaration and capability in each.declaration.capabilities]
    return [each.name for each in having if not each.lack()] or [each.name for each in having]


def rediscover() -> None:
    """Look again at the next call, since a package may have been installed meanwhile."""
    importlib.invalidate_caches()
    _entry_points.cache_clear()
    _plugins_named.cache_clear()


@functools.cache
def _entry_points() -> dict[str, list[metadata.EntryPoint]]:
    found: dict[str, list[metadata.EntryPoint]] = {}
    points = metadata.entry_points(group=GROUP)
    for point in sorted(points, key=lambda each: (_owner(each) != OWN_DISTRIBUTION, each.name)):
        found.setdefault(point.name, []).append(point)
    if not found:
        raise LoadError(
            "No engine is registered: exo-jupyter is not installed, or its installation is older than its "
            "code. Run `pip install -e .` in its checkout."
        )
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

    if not _NAME.fullmatch(point.name):
        return broken("needs another name, of letters, digits, dots, dashes and underscores, and not 'auto'")
    try:
        declaration = point.load()
    except (Exception, SystemExit) as error:
        return broken(f"raised {type(error).__name__} ({error})")
    if not isinstance(declaration, EngineDeclaration):
        return broken("is not an EngineDeclaration")
    stated = point.dist.requires if point.dist and declaration.extra else None
    return Plugin(point.name, _owner(point), declaration, requirements=tuple(stated or ()))


def _answer(declaration: EngineDeclaration, function: str, kind: type[Answer]) -> Answer | None:
    try:
        answer = getattr(declaration, function)()
    except (Exception, SystemExit) as error:
        raise _PluginError(f"its {function} function raised {type(error).__name__} ({error})") from None
    if answer is None or isinstance(answer, kind):
        return answer
    raise _PluginError(f"its {function} function returned neither None nor a {kind.__name__}")


def _owner(point: metadata.EntryPoint) -> str:
    return point.dist.name if point.dist else "an unknown package"
