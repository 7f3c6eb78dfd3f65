"""The model runner, which executes the command stream on one shard. It decides nothing."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from exo_jupyter.engines.base import (
    DeviceArray,
    Engine,
    Segment,
    SupportsCacheAccess,
    SupportsGradients,
    SupportsProbes,
    SupportsSwap,
)
from exo_jupyter.engines.checkpoint.folder import Checkpoint
from exo_jupyter.protocol.arrays import Boundary, Tensor
from exo_jupyter.protocol.errors import Failure, request_failure
from exo_jupyter.protocol.llm.held_rows import unpack_heads
from exo_jupyter.protocol.llm.interventions import Found
from exo_jupyter.protocol.llm.kv_cache import MAX_READ_BYTES
from exo_jupyter.protocol.llm.weights import ReadMatrix, ReadTensor
from exo_jupyter.protocol.messages.step import (
    Backward,
    Begin,
    CacheOperation,
    CheckGradient,
    Choose,
    Conclude,
    Create,
    EvictRows,
    Fork,
    Free,
    Hidden,
    Measure,
    Norms,
    Outcome,
    PipelineMessage,
    Query,
    Read,
    RewindSequence,
    Step,
    StepResult,
    StepSegment,
    SwapIn,
    SwapOut,
    Unembed,
    Values,
    Write,
)
from exo_jupyter.rank.interventions.apply import ShardProbes, SpanProbe
from exo_jupyter.rank.interventions.gradients import ShardGradient
from exo_jupyter.rank.interventions.hooks import FetchHooks, ShardHooks
from exo_jupyter.rank.llm import readouts
from exo_jupyter.rank.llm.readouts import PendingReadout
from exo_jupyter.rank.llm.sampler import Draw, Sampler, alike
from exo_jupyter.rank.llm.weights import matrix_part, tensor_part
from exo_jupyter.rank.runtime.vitals import Vitals


def apply_cache_operation(engine: Engine, command: CacheOperation) -> None:
    match command:
        case Free(sequence):
            engine.free(sequence)
        case Fork(sequence, source, length):
            engine.fork(source, sequence, length)
        case RewindSequence(sequence, length):
            engine.rewind(sequence, length)
        case EvictRows(sequence, positions, heads):
            SupportsCacheAccess.require(engine).evict(
                sequence, positions, unpack_heads(heads, len(positions))
            )
        case Create(sequence, length, positions, heads):
            held = unpack_heads(heads, len(positions))
            SupportsCacheAccess.require(engine).create(sequence, length, positions, held)
        case SwapOut(sequence, keep):
            SupportsSwap.require(engine).swap_out(sequence, keep)
        case SwapIn(sequence):
            SupportsSwap.require(engine).swap_in(sequence)
        case Write(sequence, layer, tensors):
            SupportsCacheAccess.require(engine).write(sequence, layer, tensors)


PendingResult = Callable[[], StepResult]  # waits for the device

_STOPPED = Boundary(())  # is passed on for a segment that has reached its depth
_TOO_LARGE = (
    f"That is more than the {MAX_READ_BYTES / 1e9:g} GB that can be read at once. Compress the cache first."
)


@dataclass(frozen=True)
class RankPosition:
    rank: int
    layers: range
    is_last: bool


@dataclass
class _Run:
    """One request's steps on a sequence."""

    request: int
    adapter: str | None
    probes: ShardProbes | None = None
    gradient: ShardGradient | None = None
    sampler: Sampler | None = None
    logits: DeviceArray = None  # the last that were read
    failure: Failure | None = None
    wrote: bool = False  # whether a failure may have left the cache half-written
    outer: "_Run | None" = None  # that this one has interrupted, to reread some tokens

    def rules_out(self, segment: StepSegment) -> bool:
        """Whether a segment goes on from a wrong guess. Only the rank that samples can tell."""
        if not (segment.assumed and segment.tokens and self.sampler):
            return False
        return not self.sampler.has_chosen(segment.tokens[0], segment.start)


class ModelRunner:
    """Gives each command to a rank's engine, with its probes and sampler. An error fails only its request."""

    def __init__(
        self,
        engine: Engine,
        checkpoint: Checkpoint,
        place: RankPosition,
        vitals: Vitals,
        fetch_hooks: FetchHooks,
    ) -> None:
        self._engine = engine
        self._checkpoint = checkpoint
        self._place = place
        self._vitals = vitals
        self._hooks = ShardHooks(place.rank, fetch_hooks)
        self._runs: dict[int, _Run] = {}  # by sequence
        self._damaged: dict[int, Failure] = {}  # such a cache is only ever freed, or shortened
        self._swapped: set[int] = set()

    def execute(self, message: PipelineMessage) -> PipelineMessage | PendingResult | None:
        """Return what goes on to the next rank or, from the last one, back to rank 0."""
        command = message.command
        if isinstance(command, Step):
            return self._step(message, command.segments)
        if isinstance(command, Query):
            return self._query(message, command)
        if isinstance(command, Begin):
            self._begin(command)
        elif isinstance(command, CacheOperation):
            self._change_cache(command)
            if isinstance(command, Write) and command.layer in self._place.layers:
                return None  # no later rank needs all those bytes
        return None if self._place.is_last else message

    def _begin(self, begin: Begin) -> None:
        outer = self._runs.get(begin.sequence)
        failure = (outer and outer.failure) or self._damaged.get(begin.sequence)
        run = self._runs[begin.sequence] = _Run(
            begin.request, begin.adapter or None, failure=failure, outer=outer
        )
        try:
            with self._vitals.working((begin.request,)):
                hook_of = self._hooks.begin(begin)
                if begin.probes.gradient:
                    run.gradient = ShardGradient(begin.probes, self._place.layers)
                    hook_of = run.gradient.recording(hook_of)
                run.probes = ShardProbes(begin.probes, self._place.layers, hook_of)
                if run.probes.needs_engine:  # or they would be passed over, and the logits look right
                    SupportsProbes.require(self._engine)
                if begin.sampling and self._place.is_last:
                    run.sampler = Sampler(self._engine.xp, begin.sampling, begin.prompt, begin.filters)
        except Exception as error:
            run.failure = self._failure(error)

    def _change_cache(self, command: CacheOperation) -> None:
        engine, sequence = self._engine, command.sequence
        self._hooks.follow(command)
        if isinstance(command, Free | RewindSequence):
            self._damaged.pop(sequence, None)
        if failure := self._damaged.get(command.source if isinstance(command, Fork) else sequence):
            self._damaged[sequence] = failure
            return
        try:
            with self._vitals.working():
                if self._concerns_engine(command):
                    apply_cache_operation(engine, command)
        except Exception as error:
            self._damaged[sequence] = failure = self._failure(error)
            if run := self._runs.get(sequence):
                run.failure = run.failure or failure
            engine.free(sequence)  # so that no rewind can pass it off as mended
        self._vitals.cache_bytes = engine.cache_bytes()

    def _concerns_engine(self, command: CacheOperation) -> bool:
        match command:
            case Write(layer=layer):
                return layer in self._place.layers
            case SwapOut(sequence):  # a request may be preempted before its first step
                self._swapped |= {sequence} if self._engine.cache_bytes(sequence) else set()
                return sequence in self._swapped
            case SwapIn(sequence) | Free(sequence) if sequence in self._swapped:
                self._swapped.remove(sequence)
                return True
        return not isinstance(command, SwapIn)

    def _query(self, message: PipelineMessage, query: Query) -> PipelineMessage | PendingResult:
        outcome: Outcome
        found: Sequence[Found]
        try:
            with self._vitals.working():
                outcome, found = self._answer(query)
        except Exception as error:
            outcome, found = self._failure(error), ()
        outcome = next((each for each in message.carried if isinstance(each, Failure)), outcome)
        gathered = ((*(message.found[0] if message.found else ()), *found),)
        if sum(each.values.data.nbytes for each in gathered[0]) > MAX_READ_BYTES:
            outcome, gathered = Failure("request", _TOO_LARGE), ((),)
        if self._place.is_last:
            return lambda: StepResult((outcome,), 0.0, gathered)
        return PipelineMessage(query, (outcome,) if isinstance(outcome, Failure) else (), found=gathered)

    def _answer(self, query: Query) -> tuple[Outcome, Sequence[Found]]:
        engine, place = self._engine, self._place
        match query:
            case Conclude(sequence, logits):
                return self._conclude(sequence, logits)
            case Measure(sequences, checked):
                sizes = enumerate(engine.measure(sequences), place.rank)
                damage = None if checked is None else self._damaged.get(checked)
                return damage, [Found("bytes", rank, Tensor.of(each)) for rank, each in sizes]
            case Unembed() if place.is_last:
                return None, readouts.likeliest(engine, query)
            case Choose(sequence, position, logits, allowed):
                run = self._runs[sequence]
                if run.failure or not place.is_last:
                    return run.failure, ()
                readout = readouts.sample(
                    engine, run.sampler, engine.xp.array(logits.floats()), position, allowed
                )
                return readouts.fetch(engine, readout), ()
            case CheckGradient(tokens, routed):
                SupportsGradients.require(engine).check_gradient(tokens, routed=routed)
            case Backward(sequence, layer) if layer in place.layers:
                run = self._runs[sequence]
                assert run.gradient
                with self._vitals.computing((run.request,)):
                    return None, run.gradient.answer(SupportsGradients.require(engine), query)
            case ReadMatrix(layer=layer) if layer in place.layers:
                return None, matrix_part(engine, query)
            case ReadTensor():
                return None, tensor_part(self._checkpoint, query, place.layers, place.is_last)
            case Read(sequence) | Norms(sequence) if sequence in self._damaged:
                return self._damaged[sequence], ()
            case Read(sequence, layer) if layer in place.layers:
                tensors = SupportsCacheAccess.require(engine).read(sequence, layer)
                return None, [Found(name, layer, each) for name, each in tensors.items()]
            case Norms(sequence, layers, name):
                ours, index = (layer for layer in layers if layer in place.layers), name == "values"
                norms = ((n, SupportsCacheAccess.require(engine).norms(sequence, n)[index]) for n in ours)
                return None, [Found(name, layer, Tensor.of(each)) for layer, each in norms]
        return None, ()

    def _conclude(self, sequence: int, with_logits: bool) -> tuple[Outcome, Sequence[Found]]:
        run = self._runs.pop(sequence)
        if run.outer:
            self._runs[sequence] = run.outer
        self._rest_if_idle()
        if run.failure:
            if run.wrote:
                self._damaged[sequence] = run.failure
            return run.failure, ()
        wanted = with_logits and run.logits is not None
        logits = Values(Tensor.of(self._engine.fetch(run.logits[-1]))) if wanted else None
        return logits, run.probes.summed() if run.probes else ()

    def _step(
        self, message: PipelineMessage, segments: Sequence[StepSegment]
    ) -> PipelineMessage | PendingResult:
        runs = [self._runs[segment.sequence] for segment in segments]
        requests = tuple(run.request for run in runs)
        with self._vitals.computing(requests) as issuing:
            inputs = list(map(self._engine_input, segments, runs, message.carried or [None] * len(segments)))
            outputs = self._forward([each for each in inputs if each])
            for segment, given in zip(segments, inputs, strict=True):
                if given and isinstance(probe := given.probe, SpanProbe) and probe.logits_point:
                    self._visit_logits(segment, given.rows, probe, outputs)
            pending = self._read_all(segments, outputs) if self._place.is_last else []
        self._vitals.steps += 1
        self._vitals.cache_bytes = self._engine.cache_bytes()
        found = _gathered(message.found, inputs)
        if not self._place.is_last:
            carried = tuple(
                run.failure or Hidden(outputs.get(segment.sequence, _STOPPED))
                for segment, run in zip(segments, runs, strict=True)
            )
            return PipelineMessage(message.command, carried, max(message.seconds, issuing.seconds), found)

        def result() -> StepResult:
            with self._vitals.computing(requests) as waiting:
                outcomes = tuple(map(self._fetch, pending))
            self._rest_if_idle()
            return StepResult(outcomes, max(message.seconds, issuing.seconds + waiting.seconds), found)

        return result

    def _rest_if_idle(self) -> None:
        if not self._runs:
            self._vitals.rest()

    def _engine_input(
        self, segment: StepSegment, run: _Run, received: Hidden | Failure | None
    ) -> Segment | None:
        run.wrote |= not segment.reread
        depth, layers = run.probes and run.probes.depth, self._place.layers
        if isinstance(received, Failure):
            run.failure = run.failure or received
        elif not (run.failure or run.rules_out(segment) or (depth and depth <= layers.start)):
            tokens = run.sampler.newest if run.sampler and segment.tokens is None else segment.tokens
            span = range(segment.start, segment.start + (len(segment.tokens) if segment.tokens else 1))
            probe = run.probes.for_span(span) if run.probes else None
            hidden = received.boundary if received else None
            return Segment(
                segment.sequence,
                segment.start,
                tokens,
                probe.logit_rows(segment.rows) if probe else segment.rows,
                hidden,
                probe,
                segment.reread,
                segment.spare,
                depth if depth and depth <= layers.stop else None,
                run.gradient is not None,
                run.adapter,
            )
        return None

    def _forward(self, segments: Sequence[Segment]) -> dict[int, DeviceArray]:
        try:
            results = self._engine.forward(segments) if segments else []
        except Exception as error:
            results = [error] * len(segments)
        outputs = {}
        for segment, result in zip(segments, results, strict=True):
            if isinstance(result, Exception):
                self._runs[segment.sequence].failure = self._failure(result)
            elif segment.depth is None:
                outputs[segment.sequence] = result
        return outputs

    def _visit_logits(
        self, segment: StepSegment, rows: Sequence[int], probe: SpanProbe, outputs: dict[int, DeviceArray]
    ) -> None:
        """Show a probe the logits of `rows`, and leave in `outputs` those that the segment reads."""
        if segment.sequence not in outputs or not rows:
            return
        try:
            logits = self._engine.fetch(outputs[segment.sequence])
            edited = probe.visit_logits(logits, rows)
            read = (logits if edited is None else edited)[np.searchsorted(rows, segment.rows)]
            outputs[segment.sequence] = self._engine.xp.asarray(read)
        except Exception as error:
            self._runs[segment.sequence].failure = self._failure(error)

    def _read_all(
        self, segments: Sequence[StepSegment], outputs: dict[int, DeviceArray]
    ) -> list[PendingReadout | Outcome]:
        read = {each.sequence: self._read(each, outputs.get(each.sequence)) for each in segments}
        draws = {sequence: each for sequence, each in read.items() if isinstance(each, Draw)}
        pending = {sequence: each for sequence, each in read.items() if not isinstance(each, Draw)}
        for group in alike(draws):
            try:
                chosen = readouts.sample_together(self._engine, list(group.values()))
                pending.update(zip(group, chosen, strict=True))
            except Exception as error:
                for sequence in group:
                    pending[sequence] = self._runs[sequence].failure = self._failure(error)
        return [pending[each.sequence] for each in segments]

    def _read(self, segment: StepSegment, logits: DeviceArray) -> PendingReadout | Draw | Outcome:
        run = self._runs[segment.sequence]
        if run.failure or logits is None or not segment.rows:
            return run.failure
        try:
            run.logits = logits
            return readouts.read(self._engine, segment, logits, run.sampler)
        except Exception as error:
            run.failure = self._failure(error)
            return run.failure

    def _fetch(self, readout: PendingReadout | Outcome) -> Outcome:
        if not isinstance(readout, PendingReadout):
            return readout
        try:
            return readouts.fetch(self._engine, readout)
        except Exception as error:
            return self._failure(error)

    def _failure(self, error: Exception) -> Failure:
        return request_failure(error, self._place.rank)


def _gathered(
    earlier: tuple[tuple[Found, ...], ...], segments: Sequence[Segment | None]
) -> tuple[tuple[Found, ...], ...]:
    ours = [each.probe.found if each and isinstance(each.probe, SpanProbe) else [] for each in segments]
    if not any(ours):
        return earlier
    return tuple((*before, *new) for before, new in zip(earlier or [()] * len(ours), ours, strict=True))
