"""Finds the prompts of a map that the ranks would refuse, before any of them runs."""

from collections import defaultdict

from exo_jupyter.client.rpc.model_proxy import ModelProxy
from exo_jupyter.protocol.errors import REQUEST_CANCELLED, ExoError, RequestError
from exo_jupyter.protocol.llm.requests import (
    Checked,
    CheckPrompts,
    Continuation,
    Generate,
    Prompt,
    Score,
    TraceRequest,
)
from exo_jupyter.protocol.wire import encode

# Of one question. Each costs a round trip, and must take the text worker far less than its time limit.
_MOST_PROMPTS, _MOST_BYTES = 512, 2**18
_NAMED = 5

_Input = tuple[Prompt, Continuation]


class PromptCheck:
    """Has prompts templated and tokenised, many at a time. Only their refusals come back.

    Attributes:
        refusals: By the number of the prompt. It is complete after `flush`.
    """

    def __init__(self, model: ModelProxy, like: Generate | TraceRequest | Score) -> None:
        self.refusals: dict[int, ExoError] = {}
        self._model = model
        self._for_replies = isinstance(like, Generate)
        self._has_budget = isinstance(like, Generate) and like.budget is not None
        self._waiting: dict[_Input, list[int]] = defaultdict(list)
        self._nbytes = 0

    def add(self, number: int, work: Generate | TraceRequest | Score) -> None:
        given = work.prompt, work.continuation if isinstance(work, Score) else None
        self._nbytes += 0 if given in self._waiting else len(encode(given))
        self._waiting[given].append(number)
        if len(self._waiting) >= _MOST_PROMPTS or self._nbytes >= _MOST_BYTES:
            self.flush()

    def flush(self) -> None:
        waiting, self._waiting, self._nbytes = self._waiting, defaultdict(list), 0
        if waiting:
            self._ask(list(waiting.items()))

    def error(self, total: int) -> ExoError:
        """What a map raises for its refusals."""
        first, *_ = numbers = sorted(self.refusals)
        error = RequestError(
            f"prompts[{first}] is refused. {self.refusals[first]}", code=self.refusals[first].code
        )
        names = ", ".join(f"prompts[{number}]" for number in numbers[:_NAMED]) + ", ..." * bool(
            numbers[_NAMED:]
        )
        error.add_note(
            f'Nothing has run, since {len(numbers):,} of {total:,} cannot: {names}. With errors="return" the '
            "others run, and these have their errors in their places."
        )
        return error

    def _ask(self, prompts: list[tuple[_Input, list[int]]]) -> None:
        work = CheckPrompts(tuple(given for given, _ in prompts), self._for_replies, self._has_budget)
        try:
            refusals = self._model.ask(work, Checked).refusals
        except RequestError as error:
            if not is_prompts_own(self._model, error):
                raise
            if prompts[1:]:  # one of them crashes the text worker, or holds it up
                self._ask(prompts[: len(prompts) // 2])
                self._ask(prompts[len(prompts) // 2 :])
            else:
                self.refusals |= dict.fromkeys(prompts[0][1], error.with_traceback(None))
            return
        for index, failure in refusals.items():
            self.refusals |= {number: failure.error() for number in prompts[index][1]}


def is_prompts_own(model: ModelProxy, error: ExoError) -> bool:
    """Whether other prompts can still run after this error: it is no cancel, and the model is not lost."""
    return error.code != REQUEST_CANCELLED and model.info().status not in ("failed", "stopped")
