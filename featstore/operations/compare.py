"""`compare`: how alike models' layers are, and by how much their scores differ."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from featstore.operations.differences import Pairing
from featstore.operations.head_scores import RELATED
from featstore.operations.options import OneOrMore, as_ints, as_list
from featstore.operations.probe import probed_labels
from featstore.operations.saved_splits import split_name, split_rows
from featstore.operations.scorer import Question, Scorer, check_seed
from featstore.retrieval.similarity import linear_cka
from featstore.retrieval.task import Task
from featstore.runtime.errors import FeatstoreError, counted, system_errors
from featstore.runtime.files import PathLike, digest, digest_json
from featstore.runtime.progress import notice
from featstore.store.final_norm import Mapped
from featstore.store.reader import Store, open_store
from featstore.store.results import as_table

Records = list[dict[str, Any]]


@system_errors
def compare(
    store: PathLike | Store,
    *,
    model: OneOrMore[str] = None,
    layer: OneOrMore[int] = None,
    label: OneOrMore[str] = None,
    split: str | None = None,
    seed: int = 42,
    token: str = "cls",
    final_norm: bool = False,
    max_rows: int | None = None,
) -> pd.DataFrame:
    """Linear CKA between every two layers, and paired differences between models' scores.

    A record's `measure` is `cka`, or the score that it gives the `difference` in: of the raw
    features, and of any probes and heads that both models have saved.

    Args:
        store: A store or its path.
        model: By default every stored model, on the rows they all have.
        layer: By default every stored layer.
        label: What to score. By default `content` and `style`, or `category`, and whatever the
            saved probes and heads were trained on.
        split: Score only this split's held-out rows. By default raw features use every row.
        seed: For the split and for `max_rows`.
        token: `cls`, `patch_mean` or `gram`.
        final_norm: Apply the model's final norm to the features first.
        max_rows: Use a seeded sample of so many rows for CKA and for raw features' scores.
    """
    store = open_store(store)
    check_seed(seed)
    named = as_list([store.label_name(name) for name in as_list(label)])
    split = split and split_name(store, split)
    scorer = Scorer(store, as_list(model), as_ints("layer", layer), token, final_norm)
    comparison = Comparison(scorer, seed, max_rows)
    if (named or split) and len(comparison.pairing.models) < 2:
        raise FeatstoreError(
            "--label and --split are for comparing two models' scores, and there is one model. "
            "Leave them out, or add a model with `featstore extract --model`."
        )
    tasks = comparison.tasks(named, split)
    scorer.announce(tasks)
    records = comparison.similarity()
    for question, task in tasks.items():
        records += comparison.raw(question, task)
    return as_table(records + comparison.trained(named, split))


def sample_rows(usable: np.ndarray, most: int | None, seed: int) -> np.ndarray:
    """The numbers of the rows in a mask, or of a seeded sample of `most`, in order."""
    return np.sort(np.random.default_rng(seed).permutation(np.flatnonzero(usable))[:most])


class Comparison:
    """The parts of `compare`. Each is saved in the store, under a topic."""

    def __init__(self, scorer: Scorer, seed: int, max_rows: int | None) -> None:
        self.scorer, self.seed, self.pairing = scorer, seed, Pairing(scorer)
        if max_rows is not None and min(as_ints("max_rows", max_rows)) < 3:
            raise FeatstoreError(f"--max-rows must be at least 3; got {max_rows}.")
        self.rows = sample_rows(scorer.usable, max_rows, seed)
        if len(self.rows) < 3:
            raise FeatstoreError(
                f"The models share {counted(len(self.rows), 'row')}, and comparing them needs 3. "
                "Add images, or finish `featstore extract`."
            )
        self.sampled = len(self.rows) if len(self.rows) < scorer.usable.sum() else None

    def tasks(self, labels: list[str], split: str | None) -> dict[Question, Task]:
        """Retrieval by each label. A default label that cannot be scored is passed over."""
        scorer, store = self.scorer, self.scorer.store
        chosen = np.isin(np.arange(len(store)), self.rows)

        def task(question: Question, *, final: bool) -> Task:
            if not split:
                return scorer.task(question, chosen)
            sides = split_rows(store, split, question.label, self.seed, final=final)
            return scorer.task(question, chosen & sides.held_out)

        @contextmanager
        def unless_asked_for() -> Iterator[None]:
            try:
                yield
            except FeatstoreError as error:
                if labels or split:
                    raise
                notice(f"Not comparing raw retrieval. {error}")

        questions = []
        with unless_asked_for():
            for name in probed_labels(store, labels) if len(self.pairing.models) > 1 else []:
                question = Question(name, split, self.seed if split else None)
                with unless_asked_for():
                    task(question, final=False)
                    questions.append(question)
        return {question: task(question, final=True) for question in questions}

    def similarity(self) -> Records:
        scorer, slots = self.scorer, self.scorer.slots

        def compute() -> Records:
            planes = [(scorer.store.verified(slot), scorer.norms[slot.model]) for slot in slots]
            found = linear_cka([Mapped(p, norm) if norm else p for p, norm in planes], self.rows)
            return [
                {"measure": "cka", "model": one.model, "layer": one.layer}
                | {"other_model": other.model, "other_layer": other.layer}
                | {"cka": None if np.isnan(value) else value, "n_rows": len(self.rows)}
                | {"max_rows": self.sampled}
                for (one, other), value in zip(
                    product(slots, slots), found.ravel().tolist(), strict=True
                )
            ]

        inputs = [scorer.store.saved.inputs(slot, [], []) for slot in slots]
        return self._once(["cka"], inputs, digest(self.rows), compute)

    def raw(self, question: Question, task: Task) -> Records:
        inputs = [self.scorer.inputs(slot, question) for slot in self.scorer.slots]
        topic = ["raw", question.label, question.split, question.seed]

        def compute() -> Records:
            found = self.pairing.raw(question, task)
            return [record | {"max_rows": self.sampled} for record in found]

        return self._once(topic, inputs, [digest(task.queries), digest(task.gallery)], compute)

    def trained(self, labels: list[str], split: str | None, *, probes: bool = True) -> Records:
        """For each setting that two models have saved heads, or probes, of."""
        records: Records = []
        for setting, saved in self.pairing.saved(probes=probes).items():
            own = next(iter(saved.values())).settings
            other_split = split and (own["split"], own["seed"]) != (split, self.seed)
            if other_split or (labels and own["label"] not in labels):
                continue
            question = Question(own["label"], own["split"], own["seed"])
            inputs = [saved[slot].inputs for slot in self.scorer.slots if slot in saved]
            inputs += [self.scorer.store.saved.inputs(s, RELATED, []) for s in self.scorer.slots]
            key = [digest(self.scorer.usable), sorted(each.id for each in saved.values())]
            compute = partial(self.pairing.trained, question, saved)
            records += self._once([setting], inputs, key, compute)
        return records

    def _once(
        self, topic: list[Any], inputs: list[Any], key: object, compute: Callable[[], Records]
    ) -> Records:
        scorer, saved = self.scorer, self.scorer.store.saved
        features = {"token": scorer.slots[0].token, "final_norm": scorer.final_norm}
        subject = digest_json([topic, features])
        name = f"compare-{digest_json([subject, inputs, key])[:24]}.json"
        if not (found := saved.score(name)):
            records = [record | features for record in compute()]
            found = {"topic": subject, "inputs": inputs, "records": records}
            saved.write_score(name, found)
        return found["records"]


def saved_comparisons(store: Store) -> list[pd.DataFrame]:
    """For each topic, the current result with the most layers, and of those the most rows."""
    best: dict[str, Records] = {}
    for name in store.saved.names():
        found = store.saved.score(name) if name.startswith("compare-") else None
        if found and found["records"] and all(map(store.saved.is_current, found["inputs"])):
            rivals = best.get(found["topic"], found["records"]), found["records"]
            best[found["topic"]] = max(rivals, key=lambda r: (len(r), r[0]["n_rows"]))
    return [as_table(records) for records in best.values()]
