"""`index`: build approximate indexes, and measure their recall."""

import pandas as pd

from featstore.operations.options import OneOrMore
from featstore.operations.search import targets
from featstore.operations.searcher import Searcher
from featstore.runtime.errors import FeatstoreError, system_errors
from featstore.runtime.files import PathLike
from featstore.runtime.progress import notice
from featstore.store.reader import Store, open_store

_REPORTED = ("n_rows", "recall_at_10", "n_queries", "target", "lists", "visited")


@system_errors
def index(
    store: PathLike | Store,
    *,
    model: OneOrMore[str] = None,
    layer: OneOrMore[int] = None,
    token: str | None = None,
    final_norm: bool = False,
    probe: str | None = None,
    recall: float | None = None,
) -> pd.DataFrame:
    """Build the index that `search(approximate=True)` uses; one row an index.

    An index that is saved and current is only reported. `recall_at_10` is the share of the exact
    ten neighbours that it finds, for `n_queries` stored rows that it was not tuned on.

    Args:
        store: A store or its path.
        model: By default every stored model.
        layer: By default every stored layer.
        token: `cls` (the default), `patch_mean` or `gram`.
        final_norm: Index the features after the model's final norm.
        probe: A saved probe's id. It decides the model, layer and token.
        recall: The recall to tune for. By default that of the earlier index, or 0.98.
    """
    if recall is not None and not 0 < recall <= 1:
        raise FeatstoreError(f"--recall must be above 0 and at most 1; got {recall}.")
    store, records = open_store(store), []
    for target in targets(Searcher(), store, model, layer, token, final_norm, probe):
        path, _, _, record = Searcher().saved_index(store, target, recall)
        if 2 * record["visited"] > record["lists"]:
            notice(f"The index of {target.slot} reads most rows, and gains little on exact search.")
        measured = {name: record[name] for name in _REPORTED}
        records.append(target.record | measured | {"bytes": path.stat().st_size, "file": str(path)})
    return pd.DataFrame(records)
