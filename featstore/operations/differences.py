"""Paired differences between two models' scores: the same queries, resampled together."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from featstore.operations.embed import load_probe, saved_ids
from featstore.operations.head_scores import resampled
from featstore.operations.scorer import Question, Scorer
from featstore.probes.head import Head
from featstore.probes.probe import Probe
from featstore.retrieval.intervals import interval
from featstore.retrieval.scoring import score_queries
from featstore.retrieval.task import Task
from featstore.runtime.progress import progress
from featstore.store.format import Slot

_SETTING = ("label", "split", "seed", "head", "dim", "recipe")
_MEASURES = ("recall_at_1", "map", "accuracy", "r2", "mae")

Paired = tuple[pd.DataFrame, pd.DataFrame, list[np.ndarray]]
"""Two models' scores for each query, and the codes to resample the queries by."""


@dataclass(frozen=True)
class Saved:
    """A probe or head, without its arrays."""

    id: str
    settings: dict[str, Any]
    inputs: dict[str, Any]


class Pairing:
    """Pairs the scorer's models: at layers of the same number, and last layer with last."""

    def __init__(self, scorer: Scorer) -> None:
        self.scorer = scorer
        self.models = list(dict.fromkeys(slot.model for slot in scorer.slots))

    def pairs(self, slots: list[Slot]) -> list[tuple[Slot, Slot]]:
        """Ordered by layer, so that each plane's scores are needed for a short while."""
        last = {model: self.scorer.store.layers(model)[-1] for model in self.models}
        found = [
            (one, other)
            for one, other in combinations(sorted(slots, key=self.scorer.slots.index), 2)
            if one.model != other.model
            and (one.layer == other.layer or all(s.layer == last[s.model] for s in (one, other)))
        ]
        return sorted(found, key=lambda pair: (pair[0].layer, pair[1].layer))

    def saved(self, *, probes: bool) -> dict[str, dict[Slot, Saved]]:
        """Current heads and probes, by the setting that they share, where it has any pairs."""
        store = self.scorer.store
        found: dict[str, list[tuple[int, Slot, Saved]]] = {}
        for kind in (Head, Probe) if probes else (Head,):
            for id_ in saved_ids(store, kind):
                loaded = kind.decode(store.saved.read(f"{id_}.safetensors"))
                if not loaded or not store.saved.is_current(loaded.inputs):
                    continue
                own, slot = loaded.settings, Slot(**loaded.inputs["slot"])
                asked = slot in self.scorer.slots and own["final_norm"] == self.scorer.final_norm
                if asked and not own.get("control"):
                    # A head's steps are what it took; a probe's are what it was given.
                    setting = [*map(own.get, _SETTING), kind is Probe and own["steps"]]
                    found.setdefault(json.dumps(setting, sort_keys=True), []).append(
                        (
                            own["n_train"] + len(loaded.held_out),
                            slot,
                            Saved(id_, own, loaded.inputs),
                        )
                    )
        # A model may have been probed with and without another's gaps; the fuller probe stands.
        chosen = {
            setting: {slot: each for _, slot, each in sorted(offered, key=lambda o: o[0])}
            for setting, offered in sorted(found.items())
        }
        return {setting: saved for setting, saved in chosen.items() if self.pairs(list(saved))}

    def raw(self, question: Question, task: Task) -> list[dict[str, Any]]:
        clusters = self.scorer.clusters(question, task)

        @lru_cache(len(self.models))
        def scores(slot: Slot) -> pd.DataFrame:
            return pd.DataFrame(score_queries(self.scorer.features(slot), task, question.metrics))

        def both(one: Slot, other: Slot) -> Paired:
            return scores(one), scores(other), clusters

        return list(self._records(question, self.scorer.slots, {}, both))

    def trained(self, question: Question, saved: dict[Slot, Saved]) -> list[dict[str, Any]]:
        """On the held-out rows that both of a pair have."""
        scorer, store = self.scorer, self.scorer.store

        def heads(*slots: Slot) -> Paired:
            files = (store.saved.read(f"{saved[slot].id}.safetensors") for slot in slots)
            outcomes = [head.outcome for head in map(Head.decode, files) if head]
            rows = np.intersect1d(outcomes[0].rows, outcomes[1].rows)
            one, other = (each.take(np.isin(each.rows, rows)).scores() for each in outcomes)
            return one, other, resampled(scorer, question, rows)

        def probes(*slots: Slot) -> Paired:
            loaded = [load_probe(store, saved[slot].id) for slot in slots]
            rows = np.intersect1d(loaded[0].held_out, loaded[1].held_out)
            task = scorer.task(question, np.isin(np.arange(len(store)), rows))
            one, other = (
                pd.DataFrame(score_queries(scorer.embedded(slot, probe), task, question.metrics))
                for slot, probe in zip(slots, loaded, strict=True)
            )
            return one, other, scorer.clusters(question, task)

        both = heads if "head" in next(iter(saved.values())).settings else probes
        return list(self._records(question, list(saved), saved, both))

    def _records(
        self,
        question: Question,
        slots: list[Slot],
        saved: dict[Slot, Saved],
        both: Callable[[Slot, Slot], Paired],
    ) -> Iterator[dict[str, Any]]:
        pairs = self.pairs(slots)
        with progress("Pairing", len(pairs), "layers") as advance:
            for one, other in pairs:
                ours, theirs, clusters = both(one, other)
                own = saved[one].settings if saved else {}
                naming = {"model": one.model, "layer": one.layer}
                naming |= {"other_model": other.model, "other_layer": other.layer}
                naming |= {"label": question.label, "split": question.split, "seed": question.seed}
                naming |= {key: own.get(key) for key in ("head", "dim", "recipe")}
                naming["probe"] = saved[one].id if saved else None
                naming["other_probe"] = saved[other].id if saved else None
                for measure in (m for m in _MEASURES if m in ours and ours[m].notna().any()):
                    found = _difference(ours[measure], theirs[measure], clusters)
                    yield {"measure": measure} | naming | found
                advance(1)


def _difference(ours: pd.Series, theirs: pd.Series, clusters: list[np.ndarray]) -> dict[str, Any]:
    gap = ours - theirs
    low, high = interval(gap.to_numpy()[:, None], clusters)[:, 0]
    numbers = {"score": ours.mean(), "other_score": theirs.mean(), "difference": gap.mean()}
    numbers |= {"difference_low": low, "difference_high": high}
    plain = {name: None if np.isnan(value) else float(value) for name, value in numbers.items()}
    return plain | {"n_rows": int(gap.count())}
