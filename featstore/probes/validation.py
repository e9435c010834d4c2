"""Validation rows for choosing a recipe, taken from the training side alone."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from featstore.retrieval.task import Task, count_matches
from featstore.runtime.errors import FeatstoreError

_SHARE = 0.25
_MOST_GALLERY, _MOST_QUERIES = 10_000, 1_000


@dataclass(frozen=True, eq=False)
class Validation:
    fit: np.ndarray
    """Which of the training rows still train: (training row,) bool."""
    task: Task
    """Retrieval among the rest."""

    @classmethod
    def of(
        cls,
        train: np.ndarray,
        classes: np.ndarray,
        units: Sequence[np.ndarray],
        files: np.ndarray,
        seed: int,
    ) -> "Validation":
        """Set aside a quarter of each unit's values; without units, of each class's images.

        `train` is row numbers. The other arrays are codes for every row of the store.
        """
        random = np.random.default_rng(seed)
        aside = []
        for codes in units:
            aside.append(np.isin(codes[train], _some(codes[train], random)))
        if not units:
            order = np.argsort(classes[train], kind="stable")
            groups = np.split(
                files[train][order], np.flatnonzero(np.diff(classes[train][order])) + 1
            )
            aside.append(np.isin(files[train], np.concatenate([_some(g, random) for g in groups])))
        fit, rest = ~np.any(aside, axis=0), train[np.all(aside, axis=0)]
        gallery = random.permutation(rest)[:_MOST_GALLERY]
        task = Task(classes, np.sort(gallery[:_MOST_QUERIES]), np.sort(gallery))
        sizes = np.unique(classes[train[fit]], return_counts=True)[1]
        enough = len(sizes) > 1 and sizes.max() > 1 and len(np.unique(classes[gallery])) > 1
        if not (enough and count_matches(task)[0].any()):
            raise FeatstoreError(
                "The tuned recipe sets part of the training rows aside for validation, and these "
                "are too few: both parts need 2 classes, and 2 rows of one. Add images, or use "
                "--recipe study."
            )
        return cls(fit, task)


def _some(codes: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """A quarter of the distinct values, and at least two where as many are left to train on."""
    values = random.permutation(np.unique(codes))
    return values[: max(round(_SHARE * len(values)), min(2, len(values) // 2))]
