"""What is known about a model before any weight is read."""

from collections.abc import Iterable
from typing import Literal, get_args

from exo_jupyter.protocol.description import Description
from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.wire import Message, Record

CACHE_BLOCK = 256  # rows: the largest of the steps in which caches grow


class CacheCost(Record, frozen=True):
    """One cache of one sequence, in bytes."""

    per_token: int = 0
    window: int = 0  # the most tokens that it holds; 0 for all
    fixed: int = 0  # a recurrent state
    block: int = CACHE_BLOCK  # the rows by which each head's memory grows
    is_shared: bool = False  # whether a fork takes no memory for the whole blocks that it has not changed

    def most_rows(self, chunk: int) -> int:
        """For a window, which also holds the chunk that is being run, and may begin within a small block."""
        return self.window + chunk + self.block % CACHE_BLOCK


class CacheBudget(Record, frozen=True):
    """One rank's room for the caches of all sequences."""

    room: int
    costs: tuple[CacheCost, ...]
    layers: tuple[int, ...]  # of each cost
    heads: tuple[int, int, int] | None = None  # in a tensor split: its first query head, its end, and all


def cache_bytes(costs: Iterable[CacheCost], tokens: int, chunk: int) -> int:
    """For a sequence of `tokens`."""
    total = 0
    for cost in costs:
        rows = min(tokens, cost.most_rows(chunk)) if cost.window else tokens
        total += cost.fixed + cost.per_token * -(-rows // cost.block) * cost.block
    return total


def less_headroom(free: int) -> int:
    """What models may take of `free` bytes. The rest is for the system, and for errors in a plan."""
    return int(free - min(free * 0.1, 4e9))


Strategy = Literal["pipeline", "tensor"]


class Portion(Record, frozen=True):
    """One rank's slice. Those of all ranks follow one another in the ranks' order."""

    heads: tuple[int, int]  # of queries, with the keys and values that they read
    mlp: tuple[int, int]  # of ShardConstraints.mlp; empty where the model's own code divides the layers
    vocabulary: tuple[int, int]  # rows of the embedding and of the head


class ShardConstraints(Record, frozen=True):
    """How finely a model can be divided. Slices may be of any size that is a multiple of the steps."""

    heads_step: int  # whole groups of heads that share keys, and whole quantisation groups
    mlp: int  # the inner width, or the common divisor of several; its last step may be short
    mlp_step: int
    attention: float  # its share of a layer's weights


class EqualSlice(Record, frozen=True):
    """What each rank holds once a model's own code has divided it."""

    ranks: int
    layers: float  # the share of their weights
    ends: float  # the same, of the embedding and the head
    caches: tuple[tuple[CacheCost, ...], ...]  # for each layer


class TensorSplit(Record, frozen=True):
    """The tensor splits that an engine can make of a model."""

    reason: str  # why there are no others, as a clause
    heads: int = 0
    constraints: ShardConstraints | None = None
    equal: tuple[EqualSlice, ...] = ()  # without constraints
    all_reduces: int = 2  # in each layer

    @property
    def counts(self) -> list[int]:
        """The numbers of ranks that work, ascending."""
        if self.constraints:
            mlp_steps = -(-self.constraints.mlp // self.constraints.mlp_step)
            return list(range(1, 1 + min(self.heads // self.constraints.heads_step, mlp_steps)))
        return [1, *(each.ranks for each in self.equal)]


# In the order in which a layer reaches them. The embedding counts as a site of the first layer, and the
# logits as one of the last.
Site = Literal[
    "embedding",
    "queries",
    "keys",
    "values",
    "scores",
    "attention",
    "heads",
    "attention_output",
    "residual_mid",
    "router",
    "neurons",
    "mlp_output",
    "residual",
    "logits",
]
SITES: tuple[Site, ...] = get_args(Site)
ENGINE_SITES = SITES[:-1]  # the model runner has the logits in hand, whatever the engine
PAIR_SITES: tuple[Site, ...] = ("scores", "attention")  # these have a number for each query and key

Ability = Literal["rewind", "evict", "evict_heads", "reread", "save", "swap", "probe"]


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
    key_dim: int = 0  # of the sites "queries" and "keys"
    neurons: int = 0
    experts: int = 0

    def shape(self, site: Site) -> tuple[int, ...]:
        """That of one token's activations, at a site of an engine that is not one of PAIR_SITES."""
        shapes: dict[Site, tuple[int, ...]] = {
            "queries": (self.heads, self.key_dim),
            "keys": (self.kv_heads, self.key_dim),
            "values": (self.kv_heads, self.head_dim),
            "heads": (self.heads, self.head_dim),
            "router": (self.experts,),
            "neurons": (self.neurons,),
        }
        return shapes.get(site, (self.hidden,))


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


Dtype = Literal["auto", "float32", "bfloat16", "float16"]


class Structure(Record, frozen=True):
    """The shape of a model, as an engine sees it."""

    n_layers: int
    vocab_size: int  # the width of the logits, which may exceed the tokenizer's vocabulary
    cuts: tuple[int, ...]  # a rank may start at layer c only if c is listed; ascending, within 1..n_layers-1
    cuts_reason: str = ""  # why the others are illegal, as a clause: "layers 3 to 5 share their keys"
    all_embed: bool = False  # whether layers after the first also read the embeddings or the head
    # The cuts across which only the residual stream [1, tokens, hidden] passes, as transformers has it, in a
    # Boundary without a layout. Only at these can another engine take over.
    plain_cuts: tuple[int, ...] = ()


class TensorGroup(Record, frozen=True):
    """Some of a model's tensors."""

    nbytes: int  # in memory
    read_bytes: int  # for each token: less where only some experts run
    files: tuple[str, ...] = ()


class EngineFacts(Record, frozen=True):
    caches: tuple[tuple[CacheCost, ...], ...]  # for each layer
    weight_scale: float = 1.0  # what a change of dtype does to the weights' size, on a CPU
    tensor_split: TensorSplit | None = None  # only if a tensor split is wanted
    gpu_weight_scale: float = 1.0
    # For each layer, the weight files that its rank reads. Only needed if the tensors' names may not tell.
    files: tuple[tuple[str, ...], ...] = ()


class Survey(Record, frozen=True):
    """What the survey is asked."""

    folder: str
    headers: str | None = None
    dtype: Dtype = "auto"
    trust_remote_code: bool = False
    bits: int | None = None  # to quantise to while loading
    strategy: Strategy = "pipeline"
    cache_bits: int | None = None
    # For the helper process: the engines of each list are asked in turn, until one of them accepts.
    orders: tuple[tuple[str, ...], ...] = ()


DRAFT_BITS = 8  # a draft cannot change a reply, so it is quantised if it can be
DRAFT_CHUNK = 256  # the most tokens that it reads at once


class DraftSurvey(Record, frozen=True):
    """What the survey of a draft is asked."""

    draft: Survey
    model_folder: str  # of the model that it is to guess for
    model_type: str


class AdapterFacts(Record, frozen=True):
    rank: int  # the largest, of all its matrices
    layer_bytes: tuple[int, ...]  # in memory; the first and the last layer count the model's ends too
    warning: str = ""


class SurveyedAdapters(Message, frozen=True):
    facts: dict[str, AdapterFacts]  # by name


class ModelFacts(Record, frozen=True):
    """The result of a survey: all that planning needs."""

    description: Description
    structure: Structure
    layers: tuple[TensorGroup, ...]
    embedding: TensorGroup  # held by the first rank
    head: TensorGroup  # held by the last
    bits: float  # for each weight
    work_bytes: int  # activations, for each token of a step
    engines: dict[str, EngineFacts]
    declined: dict[str, str] = {}  # why other engines cannot run it, as in `Surveyed`
    quantisable: bool = False  # whether the checkpoint takes `bits`
    index_bytes: int = 0  # a rank's records of the checkpoint's tensors
    adapter_bytes: tuple[int, ...] = ()  # of all adapters, for each layer; empty without any
