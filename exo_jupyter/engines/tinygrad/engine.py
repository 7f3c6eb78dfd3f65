"""The `tinygrad` engine: one shard's weights, and the KV caches of its sequences."""

import weakref
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from exo_jupyter.engines.base import Engine, OnProgress, Segment, Shard
from exo_jupyter.engines.checkpoint.folder import Checkpoint
from exo_jupyter.engines.checkpoint.stored_tensor import plain_tensor
from exo_jupyter.engines.tinygrad.decoder import CHUNK, Decoder
from exo_jupyter.engines.tinygrad.jit import SharedArray
from exo_jupyter.engines.tinygrad.survey import EMBEDDING, FINAL_NORM, Shapes, read_architecture
from exo_jupyter.protocol.arrays import Boundary, Floats, Tensor
from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.model_spec import LayerFacts

_READ_ROWS = 1024  # of a matrix at a time, so that loading needs little more memory than the weights


class LayerCache(NamedTuple):
    """One sequence's keys and values in one layer. They are never changed, so forks can share them."""

    first: int  # the position of rows[0], which is 0 unless a window has moved on
    rows: Floats  # [positions, 2 * kv_heads, head_dim]

    @property
    def length(self) -> int:
        return self.first + len(self.rows)

    def before(self, position: int) -> Floats:
        return self.rows[: position - self.first]


class CacheMemory:
    """Counts the bytes of all caches. Those that forks share count once, until the last fork has gone."""

    nbytes = 0

    def keep(self, first: int, rows: Floats) -> LayerCache:
        rows = rows.copy()  # a view would keep alive the rows that were cut off
        self._add(rows.nbytes)
        weakref.finalize(rows, self._add, -rows.nbytes)
        return LayerCache(first, rows)

    def _add(self, nbytes: int) -> None:
        self.nbytes += nbytes


class TinygradEngine(Engine):
    """Runs a decoder in float32 on one thread, one segment after another."""

    name = "tinygrad"

    def __init__(self, checkpoint: Checkpoint, shard: Shard, report: OnProgress) -> None:
        self._model = model = read_architecture(checkpoint)
        self._decoder = Decoder(model)
        weights = _read_weights(checkpoint, model.shapes(shard.layers), report)
        self.weight_bytes = sum(each.array.nbytes for each in weights.values())
        self._layers = {
            layer: {name: weights[f"model.layers.{layer}.{name}"] for name in model.layer_shapes()}
            for layer in shard.layers
        }
        self._embedding = weights[EMBEDDING].array if shard.layers.start == 0 else None
        self._head = {}
        if shard.layers.stop == len(model.windows):
            self._head = {"norm.weight": weights[FINAL_NORM], "head.weight": weights[model.head]}
        self._empty = LayerCache(0, np.empty((0, 2 * model.kv_heads, model.head_dim), np.float32))
        self._caches: dict[int, dict[int, LayerCache]] = {}  # by sequence, then by layer
        self._memory = CacheMemory()
        self._compile(shard.layers.start, report)

    def forward(self, segments: Sequence[Segment]) -> list[Boundary | Floats | Exception]:
        results: list[Boundary | Floats | Exception] = []
        for segment in segments:
            try:
                results.append(self._run(segment))
            except Exception as error:  # it fails this request alone
                results.append(error)
        return results

    def free(self, sequence: int) -> None:
        self._caches.pop(sequence, None)

    def fork(self, source: int, target: int, length: int) -> None:
        self._caches[target] = {
            layer: cache._replace(rows=cache.before(length)) for layer, cache in self._caches[source].items()
        }

    def rewind(self, sequence: int, length: int) -> None:
        caches = self._caches[sequence]
        for layer, cache in caches.items():
            caches[layer] = self._memory.keep(cache.first, cache.before(length))

    def layer_facts(self, layer: int) -> LayerFacts:
        model, window = self._model, self._model.windows[layer]
        return LayerFacts(
            rows="keys",
            holds=f"keys and values of the last {window} tokens" if window else "keys and values",
            hidden=model.hidden,
            heads=model.heads,
            head_dim=model.head_dim,
            kv_heads=model.kv_heads,
            window=window,
            key_dim=model.head_dim,
            neurons=model.inner,
        )

    def cache_bytes(self, sequence: int | None = None) -> int:
        if sequence is None:
            return self._memory.nbytes
        return sum(cache.rows.nbytes for cache in self._caches.get(sequence, {}).values())

    def _run(self, segment: Segment) -> Boundary | Floats:
        hidden = self._inputs(segment)
        if segment.start == 0 and not segment.reread:
            self._caches[segment.sequence] = {}
        for layer in self._layers:
            if segment.depth is None or layer < segment.depth:
                hidden = self._run_layer(layer, segment, hidden)
        if self._head:
            return self._decoder.logits(self._head, hidden[list(segment.rows)])
        return Boundary((Tensor.of(hidden[None]),))

    def _inputs(self, segment: Segment) -> Floats:
        """[tokens, hidden], from the embedding or from the previous shard."""
        if self._embedding is not None:
            if outside := [token for token in segment.tokens if not 0 <= token < self._model.vocab]:
                raise RequestError(f"Token id {outside[0]} is outside the vocabulary.")
            return self._embedding[list(segment.tokens)]
        tensors = segment.hidden.tensors if segment.hidden else ()
        wanted, received = (1, len(segment.tokens), self._model.hidden), [each.shape for each in tensors]
        if received != [wanted]:
            raise RequestError(f"This shard needs one hidden state, {wanted}, but received {received}.")
        return tensors[0].floats().reshape(wanted[1:])

    def _run_layer(self, layer: int, segment: Segment, hidden: Floats) -> Floats:
        weights, window, start = self._layers[layer], self._model.windows[layer], segment.start
        caches = self._caches.get(segment.sequence, {})
        cache, output = caches.get(layer, self._empty), np.empty_like(hidden)
        if not (start + len(hidden) <= cache.length if segment.reread else start == cache.length):
            raise RequestError(f"A segment at {start} does not fit a sequence of {cache.length} tokens.")
        # A token that is reread sees the stored rows of those before it, so each must run alone.
        step = 1 if segment.reread else CHUNK
        for at in range(0, len(hidden), step):
            chunk, past = slice(at, at + step), cache.before(start + at)
            output[chunk], rows = self._decoder.layer(weights, hidden[chunk], start + at, past, window)
            if not segment.reread:
                gone = max(0, len(rows) - window) if window else 0
                cache = LayerCache(cache.first + gone, rows[gone:])
        if not segment.reread:
            caches[layer] = self._memory.keep(*cache)
        return output

    def _compile(self, layer: int, report: OnProgress) -> None:
        """Compile the usual kernels now, since rank 0 sizes its steps by how long they take."""
        for count in (1, CHUNK):
            report("compiling kernels", 0, 0)
            hidden = np.zeros((count, self._model.hidden), np.float32)
            self._decoder.layer(self._layers[layer], hidden, 0, self._empty.rows, 0)
            if self._head:
                self._decoder.logits(self._head, hidden)


def _read_weights(checkpoint: Checkpoint, shapes: Shapes, report: OnProgress) -> dict[str, SharedArray]:
    infos = [checkpoint.require(name) for name in shapes]
    weights, done, total = {}, 0, sum(info.nbytes for info in infos)
    for info in infos:
        report("reading weights", done, total)
        weights[info.name], stored = SharedArray(info.shape), plain_tensor(info)
        target = weights[info.name].array.reshape(-1, info.shape[-1])
        for at in range(0, len(target), _READ_ROWS):
            target[at : at + _READ_ROWS] = stored.read(range(len(target))[at : at + _READ_ROWS])
        done += info.nbytes
    return weights
