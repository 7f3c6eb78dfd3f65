"""The interface between a rank and an engine: a small core, and optional capabilities.

An engine subclasses `Engine`, and each `Capability` that it has. Whatever it lacks is refused by name.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, ClassVar, NamedTuple, Protocol, Self, cast

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from exo_jupyter.engines.checkpoint.adapter import Adapter
from exo_jupyter.engines.checkpoint.weight_files import OnProgress as OnProgress
from exo_jupyter.plugins.registry import engines_with
from exo_jupyter.protocol.arrays import Boundary, Floats, Tensor
from exo_jupyter.protocol.errors import NO_GRADIENTS_AS_LOADED, RequestError
from exo_jupyter.protocol.llm.held_rows import HeadMask
from exo_jupyter.protocol.llm.weights import MatrixRole
from exo_jupyter.protocol.model_spec import ENGINE_SITES, Ability, Dtype, LayerFacts, Portion, Site

DeviceArray = Any  # an array of the engine's `xp`


class PreparedSum(NamedTuple):
    """An all-reduce of one shape, for native code to repeat. The functions are MPI's, by address."""

    start: int  # Startall(count, requests): sends this rank's term, and receives the others
    test: int  # Testall(count, requests, flag, statuses)
    requests: NDArray[np.uintp]
    # What a function last returned, which is 0 unless it failed; the flag; the statuses.
    state: NDArray[np.int32]
    terms: Floats  # [ranks, *shape], to be added in that order
    arrived: Callable[[], bool]  # `test`, for Python


class Peers(Protocol):
    """The ranks of a tensor split, this one among them, as an engine needs them for its all-reduces."""

    rank: int
    size: int

    def all_reduce(self, values: Floats) -> None:
        """Replace `values` by their sum over all ranks. Each makes the same calls in the same order."""

    def prepare(self, shape: tuple[int, ...]) -> PreparedSum | None:
        """Set up an all-reduce, valid until the next call. None if that shape is left to `all_reduce`."""

    def finish(self, prepared: PreparedSum, total: Floats) -> None:
        """Wait for a prepared all-reduce that has been started, however long, and write the sum."""


class TensorShare(NamedTuple):
    """A rank's place in a tensor split."""

    portion: Portion
    peers: Peers


class TensorSlice(NamedTuple):
    """Where a rank's slice of a tensor lies in the whole."""

    axis: int
    size: int  # of the whole, along that axis
    indices: Sequence[int]


@dataclass(frozen=True)
class Shard:
    """The part of a model that one rank holds. The first also embeds, and the last also makes logits."""

    layers: range
    dtype: Dtype = "auto"  # of activations and caches
    threads: int = 1
    trust_remote_code: bool = False
    share: TensorShare | None = None  # if it holds only a slice of each layer, and then of all layers
    cache_bits: int | None = None  # see `cache_format`; None stores rows as activations are


class Probe(Protocol):
    """Reads and edits one segment's activations. Layers have global numbers. A method may raise anything."""

    @property
    def points(self) -> frozenset[tuple[Site, int]]:
        """The sites that it wants, all served by this shard. Each is visited once, in the model's order.

        Of two that do not depend on each other, such as a layer's queries and keys, either may come first.
        """

    @property
    def queries(self) -> Sequence[int]:
        """Ascending indices into the segment's tokens, whose scores and attention are wanted."""

    def visit(self, site: Site, layer: int, values: Floats) -> Floats | None:
        """Return what replaces `values`, or None to leave them bit for bit. It neither keeps nor alters them.

        They are [tokens, *LayerFacts.shape(site)]. The cache stores the keys and values that it returns.
        Any experts to which it gives a weight in "router" run, however many they are.
        """

    def score(self, layer: int, scores: Floats, positions: NDArray[np.integer[Any]]) -> Floats | None:
        """Visit "scores", which the softmax is about to take. They are laid out as in `attend`.

        A masked place, or a row that a head lacks, is -inf, and stays so. Return what replaces them, or None.
        """

    def attend(self, layer: int, weights: Floats, positions: NDArray[np.integer[Any]]) -> None:
        """Visit "attention": `weights` is [heads, queries, keys], and `positions` has each key's, ascending.

        Keys that no query can see may be left out. A masked place, or a row that a head lacks, is exactly 0.
        """


class GradientProbe(Protocol):
    """Is shown the sites of a whole sequence as it runs again, and then their gradients, last first.

    Every array has a row for each token. So "scores" and "attention" are [queries, heads, all positions], and
    "logits" has the rows that were asked for. A method returns None to leave the array as it is.
    """

    @property
    def points(self) -> frozenset[tuple[Site, int]]:
        """The sites that it wants. Those outside the layers that run are passed over."""

    def visit(self, site: Site, layer: int, values: Floats) -> Floats | None:
        """Return what replaced `values` in the forward pass."""

    def backward(self, site: Site, layer: int, gradient: Floats) -> Floats | None:
        """Turn the gradient by what `visit` returned into that by what it was given."""


class Pullback(NamedTuple):
    """How far a gradient has come."""

    layer: int
    gradients: tuple[Floats, ...]  # by the arrays that this layer is given; none at layer 0


@dataclass(frozen=True)
class Segment:
    """The next tokens of one sequence. A sequence's cache begins with its segment at position 0."""

    sequence: int
    start: int  # the position of tokens[0]: the number of tokens that this sequence has run
    tokens: Sequence[int] | DeviceArray  # [tokens], never empty; an asynchronous engine's may be unevaluated
    rows: Sequence[int] = ()  # ascending indices into `tokens` whose logits are wanted
    hidden: Boundary | None = None  # from the previous shard; None on the first
    probe: Probe | None = None
    # Run tokens that the sequence has already run, whether it still holds their rows or not. Each sees the
    # rows that are stored at earlier positions, and its own key and value as it now computes them.
    # The cache stays exactly as it was, even if the segment fails. In a sequence that is longer than a
    # window, only its last token is ever reread.
    reread: bool = False
    spare: int = 2**31  # rows of memory that nobody has claimed, which may pad its cache in a batch
    # Stop after this many of the model's layers, at least one of which is this shard's. The segment has no
    # `rows`, what it yields is not looked at, and its sequence only ever goes on to the same depth.
    depth: int | None = None
    for_gradient: bool = (
        False  # keep what `SupportsGradients` needs. It holds for all of a sequence's segments
    )
    # The name of one that `SupportsAdapters` has loaded. It holds for all of a sequence's segments too.
    adapter: str | None = None


class Engine(ABC):
    """Runs one shard of a model, and holds the KV caches of its sequences. Made and used on one thread.

    Making one loads it: `registry.make_engine` calls the class with a Checkpoint, a Shard and an OnProgress.
    The defaults here suit an engine that computes at once, with NumPy.

    A sequence has a length, which is the position of its next token, and holds a row for each earlier
    position that was not evicted, in each layer and key-value head. A layer with a window holds those from
    `length - window` on. Rank 0 asks only for what `describe` allows, and never shortens a sequence that is
    longer than a window.
    """

    name: str  # as in `engine=`
    weight_bytes: int  # what this shard's weights take in memory
    xp: ModuleType = np  # numpy or mlx.core: sampling runs where the logits are
    asynchronous = False  # whether `forward` may return logits that are still being computed

    @abstractmethod
    def forward(self, segments: Sequence[Segment]) -> list[Boundary | DeviceArray | Exception]:
        """Run a ragged batch, at most one segment for each sequence, and extend their caches.

        Each segment yields the next shard's input or, on the last shard, float32 logits
        [len(rows), vocab]. One that fails yields its exception and leaves the others unharmed;
        its sequence is then only ever freed, or rewound to `start` or less.
        Results stay valid across later calls.
        """

    @abstractmethod
    def free(self, sequence: int) -> None:
        """Release a sequence's cache, if it has one."""

    @abstractmethod
    def fork(self, source: int, target: int, length: int) -> None:
        """Make `target` an independent copy of `source` as it was at `length`, which is at least 1.

        It takes no memory until either is changed, beyond what `CacheCost.is_shared` allows for.
        """

    @abstractmethod
    def rewind(self, sequence: int, length: int) -> None:
        """Shorten a sequence to `length`, which is at least 1. Memory that is well beyond it is released."""

    @abstractmethod
    def layer_facts(self, layer: int) -> LayerFacts:
        """What one of this shard's layers holds, and what its architecture rules out."""

    @abstractmethod
    def cache_bytes(self, sequence: int | None = None) -> int:
        """The memory that one sequence's cache uses, with what it shares; 0 if it has none.

        Without `sequence`, that of all together. That is asked after every step, so it must visit none.
        """

    def measure(self, sequences: Sequence[int]) -> NDArray[np.int64]:
        """`cache_bytes` on each of the ranks that this engine stands for: [ranks, sequences]."""
        return np.array([[self.cache_bytes(each) for each in sequences]], np.int64)

    def device_memory(self) -> tuple[int, int]:
        """The bytes that it holds on a GPU, now and at most so far. Another thread asks, at any time."""
        return 0, 0

    def submit(self, arrays: Sequence[DeviceArray]) -> None:  # noqa: B027
        """Start computing `arrays`, without waiting for them."""

    def fetch(self, array: DeviceArray) -> NDArray[Any]:
        """Wait for `array`, and return it on the host."""
        return np.asarray(array)

    def supports(self, capability: type["Capability"]) -> bool:
        return isinstance(self, capability)

    def describe(self, layer: int) -> LayerFacts:
        """`layer_facts`, less what this engine lacks. By these, rank 0 refuses a request before any work."""
        facts = self.layer_facts(layer)
        for capability in Capability.__subclasses__():
            if not self.supports(capability):
                reason = capability.lacking_in(self.name)
                unserved = facts.unserved | dict.fromkeys(capability.sites, reason)
                unable = facts.unable | dict.fromkeys(capability.abilities, reason)
                facts = replace(facts, unserved=unserved, unable=unable)
        return facts


class Capability:
    """An optional part of the engine interface. Each direct subclass declares one, and nothing lists them."""

    key: ClassVar[str]  # its `CapabilityName`, in an engine's declaration
    title: ClassVar[str]  # what users are told is lacking
    code: ClassVar[str | None] = None  # of the refusal
    # What the layers of an engine without it cannot serve, and cannot do.
    sites: ClassVar[tuple[Site, ...]] = ()
    abilities: ClassVar[tuple[Ability, ...]] = ()

    @classmethod
    def require(cls, engine: Engine) -> Self:
        """`engine`, as one that has this capability. Raises RequestError if it has not."""
        if not engine.supports(cls):
            raise RequestError(f"This request is refused: {cls.lacking_in(engine.name)}.", code=cls.code)
        return cast(Self, engine)

    @classmethod
    def lacking_in(cls, engine: str) -> str:
        """The reason for a refusal, as a clause for users."""
        others = " or ".join(repr(name) for name in engines_with(cls.key) if name != engine)
        return f"the {engine} engine has no {cls.title}" + (f" (engine={others} has)" if others else "")


class SupportsCacheAccess(Capability, ABC):
    """The rows of a KV cache can be read, written and evicted."""

    key = "cache_access"
    title = "cache access"
    abilities: ClassVar[tuple[Ability, ...]] = ("evict", "evict_heads", "save")

    @abstractmethod
    def evict(self, sequence: int, positions: Sequence[int], heads: HeadMask | None = None) -> None:
        """Drop the rows at these ascending positions, and release their memory. Others keep their positions.

        They go from every head, or from those that are true in `heads`. That has the whole model's layers
        and heads, even for a shard or a slice. Some of the rows may be gone already.
        """

    @abstractmethod
    def read(self, sequence: int, layer: int) -> dict[str, Tensor]:
        """A copy of all that a layer holds, without padding, in the type that it is held in.

        Rows are in the order of their positions. A layer with keys has "keys" and "values", each
        [kv_heads, rows, head_dim] and as attention uses them. Other names are the engine's to choose.
        A head with fewer rows than the layer's fullest ends in zeros. 8-bit rows come as float32.
        """

    @abstractmethod
    def norms(self, sequence: int, layer: int) -> tuple[Floats, Floats]:
        """The length of each key and each value, [kv_heads, rows] as in `read`. A latent stands for both."""

    @abstractmethod
    def create(
        self, sequence: int, length: int, positions: Sequence[int], heads: HeadMask | None = None
    ) -> None:
        """Begin a sequence with the rows of `positions`, in all heads or in `heads`, which is as for `evict`.

        Every layer is then written once, in order.
        """

    @abstractmethod
    def write(self, sequence: int, layer: int, tensors: Mapping[str, Tensor]) -> None:
        """The inverse of any engine's `read`, from any float type. Raises RequestError if they do not fit.

        It serves any sequence, and leaves its forks as they are. A head's padding is passed over.
        """


class SupportsSwap(Capability, ABC):
    """A sequence can leave the memory for a `SwapFile`, and come back the same to the bit."""

    key = "swap"
    title = "swapping"
    abilities: ClassVar[tuple[Ability, ...]] = ("swap",)

    @abstractmethod
    def swap_out(self, sequence: int, keep: int) -> None:
        """Set aside all but the whole blocks before the position `keep`, in caches that are `is_shared`.

        Until `swap_in`, the sequence is only freed, measured, or swapped out again with a smaller `keep`.
        If either call fails, the sequence is freed.
        """

    @abstractmethod
    def swap_in(self, sequence: int) -> None:
        """Bring back all that was set aside."""


class SupportsProbes(Capability, ABC):
    """`forward` shows each segment's probe its points. No other engine is ever given a probe."""

    key = "probes"
    title = "probes"
    sites = ENGINE_SITES
    abilities: ClassVar[tuple[Ability, ...]] = ("probe",)

    @abstractmethod
    def unembed(self, residuals: Floats, adapter: str | None = None) -> DeviceArray:
        """The logit lens, on the last shard: float32 logits [rows, vocab] from residuals [rows, hidden].

        The head is that of `adapter`, which is as in a Segment.
        """


class SupportsWeights(Capability, ABC):
    """The matrices that the model computes with can be read, in one layout for every family.

    Each is [rows, hidden]. Its rows are tokens, neurons, or the dimensions of each head in turn, as probes
    see them. The embedding belongs to the first layer, and the unembedding to the last.
    """

    key = "weights"
    title = "access to weights"

    @abstractmethod
    def matrix_slice(self, role: MatrixRole, layer: int) -> TensorSlice:
        """Which rows of a matrix this rank holds: all of them, unless it has a share of a tensor split.

        Raises RequestError, with the reason, if the layer has no such matrix.
        """

    @abstractmethod
    def matrix(
        self, role: MatrixRole, layer: int, rows: slice = slice(None), adapter: str | None = None
    ) -> Floats:
        """A copy of consecutive `rows` among those that this rank holds, dequantised.

        No norm, multiplier or bias is folded in, but the update of `adapter` is, which is as in a Segment.
        Time and memory are in proportion to `rows`.
        """


class SupportsGradients(Capability, ABC):
    """A gradient can be passed back through a sequence that has run `for_gradient`, until that is freed.

    In a tensor split, the gradient by a value that several ranks hold is the sum of theirs.
    """

    key = "gradients"
    title = "gradients"
    code = NO_GRADIENTS_AS_LOADED

    @abstractmethod
    def check_gradient(self, tokens: int, *, routed: bool = False) -> None:
        """Raise RequestError unless a sequence of this length can have one now.

        `routed` says that the probe has "router" among its sites. An expert that was not chosen has a
        gradient there too, so all must run.
        """

    @abstractmethod
    def backward(
        self, sequence: int, layer: int, probe: GradientProbe, gradients: Sequence[Floats]
    ) -> Pullback:
        """Go back through `layer`, and any others that are tied to it.

        `gradients` are those of the Pullback that has reached the next layer. Without any, they are 0.
        """

    @abstractmethod
    def backward_head(self, sequence: int, rows: Sequence[int], probe: GradientProbe) -> Pullback:
        """On the last shard: go back from the logits of these tokens, whose gradient the probe gives."""


class SupportsAdapters(Capability, ABC):
    """Each segment of a batch can run with a LoRA adapter of its own. No other engine is ever given one."""

    key = "adapters"
    title = "adapters"

    @abstractmethod
    def load_adapter(self, name: str, adapter: Adapter) -> None:
        """Read this shard's part of an adapter, and add it to `weight_bytes`. Raises LoadError.

        Every rank does so for itself, also in a tensor split, after the load and before any step.
        """

    @staticmethod
    def check_adapter(name: str | None, loaded: Collection[str]) -> None:
        if name is not None and name not in loaded:
            raise RequestError(f"The adapter {name!r} is not loaded on this rank.")


class SupportsTensorParallel(Capability, ABC):
    """The engine can hold one rank's slice of every layer, when its Shard has a `share`.

    It then describes the whole model, but has only its own heads in probes and caches, and its own columns
    of the logits. Its `forward` yields only RequestErrors, which all ranks meet at the same point. After any
    other error it must reach no further all-reduce: it raises that, or yields it for every segment.
    """

    key = "tensor_parallel"
    title = "tensor parallelism"

    @abstractmethod
    def cache_slices(self, layer: int) -> Mapping[str, TensorSlice]:
        """Where those tensors of `read` and `write` lie that are divided among ranks, by name."""
