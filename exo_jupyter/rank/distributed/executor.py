"""How rank 0 gets its commands executed. A tensor split counts as one rank; see also `pipeline_parallel`."""

from abc import ABC, abstractmethod
from collections import deque

from exo_jupyter.protocol.messages.step import Command, PipelineMessage, StepResult
from exo_jupyter.rank.llm.model_runner import ModelRunner, PendingResult


class Executor(ABC):
    """Takes commands to the model runners of all ranks, and brings their results back in order."""

    @abstractmethod
    def issue(self, command: Command) -> None:
        """Execute `command` here, and pass it on."""

    @abstractmethod
    def wait(self, waited: float) -> StepResult | None:
        """With nothing left to issue for `waited` seconds: wait a little, or for the oldest step."""

    @abstractmethod
    def poll(self) -> StepResult | None:
        """The oldest step's result, if it can be had without waiting."""

    def sending(self) -> bool:
        """Whether a command is still on its way out, and needs `poll` to be called."""
        return False


class SingleRankExecutor(Executor):
    """Executes commands on a lone rank. With `run_ahead`, results are fetched late, to keep a device busy."""

    def __init__(self, runner: ModelRunner, *, run_ahead: bool) -> None:
        self._runner = runner
        self._run_ahead = run_ahead
        self._pending: deque[PendingResult] = deque()

    def issue(self, command: Command) -> None:
        if callable(pending := self._runner.execute(PipelineMessage(command))):
            self._pending.append(pending)

    def poll(self) -> StepResult | None:
        return self._pending.popleft()() if self._pending and not self._run_ahead else None

    def wait(self, waited: float) -> StepResult:
        return self._pending.popleft()()
