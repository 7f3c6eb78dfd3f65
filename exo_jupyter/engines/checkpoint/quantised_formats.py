"""Which ways of storing quantised weights are read. Any other is refused by name, from the headers alone.

mlx-lm unpacks a format either in its loader or in one family's `sanitize`, and assumes the variant that was
published for that family. It takes another variant's integers for weights, or applies the wrong zero point,
without an error. So each format here states what mlx-lm assumes.
"""

import math
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from exo_jupyter.engines.checkpoint.weight_files import FLOAT_BYTES, TensorInfo, WeightFiles
from exo_jupyter.protocol.errors import LoadError
from exo_jupyter.protocol.files import read_json

Settings = dict[str, Any]

_E4M3, _EXPONENTS = "F8_E4M3", ("U8", "F8_E8M0")
_INTEGERS = ("BOOL", "U8", "I8", "U16", "I16", "U32", "I32", "U64", "I64")  # masks and tables are such too
_MATRIX = re.compile(r"(\.weight|\.qweight|\.weight_packed|_blocks|_proj)$")
_GROUPS = (32, 64, 128)  # the inputs to a scale for which MLX has kernels
_DEEPSEEK_V3 = ("deepseek_v3", "joyai_llm_flash", "kimi_k2", "kimi_k25")
_NAMES = {
    "awq": "AWQ",
    "gptq": "GPTQ",
    "fp8": "FP8",
    "mxfp4": "MXFP4",
    "mxfp8": "MXFP8",
    "modelopt": "NVIDIA ModelOpt",
    "bitnet": "BitNet",
    "mlx": "MLX's quantisation",
}
# Tools that unpack these often leave the setting in the config. With plain tensors it then changes nothing.
OFTEN_LEFT = ("fp8", "bitsandbytes", "mxfp4", "mxfp8")


@dataclass(frozen=True)
class _Format:
    """A layout that mlx-lm unpacks rightly. `packed` and `scales` end the names of a matrix's two tensors."""

    method: str  # the config's quant_method
    model_types: Collection[str] | None  # None: any
    packed: str
    dtypes: Collection[str]
    scales: str
    scale_dtypes: Collection[str]
    fits: Callable[[TensorInfo, TensorInfo], bool] = lambda packed, scales: True


def _in_blocks(packed: TensorInfo, scales: TensorInfo) -> bool:
    return len(packed.shape) == 2 and scales.shape == tuple(math.ceil(size / 128) for size in packed.shape)


def _in_blocks_or_whole(packed: TensorInfo, scales: TensorInfo) -> bool:
    return _in_blocks(packed, scales) or math.prod(scales.shape[-2:]) == 1


def _in_awq_groups(packed: TensorInfo, scales: TensorInfo) -> bool:
    """[inputs, outputs / 8] and [groups, outputs]. mlx-lm stacks, splits and scales only plain ones."""
    if len(packed.shape) != 2 or re.search(r"experts\.\d|kv_b_proj|lm_head", packed.name):
        return False
    return any(scales.shape == (packed.shape[0] / group, packed.shape[1] * 8) for group in _GROUPS)


def _in_int4_groups(packed: TensorInfo, scales: TensorInfo) -> bool:
    """[outputs, inputs / 8] and [outputs, groups]. mlx-lm would round a packed kv_b_proj a second time."""
    if len(packed.shape) != 2 or "kv_b_proj" in packed.name:
        return False
    return any(scales.shape == (packed.shape[0], packed.shape[1] * 8 / group) for group in _GROUPS)


_BLOCK_FP8 = (*_DEEPSEEK_V3, "deepseek_v32", "glm_moe_dsa", "mimo_v2_flash", "minimax", "minimax_m2")
_INT4 = (*_DEEPSEEK_V3, "mistral4")
# fmt: off
_FORMATS = (
    _Format("mlx", None, ".weight", ["U32"], ".scales", [*FLOAT_BYTES, "U8"]),
    _Format("awq", None, ".qweight", ["I32"], ".scales", FLOAT_BYTES, _in_awq_groups),
    _Format("fp8", _BLOCK_FP8, ".weight", [_E4M3], ".weight_scale_inv", FLOAT_BYTES, _in_blocks),
    _Format("fp8", ["mistral4"], "", [_E4M3], "_scale_inv", FLOAT_BYTES, _in_blocks_or_whole),
    _Format("fp8", ["deepseek_v41", "deepseek_v41_text"], ".weight", [_E4M3, "I8", "U8"], ".scale",
            [*_EXPONENTS, "F32"]),
    _Format("mxfp4", ["gpt_oss"], "_blocks", ["U8"], "_scales", _EXPONENTS),
    _Format("mxfp8", ["minimax_m3_vl"], ".weight", [_E4M3, "U8"], ".weight_scale_inv", _EXPONENTS),
    _Format("compressed-tensors", _INT4, ".weight_packed", ["I32"], ".weight_scale", FLOAT_BYTES,
            _in_int4_groups),
    _Format("compressed-tensors", ["kimi_k3"], ".weight_packed", ["U8"], ".weight_scale", _EXPONENTS,
            lambda packed, _: ".experts." in packed.name),
    _Format("modelopt", ["muse_spark"], "_proj", ["U8"], "_proj_weight_scale", [_E4M3, "U8"]),
    _Format("bitnet", None, ".weight", ["U8"], ".weight_scale", FLOAT_BYTES),
)
# fmt: on
# The values that mlx-lm assumes, by method, for settings that it does not read.
_ASSUMED: dict[str, dict[str, tuple[object, ...]]] = {
    "awq": {"bits": (4,), "version": ("gemm", None), "format": ("gemm", None)},
    "fp8": {"weight_block_size": ([128, 128], None)},
    "compressed-tensors": {
        "format": ("pack-quantized", "mxfp4-pack-quantized", None),
        "num_bits": (4,),
        "symmetric": (True,),
        **dict.fromkeys(("input_activations", "output_activations"), (None,)),
        **dict.fromkeys(("transform_config", "sparsity_config"), (None, {})),
    },
    "modelopt": {"quant_algo": ("nvfp4",)},
    "bitnet": {"quantization_mode": ("offline",)},
}


def require_readable(weights: WeightFiles) -> None:
    """Raises LoadError unless every tensor holds plain numbers, or is packed in one of the formats above."""
    config = read_json(weights.folder / "config.json")
    method, settings = _method(weights, config)
    if reason := _refusal(weights, _model_type(config), method, settings):
        name = _NAMES.get(method, method[:40])
        raise LoadError(
            f"The model in {weights.folder} {f'is quantised with {name}, and ' * bool(method)}cannot be "
            f"loaded: {reason}. Load the 16- or 32-bit model that it was made from, with bits=4 or bits=8 to "
            "keep it small, or an MLX conversion of that, as mlx-community publishes them."
        )


def _method(weights: WeightFiles, config: Settings) -> tuple[str, Settings]:
    """In the order in which mlx-lm looks. The method is empty if nothing tells of one."""
    if config.get("quantization"):
        return "mlx", {}
    if settings := config.get("quantization_config") or _text_config(config).get("quantization_config"):
        settings = settings if isinstance(settings, dict) else {}
        early = settings.get("load_in_8bit") or settings.get("load_in_4bit")  # before quant_method
        method = settings.get("quant_method") or ("bitsandbytes" if early else "an unnamed method")
        return str(method), settings
    if settings := read_json(weights.folder / "hf_quant_config.json"):
        return "modelopt", settings
    return "fp8" if any(name.endswith("_scale_inv") for name in weights.tensors) else "", {}


def _text_config(config: Settings) -> Settings:
    inner = config.get("text_config")
    return inner if isinstance(inner, dict) else {}


def _model_type(config: Settings) -> str:
    """The type whose code unpacks the tensors."""
    outer = str(config.get("model_type"))
    return str(_text_config(config).get("model_type", outer)) if outer in ("mistral3", "llava") else outer


def _refusal(weights: WeightFiles, model_type: str, method: str, settings: Settings) -> str | None:
    tensors = weights.tensors
    coded = [
        info
        for info in tensors.values()
        if info.dtype not in FLOAT_BYTES and (info.dtype not in _INTEGERS or _MATRIX.search(info.name))
    ]
    if not coded and method in ("", *OFTEN_LEFT):
        return None
    known = [each for each in _FORMATS if each.method == method]
    formats = [each for each in known if each.model_types is None or model_type in each.model_types]
    if method and not formats:
        return f"that format is not read{f' for the model_type {model_type!r}' * bool(known)}"
    if variant := _variant(weights, model_type, method, settings):
        return variant
    if not coded and method != "mlx" and not weights.damaged:
        return "none of its tensors is packed, so its quantization_config is out of date"
    names = {*tensors, *weights.index}
    explained: set[str] = set()
    for info in coded:
        for each in formats:
            if info.name.endswith(each.packed) and info.dtype in each.dtypes:
                name = info.name.removesuffix(each.packed) + each.scales
                if not (scales := tensors.get(name)):
                    if name not in names and not weights.damaged:
                        return f"its tensor {info.name} is stored as {info.dtype}, without its scales"
                elif scales.dtype not in each.scale_dtypes or not each.fits(info, scales):
                    return (
                        f"its tensor {info.name} {list(info.shape)} is packed in a way that is not read, "
                        f"with {scales.dtype} scales {list(scales.shape)}"
                    )
                explained |= {info.name, name}
    stray = next((info for info in coded if info.name not in explained), None)
    return f"its tensor {stray.name} is stored as {stray.dtype}, which is not read" if stray else None


def _variant(weights: WeightFiles, model_type: str, method: str, settings: Settings) -> str | None:
    """What sets this checkpoint apart from the variant of its format that mlx-lm assumes."""
    names = {*weights.tensors, *weights.index}
    if extra := min((name for name in names if name.endswith(("g_idx", "weight_zero_point"))), default=None):
        return f"it has the tensor {extra}, for reordered groups or zero points that are not applied"
    given, assumed = [settings], _ASSUMED.get(method, {})
    if method == "awq":
        # mlx-lm folds Falcon-H1's multipliers into plain weights only, and cannot pack AFM's fused ones.
        if model_type in ("falcon_h1", "afm7"):
            return f"that format is not read for the model_type {model_type!r}"
        for module in sorted(name.removesuffix(".scales") for name in names if name.endswith(".scales")):
            if not {f"{module}.qweight", f"{module}.qzeros"} <= names:
                return f"its tensor {module}.scales belongs to no packed matrix with zero points"
    elif method == "fp8" and model_type.startswith("deepseek_v41"):
        given = [{"weight_block_size": None, "scale_fmt": None} | settings]
        assumed = {"weight_block_size": ([32, 32],), "scale_fmt": ("ue8m0",)}
    elif method == "compressed-tensors":
        groups = [
            group for group in (settings.get("config_groups") or {}).values() if isinstance(group, dict)
        ]
        given += [group | (group.get("weights") or {}) for group in groups]
    elif method == "modelopt":
        given = [settings.get("quantization", settings)]
    for each in given:
        for key, values in assumed.items():
            value = each.get(key, values[0])
            if (value.lower() if isinstance(value, str) else value) not in values:
                return f"its {key} is {value!r:.60}, and only {values[0]!r} is read"
    return None
