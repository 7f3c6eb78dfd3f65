"""Shows by value whether a PositionalCall gives sequences of different lengths the logits of one pass."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from exo_jupyter.engines.torch.kv_cache.layout import ByPosition, CacheLayout
from exo_jupyter.engines.torch.kv_cache.model_call import CachePlan, Lane, ModelCall
from exo_jupyter.engines.torch.kv_cache.positional_call import PositionalCall
from exo_jupyter.engines.torch.kv_cache.sequence_cache import SequenceCache
from exo_jupyter.engines.torch.loading.skeleton import Model, decoder_layers

_TOKENS = (7, 14, 21, 28, 4, 11)
_PROMPT = 3  # tokens
_TOLERANCE = 1e-3  # of the logits' spread. Rounding makes some 1e-5, and a fault 1e-1


def try_by_position(model: Model, layout: CacheLayout) -> ByPosition:
    """For a float32 model, which may have mock weights."""
    if any(slot.is_own for slot in layout.slots.values()):
        return None
    layers = range(len(decoder_layers(model)))
    context = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 0
    expected = model(input_ids=torch.tensor([_TOKENS])).logits[0]

    def run(way: ByPosition, caches: Sequence[SequenceCache], starts: Sequence[int], count: int) -> Tensor:
        """Each sequence's error, when it is given the tokens from its start on."""
        plan = CachePlan(replace(layout, by_position=way), model, layers, torch.device("cpu"))
        call = (PositionalCall if way else ModelCall)(plan, [Lane(x, x.length) for x in caches], count)
        places = torch.tensor(starts)[:, None] + torch.arange(count)
        with call.arguments() as arguments:
            logits = model(input_ids=torch.tensor(_TOKENS)[places], **arguments).logits
        errors: Tensor = (logits - expected[places]).abs().flatten(1).amax(1) / expected.std()
        return errors

    def is_right(way: ByPosition) -> bool:
        """The first batch has a sequence at the end of the context, which may change a RoPE for all."""
        long = prompt.fork()
        try:
            first = run(way, [_moved(prompt, context - 2), long], [_PROMPT] * 2, 2)[1]
            second = run(way, [prompt.fork(), long], [_PROMPT, long.length], 1)
        except Exception:  # it has looked at something Opaque
            return False
        return bool(first < _TOLERANCE and (second < _TOLERANCE).all())

    prompt = SequenceCache()
    run(None, [prompt], [0], _PROMPT)
    ways: tuple[ByPosition, ...] = ("stored", "packed")
    return next(filter(is_right, ways), None)


def _moved(cache: SequenceCache, length: int) -> SequenceCache:
    """A fork whose rows are the last of a sequence of this length."""
    twin = cache.fork()
    twin.length = max(length, cache.length)
    for rows in twin.rows.values():
        rows.length = twin.length
    return twin
