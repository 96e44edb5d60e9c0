"""The limits that control groups put on the memory of a process."""

import pytest

from embank_kernels.cpu.control_groups import memory_limits


def limits(tmp_path, groups, mounts, files):
    """`mounts` are each a root, a folder, and the type with its options."""
    (tmp_path / "cgroup").write_text(groups)
    lines = ["22 1 8:1 / / rw - ext4 /dev/sda1 rw"]
    for root, folder, (kind, options) in mounts:
        point = str(tmp_path / folder).replace(" ", r"\040")
        lines.append(f"36 22 0:30 {root} {point} rw shared:9 - {kind} cgroup rw,{options}")
    (tmp_path / "mountinfo").write_text("\n".join(lines) + "\n")
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    return sorted(memory_limits(tmp_path))


V1, V2 = ("cgroup", "cpu,memory"), ("cgroup2", "nsdelegate")


def test_the_limits_of_a_job_and_of_the_groups_above_it_count(tmp_path):
    files = {
        "a b/slurm/memory.max": 9000,
        "a b/slurm/job:7/memory.max": 4000,
        "a b/slurm/job:7/step/memory.max": "max",
        "a b/slurm/other/memory.max": 1,
    }
    assert limits(tmp_path, "0::/slurm/job:7/step\n", [("/", "a b", V2)], files) == [4000, 9000]


def test_the_older_interface_counts_beside_the_newer(tmp_path):
    groups = "5:pids:/elsewhere\n4:cpu,memory:/unit\n0::/\n"
    mounts = [("/", "v1", V1), ("/", "pids", ("cgroup", "pids")), ("/", "v2", V2)]
    files = {"v1/unit/memory.limit_in_bytes": 5000, "pids/unit/memory.limit_in_bytes": 1}
    assert limits(tmp_path, groups, mounts, files) == [5000]


@pytest.mark.parametrize("own", ["/docker/abc", "/", "/../outside"])
def test_a_container_has_the_limit_at_the_top_of_its_mount(tmp_path, own):
    files = {"v1/memory.limit_in_bytes": 3000}
    assert limits(tmp_path, f"4:memory:{own}\n", [("/docker/abc", "v1", V1)], files) == [3000]


def test_a_system_without_control_groups_has_no_limit(tmp_path):
    assert list(memory_limits(tmp_path)) == []
