"""The report's exhibits for any store: heads, transfer, comparisons and maps. It trains none."""

from collections.abc import Iterator

import pandas as pd

from featstore.operations.compare import Comparison, saved_comparisons
from featstore.operations.embed import load_head
from featstore.operations.layer_map import layer_map
from featstore.operations.options import as_list
from featstore.operations.scorer import Scorer
from featstore.runtime.errors import FeatstoreError
from featstore.runtime.progress import notice
from featstore.runtime.tables import scored_by
from featstore.store.reader import Store
from featstore.studies import own_figures as figures
from featstore.studies.drawing import Exhibit

MAX_ROWS = 2000
"""The sample for whatever is computed here, and not read from saved results."""
_ASKED = ["token", "final_norm", "label", "split", "query", "gallery", "exclude_same", "sample"]
_MAPPED = ("category", "content_category", "style_category", "lam")


def exhibits(store: Store) -> Iterator[Exhibit]:
    scores = store.results()
    needed = [*_ASKED, "head", "probe_store", "probe_label", "by", "seed"]
    scores = scores.assign(**{name: None for name in needed if name not in scores})
    scores = scores[scores["by"].isna()]
    heads = scores["head"].notna()
    for part in (
        _heads(store, scores[heads]),
        _transfer(scores[~heads]),
        _compared(store),
        _maps(store),
    ):
        try:
            yield from part
        except FeatstoreError as error:
            notice(f"The report lacks a figure. {error}")


def _groups(table: pd.DataFrame, keys: list[str]) -> Iterator[tuple[pd.Series, pd.DataFrame]]:
    """Each group's first record without its gaps, and the group."""
    for _, rows in table.groupby(
        [table[key].astype(str) for key in keys], sort=False, dropna=False
    ):
        yield rows.iloc[0].dropna(), rows.dropna(axis=1, how="all")


def _setting(record: pd.Series) -> str:
    """Whatever of a record's features and rows is not the default."""
    names = ("token", "split", "query", "gallery", "exclude_same", "sample")
    told = [f"{n.replace('_', '-')} {record[n]}" for n in names if record.get(n, "cls") != "cls"]
    told += [f"a sample of {record['max_rows']:,} rows"] if "max_rows" in record else []
    told += ["after the final norm"] * bool(record["final_norm"])
    return f" ({', '.join(told)})" if told else ""


def _heads(store: Store, scores: pd.DataFrame) -> Iterator[Exhibit]:
    for first, rows in _groups(scores, [*_ASKED, "probe_store", "probe_label"]):
        label, lender = first["label"], first.get("probe_store")
        own = not lender and label == first["probe_label"] and "query" not in first
        origin = "" if own else f", trained on {first['probe_label']} in {lender or 'this store'}"
        caption = f"Heads predicting {label}{origin}{_setting(first)}. Bands are 95% intervals."
        section = "Transfer" if lender else "Classification and regression"
        figure = figures.plot_heads(scores.loc[rows.index])
        yield Exhibit(section, f"heads-{label}", caption, figure, rows)
        # A kNN head stands in only for a model that has no linear one.
        linear = rows[rows["head"] != "knn"]
        shown = pd.concat([linear, rows[~rows["model"].isin(linear["model"])]])
        for _, kind in _groups(shown, ["model", "head"]) if own else []:
            yield _predictions(store, section, kind.loc[kind["layer"].idxmax()].dropna())


def _predictions(store: Store, section: str, record: pd.Series) -> Exhibit:
    table = load_head(store, record["probe"]).predictions()
    stem = f"{record['label']}-{record['model']}"
    caption = (
        f"{record['label']} as predicted by the {scored_by(record)} {record['probe']} on "
        f"{record['model']}, layer {record['layer']}, the last one probed{_setting(record)}."
    )
    title = f"{record['label']} from {record['model']}, layer {record['layer']}"
    if record["head"] == "ridge":
        figure = figures.plot_predictions(table, title)
        return Exhibit(section, f"predictions-{stem}", caption, figure, table.reset_index())
    counts = table.groupby(["true", "predicted"]).size().reset_index(name="rows")
    figure = figures.plot_confusion(table, title)
    return Exhibit(section, f"confusion-{stem}", caption, figure, counts)


def _transfer(scores: pd.DataFrame) -> Iterator[Exhibit]:
    borrowed, raw = scores[scores["probe_store"].notna()], scores[scores["probe"].isna()]
    same = ["model", *_ASKED, "seed", "n_queries", "n_gallery"]
    for first, rows in _groups(borrowed, ["probe_store", *same]) if len(borrowed) else []:
        rows = borrowed.loc[rows.index]
        beside = raw.merge(rows[[*same, "layer"]].drop_duplicates())
        # Raw features may have been scored with several sets of metrics; the fullest stands.
        beside = beside.iloc[beside.count(axis=1).argsort()].drop_duplicates("layer", keep="last")
        table = pd.concat([beside, rows], ignore_index=True)
        left = (
            f" {first['n_seen']:,.0f} images that they trained on are left out."
            if "n_seen" in first
            else ""
        )
        caption = (
            f"Probes trained in {first['probe_store']}, beside raw {first['model']} features on "
            f"the same {first['n_queries']:,} queries{_setting(first)}.{left}"
        )
        name, figure = f"transfer-{first['label']}-{first['model']}", figures.plot_transfer(table)
        yield Exhibit("Transfer", name, caption, figure, table.dropna(axis=1, how="all"))


def _token(store: Store) -> tuple[str, list[str]]:
    """`cls` if any model has it, and the models with features of that token."""
    models = [model for model in store.models if store.done(model).any()]
    tokens = [token for model in models for token in store.tokens(model)]
    token = "cls" if "cls" in tokens or not tokens else tokens[0]
    return token, [model for model in models if token in store.tokens(model)]


def _compared(store: Store) -> Iterator[Exhibit]:
    token, models = _token(store)
    scorer = Scorer(store, models, [], token, False)
    comparison = Comparison(scorer, 42, MAX_ROWS)

    def covers(table: pd.DataFrame) -> bool:
        pairs = comparison.pairing.pairs(scorer.slots)
        slots = scorer.slots if "cka" in table else [slot for pair in pairs for slot in pair]
        sides = table[["model", "layer"]], table[["other_model", "other_layer"]]
        shown = {(model, layer) for side in sides for model, layer in side.to_numpy()}
        return all((slot.model, slot.layer) in shown for slot in slots)

    # A comparison of only some layers, or from before a model was added, does not stand for all.
    whole = [table.iloc[0].dropna() for table in saved_comparisons(store) if covers(table)]
    if not any(first["measure"] == "cka" for first in whole):
        comparison.similarity()
    if not any(first["measure"] != "cka" and "probe" not in first for first in whole):
        for question, task in comparison.tasks([], None).items():
            comparison.raw(question, task)
    comparison.trained([], None, probes=False)
    for table in sorted(saved_comparisons(store), key=_order):
        first, numbers = table.iloc[0].dropna(), table.dropna(axis=1, how="all")
        if first["measure"] != "cka":
            seed = f", seed {first['seed']}" if "seed" in first else ""
            caption = (
                f"One model's score less another's for {first['label']}, with {scored_by(first)}"
                f"{_setting(first)}{seed}, on the {first['n_rows']:,} rows that both have. Where a "
                "band includes zero, these rows do not tell the two apart."
            )
            name = f"difference-{first['label']}-{scored_by(first)}"
            figure = figures.plot_differences(table)
            yield Exhibit("Comparing models", name, caption, figure, numbers)
        elif len(table) > 1:
            caption = (
                f"Linear CKA between layers{_setting(first)}: 1 where two layers arrange the "
                "images alike, up to rotation and scale. Few images bias it upwards."
            )
            yield Exhibit("Comparing models", "cka", caption, figures.plot_cka(table), numbers)


def _order(table: pd.DataFrame) -> list[str]:
    first = table.iloc[0].dropna()
    return [str(first.get(name, "")) for name in ("label", "head", "dim", "split", "seed", "token")]


def _maps(store: Store) -> Iterator[Exhibit]:
    counts = store.label_text.drop(columns=["path", "partition"], errors="ignore").nunique()
    varied = counts[counts > 1].sort_values().index
    labels = [name for name in _MAPPED if name in varied] or list(varied[:2])
    token, models = _token(store)
    parts = []
    for model in models if labels else []:
        layers = store.layers(model)
        chosen = as_list([layers[0], layers[(len(layers) - 1) // 2], layers[-1]])
        parts.append(layer_map(store, model=model, layer=chosen, token=token, max_rows=MAX_ROWS))
    for label in labels if parts else []:
        points = pd.concat(parts, ignore_index=True)
        caption = (
            f"The {token} token on its first two principal components, coloured by {label}. "
            "Classes that overlap here may still be apart in the other dimensions."
        )
        table = points.assign(value=store.labels[label].to_numpy()[points["row"]])
        figure = figures.plot_map(points, store.labels[label])
        yield Exhibit("Maps of layers", f"map-{label}", caption, figure, table)
