"""Lists the ways in which models set their reasoning apart from their answer."""

import re
from collections.abc import Callable, Container
from dataclasses import dataclass

Route = Callable[[str], str | None]


@dataclass(frozen=True)
class ReasoningFormat:
    """The markers around one family's reasoning.

    A turn is `think`, reasoning, `close`, `restart`, `answer`, text. It may begin at `answer`.
    """

    think: str
    close: str
    restart: str = ""
    answer: str = ""
    trailers: tuple[str, ...] = ()  # markers after the answer, which mean nothing
    # Where each message has a header up to HEADER_END, and ends in `close`: the kind that a header announces.
    route: Route | None = None
    call: str = ""  # with `route`: a header that announces a call of {name}
    ends: tuple[str, ...] = ()  # tokens that end a turn, and that checkpoints do not always list


HEADER_END = "<|message|>"
_RECIPIENT = r"(?:\s*to=([^\s<]++))?"
_HARMONY_HEADER = re.compile(
    rf"(?:<\|start\|>assistant)?{_RECIPIENT}\s*+<\|channel\|>(\w++){_RECIPIENT}\s*+(?:<\|constrain\|>)?\s*+\w*+\s*"
)
_MUSE_HEADER = re.compile(rf"(?:<\|start\|>assistant)?{_RECIPIENT}")


def _harmony(header: str) -> str | None:
    if not (found := _HARMONY_HEADER.fullmatch(header)):
        return None
    return "call" if found[1] or found[3] else "reasoning" if found[2] == "analysis" else "text"


def _muse(header: str) -> str | None:
    if not (found := _MUSE_HEADER.fullmatch(header)):
        return None
    return {"self": "reasoning", "user": "text", "commentary": "text"}.get(found[1] or "user", "call")


THINK = ReasoningFormat("<think>", "</think>")
HARMONY = ReasoningFormat(
    "<|channel|>analysis<|message|>",
    "<|end|>",
    restart="<|start|>assistant",
    answer="<|channel|>final<|message|>",
    route=_harmony,
    call="<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>",
    ends=("<|call|>", "<|return|>"),
)
MUSE = ReasoningFormat(
    " to=self<|message|>",
    "<|eom|>",
    restart="<|start|>assistant",
    answer=" to=user<|message|>",
    route=_muse,
    call=" to={name}<|message|>",
    ends=("<|eot|>",),
)
XTML = ReasoningFormat(
    "<|open|>think<|sep|>",
    "<|close|>think<|sep|>",
    answer="<|open|>response<|sep|>",
    trailers=("<|close|>response<|sep|>", "<|close|>message<|sep|>"),
    ends=("<|end_of_msg|>",),
)
GEMMA = ReasoningFormat("<|channel>thought", "<channel|>")
TAGS = (
    GEMMA,
    ReasoningFormat("<longcat_think>", "</longcat_think>"),
    ReasoningFormat("<|think:start|>", "<|think:end|>"),
    ReasoningFormat("<seed:think>", "</seed:think>"),
    ReasoningFormat("<mm:think>", "</mm:think>"),
    ReasoningFormat("[THINK]", "[/THINK]"),
    THINK,
)


def reasoning_format_with(think: str) -> ReasoningFormat:
    return next(tags for tags in (HARMONY, MUSE, XTML, *TAGS) if tags.think == think)


def choose_reasoning_format(
    model_type: str, template: str, vocabulary: Container[str]
) -> ReasoningFormat | None:
    if model_type == "gpt_oss" or ("<|channel|>" in template and HEADER_END in template):
        return HARMONY
    if model_type == "muse_spark" or MUSE.think in template:
        return MUSE
    if all(token in vocabulary for token in ("<|open|>", "<|close|>", "<|sep|>", *XTML.ends)):
        return XTML
    in_template = (tags for tags in TAGS if tags.think in template or tags.close in template)
    in_vocabulary = (tags for tags in TAGS if tags.close in vocabulary)
    return next(in_template, None) or next(in_vocabulary, None)
