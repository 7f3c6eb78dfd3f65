import pytest

from exo_jupyter.display.views.model import log_view, model_view, models_view
from exo_jupyter.protocol.plans import PlannedHostInfo
from exo_jupyter.protocol.status import LogLine, ModelInfo, ProgressLine, RankInfo

MARKUP = "<img src=x>\x1b[2J\x9b$\\href{x}{y}$"


def rank(number, start, stop, host="studio", **facts):
    return RankInfo(rank=number, host=host, pid=1, start=start, stop=stop, engine="cpu", threads=1, **facts)


def info(**changes):
    facts = {"name": "small", "id": "", "source": "", "revision": None, "status": "ready", "error": None}
    facts |= {"model_type": "llama", "n_layers": 8, "vocab_size": 9, "context": 8192, "dtype": "auto"}
    facts |= {"has_chat_template": True, "engine_note": "", "ranks": (), "stages": (), "requests": 0}
    return ModelInfo(**facts | changes)


def test_the_picture_shows_which_rank_holds_which_layers():
    ranks = (
        rank(0, 0, 2, weight_bytes=90_000_000, memory=250_000_000),
        rank(1, 2, 8, "lab", weight_bytes=1_200_000_000, stalled_seconds=42),
    )
    view = model_view(info(ranks=ranks, engine_note="It is quantised."), timed=False)
    assert view.text.splitlines() == [
        "small · ready · llama · 8 layers · context 8,192",
        "  Rank  Layers                    Host    Engine  Weights  Memory",
        "  0     0–1     ████░░░░░░░░░░░░  studio  cpu     90 MB    250 MB",
        "  1     2–7     ░░░░████████████  lab     cpu     1.2 GB   –",
        "  Rank 1 on lab is stalled: 42 s in one step.",
        "  It is quantised.",
    ]
    for words in ("2–7", "studio", "1.2 GB", "stalled: 42 s", "It is quantised."):
        assert words in view.html


def test_status_shows_where_the_time_goes_and_what_has_happened():
    ranks = (
        rank(0, 0, 2, compute_seconds=1.25, wait_seconds=720),
        rank(1, 2, 8, "lab", compute_seconds=719, wait_seconds=2),
    )
    unused = tuple(
        PlannedHostInfo(host=host, total_memory=0, usable_memory=0, planned_memory=0, left_out="it was lost")
        for host in ("attic", "shed")
    )
    history = {"restarts": 1, "last_loss": "Rank 2 on attic was killed.\nIts last words", "left_out": unused}
    lines = model_view(info(ranks=ranks, slowest_rank=1, revision="0123456789", **history)).text.splitlines()
    assert lines[0].endswith("revision 01234567 · 1 restart")
    assert [line.split()[-4:] for line in lines[2:4]] == [
        ["1.2", "s", "12", "min"],
        ["12", "min", "2.0", "s"],
    ]
    assert lines[4:] == [
        "  Rank 1 on lab is the slowest. --split can give it fewer layers.",
        "  Last loss: Rank 2 on attic was killed.",
        "  attic and shed are left out, each because it was lost.",
    ]


def test_a_restart_shows_its_stages_as_running_and_its_cause():
    stages = (
        ProgressLine("hosts", "2 of 3 can be used", finished=True),
        ProgressLine("rank 0", "reading weights"),
    )
    view = model_view(info(status="restarting", stages=stages, restarts=2, last_loss="Rank 1 froze."))
    assert view.text.splitlines() == [
        "small · restarting · 2 restarts",
        "  ✓ hosts   2 of 3 can be used",
        "  › rank 0  reading weights",
        "  Last loss: Rank 1 froze.",
    ]


def test_a_download_shows_its_bytes():
    view = model_view(
        info(status="loading", stages=(ProgressLine("download", "a.safetensors", 10**9, 4 * 10**9),))
    )
    assert "█████░░░░░░░░░░░░░░░ 1.0 GB of 4.0 GB · a.safetensors" in view.text
    assert "width:25%" in view.html


def test_no_models_says_how_to_load_one():
    assert "%exo load" in models_view([]).text


@pytest.mark.parametrize(
    "view",
    [
        model_view(info(name=MARKUP)),
        model_view(info(model_type=MARKUP)),
        model_view(info(engine_note=MARKUP)),
        model_view(info(last_loss=MARKUP)),
        model_view(
            info(
                left_out=(
                    PlannedHostInfo(
                        host=MARKUP, total_memory=0, usable_memory=0, planned_memory=0, left_out=MARKUP
                    ),
                )
            )
        ),
        model_view(info(ranks=(rank(0, 0, 8, MARKUP, stalled_seconds=9),))),
        model_view(info(status="failed", error=MARKUP)),
        model_view(
            info(
                status="loading",
                stages=(ProgressLine("download", MARKUP, 1, 2), ProgressLine("plan", MARKUP)),
            )
        ),
        log_view([LogLine(0, 1, MARKUP)]),
    ],
)
def test_names_paths_and_logs_stay_text(view):
    assert "&lt;img src=x&gt;" in view.html
    assert "<img" not in view.html
    assert "$\\href" not in view.html.partition("<pre")[0]
    assert r"<img src=x>\x1b[2J\x9b" in view.text
    assert "\x1b" not in view.text
