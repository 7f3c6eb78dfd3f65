"""Says whose a request or a held cache is."""

from dataclasses import dataclass
from typing import Literal


@dataclass(eq=False)
class Owner:
    """One client of the Manager: a kernel or a script for as long as it is connected, or one HTTP request.

    Attributes:
        name: What people know it by. A notebook's changes when the notebook is renamed.
        kernel: Jupyter's id of its kernel, if it is one.
    """

    name: str = ""
    origin: Literal["kernel", "http"] = "kernel"
    kernel: str = ""
