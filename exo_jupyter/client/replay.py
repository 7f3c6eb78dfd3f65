"""Runs a record's request again, and names what differs from the record.

A record is data, and is checked as a caller's arguments are. Nothing here runs or loads what it names.
"""

import base64
import contextlib
import json
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from msgspec.structs import replace

from exo_jupyter.client.arguments import generate_request
from exo_jupyter.client.compression import Budget
from exo_jupyter.client.facade import inner
from exo_jupyter.client.interventions.edit_specs import EDIT_CLASSES, packed
from exo_jupyter.client.interventions.edits import Edit, FunctionEdit
from exo_jupyter.client.interventions.gradients import Direction, LogitDiff, LogProb, Loss
from exo_jupyter.client.interventions.trace import Trace, trace_call
from exo_jupyter.client.kv_cache.cache import prefill
from exo_jupyter.client.record import ARRAY_NAMES, FORMAT, VERSION, Json, edits_of
from exo_jupyter.client.reply import Reply
from exo_jupyter.client.rpc.model_proxy import ModelProxy
from exo_jupyter.client.stream import Stream, awaited
from exo_jupyter.client.tools.json_schema import answer_shape
from exo_jupyter.config.validation import integers
from exo_jupyter.protocol.arrays import Floats
from exo_jupyter.protocol.errors import ReplayWarning, RequestError
from exo_jupyter.protocol.llm.interventions import MAX_EDITS
from exo_jupyter.protocol.llm.requests import AdapterChoice, TokenIds

_Count = Annotated[int, msgspec.Meta(ge=0)]
_Fact = str | int | None

_EDITS: Mapping[object, Callable[..., Edit]] = {each.__name__: each for each in EDIT_CLASSES}
_METRICS: Mapping[object, Callable[..., object]] = {
    each.__name__: each for each in (LogitDiff, LogProb, Loss, Direction)
}
_DIGESTS = {
    "digest": "the model's weights",
    "config_digest": "the model's config",
    "tokenizer_digest": "the tokenizer or its chat template",
    "generation_digest": "the model's defaults for generating",
}
_PLACEMENT = ("ranks", "strategy", "context")  # they change a result only by rounding, or where it ends
_SHOWN_CHARACTERS = 100


class _Stored(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    pass


class _Result(_Stored):
    tokens: list[int]
    finish_reason: str | None
    text: str
    reasoning: str
    tool_calls: list[Any]


class _Record(_Stored):
    format: str
    version: Literal[1]
    kind: Literal["reply", "trace", "reply.trace"]
    seed: int | None
    unreplayable: None
    prompt: str | list[Any] | None
    prompt_ids: Annotated[list[int], msgspec.Meta(min_length=1)]
    cache_length: _Count
    options: dict[str, Any]
    edits: Annotated[list[dict[str, Any]], msgspec.Meta(max_length=MAX_EDITS)]
    model: dict[str, _Fact]
    adapter: dict[str, _Fact] | None
    setup: dict[str, _Fact]
    versions: dict[str, str]
    schema_class: str | None = None
    result: _Result | None = None

    def __post_init__(self) -> None:
        if self.kind != "trace" and (self.result is None or self.seed is None):
            raise ValueError("The record of a reply needs a `seed` and a `result`")
        if self.kind != "trace" and self.cache_length not in (0, len(self.prompt_ids)):
            raise ValueError("A reply's `cache_length` must be 0, or that of `prompt_ids`")
        if self.kind == "reply.trace" and not self.options.get("capture"):
            raise ValueError("The record of a reply's trace needs a `capture` among its options")


class _Array(_Stored):
    shape: Annotated[list[_Count], msgspec.Meta(min_length=1, max_length=4)]
    base64: str | None
    by_layer: bool = False


class _Slice(_Stored):
    start: int | None
    stop: int | None
    step: int | None


def replay(model: ModelProxy, given: object, edits: object, schema: object) -> Reply | Trace:
    """`Model.replay`. `edits` has the record's functions, and `schema` its class."""
    record = _parsed(given)
    functions = _functions(record, edits)
    with _reading():
        options = {name: _argument(name, value) for name, value in record.options.items()}
        if clash := options.keys() & {"edits", "seed"}:
            raise ValueError(f"`{clash.pop()}` has a key of its own, and is not among the options")
        options["edits"] = [_edit(each, functions.get(at)) for at, each in enumerate(record.edits)]
    options["adapter"] = _adapter(model, record)
    if record.schema_class or schema is not None:
        options["schema"] = _schema(record, schema)
    result = (_trace if record.kind == "trace" else _reply)(model, record, options)
    if differences := _differences(record, result.record):
        warnings.warn(ReplayWarning(differences), stacklevel=3)
    return result.trace if isinstance(result, Reply) and result.trace and record.kind != "reply" else result


def _parsed(given: object) -> _Record:
    if not isinstance(given, Mapping) or given.get("format") != FORMAT:
        raise RequestError(
            f"This {type(given).__name__} is no record. Pass reply.record or trace.record, or what "
            "json.loads makes of one."
        )
    if isinstance(version := given.get("version"), int) and version > VERSION:
        raise RequestError(
            f"The record has version {version} of the format, and this exo-jupyter reads up to {VERSION}. "
            "Upgrade exo-jupyter."
        )
    if isinstance(why := given.get("unreplayable"), str):
        raise RequestError(f"This record cannot be replayed, since {why[:500]}.")
    with _reading():
        return msgspec.convert(dict(given), _Record)


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, RecursionError, RequestError) as error:
        raise RequestError(
            f"The record is damaged: {str(error)[:500].rstrip('.')}. Repair it, or use another copy."
        ) from None


def _reply(model: ModelProxy, record: _Record, options: Json) -> Reply:
    assert record.result
    ids, count = integers("prompt_ids", record.prompt_ids), len(record.result.tokens)
    # It may have been stopped by a cancel, or by the end of the context or of the memory.
    if record.result.finish_reason not in ("stop", "tool_calls") and count != options.get("max_tokens"):
        options["max_tokens"] = count or None
    prompt = ids if record.prompt is None else record.prompt
    request, hooks = generate_request(prompt, seed=record.seed, **options)
    with _on_cache(model, record, request.adapter) as cache:
        request = replace(request, prompt_ids=ids) if cache is None else replace(request, cache=cache)
        return awaited(lambda: Stream(model, request, hooks, options.get("schema")), record.seed)


def _trace(model: ModelProxy, record: _Record, options: Json) -> Trace:
    ids = integers("prompt_ids", record.prompt_ids[record.cache_length :])
    call = trace_call(model, ids if record.prompt is None else record.prompt, **options)
    with _on_cache(model, record, call.work.adapter) as cache:
        call.work = replace(call.work, prompt=TokenIds(ids), cache=cache)
        return call.run()


@contextlib.contextmanager
def _on_cache(model: ModelProxy, record: _Record, adapter: AdapterChoice) -> Iterator[int | None]:
    """The key of a cache like the one that the request went on from. Its edits do not reach into that."""
    if not record.cache_length:
        yield None
        return
    with prefill(model, record.prompt_ids[: record.cache_length], adapter, packed(None), True) as cache:
        yield inner(cache).key


def _adapter(model: ModelProxy, record: _Record) -> object:
    """An adapter is known by its digest, since this load may call it otherwise."""
    model.adapter("")  # which waits for a load
    digest = (record.adapter or {}).get("digest")
    same = (each.name for each in model.settled().adapters if each.digest == digest)
    return next(same, record.options.get("adapter") or False)


def _schema(record: _Record, given: Any) -> object:
    if given is None:
        raise RequestError(
            f"This reply was parsed by the class {_shown(record.schema_class)}, and a record holds no code. "
            "Pass the class again as schema=, or for plain data pass schema=record['options']['schema']."
        )
    if json.loads(json.dumps(answer_shape(given).schema, default=str)) != record.options.get("schema"):
        raise RequestError(
            "schema is not the one that the record has in its options. Pass that class, or call generate to "
            "get a reply with this one."
        )
    return given


def _functions(record: _Record, given: object) -> dict[int, Any]:
    """By their place among the record's edits, the functions that the caller has passed again."""
    specs, hooks = packed(given, seed=0)
    edits: Any = [] if given is None else [given] if isinstance(given, Edit) else given
    offered = list(zip(edits, edits_of(specs, [hook.seed for hook in hooks]), strict=True))
    places = [at for at, each in enumerate(record.edits) if each.get("kind") in ("Hook", "Read")]
    if len(offered) == len(record.edits):
        places = list(range(len(offered)))
    elif len(offered) != len(places):
        wanted = [
            f"a {record.edits[at]['kind']} at layer {_shown(record.edits[at].get('layer'))}" for at in places
        ]
        listed = ", ".join(wanted[:5]) + ", ..." * bool(wanted[5:])
        raise RequestError(
            f"A record holds no code, and this one needs {listed}. Pass just these again as edits=[...], in "
            "their order, or all the edits that it had."
            if places
            else "The record has all its edits, and needs no Hook or Read. Leave edits out."
        )
    for at, (edit, data) in zip(places, offered, strict=True):
        _check_same(at, record.edits[at], data, has_seed=getattr(edit, "seed", None) is not None)
    pairs = zip(places, edits, strict=True)
    return {at: edit.function for at, edit in pairs if isinstance(edit, FunctionEdit)}


def _check_same(at: int, then: Json, now: Json, *, has_seed: bool) -> None:
    """A seed that came from the request's is taken from the record. A digest of None accepts any function."""
    free = ["seed"] * (not has_seed) + ["digest"] * (then.get("digest") is None)
    names = [name for name in {**then, **now} if name not in free and then.get(name) != now.get(name)]
    if names == ["digest"]:
        raise RequestError(
            f"The function of this {now['kind']} is not that of the record's edits[{at}]: its code or the "
            "values that it uses differ, or Python does. Pass the one that it had. To run this one all the "
            f"same, set record['edits'][{at}]['digest'] = None."
        )
    if names:
        raise RequestError(
            f"This {now['kind']} differs from the record's edits[{at}] in {', '.join(names)[:200]}. Pass the "
            "one that it had."
        )


def _edit(data: Json, function: object) -> Edit:
    arguments = {name: _argument(name, value) for name, value in data.items() if name != "digest"}
    if (kind := _EDITS.get(arguments.pop("kind", None))) is None:
        raise ValueError(f"an edit is of the unknown kind {_shown(data.get('kind'))}")
    if (name := ARRAY_NAMES.get(data["kind"], "")) in data:
        is_by_layer = data[name].get("by_layer")
        arrays = list(arguments[name]) if is_by_layer else [arguments[name]]
        if arguments.get("site") == "scores":  # they were recorded as the ranks have them, queries first
            arrays = [each.swapaxes(0, 1) if each.ndim == 3 else each for each in arrays]
        arguments[name] = dict(zip(data.get("layer", ()), arrays, strict=True)) if is_by_layer else arrays[0]
    return kind(**arguments) if function is None else kind(function=function, **arguments)


def _argument(name: str, value: Any) -> Any:
    """The value of an option or of an edit's argument, from its form in JSON."""
    if name in ARRAY_NAMES.values():
        return _array(msgspec.convert(value, _Array))
    if not isinstance(value, dict):
        return value
    if name in ("positions", "position", "queries", "keys"):
        return slice(*msgspec.structs.astuple(msgspec.convert(value, _Slice)))
    if name == "gradient":
        arguments = {key: _argument(key, each) for key, each in value.items() if key != "kind"}
        if (metric := _METRICS.get(value.get("kind", ""))) is None:
            raise ValueError(f"its gradient is of the unknown kind {_shown(value.get('kind'))}")
        return metric(**arguments)
    return Budget(**value) if name == "budget" else value


def _array(array: _Array) -> Floats:
    if array.base64 is None:
        raise ValueError("a checkpoint file leaves out the arrays of edits, which the replies of map have")
    return np.frombuffer(base64.b64decode(array.base64, validate=True), "<f4").reshape(array.shape)


def _differences(then: _Record, now: Json) -> list[str]:
    outcome = list(_outcome_differences(then.result, now["result"])) if then.result else []
    digests = {name: words for name, words in _DIGESTS.items() if then.result or "generation" not in name}
    found = [words for name, words in digests.items() if then.model.get(name) != now["model"][name]]
    if found:
        found[-1] += _contrast(*(_source(each) for each in (then.model, now["model"])))
    if (then.adapter or {}).get("digest") != (now["adapter"] or {}).get("digest"):
        found.append("the adapter" + _contrast(*(_source(each) for each in (then.adapter, now["adapter"]))))
    unnamed = ("adapter", "max_tokens", *(() if outcome else _PLACEMENT))  # those have been told of
    for part in ("options", "setup", "versions"):
        earlier, later = getattr(then, part), now[part]
        names = (name for name in earlier if name in later and name not in unnamed)
        found += [
            name + _contrast(earlier[name], later[name]) for name in names if earlier[name] != later[name]
        ]
    return found + outcome


def _outcome_differences(then: _Result, now: Json) -> Iterator[str]:
    if then.tokens != now["tokens"]:
        pairs = enumerate(zip([*then.tokens, "the end"], [*now["tokens"], "the end"], strict=False))
        at, pair = next((at, pair) for at, pair in pairs if pair[0] != pair[1])
        yield f"the tokens, from tokens[{at}] on" + _contrast(*pair)
        return
    for name in ("finish_reason", "text", "reasoning", "tool_calls"):
        if getattr(then, name) != now[name]:
            yield name + _contrast(getattr(then, name), now[name])


def _source(facts: Mapping[str, object] | None) -> str | None:
    revision = f" at {str(facts['revision'])[:12]}" if facts and facts.get("revision") else ""
    return f"{facts.get('source')}{revision}" if facts else None


def _contrast(then: object, now: object) -> str:
    return "" if then == now else f" ({_shown(then)} in the record, {_shown(now)} now)"


def _shown(value: object) -> str:
    text = repr(value)
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]}..."
