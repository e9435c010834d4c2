"""`evaluate`: retrieval scores for stored features, raw or through a probe."""

from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from featstore.labels.filters import matches
from featstore.labels.text import as_text
from featstore.operations.embed import load_head, load_probe, use_probe
from featstore.operations.head_scores import head_records, targets
from featstore.operations.options import OneOrMore, as_ints, as_list
from featstore.operations.probe import check_device
from featstore.operations.saved_splits import split_name, split_rows
from featstore.operations.scorer import Question, check_seed
from featstore.operations.transfer import NotingScorer, Use
from featstore.probes.head import Head
from featstore.retrieval.ranks import Metrics
from featstore.retrieval.task import Task
from featstore.runtime.errors import FeatstoreError, some, system_errors
from featstore.runtime.files import PathLike
from featstore.runtime.progress import progress
from featstore.store.reader import Store, open_store
from featstore.store.results import as_table

MOST_K = 10_000
_FOR_HEADS = ("split", "seed", "query", "by")


@system_errors
def evaluate(
    store: PathLike | Store,
    label: OneOrMore[str] = None,
    *,
    model: OneOrMore[str] = None,
    layer: OneOrMore[int] = None,
    token: str | None = None,
    final_norm: bool = False,
    split: str | None = None,
    seed: int | None = None,
    probe: str | None = None,
    query: str | None = None,
    gallery: str | None = None,
    exclude_same: OneOrMore[str] = None,
    by: str | None = None,
    k: OneOrMore[int] = None,
    full_map: bool = True,
    sample: int | None = None,
    device: str | None = None,
) -> pd.DataFrame:
    """Recall@1, mAP and mAP@R by cosine similarity, one row a label, model and layer.

    Args:
        store: A store or its path.
        label: Rows that share this label are relevant to each other. By default a probe's own.
        model: By default every stored model, on the rows they all have.
        layer: By default every stored layer.
        token: `cls` (the default), `patch_mean` or `gram`.
        final_norm: Apply the model's final norm to the features first.
        split: Use only this split's held-out rows. By default every row.
        seed: The split's seed; 42 by default.
        probe: A saved probe's id. It decides the model, layer and token, and the rows. As
            `STORE:ID` it is another store's, scored beside raw on images it did not train on.
            A head's id gives that head's scores.
        query: A filter for the queries, such as `lam == 0`.
        gallery: A filter for the rows that they search.
        exclude_same: A query never retrieves rows with which it shares one of these labels.
        by: Give one result for each value of this label among the queries.
        k: Also give Recall@k and mAP@k.
        full_map: If false, skip full-ranking mAP; FAISS then finds only the first neighbours.
        sample: Score a seeded sample of so many queries, against the whole gallery.
        device: Where a large task is ranked: by default a CUDA GPU if there is one.
    """
    store = open_store(store)
    check_device(device, None)
    models, layers, cutoffs = as_list(model), as_ints("layer", layer), as_ints("k", k)
    if wrong := [cutoff for cutoff in cutoffs if not 1 <= cutoff <= MOST_K]:
        raise FeatstoreError(f"k must be from 1 to {MOST_K:,}; got {wrong[0]}.")
    split = split and split_name(store, split)
    rows, use = np.ones(len(store), bool), None
    if probe is not None:
        load: Any = load_head if probe.rpartition(":")[2].startswith("h") else load_probe
        use = use_probe(store, probe, load, models)
        own = use.probe.settings
        asked = {"model": models, "layer": layers, "token": token, "final_norm": final_norm or None}
        _check_own(use, asked if use.lender else asked | {"split": split, "seed": seed})
        models, layers, token = [own["model"]], [own["layer"]], own["token"]
        if not as_list(label) and own["label"] not in store.manifest.labels:
            raise FeatstoreError(
                f"{use.probe.id} was trained on {own['label']}, a label that {store.path.name} "
                f"lacks. Name one to score by, with --label: {some(store.manifest.labels, 30)}."
            )
        label, final_norm = as_list(label) or own["label"], own["final_norm"]
        if not use.lender:
            split, seed = own["split"], own["seed"]
            rows = np.isin(np.arange(len(store)), use.probe.held_out)
    if not as_list(label):
        raise FeatstoreError(
            f"Say which label to retrieve by, with --label: {', '.join(store.manifest.labels)}."
        )
    check_seed(seed := 42 if seed is None else seed)
    questions = [
        Question(
            label=store.label_name(name),
            split=split,
            seed=seed if split or sample else None,
            query=query,
            gallery=gallery,
            exclude_same=tuple(map(store.label_name, as_list(exclude_same))),
            by=by and store.label_name(by),
            metrics=Metrics(tuple(sorted(cutoffs)), full_map),
            sample=sample,
        )
        for name in as_list(label)
    ]
    scorer = NotingScorer(store, models, layers, token or "cls", final_norm, device)
    head = use.probe.settings.get("head") if use else None

    def task(question: Question, *, final: bool) -> Task:
        chosen = rows
        if split and (not use or use.lender):
            naming = store, split, question.label, seed
            chosen = split_rows(*naming, final=final, numeric=head == "ridge").held_out
        chosen = scorer.leave_out(chosen, use, final=final) if use else chosen
        if use and head:
            return _head_task(scorer, question, use, chosen)
        return scorer.task(question, chosen)

    for question in questions if split or use else []:  # nothing is saved until all are sound
        task(question, final=False)
    records: list[dict[str, Any]] = []
    if use:
        # Each question has its own rows left out, which its records name.
        for question in questions:
            records += _through(scorer, question, task(question, final=True), use)
        return as_table(records)
    tasks = {question: task(question, final=True) for question in questions}
    scorer.announce(tasks)
    with progress("Scoring", len(tasks) * len(scorer.slots), "layers") as advance:
        for question, slot in product(tasks, scorer.slots):
            records += scorer.score(slot, question, tasks[question])
            advance(1)
    return as_table(records)


def _check_own(use: Use[Any], asked: dict[str, Any]) -> None:
    own = use.probe.settings
    for name, values in asked.items():
        if as_list(values) not in ([], [own[name]]):
            where = "the same features" if use.lender else "its own held-out rows"
            raise FeatstoreError(
                f"The probe {use.probe.id} was trained with {name} {own[name]!r}, and is scored "
                f"on {where}. Leave --{name.replace('_', '-')} out."
            )


def _through(
    scorer: NotingScorer, question: Question, task: Task, use: Use[Any]
) -> list[dict[str, Any]]:
    """A saved head's scores, or a saved probe's: a borrowed one's beside raw on the same rows."""
    probe, rows = use.probe, task.queries
    if not isinstance(probe, Head):
        scorer.announce({question: task})
        spaces = [probe, None] if use.lender else [probe]
        return [r for each in spaces for r in scorer.score(use.slot, question, task, each)]
    scorer.is_spectrum = False
    scorer.announce({})
    values = targets(scorer.store, question.label, probe.settings["head"])[rows]
    arguments = scorer, use.slot, question, probe, rows
    return head_records(*arguments, lambda: probe.tried(scorer.plane(use.slot), rows, values))


def _head_task(scorer: NotingScorer, question: Question, use: Use[Any], chosen: np.ndarray) -> Task:
    """The rows that a head is asked about, as queries."""
    store, head, label = scorer.store, use.probe, question.label
    if question != replace(Question(label), **{n: getattr(question, n) for n in _FOR_HEADS}):
        raise FeatstoreError(
            f"{head.id} is a head, and retrieves nothing. Leave out --gallery, --exclude-same, "
            "-k, --no-full-map and --sample."
        )
    values = targets(store, label, head.settings["head"])
    passes = matches(store.label_text, question.query, warn=True) if question.query else True
    rows = np.flatnonzero(chosen & scorer.usable & values.notna().to_numpy() & passes)
    if not len(rows):
        raise FeatstoreError(f"No row with features and a {label} is left to score {head.id} on.")
    if head.classes and not as_text(values[rows]).isin(as_text(pd.Series(head.classes))).any():
        raise FeatstoreError(
            f"{head.id} predicts {some(head.classes)}, and no row has one of those as its "
            f"{label}. Name the label that holds them, with --label."
        )
    return Task(scorer.codes(label), rows, rows)
