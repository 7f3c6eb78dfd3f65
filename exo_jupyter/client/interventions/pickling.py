"""Packs a user's function for the rank that will run it.

Installed packages are imported there. The user's own code is copied as this process has it now: a rank may
lack its files, and would go on with the version that it had imported first.
"""

import contextlib
import dis
import functools
import hashlib
import importlib.machinery
import importlib.util
import io
import linecache
import operator
import random
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import numpy as np

from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.llm.interventions import HookCode

_MAX_BYTES = 2**30
_INSTALLED = {"site-packages", "dist-packages"}
_GENERATORS = (np.random.BitGenerator, np.random.RandomState, random.Random)
_WITH_GLOBAL_GENERATOR = {"torch": "torch", "mlx": "mlx.core"}  # the module that has it, by package
_CACHED_FUNCTION = type(functools.cache(int))
_LOOKING_UP = {"getattr", "vars", "__dict__", "attrgetter", "methodcaller"}  # by a name that may be any
_registry_lock = threading.Lock()  # cloudpickle's list of modules to pickle by value is global

Attribute = tuple[str, str]  # the names of a module and of something in it


def hook_code(function: Callable[..., Any]) -> HookCode:
    pickled, own = _pickled(function, _Pickler)
    if len(pickled) > _MAX_BYTES:
        raise RequestError(
            f"A Hook's function takes {len(pickled) / 2**30:.1f} GiB with the values that it uses, and the "
            f"limit is {_MAX_BYTES // 2**30} GiB. Let it use less."
        )
    while isinstance(function, functools.partial):
        function = function.func
    name = getattr(getattr(function, "__code__", None), "co_filename", "")
    source = "".join(linecache.getlines(name))
    return HookCode(pickled, own, sys.version_info[:2], name, source)


def hook_digest(function: Callable[..., Any]) -> bytes:
    """A digest that is equal for functions with the same code and values, wherever they were written."""
    return hashlib.sha256(_pickled(function, _DigestPickler)[0]).digest()


def _pickled(function: object, kind: type["_Pickler"]) -> tuple[bytes, tuple[str, ...]]:
    """The pickle of `function`, and the names of the user's own packages that it uses."""
    left_out: set[Attribute] = set()
    while True:
        file = io.BytesIO()
        try:
            with _registry_lock, contextlib.ExitStack() as registered:
                pickler = kind(file, registered)
                pickler.dump_all(function, left_out)
            return file.getvalue(), pickler.own_packages
        except _DispensableError as error:
            left_out.add(error.args)
        except Exception as error:
            raise RequestError(
                f"A Hook's function is copied to a rank, but this one cannot: {type(error).__name__}: "
                f"{error}. Let it use arrays and plain values, and no model, cache, file or lock."
            ) from None


class _DispensableError(Exception):
    """An attribute cannot be copied, and no code names it. The arguments are its module and its name."""


class _Call:
    """Pickles a call, to arrive as its result. The call is made once, however often it is referred to."""

    def __init__(self, function: Callable[..., object], *arguments: object, state: object = None) -> None:
        self._reduced = function, arguments, state

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles a function together with the parts of the user's own modules that it needs.

    Such a module goes empty at first, and then gets those attributes that some code names. So modules may
    import each other, and hold large or uncopyable things that the function does not use.
    """

    def __init__(self, file: io.BytesIO, registered: contextlib.ExitStack) -> None:
        super().__init__(file, protocol=5)
        self._registered = registered
        self._owned: dict[str, bool] = {}  # by top-level package
        self._modules: dict[str, ModuleType] = {}
        self._copies: dict[ModuleType, _Call] = {}
        self._generators: dict[int, object] = {}
        self._names: set[str] = set()
        self._libraries: set[str] = set()

    @property
    def own_packages(self) -> tuple[str, ...]:
        return tuple(package for package, is_own in self._owned.items() if is_own)

    def dump_all(self, function: object, left_out: set[Attribute]) -> None:
        self.dump(function)
        sent: set[Attribute] = set()
        while unsent := [key for key in self._used_attributes() if key not in sent]:
            sent.update(unsent)
            for module, name in unsent:
                self._dump_attribute(module, name, (module, name) in left_out)
        # A library's global generator can only be seeded once it is imported, so before the first call.
        imports: list[Any] = [_Call(importlib.import_module, name) for name in sorted(self._libraries)]
        imports = imports or [None]  # as in the digests that cache files hold
        self.dump([list(self._modules.values()), list(self._generators.values()), *imports])

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, ModuleType) and self._is_own(value.__name__):
            self._modules[value.__name__] = value
            return operator.getitem, ((self._copy_of(value),), 0)
        if isinstance(value, CodeType):
            self._read(value)
        elif isinstance(value, _GENERATORS) or hasattr(type(value), "manual_seed"):  # as PyTorch's has
            self._generators[id(value)] = value
        elif isinstance(value, _CACHED_FUNCTION) and self._is_own(value.__module__):
            return functools.cache, (value.__wrapped__,)
        elif isinstance(value, functools.cached_property):  # up to Python 3.11 it holds a lock
            return type(value), (value.func,), {"attrname": value.attrname}
        elif isinstance(value, FunctionType | type):
            self._by_value(value.__module__)
            if isinstance(value, FunctionType):
                self._share_globals(value.__globals__)
        else:
            self._is_own(getattr(value, "__dict__", {}).get("__module__"))  # a wrapper may go by its name
        return super().reducer_override(value)

    def _dump_attribute(self, module: str, name: str, is_left_out: bool) -> None:
        value = vars(self._modules[module])[name]
        if is_left_out:  # any use of it fails, with the name of its class in the message
            value = _Call(operator.call, _Call(type, f"{module}.{name}, which cannot be copied", (), {}))
        try:
            self.dump((self._modules[module], name, value))
        except Exception:
            if name in self._names or is_left_out:
                raise
            raise _DispensableError(module, name) from None

    def _copy_of(self, module: ModuleType) -> _Call:
        place = {name: vars(module)[name] for name in ("__package__", "__file__") if name in vars(module)}
        return self._copies.setdefault(module, _Call(ModuleType, module.__name__, state=place))

    def _share_globals(self, names: dict[str, Any]) -> None:
        """Make `util.scale` and the `scale` in util's functions one variable; cloudpickle would make two."""
        module = sys.modules.get(str(names.get("__name__")))
        if module and vars(module) is names and self._is_own(module.__name__):
            self.globals_ref.setdefault(id(names), _Call(vars, self._copy_of(module)))

    def _used_attributes(self) -> Iterator[Attribute]:
        takes_all = bool(self._names & _LOOKING_UP)
        for module, contents in self._modules.items():
            for name in list(vars(contents)):
                if (takes_all or name in self._names) and not name.startswith("__"):
                    yield module, name

    def _read(self, code: CodeType) -> None:
        """Note the names that `code` uses, and the user's modules that it will import when it runs."""
        self._names.update(part for name in code.co_names for part in name.split("."))
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for level, members, step in zip(steps, steps[1:], steps[2:], strict=False):
            if step.opname != "IMPORT_NAME":
                continue
            package = _package_of(code) if level.argval else None
            name = importlib.util.resolve_name("." * level.argval + step.argval, package)
            if self._is_own(name):
                __import__(name, fromlist=members.argval or ())
                while name:
                    self._modules[name], name = sys.modules[name], name.rpartition(".")[0]
            elif (top := name.partition(".")[0]) in _WITH_GLOBAL_GENERATOR and importlib.util.find_spec(top):
                self._libraries.add(_WITH_GLOBAL_GENERATOR[top])

    def _by_value(self, name: object) -> None:
        module = sys.modules.get(str(name))
        if module and self._is_own(name) and name not in cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(module)
            self._registered.callback(cloudpickle.unregister_pickle_by_value, module)

    def _is_own(self, module: object) -> bool:
        if not isinstance(module, str):
            return False
        if (package := module.partition(".")[0]) not in self._owned:
            self._owned[package] = _is_users(package)
        return self._owned[package]


class _DigestPickler(_Pickler):
    """Pickles for a digest: without line numbers, or the state of generators, which a rank seeds anew."""

    def persistent_id(self, value: Any) -> object:
        """Stands in for what each process pickles otherwise: in its hashes' order, or with an address."""
        if type(value) in (set, frozenset) and value and all(type(each) is str for each in value):
            return sorted(value)
        kind = f"{type(value).__module__}.{type(value).__name__}"
        if kind not in ("torch.Tensor", "torch.nn.parameter.Parameter"):
            return None
        torch = sys.modules["torch"]
        try:
            data = value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
        except (RuntimeError, TypeError):  # it is sparse, say
            return None
        return f"{value.dtype} {list(value.shape)} {hashlib.sha256(data).hexdigest()}"

    def reducer_override(self, value: Any) -> Any:
        reduced = super().reducer_override(value)
        if isinstance(value, CodeType):
            names = value.co_names, value.co_varnames, value.co_freevars
            return tuple, ((value.co_code, value.co_consts, repr(names)),)
        return (str, (type(value).__name__,)) if id(value) in self._generators else reduced


def _is_users(package: str) -> bool:
    """Whether it is plain Python from outside the environment: a file beside the notebook, or a checkout."""
    if package in ("__main__", "exo_jupyter") or package in sys.stdlib_module_names:
        return package == "__main__"
    if module := sys.modules.get(package):
        place = vars(module).get("__file__") or next(iter(vars(module).get("__path__", ())), "")
    elif spec := importlib.util.find_spec(package):
        place = spec.origin or next(iter(spec.submodule_search_locations or ()), "")
    else:
        return False
    if place.startswith(sysconfig.get_path("stdlib")) or _INSTALLED.intersection(Path(place).parts):
        return False
    members = (each for name, each in list(sys.modules.items()) if name.partition(".")[0] == package)
    compiled = tuple(importlib.machinery.EXTENSION_SUFFIXES)
    return bool(place) and not any(_file_of(each).endswith(compiled) for each in members)


def _package_of(code: CodeType) -> str | None:
    homes = (each for each in list(sys.modules.values()) if _file_of(each) == code.co_filename)
    return next((each.__package__ for each in homes), None)


def _file_of(module: object) -> str:
    """A module's file, found without `getattr`, which would wake a module that loads lazily."""
    return str(getattr(module, "__dict__", {}).get("__file__"))
