"""Both versions of cgroups, as files. A real cap is in tests/e2e/test_memory.py."""

import pytest

from raytrain.utils import memory

V2 = {
    "proc/self/cgroup": "0::/lab/service\n",
    "cg/lab/memory.max": "3000\n",
    "cg/lab/memory.current": "2500\n",
    "cg/lab/memory.stat": "anon 1800\nactive_file 300\ninactive_file 400\n",
    "cg/lab/service/memory.max": "max\n",
    "cg/lab/service/memory.events": "oom 3\noom_kill 2\n",
}
V1_IN_A_CONTAINER = {
    "proc/self/cgroup": "4:memory:/docker/abc\n0::/\n",
    "cg/memory/memory.limit_in_bytes": "3000\n",
    "cg/memory/memory.usage_in_bytes": "2500\n",
    "cg/memory/memory.stat": "active_file 1\ntotal_active_file 300\ntotal_inactive_file 400\n",
    "cg/memory/memory.oom_control": "oom_kill_disable 0\nunder_oom 0\noom_kill 2\n",
}


@pytest.mark.parametrize("files", [V2, V1_IN_A_CONTAINER], ids=["v2", "v1"])
def test_the_tightest_limit_counts_and_file_pages_are_available(tmp_path, monkeypatch, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(memory, "PROC", tmp_path / "proc")
    monkeypatch.setattr(memory, "CGROUPS", tmp_path / "cg")
    assert memory.host_memory() == (3000, 1200)
    assert memory.oom_kills() == 2
