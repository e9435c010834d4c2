"""The ways of ranking one block of queries on the CPU."""

import numpy as np

from featstore.retrieval.ranks import CACHED, NEGLIGIBLE, Metrics, Ties, score_ties
from featstore.retrieval.space import Rows, Space
from featstore.retrieval.task import Task
from featstore.retrieval.untied import in_doubt, score_untied

_FEW_TIES = 12  # of a query; it is quicker to rank it again than to settle more
_SMALL_TIE = 16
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

    def _strike_out(self, rows: np.ndarray, distances: np.ndarray, far: float = np.inf) -> None:
        own = self.column[rows]
        distances[own >= 0, own[own >= 0]] = far
        if self.excluded:
            distances[self.barred(rows, slice(None))] = far

    def full(self, rows: np.ndarray, counts: np.ndarray, dtype: type) -> tuple[dict, np.ndarray]:
        """Rank the whole gallery. Only values are sorted, which is far faster than indices."""
        queries = self.space.as_queries(rows)
        distances = self.space.distances(queries, dtype)
        self._strike_out(rows, distances)
        starts, stops = self.relevant_columns(rows)
        relevant = np.full((len(rows), (stops - starts).max()), np.inf, dtype)
        for query, (start, stop) in enumerate(zip(starts.tolist(), stops.tolist(), strict=True)):
            relevant[query, : stop - start] = distances[query, start:stop]
        relevant.sort()
        ties = Ties.of(distances, relevant, self.space.rounding(queries, dtype))
        rough = dtype is np.float32
        if rough:
            self._settle(ties, _worth_settling(ties, counts), distances, rows, queries)
        return score_ties(ties, counts, self.metrics, rough=rough)

    def _settle(
        self, ties: Ties, at: tuple, distances: np.ndarray, rows: np.ndarray, queries: np.ndarray
    ) -> None:
        """Narrow the ties `at` from float32's to float64's, by measuring their members again.

        Rounding moves the n-th nearest relevant distance no more than it moves any one, so in
        float64 that distance is still a member's, and no other row has crossed it.
        """
        if not len(at[0]):
            return
        rows, queries, members = rows[at[0]], queries[at[0]], []
        for query, low, high in zip(at[0], ties.low[at], ties.high[at], strict=True):
            members.append(np.flatnonzero((distances[query] >= low) & (distances[query] <= high)))
        columns, sizes = np.concatenate(members), np.array([len(each) for each in members])
        member = np.arange(sizes.max()) < sizes[:, None]
        owner = np.nonzero(member)[0]
        exact, hit = np.full(member.shape, np.inf), member.copy()
        exact[member] = np.vecdot(queries[owner], self.space.exact_points(columns))
        hit[member] = self.classes[columns] == self.task.classes[rows[owner]]
        relevant = np.sort(np.where(hit, exact, np.inf))
        within = Ties.of(exact, relevant, self.space.rounding(queries, np.float64))
        before, hits_before = ties.before[at], ties.hits_before[at]
        own = np.arange(len(sizes)), (at[1] - hits_before).astype(int)
        ties.before[at], ties.upto[at] = before + within.before[own], before + within.upto[own]
        ties.hits_before[at] = hits_before + within.hits_before[own]
        ties.hits_upto[at] = hits_before + within.hits_upto[own]

    def untied(self, rows: np.ndarray, counts: np.ndarray, dtype: type) -> tuple[dict, np.ndarray]:
        """`full`, for queries with too many relevant rows to look each one up.

        Distances in float64 become integers of `dtype`, whose last bit carries the row's relevance
        through the sort. Ties are not scored: they only put their query in doubt.
        """
        queries, far, n = self.space.as_queries(rows), np.iinfo(dtype).max - 1, len(self.gallery)
        step = np.maximum(self.space.limit(queries) / far, self.space.rounding(queries, np.float64))
        distances = self.space.distances(queries / np.where(step, step, 1), np.float64)
        (starts, stops), found, close = self.relevant_columns(rows), [], []
        # A few queries at a time stay in cache, and with equal counts their ranks are a matrix.
        edges = np.flatnonzero(np.diff(counts)) + 1
        edges = np.union1d(edges, np.arange(0, len(rows), CACHED // n + 1))
        for part in map(slice, edges, [*edges[1:], None]):
            keys: np.ndarray = distances[part].astype(dtype)
            keys &= -2
            for row, start, stop in zip(keys, starts[part], stops[part], strict=True):
                row[start:stop] |= 1
            self._strike_out(rows[part], keys, far)
            keys.sort()
            flat = keys.ravel()
            # Tied keys are a step apart, or three with their last bits. Unsigned, no gap overflows.
            near = np.flatnonzero(np.diff(flat.view(f"u{flat.itemsize}")) <= 3)
            close.append(near[flat[near] < far] + part.start * n)
            places = np.flatnonzero((flat.astype(np.uint8) & 1).view(bool))
            before = np.arange(len(keys))[:, None] * n - 1.0
            found.append(score_untied(places.reshape(len(keys), -1) - before, self.metrics))
        scores = {name: np.concatenate([each[name] for each in found]) for name in found[0]}
        return scores, in_doubt(*np.divmod(np.concatenate(close), n), counts, self.metrics)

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
        scores, doubtful = score_ties(Ties.of(distances, relevant, tolerance), counts, self.metrics)
        if k < len(self.gallery):
            last = distances[np.arange(len(rows)), cutoffs - 1]
            doubtful |= -closeness[:, -1] - last <= 2 * tolerance[:, 0]
        return scores, doubtful


def _worth_settling(ties: Ties, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The ties that put a query in doubt, where they are few and small."""
    least, most = ties.extremes()
    leeway = (most - least) / (2 * counts[:, None])
    queries = np.flatnonzero(leeway.sum(axis=1) > NEGLIGIBLE / 2)
    ascending = np.sort(leeway[queries])
    harmless = ascending.cumsum(axis=1) <= NEGLIGIBLE / 2
    chosen = leeway[queries] >= ascending.min(axis=1, where=~harmless, initial=1, keepdims=True)
    small = (ties.upto - ties.before)[queries] <= _SMALL_TIE
    query, place = np.nonzero(chosen & small & (chosen.sum(axis=1, keepdims=True) <= _FEW_TIES))
    return queries[query], place
