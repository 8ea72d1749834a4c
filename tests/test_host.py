import os

import psutil
import pytest

from keras_dsops import host

LIMITED = {
    "a container": ("0::/", {"cpu.max": "550000 100000", "memory.max": "6000"}),
    "a job below its limit": (
        "0::/job/step",
        {"job/cpu.max": "600000 100000", "job/step/cpu.max": "max 100000", "job/memory.max": "6000"},
    ),
    "version 1, in a container": (
        "4:memory:/docker/1\n3:cpu,cpuacct:/docker/1\n1:name=systemd:/a:b",
        {"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "50000", "memory/memory.limit_in_bytes": "6000"},
    ),
}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """The launcher may use 64 cores, and this process `own`."""

    def set_up(memberships, settings, own=64, **environment):
        for name, text in {"memberships": memberships, **settings}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")
        monkeypatch.setattr(host, "_CGROUPS", tmp_path)
        monkeypatch.setattr(host, "_MEMBERSHIPS", tmp_path / "memberships")
        monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(64 if process else own), raising=False)
        for name in host._RANKS_ON_HOST:
            monkeypatch.setenv(name, environment.get(name, ""))
        host._cpu_quota.cache_clear()

    yield set_up
    host._cpu_quota.cache_clear()


@pytest.mark.parametrize("case", LIMITED)
def test_the_limits_of_a_cgroup_are_shared_among_its_ranks(machine, case):
    machine(*LIMITED[case])
    assert (host.own_cores(), host.own_memory()) == (6, 6000)
    machine(*LIMITED[case], LOCAL_WORLD_SIZE="4")
    assert (host.own_cores(), host.own_memory()) == (2, 1500)


@pytest.mark.parametrize(
    ("environment", "cores", "ranks"),
    [
        ({}, 64, 1),
        ({"own": 5}, 5, 1),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "8"}, 8, 8),
        ({"SLURM_STEP_TASKS_PER_NODE": "4(x3),2", "own": 16}, 16, 4),
        ({"SLURM_STEP_TASKS_PER_NODE": "1(x2)", "LOCAL_WORLD_SIZE": "100"}, 1, 100),
        ({"LOCAL_WORLD_SIZE": "0"}, 64, 1),
    ],
)
def test_ranks_divide_the_machine_once(machine, environment, cores, ranks):
    machine("0::/", {"cpu.max": "max 100000", "memory.max": "max"}, **environment)
    assert (host.own_cores(), host.own_memory()) == (cores, psutil.virtual_memory().total // ranks)
