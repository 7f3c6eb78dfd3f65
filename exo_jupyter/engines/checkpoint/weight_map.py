"""Sorts a checkpoint's tensors, by their names, into the embedding, the layers and the head."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from exo_jupyter.engines.checkpoint.folder import Checkpoint
from exo_jupyter.engines.checkpoint.tensor_names import (
    EMBEDDING,
    FINAL_NORM,
    HEAD,
    ROUTED,
    is_head_matrix,
    layer_of,
)
from exo_jupyter.protocol.model_spec import TensorGroup


@dataclass(frozen=True)
class WeightMap:
    embedding: TensorGroup
    layers: tuple[TensorGroup, ...]
    head: TensorGroup


def ends(names: Iterable[str], tied: bool) -> tuple[list[str], list[str]]:
    """Of the tensors outside the layers, those that the first rank needs and those of the last."""
    outside = [name for name in names if layer_of(name) is None]
    # A tensor whose name says nothing goes to both ends.
    first = [name for name in outside if not HEAD.search(name) and not FINAL_NORM.search(name)]
    last = [name for name in outside if not (is_head_matrix if tied else EMBEDDING.search)(name)]
    return first, last


def beyond(checkpoint: Checkpoint, n_layers: int) -> list[str]:
    """The tensors numbered past the last layer, as where each is stored as two. They go with the head.

    In a type that transformers lacks, they are those of layers that mlx-lm drops.
    """
    names = checkpoint.names if checkpoint.description.defaults else []
    return [name for name in names if (layer_of(name) or 0) >= n_layers]


def divide(checkpoint: Checkpoint, n_layers: int, active_share: float) -> WeightMap:
    """Sort and size the tensors. `active_share` is the share of the routed experts that each token runs."""
    sizes = defaultdict(
        int, {name: sum(checkpoint.held_bytes(info)) for name, info in checkpoint.tensors.items()}
    )

    def part(names: list[str]) -> TensorGroup:
        read = sum(sizes[name] * (active_share if ROUTED.search(name) else 1) for name in names)
        files = {checkpoint.file_of(name).name for name in names}
        return TensorGroup(sum(sizes[name] for name in names), int(read), tuple(sorted(files)))

    by_layer: dict[int | None, list[str]] = defaultdict(list)
    for name in checkpoint.names:
        by_layer[layer_of(name)].append(name)
    tied = checkpoint.description.tied
    first, last = ends(checkpoint.names, tied)
    if checkpoint.stores_only_head:
        first += filter(is_head_matrix, last)
    layers = [part(by_layer[layer]) for layer in range(n_layers)]
    if not any(layer.files for layer in layers):  # layers are not named in any known way
        everything = part(checkpoint.names)
        even = TensorGroup(everything.nbytes // n_layers, everything.read_bytes // n_layers, everything.files)
        return WeightMap(TensorGroup(0, 0), (even,) * n_layers, TensorGroup(0, 0))
    # A layer in an unreadable file still needs a place: its rank then names the file.
    largest = max(layer.nbytes for layer in layers)
    layers = [layer if layer.nbytes else TensorGroup(largest, largest, layer.files) for layer in layers]
    embedding, head = part(first), part(last + beyond(checkpoint, n_layers))
    # The last rank may also hold tables of which a token reads one row.
    matrix = [name for name in last if (EMBEDDING if tied else HEAD).search(name)]
    head = TensorGroup(head.nbytes, part(matrix or last).read_bytes, head.files)
    return WeightMap(TensorGroup(embedding.nbytes, 0, embedding.files), tuple(layers), head)
