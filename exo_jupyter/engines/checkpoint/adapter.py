"""A LoRA adapter's folder, as every engine sees it: low-rank updates to the matrices of a checkpoint."""

import hashlib
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np

from exo_jupyter.engines.checkpoint.adapter_config import AdapterConfig, Refused, config_class, read_config
from exo_jupyter.engines.checkpoint.config_reader import Unsupported, first_count
from exo_jupyter.engines.checkpoint.folder import Checkpoint, quantization_of
from exo_jupyter.engines.checkpoint.stored_tensor import (
    plain_tensor,
    rounding_bound,
    stored_shape,
    stored_tensor,
)
from exo_jupyter.engines.checkpoint.tensor_names import (
    EMBEDDING,
    HEAD,
    ROUTED,
    ROUTER,
    is_spare,
    layer_of,
    name_in_layer,
)
from exo_jupyter.engines.checkpoint.weight_files import FLOAT_BYTES, Stamp, TensorInfo, WeightFiles
from exo_jupyter.protocol.arrays import Floats
from exo_jupyter.protocol.errors import LoadError, RequestError
from exo_jupyter.protocol.files import read_json

# A layer's number and a module's name within it, or one of the model's ends. The libraries and the files
# differ in all that comes before that.
Place = tuple[int, str] | Literal["embedding", "head"]

_MATRIX = re.compile(r"\.(weight|qweight|weight_packed)$")
_PADDING = 16  # an engine may fill a factor up to multiples of this
_COMPARED_ROWS = 1024  # at a time
_SAVE_AGAIN = "Save or download it again"
_RIGHT_BASE = "Load it with the model that it was trained on"


@dataclass(frozen=True)
class Update:
    """What an adapter adds to one matrix: `scale * B @ A`. The embedding's inputs are the tokens.

    The embedding and the head are apart, even if the model ties them.
    """

    module: str  # as the adapter's file names it
    matrix: str  # the checkpoint's tensor
    scale: float
    a: TensorInfo
    b: TensorInfo
    flipped: bool  # whether both are stored transposed

    @property
    def rank(self) -> int:
        return self.a.shape[self.flipped]

    @property
    def shape(self) -> tuple[int, int]:
        """Outputs and inputs."""
        return self.b.shape[self.flipped], self.a.shape[not self.flipped]


@dataclass(frozen=True)
class Adapter:
    """An adapter that fits its base. Make one with `read_adapter`."""

    folder: Path
    config: AdapterConfig
    updates: Mapping[Place, Update]
    stamp: Stamp  # of the file of its tensors, as that stood when its header was read

    @cached_property
    def digest(self) -> str:
        """Tells it from any adapter with other numbers. It reads them all, and raises as `factors` does."""
        digest = hashlib.sha256()
        for place in sorted(self.updates, key=str):
            update = self.updates[place]
            digest.update(repr((place, update.scale, update.rank, update.shape)).encode())
            for factor in self.factors(update):
                digest.update(factor.tobytes())
        return digest.hexdigest()[:16]

    def factors(self, update: Update) -> tuple[Floats, Floats]:
        """A, [rank, inputs], and B, [outputs, rank], without the scale. Raises LoadError."""
        try:
            a, b = (plain_tensor(info).read(range(info.shape[0])) for info in (update.a, update.b))
            is_unchanged = Stamp.of(update.a.file).has_contents_of(self.stamp)
        except (OSError, ValueError):
            is_unchanged = False
        if not is_unchanged:
            raise self.refusal(f"{update.a.file.name} changed while it was being read", "Load it again")
        if not (np.isfinite(a).all() and np.isfinite(b).all()):
            reason = f"its tensors for {update.module} hold NaN or infinity"
            raise self.refusal(reason, "Take a save from before its training diverged")
        return (a.T, b.T) if update.flipped else (a, b)

    def held_by(self, layers: range, n_layers: int) -> dict[Place, Update]:
        """The updates of a shard. The first also has the embedding's, and the last the head's."""
        return {place: each for place, each in self.updates.items() if _layer(place, n_layers) in layers}

    def layer_bytes(self, n_layers: int) -> tuple[int, ...]:
        """The most memory that an engine takes for each layer's updates, with the ends as in `held_by`."""
        sizes = [0] * n_layers
        for place, update in self.updates.items():
            rank, *widths = (-(-size // _PADDING) * _PADDING for size in (update.rank, *update.shape))
            sizes[_layer(place, n_layers)] += 4 * rank * sum(widths)
        return tuple(sizes)

    def refusal(self, reason: str, remedy: str = "") -> LoadError:
        """`reason` is a clause. Without another remedy, it is to merge the adapter."""
        return _refusal(self.folder, reason, remedy or self.config.merge)

    def misfit(self, update: Update, shape: tuple[int, ...]) -> LoadError:
        """For an update whose matrix has these outputs and inputs."""
        return self.refusal(_misfit(update, shape), _RIGHT_BASE)


def read_adapter(folder: Path, base: Checkpoint, headers: Path | None = None) -> Adapter:
    """Read PEFT's or mlx-lm's files, and check them against as much of `base` as is on this host.

    Raises LoadError for any setting or tensor that would not be applied. `headers` is as for a Checkpoint.
    """
    if not (written := read_json(folder / "adapter_config.json")):
        raise _refusal(folder, "it has no adapter_config.json", "Give the folder that PEFT or mlx-lm saved")
    try:
        file = folder / config_class(written).weights
        files = WeightFiles(folder, headers, only=file.name)
        config = read_config(written, files.tensors)
        _require_weights(file, files)
        updates = dict(_updates(config, files.tensors, base))
    except Unsupported as reason:
        remedy = reason.remedy if isinstance(reason, Refused) else _SAVE_AGAIN
        raise _refusal(folder, str(reason), remedy) from None
    if config.library == "mlx-lm" and base.description.tied and (table := updates.get("embedding")):
        # mlx-lm makes logits with the adapted embedding. PEFT leaves a tied head as it was.
        updates.setdefault("head", replace(table, a=table.b, b=table.a, flipped=not table.flipped))
    return Adapter(folder, config, updates, files.stamps[file])


def place_of(module: str) -> Place | None:
    """Where a module is, by any library's name for it. None if it is neither in a layer nor an end."""
    if (layer := layer_of(module)) is not None:
        return layer, name_in_layer(module)
    leaf = f"{module.rpartition('.')[2]}."
    return "head" if HEAD.match(leaf) else "embedding" if EMBEDDING.match(leaf) else None


def _layer(place: Place, n_layers: int) -> int:
    return 0 if place == "embedding" else n_layers - 1 if place == "head" else place[0]


def _refusal(folder: Path, reason: str, remedy: str) -> LoadError:
    return LoadError(f"The adapter in {folder} cannot be applied: {reason}. {remedy}.")


def _require_weights(file: Path, files: WeightFiles) -> None:
    if not file.exists() and file.with_suffix(".bin").exists():
        raise Refused(
            f"its weights are in {file.stem}.bin, a pickle, which could run code and is never opened",
            "If you trust it, load it with PEFT and save it with save_pretrained(safe_serialization=True)",
        )
    if file in files.damaged and (file.exists() or not files.tensors):  # else only its header is here
        raise Unsupported(f"its {file.name} {files.damaged[file]}")


def _updates(
    config: AdapterConfig, tensors: Mapping[str, TensorInfo], base: Checkpoint
) -> Iterator[tuple[Place, Update]]:
    matrices, seen = _matrices(base), set[Place]()
    for module, parts in _by_module(config, tensors).items():
        place = place_of(module)
        if ROUTED.search(f"{module}.") or ROUTER.search(f"{module}.weight"):
            raise Refused(f"it adapts {module}, and experts and their routers are not adapted", config.merge)
        if place is None:
            raise Refused(f"it changes {module}, which is no layer's, embedding or head", config.merge)
        if place not in matrices:
            raise Refused(
                f"it adapts {module}, and the model in {base.folder} has no matrix of that name",
                f"{_RIGHT_BASE}. If this is that model: {config.merge}",
            )
        stem = matrices[place].rpartition(".")[0]
        for kind, original in [("weight", matrices[place]), ("bias", f"{stem}.bias")]:
            copy = parts.pop(kind, None)
            if copy and (isinstance(place, tuple) or not _is_copy(copy, base, original)):
                reason = f"it holds {copy.name}, which differs from the weights in {base.folder}"
                raise Refused(reason, f"{_RIGHT_BASE}. If this is that model: {config.merge}")
        if not parts:
            continue
        if len(parts) < 2 or place in seen:
            raise Unsupported(f"it does not have exactly one A and one B for {module}")
        seen.add(place)
        rank, scale = config.rank_and_scale(module)
        update = Update(
            module, matrices[place], scale, parts["a"], parts["b"], flipped=config.library == "mlx-lm"
        )
        if {update.rank, update.b.shape[not update.flipped]} != {rank}:
            shapes = f"{list(update.a.shape)} and {list(update.b.shape)}"
            raise Unsupported(f"its config gives {module} the rank {rank}, but its tensors are {shapes}")
        _check_shape(update, place, base)
        yield place, update
    if not seen:
        raise Unsupported("it has no tensors for the text model")


def _by_module(config: AdapterConfig, tensors: Mapping[str, TensorInfo]) -> dict[str, dict[str, TensorInfo]]:
    """Those of a tower for pictures or sound are passed over, as the checkpoint's are."""
    modules: dict[str, dict[str, TensorInfo]] = defaultdict(dict)
    for name, info in tensors.items():
        if is_spare(name):
            continue
        if not (factor := config.factor(name)) or factor.kind in modules[factor.module]:
            raise Refused(f"it has the tensor {name:.200}, which plain LoRA has not", config.merge)
        if len(info.shape) != (1 if factor.kind == "bias" else 2) or info.dtype not in FLOAT_BYTES:
            reason = f"its tensor {name:.200} is {info.dtype} {list(info.shape)}, and no matrix of floats"
            raise Refused(reason, config.merge)
        modules[factor.module][factor.kind] = info
    return modules


def _matrices(base: Checkpoint) -> dict[Place, str]:
    """The tensor at each place, unless there are several."""
    found: dict[Place | None, list[str]] = defaultdict(list)
    for name in filter(_MATRIX.search, base.names):
        found[place_of(name.rpartition(".")[0])].append(name)
    if base.description.tied:
        found["head"] = found["embedding"]
    return {place: names[0] for place, names in found.items() if place and len(names) == 1}


def _check_shape(update: Update, place: Place, base: Checkpoint) -> None:
    """Each engine checks again, against the matrix as it holds it."""
    if (stored := stored_shape(base, update.matrix)) is None:
        return
    # Embeddings, AWQ and GPT-2 as it is published have the inputs first.
    shape = stored[::-1] if place == "embedding" or update.matrix.endswith(".qweight") else stored
    if update.shape != shape and not (base.model_type == "gpt2" and update.shape == shape[::-1]):
        raise Refused(_misfit(update, shape), _RIGHT_BASE)


def _misfit(update: Update, shape: tuple[int, ...]) -> str:
    return f"its {update.module} is for a matrix of {list(update.shape)}, but the model's is {list(shape)}"


def _is_copy(copy: TensorInfo, base: Checkpoint, name: str) -> bool:
    """Whether it is the base's tensor, but for rounding. PEFT saves an embedding or a head that it adapts.

    A host that lacks either file leaves the values to the one that has both.
    """
    if name not in base.names or stored_shape(base, name) not in (None, copy.shape):
        return False
    if base.file_of(name) not in base.files or not (base.file_of(name).exists() and copy.file.exists()):
        return True
    try:
        theirs, ours = plain_tensor(copy), stored_tensor(base, name)
    except RequestError:
        return False
    is_packed = base.tensors[name].dtype not in FLOAT_BYTES
    bits = first_count(quantization_of(base.config) or {}, "bits") or 4
    every = range(math.prod(copy.shape[:-1]))
    for rows in (every[start:][:_COMPARED_ROWS] for start in every[::_COMPARED_ROWS]):
        given, held = theirs.read(rows), ours.read(rows)
        sizes = np.abs(held).max(1, keepdims=True) if is_packed else np.abs(held)
        if not (np.abs(given - held) <= rounding_bound(sizes, bits if is_packed else None)).all():
            return False
    return True
