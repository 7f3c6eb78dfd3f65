import functools
import pickle
import sys
import threading

import numpy as np
import pytest
from msgspec.structs import replace

import exo_jupyter as exo
from exo_jupyter.client.interventions import edit_specs
from exo_jupyter.conformance.plain import Plain
from exo_jupyter.protocol.model_spec import SITES
from tests.support.caches import GREEDY, assert_close, greedy, ids
from tests.support.engines import log_softmax

pytestmark = pytest.mark.ranks_in_threads

EDITABLE = ["heads", "attention_output", "mlp_output", "residual"]
EVERYTHING = [site for site in SITES if site != "router"]
PROMPT = ids(150)  # several chunks
VECTOR = np.random.default_rng(0).normal(0, 2, 64).astype(np.float32)


def reference(folder, tokens, edit=lambda *_: None):
    seen = {}

    def note(site, layer, values, positions):
        edited = edit(site, layer, values, positions)
        return seen.setdefault((site, layer), values if edited is None else edited)

    return Plain(folder).extend(tokens, note), seen


def test_every_capture_equals_the_reference(model, tiny_folder):
    logits, seen = reference(tiny_folder, PROMPT)
    trace = model.trace(PROMPT, capture=EVERYTHING)
    assert (trace.tokens, len(trace.pieces)) == (PROMPT, 150)
    assert_close(trace.logits, logits)
    assert_close(trace.embedding, seen.pop(("embedding", 0)))
    for (site, layer), expected in seen.items():
        assert_close(getattr(trace, site)[layer], expected)


def test_layers_and_positions_choose_what_is_kept(model, tiny_folder):
    logits, seen = reference(tiny_folder, PROMPT)
    rows = [149, 3, 70, 3]
    trace = model.trace(PROMPT, layers=[-1, 1], positions=[-1, 3, 70, 3])
    assert (list(trace.residual), trace.positions) == ([1, 3], rows)
    assert_close(trace.logits, logits[rows])
    assert_close(trace.residual[-1], seen["residual", 3][rows])
    assert_close(trace.attention[1], seen["attention", 1][:, rows])
    with pytest.raises(KeyError, match=r"no residual for layer 0. It has \[1, 3\]"):
        trace.residual[0]
    with pytest.raises(exo.RequestError, match=r"Trace again with capture=\['heads'\]"):
        _ = trace.heads


def test_one_heads_attention_on_the_last_rank(model):
    trace = model.trace(PROMPT[:12], capture="attention", layers=-1)
    head = trace.attention[-1][3]
    np.testing.assert_allclose(head.sum(axis=1), 1, atol=1e-5)
    assert not np.triu(head, 1).any()
    assert np.array_equal(trace.logits, model.logits(PROMPT[:12]))


def test_the_lens_puts_each_layer_through_the_head(model, tiny_folder):
    _, seen = reference(tiny_folder, PROMPT[:9])
    trace = model.trace(PROMPT[:9], capture=[])
    lens = trace.lens(top_k=4)
    probs = np.exp(log_softmax([Plain(tiny_folder).unembed(seen["residual", n]) for n in range(4)]))
    assert lens.tokens.tolist() == np.argsort(-probs)[..., :4].tolist()
    assert_close(lens.probs, -np.sort(-probs)[..., :4])
    assert lens.tokens[-1, :, 0].tolist() == trace.logits.argmax(axis=-1).tolist()
    assert lens.pieces[2, 5, 1] == model.detokenize([lens.tokens[2, 5, 1]])


def test_patching_the_last_residual_gives_the_other_prompts_logits(model):
    a = model.trace(ids(20, 1))
    assert_close(model.trace(ids(20, 2), edits=[exo.Patch(-1, a.residual[-1])]).logits, a.logits)
    with pytest.raises(exo.RequestError, match="no layer 999"):
        model.trace(ids(20, 2), edits=[exo.Patch(999, a.residual[-1])])


def test_edits_apply_in_order_where_they_are_told_to(model, tiny_folder):
    donor = model.trace(ids(150, 9), capture=EVERYTHING)
    edits = [
        exo.Steer(0, VECTOR, 0.5, site="embedding", positions=range(10, 100)),
        exo.Patch(0, donor.heads[0], heads=[3, 1], positions=[120, 5]),
        exo.Patch(1, donor.heads[1][:, 2], heads=2),
        exo.Ablate(1, site="mlp_output", positions=-1),
        exo.Patch(2, donor.attention_output[2][[90, 7]], site="attention_output", positions=[90, 7]),
        exo.Steer(2, VECTOR[:16], heads=[0]),
        exo.Patch(2, VECTOR, positions=[0, 149]),
        exo.Hook(2, lambda x: x - x.mean(axis=0), positions=range(100, 150)),
        exo.Steer(2, VECTOR, -1),
        exo.Ablate(3, heads=-1),
    ]

    def edit(site, layer, x, _):
        match site, layer:
            case "embedding", 0:
                x[10:100] += 0.5 * VECTOR
            case "heads", 0:
                for row, head in [(120, 3), (120, 1), (5, 3), (5, 1)]:
                    x[row, head] = donor.heads[0][row, head]
            case "heads", 1:
                x[:, 2] = donor.heads[1][:, 2]
            case "mlp_output", 1:
                x[149] = 0
            case "attention_output", 2:
                x[[7, 90]] = donor.attention_output[2][[7, 90]]
            case "heads", 2:
                x[:, 0] += VECTOR[:16]
            case "residual", 2:
                x[[0, 149]] = VECTOR
                x[100:] -= x[100:].mean(axis=0)
                x -= VECTOR
            case "heads", 3:
                x[:, 3] = 0
        return x

    logits, seen = reference(tiny_folder, PROMPT, edit)
    trace = model.trace(PROMPT, edits=edits)
    assert_close(trace.logits, logits)
    assert_close(trace.residual[2], seen["residual", 2])


def test_logits_and_scores_take_edits(model, tiny_folder):
    def edit(site, layer, values, positions):
        if (site, layer) == ("residual", 1):
            values = values.copy()
            values[[3, -2, -1]] += VECTOR
            return values
        return values - values.mean(0) if (site, layer) == ("mlp_output", 3) else None

    expected, _ = reference(tiny_folder, PROMPT, edit)
    edits = [
        exo.Steer(1, VECTOR, positions=[3, -2, -1]),
        exo.Hook(3, lambda x: x - x.mean(0), site="mlp_output"),  # it must see every token
    ]
    assert_close(model.logits(PROMPT, edits=edits), expected)
    assert_close(model.logits(PROMPT, positions=[5], edits=edits), expected[[5]])
    assert_close(model.score(PROMPT, edits=edits), log_softmax(expected)[range(149), PROMPT[1:]])

    steered = model.trace(PROMPT, capture=[], edits=edits[:1]).logits  # these two stop before the last edit
    assert_close(model.logits(PROMPT, positions=[5], edits=edits[:1]), steered[[5]])
    assert_close(model.score(PROMPT, edits=edits[:1]), log_softmax(steered)[range(149), PROMPT[1:]])
    for call in model.logits, model.score:
        with pytest.raises(exo.RequestError, match="Position 150 would never be run"):
            call(PROMPT, edits=[exo.Ablate(0, positions=[150])])


def test_numpy_stacks_a_captures_arrays_and_its_keys_stay_numbers(model):
    trace = model.trace(PROMPT[:5], layers=[1, 3])
    assert np.array_equal(np.stack(trace.residual, axis=1)[:, 1], trace.residual[3])
    assert np.concatenate(trace.residual).shape == (10, 64)
    first, last = trace.residual
    assert (first, last, np.stack([first, last]).tolist(), np.clip(last, 0, 2)) == (1, 3, [1, 3], 2)
    again = model.trace(PROMPT[:5], layers=list(trace.residual), edits=[exo.Ablate(last)])
    assert not again.residual[last].any()


def test_edits_during_generation_touch_only_their_own_request(model, tiny_folder):
    def edit(site, layer, x, positions):
        if (site, layer) == ("residual", 1):
            return x + VECTOR
        return x * (positions[:, None] != 22) if (site, layer) == ("residual", 3) else None

    def expected(edit):
        plain = Plain(tiny_folder)
        return greedy(plain, 20, plain.extend(PROMPT[:20], edit)[-1], edit)

    options = {"max_tokens": 20, **GREEDY}
    zero = exo.Hook(3, lambda x, positions: x * (positions[:, None] != 22))
    streams = [
        model.stream(PROMPT[:20], edits=edits, **options)
        for edits in ([exo.Steer(1, VECTOR), exo.Ablate(3, positions=22)], [], [exo.Steer(1, VECTOR), zero])
    ]
    assert [stream.result().tokens for stream in streams] == [expected(edit), expected(None), expected(edit)]
    assert expected(edit) != expected(None)


def test_what_is_captured_does_not_change_what_a_hook_is_given(model):
    """Without a hook, this much attention is captured in steps of fewer than 512 tokens."""
    hook = exo.Hook(1, lambda x: np.full_like(x, len(x)))
    trace = model.trace(ids(1100), edits=[hook], positions=range(520))
    assert trace.residual[1][:, 0].tolist() == [512] * 520
    with pytest.raises(exo.RequestError, match=r"512 tokens at once.* 1\.0 GB, and the limit is 1 GB"):
        model.trace([1] * 31_000, edits=[hook], positions=range(512))


def test_a_trace_can_be_stacked_pickled_and_used_in_a_hook(model):
    donor = model.trace(ids(6, 1), layers=[3, 1], edits=[exo.Steer(0, VECTOR)])
    assert np.array_equal(donor.residual, [donor.residual[1], donor.residual[3]])
    copy = pickle.loads(pickle.dumps(donor))
    assert copy._repr_mimebundle_() == donor._repr_mimebundle_()
    with pytest.raises(exo.RequestError, match=r"Call it on the original"):
        copy.lens()
    assert_close(model.trace(ids(6, 2), edits=[exo.Hook(3, lambda x: donor.residual[3])]).logits, copy.logits)


def divide(x, by):
    return x * (1 / by)


def test_a_hook_that_fails_shows_its_ranks_traceback(model):
    with pytest.raises(exo.RequestError) as caught:
        model.generate("Hi", edits=[exo.Hook(-1, functools.partial(divide, by=0))])
    for part in (f"on rank {len(model.ranks) - 1}", "return x * (1 / by)", "ZeroDivisionError"):
        assert part in str(caught.value)
    assert len(model.generate("Hi", max_tokens=2, **GREEDY).tokens) == 2


def test_a_hook_from_another_python_is_refused(model, monkeypatch):
    made = edit_specs.hook_code
    monkeypatch.setattr(edit_specs, "hook_code", lambda function: replace(made(function), python=(3, 99)))
    with pytest.raises(exo.RequestError, match=r"made by Python 3\.99"):
        model.trace("Hi", edits=[exo.Hook(-1, abs)])


LOCK = threading.Lock()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda: {"capture": ["resid"]}, "A capture must be one of"),
        (lambda: {"layers": [4]}, "no layer 4"),
        (lambda: {"layers": []}, "layers is empty"),
        (lambda: {"positions": [4]}, "Position 4 is outside the prompt"),
        (lambda: {"positions": []}, "positions is empty"),
        (lambda: {"edits": [abs]}, "edits must be a list of edits"),
        (lambda: {"edits": [exo.Ablate(0, site="attention")]}, "read, but not edited"),
        (lambda: {"edits": [exo.Ablate(1, site="embedding")]}, "input of layer 0"),
        (lambda: {"edits": [exo.Ablate(0, site="residual", heads=0)]}, "has no heads"),
        (lambda: {"edits": [exo.Ablate(0, heads=4)]}, "no head 4"),
        (lambda: {"edits": [exo.Ablate(0, positions=[])]}, "would do nothing"),
        (lambda: {"edits": [exo.Ablate(0), exo.Ablate(0, positions=4)]}, r"edits\[1\].*never be run"),
        (lambda: {"edits": [exo.Steer(0, np.ones(63))]}, r"shape \(63,\).*\[tokens, 64\]"),
        (lambda: {"edits": [exo.Steer(0, [np.nan] * 64)]}, "NaN"),
        (lambda: {"edits": [exo.Steer(0, [1e30] * 64, -1e9)]}, "too large for float32"),
        (lambda: {"edits": [exo.Patch(0, np.ones((5, 64)))]}, "rows for 5 tokens"),
        (lambda: {"edits": [exo.Patch(0, np.ones((1, 64)))]}, "rows for 1 tokens"),
        (lambda: {"edits": [exo.Patch(0, np.ones((5, 64)), positions=-1)]}, "rows for 5 tokens"),
        (lambda: {"edits": [exo.Patch(0, np.ones((4, 16)), heads=1)]}, "may be .* or"),
        (lambda: {"edits": [exo.Hook(0, lambda x: None)]}, "returned NoneType"),
        (lambda: {"edits": [exo.Hook(3, lambda x: x[0])]}, r"returned the shape \(64,\)"),
        (lambda: {"edits": [exo.Hook(3, lambda x: x * np.inf)]}, "NaN or infinity"),
        (lambda: {"edits": [exo.Hook(3, lambda x: sys.exit())]}, "SystemExit"),
        (lambda: {"edits": [exo.Hook(0, lambda x: LOCK and x)]}, "is copied to a rank"),
    ],
)
def test_what_cannot_be_served_is_refused(layout, options, message):
    with pytest.raises(exo.RequestError, match=message):
        layout.trace([1, 2, 3, 4], **options())


def test_a_capture_too_large_for_memory_is_refused_up_front(model):
    with pytest.raises(exo.RequestError, match=r"would take 2,3\d\d\.\d GB.*capture=, layers=, positions="):
        model.trace([1] * 190_000)
