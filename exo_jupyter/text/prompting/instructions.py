"""Tells a model about tools and their results, where its template would tell it nothing."""

from collections.abc import Sequence

from exo_jupyter.text.chat_messages import Json, to_json
from exo_jupyter.text.prompting.template_behavior import TemplateBehavior
from exo_jupyter.text.tools.formats import SMOLLM2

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


def about_tools(tools: Sequence[Json], behavior: TemplateBehavior) -> str:
    if behavior.calls is SMOLLM2:
        return _SMOLLM2.format(tools=to_json(tools))
    return _ANY_MODEL.format(tools="\n".join(map(to_json, tools)), example=behavior.example)


def about_results(results: Sequence[Json]) -> str:
    return "\n".join(f"<tool_response>\n{each['content']}\n</tool_response>" for each in results)


def asking_for_answer(messages: Sequence[Json]) -> list[Json]:
    """Asks SmolLM2 to answer from a tool's result.

    SmolLM2 was not trained on results. While told of tools, it only repeats the result or the call.
    """
    *earlier, results = messages
    request = "Use this result to answer my question in plain text."
    return [*earlier, results | {"content": f"{results['content']}\n{request}"}]
