"""Tests that need a program which this machine may lack."""

import os
import shutil

import pytest


def require_programs(*names):
    """Skips the test, or in CI fails it."""
    if missing := [name for name in names if not shutil.which(name)]:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"There is no {missing[0]} on PATH.")
