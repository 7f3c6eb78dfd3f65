"""Tensor parallelism: every rank holds a slice of each layer, and rank 0 sees them as one engine.

Its model runner works as if it were alone. Whatever it asks of the engine goes to all ranks as a command,
and their answers are joined. So only rank 0 knows of requests, hooks and failed caches, and no other rank
can come to a different decision about them.
"""

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from exo_jupyter.engines.base import (
    Capability,
    DeviceArray,
    Engine,
    GradientProbe,
    Probe,
    Pullback,
    Segment,
    SupportsCacheAccess,
    SupportsGradients,
    SupportsProbes,
    SupportsSwap,
    SupportsTensorParallel,
    SupportsWeights,
    TensorSlice,
)
from exo_jupyter.protocol.arrays import Floats, Tensor
from exo_jupyter.protocol.errors import Failure, RequestError, request_failure
from exo_jupyter.protocol.llm.held_rows import HeadMask, pack_heads
from exo_jupyter.protocol.llm.weights import MatrixRole
from exo_jupyter.protocol.messages.step import (
    Backward,
    CheckGradient,
    Create,
    EvictRows,
    Exit,
    Fork,
    Forward,
    Free,
    MatrixRows,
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
from exo_jupyter.rank.distributed.tensor_probes import (
    FollowerGradientProbe,
    FollowerProbe,
    LeaderGradientProbe,
    LeaderProbe,
)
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
            elif isinstance(command, Backward):
                probe = FollowerGradientProbe(command.points, self._collectives)
                with vitals.working():
                    self._collectives.send(0, [self.backward(command, probe, ())[0]])
            else:
                with vitals.working():
                    self._collectives.send(0, self.execute(command))
            vitals.cache_bytes = self._engine.cache_bytes()

    def forward(self, command: Forward, probes: Sequence[Probe | None]) -> list[WorkerResult]:
        """This rank's columns of each segment's logits. An error that the others do not share raises."""
        segments = [
            Segment(s.sequence, s.start, s.tokens, s.rows, None, probe, **_options(s), adapter=adapter)
            for s, probe, adapter in zip(command.segments, probes, command.adapters, strict=True)
        ]
        outputs = zip(segments, self._engine.forward(segments), strict=True)
        return [self._result(output, has_logits=each.depth is None) for each, output in outputs]

    def backward(
        self, command: Backward, probe: GradientProbe, gradients: Sequence[Floats]
    ) -> tuple[WorkerResult, int]:
        """This rank's terms of a Pullback's gradients, and its layer. Errors are as in `forward`."""
        engine = SupportsGradients.require(self._engine)
        try:
            if command.rows:
                layer, terms = engine.backward_head(command.sequence, command.rows, probe)
            else:
                layer, terms = engine.backward(command.sequence, command.layer, probe, gradients)
        except RequestError as error:
            return WorkerResult(Failure.of(error)), command.layer
        return WorkerResult(tensors={str(index): Tensor.of(each) for index, each in enumerate(terms)}), layer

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
            case CheckGradient(tokens, routed):
                SupportsGradients.require(engine).check_gradient(tokens, routed=routed)
            case Measure(sequences):
                return WorkerResult(tensors={"bytes": Tensor.of(engine.measure(sequences))})
            case Unembed(residuals, _, adapter):
                return self._result(SupportsProbes.require(engine).unembed(residuals.floats(), adapter))
            case MatrixRows(role, layer, start, stop, adapter):
                weights = SupportsWeights.require(engine)
                held = weights.matrix_slice(role, layer).indices
                rows = slice(bisect_left(held, start), bisect_left(held, stop))
                values = Tensor.of(weights.matrix(role, layer, rows, adapter))
                return WorkerResult(None, {"rows": values}, {"rows": tuple(held[rows])})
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


class TensorParallelEngine(
    Engine, SupportsCacheAccess, SupportsGradients, SupportsProbes, SupportsSwap, SupportsWeights
):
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
        adapters, vitals = tuple(each.adapter for each in segments), self._vitals
        command = Forward(tuple(map(_on_wire, segments)), points, adapters, vitals.requests, vitals.warm)
        with self._in_step(command):
            results = [self._worker.forward(command, probes), *self._collectives.gather(_RESULTS)]
        return [self._outcome(each) for each in zip(*results, strict=True)]

    def check_gradient(self, tokens: int, *, routed: bool = False) -> None:
        self._ask(CheckGradient(tokens, routed))

    def backward(
        self, sequence: int, layer: int, probe: GradientProbe, gradients: Sequence[Floats]
    ) -> Pullback:
        return self._pull_back(Backward(sequence, layer, points=probe.points), probe, gradients)

    def backward_head(self, sequence: int, rows: Sequence[int], probe: GradientProbe) -> Pullback:
        return self._pull_back(Backward(sequence, 0, tuple(rows), points=probe.points), probe, ())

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

    def unembed(self, residuals: Floats, adapter: str | None = None) -> DeviceArray:
        return self._logits(self._ask(Unembed(Tensor.of(residuals), 0, adapter)))

    def matrix_slice(self, role: MatrixRole, layer: int) -> TensorSlice:
        size = SupportsWeights.require(self._own).matrix_slice(role, layer).size
        return TensorSlice(0, size, range(size))

    def matrix(
        self, role: MatrixRole, layer: int, rows: slice = slice(None), adapter: str | None = None
    ) -> Floats:
        span = range(self.matrix_slice(role, layer).size)[rows]
        whole = np.full((len(span), self.layer_facts(layer).hidden), np.nan, np.float32)
        for result in self._ask(MatrixRows(role, layer, span.start, span.stop, adapter)):
            whole[np.array(result.places["rows"], int) - span.start] = result.tensors["rows"].raw()
        return whole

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

    @contextmanager
    def _in_step(self, command: Forward | Backward) -> Iterator[None]:
        """For a command in which the ranks wait for one another."""
        try:
            self._collectives.broadcast(command)
            yield
        except Exception as error:
            raise OutOfStep("A step failed on this rank alone, and the others are waiting in it.") from error

    def _pull_back(self, command: Backward, probe: GradientProbe, gradients: Sequence[Floats]) -> Pullback:
        """This rank starts from the whole of `gradients`, and the others from 0."""
        leader = LeaderGradientProbe(probe, self._collectives, self.layer_facts)
        with self._in_step(command):
            own, layer = self._worker.backward(command, leader, gradients)
            results = [own, *(each for (each,) in self._collectives.gather(_RESULTS))]
        if error := _shared_error(results):
            raise error
        sums = (np.sum([each.tensors[name].raw() for each in results], axis=0) for name in own.tensors)
        return Pullback(layer, tuple(sums))

    def _ask(self, command: WorkerCommand) -> list[WorkerResult]:
        """Each rank's answer, once all have succeeded."""
        self._collectives.broadcast(command)
        results = [each for (each,) in (self._worker.execute(command), *self._collectives.gather(_RESULTS))]
        for result in results:
            if result.failure:
                raise RequestError(result.failure.message, code=result.failure.code)
        return results

    def _outcome(self, results: Sequence[WorkerResult]) -> DeviceArray | Exception:
        return _shared_error(results) or (self._logits(results) if results[0].tensors else None)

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


def _shared_error(results: Sequence[WorkerResult]) -> RequestError | None:
    failures = [result.failure for result in results if result.failure]
    if 0 < len(failures) < len(results):
        raise OutOfStep(f"A step failed on only some of the ranks: {failures[0].message}")
    return RequestError(failures[0].message) if failures else None


def _on_wire(segment: Segment) -> StepSegment:
    tokens, rows = tuple(segment.tokens), tuple(segment.rows)
    return StepSegment(segment.sequence, segment.start, tokens, "logits", rows, **_options(segment))


def _options(segment: Segment | StepSegment) -> dict[str, Any]:
    return {name: getattr(segment, name) for name in ("reread", "spare", "depth", "for_gradient")}


def _slice_of(whole: Tensor, where: TensorSlice | None, name: str, layer: int) -> Tensor:
    if where is None:
        return whole
    if whole.shape[where.axis : where.axis + 1] != (where.size,):
        raise RequestError(
            f"The {name} of layer {layer} must have a shape with {where.size} along axis {where.axis}, "
            f"not {tuple(whole.shape)}."
        )
    return Tensor.of(np.take(whole.raw(), where.indices, where.axis), whole.dtype)
