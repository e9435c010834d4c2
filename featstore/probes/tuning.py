"""The tuned recipe: the study's training, on conditioned input, stopped where validation peaks.

A conditioning is an affine map of the unit-length features, so it folds into the probe.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from featstore.probes.held import Held
from featstore.probes.probe import Trained
from featstore.probes.recipe import CONDITIONINGS, Recipe
from featstore.probes.training import checkpoints
from featstore.probes.validation import Validation
from featstore.retrieval.ranks import Metrics
from featstore.retrieval.scoring import score_queries
from featstore.retrieval.space import Rows, blocks, unit
from featstore.store.final_norm import Mapped

_STOPS = (0.05, 0.15, 0.4, 1.0)  # shares of the schedule
_RIDGE = 0.01  # of the mean variance, added in every direction before whitening
_MOST_ROWS = 20_000  # from which a covariance is estimated


@dataclass(frozen=True, eq=False)
class Conditioning:
    """`(unit(x) − mean) @ matrix`, in float64 until the mean is gone."""

    mean: np.ndarray
    matrix: np.ndarray | None = None

    @classmethod
    def fit(
        cls, name: str, features: Rows, rows: np.ndarray, classes: np.ndarray
    ) -> "Conditioning":
        x = unit(features[rows], rows)
        mean = x.mean(axis=0)
        if name == "centred":
            return cls(mean)
        x -= mean
        if name == "within-class":
            _, codes, sizes = np.unique(classes, return_inverse=True, return_counts=True)
            sums = np.zeros((len(sizes), x.shape[1]))
            np.add.at(sums, codes, x)
            x -= (sums / sizes[:, None])[codes]
        variances, directions = np.linalg.eigh(x.T @ x)
        scales = (variances / variances.mean() + _RIDGE) ** -0.5
        return cls(mean, ((directions * scales) @ directions.T).astype(np.float32))

    def __call__(self, features: np.ndarray) -> np.ndarray:
        centred = (unit(features) - self.mean).astype(np.float32)
        return centred if self.matrix is None else centred @ self.matrix

    def fold(self, head: Trained) -> Trained:
        """The same probe, for unit-length features."""
        weight = head.weight if self.matrix is None else head.weight @ self.matrix.T
        return replace(head, weight=weight, bias=-(weight.astype(float) @ self.mean))
def tune(): ...
