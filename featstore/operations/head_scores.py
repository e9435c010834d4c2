"""A head's outcome as score records, with chance and 95% intervals."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from featstore.labels.text import NUMBER, all_match, as_numbers, as_text
from featstore.operations.scorer import Question, Scorer
from featstore.probes.head import Head, Outcome
from featstore.probes.splits import split_units
from featstore.retrieval.intervals import interval
from featstore.retrieval.task import Task
from featstore.runtime.errors import FeatstoreError
from featstore.store.format import Slot
from featstore.store.reader import Store

RELATED = ("content", "style")
"""Rows that share one of these labels were made from one picture."""
_Z = 1.959964


def targets(store: Store, label: str, head: str) -> pd.Series:
    """What the head predicts, for every row: the label's values, which ridge needs as numbers."""
    if head != "ridge":
        return store.labels[label]
    texts = as_text(store.label_text[label])
    numbers = as_numbers(texts).astype(float) if all_match(texts, NUMBER) else None
    if numbers is None or np.isinf(numbers).any():
        raise FeatstoreError(
            f"A ridge head predicts a number, and {label} holds other values. Name a numeric "
            "label with --label, or use --head logistic."
        )
    return pd.Series(numbers)


def resampled(scorer: Scorer, question: Question, rows: np.ndarray) -> list[np.ndarray]:
    """What a head's interval resamples. Not its classes: it is asked about just those."""
    names = dict.fromkeys([*split_units(question.split or "rows"), *RELATED])
    units = [scorer.files[rows]]
    for name in (n for n in names if n != question.label and n in scorer.store.label_text):
        codes = scorer.codes(name)[rows]
        units.append(np.where(codes < 0, -1 - units[0], codes))
    return units


def head_records(
    scorer: Scorer,
    slot: Slot,
    question: Question,
    head: Head,
    rows: np.ndarray,
    outcome: Callable[[], Outcome],
) -> list[dict[str, Any]]:
    """One record, or one for each group of `by`. `outcome` is called unless they are saved."""
    kind = head.settings["head"]

    def compute() -> list[dict[str, Any]]:
        found, places = outcome(), pd.Series(np.arange(len(rows)))
        groups: Any = [(None, places)]
        if question.by:
            values = scorer.store.labels[question.by].iloc[rows].reset_index(drop=True)
            groups = places.groupby(values, dropna=False)
        return [
            {"head": kind, "strength": head.settings.get("strength"), "group": value}
            | _measure(found.take(at.to_numpy()), head, resampled(scorer, question, rows[at]))
            for value, at in groups
        ]

    codes = np.full(len(scorer.store), -1) if kind == "ridge" else scorer.codes(question.label)
    probe: Any = head  # it has all that names a probe in a record
    return scorer.once("score", slot, question, Task(codes, rows, rows), probe, compute, RELATED)


def _measure(outcome: Outcome, head: Head, units: list[np.ndarray]) -> dict[str, Any]:
    scores, n, truth = outcome.scores().dropna(axis=1), len(outcome.rows), outcome.truth
    record: dict[str, Any] = {"r2": None} if not head.classes else {}
    record |= scores.mean().to_dict()
    for name, (low, high) in zip(scores, interval(scores.to_numpy(), units).T, strict=True):
        if head.classes:
            # Resampling rows that are all right gives 1 to 1, however few they are.
            least, most = _wilson(record[name], n)
            low, high = np.fmin(low, least), np.fmax(high, most)
        record |= {f"{name}_low": low, f"{name}_high": high}
    if not head.classes:
        return record | {
            "rmse": np.sqrt(np.square(outcome.predicted - truth).mean()),
            "chance_mae": np.abs(truth - np.median(truth)).mean(),
            "n_queries": n,
        }
    by_class = scores["accuracy"].groupby(truth)
    return record | {
        "balanced_accuracy": by_class.mean().mean(),
        "chance": by_class.size().max() / n,
        "chance_balanced": 1 / by_class.ngroups,
        "n_queries": n,
        "n_unknown": (truth >= len(head.classes)).sum(),
    }


def _wilson(share: float, n: int) -> np.ndarray:
    reach = _Z * np.sqrt(n * share * (1 - share) + _Z**2 / 4)
    return np.clip((n * share + _Z**2 / 2 + np.array([-reach, reach])) / (n + _Z**2), 0, 1)
