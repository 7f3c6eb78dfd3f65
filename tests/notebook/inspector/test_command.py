"""`%exo kv` and `%exo chat` without a kernel, where both fall back to text."""

import subprocess
import sys

import pytest

_SESSION = """\
import gc
from exo_jupyter import ExoError

def run(line):
    try:
        return get_ipython().run_line_magic("exo", line)
    except ExoError as error:
        print("refused:", error)

%load_ext exo_jupyter
model = %exo load {folder} --ranks 2 --name mine
run("kv")
trace = model.trace("Traced")
run("kv")
run("kv model")
run("kv trac")
run("kv trace --model mine")
assert run("kv trace") is trace
older, newer = model.prefill("Older"), model.prefill("Newer")
assert run("kv") is newer and run("kv older") is older
chat = %exo chat "Why so?" --max-tokens 3
assert run("kv chat") is run("kv chat.cache") is chat.cache
whole = chat.cache.positions
run("kv").evict([1])
chat.cache.evict([2])
assert run("kv").positions == whole and 1 in chat.cache.positions
get_ipython().run_cell("%exo kv", store_history=True)
assert not Out
print("completes:", sorted(get_ipython().Completer.complete(line_buffer="%exo kv ")[1]))
"""


@pytest.mark.slow
def test_in_a_terminal_the_commands_choose_a_subject_and_show_it_as_text(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    (script := tmp_path / "session.ipy").write_text(_SESSION.format(folder=tiny_folder))
    ran = subprocess.run(
        [sys.executable, "-m", "IPython", script], capture_output=True, text=True, timeout=120
    )
    assert ran.returncode == 0, ran.stdout + ran.stderr
    expected = [
        "no conversation or cache in this kernel yet. Ask something with %%exo",
        "Name a variable, as in %exo kv trace.",
        "model is of type Model",
        "no variable 'trac'",
        "Leave out --model",
        "<s>Traced",
        "<s>Newer",
        "<s>Older",
        "Why so?",
        "Cache of mine",
        "completes: ['chat', 'newer', 'older', 'trace']",
    ]
    rest = ran.stdout
    for text in expected:
        assert text in rest
        rest = rest.partition(text)[2]
