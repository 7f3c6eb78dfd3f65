"""lm-evaluation-harness on three tasks made from the passages. It runs in the peers' environment."""

import random
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any

import datasets
import lm_eval
import torch
from lm_eval.api.task import ConfigurableTask
from lm_eval.models.huggingface import HFLM
from lm_eval.models.openai_completions import LocalCompletionsAPI
from lm_eval.tasks import TaskManager

_WORDS = Path(__file__).with_name("passages.txt").read_text().split()
_CONTEXT, _ENDING = 30, 6  # words
_WINDOW = 512  # tokens, so that the longest text needs several
_QUESTIONS = 24


def _questions() -> list[dict[str, Any]]:
    """Which of four endings is a passage's own?"""
    chance, rows = random.Random(0), []
    starts = [number * (_CONTEXT + _ENDING) for number in range(_QUESTIONS)]
    endings = [" ".join(_WORDS[start + _CONTEXT :][:_ENDING]) for start in starts]
    for start, own in zip(starts, endings, strict=True):
        offered = chance.sample([each for each in endings if each != own], 3)
        offered.insert(right := chance.randrange(4), own)
        text = " ".join(_WORDS[start : start + _CONTEXT])
        listed = "".join(f"\n{letter}. {each}" for letter, each in zip("ABCD", offered, strict=True))
        rows.append(
            {"text": text, "endings": offered, "right": right, "asked": f"{text}...{listed}\nAnswer:"}
        )
    return rows


def _task(name: str) -> ConfigurableTask:
    chosen = {"output_type": "multiple_choice", "doc_to_target": "right", "metric_list": [{"metric": "acc"}]}
    texts = [{"text": " ".join(words)} for words in (_WORDS, _WORDS[200:500][::-1], _WORDS[700:])]
    rows, settings = {
        "endings": (
            _questions(),
            chosen | {"doc_to_text": "text", "doc_to_choice": "endings"},
        ),  # as HellaSwag
        "letters": (
            _questions(),
            chosen | {"doc_to_text": "asked", "doc_to_choice": list("ABCD")},
        ),  # as MMLU
        "perplexity": (
            texts,
            {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"},
        ),
    }[name]
    data = datasets.DatasetDict(test=datasets.Dataset.from_list(rows))
    return ConfigurableTask(
        config=settings | {"task": name, "test_split": "test", "custom_dataset": lambda **_: data}
    )


class Harness:
    """Its `hf` back end in float32, and `local-completions` as docs/clients.md sets it up."""

    def __init__(self, folder: Path, threads: int, url: str, key: str, name: str) -> None:
        torch.set_num_threads(threads)
        self._tasks = TaskManager(include_defaults=False)
        self._hf = HFLM(str(folder), device="cpu", dtype="float32", max_length=_WINDOW)
        self._ours = LocalCompletionsAPI(
            f"{url}exo/v1/completions",
            tokenizer_backend="huggingface",
            model=name,
            tokenizer=str(folder),
            max_length=_WINDOW + 2,
            batch_size=32,
            header={"Authorization": f"Bearer {key}"},
        )

    def version(self) -> str:
        return f"lm-evaluation-harness {version('lm-eval')} on PyTorch {torch.__version__}"

    def run(self, name: str, batch_size: int | None = None) -> tuple[float, list[tuple[float, bool, int]]]:
        """With a `batch_size`, on `hf`. Its seconds, and each request's logprob, is_greedy and tokens."""
        task, self._hf.batch_size_per_gpu = _task(name), batch_size
        began = time.perf_counter()
        found = lm_eval.simple_evaluate(
            self._hf if batch_size else self._ours, tasks=[task], task_manager=self._tasks, bootstrap_iters=0
        )
        seconds, scores = time.perf_counter() - began, []
        for sample in found["samples"][name]:
            for arguments, (answer,) in zip(sample["arguments"], sample["resps"], strict=True):
                logprob, is_greedy = answer if isinstance(answer, tuple) else (answer, False)
                scores.append((float(logprob), bool(is_greedy), len(self._hf.tok_encode(arguments[-1]))))
        return seconds, scores
