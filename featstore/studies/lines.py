"""Line figures: scores by layer, by prefix width and along λ, and training curves."""

from collections.abc import Sequence
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from featstore.runtime.errors import FeatstoreError, unknown
from featstore.studies.drawing import (
    COLOURS,
    HEAT,
    MARKERS,
    facets,
    plain,
    question_titles,
    shared_seeds,
)

METRICS = {"recall_at_1": "Recall@1", "map": "mAP"}
_CHANCE = {"recall_at_1": "chance", "map": "chance_map"}
_X_TITLES = {"layer": "layer", "prefix": "dimensions kept", "lam": "λ (0 drawing, 1 photograph)"}
_CROSS: dict[str, Any] = {"marker": "x", "color": "black", "ls": "", "markersize": 7, "mew": 1}
_DOTTED: dict[str, Any] = {"color": "0.45", "linestyle": ":", "linewidth": 1.2}
_CONTROLS = {"random": "random projection", "shuffled": "probe on shuffled labels"}


def plot_curves(table: pd.DataFrame, metric: str = "recall_at_1") -> Figure:
    """A solid line for each probe width, raw features dashed, and chance dotted."""
    table = table.sort_values("dim", kind="stable")
    return _against_raw(table, metric, table["dim"].astype(str) + "-D probe")


def plot_losses(table: pd.DataFrame, metric: str = "recall_at_1") -> Figure:
    names = table["loss"].map({"focal": "focal loss", "infonce": "InfoNCE"})
    return _against_raw(table, metric, names)


def plot_recipes(table: pd.DataFrame, metric: str = "recall_at_1") -> Figure:
    return _against_raw(table, metric, "recipe: " + table["training"].astype(str))


def plot_controls(table: pd.DataFrame, metric: str = "recall_at_1") -> Figure:
    names = table["control"].map(_CONTROLS).fillna("probe")
    names = names.where(table["exclude_same"].isna(), "raw, own photograph excluded")
    order = ["probe", *_CONTROLS.values()]
    table = table.iloc[pd.Index(order).get_indexer(names).astype(np.uint8).argsort(kind="stable")]
    return _against_raw(table, metric, names)


def plot_tokens(table: pd.DataFrame, metric: str = "recall_at_1") -> Figure:
    return _each_with_raw(table, metric, table["token"], question_titles(table))


def plot_splits(table: pd.DataFrame, metric: str = "recall_at_1") -> Figure:
    return _each_with_raw(table, metric, table["split"] + " split", table["label"] + " retrieval")


def plot_prefixes(
    table: pd.DataFrame, metric: str = "recall_at_1", layer: Sequence[int] | None = None
) -> Figure:
    """Solid if renormalised, dashed if not. By default three layers, ending with the deepest."""
    layers = sorted(set(table["layer"]))
    spaced = [layers[max(0, len(layers) * third // 3 - 1)] for third in (1, 2, 3) if layers]
    table = table[table["layer"].isin(spaced if layer is None else layer)]
    table = table.sort_values("layer", kind="stable")
    family, dashed = "layer " + table["layer"].astype(str), ~table["renormalised"].astype(bool)
    line = family + np.where(dashed, ", inner product", ", renormalised")
    lines = table.assign(family=family, line=line, dashed=dashed, column=question_titles(table))
    return _draw(lines.assign(row=table["model"]), "prefix", metric)


def plot_spectrum(table: pd.DataFrame, metric: str = "recall_at_1", x: str = "lam") -> Figure:
    """A line for each model: along `lam` at its deepest layer, or by `layer` at the lowest λ."""
    if x not in ("lam", "layer"):
        raise unknown("axis", x, ["lam", "layer"])
    if x == "lam":
        table = table[table["layer"] == table.groupby("model")["layer"].transform("max")]
        line, row = table["model"] + ", layer " + table["layer"].astype(str), "raw CLS"
    else:
        table = table[table["lam"] == table["lam"].min()]
        line, row = table["model"], f"raw CLS at λ = {table['lam'].min():g}"
    column = np.select(
        [table["label"] == "content", table["exclude_same"].isna()],
        ["1. instance:\nits own photograph", "2. category,\nwith its own photograph"],
        "3. category,\nwithout its own photograph",
    )
    lines = table.assign(family=line, line=line, dashed=False, row=row, column=column)
    return _draw(lines, x, metric)


def plot_training(table: pd.DataFrame) -> Figure:
    """The loss against the step, a line for each layer, at the widest probe and the first seed."""
    table = table[table["dim"].eq(table["dim"].max()) & table["seed"].eq(table["seed"].min())]
    table = table.assign(row=table["model"], column=question_titles(table))
    figure, cells = facets(table, "loss", sharey=True)
    shades = ScalarMappable(Normalize(0.5, table["layer"].max() + 0.5), colormaps[HEAT])
    for axes, cell in cells:
        for _, curve in cell.groupby("probe"):
            colour = shades.to_rgba(curve["layer"].iloc[0])
            axes.plot(curve["step"], curve["value"], color=colour, linewidth=1.1)
            if curve["unconverged"].eq(True).any():
                axes.plot(curve["step"].iloc[-1], curve["value"].iloc[-1], **_CROSS)
        axes.set_yscale("log")
    key = "  (× not converged)" if table["unconverged"].eq(True).any() else ""
    figure.supxlabel(f"training step{key}", fontsize=10)
    ticks = MaxNLocator(integer=True)
    figure.colorbar(shades, ax=figure.axes, label="layer", ticks=ticks, aspect=30, pad=0.01)
    return figure


def _against_raw(table: pd.DataFrame, metric: str, names: pd.Series) -> Figure:
    raw = table["probe"].isna()
    family = names.where(~raw | table["exclude_same"].notna())
    line = family.fillna("raw " + table["token"].replace("cls", "CLS"))
    lines = table.assign(family=family, line=line, dashed=raw, column=question_titles(table))
    return _draw(lines.assign(row=table["model"]), "layer", metric)


def _each_with_raw(table: pd.DataFrame, metric: str, family: pd.Series, column: Any) -> Figure:
    raw = table["probe"].isna()
    line = family + np.where(raw, ", raw", ", probed")
    lines = table.assign(family=family, line=line, dashed=raw, row=table["model"], column=column)
    return _draw(lines, "layer", metric)


def _draw(table: pd.DataFrame, x: str, metric: str) -> Figure:
    """A panel for each `row` and `column`, and a line for each `line`, coloured by `family`."""
    if metric not in METRICS:
        raise unknown("metric", metric, METRICS)
    point = ["row", "column", "line", x, "seed"]
    table = table.drop_duplicates([*point, "probe", metric], ignore_index=True)
    if table.duplicated(point).any():
        raise FeatstoreError(
            "The table has several scores for one point of a line. Keep one recipe, token and "
            "width, or use the table that the matching analysis returns."
        )
    table = shared_seeds(table, x, "line")
    figure, cells = facets(table, METRICS[metric], sharey=True)
    families = table["family"].dropna().unique()
    looks = dict(zip(families, zip(cycle(COLOURS[:-1]), cycle(MARKERS)), strict=False))
    bounds = [f"{metric}_low", f"{metric}_high"]
    table, legend, marks = table.sort_values("dashed", kind="stable"), {}, {}
    for axes, cell in cells:
        numbers = cell.reindex(columns=[metric, *bounds, _CHANCE[metric]]).astype(float)
        numbers["unconverged"], levels = cell["unconverged"].eq(True), list[float]()
        for line, rows in cell.groupby("line", sort=False):
            points = numbers.loc[rows.index].groupby(rows[x].astype(float)).mean()
            colour, marker = looks.get(rows["family"].iloc[0], ("black", "."))
            legend[line] = _line(axes, points, metric, colour, marker, rows["dashed"].iloc[0])
            if len(flagged := points[metric][points["unconverged"] > 0]):
                axes.plot(flagged.index, flagged, **_CROSS, zorder=4)
                marks["not converged"] = Line2D([], [], **_CROSS)
            # Questions with different galleries have different chance levels.
            chance = points[_CHANCE[metric]]
            if all(abs(chance.mean() - level) > 0.005 for level in levels):
                levels.append(chance.mean())
                own: Any = {"color": colour} if cell["split"].nunique() > 1 else {}
                if len(chance) > 1:
                    axes.plot(chance.index, chance, **_DOTTED | own)
                else:
                    axes.axhline(levels[-1], **_DOTTED | own)
        _scale(axes, x, sorted(table[x].astype(float).unique()))
    order = table.assign(at=pd.Index(families).get_indexer(table["family"]) % (len(families) + 1))
    legend = {
        line: legend[line] for line in order.sort_values("at", kind="stable")["line"].unique()
    }
    legend |= {"chance": Line2D([], [], **_DOTTED)} | marks
    across = max(2, int(figure.get_figwidth() / (0.8 + 0.075 * max(map(len, legend)))))
    labels = [plain(line, 50) for line in legend]
    figure.legend(
        legend.values(), labels, loc="outside lower center", ncols=across, frameon=False, fontsize=9
    )
    return figure


def _line(
    axes: Axes, points: pd.DataFrame, metric: str, colour: str, marker: str, dashed: bool
) -> Line2D:
    low, high = points[f"{metric}_low"], points[f"{metric}_high"]
    if len(points) > 1:
        axes.fill_between(points.index, low, high, color=colour, alpha=0.12, linewidth=0)
    else:
        axes.vlines(points.index, low, high, color=colour, alpha=0.4, linewidth=3)
    look: Any = {"linestyle": "--", "markerfacecolor": "white"} if dashed else {}
    return axes.plot(points[metric], color=colour, marker=marker, markersize=4, lw=1.4, **look)[0]


def _scale(axes: Axes, x: str, values: list[float]) -> None:
    axes.set_ylim(-0.03, 1.03)
    axes.grid(axis="y", color="0.92")
    axes.set_axisbelow(True)
    if x == "prefix":
        axes.set_xscale("log", base=2)
    if x != "lam":
        ticks = values[:: -(-len(values) // 12)]
        axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    else:
        axes.set_xlim(min(0, values[0]) - 0.04, max(1, values[-1]) + 0.04)
    if axes.get_subplotspec().is_last_row():  # type: ignore[union-attr]
        axes.set_xlabel(_X_TITLES[x])
