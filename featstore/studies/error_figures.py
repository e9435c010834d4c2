"""Figures of mistakes: layer × width heatmaps, and a gallery of wrong neighbours."""

from contextlib import closing

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.figure import Figure

from featstore.images.container import UnreadableImage
from featstore.operations.pictures import Pictures
from featstore.runtime.errors import FeatstoreError, unknown
from featstore.runtime.files import PathLike
from featstore.store.reader import Store, open_store
from featstore.studies.drawing import HEAT, facets, panels, plain, shared_seeds

MEASURES = {
    "within_category": "within-category incorrect, %",
    "other_photograph": "within-category incorrect, other photograph, %",
    "total_incorrect": "incorrect neighbours per query",
}
_ACROSS, _MOST_PAIRS, _SIDE = 5, 30, 160


def plot_errors(
    table: pd.DataFrame, measure: str = "within_category", model: str | None = None
) -> Figure:
    """One model's heatmaps, by probe and split. A dash marks a cell without errors."""
    if measure not in MEASURES:
        raise unknown("measure", measure, MEASURES)
    table, share = _one(table, "model", model), measure != "total_incorrect"
    layers = sorted(table["layer"].unique())
    dims = [0, *sorted(table["dim"].dropna().unique())]
    table = table.assign(
        row=table["label"] + " probe",
        column=table["split"] + " split",
        dim=table["dim"].fillna(0),
        value=table[measure].astype(float) * (100 if share else 1),
    )
    size = max(3.0, 1.0 + 0.37 * len(layers)), 0.9 + 0.33 * len(dims)
    figure, cells = facets(shared_seeds(table, "layer", "dim"), "probe width", size)
    top = 100 if share else table["k"].max()
    for axes, cell in cells:
        grid = cell.groupby(["dim", "layer"])["value"].mean().unstack()
        asked = cell.groupby(["dim", "layer"]).size().unstack().reindex(index=dims, columns=layers)
        values = grid.reindex(index=dims, columns=layers).to_numpy(float)
        colours = colormaps[HEAT].with_extremes(bad="0.94")
        image = axes.imshow(values, colours, vmin=0, vmax=top, aspect="auto", origin="lower")
        for i, j in np.argwhere(asked.notna()):
            text = "–" if np.isnan(values[i, j]) else f"{values[i, j]:.{0 if share else 1}f}"
            ink = "white" if values[i, j] < top / 2 else "black"
            axes.text(j, i, text, ha="center", va="center", fontsize=8, color=ink, in_layout=False)
        axes.set_xticks(range(len(layers)), layers)
        axes.set_yticks(range(len(dims)), ["raw", *map(str, dims[1:])])
        chance = f"  (chance: {100 * cell[f'chance_{measure}'].mean():.1f}%)" if share else ""
        axes.set_xlabel(f"layer{chance}")
    figure.colorbar(image, ax=figure.axes, label=MEASURES[measure], aspect=30, pad=0.01)
    figure.suptitle(f"{plain(table['model'].iloc[0])}: the first {table['k'].max()} neighbours")
    return figure


def plot_gallery(
    table: pd.DataFrame,
    store: PathLike | Store,
    model: str | None = None,
    label: str | None = None,
) -> Figure:
    """One probe label's queries, each beside its first wrong neighbour."""
    if table.empty:
        raise FeatstoreError("There is nothing to plot: no neighbour was wrong.")
    table = pick_pairs(_one(_one(table, "model", model), "label", label))
    store, across = open_store(store), min(_ACROSS, len(table))
    figure, axes = panels(-(-len(table) // across), across, (2.7, 1.95))
    for panel in axes.flat:
        panel.set_axis_off()
    with closing(Pictures()) as pictures:
        for panel, pair in zip(axes.flat, table.to_dict("records"), strict=False):
            canvas = np.full((_SIDE, 2 * _SIDE + 8, 3), 255, np.uint8)
            for left, side in ((0, "query"), (_SIDE + 8, "neighbour")):
                centre, here = left + _SIDE / 2, canvas[:, left : left + _SIDE]
                try:
                    image = pictures.image(store, pair[f"{side}_row"])
                    here[:] = np.asarray(image.resize((_SIDE, _SIDE)))
                except UnreadableImage:
                    here[:] = 235
                    panel.text(centre, _SIDE / 2, "no picture", ha="center", fontsize=8)
                names = [pair.get(f"{side}_{name}") for name in ("content", "style")]
                caption = "\n".join(plain(name, 17) for name in names if pd.notna(name))
                panel.text(centre, _SIDE + 4, caption, ha="center", va="top", fontsize=7)
            panel.imshow(canvas)
            tags = " · ".join(filter(pd.notna, [pair["content_tag"], pair["style_tag"]]))
            place = f"rank {pair['rank']}, {plain(pair['split'], 20)} split"
            panel.set_title(f"{tags}\n{place}", fontsize=8.5, pad=3)
    first = table.iloc[0]
    figure.suptitle(
        f"{plain(first['model'])}, layer {first['layer']}, {first['dim']}-D "
        f"{plain(first['label'])} probe\nquery (left) and its first wrong neighbour (right)"
    )
    return figure


def pick_pairs(table: pd.DataFrame) -> pd.DataFrame:
    """The pairs that a gallery has room for, taken from each split in turn."""
    turn = table.groupby("split").cumcount().to_numpy()
    return table.iloc[np.sort(turn.argsort(kind="stable")[:_MOST_PAIRS])]


def _one(table: pd.DataFrame, column: str, value: str | None) -> pd.DataFrame:
    values = table[column].unique().tolist()
    if value is None and len(values) > 1:
        raise FeatstoreError(f"Name a {column} to plot: {', '.join(values)}.")
    if value is not None and value not in values:
        raise unknown(column, value, values)
    return table if value is None else table[table[column] == value]
