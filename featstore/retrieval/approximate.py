"""An approximate FAISS index of a gallery: inverted lists of 8-bit codes, ranked again in float64.

It holds centred unit vectors, for the reason given in `space.py`. How many lists a search visits
is tuned on some of the gallery's rows, and recall is measured on others.
"""

import math
from typing import Any

import faiss
import numpy as np

from featstore.retrieval.nearest import Gallery
from featstore.retrieval.space import unit
from featstore.runtime.progress import progress

RECALL_AT = 10
_QUERIES = 500  # for tuning, and as many again for measuring
_TRAINING_ROWS = 40  # for each list
_SEED = 42


def _depth(k: int) -> int:
    """Candidates fetched for k neighbours, since 8-bit codes misplace close ones."""
    return 2 * k + 44


class Approximate:
    """`visited` is the number of lists that a search reads, FAISS's `nprobe`."""

    def __init__(self, gallery: Gallery, index: Any, visited: int) -> None:
        # Not a search's `params`, which pytorch-metric-learning's import takes out of FAISS.
        self.gallery, self.index, index.nprobe = gallery, index, visited

    @classmethod
    def mapped(cls, gallery: Gallery, data: np.ndarray, visited: int) -> "Approximate":
        """The index whose bytes are `data`, which is read in place and not copied."""
        reader = faiss.ZeroCopyIOReader(faiss.swig_ptr(data), len(data))  # type: ignore
        index: Any = faiss.read_index(reader)
        index.referenced_objects = [data]
        return cls(gallery, index, visited)

    def nearest(
        self, vector: np.ndarray, k: int, allowed: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """As `Gallery.nearest`, from the lists nearest the query. It may give fewer than k."""
        query = unit(vector)
        point = (query - self.gallery.mean).astype(np.float32)
        [rows] = self.index.search(point[None], _depth(k))[1]
        return self.gallery.ranked(query, rows[(rows >= 0) & allowed[rows]], k)


def build(gallery: Gallery, target: float) -> tuple[Any, dict[str, Any]]:
    """An index that visits as few lists as reach `target` Recall@10, and what was measured."""
    rows, width = np.flatnonzero(gallery.usable), len(gallery.mean)
    shuffled = np.random.default_rng(_SEED).permutation(rows)
    lists = max(1, min(math.isqrt(len(rows)), len(rows) // _TRAINING_ROWS))
    index: Any = faiss.index_factory(width, f"IVF{lists},SQ8")
    index.cp.niter, index.cp.min_points_per_centroid = 10, 1
    queries = shuffled[-2 * _QUERIES :]
    with progress("Indexing", len(rows), "rows") as advance:
        index.train(gallery.centred(np.sort(shuffled[: max(4096, _TRAINING_ROWS * lists)])))
        points, depth = gallery.centred(queries), _depth(RECALL_AT)
        exact = faiss.ResultHeap(len(queries), depth)
        for numbers, block in gallery.centred_blocks():
            index.add_with_ids(block, numbers)
            distances, found = faiss.knn(points, block, min(depth, len(block)))
            exact.add_result(distances, numbers[found])
            advance(len(numbers))
        exact.finalize()
    vectors, k = unit(gallery.features[queries], queries), min(RECALL_AT, len(rows) - 1)
    last = [
        gallery.ranked(vector, found[(found >= 0) & (found != row)], k)[1][-1]
        for row, vector, found in zip(queries, vectors, exact.I, strict=True)
    ]

    def recall(visited: int, chosen: range) -> float:
        """The share of the first k that is as near as the exact kth, so that ties all count."""
        trial, allowed, hits = Approximate(gallery, index, visited), gallery.usable.copy(), 0
        for number in chosen:
            allowed[queries[number]] = False
            cosines = trial.nearest(vectors[number], k, allowed)[1]
            allowed[queries[number]] = True
            hits += int((cosines >= last[number] - 1e-15).sum())
        return hits / (k * len(chosen))

    tuning, measuring, visited = range(0, len(queries), 2), range(1, len(queries), 2), 1
    while visited < lists and recall(visited, tuning) < target:
        visited = min(lists, math.ceil(1.5 * visited))
    index.nprobe = visited
    measured = {"n_rows": len(rows), "lists": lists, "visited": visited, "target": target}
    return index, measured | {
        "recall_at_10": recall(visited, measuring),
        "n_queries": len(measuring),
    }


def write(index: Any, sink: Any) -> None:
    """Give the index's bytes to `sink`, a piece at a time."""
    faiss.write_index(index, faiss.PyCallbackIOWriter(sink))  # type: ignore
