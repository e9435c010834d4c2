"""Decoding, the model and writing, overlapped, in memory that does not grow with the images."""

import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from itertools import groupby, islice
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from featstore.extraction.decoders import Decoders, Item, Prepared
from featstore.images.container import Container
from featstore.runtime.tasks import batched

if TYPE_CHECKING:
    from featstore.extraction.extractor import Extractor, Wanted

SAVE_SECONDS = 15.0
SAVE_BYTES = 256 * 2**20
SAMPLE = 6  # images on which 16-bit patches are compared with float32


class Finished:
    """Work that is waiting to be saved.

    Features are copied into one block a token. Keeping each batch's own small array instead
    fragments the heap, and memory then grows with the run.
    """

    def __init__(self, widths: dict[str, int], depth: int, size: int) -> None:
        self._blocks = {t: np.empty((depth, size, w), np.float32) for t, w in widths.items()}
        self.started = time.monotonic()
        self.items: list[Item] = []
        self.failed: dict[Item, str] = {}

    def add(self, items: list[Item], features: dict[str, np.ndarray], first: int) -> None:
        """Take the items' features from a batch's, where they begin at `first`."""
        start = len(self.items)
        for token, block in self._blocks.items():
            block[:, start : start + len(items)] = features[token][:, first : first + len(items)]
        self.items += items  # last, so that Ctrl-C cannot leave an item without its features

    @property
    def features(self) -> dict[str, np.ndarray]:
        """Each token's (layer, item, feature)."""
        return {token: block[:, : len(self.items)] for token, block in self._blocks.items()}


class Trial(NamedTuple):
    """The first few items that decode, those before them that do not, and a safe precision."""

    sample: list[Item]
    failures: list[str]
    precision: str


class _Batch(NamedTuple):
    items: list[Item]
    failed: dict[Item, str]
    features: Callable[[], dict[str, np.ndarray]]


@dataclass(frozen=True)
class Pipeline:
    """A model at work on one source, in the command's own process or in a worker's."""

    container: Container
    extractor: "Extractor"
    decoders: Decoders = field(default_factory=Decoders)

    def trial(self, items: Iterable[Item], wanted: "Wanted") -> Trial:
        """Find whether this device can have `wanted.precision` on these images."""
        failures = []

        def decoded(stream: Prepared) -> Iterator:
            for item, image in stream:
                if isinstance(image, str):
                    failures.append(f"{item.path} ({image})")
                else:
                    yield item, image

        with closing(Decoders().prepared(self.container, items, self.extractor)) as stream:
            sample = dict(islice(decoded(stream), SAMPLE))
        precision = wanted.precision
        if precision != "float32":
            images = list(sample.values())
            precision = self.extractor.safe_precision(images, wanted.tokens, wanted.layers)
        return Trial(list(sample), failures, precision)

    def pace(self, items: Iterable[Item], wanted: "Wanted") -> float:
        """The seconds that an image takes, from a few batches."""
        some = list(islice(items, 3 * self.extractor.batch_size))
        self.run(some[:SAMPLE], wanted, lambda _: None)
        started = time.monotonic()
        self.run(some, wanted, lambda _: None)
        return (time.monotonic() - started) / len(some)

    def run(
        self,
        items: Iterable[Item],
        wanted: "Wanted",
        save: Callable[[Finished], None],
        advance: Callable[[int], object] = lambda _: None,
        *,
        chunk_rows: int = 1,
        whole_chunks: bool = False,
    ) -> None:
        """Extract `items`, which are in row order, and call `save` on another thread.

        A save comes at a chunk's end when memory calls for one, and otherwise often enough that a
        kill loses little. With `whole_chunks`, no chunk is ever shared between two saves.
        """
        widths, depth = {t: self.extractor.width(t) for t in wanted.tokens}, len(wanted.layers)
        room = max(1, SAVE_BYTES // (4 * depth * sum(widths.values())))
        step = chunk_rows if whole_chunks else min(chunk_rows, 1 << (room.bit_length() - 1))
        room = max(room, step)
        finished = Finished(widths, depth, room)
        saving: Future[None] | None = None

        def hand_over() -> None:
            nonlocal saving, finished
            if saving:
                saving.result()
            saving, finished = writer.submit(save, finished), Finished(widths, depth, room)

        stream = self.decoders.prepared(self.container, items, self.extractor)
        with ThreadPoolExecutor(1) as writer, closing(stream):
            try:
                for batch in self._batches(stream, wanted):
                    features, first = batch.features(), 0
                    finished.failed |= batch.failed
                    for chunk, group in groupby(batch.items, lambda item: item.row // step):
                        held, part = finished.items, list(group)
                        if len(held) + step > room and held[-1].row // step != chunk:
                            hand_over()
                        finished.add(part, features, first)
                        first += len(part)
                    advance(len(batch.items) + len(batch.failed))
                    if not whole_chunks and time.monotonic() - finished.started > SAVE_SECONDS:
                        hand_over()
            finally:
                if saving:
                    saving.result()
                save(finished)

    def _batches(self, stream: Prepared, wanted: "Wanted") -> Iterator[_Batch]:
        """A device that works by itself is given each batch before the last one is collected."""
        started: list[_Batch] = []
        for batch in batched(stream, self.extractor.batch_size):
            failed = {item: why for item, why in batch if isinstance(why, str)}
            good = {item: image for item, image in batch if not isinstance(image, str)}
            features = self.extractor.start(list(good.values()), wanted) if good else dict
            started.append(_Batch(list(good), failed, features))
            if len(started) > self.extractor.overlaps:
                yield started.pop(0)
        yield from started
