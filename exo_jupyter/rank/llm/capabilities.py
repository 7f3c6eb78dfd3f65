"""What a whole model can and cannot do, from the facts of its layers. Pure."""

from collections.abc import Callable, Sequence

import numpy as np

from exo_jupyter.protocol.errors import RequestError, no_such_adapter
from exo_jupyter.protocol.llm.held_rows import HeadMask
from exo_jupyter.protocol.llm.requests import AdapterChoice
from exo_jupyter.protocol.model_spec import Ability, LayerFacts, Site, layer_index


class ModelCapabilities:
    """Tells rank 0 whether the model can serve a request, and if not, why."""

    def __init__(
        self,
        layers: Sequence[LayerFacts],
        vocab_size: int,
        adapters: Sequence[str] = (),
        default_adapter: str = "",
    ) -> None:
        self.layers, self.vocab_size = layers, vocab_size
        self._adapters, self._default_adapter = adapters, default_adapter
        windows = [(facts.window, layer) for layer, facts in enumerate(layers) if facts.window]
        self._narrowest = min(windows, default=None)
        kv_heads = np.array([facts.kv_heads for facts in layers])
        self.heads = np.arange(max(1, *kv_heads)) < kv_heads[:, None]  # [layers, kv_heads]: those that exist
        self._unable: dict[Ability, str] = {}
        for layer, facts in reversed(list(enumerate(layers))):
            self._unable |= {ability: f"at layer {layer}, {why}" for ability, why in facts.unable.items()}

    def index(self, layer: int) -> int:
        return layer_index(layer, len(self.layers))

    def adapter(self, choice: AdapterChoice, held: str | None = None) -> str:
        """The adapter that a request runs with; "" for the base model. `held` is that of its cache."""
        if choice and choice not in self._adapters:
            raise no_such_adapter(choice, self._adapters)
        if held is not None and choice not in (None, held):
            made, asked = (f"the adapter {name!r}" if name else "the base model" for name in (held, choice))
            raise RequestError(
                f"This cache was made by {made}, so {asked} cannot go on from its rows. Leave out adapter, "
                f"or read its tokens anew: model.prefill(cache.tokens, adapter={choice or False!r})."
            )
        return next(each for each in (choice, held, self._default_adapter) if each is not None)

    def why_not(self, ability: Ability) -> str:
        """Why the model lacks this ability, as a clause, or "" if it has it."""
        return self._unable.get(ability, "")

    def why_fixed(self, length: int) -> str:
        """Why a sequence that has reached `length` cannot be shortened, or "" if it can."""
        return self.why_not("rewind") or self.why_partial(length)

    def longest_unfixed(self, length: int) -> int:
        """The greatest length, up to this one, from which a sequence can still be shortened."""
        return 0 if self.why_not("rewind") else min(length, self._narrowest[0] if self._narrowest else length)

    def why_partial(self, length: int) -> str:
        """Why a sequence that has reached `length` lacks some early rows, or "" if it has them all."""
        if self._narrowest and length > self._narrowest[0]:
            window, layer = self._narrowest
            return f"layer {layer} has a sliding window of {window:,} tokens, and has dropped earlier rows"
        return ""

    def completed(self, mask: HeadMask) -> HeadMask | None:
        """A mask whose missing heads follow a real one, and so decide nothing. None if all are alike."""
        real = mask[self.heads]
        return None if (real == real[0]).all() else np.where(self.heads[..., None], mask, real[0])

    def only_layer(self, site: Site) -> int | None:
        """The layer that a site goes with, if the model has it only once."""
        return {"embedding": 0, "logits": len(self.layers) - 1}.get(site)

    def shape(self, site: Site, layer: int) -> tuple[int, ...]:
        """As in `LayerFacts.shape`, and for the logits too."""
        return (self.vocab_size,) if site == "logits" else self.layers[layer].shape(site)

    def serving(self, site: Site, layers: Sequence[int] | None) -> list[int]:
        """The given layers, or else all that serve `site`. Never none."""
        return self.chosen(layers, f"has no {site!r} to look at", lambda facts: facts.unserved.get(site, ""))

    def with_rows(self, layers: Sequence[int] | None) -> list[int]:
        """The given layers, or else all that hold rows. Never none."""
        return self.chosen(
            layers, "has no rows", lambda facts: f"it holds {facts.holds}" * (facts.rows == "none")
        )

    def chosen(
        self, layers: Sequence[int] | None, lacks: str, objection: Callable[[LayerFacts], str]
    ) -> list[int]:
        given = range(len(self.layers)) if layers is None else [self.index(layer) for layer in layers]
        able = [layer for layer in given if not objection(self.layers[layer])]
        if not given:
            raise RequestError("layers is empty. Name at least one, or leave it out for all.")
        if not able or (layers is not None and len(able) < len(given)):
            layer = next(layer for layer in given if layer not in able)
            others = [index for index, facts in enumerate(self.layers) if not objection(facts)]
            remedy = f"Layers that have: {', '.join(map(str, others))}." if others else "No layer has."
            raise RequestError(f"Layer {layer} {lacks}: {objection(self.layers[layer])}. {remedy}")
        return able
