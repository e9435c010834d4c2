"""Exact retrieval scores for each query, in blocks of bounded size.

Queries are ranked in float32. Where rounding could have moved a score, the rows in doubt or the
whole query are ranked again in float64, and anything still within rounding is a true tie.
"""

from collections.abc import Callable
from functools import cache, partial

import numpy as np
from threadpoolctl import ThreadpoolController

from featstore.retrieval.ranker import Ranker
from featstore.retrieval.ranks import Metrics, chance_levels
from featstore.retrieval.space import Rows, blocks
from featstore.retrieval.task import Task, count_matches
from featstore.runtime.progress import progress
from featstore.runtime.tasks import cores, map_ahead, may_be_cuda

_BLOCK_VALUES = 4_000_000  # distances held by each thread
_ALL_VALUES = 200_000_000  # and by all of them together
_FAISS_DEPTH = 1024  # beyond so many neighbours, sorting everything is faster than a heap
_PILOT = 128  # queries that show whether float32 is worth trying
_MANY = 1 / 16  # of the gallery; with more relevant rows, looking each one up is the slow part
_WORTH_A_GPU = 10**8  # pairs; the CPU ranks fewer in less time than importing torch takes
_libraries = cache(ThreadpoolController)

Method = Callable[[np.ndarray, np.ndarray], tuple[dict[str, np.ndarray], np.ndarray]]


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
        n_sorted = 0 if method is nearest else len(task.gallery)
        size, workers = _blocking(0 if method in untied else depth, n_sorted)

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
    untied = [partial(ranker.untied, dtype=dtype) for dtype in (np.int32, np.int64)]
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
        for queries, methods in (
            (scored[many], untied),
            (scored[~many], [nearest if by_faiss else quick]),
        ):
            for method in methods:
                pilot = np.arange(len(queries)) % (len(queries) // _PILOT + 1) == 0
                doubtful, rest = rank(queries[pilot], method, advance), queries[~pilot]
                if len(doubtful) <= pilot.sum() / 2:
                    rest = rank(rest, method, advance)
                queries = np.concatenate([doubtful, rest])
            rank(queries, exact, advance)
    found = np.flatnonzero(n_relevant)
    keep(found, chance_levels(n_relevant[found], n_gallery[found]))
    return out


def _blocking(depth: int, n_sorted: int) -> tuple[int, int]:
    """Queries to a block, and blocks at once, if each query needs `depth` ranks of `n_sorted`."""
    held = 24 * depth + n_sorted
    if not n_sorted:  # FAISS has its own threads
        return int(np.clip(_BLOCK_VALUES // held, 32, 4096)), 1
    # Each block reads the whole gallery, so a large one is worth more queries than fit in cache.
    workers = min(cores(), 32)
    least = np.clip(_ALL_VALUES // (workers * held), 32, 128) if n_sorted > 10**5 else 32
    size = int(np.clip(_BLOCK_VALUES // held, least, 256))
    return size, int(np.clip(_ALL_VALUES // (size * held), 1, workers))
