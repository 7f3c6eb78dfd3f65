"""Shows by value whether a model gives the same logits in a PositionalCall as in transformers' own way."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from exo_jupyter.engines.torch.kv_cache.layout import ByPosition, CacheLayout
from exo_jupyter.engines.torch.kv_cache.model_call import CachePlan, Lane, ModelCall
from exo_jupyter.engines.torch.kv_cache.positional_call import PositionalCall
from exo_jupyter.engines.torch.kv_cache.sequence_cache import SequenceCache

_PROMPT, _PAIR, _SINGLE = [7, 14, 21], [28, 4], [11]
_TOLERANCE = 1e-3  # of the logits' spread. Rounding makes some 1e-5, and a fault 1e-1


def try_by_position(layout: CacheLayout, model: Any, layers: Sequence[nn.Module]) -> ByPosition:
    """For a float32 model, which may have mock weights."""
    if any(slot.is_own for slot in layout.slots.values()):
        return None

    def run(way: ByPosition, caches: list[SequenceCache], tokens: list[int]) -> Tensor:
        plan = CachePlan(replace(layout, by_position=way), layers, range(len(layers)), torch.device("cpu"))
        lanes = [Lane(each, each.length) for each in caches]
        with (PositionalCall if way else ModelCall)(plan, lanes, len(tokens)).arguments() as arguments:
            logits: Tensor = model(input_ids=torch.tensor([tokens] * len(lanes)), **arguments).logits
        return logits

    short = SequenceCache()
    run(None, [short], _PROMPT)
    long = short.fork()
    pair = run(None, [long], _PAIR)
    singles = torch.cat([run(None, [each.fork()], _SINGLE) for each in (short, long)])
    context = getattr(model.config.get_text_config(), "max_position_embeddings", 0) or 0

    def is_right(way: ByPosition) -> bool:
        """The second batch has a sequence at the end of the context, which may change a RoPE for all."""
        return _agree(lambda: run(way, [short.fork(), long.fork()], _SINGLE), singles) and _agree(
            lambda: run(way, [_moved(long, context - len(_PAIR)), short.fork()], _PAIR)[1:], pair
        )

    ways: tuple[ByPosition, ...] = ("stored", "packed")
    return next(filter(is_right, ways), None)


def _moved(cache: SequenceCache, length: int) -> SequenceCache:
    """A fork whose rows are the last of a sequence of this length."""
    twin = cache.fork()
    twin.length = max(length, cache.length)
    for rows in twin.rows.values():
        rows.length = twin.length
    return twin


def _agree(run: Callable[[], Tensor], expected: Tensor) -> bool:
    try:
        found = run()
    except Exception:  # it has looked at something Opaque
        return False
    return found.shape == expected.shape and bool(
        (found - expected).abs().max() < _TOLERANCE * expected.std()
    )
