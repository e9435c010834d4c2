"""Figures of heads, transfer and comparisons. Each takes a table and returns a Figure."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from featstore.runtime.errors import FeatstoreError
from featstore.runtime.tables import metric_title, scored_by
from featstore.studies.drawing import COLOURS, HEAT, MARKERS, panels, plain

MOST_CONFUSED, MOST_COLOURED = 30, 21
_GREY = "#8c8c8c"
_OF_SERIES = {
    "label": "",
    "split": "split ",
    "token": "",
    "seed": "seed ",
    "strengths": "strength ",
    "n_train": "trained on ",
    "n_queries": "scored on ",
}


def plot_heads(scores: pd.DataFrame) -> Figure:
    """Accuracy, or R², by layer: a panel for each kind of head in `probe(head=...)`'s table."""
    kinds = [kind for kind in ("logistic", "knn", "ridge") if (scores["head"] == kind).any()]
    figure, axes = panels(1, len(kinds), (4.0, 3.0), sharey="ridge" not in kinds)
    grids = (recipe.get("strengths", []) for recipe in scores["recipe"])
    scores = scores.assign(strengths=[_span(grid) for grid in grids])
    styles: dict[str, int] = {}
    for panel, kind in zip(axes.flat, kinds, strict=True):
        rows = scores[scores["head"] == kind]
        metric = "r2" if kind == "ridge" else "accuracy"
        varied = [name for name in _OF_SERIES if rows[name].nunique() > 1]
        for (model, *values), series in rows.groupby(["model", *varied], sort=False):
            told = (f"{_OF_SERIES[n]}{plain(v)}" for n, v in zip(varied, values, strict=True))
            _curve(panel, series, metric, ", ".join([plain(model), *told]), styles)
        _chance(panel, [0] if kind == "ridge" else rows["chance"])
        panel.set(title=scored_by(rows.iloc[0]), ylabel=f"held-out {metric_title(metric)}")
        if kind != "ridge":
            panel.set_ylim(0, 1.02)
    return _finish(figure, f"Predicting {_named(scores['label'])}")


def plot_transfer(scores: pd.DataFrame) -> Figure:
    """Another store's probes beside raw, or its heads, from `evaluate(probe="STORE:ID")`."""
    if "head" in scores and scores["head"].notna().any():
        if scores["head"].isna().any():
            raise FeatstoreError("Heads and retrieval probes have other scores. Plot each apart.")
        return plot_heads(scores)
    metrics = [n for n in ("recall_at_1", "map") if n in scores and scores[n].notna().any()]
    figure, axes = panels(1, len(metrics), (4.0, 3.0), sharey=True)
    names = [_space(record.dropna()) for _, record in scores.iterrows()]
    styles: dict[str, int] = {}
    for panel, metric in zip(axes.flat, metrics, strict=True):
        for name, series in scores.groupby(np.array(names), sort=False):
            _curve(panel, series, metric, str(name), styles)
        _chance(panel, scores["chance_map" if metric == "map" else "chance"])
        panel.set(ylabel=metric_title(metric), ylim=(0, 1.02))
    lender = _named(scores["probe_store"])
    return _finish(figure, f"Retrieving by {_named(scores['label'])} with probes from {lender}")


def plot_differences(records: pd.DataFrame) -> Figure:
    """`compare`'s paired differences by layer, with a panel for each kind of score."""
    records = records[records["measure"] != "cka"]
    titles = [f"{plain(row['label'])}, {scored_by(row)}" for _, row in records.iterrows()]
    groups = records.groupby([np.array(titles), "measure"], sort=False)
    columns = min(2, groups.ngroups)
    figure, axes = panels(-(-groups.ngroups // columns), columns, (4.0, 2.8))
    styles: dict[str, int] = {}
    for panel, ((title, measure), rows) in zip(axes.flat, groups, strict=False):
        for (one, other), series in rows.groupby(["model", "other_model"], sort=False):
            _curve(panel, series, "difference", f"{plain(one)} − {plain(other)}", styles)
        panel.axhline(0, color=_GREY, linewidth=1)
        panel.set(title=title, ylabel=f"difference in {metric_title(measure)}")
    for panel in axes.flat[groups.ngroups :]:
        panel.set_visible(False)
    return _finish(figure, "Paired differences, with 95% intervals")


def plot_cka(records: pd.DataFrame) -> Figure:
    """`compare`'s CKA as a layer × layer heatmap for every two models."""
    records = records[records["measure"] == "cka"]
    models = list(records["model"].unique())
    pairs = [(m, m) for m in models] + [
        (a, b) for i, a in enumerate(models) for b in models[i + 1 :]
    ]
    columns = min(3, len(pairs))
    figure, axes = panels(-(-len(pairs) // columns), columns, (3.4, 3.1))
    for panel, (one, other) in zip(axes.flat, pairs, strict=False):
        rows = records[(records["model"] == one) & (records["other_model"] == other)]
        square = rows.pivot(index="layer", columns="other_layer", values="cka").astype(float)
        image = panel.imshow(square, HEAT, vmin=0, vmax=1, origin="lower", aspect="auto")
        for axis, layers, model in [
            (panel.yaxis, square.index, one),
            (panel.xaxis, square.columns, other),
        ]:
            step = -(-len(layers) // 12)
            axis.set_ticks(range(len(layers))[::step], map(str, layers[::step]))
            axis.set_label_text(f"layer of {plain(model, 28)}")
        panel.set_box_aspect(1)
    for panel in axes.flat[len(pairs) :]:
        panel.set_visible(False)
    figure.colorbar(image, ax=axes, label="linear CKA", shrink=0.8 / len(axes))
    figure.suptitle(f"Similarity of layers, over {records['n_rows'].max():,} images")
    return figure


def plot_confusion(predictions: pd.DataFrame, title: str = "") -> Figure:
    """`head.predictions()` as a confusion matrix. Of many classes, those with the most errors."""
    true, predicted = predictions["true"], predictions["predicted"]
    classes = pd.Index(pd.concat([true, predicted]).unique()).sort_values()
    title = _headed(
        title, f"{(true == predicted).mean():.1%} right, of {len(true):,} held-out rows"
    )
    if len(classes) > MOST_CONFUSED:
        title += f"\nthe {MOST_CONFUSED} classes of {len(classes):,} in the most errors"
        wrong = true != predicted
        errors = pd.concat([true[wrong], predicted[wrong]]).value_counts()
        errors = errors.reindex(classes, fill_value=0)
        classes = errors.nlargest(MOST_CONFUSED).index.sort_values()
    row, column = classes.get_indexer(true), classes.get_indexer(predicted)
    counts = np.zeros((len(classes), len(classes) + (column[row >= 0] < 0).any()), int)
    np.add.at(counts, (row[row >= 0], column[row >= 0]), 1)  # −1 is the last column
    shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    side = max(3.5, 0.24 * len(classes) + 2)
    figure, [[panel]] = panels(1, 1, (side + 1.2, side - 0.3))
    image = panel.imshow(shares, "Blues", vmin=0, vmax=1)
    size = 9 if len(classes) <= 10 else 7 if counts.max() < 1000 else 5
    for (y, x), count in np.ndenumerate(counts):
        if count:
            colour = "white" if shares[y, x] > 0.55 else "black"
            panel.text(x, y, str(count), ha="center", va="center", size=size, color=colour)
    names = [plain(name, 24) for name in classes]
    panel.set_yticks(range(len(names)), names)
    across = [*names, "(any other)"][: counts.shape[1]]
    panel.set_xticks(range(len(across)), across, rotation=60, ha="right", rotation_mode="anchor")
    panel.set(xlabel="predicted", ylabel="true", title=title)
    figure.colorbar(image, ax=panel, label="share of the true class", shrink=0.6)
    return figure


def plot_predictions(predictions: pd.DataFrame, title: str = "") -> Figure:
    """A ridge head's `predictions()` against the truth."""
    figure, [[panel]] = panels(1, 1, (4.5, 3.5))
    shown = predictions.sample(min(len(predictions), 5000), random_state=0)
    panel.scatter(shown["true"], shown["predicted"], 14, COLOURS[0], alpha=0.4, linewidths=0)
    ends = [predictions["true"].min(), predictions["true"].max()]
    panel.plot(ends, ends, "--", color=_GREY, linewidth=1, label="no error")
    panel.set(xlabel="true", ylabel="predicted")
    some = f"{len(shown):,} of " * (len(shown) < len(predictions))
    return _finish(figure, _headed(title, f"{some}{len(predictions):,} held-out rows"))


def plot_map(points: pd.DataFrame, labels: pd.Series) -> Figure:
    """`layer_map`'s points, coloured by `labels`: a column of `store.labels`."""
    values = labels[points["row"]].set_axis(points.index)
    sizes = labels[points["row"].unique()].value_counts().sort_index()
    quantity = pd.api.types.is_numeric_dtype(labels) and not str(labels.name).endswith("category")
    graded = quantity and len(sizes) > len(COLOURS)
    classes = sizes.nlargest(MOST_COLOURED).index.sort_values() if not graded else sizes.index
    models = points.groupby("model", sort=False)
    columns = min(4, int(models["layer"].nunique().max()))
    heights = -(-models["layer"].nunique() // columns)
    figure, axes = panels(int(heights.sum()), columns, (3.3, 3.0))
    size = float(np.clip(5000 / points["row"].nunique(), 6, 22))
    used: list[Axes] = []
    for (model, rows), top in zip(models, heights.cumsum() - heights, strict=True):
        for panel, (layer, at) in zip(axes[top:].flat, rows.groupby("layer"), strict=False):
            own, used = values[at.index], [*used, panel]
            if len(rest := at[~own.isin(classes)]):
                panel.scatter(rest["x"], rest["y"], size / 2, "#c8c8c8", label="others", lw=0)
            if graded:
                dots = panel.scatter(at["x"], at["y"], size, own, cmap=HEAT, lw=0)
            for number, name in enumerate([] if graded else classes):
                style, chosen = _style(number), at[own == name]
                # A space keeps matplotlib from hiding a name that starts with an underscore.
                panel.scatter(
                    chosen["x"], chosen["y"], size, **style, label=f" {plain(name, 24)}", lw=0
                )
            panel.set_title(f"{plain(model, 26)}, layer {layer}", size=10)
            panel.set(xticks=[], yticks=[], xlabel=f"PC 1, {at['x_share'].iloc[0]:.0%} of variance")
            panel.set_ylabel(f"PC 2, {at['y_share'].iloc[0]:.0%}")
    for panel in axes.flat:
        panel.set_visible(panel in used)
    if graded:
        figure.colorbar(dots, ax=axes, label=plain(labels.name), shrink=0.8 / len(axes))
    most = f" (the {len(classes)} largest of {len(sizes):,})" * (len(classes) < len(sizes))
    title = f"{points['row'].nunique():,} images by {plain(labels.name)}{most}"
    return _finish(figure, title, marker_scale=(30 / size) ** 0.5)


def _space(record: pd.Series) -> str:
    control = f", {record['control']} control" if "control" in record else ""
    trained = f" for {plain(record['probe_label'])}" if "probe" in record else ""
    return f"{scored_by(record)}{trained}{control}"


def _style(number: int) -> dict[str, Any]:
    """There are 7 colours and 8 markers, so 56 series differ in one or the other."""
    return {"color": COLOURS[number % len(COLOURS)], "marker": MARKERS[number % len(MARKERS)]}


def _curve(panel: Axes, rows: pd.DataFrame, metric: str, name: str, styles: dict[str, int]) -> None:
    """A score by layer with its interval. Several scores at a layer are left unjoined."""
    rows, style = rows.sort_values("layer"), _style(styles.setdefault(name, len(styles)))
    joined = rows["layer"].is_unique and len(rows) > 1
    columns = ["layer", metric, f"{metric}_low", f"{metric}_high"]
    x, y, low, high = rows.reindex(columns=columns).to_numpy(float).T
    panel.plot(x, y, **style, markersize=4, linestyle="-" if joined else "", label=f" {name}")
    if joined:
        panel.fill_between(x, low, high, color=style["color"], alpha=0.15, linewidth=0)
    else:
        panel.vlines(x, low, high, color=style["color"], alpha=0.6)
    panel.set_xlabel("layer")
    panel.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))


def _chance(panel: Axes, levels: Any) -> None:
    for level in np.unique(np.round(np.asarray(levels, float), 3)):
        panel.axhline(level, color=_GREY, linestyle="--", linewidth=1, label=" chance")


def _finish(figure: Figure, title: str, marker_scale: float = 1) -> Figure:
    """Add the title, and below the panels one legend for all of them."""
    entries = {
        label: handle
        for panel in figure.axes
        for handle, label in zip(*panel.get_legend_handles_labels(), strict=True)
    }
    if entries:
        width, height = figure.get_size_inches()
        columns = max(1, int(width / (0.075 * max(map(len, entries)) + 0.65)))
        figure.set_size_inches(width, height + 0.2 * (len(entries) // columns))
        options = {"ncols": columns, "frameon": False, "fontsize": 9, "markerscale": marker_scale}
        figure.legend(entries.values(), entries.keys(), loc="outside lower center", **options)
    figure.suptitle(title, wrap=True)
    return figure


def _headed(title: str, line: str) -> str:
    return f"{plain(title, 56)}\n{line}" if title else line


def _named(values: pd.Series) -> str:
    return plain(", ".join(values.dropna().unique()), 60)


def _span(strengths: list[float]) -> str:
    if len(strengths) > 3:
        return f"{strengths[-1]:g} to {strengths[0]:g} ({len(strengths)})"
    return " or ".join(f"{strength:g}" for strength in strengths[::-1])
