"""One vector's nearest rows by cosine, in float64's order at float32's speed.

With m near the mean of the unit rows u, the cosine q·u is (q − m)·u + m·u. The second term is
computed once, in float64. FAISS gives the first in float32, where rounding is in proportion to
‖q − m‖, and so is small just when all vectors are nearly parallel. Every row that rounding could
have kept out of the first k is then ranked in float64.
"""

import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import faiss
import numpy as np

from featstore.retrieval.space import Rows, blocks, unit
from featstore.runtime.progress import notice
from featstore.runtime.tasks import cores, map_ahead

_BLOCK_VALUES = 2**21
_EPS = float(np.finfo(np.float32).eps)
_SAFE_LENGTHS = 1e-20, 1e20  # outside these, float32 products may underflow or overflow
_GPU_DEPTH = 2048  # the most neighbours that FAISS finds on a GPU
_gpu_lock = threading.Lock()  # FAISS's GPU resources serve one thread at a time


@dataclass(frozen=True, eq=False)
class Survey:
    """What one pass over a gallery learns. A row with no direction has length 0."""

    mean: np.ndarray
    """(feature,) float64: m."""
    lengths: np.ndarray
    """(row,) float64."""
    offsets: np.ndarray
    """(row,) float64: m·u."""


def _blocks(count: int, width: int) -> Iterator[slice]:
    return blocks(count, max(64, _BLOCK_VALUES // width))


def survey(
    features: Rows, filled: np.ndarray, keep: Callable[[np.ndarray], object] | None = None
) -> Survey:
    """Measure the rows in `filled`, a mask. `keep` gets u − m for every row, block by block."""

    def read(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        vectors = np.array(features[rows], np.float64)
        found = np.sqrt(np.vecdot(vectors, vectors))
        sound = np.isfinite(found) & (found > 0)
        vectors[~sound] = 0
        vectors /= np.where(sound, found, 1)[:, None]
        return vectors, np.where(sound, found, 0)

    rows = np.flatnonzero(filled)
    mean = read(rows[:: max(1, len(rows) // 1024)])[0].mean(axis=0)
    lengths, offsets = np.zeros((2, len(filled)))
    for block in _blocks(len(filled), 4 * len(mean)):
        rows = block.start + np.flatnonzero(filled[block])
        vectors, lengths[rows] = read(rows)
        offsets[rows] = np.vecdot(vectors, mean)
        if keep:
            points = np.zeros((block.stop - block.start, len(mean)), np.float32)
            points[filled[block]] = vectors - mean
            keep(points)
    return Survey(mean, lengths, offsets)


class Gallery:
    """Rows to search. Several threads may search at once.

    `points`, the u − m that `survey` gave, is scanned in place of features that are costly to read.
    """

    def __init__(self, features: Any, found: Survey, points: np.ndarray | None = None) -> None:
        self.features, self.mean, self.usable = features, found.mean, found.lengths > 0
        self._offsets, self._points = found.offsets, points
        self._scales = np.ones(len(self.usable))
        self._extreme = np.empty(0, np.int64)
        if points is None:
            safe = found.lengths.clip(*_SAFE_LENGTHS)
            self._scales = 1 / safe
            self._extreme = np.flatnonzero(self.usable & (safe != found.lengths))

    def nearest(
        self, vector: np.ndarray, k: int, allowed: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The first k of the `allowed` rows, a mask, and their cosines. Ties go by row number."""
        query, allowed = unit(vector), allowed & self.usable
        rows = self._on_gpu(query, k, allowed) if faiss.get_num_gpus() else None
        return self.ranked(query, self._scan(query, k, allowed) if rows is None else rows, k)

    def ranked(self, query: np.ndarray, rows: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
        """The first k of these rows for a unit query, in float64."""
        distances = np.empty(len(rows))
        for block in _blocks(len(rows), 4 * len(query)):
            differences = unit(self.features[rows[block]], rows[block]) - query
            distances[block] = np.vecdot(differences, differences)
        first = np.lexsort((rows, distances))[:k]
        return rows[first], 1 - distances[first] / 2

    def centred(self, rows: np.ndarray) -> np.ndarray:
        """u − m for usable rows: (row, feature) float32."""
        if self._points is not None:
            return self._points[rows]
        return (unit(self.features[rows], rows) - self.mean).astype(np.float32)

    def centred_blocks(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Every usable row's number and u − m, block by block."""
        rows = np.flatnonzero(self.usable)
        return ((rows[b], self.centred(rows[b])) for b in _blocks(len(rows), len(self.mean)))

    def _scan(self, query: np.ndarray, k: int, allowed: np.ndarray) -> np.ndarray:
        """Rows that are sure to include the first k."""
        width, towards = len(query), (query - self.mean).astype(np.float32)
        # The worst case of a float32 product, with rows no longer than 2, in either direction.
        slack = 2 * (width + 4) * (_EPS * np.linalg.norm(query - self.mean) + 2.0**-52)
        matrix = self.features if self._points is None else self._points
        extreme, allowed = self._extreme[allowed[self._extreme]], allowed.copy()
        allowed[extreme] = False

        def leading(rows: np.ndarray, cosines: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            kept = cosines >= np.partition(cosines, -k)[-k] - slack if len(rows) > k else ...
            return rows[kept], cosines[kept]

        def one(block: slice) -> tuple[np.ndarray, np.ndarray]:
            vectors = np.ascontiguousarray(matrix[block], np.float32)
            products = np.empty(len(vectors), np.float32)
            pointers = map(faiss.swig_ptr, (products, towards, vectors))
            faiss.fvec_inner_products_ny(*pointers, width, len(vectors))  # type: ignore
            cosines = products * self._scales[block] + self._offsets[block]
            rows = np.flatnonzero(allowed[block])
            return leading(block.start + rows, cosines[rows])

        parts = [block for block in _blocks(len(allowed), width) if allowed[block].any()]
        workers = min(cores(), len(parts) // 4, 8)
        found = map_ahead(one, parts, workers=workers, ahead=64) if workers > 1 else map(one, parts)
        joined = [np.concatenate(arrays) for arrays in zip(*found, strict=True)]
        return np.concatenate([leading(*joined)[0], extreme]) if parts else extreme

    @cached_property
    def _gpu_index(self) -> Any:
        try:
            index = faiss.GpuIndexFlatL2(_gpu_resources(), len(self.mean))
            for _, points in self.centred_blocks():
                index.add(points)
        except RuntimeError:
            notice("The GPU cannot hold these vectors, so they are searched on the CPU.")
            return None
        return index

    def _on_gpu(self, query: np.ndarray, k: int, allowed: np.ndarray) -> np.ndarray | None:
        """As `_scan`; None if the neighbours that a GPU returns may not include the first k."""
        rows, towards = np.flatnonzero(self.usable), query - self.mean
        with _gpu_lock:
            if not len(rows) or self._gpu_index is None:
                return None
            depth = min(_GPU_DEPTH, len(rows))
            [distances], [found] = self._gpu_index.search(towards[None].astype(np.float32), depth)
        passing = allowed[rows[found]]
        if passing.sum() < k:
            return None
        kth = float(distances[passing][k - 1])
        # A row as near as the kth is at most ‖q − m‖ + √kth from the mean.
        reach = 2 * np.linalg.norm(towards) + abs(kth) ** 0.5
        within = distances <= kth + 2 * (len(query) + 4) * _EPS * reach**2
        return None if within[-1] and depth < len(rows) else rows[found[passing & within]]


@cache
def _gpu_resources() -> Any:
    return faiss.StandardGpuResources()  # type: ignore[attr-defined]
