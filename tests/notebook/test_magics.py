"""The magics, in real kernels of a real server."""

import os
import signal

import pytest

from exo_jupyter.conformance import checkpoints
from tests.notebook.cells import outputs, plain, shown_error, succeed
from tests.support.jupyter import Cell, Server
from tests.support.processes import alive, descendants, eventually

SCRIPT = {"]": ["Hello", " **there**", " <b>"], ":": [" raw", " *text*"]}
ENDLESS = "%%exo --model tiny --to reply --ignore-eos --max-tokens 100000\nGo on"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("magics")
    checkpoints.write_scripted(root / "my #1 models" / "scripted", SCRIPT)
    checkpoints.write_tokenizer(checkpoints.write_random(root / "base"), template=None)
    with Server(root) as server:
        yield server


@pytest.fixture(scope="module")
def kernel(server):
    with server.kernel() as kernel:
        succeed(kernel, "%load_ext exo_jupyter\nimport exo_jupyter as exo")
        yield kernel


@pytest.fixture(scope="module")
def loaded(kernel):
    return succeed(kernel, 'scripted = %exo load "my #1 models/scripted" --ranks 2 --context 128  # why not?')


@pytest.fixture
def tiny(kernel, tiny_folder):
    succeed(kernel, f"tiny = exo.load({str(tiny_folder)!r})")


def written(message):
    """The text of an answer that is under way, and not the bar that may come before it."""
    return plain(message) if "writing" in message["content"].get("data", {}).get("text/html", "") else ""


def until_text_shows(kernel, code, then):
    cell, messages = Cell(), kernel.start(code)
    for message in messages:
        cell.outputs.append(message)
        if written(message):
            break
    then()
    cell.outputs += messages
    return cell


def ran_as(kernel, prompt):
    """Whether `reply` came from exactly `prompt`: a random model's logprobs depend on every token."""
    return kernel.value(f"tiny.generate({prompt}, max_tokens=3).logprobs.tolist() == reply.logprobs.tolist()")


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("%exo", "unload"),
        ("%exo load --help", "--ranks N"),
        ("%exo load?", "--ranks N"),
        ("%exo hosts add?", "--ssh-options TEXT"),
        ("%%exo --help", "--to VARIABLE"),
    ],
)
def test_help(kernel, code, expected):
    assert expected in succeed(kernel, code).stdout


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("%exo load", "Example: %exo load Hugging"),
        ("%exo laod m", "Did you mean load?"),
        ("%exo load m --ranks 0", "ranks must be a whole number from 1"),
        ("%exo load m --rank 2", "Did you mean --ranks?"),
        ("%exo load m --ranks two", "expected a whole number, not 'two'"),
        ("%exo load my model", "Put quotes around"),
        ("%exo load 'my model", "Close the quote"),
        ("%exo load ./what?", "'./what?' is not a Hub id"),
        ("p = 1\n%exo load {p}", "{p} was taken as it stands. To use a variable, call exo.load(p)"),
        ("%exo load $p", "Nothing is expanded in %exo, so $p was"),
        ("%exo plan m --ranks {n}", "exo.plan(..., ranks=n)"),
        ("%exo load ./runs/$n", "exo.load(f'./runs/{n}')"),
        ("%%exo Why is the sky blue?", "Put the question on the next line"),
        ("%%exo What's up?", "Put the question on the next line"),
        ("%%exo --stop ---\nHi", "--stop=---"),
        ("%exo unload absent", "No model named 'absent'"),
        ("%%exo --to 1st\nHi", "name of a variable"),
        ("%%exo --raw --system Hi\nHi", "Leave one out"),
        ("%%exo", "The cell is empty"),
        ("%%exo --raw --thinking\nHi", "no place for --thinking"),
        ("%%exo --thinking --no-thinking\nHi", "contradict"),
        ("%%exo\n%exo{exoo}", "there is no variable 'exoo'. Did you mean exo?"),
        ("%%exo\n%exo{exo.load}", "only the name of a variable"),
        ("%%exo\n%exo{exo", "no closing brace"),
        ("%%exo --chat exo\nHi", "exo holds a module"),
    ],
)
def test_a_mistake_fails_the_cell_with_its_fix_and_no_traceback(kernel, code, expected):
    cell = kernel.run(code)
    assert expected in shown_error(cell)
    assert len(cell.error["traceback"]) <= 3


def test_loading_shows_progress_and_then_one_picture(kernel, loaded):
    seen = "\n".join(map(plain, loaded.outputs))
    assert "› plan" in seen
    assert "belongs to this kernel" not in seen
    assert "› rank 1" in seen
    (picture,) = outputs(loaded)
    assert picture["text/plain"].startswith("scripted · ready · llama · 2 layers")
    assert kernel.value("[list(rank.layers) for rank in scripted.ranks]") == [[0], [1]]


@pytest.mark.parametrize(
    "code",
    [
        "%exo load 'my #1 models/scripted' --ranks 2 --context 128",
        "exo.load('my #1 models/scripted', ranks=2, context=128)",
        "scripted",
    ],
)
def test_a_model_that_is_the_cells_result_shows_once(kernel, loaded, code):
    (picture,) = outputs(succeed(kernel, code))
    assert "<table" in picture["text/html"]
    assert kernel.value("_ == scripted")


def test_an_answer_shows_once_as_markdown(kernel, loaded):
    (answer,) = outputs(succeed(kernel, "%%exo --model scripted --new --to reply\nHi"))
    assert "Hello <strong>there</strong> &lt;b&gt;" in answer["text/html"]
    assert "3 tokens" in answer["text/html"]
    assert answer["text/plain"] == kernel.value("reply.text") == "Hello **there** <b>"
    assert kernel.value("_ is reply")


@pytest.mark.parametrize("call", ["generate", "stream"])
def test_replies_and_streams_display_their_text(kernel, loaded, call):
    (answer,) = outputs(succeed(kernel, f"scripted.{call}([dict(role='user', content='Hi')])"))
    assert "<strong>there</strong>" in answer["text/html"]


def test_a_raw_continuation_is_not_markdown(kernel, loaded):
    (answer,) = outputs(succeed(kernel, "%%exo --model scripted --raw\nSay:"))
    assert "> raw *text*<" in answer["text/html"]


@pytest.mark.parametrize(
    "body", ['explain {"a": 1} and \\frac{x}{y} for $5?', "{x} $x", "  Why?\n>>> 1 +\n... 2\n\n%exo load m?"]
)
def test_the_body_reaches_the_model_unchanged(kernel, tiny, body):
    succeed(kernel, "x = 7")
    succeed(kernel, f"%%exo --new --to reply --max-tokens 3\n{body}")
    assert ran_as(kernel, [{"role": "user", "content": body}])


def test_a_variable_is_inserted_once_and_other_marks_stay(kernel, tiny):
    others = "{{ x }} {% x %} ${x} @{x} #{x} %{x} 5%"
    succeed(kernel, "x, größe = '%exo{größe} \\\\1', [7]")
    succeed(kernel, "%%exo --new --to reply --max-tokens 3\n%exo{x}, %exo{ größe } %%exo{x} " + others)
    assert ran_as(kernel, [{"role": "user", "content": "%exo{größe} \\1, [7] %exo{x} " + others}])


def test_cells_are_one_conversation_for_each_model_and_a_failed_turn_is_not_in_it(kernel, loaded, tiny):
    succeed(kernel, '%%exo --new --system "Be #1 at {x}" --to first --max-tokens 3 # a comment\nOne')
    succeed(kernel, "%%exo --model scripted --new\nAside")
    succeed(kernel, "%%exo --model tiny --raw --max-tokens 1\nAside")
    assert "max_tokens must be" in shown_error(kernel.run("%%exo --new --max-tokens 0\nRefused"))
    succeed(kernel, "%%exo --to reply --max-tokens 3\nTwo")
    turns = {"system": "Be #1 at {x}", "user": "One", "assistant": kernel.value("first.text")}
    messages = [{"role": role, "content": content} for role, content in [*turns.items(), ("user", "Two")]]
    assert ran_as(kernel, messages)


def test_a_conversation_that_outgrows_the_context_says_so_or_points_to_new(kernel, loaded):
    question = "x" * 60
    succeed(kernel, f"%%exo --model scripted --new\n{question}")
    assert "%%exo --new" in shown_error(kernel.run(f"%%exo --overflow error\n{question}"))
    cell = succeed(kernel, f"%%exo\n{question}")
    assert "no longer sees the first 1 turn" in outputs(cell)[0]["text/html"]
    assert "turn 2 · the first 1 left out" in outputs(cell)[0]["text/html"]
    assert "stream" not in [message["msg_type"] for message in cell.outputs]
    succeed(kernel, f"%%exo --new\n{question}")


def test_an_interrupt_cancels_and_keeps_the_text(kernel, tiny):
    cell = until_text_shows(kernel, ENDLESS, kernel.interrupt)
    assert shown_error(cell) == "Interrupted."
    (answer,) = outputs(cell)
    assert "cancelled" in answer["text/html"]
    assert answer["text/plain"].startswith(next(filter(None, map(written, cell.outputs))))
    assert kernel.value("[reply.finish_reason, len(reply.text) > 0]") == ["cancelled", True]
    eventually(lambda: "1 request" not in outputs(kernel.run("%exo status tiny"))[0]["text/plain"])


def test_an_interrupted_new_conversation_has_ended_the_old_one(kernel, tiny):
    succeed(kernel, "%%exo --new --max-tokens 1\nOld")
    until_text_shows(kernel, ENDLESS.replace("--to", "--new --to"), kernel.interrupt)
    succeed(kernel, "%%exo --to reply --max-tokens 3\nNext")
    assert ran_as(kernel, [{"role": "user", "content": "Next"}])


@pytest.mark.parametrize(
    ("loop", "pause"), [("for", "time.sleep(0.01)"), ("async for", "await asyncio.sleep(0.01)")]
)
def test_an_interrupt_in_a_loops_body_cancels_only_the_stream_that_it_iterates(kernel, tiny, loop, pause):
    endless = "tiny.stream('Go', ignore_eos=True, max_tokens=100000)"
    succeed(kernel, f"import asyncio, time\nother = {endless}\nnext(other)")
    body = f"    print('inside', flush=True)\n    while True: {pause}"
    for message in kernel.start(f"stream = {endless}\n{loop} chunk in stream:\n{body}"):
        if message["content"].get("text", "").startswith("inside"):
            kernel.interrupt()
    eventually(lambda: kernel.value("repr(stream)").startswith("<Stream cancelled"))
    assert kernel.value("repr(other)").startswith("<Stream running")
    succeed(kernel, "other.cancel()")


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("status scripted", "Compute  Wait"),
        ("logs scripted", "rank 1   layers"),
        ("hosts", "No host is saved"),
    ],
)
def test_a_command_shows_once_wherever_it_stands_in_a_cell(kernel, loaded, command, expected):
    for rest in ("", "\nx = 1"):
        (shown,) = outputs(succeed(kernel, f"%exo {command}{rest}"))
        assert expected in shown["text/plain"]


def test_a_plan_shows_that_it_is_working_and_then_one_picture(kernel):
    cell = succeed(kernel, "%exo plan base --ranks 2 --hosts localhost --restarts 0")
    assert any("› Planning base" in plain(message) for message in cell.outputs)
    (picture,) = outputs(cell)
    assert picture["text/plain"].startswith("base · fits")
    assert kernel.value("[type(_) is exo.Plan, len(_.ranks)]") == [True, 2]


def test_status_and_logs(kernel, loaded, tiny):
    (status,) = outputs(succeed(kernel, "%exo status"))
    assert "scripted · ready" in status["text/plain"]
    assert "tiny · ready" in status["text/plain"]
    assert kernel.value("_ == exo.models()")
    (log,) = outputs(succeed(kernel, "%exo logs --model scripted --rank 1"))
    assert "rank 1   layers 1 to 1" in log["text/plain"]
    assert "rank 0" not in log["text/plain"]
    assert "0 to 1" in shown_error(kernel.run("%exo logs scripted --rank 2"))


def test_a_new_kernel_must_choose_among_models_and_cannot_replace_a_shared_one(server, loaded, tiny):
    with server.kernel() as other:
        succeed(other, "%load_ext exo_jupyter")
        assert "--model NAME" in shown_error(other.run("%%exo\nHi"))
        assert "--replace" in shown_error(other.run("%exo load 'my #1 models/scripted'"))


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("%exo lo", ["load", "logs"]),
        ("m = %exo load m --r", ["--ranks", "--replace", "--restarts", "--revision"]),
        ("%exo hosts ", ["add", "discover", "remove", "setup"]),
        ("%exo hosts add a --s", ["--slots", "--ssh-options"]),
        ("%exo load m --engine ", ["auto", "cpu", "mlx", "tinygrad", "torch"]),
        ("%exo load --ranks 2 my", ["my\\ \\#1\\ models/"]),
        ("%exo load 'my #1 models/", ["'my #1 models/scripted/"]),
        ("%exo plan deeps", ["deepseek-v3.2-4bit", "deepseek-v3.2-8bit"]),
        ("%exo unload scr", ["scripted"]),
        ("%%exo --model scr", ["scripted"]),
    ],
)
def test_completion(kernel, loaded, line, expected):
    succeed(kernel, f"found = get_ipython().kernel.do_complete({line!r}, {len(line)})")
    start, matches = kernel.value("[found['cursor_start'], found['matches']]")
    assert sorted(matches) == expected
    assert line[:start].endswith(" ")
    assert matches[0].startswith(line[start:])


def test_saved_hosts_complete(kernel):
    succeed(kernel, "%exo hosts add me@studio.invalid")  # nothing is loaded while it is saved
    try:
        for line, expected in [
            ("%exo load m --hosts localhost,", "localhost,me@studio.invalid"),
            ("%exo hosts remove ", "me@studio.invalid"),
        ]:
            assert kernel.value(f"get_ipython().kernel.do_complete({line!r}, {len(line)})['matches']") == [
                expected
            ]
    finally:
        succeed(kernel, "%exo hosts remove me@studio.invalid")


def test_a_model_without_a_template_continues_the_text_and_unloads(kernel):
    succeed(kernel, "%exo load base")
    (answer,) = outputs(succeed(kernel, "%%exo --to reply --max-tokens 2\nOnce"))
    assert "no chat template" in answer["text/html"]
    assert kernel.value("reply.usage.prompt_tokens") == 5
    assert "which --system needs" in shown_error(kernel.run("%%exo --system Brief\nOnce"))
    pid = kernel.value("exo.get('base').ranks[0].pid")
    assert outputs(succeed(kernel, "%exo unload"))[0]["text/plain"] == "base · stopped"
    assert not alive([pid])


def test_interrupting_a_load_leaves_no_process(server, kernel):
    before, cell, started = descendants(server.process.pid), Cell(), set()
    for message in kernel.start("%exo load base --ranks 2 --name halted"):
        cell.outputs.append(message)
        if "› rank 1" in plain(message) and not started:
            started = eventually(lambda: descendants(server.process.pid) - before)
            kernel.interrupt()
    assert shown_error(cell) == "Interrupted."
    assert outputs(cell)[0]["text/plain"].startswith("halted · stopped")
    assert descendants(server.process.pid) <= before
    assert "cancelled" in outputs(succeed(kernel, "%exo logs"))[0]["text/plain"]


def test_a_restart_is_told_in_the_answer(kernel, tiny):
    pid = kernel.value("tiny.ranks[0].pid")
    cell, states = Cell(), ["writing…", "waiting for the restart…", "writing…"]
    for message in kernel.start(ENDLESS):
        cell.outputs.append(message)
        if states and states[0] in message["content"].get("data", {}).get("text/html", ""):
            states.pop(0)
            if len(states) == 2:
                os.kill(pid, signal.SIGKILL)
            elif not states:
                kernel.interrupt()
    assert shown_error(cell) == "Interrupted."
    assert "Restarting 'tiny' (1 of 2)" in outputs(cell)[0]["text/html"]
    assert "stream" not in [message["msg_type"] for message in cell.outputs]
    assert "Last loss: Rank 0" in outputs(succeed(kernel, "%exo status tiny"))[0]["text/plain"]


def test_loading_with_other_options_reloads_and_then_a_lost_rank_keeps_the_text(kernel, tiny, tiny_folder):
    succeed(kernel, f"before = tiny.ranks[0].pid\nagain = %exo load {tiny_folder} --restarts 0")
    assert kernel.value("[tiny == again, tiny.ranks[0].pid != before]") == [True, True]
    pid = kernel.value("again.ranks[0].pid")
    cell = until_text_shows(kernel, ENDLESS, lambda: os.kill(pid, signal.SIGKILL))
    assert shown_error(cell).startswith("RankError: ")
    assert outputs(cell)[0]["text/plain"]
    assert kernel.value("[reply.finish_reason, len(reply.text) > 0]") == [None, True]
    assert outputs(succeed(kernel, "%exo status tiny"))[0]["text/plain"].startswith("tiny · failed")


def test_another_kernels_model_is_replaced_or_unloaded_only_when_that_is_spelt_out(server, kernel, loaded):
    succeed(kernel, "for model in exo.models():\n    if model != scripted: model.unload()")
    with server.kernel() as other:
        succeed(other, "%load_ext exo_jupyter")
        assert "Another kernel uses 'scripted'" in shown_error(other.run("%exo unload"))
        assert kernel.value("scripted.status") == "ready"
        succeed(other, "model = %exo load 'my #1 models/scripted' --context 64 --replace")
        assert kernel.value("[scripted.context, exo.get('scripted').context]") == [64, 64]
        succeed(kernel, "%exo unload scripted")
        assert other.value("model.status") == "stopped"


def test_a_kernel_without_the_servers_manager_says_whose_the_model_is(server):
    with server.kernel() as alone:
        succeed(alone, "import os\ndel os.environ['EXO_JUPYTER_SOCKET']\n%load_ext exo_jupyter")
        (picture,) = outputs(succeed(alone, "%exo load base"))
        assert "belongs to this kernel and ends with it" in picture["text/plain"]
        succeed(alone, "%exo unload")
