import os
import threading

import pytest

from tests.soak.soak import growth, resources, soak


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_short_soak_ends_with_no_failure_and_no_growth(tmp_path):
    before, _, problems = soak(tmp_path, requests=60, cycles=0, kernels=2)
    assert [each.role for each in before.values()].count("exo_jupyter.rank") == 2
    assert problems == []


def test_growth_is_noticed(tmp_path):
    def ours():
        return {os.getpid(): resources(os.getpid())[os.getpid()]}

    before, done = ours(), threading.Event()
    ballast = b"x" * (64 << 20)
    threads = [threading.Thread(target=done.wait) for _ in range(8)]
    files = [(tmp_path / str(number)).open("w") for number in range(8)]
    for thread in threads:
        thread.start()
    problems = growth(before, ours())
    done.set()
    for file in files:
        file.close()
    del ballast
    assert [problem.split()[-1] for problem in problems] == ["memory.", "threads.", "descriptors."]
