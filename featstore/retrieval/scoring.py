"""Exact retrieval scores for each query, in blocks of bounded size.

Queries are ranked in float32. The few whose scores rounding could have moved are ranked again in
float64, where anything still within rounding is a true tie.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from threadpoolctl import ThreadpoolController

from featstore.retrieval.ranks import Metrics, chance_levels, score_ranks
from featstore.retrieval.space import Rows, Space, blocks
from featstore.runtime.progress import progress
from featstore.runtime.tasks import cores, map_ahead

_BLOCK_VALUES = 4_000_000  # distances held by each thread
_FAISS_DEPTH = 1024  # beyond so many neighbours, sorting everything is faster than a heap
_SPARE = 8  # neighbours fetched beyond the last cutoff, to see whether a tie crosses it
_WORTH_A_GPU = 10**8  # pairs; the CPU ranks fewer in less time than importing torch takes
_libraries = cache(ThreadpoolController)


@dataclass(frozen=True, eq=False)
class Task:
    """Which rows look for which. Labels are integer codes for every row; −1 is missing."""

    classes: np.ndarray
    queries: np.ndarray
    gallery: np.ndarray
    exclude_same: Sequence[np.ndarray] = ()
    cosine: bool = True
    """If false, rank by inner product."""


class Ranker:
    """A gallery, and blocks of queries scored against it on the CPU."""

    def __init__(self, features: Rows, task: Task, metrics: Metrics) -> None:
        self.task, self.metrics = task, metrics
        # Sorted by class, a query's relevant rows are one slice of the gallery.
        self.gallery = task.gallery[np.argsort(task.classes[task.gallery], kind="stable")]
        self.classes = task.classes[self.gallery]
        self.column = np.full(len(task.classes), -1)
        self.column[self.gallery] = np.arange(len(self.gallery))
        self.excluded = [codes[self.gallery] for codes in task.exclude_same]
        self.space = Space(features, self.gallery, cosine=task.cosine)

    def barred(self, rows: np.ndarray, columns: np.ndarray | slice) -> np.ndarray:
        """Which gallery columns each query may not retrieve because of `exclude_same`."""
        barred = np.zeros((len(rows), 1), bool)
        for codes, theirs in zip(self.task.exclude_same, self.excluded, strict=True):
            barred = barred | (
                np.where(codes[rows] < 0, -2, codes[rows])[:, None] == theirs[columns]
            )
        return barred

    def relevant_columns(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where each query's class starts and stops in the gallery."""
        classes = self.task.classes[rows]
        return self.classes.searchsorted(classes), self.classes.searchsorted(classes, "right")

    def full(self, rows: np.ndarray, counts: np.ndarray, dtype: type) -> tuple[dict, np.ndarray]:
        """Rank the whole gallery. Only values are sorted, which is far faster than indices."""
        queries = self.space.as_queries(rows)
        distances = self.space.distances(queries, dtype)
        own = self.column[rows]
        distances[own >= 0, own[own >= 0]] = np.inf
        if self.excluded:
            distances[self.barred(rows, slice(None))] = np.inf
        starts, stops = self.relevant_columns(rows)
        relevant = np.full((len(rows), (stops - starts).max()), np.inf, dtype)
        for query, (start, stop) in enumerate(zip(starts.tolist(), stops.tolist(), strict=True)):
            relevant[query, : stop - start] = distances[query, start:stop]
        distances.sort()
        relevant.sort()
        tolerance = self.space.rounding(queries, dtype)
        return score_ranks(distances, relevant, counts, tolerance, self.metrics)

    def nearest(self, rows: np.ndarray, counts: np.ndarray, barred: int) -> tuple[dict, np.ndarray]:
        """Rank only the first k, with FAISS. `barred` bounds the rows that a query must skip."""
        import faiss

        cutoffs = np.maximum(self.metrics.cutoffs[-1], counts)
        k = min(len(self.gallery), int(cutoffs.max()) + barred + _SPARE)
        queries = self.space.as_queries(rows)
        closeness, columns = faiss.knn(
            -queries.astype(np.float32), self.space.points, k, faiss.METRIC_INNER_PRODUCT
        )
        skipped = (columns == self.column[rows][:, None]) | self.barred(rows, columns)
        distances = np.where(skipped, np.inf, -closeness)
        same = self.classes[columns] == self.task.classes[rows][:, None]
        relevant = np.sort(np.where(same, distances, np.inf))
        distances.sort()
        tolerance = self.space.rounding(queries, np.float32)
        scores, doubtful = score_ranks(distances, relevant, counts, tolerance, self.metrics)
        if k < len(self.gallery):
            last = distances[np.arange(len(rows)), cutoffs - 1]
            doubtful |= -closeness[:, -1] - last <= 2 * tolerance[:, 0]
        return scores, doubtful


def count_matches(task: Task) -> tuple[np.ndarray, np.ndarray]:
    """For each query, how many gallery rows are relevant, and how many it may retrieve."""

    def sharing(labels: list[np.ndarray]) -> np.ndarray:
        key = np.zeros(len(task.classes), np.int64)
        for codes in labels:
            combined = np.unique(key * (codes.max() + 2) + codes, return_inverse=True)[1]
            key = np.where((key < 0) | (codes < 0), -1, combined)
        found = np.bincount(key[task.gallery] + 1, minlength=key.max() + 2)[key[task.queries] + 1]
        itself = np.isin(task.queries, task.gallery)
        return np.where(key[task.queries] < 0, 0, found - itself)

    def allowed(labels: list[np.ndarray], excluded: Sequence[np.ndarray]) -> np.ndarray:
        if not excluded:
            return sharing(labels)
        return allowed(labels, excluded[1:]) - allowed([*labels, excluded[0]], excluded[1:])

    return allowed([task.classes], task.exclude_same), allowed([], task.exclude_same)


def score_queries(
    features: Rows, task: Task, metrics: Metrics, *, device: str | None = "cpu"
) -> dict[str, np.ndarray]:
    """Each metric, and chance, as (query,). A query with no relevant row has NaN.

    A large task is ranked on `device` if that is a CUDA GPU; None is the best present.
    """
    n_relevant, n_gallery = count_matches(task)
    # Queries with equally many relevant rows share a block, so that little of it is padding.
    scored = np.argsort(n_relevant, kind="stable")[np.count_nonzero(n_relevant == 0) :]
    out: dict[str, np.ndarray] = {}
    if not len(scored):
        return out

    def keep(queries: np.ndarray, scores: dict[str, np.ndarray]) -> None:
        for name, values in scores.items():
            if name not in out:
                out[name] = np.full(len(task.queries), np.nan)
            out[name][queries] = values

    ranker, n_barred = Ranker(features, task, metrics), len(task.gallery) - int(n_gallery.min())

    def rank(scored: np.ndarray, dtype: type, advance: Callable[[int], object]) -> np.ndarray:
        """Score these queries, and return those that need float64."""
        depth = int(n_relevant.max()) + n_barred + metrics.cutoffs[-1]
        by_faiss = dtype is np.float32 and not metrics.full_map and depth <= _FAISS_DEPTH
        # FAISS has its own threads. Otherwise each core takes a block, and sorts it too.
        workers = 1 if by_faiss else min(cores(), 32)
        size = _BLOCK_VALUES // (24 * depth + (0 if by_faiss else len(task.gallery)))

        def one(block: slice) -> tuple[np.ndarray, dict[str, np.ndarray], np.ndarray]:
            rows, counts = task.queries[scored[block]], n_relevant[scored[block]]
            if by_faiss:
                return scored[block], *ranker.nearest(rows, counts, n_barred)
            return scored[block], *ranker.full(rows, counts, dtype)

        again = [scored[:0]]
        parts = blocks(len(scored), int(np.clip(size, 32, 4096 if by_faiss else 256)))
        with _libraries().limit(limits=None if by_faiss else 1, user_api="blas"):
            for queries, scores, doubtful in map_ahead(one, parts, workers=workers, ahead=workers):
                keep(queries, scores)
                again.append(queries[doubtful & (dtype is np.float32)])
                advance(len(queries) - len(again[-1]))
        return np.concatenate(again)

    with progress("Ranking", len(scored), "queries") as advance:
        if device != "cpu" and len(scored) * len(task.gallery) >= _WORTH_A_GPU:
            from featstore.retrieval.on_device import score_on_device

            rows, done = task.queries[scored], 0
            for block, scores in score_on_device(ranker, rows, n_relevant[scored], device):
                keep(scored[block], scores)
                advance(block.stop - done)
                done = block.stop
            scored = scored[done:]
        rank(rank(scored, np.float32, advance), np.float64, advance)
    found = np.flatnonzero(n_relevant)
    keep(found, chance_levels(n_relevant[found], n_gallery[found]))
    return out
