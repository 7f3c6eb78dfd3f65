"""Offers Python functions as tools: it makes their schemas, and checks what a model passes them."""

import contextlib
import functools
import inspect
import json
import re
import sys
import typing
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import msgspec

from exo_jupyter.client.tools import docstrings
from exo_jupyter.client.tools.json_schema import shape_of
from exo_jupyter.config.chat_messages import checked_tools
from exo_jupyter.protocol.errors import RequestError


class Function:
    """One Python function as a tool.

    Offers every named parameter but those that a partial has fixed, which a model cannot override.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        inner = _innermost(function)
        self.name: str = getattr(function, "__name__", getattr(inner, "__name__", type(inner).__name__))
        if not re.fullmatch(r"[\w.-]+", self.name):
            raise RequestError(f"A tool needs a name, and {self.name} is none. Write the function with def.")
        self._description, self._described = docstrings.read(_docstring(function) or _docstring(inner))
        self._parameters = _open_parameters(function, self.name)
        self._kinds = {name: self._annotation(each, inner) for name, each in self._parameters.items()}
        self._shapes = {name: shape_of(kind, self._label(name)) for name, kind in self._kinds.items()}

    @property
    def schema(self) -> dict[str, Any]:
        properties = {name: self._property(name) for name in self._parameters}
        parameters = {"type": "object", "properties": properties, "required": self._required}
        if definitions := {k: v for each in properties.values() for k, v in each.pop("$defs", {}).items()}:
            parameters["$defs"] = definitions
        return {"name": self.name, "description": self._description, "parameters": parameters}

    def bind(self, arguments: Mapping[str, Any]) -> Callable[[], Any]:
        """The call, ready to be made. A ValueError tells the model what to put right."""
        if unknown := [name for name in arguments if name not in self._parameters]:
            known = ", ".join(self._parameters) or "none"
            raise ValueError(f"{self.name} has no argument {unknown[0]!r}. Its arguments: {known}.")
        if missing := [name for name in self._required if name not in arguments]:
            raise ValueError(f"{self.name} needs the argument {missing[0]!r}.")
        given = {name: value for name, value in arguments.items() if not self._is_default(name, value)}
        values = {name: self._converted(name, value) for name, value in given.items()}
        leading = [each for each in self._parameters.values() if each.kind is each.POSITIONAL_ONLY]
        positional = [values.pop(each.name, each.default) for each in leading]
        return lambda: self._function(*positional, **values)

    @property
    def _required(self) -> list[str]:
        return [name for name, each in self._parameters.items() if each.default is each.empty]

    def _is_default(self, name: str, value: object) -> bool:
        return value is None and self._parameters[name].default is None  # also in `city: str = None`

    def _converted(self, name: str, value: object) -> Any:
        try:
            return self._shapes[name].convert(value)
        except Exception as error:  # a validator may raise anything
            raise ValueError(f"The argument {name!r} of {self.name} is wrong: {error}") from None

    def _property(self, name: str) -> dict[str, Any]:
        schema, default = dict(self._shapes[name].schema), self._parameters[name].default
        others = [each for each in schema.get("anyOf", ()) if each != {"type": "null"}]
        if default is None and len(others) == 1:  # to leave it out says the same as null
            del schema["anyOf"]
            schema = others[0] | schema
        elif default is not None and name not in self._required:
            with contextlib.suppress(TypeError, ValueError):  # not every default has a form in JSON
                schema["default"] = json.loads(json.dumps(msgspec.to_builtins(default), allow_nan=False))
        notes = (each for each in getattr(self._kinds[name], "__metadata__", ()) if isinstance(each, str))
        description = next(notes, self._described.get(name))
        return schema | ({"description": description} if description else {})

    def _annotation(self, parameter: inspect.Parameter, inner: Any) -> Any:
        """Resolves one annotation alone: the result's may be a name that only type checkers know."""
        if parameter.annotation is parameter.empty:
            return Any
        module = sys.modules.get(getattr(inner, "__module__", ""))
        names = getattr(inspect.unwrap(inner), "__globals__", vars(module) if module else {})
        holder = SimpleNamespace(__annotations__={"it": parameter.annotation})
        try:
            return typing.get_type_hints(holder, names, include_extras=True)["it"]
        except Exception as error:  # annotations are code, and may raise anything
            raise RequestError(
                f"{self._label(parameter.name)} has an annotation that cannot be read ({error}). "
                "Define its type at the top level of the function's module."
            ) from None

    def _label(self, name: str) -> str:
        return f"The argument {name!r} of the tool {self.name!r}"


class Toolbox:
    """The option `tools`: the schemas of all, and the functions of those that have one."""

    def __init__(self, tools: Any) -> None:
        self.functions: dict[str, Function] = {}
        if isinstance(tools, list | tuple):
            tools = [self._add(tool) if callable(tool) else tool for tool in tools]
        self.schemas = checked_tools(tools)
        self.names: list[str] = [schema["function"]["name"] for schema in self.schemas]

    def _add(self, tool: Callable[..., Any]) -> dict[str, Any]:
        function = Function(tool)
        self.functions[function.name] = function
        return function.schema


def _innermost(function: Any) -> Any:
    return _innermost(function.func) if isinstance(function, functools.partial) else function


def _docstring(function: Any) -> str:
    if isinstance(function, functools.partial):
        return str(vars(function).get("__doc__") or "")
    call = type(function).__call__
    return (inspect.isfunction(call) and call.__doc__) or inspect.getdoc(function) or ""


def _open_parameters(function: Any, name: str) -> dict[str, inspect.Parameter]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        raise RequestError(f"The signature of the tool {name!r} cannot be read. Wrap it in a def.") from None
    fixed = _fixed(function)
    named = (each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD))
    return {each.name: each for each in named if each.name not in fixed}


def _fixed(function: Any) -> set[str]:
    if isinstance(function, functools.partial):
        return {*function.keywords, *_fixed(function.func)}
    return _fixed(function.__wrapped__) if hasattr(function, "__wrapped__") else set()
