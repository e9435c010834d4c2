"""A retrieval question as arrays."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class Task:
    """Which rows look for which. Labels are integer codes for every row; −1 is missing."""

    classes: np.ndarray
    queries: np.ndarray
    gallery: np.ndarray
    exclude_same: Sequence[np.ndarray] = ()
    cosine: bool = True
    """If false, rank by inner product. The rows must then be parts of unit vectors."""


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
