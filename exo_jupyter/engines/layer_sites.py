"""Which sites a layer serves and which a pass has still to visit, for engines that run others' model code."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Generic

from exo_jupyter.engines.visitor import Array, Visitor
from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.model_spec import Site

ROW_SITES: tuple[Site, ...] = ("keys", "values")
ATTENTION_SITES: tuple[Site, ...] = ("queries", *ROW_SITES, "scores", "attention", "heads")
OUTPUT_SITES: tuple[Site, ...] = ("attention_output", "mlp_output")
MLP_SITES: tuple[Site, ...] = ("router", "neurons")

NOT_ONE_VECTOR = "the model passes more than one vector for each token from layer to layer"
NOT_IN_ORDER = "the model's code does not call each of its layers once, in order"
NOT_ADDED = "it does not simply add the outputs of its parts to the residual stream"
NOT_WEIGHED = "it does not simply weigh the outputs of its experts and add them up"
NO_PROJECTION = "no single projection takes the outputs of its heads"
SIDE_BY_SIDE = "its attention and its MLP run side by side"
MIXING_HEAD = "its head may look at more than one position's residual"
LATENT = "it attends to a compressed latent, and stores no keys or values for each head"


@dataclass
class LayerSites:
    """One layer's sizes, and the sites that it lacks. An engine adds where it finds the others."""

    hidden: int = 0
    heads: int = 0
    head_dim: int = 0
    key_dim: int = 0
    neurons: int = 0
    experts: int = 0
    key_layer: int | None = None  # whose cache its attention looks at
    projection: str = ""  # the path, from the layer, of the module that takes the heads
    down_projection: str = ""  # the path of the module that takes the neurons
    unserved: dict[Site, str] = field(default_factory=dict)

    def refuse(self, sites: Sequence[Site], reason: str) -> None:
        """A site keeps the first reason that it was given."""
        self.unserved = dict.fromkeys(sites, reason) | self.unserved

    def refuse_attention(self, calls: int, *, has_keys: bool, is_recurrent: bool) -> None:
        """For a layer in which not exactly one attention was seen."""
        if calls:
            self.refuse(ATTENTION_SITES + OUTPUT_SITES, f"it attends {calls} times, so the site is ambiguous")
        elif has_keys:
            self.refuse(ATTENTION_SITES + OUTPUT_SITES, "it computes attention by a kernel of its own")
        else:
            self.refuse(ATTENTION_SITES, "it is recurrent" if is_recurrent else "it has no attention")

    def refuse_without(self, outputs: Sequence[Site]) -> None:
        """Given which of the two outputs were found, refuse the other, and all that is found by way of it."""
        for site, part in zip(OUTPUT_SITES, ("attention", "MLP"), strict=True):
            if site not in outputs:
                self.refuse([site], f"it has no {part} whose output is added to the residual stream")
        if reason := self.unserved.get("attention_output"):
            self.refuse(["residual_mid"], reason)
        if reason := self.unserved.get("mlp_output"):
            self.refuse(["residual_mid", *MLP_SITES], reason)


class LayerVisit(Generic[Array]):
    """Sees to it that one call of a layer shows a visitor each of its sites once.

    Attributes:
        pending: The sites that are still to be visited.
    """

    def __init__(self, visitor: Visitor[Array], layer: int, sites: LayerSites) -> None:
        self.pending = {site for site, at in visitor.points if at == layer}
        self._visitor, self._layer = visitor, layer
        for site in sorted(self.pending & sites.unserved.keys()):
            raise RequestError(f"Layer {layer} cannot serve the site {site!r}: {sites.unserved[site]}.")

    def check_finished(self) -> None:
        if self.pending:
            raise RequestError(f"Layer {self._layer} took a path that skips the site {min(self.pending)!r}.")

    def _is_due(self, site: Site) -> bool:
        """Whether a site is still to be visited, which the caller must then do."""
        is_due = site in self.pending
        self.pending.discard(site)
        return is_due
