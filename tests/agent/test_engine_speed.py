import platform

from exo_jupyter.agent.engine_speed import speed
from exo_jupyter.protocol.messages.agent import MeasureSpeed


def test_a_fresh_measurement_outdates_this_machines_others(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    folder = tmp_path / "exo-jupyter" / "speeds"
    folder.mkdir(parents=True)
    ours, theirs = (
        folder / f"{node}-mlx-2-{MeasureSpeed('mlx', 2).bits}" for node in (platform.node(), "lab")
    )
    for record in (ours, theirs):
        record.write_text("7.0")
    assert speed(MeasureSpeed("mlx", 2)).bytes_per_second == 7
    assert speed(MeasureSpeed("mlx", 1, fresh=True)).bytes_per_second > 1e6
    assert (ours.exists(), theirs.exists()) == (False, True)
