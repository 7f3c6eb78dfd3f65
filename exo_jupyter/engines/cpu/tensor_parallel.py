"""One rank's slice of a model in a tensor split: a narrower model, and where its weights lie in the whole."""

from dataclasses import replace

import msgspec

from exo_jupyter.engines.cpu.loading.shapes import Kept
from exo_jupyter.engines.cpu.spec import Mlp, Spec
from exo_jupyter.protocol.model_spec import Portion


def kv_heads(spec: Spec, portion: Portion) -> range:
    return range(*(head * spec.kv_heads // spec.heads for head in portion.heads))


def narrowed(spec: Spec, portion: Portion) -> Spec:
    """The Spec of one slice. The bias of a matrix whose results are summed goes to rank 0 alone."""
    layout = spec.layout
    once = {layout.output} if portion.heads[0] else set()
    return replace(
        spec,
        heads=len(range(*portion.heads)),
        kv_heads=len(kv_heads(spec, portion)),
        mlps=tuple(mlp.narrowed(_own(spec, mlp, portion)) for mlp in spec.mlps),
        vocab=len(range(*portion.vocabulary)),
        layout=replace(layout, biased=layout.biased - once),
    )


def kept(spec: Spec, portion: Portion) -> dict[str, Kept]:
    """What a slice keeps of each tensor that is divided, as it would be stored if none were quantised."""
    layout, heads, ours = spec.layout, range(*portion.heads), kv_heads(spec, portion)
    each = _qkv(spec, heads, ours)
    each[f"{layout.output}.weight"] = Kept(int(not layout.transposed), (_features(spec, heads),))
    for module, some in zip(layout.wide_norms, (heads, ours), strict=False):
        each[f"{module}.weight"] = Kept(0, (_features(spec, some),))
    layers = _in_layers(spec, [each | mlp.kept(_own(spec, mlp, portion)) for mlp in spec.mlps])
    return layers | dict.fromkeys([layout.embedding, spec.head], Kept(0, (range(*portion.vocabulary),)))


def reordered(spec: Spec) -> dict[str, Kept]:
    """Like `kept` for whole layers: the tensors whose outputs the kernels want in another order."""
    each = _qkv(spec, range(spec.heads), range(spec.kv_heads)) if spec.layout.qkv_by_head else {}
    return _in_layers(spec, [each] * spec.n_layers)


def _own(spec: Spec, mlp: Mlp, portion: Portion) -> Portion:
    """The portion in this MLP's own columns."""
    (start, stop), unit = portion.mlp, mlp.inner // spec.mlp_units
    return msgspec.structs.replace(portion, mlp=(start * unit, stop * unit))


def _qkv(spec: Spec, heads: range, ours: range) -> dict[str, Kept]:
    """The queries of `heads`, and then the keys and the values of `ours`."""
    layout, queries = spec.layout, _features(spec, heads)
    spans: list[tuple[range, ...]] = [(queries,), (_features(spec, ours),), (_features(spec, ours),)]
    if layout.qkv_by_head:
        spans = [tuple(_features(spec, range(1), 3 * head + part) for part in range(3) for head in heads)]
    elif len(layout.qkv) == 1:
        spans = [(queries, *(_features(spec, ours, spec.heads + skip) for skip in (0, spec.kv_heads)))]
    each: dict[str, Kept] = {}
    for module, some in zip(layout.qkv, spans, strict=True):
        each |= {f"{module}.weight": Kept(int(layout.transposed), some), f"{module}.bias": Kept(0, some)}
    return each


def _features(spec: Spec, heads: range, after: int = 0) -> range:
    return range((after + heads.start) * spec.head_dim, (after + heads.stop) * spec.head_dim)


def _in_layers(spec: Spec, layers: list[dict[str, Kept]]) -> dict[str, Kept]:
    prefix = spec.layout.layers
    return {f"{prefix}.{layer}.{name}": each[name] for layer, each in enumerate(layers) for name in each}
