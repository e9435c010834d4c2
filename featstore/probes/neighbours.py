"""The weighted kNN classifier of DINO's evaluation.

The search is torch's, since on macOS FAISS cannot share a process with the logistic head.
"""

import numpy as np
import torch

from featstore.retrieval.space import Space, blocks
from featstore.runtime.devices import choose_device
from featstore.runtime.products import linear, true_float32


class Voters(Space):
    """The training rows, as a gallery."""

    @true_float32()
    def votes(
        self,
        directions: np.ndarray,
        classes: np.ndarray,
        device: str | None,
        k: int,
        temperature: float,
    ) -> np.ndarray:
        """Each class's share of exp(cosine / temperature) over a query's k nearest rows.

        `directions` are (query, feature) unit vectors, `classes` has each voter's code, and the
        result is (query, class).
        """
        queries = np.column_stack([directions - self._mean, -np.ones(len(directions))])
        asked = torch.from_numpy(queries).float().to(choose_device(device))
        closeness, columns = asked.new_empty(len(asked), 0), asked.new_empty(len(asked), 0).long()
        for block in blocks(len(classes), 8192):
            points = torch.from_numpy(self.points[block]).to(asked.device)
            found = linear(asked, points).topk(min(k, len(points)), sorted=False)
            closeness = torch.cat([closeness, found.values], 1)
            closeness, kept = closeness.topk(min(k, closeness.shape[1]))
            columns = torch.cat([columns, found.indices + block.start], 1).gather(1, kept)
        # Closeness is the cosine less a constant for each query, which the softmax removes.
        weights = (closeness.cpu().double() / temperature).softmax(1)
        voters = torch.from_numpy(classes[columns.cpu().numpy()]).long()
        shares = weights.new_zeros(len(asked), classes.max() + 1)
        return shares.scatter_add_(1, voters, weights).numpy()
