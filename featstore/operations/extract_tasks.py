"""The tasks of an `extract` on several workers, and what they share with a run on none."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from featstore.extraction.decoders import Decoders, Item, decoding_processes
from featstore.extraction.pipeline import Finished, Pipeline, Trial
from featstore.extraction.specs import Spec
from featstore.generators.virtual import open_grid
from featstore.images.container import Container
from featstore.images.folder import FolderContainer
from featstore.images.sources import open_container
from featstore.operations.reuse import model_difference
from featstore.runtime.cluster import Worker
from featstore.runtime.errors import FeatstoreError
from featstore.runtime.tasks import cores, map_ahead
from featstore.store.format import Slot
from featstore.store.pieces import Piece, write_pieces

if TYPE_CHECKING:
    from featstore.extraction.extractor import Wanted

R = TypeVar("R")

NOT_FINITE = "its features are not finite"
_MANY_ROWS = 2048  # only a GPU makes so many between saves, and one thread cannot write as fast


class Outcome(NamedTuple):
    """The rows that now have features, and the reason for each that does not."""

    rows: np.ndarray
    failed: dict[int, str]


def store_planes(
    finished: Finished,
    name: str,
    layers: list[int],
    dtype: str,
    put: Callable[[Slot, np.ndarray, np.ndarray], object],
) -> Outcome:
    """Give `put` each plane's rows and values, less the images whose features do not fit."""
    rows = np.array([item.row for item in finished.items], np.int64)
    planes = {
        Slot(name, token, layer): values
        for token, array in finished.features.items()
        for layer, values in zip(layers, array, strict=True)
    }
    threads = min(cores(), 8) if len(rows) >= _MANY_ROWS else 1

    def each(function: Callable[[Slot], R]) -> list[R]:
        if threads == 1:
            return list(map(function, planes))
        return list(map_ahead(function, planes, workers=threads, ahead=threads))

    fits = each(lambda slot: (np.abs(planes[slot]) <= np.finfo(dtype).max).all(axis=1))
    sound = np.all(fits, axis=0)
    kept = slice(None) if sound.all() else sound
    each(lambda slot: put(slot, rows[kept], planes[slot][kept]))
    failed = {item.row: reason for item, reason in finished.failed.items()}
    failed |= dict.fromkeys(rows[~sound].tolist(), f"{NOT_FINITE} in {dtype}")
    return Outcome(rows[kept], failed)


@dataclass(frozen=True)
class Assignment:
    """All that a worker needs to run the command's model on the command's source."""

    spec: Spec
    info: dict[str, Any]
    location: str
    is_folder: bool
    wanted: "Wanted"

    def pipeline(self, worker: Worker) -> Pipeline:
        from featstore.extraction.extractor import Extractor

        extractor = worker.load(Extractor, self.spec, worker.device)
        if difference := model_difference(self.info, extractor.info):
            raise FeatstoreError(
                f"A worker's copy of {self.spec.text} has other {difference} than this machine's. "
                "Give every machine the same files and the same library versions."
            )
        return Pipeline(worker.load(_open, self.location, self.is_folder, worker.device), extractor)

    def trial(self, items: list[Item], worker: Worker) -> Trial:
        return self.pipeline(worker).trial(items, self.wanted)

    def pace(self, items: list[Item], worker: Worker) -> float:
        return self.pipeline(worker).pace(items, self.wanted)


def _open(location: str, is_folder: bool, device: str | None) -> Container:
    if is_folder:
        return FolderContainer(location)
    return open_grid(location, device=device) or open_container(location)


class Delivery(NamedTuple):
    pieces: list[Piece]
    outcomes: list[Outcome]
    seconds: float


@dataclass(frozen=True)
class WriteChunks:
    """The task that extracts some chunks' rows, and writes them as pieces into `inbox`."""

    assignment: Assignment
    sample: list[Item]
    name: str
    dtype: str
    chunk_rows: dict[str, int]
    inbox: Path
    images_each: int

    def __call__(self, items: list[Item], worker: Worker) -> Delivery:
        if not self.inbox.is_dir():
            raise FeatstoreError(
                f"A worker does not see {self.inbox}. Use a file system that all machines share."
            )
        pipeline, wanted = self.assignment.pipeline(worker), self.assignment.wanted
        processes = decoding_processes(pipeline.extractor.device.type, self.images_each)
        pipeline = replace(pipeline, decoders=worker.load(Decoders, processes))
        if wanted.precision != "float32":  # this device may round otherwise than the one tried
            trial = worker.load(Pipeline.trial, pipeline, self.sample, wanted)
            wanted = replace(wanted, precision=trial.precision)
        pieces: list[Piece] = []
        outcomes: list[Outcome] = []

        def put(slot: Slot, rows: np.ndarray, values: np.ndarray) -> None:
            size = self.chunk_rows[slot.token]
            pieces.extend(write_pieces(self.inbox, slot, size, self.dtype, rows, values))

        def save(finished: Finished) -> None:
            outcomes.append(store_planes(finished, self.name, wanted.layers, self.dtype, put))

        started, size = time.monotonic(), max(self.chunk_rows.values())
        pipeline.run(items, wanted, save, chunk_rows=size, whole_chunks=True)
        return Delivery(pieces, outcomes, time.monotonic() - started)


class Portions:
    """Rows in whole chunks, about as many to a task as take a worker `SECONDS`."""

    SECONDS = 15.0

    def __init__(self, rows: np.ndarray, chunk_rows: int, workers: int) -> None:
        self._rows, self._chunks, self._workers = rows, rows // chunk_rows, workers
        self._size = 1

    def learn(self, count: int, seconds: float) -> None:
        self._size = int(count * self.SECONDS / max(seconds, 1e-3))

    def __iter__(self) -> Iterator[np.ndarray]:
        start = 0
        while left := len(self._rows) - start:
            # Tasks shrink towards the end, so that the workers finish together.
            size = max(1, min(self._size, left // (4 * self._workers)))
            stop = int(self._chunks.searchsorted(self._chunks[start + size - 1], "right"))
            yield self._rows[start:stop]
            start = stop
