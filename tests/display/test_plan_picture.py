import pytest

from exo_jupyter.display.views.plan import plan_view
from exo_jupyter.protocol.plans import PlanInfo, PlannedHostInfo, PlannedRankInfo

GB = 10**9
MARKUP = '"><img src=x>\x1b[2J'


def plan(usable, *, left_out=(), problem=""):
    """Each host has a rank with 2 layers, 4 GB of weights, 2 of cache and 2 of the rest."""
    ranks = tuple(
        PlannedRankInfo(
            rank=rank,
            host=host,
            start=2 * rank,
            stop=2 * rank + 2,
            engine="mlx",
            threads=1,
            gpu="Metal" if host == "studio" else "",
            weight_bytes=4 * GB,
            cache_bytes=2 * GB,
            memory=8 * GB,
        )
        for rank, host in enumerate(usable)
    )
    hosts = [
        PlannedHostInfo(host=host, total_memory=64 * GB, usable_memory=int(size * GB), planned_memory=8 * GB)
        for host, size in usable.items()
    ]
    hosts += [
        PlannedHostInfo(host=host, total_memory=0, usable_memory=0, planned_memory=0, left_out=reason)
        for host, reason in left_out
    ]
    return PlanInfo(
        model_type="llama",
        n_layers=2 * len(ranks),
        ranks=ranks,
        hosts=tuple(hosts),
        context=4096,
        tokens_per_second=12.3,
        problem=problem,
        engine_note="",
        source="",
        revision="0123456789",
    )


def test_the_picture_has_layers_memory_speed_and_the_hosts_left_out():
    view = plan_view("small", plan({"studio": 16, "lab": 8}, left_out=[("attic", "it is slow")]))
    assert view.text.splitlines() == [
        "small · fits · llama · 4 layers · encrypted transport · context 4,096 · "
        "about 12 tokens/s · revision 01234567",
        "  Rank  Layers                    Host    Engine          Host's memory",
        "  0     0–1     ████████░░░░░░░░  studio  mlx · Metal     ████▓▓▒▒░░░░░░░░  8.0 GB of 16.0 GB",
        "  1     2–3     ░░░░░░░░████████  lab     mlx · 1 thread  ████████▓▓▓▓▒▒▒▒  8.0 GB of 8.0 GB",
        "  █ 8.0 GB weights  ▓ 4.0 GB cache  ▒ 4.0 GB working space  ░ 8.0 GB free",
        "  attic is left out: it is slow.",
    ]
    assert "<details" not in view.html


@pytest.mark.parametrize(
    ("usable", "bar"), [(5, "████████▓▓!!!!!!"), (7.99, "████████▓▓▓▓▒▒▒!"), (0, "!!!!!!!!!!!!!!!!")]
)
def test_a_shortfall_shows_however_small_and_no_speed_is_promised(usable, bar):
    view = plan_view("small", plan({"lab": usable}, problem="It is short. Use 4 bits."))
    assert view.text.startswith("small · does not fit")
    assert bar in view.text
    assert "It is short. Use 4 bits." in view.html
    assert "tokens/s" not in view.text


def test_many_hosts_get_an_overview_and_the_rest_is_folded():
    absent = [(f"gone{number}", f"ssh to gone{number} failed") for number in range(8)]
    view = plan_view("large", plan({f"node{number}": 10 for number in range(56)}, left_out=absent))
    overview, ranks, left_out = view.html.split("<details")
    assert "on 56 hosts: 448.0 GB of 560.0 GB" in overview
    assert "<tr" not in overview
    assert ranks.count("<tr") == 57
    assert "8 hosts left out" in left_out


@pytest.mark.parametrize("count", [1, 20])
def test_names_stay_text(count):
    hosts = {f"{MARKUP}{number}": 9 for number in range(count)}
    view = plan_view(MARKUP, plan(hosts, left_out=[(MARKUP, f"`{MARKUP}`")], problem=MARKUP))
    assert "<img" not in view.html
    assert 'title="">' not in view.html.replace("&gt;", ">")
    assert "\x1b" not in view.text + view.html
