"""How a matrix is held in memory."""

from enum import IntEnum
from typing import NamedTuple

FORMAT_MASK, BITS_MASK, GROUP_SHIFT = 3, 12, 4  # the parts of a Storage's code


class FloatFormat(IntEnum):
    """How floats are stored, by safetensors' names."""

    F32 = 0
    BF16 = 1
    F16 = 2


class Storage(NamedTuple):
    """How a matrix is stored. A line of a panel has one weight for each output, unless they are quantised.

    Then it has a 32-bit word for each output. A group begins with its scales and biases: one line of pairs
    of 16-bit floats, or two lines of float32. Its weights follow in the words that MLX packs them into.
    """

    format: FloatFormat  # of the weights, or of their scales and biases
    bits: int = 0  # 4 or 8 if they are quantised
    group: int = 0  # inputs that share a scale and a bias

    @property
    def code(self) -> int:
        return self.format | self.bits | self.group << GROUP_SHIFT

    @property
    def rounds(self) -> bool:
        """Whether a product reads its inputs as a ROUND has left them."""
        return bool(self.bits)

    @property
    def header(self) -> int:
        """The lines that begin a group."""
        return 2 if self.format is FloatFormat.F32 else 1

    def lines(self, depth: int) -> int:
        return depth // self.group * self.header + depth * self.bits // 32 if self.bits else depth
