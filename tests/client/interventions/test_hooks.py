"""Which code a hook runs, and what it draws."""

import importlib.util
import random
import subprocess
import sys

import mlx.core as mx
import numpy as np
import pytest

import exo_jupyter as exo
from exo_jupyter.client.interventions.pickling import hook_code
from exo_jupyter.protocol.llm.interventions import EditSpec
from exo_jupyter.rank.interventions.hooks import UserHook
from tests.support.caches import GREEDY, ids

_FILES = {
    "lab/__init__.py": "import threading\nfrom lab import util\nLOCK = threading.Lock()",
    "lab/lazy.py": "VALUE = {value}",
    "lab/util.py": """
import functools, lab
VALUE = {value}

@functools.cache
def cached():
    return VALUE

def fill(x):
    return 0 * x + lab.util.cached()

def fill_lazily(x):
    from . import lazy
    return 0 * x + lazy.VALUE

def value():
    return VALUE

def double():
    global VALUE
    VALUE *= 2

class Filler:
    @functools.cached_property
    def value(self):
        return {value}

    def __call__(self, x):
        return 0 * x + self.value
""",
}


@pytest.fixture(scope="module")
def layout(tiny_folder):
    """Neither the engine nor the split has a part in this."""
    with exo.load(tiny_folder, ranks=1) as model:
        yield model


@pytest.fixture
def write_lab(tmp_path, monkeypatch):
    """Writes a package that only this process can import, and imports it anew."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "lab").mkdir()

    def write(value):
        for name, text in _FILES.items():
            (tmp_path / name).write_text(text.format(value=value))
        for name in {"lab.util", "lab.lazy"} & sys.modules.keys():
            importlib.reload(sys.modules[name])
        return importlib.import_module("lab")

    yield write
    for name in ("lab", "lab.util", "lab.lazy"):
        sys.modules.pop(name, None)


def result_of(model, *functions, **options):
    edits = [exo.Hook(-1, function, **options) for function in functions]
    return model.trace(ids(3), capture="residual", layers=-1, edits=edits).residual[-1]


def importing(x):
    import lab.util

    return lab.util.fill(x)


def test_a_hook_runs_the_users_modules_as_this_process_has_them(model, write_lab):
    for value in (1, 2):
        lab = write_lab(value)
        util, fill = lab.util, lab.util.fill
        for function in (
            lambda x, util=util: util.fill(x),
            lambda x, lab=lab: lab.util.fill_lazily(x),
            lambda x, fill=fill: fill(x),
            util.Filler(),
            importing,
        ):
            assert (result_of(model, function) == value).all()
    util.VALUE, name = 3, "fill"
    assert (result_of(model, importing) == 3).all()
    assert (result_of(model, lambda x: getattr(util, name)(x)) == 3).all()


def test_a_modules_attributes_are_the_globals_of_its_functions(model, write_lab):
    util = write_lab(1).util

    def setting(x):
        util.VALUE = 5
        return 0 * x + util.value()

    def reading(x):
        util.double()
        return 0 * x + util.VALUE

    assert (result_of(model, setting) == 5).all()
    assert (result_of(model, reading) == 2).all()
    assert util.VALUE == 1


def test_a_hook_that_uses_what_cannot_be_copied_is_refused(model, write_lab):
    lab = write_lab(1)
    with pytest.raises(exo.RequestError, match=r"cannot pickle '_thread.lock'"):
        result_of(model, lambda x: lab.LOCK and x)
    name = "LOCK"  # a lookup by name takes along every attribute that can be copied
    with pytest.raises(
        exo.RequestError, match=r"'lab\.LOCK, which cannot be copied' object has no attribute"
    ):
        result_of(model, lambda x: getattr(lab, name).locked() and x)


@pytest.mark.parametrize(
    "draw",
    [
        np.random.default_rng().normal,
        np.random.RandomState(0).normal,
        lambda: np.random.normal(),
        lambda: random.gauss(),
        random.Random().gauss,
        lambda: np.random.default_rng().normal(),
        lambda: random.Random().gauss(),
    ],
    ids=["generator", "legacy", "numpy", "python", "python's own", "made in the hook", "python's made there"],
)
def test_each_request_has_other_noise_and_a_seed_repeats_it(model, draw):
    def noisy(x):
        return x + draw()

    def logprobs(seed):
        options = {"max_tokens": 4, "seed": seed, "edits": [exo.Hook(1, noisy)], **GREEDY}
        return model.generate(ids(5), **options).logprobs

    first = logprobs(1)
    with model.stream(ids(5), edits=[exo.Hook(1, noisy)], **GREEDY):  # it draws in between
        np.testing.assert_array_equal(logprobs(1), first)
    assert not np.allclose(logprobs(2), first)
    assert not np.allclose(result_of(model, noisy), result_of(model, noisy))
    np.testing.assert_array_equal(result_of(model, noisy, seed=7), result_of(model, noisy, seed=7))


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")
def test_a_seed_repeats_the_noise_of_the_first_hook_that_imports_pytorch(model):
    def noisy(x):
        import torch

        return torch.randn(x.shape).numpy()

    np.testing.assert_array_equal(result_of(model, noisy, seed=1), result_of(model, noisy, seed=1))


def test_noise_differs_between_the_hooks_and_the_tokens_of_a_request(model):
    rng = np.random.default_rng()
    edits = [exo.Hook(layer, lambda x: rng.normal(size=x.shape)) for layer in (0, 1)]
    cache = model.prefill(ids(1))
    cache.generate(max_tokens=3, seed=0, edits=edits, **GREEDY)
    assert len(np.unique(cache.values(1)[0, 1:, 0])) == 3
    cancelling = [
        exo.Hook(1, lambda x, sign=sign: x + sign * rng.normal(size=x.shape)) for sign in (1.0, -1.0)
    ]
    plain, noisy = (model.generate(ids(5), max_tokens=1, seed=0, edits=each) for each in ([], cancelling))
    assert not np.allclose(plain.logprobs, noisy.logprobs, atol=1e-3)


def test_a_hook_keeps_its_newest_calls_and_allows_for_rounding_in_16_bits():
    rows, calls = np.ones((1, 8), np.float32), []
    code = hook_code(lambda x: calls.append(x) or x + len(calls))
    hook = UserHook(code, EditSpec("Hook", 0, "residual"), rank=0, room=4 * rows.nbytes)
    results = [hook(rows, np.array([position])) for position in range(3)]
    np.testing.assert_array_equal(hook.reread(rows + 2**-7, np.array([1])), results[1])
    with pytest.raises(exo.RequestError, match="does not repeat its results"):
        hook.reread(rows + 0.007, np.array([1]))
    with pytest.raises(exo.RequestError, match="position 0, but only the last"):
        hook.reread(rows, np.array([0]))


@pytest.mark.parametrize(
    "coin",
    [
        lambda: np.random.default_rng().integers(2),
        lambda: random.Random().randrange(2),
        lambda: mx.random.bernoulli().item(),
    ],
    ids=["numpy", "python", "mlx"],
)
def test_a_hooks_coin_falls_the_same_way_when_its_token_runs_again(coin):
    rows, positions = np.ones((1, 8), np.float32), np.arange(40)[:, None]
    code = hook_code(lambda x: x * coin())
    hook = UserHook(code, EditSpec("Hook", 0, "residual"), rank=0, room=2**20)
    first = np.concatenate([hook(rows, each) for each in positions])
    assert set(first.flat) == {0, 1}
    np.testing.assert_array_equal(
        np.concatenate([hook.reread(3 * rows, each) for each in positions]), 3 * first
    )


@pytest.mark.parametrize("kind", [np.random.default_rng, random.Random])
def test_generators_that_a_hook_makes_differ_unless_it_gives_them_one_seed(model, kind):
    def drawing(x):
        return np.resize([kind(seed).random() for seed in (None, None, 0, 0)], x.shape)

    one, other, *seeded = result_of(model, drawing, seed=0)[0, :4]
    assert one != other
    assert seeded == [np.float32(kind(0).random())] * 2


_ON_A_NEW_RANK = """
import sys, numpy as np
from exo_jupyter.client.interventions.pickling import hook_code
from exo_jupyter.protocol.llm.interventions import EditSpec
from exo_jupyter.rank.interventions.hooks import UserHook

def noisy(x):
    import mlx.core as mx
    return np.array(mx.random.normal(x.shape))

def run(function, position):
    hook = UserHook(hook_code(function), EditSpec("Hook", 0, "residual"), rank=0, room=0)
    return hook(np.ones((1, 1), np.float32), np.array([position])).item()

run(lambda x: x, 0)
print("mlx.core" in sys.modules, run(noisy, 0), run(noisy, 0), run(noisy, 1))
"""


def test_mlx_is_imported_only_for_a_hook_that_uses_it_and_is_seeded_from_the_first_call():
    imported, first, again, other = subprocess.check_output([sys.executable, "-c", _ON_A_NEW_RANK]).split()
    assert imported == b"False"
    assert first == again != other


def test_no_two_seeds_layers_or_sites_share_their_noise(model):
    def draws(seed, layers, site):
        edits = [exo.Hook(layers, lambda x: 0 * x + np.random.normal(), site=site, seed=seed)]
        found = getattr(model.trace(ids(1), capture=site, edits=edits), site)
        return [found[layer][0, 0] for layer in layers]

    every = [
        each for seed in range(3) for site in ("residual", "mlp_output") for each in draws(seed, [0, 1], site)
    ]
    assert len(set(every)) == 12
    assert draws(0, [1], "residual") == [every[1]]


@pytest.mark.parametrize("kind", [np.random.default_rng, random.Random])
def test_processes_that_a_hook_forks_do_not_share_their_noise(model, kind):
    def forking(x):
        import os

        reading, writing = os.pipe()
        for _ in range(2):
            if not (child := os.fork()):
                os.write(writing, np.float64(kind().random()).tobytes())
                os._exit(0)
            os.waitpid(child, 0)
        os.close(writing)
        with open(reading, "rb") as drawn:
            return 0 * x + (drawn.read(8) != drawn.read(8))

    assert (result_of(model, forking) == 1).all()


def test_a_hook_runs_on_the_rank_that_owns_its_layer(model):
    def stamp(x):
        import os

        return np.full_like(x, os.getpid())

    for rank in model.ranks:
        layer = rank.layers[0]
        assert model.trace("Hi", edits=[exo.Hook(layer, stamp)]).residual[layer][0, 0] == rank.pid
