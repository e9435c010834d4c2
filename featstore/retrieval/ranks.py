"""From where the relevant rows rank to Recall@k and the three kinds of mAP, for each query.

A row within `tolerance` of a relevant one is tied with it. Ties that touch are one tie, since a row
in two would be given two places. A tie is scored without regard to row order: a top-k metric is its
expectation over all orders, and in full mAP each tied row has the precision at the tie's end.

The arithmetic uses only what NumPy and torch spell alike, so that a GPU runs the same lines.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np

from featstore.retrieval.space import blocks

NEGLIGIBLE = 1e-5
CACHED = 2**17  # distances that stay in a core's cache

Array = Any


@dataclass(frozen=True)
class Metrics:
    """Which metrics to compute. Recall@1 and mAP@R always are; mAP@k is for each k above 1."""

    k: Sequence[int] = ()
    full_map: bool = True

    @property
    def cutoffs(self) -> list[int]:
        return sorted({1, *self.k})


def _count_rows(values: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Only what is no farther than the last relevant row is sorted: for good features, little."""
    limits, n = np.stack([low, np.nextafter(high, np.inf)], axis=-1), values.shape[1]
    farthest = high.max(axis=1, where=high < np.inf, initial=-np.inf, keepdims=True)
    found = np.empty(limits.shape)
    for part in blocks(len(values), CACHED // n + 1):
        kept = np.flatnonzero(values[part] <= farthest[part])
        near, ends = values[part].take(kept), kept.searchsorted(np.arange(len(low[part]) + 1) * n)
        for query, (start, stop) in enumerate(pairwise(ends.tolist()), part.start):
            (row := near[start:stop]).sort()
            found[query] = row.searchsorted(limits[query])
    return np.moveaxis(found, -1, 0).copy()


@dataclass(frozen=True, eq=False)
class Ties:
    """For each query's relevant rows, nearest first, the ranks that each is tied across.

    The arrays are (query, r). A tie covers the distances from `low` to `high`, and so the ranks
    after `before` and up to `upto`. The hits are the relevant rows up to those two ranks.
    """

    present: Array
    low: Array
    high: Array
    before: Array
    upto: Array
    hits_before: Array
    hits_upto: Array
    n_ranked: int

    @classmethod
    def of(
        cls,
        distances: Array,
        relevant: Array,
        tolerance: Array,
        *,
        xp: Any = np,
        count: Callable[[Array, Array, Array], Array] = _count_rows,
    ) -> "Ties":
        """Place the relevant rows among the others.

        Args:
            distances: (query, m), in any order: all of the gallery, or its nearest m rows.
            relevant: (query, r), ascending: the relevant ones among those, padded with infinity.
            tolerance: (query, 1), of the same type.
            xp: The arrays' library, NumPy or torch.
            count: Of values (query, m), how many are below each `low` and how many at most each
                `high`, both (query, r) float64.
        """
        present, low, high = xp.isfinite(relevant), relevant - tolerance, relevant + tolerance
        hits_upto = xp.ones_like(relevant, dtype=xp.float64).cumsum(axis=1)
        hits_before = hits_upto - 1
        joined = (low[:, 1:] <= high[:, :-1]) & present[:, 1:]
        if len(some := xp.where(joined.any(axis=1))[0]):
            tie = hits_before[some]
            tie[:, 1:] -= joined[some].cumsum(axis=1)
            hits_before[some], hits_upto[some] = count(tie, tie, tie)
            low[some] = low[some[:, None], xp.asarray(hits_before[some], dtype=xp.int64)]
            high[some] = high[some[:, None], xp.asarray(hits_upto[some] - 1, dtype=xp.int64)]
        before, upto = count(distances, low, high)
        for counts, padding in ((before, 0), (upto, 1), (hits_before, 0), (hits_upto, 1)):
            counts[~present] = padding
        return cls(present, low, high, before, upto, hits_before, hits_upto, distances.shape[1])

    def extremes(self) -> tuple[Array, Array]:
        """The least and the most that each row's precision could be, were its tie only rounding."""
        hits = self.hits_upto - self.hits_before
        least = (self.hits_before + 1) / (self.upto - hits + 1)
        return least * self.present, self.hits_upto / (self.before + hits) * self.present


def score_ties(
    ties: Ties, n_relevant: Array, metrics: Metrics, *, rough: bool = False, xp: Any = np
) -> tuple[dict[str, Array], Array]:
    """Each metric as (query,), and whether ties made any of a query's values uncertain.

    Args:
        n_relevant: (query,), the relevant rows in the whole gallery.
        rough: The ties are float32's, and so mostly rounding. Full mAP then takes the middle of
            what each allows, since a tie's end would be slightly low every time.
    """
    present, before, upto, hits_before = ties.present, ties.before, ties.upto, ties.hits_before
    size, tied_hits = upto - before, ties.hits_upto - hits_before
    precision, (least, most) = ties.hits_upto / upto * present, ties.extremes()
    leeway = most - least
    doubt = leeway.sum(axis=1) / n_relevant / (2 if rough else 1)
    scores = {}
    if metrics.full_map:
        scores["map"] = (least + leeway / 2 if rough else precision).sum(axis=1) / n_relevant

    harmonic = xp.asarray(_harmonic(ties.n_ranked), device=upto.device)

    def truncated(cutoff: Array, divisor: Array) -> Array:
        # Most rows are alone in their tie, and their precision is known already.
        found = precision * (upto <= cutoff[:, None])
        at = xp.where((size > 1) & (before < cutoff[:, None]))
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
    return scores, doubt > NEGLIGIBLE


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
