"""How every engine stores a row of keys or values under `cache_bits`.

At 16 bits a row is float16, unless the activations already have 16 bits. At 8 bits it is cut into groups.
Each has a scale, which is its largest magnitude / 127 rounded to the nearest bfloat16, and for each number
the nearest whole multiple of that scale, as an int8. Ties go to even. A group that holds a NaN or an infinity
reads back as NaN.

The largest multiple is then always 127, and every product is exact in float32. So rows that are read as
float32 and written again, on any engine, keep every bit.
"""

from exo_jupyter.protocol.model_spec import CACHE_BLOCK

LARGEST_MULTIPLE = 127


def padded(rows: int) -> int:
    """The rows that rank 0 counts for a head that holds this many."""
    return -(-rows // CACHE_BLOCK) * CACHE_BLOCK


def group_size(width: int) -> int:
    """How many numbers of a row share a scale."""
    return next((size for size in (32, 16) if width % size == 0), width)


def row_bytes(width: int, cache_bits: int | None, activation_bytes: int) -> int:
    if cache_bits == 8:
        return width + 2 * (width // group_size(width))
    return width * (2 if cache_bits else activation_bytes)
