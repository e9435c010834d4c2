"""Saved scores as curves over layers, each of one question and one setting."""

import json
from typing import Any

_QUESTION = (
    *("model", "token", "final_norm", "label", "split", "seed", "query", "gallery"),
    *("exclude_same", "by", "group", "sample", "n_queries", "n_gallery"),
)
_SETTING = ("dim", "probe_label", "probe_store", "control", "steps", "n_train", "recipe")
_MEASURES = [f"{name}{end}" for name in ("recall_at_1", "map") for end in ("", "_low", "_high")]
_POINT = ("layer", "probe", "chance", "chance_map", *_MEASURES)


def layer_curves(scores: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """`[{question, curves: [{setting, points}]}]`. Scores that disagree never share a curve."""
    charts: dict[str, dict[str, Any]] = {}
    retrievals = (score for score in scores if not score.get("head"))
    for score in sorted(retrievals, key=lambda score: score["layer"]):
        question, setting, point = (
            {name: score.get(name) for name in names} for names in (_QUESTION, _SETTING, _POINT)
        )
        chart = charts.setdefault(json.dumps(question), {"question": question, "curves": []})
        for curve in chart["curves"]:
            if curve["setting"] == setting and _extend(curve["points"], point):
                break
        else:
            chart["curves"].append({"setting": setting, "points": [point]})
    return [charts[key] for key in sorted(charts)]


def _extend(points: list[dict[str, Any]], point: dict[str, Any]) -> bool:
    """A layer can be scored twice, with other cutoffs or without mAP; those make one point."""
    last = points[-1]
    if last["layer"] != point["layer"]:
        points.append(point)
        return True
    known = {name: value for name, value in point.items() if value is not None}
    close = all(
        abs(last[name] - known[name]) < 1e-4
        for name in ("recall_at_1", "map")
        if name in known and last[name] is not None
    )
    if same := close and last["probe"] == point["probe"]:
        last |= known
    return same
