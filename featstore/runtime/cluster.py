"""Running tasks here, on every local GPU, or on a dask.distributed cluster.

    def score(layer: int, worker: Worker) -> float:
        return worker.load(open_model, path, worker.device).score(layer)

    with Workers(scheduler, device, reads=[path], writes=[folder]) as workers:
        for layer, result in workers.map(score, layers):
            ...

A task is a module-level function, or a `partial` of one. Its arguments and result are pickled,
so they are small: absolute paths and settings, never features. It may be cut short or run twice,
so whatever it writes goes under a temporary name first. Its notices go to its worker's log.
"""

import pickle
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from functools import cached_property
from itertools import chain, islice
from queue import SimpleQueue
from typing import Any, Protocol, TypeVar

from featstore.runtime.errors import FeatstoreError
from featstore.runtime.files import PathLike
from featstore.runtime.progress import notice
from featstore.runtime.tasks import cores
from featstore.runtime.worker import Order, Worker, carry_out, local_gpus

T = TypeVar("T")
R = TypeVar("R")

__all__ = ["Worker", "Workers"]

_LOOK_SECONDS = 2.0
_DESERTED_SECONDS = 600.0  # long enough for a batch system to replace workers


class _Pool(Protocol):
    def count(self) -> int: ...
    def submit(self, task: bytes) -> Future: ...
    def result(self, future: Future) -> Any: ...
    def close(self) -> None: ...


class Workers(ExitStack):
    """The places where tasks run, until the context ends.

    Args:
        scheduler: The address of a dask.distributed scheduler. Without one, tasks run in this
            process; or in one process for each GPU, if there are several and `device` names no
            single one.
        device: What `--device` said. On a cluster it is meant for the workers.
        reads: Files or folders that every worker of a cluster must see.
        writes: Folders, which need not exist yet, that they must share with this process.
    """

    def __init__(
        self,
        scheduler: str | None = None,
        device: str | None = None,
        *,
        reads: Iterable[PathLike] = (),
        writes: Iterable[PathLike] = (),
    ) -> None:
        super().__init__()
        self.is_remote = scheduler is not None
        self._here, self._order = Worker(device), Order(uuid.uuid4().hex, device)
        self._pool: _Pool | None = None
        self.callback(self._here.unload)
        if scheduler is not None:
            from featstore.runtime.scheduler import DaskPool

            self._pool = DaskPool(scheduler, self._order, reads, writes)
            self.callback(self._pool.close)

    @cached_property
    def _gpus(self) -> list[str]:
        return local_gpus(self._order.device)

    @property
    def count(self) -> int:
        """How many tasks can run at once. Without a scheduler, finding out may import torch."""
        return self._pool.count() if self._pool else max(1, len(self._gpus))

    def call(self, task: Callable[[T, Worker], R], item: T) -> R:
        """Run one task on any worker."""
        [(_, result)] = self.map(task, [item])
        return result

    def map(self, task: Callable[[T, Worker], R], items: Iterable[T]) -> Iterator[tuple[T, R]]:
        """Each item with `task(item, worker)`, as they finish. A task's error is raised here.

        Items are drawn as they are needed, two for each worker; here, one at a time and in order.
        """
        items = iter(items)
        if not self._pool and len(self._gpus) > 1:
            first = list(islice(items, 2))
            items = chain(first, items)
            if len(first) > 1:  # one task is not worth starting processes for
                self._here.unload()
                self._pool = _GpuPool(self._gpus, self._order)
                self.callback(self._pool.close)
        if self._pool:
            return _spread(self._pool, task, items)
        return ((item, task(item, self._here)) for item in items)


def _spread(pool: _Pool, task: Callable[..., R], items: Iterator[T]) -> Iterator[tuple[T, R]]:
    flying: dict[Future, T] = {}
    staffed, warned = time.monotonic(), False
    try:
        while True:
            if count := pool.count():
                staffed, warned = time.monotonic(), False
            elif time.monotonic() - staffed > _DESERTED_SECONDS:
                raise FeatstoreError(
                    "The cluster has lost all its workers. Start some, and run the same command "
                    "again; finished work is kept."
                )
            elif not warned:
                warned = True
                notice(f"No workers are left. Waiting {_DESERTED_SECONDS:.0f} s for new ones.")
            for item in islice(items, max(0, 2 * max(1, count) - len(flying))):
                flying[pool.submit(pickle.dumps((task, item)))] = item
            if not flying:
                return
            for future in wait(flying, _LOOK_SECONDS, FIRST_COMPLETED).done:
                yield flying.pop(future), pool.result(future)
    finally:
        for future in flying:
            future.cancel()


class _GpuPool:
    def __init__(self, devices: list[str], order: Order) -> None:
        from featstore.runtime.processes import Helper

        self._share = max(1, cores() // len(devices))
        self._helpers = [Helper(self._share) for _ in devices]
        self._threads = ThreadPoolExecutor(len(devices))
        self._free: SimpleQueue[tuple[Helper, Order]] = SimpleQueue()
        for helper, device in zip(self._helpers, devices, strict=True):
            self._free.put((helper, order._replace(device=device)))
        notice(f"Using {len(devices)} GPUs.")

    def count(self) -> int:
        return len(self._helpers)

    def submit(self, task: bytes) -> Future:
        return self._threads.submit(self._run, task)

    def _run(self, task: bytes) -> Any:
        helper, order = free = self._free.get()
        try:
            return helper.call(carry_out, order, task, self._share)
        finally:
            self._free.put(free)

    def result(self, future: Future) -> Any:
        return future.result()

    def close(self) -> None:
        for helper in self._helpers:
            helper.close()
        self._threads.shutdown(cancel_futures=True)
