"""Matches a checkpoint's tensors with a skeleton's parameters, and reads those that a shard needs."""

import copy
import re
from collections import defaultdict
from collections.abc import Callable, Collection
from functools import partial

import torch
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from exo_jupyter.engines.checkpoint.config_reader import Unsupported
from exo_jupyter.engines.checkpoint.folder import Checkpoint
from exo_jupyter.engines.checkpoint.tensor_names import is_spare
from exo_jupyter.engines.checkpoint.weight_files import OnProgress
from exo_jupyter.engines.torch.loading.skeleton import Model

_STORED = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "I64": torch.int64}


def check_tensors(model: Model, checkpoint: Checkpoint) -> None:
    """Raise unless every parameter is stored, and every stored tensor is used or known to be spare."""
    state = model.state_dict(keep_vars=True)
    made = _converted(
        model, checkpoint, state, lambda name: torch.empty(checkpoint.tensors[name].shape, device="meta")
    )
    found = {id(state[name]) for name in made}
    if missing := [name for name, each in state.items() if id(each) not in found and not is_spare(name)]:
        raise Unsupported(f"its files lack the tensor {missing[0]}")


def read_parameters(
    model: Model, checkpoint: Checkpoint, names: Collection[str], device: torch.device, report: OnProgress
) -> int:
    """Read these entries of the model's `state_dict`, and move its computed buffers. Returns their bytes."""
    state = model.state_dict(keep_vars=True)
    aliases = defaultdict(list)
    for name, each in state.items():
        aliases[id(each)].append(name)
    wanted = {alias for name in names for alias in aliases[id(state[name])]}
    plan = model._get_dtype_plan(model.config.dtype)  # noqa: SLF001
    held = {}
    for name, values in _converted(model, checkpoint, wanted, partial(_read, checkpoint)).items():
        dtype = next((plan[each] for each in plan if re.search(each, name)), state[name].dtype)
        values = values.to(device, dtype).contiguous()
        held[id(state[name])] = (
            nn.Parameter(values, False) if isinstance(state[name], nn.Parameter) else values
        )
    placed = {name: held[id(state[name])] for name in wanted}
    placed |= {name: each.to(device) for name, each in model.named_non_persistent_buffers()}
    for name, values in placed.items():
        path, _, leaf = name.rpartition(".")
        setattr(model.get_submodule(path), leaf, values)
    return sum(each.nbytes for each in held.values())


def _converted(
    model: Model, checkpoint: Checkpoint, wanted: Collection[str], read: Callable[[str], torch.Tensor]
) -> dict[str, torch.Tensor]:
    state, transforms = model.state_dict(), get_model_conversion_mapping(model)
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    groups: dict[str, WeightRenaming | WeightConverter] = {}
    for name in sorted(checkpoint.names, key=dot_natural_key):
        target, pattern = rename_source_key(name, renamings, converters, model.base_model_prefix, state)
        if target not in state and name in state:
            target, pattern = name, None
        if target in wanted:
            made = copy.deepcopy(by_pattern[pattern]) if pattern else WeightRenaming(name, target)
            groups.setdefault(target, made).add_tensor(target, name, pattern or name, partial(read, name))
    return {
        name: values[0] if isinstance(values, list) else values
        for target, group in groups.items()
        for name, values in group.convert(target, model=model, config=model.config).items()
    }


def _read(checkpoint: Checkpoint, name: str) -> torch.Tensor:
    info = checkpoint.require(name)
    data = torch.empty(info.nbytes, dtype=torch.uint8)
    with info.file.open("rb") as file:
        file.seek(info.offset)
        file.readinto(data.numpy())
    return data.view(_STORED[info.dtype]).view(info.shape)
