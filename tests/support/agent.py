"""A scripted model that thinks and calls tools. A question that begins with # and a cue chooses its reply."""

import json

from exo_jupyter.conformance.checkpoints import write_scripted, write_tokenizer

# The prompt's last character picks the script. The cue L holds for the whole conversation.
_TEMPLATE = (
    "{# <think></think> #}{{ bos_token }}"
    "{% for message in messages %}[{{ message.role }}]{{ message.content }}{% endfor %}[assistant]"
    "{% set last = messages[-1].content %}"
    "{% if '#L' in messages | map(attribute='content') | list %}L"
    "{% elif last[:1] == '#' %}{{ last[1] }}{% endif %}"
)


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


SCRIPTS = {
    "]": ["An", " answer"],
    "A": ["Adding.", call("add", a=2, b="3")],
    "B": ['<tool_call>{"name": "add", "arguments": {"a": 1,}</tool_call>'],
    "C": [call("add", a=1, b=1), '<tool_call>{"name": "add",', ' "arguments": {"a": 7, "b": 7}}</tool_call>'],
    "D": [call("add", a=1, b=0), call("ask", who="Ann"), call("add", a=2, b=0)],
    "H": ["<think><img src=x></think>", "<b>", call("<i>", text="<script>")],
    "J": ['{"x": ', '4, "y": ', "5}"],
    "L": [call("add", a=0, b=0)],
    "T": ["<think>", "Let me", " see.", "</think>", "Seen", " it."],
    "U": [call("exec", source="1 / 0")],
    "W": [call("add", a="two", b=3)],
}


def write_agent(folder, context=4096):
    write_scripted(folder, SCRIPTS, context=context)
    write_tokenizer(folder, [piece for script in SCRIPTS.values() for piece in script], _TEMPLATE)
    return folder
