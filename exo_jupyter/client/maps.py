"""Gives each of many prompts its reply, its trace or its scores, in one batch."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, Literal, TypeVar, get_args

import numpy as np
from msgspec.structs import replace

from exo_jupyter.client.arguments import generate_request, score_request
from exo_jupyter.client.batch import Batch, BatchedCall, check_not_table
from exo_jupyter.client.interventions.captures import room_for_arrays
from exo_jupyter.client.interventions.trace import trace_call
from exo_jupyter.client.map_checkpoint import Checkpoint
from exo_jupyter.client.prompt_check import PromptCheck, is_prompts_own
from exo_jupyter.client.reply import Reply
from exo_jupyter.client.result_lines import REPLIES, SCORES, Codec
from exo_jupyter.client.rpc.model_proxy import ModelProxy, RowCollector
from exo_jupyter.client.stream import PendingReply
from exo_jupyter.config.chat_messages import TEMPLATE_OPTIONS
from exo_jupyter.protocol.arrays import Floats, Tensor, from_framework
from exo_jupyter.protocol.checks import Checks
from exo_jupyter.protocol.errors import ExoError, RequestError
from exo_jupyter.protocol.llm.interventions import Found
from exo_jupyter.protocol.llm.requests import Finished, Rows, Tracing
from exo_jupyter.protocol.messages.client import Response
from exo_jupyter.protocol.units import counted, size

Result = TypeVar("Result")
Errors = Literal["raise", "return"]

_MAX_PROMPTS = 1_000_000
_ANY_PROMPT = ({"role": "assistant", "content": ""},)  # that goes with every option

_check = Checks(RequestError)


@dataclass(frozen=True)
class _Kind(Generic[Result]):
    """What a map makes of each prompt."""

    noun: str
    for_one: str  # the method
    call_for: Callable[..., BatchedCall[Result]]
    tokens_of: Callable[[Result], int]
    codec: Codec[Result] | None  # for a checkpoint


def map_replies(
    model: ModelProxy, prompts: object, progress: object, options: Mapping[str, Any]
) -> list[Any]:
    kind = _Kind("replies", "generate", partial(_ReplyCall, {}), lambda reply: len(reply.tokens), REPLIES)
    return _Map(model, kind, prompts, options).run(progress)


def map_traces(model: ModelProxy, prompts: object, progress: object, options: Mapping[str, Any]) -> list[Any]:
    kind = _Kind("traces", "trace", trace_call, lambda trace: len(trace.tokens), None)
    return _Map(model, kind, prompts, options).run(progress)


def map_scores(model: ModelProxy, prompts: object, progress: object, options: Mapping[str, Any]) -> list[Any]:
    kind = _Kind("scores", "score", _ScoreCall, lambda scores: len(scores) + 1, SCORES)
    return _Map(model, kind, prompts, options).run(progress)


class _ReplyCall:
    def __init__(
        self, arrays: dict[int, Tensor], model: ModelProxy, prompt: object, /, **options: Any
    ) -> None:
        """`arrays` has those of the last call's edits. Every record keeps them, and one copy will do."""
        work, self.hooks = generate_request(prompt, **options)
        for place, edit in enumerate(work.edits):
            if edit.values and arrays.get(place) != edit.values:
                arrays[place] = edit.values
        edits = (replace(each, values=each.values and arrays[at]) for at, each in enumerate(work.edits))
        self.work = replace(work, edits=tuple(edits))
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


class _Map(Generic[Result]):
    """The prompts of one call, their results so far, and the memory that is left for more."""

    def __init__(
        self, model: ModelProxy, kind: _Kind[Result], prompts: object, options: Mapping[str, Any]
    ) -> None:
        self._model, self._kind, self._prompts = model, kind, _listed(prompts, kind.for_one)
        self._by_prompt = _by_prompt(options, len(self._prompts))
        self._shared = {name: value for name, value in options.items() if name not in self._by_prompt}
        errors = _check.choice("errors", self._shared.pop("errors"), get_args(Errors))
        self._keeps_errors, self._path = errors == "return", self._shared.pop("checkpoint", None)
        # A mistake in the options that they share is no prompt's, and is raised in any case.
        self._like = self._work(_ANY_PROMPT, self._shared)
        self._room = self._left = room_for_arrays()
        self._results: dict[int, Result | ExoError] = {}
        self._checkpoint: Checkpoint[Result] | None = None

    def run(self, progress: object) -> list[Result | ExoError]:
        total = len(self._prompts)
        with self._opened() as done, self._keeping_partial():
            batch = Batch(self._model, "prompts", total, done)
            with batch.running(progress):
                self._check_prompts(batch)
                due = [number for number in range(total) if number not in self._results]
                for number, result in batch.as_finished(due, map(self._call, due)):
                    self._keep(number, result)
                    batch.count(0 if isinstance(result, ExoError) else self._kind.tokens_of(result))
        return [self._results[number] for number in range(total)]

    @contextlib.contextmanager
    def _opened(self) -> Iterator[int]:
        """Hold the checkpoint, if there is one, and tell how many results it has."""
        if self._path is None:
            yield 0
        elif self._kind.codec is None:
            raise RequestError(
                "A checkpoint has no place for traces. model.harvest writes activations to the disk, and "
                "goes on where it stopped. trace.save keeps one trace."
            )
        else:
            with Checkpoint(self._path, self._model, self._kind.codec, self._like, self._shared) as held:
                self._checkpoint = held
                yield held.count(len(self._prompts))

    @contextlib.contextmanager
    def _keeping_partial(self) -> Iterator[None]:
        try:
            yield
        except (KeyboardInterrupt, ExoError) as error:
            error.partial = list(map(self._results.get, range(len(self._prompts))))  # type: ignore[union-attr]
            if self._results or isinstance(error, KeyboardInterrupt):
                error.add_note(
                    f"{len(self._results):,} of {len(self._prompts):,} {self._kind.noun} were finished. They "
                    "are in this exception's .partial (sys.last_value.partial in a notebook), with None for "
                    "the others."
                )
            if self._checkpoint and self._results:
                error.add_note(f"{self._checkpoint.path} keeps them, for another call to go on from.")
            raise

    def _check_prompts(self, batch: Batch) -> None:
        """Find those that cannot run, and take the results that the checkpoint has."""
        check, earlier = PromptCheck(self._model, self._like), {}
        textual = {
            name: self._shared[name] for name in (*TEMPLATE_OPTIONS, "continuation") if name in self._shared
        }
        for number, prompt in enumerate(self._prompts):
            own = self._own(number)
            try:
                work = self._work(prompt, textual | own)
            except RequestError as error:
                check.refusals[number] = error.with_traceback(None)
                if self._checkpoint:
                    self._checkpoint.check_absent(number)
                continue
            if self._checkpoint and (result := self._checkpoint.take(number, work, own)) is not None:
                earlier[number] = result
            else:
                check.add(number, work)
            batch.redraw()
        check.flush()
        self._results = dict(earlier)  # only now is it known that they are this map's
        if check.refusals and not self._keeps_errors:
            raise check.error(len(self._prompts))
        for number, refusal in check.refusals.items():
            self._results[number] = refusal
            batch.count(0)

    def _work(self, prompt: object, options: Mapping[str, Any]) -> Any:
        """The request for a prompt, which is refused here if that takes no rank."""
        work: Any = self._kind.call_for(self._model, prompt, **options).work
        self._model.adapter(work.adapter)
        return work

    def _own(self, number: int) -> dict[str, Any]:
        return {name: values[number] for name, values in self._by_prompt.items()}

    def _call(self, number: int) -> BatchedCall[Result]:
        call = self._kind.call_for(self._model, self._prompts[number], **self._shared, **self._own(number))
        return _MeteredCall(call, self._take)

    def _keep(self, number: int, result: Result | ExoError) -> None:
        if isinstance(result, ExoError) and not (self._keeps_errors and is_prompts_own(self._model, result)):
            raise result
        self._results[number] = result
        if self._checkpoint and not isinstance(result, ExoError):
            self._checkpoint.add(number, result)

    def _take(self, nbytes: int) -> None:
        if nbytes > self._left:
            raise RequestError(
                f"These {len(self._prompts):,} {self._kind.noun} would take more than the {size(self._room)} "
                "that there is room for (half of the memory that is free here). Choose less with capture=, "
                "layers= or positions=, leave out a trace's logits with logits=False, or send activations to "
                "the disk with model.harvest."
            )
        self._left -= nbytes


def _listed(given: object, for_one: str) -> list[Any]:
    check_not_table("prompts", given)
    if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
        raise RequestError(
            f"prompts must be a list of prompts, not {type(given).__name__}. For one, use {for_one}()."
        )
    prompts = list(itertools.islice(given, _MAX_PROMPTS + 1))
    if len(prompts) > _MAX_PROMPTS:
        raise RequestError(f"There are more prompts than the limit of {_MAX_PROMPTS:,}. Map them in parts.")
    return prompts


def _by_prompt(options: Mapping[str, Any], count: int) -> dict[str, Sequence[Any]]:
    """The options that have a value for each prompt: `edits` as a list of lists, the others as a list."""
    columns = {name: list(each) for name, each in options.items() if hasattr(each, "iloc")}  # of pandas
    options = {**options, **columns}
    lists = {
        name: each
        for name in ("adapter", "edits", "gradient")
        if isinstance(each := options.get(name), list | tuple)
    }
    texts = options.get("continuation")
    texts = texts.tolist() if isinstance(texts, np.ndarray) and texts.dtype.kind in "OU" else texts
    is_several = isinstance(texts, list | tuple) and any(isinstance(t, str) or np.ndim(t) for t in texts)
    if "continuation" in columns or is_several:  # and not the ids of one for all
        lists["continuation"] = texts = list(texts or ())
        if (lacking := next((at for at, each in enumerate(texts) if each is None), None)) is not None:
            raise RequestError(f"continuation[{lacking}] is None. Give each prompt one, or leave it out.")
    if isinstance(seeds := from_framework(options.get("seed")), list | tuple | range) or np.ndim(seeds):
        lists["seed"] = _check.items("seed", seeds, "a number or a list of them", _MAX_PROMPTS)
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
