"""Ridge regression in closed form, from sums that one pass over the rows collects."""

from collections.abc import Iterator, Sequence

import numpy as np

from featstore.probes.head import Fit
from featstore.retrieval.space import Rows, blocks


def ridge_path(
    features: Rows, rows: np.ndarray, targets: np.ndarray, strengths: Sequence[float]
) -> Iterator[Fit]:
    """For each strength, the minimum of Σ (w·x + b − y)² + strength · ‖w‖², in float64.

    `features` are standardised already, and `targets` is (len(rows),).
    """
    level, width = targets.mean(), features[rows[:1]].shape[1]
    products, total, cross = np.zeros((width, width)), np.zeros(width), np.zeros(width)
    for block in blocks(len(rows), 2048):
        x = features[rows[block]].astype(np.float64)
        products += x.T @ x
        total += x.sum(axis=0)
        cross += (targets[block] - level) @ x
    mean = total / len(rows)
    spectrum, basis = np.linalg.eigh(products - np.outer(total, mean))
    for strength in strengths:
        weight = basis @ (cross @ basis / (spectrum.clip(0) + strength))
        yield Fit(weight[None], np.array([level - weight @ mean]))
