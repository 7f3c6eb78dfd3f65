"""The options of one turn."""

from collections.abc import Mapping
from typing import Any

from exo_jupyter.client.arguments import OPTIONS, generate_request
from exo_jupyter.client.tools.functions import Toolbox
from exo_jupyter.protocol.checks import Checks
from exo_jupyter.protocol.errors import RequestError

OVERFLOWS = ("drop", "error")
_DEFAULTS = {"max_rounds": 8, "overflow": "drop"}

_check = Checks(RequestError)


class TurnOptions:
    """Raises RequestError for a bad option."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        _check.known_options(options, (*OPTIONS, *_DEFAULTS))
        given = _DEFAULTS | {name: value for name, value in options.items() if value is not None}
        self.max_rounds = _check.whole("max_rounds", given.pop("max_rounds"), 0, 1000)
        self.may_drop = _check.choice("overflow", given.pop("overflow"), OVERFLOWS) == "drop"
        self.toolbox = Toolbox(given.get("tools"))
        self.generation: dict[str, Any] = given | {"tools": self.toolbox.schemas}
        generate_request([{"role": "user", "content": ""}], **self.generation)

    @property
    def template(self) -> dict[str, Any]:
        """Those that change the prompt."""
        return {name: self.generation.get(name) for name in ("tools", "thinking")}
