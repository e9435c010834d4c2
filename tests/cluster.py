"""A real dask.distributed cluster on loopback, and tasks to run on it.

A test module takes the fixtures with `from cluster import cluster, two_gpus  # noqa: F401`. They
all share one cluster, which starts on first use: give `cluster.address` as the scheduler.
"""

import atexit
import os
import pkgutil
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

import pytest

from featstore import FeatstoreError


class Cluster:
    """A scheduler and `size` single-threaded workers, each a process of its own."""

    def __init__(self, size):
        self._folder, self._size, self.workers = Path(tempfile.mkdtemp()), size, []
        self._file = str(self._folder / "scheduler.json")
        self.scheduler = self._start("scheduler", "--port", "0")
        self._top_up()
        while "}" not in (Path(self._file).read_text() if os.path.exists(self._file) else ""):
            assert self.scheduler.poll() is None, self.log()
            time.sleep(0.05)
        with self.client() as client:
            self.address = client.scheduler.address

    def _start(self, role, *options):
        command = [sys.executable, "-m", f"distributed.cli.dask_{role}", *options]
        command += ["--host", "127.0.0.1", "--scheduler-file", self._file, "--no-dashboard"]
        command += ["--dashboard-address", "127.0.0.1:0"]
        settings = {"PYTHONPATH": str(Path(__file__).parent), "OMP_NUM_THREADS": "1"}
        settings["DASK_TEMPORARY_DIRECTORY"] = str(self._folder)
        with open(self._folder / "log", "a") as log:
            return subprocess.Popen(
                command, cwd=self._folder, env=os.environ | settings, stdout=log, stderr=log
            )

    def _top_up(self):
        self.workers = [worker for worker in self.workers if worker.poll() is None]
        for _ in range(self._size - len(self.workers)):
            self.workers.append(self._start("worker", "--nthreads", "1", "--no-nanny"))

    def client(self):
        from distributed import Client

        return Client(scheduler_file=self._file, set_as_default=False, timeout=60)

    def ready(self):
        """Replace any worker that a test has killed."""
        self._top_up()
        with self.client() as client:
            client.wait_for_workers(self._size, 120)
        return self

    def kill_one_after(self, name):
        """The first worker to return from the function of this dotted name gets SIGKILL."""
        token = self._folder / name
        token.touch()
        with self.client() as client:
            client.run(_die_after, name, str(token))

    def killed(self):
        return sum(worker.poll() == -signal.SIGKILL for worker in self.workers)

    def log(self):
        return (self._folder / "log").read_text()

    def close(self):
        for process in [*self.workers, self.scheduler]:
            process.kill()
            process.wait()
        shutil.rmtree(self._folder, ignore_errors=True)


@cache
def _shared():
    atexit.register((started := Cluster(2)).close)
    return started


@pytest.fixture
def cluster():
    return _shared().ready()


@pytest.fixture
def two_gpus(monkeypatch):
    """Work is spread over two local processes, as on two GPUs, though both use the CPU."""
    monkeypatch.setattr("featstore.runtime.cluster.local_gpus", lambda _: ["cpu", "cpu:0"])


def describe(item, worker):
    """Who ran the task, and the identity of what it has loaded."""
    time.sleep(0.05)
    return os.getpid(), worker.device, worker.load(os.urandom, 8), item * 2


def refuse(item, worker):
    raise FeatstoreError(f"No {item}.")


def _die_after(name, token):
    """Runs in each worker. Only the one that takes `token` dies."""
    owner, _, attribute = name.rpartition(".")
    owner = pkgutil.resolve_name(owner)
    real = getattr(owner, attribute)

    def fatal(*arguments, **options):
        result = real(*arguments, **options)
        setattr(owner, attribute, real)
        with suppress(FileNotFoundError):
            os.unlink(token)
            os.kill(os.getpid(), signal.SIGKILL)
        return result

    setattr(owner, attribute, fatal)
