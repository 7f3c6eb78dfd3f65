"""What each kernel of the soak does. A kind of request raises if its result is wrong."""

import gc
import random
import tempfile
import traceback
from pathlib import Path

import numpy as np

import exo_jupyter as exo

CONTEXT = 2048  # and the model has memory for only one such cache
_GREEDY = {"temperature": 0, "ignore_eos": True}
_SCHEMA = {"type": "object", "properties": {"yes": {"type": "boolean"}}, "required": ["yes"]}


def _prompt(dice):
    """Half begin alike, so that prefixes are reused and compete."""
    opening = list(range(40, 70)) if dice.random() < 0.5 else []
    return opening + dice.choices(range(256), k=dice.randint(8, 60))


def generate(model, dice):
    prompt = _prompt(dice)
    reply = model.generate(prompt, max_tokens=8, **_GREEDY)
    np.testing.assert_allclose(reply.logprobs, model.score(prompt + reply.tokens)[-8:], atol=1e-4)


def cancel(model, dice):
    with model.stream(_prompt(dice), **_GREEDY) as stream:
        if dice.random() < 0.5:
            next(iter(stream))
        stream.cancel()
        assert stream.result().finish_reason == "cancelled"


def abandon(model, dice):
    next(iter(model.stream(_prompt(dice), **_GREEDY)))
    assert len(model.prefill(_prompt(dice))) >= 8


def trace(model, dice):
    edit = dice.choice([exo.Ablate(1, heads=[0]), exo.Hook(-1, lambda x: x * 0.5)])
    traced = model.trace(_prompt(dice), edits=[edit])
    np.testing.assert_allclose(traced.attention[-1].sum(axis=-1), 1, atol=1e-4)
    assert list(traced.lens(1).tokens[-1, :, 0]) == list(traced.logits.argmax(axis=-1))


def fork(model, dice):
    with model.prefill(_prompt(dice)) as cache, cache.fork() as twin:
        twin.generate(max_tokens=4, **_GREEDY)
        twin.rewind(4)
        np.testing.assert_allclose(twin.logits(), cache.logits(), atol=1e-4)
        twin.compress("sinks", keep=6)
        assert len(twin) == 6 < len(cache)


def by_head(model, dice):
    with model.prefill(_prompt(dice)) as cache, cache.fork() as twin:
        logits = cache.logits()
        twin.evict([1, 2], layers=[dice.randrange(4)], heads=[0])
        twin.write(-1, values=twin.values(-1) / 2)
        twin.compress("snapkv", keep=6)
        assert len(twin.positions_in(-1, 1)) == 6
        twin.generate(max_tokens=12, budget=exo.Budget("sinks", keep=6, every=4), **_GREEDY)
        assert (len(twin.positions_in(0, 1)), twin.next_position) == (6, cache.next_position + 12)
        cache.extend([1, 2])
        cache.rewind(2)
        np.testing.assert_allclose(cache.logits(), logits, atol=1e-4)


def pause(model, dice):
    """A long prompt comes meanwhile, for which this reply and others may be preempted."""
    prompt = _prompt(dice)
    with model.stream(prompt, max_tokens=24, **_GREEDY) as stream:
        next(stream)
        stream.pause()
        model.score(dice.choices(range(256), k=CONTEXT * 5 // 8))
        stream.resume()
        reply = stream.result()
    np.testing.assert_allclose(reply.logprobs, model.score(prompt + reply.tokens)[-24:], atol=1e-4)


def save(model, dice):
    with tempfile.TemporaryDirectory() as folder, model.prefill(_prompt(dice)) as cache:
        cache.save(Path(folder, "cache.safetensors"))
        with model.restore(Path(folder, "cache.safetensors")) as restored:
            np.testing.assert_array_equal(restored.keys(-1), cache.keys(-1))


def chat(model, dice):
    conversation = model.chat(max_tokens=6, seed=dice.randrange(1000))
    conversation.send("Hello")
    reply = conversation.send("Well?", max_tokens=200, schema=_SCHEMA | {"additionalProperties": False})
    assert reply.parsed in ({"yes": True}, {"yes": False})


def batch(model, dice):
    replies = model.map([_prompt(dice) for _ in range(4)], max_tokens=4, progress=False, **_GREEDY)
    assert [len(reply.tokens) for reply in replies] == [4] * 4


def bad_input(model, dice):
    attempt = dice.choice(
        [
            lambda: model.generate([model.vocab_size]),
            lambda: model.generate([1] * (model.context + 1)),
            lambda: model.generate("Hi", max_tokens=-1),
            lambda: model.trace("Hi", layers=[999]),
            lambda: model.generate("Hi", edits=[exo.Hook(-1, lambda x: 1 / 0)]),
            lambda: model.generate("Hi", schema={"type": "nonsense"}),
            lambda: model.prefill("Hi").rewind(50),
        ]
    )
    try:
        attempt()
    except exo.RequestError:
        return
    raise AssertionError("Bad input was accepted.")


KINDS = [generate, cancel, abandon, trace, fork, by_head, pause, save, chat, batch, bad_input]


def run(name, count, seed):
    """Returns the traceback of each failure."""
    model, dice, failures = exo.get(name), random.Random(seed), []
    for number in range(count):
        try:
            (KINDS[number] if number < len(KINDS) else dice.choice(KINDS))(model, dice)
        except Exception:
            failures.append(traceback.format_exc())
    gc.collect()
    return failures


def load(folder):
    needed = sum(rank.memory for rank in exo.plan(folder, ranks=2, context=CONTEXT).ranks)
    return exo.load(
        folder, ranks=2, context=CONTEXT, hosts=[exo.Host("localhost", memory=needed + 50_000)]
    ).name


def cycle(folder, count):
    for number in range(count):
        with exo.load(folder, name="cycled", ranks=1 + number % 2) as model:
            generate(model, random.Random(number))
    gc.collect()
