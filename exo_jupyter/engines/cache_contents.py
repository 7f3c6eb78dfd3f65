"""What a layer's cache holds, as every engine tells users of it and checks what is written to it."""

from collections.abc import Collection, Mapping

from exo_jupyter.protocol.arrays import Tensor
from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.model_spec import Ability

PLAIN_NAMES = ("keys", "values")
LATENT_NAMES = ("latent", "rotary_keys")
_FLOATS = ("float16", "bfloat16", "float32", "float64")

# For `LayerFacts.holds`, and what each rules out.
RECURRENT_STATE = "a recurrent state of a fixed size"
OWN_CACHE = "a cache of the model's own kind"
UNKNOWN_LAYOUT = "its cache is of the model's own kind, whose layout only the model knows"
UNABLE_IF_OWN: Mapping[Ability, str] = dict.fromkeys(("rewind", "evict", "reread", "save"), UNKNOWN_LAYOUT)
UNABLE_IF_RECURRENT: Mapping[Ability, str] = dict.fromkeys(
    ("rewind", "evict", "reread"),
    "its recurrent state sums up all tokens so far, and none can be taken out of it",
)


def rows_in_words(window: int, *, is_main: bool, is_latent: bool) -> str:
    """`is_main` says that they are the rows that the layer's attention looks at."""
    span = f"the last {window} tokens" if window else "every token"
    if not is_main:
        return f"a further set of rows for {span}"
    if is_latent:
        return f"a compressed latent for {span}, from which keys and values are made"
    return f"keys and values of {span}"


def check_names(layer: int, tensors: Collection[str], held: Collection[str]) -> None:
    if sorted(tensors) != sorted(held):
        raise RequestError(
            f"Layer {layer} holds the tensors {sorted(held)}, not {sorted(tensors)}. If these are from "
            "another engine, that lays out this model's cache in its own way: load the model on it."
        )


def check_fit(
    layer: int, name: str, tensor: Tensor, shape: tuple[int, ...], *, floating: bool = True
) -> None:
    if tuple(tensor.shape) != shape or (tensor.dtype in _FLOATS) != floating:
        raise RequestError(
            f"Layer {layer} holds {name} as {'floats' if floating else 'integers'} of the shape "
            f"{list(shape)}, not as {tensor.dtype} of the shape {list(tensor.shape)}."
        )
