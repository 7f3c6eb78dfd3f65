"""Reports each call that a layer makes, of a PyTorch function or a submodule, and where it was made."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

MODULE = "forward"  # the name of a submodule's call
EAGER = "<attention>"  # stands for a path, within the family's `eager_attention_forward`

Slot = int | str  # of an argument: its index, or its keyword

_SYNONYMS = {"iadd": "add", "radd": "add", "imul": "mul", "rmul": "mul", "truediv": "div", "itruediv": "div"}


class Place(NamedTuple):
    """Names a call alike in every pass. Each module counts only what its own code calls."""

    path: str  # of that module, from the layer
    name: str  # "add" is only ever the sum of two tensors of floats
    ordinal: int


NOWHERE = Place("", "", 0)


@dataclass
class Call:
    place: Place
    function: Callable[..., Any]
    arguments: dict[Slot, Any]
    in_place: bool = False  # whether it writes to its first argument

    def run(self) -> Any:
        args = [value for slot, value in self.arguments.items() if isinstance(slot, int)]
        return self.function(*args, **{k: v for k, v in self.arguments.items() if isinstance(k, str)})


class Watcher(TorchFunctionMode):  # type: ignore[misc]
    """Has `handle` make each call. It sees only its own thread, and nothing that `handle` itself computes.

    Attributes:
        counts: The calls so far, by path and name.
    """

    def __init__(self, handle: Callable[[Call], Any]) -> None:
        super().__init__()
        self.counts: Counter[tuple[str, str]] = Counter()
        self._handle = handle
        self._path: str | None = None

    @contextmanager
    def watching(self, layer: nn.Module) -> Iterator[None]:
        """For one call of the layer's `forward`."""
        with ExitStack() as stack:
            for path, module in layer.named_modules():
                if path:
                    stack.enter_context(redirected(module, MODULE, partial(self._call_module, path)))
            with self, self.within(""):
                yield

    @contextmanager
    def within(self, path: str | None) -> Iterator[None]:
        """Count the calls as those of this path. None passes them over."""
        outer, self._path = self._path, path
        try:
            yield
        finally:
            self._path = outer

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if self._path is None:
            return function(*args, **(kwargs or {}))
        written = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
        name = _SYNONYMS.get(written.strip("_"), written.strip("_"))
        if name == "add" and (kwargs or not all(map(_is_floats, args))):
            name = "shift"
        is_augmented = written in ("__iadd__", "__imul__", "__itruediv__", "__setitem__")
        in_place = is_augmented or (written.endswith("_") and not written.endswith("__"))
        return self._report(self._path, name, function, args, kwargs or {}, in_place=in_place)

    def _call_module(self, path: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        def watched(*args: Any, **kwargs: Any) -> Any:
            with self.within(path):
                return forward(*args, **kwargs)

        if self._path is None:
            return forward(*args, **kwargs)
        return self._report(path, MODULE, watched, args, kwargs)

    def _report(
        self,
        path: str,
        name: str,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        *,
        in_place: bool = False,
    ) -> Any:
        place = Place(path, name, self.counts[path, name])
        self.counts[path, name] += 1
        with self.within(None):
            return self._handle(Call(place, function, by_slot(args, kwargs), in_place))


def by_slot(args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[Slot, Any]:
    return dict([*enumerate(args), *kwargs.items()])


@contextmanager
def redirected(owner: object, method: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """Send the calls of one object's method to `replacement`, which gets the method as its first argument."""
    own = vars(owner)
    previous = {method: own[method]} if method in own else {}
    own[method] = partial(replacement, getattr(owner, method))
    try:
        yield
    finally:
        del own[method]
        own.update(previous)


def _is_floats(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()
