import math

import pytest

from rsjax.core import memory

V1 = "40 36 0:36 {} /sys/fs/cgroup/memory rw,relatime shared:5 - cgroup cgroup rw,memory"
V2 = "46 36 0:42 / {} rw,relatime - cgroup2 cgroup2 rw"
UNLIMITED = 9223372036854771712


@pytest.mark.parametrize(
    ("groups", "mounts", "files", "expected"),
    [
        ("0::/", V2.format("/sys/fs/cgroup"), {"memory.max": 7}, 7),
        ("0::/", V2.format("/sys/fs/cgroup"), {"memory.max": "max"}, math.inf),
        ("0::/a/b/c", "", {"a/memory.max": 9, "a/b/memory.max": 5, "a/b/c/memory.max": "max", "z/memory.max": 1}, 5),
        ("0::/a", "", {"a/memory.max": 9, "a/memory.high": 8}, 8),
        ("0::/a", V2.format("/sys/fs/cgroup/unified"), {"unified/a/memory.max": 6}, 6),
        (
            "5:cpu:/z\n4:memory:/slurm/job/step\n0::/",
            V1.format("/"),
            {
                "memory/memory.limit_in_bytes": UNLIMITED,
                "memory/slurm/job/memory.limit_in_bytes": 4,
                "memory/z/memory.limit_in_bytes": 1,
            },
            4,
        ),
        ("4:memory:/docker/id", V1.format("/docker/id"), {"memory/memory.limit_in_bytes": 3}, 3),
        ("4:cpu,memory:/docker/id/job", V1.format("/docker/id"), {"memory/job/memory.limit_in_bytes": 2}, 2),
        ("4:memory:/", V1.format("/"), {"memory/memory.stat": "cache 1\nhierarchical_memory_limit 11"}, 11),
        (None, None, {}, math.inf),
    ],
)
def test_the_least_limit_that_applies_to_the_process_is_found(tmp_path, groups, mounts, files, expected):
    tree = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (tree | {"proc/self/cgroup": groups, "proc/self/mountinfo": mounts}).items():
        if text is not None:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
    assert memory._group_limit(tmp_path) == expected


def test_the_budget_is_half_of_the_limit(monkeypatch):
    monkeypatch.setattr(memory, "_group_limit", lambda root: 10**6)
    assert memory.memory_budget() == 500_000
