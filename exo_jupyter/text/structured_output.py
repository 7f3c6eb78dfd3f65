"""Says which tokens may come next, so that an answer follows a JSON Schema, a regex or a list of choices."""

import json
import re
import threading
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.llm.requests import Constraint
from exo_jupyter.text.prompting.chat_format import PromptedTurn
from exo_jupyter.text.reasoning_formats import ReasoningFormat
from exo_jupyter.text.schema_rewriting import followable
from exo_jupyter.text.vocabulary import Vocabulary

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

# Given free whitespace, a small model may never end. These replace any that a schema brings along.
_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_BREAKS = r"/\n{1,2}/?"
_LONGEST_REASON = 400
# An optional property takes 4 of the parser's items, so llguidance's own limits allow fewer than 500.
_ITEMS_IN_A_ROW, _ITEMS_IN_A_STEP = 20_000, 500_000
_TOO_COMPLEX = re.compile(r"Current row has|[Tt]oo many (items|states|expressions)|fuel|too (big|large)")


def grammar_of(
    constraint: Constraint, turn: PromptedTurn | None, specials: Mapping[str, int], *, drops_space: bool
) -> str:
    """The grammar of a reply under `constraint`. Reasoning is free, and a call may replace the answer.

    `turn` is None for a raw prompt. `specials` are the tokens that a grammar can name only by their ids.
    `drops_space`: a space that begins a reply is not in its text. The first rule has the option's name.
    """
    option: str = constraint.option
    rules = {option: _rule(constraint)}
    if turn:
        rules["first"] = _after_dropped_space(constraint) if drops_space and not turn.is_continued else option
        rules |= _turn_rules(option, turn, _Spelling(specials))
    else:
        rules["start"] = '" "? schema' if option == "schema" else option
    # Where only one text can follow, llguidance tokenises it, and would make a special token of its spelling.
    text = constraint.text.replace("\\", "") if option == "regex" else _unescaped(constraint.text)
    options = '\n%llguidance {"no_forcing": true}' if any(token in text for token in specials) else ""
    return "\n".join(f"{name}: {body}" for name, body in rules.items()) + options


def _unescaped(data: str) -> str:
    return json.dumps(json.loads(data), ensure_ascii=False)


def _after_dropped_space(constraint: Constraint) -> str:
    """The answer as a reply's first tokens spell it, where SentencePiece's usual ones begin with a space."""
    if constraint.option == "schema":
        return '" "? schema'
    return f'FIRST\nFIRST: " " {_rule(constraint)} | ({_rule(constraint)} & /([^ ](?s:.*))?/)'


def _rule(constraint: Constraint) -> str:
    from llguidance import regex_to_lark

    match constraint.option:
        case "schema":
            return f"%json {json.dumps(followable(constraint.text) | {'x-guidance': _OPTIONS})}"
        case "regex":
            return f"/{regex_to_lark(constraint.text, use_ascii='')}/"
        case "choices":  # as one lexeme, whose cost does not grow with their number
            return f"/{'|'.join(map(_literal, json.loads(constraint.text)))}/"


def _literal(text: str) -> str:
    return "".join(each if each.isalnum() else f"\\x{{{ord(each):x}}}" for each in text)


@dataclass(frozen=True)
class _Spelling:
    specials: Mapping[str, int]

    def __call__(self, marker: str) -> str:
        inside = sorted(self.within(marker), key=len, reverse=True)
        parts = re.split(f"({'|'.join(map(re.escape, inside))})", marker) if inside else [marker]
        return " ".join(f"<[{self.specials[p]}]>" if p in inside else json.dumps(p) for p in parts if p)

    def within(self, marker: str) -> list[str]:
        return [token for token in self.specials if token in marker]


def _turn_rules(option: str, turn: PromptedTurn, spell: _Spelling) -> dict[str, str]:
    if option == "schema" and turn.place == "text" and turn.is_continued:
        raise RequestError("An answer that has begun cannot be held to a schema. Leave out one of the two.")
    tags = turn.reasoning_format
    lead = spell(tags.answer) if tags and turn.place != "text" else ""
    # A token may reach beyond a call's opening.
    calls = [f"{spell(opening)} /(?s:.*)/" for opening in _call_openings(option, turn)]
    opening = " | ".join([f"{lead} {option}" if lead else "first", *calls])  # of a reply without reasoning
    if not tags or turn.place == "text" or (turn.place == "start" and not turn.may_think):
        return {"start": opening}
    thought = f"thought {spell(tags.restart) or _BREAKS} answer"
    start = thought if turn.place == "reasoning" else f"{spell(tags.think)} {thought} | {opening}"
    return _thought_rules(tags, spell) | {"answer": " | ".join([f"{lead} {option}", *calls]), "start": start}


def _thought_rules(tags: ReasoningFormat, spell: _Spelling) -> dict[str, str]:
    """The rules for reasoning.

    Replies are read as text, so the closing marker must not be spelt out of other tokens unnoticed.
    """
    if not spell.within(tags.close):
        return {"thought[lazy]": f"/(?s:.*)/ {spell(tags.close)}"}
    return {
        "thought": f"FREE? {spell(tags.close)}",
        "FREE": f"/(?s:.+)/ & ~(/(?s:.*)/ {json.dumps(tags.close)} /(?s:.*)/)",
    }


def _call_openings(option: str, turn: PromptedTurn) -> list[str]:
    if not (calls := turn.calls):
        return []
    if (
        calls.bare
        or (turn.reasoning_format and turn.reasoning_format.trailers)
        or (not calls.open and turn.place == "text")
    ):
        raise RequestError(
            f"With this model's format ({calls.name}), a call begins like an answer, so tools and "
            f"{option} cannot go together. Let it use the tools first, then ask again without them."
        )
    if calls.reasoning_format and calls.reasoning_format.call:
        return [calls.reasoning_format.call.format(name=tool["function"]["name"]) for tool in turn.tools]
    return calls.openings


class GrammarMatcher:
    """One reply's progress through its grammar.

    Attributes:
        allowed: A bit for each token that may come next, lowest first. Empty if any may.
    """

    def __init__(self, matcher: "LLMatcher", option: str, end_tokens: Collection[int]) -> None:
        self._matcher, self._option, self._end_tokens = matcher, option, end_tokens
        self._look_ahead()

    @property
    def is_complete(self) -> bool:
        return self._matcher.is_stopped() and self._matcher.is_accepting()

    def consume(self, *tokens: int) -> None:
        self._matcher.consume_tokens(list(tokens))
        self._look_ahead()

    def _look_ahead(self) -> None:
        self.allowed = b"" if self._matcher.is_stopped() else self._matcher.compute_bitmask()
        if self._matcher.is_error():
            reason = _reason(self._matcher.get_error())
            if reason.startswith("NoExtension"):
                reason = f"no {'JSON value' if self._option == 'schema' else 'text'} satisfies it."
            elif _TOO_COMPLEX.search(reason):
                reason = (
                    "it leaves too many ways open at one place. Use fewer alternatives or optional "
                    f"properties there, or simpler patterns. ({reason.partition(';')[0]})"
                )
            raise RequestError(f"The {self._option} cannot be followed: {reason}")
        if self.allowed and not self._matcher.is_accepting() and self._must_end:  # it would look finished
            raise RequestError(f"The {self._option} cannot be followed: it spells the model's end token.")

    @property
    def _must_end(self) -> bool:
        bits = int.from_bytes(self.allowed, "little")
        return bits.bit_count() == 1 and bits.bit_length() - 1 in self._end_tokens


class GrammarCompiler:
    """Makes a model's matchers. The first takes about a second, to index the vocabulary."""

    def __init__(self, vocabulary: Vocabulary, end_tokens: Collection[int]) -> None:
        self._vocabulary = vocabulary
        self._end_tokens = end_tokens
        self._indexing = threading.Lock()  # so that jobs that come together make one index

    def grammar(self, constraint: Constraint, turn: PromptedTurn | None) -> str:
        with self._indexing:
            specials = self._specials
        return grammar_of(constraint, turn, specials, drops_space=self._vocabulary.drops_first_space)

    def matcher(self, grammar: str) -> GrammarMatcher:
        """Starts a reply. Raises RequestError for a constraint that is invalid or unsupported."""
        from llguidance import LLMatcher, LLParserLimits

        with self._indexing:
            tokenizer = self._tokenizer
        limits = LLParserLimits(max_items_in_row=_ITEMS_IN_A_ROW, step_max_items=_ITEMS_IN_A_STEP)
        matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=limits)
        return GrammarMatcher(matcher, grammar.partition(":")[0], self._end_tokens)

    @cached_property
    def _specials(self) -> dict[str, int]:
        added = self._vocabulary.added.items()
        return {text: token for text, token in added if self._tokenizer.is_special_token(token)}

    @cached_property
    def _tokenizer(self) -> "LLTokenizer":
        from llguidance.hf import from_tokenizer

        tokenizer = self._vocabulary.tokenizer
        size = max(self._vocabulary.size, len(tokenizer))
        ends = sorted(token for token in self._end_tokens if 0 <= token < size)
        try:
            return from_tokenizer(tokenizer, n_vocab=size, eos_token=ends or None)
        except ValueError as error:
            raise RequestError(
                "A schema, a regex and choices need a tokenizer.json that can spell any byte, which this "
                f"model lacks: {error}"
            ) from None


def _reason(error: str) -> str:
    """The start of llguidance's error, which goes on to quote the whole grammar, and its own state."""
    reason = re.split(r"\n *\d+ \||\n<state>", error, maxsplit=1)[0]
    reason = re.split(r"failed to compile JSON schema: | \(in regex\): ", reason)[-1]
    return re.sub(r"(?s)^regex parse error:.*\nerror: ", "", reason).strip()[:_LONGEST_REASON]
