"""Steps that move a decoder into a multimodal model's wrapper, or out of one."""

from collections.abc import Callable

from exo_jupyter.engines.mlx.corrections.correction import Config, Weights, renamed


def bare_names(weights: Weights, _: Config) -> Weights:
    """As in a decoder by itself, from each of the places that transformers and mlx-vlm have given it."""
    return renamed(
        weights, (r"^(model\.)?language_model\.(model\.)?", "model."), (r"^model\.lm_head", "lm_head")
    )


def wrapped_names(weights: Weights, config: Config) -> Weights:
    """As in nearly all of mlx-lm's wrappers."""
    return renamed(bare_names(weights, config), ("^", "language_model."))


def wrapped_in(model_type: str) -> Callable[[Config], Config]:
    """For a decoder that mlx-lm has only within this wrapper."""
    return lambda arguments: {"text_config": arguments} | arguments | {"model_type": model_type}


def unwrapped(arguments: Config) -> Config:
    """For a decoder that mlx-lm has only by itself. The wrapper may say how it is quantised."""
    outer = {name: value for name, value in arguments.items() if name.startswith("quantiz")}
    decoder: Config = arguments["text_config"]
    return decoder | outer
