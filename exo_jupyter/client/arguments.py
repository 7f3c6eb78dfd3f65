"""Turns what only a Python caller can pass into the data that a request is made of."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from exo_jupyter.client.interventions.edits import packed
from exo_jupyter.client.tools.functions import Toolbox
from exo_jupyter.client.tools.json_schema import answer_shape
from exo_jupyter.config import validation
from exo_jupyter.protocol.checks import Checks
from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.llm.interventions import HookCode
from exo_jupyter.protocol.llm.requests import Generate

Ids = Sequence[int] | NDArray[np.integer[Any]]
PromptLike = str | Ids | Sequence[Mapping[str, Any]]
ToolLike = Callable[..., Any] | Mapping[str, Any]
SchemaLike = Mapping[str, Any] | type

OPTIONS = (*validation.GENERATE_OPTIONS, "edits")


def generate_request(prompt: object, /, **options: Any) -> tuple[Generate, tuple[HookCode, ...]]:
    """`options` are those of `Model.generate`."""
    Checks(RequestError).known_options(options, OPTIONS)
    given = options.pop("edits", None)
    if (tools := options.get("tools")) is not None:
        options["tools"] = Toolbox(tools).schemas
    if (schema := options.get("schema")) is not None:
        options["schema"] = answer_shape(schema).schema
    request = validation.generate_request(prompt, **options)
    edits, hooks = packed(given, request.sampling.seed)
    return replace(request, edits=edits), hooks
