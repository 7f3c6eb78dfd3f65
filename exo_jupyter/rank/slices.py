"""Executes the command stream on one slice of a tensor split. It decides nothing."""

from collections.abc import Mapping, Sequence

import msgspec
import numpy as np

from exo_jupyter.engines.interface import Cut, DeviceArray, Engine, Probe, Segment
from exo_jupyter.protocol.arrays import Tensor
from exo_jupyter.protocol.commands import (
    Answer,
    Create,
    Drop,
    Exit,
    Fork,
    Forward,
    Free,
    Measure,
    Mirrored,
    Norms,
    Read,
    Shorten,
    Unembed,
    Write,
)
from exo_jupyter.protocol.errors import Failure, RequestError, request_failure
from exo_jupyter.rank.alterations import alter
from exo_jupyter.rank.mesh import Mesh
from exo_jupyter.rank.vitals import Vitals
from exo_jupyter.rank.watching import Following


class SliceExecutor:
    def __init__(self, engine: Engine, mesh: Mesh) -> None:
        self._engine = engine
        self._mesh = mesh

    def follow(self, vitals: Vitals) -> None:
        """The whole life of a rank other than 0."""
        decoder: msgspec.msgpack.Decoder[Mirrored | Exit] = msgspec.msgpack.Decoder(Mirrored | Exit)
        while not isinstance(command := self._mesh.receive(0, decoder), Exit):
            if isinstance(command, Forward):
                probes = [Following(lane, self._mesh) if lane.points else None for lane in command.lanes]
                with (vitals.computing if command.timed else vitals.working)(command.requests):
                    self._mesh.send(0, self.forward(command, probes))
                vitals.steps += 1
                vitals.rest()
            else:
                with vitals.working():
                    self._mesh.send(0, self.execute(command))
            vitals.cache_bytes = self._engine.cache_bytes()

    def forward(self, command: Forward, probes: Sequence[Probe | None]) -> list[Answer]:
        """For each lane, this slice's columns of the logits. An error that the others do not share raises."""
        segments = [
            Segment(lane.sequence, lane.start, lane.tokens, lane.rows, None, probe, lane.reread)
            for lane, probe in zip(command.lanes, probes, strict=True)
        ]
        answers = []
        for result in self._engine.forward(segments):
            if isinstance(result, Exception) and not isinstance(result, RequestError):
                raise result
            answers.append(
                Answer(Failure.of(result)) if isinstance(result, RequestError) else self._logits(result)
            )
        return answers

    def execute(self, command: Mirrored) -> list[Answer]:
        """Nothing but a step waits for other ranks, so an error here is only the request's."""
        try:
            return [self._execute(command)]
        except Exception as error:
            return [Answer(request_failure(error, self._mesh.rank))]

    def _execute(self, command: Mirrored) -> Answer:
        engine = self._engine
        match command:
            case Free() | Fork() | Shorten() | Drop() | Create():
                alter(engine, command)
            case Write(sequence, layer, tensors):
                cuts = engine.cuts(layer)
                ours = {name: _slice_of(each, cuts.get(name), name, layer) for name, each in tensors.items()}
                engine.write(sequence, layer, ours)
            case Read(sequence, layer):
                return self._placed(engine.read(sequence, layer), engine.cuts(layer))
            case Norms(sequence, (layer,)):
                keys, values = map(Tensor.of, engine.norms(sequence, layer))
                return self._placed({"keys": keys, "values": values}, engine.cuts(layer))
            case Measure(sequences):
                return Answer(tensors={"bytes": Tensor.of(engine.measure(sequences))})
            case Unembed(residuals):
                return self._logits(engine.unembed(residuals.floats()))
        return Answer()

    def _logits(self, logits: DeviceArray) -> Answer:
        return Answer(tensors={"logits": Tensor.of(self._engine.fetch(logits))})

    def _placed(self, tensors: Mapping[str, Tensor], cuts: Mapping[str, Cut]) -> Answer:
        """Rank 0 has its own copy of whatever is not divided."""
        sent = {name: each for name, each in tensors.items() if name in cuts or self._mesh.rank == 0}
        return Answer(None, sent, {name: tuple(cuts[name].indices) for name in sent if name in cuts})


def _slice_of(whole: Tensor, cut: Cut | None, name: str, layer: int) -> Tensor:
    if cut is None:
        return whole
    if whole.shape[cut.axis : cut.axis + 1] != (cut.size,):
        raise RequestError(
            f"The {name} of layer {layer} must have a shape with {cut.size} along axis {cut.axis}, "
            f"not {tuple(whole.shape)}."
        )
    return Tensor.of(np.take(whole.raw(), cut.indices, cut.axis), whole.dtype)
