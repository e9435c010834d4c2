"""The wrong rows among each query's first neighbours."""

from dataclasses import dataclass

import numpy as np

from featstore.retrieval.space import Rows, Space, blocks
from featstore.retrieval.task import Task, count_matches


@dataclass(frozen=True, eq=False)
class Mistakes:
    scored: np.ndarray
    """Which of the task's queries have a relevant row, and so were asked: (query,) bool."""
    query: np.ndarray
    """For each mistake, its query's place among the task's."""
    neighbour: np.ndarray
    """The row that was retrieved."""
    rank: np.ndarray
    """From 1."""


def find_mistakes(features: Rows, task: Task, k: int) -> Mistakes:
    """For a task without `exclude_same`. Ties are broken by a seeded shuffle, not by row order."""
    import faiss

    scored = count_matches(task)[0] > 0
    asked, gallery = np.flatnonzero(scored), np.random.default_rng(0).permutation(task.gallery)
    space, found = Space(features, gallery), []
    for block in blocks(len(asked), 4096):
        rows = task.queries[asked[block]]
        queries, depth = -space.as_queries(rows).astype(np.float32), min(k + 1, len(gallery))
        neighbours = gallery[faiss.knn(queries, space.points, depth, faiss.METRIC_INNER_PRODUCT)[1]]
        ranks = np.cumsum(neighbours != rows[:, None], axis=1)
        wrong = (task.classes[neighbours] != task.classes[rows, None]) & (ranks <= k)
        found.append((asked[block][wrong.nonzero()[0]], neighbours[wrong], ranks[wrong]))
    return Mistakes(scored, *map(np.concatenate, zip(*found, strict=True)))
