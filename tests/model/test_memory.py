import resource

import pytest

from fulqrum_gpu.model import memory
from fulqrum_gpu.model.memory import HostShare, available_host_bytes

V2 = {"proc/self/cgroup": "0::/job/step\n", "sys/fs/cgroup/job/step/memory.max": "max\n"}
V2_PARENT_LIMIT = V2 | {
    "sys/fs/cgroup/job/memory.max": "5000\n",
    "sys/fs/cgroup/job/memory.current": "3000\n",
    "sys/fs/cgroup/job/memory.stat": "anon 2500\ninactive_file 500\n",
}
V1_LIMIT = {
    "proc/self/cgroup": "5:cpu:/other\n4:memory:/job\n",
    "sys/fs/cgroup/memory/job/memory.limit_in_bytes": "4000\n",
    "sys/fs/cgroup/memory/job/memory.usage_in_bytes": "1000\n",
}


@pytest.mark.parametrize(
    ("files", "expected"), [({}, 10240), (V2, 10240), (V2_PARENT_LIMIT, 2500), (V1_LIMIT, 3000)]
)
def test_the_tightest_limit_counts(tmp_path, files, expected):
    for name, text in (files | {"proc/meminfo": "MemTotal: 99 kB\nMemAvailable: 10 kB\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert available_host_bytes(root=tmp_path) == expected


def test_without_proc_it_is_the_physical_memory(tmp_path):
    assert available_host_bytes(root=tmp_path) >= available_host_bytes() > 0


def limit(monkeypatch, kind, size):
    def limits(asked):
        return size if asked == kind else resource.RLIM_INFINITY, resource.RLIM_INFINITY

    monkeypatch.setattr(resource, "getrlimit", limits)


@pytest.mark.parametrize(
    ("kind", "left"), [(resource.RLIMIT_AS, 1024), (resource.RLIMIT_DATA, 3072)]
)
def test_a_limit_on_the_process_counts_what_is_mapped(tmp_path, monkeypatch, kind, left):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/status").write_text("VmSize: 4 kB\nVmRSS: 1 kB\nVmData: 2 kB\n")
    limit(monkeypatch, kind, 5120)
    assert available_host_bytes(root=tmp_path) == left


def test_ranks_share_a_node_but_only_threads_share_a_limit(monkeypatch):
    monkeypatch.setattr(memory, "_machine_bytes", lambda root: 1 << 50)
    assert HostShare(0.5, node_ranks=4).room() == (1 << 47, "")
    limit(monkeypatch, resource.RLIMIT_AS, 1 << 45)
    assert HostShare(node_ranks=4).room().free == pytest.approx(1 << 45, rel=0.01)
    shared = HostShare(node_ranks=4, process_ranks=4).room()
    assert shared.free == pytest.approx(1 << 43, rel=0.01) and "ulimit -v" in shared.cause


def test_a_refusal_names_the_limit(monkeypatch):
    limit(monkeypatch, resource.RLIMIT_DATA, 1 << 20)
    with pytest.raises(ValueError, match=r"the thing cannot fit .*ulimit -d"):
        memory.require_host_bytes(1000, "the thing")
    with pytest.raises(ValueError, match=r"libraries .*ulimit -d"):
        memory.prepare_for_limits()
