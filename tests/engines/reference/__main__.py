"""The sweep against transformers. It prints what is not right, and fails unless that is fairly refused."""

import argparse
import sys
import tempfile
import traceback
from pathlib import Path

import torch  # noqa: F401  before the engines, which hide it from transformers

import mlx.core as mx  # isort: skip

from tests.engines.reference import on_torch, recording, stored, sweep
from tests.engines.reference.configs import causal, shared

parser = argparse.ArgumentParser("python -m tests.engines.reference", description=__doc__)
parser.add_argument("types", nargs="*")
parser.add_argument("--torch", action="store_true", help="check that engine, and not mlx and cpu")
what = parser.add_mutually_exclusive_group()
what.add_argument("--storings", action="store_true", help="the ways to store a model; the default")
what.add_argument("--ranks", action="store_true", help="through exo.load, on two ranks")
what.add_argument("--vary", nargs="?", const="", help="change each setting whose label has this text")
what.add_argument("--record", action="store_true", help="write the stored references and the manual's table")
options = parser.parse_args()
mx.disable_compile()


def checks(model_type, folder):
    if options.vary is not None:
        return (on_torch if options.torch else sweep).varied(model_type, folder, options.vary)
    if options.torch:
        return on_torch.checks(model_type, folder)
    return (sweep.on_ranks if options.ranks else sweep.storings)(model_type, folder)


def passes(model_type, folder):
    recorded = stored.verdicts("torch" if options.torch else "mlx").get(model_type)
    count = faults = 0
    for check in checks(model_type, folder):
        count += 1
        for engine, (outcome, detail) in check.verdicts.items():
            may_refuse = check.may_refuse or (recorded and recorded.outcome == "refused")
            # That message is the one for an error which nobody foresaw.
            fair = outcome == "refused" and may_refuse and "cannot build" not in detail
            if options.torch and check.label == "cut in the middle" and (outcome, detail) != recorded:
                faults += 1
                print(f"{model_type}: it is recorded as {recorded}, and is {outcome} {detail}")
            elif outcome != "right":
                faults += not fair
                print(f"{model_type} {check.label}: {engine} {outcome if fair else outcome.upper()} {detail}")
    print(f"{model_type}: {count} checked", flush=True)
    return count and not faults


with tempfile.TemporaryDirectory() as name:
    if options.record:
        sys.exit((recording.record_torch if options.torch else recording.record)(Path(name) / "model"))
    failed = []
    for model_type in options.types or (causal if options.torch else shared).MODEL_TYPES:
        try:
            failed += [] if passes(model_type, Path(name) / model_type) else [model_type]
        except Exception:
            failed.append(model_type)
            print(model_type, "FAILED", traceback.format_exc(-2))
    sys.exit(f"Not right: {' '.join(failed)}" if failed else 0)
