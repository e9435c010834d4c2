"""Exact retrieval scores for each query, in blocks of bounded size.

Queries are ranked in float32. The few whose scores rounding could have moved are ranked again in
float64, where anything still within rounding is a true tie.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
from threadpoolctl import ThreadpoolController

from featstore.retrieval.ranks import Metrics, chance_levels, score_ranks, score_untied
from featstore.retrieval.space import Rows, Space, blocks
from featstore.runtime.progress import progress
from featstore.runtime.tasks import cores, map_ahead, may_be_cuda

_BLOCK_VALUES = 4_000_000  # distances held by each thread
_FAISS_DEPTH = 1024  # beyond so many neighbours, sorting everything is faster than a heap
_ALL_VALUES = 200_000_000  # and by all of them together
_PILOT = 128  # queries that show whether float32 is worth trying
_MANY = 1 / 16  # of the gallery; with more relevant rows, looking each one up is the slow part
_SPARE = 8  # neighbours fetched beyond the last cutoff, to see whether a tie crosses it
_WORTH_A_GPU = 10**8  # pairs; the CPU ranks fewer in less time than importing torch takes
_libraries = cache(ThreadpoolController)

Method = Callable[[np.ndarray, np.ndarray], tuple[dict[str, np.ndarray], np.ndarray]]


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

    def _strike_out(self, rows: np.ndarray, distances: np.ndarray) -> None:
        own = self.column[rows]
        distances[own >= 0, own[own >= 0]] = np.inf
        if self.excluded:
            distances[self.barred(rows, slice(None))] = np.inf

    def full(self, rows: np.ndarray, counts: np.ndarray, dtype: type) -> tuple[dict, np.ndarray]:
        """Rank the whole gallery. Only values are sorted, which is far faster than indices."""
        queries = self.space.as_queries(rows)
        distances = self.space.distances(queries, dtype)
        self._strike_out(rows, distances)
        starts, stops = self.relevant_columns(rows)
        relevant = np.full((len(rows), (stops - starts).max()), np.inf, dtype)
        for query, (start, stop) in enumerate(zip(starts.tolist(), stops.tolist(), strict=True)):
            relevant[query, : stop - start] = distances[query, start:stop]
        distances.sort()
        relevant.sort()
        tolerance = self.space.rounding(queries, dtype)
        return score_ranks(distances, relevant, counts, tolerance, self.metrics)

    def untied(self, rows: np.ndarray) -> tuple[dict, np.ndarray]:
        """`full` in float64, for queries with too many relevant rows to look each one up.

        A distance's last bit carries its row's relevance through the sort. Also gives the queries
        that have ties, whose scores here are void.
        """
        queries = self.space.as_queries(rows)
        distances = self.space.distances(queries, np.float64)
        bits = distances.view(np.int64)
        bits &= -2
        for row, start, stop in zip(bits, *self.relevant_columns(rows), strict=True):
            row[start:stop] |= 1
        self._strike_out(rows, distances)
        found, gaps = [], np.empty(len(rows))
        for query, values in enumerate(distances):
            values.sort()
            gaps[query] = np.diff(values[: values.searchsorted(np.inf)]).min(initial=np.inf)
            relevant = (bits[query].astype(np.uint8) & 1).view(bool)
            found.append(score_untied(np.flatnonzero(relevant) + 1.0, self.metrics))
        scores = {name: np.array([each[name] for each in found]) for name in found[0]}
        return scores, gaps <= self.space.rounding(queries, np.float64)[:, 0]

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
    depth = int(n_relevant.max()) + n_barred + metrics.cutoffs[-1]
    by_faiss = not metrics.full_map and depth <= _FAISS_DEPTH

    def rank(scored: np.ndarray, method: Method, advance: Callable[[int], object]) -> np.ndarray:
        """Score these queries, and return those that the method leaves in doubt."""
        held = 24 * depth + len(task.gallery)
        size = int(np.clip(_BLOCK_VALUES // held, 32, 256))
        size = max(size, min(128, _ALL_VALUES // held // cores())) if held > 10**5 else size
        workers = int(np.clip(_ALL_VALUES // (size * held), 1, min(cores(), 32)))
        if method is nearest:  # FAISS has its own threads; otherwise each core takes a block
            size, workers = int(np.clip(_BLOCK_VALUES // (24 * depth), 32, 4096)), 1

        def one(block: slice) -> tuple[np.ndarray, dict[str, np.ndarray], np.ndarray]:
            return scored[block], *method(task.queries[scored[block]], n_relevant[scored[block]])

        again, parts = [scored[:0]], blocks(len(scored), min(size, len(scored) // workers + 1))
        with _libraries().limit(limits=None if method is nearest else 1, user_api="blas"):
            for queries, scores, doubtful in map_ahead(one, parts, workers=workers, ahead=workers):
                keep(queries, scores)
                again.append(queries[doubtful & (method is not exact)])
                advance(len(queries) - len(again[-1]))
        return np.concatenate(again)

    nearest = partial(ranker.nearest, barred=n_barred)
    quick, exact = (partial(ranker.full, dtype=dtype) for dtype in (np.float32, np.float64))
    with progress("Ranking", len(scored), "queries") as advance:
        if len(scored) * len(task.gallery) >= _WORTH_A_GPU and may_be_cuda(device):
            from featstore.retrieval.on_device import score_on_device

            rows, done = task.queries[scored], 0
            for block, scores in score_on_device(ranker, rows, n_relevant[scored], device):
                keep(scored[block], scores)
                advance(block.stop - done)
                done = block.stop
            scored = scored[done:]
        many = (n_relevant[scored] > max(_MANY * len(task.gallery), 200)) & (not by_faiss)
        for queries, method in (
            (scored[many], lambda rows, _: ranker.untied(rows)),
            (scored[~many], nearest if by_faiss else quick),
        ):
            pilot = np.arange(len(queries)) % (len(queries) // _PILOT + 1) == 0
            doubtful, rest = rank(queries[pilot], method, advance), queries[~pilot]
            if len(doubtful) <= pilot.sum() / 2:
                rest = rank(rest, method, advance)
            rank(np.concatenate([doubtful, rest]), exact, advance)
    found = np.flatnonzero(n_relevant)
    keep(found, chance_levels(n_relevant[found], n_gallery[found]))
    return out
