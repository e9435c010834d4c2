"""Vectors prepared so that ranking by cosine loses nothing to rounding.

On unit vectors, Euclidean distance ranks exactly as cosine does, and distances do not change when
the mean is subtracted. Nearly parallel vectors keep their small differences once it is.
"""

from collections.abc import Iterator
from threading import Lock
from typing import Protocol

import numpy as np

from featstore.runtime.errors import FeatstoreError
from featstore.runtime.files import scratch_file

_IN_MEMORY = 512 * 2**20
_FEW = 4  # queries, for which a float64 copy of the gallery is not worth keeping


class Rows(Protocol):
    """Anything that gives (n, feature) for n row numbers: an array, or a memory map."""

    def __getitem__(self, rows: np.ndarray, /) -> np.ndarray: ...


def blocks(count: int, size: int) -> Iterator[slice]:
    return (slice(start, min(start + size, count)) for start in range(0, count, size))


def unit(vectors: np.ndarray, rows: np.ndarray | None = None) -> np.ndarray:
    """Rows of length one, in float64. `rows` numbers them for the error message."""
    vectors = np.array(vectors, np.float64)
    lengths = np.sqrt(np.vecdot(vectors, vectors))[..., None]
    if len(wrong := np.flatnonzero(~np.isfinite(lengths) | (lengths == 0))):
        raise FeatstoreError(
            f"The vector of row {wrong[0] if rows is None else rows[wrong[0]]} is zero or not "
            "finite, so it has no cosine with any other. Leave such rows out."
        )
    vectors /= lengths
    return vectors


class Space:
    """A gallery, and the distance from queries to it: ½‖g‖² − q·g, which orders as ‖q − g‖.

    Without `cosine`, vectors keep their lengths, and the distance is −q·g.
    """

    def __init__(self, features: Rows, gallery: np.ndarray, *, cosine: bool = True) -> None:
        self._features, self._gallery, self._cosine = features, gallery, cosine
        sample = gallery[:: max(1, len(gallery) // 1024)]
        self._mean = self._read(sample).mean(axis=0)
        self._lock, self._exact = Lock(), np.empty((0, 0))
        self.points = self._all_points(np.float32)
        self._radius = float(np.sqrt(2 * self.points[:, -1].max()))

    def _read(self, rows: np.ndarray) -> np.ndarray:
        vectors = self._features[rows]
        return unit(vectors, rows) if self._cosine else np.asarray(vectors, np.float64)

    def exact_points(self, columns: np.ndarray | slice) -> np.ndarray:
        """Some of `points`, in float64."""
        vectors = self._read(self._gallery[columns])
        points = np.empty((len(vectors), len(self._mean) + 1))
        centred = np.subtract(vectors, self._mean, out=points[:, :-1])
        points[:, -1] = np.vecdot(centred, centred) / 2
        return points

    def _all_points(self, dtype: type) -> np.ndarray:
        """The gallery, in memory or, if it is large, in a mapped temporary file."""
        shape = len(self._gallery), len(self._mean) + 1
        if np.dtype(dtype).itemsize * shape[0] * shape[1] <= _IN_MEMORY:
            points: np.ndarray = np.empty(shape, dtype)
        else:
            with scratch_file() as file:
                points = np.asarray(np.memmap(file, dtype, "w+", shape=shape))
        for block, values in self.exact_blocks():
            points[block] = values
        return points

    def exact_blocks(self) -> Iterator[tuple[slice, np.ndarray]]:
        """`points` in float64, a block at a time."""
        for block in blocks(len(self._gallery), 256):
            yield block, self.exact_points(block)

    def as_queries(self, rows: np.ndarray) -> np.ndarray:
        """(n, feature + 1) float64, whose product with `points` is the distance."""
        if not self._cosine:
            return np.column_stack([-self._read(rows), np.zeros(len(rows))])
        return np.column_stack([self._mean - self._read(rows), np.ones(len(rows))])

    def distances(self, queries: np.ndarray, dtype: type) -> np.ndarray:
        """(query, gallery), in float32 or float64."""
        if dtype is np.float32:
            return queries.astype(np.float32) @ self.points.T
        if len(queries) <= _FEW and not len(self._exact):
            return np.hstack([queries @ points.T for _, points in self.exact_blocks()])
        with self._lock:
            if not len(self._exact):
                self._exact = self._all_points(np.float64)
        return queries @ self._exact.T

    def rounding(self, queries: np.ndarray, dtype: type) -> np.ndarray:
        """How far apart two distances in `dtype` can be through rounding alone: (query, 1)."""
        reach = np.linalg.norm(queries[:, :-1], axis=1, keepdims=True) + self._radius
        error = np.finfo(dtype).eps * self._radius + np.finfo(np.float64).eps
        return (8 * reach * error).astype(dtype)

    def limit(self, queries: np.ndarray) -> np.ndarray:
        """A little more than the size of any distance: (query, 1)."""
        lengths = np.linalg.norm(queries[:, :-1], axis=1, keepdims=True)
        return 1.01 * self._radius * (lengths + queries[:, -1:] * self._radius / 2)
