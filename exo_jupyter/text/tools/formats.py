"""Lists the formats in which models write tool calls.

mlx-lm's readers are not used: most pass over what they cannot read.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from exo_jupyter.text.chat_messages import Json, to_json
from exo_jupyter.text.reasoning_formats import HARMONY, MUSE, XTML, ReasoningFormat
from exo_jupyter.text.tools.plain import GemmaReader, NamedJsonReader, read_bare_json, read_json, read_python
from exo_jupyter.text.tools.tagged import CallTags, cdata, own_lines, read_tagged
from exo_jupyter.text.tools.values import ParsedCall, Reader, Signatures


@dataclass(frozen=True)
class ToolFormat:
    """How one family of models marks and spells its tool calls."""

    name: str
    open: str  # empty: a header of the `reasoning_format` announces the call
    close: str  # empty: the call runs to the end of the turn
    reader: Reader
    other_open: str = ""  # which models write in the place of `open`
    bare: str = ""  # an answer that begins with this may be a call, without `open`
    reasoning_format: ReasoningFormat | None = None  # the only one that it goes with
    ends: tuple[str, ...] = ()  # tokens that end a turn with calls
    write: Callable[[Sequence[Json]], str] | None = None  # for templates that cannot
    identify: Callable[[str, int], str] | None = None  # where the model reads ids: from a name and a count
    # Inside a string or an argument's tags, `close` is only text.
    quotes: tuple[str, ...] = ('"',)  # in which a backslash escapes
    raw_quote: str = ""
    tags: CallTags | None = None

    @property
    def openings(self) -> list[str]:
        return [marker for marker in (self.open, self.other_open) if marker]

    def read(self, raw: str, signatures: Signatures) -> list[ParsedCall]:
        text = raw.strip().removeprefix(self.open).removeprefix(self.other_open).removesuffix(self.close)
        return self.reader(text, signatures)


def _or_json(other: Reader) -> Reader:
    def read(text: str, signatures: Signatures) -> list[ParsedCall]:
        return (read_json if text.lstrip().startswith(("{", "[")) else other)(text, signatures)

    return read


def _tagged(name: str, open: str, close: str, tags: CallTags, *, or_json: bool = False) -> ToolFormat:
    reader = partial(read_tagged, tags, close)
    if or_json:
        return ToolFormat(name, open, close, _or_json(reader), tags=tags)
    return ToolFormat(name, open, close, reader, quotes=(), tags=tags)


def _gemma(name: str, open: str, close: str, quote: str, end: str) -> ToolFormat:
    return ToolFormat(name, open, close, GemmaReader(quote), ends=(end,), quotes=(), raw_quote=quote)


def _keys_and_values(name: str, prefix: str) -> ToolFormat:
    argument = rf"([^<]*)</{prefix}arg_key>\s*<{prefix}arg_value>"
    tags = CallTags(r"([^\s<]+)", "", f"<{prefix}arg_key>", argument, f"</{prefix}arg_value>")
    return _tagged(name, f"<{prefix}tool_call>", f"</{prefix}tool_call>", tags, or_json=True)


def _invoke(prefix: str, around: str = "") -> CallTags:
    call, trailer = rf'<{prefix}invoke name="([^"]*)">', ""
    if around:
        call, trailer = rf"(?:[^>]*+>(?:assistant[^>]*+>)?\s*+<{around}>\s*+)?{call}", rf"(?:\s*</{around}>)?"
    start, argument = f'<{prefix}parameter name="', r'([^"]*)"(?: string="(true|false)")?>'
    return CallTags(call, f"</{prefix}invoke>", start, argument, f"</{prefix}parameter>", trailer=trailer)


def _dsml(prefix: str, block: str) -> ToolFormat:
    return _tagged("DSML", f"<{prefix}{block}>", f"</{prefix}{block}>", _invoke(prefix))


def _write_hermes(calls: Sequence[Json]) -> str:
    return "\n".join(f"<tool_call>\n{to_json(call)}\n</tool_call>" for call in calls)


def _write_list(calls: Sequence[Json]) -> str:
    return f"<tool_call>{to_json(calls)}</tool_call>"


def _write_granite(calls: Sequence[Json]) -> str:
    return f"<|tool_call|>{to_json(calls)}"


def _write_python(calls: Sequence[Json]) -> str:
    def one(call: Json) -> str:
        return f"{call['name']}({', '.join(f'{key}={value!r}' for key, value in call['arguments'].items())})"

    return f"<|tool_call_start|>[{', '.join(map(one, calls))}]<|tool_call_end|>"


_FUNCTION = CallTags(
    "<function=([^<>]*)>", "</function>", "<parameter=", "([^<>]*)>", "</parameter>", own_lines
)
_XTML = CallTags(
    r'<\|open\|>call tool="([^"]*)"[^<]*<\|sep\|>',
    "<|close|>call<|sep|>",
    '<|open|>argument key="',
    r'([^"]*)"(?: type="(\w+)")?<\|sep\|>',
    "<|close|>argument<|sep|>",
    whole=(r"<\|open\|>json[^<]*<\|sep\|>", "<|close|>json<|sep|>"),
)
_MINICPM = CallTags('"([^"]*)">', "", '<param name="', '([^"]*)">', "</param>", cdata)
_KIMI = NamedJsonReader(
    r"<\|tool_call_begin\|>\s*+(?:functions\.)?([^\s<:]+):\d+\s*<\|tool_call_argument_begin\|>",
    r"<\|tool_call_end\|>",
)
_DEEPSEEK = NamedJsonReader(
    r"<｜tool▁call▁begin｜>(?:function<｜tool▁sep｜>)?([^\s<]+)(?:<｜tool▁sep｜>|\s*```json)",
    r"(?:```)?<｜tool▁call▁end｜>",
)
_MISTRAL = _or_json(NamedJsonReader(r"(?:\[TOOL_CALLS\])?([^\s\[]+)(?:\[CALL_ID\]\w*)?\s*\[ARGS\]"))
_HARMONY = NamedJsonReader(r"(?s)(?>.*?to=)(?:functions\.)?([^\s<]++).*?<\|message\|>")

HERMES = ToolFormat("Hermes", "<tool_call>", "</tool_call>", read_json, write=_write_hermes)
SMOLLM2 = ToolFormat("SmolLM2", "<tool_call>", "</tool_call>", read_json, write=_write_list)
# Its template asks for the token, and Granite 3.1 spells out the other.
GRANITE = ToolFormat(
    "Granite 3", "<|tool_call|>", "", read_json, other_open="<tool_call>", write=_write_granite
)
PYTHONIC = ToolFormat(
    "Pythonic",
    "<|tool_call_start|>",
    "<|tool_call_end|>",
    read_python,
    write=_write_python,
    quotes=('"', "'"),
)
DSML = _dsml("｜DSML｜", "function_calls")

# What a template may write. Of two that share their markers, the stricter comes first.
FORMATS = (
    ToolFormat("Harmony", "", HARMONY.close, _HARMONY, reasoning_format=HARMONY),
    replace(_tagged("Muse", "", MUSE.close, _invoke("atem:", "atem:function_calls")), reasoning_format=MUSE),
    replace(
        _tagged("Kimi K3", "<|open|>tools<|sep|>", "<|close|>tools<|sep|>", _XTML), reasoning_format=XTML
    ),
    HERMES,
    _tagged("Qwen3-Coder", "<tool_call>", "</tool_call>", _FUNCTION, or_json=True),
    _keys_and_values("GLM", ""),
    _tagged("Seed", "<seed:tool_call>", "</seed:tool_call>", _FUNCTION),
    _keys_and_values("LongCat", "longcat_"),
    _tagged("MiniMax M2", "<minimax:tool_call>", "</minimax:tool_call>", _invoke("")),
    _tagged("MiniCPM5", "<function name=", "</function>", _MINICPM),
    _gemma("Gemma 4", "<|tool_call>", "<tool_call|>", '<|"|>', "<|tool_response>"),
    _gemma(
        "FunctionGemma",
        "<start_function_call>",
        "<end_function_call>",
        "<escape>",
        "<start_function_response>",
    ),
    ToolFormat(
        "Kimi K2",
        "<|tool_calls_section_begin|>",
        "<|tool_calls_section_end|>",
        _KIMI,
        identify=lambda name, count: f"functions.{name}:{count}",
    ),
    ToolFormat("Mistral", "[TOOL_CALLS]", "", _MISTRAL, identify=lambda name, count: f"call{count:05}"),
    ToolFormat("DeepSeek V3", "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>", _DEEPSEEK),
    DSML,
    _dsml("｜DSML｜", "tool_calls"),
    _dsml("｜DSML｜ ", "calls"),
    PYTHONIC,
    ToolFormat("Llama 3", "<|python_tag|>", "", read_bare_json, bare="{", ends=("<|eom_id|>",)),
)


def tool_format_with(name: str, open: str, close: str) -> ToolFormat:
    """A listed format, or else JSON between a family's own tags."""
    listed = (*FORMATS, SMOLLM2, GRANITE)
    same = (form for form in listed if (form.name, form.open, form.close) == (name, open, close))
    return next(same, None) or ToolFormat(name, open, close, read_json)
