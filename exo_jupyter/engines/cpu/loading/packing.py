"""Which matrices of a checkpoint are quantised, and how."""

from typing import Any, NamedTuple

from exo_jupyter.engines.checkpoint.config_reader import Unsupported
from exo_jupyter.engines.checkpoint.folder import Checkpoint
from exo_jupyter.engines.cpu.loading.shapes import Shapes

_BITS, _GROUPS = (4, 8), (32, 64, 128)


class Packing(NamedTuple):
    bits: int
    group: int


def companions(weight: str) -> tuple[str, str]:
    """The tensors that hold a quantised matrix's scales and biases."""
    module = weight.removesuffix(".weight")
    return f"{module}.scales", f"{module}.biases"


def packings(checkpoint: Checkpoint, shapes: Shapes, transposed: bool) -> dict[str, Packing]:
    """How each quantised matrix is packed, by its name. Raises Unsupported for any but MLX's affine way."""
    settings = checkpoint.config.get("quantization")
    if not settings:
        return {}
    names = {*checkpoint.names}
    found = {
        name: _packing(checkpoint, settings, name, shape[-1])
        for name, shape in shapes.items()
        if len(shape) > 1 and companions(name)[0] in names
    }
    if found and transposed:
        raise Unsupported("its matrices are quantised, but not named as mlx-lm saves them")
    return found


def stored_shapes(shapes: Shapes, packed: dict[str, Packing]) -> Shapes:
    """The tensors that hold these weights. In a stack of pairs, each matrix lies above its partner."""
    stored = {name: (s[0], s[1] * s[2], s[3]) if len(s) == 4 else s for name, s in shapes.items()}
    for name in filter(packed.__contains__, shapes):
        (*outputs, depth), (bits, group) = stored[name], packed[name]
        stored[name] = (*outputs, depth * bits // 32)
        stored |= dict.fromkeys(companions(name), (*outputs, depth // group))
    return stored


def _packing(checkpoint: Checkpoint, settings: dict[str, Any], name: str, depth: int) -> Packing:
    """As mlx-lm reads it: a module's own entry comes first, then its shapes, then the config's default."""
    module = name.removesuffix(".weight")
    own = settings.get(module)
    given = own if isinstance(own, dict) else settings
    mode, bits, group = given.get("mode", "affine"), given.get("bits") or 4, given.get("group_size") or 64
    words, scales = checkpoint.tensors.get(name), checkpoint.tensors.get(companions(name)[0])
    if own is None and words and scales and words.shape and scales.shape and scales.dtype != "U8":
        mode, bits, group = "affine", words.shape[-1] * 32 // depth, depth // max(scales.shape[-1], 1)
    if own is False:
        raise Unsupported(f"its {module} is quantised, although its config says otherwise")
    if mode != "affine":
        raise Unsupported(f"its {module} is quantised as {mode!s:.40}, not affine")
    if bits not in _BITS:
        raise Unsupported(f"its {module} is quantised to {bits!r:.40} bits, not 4 or 8")
    if group not in _GROUPS or depth % group:
        raise Unsupported(
            f"its {module} is quantised in groups of {group!r:.40}, not whole ones of 32, 64 or 128"
        )
    return Packing(int(bits), int(group))
