"""A task's side of `cluster.Workers`: its device, and what its process keeps between tasks."""

import os
import pickle
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from featstore.runtime.errors import FeatstoreError
from featstore.runtime.files import locked
from featstore.runtime.tasks import collector_paused, cores, free_device_memory, limit_cores

R = TypeVar("R")

_MOST_RUNS = 3  # a run that was killed never says that it has ended


class Worker:
    """Where a task is running. `device` suits `choose_device`: None is the best present."""

    def __init__(self, device: str | None) -> None:
        self.device = device
        self._loaded: dict[Callable[..., Any], tuple[tuple[Any, ...], Any]] = {}

    def load(self, loader: Callable[..., R], *arguments: Any) -> R:
        """`loader(*arguments)`, kept until the run ends or `loader` is given unequal arguments.

        Whatever was loaded after it goes too, since it may hold the old result.
        """
        if loader in self._loaded and self._loaded[loader][0] != arguments:
            order = list(self._loaded)
            self.unload(*order[order.index(loader) :])
        if loader not in self._loaded:
            self._loaded[loader] = arguments, loader(*arguments)
        return self._loaded[loader][1]

    def unload(self, *loaders: Callable[..., Any]) -> None:
        """Let go of what these loaders, or all, have made. What has a `close` is closed."""
        for loader in loaders or list(self._loaded):
            getattr(self._loaded.pop(loader, (None, None))[1], "close", lambda: None)()
        free_device_memory()


class Order(NamedTuple):
    """What all tasks of one `Workers` have in common."""

    run: str
    device: str | None


_workers: dict[str, Worker] = {}
_one_task = threading.Lock()  # models hold hooks, and torch's precision settings are global
_claims = ExitStack()


def carry_out(order: Order, task: bytes, threads: int) -> Any:
    """Run a pickled function and item in a worker process, on `threads` cores."""
    with _one_task:
        from threadpoolctl import threadpool_limits

        limit_cores(threads)
        # Dask sets these to 1, and torch reads them when it is imported.
        os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = str(cores())
        if "torch" in sys.modules:
            sys.modules["torch"].set_num_threads(cores())
        if order.run not in _workers:
            if len(_workers) >= _MOST_RUNS:
                _workers.pop(next(iter(_workers))).unload()
            _workers[order.run] = Worker(_own_device(order.device))
        worker = _workers[order.run]
        function, item = pickle.loads(task)
        with ExitStack() as stack:
            stack.enter_context(threadpool_limits(cores(), "blas"))
            if str(worker.device).startswith("cuda:"):
                import torch

                from featstore.runtime.devices import choose_device

                stack.enter_context(torch.cuda.device(choose_device(worker.device)))
            return function(item, worker)


def end_run(run: str) -> None:
    """Free a run's models, once any task in progress is over."""

    def unload() -> None:
        with _one_task:
            if worker := _workers.pop(run, None):
                worker.unload()

    threading.Thread(target=unload, daemon=True).start()


def local_gpus(device: str | None) -> list[str]:
    """The GPUs that `device` leaves open, which CUDA_VISIBLE_DEVICES can narrow."""
    if device not in (None, "auto", "cuda") or sys.platform == "darwin":
        return []
    with collector_paused():
        import torch

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return [f"cuda:{index}" for index in range(count)]


def _own_device(device: str | None) -> str | None:
    if len(gpus := local_gpus(device)) < 2:
        return device
    import torch

    # Two jobs on one machine may each call a different card cuda:0.
    return gpus[_claim(*(str(torch.cuda.get_device_properties(gpu).uuid) for gpu in gpus))]


@cache
def _claim(*cards: str) -> int:
    """Workers that all see a machine's GPUs take one each, for as long as they live."""
    for number, card in enumerate(cards):
        with suppress(FeatstoreError, OSError):
            lock = Path(tempfile.gettempdir(), f"featstore-{os.getuid()}-{card}.lock")
            _claims.enter_context(locked(lock, refusal="taken"))
            return number
    return os.getpid() % len(cards)
