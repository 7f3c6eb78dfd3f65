"""Checks the arguments of a call against its `strict` tool's schema. The text worker does that."""

import json
import signal
import subprocess
import sys
from typing import Any, cast

_LONGEST_REASON = 400
_PATTERN_SECONDS = 5  # of processor time


def objection_to(arguments: str, parameters: str) -> str:
    """How the arguments break the schema, or else an empty string. Both are JSON."""
    if '"pattern' not in parameters:
        return _breach(arguments, parameters)
    # A match can take exponential time, and `re` lets no other thread run meanwhile. So it gets a process.
    given = json.dumps([arguments, parameters]).encode()
    done = subprocess.run([sys.executable, "-P", "-m", __name__], input=given, stdout=subprocess.PIPE)
    if done.returncode == -signal.SIGPROF:
        return (
            f"Checking the arguments took over {_PATTERN_SECONDS} s. The tool's patterns have to be simpler."
        )
    done.check_returncode()
    return str(json.loads(done.stdout))


def _breach(arguments: str, parameters: str) -> str:
    from jsonschema import Draft202012Validator as Validator  # type: ignore[import-untyped]
    from referencing import Registry

    try:
        # With a registry of its own, no reference is fetched.
        schema = json.loads(parameters)
        validator = Validator(schema, registry=Registry(), format_checker=Validator.FORMAT_CHECKER)
        error = next(validator.iter_errors(json.loads(arguments)), None)
    except Exception as failure:  # a schema that is no schema can make it raise anything
        return f"The tool's parameters are no usable JSON Schema: {str(failure)[:_LONGEST_REASON]}"
    return (
        f"The arguments are wrong at {error.json_path}: {error.message[:_LONGEST_REASON]}." if error else ""
    )


def _main() -> None:
    arguments, parameters = json.load(sys.stdin)
    if '"iri' not in parameters:  # jsonschema would take a second to import the grammar of those formats
        sys.modules["rfc3987_syntax"] = cast(Any, None)
    signal.setitimer(signal.ITIMER_PROF, _PATTERN_SECONDS)  # it ends this process, even if it is orphaned
    print(json.dumps(_breach(arguments, parameters)))


if __name__ == "__main__":
    _main()
