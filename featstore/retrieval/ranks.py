"""From where the relevant rows rank to Recall@k and the three kinds of mAP, for each query.

Rows within `tolerance` of one another are tied, and a tie is scored without regard to row order:
a top-k metric is its expectation over all orders, and in full mAP each tied row has the precision
at the tie's end.

The arithmetic uses only what NumPy and torch spell alike, so that a GPU runs the same lines.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

_NEGLIGIBLE = 1e-5

Array = Any


@dataclass(frozen=True)
class Metrics:
    """Which metrics to compute. Recall@1 and mAP@R always are; mAP@k is for each k above 1."""

    k: Sequence[int] = ()
    full_map: bool = True

    @property
    def cutoffs(self) -> list[int]:
        return sorted({1, *self.k})


def _search_rows(ranked: Array, low: Array, high: Array) -> Array:
    limits = np.stack([low, np.nextafter(high, np.inf)], axis=-1)
    found = np.array([row.searchsorted(own) for row, own in zip(ranked, limits, strict=True)])
    return np.moveaxis(found, -1, 0).astype(np.float64, order="C")


def score_ranks(
    distances: Array,
    relevant: Array,
    n_relevant: Array,
    tolerance: Array,
    metrics: Metrics,
    *,
    xp: Any = np,
    count: Callable[[Array, Array, Array], Array] = _search_rows,
) -> tuple[dict[str, Array], Array]:
    """Each metric as (query,), and whether ties made any of a query's values uncertain.

    Args:
        distances: (query, m), ascending: all of the gallery, or its nearest m rows.
        relevant: (query, r), ascending: the relevant ones among those, padded with infinity.
        n_relevant: (query,), the relevant rows in the whole gallery.
        tolerance: (query, 1).
        xp: The arrays' library, NumPy or torch.
        count: Of values (query, m), how many are below each `low` and how many at most each `high`,
            both (query, r) float64. One that needs no order frees `distances` from having any.
    """
    present = xp.isfinite(relevant)
    tolerance = xp.asarray(tolerance, dtype=relevant.dtype)
    low, high = relevant - tolerance, relevant + tolerance
    # Each relevant row's tie covers the ranks after `before` and up to `upto`.
    before, upto = count(distances, low, high)
    hits_before, hits_upto = count(relevant, low, high)
    size, tied_hits = (upto - before).clip(min=1), hits_upto - hits_before
    precision = hits_upto / upto * present
    # Were the tie only rounding, the row's precision could be anywhere between these two.
    leeway = (
        hits_upto / (before + tied_hits) - (hits_before + 1) / (upto - tied_hits + 1)
    ) * present
    doubt = leeway.sum(axis=1) / n_relevant
    scores = {}
    if metrics.full_map:
        scores["map"] = precision.sum(axis=1) / n_relevant

    harmonic = xp.asarray(_harmonic(distances.shape[1]), device=relevant.device)

    def truncated(cutoff: Array, divisor: Array) -> Array:
        # Most rows are alone in their tie, and their precision is known already.
        found = precision * (upto <= cutoff[:, None])
        at = xp.where((size > 1) & (before < cutoff[:, None]) & present)
        query, ahead, tie = at[0], before[at], size[at]
        places = xp.minimum(cutoff[query] - ahead, tie)
        # At the tie's place t, a relevant row has hits_before + 1 + (t − 1) · share hits so far.
        share = (tied_hits[at] - 1) / (tie - 1)
        first, last = (xp.asarray(n, dtype=xp.int64) for n in (ahead, ahead + places))
        span = harmonic[last] - harmonic[first]
        found[at] = (share * places + (hits_before[at] + 1 - share * (ahead + 1)) * span) / tie
        moves = leeway[at] + precision[at] * ((places < tie) & (tied_hits[at] < tie))
        doubt[:] = xp.maximum(doubt, xp.bincount(query, moves, len(doubt)) / divisor)
        return found.sum(axis=1) / divisor

    scores["map_at_r"] = truncated(n_relevant, n_relevant)
    for k in metrics.cutoffs:
        recall = _expected_hit(k - before[:, 0], size[:, 0], tied_hits[:, 0], xp) * present[:, 0]
        scores[f"recall_at_{k}"] = recall
        doubt[(recall > 0) & (recall < 1)] = 1
        if k > 1:
            scores[f"map_at_{k}"] = truncated(xp.full_like(n_relevant, k), n_relevant.clip(max=k))
    return scores, doubt > _NEGLIGIBLE


def score_untied(ranks: np.ndarray, metrics: Metrics) -> dict[str, np.ndarray]:
    """`score_ranks` without ties, from all relevant rows' ranks: (query, r), counted from 1."""
    n_relevant = ranks.shape[1]
    hits, inverse = np.arange(1.0, n_relevant + 1), 1 / ranks

    def truncated(k: int) -> np.ndarray:
        return np.vecdot(inverse[:, :k] * (ranks[:, :k] <= k), hits[:k]) / min(k, n_relevant)

    scores = {"map": np.vecdot(inverse, hits) / n_relevant} if metrics.full_map else {}
    scores["map_at_r"] = truncated(n_relevant)
    for k in metrics.cutoffs:
        scores[f"recall_at_{k}"] = (ranks[:, 0] <= k).astype(float)
        if k > 1:
            scores[f"map_at_{k}"] = truncated(k)
    return scores


@lru_cache(1)
def _harmonic(most: int) -> np.ndarray:
    """1 + 1/2 + … + 1/n, for n from 0 to `most`."""
    return np.cumulative_sum(1 / np.arange(1, most + 1), include_initial=True)


def _expected_hit(draws: Array, size: Array, hits: Array, xp: Any) -> Array:
    """The chance of a relevant row among `draws` from a tie of `size` rows, `hits` relevant."""
    draws = xp.minimum(draws.clip(min=0), size)
    miss = xp.ones_like(draws)
    for drawn in range(int(draws.max())):
        odds = (size - hits - drawn).clip(min=0) / (size - drawn).clip(min=1)
        miss *= xp.where(drawn < draws, odds, 1.0)
    return 1 - miss


def chance_levels(n_relevant: np.ndarray, n_gallery: np.ndarray) -> dict[str, np.ndarray]:
    """What a random ranking is expected to score: `chance` for Recall@1, and `chance_map`."""
    harmonic = _harmonic(n_gallery.max())[n_gallery]
    others = (n_relevant - 1) / np.maximum(n_gallery - 1, 1)
    return {
        "chance": n_relevant / n_gallery,
        "chance_map": others + (1 - others) * harmonic / n_gallery,
    }
