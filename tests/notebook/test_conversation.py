"""`%%exo` with reasoning, tools and schemas, in a real kernel."""

import pytest

from tests.notebook.cells import outputs, shown_error, succeed
from tests.support.agent import write_agent
from tests.support.jupyter import Server

DEFINITIONS = """\
import asyncio, dataclasses

async def add(a: int, b: int):
    await asyncio.sleep(0)
    print("adding")
    return a + b

@dataclasses.dataclass
class Point:
    x: int
    y: int
"""


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    root = tmp_path_factory.mktemp("conversation")
    write_agent(root / "agent")
    with Server(root) as server, server.kernel() as kernel:
        succeed(kernel, f"{DEFINITIONS}\n%load_ext exo_jupyter\nagent = %exo load agent")
        yield kernel


def texts(cell):
    return [bundle["text/plain"] for bundle in outputs(cell)]


def transcript(cell):
    return "\n".join(filter(None, texts(cell)))


def test_reasoning_is_folded_above_the_answer_and_can_be_switched_off(kernel):
    (answer,) = outputs(succeed(kernel, "%%exo --new\n#T"))
    folded, _, rest = answer["text/html"].partition("</details>")
    assert ("Let me see." in folded, "Seen it." in rest, " open" in folded) == (True, True, False)
    for flag, opening in [("--thinking", "<think>"), ("--no-thinking", "<think></think>")]:
        succeed(kernel, f"%%exo --new --to reply {flag}\nHi")
        assert kernel.value("reply.usage.prompt_tokens") == 1 + len(f"[user]Hi[assistant]{opening}")


def test_the_flags_that_steer_an_answer_reach_the_model(kernel):
    def record(flags):
        succeed(kernel, f"%%exo --new --to reply {flags}\nHi")
        return kernel.value("reply.record")

    assert record(r"--regex '\d\.' --logit-bias 55=500 --logit-bias .=1")["result"]["text"] == "7."
    assert record(r"--choices 'a\nb,c' --logit-bias a=500")["result"]["text"] == "a\nb"
    given = """--presence-penalty 1 --reasoning-effort high --template-options '{"enable_thinking": true}'"""
    options = {
        "presence_penalty": 1,
        "reasoning_effort": "high",
        "template_options": {"enable_thinking": True},
    }
    assert options.items() <= record(f"{given} --max-tokens 1")["options"].items()
    assert "single quotes" in shown_error(kernel.run("%%exo --regex \\d\nHi"))


def test_reuse_can_be_switched_off(kernel):
    cached = []
    for flags in ("", "", "--no-reuse --no-speculate"):
        succeed(kernel, f"%%exo --new --to reply {flags}\nA question that is long enough to be worth keeping")
        cached.append(kernel.value("reply.usage.cached_tokens"))
    assert cached[1] > 0 == cached[2]


def test_tools_show_their_calls_and_results_and_last_until_new(kernel):
    for flags in ("--new --tools add", ""):
        cell = succeed(kernel, f"%%exo {flags}\n#A")
        assert texts(cell) == ['Adding.\n→ add(a=2, b="3")', "← 5", "An answer"]
        assert cell.stdout == "adding\n"
    assert succeed(kernel, "%%exo --new\n#A").stdout == ""


def test_the_end_of_the_rounds_is_told_once(kernel):
    cell = succeed(kernel, "%%exo --new --tools add --max-rounds 0\n#L")
    assert "max_rounds" in texts(cell)[-1]
    assert "stream" not in [message["msg_type"] for message in cell.outputs]


def test_a_schema_fills_parsed(kernel):
    succeed(kernel, "%%exo --new --schema Point --to reply\n#J")
    assert kernel.value("reply.parsed == Point(4, 5)")


def test_a_chat_in_a_variable_is_shared_with_python_and_a_failed_cell_leaves_it_alone(kernel):
    succeed(kernel, "mine = agent.chat('System', [add]); mine.send('Old')")
    succeed(kernel, "%%exo --chat mine --new\n#A")
    assert "no variable 'sub'" in shown_error(
        kernel.run("%%exo --chat mine --new --system No --tools sub\nHi")
    )
    expected = ["System", "#A", "Adding.", "5", "An answer"]
    assert kernel.value("[each['content'] for each in mine.messages]") == expected
    succeed(kernel, "%%exo --chat fresh\nHi")
    assert transcript(succeed(kernel, "fresh")) == "Chat · agent · 1 turn\n\nuser: Hi\nassistant: An answer"


WIDGET = "application/vnd.jupyter.widget-view+json"


def test_the_chat_command_opens_the_conversation_of_the_cells_and_its_copy_follows(kernel):
    succeed(kernel, "%%exo --new\nHi")
    cell = succeed(kernel, 'opened = %exo chat "#T" --max-tokens 9\nopened.send("Why?")\nopened')
    assert WIDGET in outputs(cell)[0]
    assert transcript(cell).split("\n\n")[1:] == [
        "user: Hi\nassistant: An answer",
        "user: #T\nassistant: Seen it.",
        "user: Why?\nassistant: An answer",
    ]
    assert kernel.value("opened.options") == {"max_tokens": 9}
    succeed(kernel, "opened.options.clear()")


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("What is MPI?", "Put quotes around the message"),
        ("--new --temperature -1", "temperature must be"),
        ("--new --tools missing", "there is no variable 'missing'"),
        ("--chat agent", "agent holds a Model.\nExample: %exo chat"),
    ],
)
def test_a_chat_command_that_is_refused_changes_nothing(kernel, line, problem):
    succeed(kernel, "kept = %exo chat --new Why?")
    assert problem in shown_error(kernel.run(f"%exo chat {line}"))
    assert kernel.value("[kept.messages[0]['content'], kept.options]") == ["Why?", {}]
