"""What a request says to a chat template besides its messages: thinking, an effort, and own variables."""

import json
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, get_args

from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.llm.requests import Conversation, ReasoningEffort
from exo_jupyter.text.prompting.special_tokens import SpecialTokenEscaper

EFFORTS: tuple[ReasoningEffort, ...] = get_args(ReasoningEffort)[1:]  # the least first, without "none"
# Clients send these to any model, whichever variable its template has for them.
_THINKING = ("enable_thinking", "thinking")
# transformers takes these for itself. With chat_template, a caller could run a template of their own.
_RESERVED = (
    *("self", "messages", "conversation", "conversations", "tools", "chat_template", "add_generation_prompt"),
    *("continue_final_message", "tokenize", "padding", "truncation", "max_length", "tokenizer_kwargs"),
    *("return_tensors", "return_dict", "return_assistant_tokens_mask", "sanitize_control_tokens"),
)


@dataclass(frozen=True)
class TemplateOptions:
    thinking: bool | None = None  # None: the model's default
    effort: ReasoningEffort | None = None  # never "none", which is `thinking`'s to say
    variables: Mapping[str, Any] = field(default_factory=dict)  # that the template reads

    @classmethod
    def of(
        cls, conversation: Conversation, escaper: SpecialTokenEscaper, reads: Callable[[str], bool]
    ) -> "TemplateOptions":
        """Refuses options that contradict each other, and a variable that could have no effect."""
        effort, variables = conversation.reasoning_effort, json.loads(conversation.template_options or "{}")
        switches = {name: variables[name] for name in _THINKING if isinstance(variables.get(name), bool)}
        wishes = {f"template_options[{name!r}]": wish for name, wish in switches.items()}
        if conversation.thinking is not None:
            wishes["thinking"] = conversation.thinking
        thinking = False if effort == "none" else next(iter(wishes.values()), None)
        if effort not in (None, "medium"):
            wishes["reasoning_effort"] = effort != "none"
        if len(set(wishes.values())) > 1:
            on, off = (next(name for name in wishes if wishes[name] is wish) for wish in (True, False))
            raise RequestError(f"{on} switches thinking on, but {off} switches it off. Leave one out.")
        if effort and "reasoning_effort" in variables:
            raise RequestError("reasoning_effort is among template_options too. Leave one out.")
        for name in variables:
            if name in _RESERVED:
                raise RequestError(f"template_options cannot set {name!r}, which is no option of a template.")
            if not (name in switches or reads(name)):
                raise RequestError(
                    f"The model's chat template has no variable {name[:100]!r}, so that option would have no "
                    "effect. Leave it out, or look its name up in the template."
                )
        read = {name: escaper.data(value) for name, value in variables.items() if reads(name)}
        return cls(thinking, None if effort == "none" else effort, read)


def nearest_effort(wanted: ReasoningEffort, known: Collection[ReasoningEffort]) -> ReasoningEffort | None:
    """The one of a model's levels that stands for `wanted`. If it has no "medium", that is its default."""
    if wanted == "medium" and wanted not in known:
        return None
    level = EFFORTS.index
    return min(known, key=lambda each: (abs(level(each) - level(wanted)), -level(each)), default=None)
