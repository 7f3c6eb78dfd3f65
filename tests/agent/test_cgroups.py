"""The limits of control groups, laid out as the kernel shows them."""

import pytest

from exo_jupyter.agent.host_report import memory_left


def version_2(limit, used):
    return {"memory.max": limit or "max", "memory.stat": f"anon {used - 10}\nfile 500\nshmem 10\n"}


def version_1(limit, used):
    stat = f"rss 0\ntotal_cache 500\ntotal_rss {used - 10}\ntotal_shmem 10\n"
    return {"memory.limit_in_bytes": limit or 9223372036854771712, "memory.stat": stat}


@pytest.mark.parametrize(
    ("line", "top", "files"), [("0:", ".", version_2), ("4:memory", "memory", version_1)]
)
@pytest.mark.parametrize(
    ("own", "groups"),
    [
        ("/job/step/task", {"job": (1000, 300), "job/step": (1000, 50), "job/step/task": (None, 50)}),
        ("/", {".": (1000, 300)}),
        ("/docker/abc", {".": (1000, 300)}),
    ],
    ids=["Slurm job", "container", "container that sees its host's path"],
)
def test_the_tightest_limit_above_the_process_counts(tmp_path, line, top, files, own, groups):
    for group, figures in groups.items():
        (tmp_path / top / group).mkdir(parents=True, exist_ok=True)
        for name, text in files(*figures).items():
            (tmp_path / top / group / name).write_text(str(text))
    (tmp_path / "cgroup").write_text(f"7:pids:/other\n{line}:{own}\n")
    assert memory_left(tmp_path, tmp_path / "cgroup") == 700


def test_a_system_without_control_groups_has_no_limit(tmp_path):
    assert memory_left(tmp_path, tmp_path / "cgroup") is None
