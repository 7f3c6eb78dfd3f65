"""Tests that need a program which this machine may lack."""

import os
import shutil

import pytest


def do_without(reason):
    """Skips the test, or in CI fails it."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def require_programs(*names):
    if missing := [name for name in names if not shutil.which(name)]:
        do_without(f"There is no {missing[0]} on PATH.")
