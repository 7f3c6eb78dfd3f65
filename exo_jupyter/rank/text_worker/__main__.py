"""The text worker's process. Its standard input is the socket to rank 0."""

import faulthandler
import os
import socket
import sys
import threading
import traceback

from exo_jupyter.rank.text_worker.jobs import serve

_STACK_BYTES = 2**26  # llguidance recurses through a schema, and a thread on macOS gets only a few MiB
_SWITCH_SECONDS = 0.0002  # a mask needs the interpreter several times, while a template may be running


def main() -> None:
    faulthandler.enable()  # a crash in native code leaves a traceback in the log
    threading.stack_size(_STACK_BYTES)
    sys.setswitchinterval(_SWITCH_SECONDS)
    connection = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # or a question from transformers would read the socket
    try:
        serve(connection)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)  # without waiting for jobs


if __name__ == "__main__":
    main()
