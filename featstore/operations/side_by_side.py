"""Training several experiments' probes at once on a CPU, each run with its share of the cores.

A training step is many small operations, which spread over cores far worse than whole runs do.
"""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from itertools import product
from threading import Event, Lock

from featstore.operations.experiment import Advance, Experiment
from featstore.runtime.tasks import collector_paused
from featstore.store.format import Slot
from featstore.store.reader import Store

_MOST_RUNS = 8  # more would wait for Python's interpreter lock
_MOST_BYTES = 2**31  # of planes in use together, which must stay in the page cache

Run = tuple[Experiment, Slot]


def groups(store: Store, slots: Sequence[Slot]) -> Iterator[list[Slot]]:
    """Consecutive planes that are small enough to be read together. A large one is alone."""
    group: list[Slot] = []
    size = 0
    for slot in slots:
        own = 4 * len(store) * store.manifest.token(slot).width
        if group and size + own > _MOST_BYTES:
            yield group
            group, size = [], 0
        group, size = [*group, slot], size + own
    yield group


def train_side_by_side(
    experiments: Sequence[Experiment], slots: Sequence[Slot], advance: Advance
) -> set[Run]:
    """Train and save the probes missing at `slots`, and give the runs that this took."""
    experiments = [each for each in experiments if each.trains_plainly]
    if not experiments:
        return set()
    with collector_paused():
        import torch

        from featstore.runtime.devices import choose_device

    scorer, cores = experiments[0].scorer, torch.get_num_threads()
    if choose_device(scorer.device).type != "cpu":
        return set()
    taken, runs = set(scorer.store.saved.names()), {}
    for slot, each in product(slots, experiments):
        if slot in each.slots and (dims := each.lacking(slot, taken)):
            runs[each, slot] = dims
            taken |= set(each.files(slot).values())
    order = list(runs.items())
    most = cores // math.ceil(cores / _MOST_RUNS)
    whole = len(order) - len(order) % most
    try:
        for wave in filter(None, [order[:whole], order[whole:]]):
            threads = min(most, len(wave))
            torch.set_num_threads(cores // threads)  # threads started from here on take this
            _train(dict(wave), threads, advance)
    finally:
        torch.set_num_threads(cores)
    return set(runs)


def _train(runs: dict[Run, tuple[int, ...]], threads: int, advance: Advance) -> None:
    """Only the arithmetic leaves this thread: a scorer and its store are not for sharing."""
    stopping, counting = Event(), Lock()

    def step(count: int) -> None:
        if stopping.is_set():
            raise CancelledError
        with counting:
            advance(count)

    pool = ThreadPoolExecutor(threads)
    try:
        started = {
            pool.submit(each.trainer([slot], dims), step): (each, slot, dims)
            for (each, slot), dims in runs.items()
        }
        for future in as_completed(started):
            each, slot, dims = started.pop(future)
            each.save(slot, dims, future.result()[0])
    finally:
        stopping.set()
        pool.shutdown(cancel_futures=True)
