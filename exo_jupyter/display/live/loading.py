"""The live display of a load."""

import time

import msgspec

from exo_jupyter.display.live.surfaces import Pacer, Surface
from exo_jupyter.display.views.model import model_view
from exo_jupyter.protocol.status import ModelInfo, Status

_KERNELS_OWN = (
    "This model belongs to this kernel and ends with it. "
    "To keep models, restart Jupyter after installing exo-jupyter."
)


class LoadDisplay:
    def __init__(self, surface: Surface) -> None:
        self._surface = surface
        self._pacer = Pacer(surface)
        self._began = time.monotonic()
        self._latest: ModelInfo | None = None

    def update(self, info: ModelInfo) -> None:
        self._latest = info
        self._pacer.offer(lambda: model_view(info, f"{time.monotonic() - self._began:.0f} s"))

    def finish(self, info: ModelInfo, *, ends_with_kernel: bool) -> None:
        took = f"loaded in {time.monotonic() - self._began:.1f} s" if self._latest else "already loaded"
        footnote = _KERNELS_OWN if ends_with_kernel else ""
        self._surface.settle(model_view(info, took, timed=False, footnote=footnote))

    def abandon(self, status: Status) -> None:
        """Leaves a record of how far the load came."""
        if self._latest:
            self._surface.settle(model_view(msgspec.structs.replace(self._latest, status=status)))
