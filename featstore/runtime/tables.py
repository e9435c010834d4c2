"""Printing result tables for a person, or as JSON."""

import json
import re
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd

_METRICS = [
    *(r"recall_at_\d+", "map", "map_at_r", r"map_at_\d+"),
    *("accuracy", "top5_accuracy", "balanced_accuracy", "r2", "mae", "rmse"),
    *("chance", "chance_map", "chance_mae"),
]
_BOUNDED = ["recall_at_1", "map", "accuracy", "r2"]
_SHARED = ["model", "token", "label", "split", "head", "control"]
_NAMING = ["model", "token", "label", "split", "seed", "layer", "head", "dim", "control", "group"]
_ALWAYS = ["layer", "dim", "group"]
_CONTEXT = ["query", "gallery", "exclude_same", "probe_label", "sample"]
_COUNTS = {"n_without_match": "no match", "n_unknown": "unknown class", "n_seen": "trained on"}
_TITLES = {
    "top5_accuracy": "top-5",
    "balanced_accuracy": "balanced",
    "r2": "R²",
    "mae": "MAE",
    "rmse": "RMSE",
    "chance_mae": "chance MAE",
}


def as_json(table: "pd.DataFrame") -> str:
    """A list of records, with null for whatever is missing."""
    records = table.astype(object).where(table.notna(), None).to_dict("records")
    return json.dumps(records, indent=2, default=lambda value: value.item())


def plain_table(table: "pd.DataFrame") -> str:
    """Columns padded to line up, numbers to the right. Nothing is wrapped or cut short."""
    columns = []
    for name, values in table.items():
        cells = [str(name), *values.astype(object).where(values.notna(), "").map(_shown)]
        numeric = values.dtype.kind in "iuf"
        width = max(map(len, cells))
        columns.append([cell.rjust(width) if numeric else cell.ljust(width) for cell in cells])
    return "\n".join("  ".join(row).rstrip() for row in zip(*columns, strict=True))


def _shown(value: Any) -> str:
    return f"{value:.4f}" if isinstance(value, float) else printable(str(value))


def printable(text: str) -> str:
    """Spell out control characters, which a terminal would obey."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)


def score_table(scores: "pd.DataFrame") -> str:
    """Scores beside chance, with what all rows share said once above them."""
    scores = scores.reset_index(drop=True)
    known = scores.dropna(axis=1, how="all")
    varied = {name for name in _NAMING if name in known and known[name].nunique(dropna=False) > 1}
    said = [name for name in [*_SHARED, *_CONTEXT] if name in known and name not in varied]
    probed = known.dropna(subset="probe_label") if "probe_label" in known else None
    if probed is not None and (probed["probe_label"] == probed["label"]).all():
        said.remove("probe_label")
    if "sample" in said and known["sample"].hasnans:
        said.remove("sample")
    heading = [f"{name} {known[name].dropna().iloc[0]}" for name in said]
    heading += ["after the final norm"] * bool(scores["final_norm"].iloc[0])
    recipes = known["recipe"].dropna() if "recipe" in known else []
    heading += ["tuned recipe"] * any(recipe.get("tuned") for recipe in recipes)
    table = known[[n for n in _NAMING if n in varied or (n in known and n in _ALWAYS)]].copy()
    if "group" in table:
        table["group"] = table["group"].map(str, na_action="ignore")
    for pattern in _METRICS:
        for name in sorted(filter(re.compile(pattern).fullmatch, known), key=lambda n: (len(n), n)):
            if name == "top5_accuracy" and known["n_classes"].max() <= 5 and known[name].min() == 1:
                continue
            table[name] = known[name]
            if name in _BOUNDED and f"{name}_low" in known:
                table[f"{name}_low"] = _bounds(known, name)
    if "strength" in known:
        table["strength"] = known["strength"].map("{:g}".format, na_action="ignore")
    counts = [name for name in _COUNTS if name in known and known[name].any()]
    table[["n_queries", *counts]] = known[["n_queries", *counts]]
    if "probe" in known:
        table["probe"], table[""] = known["probe"].fillna("raw"), _marks(scores)
    titles = _COUNTS | {name: metric_title(name) for name in table if name not in _COUNTS}
    titles |= {name: "95%" for name in table if name.endswith("_low")}
    titles |= {"group": scores["by"].iloc[0], "n_queries": "rows" if "head" in known else "queries"}
    titles |= {} if "head" in known else {"chance": "chance R@1"}
    return f"{printable(', '.join(heading))}\n{plain_table(table.rename(columns=titles))}"


def _bounds(table: "pd.DataFrame", name: str, sign: str = "") -> list[str]:
    ends = table[[f"{name}_low", f"{name}_high"]].astype(float)
    shown = (f"[{low:{sign}.3f}, {high:{sign}.3f}]" for low, high in ends.to_numpy())
    return [text * bool(known) for text, known in zip(shown, ends.notna().all(axis=1), strict=True)]


def _marks(scores: "pd.DataFrame") -> list[str]:
    """For each row, whether its probe scores below the raw features, or stopped too soon."""
    marks = scores[[]].copy()
    key = [n for n in ("model", "token", "label", "split", "seed", "layer", "group") if n in scores]
    metrics, keys = [n for n in ("recall_at_1", "map") if n in scores], scores[key].astype(str)
    raw = keys.join(scores[metrics].astype(float))[scores["probe"].isna()].drop_duplicates(key)
    beside = keys.merge(raw, "left", on=key)[metrics]
    marks["below raw"] = (scores[metrics].astype(float) < beside).any(axis=1)
    if "unconverged" in scores:
        marks["not converged"] = scores["unconverged"].eq(True)
    return [", ".join(marks.columns[row]) for row in marks.to_numpy(bool)]


def metric_title(metric: str) -> str:
    """A score's name in a table or on an axis."""
    title = metric.replace("recall_at_", "R@").replace("map", "mAP").replace("_at_", "@")
    return _TITLES.get(metric, title.replace("@r", "@R").replace("_", " "))


def scored_by(record: Any) -> str:
    """What a compared score is of: `raw features`, `256-D probe` or `logistic head`."""
    record = record.dropna()
    if "head" in record:
        return f"{record['head'].replace('knn', 'kNN')} head"
    tuned = "tuned " * bool(record.get("recipe", {}).get("tuned"))
    return f"{tuned}{record['dim']:.0f}-D probe" if "dim" in record else "raw features"


def comparison_table(records: "pd.DataFrame") -> str:
    """A layer × layer table of CKA for every two models, then each paired difference."""
    parts, cka, shown = [], records[records["measure"] == "cka"], set()
    for (one, other), pairs in cka.groupby(["model", "other_model"], sort=False):
        if (other, one) not in shown:
            shown.add((one, other))
            square = pairs.pivot(index="layer", columns="other_layer", values="cka")
            square = square.map("{:.3f}".format, na_action="ignore").reset_index()
            against = "itself" if one == other else f"{other} (columns)"
            title = (
                f"Linear CKA of {one} (rows) with {against}, over {pairs['n_rows'].max():,} images"
            )
            parts.append(f"{printable(title)}\n{plain_table(square)}")
    paired = records[records["measure"] != "cka"]
    naming = ["model", "other_model", "label", "split", "seed", "head", "dim", "recipe", "measure"]
    for _, rows in (
        paired.groupby(paired[naming].apply(_key, axis=1), sort=False) if len(paired) else []
    ):
        first = rows.iloc[0]
        split = f", split {first['split']}, seed {first['seed']}" * ("split" in first.dropna())
        title = (
            f"{first['model']} − {first['other_model']}: {metric_title(first['measure'])} of "
            f"{scored_by(first)}, label {first['label']}{split}"
        )
        layers = ["layer", "other_layer"][: 1 + bool((rows["layer"] != rows["other_layer"]).any())]
        table = rows[[*layers, "score", "other_score", "difference"]].assign(
            **{"95%": _bounds(rows, "difference", "+"), "rows": rows["n_rows"]}
        )
        names = {"score": first["model"], "other_score": first["other_model"]}
        parts.append(f"{printable(title)}\n{plain_table(table.rename(columns=names))}")
    return "\n\n".join(parts)


def _key(row: Any) -> str:
    return repr(row.tolist())
