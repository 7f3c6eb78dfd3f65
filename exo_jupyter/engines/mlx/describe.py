"""What a layer holds and what can be done with it, in words for users."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from exo_jupyter.engines.cache_contents import (
    OWN_CACHE,
    RECURRENT_STATE,
    UNABLE_IF_OWN,
    UNABLE_IF_RECURRENT,
    rows_in_words,
)
from exo_jupyter.engines.mlx.cache_tensors import CacheTensors, NamedCache
from exo_jupyter.engines.mlx.dataflow import Dataflow
from exo_jupyter.engines.mlx.probes.probe_sites import ProbeSites
from exo_jupyter.protocol.model_spec import Ability, LayerFacts, Site

_BY_BLOCKS = "it attends to blocks of keys, and finds them by counting rows"
# These take a row's place for its position in plain Python arithmetic, which no trace shows.
_COUNT_ROWS = {"phi3small": _BY_BLOCKS, "afm7": "the model finds its queries' positions by counting rows"}
# The same logits come of other numbers at these sites than in transformers, which no trace shows either.
_UNLIKE_TRANSFORMERS: dict[str, dict[Site, str]] = {
    "falcon_h1": dict.fromkeys(
        ("queries", "keys", "values"), "their multipliers are applied later, to the scores and the output"
    ),
    "youtu_llm": dict.fromkeys(("queries", "keys"), "their dimensions are not in transformers' order"),
}


def describe(
    contents: CacheTensors,
    sites: ProbeSites,
    flow: Dataflow,
    config: Mapping[str, Any],
    maskable: Collection[int],
) -> LayerFacts:
    """`maskable` has the caches whose attention can be given a mask for each head."""
    main, unable = contents.main, _unable(contents, flow, config)
    if reason := unable.get("evict") or _obstacle_to_heads(contents, maskable):
        unable["evict_heads"] = reason
    return LayerFacts(
        rows="none" if main is None else "latent" if contents.latent else "keys",
        holds=_holds(contents, sites.key_layer),
        hidden=sites.hidden or int(config.get("hidden_size", 0)),
        heads=sites.heads,
        head_dim=sites.head_dim,
        kv_heads=main.layout.kv_heads if main else 0,
        window=min((part.layout.window for part in contents.parts if part.layout.window), default=0),
        unserved=_UNLIKE_TRANSFORMERS.get(config["model_type"], {}) | sites.unserved,
        unable=unable,
        key_dim=sites.key_dim,
        neurons=sites.neurons,
        experts=sites.experts,
    )


def can_evict(contents: Sequence[CacheTensors], flow: Dataflow, config: Mapping[str, Any]) -> bool:
    """Whether all layers can. The model's code then knows its rows only by their caches' masks."""
    return not any("evict" in _unable(each, flow, config) for each in contents)


def _holds(contents: CacheTensors, donor: int | None) -> str:
    own = [_words(part, contents) for part in contents.parts if not part.loose]
    if own:
        return ", and ".join(own)
    if donor is not None:
        return f"nothing: it reads the keys and values of layer {donor}"
    return "nothing of its own"


def _words(part: NamedCache, contents: CacheTensors) -> str:
    if part.layout.kind == "state":
        return RECURRENT_STATE
    if part.layout.kind == "own":
        return OWN_CACHE
    return rows_in_words(part.layout.window, is_main=part is contents.main, is_latent=contents.latent)


def _unable(contents: CacheTensors, flow: Dataflow, config: Mapping[str, Any]) -> dict[Ability, str]:
    kinds = {part.layout.kind for part in contents.parts}
    if "own" in kinds:
        return dict(UNABLE_IF_OWN)
    if "state" in kinds:
        return dict(UNABLE_IF_RECURRENT)
    obstacle = _obstacle_to_eviction(contents, flow, config) if kinds else None
    return {"evict": obstacle} if obstacle else {}


def _obstacle_to_heads(contents: CacheTensors, maskable: Collection[int]) -> str | None:
    if contents.latent:
        return "all of its heads share one latent, and its attention takes no mask of their own"
    if len(contents.parts) > 1:
        return "it holds more than one set of rows"
    if any(part.index not in maskable for part in contents.parts):
        return "its attention is computed in a way that takes no mask for each head"
    return None


def _obstacle_to_eviction(contents: CacheTensors, flow: Dataflow, config: Mapping[str, Any]) -> str | None:
    """Evicting moves rows, which is right only if all that depends on their places is the cache's mask."""
    if any(part.layout.chunked for part in contents.parts):
        return "it attends within chunks, and finds them by counting rows"
    if len(contents.parts) > 1 and flow.in_order and not contents.latent:
        return _BY_BLOCKS
    if config.get("model_file"):
        return "it runs the checkpoint's own code, which may take a row's place for its position"
    return _COUNT_ROWS.get(config["model_type"])
