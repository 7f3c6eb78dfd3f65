"""Writes the prompts of DeepSeek V3.2, whose checkpoints have no template.

mlx-lm's encoder supplies the wording. The turns are put together here, because it drops the tools unless
there is a system message, and closes reasoning that it never opened.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby

from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.text.chat_messages import Json, calls_of, to_json
from exo_jupyter.text.prompting.template_options import TemplateOptions
from exo_jupyter.text.reasoning_formats import THINK
from exo_jupyter.text.tools.formats import DSML

_START, _END = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"
_NO_THOUGHT = "<think>\n</think>"
_ROLES = {"system", "developer", "user", "assistant", "tool"}


class Dsml:
    reasoning_format = THINK
    calls = DSML
    thinks = True

    def reads(self, variable: str) -> bool:
        return False

    def render(
        self,
        messages: Sequence[Json],
        tools: Sequence[Json],
        options: TemplateOptions,
        *,
        opens_turn: bool = True,
    ) -> str:
        if unknown := {each["role"] for each in messages} - _ROLES:
            raise RequestError(
                f"This model knows no role {min(unknown)!r}. Use system, user, assistant or tool."
            )
        system = [each["content"] for each in messages if each["role"] in ("system", "developer")]
        turns = [each for each in messages if each["role"] not in ("system", "developer")]
        if not turns or (opens_turn and turns[-1]["role"] == "assistant"):
            raise RequestError(
                'The last message must be from a user or a tool, or else be marked "continue": true.'
            )
        opening = "\n\n".join([*system, _tools(tools)] if tools else system)
        thinks = options.thinking is not False
        begun = (THINK.think if thinks else _NO_THOUGHT) if opens_turn else ""
        return _START + opening + "".join(_turns(turns, thinks)) + begun


def _tools(tools: Sequence[Json]) -> str:
    from mlx_lm.chat_templates.deepseek_v32 import render_tools

    return str(render_tools([tool["function"] for tool in tools]))


def _turns(messages: Sequence[Json], thinks: bool) -> Iterator[str]:
    runs = [(role, list(run)) for role, run in groupby(messages, lambda message: message["role"])]
    question = max((index for index, (role, _) in enumerate(runs) if role == "user"), default=-1)
    for index, (role, run) in enumerate(runs):
        if role == "user":
            yield "<｜User｜>" + "\n\n".join(each["content"] for each in run) + "<｜Assistant｜>"
        elif role == "tool":
            results = "".join(f"\n<result>{each['content']}</result>" for each in run)
            yield f"\n\n<function_results>{results}\n</function_results>\n\n"
        else:
            # Reasoning is kept only while the model is at work on the latest question.
            said = (_assistant(each, keeps_reasoning=thinks and index > question) for each in run)
            yield ("" if index else "<｜Assistant｜>") + "<｜Assistant｜>".join(said)


def _assistant(message: Json, keeps_reasoning: bool) -> str:
    from mlx_lm.chat_templates.deepseek_v32 import encode_arguments_to_dsml

    reasoning = message.get("reasoning_content") if keeps_reasoning else None
    thought = f"{THINK.think}{reasoning}{THINK.close}" if reasoning else _NO_THOUGHT
    invoked = "".join(
        f'<｜DSML｜invoke name="{call["name"]}">\n'
        f"{encode_arguments_to_dsml({'arguments': to_json(call['arguments'])})}\n</｜DSML｜invoke>\n"
        for call in calls_of(message)
    )
    calls = f"\n\n{DSML.open}\n{invoked}{DSML.close}" if invoked else ""
    return f"{thought}{message['content']}{calls}{_END}"
