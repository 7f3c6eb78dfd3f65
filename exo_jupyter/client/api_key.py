"""The key of exo/v1, for the user to hand to other programs."""

from exo_jupyter.display.live.progress import show
from exo_jupyter.display.live.surfaces import in_notebook
from exo_jupyter.display.markup.elements import View, code, framed, remark
from exo_jupyter.protocol.api_key import PREFIX, ensure_key, key_path
from exo_jupyter.protocol.checks import Checks
from exo_jupyter.protocol.errors import ExoError

_HIDDEN = (
    "The rest is hidden, since outputs are saved with the notebook. In code, pass `exo.api_key()`. "
    "To copy it, run `exo-jupyter key` in a terminal."
)


class _Secret(str):
    """A cell's result is saved with its notebook, so its repr has only the end."""

    def __repr__(self) -> str:
        return f"<API key {_masked(self)}>"


def api_key(*, rotate: bool = False) -> str:
    """The key that opens the OpenAI-compatible routes, and nothing else. The first call makes it.

    As a cell's result it is masked; `print` shows it.

    Args:
        rotate: Replace it. The old one stops working at once, also in a server that is running.
    """
    return _Secret(ensure_key(key_path(), rotate=Checks(ExoError).flag("rotate", rotate)))


def show_key(rotate: bool = False) -> str:
    key = api_key(rotate=rotate)
    show(key, framed([code(_masked(key)), remark(_HIDDEN)]) if in_notebook() else View("", key))
    return key


def _masked(key: str) -> str:
    return f"{PREFIX}…{key[-4:]}"
