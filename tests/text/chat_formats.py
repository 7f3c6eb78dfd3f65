"""One call in every format, and small templates that write them."""

import json
from dataclasses import dataclass

from transformers import PreTrainedTokenizerFast

from exo_jupyter.config.chat_messages import checked_tools, conversation_of
from exo_jupyter.conformance.checkpoints import byte_tokenizer
from exo_jupyter.text.prompting.chat_format import PromptedTurn
from exo_jupyter.text.reasoning_formats import THINK
from exo_jupyter.text.tools.formats import FORMATS
from exo_jupyter.text.vocabulary import Vocabulary

PROPERTIES = {"city": {"type": "string"}, "days": {"type": "integer"}, "more": {"type": "object"}}
TOOLS = checked_tools(
    [{"name": "weather", "description": "Forecasts.", "parameters": {"properties": PROPERTIES}}]
)
ARGUMENTS = {"city": "1010", "days": 3, "more": {"wind": [True, 1.5]}}
QUESTION = {"role": "user", "content": "Hi"}
_MORE = json.dumps(ARGUMENTS["more"])


@dataclass(frozen=True)
class Sample:
    """A call of NAME with KEY=VALUE. `rest` adds the other ARGUMENTS, in the place of REST."""

    text: str
    rest: str
    reference: str = ""  # the parser of mlx-lm's that reads it

    @property
    def raw(self):
        text = self.text.replace("NAME", "weather").replace("KEY", "city").replace("VALUE", "1010")
        return text.replace("REST", self.rest)


def _json(text, reference=""):
    return Sample(text.replace("OBJECT", '{"KEY": "VALUE"REST}'), f', "days": 3, "more": {_MORE}', reference)


def _tags(before, argument, after, reference="", types=("", "", "")):
    def one(key, value, kind):
        return argument.format(key=key, value=value, type=kind)

    rest = one("days", 3, types[1]) + one("more", _MORE, types[2])
    return Sample(f"{before}{one('KEY', 'VALUE', types[0])}REST{after}", rest, reference)


def _gemma(before, quote, after, reference=""):
    text = f"{before}call:NAME{{KEY:{quote}VALUE{quote}REST}}{after}"
    return Sample(text, ",days:3,more:{wind:[true,1.5]}", reference)


_FUNCTION = "<parameter={key}>\n{value}\n</parameter>\n"
SAMPLES = {
    "Hermes": _json('<tool_call>\n{"name": "NAME", "arguments": OBJECT}\n</tool_call>', "json_tools"),
    "Llama 3": _json('{"name": "NAME", "parameters": OBJECT}'),
    "Mistral": _json("[TOOL_CALLS]NAME[ARGS]OBJECT", "mistral"),
    "Harmony": _json("<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>OBJECT"),
    "Kimi K2": _json(
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.NAME:0<|tool_call_argument_begin|>OBJECT"
        "<|tool_call_end|><|tool_calls_section_end|>",
        "kimi_k2",
    ),
    "DeepSeek V3": _json(
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>NAME<｜tool▁sep｜>OBJECT<｜tool▁call▁end｜><｜tool▁calls▁end｜>"
    ),
    "Qwen3-Coder": _tags(
        "<tool_call>\n<function=NAME>\n", _FUNCTION, "</function>\n</tool_call>", "qwen3_coder"
    ),
    "Seed": _tags("<seed:tool_call>\n<function=NAME>\n", _FUNCTION, "</function>\n</seed:tool_call>"),
    "GLM": _tags(
        "<tool_call>NAME\n",
        "<arg_key>{key}</arg_key>\n<arg_value>{value}</arg_value>\n",
        "</tool_call>",
        "glm47",
    ),
    "LongCat": _tags(
        "<longcat_tool_call>NAME\n",
        "<longcat_arg_key>{key}</longcat_arg_key>\n<longcat_arg_value>{value}</longcat_arg_value>\n",
        "</longcat_tool_call>",
        "longcat",
    ),
    "MiniMax M2": _tags(
        '<minimax:tool_call>\n<invoke name="NAME">\n',
        '<parameter name="{key}">{value}</parameter>\n',
        "</invoke>\n</minimax:tool_call>",
        "minimax_m2",
    ),
    "MiniCPM5": _tags(
        '<function name="NAME">', '<param name="{key}">{value}</param>', "</function>", "minicpm5"
    ),
    "Muse": _tags(
        ' to=NAME<|message|><atem:function_calls>\n<atem:invoke name="NAME">\n',
        '<atem:parameter name="{key}">{value}</atem:parameter>\n',
        "</atem:invoke>\n</atem:function_calls>",
    ),
    "DSML": _tags(
        '<｜DSML｜function_calls>\n<｜DSML｜invoke name="NAME">\n',
        '<｜DSML｜parameter name="{key}" string="{type}">{value}</｜DSML｜parameter>\n',
        "</｜DSML｜invoke>\n</｜DSML｜function_calls>",
        types=("true", "false", "false"),
    ),
    "Kimi K3": _tags(
        '<|open|>tools<|sep|><|open|>call tool="NAME" index="1"<|sep|>',
        '<|open|>argument key="{key}" type="{type}"<|sep|>{value}<|close|>argument<|sep|>',
        "<|close|>call<|sep|><|close|>tools<|sep|>",
        "kimi_k3",
        types=("string", "number", "object"),
    ),
    "Gemma 4": _gemma("<|tool_call>", '<|"|>', "<tool_call|>", "gemma4"),
    "FunctionGemma": _gemma("<start_function_call>", "<escape>", "<end_function_call>"),
    "Pythonic": Sample(
        '<|tool_call_start|>[NAME(KEY="VALUE"REST)]<|tool_call_end|>', f", days=3, more={_MORE}", "pythonic"
    ),
}


def format_named(name):
    return next(form for form in FORMATS if form.name == name)


def turn_in(name, place="start", tools=TOOLS):
    form = format_named(name)
    return PromptedTurn("", form.reasoning_format or THINK, place, True, tools, form if tools else None)


def template(call="", *, opening="", lists_tools=True, preamble=""):
    """`call` is Jinja that writes `call`, and `opening` ends the prompt."""
    return (
        preamble
        + ("{% if tools %}[tools]{{ tools | tojson }}{% endif %}" if lists_tools else "")
        + "{% for message in messages %}[{{ message.role }}]{{ message.content }}"
        + f"{{% for call in message.tool_calls %}}{call}{{% endfor %}}"
        + f"[end]{{% endfor %}}[assistant]{opening}"
    )


def writing(name):
    """Jinja that writes a call's name and first argument in this format."""
    return (
        f"{{% set key, value = call.function.arguments | items | first %}}"
        f"{{{{ {json.dumps(SAMPLES[name].text.replace('REST', ''))} | replace('NAME', call.function.name)"
        " | replace('KEY', key) | replace('VALUE', value) }}"
    )


def vocabulary_of(source, markers=(), model_type="llama", special=True):
    backend, _ = byte_tokenizer()
    (backend.add_special_tokens if special else backend.add_tokens)(list(markers))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", chat_template=source)
    return Vocabulary(tokenizer, len(tokenizer) + 5, model_type)


def turn_of(vocabulary, messages=(QUESTION,), tools=None, thinking=None):
    return vocabulary.open_turn(conversation_of(list(messages), tools, thinking))


def round_of(*cities):
    """A question, a call for each city, and the results in the opposite order."""
    calls = [
        {"id": f"id-{city}", "function": {"name": "weather", "arguments": json.dumps({"city": city})}}
        for city in cities
    ]
    results = [{"role": "tool", "tool_call_id": f"id-{city}", "content": f"{city} is wet"} for city in cities]
    return [
        QUESTION,
        {"role": "assistant", "reasoning_content": "Look it up.", "tool_calls": calls},
        *results[::-1],
    ]


def read(reader, pieces, cut=False):
    """The text, the reasoning and the calls."""
    deltas = [*map(reader.add, pieces), reader.finish(cut=cut)]
    calls = [call for delta in deltas for call in delta.calls]
    return "".join(d.text for d in deltas), "".join(d.reasoning for d in deltas), calls
