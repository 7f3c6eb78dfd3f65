"""What a layer holds and what can be done with it, in words for users."""

from exo_jupyter.engines.cache_contents import (
    OWN_CACHE,
    RECURRENT_STATE,
    UNABLE_IF_OWN,
    UNABLE_IF_RECURRENT,
    rows_in_words,
)
from exo_jupyter.engines.torch.kv_cache.layout import OUTSIDE, CacheLayout, Slot
from exo_jupyter.protocol.model_spec import Ability, LayerFacts


def describe(layout: CacheLayout, layer: int) -> LayerFacts:
    slots = [slot for slot in layout.slots.values() if layer in slot.writers or layer == slot.layer]
    index = layout.main_slot(layer)
    main = None if index is None else layout.slots[index]
    return LayerFacts(
        rows="none" if main is None else "latent" if main.is_latent else "keys",
        holds=", and ".join(words for slot in slots for words in _words(slot, main)) or "nothing of its own",
        hidden=0,
        kv_heads=main.kv_heads if main else 0,
        window=min((slot.window for slot in slots if slot.has_rows and slot.window), default=0),
        unable=_unable(layout, slots),
    )


def _words(slot: Slot, main: Slot | None) -> list[str]:
    words = [OWN_CACHE] if slot.is_own else [RECURRENT_STATE] if slot.recurrent else []
    if slot.has_rows:
        words.append(rows_in_words(slot.window, is_main=slot is main, is_latent=slot.is_latent))
    return words


def _unable(layout: CacheLayout, slots: list[Slot]) -> dict[Ability, str]:
    unable: dict[Ability, str] = {}
    if any(slot.is_own for slot in slots):
        unable |= UNABLE_IF_OWN
    elif any(slot.recurrent for slot in slots):
        unable |= UNABLE_IF_RECURRENT
    elif slots and not layout.by_position:
        unable["evict"] = "transformers' code for it may take a row's place for its position"
    if any(OUTSIDE in slot.writers for slot in slots):
        unable.setdefault("save", "the model also keeps a state outside its layers")
    if obstacle := unable.get("evict") or _obstacle_to_heads(layout, slots):
        unable["evict_heads"] = obstacle
    return unable


def _obstacle_to_heads(layout: CacheLayout, slots: list[Slot]) -> str | None:
    if any(slot.is_latent for slot in slots):
        return "all of its heads share one latent"
    if len(slots) > 1:
        return "it holds more than one set of rows"
    if slots and layout.by_position != "stored":
        return "its attention is computed in a way that takes no mask for each head"
    return None
