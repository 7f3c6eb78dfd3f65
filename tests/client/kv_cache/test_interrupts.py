"""Interrupts and other threads, at any moment of a call on a cache."""

import itertools
import signal
import sys
import threading

import pytest

import exo_jupyter as exo
from exo_jupyter.client.facade import inner
from exo_jupyter.client.kv_cache import file
from exo_jupyter.conformance.plain import Plain
from exo_jupyter.protocol.llm.kv_cache import Rewind
from tests.support.caches import GREEDY, assert_close, ids
from tests.support.losses import lose_rank

CHANGES = {
    "extend": lambda cache: cache.extend([1, 2]),
    "score": lambda cache: cache.score([1, 2]),
    "rewind": lambda cache: cache.rewind(2),
    "evict": lambda cache: cache.evict([3, 4]),
}

pytestmark = [
    pytest.mark.ranks_in_threads,
    pytest.mark.filterwarnings(
        "ignore::exo_jupyter.RestartWarning", "ignore::pytest.PytestUnraisableExceptionWarning"
    ),
]


@pytest.fixture(scope="module")
def model(tiny_folder):
    with exo.load(tiny_folder, ranks=2) as model:
        yield model


def interrupted(call, step, after):
    """Interrupts `call` at one of the places where Python looks for signals: as a function begins, or
    as a built-in one returns. They are counted from the start of the function named `after`.
    """
    places = []

    def profile(frame, event, _):
        if event in ("call", "c_return") and (places or frame.f_code.co_name == after):
            places.append(event)
            if len(places) == step + 2:
                raise KeyboardInterrupt

    sys.setprofile(profile)
    try:
        call()
    except KeyboardInterrupt as interrupt:
        return interrupt
    finally:
        places += [None] * (step + 2)
        sys.setprofile(None)
    return None


@pytest.mark.parametrize("name", CHANGES)
def test_an_interrupt_at_any_moment_changes_nothing(model, tiny_folder, name):
    cache = model.prefill(ids(10))
    before = inner(cache).examine()
    for step in itertools.count():
        if not interrupted(lambda: CHANGES[name](cache), step, after=name):
            break
        now = inner(cache).examine()
        assert (now.positions, now.revision) == (before.positions, before.revision), step
    assert step > 20
    plain = Plain(tiny_folder)
    plain.extend(ids(10))
    CHANGES["extend" if name == "score" else name](plain)
    assert_close(cache.keys(3), plain.keys(3))


def test_an_interrupted_generate_always_has_a_partial(model):
    cache, chat, options = model.prefill(ids(5)), model.chat(), {"max_tokens": 1, **GREEDY}
    for after, call in [
        ("generate", lambda: model.generate(ids(5), **options)),
        ("generate", lambda: cache.generate(**options)),
        ("send", lambda: chat.send("Hi", turn=0 if chat.messages else None, **options)),
    ]:
        steps = itertools.count(2, 11)  # before that, the call has not begun
        interrupts = list(itertools.takewhile(bool, (interrupted(call, step, after) for step in steps)))
        assert {type(each.partial) for each in interrupts} == {exo.Reply}


def test_a_save_and_a_display_each_see_one_state_while_another_thread_changes_it(
    model, tiny_folder, tmp_path
):
    cache, stop = model.prefill(ids(10)), threading.Event()

    def change():
        while not stop.is_set():
            cache.extend(ids(6, 1))
            cache.rewind(6)

    plain = Plain(tiny_folder)
    plain.extend(ids(10) + ids(6, 1))
    (thread := threading.Thread(target=change)).start()
    try:
        for _ in range(10):
            cache.save(tmp_path / "cache")
            restored = model.restore(tmp_path / "cache")
            assert_close(restored.keys(3), plain.keys(3)[:, : len(restored)])
            for _ in range(3):
                assert cache._repr_mimebundle_()
        assert thread.is_alive()
    finally:
        stop.set()
        thread.join()


def test_a_save_starts_again_if_a_change_was_already_on_its_way(model, tmp_path, monkeypatch):
    cache, original = model.prefill(ids(10)), file.found_by

    def overtaken(*arguments):
        monkeypatch.undo()
        inner(cache).model.change(Rewind(inner(cache).key, 3), lambda: None)
        return original(*arguments)

    monkeypatch.setattr(file, "found_by", overtaken)
    cache.save(tmp_path / "cache")
    assert model.restore(tmp_path / "cache").tokens == ids(10)[:7]


def test_what_was_taken_back_does_not_return_with_a_rebuild(model, tiny_folder):
    cache = model.prefill(ids(10))
    inner(cache).watchers.append(lambda: signal.raise_signal(signal.SIGINT))  # told once the change is made
    for change in CHANGES.values():
        with pytest.raises(KeyboardInterrupt):
            change(cache)
    assert len(cache) == 10

    # Between a change and its taking back, which the new ranks thus never hear of.
    inner(cache).watchers.insert(-1, lambda: lose_rank(model, 1))
    with pytest.raises(KeyboardInterrupt):
        cache.evict([3, 4])
    assert cache.positions == list(range(10))
    assert_close(cache.logits(), Plain(tiny_folder).extend(ids(10))[-1])
