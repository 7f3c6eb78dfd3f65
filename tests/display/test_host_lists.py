import pytest

from exo_jupyter.display.views.hosts import advertised_view, diagnosis_view, hosts_view, installed_view
from exo_jupyter.protocol.diagnosis import Check
from exo_jupyter.protocol.hosts import Advertised, Host

MARKUP = "<img src=x>"


def test_a_diagnosis_groups_by_host_and_gives_each_fix():
    view = diagnosis_view(
        [
            Check("studio", "ssh", "ok", "3 ms"),
            Check("lab", "ssh", "failed", "refused", "Run `sshd`."),
            Check("studio", "disk", "warning", "1 GB free", "Free some."),
        ]
    )
    assert view.text.splitlines() == [
        "Hosts · not ready · 1 failed · 1 warning · 1 passed",
        "  studio  ✓ ssh   3 ms",
        "          ! disk  1 GB free",
        "                  Fix: Free some.",
        "  lab     × ssh   refused",
        "                  Fix: Run `sshd`.",
    ]
    assert "<code>sshd</code>" in view.html


def test_among_many_checks_only_the_faults_are_unfolded():
    checks = [Check(f"node{number}", "ssh", "ok", "fine") for number in range(64)]
    shown, folded = diagnosis_view([*checks, Check("lab", "MPI", "failed", "broken", "Mend it.")]).html.split(
        "<details"
    )
    assert ("broken" in shown, "fine" in shown, folded.count("fine")) == (True, False, 64)


def test_each_new_machine_comes_with_the_command_that_adds_it():
    machines = [
        Advertised("Lab", "lab.local", ("10.0.0.3",), 2222),
        Advertised("Studio", "studio.local", (), 22),
    ]
    lab, studio = advertised_view(machines, ["me@studio"], "%exo").text.splitlines()[1:3]
    assert lab.endswith("%exo hosts add lab.local --ssh-options '-p 2222'")
    assert studio.endswith("already saved")


@pytest.mark.parametrize(
    "view",
    [
        diagnosis_view([Check(MARKUP, MARKUP, "failed", MARKUP, f"`{MARKUP}` {MARKUP}")]),
        hosts_view([Host("lab", MARKUP, (MARKUP,))], "%exo"),
        advertised_view([Advertised(MARKUP, "lab.local", (MARKUP,), 22)], [], "%exo"),
        installed_view(Host("lab", ssh_options=(MARKUP,)), MARKUP, False, "%exo"),
    ],
)
def test_what_hosts_say_stays_text(view):
    assert "&lt;img src=x&gt;" in view.html
    assert "<img" not in view.html
