"""Standardising features, which is what makes one range of strengths suit every layer."""

from dataclasses import dataclass

import numpy as np

from featstore.retrieval.space import Rows, blocks
from featstore.runtime.errors import FeatstoreError


@dataclass(frozen=True, eq=False)
class Scaler:
    """Each feature's mean and standard deviation, (feature,) float32."""

    mean: np.ndarray
    scale: np.ndarray

    @classmethod
    def of(cls, features: Rows, rows: np.ndarray) -> "Scaler":
        # Sums are taken about one row, so that they keep what little early layers' rows differ by.
        origin = features[rows[:1]][0].astype(np.float64)
        total, squares = np.zeros((2, len(origin)))
        for block in blocks(len(rows), 512):
            x = finite(features, rows[block]) - origin
            total += x.sum(axis=0)
            squares += np.einsum("nd,nd->d", x, x)
        shift = total / len(rows)
        scale = np.sqrt(np.maximum(squares / len(rows) - shift**2, 0)).astype(np.float32)
        return cls((origin + shift).astype(np.float32), np.where(scale > 0, scale, np.float32(1)))

    def __call__(self, features: np.ndarray) -> np.ndarray:
        """(..., feature), in float32 or the input's wider type."""
        centred = features - self.mean
        centred /= self.scale
        return centred


def finite(features: Rows, rows: np.ndarray) -> np.ndarray:
    """`features[rows]`, refused if any is NaN or infinite."""
    x = features[rows]
    if not (sound := np.isfinite(x).all(axis=1)).all():
        raise FeatstoreError(
            f"The vector of row {rows[~sound][0]} is not finite. Leave such rows out."
        )
    return x
