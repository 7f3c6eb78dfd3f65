"""Whether a model would fit, going by its card. A plan knows better, but has to fetch the model's headers."""

from collections.abc import Mapping

from exo_jupyter.planning.costs import TOKENIZER_BYTES
from exo_jupyter.plugins.registry import declarations
from exo_jupyter.protocol.cards import Fit, ModelCard
from exo_jupyter.protocol.model_spec import CACHE_BLOCK

_HEAD_BYTES = 2 * 128 * 2  # a key and a value for one token: 128 numbers of 16 bits, or 64 of 32
_WORK_BYTES = 4 * 14  # for each token and unit of hidden size, if the MLP is four times as wide


def estimate(card: ModelCard, usable: Mapping[str, int]) -> Fit:
    """Whether a card's model fits each host's `usable` memory. As in a plan, the shortest context will do."""
    if card.bytes is None:
        return Fit(card, None)
    left = card.layers or 1  # without their number, it has to fit on one host
    layer = -(-card.bytes // left) + (card.kv_heads or 0) * _HEAD_BYTES * CACHE_BLOCK
    usual = (each.costs.process_bytes for each in declarations().values() if each.auto and not each.extra)
    overhead = int(max(usual) + TOKENIZER_BYTES) + (card.hidden_size or 0) * _WORK_BYTES * CACHE_BLOCK
    used, spare = [], -overhead
    for host in sorted(usable, key=lambda host: -usable[host]):
        room = usable[host] - overhead
        spare = max(spare, room % layer if room > 0 else room)
        if room >= layer:
            left -= room // layer
            used.append(host)
        if left <= 0:
            return Fit(card, True, tuple(used))
    return Fit(card, False, shortfall=left * layer - spare)
