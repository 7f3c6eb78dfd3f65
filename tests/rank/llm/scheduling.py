"""What the tests of the scheduler and of the KV cache manager share."""

from dataclasses import dataclass

from exo_jupyter.protocol.messages.rank import Limits
from exo_jupyter.protocol.model_spec import CacheBudget, CacheCost, LayerFacts

BLOCK = 4


@dataclass(eq=False)
class Client:
    """The state of a request."""

    client: int = 0
    number: int = 0
    is_halted: bool = False
    is_urgent: bool = False
    suspect: bool = False


def model_of(ranks=1, room=10**9, kv_heads=1, vocab_size=100, **facts):
    """The limits and the layers of a model with one layer on each rank, and a byte for each head's row."""
    cost = CacheCost(kv_heads, block=BLOCK, is_shared=True)
    budgets = tuple(CacheBudget(room, (cost,), (rank,)) for rank in range(ranks))
    limits = Limits(context=10**5, positions=10**5, vocab_size=vocab_size, chunk=2048, budgets=budgets)
    return limits, [LayerFacts("keys", "keys", 8, kv_heads=kv_heads, **facts)] * ranks
