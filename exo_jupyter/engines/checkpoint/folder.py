"""A model folder: what its config means, and which of its tensors make up the text model."""

import math
import os
import re
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from exo_jupyter.engines.checkpoint.config_reader import Unsupported, first_count
from exo_jupyter.engines.checkpoint.description import describe
from exo_jupyter.engines.checkpoint.tensor_names import EMBEDDING, HEAD, is_head_matrix, is_spare, layer_of
from exo_jupyter.engines.checkpoint.weight_files import FLOAT_BYTES, TensorInfo, WeightFiles
from exo_jupyter.protocol.description import Description
from exo_jupyter.protocol.errors import LoadError
from exo_jupyter.protocol.files import read_json

GROUP = 64  # inputs that share a scale and a bias
_STORED = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}
_COMPARED_BYTES = 1 << 22  # at a time
# The matrices that mlx-lm's converter keeps at 8 bits, in the families that the cpu engine quantises too.
_GRANITE = re.compile(r"(\.(o_proj|down_proj|output_linear|router|router\.layer)|^lm_head)(\.weight)?$")
_EIGHT_BITS = {"granite": _GRANITE, "granitemoe": _GRANITE, "qwen3_moe": re.compile(r"\.mlp\.gate\.weight$")}


class Checkpoint(WeightFiles):
    """A model folder as every engine sees it: its config, read once, and the headers of its weights.

    Attributes:
        written: config.json, before any reading.
        config: The description's settings.
        names: The tensors of the text model, among them those of files that are not here.
        bits: What the weights are to be quantised to while loading; None if they are taken as they are.
            The result is the same as `mlx_lm.convert`'s, but made in memory and a tensor at a time.
    """

    def __init__(
        self,
        folder: Path,
        headers: Path | None = None,
        bits: int | None = None,
        description: Description | None = None,
    ) -> None:
        """A rank is given the `description` that the survey made."""
        self.written = _read_config(folder)
        super().__init__(folder, headers)
        names = [name for name in {**self.index, **self.tensors} if not is_spare(name)]
        self.description = description or self._with_head(_described(folder, self.written), names)
        self.config = self.description.config
        self.names = [name for name in names if not self._is_unused(name)]
        self.bits = _bits_to_make(folder, self.config, bits)

    @property
    def model_type(self) -> str:
        return self.description.model_type

    @property
    def stores_only_head(self) -> bool:
        """Whether a tied matrix goes by the head's name alone, as safetensors' `save_model` writes it."""
        outside = [name for name in self.names if layer_of(name) is None]
        has_one = any(map(is_head_matrix, outside)) and not any(map(EMBEDDING.search, outside))
        return has_one and bool(self.config.get("tie_word_embeddings"))

    def cast_type(self) -> str | None:
        """With `bits`, the type that every float is first cast to: the one that the config names, if any."""
        config = self.written
        named = config.get("torch_dtype") or (config.get("text_config") or {}).get("dtype")
        return _STORED.get(str(named)) if self.bits else None

    def float_type(self, stored: str) -> str:
        """The type that a tensor stored as `stored` is held in, or else that of its scales."""
        return (self.cast_type() or stored) if stored in FLOAT_BYTES else stored

    def bits_of(self, matrix: str) -> int | None:
        """What this tensor is to be quantised to, if its shape allows."""
        finer = _EIGHT_BITS.get(self.model_type)
        return 8 if self.bits and finer and finer.search(matrix) else self.bits

    def held_bytes(self, info: TensorInfo) -> tuple[int, int]:
        """What a tensor takes in memory: the bytes that are not floats, and those that are.

        It goes by names and shapes, so it is off by the few small matrices that some models leave alone.
        """
        if (scales := self.tensors.get(f"{info.name}_scale_inv")) and scales.dtype in FLOAT_BYTES:
            return 0, 2 * info.nbytes  # FP8 is widened to bfloat16 while loading
        if info.dtype not in FLOAT_BYTES:
            return info.nbytes, 0
        count, item = math.prod(info.shape), FLOAT_BYTES[self.float_type(info.dtype)]
        is_matrix = len(info.shape) >= 2 and (info.name.endswith(".weight") or len(info.shape) == 3)
        if (bits := self.bits_of(info.name)) and is_matrix and info.shape[-1] % GROUP == 0:
            return count * bits // 8, 2 * item * count // GROUP
        return 0, count * item

    def has_groups(self) -> bool:
        """Whether there is anything to quantise."""
        return any(len(info.shape) >= 2 and info.shape[-1] % GROUP == 0 for info in self.tensors.values())

    def is_quantisable(self) -> bool:
        """Whether `bits=` would make it smaller."""
        return quantization_of(self.config) is None and self.has_groups()

    def _is_unused(self, name: str) -> bool:
        """A copy of a tied head, or a layer after the last that only predicts further tokens."""
        if (layer := layer_of(name)) is None:
            return self.description.tied and is_head_matrix(name)
        n_layers = first_count(self.config, "num_hidden_layers")
        return 0 < n_layers <= layer < n_layers + first_count(self.config, "num_nextn_predict_layers")

    def _with_head(self, description: Description, names: list[str]) -> Description:
        """Settle whether the head is tied. As in transformers, the files count for more than the config."""
        outside = sorted(name for name in names if layer_of(name) is None and not name.endswith(".bias"))
        head, embedding = (list(filter(kind.search, outside)) for kind in (HEAD, EMBEDDING))
        levels = (self.written, self.written.get("text_config") or {})
        stated = [each["tie_word_embeddings"] for each in levels if "tie_word_embeddings" in each]
        if not head:  # the libraries have different defaults, and the files show which one was meant
            # Some of the types that only mlx-lm has are tied whatever the config says.
            return replace(description, tied=description.tied or not (stated and description.defaults))
        if not description.tied or self._are_copies(head, embedding):
            return description
        warning = (
            f"config.json sets tie_word_embeddings, but the files hold a head of their own, {head[-1]}. "
            "That head is used."
        )
        return replace(description, tied=False, warning=warning if any(stated[:1]) else "")

    def _are_copies(self, names: list[str], originals: list[str]) -> bool:
        """Whether these tensors equal those. Any that cannot be read here may differ."""
        infos = [[self.tensors.get(name) for name in each] for each in (names, originals)]
        return len(names) == len(originals) and all(
            first and second and {first.file, second.file} <= {*self.files} and _equal(first, second)
            for first, second in zip(*infos, strict=True)
        )


def quantization_of(config: dict[str, Any]) -> dict[str, Any] | None:
    """The settings of a checkpoint that is stored quantised."""
    found = config.get("quantization") or config.get("quantization_config")
    return found if isinstance(found, dict) else None


def _bits_to_make(folder: Path, config: dict[str, Any], bits: int | None) -> int | None:
    if not bits or (settings := quantization_of(config)) is None:
        return bits
    if (stored := settings.get("bits")) == bits:
        return None
    raise LoadError(
        f"The model in {folder} is already quantised{f' to {stored} bits' if stored else ''}, and is not "
        f"quantised again. Leave out bits={bits}, or load the model that it was made from."
    )


def _read_config(folder: Path) -> dict[str, Any]:
    config = read_json(folder / "config.json")
    if not isinstance(config.get("model_type"), str):
        raise LoadError(
            f"{folder} has no config.json with a model_type. Give the folder that holds config.json, "
            "the tokenizer and the safetensors weights."
        )
    return config


def _described(folder: Path, written: dict[str, Any]) -> Description:
    try:
        return describe(written)
    except Unsupported as reason:
        raise LoadError(f"The model in {folder} cannot be loaded: {reason}. Mend its config.json.") from None


def _equal(first: TensorInfo, second: TensorInfo) -> bool:
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    with first.file.open("rb") as one, second.file.open("rb") as other:
        for start in range(0, first.nbytes, _COMPARED_BYTES):
            size = min(_COMPARED_BYTES, first.nbytes - start)
            if os.pread(one.fileno(), size, first.offset + start) != os.pread(
                other.fileno(), size, second.offset + start
            ):
                return False
    return True
