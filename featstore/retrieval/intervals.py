"""95% intervals for a mean over queries, from resampling whole classes and never single rows.

Queries of one class succeed or fail together, so an interval over rows is far too narrow.
"""

from collections.abc import Sequence

import numpy as np

from featstore.retrieval.space import blocks

RESAMPLES = 1000
_BLOCK_VALUES = 4_000_000


def interval(values: np.ndarray, clusters: Sequence[np.ndarray]) -> np.ndarray:
    """Percentile bounds of each column's mean, (2, m); NaN if there is nothing to resample.

    Args:
        values: (query, m). A query with a NaN is left out. For a paired comparison, differences.
        clusters: Integer codes, each (query,). Labels that cross, as content and style do, are
            resampled independently, and a query's weight is the product of its labels' counts.
    """
    kept = ~np.isnan(values).any(axis=1)
    labels = _coarsest([np.unique(codes[kept], return_inverse=True)[1] for codes in clusters])
    if not labels:
        return np.full((2, values.shape[1]), np.nan)
    columns = np.column_stack([values[kept], np.ones(kept.sum())])
    first, *others = labels
    # What is left after the first label is one more, whose values are the others' combinations.
    combinations, rest = np.unique([np.zeros_like(first), *others], axis=1, return_inverse=True)
    sums = _cell_sums(columns, first, rest.ravel())
    random, totals = np.random.default_rng(0), []
    for block in blocks(RESAMPLES, max(1, _BLOCK_VALUES // max(sums.shape))):
        size = block.stop - block.start
        weights = np.ones((size, combinations.shape[1]))
        for codes in combinations[1:]:
            weights *= _resample(codes.max() + 1, size, random)[:, codes]
        partial = _resample(first.max() + 1, size, random) @ sums
        totals.append(np.einsum("brm,br->bm", partial.reshape(size, -1, columns.shape[1]), weights))
    total = np.concatenate(totals)
    total = total[total[:, -1] > 0]
    return np.quantile(total[:, :-1] / total[:, -1:], [0.025, 0.975], axis=0)


def _coarsest(labels: list[np.ndarray]) -> list[np.ndarray]:
    """The labels that vary, less any nested in another, which is resampled along with that one."""
    kept: list[np.ndarray] = []
    for codes in sorted((c for c in labels if c.any()), key=np.max):
        nested = (len(np.unique(codes * len(codes) + other)) == codes.max() + 1 for other in kept)
        if not any(nested):
            kept.append(codes)
    return kept


def _cell_sums(columns: np.ndarray, first: np.ndarray, rest: np.ndarray) -> np.ndarray:
    """(first, rest × m): the sum of each column over each pair of values. Sparse if it is large."""
    width = columns.shape[1]
    shape = int(first.max()) + 1, (int(rest.max()) + 1) * width
    at = np.repeat(first, width), (rest[:, None] * width + np.arange(width)).ravel()
    if shape[0] * shape[1] > _BLOCK_VALUES:
        from scipy.sparse import csr_array

        return csr_array((columns.ravel(), at), shape)
    flat = np.bincount(np.ravel_multi_index(at, shape), columns.ravel(), shape[0] * shape[1])
    return flat.reshape(shape)


def _resample(n: int, times: int, random: np.random.Generator) -> np.ndarray:
    """How often each of n values is drawn in n draws: (times, n)."""
    draws = random.integers(n, size=(times, n)) + n * np.arange(times)[:, None]
    return np.bincount(draws.ravel(), minlength=times * n).reshape(times, n).astype(float)
