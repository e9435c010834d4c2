"""Splits of a store's rows. They are saved, so that adding images moves no value across."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from featstore.labels.tables import label_name
from featstore.labels.text import TEXT, as_text
from featstore.probes import splits
from featstore.probes.splits import Sides
from featstore.runtime.errors import FeatstoreError, counted, some
from featstore.runtime.files import digest_json
from featstore.runtime.progress import notice
from featstore.store.format import DIGEST
from featstore.store.reader import Store

_COMMON = 5  # rows of a value, for a fifth of them to be held out
_UNSAVED = pd.Series([], pd.Index([], TEXT), bool)


def split_name(store: Store, split: str) -> str:
    """The split's one name, once it is known that the store has the label it needs."""
    name = {"content": "instance"}.get(label_name(split), label_name(split))
    name = splits.JOINT if split.lower() == splits.JOINT else name
    if lacking := [unit for unit in splits.split_units(name) if unit not in store.manifest.labels]:
        raise FeatstoreError(
            f"The split {split!r} needs the label {lacking[0]!r}, which the store lacks. Use "
            f"`rows`, or one of its labels: {some(store.manifest.labels, 30)}."
        )
    return name


def split_rows(
    store: Store, split: str, label: str, seed: int, *, final: bool, numeric: bool = False
) -> Sides:
    """A split's two sides. If `final`, it is saved, and anything odd about it is announced.

    `numeric` says that the label is a quantity, whose values need not be classes.
    """
    if split == splits.JOINT:
        return _jointly(split_rows(store, s, label, seed, final=final) for s in splits.JOINT_PARTS)
    table = store.label_text
    if split == "rows" and (unit := "partition") in table and table[unit].notna().any():
        sides = splits.follow_partition(table[unit])
    else:
        unit, units, groups = _units(store, split, label, numeric)
        name, start = _file(split, unit, seed), _UNSAVED
        if numeric and split == "rows":
            # Pooling rare values draws another split, which must not pass for that of the classes.
            own, rare = _file("rows of a quantity", unit, seed), units.notna() & groups.isna()
            if rare.any() or len(store.saved.split(own)):
                shared = store.saved.split(name)
                name, start = own, shared[shared.index.isin(units[~rare])]
        sides = splits.sides_of(units, _held_out(store, name, units, groups, seed, start, final))
    if final:
        _announce(store, sides, split, label, unit)
    return sides


def split_again(
    store: Store, split: str, label: str, seed: int, rows: np.ndarray, *, numeric: bool
) -> Sides:
    """The split's rule applied to its own training `rows`, for validation. Masks over `rows`."""
    if split == splits.JOINT:
        parts = splits.JOINT_PARTS
        return _jointly(split_again(store, s, label, seed, rows, numeric=numeric) for s in parts)
    units, groups = (column.iloc[rows] for column in _units(store, split, label, numeric)[1:])
    return splits.sides_of(units, splits.hold_out(units, groups, seed, _UNSAVED)[0])


def _file(split: str, unit: str, seed: int) -> str:
    return f"split-{digest_json([split, unit, seed])[:16]}.parquet"


def _jointly(parts: Iterable[Sides]) -> Sides:
    one, other = parts
    return Sides(one.train & other.train, one.held_out & other.held_out)


def _units(store: Store, split: str, label: str, numeric: bool) -> tuple[str, pd.Series, pd.Series]:
    """The label that a split is saved under, what it keeps together, and within which groups."""
    table, digests = store.label_text, store.row_table[DIGEST]
    unit, *grouping = splits.split_labels(split, label)
    groups = table.get(grouping[0] if grouping else None, pd.Series("", table.index))
    if split != "rows":
        units = as_text(table[unit]).rename(unit)
        splits.check_nested(units, groups.rename(f"{unit}_category"))
        return unit, units, groups
    # Images are told apart by their bytes, so exact duplicates fall on one side.
    units = digests.where(digests != "", table["path"]).where(groups.notna())
    if numeric:  # one by one, a quantity's rare values would never be held out: they form a group
        groups = groups.where(groups.map(groups.value_counts()) >= _COMMON)
    return label, units, groups


def _announce(store: Store, sides: Sides, split: str, label: str, unit: str) -> None:
    """Say which rows the split leaves out, and what it lets through to both sides."""
    table, digests = store.label_text, store.row_table[DIGEST]
    if neither := int((~sides.train & ~sides.held_out).sum()):
        why = "validation rows, or no partition" if unit == "partition" else f"no {unit}"
        notice(f"On neither side of the {split} split: {counted(neither, 'row')} ({why}).")
    if leaked := digests[sides.held_out & (digests != "")].isin(digests[sides.train]).sum():
        notice(f"{leaked:,} held-out rows of the {split} split have an exact copy in training.")
    member = label.removesuffix("_category")
    if split == "rows" and member != label and member in table:
        values = table[member].dropna()
        if values[sides.held_out[values.index]].isin(values[sides.train[values.index]]).any():
            notice(
                f"The rows split has images of the same {member} on both sides, which makes "
                f"{label} easier. --split {member} keeps each on one side."
            )


def _held_out(
    store: Store,
    name: str,
    units: pd.Series,
    groups: pd.Series,
    seed: int,
    start: pd.Series,
    final: bool,
) -> pd.Series:
    """The choices saved as `name`, or else those of `start`, extended to every unit."""

    def extend(earlier: pd.Series) -> tuple[pd.Series, bool]:
        return splits.hold_out(units, groups, seed, earlier if len(earlier) else start)

    held, balanced = extend(earlier := store.saved.split(name))
    if final and len(held) > len(earlier):
        with store.saved.lock():
            held, balanced = extend(store.saved.split(name))
            store.saved.write_split(name, held)
    if final and not balanced:
        notice(
            "This split was saved before the labels or rows changed, and no longer holds out a "
            "fifth of each group. Another --seed draws a new one."
        )
    return held
