"""What the analyses compute at one layer, beyond a probe and its score."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from operator import itemgetter
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from featstore.operations.experiment import Advance, Experiment
from featstore.operations.scorer import Question, Scorer
from featstore.operations.sweep import Records
from featstore.probes.held import Held
from featstore.probes.probe import Probe
from featstore.retrieval.intervals import interval
from featstore.retrieval.mistakes import find_mistakes
from featstore.retrieval.space import unit
from featstore.retrieval.task import Task, count_matches
from featstore.store.final_norm import Mapped
from featstore.store.format import Slot

_EXAMPLES = 30


@dataclass(frozen=True, eq=False)
class RawScores:
    """A question asked of the raw features alone."""

    scorer: Scorer
    question: Question
    task: Task
    steps = 1

    @property
    def slots(self) -> list[Slot]:
        return self.scorer.slots

    def must_train(self, saved: set[str]) -> bool:
        return False

    def records(self, slot: Slot, advance: Advance) -> Records:
        records = self.scorer.score(slot, self.question, self.task)
        advance(1)
        return records


@dataclass(frozen=True, eq=False)
class OfProbes(ABC):
    """Something measured of each of an experiment's probes, and saved in files of its `kind`."""

    experiment: Experiment
    steps = 1
    kind = ""
    labels: ClassVar[tuple[str, ...]] = ()
    with_raw = False

    @property
    def scorer(self) -> Scorer:
        return self.experiment.scorer

    @property
    def slots(self) -> list[Slot]:
        return self.experiment.slots

    @property
    def rankings(self) -> int:
        """How many times the queries are ranked for each probe."""
        return 1

    def must_train(self, saved: set[str]) -> bool:
        return self.experiment.must_train(saved)

    @abstractmethod
    def measure(self, slot: Slot, probe: Probe | None) -> Records: ...

    def records(self, slot: Slot, advance: Advance) -> Records:
        each, found = self.experiment, []
        for probe in [None] * self.with_raw + each.probes(slot, lambda steps: None):
            found += each.scorer.once(
                *(self.kind, slot, each.question, each.task, probe),
                partial(self.measure, slot, probe),
                self.labels,
            )
        advance(1)
        return found

    def same(self, label: str, rows: np.ndarray, others: np.ndarray) -> np.ndarray:
        """Whether pairs of rows share a label. A missing one matches nothing."""
        if label not in self.scorer.store.manifest.labels:
            return np.zeros(len(rows), bool)
        codes = self.scorer.codes(label)
        return (codes[rows] == codes[others]) & (codes[rows] >= 0)


@dataclass(frozen=True, eq=False)
class Errors(OfProbes):
    """How many of the first k neighbours are wrong, and how many of those share the category."""

    k: int
    labels: ClassVar[tuple[str, ...]] = ("content", "content_category")
    with_raw = True

    @property
    def kind(self) -> str:  # type: ignore[override]
        return f"errors-{self.k}"

    def measure(self, slot: Slot, probe: Probe | None) -> Records:
        scorer, task = self.scorer, self.experiment.task
        wrong = find_mistakes(scorer.embedded(slot, probe), task, self.k)
        pairs = task.queries[wrong.query], wrong.neighbour
        within = self.same("content_category", *pairs)
        photograph = within & self.same("content", *pairs)
        counts = np.bincount(wrong.query, minlength=len(task.queries))
        record: dict[str, Any] = {"k": self.k, "n_queries": int(wrong.scored.sum())}
        record |= {"n_incorrect": len(within), "n_within_category": int(within.sum())}
        record["n_same_photograph"] = int(photograph.sum())
        record["n_other_photograph"] = int((within & ~photograph).sum())
        clusters = scorer.clusters(self.experiment.question, task)
        for name, values, at in (
            ("total_incorrect", counts[wrong.scored], wrong.scored),
            ("within_category", within, wrong.query),
            ("other_photograph", within & ~photograph, wrong.query),
        ):
            low, high = interval(values[:, None].astype(float), [c[at] for c in clusters])[:, 0]
            mean = values.mean() if len(values) else None
            record |= {name: mean, f"{name}_low": low, f"{name}_high": high}
        categories = Task(scorer.codes("content_category"), task.queries, task.gallery)
        photographs = [scorer.codes("content")] * ("content" in scorer.store.manifest.labels)
        n_relevant, n_gallery = count_matches(task)
        n_wrong = np.maximum(n_gallery - n_relevant, 1)
        for name, barred in (("within_category", []), ("other_photograph", photographs)):
            n_within = count_matches(replace(categories, exclude_same=[task.classes, *barred]))[0]
            record[f"chance_{name}"] = (n_within / n_wrong)[wrong.scored].mean()
        return [record]


@dataclass(frozen=True, eq=False)
class Examples(Errors):
    """Queries with their first wrong neighbour: the highest ranked, spread over the classes."""

    labels = ("content", "content_category", "style", "path")
    with_raw = False

    @property
    def kind(self) -> str:  # type: ignore[override]
        return f"examples-{self.k}"

    @property
    def slots(self) -> list[Slot]:
        """Each model's deepest layer."""
        by_depth = sorted(self.experiment.slots, key=lambda slot: slot.layer)
        return list({slot.model: slot for slot in by_depth}.values())

    def measure(self, slot: Slot, probe: Probe | None) -> Records:
        scorer, task = self.scorer, self.experiment.task
        wrong = find_mistakes(scorer.embedded(slot, probe), task, self.k)
        first = np.random.default_rng(0).permutation(np.unique(wrong.query, return_index=True)[1])
        first = first[np.argsort(wrong.rank[first], kind="stable")]
        classes = pd.Series(task.classes[task.queries[wrong.query[first]]])
        turn = classes.groupby([classes, wrong.rank[first]]).cumcount()
        first = first[np.lexsort([turn, wrong.rank[first]])][:_EXAMPLES]
        rows, neighbours = task.queries[wrong.query[first]], wrong.neighbour[first]
        table = scorer.store.label_text
        kinds = [self.same(name, rows, neighbours) for name in ("content", "content_category")]
        style = np.where(self.same("style", rows, neighbours), "same style", "cross style")
        found = {
            "rank": wrong.rank[first],
            "content_tag": np.select(kinds, ["same photograph", "wrong instance"], "wrong class"),
            "style_tag": style if "style" in table else None,
        }
        for side, at in (("query", rows), ("neighbour", neighbours)):
            found[f"{side}_row"] = at
            found |= {
                f"{side}_{n}": table[n].iloc[at].to_numpy() for n in self.labels if n in table
            }
        return pd.DataFrame(found).to_dict("records")


class Prefixes(OfProbes):
    """The first dimensions of a probe's unit vectors, ranked by cosine and by inner product."""

    kind = "prefixes"

    @property
    def widths(self) -> list[int]:
        dim = self.experiment.dims[0]
        return [*(2**n for n in range(2, dim.bit_length()) if 2**n < dim), dim]

    @property
    def rankings(self) -> int:
        return 2 * len(self.widths)

    def measure(self, slot: Slot, probe: Probe | None) -> Records:
        each, found = self.experiment, []
        rows = np.union1d(each.task.queries, each.task.gallery)
        whole = Held(Mapped(each.scorer.embedded(slot, probe), unit), rows)
        for width, cosine in product(self.widths, (True, False)):
            prefix = Mapped(whole, itemgetter(np.s_[:, :width]))
            [record] = each.scorer.measure(prefix, each.question, replace(each.task, cosine=cosine))
            found.append({"prefix": width, "renormalised": cosine} | record)
        return found
