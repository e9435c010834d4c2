"""The study's splits: a fifth of a label's values, within each category, are held out."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import xxhash

from featstore.runtime.errors import FeatstoreError, some

JOINT, JOINT_PARTS = "instance+style", ("instance", "style")
"""Holds out the rows that both parts do, and trains on those that neither does."""

_CATEGORY = {"content": "content_category", "style": "style_category"}
_PARTITIONS = {"train": 0, "training": 0, "val": 1, "valid": 1, "validation": 1, "test": 2}


@dataclass(frozen=True, eq=False)
class Sides:
    """Which rows train, and which are held out, each (image,) bool. A row may be in neither."""

    train: np.ndarray
    held_out: np.ndarray


def default_split(label: str) -> str:
    return {"content": "instance", "style": "style"}.get(label, "rows")


def split_labels(split: str, label: str) -> list[str]:
    """The labels that decide a split: the one held out by, then the one that groups its values."""
    if split == "rows":
        return ["partition", label]
    if split == JOINT:
        return [name for part in JOINT_PARTS for name in split_labels(part, label)]
    unit = "content" if split == "instance" else split
    return [unit, _CATEGORY[unit]] if unit in _CATEGORY else [unit]


def split_units(split: str) -> list[str]:
    """The labels whose values a split keeps on one side."""
    parts = JOINT_PARTS if split == JOINT else [] if split == "rows" else [split]
    return [split_labels(part, "")[0] for part in parts]


def hold_out(
    units: pd.Series, groups: pd.Series, seed: int, earlier: pd.Series
) -> tuple[pd.Series, bool]:
    """Whether each distinct unit is held out, indexed by unit. `earlier` choices stand.

    Also gives whether they leave each group with its fifth. Units are ordered by a seeded hash
    of their text, so row order plays no part.
    """
    table = pd.DataFrame({"unit": units, "group": groups}).dropna(subset="unit")
    table = table.sort_values("group").drop_duplicates("unit").set_index("unit")
    table["held"] = earlier.reindex(table.index).astype(float)
    by_group = table.groupby("group", dropna=False)["held"]
    n = by_group.transform("size")
    table["places"] = np.minimum(np.maximum(1, (0.2 * n).round()), n - 1) - by_group.transform(
        "sum"
    )
    new = table[table["held"].isna()]
    draws = [xxhash.xxh3_64_intdigest(unit.encode(), seed) for unit in new.index.tolist()]
    new = new.iloc[np.argsort(np.array(draws, np.uint64))]
    chosen = new.groupby("group", dropna=False).cumcount() < new["places"]
    n_new = n - by_group.transform("count")
    return pd.concat([earlier, chosen]).astype(bool), bool(table["places"].between(0, n_new).all())


def sides_of(units: pd.Series, held: pd.Series) -> Sides:
    side = np.append(held.to_numpy(np.int64), -1)[held.index.get_indexer(units)]
    return Sides(side == 0, side == 1)


def check_nested(units: pd.Series, groups: pd.Series) -> None:
    """A value in two categories is most likely two things with one name."""
    pairs = pd.concat([units, groups], axis=1).dropna().drop_duplicates()
    if len(shared := pairs[pairs[units.name].duplicated(keep=False)]):
        value = shared[units.name].iloc[0]
        raise FeatstoreError(
            f"The {units.name} {value!r} is in more than one {groups.name}: "
            f"{some(shared[groups.name][shared[units.name] == value])}. "
            f"Give each {units.name} a name of its own, and run `featstore extract` again."
        )


def follow_partition(partition: pd.Series) -> Sides:
    """Train on `train`; hold out `test`, or `val` where there is no test."""
    side = partition.str.lower().map(_PARTITIONS)
    if len(strange := partition[side.isna() & partition.notna()].unique()):
        raise FeatstoreError(
            f"partition holds {some(strange)}, where train, val or test was expected. "
            "Correct those labels, or rename the column."
        )
    return Sides((side == 0).to_numpy(), (side == max(1, side.max())).to_numpy())
