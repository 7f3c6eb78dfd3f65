"""Checks a Python caller's options, and turns functions, classes and edits into the data of a request."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from exo_jupyter.client.compression import budget_of
from exo_jupyter.client.interventions.captures import capture_spec
from exo_jupyter.client.interventions.edit_specs import packed
from exo_jupyter.client.interventions.edits import Edit
from exo_jupyter.client.tools.functions import Toolbox
from exo_jupyter.client.tools.json_schema import answer_shape
from exo_jupyter.config import validation
from exo_jupyter.config.chat_messages import TEMPLATE_OPTIONS
from exo_jupyter.protocol.checks import Checks
from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.llm.interventions import CaptureSpec, HookCode
from exo_jupyter.protocol.llm.requests import Generate, Prompt, Score

Ids = Sequence[int] | NDArray[np.integer[Any]]
PromptLike = str | Ids | Sequence[Mapping[str, Any]]
ToolLike = Callable[..., Any] | Mapping[str, Any]
SchemaLike = Mapping[str, Any] | type
AdapterLike = str | Literal[False] | None

_CAPTURE_OPTIONS = ("capture", "layers", "positions")
OPTIONS = (*validation.GENERATE_OPTIONS, "edits", "budget", *_CAPTURE_OPTIONS)
OVERFLOWS = ("drop", "error")
_MOST_SAMPLES = 100_000
_TURN_DEFAULTS = {"max_rounds": 8, "overflow": "drop"}
_check = Checks(RequestError)


def generate_request(prompt: object, /, **options: Any) -> tuple[Generate, tuple[HookCode, ...]]:
    """The request for `prompt` with the options of `Model.generate`, and the code of its hooks."""
    _check.known_options(options, OPTIONS)
    given, budget = options.pop("edits", None), options.pop("budget", None)
    capture = _capture_of(*(options.pop(name, None) for name in _CAPTURE_OPTIONS))
    if (tools := options.get("tools")) is not None:
        options["tools"] = Toolbox(tools).schemas
    if (schema := options.get("schema")) is not None:
        options["schema"] = answer_shape(schema).schema
    request = validation.checked_generate(prompt, **options)
    edits, hooks = packed(given, request.sampling.seed)
    compression = None if budget is None else budget_of(budget)
    return replace(request, edits=edits, budget=compression, capture=capture), hooks


def score_request(prompt: object, /, **options: Any) -> tuple[Score, tuple[HookCode, ...]]:
    """Likewise, with the options of `Model.score`."""
    _check.known_options(options, ("continuation", "adapter", "edits", "reuse", *TEMPLATE_OPTIONS))
    given, (edits, hooks) = options.get("continuation"), packed(options.get("edits"))
    work = Score(
        templated(prompt, options),
        edits,
        adapter=validation.adapter_choice(options.get("adapter")),
        continuation=None if given is None else validation.addition_of(given, "continuation"),
        reuse=_check.flag("reuse", options.get("reuse", True)),
    )
    return work, hooks


def templated(prompt: object, options: Mapping[str, Any]) -> Prompt:
    """`prompt` with those of the `options` that are for the chat template."""
    template = {name: options.get(name) for name in TEMPLATE_OPTIONS}
    return validation.prompt_of(prompt, **template | {"tools": Toolbox(template["tools"]).schemas})


def sample_seeds(count: object, first: object) -> list[int]:
    """`count` seeds in a row. Without a `first`, they begin at a new one."""
    start = validation.checked_generate([], seed=first).sampling.seed
    return [(start + step) % 2**64 for step in range(_check.whole("n", count, 1, _MOST_SAMPLES))]


def _capture_of(capture: object, layers: object, positions: object) -> CaptureSpec | None:
    spec = None if capture is None else capture_spec(capture, layers, positions)
    if spec and spec.sites:
        return spec
    if layers is not None or positions is not None:
        raise RequestError(
            'layers and positions choose among captures. Name some, as in capture=["residual"].'
        )
    return None


class TurnOptions:
    """The checked options of one turn of a chat. A bad one raises RequestError."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        _check.known_options(options, (*OPTIONS, *_TURN_DEFAULTS))
        given = _TURN_DEFAULTS | {name: value for name, value in options.items() if value is not None}
        self.max_rounds = _check.whole("max_rounds", given.pop("max_rounds"), 0, 1000)
        self.may_drop = _check.choice("overflow", given.pop("overflow"), OVERFLOWS) == "drop"
        if given.get("continue_final_message"):
            raise RequestError(
                "A chat's turn ends with a question, so there is no final message to continue. "
                "Use model.generate(messages, continue_final_message=True)."
            )
        self.toolbox = Toolbox(given.get("tools"))
        self.generation: dict[str, Any] = given | {"tools": self.toolbox.schemas}
        request, _ = self.request()
        self.budget = request.budget  # comparable, as a Budget with an array is not
        self.adapter = request.adapter
        edits: Any = self.generation.get("edits", ())
        self.edits: tuple[object, ...] = (edits,) if isinstance(edits, Edit) else tuple(edits)
        if self.edits:  # the caller's list may change later
            self.generation["edits"] = self.edits

    def request(self) -> tuple[Generate, tuple[HookCode, ...]]:
        """A request with these options and its hooks. Its prompt is a placeholder."""
        return generate_request([{"role": "user", "content": ""}], **self.generation)

    def prompt(self, messages: Sequence[Mapping[str, Any]]) -> Prompt:
        return validation.prompt_of(messages, **self.template)

    @property
    def stops(self) -> list[str]:
        return [stop] if isinstance(stop := self.generation.get("stop", ()), str) else list(stop)

    @property
    def template(self) -> dict[str, Any]:
        """The options that change the prompt."""
        given = {name: self.generation[name] for name in TEMPLATE_OPTIONS if name in self.generation}
        return {"thinking": None} | given

    @property
    def is_constrained(self) -> bool:
        return any(name in self.generation for name in validation.CONSTRAINTS)
