"""What a draft model gains, and what it costs where it cannot."""

from collections.abc import Iterator
from typing import Any

import exo_jupyter as exo
from benchmarks.figures import LARGE, MEDIUM, PLAIN, SMALL, Figure, medians, size_of

_PROMPT_TOKENS, _NEW_TOKENS = 256, 64
_BACKGROUND = (
    "I teach science and history at a small school in the mountains, where the pupils are between twelve and "
    "fifteen years old. Most of them come from farming families, and they have seen a good deal of weather, "
    "animals and machinery, but they have read very little. Our library burned down three winters ago, so I "
    "write most of the lessons myself in the evenings, and copy them out for the class the next morning. "
    "The children like stories better than lists, and they lose patience when a text uses long words without "
    "explaining them. Last term we studied rivers, volcanoes and the first cities, and the lessons that went "
    "best were those that began with something they had noticed for themselves. Their parents often read the "
    "pages too, and sometimes send me questions that I cannot answer. Next week an inspector is coming from "
    "the capital, and I would like to have a few good passages ready before she arrives. Please write in "
    "plain, connected paragraphs, without headings or numbered points, as if you were talking to a curious "
    "neighbour over a fence. It need not be short, but every sentence should tell the reader something new, "
    "and nothing should be there only for show. "
)
_QUESTIONS = (
    "Explain why the sky is blue.",
    "Describe how the printing press changed Europe.",
    "Explain how bees make honey.",
    "Tell how the Roman Empire came to an end.",
    "Explain what causes the seasons.",
)
_SAMPLED = {"temperature": 0.7, "top_p": 0.9, "seed": 1}
_STREAMS = 16


def prose(rounds: int) -> Iterator[Figure]:
    """Each round asks another question. The draft's reading of the prompt counts as decoding."""
    with exo.load(LARGE, draft=SMALL) as model:
        for name, options, target in (("greedy", {}, 1.5), ("sampled", _SAMPLED, 0)):
            pairs = [_pair(model, index, options) for index in range(rounds)]
            title = f"{size_of(LARGE)} with the {size_of(SMALL)} as its draft, prose, {name}"
            yield Figure(f"{title}, tokens/s, against none", *_rates(pairs), at_least=target)
            yield _acceptance(title, pairs)


def futile(rounds: int) -> Iterator[Figure]:
    """A draft that is slower than its model, one whose guesses are wrong, and a full batch."""
    with exo.load(SMALL, draft=MEDIUM) as model:
        pairs = [_pair(model, index, {}) for index in range(rounds)]
        yield Figure("A draft that is too large, tokens/s, against none", *_rates(pairs), at_least=0.95)
    with exo.load(MEDIUM, draft=SMALL) as model:
        # Without the attention of half its layers, the model writes what the draft would not.
        # The penalty keeps it out of loops, where lookup would gain.
        edits = [exo.Ablate(layer, site="attention_output") for layer in range(model.n_layers // 2)]
        pairs = [_pair(model, index, {"edits": edits, "repetition_penalty": 5.0}) for index in range(rounds)]
        yield Figure("A draft that guesses wrong, tokens/s, against none", *_rates(pairs), at_least=0.95)

        def rate(*, speculate: bool) -> float:
            prompts = [f"{index}. {_QUESTIONS[index % len(_QUESTIONS)]}" for index in range(_STREAMS)]
            replies = model.map(prompts, max_tokens=32, **PLAIN | {"speculate": speculate})
            return sum(reply.stats.generation_tps for reply in replies)

        runs = [(rate(speculate=True), rate(speculate=False)) for _ in range(rounds)]
        yield Figure(
            f"A draft under {_STREAMS} streams, tokens/s, against none", *medians(runs), at_least=0.95
        )


def _pair(model: exo.Model, index: int, options: dict[str, Any]) -> tuple[exo.Reply, exo.Reply]:
    """One reply with speculation and one without. The prefix cache spares the model the prompt's time."""
    chat = [{"role": "user", "content": _BACKGROUND + _QUESTIONS[index % len(_QUESTIONS)]}]
    prompt = model.tokenize(chat)[-_PROMPT_TOKENS:]
    given = PLAIN | {"max_tokens": _NEW_TOKENS, "reuse": True} | options
    order = (True, False) if index % 2 else (False, True)
    replies = {on: model.generate(prompt, **given | {"speculate": on}) for on in order}
    return replies[True], replies[False]


def _acceptance(title: str, pairs: list[tuple[exo.Reply, exo.Reply]]) -> Figure:
    stats = [reply.stats for reply, _ in pairs]
    accepted, drafted = sum(each.accepted for each in stats), sum(each.drafted for each in stats)
    return Figure(f"{title}, guesses accepted, against made", accepted, max(drafted, 1))


def _rates(pairs: list[tuple[exo.Reply, exo.Reply]]) -> list[float]:
    return medians([[reply.stats.generation_tps for reply in pair] for pair in pairs])
