"""What every figure shares: colours, sizes, and labels that stay text."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from featstore.runtime.errors import FeatstoreError
from featstore.runtime.tables import printable

COLOURS = ["#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#000000"]
"""Okabe and Ito's, which colour-blind readers can tell apart. Vary `MARKERS` along with them."""
MARKERS = ["o", "s", "^", "D", "v", "P", "X", "*"]
HEAT = "cividis"
_HELD_OUT = {
    "instance": "instance split: unseen contents",
    "style": "style split: unseen styles",
    "rows": "rows split: unseen images",
}


@dataclass(frozen=True, eq=False)
class Exhibit:
    """One figure of the report, with the numbers behind it."""

    section: str
    name: str
    """The stem of its files. The report makes it safe and unique."""
    caption: str
    figure: Figure
    table: pd.DataFrame


def panels(
    rows: int, columns: int, size: tuple[float, float] = (3.3, 2.6), **sharing: Any
) -> tuple[Figure, np.ndarray]:
    """A figure outside pyplot, and its axes as (rows, columns). `size` is each one's, in inches."""
    figure = Figure((max(size[0] * columns, 5.5), size[1] * rows + 0.9), layout="constrained")
    axes = figure.subplots(rows, columns, squeeze=False, **sharing)
    for panel in axes.flat:
        panel.spines[["top", "right"]].set_visible(False)
        panel.tick_params(labelsize=9)
    return figure, axes


def plain(label: object, most: int = 40) -> str:
    """A user's label as matplotlib should show it: no formula, one line, shortened if long."""
    text = printable(str(label)).replace("\n", " ")
    if len(text) > most:
        text = f"{text[: most // 2]}…{text[-(most - most // 2 - 1) :]}"
    return text.replace("$", r"\$")


def facets(
    table: pd.DataFrame,
    measure: str,
    size: tuple[float, float] = (3.3, 2.6),
    **sharing: Any,
) -> tuple[Figure, list[tuple[Axes, pd.DataFrame]]]:
    """A titled panel for each `row` and `column` of the table, with its part of the table."""
    if table.empty:
        raise FeatstoreError("There is nothing to plot: the table is empty.")
    rows, columns = table["row"].unique(), sorted(table["column"].unique())
    figure, axes = panels(len(rows), len(columns), size, **sharing)
    cells = []
    for (i, j), panel in np.ndenumerate(axes):
        if i == 0:
            panel.set_title("\n".join(map(plain, columns[j].split("\n")[:3])), fontsize=10)
        if j == 0:
            panel.set_ylabel(f"{plain(rows[i], 30)}\n{measure}")
        if len(cell := table[(table["row"] == rows[i]) & (table["column"] == columns[j])]):
            cells.append((panel, cell))
        else:
            panel.text(0.5, 0.5, "not computed", ha="center", transform=panel.transAxes)
            panel.set_xticks([])
    return figure, cells


def question_titles(table: pd.DataFrame) -> pd.Series:
    held = table["split"].map(lambda split: _HELD_OUT.get(split, f"{split} split"), "ignore")
    return table["label"] + " retrieval\n" + held.fillna("all rows").astype(str)


def shared_seeds(table: pd.DataFrame, x: str, series: str) -> pd.DataFrame:
    """At each `x` of a panel, only the seeds that every series has there, if there are any.

    A seed decides the held-out rows, so means over different seeds cannot be read side by side.
    """
    place = ["row", "column", x]
    having = table.groupby([*place, "seed"], dropna=False)[series].transform("nunique")
    table = table.assign(shared=having == table.groupby(place)[series].transform("nunique"))
    return table[table["shared"] | ~table.groupby(place)["shared"].transform("any")]
