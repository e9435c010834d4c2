"""`layer_map`: a layer's rows on their first two principal components."""

import numpy as np
import pandas as pd

from featstore.operations.compare import sample_rows
from featstore.operations.options import OneOrMore, as_ints, as_list
from featstore.operations.scorer import Scorer, check_seed
from featstore.retrieval.space import unit
from featstore.runtime.errors import FeatstoreError
from featstore.runtime.files import PathLike
from featstore.store.reader import Store, open_store


def layer_map(
    store: PathLike | Store,
    *,
    model: OneOrMore[str] = None,
    layer: OneOrMore[int] = None,
    token: str = "cls",
    final_norm: bool = False,
    max_rows: int | None = 2000,
    seed: int = 42,
) -> pd.DataFrame:
    """A seeded sample of rows, made unit length, in each layer's own best plane.

    Gives `model`, `layer`, `row`, `x`, `y`, and the share of the variance along each axis as
    `x_share` and `y_share`. Left out, `model` and `layer` mean every one.
    """
    from scipy.linalg import eigh

    check_seed(seed)
    scorer = Scorer(open_store(store), as_list(model), as_ints("layer", layer), token, final_norm)
    rows, parts = sample_rows(scorer.usable, max_rows, seed), []
    for slot in scorer.slots:
        x = unit(scorer.features(slot)[rows], rows)
        x -= x.mean(axis=0)
        if min(x.shape) < 2:
            raise FeatstoreError(f"A map needs 2 rows and 2 features; {slot} gives {x.shape}.")
        products = x @ x.T if len(x) < x.shape[1] else x.T @ x
        values, axes = eigh(products, subset_by_index=[len(products) - 2, len(products) - 1])
        points = axes * np.sqrt(values.clip(0)) if len(x) < x.shape[1] else x @ axes
        points *= np.where((points**3).sum(axis=0) < 0, -1, 1)  # an axis has no sign of its own
        shares = values.clip(0) / (np.trace(products) or 1)
        found = {"row": rows, "x": points[:, 1], "y": points[:, 0]}
        found |= {"x_share": shares[1], "y_share": shares[0]}
        parts.append(pd.DataFrame({"model": slot.model, "layer": slot.layer} | found))
    return pd.concat(parts, ignore_index=True)
