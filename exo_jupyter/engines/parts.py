"""Sorts a checkpoint's tensors, by their names, into the embedding, the layers and the head."""

import re
from collections import defaultdict
from dataclasses import dataclass

from exo_jupyter.engines.checkpoint import Checkpoint
from exo_jupyter.engines.quantising import held_bytes
from exo_jupyter.engines.weight_files import layer_of
from exo_jupyter.protocol.facts import Part

_HEAD = re.compile(r"(^|\.)(lm_head|embed_out|output|head)\.")
_EMBEDDING = re.compile(r"(^|\.)(embed_tokens|wte|tok_embeddings|word_embeddings|embed_in|embeddings?)\.")
_FINAL_NORM = re.compile(r"(^|\.)(norm|ln_f|norm_f|final_layernorm|final_layer_norm)\.")
_ROUTED = re.compile(r"\.(experts|switch_mlp)\.")
_MASKS = (".attn.bias", ".attn.masked_bias")  # in GPT-2's files, and never loaded


@dataclass(frozen=True)
class Parts:
    embedding: Part
    layers: tuple[Part, ...]
    head: Part
    tied: bool


def ends(checkpoint: Checkpoint) -> tuple[list[str], list[str], bool]:
    """The tensors outside the layers that the first rank needs, those of the last, and if they are tied."""
    outside = [name for name in {**checkpoint.index, **checkpoint.tensors} if layer_of(name) is None]
    tied = checkpoint.config.get("tie_word_embeddings") is True or not any(map(_HEAD.search, outside))
    # A tensor whose name says nothing goes to both ends.
    first = [name for name in outside if not _HEAD.search(name) and not _FINAL_NORM.search(name)]
    last = [name for name in outside if not (_HEAD if tied else _EMBEDDING).search(name)]
    return first, last, tied


def divide(checkpoint: Checkpoint, n_layers: int, active_share: float) -> Parts:
    """`active_share` is the share of the routed experts that each token runs."""
    files = checkpoint.index | {name: info.file for name, info in checkpoint.tensors.items()}
    sizes = defaultdict(
        int, {name: sum(held_bytes(checkpoint, info)) for name, info in checkpoint.tensors.items()}
    )
    sizes.update({name: 0 for name in files if name.endswith(_MASKS)})

    def part(names: list[str]) -> Part:
        read = sum(sizes[name] * (active_share if _ROUTED.search(name) else 1) for name in names)
        return Part(
            sum(sizes[name] for name in names), int(read), tuple(sorted({files[n].name for n in names}))
        )

    by_layer: dict[int | None, list[str]] = defaultdict(list)
    for name in files:
        by_layer[layer_of(name)].append(name)
    first, last, tied = ends(checkpoint)
    layers = [part(by_layer[layer]) for layer in range(n_layers)]
    if not any(layer.files for layer in layers):  # layers are not named in any known way
        everything = part(list(files))
        even = Part(everything.nbytes // n_layers, everything.read_bytes // n_layers, everything.files)
        return Parts(Part(0, 0), (even,) * n_layers, Part(0, 0), tied)
    # A layer in an unreadable file still needs a place: its rank then names the file.
    largest = max(layer.nbytes for layer in layers)
    layers = [layer if layer.nbytes else Part(largest, largest, layer.files) for layer in layers]
    embedding, head = part(first), part(last)
    # The last rank may also hold tables of which a token reads one row, or an unused vision tower.
    matrix = [name for name in last if (_EMBEDDING if tied else _HEAD).search(name)]
    head = Part(head.nbytes, part(matrix or last).read_bytes, head.files)
    return Parts(Part(embedding.nbytes, 0, embedding.files), tuple(layers), head, tied)
