"""What a load's `dtype` does to each matrix."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from exo_jupyter.engines.checkpoint.tensor_names import ROUTER
from exo_jupyter.engines.cpu.storage import Storage
from exo_jupyter.protocol.model_spec import Dtype

if TYPE_CHECKING:  # the survey imports this module, also where there is no compiler
    from exo_jupyter.engines.cpu.target import CompileTarget


@dataclass(frozen=True)
class Precision:
    """Inputs are narrowed only where the dtype allows it and the processor gains by it."""

    dtype: Dtype
    target: "CompileTarget"

    def of(self, matrix: str) -> "Precision":
        """A router is never narrowed: it is small, and a slight error in a score changes the choice."""
        return replace(self, dtype="float32") if ROUTER.search(matrix) else self

    def float_type(self, stored: str) -> str:
        """That of a matrix which is not quantised."""
        return "BF16" if self.dtype == "bfloat16" else stored

    def storage(self, plain: Storage, depth: int) -> Storage:
        allowed = self.dtype != "float32" if plain.bits else self.dtype == "bfloat16" and depth % 2 == 0
        return plain._replace(narrow=allowed and self.target.narrows(plain))
