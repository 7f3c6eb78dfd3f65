"""The key of exo/v1, for the user to hand to other programs."""

from exo_jupyter.protocol.api_key import PREFIX, ensure_key, key_path
from exo_jupyter.protocol.checks import Checks
from exo_jupyter.protocol.errors import ExoError


class _Secret(str):
    """A key whose repr has only its end, since a cell's result is saved with its notebook."""

    def __repr__(self) -> str:
        return f"<API key {masked(self)}>"


def api_key(*, rotate: bool = False) -> str:
    """The key that opens the OpenAI-compatible routes, and nothing else. The first call makes it.

    As a cell's result it is masked; `print` shows it.

    Args:
        rotate: Replace it. The old one stops working at once, also in a server that is running.
    """
    return _Secret(ensure_key(key_path(), rotate=Checks(ExoError).flag("rotate", rotate)))


def masked(key: str) -> str:
    return f"{PREFIX}…{key[-4:]}"
