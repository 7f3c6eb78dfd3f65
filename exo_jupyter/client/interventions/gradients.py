"""The metrics that a trace can differentiate, and the gradients that come back."""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace
from numpy.typing import ArrayLike

from exo_jupyter.client.facade import Facade
from exo_jupyter.client.interventions.captures import (
    Arrays,
    Capture,
    CaptureCollector,
    CapturedSites,
    NotCaptured,
)
from exo_jupyter.client.interventions.tokens import token_id
from exo_jupyter.client.presenter import Displayed
from exo_jupyter.client.rpc.model_proxy import ModelProxy
from exo_jupyter.config.validation import checked_token, floats_of, integer, selection
from exo_jupyter.protocol.arrays import Tensor
from exo_jupyter.protocol.checks import Checks
from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.llm.interventions import GRADIENT_PREFIX, Found, MetricSpec
from exo_jupyter.protocol.llm.requests import Tracing
from exo_jupyter.protocol.model_spec import Site

_check = Checks(RequestError)


class LogitDiff:
    """The logit of `token` less that of `minus`, at `position`. A token is an id, or its text."""

    def __init__(self, token: int | str, minus: int | str, *, position: int = -1) -> None:
        self.token, self.minus = checked_token("token", token), checked_token("minus", minus)
        self.position = integer("position", position)

    def __repr__(self) -> str:
        return _written(self, repr(self.token), repr(self.minus))


class LogProb:
    """The log-probability that `token`, an id or its text, follows `position`."""

    def __init__(self, token: int | str, *, position: int = -1) -> None:
        self.token, self.position = checked_token("token", token), integer("position", position)

    def __repr__(self) -> str:
        return _written(self, repr(self.token))


class Loss:
    """The mean cross-entropy, in nats, with which positions predict the prompt's next token.

    `position` is one, a list or a slice of those that predict. Default: all but the last.
    """

    def __init__(self, *, position: int | Sequence[int] | slice | None = None) -> None:
        self.position = position
        if (chosen := selection("position", position)) == () or isinstance(chosen, str):
            _check.refuse("position", "a whole number, a slice, or a list that is not empty", position)

    def __repr__(self) -> str:
        return "Loss()" if self.position is None else f"Loss(position={self.position!r})"


class Direction:
    """The dot product of `vector`, as it is given, with the residual that `layer` leaves at `position`."""

    def __init__(self, layer: int, vector: ArrayLike, *, position: int = -1) -> None:
        self.layer, self.position = integer("layer", layer), integer("position", position)
        self.vector = floats_of("vector", vector)
        if self.vector.ndim != 1 or not np.isfinite(self.vector).all():
            _check.refuse("vector", "an array of finite numbers with one axis", vector)

    def __repr__(self) -> str:
        return _written(self, str(self.layer), f"<vector of {len(self.vector)}>")


Metric = LogitDiff | LogProb | Loss | Direction


def metric_spec(model: ModelProxy, metric: object) -> MetricSpec | None:
    """The wire form of the option `gradient`."""
    if not isinstance(metric, Metric | None):
        _check.refuse(
            "gradient", "exo.LogitDiff(...), exo.LogProb(...), exo.Loss() or exo.Direction(...)", metric
        )
    match metric:
        case LogitDiff():
            tokens = token_id(model, "token", metric.token), token_id(model, "minus", metric.minus)
            return MetricSpec("LogitDiff", (metric.position,), tokens)
        case LogProb():
            return MetricSpec("LogProb", (metric.position,), (token_id(model, "token", metric.token),))
        case Loss():
            return MetricSpec("Loss", selection("position", metric.position))
        case Direction():
            return MetricSpec("Direction", (metric.position,), (), metric.layer, Tensor.of(metric.vector))
    return None


class Gradients(Facade[Arrays], CapturedSites, Displayed):
    """The gradient of a trace's metric by each of its captures, under the same name and in the same shape.

    Attributes:
        metric: Its value.
    """

    def __init__(self, metric: float, arrays: Arrays, header: Tracing) -> None:
        self.metric = metric
        self._inner, self._header = arrays, header

    def __repr__(self) -> str:
        return f"<Gradients of a metric of {self.metric:.6g} by {', '.join(self._inner) or 'nothing'}>"

    def _capture(self, site: Site) -> Capture:
        if site not in self._inner:
            raise NotCaptured(f"Only a capture has a gradient. Trace again with capture=[{site!r}].")
        return Capture(site, self._inner[site], self._header.n_layers, self._header.unserved.get(site, {}))


class GradientCollector:
    """Takes the parts of a backward pass."""

    def __init__(self, header: Tracing) -> None:
        self._header, self._parts = header, CaptureCollector(header)

    @staticmethod
    def takes(part: Found) -> bool:
        return part.name == "metric" or part.name.startswith(GRADIENT_PREFIX)

    def place(self, part: Found) -> None:
        if part.name == "metric":
            self._metric = float(part.values.raw().item())
        else:
            self._parts.place(replace(part, name=part.name.removeprefix(GRADIENT_PREFIX)))

    def result(self, captures: Arrays) -> Gradients:
        """The ranks send nothing for a capture that comes after the metric."""
        arrays = {
            site: {n: np.zeros(each.shape, np.float32) for n, each in by_layer.items()}
            | self._parts.arrays[site]
            for site, by_layer in captures.items()
        }
        return Gradients(self._metric, arrays, self._header)


def _written(metric: LogitDiff | LogProb | Direction, *arguments: str) -> str:
    position = [f"position={metric.position}"] * (metric.position != -1)
    return f"{type(metric).__name__}({', '.join([*arguments, *position])})"
