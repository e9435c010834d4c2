"""Rows of a matrix, transformed once and kept in memory."""

import numpy as np

from featstore.retrieval.space import Rows, blocks

_IN_MEMORY = 512 * 2**20


class Held:
    """Gives `rows` of `features`, by their own numbers. Too many to hold are read each time."""

    def __init__(self, features: Rows, rows: np.ndarray) -> None:
        self._values, self._place = features, np.arange(rows.max() + 1)
        first = features[rows[:1]]
        if first.nbytes * len(rows) <= _IN_MEMORY:
            values = np.empty((len(rows), first.shape[1]), first.dtype)
            for block in blocks(len(rows), 4096):
                values[block] = features[rows[block]]
            self._values = values
            self._place[rows] = np.arange(len(rows))

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        return self._values[self._place[rows]]
