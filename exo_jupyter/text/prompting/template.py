"""Renders prompts with a model's own chat template, and tells the model of tools where that would not."""

import re
from collections.abc import Container, Mapping, Sequence
from functools import cached_property
from typing import Any

import jinja2.meta

from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.llm.requests import ReasoningEffort
from exo_jupyter.text.chat_messages import Json, to_json
from exo_jupyter.text.prompting import rewriting
from exo_jupyter.text.prompting.template_behavior import (
    QUESTION,
    TemplateBehavior,
    find_behavior,
    roles_wanting_parts,
)
from exo_jupyter.text.prompting.template_options import EFFORTS, TemplateOptions, nearest_effort
from exo_jupyter.text.reasoning_formats import HARMONY, choose_reasoning_format
from exo_jupyter.text.tools.formats import SMOLLM2, ToolFormat

# The variables by which templates switch reasoning, each with its values for off and on.
_SWITCHES: Mapping[str, tuple[Any, Any]] = {
    "enable_thinking": (False, True),
    "thinking": (False, True),
    "disable_reasoning": (True, False),
    "thinking_budget": (0, -1),
    "reasoning_effort": ("none", "high"),
}

# SmolLM2 was trained on this very wording, which its model card gives.
_SMOLLM2 = """\
You are an expert in composing functions. You are given a question and a set of possible functions.
Based on the question, you will need to make one or more function/tool calls to achieve the purpose.
If none of the functions can be used, point it out and refuse to answer.
If the given question lacks the parameters required by the function, also point it out.

You have access to the following tools:
<tools>{tools}</tools>

The output MUST strictly adhere to the following format, and NO other text MUST be included.
The example format is as follows. Please make sure the parameter type is correct. If no function call is \
needed, please make the tool calls an empty list '[]'.
<tool_call>[
{{"name": "func_name1", "arguments": {{"argument1": "value1", "argument2": "value2"}}}},
... (more tool calls as required)
]</tool_call>"""

_ANY_MODEL = """\
You can call these tools:
<tools>
{tools}
</tools>

To call one, write the following, with its name and arguments, and then stop to wait for the result:
{example}

If you need no tool, or have the results, answer in plain text."""


class Template:
    """Renders conversations with a Jinja template, and makes up for what that template cannot do."""

    def __init__(self, tokenizer: Any, model_type: str, vocabulary: Container[str]) -> None:
        self._tokenizer = tokenizer
        self._vocabulary = vocabulary
        source = tokenizer.chat_template or ""
        self._source = "\n".join(source.values()) if isinstance(source, dict) else source
        self._has_tool_template = isinstance(source, dict) and "tool_use" in source
        self.reasoning_format = choose_reasoning_format(model_type, self._source, vocabulary)

    @property
    def calls(self) -> ToolFormat:
        return self._behavior.calls

    @cached_property
    def thinks(self) -> bool:
        """Whether the model can reason before it answers.

        A vocabulary's markers prove nothing: a family's models that never think have them too.
        """
        tags = self.reasoning_format
        framed = tags and (tags.route or tags.think in self._source or tags.close in self._source)
        return bool(framed or self._switch)

    def reads(self, variable: str) -> bool:
        return variable in self._names or not self._source  # a tokenizer's own code may read any

    def render(
        self,
        messages: Sequence[Json],
        tools: Sequence[Json],
        options: TemplateOptions,
        *,
        opens_turn: bool = True,
    ) -> str:
        if "developer" not in self._source:
            messages = [
                each | {"role": "system"} if each["role"] == "developer" else each for each in messages
            ]
        if messages[-1]["role"] == "tool" and self.calls is SMOLLM2:
            messages, tools = _asking_for_answer(self._rewritten(messages, ())), ()
        elif tools or any("tool_calls" in message for message in messages):
            messages = self._rewritten(messages, tools)
        if messages[0]["role"] == "system" and messages[1:] and not self._behavior.has_system:
            messages = rewriting.instructed(messages[1:], messages[0]["content"], has_system=False)
        if self.reasoning_format is HARMONY:
            messages = list(map(_for_harmony, messages))
        listed = tools if tools and self._behavior.lists_tools else ()
        variables = self._reasoning(options) | {**options.variables, "add_generation_prompt": opens_turn}
        try:
            prompt = self._apply(rewriting.with_parts(messages, self._wanting_parts), listed, **variables)
        except Exception as error:  # a template is a program, and may raise anything
            raise RequestError(f"The model's chat template refused these messages: {error}") from None
        _check_tools(tools, prompt)
        if tools or not (self._behavior.shows_plain_turns and _is_plain_and_shown(messages, prompt)):
            self._check_messages(messages, listed, variables)
        if options.thinking is None or self._switch or not opens_turn:
            return prompt
        return prompt + self._without_switch(prompt, options.thinking)

    def _reasoning(self, options: TemplateOptions) -> Json:
        """The variables that switch thinking and set its effort, as far as the template has them."""
        thinking, variables = options.thinking, dict[str, Any]()
        if thinking is None and options.effort not in (None, "medium"):
            thinking = True
        if thinking is not None and self._switch:
            variables[self._switch] = _SWITCHES[self._switch][thinking]
        if (
            options.effort
            and thinking is not False
            and (effort := nearest_effort(options.effort, self._efforts))
        ):
            variables["reasoning_effort"] = effort
        return variables

    def _check_messages(self, messages: Sequence[Json], tools: Sequence[Json], variables: Json) -> None:
        """Refuses messages that the template leaves out, by rendering again with a label for each text.

        Many templates pass over a role that they do not know, or do not expect in that place.
        Some formats have no room for words beside a call, and the trials have shown what becomes of results.
        """
        labelled = {
            index: message | {"content": f"trial-message-{index}."}
            for index, message in enumerate(messages)
            if message["content"] and message["role"] != "tool" and "tool_calls" not in message
        }
        prompt = self._attempt([labelled.get(*each) for each in enumerate(messages)], tools, **variables)
        shown = set(map(int, re.findall(r"(?i)trial-message-(\d{1,9})\.", prompt)))
        if prompt and (dropped := labelled.keys() - shown):
            role = messages[min(dropped)]["role"][:100]
            remedy = (
                "Put what the model must read into one message from the user, or pass a string to continue."
                if role in ("user", "assistant")
                else "Use user, assistant and tool, and system only for the first message."
            )
            raise RequestError(
                f"The model's chat template leaves out a message with the role {role!r}. {remedy}"
            )

    def _without_switch(self, prompt: str, thinking: bool) -> str:
        """Where the model decides for itself, the start of its turn is written for it."""
        if not self.thinks or not (tags := self.reasoning_format):
            if thinking:
                raise RequestError("This model does not think before it answers. Leave out thinking=True.")
            return ""
        if tags is HARMONY or prompt.rstrip().endswith(tags.think):
            if not thinking:
                raise RequestError(
                    "This model always thinks before it answers. "
                    'Leave out thinking=False or the effort "none".'
                )
            return ""
        if prompt.rstrip().endswith(tags.close):
            if thinking:
                raise RequestError("This model's template rules out thinking. Leave out thinking=True.")
            return ""
        return tags.think if thinking else tags.answer or tags.think + tags.close

    def _rewritten(self, messages: Sequence[Json], tools: Sequence[Json]) -> Sequence[Json]:
        behavior = self._behavior
        if behavior.calls.identify:
            messages = list(rewriting.with_ids(messages, behavior.calls.identify))
        if not behavior.takes_parallel_calls:
            messages = list(rewriting.one_call_a_turn(messages))
        if behavior.wants_strings:
            messages = rewriting.with_string_arguments(messages)
        if not behavior.writes_calls and behavior.calls.write:
            messages = list(rewriting.calls_as_text(messages, behavior.calls.write))
        if not behavior.shows_results:
            messages = list(rewriting.results_as_text(messages, _about_results))
        if tools and not behavior.lists_tools:
            messages = rewriting.instructed(
                messages, _about_tools(tools, behavior), has_system=behavior.has_system
            )
        elif tools and behavior.needs_system and messages[0]["role"] not in ("system", "developer"):
            messages = [{"role": "system", "content": ""}, *messages]
        return messages

    @cached_property
    def _wanting_parts(self) -> frozenset[str]:
        return roles_wanting_parts(self._try)

    @cached_property
    def _behavior(self) -> TemplateBehavior:
        return find_behavior(self._attempt, self.reasoning_format, self._source, self._vocabulary)

    @cached_property
    def _names(self) -> frozenset[str]:
        """The variables that it takes from outside."""
        source = re.sub(r"\{%-?\s*(end)?generation\s*-?%\}", "", self._source)  # a tag of transformers' own
        try:
            tree = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(source)
            return frozenset(jinja2.meta.find_undeclared_variables(tree))
        except jinja2.TemplateError as error:
            raise RequestError(f"The model's chat template cannot be read: {error}") from None

    @cached_property
    def _efforts(self) -> Sequence[ReasoningEffort]:
        """The levels of effort that it knows: those that it names, unless it takes any."""
        if self.reasoning_format is HARMONY:
            return ("low", "medium", "high")
        if "reasoning_effort" not in self._names:
            return ()
        if "trial-effort" in self._attempt([QUESTION], (), reasoning_effort="trial-effort"):
            return EFFORTS
        return [each for each in EFFORTS if re.search(f"[\"']{each}[\"']", self._source)]

    @cached_property
    def _switch(self) -> str | None:
        if self.reasoning_format is HARMONY:  # its template prints any effort, but the model knows no "none"
            return None
        for name, values in _SWITCHES.items():
            off, on = (self._attempt([QUESTION], (), **{name: value}) for value in values)
            opens = self.reasoning_format and off.rstrip().endswith(self.reasoning_format.think)
            if off and on and off != on and not opens:
                return name
        return None

    def _attempt(self, messages: Sequence[Json], tools: Sequence[Json], **variables: Any) -> str:
        return self._try(rewriting.with_parts(messages, self._wanting_parts), tools, **variables)

    def _try(self, messages: Sequence[Json], tools: Sequence[Json], **variables: Any) -> str:
        try:
            return self._apply(messages, tools, **variables)
        except Exception:
            return ""

    def _apply(self, messages: Sequence[Json], tools: Sequence[Json], **variables: Any) -> str:
        # Even an empty list chooses the template for tools, which alone may know how to write past calls.
        for_tools = tools or (self._has_tool_template and any("tool_calls" in each for each in messages))
        return str(
            self._tokenizer.apply_chat_template(
                list(messages),
                tools=list(tools) if for_tools else None,
                tokenize=False,
                **{"add_generation_prompt": True} | variables,
            )
        )


def _is_plain_and_shown(messages: Sequence[Json], prompt: str) -> bool:
    """Whether user and assistant take turns after any system prompt, and `prompt` has their texts in order.

    Finding the texts is not enough by itself: a short one may be a part of the template's own.
    """
    first, at = int(messages[0]["role"] == "system" and len(messages) > 1), 0
    for index, message in enumerate(messages):
        role = "system" if index < first else ("user", "assistant")[(index - first) % 2]
        text = message["content"].strip()
        if message["role"] != role or "tool_calls" in message or (at := prompt.find(text, at)) < 0:
            return False
        at += len(text)
    return True


def _check_tools(tools: Sequence[Json], prompt: str) -> None:
    if missing := [name for tool in tools if (name := tool["function"]["name"]) not in prompt]:
        raise RequestError(
            f"The model's chat template leaves out the tool {missing[0]!r} with these messages. "
            "Begin them with a system or a user message, and give the tool a plain name."
        )


def _for_harmony(message: Json) -> Json:
    """Renames a message's reasoning for Harmony.

    Its template calls reasoning "thinking", and beside a call takes that or content, but not both.
    """
    if "tool_calls" not in message or not (reasoning := message.get("reasoning_content")):
        return message
    thinking = "\n".join(filter(None, [reasoning, message["content"]]))
    return message | {"content": "", "thinking": thinking, "reasoning_content": thinking}


def _about_tools(tools: Sequence[Json], behavior: TemplateBehavior) -> str:
    if behavior.calls is SMOLLM2:
        return _SMOLLM2.format(tools=to_json(tools))
    return _ANY_MODEL.format(tools="\n".join(map(to_json, tools)), example=behavior.example)


def _about_results(results: Sequence[Json]) -> str:
    return "\n".join(f"<tool_response>\n{each['content']}\n</tool_response>" for each in results)


def _asking_for_answer(messages: Sequence[Json]) -> list[Json]:
    """Asks SmolLM2 to answer from a tool's result.

    SmolLM2 was not trained on results. While told of tools, it only repeats the result or the call.
    """
    *earlier, results = messages
    request = "Use this result to answer my question in plain text."
    return [*earlier, results | {"content": f"{results['content']}\n{request}"}]
