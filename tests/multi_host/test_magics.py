"""The commands about hosts, in a real kernel and on the command line, with the Manager on the lab's desk."""

import pytest

from exo_jupyter.commands.cli import main
from tests.notebook.cells import outputs, plain, shown_error, succeed
from tests.support.jupyter import Server


@pytest.fixture(scope="module")
def manager(lab):
    with lab.manager() as manager:
        yield manager


@pytest.fixture(scope="module")
def kernel(manager, tmp_path_factory):
    with Server(tmp_path_factory.mktemp("host-magics")) as server, server.kernel() as kernel:
        succeed(kernel, f"%env EXO_JUPYTER_SOCKET={manager.socket}\n%load_ext exo_jupyter")
        yield kernel


def shown(kernel, code):
    (output,) = outputs(succeed(kernel, f"{code}\npass"))
    return output["text/plain"]


def test_saved_hosts_are_checked_planned_and_loaded(lab, kernel, tiny_folder):
    succeed(kernel, "%exo hosts add me@studio")
    try:
        listed = shown(
            kernel,
            f'%exo hosts add lab --python {lab.lab.python} --ssh-options "-o Compression=no" --memory 2MB',
        )
        assert "-o Compression=no  2 MB" in listed
        assert "me@studio" in shown(kernel, "findings = %exo doctor --hosts localhost,me@studio")
        assert kernel.value("findings.ok")
        assert "left out" in shown(kernel, f"plan = %exo plan {tiny_folder}")
        assert kernel.value("[host.host for host in plan.hosts]") == ["localhost", "me@studio", "lab"]
        picture = shown(
            kernel, f"%exo load {tiny_folder} --hosts me@studio,attic --ranks 2 --interface 10.77.0.0/24"
        )
        assert "me@studio" in picture
        assert "attic" in picture
        succeed(kernel, "%exo unload")
    finally:
        succeed(kernel, "%exo hosts remove me@studio\n%exo hosts remove lab")


def test_doctor_exits_with_1_if_a_check_fails(lab, manager, capsys):
    assert main(["doctor", "--hosts", "attic"]) == 0
    assert capsys.readouterr().out.startswith("Hosts · ready")
    assert main(["doctor", "--hosts", "nobody@attic"]) == 1
    assert "Fix: " in capsys.readouterr().out


def test_discovery_on_a_silent_network_says_what_to_do_instead(manager, capsys):
    assert main(["hosts", "discover"]) == 0
    assert "exo-jupyter hosts add HOST" in capsys.readouterr().out


def test_a_setup_that_fails_leaves_its_line_and_the_reason(kernel):
    cell = kernel.run("%exo hosts setup nobody@attic")
    assert any("› Setting up nobody@attic" in plain(message) for message in cell.outputs)
    assert "× Setting up nobody@attic" in outputs(cell)[0]["text/plain"]
    assert shown_error(cell).startswith("LoadError: ")


@pytest.mark.exhaustive
def test_a_setup_shows_its_progress_and_then_how_to_use_the_host(lab, kernel):
    loft = lab.add_bare_machine("loft")
    cell = succeed(kernel, "python = %exo hosts setup loft --engines none")
    assert any("█" in plain(message) for message in cell.outputs)
    (result,) = outputs(cell)
    assert result["text/plain"].endswith("`%exo hosts add loft`")
    loft.run(kernel.value("python"), "-c", "import exo_jupyter")
