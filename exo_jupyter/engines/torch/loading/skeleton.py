"""Builds transformers' own model for a checkpoint, with parameters that take no memory."""

import threading
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import nn
from transformers import AutoModel
from transformers.core_model_loading import build_glob_alternation
from transformers.utils import ContextManagers

from exo_jupyter.engines.checkpoint.config_reader import Unsupported
from exo_jupyter.engines.checkpoint.folder import Checkpoint
from exo_jupyter.engines.checkpoint.tensor_names import is_spare
from exo_jupyter.engines.torch.loading.architecture import Config, architecture
from exo_jupyter.engines.torch.loading.devices import compute_dtype
from exo_jupyter.engines.torch.recurrence import limit_time_steps
from exo_jupyter.protocol.model_spec import Dtype

Model = Any  # a PreTrainedModel with a head

# How the code is run is ours to choose. A config could even name an attention to fetch from the Hub.
_HOW_TO_RUN = {
    "_attn_implementation": "eager",
    "_experts_implementation": None,
    "fusion_config": None,
    "gradient_checkpointing": False,
    "output_attentions": False,
    "output_hidden_states": False,
    "output_router_logits": False,
    "return_dict": True,
    "use_cache": True,
}
_UNSET = 101  # what a buffer holds until it is computed
_building = threading.RLock()  # transformers meanwhile changes PyTorch's defaults for the whole process


def skeleton(checkpoint: Checkpoint, dtype: Dtype = "auto", trust_remote_code: bool = False) -> Model:
    """The model as `from_pretrained` makes it, but with all that a checkpoint stores on the meta device.

    Buffers that are computed, such as RoPE's frequencies, are on the CPU. Raises Unsupported.
    """
    try:
        with _building:
            model = _build(*architecture(checkpoint, trust_remote_code), compute_dtype(checkpoint, dtype))
            _keep_in_float32(model)
            _tie(model, checkpoint.description.tied or checkpoint.stores_only_head)
            _compute_buffers(model)
            limit_time_steps(model)
    except (Unsupported, MemoryError):
        raise
    except Exception as error:  # model code checks little, and meets a bad config with any exception
        cause = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
        if trust_remote_code and "auto_map" in checkpoint.written:
            raise Unsupported(
                f"its own code fails ({cause}). Without trust_remote_code, transformers' code runs, "
                "if there is any"
            ) from error
        raise Unsupported(f"transformers cannot build it from its config ({cause})") from error
    return model.eval().requires_grad_(False)


def layer_lists(model: Model) -> dict[str, nn.ModuleList]:
    """The lists that have an entry for each decoder layer, by path. Few models have more than one."""
    is_text = text_part(model)
    lists = {path: each for path, each in model.named_modules() if isinstance(each, nn.ModuleList)}
    outermost = [path for path in lists if not any(path.startswith(f"{other}.") for other in lists)]
    sizes = {path: sum(map(torch.numel, lists[path].parameters())) for path in filter(is_text, outermost)}
    ordered = sorted(sizes, key=sizes.__getitem__, reverse=True)
    if not ordered:
        raise Unsupported("its model has no list of layers")
    stated = model.config.get_text_config().to_dict().get("num_hidden_layers")
    length = len(next((lists[path] for path in ordered if len(lists[path]) == stated), lists[ordered[0]]))
    return {path: lists[path] for path in ordered if len(lists[path]) == length}


def decoder_layers(model: Model) -> nn.ModuleList:
    return next(iter(layer_lists(model).values()))


def text_part(model: Model) -> Callable[[str], bool]:
    """Tells whether a module or a tensor, by its name, serves text: it is not in a tower or its projector."""
    if model.config.get_text_config() is model.config:
        return lambda name: not is_spare(name)
    parts = (model.get_decoder(), model.get_input_embeddings(), model.get_output_embeddings())
    paths = tuple(f"{path}." if path else "" for path, each in model.named_modules() if each in parts)
    return lambda name: f"{name}.".startswith(paths) and not is_spare(name)


def aliases_of(state: dict[str, torch.Tensor]) -> dict[str, list[str]]:
    """For each name, all the names of its tensor."""
    by_tensor = defaultdict(list)
    for name, tensor in state.items():
        by_tensor[id(tensor)].append(name)
    return {name: by_tensor[id(tensor)] for name, tensor in state.items()}


def place(model: Model, name: str, values: torch.Tensor) -> None:
    """Put `values` in the place of a parameter or a buffer."""
    path, _, leaf = name.rpartition(".")
    setattr(model.get_submodule(path), leaf, values)


def initialise(model: Model) -> None:
    """The last step of `from_pretrained`. It computes buffers, and in a few families resets a stored row."""
    for tensor in model.state_dict(keep_vars=True).values():
        tensor._is_hf_initialized = True  # noqa: SLF001
    for module in model.modules():
        module._is_hf_initialized = False  # noqa: SLF001
    with _building:
        model.initialize_weights()


def _build(kind: Any, config: Config, dtype: torch.dtype) -> Model:
    _configure(config, dtype)
    contexts = kind.get_init_context(dtype, False, False, False, config)
    with (
        ContextManagers(contexts),
        mock.patch.object(AutoModel, "from_config", partial(_part, AutoModel.from_config)),
    ):
        return kind(config)


def _configure(config: Config, dtype: torch.dtype) -> None:
    config.dtype = dtype
    for name, value in _HOW_TO_RUN.items():
        if hasattr(config, name):
            setattr(config, name, value)
    for part in filter(None, (getattr(config, name, None) for name in config.sub_configs)):
        _configure(part, dtype)


def _part(make: Callable[..., nn.Module], config: Config, **options: Any) -> nn.Module:
    """A part of a multimodal model. Text can do without a tower that needs another package, such as timm."""
    try:
        return make(config, **options)
    except ImportError:
        if hasattr(config, "max_position_embeddings"):  # it is the decoder
            raise
        return nn.Module()


def _keep_in_float32(model: Model) -> None:
    if plan := model._get_dtype_plan(model.config.dtype):  # noqa: SLF001
        pattern, *_ = build_glob_alternation(list(plan))
        for name, tensor in model.state_dict(keep_vars=True).items():
            if pattern.search(name):
                tensor.data = torch.empty(tensor.shape, dtype=torch.float32, device="meta")


def _tie(model: Model, tied: bool) -> None:
    """The description has settled whether the head is the embedding. The config's flag may tie more."""
    head = model.get_output_embeddings()
    own = getattr(head, "weight", None)
    model.tie_weights(recompute_mapping=False)
    if own is None:
        return
    embedding = model.get_input_embeddings().weight
    head.weight = embedding if tied and own.shape == embedding.shape else own


def _compute_buffers(model: Model) -> None:
    """transformers has them computed by `_init_weights`, and leaves garbage in any that this forgets."""
    buffers = model.named_non_persistent_buffers(remove_duplicate=False)
    blanks = {name: torch.full_like(buffer, _UNSET, device="cpu") for name, buffer in buffers}
    for name, blank in blanks.items():
        place(model, name, blank)
    initialise(model)
    is_text = text_part(model)
    for name, blank in blanks.items():
        is_untouched = model.get_buffer(name) is blank and not blank._version  # noqa: SLF001
        if is_text(name) and is_untouched and blank.numel() and (blank == blank.new_tensor(_UNSET)).all():
            raise Unsupported(f"its code leaves the buffer {name} without values when it is loaded")
