import resource
import sys
from types import SimpleNamespace

import psutil
import pytest
import torch

from quantplan.model import memory
from quantplan.stream.spill import HOST, Spill

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the limits are Linux's")
GIB = 2**30
V2 = {"memory.max": 16 * GIB, "memory.stat": f"anon {GIB}\nfile {14 * GIB}\nshmem {GIB}"}
V1 = {
    "memory.limit_in_bytes": 16 * GIB,
    "memory.stat": f"rss 5\ntotal_rss {GIB}\ntotal_cache {14 * GIB}\ntotal_shmem {GIB}",
}


@pytest.fixture
def large_host(tmp_path, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=1000 * GIB))
    monkeypatch.setattr(memory, "MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "CGROUPS", tmp_path)


@pytest.mark.parametrize(
    ("membership", "groups", "free"),
    [
        ("0::/", {"": V2}, 14),
        ("0::/job/step", {"job": V2, "job/step": {"memory.max": "max"}}, 14),
        ("0::/mine", {"other": V2, "mine": {"memory.max": "max"}}, 1000),
        # Docker on cgroup v1 names the host's group, but mounts it as the root.
        ("5:cpu,cpuacct:/docker/1\n4:memory:/docker/1\n0::/", {"memory": V1}, 14),
    ],
)
def test_a_container_s_limit_counts_but_not_its_file_cache(
    tmp_path, large_host, membership, groups, free
):
    memory.MEMBERSHIP.write_text(f"{membership}\n")
    for group, files in groups.items():
        (tmp_path / group).mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            (tmp_path / group / name).write_text(f"{content}\n")
    assert memory.free_memory(HOST) == free * GIB


@pytest.mark.parametrize(
    ("kind", "field"), [(resource.RLIMIT_DATA, "data"), (resource.RLIMIT_AS, "vms")]
)
def test_a_ulimit_counts(large_host, kind, field):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (getattr(psutil.Process().memory_info(), field) + GIB, before[1]))
    try:
        assert memory.free_memory(HOST) == pytest.approx(GIB, rel=0.1)
    finally:
        resource.setrlimit(kind, before)


def test_ranks_share_the_host(large_host, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    assert memory.free_memory(HOST) == 125 * GIB


def test_buffers_beyond_the_budget_lie_in_files_until_room_is_freed(tmp_path):
    spill = Spill(HOST, 150_000, tmp_path)

    def in_file():
        buffer = spill.zeros((250, 100), torch.float32)
        assert buffer.shape == (250, 100) and not buffer.any()
        return buffer.untyped_storage().filename is not None

    view = spill.zeros((100_000,), torch.uint8)[:1]
    assert in_file()
    del view
    assert not in_file()
