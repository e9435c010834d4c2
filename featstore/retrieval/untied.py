"""The metrics from ranks taken at face value, and whether ties could have moved them."""

import numpy as np

from featstore.retrieval.ranks import NEGLIGIBLE, Metrics


def score_untied(ranks: np.ndarray, metrics: Metrics) -> dict[str, np.ndarray]:
    """`score_ties` without ties, from all relevant rows' ranks: (query, r), counted from 1."""
    n_relevant = ranks.shape[1]
    hits, inverse = np.arange(1.0, n_relevant + 1), 1 / ranks

    def truncated(k: int) -> np.ndarray:
        ends = [row.searchsorted(k, "right") for row in ranks]
        sums = [row[:end] @ hits[:end] for row, end in zip(inverse, ends, strict=True)]
        return np.array(sums) / min(k, n_relevant)

    scores = {"map": np.vecdot(inverse, hits) / n_relevant} if metrics.full_map else {}
    scores["map_at_r"] = truncated(n_relevant)
    for k in metrics.cutoffs:
        scores[f"recall_at_{k}"] = (ranks[:, 0] <= k).astype(float)
        if k > 1:
            scores[f"map_at_{k}"] = truncated(k)
    return scores


def in_doubt(
    query: np.ndarray, place: np.ndarray, n_relevant: np.ndarray, metrics: Metrics
) -> np.ndarray:
    """For each query, whether reordering its tied rows could change a metric.

    `query` and `place` list, in order, each row that ties with the next; places count from 0.
    """
    rank, own = place + 1, n_relevant[query]
    across = np.isin(rank, metrics.cutoffs) | (rank == own)
    first = np.flatnonzero((np.diff(query, prepend=-1) != 0) | (np.diff(rank, prepend=0) != 1))
    others = np.diff(first, append=len(rank))
    # Each row of a tie moves by at most so many places, and its precision by that over its rank.
    moves = (others + 1) * others / rank[first]
    deeper = np.array([*metrics.cutoffs[1:], np.inf])
    divisor = np.minimum(own[first], deeper[deeper.searchsorted(rank[first])])
    doubtful = np.bincount(query[first], moves / divisor, len(n_relevant)) > NEGLIGIBLE
    doubtful[query[across]] = True
    return doubtful
