"""How a matrix is held in memory, and in what form its products read their inputs."""

from enum import IntEnum
from typing import NamedTuple

FORMAT_MASK, BITS_MASK, NARROW, GROUP_SHIFT = 3, 12, 16, 5  # the parts of a Storage's code
FIXED = FORMAT_MASK | NARROW  # in place of a code: int16, which meet float32 inputs. Adapters have them
# A rounded group of inputs begins with these. See `kernels.rounding`.
SHORTS_HEADER_BYTES, BYTES_HEADER_BYTES = 8, 16
# 8-bit inputs share a unit for at most so many words of weights. With 64 of them to a unit, their rounding
# would cost twice as much accuracy as 8-bit weights do.
BYTES_GROUP_WORDS = 8


class FloatFormat(IntEnum):
    """How floats are stored, by safetensors' names."""

    F32 = 0
    BF16 = 1
    F16 = 2


class Storage(NamedTuple):
    """How a matrix is stored. A line of a panel has one weight for each output, or else a 32-bit word.

    Floats meet float32 inputs. Narrow ones are bfloat16, two neighbours to a word, and meet bfloat16.

    Quantised weights are in the words that MLX packs them into, and meet 16-bit integers, or if narrow 8-bit
    ones. A group begins with its scales and biases: one line of pairs of 16-bit floats, or two of float32.
    """

    format: FloatFormat  # of the weights, or of their scales and biases
    bits: int = 0  # 4 or 8 if they are quantised
    group: int = 0  # inputs that share a scale and a bias
    narrow: bool = False  # whether inputs lose half of their bits, for a faster instruction

    @property
    def code(self) -> int:
        return self.format | self.bits | self.narrow * NARROW | self.group << GROUP_SHIFT

    @property
    def rounds(self) -> bool:
        """Whether a product reads its inputs as a ROUND has left them. Such a matrix is held in words."""
        return bool(self.bits) or self.narrow

    @property
    def header(self) -> int:
        """The lines that begin a group."""
        return 2 if self.format is FloatFormat.F32 else 1

    def lines(self, depth: int) -> int:
        if self.bits:
            return depth // self.group * self.header + depth * self.bits // 32
        return depth // 2 if self.narrow else depth
