"""Running several experiments a layer at a time, so that each layer is read from disk once."""

import pickle
from collections.abc import Callable, Container, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from featstore.operations.experiment import Advance, Experiment
from featstore.operations.scorer import Scorer
from featstore.operations.side_by_side import groups, train_side_by_side
from featstore.runtime.cluster import Worker, Workers
from featstore.runtime.errors import FeatstoreError
from featstore.runtime.files import digest_json
from featstore.runtime.progress import progress, silent
from featstore.store.format import Slot
from featstore.store.reader import Store

Records = list[dict[str, Any]]


class Job(Protocol):
    """Work at each of several planes. It saves what it computes, and skips what is saved."""

    @property
    def scorer(self) -> Scorer: ...

    @property
    def slots(self) -> list[Slot]: ...

    @property
    def steps(self) -> int:
        """How far one plane advances the progress bar."""

    def must_train(self, saved: set[str]) -> bool:
        """Whether it needs a probe that is not among these files."""

    def records(self, slot: Slot, advance: Advance) -> Records: ...


def sweep(
    store: Store,
    jobs: Sequence[Job],
    plan: Callable[[Store, str | None], Sequence[Job]],
    device: str | None,
    scheduler: str | None,
) -> list[Records]:
    """Each job's records. Other processes take a plane each, and make the same jobs with `plan`."""
    slots = list(dict.fromkeys(slot for job in jobs for slot in job.slots))
    steps = {slot: sum(job.steps for job in jobs if slot in job.slots) for slot in slots}
    saved, found = set(store.saved.names()), {}
    with Workers(scheduler, device, reads=[store.path], writes=[store.saved.folder()]) as workers:
        # Counting GPUs imports torch, which saved probes do not need.
        training = [job for job in jobs if job.must_train(saved)]
        spread = workers.is_remote or (training and workers.count > 1)
        experiments = [] if spread else [job for job in training if isinstance(job, Experiment)]
        for each in experiments:
            each.train_together()
        with progress("Probing", sum(steps.values()), "steps") as advance:
            if spread:
                task = partial(_elsewhere, store.path, _state(store), pickle.dumps(plan))
                for slot, found[slot] in workers.map(task, slots):
                    advance(steps[slot])
            else:
                for group in groups(store, slots):
                    counted = train_side_by_side(experiments, group, advance)
                    found |= {slot: _at(slot, jobs, advance, counted) for slot in group}
    return [[r for slot in job.slots for r in found[slot][n]] for n, job in enumerate(jobs)]


def _at(
    slot: Slot, jobs: Sequence[Job], advance: Advance, counted: Container[object] = ()
) -> list[Records]:
    """Each job's records. The `counted` pairs of job and plane have advanced the bar already."""
    return [
        job.records(slot, silent if (job, slot) in counted else advance)
        if slot in job.slots
        else []
        for job in jobs
    ]


def _elsewhere(path: Path, state: str, plan: bytes, slot: Slot, worker: Worker) -> list[Records]:
    return _at(slot, worker.load(_planned, path, state, plan, worker.device), silent)


def _planned(path: Path, state: str, plan: bytes, device: str | None) -> Sequence[Job]:
    if _state(store := Store(path)) != state:
        raise FeatstoreError(
            f"A worker sees other features, labels or results in {path}. Let `featstore extract` "
            "finish first. For an HDF5 or read-only store, give every worker the same shared "
            "FEATSTORE_CACHE."
        )
    return pickle.loads(plan)(store, device)


def _state(store: Store) -> str:
    versions = [store.manifest.plane(slot).version for slot in store.manifest.slots()]
    return digest_json([store.manifest.rows, versions, str(store.saved.folder())])
