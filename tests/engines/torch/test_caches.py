"""Batches, evictions and memory on `torch`, in the kinds of layer that the conformance suite lacks."""

from functools import cache

import numpy as np
import pytest

from exo_jupyter.conformance.driver import survey_of
from exo_jupyter.engines.base import Segment
from exo_jupyter.engines.checkpoint.config_reader import Unsupported
from exo_jupyter.engines.checkpoint.folder import Checkpoint
from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.model_spec import cache_bytes
from tests.engines.reference import stored, tiny
from tests.engines.reference.tiny import TOKENS
from tests.support.engines import needs

pytestmark = [pytest.mark.slow, needs("torch")]

RIGHT = tiny.Verdict("right")
_RUN = [name for name, verdict in stored.verdicts("torch").items() if verdict.outcome == "right"]


def families(*quick):
    """These in `make test-slow`, and all the others in `make test-exhaustive`."""
    others = [pytest.param(name, marks=pytest.mark.exhaustive) for name in _RUN if name not in quick]
    return pytest.mark.parametrize("model_type", [*quick, *others])


class Model:
    """A tiny checkpoint on one shard, and in transformers."""

    def __init__(self, model_type, folder):
        from tests.engines.reference import on_torch, oracle

        on_torch.make(model_type, folder)
        checkpoint = Checkpoint(folder)
        self.folder, self.theirs = folder, oracle.load(folder)
        self.structure, self.facts = survey_of("torch", folder, dtype="float32")
        self.ours = on_torch.Pipeline(checkpoint, [0, self.structure.n_layers])
        (self.engine,) = self.ours.shards

    def logits(self, tokens):
        from tests.engines.reference import oracle

        return oracle.logits(self.theirs, tokens)


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    return cache(lambda model_type: Model(model_type, tmp_path_factory.mktemp(model_type)))


def watching(see):
    """A context in which `see` is shown each of PyTorch's operations, and its result."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            see(function, result)
            return result

    return Watch()


# A soft cap and a window; a latent and a recurrence; and a RoPE that the longest sequence must not change.
@pytest.mark.parametrize("model_type", ["gemma2", "bailing_hybrid", "phi3"])
def test_sequences_of_different_lengths_decode_in_one_call(load, model_type):
    model, shapes = load(model_type), []
    sequences = [TOKENS[5:8], TOKENS[9:18], TOKENS[:40]]
    for number, tokens in enumerate(sequences):
        model.ours.run(number, [tokens[:-2]])
    with watching(lambda function, result: "embedding" in str(function) and shapes.append(result.shape[:2])):
        steps = [
            model.ours.step(*((n, len(x) - back, [x[-back]]) for n, x in enumerate(sequences)))
            for back in (2, 1)
        ]
    assert shapes == [(3, 1), (3, 1)]
    for ours, tokens in zip(np.concatenate(steps, axis=1), sequences, strict=True):
        assert tiny.compare(ours, model.logits(tokens)[-2:]) == RIGHT


@pytest.mark.parametrize("count", [1, 2])
def test_a_decode_step_copies_no_long_cache(load, count):
    model, made = load("llama"), []
    for number in range(count):
        model.ours.run(number, [TOKENS[:1] * 300])
    one_layers_keys = model.engine.read(0, 0)["keys"].floats().size

    def see(function, result):
        if not (function.is_view or function._schema.is_mutable) and hasattr(result, "numel"):
            made.append(result.numel())

    with watching(see):
        model.ours.step(*((number, 300, [3]) for number in range(count)))
    assert max(made) < one_layers_keys / 2


@families("gemma2", "bloom")
def test_evicting_equals_masking_in_transformers_or_is_refused(load, model_type):
    import torch

    model, gone = load(model_type), [0, 3, 4, 8, 10]
    model.ours.run(0, [TOKENS[:11]])
    if not model.ours.can("evict"):
        with pytest.raises(RequestError, match="cannot do without some of its rows"):
            model.engine.evict(0, gone)
        return
    model.engine.evict(0, gone)
    model.ours.run(1, [TOKENS[:2]])
    ours = [model.ours.step((0, 11, TOKENS[11:12]), (1, 2, [3]))[0], model.ours.run(0, [TOKENS[12:15]], 12)]
    with torch.no_grad():
        held = model.theirs(input_ids=torch.tensor([TOKENS[:11]]), use_cache=True).cache
        theirs = model.theirs(
            input_ids=torch.tensor([TOKENS[11:15]]),
            attention_mask=torch.tensor([[place not in gone for place in range(15)]]).long(),
            position_ids=torch.arange(11, 15)[None],
            cache=held,
        )
    assert tiny.compare(np.concatenate(ours), theirs.logits[0].numpy()) == RIGHT


@families("bailing_hybrid", "deepseek_v32")
def test_a_cache_stays_within_its_cost_and_survives_a_failure_and_a_swap(load, model_type):
    model, operations = load(model_type), []
    costs = [cost for layer in model.facts.caches for cost in layer]
    model.ours.run(0, [TOKENS[:9], TOKENS[9:12]])
    assert 0 < model.engine.cache_bytes(0) <= cache_bytes(costs, 12, 9)
    model.engine.fork(0, 1, 12)
    with watching(lambda function, _: operations.append(function)):
        model.ours.run(1, [TOKENS[12:13]], 12)

    def fail_late(*_):
        if len(operations) < 10:
            raise MemoryError
        operations.pop()

    del operations[: len(operations) // 4]
    with watching(fail_late):
        (result,) = model.engine.forward([Segment(0, 12, [7], [0])])
    assert isinstance(result, Exception)
    model.engine.rewind(0, 12)
    model.engine.swap_out(0, 0)
    assert model.engine.cache_bytes(0) == 0
    model.engine.swap_in(0)
    assert (
        tiny.compare(model.ours.run(0, [TOKENS[12:13], TOKENS[13:15]], 12), model.logits(TOKENS[:15])[12:])
        == RIGHT
    )


def test_a_rank_keeps_no_recurrent_state_from_its_dry_run(load):
    from exo_jupyter.engines.torch.dry_run import dry_run

    layout = dry_run(Checkpoint(load("bailing_hybrid").folder), "float32", False, range(1)).layout
    kept = [each for slot in layout.slots.values() for each in slot.recurrent.values()]
    assert 0 < sum(x.untyped_storage().nbytes() for x in kept) < sum(x.nbytes for x in kept) / 10


def test_cache_bits_are_declined_for_a_cache_of_the_models_own_kind(load):
    with pytest.raises(Unsupported, match="cannot have cache_bits=8, since its cache is of the model's own"):
        survey_of("torch", load("deepseek_v32").folder, cache_bits=8)
