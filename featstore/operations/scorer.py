"""What `probe` and `evaluate` share: which planes and rows to use, and scores computed once."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from featstore.labels.filters import matches
from featstore.probes.probe import Probe
from featstore.probes.splits import split_labels, split_units
from featstore.retrieval.intervals import interval
from featstore.retrieval.ranks import Metrics
from featstore.retrieval.scoring import score_queries
from featstore.retrieval.space import Rows
from featstore.retrieval.task import Task, count_matches
from featstore.runtime.errors import FeatstoreError, counted, some
from featstore.runtime.files import digest, digest_json
from featstore.runtime.progress import notice
from featstore.store.final_norm import Mapped
from featstore.store.format import DIGEST, Slot
from featstore.store.reader import Store
from featstore.store.results import is_sound

_OF_PROBE = ("n_train", "steps", "recipe", "control", "conditioning", "stopped_at")


@dataclass(frozen=True)
class Question:
    """One retrieval question. `split` and `seed` name the rows that it is asked of."""

    label: str
    split: str | None = None
    seed: int | None = None
    query: str | None = None
    gallery: str | None = None
    exclude_same: tuple[str, ...] = ()
    by: str | None = None
    metrics: Metrics = field(default_factory=Metrics)
    sample: int | None = None
    """Score only so many of the queries, against the whole gallery."""

    def __post_init__(self) -> None:
        if self.sample is not None and self.sample < 1:
            raise FeatstoreError(f"--sample must be at least 1; got {self.sample}.")


def check_seed(seed: int) -> None:
    if not 0 <= seed < 2**32:
        raise FeatstoreError(f"--seed must be from 0 to {2**32 - 1}; got {seed}.")


class Scorer:
    """Scores the chosen planes of a store, on the rows that they all have.

    Probes train, and large tasks are ranked, on `device`. None is the best present.
    """

    def __init__(
        self,
        store: Store,
        models: list[str],
        layers: list[int],
        token: str,
        final_norm: bool,
        device: str | None = None,
    ) -> None:
        self.store, self.final_norm, self.device = store, final_norm, device
        if not models:
            models = [name for name in store.models if store.done(name).any()]
            if not models:
                raise FeatstoreError(f"{store.path} has no features yet. Run `featstore extract`.")
            if empty := [name for name in store.models if name not in models]:
                notice(f"Leaving out {some(empty)}, which has no finished rows.")
        self.slots = [
            store.slot(m, layer, token) for m in models for layer in layers or store.layers(m)
        ]
        self.norms = {m: store.final_norm(m, token) if final_norm else None for m in models}
        masks = [store.filled(slot) for slot in self.slots]
        self.usable = np.logical_and.reduce(masks)
        self._gaps = [pair for pair in zip(self.slots, masks, strict=True) if not pair[1].all()]
        self.n_left_out = int((~self.usable).sum())
        if not self.usable.any():
            raise FeatstoreError(
                f"No row has features from each of {some(models)}. Finish `featstore extract`, "
                "or choose one model with --model."
            )
        self._codes: dict[str, np.ndarray] = {}
        self._plane: tuple[Slot, np.ndarray] | None = None

    def announce(self, tasks: dict[Question, Task]) -> None:
        """Say what about the rows bears on the scores."""
        for expression in {text for q in tasks for text in (q.query, q.gallery) if text}:
            matches(self.store.label_text, expression, warn=True)
        copied = (
            count_matches(Task(self.files, task.queries, task.gallery))[0]
            for task in tasks.values()
        )
        if twins := max(map(np.count_nonzero, copied), default=0):
            notice(
                f"{twins:,} of the queries have an exact copy of their image in the gallery, "
                "which makes retrieval easier."
            )
        if self.n_left_out:
            lacking = {s.model for s in self.slots if not self.store.done(s.model).all()}
            notice(
                f"Leaving out {self.n_left_out:,} of {counted(len(self.store), 'row')}: "
                f"unfinished or failed in {some(sorted(lacking))}."
            )

    @cached_property
    def files(self) -> np.ndarray:
        """A code for each row, which exact copies of an image share."""
        digests = self.store.row_table[DIGEST]
        codes = pd.factorize(digests.where(digests != ""))[0]
        return np.where(codes < 0, codes.max() + 1 + np.arange(len(codes)), codes)

    def codes(self, label: str) -> np.ndarray:
        """Each row's class, numbered in sorted order; −1 where the label is missing."""
        if label not in self._codes:
            self._codes[label] = pd.factorize(self.store.label_text[label], sort=True)[0]
        return self._codes[label]

    def plane(self, slot: Slot) -> np.ndarray:
        """The checked memory map. Only the latest is kept, so a sweep holds one layer at a time."""
        if self._plane is None or self._plane[0] != slot:
            self._plane = slot, self.store.verified(slot)
        return self._plane[1]

    def features(self, slot: Slot) -> Rows:
        norm = self.norms[slot.model]
        return Mapped(self.plane(slot), norm) if norm else self.plane(slot)

    @cached_property
    def is_spectrum(self) -> bool:
        table = self.store.label_text
        marks = set(table["original"].dropna().str.lower().unique()) if "original" in table else {}
        return "lam" in table and marks == {"true", "false"}

    def filters(self, question: Question) -> tuple[str | None, str | None]:
        """On a spectrum, renders look for originals unless told otherwise."""
        if self.is_spectrum:
            return question.query or "not original", question.gallery or "original"
        return question.query, question.gallery

    def task(self, question: Question, rows: np.ndarray) -> Task:
        """The question as arrays, on the usable ones of `rows`, a mask; refused if it is empty."""
        table, label, split = self.store.label_text, question.label, question.split
        where = f"the held-out rows of the {split} split" if split else "the rows with features"
        repair = "Use another label, split or filter, or add images."
        if split and not rows.any():
            unit, *groups = split_labels(split, label)
            raise FeatstoreError(
                f"{label} has too few classes to split: the {split} split holds out nothing, since "
                f"that takes two {'images' if split == 'rows' else f'values of {unit}'}"
                f"{f' in one {groups[0]}' if groups and groups[0] in table else ''}. "
                "Add images, or hold out another label's values with --split."
            )
        query, gallery = filters = self.filters(question)
        if filters != (question.query, question.gallery):
            repair += " On a spectrum, renders are the default queries and originals the gallery."
        sides = []
        for expression in (query, gallery):
            passes = matches(table, expression) if expression else True
            sides.append(np.flatnonzero(rows & self.usable & passes))
            if expression and not len(sides[-1]):
                matches(table, expression, warn=True)
                raise FeatstoreError(f"None of {where} passes {expression!r}. {repair}")
        if question.sample:
            drawn = np.random.default_rng(42 if question.seed is None else question.seed)
            sides[0] = np.sort(drawn.permutation(sides[0])[: question.sample])
        excluded = [self.codes(name) for name in question.exclude_same]
        task = Task(self.codes(label), sides[0], sides[1], excluded)
        where += f" that pass {gallery!r}" if gallery else ""
        if (n_classes := _count_classes(task.classes[task.gallery])) < 2:
            raise FeatstoreError(
                f"{label} has too few classes: {n_classes} in {where}, and retrieval "
                f"needs 2. {repair}"
            )
        if not count_matches(task)[0].any():
            raise FeatstoreError(
                f"No query has another row with its {label} among {where}. {repair}"
            )
        return task

    def inputs(self, slot: Slot, question: Question) -> dict[str, Any]:
        deciding = split_labels(question.split, question.label) if question.split else []
        labels = [question.label, *deciding, *question.exclude_same, question.by, "original"]
        filters = filter(None, self.filters(question))
        return self.store.saved.inputs(slot, filter(None, labels), filters)

    def clusters(self, question: Question, task: Task) -> list[np.ndarray]:
        """What an interval resamples: each query's class, and whatever the split holds out."""
        units = split_units(question.split) if question.split else []
        return [self.codes(name)[task.queries] for name in dict.fromkeys([question.label, *units])]

    def score(
        self, slot: Slot, question: Question, task: Task, probe: Probe | None = None
    ) -> list[dict[str, Any]]:
        """One record, or one for each group of `by`; read from the store if it is saved there."""

        def compute() -> list[dict[str, Any]]:
            return self.measure(self.embedded(slot, probe), question, task)

        return self.once("score", slot, question, task, probe, compute)

    def embedded(self, slot: Slot, probe: Probe | None) -> Rows:
        return Mapped(self.plane(slot), probe.project) if probe else self.features(slot)

    def measure(self, features: Rows, question: Question, task: Task) -> list[dict[str, Any]]:
        """Mean scores with their intervals and counts, for each group of `by`."""
        scores = pd.DataFrame(score_queries(features, task, question.metrics, device=self.device))
        clusters, measured = self.clusters(question, task), []
        bounded = [name for name in ("recall_at_1", "map") if name in scores]
        groups: Any = [(None, scores)]
        if question.by:
            values = self.store.labels[question.by].iloc[task.queries].reset_index(drop=True)
            groups = scores.groupby(values, dropna=False)
        for value, group in groups:
            record = group.mean().to_dict()
            bounds = interval(group[bounded].to_numpy(), [codes[group.index] for codes in clusters])
            for name, (low, high) in zip(bounded, bounds.T, strict=True):
                record |= {f"{name}_low": low, f"{name}_high": high}
            record["n_queries"] = int(group["chance"].count())
            record["n_without_match"] = int(group["chance"].isna().sum())
            measured.append(record | {"group": value})
        return measured

    def file(
        self,
        kind: str,
        slot: Slot,
        question: Question,
        task: Task,
        probe: str | None,
        probe_inputs: Sequence[dict[str, Any]],
        labels: Sequence[str],
    ) -> tuple[str, list[dict[str, Any]]]:
        """The name of a result's file, and all that the result depends on."""
        own, saved = self.store.filled(slot), self.store.saved
        inputs = [self.inputs(slot, question), *probe_inputs]
        inputs += [saved.inputs(slot, labels, [])] if labels else []
        # Where another plane has cost this one rows, the score lasts only while that one stays so.
        inputs += [saved.inputs(other, [], []) for other, done in self._gaps if (own & ~done).any()]
        asked = {name: value for name, value in asdict(question).items() if name != "sample"}
        key = [inputs, [digest(task.queries), digest(task.gallery)], asked, self.final_norm, probe]
        return f"{kind}-{digest_json(key)[:24]}.json", inputs

    def once(
        self,
        kind: str,
        slot: Slot,
        question: Question,
        task: Task,
        probe: Probe | None,
        compute: Callable[[], list[dict[str, Any]]],
        labels: Sequence[str] = (),
    ) -> list[dict[str, Any]]:
        """`compute`'s records, each naming its question, saved until they or `labels` go stale."""
        saved, trained_on = self.store.saved, [probe.inputs] if probe else []
        id_ = probe.id if probe else None
        name, inputs = self.file(kind, slot, question, task, id_, trained_on, labels)
        context, found = self._context(slot, question, task, probe), saved.score(name)
        found = found if found and is_sound(found) else None
        if not found or not all(context.keys() <= record.keys() for record in found["records"]):
            naming = {key: context[key] for key in list(context)[:7]}
            records = [naming | record | context for record in compute()]
            found = {"inputs": inputs, "records": [_plain(record) for record in records]}
            saved.write_score(name, found)
        return [record | {"n_left_out": self.n_left_out} for record in found["records"]]

    def _context(
        self, slot: Slot, question: Question, task: Task, probe: Probe | None
    ) -> dict[str, Any]:
        trained = probe.settings if probe else {}
        query, gallery = self.filters(question)
        return vars(slot) | {
            "label": question.label,
            "split": question.split,
            "dim": trained.get("dim"),
            "probe": probe and probe.id,
            "n_gallery": len(task.gallery),
            "n_classes": _count_classes(task.classes[task.gallery]),
            "n_left_out": self.n_left_out,
            "query": query,
            "gallery": gallery,
            "exclude_same": ", ".join(question.exclude_same) or None,
            "by": question.by,
            "sample": question.sample if len(task.queries) == question.sample else None,
            "final_norm": self.final_norm,
            "precision": self.store.manifest.models[slot.model].info.get("precision"),
            "seed": question.seed,
            "probe_label": trained.get("label"),
            **{key: trained.get(key) for key in _OF_PROBE},
            "unconverged": probe and probe.unconverged,
        }


def _count_classes(codes: np.ndarray) -> int:
    return len(np.unique(codes[codes >= 0]))


def _plain(record: dict[str, Any]) -> dict[str, Any]:
    """As JSON holds it."""
    values = {k: v.item() if isinstance(v, np.generic) else v for k, v in record.items()}
    return {name: None if pd.isna(value) else value for name, value in values.items()}
