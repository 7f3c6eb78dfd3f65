"""A text worker on a thread, and rank 0's input processor without a rank."""

import threading

import zmq

from exo_jupyter.rank.llm.input_processor import InputProcessor
from exo_jupyter.rank.runtime.futures import Failed, Request
from exo_jupyter.rank.text_worker.jobs import load_vocabulary, serve
from exo_jupyter.rank.text_worker.messages import Load
from exo_jupyter.rank.text_worker.process import Child
from exo_jupyter.rank.text_worker.supervisor import TextWorker
from exo_jupyter.text.decoding import TokenDecoder

_importing = threading.Lock()


def _load(load):
    with _importing:
        return load_vocabulary(load)


def text_worker_in_thread(connection, load=_load):
    threading.Thread(target=serve, args=(connection, load), name="text-worker", daemon=True).start()
    return Child(None, lambda: None)


class Inputs:
    """Waits for what rank 0's event loop would."""

    def __init__(self, vocabulary, defaults, context=4096):
        self.worker = TextWorker(
            Load("", "", vocabulary.size, False), lambda end: text_worker_in_thread(end, lambda _: vocabulary)
        )
        loaded = self.worker.wait_until_loaded()
        decoder = TokenDecoder.of(loaded.table, vocabulary.size)
        self.processor = InputProcessor(self.worker, decoder, defaults, context, loaded.answer_ends, True)
        self.request = Request(0, lambda outputs: None)

    def __del__(self):
        self.worker.close()

    def generate(self, work, resumed=()):
        context = self.processor.context
        return self.wait(self.processor.generate(self.request, work, resumed, context, lambda _: context))

    def advance(self, answer, sample):
        self.wait(answer.match(self.request, sample.token))
        return answer.advance(sample)

    def wait(self, coroutine):
        (result,) = run_all(self.worker, [coroutine])
        if isinstance(result, Exception):
            raise result
        return result


def run_all(worker, coroutines):
    """What each coroutine returns or raises."""
    results, ready = {}, list(coroutines)
    while len(results) < len(coroutines):
        if not ready:
            zmq.zmq_poll(worker.sockets, int(min(worker.patience, 1) * 1000))
            worker.advance()
            continue
        coroutine = ready.pop(0)
        try:
            coroutine.send(None).wake = lambda coroutine=coroutine: ready.append(coroutine)
        except StopIteration as stop:
            results[coroutine] = stop.value
        except Exception as error:
            results[coroutine] = error.failure.error() if isinstance(error, Failed) else error
    return [results[coroutine] for coroutine in coroutines]
