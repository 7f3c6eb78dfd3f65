"""Tensor parallelism: every rank holds a slice of each layer, and rank 0 sees them as one engine.

Its model runner works as if it were alone. Whatever it asks of the engine goes to all ranks as a command,
and their answers are joined. So only rank 0 knows of requests, hooks and failed caches, and no other rank
can come to a different decision about them.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from exo_jupyter.engines.base import (
    Capability,
    DeviceArray,
    Engine,
    Probe,
    Segment,
    SupportsCacheAccess,
    SupportsProbes,
    SupportsSwap,
    SupportsTensorParallel,
    TensorSlice,
)
from exo_jupyter.protocol.arrays import Floats, Tensor
from exo_jupyter.protocol.errors import Failure, RequestError, request_failure
from exo_jupyter.protocol.llm.held_rows import HeadMask, pack_heads
from exo_jupyter.protocol.messages.step import (
    Create,
    EvictRows,
    Exit,
    Fork,
    Forward,
    Free,
    Measure,
    Norms,
    ProbePoints,
    Read,
    RewindSequence,
    StepSegment,
    SwapIn,
    SwapOut,
    Unembed,
    WorkerCommand,
    WorkerResult,
    Write,
)
from exo_jupyter.protocol.model_spec import LayerFacts
from exo_jupyter.rank.distributed.collectives import Collectives
from exo_jupyter.rank.distributed.tensor_probes import FollowerProbe, LeaderProbe
from exo_jupyter.rank.llm.model_runner import apply_cache_operation
from exo_jupyter.rank.runtime.vitals import Vitals

_RESULTS = msgspec.msgpack.Decoder(list[WorkerResult])


class OutOfStep(BaseException):
    """Ends a rank that has parted from the others. It is no Exception, which would fail only one request."""


class TensorParallelWorker:
    """Executes rank 0's commands on one rank's slice. Rank 0 has one too."""

    def __init__(self, engine: Engine, collectives: Collectives) -> None:
        self._engine, self._collectives = engine, collectives
        self.cache_slices = SupportsTensorParallel.require(engine).cache_slices

    def follow(self, vitals: Vitals) -> None:
        """The whole life of a rank other than 0."""
        decoder: msgspec.msgpack.Decoder[WorkerCommand | Exit] = msgspec.msgpack.Decoder(WorkerCommand | Exit)
        while not isinstance(command := self._collectives.receive(0, decoder), Exit):
            if isinstance(command, Forward):
                probes = [FollowerProbe(each, self._collectives) if each else None for each in command.probes]
                with (vitals.computing if command.timed else vitals.working)(command.requests):
                    self._collectives.send(0, self.forward(command, probes))
                vitals.steps += 1
                vitals.rest()
            else:
                with vitals.working():
                    self._collectives.send(0, self.execute(command))
            vitals.cache_bytes = self._engine.cache_bytes()

    def forward(self, command: Forward, probes: Sequence[Probe | None]) -> list[WorkerResult]:
        """This rank's columns of each segment's logits. An error that the others do not share raises."""
        segments = [
            Segment(s.sequence, s.start, s.tokens, s.rows, None, probe, s.reread, s.spare, s.depth)
            for s, probe in zip(command.segments, probes, strict=True)
        ]
        outputs = zip(segments, self._engine.forward(segments), strict=True)
        return [self._result(output, has_logits=each.depth is None) for each, output in outputs]

    def execute(self, command: WorkerCommand) -> list[WorkerResult]:
        """Execute any command but a step. None waits for other ranks, so an error is only the request's."""
        try:
            return [self._execute(command)]
        except Exception as error:
            return [WorkerResult(request_failure(error, self._collectives.rank))]

    def _execute(self, command: WorkerCommand) -> WorkerResult:
        engine = self._engine
        match command:
            case Write(sequence, layer, tensors):
                slices = self.cache_slices(layer)
                ours = {
                    name: _slice_of(each, slices.get(name), name, layer) for name, each in tensors.items()
                }
                apply_cache_operation(engine, Write(sequence, layer, ours))
            case Free() | Fork() | RewindSequence() | EvictRows() | Create() | SwapOut() | SwapIn():
                apply_cache_operation(engine, command)
            case Read(sequence, layer):
                return self._placed(SupportsCacheAccess.require(engine).read(sequence, layer), layer)
            case Norms(sequence, (layer,)):
                keys, values = map(Tensor.of, SupportsCacheAccess.require(engine).norms(sequence, layer))
                return self._placed({"keys": keys, "values": values}, layer)
            case Measure(sequences):
                return WorkerResult(tensors={"bytes": Tensor.of(engine.measure(sequences))})
            case Unembed(residuals):
                return self._result(SupportsProbes.require(engine).unembed(residuals.floats()))
        return WorkerResult()

    def _result(self, output: DeviceArray | Exception, *, has_logits: bool = True) -> WorkerResult:
        if isinstance(output, RequestError):
            return WorkerResult(Failure.of(output))
        if isinstance(output, Exception):
            raise output
        return WorkerResult(tensors={"logits": Tensor.of(self._engine.fetch(output))} if has_logits else {})

    def _placed(self, tensors: Mapping[str, Tensor], layer: int) -> WorkerResult:
        """The tensors with their places in the whole. Rank 0 has its own copy of what is not divided."""
        slices = self.cache_slices(layer)
        sent = {name: each for name, each in tensors.items() if name in slices or self._collectives.rank == 0}
        return WorkerResult(
            None, sent, {name: tuple(slices[name].indices) for name in sent if name in slices}
        )


class TensorParallelEngine(Engine, SupportsCacheAccess, SupportsProbes, SupportsSwap):
    """Stands for the slices of all ranks, on rank 0. It has those capabilities that their engine has."""

    def __init__(self, own: Engine, collectives: Collectives, vitals: Vitals) -> None:
        self._own, self._collectives, self._vitals = own, collectives, vitals
        self._worker = TensorParallelWorker(own, collectives)
        self.name, self.xp, self.weight_bytes = own.name, own.xp, own.weight_bytes

    def supports(self, capability: type[Capability]) -> bool:
        return super().supports(capability) and self._own.supports(capability)

    def forward(self, segments: Sequence[Segment]) -> list[DeviceArray | Exception]:
        given = [each.probe for each in segments]
        points = tuple(ProbePoints(each.points, tuple(each.queries)) if each else None for each in given)
        probes = [each and LeaderProbe(each, self._collectives, self.layer_facts) for each in given]
        command = Forward(tuple(map(_on_wire, segments)), points, self._vitals.requests, self._vitals.warm)
        try:
            self._collectives.broadcast(command)
            results = [self._worker.forward(command, probes), *self._collectives.gather(_RESULTS)]
        except Exception as error:
            raise OutOfStep("A step failed on this rank alone, and the others are waiting in it.") from error
        return [self._outcome(each) for each in zip(*results, strict=True)]

    def free(self, sequence: int) -> None:
        self._ask(Free(sequence))

    def cache_bytes(self, sequence: int | None = None) -> int:
        """The memory on this rank alone, as each reports its own. `measure` asks them all."""
        return self._own.cache_bytes(sequence)

    def submit(self, arrays: Sequence[DeviceArray]) -> None:
        self._own.submit(arrays)

    def fetch(self, array: DeviceArray) -> NDArray[Any]:
        return self._own.fetch(array)

    def layer_facts(self, layer: int) -> LayerFacts:
        return self._own.layer_facts(layer)

    def unembed(self, residuals: Floats) -> DeviceArray:
        return self._logits(self._ask(Unembed(Tensor.of(residuals), 0)))

    def measure(self, sequences: Sequence[int]) -> NDArray[np.int64]:
        return np.concatenate([each.tensors["bytes"].raw() for each in self._ask(Measure(tuple(sequences)))])

    def fork(self, source: int, target: int, length: int) -> None:
        self._ask(Fork(target, source, length))

    def rewind(self, sequence: int, length: int) -> None:
        self._ask(RewindSequence(sequence, length))

    def evict(self, sequence: int, positions: Sequence[int], heads: HeadMask | None = None) -> None:
        self._ask(EvictRows(sequence, tuple(positions), pack_heads(heads)))

    def swap_out(self, sequence: int, keep: int) -> None:
        self._ask(SwapOut(sequence, keep))

    def swap_in(self, sequence: int) -> None:
        self._ask(SwapIn(sequence))

    def read(self, sequence: int, layer: int) -> dict[str, Tensor]:
        return self._joined(self._ask(Read(sequence, layer)), layer)

    def norms(self, sequence: int, layer: int) -> tuple[Floats, Floats]:
        both = self._joined(self._ask(Norms(sequence, (layer,), "keys")), layer)
        return both["keys"].floats(), both["values"].floats()

    def create(
        self, sequence: int, length: int, positions: Sequence[int], heads: HeadMask | None = None
    ) -> None:
        self._ask(Create(sequence, length, tuple(positions), pack_heads(heads)))

    def write(self, sequence: int, layer: int, tensors: Mapping[str, Tensor]) -> None:
        self._ask(Write(sequence, layer, dict(tensors)))

    def _ask(self, command: WorkerCommand) -> list[WorkerResult]:
        """Each rank's answer, once all have succeeded."""
        self._collectives.broadcast(command)
        results = [each for (each,) in (self._worker.execute(command), *self._collectives.gather(_RESULTS))]
        for result in results:
            if result.failure:
                raise RequestError(result.failure.message)
        return results

    def _outcome(self, results: Sequence[WorkerResult]) -> DeviceArray | Exception:
        failures = [result.failure for result in results if result.failure]
        if 0 < len(failures) < len(results):
            raise OutOfStep(f"A step failed on only some of the ranks: {failures[0].message}")
        if failures:
            return RequestError(failures[0].message)
        return self._logits(results) if results[0].tensors else None

    def _logits(self, results: Sequence[WorkerResult]) -> DeviceArray:
        return self.xp.asarray(np.concatenate([each.tensors["logits"].raw() for each in results], axis=-1))

    def _joined(self, results: Sequence[WorkerResult], layer: int) -> dict[str, Tensor]:
        tensors, slices = dict(results[0].tensors), self._worker.cache_slices(layer)
        for name in results[0].places:
            first, (axis, size, _) = tensors[name], slices[name]
            shape = np.max(
                [result.tensors[name].shape for result in results], axis=0
            )  # heads may differ in rows
            whole = np.zeros((*shape[:axis], size, *shape[axis + 1 :]), first.raw().dtype)
            for result in results:
                part = result.tensors[name].raw().swapaxes(0, axis)
                place: Any = list(result.places[name]), *map(slice, part.shape[1:])
                whole.swapaxes(0, axis)[place] = part
            tensors[name] = Tensor.of(whole, first.dtype)
        return tensors


def _on_wire(segment: Segment) -> StepSegment:
    tokens, rows = tuple(segment.tokens), tuple(segment.rows)
    options: dict[str, Any] = {"reread": segment.reread, "spare": segment.spare, "depth": segment.depth}
    return StepSegment(segment.sequence, segment.start, tokens, "logits", rows, **options)


def _slice_of(whole: Tensor, where: TensorSlice | None, name: str, layer: int) -> Tensor:
    if where is None:
        return whole
    if whole.shape[where.axis : where.axis + 1] != (where.size,):
        raise RequestError(
            f"The {name} of layer {layer} must have a shape with {where.size} along axis {where.axis}, "
            f"not {tuple(whole.shape)}."
        )
    return Tensor.of(np.take(whole.raw(), where.indices, where.axis), whole.dtype)
