"""Affine maps of the unit-length features that make a probe easier to train, and fold into it."""

from dataclasses import dataclass, replace

import numpy as np

from featstore.probes.probe import Trained
from featstore.retrieval.space import Rows, unit

_RIDGES = {"whitened": 0.01, "discriminant": 0.1}  # shares of the mean variance
_EMPHASIS = 0.75  # on the directions in which class means differ most
_MOST_ROWS = 20_000


@dataclass(frozen=True, eq=False)
class Conditioning:
    """`(unit(x) − mean) @ matrix`, in float64 until the mean is gone."""

    mean: np.ndarray
    matrix: np.ndarray | None = None

    @classmethod
    def fit(
        cls, name: str, features: Rows, rows: np.ndarray, classes: np.ndarray
    ) -> "Conditioning":
        """`centred`; `whitened` within classes too; or `discriminant`, kept to the means' span."""
        sample = np.sort(np.random.default_rng(0).permutation(len(rows))[:_MOST_ROWS])
        x = unit(features[rows[sample]], rows[sample])
        mean = x.mean(axis=0)
        if name == "centred":
            return cls(mean)
        x -= mean
        _, codes, sizes = np.unique(classes[sample], return_inverse=True, return_counts=True)
        means = np.zeros((len(sizes), x.shape[1]))
        np.add.at(means, codes, x)
        means /= sizes[:, None]
        x -= means[codes]
        variances, directions = np.linalg.eigh(x.T @ x)
        shares = variances / (variances.mean() or 1)
        matrix = (directions * (shares + _RIDGES[name]) ** -0.5) @ directions.T
        if name == "discriminant":
            _, spreads, between = np.linalg.svd(means @ matrix, full_matrices=False)
            matrix = matrix @ between.T * (spreads / (spreads[0] or 1)) ** _EMPHASIS
        return cls(mean, matrix.astype(np.float32))

    def __call__(self, features: np.ndarray) -> np.ndarray:
        centred = (unit(features) - self.mean).astype(np.float32)
        return centred if self.matrix is None else centred @ self.matrix

    def fold(self, head: Trained) -> Trained:
        """The same probe, for unit-length features."""
        weight = head.weight if self.matrix is None else head.weight @ self.matrix.T
        return replace(head, weight=weight, bias=-(weight.astype(float) @ self.mean))
