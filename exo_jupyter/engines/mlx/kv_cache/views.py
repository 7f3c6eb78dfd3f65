"""What the model is given in place of a cache whose rows are encoded, or differ by head."""

import weakref
from collections.abc import Callable
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import CacheList

from exo_jupyter.engines.mlx.kv_cache.encoding import Formats
from exo_jupyter.engines.mlx.kv_cache.pruned import HeadCache, Mask
from exo_jupyter.engines.mlx.kv_cache.rows import Cache

# The views of HeadCaches, by the id of keys that they have handed out, for as long as those live.
_owners: dict[int, "CacheView"] = {}


class CacheView:
    """Encodes rows on their way in and decodes them on their way out. The stored arrays are out of reach.

    Attributes:
        awaits_attention: Whether it has handed out rows by head, and no attention has taken their mask.
    """

    __slots__ = ("_formats", "awaits_attention", "cache")

    def __init__(self, cache: Cache, formats: Formats) -> None:
        self.cache, self._formats, self.awaits_attention = cache, formats, False

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.cache)  # for `isinstance`

    def __getattr__(self, name: str) -> Any:
        if name in ("keys", "values", "state"):
            raise TypeError(f"The model's code reads the {name} of its cache directly.")
        return getattr(self.cache, name)

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[mx.array, mx.array]:
        of_keys, of_values = self._formats
        return self._handed_out(*self.cache.update_and_fetch(of_keys.encode(keys), of_values.encode(values)))

    def keys_and_values(self) -> tuple[mx.array, mx.array]:
        return self._handed_out(*self.cache.keys_and_values())

    def _handed_out(self, keys: mx.array, values: mx.array) -> tuple[mx.array, mx.array]:
        of_keys, of_values = self._formats
        keys = of_keys.decode(keys).astype(of_keys.dtype)
        if isinstance(self.cache, HeadCache):
            self.awaits_attention, _owners[id(keys)] = True, self
            weakref.finalize(keys, _owners.pop, id(keys), None)
        return keys, of_values.decode(values).astype(of_values.dtype)


def replaced(caches: Any, replace: Callable[[Cache], Cache]) -> Any:
    """A model's list of caches, with another in the place of each single one."""
    if isinstance(caches, CacheList):
        return CacheList(*replaced(caches.caches, replace))
    if isinstance(caches, list | tuple):
        return type(caches)(replaced(cache, replace) for cache in caches)
    return None if caches is None else replace(caches)


def mask_for(queries: mx.array, keys: mx.array, given: Mask) -> Mask:
    """The mask that attention really takes: that of the HeadCache whose keys these are, or else `given`."""
    view = _owners.get(id(keys))
    if view is None:
        return given
    view.awaits_attention = False
    mask: Mask = view.cache.own_mask(*queries.shape[1:3])
    return mask


def _mask_by_head() -> None:
    """Once and for all, since the passes of a batch take turns, and none could take the patch off again."""
    attend = mx.fast.scaled_dot_product_attention

    def masked(q: mx.array, k: mx.array, v: mx.array, *, mask: Mask = None, **options: Any) -> mx.array:
        return attend(q, k, v, mask=mask_for(q, k, mask), **options)

    mx.fast.scaled_dot_product_attention = masked


_mask_by_head()
