"""Score records as the figures take them, and which of them belong to which analysis."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import pandas as pd

from featstore.probes.recipe import Recipe
from featstore.probes.splits import JOINT

_OPTIONAL = [
    *("recipe", "steps", "n_train", "control", "unconverged", "probe_label", "seed", "sample"),
    *("query", "gallery", "exclude_same", "by", "group", "final_norm", "n_queries", "n_left_out"),
]
_QUESTION = ["model", "token", "label", "split", "seed", "query", "gallery", "final_norm"]
_IDENTITY = [
    *_QUESTION,
    *("layer", "dim", "exclude_same", "by", "group", "probe_label", "control", "loss", "training"),
    *("k", "prefix", "renormalised", "query_row"),
]
_SPECTRUM_SIDES = [["not original", "original"], ["lam < 1", "lam == 1"]]
_FURTHER_SPLITS = ["style_category", JOINT]


def tidy(records: pd.DataFrame) -> pd.DataFrame:
    """Retrieval records, one for each question, with `loss` and `training` spelled out.

    Of several answers to one question, the one from the most rows is kept.
    """
    table = records.assign(**{name: None for name in _OPTIONAL if name not in records})
    if "head" in table:
        table = table[table["head"].isna()]
    table = table[table["probe"].isna() | table["probe"].astype(str).str.fullmatch(r"p\w+")]
    # Without a split, a seed only draws a sample of the same queries.
    table = table.assign(seed=table["seed"].where(table["split"].notna()))
    described = [_training(*each) for each in zip(*map(table.get, _OPTIONAL[:3]), strict=True)]
    table = table.assign(
        loss=[loss for loss, _ in described], training=[training for _, training in described]
    )
    fullest = table.sort_values(["n_queries", "n_left_out"], ascending=[False, True], kind="stable")
    if "map" in table:
        fullest = fullest.sort_values("map", key=pd.isna, kind="stable")
    kept = fullest.drop_duplicates([name for name in _IDENTITY if name in table])
    return kept.sort_index().reset_index(drop=True)


def _training(recipe: Any, steps: Any, n_train: Any) -> tuple[Any, Any]:
    """A probe's loss, and its recipe in words."""
    if not isinstance(recipe, dict):
        return None, None
    usual = asdict(Recipe())
    changes = [
        f"{k} {v}" for k, v in recipe.items() if k not in ("loss", "tuned") and v != usual[k]
    ]
    if steps and steps != Recipe().n_steps(n_train):
        changes.append(f"{steps} steps")
    return recipe["loss"], ", ".join(["tuned" if recipe.get("tuned") else "study", *changes])


def whole(table: pd.DataFrame) -> pd.DataFrame:
    """The records for a store's usual queries and gallery, ungrouped, by a probe's own label."""
    sides = table[["query", "gallery"]]
    usual = sides.isna().all(axis=1) | sides.eq(_SPECTRUM_SIDES[0]).all(axis=1)
    own = table["probe"].isna() | table["probe_label"].eq(table["label"])
    return table[usual & own & table["by"].isna()]


def curves(table: pd.DataFrame) -> pd.DataFrame:
    chosen = _plain(table)
    chosen = chosen[chosen["token"].eq("cls") | ~chosen["token"].eq("cls").any()]
    return chosen[~chosen["split"].isin(_FURTHER_SPLITS)] if len(splits(table)) else chosen


def tokens(table: pd.DataFrame) -> pd.DataFrame:
    return one_width(_plain(table), lambda rows: _varying(rows, "token"))


def splits(table: pd.DataFrame) -> pd.DataFrame:
    def further(rows: pd.DataFrame) -> pd.DataFrame:
        labels = rows["label"][rows["split"].isin(_FURTHER_SPLITS)]
        return _varying(rows[rows["label"].isin(labels)], "split")

    return one_width(_plain(_cls(table[table["split"].notna()])), further)


def losses(table: pd.DataFrame) -> pd.DataFrame:
    return one_width(_plain(_cls(table), any_loss=True), lambda rows: _varying(rows, "loss"))


def recipes(table: pd.DataFrame) -> pd.DataFrame:
    return one_width(_plain(_cls(table)), lambda rows: _varying(rows, "training"))


def controls(table: pd.DataFrame) -> pd.DataFrame:
    def controlled(rows: pd.DataFrame) -> pd.DataFrame:
        return rows.merge(rows.loc[rows["control"].notna(), _QUESTION].drop_duplicates())

    chosen = whole(_cls(table[table["loss"].ne("infonce")]))
    raw = chosen["probe"].isna() & chosen["exclude_same"].eq("content")
    return one_width(chosen[chosen["exclude_same"].isna() | raw], controlled)


def spectrum(table: pd.DataFrame) -> pd.DataFrame:
    sides = table[["query", "gallery"]]
    usual = sides.eq(_SPECTRUM_SIDES[0]).all(axis=1) | sides.eq(_SPECTRUM_SIDES[1]).all(axis=1)
    raw = table["probe"].isna() & table["split"].isna() & table["token"].eq("cls")
    asked = table["label"].isin(["content", "content_category"]) & table["by"].eq("lam")
    excluded = table["exclude_same"].isna() | table["exclude_same"].eq("content")
    chosen = table[usual & raw & asked & excluded & table["group"].notna()]
    return chosen.assign(lam=chosen["group"].astype(float))


def _plain(table: pd.DataFrame, *, any_loss: bool = False) -> pd.DataFrame:
    """Probes and raw features, without controls. InfoNCE is kept only where it is the one loss."""
    chosen = whole(table)
    chosen = chosen[chosen["control"].isna() & chosen["exclude_same"].isna()]
    if any_loss or not chosen["loss"].eq("focal").any():
        return chosen
    return chosen[chosen["loss"].ne("infonce")]


def _cls(table: pd.DataFrame) -> pd.DataFrame:
    return table[table["token"].eq("cls")]


def one_width(
    table: pd.DataFrame, choose: Callable[[pd.DataFrame], pd.DataFrame] = lambda rows: rows
) -> pd.DataFrame:
    """What `choose` keeps of the raw records and one width's: the widest with the most probes."""
    widths = sorted(table["dim"].dropna().unique(), reverse=True)
    each = (choose(table[table["dim"].fillna(dim).eq(dim)]) for dim in widths or [0])
    return max(each, key=lambda rows: rows["probe"].nunique())


def _varying(table: pd.DataFrame, column: str) -> pd.DataFrame:
    """The questions that were answered with more than one value of `column`."""
    key = [name for name in ("label", "split") if name != column]
    return table[table.groupby(key, dropna=False)[column].transform("nunique") > 1]
