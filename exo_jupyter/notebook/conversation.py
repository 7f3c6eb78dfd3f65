"""Answers `%%exo`, whose successive cells are one conversation with each model."""

import functools
from typing import Any

from exo_jupyter.client import loading
from exo_jupyter.client.arguments import OVERFLOWS
from exo_jupyter.client.chat.chat import Chat, turn_options
from exo_jupyter.client.chat.truncation import ContextFullError
from exo_jupyter.client.facade import inner
from exo_jupyter.client.model import Model
from exo_jupyter.client.reply import Reply
from exo_jupyter.commands import flags
from exo_jupyter.commands.flags import Flag, Syntax, UsageError
from exo_jupyter.config.chat_messages import TEMPLATE_OPTIONS
from exo_jupyter.display.live.streaming import show_stream
from exo_jupyter.display.live.surfaces import mark_shown
from exo_jupyter.display.markup.elements import joined
from exo_jupyter.notebook import variables
from exo_jupyter.protocol.errors import RankError, RequestError

MODEL = Flag("--model", "which model (default: this kernel's last, else the only one running)", "NAME")
NEW = Flag("--new", "start a new conversation")
GENERATION_FLAGS = (
    *flags.SAMPLING,
    Flag("--top-logprobs", "how many alternatives to record for each token", "N", flags.whole),
)
_TURN = (
    Flag("--thinking", "reason before answering, if the model can (default: the model's choice)"),
    Flag("--no-thinking", "answer without reasoning first"),
    *flags.TEMPLATE,
    Flag("--max-rounds", "how often tools are run for one question (default: 8)", "N", flags.whole),
    Flag(
        "--overflow", "when the context is full: drop old turns (default), or error", "WHAT", str, OVERFLOWS
    ),
)
CHAT_FLAGS = (
    flags.SYSTEM,
    Flag("--chat", "use the Chat in this variable, or start one there", "VARIABLE"),
    Flag("--tools", "functions that the model may call, from now on", "NAME,NAME"),
    *_TURN,
)
ASK = Syntax(
    "%%exo",
    "Stream the answer to the cell's text. Successive cells are one conversation.\n"
    "In the text, %exo{name} inserts a variable.",
    "--to reply --max-tokens 64",
    (
        Flag("--to", "store the Reply in this variable; its .text is the answer", "VARIABLE"),
        flags.RAW,
        NEW,
        MODEL,
        *CHAT_FLAGS,
        Flag("--schema", "answer in JSON that follows this variable's schema or class", "VARIABLE"),
        *GENERATION_FLAGS,
    ),
    "Put the question on the next line, and quotes around a value that has spaces.",
)


class Conversations:
    """A kernel's conversations, one with each model, and what the flags of a cell do to them."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self._namespace = namespace
        self._chats: dict[tuple[str, str], Chat] = {}  # by name and source, so one survives a reload

    def ask(self, given: dict[str, Any], text: str) -> Reply:
        """Show the answer to a cell's text as it comes, and return it."""
        _check(given, text)
        variables.check_places(text, self._namespace)
        try:
            reply = self._answer(given, text)
        except (KeyboardInterrupt, RankError) as error:
            if partial := getattr(error, "partial", None):
                self._store(given, partial)
            raise
        except ContextFullError as error:
            raise RequestError(
                f"{error.problem} Start a new one with %%exo --new.", code=error.code
            ) from None
        self._store(given, reply)
        mark_shown(reply)
        return reply

    def configured(self, syntax: Syntax, given: dict[str, Any]) -> Chat:
        """The conversation that the flags mean, with their options as its defaults from now on."""
        _check_flags(syntax, given)
        chat = self._chat(syntax, given)
        loading.remember(chat.model.name)
        if (info := inner(chat.model).settled()).status != "loading" and not info.has_chat_template:
            raise RequestError(f"{chat.model.name!r} has no chat template. %%exo lets it continue a text.")
        options = flags.pick(given, _TURN) | self._generation(given)
        tools = {"tools": self._tools(given["tools"])} if "tools" in given else {}
        turn_options(chat, options | tools)  # what is refused changes nothing
        if "new" in given:
            _renew(chat, given)
        self._equip(chat, given)
        chat.options |= options
        return chat

    def chat_with(self, model: Model) -> Chat:
        chat = self._chats.setdefault((model.name, inner(model).settled().source), model.chat())
        chat.model = model
        return chat

    def _answer(self, given: dict[str, Any], text: str) -> Reply:
        chat = self._chat(ASK, given)
        loading.remember(chat.model.name)
        model, state = inner(chat.model), inner(chat)
        if model.known.status == "loading":
            chat.model.tokenize(text)  # waits for another kernel's load, after which the template is known
        text = variables.inserted(text, self._namespace, model.settled().context)
        before, tools = state.states, chat.tools
        try:
            with state.all_or_nothing():  # a cell that fails is run again, and must not ask twice
                if "new" in given:
                    _renew(chat, given)
                if "raw" in given or not model.settled().has_chat_template:
                    return self._continue(chat.model, given, text)
                return self._converse(chat, given, text)
        except BaseException as error:
            with state.lock:  # only a refusal leaves the old conversation, and a widget's new turn stays
                chat.tools = tools
                was_refused = not isinstance(error, KeyboardInterrupt | RankError)
                if "new" in given and not was_refused and state.states is before:
                    _renew(chat, given)
            raise

    def _chat(self, syntax: Syntax, given: dict[str, Any]) -> Chat:
        if (name := given.get("chat")) is None:
            return self.chat_with(chosen_model(given.get("model")))
        if is_new := name not in self._namespace:
            self._namespace[name] = chosen_model(given.get("model")).chat()
        if not isinstance(chat := self._namespace[name], Chat):
            syntax.refuse(f"--chat takes a Chat or a new name, and {name} holds a {type(chat).__name__}.")
        if "model" in given:
            chat.model = chosen_model(given["model"])
        elif not is_new:
            inner(chat.model).info()  # its status and its context may have changed since the last cell
        return chat

    def _continue(self, model: Model, given: dict[str, Any], text: str) -> Reply:
        if unserved := [name.replace("_", "-") for name in ("system", *TEMPLATE_OPTIONS) if name in given]:
            raise RequestError(
                f"{model.name!r} has no chat template, which --{unserved[0]} needs. Leave it out."
            )
        remark = "" if "raw" in given else "no chat template, so the text is continued"
        return show_stream(model.stream(text, **self._generation(given)), joined(model.name, remark))

    def _equip(self, chat: Chat, given: dict[str, Any]) -> None:
        if "system" in given:
            chat.system = given["system"]
        if "tools" in given:
            chat.tools = self._tools(given["tools"])

    def _converse(self, chat: Chat, given: dict[str, Any], text: str) -> Reply:
        self._equip(chat, given)
        stream = chat.stream(text, **flags.pick(given, _TURN), **self._generation(given))
        left_out = f"the first {chat.left_out:,} left out" if chat.left_out else ""
        turn = f"turn {len(inner(chat).history().starts)}"
        return show_stream(stream, joined(chat.model.name, turn, left_out))

    def _generation(self, given: dict[str, Any]) -> dict[str, Any]:
        options = flags.pick(given, GENERATION_FLAGS)
        if "schema" in given:
            options["schema"] = variables.look_up(given["schema"], self._namespace, "--schema")
        return options

    def _tools(self, names: str) -> list[Any]:
        """The tools in these variables, each of which holds one or a list of them."""
        values = [
            variables.look_up(name, self._namespace, "--tools") for name in names.replace(",", " ").split()
        ]
        return [tool for value in values for tool in (value if isinstance(value, list | tuple) else [value])]

    def _store(self, given: dict[str, Any], reply: Reply) -> None:
        if "to" in given:
            self._namespace[given["to"]] = reply


def chosen_model(name: str | None) -> Model:
    """The model that a magic means, found with one call to the Manager."""
    if name is not None:
        return loading.get(name)
    listed = {model.name: model for model in loading.models()}
    if last := next((name for name in loading.recent_names() if name in listed), None):
        return listed[last]
    alive = [model for model in listed.values() if inner(model).known.status != "failed"]
    candidates = alive or list(listed.values())
    if not candidates:
        raise UsageError("No model is loaded. Start one with: %exo load HuggingFaceTB/SmolLM2-360M-Instruct")
    if len(candidates) > 1:
        names = ", ".join(repr(model.name) for model in candidates)
        raise UsageError(f"Several models are running: {names}. Choose one with --model NAME.")
    return candidates[0]


@functools.cache
def conversations_of(shell: Any) -> Conversations:
    return Conversations(shell.user_ns)


def _renew(chat: Chat, given: dict[str, Any]) -> None:
    if "chat" in given:  # its system prompt and its tools may have been set in Python
        chat.clear()
    else:
        chat.messages, chat.tools = [], []


def _check_flags(syntax: Syntax, given: dict[str, Any]) -> None:
    for flag in ("to", "chat"):
        if flag in given and not variables.is_name(given[flag]):
            syntax.refuse(f"--{flag} takes the name of a variable, not {given[flag]!r}.")


def _check(given: dict[str, Any], text: str) -> None:
    _check_flags(ASK, given)
    if "raw" in given and (unserved := [flag.name for flag in CHAT_FLAGS if flag.option in given]):
        ASK.refuse(f"--raw uses no chat template, so it has no place for {unserved[0]}. Leave one out.")
    if "to" in given and given["to"] == given.get("chat"):
        ASK.refuse("--to would overwrite the variable of --chat. Choose another name.")
    if not text.strip():
        ASK.refuse("The cell is empty. Write the question on the lines below %%exo.")
