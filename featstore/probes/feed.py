"""Bringing batches of training rows to the device, from one plane or from several at once."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from featstore.retrieval.space import Rows, blocks
from featstore.runtime.transfers import upload

_MOST_PLANES = 24


def planes_that_fit(n_rows: int, width: int, device: torch.device) -> int:
    """How many planes' training rows a GPU can hold, in half its free memory. A CPU holds none."""
    if device.type != "cuda":
        return 0
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    free = torch.cuda.mem_get_info(device)[0] + cached
    return min(_MOST_PLANES, free // 2 // (4 * n_rows * width))


class Feed:
    """Gives (plane, N, feature) unit vectors for N places in `rows`.

    They are held on the device if they fit, and otherwise read for each batch.
    """

    def __init__(self, planes: Sequence[Rows], rows: np.ndarray, device: torch.device) -> None:
        self._planes, self._rows, self._device = planes, rows, device
        self.width = planes[0][rows[:1]].shape[1]
        self._held = None
        if len(planes) <= planes_that_fit(len(rows), self.width, device):
            self._held = torch.empty(len(planes), len(rows), self.width, device=device)
            for block in blocks(len(rows), 2048):
                self._held[:, block] = self._read(rows[block])

    def _read(self, rows: np.ndarray) -> Tensor:
        parts = [torch.from_numpy(plane[rows]).float() for plane in self._planes]
        return F.normalize(upload(parts, self._device), dim=-1)

    def __call__(self, batch: np.ndarray) -> Tensor:
        if self._held is None:
            return self._read(self._rows[batch])
        return self._held.index_select(1, upload([torch.from_numpy(batch)], self._device)[0])
