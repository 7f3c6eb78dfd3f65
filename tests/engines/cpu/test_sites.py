"""The sites inside attention and the MLP, in every family, against transformers."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from exo_jupyter.conformance.recorder import Recorder
from exo_jupyter.engines.base import Segment, TensorShare
from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.model_spec import ENGINE_SITES, PAIR_SITES, Portion
from exo_jupyter.rank.distributed.collectives import Collectives
from exo_jupyter.rank.runtime.vitals import Vitals
from tests.engines.cpu import driver, site_edits, tiny
from tests.engines.cpu.site_edits import N_LAYERS, RECORDED, SITES, TOKENS, rerouted, rescored, scaled
from tests.rank.distributed.tensor_parallel.tour import Case
from tests.support.memory_transport import MemoryTransport
from tests.support.ranks import in_threads

REFERENCE = dict(np.load(Path(__file__).with_name("site_reference.npz")))
PACKABLE = {"hidden_size": 64, "head_dim": 16, "intermediate_size": 128, "num_attention_heads": 4}


@dataclass
class Editor:
    """Makes the edits that the reference has. `firsts` has a slice's first head or neuron, by site."""

    points: frozenset
    positions: np.ndarray
    firsts: dict
    seen: dict = field(default_factory=dict)

    @property
    def queries(self):
        return range(len(self.positions))

    def visit(self, site, layer, values):
        self.seen[site, layer] = values.copy()
        return (
            rerouted(values, self.positions) if site == "router" else scaled(values, self.firsts.get(site, 0))
        )

    def score(self, layer, scores, keys):
        self.seen["scores", layer] = self._with_all_keys(scores, keys, -np.inf)
        return rescored(scores, keys, self.firsts.get("queries", 0))

    def attend(self, layer, weights, keys):
        self.seen["attention", layer] = self._with_all_keys(weights, keys, 0)

    def _with_all_keys(self, pairs, keys, masked):
        whole = np.full((*pairs.shape[:2], len(TOKENS)), masked, np.float32)
        whole[..., keys] = pairs
        return whole


def served(engine, sites, layers=range(N_LAYERS)):
    return frozenset((site, n) for n in layers for site in sites if site not in engine.describe(n).unserved)


def edited(engine, chunks, firsts=None):
    """What the reference has. Every step shares its batch with a sequence that is not probed."""
    steps, start = [], 0
    for count in chunks:
        probe = Editor(served(engine, SITES), np.arange(start, start + count), firsts or {})
        tokens, rows = TOKENS[start : start + count], range(count)
        other, logits = engine.forward(
            [Segment(1, start, tokens, rows), Segment(0, start, tokens, rows, probe=probe)]
        )
        assert not isinstance(logits, Exception), logits
        last = {site: values for (site, layer), values in probe.seen.items() if layer == N_LAYERS - 1}
        steps.append(last | {"logits": logits, "unedited": other})
        start += count
    axes = {name: int(name in PAIR_SITES) for name in steps[0]}
    joined = {name: np.concatenate([step[name] for step in steps], axes[name]) for name in axes}
    return {name: values.take(range(-RECORDED, 0), axes[name]) for name, values in joined.items()}


def check(variant, seen):
    expected = {key.split()[1]: values for key, values in REFERENCE.items() if key.split()[0] == variant}
    assert seen.keys() - {"unedited"} == expected.keys()
    for name, values in expected.items():
        assert_allclose(seen[name], values, rtol=0, atol=driver.TOLERANCE, strict=True, err_msg=name)


@pytest.mark.parametrize("variant", site_edits.VARIANTS)
def test_sites_and_their_edits_match_transformers(tmp_path, variant):
    engine = driver.load(site_edits.write(tmp_path, variant), range(N_LAYERS), threads=2)
    check(variant, whole := edited(engine, [26]))
    for name, values in edited(engine, [20, 3, 1, 1, 1]).items():
        assert_array_equal(values, whole[name], err_msg=name)
    assert_array_equal(whole["unedited"], driver.logits([engine], TOKENS)[-RECORDED:])


@pytest.mark.parametrize("variant", ["gpt2", "neox", "olmo2", "phi3", "granite-moe"])
def test_a_slice_shows_and_edits_its_own_heads_and_neurons(tmp_path, variant):
    heads, kv_heads = (4, 4) if variant in ("gpt2", "neox") else (3, 1)
    inner = 240 if variant == "gpt2" else 83
    portions = [Portion((0, heads), (0, 48), (0, 16)), Portion((heads, 6), (48, inner), (16, 37))]
    case = Case(str(site_edits.write(tmp_path, variant)), "cpu", None, N_LAYERS, portions)
    firsts = {"queries": heads, "keys": kv_heads, "values": kv_heads, "neurons": 48}

    def part(transport):
        engine = case.load(TensorShare(portions[transport.rank], Collectives(transport, Vitals())))
        return edited(engine, [24, 1, 1], firsts if transport.rank else None)

    first, second = in_threads(part, MemoryTransport.group(2, "tensor"))
    for name, values in second.items():
        if name in ("residual_mid", "router"):
            assert_array_equal(values, first[name])
        else:
            first[name] = np.concatenate([first[name], values], int(name not in PAIR_SITES))
    check(variant, first)


def test_slices_reach_the_same_sums_in_a_batch_of_mixed_depths(tmp_path):
    portions = [Portion((0, 3), (0, 48), (0, 16)), Portion((3, 6), (48, 83), (16, 37))]
    case = Case(str(tiny.write(tmp_path, *tiny.model("olmo2"))), "cpu", None, 4, portions)

    def part(transport):
        engine = case.load(TensorShare(portions[transport.rank], Collectives(transport, Vitals())))
        shallow = [Segment(n, 0, TOKENS[:n], depth=n) for n in (1, 3)]
        return engine.forward([*shallow, Segment(0, 0, tiny.TOKENS, range(len(tiny.TOKENS)))])[-1]

    logits = np.hstack(in_threads(part, MemoryTransport.group(2, "tensor")))
    assert driver.error_from_reference("olmo2", logits) < driver.TOLERANCE


def test_a_shallow_segment_is_not_taken_through_a_deep_ones_layers(tmp_path, monkeypatch):
    from exo_jupyter.engines.cpu.thread_pool import Run  # `driver` skips where that cannot be imported

    engine, work, start = driver.load(tiny.write(tmp_path, *tiny.model("llama"))), [], Run.__init__

    def counted(run, pool, operations, step, *others):
        work.append(len(operations) * step.rows)
        start(run, pool, operations, step, *others)

    def cost(*segments):
        work.clear()
        engine.forward(segments)
        return sum(work)

    monkeypatch.setattr(Run, "__init__", counted)
    shallow, deep = Segment(0, 0, TOKENS, depth=1), Segment(1, 0, TOKENS[:2])
    assert cost(shallow, deep) == cost(shallow) + cost(deep)
    assert 4 * cost(shallow) == cost(Segment(0, 0, TOKENS)) > 0


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"depth": 2, "rows": [0]}, "has no logits"),
        ({"depth": 0}, "must reach layer 0"),
        ({"depth": 2, "probe": Recorder({("keys", 2)})}, "no site keys in layer 2"),
        ({"probe": Recorder({("router", 1)})}, "no site router in layer 1"),
        ({"probe": Recorder({("keys", 1)}, edit=lambda *seen: seen[2][:, :1])}, r"needs \(26, 2, 10\)"),
    ],
)
def test_what_cannot_be_served_is_refused(tmp_path, options, reason):
    (error,) = driver.load(tiny.write(tmp_path, *tiny.model("llama"))).forward(
        [Segment(0, 0, TOKENS, **options)]
    )
    with pytest.raises(RequestError, match=reason):
        raise error


@pytest.mark.parametrize(("bits", "cache_bits"), [(4, 8), (8, 16)])
def test_quantised_sites_are_those_that_the_matrices_read(tmp_path, bits, cache_bits):
    settings = PACKABLE | {"moe_intermediate_size": 64, "num_experts": 4, "num_hidden_layers": N_LAYERS}
    folder = tiny.write(tmp_path, *tiny.model("qwen3-moe-alternating", **settings))
    engine = driver.load(folder, range(N_LAYERS), 2, dtype="auto", bits=bits, cache_bits=cache_bits)

    def run(edit):
        probe = Recorder(served(engine, ENGINE_SITES[1:]), range(len(TOKENS)), edit)
        (logits,) = engine.forward([Segment(0, 0, TOKENS, range(len(TOKENS)), probe=probe)])
        return logits, {(site, layer): values for site, layer, values in probe.seen}

    logits, usual = run(lambda site, layer, values, *keys: values.copy())
    assert_array_equal(logits, driver.logits([engine], TOKENS))
    for site, layer, result in [
        ("values", 0, "heads"),
        ("neurons", 0, "mlp_output"),
        ("router", 1, "mlp_output"),
    ]:
        _, seen = run(lambda *seen, point=(site, layer): 2 * seen[2] if seen[:2] == point else None)
        assert_allclose(seen[result, layer], 2 * usual[result, layer], atol=1e-5, err_msg=site)


def test_edited_scores_reach_every_piece_of_a_long_context(tmp_path):
    """With more threads than heads, several share one head's slots."""
    folder = tiny.write(tmp_path, *tiny.model("one-key-head", head_dim=64, max_position_embeddings=512))
    engine, tokens = driver.load(folder, threads=4), 2 * tiny.TOKENS
    hidden = range(40, 280)

    def hide(site, layer, scores, keys):
        return np.where(np.isin(keys, hidden), -np.inf, scores)

    driver.logits([engine], tokens)
    engine.fork(0, 1, 300)
    engine.evict(1, hidden)
    probe = Recorder({("scores", layer) for layer in range(4)}, [0], hide)
    (masked,) = engine.forward([Segment(0, 300, [7], [0], probe=probe)])
    assert_allclose(masked, driver.step([engine], [(1, 300, [7])])[0], atol=driver.TOLERANCE)


def test_a_long_prompt_can_go_through_every_expert(tmp_path):
    """It has more choices than the experts' memory holds at once."""
    engine = driver.load(tiny.write(tmp_path, *tiny.model("olmoe")))

    def run(start, tokens):
        probe = Recorder({("router", 0)}, edit=lambda *seen: seen[2] + 0.25)
        return engine.forward([Segment(0, start, tokens, range(len(tokens)), probe=probe)])[0]

    chunks = [run(start, tiny.TOKENS[start : start + 50]) for start in range(0, 150, 50)]
    assert_array_equal(run(0, tiny.TOKENS), np.concatenate(chunks))
