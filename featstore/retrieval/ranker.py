"""The ways of ranking one block of queries on the CPU."""

import numpy as np

from featstore.retrieval.ranks import Metrics, score_ranks, score_untied
from featstore.retrieval.space import Rows, Space
from featstore.retrieval.task import Task

_CACHED = 16
_SPARE = 8  # neighbours fetched beyond the last cutoff, to see whether a tie crosses it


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

    def untied(self, rows: np.ndarray, counts: np.ndarray) -> tuple[dict, np.ndarray]:
        """`full` in float64, for queries with too many relevant rows to look each one up.

        A distance's last bit carries its row's relevance through the sort. Also gives the queries
        that have ties, whose scores here are void.
        """
        queries = self.space.as_queries(rows)
        distances = self.space.distances(queries, np.float64)
        bits, (starts, stops) = distances.view(np.int64), self.relevant_columns(rows)
        found, gaps = [], np.empty(len(rows))
        # A few queries at a time stay in cache, and with equal counts their ranks are a matrix.
        edges = np.union1d(np.flatnonzero(np.diff(counts)) + 1, np.arange(0, len(rows), _CACHED))
        for part in map(slice, edges, [*edges[1:], None]):
            bits[part] &= -2
            for row, start, stop in zip(bits[part], starts[part], stops[part], strict=True):
                row[start:stop] |= 1
            self._strike_out(rows[part], values := distances[part])
            values.sort()
            with np.errstate(invalid="ignore"):  # between two infinities
                gaps[part] = np.fmin.reduce(np.diff(values), axis=1)
            places = np.flatnonzero((bits[part].astype(np.uint8) & 1).view(bool))
            before = np.arange(len(values))[:, None] * values.shape[1] - 1.0
            found.append(score_untied(places.reshape(len(values), -1) - before, self.metrics))
        scores = {name: np.concatenate([each[name] for each in found]) for name in found[0]}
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
