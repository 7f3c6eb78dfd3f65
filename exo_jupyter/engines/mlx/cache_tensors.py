"""What each layer's caches contain, under names that do not depend on the split."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.mla import MultiLinear, QuantizedMultiLinear

from exo_jupyter.engines.cache_contents import LATENT_NAMES, PLAIN_NAMES, check_fit, check_names
from exo_jupyter.engines.mlx import boundary
from exo_jupyter.engines.mlx.dataflow import Dataflow, structure_of
from exo_jupyter.engines.mlx.kv_cache import rows
from exo_jupyter.engines.mlx.kv_cache.pruned import resized
from exo_jupyter.engines.mlx.kv_cache.sequence_caches import CacheLayout, SequenceCaches, named_arrays
from exo_jupyter.protocol.arrays import Floats, Tensor
from exo_jupyter.protocol.errors import RequestError

_ROWS = ("keys", "values")


@dataclass(frozen=True)
class NamedCache:
    """One cache, as a layer reads and writes it."""

    index: int  # in the order of `sequence_caches.flatten`
    layout: CacheLayout
    names: dict[str, str]  # of each of its fields, as a tensor
    loose: bool  # whether the model keeps it outside its layers


@dataclass(frozen=True)
class CacheTensors:
    """Reads and writes one layer's caches as named tensors."""

    layer: int
    parts: list[NamedCache]
    main: NamedCache | None  # the one whose rows attention looks at
    latent: bool

    def read(self, caches: SequenceCaches) -> dict[str, Tensor]:
        return {name: boundary.to_tensor(array) for name, array in self._arrays(caches)}

    def norms(self, caches: SequenceCaches) -> tuple[Floats, Floats]:
        if self.main is None:
            raise RequestError(f"Layer {self.layer} holds no keys or values.")
        keys, values = _rows(caches, self.main.index)
        return _lengths(keys), _lengths(keys if self.latent else values)

    def write(self, caches: SequenceCaches, tensors: Mapping[str, Tensor]) -> None:
        """It changes nothing unless all of them fit."""
        check_names(self.layer, tensors, [name for part in self.parts for name in part.names.values()])
        fitted = [self._fields(part, caches, tensors) for part in self.parts]
        for part, arrays in zip(self.parts, fitted, strict=True):
            cache = caches.single[part.index]
            if part.layout.kind == "rows":
                positions = rows.held_positions(cache, caches.length)
                keys, values = (
                    row_format.encode(arrays[field][None, :, : positions.shape[-1]])
                    for field, row_format in zip(_ROWS, caches.plan.formats[part.index], strict=True)
                )
                rows.fill(cache, keys, values, positions, caches.length)
            else:
                typed = {field: array.astype(part.layout.fields[field][1]) for field, array in arrays.items()}
                cache.cache = [typed.get(f"cache.{slot}") for slot in range(len(cache.cache))]
            mx.eval(named_arrays(cache))

    def _arrays(self, caches: SequenceCaches) -> Iterator[tuple[str, mx.array]]:
        for part in self.parts:
            if part.layout.kind == "rows":
                fields = dict(zip(_ROWS, _rows(caches, part.index), strict=True))
            else:
                fields = named_arrays(caches.single[part.index])
            yield from ((part.names.get(field, field), array) for field, array in fields.items())

    def _fields(
        self, part: NamedCache, caches: SequenceCaches, tensors: Mapping[str, Tensor]
    ) -> dict[str, mx.array]:
        if part.layout.kind == "own":
            raise RequestError(
                f"Layer {self.layer} has a cache of the model's own kind, which cannot be set."
            )
        arrays = {}
        for field, (shape, dtype) in part.layout.fields.items():
            if part.layout.kind == "rows":
                shape = (shape[1], caches.fullest(part.index), shape[3])
            elif not mx.issubdtype(dtype, mx.floating):  # the latest tokens, of which there may be fewer
                shape = (*shape[:-1], *tensors[part.names[field]].shape[-1:])
            name = part.names[field]
            check_fit(self.layer, name, tensors[name], shape, floating=mx.issubdtype(dtype, mx.floating))
            arrays[field] = boundary.to_array(tensors[name])
        return arrays


def contents_of(flow: Dataflow, layers: list[nn.Module]) -> list[CacheTensors]:
    """What each layer holds. All ranks keep the caches of no layer, so they go with each that begins one."""
    firsts = {0, *structure_of(flow).cuts}
    return [_contents(flow, index, layer, index in firsts) for index, layer in enumerate(layers)]


def _contents(flow: Dataflow, index: int, layer: nn.Module, with_loose: bool) -> CacheTensors:
    used = [(number, use) for number, use in enumerate(flow.caches) if use.layout.fields]
    own = [(number, use.layout) for number, use in used if min(use.layers, default=None) == index]
    first = next((number for number, layout in own if layout.kind == "rows"), None)
    latent = first is not None and _is_latent(layer, flow.caches[first].layout)
    main = None
    parts = []
    for order, (number, layout) in enumerate(own):
        if number == first:
            keys, values = LATENT_NAMES if latent else PLAIN_NAMES
            parts.append(main := NamedCache(number, layout, {"keys": keys, "values": values}, loose=False))
        else:
            parts.append(NamedCache(number, layout, _names(f"part{order}", layout), loose=False))
    for number, use in used:
        if with_loose and not use.layers:
            parts.append(NamedCache(number, use.layout, _names(f"model{number}", use.layout), loose=True))
    return CacheTensors(index, parts, main, latent)


def _names(prefix: str, layout: CacheLayout) -> dict[str, str]:
    return {
        field: f"{prefix}_{field.replace('cache.', 'state').replace('.', '_')}" for field in layout.fields
    }


def _is_latent(layer: nn.Module, layout: CacheLayout) -> bool:
    """A latent has one head, and is expanded by a matrix for each head of queries."""
    expands = any(isinstance(module, MultiLinear | QuantizedMultiLinear) for module in layer.modules())
    return expands and layout.kv_heads == 1


def _rows(caches: SequenceCaches, index: int) -> list[mx.array]:
    """A cache's keys and values, decoded: [kv_heads, rows, width]. A head with fewer rows ends in zeros."""
    positions = rows.held_positions(caches.single[index], caches.length)
    stored = rows.gather(caches.single[index], positions)
    arrays = [form.decode(array) for form, array in zip(caches.plan.formats[index], stored, strict=True)]
    if caches.is_by_head:
        is_row, fullest = mx.array(positions >= 0)[..., None], caches.fullest(index)
        arrays = [resized(mx.where(is_row, array, 0), array.shape[2], fullest) for array in arrays]
    return [array[0] for array in arrays]


def _lengths(vectors: mx.array) -> Floats:
    return boundary.to_host(mx.linalg.norm(vectors.astype(mx.float32), axis=-1))
