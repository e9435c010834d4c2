"""Tasks run here, in local processes and on a real cluster."""

import os
import socket
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest
from cluster import Cluster, cluster, describe, refuse, two_gpus  # noqa: F401

from featstore import FeatstoreError
from featstore.runtime import scheduler
from featstore.runtime.cluster import Workers
from featstore.runtime.processes import Helper
from featstore.runtime.worker import _claim


def check_spread(workers):
    drawn, found = [], {}
    for item, result in workers.map(describe, (drawn.append(n) or n for n in range(20))):
        assert len(drawn) - len(found) <= 4
        found[item] = result
    assert {item: result[3] for item, result in found.items()} == {n: 2 * n for n in range(20)}
    pids = {pid for pid, *_ in found.values()}
    assert os.getpid() not in pids
    assert len({result[:3] for result in found.values()}) == len(pids)  # each loaded once
    with pytest.raises(FeatstoreError, match=r"^No luck\."):
        workers.call(refuse, "luck")
    return {device for _, device, *_ in found.values()}


def test_by_default_tasks_run_here_without_distributed():
    script = """
import os, sys
from featstore.runtime.cluster import Workers
with Workers(device="cpu") as workers:
    found = list(workers.map(lambda n, worker: (os.getpid(), worker.device), "ab"))
assert found == [(n, (os.getpid(), "cpu")) for n in "ab"]
assert not {"distributed", "torch"} & set(sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_each_local_gpu_gets_a_process(two_gpus):  # noqa: F811
    with Workers() as workers:
        assert workers.call(describe, 1)[0] == os.getpid()
        assert check_spread(workers) == {"cpu", "cpu:0"}
        pid = workers.call(describe, 1)[0]
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


def test_a_helper_that_dies_is_replaced_but_not_for_ever(tmp_path):
    helper = Helper(1)
    array = np.arange(300_000).reshape(3, -1)
    np.testing.assert_array_equal(helper.call(np.negative, array), -array)
    script = "import os; os.path.exists({0!r}) or os.mkdir({0!r}) or os._exit(1)"
    helper.call(exec, script.format(str(tmp_path / "died")), {})
    assert (tmp_path / "died").exists()
    with pytest.raises(FeatstoreError, match=r"died 3 times.*status 7"):
        helper.call(os._exit, 7)


def test_workers_that_see_the_same_gpus_take_one_each(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    with closing(Helper(1)) as first, closing(Helper(1)) as second:
        found = [helper.call(_claim, "GPU-a", "GPU-b") for helper in (first, second, first)]
    assert found == [0, 1, 0]


def test_a_cluster_runs_tasks(cluster, tmp_path):  # noqa: F811
    with Workers(cluster.address, "cpu", reads=[tmp_path], writes=[tmp_path / "a/b"]) as workers:
        assert not list(tmp_path.iterdir())
        assert workers.count == 2
        assert check_spread(workers) == {"cpu"}


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_an_unfit_cluster_is_refused(cluster, monkeypatch, tmp_path):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    # The workers have another current folder, so this one path names two places.
    monkeypatch.setattr(scheduler, "_nearest_folder", lambda folder: folder)
    with pytest.raises(FeatstoreError, match=r"does not see /proc/self/cwd as this machine"):
        Workers(cluster.address, writes=[scheduler.Path("/proc/self/cwd")])
    monkeypatch.setattr(scheduler, "__version__", "0.0.1")
    with pytest.raises(FeatstoreError, match=r"has featstore .* from 0\.0\.1"):
        Workers(cluster.address)


def test_no_scheduler_and_no_workers_are_quick_errors(monkeypatch):
    monkeypatch.setattr(scheduler, "_WORKER_SECONDS", 0.2)
    empty = Cluster(0)
    try:
        with pytest.raises(FeatstoreError, match="has no workers"):
            Workers(empty.address)
    finally:
        empty.close()
    monkeypatch.setattr(scheduler, "_CONNECT_SECONDS", 0.2)
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        for address in (f"127.0.0.1:{unheard.getsockname()[1]}", "", "wrong://127.0.0.1"):
            with pytest.raises(FeatstoreError, match="No Dask scheduler answers"):
                Workers(address)
