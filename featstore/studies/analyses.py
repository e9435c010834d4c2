"""Each analysis as a function that computes what is missing and returns its numbers.

All take a store, and `study`'s keywords but `only` and `dry_run`.
"""

from dataclasses import asdict
from typing import Any

import numpy as np
import pandas as pd

from featstore.operations.embed import load_probe
from featstore.operations.options import check_choice
from featstore.runtime.errors import system_errors
from featstore.runtime.files import PathLike
from featstore.runtime.progress import notice
from featstore.store.reader import Store, open_store
from featstore.studies import tables
from featstore.studies.plan import Scope
from featstore.studies.study import run

_POINTS = 100  # of a training curve


def curves(store: PathLike | Store, **scope: Any) -> pd.DataFrame:
    """Recall@1 and mAP at each layer: raw and through each probe width, on both splits."""
    return _analyse("curves", store, **scope)


def errors(store: PathLike | Store, **scope: Any) -> pd.DataFrame:
    """The wrong neighbours among the first k, and their share in the query's content category."""
    return _analyse("errors", store, **scope)


def gallery(store: PathLike | Store, **scope: Any) -> pd.DataFrame:
    """Queries and their first wrong neighbour, through the widest probes of the deepest layer."""
    return _analyse("gallery", store, **scope)


def prefixes(store: PathLike | Store, **scope: Any) -> pd.DataFrame:
    """Scores of the widest probe's first dimensions, renormalised and by inner product."""
    return _analyse("prefixes", store, **scope)


def tokens(store: PathLike | Store, **scope: Any) -> pd.DataFrame:
    """CLS, the patch mean and the Gram matrix, raw and probed."""
    return _analyse("tokens", store, **scope)


def losses(store: PathLike | Store, **scope: Any) -> pd.DataFrame:
    """Probes trained with the focal loss and with InfoNCE."""
    return _analyse("losses", store, **scope)


def spectrum(store: PathLike | Store, **scope: Any) -> pd.DataFrame:
    """Instance and category retrieval of photographs from each λ."""
    return tables.spectrum(_analyse("spectrum", store, **scope))


def controls(store: PathLike | Store, **scope: Any) -> pd.DataFrame:
    """Probes beside a random projection, shuffled labels, and raw style without the photograph."""
    return _analyse("controls", store, **scope)


def splits(store: PathLike | Store, **scope: Any) -> pd.DataFrame:
    """Probes on unseen contents, unseen styles, unseen style categories, and both at once."""
    return _analyse("splits", store, **scope)


def training(store: PathLike | Store, scores: pd.DataFrame) -> pd.DataFrame:
    """The training loss of each probe in `scores`, as the mean `value` up to each `step`."""
    store, found = open_store(store), []
    naming = ["model", "label", "split", "layer", "dim", "seed", "probe", "unconverged"]
    for record in scores.dropna(subset="probe").drop_duplicates("probe")[naming].to_dict("records"):
        losses = load_probe(store, record["probe"]).losses
        parts = np.array_split(losses, min(_POINTS, len(losses))) if len(losses) else []
        steps = np.cumsum([len(part) for part in parts]).tolist()
        found += [
            record | {"step": s, "value": p.mean()} for s, p in zip(steps, parts, strict=True)
        ]
    return pd.DataFrame(found, columns=[*naming, "step", "value"])


@system_errors
def _analyse(
    name: str,
    store: PathLike | Store,
    *,
    device: str | None = None,
    scheduler: str | None = None,
    **scope: Any,
) -> pd.DataFrame:
    for option in scope:
        check_choice("option", option, list(asdict(Scope())))
    parts, found = run(open_store(store), Scope(**scope), [name], device, scheduler)
    for reason in parts[name].left_out:
        notice(f"Left out: {reason}")
    return tables.tidy(found[name])
