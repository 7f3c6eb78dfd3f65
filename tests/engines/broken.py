"""Engines with one fault each, of the kind that still gives fluent text, and the test that must find it."""

from dataclasses import replace

import msgspec
import numpy as np

from exo_jupyter.engines.base import SupportsSwap
from exo_jupyter.engines.checkpoint.config_reader import Unsupported
from exo_jupyter.engines.mlx.engine import MlxEngine
from exo_jupyter.plugins import mlx
from exo_jupyter.plugins.declaration import EngineDeclaration
from exo_jupyter.protocol.arrays import Boundary, Tensor
from exo_jupyter.protocol.model_spec import CacheCost, EngineFacts, Structure
from tests.engines.outside.exo_little.engine import LittleEngine
from tests.engines.outside.exo_little.engine import survey as little_survey

CAUGHT_BY = {}  # by each engine's name: a part, and words of a test's name


def caught_by(part, words):
    """Declares a faulty class with a sound survey, or a faulty survey with a sound class."""

    def declare(faulty):
        engine, survey = (faulty, little_survey) if isinstance(faulty, type) else (LittleEngine, faulty)
        is_mlx = issubclass(engine, MlxEngine)
        faulty.declaration = EngineDeclaration(
            engine=f"{engine.__module__}:{engine.__name__}",
            survey=mlx.ENGINE.survey if is_mlx else f"{survey.__module__}:{survey.__name__}",
            capabilities=mlx.ENGINE.capabilities * is_mlx,
        )
        CAUGHT_BY[faulty.__name__] = part, words
        return faulty

    return declare


@caught_by("TestCore", "however_the_tokens_are_chunked")
class StartsEachChunkAtZero(LittleEngine):
    def rotate(self, heads, at):
        return super().rotate(heads, at - at[0])


@caught_by("TestCore", "only_the_rows")
class SkipsTheWeightsOfNorms(LittleEngine):
    def norm(self, x, name):
        return super().norm(x, name) / self.weights[name]


@caught_by("TestCore", "a_fork_is_independent")
class ForksShareOneCache(LittleEngine):
    twins = ()

    def fork(self, source, target, length):
        super().fork(source, target, length)
        self.twins += ((source, target),)

    def rewind(self, sequence, length):
        for each in (sequence, *(target for source, target in self.twins if source == sequence)):
            super().rewind(each, length)


@caught_by("TestCore", "results_stay_valid")
class ReusesABuffer(LittleEngine):
    buffer = np.empty((1, 1, 64), np.float32)

    def run(self, segment):
        result = super().run(segment)
        if isinstance(result, Boundary) and len(segment.tokens) == 1:
            self.buffer[:] = result.tensors[0].raw()
            return Boundary((Tensor.of(self.buffer),))
        return result


@caught_by("TestCore", "other_tokens_that_are_reread")
class RereadsOnARewoundCopy(LittleEngine):
    def run(self, segment):
        if not segment.reread:
            return super().run(segment)
        self.fork(segment.sequence, -1, segment.start)
        return super().run(replace(segment, sequence=-1, reread=False))


@caught_by("TestCore", "a_failed_segment")
class FailsTheWholeBatch(LittleEngine):
    def forward(self, segments):
        results = super().forward(segments)
        errors = [each for each in results if isinstance(each, Exception)]
        return errors[:1] * len(results) or results


@caught_by("TestCore", "any_float_type")
class TakesBfloat16ForFloat16(LittleEngine):
    def run(self, segment):
        if segment.hidden and (given := segment.hidden.tensors[0]).dtype == "bfloat16":
            segment = replace(segment, hidden=Boundary((Tensor("float16", given.shape, given.data),)))
        return super().run(segment)


@caught_by("TestCore", "freeing")
class NeverFrees(LittleEngine):
    def free(self, sequence):
        pass


@caught_by("TestHistories", "any_history")
class ForksOneRowTooFew(LittleEngine):
    def fork(self, source, target, length):
        super().fork(source, target, length - 1)


@caught_by("TestSurvey", "the_capabilities_of_the_class")
class HasWhatItDoesNotDeclare(LittleEngine, SupportsSwap):
    pass


@caught_by("TestSurvey", "a_changed_setting")
def passes_over_rope_scaling(checkpoint, request):
    ropes = tuple(msgspec.structs.replace(rope, scaling=None) for rope in checkpoint.description.ropes)
    checkpoint.description = msgspec.structs.replace(checkpoint.description, ropes=ropes)
    return little_survey(checkpoint, request)


@caught_by("TestSurvey", "does_not_call_for")
def accepts_everything(checkpoint, request):
    return Structure(4, 320, ()), EngineFacts(((CacheCost(256),),) * 4)


@caught_by("TestSurvey", "a_plain_llama_is_accepted")
def declines_everything(checkpoint, request):
    raise Unsupported("it is a model")


@caught_by("TestSurvey", "a_cache_takes_no_more")
def forgets_the_values(checkpoint, request):
    return little_survey(checkpoint, request)[0], EngineFacts(((CacheCost(128),),) * 4)


@caught_by("TestCacheAccess", "a_whole_layer_can_be_empty")
class EvictsFromAllHeads(MlxEngine):
    def evict(self, sequence, positions, heads=None):
        super().evict(sequence, positions)


@caught_by("TestSwap", "releases_memory")
class OnlyPretendsToSwap(MlxEngine):
    def swap_out(self, sequence, keep):
        pass


@caught_by("TestProbes", "any_residual_can_be_unembedded")
class CentresTheLens(MlxEngine):
    def unembed(self, residuals, adapter=None):
        return super().unembed(residuals - residuals.mean(axis=-1, keepdims=True), adapter)


@caught_by("TestWeights", "nothing_folded_in")
class TransposesSquareMatrices(MlxEngine):
    def matrix(self, role, layer, rows=slice(None), adapter=None):
        whole = super().matrix(role, layer, adapter=adapter)
        return (whole.T if len(whole) == 64 else whole)[rows]


@caught_by("TestGradients", "can_begin_at_a_layer")
class IsOnePercentOff(MlxEngine):
    def backward(self, sequence, layer, probe, gradients):
        return super().backward(sequence, layer, probe, [0.99 * each for each in gradients])


@caught_by("TestAdapters", "has_its_own_adapter")
class GivesABatchItsFirstAdapter(MlxEngine):
    def forward(self, segments):
        return super().forward([replace(each, adapter=segments[0].adapter) for each in segments])
