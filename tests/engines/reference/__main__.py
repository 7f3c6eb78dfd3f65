"""Prints all that is not right: python -m tests.engines.reference [--vary [TEXT]] TYPE..."""

import argparse
import tempfile
import traceback
from pathlib import Path

import torch  # noqa: F401  before the engines, which hide it from transformers

import mlx.core as mx  # isort: skip

from tests.engines.reference import sweep
from tests.engines.reference.configs import MODEL_TYPES

parser = argparse.ArgumentParser()
parser.add_argument("types", nargs="*", default=MODEL_TYPES)
parser.add_argument("--vary", nargs="?", const="", help="change each setting whose name has this text")
options = parser.parse_args()
mx.disable_compile()

with tempfile.TemporaryDirectory() as name:
    for model_type in options.types:
        folder, count = Path(name) / model_type, 0
        try:
            found = (
                sweep.storings(model_type, folder)
                if options.vary is None
                else sweep.varied(model_type, folder, options.vary)
            )
            for label, verdicts, *moved in found:
                count += 1
                for engine, (outcome, detail) in verdicts.items():
                    if outcome != "right":
                        inert = " (inert)" * (moved == [False])
                        print(f"{model_type} {label}{inert}: {engine} {outcome.upper()} {detail}", flush=True)
        except Exception:
            print(model_type, "FAILED", traceback.format_exc(-2))
        print(f"{model_type}: {count} checked", flush=True)
