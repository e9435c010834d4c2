"""`probe --head`: classifiers and regressors on a split, trained only if the store lacks them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from featstore.operations.head_scores import head_records, targets
from featstore.operations.options import OneOrMore, as_ints, as_list, check_choice
from featstore.operations.probe import probed_labels
from featstore.operations.saved_splits import split_again, split_name, split_rows
from featstore.operations.scorer import Question, Scorer, check_seed
from featstore.probes.fitting import STRENGTHS, fit_linear
from featstore.probes.head import Head, Outcome
from featstore.probes.splits import Sides
from featstore.runtime.errors import FeatstoreError, counted
from featstore.runtime.files import digest, digest_json
from featstore.runtime.progress import notice, progress
from featstore.store.format import Slot
from featstore.store.reader import Store
from featstore.store.results import as_table

KNN = {"k": 20, "temperature": 0.07}
MOST_WIDTH, MOST_WEIGHTS = 8192, 2**24
_KNN_PAIRS = 2**32  # of held-out and training rows: about a minute's search on a CPU
_TRAINED = {"logistic": ("logistic", "knn"), "knn": ("knn",), "ridge": ("ridge",)}


def probe_heads(
    store: Store,
    *,
    head: str,
    model: OneOrMore[str] = None,
    label: OneOrMore[str] = None,
    layer: OneOrMore[int] = None,
    split: OneOrMore[str] = None,
    seed: int = 42,
    token: str = "cls",
    final_norm: bool = False,
    strength: OneOrMore[float] = None,
    device: str | None = None,
) -> pd.DataFrame:
    """Train a head for every combination and score it on its held-out rows; see `probe`."""
    check_choice("head", head, list(_TRAINED))
    check_seed(seed)
    strengths = _strengths(strength, head)
    if head == "ridge" and not as_list(label):
        if "lam" not in store.manifest.labels:
            raise FeatstoreError("Name the numeric label to predict, with --label.")
        label = "lam"
    splits = as_list([split_name(store, name) for name in as_list(split)]) or ["rows"]
    questions = [Question(name, s, seed) for name in probed_labels(store, label) for s in splits]
    scorer = Scorer(store, as_list(model), as_ints("layer", layer), token, final_norm)
    scorer.is_spectrum = False  # a head has no gallery to give the originals to
    for final in (False, True):  # every question is checked before any split is saved
        problems = [_Problem.of(scorer, q, head, strengths, final=final) for q in questions]
    scorer.announce({})
    jobs = [
        (kind, problem if kind == head else problem.sampled())
        for problem in problems
        for kind in _TRAINED[head]
    ]
    records, at_edge = [], 0
    total = len(scorer.slots) * sum(_fits(kind, strengths) for kind, _ in jobs)
    with progress("Probing", total, "fits") as advance:
        for slot in scorer.slots:
            for kind, problem in jobs:
                trained = problem.head(kind, slot, device, advance)
                records += problem.records(slot, trained)
                at_edge += _wants_weaker(trained.settings.get("validation", []))
    if at_edge:
        notice(
            f"For {counted(at_edge, 'head')}, validation scores were still rising at the weakest "
            f"strength, {strengths[-1]:g}. Weaker ones, given with --strength, may score higher."
        )
    order = {name: as_list([r[name] for r in records]) for name in ("model", "label", "split")}
    records.sort(key=lambda record: [names.index(record[key]) for key, names in order.items()])
    return as_table(records)


def _strengths(strength: OneOrMore[float], head: str) -> list[float]:
    for value in (given := as_list(strength)):
        if head == "knn":
            raise FeatstoreError("A kNN head has no regularisation. Leave --strength out.")
        if not isinstance(value, int | float) or not 1e-12 <= value <= 1e12:
            raise FeatstoreError(f"--strength must be from 1e-12 to 1e12; got {value!r}.")
    return [] if head == "knn" else sorted(map(float, given or STRENGTHS), reverse=True)


def _fits(kind: str, strengths: list[float]) -> int:
    return 1 if kind == "knn" or len(strengths) == 1 else len(strengths) + 1


def _wants_weaker(validation: list[dict[str, float]]) -> bool:
    """Whether the last strength beat the others by 1% of the error or more."""
    errors = [1 - each["accuracy"] if "accuracy" in each else each["loss"] for each in validation]
    return bool(errors) and errors[-1] < 0.99 * min(errors[:-1], default=-math.inf)


@dataclass(frozen=True, eq=False)
class _Problem:
    """A label on a split, as a head sees it."""

    scorer: Scorer
    question: Question
    values: pd.Series
    train: np.ndarray
    held_out: np.ndarray
    classes: list[Any]
    coded: np.ndarray
    """For each training row, its place in `classes`, or its number."""
    inner: Sides
    strengths: list[float]

    @classmethod
    def of(
        cls,
        scorer: Scorer,
        question: Question,
        head: str,
        strengths: list[float],
        *,
        final: bool,
    ) -> "_Problem":
        store, label, numeric = scorer.store, question.label, head == "ridge"
        naming = store, str(question.split), label, question.seed or 0
        values = targets(store, label, head)
        sides = split_rows(*naming, final=final, numeric=numeric)
        usable = scorer.usable & values.notna().to_numpy()
        both, held_out = (np.flatnonzero(side & usable) for side in (sides.train, sides.held_out))
        train = both[~np.isin(scorer.files[both], scorer.files[held_out])]
        coded, classes = values.to_numpy()[train], []
        if not numeric:
            coded, names = pd.factorize(values.iloc[train], sort=True)
            classes = names.tolist()
        inner = split_again(*naming, train, numeric=numeric)
        files = scorer.files[train]
        fit = inner.train & ~np.isin(files, files[inner.held_out])
        if not numeric:  # a class needs rows to be fitted on before it has any to spare
            fit |= ~np.isin(coded, coded[fit])
        inner = Sides(fit, inner.held_out & ~fit)
        problem = cls(scorer, question, values, train, held_out, classes, coded, inner, strengths)
        problem._check(head)
        if final:
            problem._announce(len(both) - len(train))
        return problem

    def _announce(self, n_copies: int) -> None:
        """Say what about the rows bears on the scores."""
        label, tested = self.question.label, self.values[self.held_out]
        if n_copies:
            notice(
                f"Not training on {counted(n_copies, 'row')} with an exact copy among the "
                "held-out rows."
            )
        if self.classes and (unknown := (~tested.isin(self.classes)).sum()):
            notice(
                f"No training row has the {label} of {counted(unknown, 'held-out row')}; "
                "those count as errors."
            )
        if untested := (~pd.Index(self.classes).isin(tested)).sum():
            quantity = " If it is a quantity, use --head ridge." * (tested.dtype.kind in "if")
            notice(
                f"The scores leave out {untested:,} of the {len(self.classes):,} values of "
                f"{label}, which no held-out row has.{quantity}"
            )
        # For content_category, the split has said this already.
        asked = self.question.split == "rows" and label not in ("content", "content_category")
        if asked and "content" in (table := self.scorer.store.label_text):
            content = table["content"]
            if content.iloc[self.held_out].dropna().isin(content.iloc[self.train]).any():
                notice(
                    f"The rows split has images of the same content on both sides, so {label} is "
                    "scored on familiar contents. --split instance keeps each on one side."
                )

    def _check(self, head: str) -> None:
        label, split, tested = self.question.label, self.question.split, self.values[self.held_out]
        n_values = len(np.unique(self.coded)), tested.nunique()
        if min(n_values) < 2:
            raise FeatstoreError(
                f"The {split} split leaves {counted(n_values[0], 'value')} of {label} to train on "
                f"and {n_values[1]} held out, and a head needs 2 on each side. Add images, or use "
                f"another split or label{'' if head == 'ridge' else '; --head ridge fits numbers'}."
            )
        if self.classes and not tested.isin(self.classes).any():
            raise FeatstoreError(
                f"The {split} split holds out whole classes of {label}, and a classifier cannot "
                "name a class that it never saw. Use --split rows, or leave --head out."
            )
        if len(self.strengths) > 1 and not (self.inner.train.any() and self.inner.held_out.any()):
            raise FeatstoreError(
                f"The {split} split's {counted(len(self.train), 'training row')} are too few to "
                "spare any for choosing a strength. Add images, or give one --strength."
            )
        width = max(self.scorer.store.manifest.token(slot).width for slot in self.scorer.slots)
        if head != "knn" and (width > MOST_WIDTH or width * len(self.classes) > MOST_WEIGHTS):
            raise FeatstoreError(
                f"A {head} head takes up to {MOST_WIDTH:,} features and {MOST_WEIGHTS:,} weights; "
                f"this one has {width:,} and {width * max(1, len(self.classes)):,}. Use --head knn."
            )

    def sampled(self) -> "_Problem":
        """With few enough held-out rows for a kNN head that was not asked for by name."""
        if (most := max(1000, _KNN_PAIRS // len(self.train))) >= len(self.held_out):
            return self
        notice(
            f"The kNN head is scored on a sample of {most:,} of the {len(self.held_out):,} "
            "held-out rows. --head knn scores them all."
        )
        drawn = np.random.default_rng(self.question.seed).permutation(self.held_out)[:most]
        return replace(self, question=replace(self.question, sample=most), held_out=np.sort(drawn))

    def records(self, slot: Slot, head: Head) -> list[dict[str, Any]]:
        arguments = self.scorer, slot, self.question, head, self.held_out
        return head_records(*arguments, lambda: head.outcome)

    def head(
        self, kind: str, slot: Slot, device: str | None, advance: Callable[[int], object]
    ) -> Head:
        """Loaded if it is saved, else trained, tried on the held-out rows and saved."""
        scorer, question, saved = self.scorer, self.question, self.scorer.store.saved
        settings = vars(slot) | {
            "head": kind,
            "label": question.label,
            "split": question.split,
            "seed": question.seed,
            "final_norm": scorer.final_norm,
            "width": scorer.store.manifest.token(slot).width,
            "n_train": len(self.train),
            "recipe": KNN if kind == "knn" else {"strengths": self.strengths},
        }
        inputs = scorer.inputs(slot, question)
        id_ = f"h{digest_json([settings, inputs, digest(self.train), digest(self.held_out)])[:11]}"
        if found := Head.decode(saved.read(f"{id_}.safetensors")):
            advance(_fits(kind, self.strengths))
            return found
        if kind == "knn":
            tensors, chosen = {"classes": self.coded.astype(np.int32)}, {"unconverged": False}
            advance(1)
        else:
            data = scorer.features(slot), self.train, self.coded, self.inner
            tensors, chosen = fit_linear(kind, *data, self.strengths, device, advance)
        none, plane = np.empty(0), scorer.plane(slot)
        kept = id_, settings | chosen, self.classes, self.train.astype(np.int32), tensors, inputs
        head = Head(
            *kept, Outcome(none, none, none, none, []), scorer.norms[slot.model], plane, device
        )
        head = replace(head, outcome=head.tried(plane, self.held_out, self.values[self.held_out]))
        saved.write(f"{id_}.safetensors", head.encode())
        return head
