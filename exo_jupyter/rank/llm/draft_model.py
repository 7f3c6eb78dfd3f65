"""The draft model: a whole small model on rank 0, which guesses what the large one will sample."""

import itertools
import math
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from exo_jupyter.engines.base import Engine, OnProgress, Segment, Shard
from exo_jupyter.engines.checkpoint.folder import Checkpoint
from exo_jupyter.engines.registry import make_engine
from exo_jupyter.protocol.arrays import Floats
from exo_jupyter.protocol.errors import LoadError, unusable_draft
from exo_jupyter.protocol.llm.sampling_params import Sampling
from exo_jupyter.protocol.messages.rank import Assign
from exo_jupyter.protocol.plans import PlannedDraft
from exo_jupyter.rank.llm.capabilities import ModelCapabilities
from exo_jupyter.rank.llm.output_processor import Generation
from exo_jupyter.rank.llm.sampler import Sampler
from exo_jupyter.rank.llm.scheduling.draft_cost import Pace
from exo_jupyter.rank.llm.scheduling.model_drafter import DraftRecord, Guess, ModelDrafter
from exo_jupyter.rank.llm.scheduling.prefix_cache import common_length
from exo_jupyter.rank.llm.scheduling.speculative import Drafter
from exo_jupyter.rank.runtime.vitals import Vitals

_IDLE_TURNS = 64  # that other replies have asked for, after which a cache that was not used is theirs to take
_MOST_FAILURES = 3  # with no guess in between. Then the draft is not used again
_TIMED_TOKENS = 32


def load_draft(assign: Assign, vitals: Vitals, report: OnProgress) -> "DraftModel | None":
    """Load the draft that `assign` names, if there is one, and prove that it runs."""
    if not (draft := assign.draft):
        return None

    def report_draft(activity: str, done: int, total: int) -> None:
        report(f"draft: {activity}", done, total)

    plan, layers = draft.plan, range(draft.plan.n_layers)
    try:
        report_draft(f"starting the {plan.engine} engine", 0, 0)
        checkpoint = Checkpoint(Path(draft.folder), bits=plan.bits, description=draft.description)
        shard = Shard(layers, "auto", assign.threads, assign.trust_remote_code)
        engine = make_engine(plan.engine, checkpoint, shard, report_draft)
        capabilities = ModelCapabilities([engine.describe(layer) for layer in layers], plan.vocab_size)
        if reason := capabilities.why_not("rewind"):
            raise LoadError(f"It cannot take a wrong guess back: {reason}. Choose another draft.")
        return DraftModel(engine, plan, min(plan.vocab_size, assign.limits.vocab_size), vitals)
    except (LoadError, FloatingPointError) as error:
        raise unusable_draft(plan.source, error) from None


class DraftModel:
    """Runs the draft for all replies, and shares its few caches among them. It is timed when it is made."""

    def __init__(self, engine: Engine, plan: PlannedDraft, vocab_size: int, vitals: Vitals) -> None:
        """`vocab_size` is the smaller of the two models', whose embeddings may be padded differently."""
        self._engine, self._plan, self._vitals = engine, plan, vitals
        self.vocab_size = vocab_size
        self.capacity = plan.context
        self.weight_bytes = engine.weight_bytes
        self._record = DraftRecord()
        self._sequences = itertools.count()
        self._held: dict[int, list[int]] = {}  # the tokens in each sequence's cache
        self._used: dict[int, int] = {}  # the turn at which each last ran
        self._turn = 0
        self._failures = 0
        self._time_passes()

    @contextmanager
    def drafter(
        self, generation: Generation, history: Sequence[int], limit: int, pace: Callable[[], Pace]
    ) -> Iterator[Drafter]:
        """One reply's drafter, which knows `history`. Its cache is freed at the end of the block."""
        sequence = next(self._sequences)
        try:
            yield ModelDrafter(history, limit, _ReplyCache(self, sequence, generation), self._record, pace)
        finally:
            self._free(sequence)

    def has_room(self, sequence: int) -> bool:
        """Whether it has a cache or can have one, if need be from a reply that has paused or backed off."""
        self._turn += 1
        if sequence not in self._held and len(self._held) == self._plan.caches:
            idlest = min(self._used, key=self._used.__getitem__)
            if self._turn - self._used[idlest] <= _IDLE_TURNS:
                return False
            self._free(idlest)
        return self._is_trusted

    def shared(self, sequence: int, text: Sequence[int]) -> int:
        """How many tokens of `text` need not be run. The last always is, for its logits."""
        return common_length(np.array(self._held.get(sequence, ()), np.int32), np.array(text[:-1], np.int32))

    def guess(self, sequence: int, text: Sequence[int], sampler: Sampler, position: int) -> Guess | None:
        """Sample what follows `text`, with the noise of `position`. None after a failure, which is logged."""
        try:
            guess = self._guess(sequence, text, sampler, position)
        except Exception:
            self._failures += 1
            outcome = (
                "the reply goes on without it" if self._is_trusted else "it is off until the next launch"
            )
            print(f"The draft failed, and {outcome}.\n{traceback.format_exc()}", file=sys.stderr)
            self._free(sequence)
            return None
        self._failures = 0
        return guess

    def known(self, tokens: Sequence[int]) -> list[int]:
        """`tokens`, with a stand-in for any that lies in the padding of the large model's embedding."""
        return [token if 0 <= token < self.vocab_size else 0 for token in tokens]

    @property
    def _is_trusted(self) -> bool:
        return self._failures < _MOST_FAILURES

    def _guess(self, sequence: int, text: Sequence[int], sampler: Sampler, position: int) -> Guess:
        if self._engine.asynchronous:  # a step may still be on the device, and its time is not the draft's
            self._engine.fetch(self._engine.xp.ones(1) + 1)
        with self._vitals.computing(()) as timing:
            logits = self._logits(sequence, text)
            if not math.isfinite(logits.max()):
                raise FloatingPointError("Its logits are not finite. Its weights may be damaged.")
            tokens, logprobs = sampler.sample(logits, position)
        return Guess(int(tokens[0]), math.exp(logprobs[0]), timing.seconds)

    def _logits(self, sequence: int, text: Sequence[int]) -> Floats:
        engine, start = self._engine, self.shared(sequence, text)
        if not start:
            engine.free(sequence)
        elif start < len(self._held[sequence]):
            engine.rewind(sequence, start)
        self._held[sequence], self._used[sequence] = list(text), self._turn
        tokens = self.known(text[start:])
        (result,) = engine.forward([Segment(sequence, start, tokens, [len(tokens) - 1], spare=0)])
        if isinstance(result, Exception):
            raise result
        self._vitals.draft_cache_bytes = engine.cache_bytes()
        return engine.fetch(result)[0, : self.vocab_size]

    def _free(self, sequence: int) -> None:
        if self._held.pop(sequence, None):
            del self._used[sequence]
            with suppress(Exception):  # an engine that has failed may fail again
                self._engine.free(sequence)
                self._vitals.draft_cache_bytes = self._engine.cache_bytes()

    def _time_passes(self) -> None:
        sampler, text = Sampler(np, Sampling(seed=0)), list(range(min(_TIMED_TOKENS, self.capacity // 2)))
        for sequence in itertools.islice(self._sequences, 2):  # the first meets cold memory
            self._record.reading.observe(self._guess(sequence, text, sampler, 0).seconds / len(text))
            for length in range(1, 3):
                self._record.guessing.observe(self._guess(sequence, text + text[:length], sampler, 0).seconds)
            self._free(sequence)


class _ReplyCache:
    """One reply's cache in the draft model. It samples as the reply does, with its noise, to agree more."""

    def __init__(self, model: DraftModel, sequence: int, generation: Generation) -> None:
        self._model, self._sequence = model, sequence
        self._sampling = replace(generation.sampling, top_logprobs=0)
        self._filters = generation.filters
        self._looks_back = generation.looks_back
        self._has_failed = False
        self.capacity = model.capacity

    def is_available(self) -> bool:
        return not self._has_failed and self._model.has_room(self._sequence)

    def unread(self, text: Sequence[int]) -> int:
        return len(text) - self._model.shared(self._sequence, text)

    def guess(self, text: Sequence[int], sequence: Sequence[int]) -> Guess | None:
        # A new sampler each time, since one cannot take back the guesses that it has seen.
        sampler = Sampler(
            np, self._sampling, self._model.known(sequence) if self._looks_back else (), self._filters
        )
        guess = self._model.guess(self._sequence, text, sampler, len(sequence) - 1)
        self._has_failed = guess is None
        return guess
