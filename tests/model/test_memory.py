import pytest

from fulqrum_gpu.model.memory import available_host_bytes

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
