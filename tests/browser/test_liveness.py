"""Widgets on a page that is too busy to start them, and under a kernel that ends out of its sight."""

import pytest
from playwright.sync_api import expect

from tests.browser.workbench import Workbench
from tests.support.talker import write_talker

pytestmark = pytest.mark.slow

# anywidget makes a widget's module from such a URL, and waits 2 s for it.
BLOCK = """() => {
    const create = URL.createObjectURL;
    URL.createObjectURL = (blob) => {
        if (blob.size > 20_000) for (const end = Date.now() + 2500; Date.now() < end; );
        return create(blob);
    };
}"""


def test_widgets_start_late_then_outlast_a_deaf_socket_and_notice_a_kernel_that_restarted_unheard(
    lab, tunnel, tmp_path
):
    bench = Workbench(lab, write_talker(tmp_path / "talker"))
    lab.page.evaluate(BLOCK)
    bench.run_cells()
    bench.settle()
    bench.python("chat.send('Hello'); cache.evict([3])")
    assert 3 not in bench.settle()["positions"]
    late = [error for error in lab.errors if "Failed to initialize model" in error]
    assert late  # or the page was not busy enough to show anything
    lab.errors[:] = [error for error in lab.errors if error not in late]

    tunnel.forget_websockets()
    bench.chat.send("Into the void")
    expect(bench.chat.answers).to_have_count(2)
    assert [each["content"] for each in bench.settle()["messages"]][::2] == ["Hello", "Into the void"]

    tunnel.hang()
    bench.kernel.restart()
    bench.chat.shows("disconnected")
    tunnel.cut()
    for view in (bench.chat, bench.inspector):
        expect(view.banner).to_have_text("Its kernel has ended. Run the cell again.")
    expect(bench.chat.button("Undo")).to_be_disabled()
    assert not bench.inspector.can("Fork")
