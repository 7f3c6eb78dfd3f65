"""What a layer holds, and where it can be looked into."""

from typing import Literal, get_args

from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.wire import Record

# In the order in which a layer reaches them. The embedding counts as a site of layer 0.
Site = Literal["embedding", "attention", "heads", "attention_output", "mlp_output", "residual"]
SITES: tuple[Site, ...] = get_args(Site)

Ability = Literal["rewind", "evict", "reread", "save"]


class LayerFacts(Record, frozen=True):
    """One layer, as its engine runs it. A reason is a clause for users: "it computes its own softmax"."""

    rows: Literal["keys", "latent", "none"]  # what it keeps for each token
    holds: str  # completes "Layer 3 holds ...": "keys and values of the last 16 tokens"
    hidden: int
    heads: int = 0  # of queries
    head_dim: int = 0  # of the site "heads"
    kv_heads: int = 0  # 1 for a latent
    window: int = 0  # it holds only the rows of the last `window` positions; 0 for all
    unserved: dict[Site, str] = {}
    unable: dict[Ability, str] = {}


class Layer(Record, frozen=True):
    facts: LayerFacts
    digest: str  # of all its weights: the same on any engine and in any split
    sampled: tuple[str, str]  # older cache files have one of these digests, which cover only samples


def layer_index(layer: int, count: int) -> int:
    if not -count <= layer < count:
        raise RequestError(
            f"There is no layer {layer}: the model has {count}. Use 0 to {count - 1}, or a negative one to "
            "count from the end."
        )
    return layer % count
