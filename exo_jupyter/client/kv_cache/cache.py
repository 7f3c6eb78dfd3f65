"""The user's handle to a KV cache that lives on the ranks."""

import contextlib
import secrets
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NoReturn, Self

import numpy as np
from msgspec.structs import replace
from numpy.typing import ArrayLike

from exo_jupyter.client.arguments import Ids, generate_request
from exo_jupyter.client.compression import Keep, compression_of
from exo_jupyter.client.facade import Facade, inner
from exo_jupyter.client.interventions.edit_specs import Packed, packed
from exo_jupyter.client.interventions.edits import Edit, Indices
from exo_jupyter.client.interventions.trace import Trace, trace_call
from exo_jupyter.client.kv_cache import file
from exo_jupyter.client.kv_cache.layout import CacheLayout
from exo_jupyter.client.presenter import Displayed
from exo_jupyter.client.reply import Reply
from exo_jupyter.client.rpc.model_proxy import ModelProxy
from exo_jupyter.client.stream import PendingReply, Stream, awaited
from exo_jupyter.client.user_files import PathLike
from exo_jupyter.config.validation import (
    addition_of,
    floats_of,
    indices,
    integer,
    needing_template,
    prompt_of,
)
from exo_jupyter.protocol.arrays import Floats, Tensor
from exo_jupyter.protocol.checks import Checks
from exo_jupyter.protocol.errors import ExoError, RequestError
from exo_jupyter.protocol.llm import kv_cache
from exo_jupyter.protocol.llm.kv_cache import Examined, Policy
from exo_jupyter.protocol.llm.requests import AdapterChoice, Finished, Prefill
from exo_jupyter.protocol.model_spec import LayerFacts, layer_index

Metric = Literal["keys", "values", "attention"]
_check = Checks(RequestError)
_handles: weakref.WeakValueDictionary[int, "KVCache"] = weakref.WeakValueDictionary()  # the oldest first


@dataclass(frozen=True)
class CacheLayer:
    """What one layer keeps in a cache.

    Attributes:
        holds: In words, such as "keys and values of the last 16 tokens".
        rows: What it keeps for each token: "keys" (and values), a "latent", or "none".
        window: It keeps only the rows of this many last positions; None for all.
    """

    layer: int
    holds: str
    rows: Literal["keys", "latent", "none"]
    window: int | None
    heads: int
    kv_heads: int


@dataclass(frozen=True, repr=False)
class HeldCache:
    """One entry of `Model.caches`.

    Attributes:
        kind: "handle" for some kernel's KVCache; "prefix" for one that is kept for reuse while there is room.
        rank_bytes: The memory that it uses on each rank, with the rows that it shares with others.
    """

    kind: Literal["handle", "prefix"]
    tokens: list[int]
    rank_bytes: list[int]

    @property
    def nbytes(self) -> int:
        return sum(self.rank_bytes)

    def __repr__(self) -> str:
        return f"<HeldCache {self.kind}, {len(self.tokens):,} tokens, {self.nbytes:,} bytes>"


class CacheProxy:
    """A cache on the ranks as the package uses it, behind a `KVCache`. Its last reference frees it."""

    def __init__(self, model: ModelProxy) -> None:
        self.model = model
        self._own(2**62 + secrets.randbits(62))  # apart from the numbers of requests
        self.streams: list[weakref.ref[PendingReply]] = []
        self.watchers: list[Callable[[], None]] = []  # told of each change; they must not wait
        self.saves: list[threading.Lock] = []  # each is held while that save runs
        self.copied_at: int | None = None  # of a conversation's cache: the revision that equals it

    @property
    def is_growing(self) -> bool:
        return any((pending := each()) and not pending.has_ended for each in self.streams)

    @property
    def is_paused(self) -> bool:
        return any((pending := each()) and pending.is_paused for each in self.streams)

    @cached_property
    def layers(self) -> list[LayerFacts]:
        return [layer.facts for layer in self.model.outline().layers]

    def layout(self, state: Examined | None = None) -> CacheLayout:
        return CacheLayout(self.layers, state or self.examine())

    def index(self, layer: object) -> int:
        return layer_index(integer("layer", layer), len(self.layers))

    def require_turn(self) -> None:
        """Refuse work that would wait for a paused reply, which only its caller can end."""
        if self.is_paused:
            raise RequestError(
                "A paused reply is being added to this cache, so it can only be read. Call resume() or "
                "cancel() on that stream first."
            )

    def require_rest(self) -> None:
        """Refuse work that must not wait for a reply either."""
        self.require_turn()
        if self.is_growing:
            raise RequestError("The cache is generating. Wait for the reply to end, or cancel it.")

    def read(self, layer: int) -> tuple[dict[str, Tensor], Examined]:
        found, state = file.found_by(self.model, kv_cache.ReadLayer(self.key, layer))
        return {each.name: each.values for each in found}, state

    def examine(self) -> Examined:
        return self.model.ask(kv_cache.Examine(self.key), Examined)

    def changed(self) -> None:
        for watcher in list(self.watchers):
            watcher()

    def wait_for_saves(self) -> None:
        """Wait for the saves that have begun, and no later ones, which could hold off a change for ever."""
        for running in list(self.saves):
            with running:
                pass

    def become(self, other: "CacheProxy") -> None:
        """Take over what `other` holds, and free what this held."""
        self.wait_for_saves()
        release = self.release
        other.release.detach()
        self._own(other.key)
        release()
        self.changed()

    def change(self, work: kv_cache.Revocable) -> None:
        self.require_turn()
        self.wait_for_saves()
        self.model.change(work, self.changed)

    def append(
        self,
        tokens: object,
        readout: Literal["last", "logits", "score"],
        edits: Packed,
        reply_from: int | None = None,
    ) -> Floats:
        work = kv_cache.Extend(self.key, addition_of(tokens), readout, edits.edits, reply_from)
        self.require_turn()
        self.wait_for_saves()
        return self.model.change(work, self.changed, edits.hooks)

    def measure(
        self, metric: Metric, layers: Indices = None, queries: Indices = None
    ) -> tuple[Floats, Examined]:
        """[layers, heads, rows] of norms or of attention received, and the cache as it was then."""
        chosen = indices("layers", layers)
        work: kv_cache.SumAttention | kv_cache.ReadNorms
        if metric == "attention":
            self.require_turn()
            work = kv_cache.SumAttention(self.key, chosen, indices("queries", queries))
        else:
            work = kv_cache.ReadNorms(self.key, metric, chosen)
        found, state = file.found_by(self.model, work)
        layout, count = self.layout(state), len(self.layers)
        placed = layout.attention if metric == "attention" else layout.spread
        arrays = {each.layer: placed(each.layer, each.values.raw()) for each in found}
        wanted = range(count) if chosen is None else [layer % count for layer in chosen]
        rows = len(state.positions)
        summary = np.full((len(wanted), max(map(len, arrays.values())), rows), np.nan, np.float32)
        for index, layer in enumerate(wanted):
            if (array := arrays.get(layer)) is not None:
                summary[index, : array.shape[0], rows - array.shape[1] :] = array
        return summary, state

    def _own(self, key: int) -> None:
        self.key = key
        self.release = weakref.finalize(self, self.model.tell, kv_cache.Release(key))
        self.release.atexit = False


class KVCache(Facade[CacheProxy], Displayed):
    """A sequence that the model has read. Get one from `Model.prefill`, `Model.restore` or `fork`.

    It is freed by `free`, on leaving a `with` block, or when the handle or its kernel goes away. Calls are
    safe from any thread, and take turns. One that fails or is interrupted changes nothing, except that
    a reply keeps the tokens that it had.
    """

    def __init__(self, model: ModelProxy) -> None:
        self._inner = CacheProxy(model)
        _handles[id(self)] = self

    @property
    def tokens(self) -> list[int]:
        """The id of each row that some head holds."""
        return list(self._inner.examine().tokens)

    @property
    def positions(self) -> list[int]:
        """The position of each row that is held. They keep their gaps after an eviction."""
        return list(self._inner.examine().positions)

    @property
    def next_position(self) -> int:
        return self._inner.examine().length

    @property
    def adapter(self) -> str | None:
        """The name of the adapter that made its rows, and makes all later ones. None for the base model."""
        return self._inner.examine().adapter or None

    @property
    def pieces(self) -> list[str]:
        """The text of each row that is held."""
        return self._inner.model.spell(self._inner.examine().tokens)

    @property
    def text(self) -> str:
        return self._inner.model.detokenize(self._inner.examine().tokens)

    @property
    def nbytes(self) -> int:
        """The memory that it uses on all ranks, with its room to grow and the rows that it shares."""
        return sum(self.rank_bytes)

    @property
    def rank_bytes(self) -> list[int]:
        return list(self._inner.examine().rank_bytes)

    @property
    def layers(self) -> list[CacheLayer]:
        """What each layer holds."""
        return [
            CacheLayer(index, facts.holds, facts.rows, facts.window or None, facts.heads, facts.kv_heads)
            for index, facts in enumerate(self._inner.layers)
        ]

    def keys(self, layer: int) -> Floats:
        """[kv_heads, rows, head_dim], as attention uses them: after RoPE. A read-only copy.

        Its rows are those of `positions`, or the last of them in a window. NaN where a head lacks one.
        """
        return self.state(self._with_keys(layer, "keys"))["keys"]

    def values(self, layer: int) -> Floats:
        """[kv_heads, rows, head_dim], like `keys`."""
        return self.state(self._with_keys(layer, "values"))["values"]

    def state(self, layer: int) -> dict[str, Floats]:
        """Everything that a layer holds, by name: also a latent or a recurrent state. Read-only copies."""
        tensors, state = self._inner.read(index := self._inner.index(layer))
        arrays = {name: tensor.floats() for name, tensor in tensors.items()}
        for name in arrays.keys() & {"keys", "values"}:
            arrays[name] = self._inner.layout(state).spread(index, arrays[name])
        for array in arrays.values():
            array.flags.writeable = False  # writing to it would look like a change to the cache
        return arrays

    def positions_in(self, layer: int, head: int | None = None) -> list[int]:
        """The positions whose rows one key-value head of a layer holds, or else any of its heads."""
        index = self._inner.index(layer)
        return self._inner.layout().positions(index, None if head is None else integer("head", head))

    def key_norms(self, layers: Indices = None) -> Floats:
        """[layers, kv_heads, rows], computed on the ranks. NaN where a head lacks that row."""
        return self._inner.measure("keys", layers)[0]

    def value_norms(self, layers: Indices = None) -> Floats:
        """Like `key_norms`. For both, a latent layer gives the norm of its latent."""
        return self._inner.measure("values", layers)[0]

    def attention_received(self, layers: Indices = None, *, queries: Indices = None) -> Floats:
        """[layers, heads, rows]: the attention on each row, summed over the tokens at `queries` (or all).

        Queries are not stored, so those tokens are run again, which leaves the cache as it is.
        NaN for a layer without attention, and 0 where a head lacks that row.
        """
        return self._inner.measure("attention", layers, queries)[0]

    def logits(self) -> Floats:
        """[vocab], for the next token. After an eviction or a rewind, from the rows that are left."""
        self._inner.require_turn()
        logits: Floats = self._inner.model.rows(kv_cache.NextLogits(self._inner.key))[0]
        return logits

    def extend(
        self, tokens: str | Ids, *, all_logits: bool = False, edits: Sequence[Edit] | None = None
    ) -> Floats:
        """Append ids or text, with no start token. Returns the last logits [vocab], or [tokens, vocab]."""
        if _check.flag("all_logits", all_logits):
            return self._inner.append(tokens, "logits", packed(edits))
        logits: Floats = self._inner.append(tokens, "last", packed(edits))[0]
        return logits

    def score(self, tokens: str | Ids, *, edits: Sequence[Edit] | None = None) -> Floats:
        """Append ids or text, and return the logprob of each. The logits never leave the ranks."""
        return self._inner.append(tokens, "score", packed(edits))

    def trace(self, tokens: str | Ids, **options: Any) -> Trace:
        """Trace ids or text on top of this cache, which stays as it is. The options are `Model.trace`'s.

        Positions count from the start of the cache. The rows are those of `tokens`.
        """
        call = trace_call(self._inner.model, addition_of(tokens), **options)
        call.work = replace(call.work, cache=self._inner.key)
        self._inner.require_turn()
        return call.run()

    def generate(self, **options: Any) -> Reply:
        """Go on from here, with the options of `Model.generate`. The cache then ends with `reply.tokens`."""
        return awaited(lambda: self.stream(**options), options.get("seed"))

    def stream(self, **options: Any) -> Stream:
        """Like `generate`, but returns at once. The cache can be read while it grows."""
        if name := needing_template(options):
            raise RequestError(
                f"{name} works through the chat template, and a cache only continues its tokens. "
                "Pass the messages to model.generate(), which reuses what a cache holds of them."
            )
        request, hooks = generate_request([], **options)
        work = replace(request, cache=self._inner.key)
        self._inner.require_turn()
        self._inner.wait_for_saves()
        stream = Stream(self._inner.model, work, hooks, options.get("schema"), cache=self)
        try:
            alive = [each for each in self._inner.streams if each()]
            self._inner.streams = [*alive, weakref.ref(inner(stream))]
            self._inner.changed()
        except BaseException:  # a traceback would keep it running
            stream.cancel()
            raise
        return stream

    def rewind(self, n: int) -> None:
        """Drop the last `n` rows. The next token takes the position of the first of them."""
        self._inner.change(kv_cache.Rewind(self._inner.key, _check.whole("n", n, 0, 10**12)))

    def rewind_to(self, position: int) -> None:
        """Drop every token from `position` on, evicted ones too. The next token takes that position."""
        self._inner.change(kv_cache.RewindTo(self._inner.key, _check.whole("position", position, 0, 10**12)))

    def evict(
        self,
        positions: Indices | Set[int],
        *,
        layers: Indices = None,
        heads: Indices = None,
        missing_ok: bool = False,
    ) -> None:
        """Drop the rows at these positions, from all layers and key-value heads or from those named.

        The other rows keep their positions. With `missing_ok`, a position that is evicted already is passed
        over, so that a cell can run twice.
        """
        listed = list(positions) if isinstance(positions, Set) else positions
        if (chosen := indices("positions", listed)) is None:
            _check.refuse("positions", "a list of whole numbers", positions)
        if _check.flag("missing_ok", missing_ok):
            state = self._inner.examine()
            held, reached = set(state.positions), range(-state.length, state.length)
            chosen = tuple(each for each in chosen if each not in reached or each % state.length in held)
        self._inner.change(
            kv_cache.Evict(self._inner.key, chosen, indices("layers", layers), indices("heads", heads))
        )

    def compress(
        self,
        policy: Policy | ArrayLike,
        *,
        keep: Keep,
        sinks: int | None = None,
        recent: int | None = None,
        window: int | None = None,
    ) -> None:
        """Evict all but `keep` rows from each head.

        Args:
            policy: "recent" keeps the last rows, and "sinks" the first and the last. "key_norm" keeps those
                with the shortest keys, and "attention" those that receive most, over all layers and heads.
                With "snapkv" each head keeps the rows that its last `window` tokens attend to most. With your
                own scores, [layers, kv_heads, rows], each keeps its highest.
            keep: One number, or a list with one for each layer.
            sinks: How many of the first rows always stay, as part of `keep`. Default: 4 for "sinks", else 0.
            recent: How many of the last rows always stay. Default: half for "key_norm" and "attention", the
                window for "snapkv", and none for your own scores.
            window: For "snapkv". Default: 16, or half of `keep` if that is less.
        """
        name, scores = (
            (policy, None) if isinstance(policy, str) else (None, Tensor.of(floats_of("The scores", policy)))
        )
        compression = compression_of(name, keep, sinks, recent, window)
        self._inner.change(kv_cache.Compress(self._inner.key, compression, scores))

    def write(self, layer: int, *, keys: ArrayLike | None = None, values: ArrayLike | None = None) -> None:
        """Replace a layer's keys, its values or both, in the shapes of `keys(layer)` and `values(layer)`.

        Later tokens read the new rows. No other row changes, and where a head lacks one, it is passed over.
        """
        given = {name: each for name, each in {"keys": keys, "values": values}.items() if each is not None}
        if not given:
            raise RequestError("There is nothing to write. Pass keys=, values= or both.")
        tensors, state = self._inner.read(index := self._with_keys(layer, min(given)))
        for name, array in given.items():
            rows = self._inner.layout(state).gather(
                index, name, floats_of(name, array), tensors[name].shape[-1]
            )
            tensors[name] = Tensor.of(rows)
        self._inner.change(kv_cache.Overwrite(self._inner.key, index, tensors, state.revision))

    def fork(self) -> "KVCache":
        """An independent copy, made on the ranks. The two share their rows until either changes them."""
        self._inner.require_turn()
        with making(self._inner.model) as copy:
            self._inner.model.ask(kv_cache.Copy(self._inner.key, inner(copy).key), Finished)
        return copy

    def copy_from(self, other: "KVCache") -> None:
        """Drop what this holds, and become a fork of `other`. It takes back what was done since a `fork`."""
        if not isinstance(other, KVCache):
            _check.refuse("other", "a KVCache", other)
        self._inner.require_rest()
        self._inner.examine()  # one that was freed stays so
        if inner(other).model.info().id != self._inner.model.info().id:
            raise RequestError("These caches are of different models. Use other.save() and model.restore().")
        self._inner.become(inner(spare_of(other)))

    def save(self, path: PathLike) -> None:
        """Write one safetensors file on this machine, which `Model.restore` reads on any split and engine."""
        self._inner.require_turn()
        with (running := threading.Lock()):
            self._inner.saves.append(running)
            try:
                file.save(self._inner.model, self._inner.key, path)
            finally:
                self._inner.saves.remove(running)

    def free(self) -> None:
        """Release its memory, and cancel whatever is running on it."""
        if self._inner.release.alive:
            with contextlib.suppress(ExoError):  # the model is gone, and the cache with it
                self._inner.model.ask(kv_cache.Release(self._inner.key), Finished)
            self._inner.release.detach()
            self._inner.changed()

    def __len__(self) -> int:
        return len(self._inner.examine().positions)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.free()

    def __reduce__(self) -> NoReturn:
        raise TypeError("A KVCache lives on the ranks. Copy it with fork(), or store it with save().")

    def __repr__(self) -> str:
        name = self._inner.model.target.name
        try:
            state = self._inner.examine()
            by_head = "" if state.heads is None else f", {self._inner.layout(state).rows_per_head()}"
        except ExoError:
            return f"<KVCache of {name!r}, {'gone' if self._inner.release.alive else 'freed'}>"
        evicted = f" of {state.length:,}" * (len(state.tokens) < state.length)
        adapter = f" with {state.adapter!r}" * bool(state.adapter)
        return f"<KVCache of {name!r}{adapter}, {len(state.tokens):,}{evicted} tokens{by_head}>"

    def _with_keys(self, layer: int, name: str) -> int:
        if (facts := self._inner.layers[index := self._inner.index(layer)]).rows != "keys":
            raise RequestError(
                f"Layer {index} has no {name} of its own: it holds {facts.holds}. "
                f"cache.state({index}) returns all that it has."
            )
        return index


def prefill(
    model: ModelProxy,
    prompt: object,
    adapter: AdapterChoice,
    edits: Packed,
    reuse: bool,
    reply_from: int | None = None,
) -> KVCache:
    with making(model) as cache:
        work = Prefill(inner(cache).key, prompt_of(prompt), edits.edits, reuse, reply_from, adapter=adapter)
        model.ask(work, Finished, hooks=edits.hooks)
    return cache


def spare_of(cache: KVCache) -> KVCache:
    """A fork that is not the user's, and so not among `live_handles`."""
    copy = cache.fork()
    del _handles[id(copy)]
    return copy


def live_handles() -> list[KVCache]:
    """The user's caches in this process that are not freed, the oldest first."""
    return [cache for cache in list(_handles.values()) if inner(cache).release.alive]


@contextlib.contextmanager
def making(model: ModelProxy) -> Iterator[KVCache]:
    """A handle to a cache that the block makes. A traceback would keep a failed one alive, so it is freed."""
    cache = KVCache(model)
    try:
        yield cache
    except BaseException:
        inner(cache).release()
        raise
