"""An engine that has only the core runs a model, and whatever else is asked of it is refused by name."""

import numpy as np
import pytest

from exo_jupyter.conformance.driver import close
from exo_jupyter.conformance.models import LAYERS, TOKENS
from exo_jupyter.conformance.plain import Plain
from exo_jupyter.engines import registry
from exo_jupyter.engines.base import Shard, SupportsTensorParallel, TensorShare
from exo_jupyter.engines.checkpoint.folder import Checkpoint
from exo_jupyter.protocol.arrays import Tensor
from exo_jupyter.protocol.errors import LoadError, RequestError
from exo_jupyter.protocol.llm.interventions import CaptureSpec, EditSpec, Probes
from exo_jupyter.protocol.llm.requests import Sampling
from exo_jupyter.protocol.messages import step
from exo_jupyter.protocol.model_spec import Portion
from exo_jupyter.rank.distributed.collectives import Collectives
from exo_jupyter.rank.distributed.tensor_parallel import TensorParallelEngine, TensorParallelWorker
from exo_jupyter.rank.llm.capabilities import ModelCapabilities
from exo_jupyter.rank.llm.model_runner import ModelRunner, RankPosition
from exo_jupyter.rank.llm.plan_captures import plan_captures
from exo_jupyter.rank.llm.selections import Extent
from exo_jupyter.rank.llm.validate_edits import resolve
from exo_jupyter.rank.runtime.vitals import Vitals
from tests.engines.outside.exo_little.engine import LittleEngine
from tests.support.memory_transport import MemoryTransport
from tests.support.ranks import in_thread, in_threads

NO_PROBES = "the little engine has no probes (engine="
NO_CACHE_ACCESS = "the little engine has no cache access (engine="
PROMPT = TOKENS[:9]


class SlicedEngine(LittleEngine, SupportsTensorParallel):
    """It has that one capability, and divides only the logits."""

    def __init__(self, checkpoint, shard, report):
        super().__init__(checkpoint, shard, report)
        self._columns = slice(*shard.share.portion.vocabulary)

    def forward(self, segments):
        return [each[:, self._columns] for each in super().forward(segments)]

    def cache_slices(self, layer):
        return {}


class Ranks:
    """A model runner for each engine. A command passes through them all, as it does in a pipeline."""

    def __init__(self, engines):
        self.capabilities = ModelCapabilities(
            [engine.describe(layer) for layers, engine in engines.items() for layer in layers], 320
        )
        self._runners = [
            ModelRunner(engine, None, RankPosition(rank, layers, layers.stop == LAYERS.stop), Vitals(), None)
            for rank, (layers, engine) in enumerate(engines.items())
        ]

    def execute(self, command):
        message = step.PipelineMessage(command)
        for runner in self._runners:
            message = message and runner.execute(message)
        return message and message()

    def run(self, sequence, start, tokens, readout="logits", **begin):
        rows = tuple(range(len(tokens))) if readout == "logits" else (len(tokens) - 1,)
        self.execute(step.Begin(sequence, 0, **begin))
        result = self.execute(step.Step((step.StepSegment(sequence, start, tuple(tokens), readout, rows),)))
        self.execute(step.Conclude(sequence))
        return result.outcomes[0]


@pytest.fixture
def load(folders, monkeypatch):
    written_here, installed = {"little": LittleEngine, "sliced": SlicedEngine}, registry.engine_class

    def load(name, layers=LAYERS, share=None):
        shard = Shard(layers, "float32", share=share)
        return registry.make_engine(name, Checkpoint(folders["full"]), shard, lambda *_: None)

    monkeypatch.setattr(registry, "engine_class", lambda name: written_here.get(name) or installed(name))
    return load


@pytest.fixture(params=["alone", "before mlx", "after mlx", "tensor parallel"])
def ranks(request, load):
    """Layer 2 is on the little engine in each."""
    if request.param != "tensor parallel":
        names = {
            "alone": {LAYERS: "little"},
            "before mlx": {range(3): "little", range(3, 4): "mlx"},
            "after mlx": {range(2): "mlx", range(2, 4): "little"},
        }[request.param]
        yield Ranks({layers: load(name, layers) for layers, name in names.items()})
        return
    group = MemoryTransport.group(2, "tensor")
    first, second = (Collectives(transport, Vitals()) for transport in group)
    own, other = (
        load("sliced", share=TensorShare(Portion((0, 0), (0, 0), columns), peers))
        for columns, peers in [((0, 100), first), ((100, 320), second)]
    )
    following = in_thread(TensorParallelWorker(other, second).follow, Vitals())
    yield Ranks({LAYERS: TensorParallelEngine(own, first, Vitals())})
    first.broadcast(step.Exit())
    following.result(60)
    in_threads(MemoryTransport.close, group)


def test_the_core_alone_prefills_forks_rewinds_and_samples(ranks, folders):
    expected = Plain(folders["full"]).extend(PROMPT)
    close(ranks.run(0, 0, PROMPT).values.floats(), expected)
    ranks.execute(step.Fork(1, 0, 6))
    ranks.execute(step.RewindSequence(0, 4))
    close(ranks.run(0, 4, PROMPT[4:]).values.floats(), expected[4:])
    assert ranks.run(1, 6, PROMPT[6:], "sample", sampling=Sampling(seed=0)).token == expected[-1].argmax()
    ranks.execute(step.Free(0))
    (sizes,) = ranks.execute(step.Measure((0, 1))).found
    assert {tuple(each.values.raw() > 0) for each in sizes} == {(False, True)}


def test_rank_0_refuses_what_the_engine_lacks_before_any_work(ranks):
    with pytest.raises(RequestError) as edit:
        next(resolve([EditSpec("Ablate", 2, "residual")], ranks.capabilities, Extent(range(9))))
    assert NO_PROBES in str(edit.value)
    for capture in (None, ("residual",)):
        with pytest.raises(RequestError) as trace:
            plan_captures(CaptureSpec(capture, (2,), None, 10**9), (), ranks.capabilities, Extent(range(9)))
        assert NO_PROBES in str(trace.value)
    assert NO_CACHE_ACCESS in ranks.capabilities.why_not("evict")
    assert NO_CACHE_ACCESS in ranks.capabilities.why_not("save")
    assert not ranks.capabilities.why_not("rewind")


def test_a_rank_refuses_it_too_and_passes_nothing_over(ranks, folders):
    edits = Probes((EditSpec("Ablate", 2, "residual"),))
    assert NO_PROBES in ranks.run(1, 0, PROMPT, probes=edits).message
    ranks.run(0, 0, PROMPT[:5])
    for query in (step.Read(0, 2), step.Norms(0, tuple(LAYERS), "keys")):
        assert NO_CACHE_ACCESS in ranks.execute(query).outcomes[0].message
    close(ranks.run(0, 5, PROMPT[5:]).values.floats(), Plain(folders["full"]).extend(PROMPT)[5:])
    ranks.execute(step.EvictRows(0, (1,)))
    assert NO_CACHE_ACCESS in ranks.run(0, 9, [1]).message


def test_the_logit_lens_needs_probes(load):
    lens = step.Unembed(Tensor.of(np.ones((1, 64), np.float32)), 1)
    assert NO_PROBES in Ranks({LAYERS: load("little")}).execute(lens).outcomes[0].message


def test_the_other_engine_of_a_pipeline_keeps_its_capabilities(load, folders):
    ranks = Ranks({range(2): load("mlx", range(2)), range(2, 4): load("little", range(2, 4))})
    edits = tuple(resolve([EditSpec("Ablate", 1, "mlp_output")], ranks.capabilities, Extent(range(9))))
    plain = Plain(folders["full"])
    expected = plain.extend(PROMPT, lambda *at: 0 * at[2] if at[:2] == ("mlp_output", 1) else None)
    close(ranks.run(0, 0, PROMPT, probes=Probes(edits)).values.floats(), expected)
    (found,) = ranks.execute(step.Read(0, 1)).found
    close(next(each.values for each in found if each.name == "keys").floats(), plain.keys(1))


def test_a_tensor_split_is_refused_before_the_engine_loads(load, monkeypatch):
    monkeypatch.delattr(LittleEngine, "__init__")
    with pytest.raises(
        LoadError, match=r"the little engine has no tensor parallelism \(engine=.*'mlx' has\)"
    ):
        load("little", share=TensorShare(Portion((0, 2), (0, 64), (0, 100)), None))
