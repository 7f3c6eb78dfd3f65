"""The widgets' JavaScript and CSS, which are built from widgets/ when the package is."""

import functools
from typing import Literal, NamedTuple

from exo_jupyter.protocol.build import PACKAGE
from exo_jupyter.protocol.errors import ExoError


class Bundle(NamedTuple):
    esm: str
    css: str


@functools.cache
def bundle(name: Literal["chat", "inspector"]) -> Bundle:
    try:
        return Bundle(*((PACKAGE / "static" / f"{name}.{kind}").read_text("utf-8") for kind in ("js", "css")))
    except FileNotFoundError as error:
        raise ExoError(
            f"The {name} widget is not built: there is no {error.filename}. "
            "In a checkout, run `make widgets`; otherwise install exo-jupyter again."
        ) from None
