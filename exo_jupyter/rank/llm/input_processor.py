"""Turns prompts into tokens, and checks them against the context."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from exo_jupyter.protocol.errors import CONTEXT_LENGTH_EXCEEDED, Failure, RequestError
from exo_jupyter.protocol.llm.requests import (
    Checked,
    CheckPrompts,
    Converted,
    Detokenize,
    Generate,
    Prompt,
    Spell,
    Text,
    TokenIds,
    Tokenize,
    prompt_budget,
)
from exo_jupyter.rank.llm.output_processor import Generation, OutputProcessor
from exo_jupyter.rank.runtime.futures import Failed, Request
from exo_jupyter.rank.text_worker.messages import CountTokens, Encode, EncodeContinuation, Prepare, Prepared
from exo_jupyter.rank.text_worker.supervisor import RemoteMatcher, TextWorker
from exo_jupyter.text.decoding import TokenDecoder
from exo_jupyter.text.generation_config import Defaults
from exo_jupyter.text.parsing.reply_reader import ReplyReader

_ANY_LENGTH = 2**20  # tokens


@dataclass(frozen=True)
class InputProcessor:
    """Prepares requests on rank 0: the prompt's tokens, the model's defaults, and the reader of the reply.

    Texts, messages and schemas go to the text worker. Token ids need none.
    """

    worker: TextWorker
    vocabulary: TokenDecoder
    defaults: Defaults
    context: int
    answer_ends: frozenset[int]  # the token with which the template closes an answer, if it has one
    has_chat_template: bool

    async def encode(self, request: Request, prompt: Prompt, *, is_continued: bool = False) -> list[int]:
        if isinstance(prompt, TokenIds):
            return self._fitting(prompt, prompt.ids, self.context)
        ids = await self.worker.run(request, Encode(prompt, self.context, is_continued), list[int])
        return self._fitting(prompt, ids, self.context)

    async def continuation(self, request: Request, text: str, most: int) -> list[int]:
        """The ids of text that follows other text. Raises RequestError if there are more than `most`."""
        return await self.worker.run(request, EncodeContinuation(text, most), list[int])

    async def continued(self, request: Request, prompt: list[int], more: str | tuple[int, ...]) -> list[int]:
        """`prompt` and a continuation, which is tokenised apart, so that no token belongs to both."""
        return prompt + await self._continuing(request, len(prompt), more)

    async def _continuing(self, request: Request, length: int, more: str | tuple[int, ...]) -> list[int]:
        ids = await self.continuation(request, more, self.context) if isinstance(more, str) else more
        if not ids:
            raise RequestError("The continuation is empty: it has 0 tokens. Pass at least 1.")
        if length + len(ids) > self.context:
            raise RequestError(
                f"The prompt has {length:,} tokens and its continuation {len(ids):,}, but the context "
                f"holds {self.context:,}. Shorten one.",
                code=CONTEXT_LENGTH_EXCEEDED,
            )
        return self.vocabulary.checked(ids)

    async def convert(self, request: Request, work: Tokenize | Detokenize | Spell) -> Converted:
        return await self.worker.run(request, work, Converted)

    async def check(self, request: Request, work: CheckPrompts, longest: int) -> Checked:
        """The refusals that these prompts would meet."""
        texts = tuple(each for each, _ in work.prompts if not isinstance(each, TokenIds))
        job, refusals = CountTokens(texts, longest, work.for_replies), {}
        counts = iter(await self.worker.run(request, job, list[int | Failure]) if texts else ())
        for index, (prompt, more) in enumerate(work.prompts):
            try:
                count = (
                    len(self.vocabulary.checked(prompt.ids)) if isinstance(prompt, TokenIds) else next(counts)
                )
                if isinstance(count, Failure):
                    raise count.error()
                _check_length(prompt, count, longest)
                if work.for_replies:
                    _check_room(count, longest)
                if more is not None:
                    await self._continuing(request, count, more)
            except RequestError as error:
                refusals[index] = Failure.of(error)
            except Failed as failed:  # in the text worker
                refusals[index] = failed.failure
        return Checked(refusals)

    async def generate(
        self,
        request: Request,
        work: Generate,
        resumed: Sequence[int],
        longest: int,
        affordable: Callable[[int], int],
    ) -> OutputProcessor:
        """Prepare a reply. With its prompt, it has at most `longest` tokens.

        Without max_tokens, it has at most as many as are `affordable` after a prompt of that length.
        """
        arrived = time.perf_counter()
        prepared = await self._prepare(request, work, longest)
        source = TokenIds(work.prompt_ids) if work.prompt_ids else work.prompt
        asked = self._fitting(source, source.ids if isinstance(source, TokenIds) else prepared.ids, longest)
        room = self._room(work, len(asked) + len(work.begun) + len(resumed), longest, bool(resumed))
        written = [*self.vocabulary.checked(work.begun), *resumed]
        if not (max_tokens := work.max_tokens):  # these limits cover the tokens that are given too
            limit = min(self.defaults.max_tokens(len(asked)) or longest, affordable(len(asked)))
            max_tokens = max(limit - len(work.begun), 1)
        ends, stops = self._end_tokens(work, prepared, asked), self._stop_strings(work, prepared)
        generation = Generation(
            asked + written,
            sampling=self.defaults.fill(work.sampling),
            max_tokens=min(room, max_tokens - len(resumed)),
            filters=replace(self.defaults.filters(len(asked), ends), bias=await self._bias(request, work)),
            exact=bool(work.constraint),
            limit=max_tokens if work.max_tokens or self.defaults.max_tokens(len(asked)) else None,
            stop=work.stop or tuple(each for each in self.defaults.stop_strings if each in stops),
        )
        reply = prepared.reply
        processor = OutputProcessor(
            generation,
            self.vocabulary,
            reply.reader(stops, verbatim=bool(work.constraint)) if reply else ReplyReader(stops),
            self.worker,
            RemoteMatcher(self.worker, prepared.grammar, self._grammar_ends) if work.constraint else None,
            written=len(written),
            continues_prompt=not reply or reply.is_continued,
            end_tokens=() if work.ignore_eos else ends,
            arrived=arrived,
            reports_end=work.reports_end,
        )
        await processor.catch_up(request, is_delivered=bool(resumed))
        return processor

    async def _prepare(self, request: Request, work: Generate, longest: int) -> Prepared:
        if work.constraint and (work.stop or work.ignore_eos):
            raise RequestError(
                f"With {work.constraint.option}, it is settled where the answer ends, so that cannot go with "
                f"{'stop' if work.stop else 'ignore_eos'}. Leave that out."
            )
        prompt = None if isinstance(work.prompt, TokenIds) else work.prompt
        if prompt is None and not work.constraint:
            return Prepared([])
        job = Prepare(prompt, longest, work.constraint, self._grammar_ends, work.sampling.seed)
        return await self.worker.run(request, job, Prepared)

    async def _bias(self, request: Request, work: Generate) -> tuple[tuple[int, float], ...]:
        """The request's logit bias, by ids. A string is read as it would be after other text."""
        bias: dict[int, float] = {}
        for token, amount in work.logit_bias:
            ids = [token] if isinstance(token, int) else await self.continuation(request, token, _ANY_LENGTH)
            if len(ids) != 1:
                pieces = ", ".join(f"{self.vocabulary.piece(each)!r} ({each})" for each in ids[:8])
                raise RequestError(
                    f"Each key of logit_bias must be one token, but {token!r} is {len(ids)}: {pieces}. "
                    "Give one of those, by its text or its id."
                )
            if not 0 <= ids[0] < self.vocabulary.size:
                raise RequestError(
                    f"logit_bias has the id {token}, but ids run from 0 to {self.vocabulary.size - 1}."
                )
            if ids[0] in bias:
                raise RequestError(f"logit_bias has the token {token!r} ({ids[0]}) twice. Leave one out.")
            bias[ids[0]] = amount
        return tuple(bias.items())

    def _fitting(self, prompt: Prompt, ids: Sequence[int], longest: int) -> list[int]:
        _check_length(prompt, len(ids), longest)
        return self.vocabulary.checked(ids) if isinstance(prompt, TokenIds) else list(ids)

    def _room(self, work: Generate, length: int, longest: int, is_resumed: bool) -> int:
        _check_room(length, longest)
        if work.leave_room and not is_resumed and length > prompt_budget(self.context, work.max_tokens):
            raise RequestError(
                f"The prompt's {length:,} tokens leave too little of the context of {self.context:,} "
                "for a reply. Ask again, which leaves old turns out.",
                code=CONTEXT_LENGTH_EXCEEDED,
            )
        return longest - length

    @property
    def _grammar_ends(self) -> frozenset[int]:
        return self.defaults.end_tokens | self.answer_ends

    def _end_tokens(self, work: Generate, prepared: Prepared, prompt: Sequence[int]) -> frozenset[int]:
        if prepared.reply:
            return self.defaults.end_tokens | prepared.end_tokens
        # A held cache or a string may be a conversation too, and then has turns that are closed.
        ends = self.answer_ends
        return self.defaults.end_tokens | (ends if work.constraint else ends.intersection(prompt))

    def _stop_strings(self, work: Generate, prepared: Prepared) -> tuple[str, ...]:
        if work.constraint or work.ignore_eos:
            return work.stop
        return (*(work.stop or self.defaults.stop_strings), *filter(None, [prepared.end_marker]))


def _check_length(prompt: Prompt, length: int, longest: int) -> None:
    if not length or prompt == Text(""):
        raise RequestError("The prompt is empty: it has 0 tokens, and the model needs at least 1.")
    if length > longest:
        raise RequestError(
            f"The prompt has {length:,} tokens, but the context holds {longest:,}. Shorten it.",
            code=CONTEXT_LENGTH_EXCEEDED,
        )


def _check_room(length: int, longest: int) -> None:
    if length >= longest:
        raise RequestError(
            f"The prompt's {length:,} tokens fill the context of {longest:,}, which leaves no "
            "room for a reply. Shorten it.",
            code=CONTEXT_LENGTH_EXCEEDED,
        )
