"""Gives each of many prompts its reply, its trace or its scores, in one batch."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Generic, TypeVar

import numpy as np

from exo_jupyter.client.arguments import generate_request, score_request
from exo_jupyter.client.batch import Batch, BatchedCall, numbered_prompt
from exo_jupyter.client.interventions.captures import room_for_arrays
from exo_jupyter.client.interventions.trace import Trace, trace_call
from exo_jupyter.client.reply import Reply
from exo_jupyter.client.rpc.model_proxy import ModelProxy, RowCollector
from exo_jupyter.client.stream import PendingReply
from exo_jupyter.protocol.arrays import Floats, from_framework
from exo_jupyter.protocol.checks import Checks
from exo_jupyter.protocol.errors import ExoError, RequestError
from exo_jupyter.protocol.llm.interventions import Found
from exo_jupyter.protocol.llm.requests import Finished, Rows, Tracing
from exo_jupyter.protocol.messages.client import Response
from exo_jupyter.protocol.units import counted, size

Result = TypeVar("Result")

_MAX_PROMPTS = 1_000_000

_check = Checks(RequestError)


def map_replies(
    model: ModelProxy, prompts: object, progress: object, options: Mapping[str, Any]
) -> list[Reply]:
    mapping = _Map(model, _listed(prompts, "generate"), options, "replies")
    return mapping.run(_ReplyCall, lambda reply: len(reply.tokens), progress)


def map_traces(
    model: ModelProxy, prompts: object, progress: object, options: Mapping[str, Any]
) -> list[Trace]:
    mapping = _Map(model, _listed(prompts, "trace"), options, "traces")
    return mapping.run(trace_call, lambda trace: len(trace.tokens), progress)


def map_scores(
    model: ModelProxy, prompts: object, progress: object, options: Mapping[str, Any]
) -> list[Floats]:
    mapping = _Map(model, _listed(prompts, "score"), options, "scores")
    return mapping.run(_ScoreCall, lambda scores: len(scores) + 1, progress)


class _ReplyCall:
    def __init__(self, model: ModelProxy, prompt: object, /, **options: Any) -> None:
        self.work, self.hooks = generate_request(prompt, **options)
        self._pending = PendingReply(model, self.work, self.hooks, options.get("schema"))

    def collect(self, part: Response) -> None:
        self._pending.inbox.put(part, isinstance(part, Finished))

    def result(self) -> Reply:
        return self._pending.so_far()


class _ScoreCall:
    def __init__(self, model: ModelProxy, prompt: object, /, **options: Any) -> None:
        self.work, self.hooks = score_request(prompt, **options)
        self._rows = RowCollector()

    def collect(self, part: Response) -> None:
        self._rows(part)

    def result(self) -> Floats:
        return self._rows.array


class _MeteredCall(Generic[Result]):
    """A call that has `take` grant the memory for its arrays, before it keeps them."""

    def __init__(self, call: BatchedCall[Result], take: Callable[[int], None]) -> None:
        self.work, self.hooks, self.result = call.work, call.hooks, call.result
        self._call, self._take = call, take
        self._received = self._taken = 0

    def collect(self, part: Response) -> None:
        if isinstance(part, Found | Rows):
            self._received += part.values.data.nbytes
        needed = max(self._received, self._kept_with(part) if isinstance(part, Tracing) else 0)
        if needed > self._taken:
            self._take(needed - self._taken)
            self._taken = needed
        self._call.collect(part)

    def _kept_with(self, header: Tracing) -> int:
        """A trace also keeps its edits, to run again."""
        edits = sum(edit.values.data.nbytes for edit in getattr(self.work, "edits", ()) if edit.values)
        return header.nbytes + edits + sum(len(hook.pickled) for hook in self.hooks)


class _Map:
    """The prompts of one call, and the memory that is left for their results."""

    def __init__(self, model: ModelProxy, prompts: list[Any], options: Mapping[str, Any], noun: str) -> None:
        self._model, self._prompts, self._options, self._noun = model, prompts, options, noun
        self._by_prompt = _by_prompt(options, len(prompts))
        self._room = self._left = room_for_arrays()

    def run(
        self,
        call_for: Callable[..., BatchedCall[Result]],
        tokens_of: Callable[[Result], int],
        progress: object,
    ) -> list[Result]:
        batch, results = Batch(self._model, "prompts", len(self._prompts)), dict[int, Result]()
        numbers = range(len(self._prompts))
        try:
            with batch.running(progress):
                for number, result in batch.as_finished(self._calls(call_for)):
                    results[number] = result
                    batch.count(tokens_of(result))
        except (KeyboardInterrupt, ExoError) as error:
            error.partial = list(map(results.get, numbers))  # type: ignore[union-attr]
            error.add_note(
                f"{len(results):,} of {len(numbers):,} {self._noun} were finished. They are in this "
                "exception's .partial (sys.last_value.partial in a notebook), with None for the others."
            )
            raise
        return [results[number] for number in numbers]

    def _calls(self, call_for: Callable[..., BatchedCall[Result]]) -> Iterator[BatchedCall[Result]]:
        for number, prompt in enumerate(self._prompts):
            own = {name: values[number] for name, values in self._by_prompt.items()}
            try:
                call = call_for(self._model, prompt, **{**self._options, **own})
            except RequestError as error:
                if own:
                    error.add_note(f"That was prompts[{number}].")
                raise
            yield _MeteredCall(call, self._take)

    def _take(self, nbytes: int) -> None:
        if nbytes > self._left:
            raise RequestError(
                f"These {len(self._prompts):,} {self._noun} would take more than the {size(self._room)} that "
                "there is room for (half of the memory that is free here). Choose less with capture=, "
                "layers= or positions=, leave out a trace's logits with logits=False, or send activations to "
                "the disk with model.harvest."
            )
        self._left -= nbytes


def _listed(given: object, for_one: str) -> list[Any]:
    """The prompts as a checked list, so that a mistake in the last is found before the first one runs."""
    if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
        raise RequestError(
            f"prompts must be a list of prompts, not {type(given).__name__}. For one, use {for_one}()."
        )
    prompts = list(itertools.islice(given, _MAX_PROMPTS + 1))
    if len(prompts) > _MAX_PROMPTS:
        raise RequestError(f"There are more prompts than the limit of {_MAX_PROMPTS:,}. Map them in parts.")
    for number, prompt in enumerate(prompts):
        numbered_prompt("prompts", number, prompt)
    return prompts


def _by_prompt(options: Mapping[str, Any], count: int) -> dict[str, Sequence[Any]]:
    """The options that have a value for each prompt: `edits` as a list of lists, the others as a list."""
    lists = {
        name: each
        for name in ("adapter", "edits", "gradient")
        if isinstance(each := options.get(name), list | tuple)
    }
    texts = options.get("continuation")
    if isinstance(texts, list | tuple) and any(isinstance(each, str) or np.ndim(each) for each in texts):
        lists["continuation"] = texts  # and not the ids of one for all
    if isinstance(seeds := options.get("seed"), list | tuple | range) or np.ndim(from_framework(seeds)):
        lists["seed"] = _check.items(
            "seed", from_framework(seeds), "a number or a list of them", _MAX_PROMPTS
        )
    if not any(each is None or isinstance(each, list | tuple) for each in lists.get("edits", ())):
        lists.pop("edits", None)
    elif not all(each is None or isinstance(each, list | tuple) for each in lists["edits"]):
        raise RequestError("edits mixes edits and lists. Pass one list for all prompts, or a list for each.")
    for name, values in lists.items():
        if len(values) != count:
            raise RequestError(
                f"{name} has a value for each of {counted(len(values), 'prompt')}, but prompts has "
                f"{count:,}. Pass as many, or one for all."
            )
    return dict(lists)
