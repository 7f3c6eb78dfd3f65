"""The view of a model's weights: what can be asked for, and in which shapes. It fetches none of them."""

import re
from collections import defaultdict
from collections.abc import Sequence

from exo_jupyter.display.markup.elements import GOOD, View, code, folded, framed, grid, heading, plain, remark
from exo_jupyter.display.views.internals import spans
from exo_jupyter.protocol.model_spec import LayerFacts, Site
from exo_jupyter.protocol.status import ModelInfo
from exo_jupyter.protocol.units import counted

_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")
_MOST_KINDS = 200  # of tensors that are listed


def weights_view(model: ModelInfo, layers: Sequence[LayerFacts], names: Sequence[str]) -> View:
    shapes: dict[tuple[str, str, tuple[int, ...]], list[int]] = defaultdict(list)
    for end in ("embedding", "unembedding"):
        shapes[end, "vocab, hidden", (model.vocab_size, layers[0].hidden)] = []
    for layer, facts in enumerate(layers):
        for matrix in _matrices(facts):
            shapes[matrix].append(layer)
    rows = [
        [code(name), plain(spans(where)), plain(str(shape)), plain(axes)]
        for (name, axes, shape), where in shapes.items()
    ]
    return framed(
        [
            heading(f"Weights of {model.name}", counted(len(names), "tensor"), GOOD, ""),
            grid(rows, ("Matrix", "Layers", "Shape", "Axes")),
            remark("Each use fetches a float32 copy. No norm, multiplier or bias is folded in."),
            _tensors(names),
        ]
    )


def _matrices(facts: LayerFacts) -> list[tuple[str, str, tuple[int, ...]]]:
    """Those whose activations a layer has."""
    hidden, heads, kv_heads, head_dim = facts.hidden, facts.heads, facts.kv_heads, facts.head_dim
    by_site: dict[Site, tuple[str, str, tuple[int, ...]]] = {
        "queries": ("query(layer)", "heads, hidden, head_dim", (heads, hidden, facts.key_dim)),
        "keys": ("key(layer)", "kv_heads, hidden, head_dim", (kv_heads, hidden, facts.key_dim)),
        "values": ("value(layer)", "kv_heads, hidden, head_dim", (kv_heads, hidden, head_dim)),
        "heads": ("output(layer)", "heads, head_dim, hidden", (heads, head_dim, hidden)),
        "neurons": ("mlp_output(layer)", "neurons, hidden", (facts.neurons, hidden)),
    }
    return [matrix for site, matrix in by_site.items() if site not in facts.unserved]


def _tensors(names: Sequence[str]) -> View:
    """Names that differ only in a layer's or an expert's number make one row."""
    kinds: dict[str, list[str]] = defaultdict(list)
    for name in names:
        kinds[_NUMBER.sub("*", name)].append(name)
    rows = [[code(kind), plain(f"{len(alike):,}")] for kind, alike in kinds.items()]
    listed = grid(rows[:_MOST_KINDS], ("weights[name]", "Tensors"))
    return View(folded("The checkpoint's tensors", listed.html), listed.text)
