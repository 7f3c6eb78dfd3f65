"""What the text worker does. Each job has a thread, so that its delay is its own."""

import json
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

import msgspec
import numpy as np

from exo_jupyter.protocol.arrays import Tensor
from exo_jupyter.protocol.errors import ExoError, Failure, RequestError, request_failure
from exo_jupyter.protocol.llm.requests import Conversation, Converted, Detokenize, Spell, Text, Tokenize
from exo_jupyter.protocol.wire import encode, frame, read_frame
from exo_jupyter.rank.text_worker.adapter_tokenizer import tuned_tokenizer
from exo_jupyter.rank.text_worker.messages import (
    Answer,
    CheckCall,
    CountTokens,
    Encode,
    EncodeContinuation,
    Forget,
    Job,
    Load,
    Loaded,
    Mask,
    Match,
    Prepare,
    Prepared,
    Submit,
)
from exo_jupyter.text.structured_output import GrammarCompiler, GrammarMatcher
from exo_jupyter.text.tools.strict import objection_to
from exo_jupyter.text.vocabulary import Vocabulary


def load_vocabulary(load: Load) -> Vocabulary:
    adapter = Path(load.adapter) if load.adapter else None
    tokenizer = tuned_tokenizer(Path(load.folder), adapter, load.model_type, load.trust_remote_code)
    return Vocabulary(tokenizer, load.vocab_size, load.model_type)


def serve(connection: socket.socket, load: Callable[[Load], Vocabulary] = load_vocabulary) -> None:
    """Answer rank 0 until it closes the connection."""
    sending = threading.Lock()

    def answer(number: int, work: Callable[[], object]) -> None:
        try:
            data = frame(Answer(number, msgspec.Raw(encode(work()))))
        except BaseException as error:  # a panic in Rust is no Exception
            failure = Failure.of(error) if isinstance(error, ExoError) else request_failure(error, 0)
            data = frame(Answer(number, msgspec.Raw(encode(None)), failure))
        with sending, suppress(OSError):
            connection.sendall(data)

    with connection, connection.makefile("rb") as stream, suppress(EOFError, ConnectionError):
        jobs = Jobs(partial(load, msgspec.msgpack.decode(read_frame(stream), type=Load)))
        answer(0, jobs.load)
        decoder: msgspec.msgpack.Decoder[Submit | Forget] = msgspec.msgpack.Decoder(Submit | Forget)
        while True:
            match decoder.decode(read_frame(stream)):
                case Submit(number, job):
                    threading.Thread(target=answer, args=(number, partial(jobs.do, job)), daemon=True).start()
                case Forget(matcher):
                    jobs.matchers.pop(matcher, None)


class Jobs:
    """Holds the tokenizer, the chat template and the matchers of live replies."""

    def __init__(self, load: Callable[[], Vocabulary]) -> None:
        self._load = load
        self.matchers: dict[int, GrammarMatcher] = {}

    def load(self) -> Loaded:
        vocabulary = self._vocabulary = self._load()
        self._compiler = cache(partial(GrammarCompiler, vocabulary))
        end_token = vocabulary.tokenizer.eos_token_id
        return Loaded(vocabulary.has_chat_template, end_token, vocabulary.answer_ends, vocabulary.table())

    def do(self, job: Job) -> object:
        vocabulary = self._vocabulary
        match job:
            case Encode(Conversation() as prompt, context, is_continued=True):
                return vocabulary.encode_for_continuation(prompt, context)
            case Encode(prompt, context):
                return vocabulary.encode(prompt, context)
            case EncodeContinuation(text, most):
                return vocabulary.encode_continuation(text, most)
            case CountTokens():
                return [self._count(prompt, job) for prompt in job.prompts]
            case Prepare():
                return self._prepare(job)
            case Match():
                return self._match(job)
            case CheckCall(arguments, parameters):
                return objection_to(arguments, parameters)
            case Tokenize(Text(text), continues=True):
                return Converted(ids=Tensor.of(np.asarray(vocabulary.encode_continuation(text), np.int32)))
            case Tokenize(prompt):
                return Converted(ids=Tensor.of(np.asarray(vocabulary.encode_compactly(prompt), np.int32)))
            case Detokenize(ids):
                return Converted(text=vocabulary.decode_in_parts(vocabulary.checked(ids)))
            case Spell(ids):
                pieces = tuple(map(cache(vocabulary.piece), vocabulary.checked(ids)))
                return Converted(pieces=pieces, fragments=vocabulary.fragments(ids))

    def _count(self, prompt: Text | Conversation, job: CountTokens) -> int | Failure:
        vocabulary = self._vocabulary
        try:
            turn = (
                vocabulary.open_turn(prompt) if job.opens_turn and isinstance(prompt, Conversation) else None
            )
            return len(vocabulary.encode_compactly(turn or prompt, job.context))
        except RequestError as error:
            return Failure.of(error)

    def _prepare(self, job: Prepare) -> Prepared:
        vocabulary = self._vocabulary
        turn = vocabulary.open_turn(job.prompt) if isinstance(job.prompt, Conversation) else None
        ids = vocabulary.encode(turn or job.prompt, job.context) if job.prompt else []
        grammar = self._compiler(job.end_tokens).grammar(job.constraint, turn) if job.constraint else ""
        if not (turn and isinstance(job.prompt, Conversation)):
            return Prepared(ids, grammar)
        # The salt outlasts a relaunch and a record, as a rendered date and the order of keys do not.
        messages = json.dumps(json.loads(job.prompt.messages), sort_keys=True)
        reply = turn.reply_format(salt=f"{job.seed}{messages}")
        return Prepared(ids, grammar, reply, vocabulary.ends_of(turn), vocabulary.end_markers.spelt)

    def _match(self, job: Match) -> Mask:
        if job.grammar:
            self.matchers[job.matcher] = self._compiler(job.end_tokens).matcher(job.grammar)
        matcher = self.matchers[job.matcher]
        if job.tokens:
            matcher.consume(*job.tokens)
        return Mask(matcher.allowed, matcher.is_complete)
