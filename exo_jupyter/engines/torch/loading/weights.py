"""Checks a checkpoint's tensors against a skeleton, and reads those that a shard needs."""

from collections.abc import Collection, Iterable
from functools import partial

import torch
from torch import nn

from exo_jupyter.engines.checkpoint.folder import Checkpoint
from exo_jupyter.engines.checkpoint.weight_files import OnProgress, TensorInfo
from exo_jupyter.engines.torch.loading.matching import Source, find_sources
from exo_jupyter.engines.torch.loading.skeleton import Model, aliases_of, initialise, place, text_part
from exo_jupyter.protocol.errors import LoadError

_STORED = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "BOOL": torch.bool}
_STORED |= {"U8": torch.uint8, "I8": torch.int8, "I16": torch.int16, "I32": torch.int32, "I64": torch.int64}
_CHUNK = 2**20  # values that are read at a time on their way to another type or device


def check_tensors(model: Model, checkpoint: Checkpoint) -> None:
    """From headers alone: that every tensor has a use, and every parameter a tensor of its shape and kind."""
    if checkpoint.tensors.keys() >= {*checkpoint.names}:  # or a file is damaged, and its rank says so
        _checked_sources(model, checkpoint, filter(text_part(model), model.state_dict()))


def read_parameters(
    model: Model, checkpoint: Checkpoint, names: Collection[str], device: torch.device, report: OnProgress
) -> int:
    """Read these entries of the model's `state_dict`, and move its computed buffers. Returns their bytes.

    They are copies, so a later change to a file does not reach them. Raises LoadError.
    """
    state = model.state_dict(keep_vars=True)
    sources, aliases = _checked_sources(model, checkpoint, names), aliases_of(state)
    wanted = {alias for name in names for alias in aliases[name]}
    total, done = sum(state[name].nbytes for name in {aliases[name][0] for name in names}), 0
    held: dict[str, torch.Tensor] = {}
    for source in sources:
        report("reading weights", min(done, total), total)
        where = torch.device("cpu") if source.converter else device
        read = partial(_read, checkpoint, state[source.target].dtype, where)
        for name, values in source.convert(model, read).items():
            if name in wanted:
                held[name] = _like(state[name], values, device)
                done += held[name].nbytes
    for name in wanted:
        # As in transformers, tied tensors that are stored with different values stay apart.
        first = next(held[alias] for alias in aliases[name] if alias in held)
        is_own = name in held and held[name] is not first and not torch.equal(held[name], first)
        place(model, name, held[name] if is_own else first)
    initialise(model)
    for name, buffer in list(model.named_non_persistent_buffers(remove_duplicate=False)):
        place(model, name, buffer.to(device))
    report("reading weights", total, total)
    return sum(each.nbytes for each in set(map(model.get_parameter_or_buffer, wanted)))


def _checked_sources(model: Model, checkpoint: Checkpoint, names: Iterable[str]) -> list[Source]:
    state, sources = model.state_dict(keep_vars=True), find_sources(model, checkpoint)
    aliases, needed = aliases_of(state), dict[str, Source]()
    for name in names:
        if sources.keys().isdisjoint(aliases[name]):
            if not checkpoint.index:
                checkpoint.require_headers()
            raise checkpoint.lacking(name)
        needed |= {sources[alias].target: sources[alias] for alias in aliases[name] if alias in sources}
    for source in needed.values():
        for name in source.stored:
            info = checkpoint.tensors.get(name) or checkpoint.require(name)
            _require_kind(checkpoint, info, state[source.target])
        for name, shape in source.shapes(model, checkpoint).items():
            if name not in state:
                checkpoint.refuse_unused(source.stored)
            checkpoint.require_shape(name, shape, state[name].shape)
    return list(needed.values())


def _require_kind(checkpoint: Checkpoint, info: TensorInfo, wanted: torch.Tensor) -> None:
    """A parameter that is stored as integers or in 8 bits is quantised, in a way that the config omits."""
    stored = _STORED.get(info.dtype)
    if stored is None or (wanted.is_floating_point() and not stored.is_floating_point):
        raise LoadError(
            f"The tensor {info.name} in {checkpoint.folder} is stored as {info.dtype}, which the torch "
            "engine does not unpack. Load the 16- or 32-bit model that it was made from."
        )


def _like(original: torch.Tensor, values: torch.Tensor, device: torch.device) -> torch.Tensor:
    values = values.to(device, original.dtype).contiguous()
    return nn.Parameter(values, requires_grad=False) if isinstance(original, nn.Parameter) else values


def _read(checkpoint: Checkpoint, dtype: torch.dtype, device: torch.device, name: str) -> torch.Tensor:
    """It takes no more memory than the result and one chunk."""
    info = checkpoint.require(name)
    values, stored = torch.empty(info.shape, dtype=dtype, device=device), _STORED[info.dtype]
    is_direct = stored == dtype and device.type == "cpu"
    staging = torch.empty(0 if is_direct else min(_CHUNK, values.numel()), dtype=stored)
    try:
        with info.file.open("rb") as file:
            file.seek(info.offset)
            for chunk in values.view(-1).split(_CHUNK):
                target = chunk if is_direct else staging[: len(chunk)]
                if file.readinto(target.view(torch.uint8).numpy()) != target.nbytes:
                    raise OSError("it has become shorter")
                if not is_direct:
                    chunk.copy_(target)
    except OSError as error:
        raise LoadError(
            f"{name} could not be read from {info.file} ({error}). Load the model again once that is whole."
        ) from None
    return values
