"""Turns prompts into tokens, and checks them against the context."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from exo_jupyter.protocol.errors import CONTEXT_LENGTH_EXCEEDED, RequestError
from exo_jupyter.protocol.llm.requests import Conversation, Generate, Prompt, Text, prompt_budget
from exo_jupyter.rank.llm.output_processor import Generation, OutputProcessor
from exo_jupyter.text.generation_config import Defaults
from exo_jupyter.text.parsing.reply_reader import ReplyReader
from exo_jupyter.text.prompting.chat_format import PromptedTurn
from exo_jupyter.text.structured_output import GrammarCompiler, GrammarMatcher
from exo_jupyter.text.vocabulary import Vocabulary


@dataclass(frozen=True)
class InputProcessor:
    """Prepares requests on rank 0: the prompt's tokens, the model's defaults, and the reader of the reply."""

    vocabulary: Vocabulary
    defaults: Defaults
    context: int

    def generate(self, work: Generate, resumed: Sequence[int]) -> OutputProcessor:
        arrived = time.perf_counter()
        turn = self.vocabulary.open_turn(work.prompt) if isinstance(work.prompt, Conversation) else None
        asked = self.encode(turn or work.prompt)
        prompt = [*asked, *self.vocabulary.checked(work.begun), *resumed]
        room = self.context - len(prompt)
        if room <= 0:
            raise RequestError(
                f"The prompt's {len(prompt):,} tokens fill the context of {self.context:,}, which leaves no "
                "room for a reply. Shorten it.",
                code=CONTEXT_LENGTH_EXCEEDED,
            )
        if work.leave_room and not resumed and len(prompt) > prompt_budget(self.context, work.max_tokens):
            raise RequestError(
                f"The prompt's {len(prompt):,} tokens leave too little of the context of {self.context:,} "
                "for a reply. Ask again, which leaves old turns out.",
                code=CONTEXT_LENGTH_EXCEEDED,
            )
        limit = self.defaults.max_tokens(len(asked))  # it covers the tokens that are given too
        max_tokens = work.max_tokens or (limit and max(limit - len(work.begun), 1))
        ends, stops = self._end_tokens(work, turn, asked), self._stop_strings(work, turn)
        generation = Generation(
            prompt,
            sampling=self.defaults.fill(work.sampling),
            max_tokens=min(room, max_tokens - len(resumed)) if max_tokens else room,
            filters=self.defaults.filters(len(asked), ends),
            matcher=self._matcher(work, turn) if work.schema else None,
        )
        return OutputProcessor(
            generation,
            self.vocabulary,
            turn.reader(stops, _salt(work), verbatim=bool(work.schema)) if turn else ReplyReader(stops),
            written=len(work.begun) + len(resumed),
            is_delivered=bool(resumed),
            continues_prompt=not turn or turn.is_continued,
            end_tokens=() if work.ignore_eos else ends,
            arrived=arrived,
        )

    def encode(self, prompt: Prompt | PromptedTurn) -> list[int]:
        tokens = self.vocabulary.encode(prompt, self.context)
        if not tokens or prompt == Text(""):
            raise RequestError("The prompt is empty: it has 0 tokens, and the model needs at least 1.")
        if len(tokens) > self.context:
            raise RequestError(
                f"The prompt has {len(tokens):,} tokens, but the context holds {self.context:,}. Shorten it.",
                code=CONTEXT_LENGTH_EXCEEDED,
            )
        return tokens

    def _end_tokens(self, work: Generate, turn: PromptedTurn | None, prompt: Sequence[int]) -> frozenset[int]:
        if turn:
            return self.defaults.end_tokens | self.vocabulary.ends_of(turn)
        # A held cache or a string may be a conversation too, and then has turns that are closed.
        ends = self.vocabulary.answer_ends
        return self.defaults.end_tokens | (ends if work.schema else ends.intersection(prompt))

    def _stop_strings(self, work: Generate, turn: PromptedTurn | None) -> tuple[str, ...]:
        if work.schema or work.ignore_eos:
            return work.stop
        marker = self.vocabulary.end_markers.spelt if turn else ""
        return (*(work.stop or self.defaults.stop_strings), *([marker] if marker else []))

    def _matcher(self, work: Generate, turn: PromptedTurn | None) -> GrammarMatcher:
        if work.stop or work.ignore_eos:
            option = "stop" if work.stop else "ignore_eos"
            raise RequestError(
                f"A schema decides where the answer ends, so it cannot go with {option}. Leave that out."
            )
        return self._grammars.matcher(work.schema, turn)

    @cached_property
    def _grammars(self) -> GrammarCompiler:
        return GrammarCompiler(self.vocabulary, self.defaults.end_tokens | self.vocabulary.answer_ends)


def _salt(work: Generate) -> str:
    """What call ids follow from.

    It outlasts a relaunch, as a rendered prompt that tells the date does not.
    """
    return f"{work.sampling.seed}{work.prompt}"
