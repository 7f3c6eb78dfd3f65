"""Where a pipeline may cut a model, given what a dry run of its code has seen each layer read.

A cut before layer c is right if all that passes from one side to the other is what layer c - 1 returns.
Anything else ties a span of layers together.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from exo_jupyter.protocol.errors import LoadError
from exo_jupyter.protocol.model_spec import Structure

PASSES = (3, 1)  # tokens: a prefill and then a decode step, for which models often have separate code
LeafPath = tuple[int | str, ...]  # the indices and field names that lead to one leaf of a layer's result
Span = tuple[int, int, str]  # its first and last layer, and what they do. The head follows the last layer

SHARE = "share keys or other state"
UNSENDABLE = "exchange values that cannot be sent between ranks"
_OUT_OF_ORDER = "the model's code does not call each of its layers once, in order"


@dataclass
class LayerInputs:
    """What one layer, or the head, is computed from, the loop's code just before it included."""

    weights: set[str] = field(default_factory=set)
    results: set[tuple[int, LeafPath]] = field(default_factory=set)  # arrays that layers returned
    tokens: bool = False


def bypasses(stages: Sequence[LayerInputs], owners: Mapping[str, int]) -> Iterator[Span]:
    """Arrays that reach a layer, or the head, other than through the layer before it."""
    for index, stage in enumerate(stages):
        for source, _ in stage.results:
            yield (source + 1, index, SHARE) if source < index else (index, source + 1, SHARE)
        for weight in stage.weights:
            # A later layer's weight can simply be held twice (muse_spark applies the next layer's norm).
            yield owners.get(weight, index), index, SHARE


def ties_within(spans: Iterable[Span], n_layers: int, *, in_order: bool) -> dict[int, str]:
    """What the layers around each illegal cut do. The last cut is that before the head."""
    if not in_order:
        return dict.fromkeys(range(1, n_layers + 1), "are not each called once, in order")
    ties: dict[int, str] = {}
    for first, last, what in spans:
        ties = dict.fromkeys(range(first + 1, last + 1), what) | ties
    return ties


def structure_with(
    ties: Mapping[int, str], n_layers: int, vocab_size: int, *, in_order: bool, all_embed: bool
) -> Structure:
    if not in_order:
        return Structure(n_layers, vocab_size, (), _OUT_OF_ORDER)
    illegal = {cut: what for cut, what in ties.items() if cut < n_layers}
    cuts = tuple(cut for cut in range(1, n_layers) if cut not in illegal)
    return Structure(n_layers, vocab_size, cuts, _describe(illegal), all_embed)


def check_range(structure: Structure, layers: range) -> None:
    """Raise LoadError unless one rank can hold just these layers."""
    if not 0 <= layers.start < layers.stop <= structure.n_layers:
        raise LoadError(
            f"A rank cannot hold layers {layers.start} to {layers.stop - 1} of a model that has "
            f"{structure.n_layers}."
        )
    for cut in sorted({layers.start, layers.stop} - {0, structure.n_layers, *structure.cuts}):
        advice = f"Cut it before one of {list(structure.cuts)}." if structure.cuts else "Use one rank."
        raise LoadError(f"This model cannot be cut before layer {cut}: {structure.cuts_reason}. {advice}")


def _describe(illegal: dict[int, str]) -> str:
    runs: dict[str, list[list[int]]] = defaultdict(list)
    for cut, what in sorted(illegal.items()):
        if illegal.get(cut - 1) == what:
            runs[what][-1][1] = cut
        else:
            runs[what].append([cut - 1, cut])
    return "; ".join(
        f"layers {', '.join(f'{first} to {last}' for first, last in spans)} {what}"
        for what, spans in runs.items()
    )
