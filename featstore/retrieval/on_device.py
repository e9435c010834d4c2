"""Exact retrieval scores on a GPU, in float64 throughout.

The gallery is never sorted. Each distance is placed among the query's own relevant ones, and
counting what falls between them gives their ranks.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from featstore.retrieval.ranker import Ranker
from featstore.retrieval.ranks import Ties, score_ties
from featstore.runtime.devices import choose_device
from featstore.runtime.progress import notice

_KINDS = ("cuda",)  # MPS has no float64, and on a CPU NumPy is faster
_BLOCK_VALUES = 2**27  # distances held at once; with their indices, about 3 GB
_LANES = 128  # most distances fall in one bin, and a GPU adds to one counter a thread at a time
_CHECKED = 4  # queries that the CPU scores too


def score_on_device(
    ranker: Ranker, rows: np.ndarray, counts: np.ndarray, name: str | None
) -> Iterator[tuple[slice, dict[str, np.ndarray]]]:
    """Scores for consecutive blocks of the queries `rows`, which have `counts` relevant rows.

    It stops early, leaving the rest to the CPU, if the device is unfit or too small.
    """
    device = choose_device(name)
    if device.type not in _KINDS:
        return
    largest_class = int(np.bincount(ranker.classes + 1)[1:].max())
    size = max(1, _BLOCK_VALUES // (len(ranker.gallery) + 12 * largest_class))
    start, gallery = 0, None
    while start < len(rows):
        block = slice(start, min(start + size, len(rows)))
        try:
            gallery = gallery or _Gallery(ranker, device)
            scores = gallery.score(rows[block], counts[block])
        except torch.OutOfMemoryError:
            if gallery is None or size == 1:
                notice(f"The gallery does not fit in {device}'s free memory. Ranking on the CPU.")
                return
            size //= 2
            continue
        if start == 0 and not _cpu_agrees(ranker, rows[block], counts[block], scores):
            notice(f"{device} did not give the CPU's scores on a sample. Ranking on the CPU.")
            return
        yield block, scores
        start = block.stop


def _cpu_agrees(
    ranker: Ranker, rows: np.ndarray, counts: np.ndarray, scores: dict[str, np.ndarray]
) -> bool:
    some = np.linspace(0, len(rows) - 1, _CHECKED).astype(int)
    expected, _ = ranker.full(rows[some], counts[some], np.float64)
    return all(np.allclose(scores[k][some], expected[k], rtol=0, atol=1e-7) for k in expected)


class _Gallery:
    def __init__(self, ranker: Ranker, device: torch.device) -> None:
        self._ranker, self._device = ranker, device
        self._points = torch.empty(ranker.space.points.shape, dtype=torch.float64, device=device)
        for block, points in ranker.space.exact_blocks():
            self._points[block] = self._put(points)
        self._excluded = [self._put(codes) for codes in ranker.excluded]

    def _put(self, array: np.ndarray) -> Tensor:
        return torch.tensor(array, device=self._device)

    def score(self, rows: np.ndarray, counts: np.ndarray) -> dict[str, np.ndarray]:
        """What `Ranker.full` gives in float64."""
        ranker, put = self._ranker, self._put
        queries = ranker.space.as_queries(rows)
        distances = put(queries) @ self._points.T
        own = ranker.column[rows]
        distances[put(np.flatnonzero(own >= 0)), put(own[own >= 0])] = torch.inf
        for codes, theirs in zip(ranker.task.exclude_same, self._excluded, strict=True):
            ours = put(codes[rows])[:, None]
            distances.masked_fill_((ours == theirs) & (ours >= 0), torch.inf)
        starts, stops = (put(ends)[:, None] for ends in ranker.relevant_columns(rows))
        columns = starts + torch.arange(int((stops - starts).max()), device=self._device)
        relevant = distances.gather(1, columns.clamp(max=distances.shape[1] - 1))
        relevant = relevant.masked_fill(columns >= stops, torch.inf).sort().values
        tolerance = put(ranker.space.rounding(queries, np.float64))
        ties = Ties.of(distances, relevant, tolerance, xp=torch, count=_count)
        scores, _ = score_ties(ties, put(counts), ranker.metrics, xp=torch)
        return {name: values.cpu().numpy() for name, values in scores.items()}


def _count(values: Tensor, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    """How many of each row's `values`, in any order, are below `low` and at most `high`."""
    n_queries, n_values = values.shape
    limits = torch.cat([low, high.nextafter(high.new_tensor(torch.inf))], dim=1)
    edges = limits.sort().values
    n_bins = edges.shape[1] + 1
    lanes = max(1, min(_LANES, n_values // n_bins))
    bins = torch.searchsorted(edges, values, right=True)
    torch.add(torch.arange(n_values, device=values.device) % lanes, bins, alpha=lanes, out=bins)
    tally = torch.zeros(n_queries, n_bins * lanes, dtype=torch.int32, device=values.device)
    tally.scatter_add_(1, bins, tally.new_ones(1).expand_as(bins))
    below = tally.view(n_queries, n_bins, lanes).sum(2).cumsum(1)
    before, upto = below.gather(1, torch.searchsorted(edges, limits)).double().chunk(2, dim=1)
    return before, upto
