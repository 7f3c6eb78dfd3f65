"""Keeps a map's results in a file, and sees to it that they all come from one experiment.

docs/reproducing.md describes the format.
"""

import contextlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Generic, Self, TypeVar

from msgspec.structs import replace

from exo_jupyter.client.journal import Heading, JournalFormat, Line, LineJournal, digest_of, digested, named
from exo_jupyter.client.journal_settings import edits_setting, model_settings, prompt_bytes
from exo_jupyter.client.record import options_of
from exo_jupyter.client.result_lines import Codec
from exo_jupyter.client.rpc.model_proxy import ModelProxy
from exo_jupyter.client.user_files import located
from exo_jupyter.protocol.checks import Checks
from exo_jupyter.protocol.errors import RequestError, cause_of
from exo_jupyter.protocol.llm.requests import Conversation, Generate, Score
from exo_jupyter.protocol.llm.sampling_params import Sampling

Result = TypeVar("Result")

_FORMAT = JournalFormat("map", 1, Heading)
_ONLY_SPEED = ("reuse", "speculate")
_LONGEST_SETTING = 200  # characters; a longer one is kept as its digest
_REMEDY = "Repeat its call to go on with it, or name another file."


class Checkpoint(Generic[Result]):
    """One map's hold on its file. `like` is a request with the `options` that all prompts share."""

    def __init__(
        self,
        path: object,
        model: ModelProxy,
        codec: Codec[Result],
        like: Generate | Score,
        options: Mapping[str, Any],
    ) -> None:
        if not (isinstance(path, str | os.PathLike) and path):
            Checks(RequestError).refuse("checkpoint", 'the name of a file, such as "run.jsonl"', path)
        self.path = located(path)
        self._model, self._codec, self._like, self._options = model, codec, like, options
        self._lines: dict[int, Line] = {}  # that have not been taken yet
        self._inputs: dict[int, str] = {}  # of those that are still to come
        _check_storable(like)

    def __enter__(self) -> Self:
        settings = self._settings()
        with contextlib.ExitStack() as stack, self._writing():
            self._journal = stack.enter_context(contextlib.closing(LineJournal(self.path, _FORMAT, settings)))
            try:
                heading = self._journal.heading()
            except ValueError:
                raise RequestError(
                    f"{self.path} is not the checkpoint of a map, and is left as it is. Name another file."
                ) from None
            if heading and (differences := _differences(heading, settings)):
                raise RequestError(
                    f"{self.path} holds results that differ from this map's in: {named(differences)}. "
                    f"{_REMEDY}"
                )
            try:
                self._lines = {line.index: line for line in self._journal.lines(self._codec.line)}
            except ValueError as error:
                raise RequestError(
                    f"The checkpoint {self.path} is damaged: {error}. Delete that line, and its prompt "
                    "runs again."
                ) from None
            self._closing = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._closing.close()

    def count(self, total: int) -> int:
        """For how many of the first `total` prompts it has a result."""
        return sum(index < total for index in self._lines)

    def take(self, index: int, work: Generate | Score, own: Mapping[str, Any]) -> Result | None:
        """A prompt's result, if the file has it. `work` is its request, with its `own` options."""
        _check_storable(work)
        digests = [digest_of(prompt_bytes(work.prompt)).hex()]
        if own and (stated := self._stated(work, own, own)):
            digests.append(digest_of(json.dumps(stated, sort_keys=True).encode()).hex())
        if (line := self._lines.pop(index, None)) is None:
            self._inputs[index] = " ".join(digests)
            return None
        if line.input.split()[:1] != digests[:1]:
            raise self._mismatch(index)
        if line.input != " ".join(digests):
            raise RequestError(
                f"The result that {self.path} has for prompts[{index}] was made with another "
                f"{' or '.join(own) or 'option'} of its own. {_REMEDY}"
            )
        edits = (work if "edits" in own else self._like).edits
        return self._codec.result_of(line, edits, self._options.get("schema"))

    def check_absent(self, index: int) -> None:
        """For what is no prompt at all, and so cannot be the one that a line is for."""
        if index in self._lines:
            raise self._mismatch(index)

    def _mismatch(self, index: int) -> RequestError:
        return RequestError(
            f"prompts[{index}] is not the prompt that {self.path} has a result for at that place. Pass the "
            "same prompts in the same order, with any new ones at the end, or name another file."
        )

    def add(self, index: int, result: Result) -> None:
        line = self._codec.line(index, self._inputs.pop(index), **self._codec.fields_of(result))
        with self._writing():
            self._journal.append(line)

    def _settings(self) -> dict[str, str]:
        like, outline, is_reply = self._like, self._model.outline(), isinstance(self._like, Generate)
        names = [name for name, value in self._options.items() if value is not None and name != "adapter"]
        settings = {"results": "replies" if is_reply else "scores"} | self._stated(like, self._options, names)
        settings |= model_settings(self._model.settled(), outline, self._model.adapter(like.adapter))
        if isinstance(like, Generate) and not like.max_tokens:  # then that is where a long reply ends
            settings["context"] = str(self._model.info().context)
        return settings | {"the defaults for generating": digested(outline.generation.encode() * is_reply)}

    def _stated(
        self, work: Generate | Score, given: Mapping[str, Any], names: Iterable[str]
    ) -> dict[str, str]:
        """These options as text, but for those that are at their defaults, or change no result."""
        usual = Generate(work.prompt, Sampling(0)) if isinstance(work, Generate) else Score(work.prompt)
        defaults = options_of(usual) | options_of(Conversation(""))
        options = options_of(work) | options_of(work.prompt)
        stated = {}
        for name in names:
            if name == "edits":
                stated[name] = edits_setting(given[name])
            elif name == "adapter":
                stated[name] = adapter.digest if (adapter := self._model.adapter(work.adapter)) else "none"
            elif name == "seed":
                stated[name] = "none" if given[name] is None else str(options[name])
            elif name not in _ONLY_SPEED and options.get(name) != defaults.get(name):
                text = json.dumps(options[name], ensure_ascii=False)
                stated[name] = text if len(text) <= _LONGEST_SETTING else digested(text.encode())
        return {name: text for name, text in stated.items() if text != "none"}

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RequestError(
                f"The checkpoint cannot be written to {self.path} ({cause_of(error)}). Name a file that "
                "you can write to, on a disk with room."
            ) from None


def _check_storable(work: Generate | Score) -> None:
    if (isinstance(work, Generate) and work.capture) or any(edit.kind == "Read" for edit in work.edits):
        raise RequestError(
            "A checkpoint has no place for captures, or for what a Read returns. Leave out one or the other: "
            "model.harvest writes activations to the disk, and goes on where it stopped."
        )


def _differences(heading: Heading, settings: Mapping[str, str]) -> list[str]:
    """An option that one side lacks is at its default there. A model's setting may be new to transformers."""
    names = (name for name in heading.settings.keys() ^ settings.keys() if not name.startswith("the model's"))
    unset = dict.fromkeys(sorted(names), "not given")
    return replace(heading, settings=unset | heading.settings).differences(unset | dict(settings))
