"""Finds the stored tensors that make each parameter, by transformers' own renamings and conversions."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from exo_jupyter.engines.checkpoint.folder import Checkpoint
from exo_jupyter.engines.checkpoint.tensor_names import is_spare
from exo_jupyter.engines.torch.loading.skeleton import Model
from exo_jupyter.protocol.errors import LoadError


@dataclass
class Source:
    """Stored tensors that together make one parameter or, seldom, several."""

    target: str  # the first of those
    converter: Any  # a WeightConverter; None if one tensor is taken as it is
    stored: dict[str, str] = field(default_factory=dict)  # for each name, the pattern that it matched

    def convert(self, model: Model, read: Callable[[str], torch.Tensor]) -> dict[str, torch.Tensor]:
        """The parameters by name, from the tensors that `read` gives."""
        if self.converter is None:
            return {self.target: read(*self.stored)}
        converter = copy.deepcopy(self.converter)
        for name, pattern in self.stored.items():
            converter.add_tensor(self.target, name, pattern, partial(read, name))
        made = converter.convert(self.target, model=model, config=model.config)
        return {name: each[0] if isinstance(each, list) else each for name, each in made.items()}

    def shapes(self, model: Model, checkpoint: Checkpoint) -> dict[str, torch.Size]:
        """Those of `convert`'s results, from the headers. Raises LoadError."""
        try:
            made = self.convert(
                model, lambda name: torch.empty(checkpoint.tensors[name].shape, device="meta")
            )
        except Exception as error:  # the conversions check nothing
            raise LoadError(
                f"The tensors of {checkpoint.folder} that make {self.target}, such as "
                f"{next(iter(self.stored))}, do not fit together ({error}). Download or convert it again."
            ) from None
        return {name: each.shape for name, each in made.items()}


def find_sources(model: Model, checkpoint: Checkpoint) -> dict[str, Source]:
    """The source of each entry of the `state_dict` that has one. Raises LoadError for a tensor without a use.

    It goes by the index too, so it also finds those in files that are not here.
    """
    state, sources, unused = model.state_dict(), dict[str, Source](), dict[str, str]()
    # Emu3's wrapper saves its decoder under a name that the decoder's own class does not know.
    is_unwrapped = not any("text_model." in name for name in state)
    transforms = get_model_conversion_mapping(model, {r"^text_model\.": ""} if is_unwrapped else None)
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    spare = set(filter(is_spare, {**checkpoint.index, **checkpoint.tensors}))
    for name in sorted([*checkpoint.names, *spare], key=dot_natural_key):
        target, pattern = rename_source_key(name, renamings, converters, model.base_model_prefix, state)
        if target not in state and name in state:
            target, pattern = name, None
        if target in state:
            source = sources.setdefault(target, Source(target, by_pattern.get(pattern)))
            if source.stored and not (source.converter and source.converter is by_pattern.get(pattern)):
                raise _ambiguous(checkpoint, next(iter(source.stored)), name)
            source.stored[name] = pattern
        elif name not in spare:
            unused[target] = name
    checkpoint.refuse_unused([unused[target] for target in _unexpected(model, set(unused))])
    for source in list(sources.values()):
        for name in _further_targets(model, checkpoint, source):
            if sources.setdefault(name, source) is not source:
                raise _ambiguous(checkpoint, next(iter(source.stored)), next(iter(sources[name].stored)))
    return sources


def _unexpected(model: Model, names: set[str]) -> set[str]:
    """Less those that the model's class declares spare, such as keys of layers that read another layer's."""
    found = SimpleNamespace(missing_keys=set(), unexpected_keys=names)
    model._adjust_missing_and_unexpected_keys(found)  # noqa: SLF001
    return set(found.unexpected_keys)


def _further_targets(model: Model, checkpoint: Checkpoint, source: Source) -> list[str]:
    """Only running a conversion shows them. A host that lacks its tensors has no need of them either."""
    patterns = source.converter.target_patterns if source.converter else []
    splits = len(patterns) > 1 or any("*" in each for each in patterns)
    return (
        list(source.shapes(model, checkpoint))
        if splits and source.stored.keys() <= checkpoint.tensors.keys()
        else []
    )


def _ambiguous(checkpoint: Checkpoint, first: str, second: str) -> LoadError:
    return LoadError(
        f"The tensors {first} and {second} of {checkpoint.folder} stand for the same weights, and there is "
        "no telling which is meant. Save the model again."
    )
