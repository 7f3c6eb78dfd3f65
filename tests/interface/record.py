"""The public interface as facts: for each name, the words that a program may rely on."""

import ast
import inspect
from pathlib import Path

import exo_jupyter as exo
from exo_jupyter.commands import cli
from exo_jupyter.notebook.commands import COMMANDS
from exo_jupyter.notebook.conversation import ASK
from exo_jupyter.server.handlers import ROUTES
from exo_jupyter.server.v1.handlers import routes

FILE = Path(__file__).with_name("interface.txt")
_PROTOCOLS = ("__aiter__", "__enter__", "__getitem__", "__iter__", "__len__")
# The others are only ever returned, so their constructors are internal.
_CONSTRUCTED = (
    exo.Ablate,
    exo.Clamp,
    exo.Hook,
    exo.Mask,
    exo.Noise,
    exo.Patch,
    exo.Project,
    exo.Read,
    exo.Steer,
)
_CONSTRUCTED += (exo.Direction, exo.Host, exo.LogitDiff, exo.LogProb, exo.Loss)


def parameters(function):
    """Such as `0:prompt!` for a required first parameter, and `seed=None` for a keyword."""
    words = []
    taken = (each for each in inspect.signature(function).parameters.values() if each.name != "self")
    for place, each in enumerate(taken):
        if each.kind in (each.VAR_KEYWORD, each.VAR_POSITIONAL):
            words.append("**" if each.kind == each.VAR_KEYWORD else "*")
        else:
            name = each.name if each.kind == each.KEYWORD_ONLY else f"{place}:{each.name}"
            words.append(
                name + ("!" if each.default is each.empty else f"={each.default!r}".replace(" ", ""))
            )
    return words


def _of_class(name, kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("exo_jupyter")]
    members = {member for base in ours for member in [*vars(base), *inspect.get_annotations(base)]}
    for node in (node for base in ours for node in ast.walk(ast.parse(inspect.getsource(base)))):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self":
            members.add(node.attr)
    public = sorted(member for member in members if not member.startswith("_") or member in _PROTOCOLS)
    bases = [
        base for base in kind.__mro__[1:-1] if base.__module__ == "builtins" or base.__name__ in dir(exo)
    ]
    yield name, [f"is:{base.__name__}" for base in bases] + public
    if kind in _CONSTRUCTED:
        yield f"{name}()", parameters(kind)
    for member in public:
        if not member.startswith("_") and inspect.isfunction(method := getattr(kind, member, None)):
            yield f"{name}.{member}()", parameters(method)


def _of_syntax(syntax):
    operands = [flag for flag in syntax.flags if flag.is_positional]
    words = [f"{place}:operand{'!' * flag.required}" for place, flag in enumerate(operands)]
    return words + [flag.name + "=" * bool(flag.value) for flag in syntax.flags if not flag.is_positional]


def _of_handler(handler):
    ours = [base for base in handler.__mro__ if base.__module__.startswith("exo_jupyter")]
    verbs = ("get", "post", "put", "patch", "delete", "open")
    return [verb.upper() for verb in verbs if any(verb in vars(base) for base in ours)]


def current():
    facts = {}
    for name in exo.__all__:
        if inspect.isclass(value := getattr(exo, name)):
            facts |= _of_class(f"exo.{name}", value)
        else:
            facts[f"exo.{name}()"] = parameters(value)
    commands = [*COMMANDS.values(), *cli._commands().values()]
    facts |= {syntax.name: _of_syntax(syntax) for syntax in [ASK, *(each.syntax for each in commands)]}
    return facts | {pattern: _of_handler(handler) for pattern, handler, *_ in [*ROUTES, *routes()]}


def recorded():
    lines = (line.partition("\t") for line in FILE.read_text().splitlines())
    return {name: words.split() for name, _, words in lines}


def write(facts):
    FILE.write_text("".join(f"{name}\t{' '.join(words)}".rstrip() + "\n" for name, words in facts.items()))


def breaks(old, new):
    """What would stop a program that was written for `old`."""
    found = [f"{name} is gone" for name in old if name not in new]
    for name in (name for name in old if name in new):
        relaxed = {word.partition("=")[0].rstrip("!") + "!" for word in new[name]}
        found += [f"{name} has lost {word}" for word in old[name] if word not in {*new[name], *relaxed}]
        found += [
            f"{name} now needs {word}" for word in new[name] if word[-1] == "!" and word not in old[name]
        ]
    return found
