"""One rank's slice of a model in a tensor split: a narrower model, and where its weights lie in the whole."""

from dataclasses import replace
from typing import NamedTuple

from exo_jupyter.engines.cpu.spec import Spec
from exo_jupyter.protocol.model_spec import Portion


class Kept(NamedTuple):
    """What is used of a tensor: these spans along one axis, end to end."""

    axis: int
    spans: tuple[range, ...]

    def shape(self, whole: tuple[int, ...]) -> tuple[int, ...]:
        return (*whole[: self.axis], sum(map(len, self.spans)), *whole[self.axis + 1 :])

    def scaled(self, size: int, whole: int) -> "Kept":
        """For a tensor that has `size` entries, such as packed words or scales, for `whole` of these."""
        if any(edge * size % whole for span in self.spans for edge in (span.start, span.stop)):
            raise ValueError(f"The slice {self.spans} cuts through a quantisation group.")
        return Kept(
            self.axis, tuple(range(s.start * size // whole, s.stop * size // whole) for s in self.spans)
        )


def kv_heads(spec: Spec, portion: Portion) -> range:
    return range(*(head * spec.kv_heads // spec.heads for head in portion.heads))


def narrowed(spec: Spec, portion: Portion) -> Spec:
    """The Spec of one slice. The biases of the two matrices whose results are summed go to rank 0 alone."""
    layout = spec.layout
    once = {layout.output, layout.down} if portion.heads[0] else set()
    return replace(
        spec,
        heads=len(range(*portion.heads)),
        kv_heads=len(kv_heads(spec, portion)),
        intermediate=len(range(*portion.mlp)),
        vocab=len(range(*portion.vocabulary)),
        layout=replace(layout, biased=layout.biased - once),
    )


def kept(spec: Spec, portion: Portion) -> dict[str, Kept]:
    """What a slice keeps of each tensor that is divided, as it would be stored if none were quantised."""
    layout, size, mlp, ours = spec.layout, spec.head_dim, range(*portion.mlp), kv_heads(spec, portion)

    def features(heads: range, after: int = 0) -> range:
        return range((after + heads.start) * size, (after + heads.stop) * size)

    queries = features(range(*portion.heads))
    qkv: list[tuple[range, ...]] = [(queries,), (features(ours),), (features(ours),)]
    if len(layout.qkv) == 1:
        qkv = [(queries, features(ours, spec.heads), features(ours, spec.heads + spec.kv_heads))]
    each = {
        f"{module}.weight": Kept(int(not layout.transposed), (span,))
        for module, span in [(layout.output, queries), (layout.down, mlp)]
    }
    for module, spans in [*zip(layout.qkv, qkv, strict=True), *((module, (mlp,)) for module in layout.up)]:
        each |= {f"{module}.weight": Kept(int(layout.transposed), spans), f"{module}.bias": Kept(0, spans)}
    layers = {
        f"{layout.layers}.{layer}.{name}": each[name] for layer in range(spec.n_layers) for name in each
    }
    return layers | dict.fromkeys([layout.embedding, spec.head], Kept(0, (range(*portion.vocabulary),)))
