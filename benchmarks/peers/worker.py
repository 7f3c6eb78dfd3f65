"""Runs in the peers' environment, and makes the calls that `remote.Remote` sends to its standard input."""

import os
import pickle
import pkgutil
import sys


def main() -> None:
    requests, replies = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # the libraries print
    name, arguments = pickle.load(requests)
    target = pkgutil.resolve_name(name)(*arguments)
    result = None
    while True:
        pickle.dump(result, replies)
        replies.flush()
        if not requests.peek(1):
            return
        method, arguments = pickle.load(requests)
        result = getattr(target, method)(*arguments)


if __name__ == "__main__":
    main()
