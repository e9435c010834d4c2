"""Background work that stays a bounded distance ahead of its consumer."""

import ctypes
import gc
import os
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

_share = sys.maxsize


def cores() -> int:
    """The cores this process may use, which under Slurm is fewer than the machine has."""
    if hasattr(os, "sched_getaffinity"):
        return min(_share, len(os.sched_getaffinity(0)))
    return min(_share, os.cpu_count() or 1)


def limit_cores(share: int) -> None:
    """Keep a worker to its share of a machine that it has with others."""
    global _share
    _share = share


@contextmanager
def collector_paused() -> Iterator[None]:
    """Importing torch makes so many objects that looking for garbage takes a third of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def may_be_cuda(device: str | None) -> bool:
    """False if `device` cannot mean a CUDA GPU. Unlike torch, this takes no time to find out."""
    if device not in (None, "auto"):
        return device != "cpu"
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def free_device_memory() -> None:
    """Give a GPU back what dropped models held."""
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    """Consecutive lists of `size` items; the last may be shorter."""
    iterator = iter(items)
    while batch := list(islice(iterator, size)):
        yield batch


def map_ahead(
    function: Callable[[T], R], items: Iterable[T], *, workers: int, ahead: int
) -> Generator[R, None, None]:
    """`map` on threads, in order, with at most `ahead` results waiting."""
    pool = ThreadPoolExecutor(workers)
    waiting: deque[Future[R]] = deque()
    try:
        for item in items:
            waiting.append(pool.submit(function, item))
            if len(waiting) > ahead:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
