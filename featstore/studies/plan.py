"""Which analyses a store allows, and the jobs that make each one."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import product

import numpy as np

from featstore.operations.experiment import CONTROLS, Experiment
from featstore.operations.options import OneOrMore, as_ints, as_list
from featstore.operations.probe import as_dims, as_recipe, as_seeds, probed_labels
from featstore.operations.saved_splits import split_name
from featstore.operations.scorer import Question, Scorer
from featstore.probes.recipe import Recipe
from featstore.probes.splits import JOINT, default_split
from featstore.runtime.errors import FeatstoreError
from featstore.store.reader import Store
from featstore.studies.jobs import Errors, Examples, OfProbes, Prefixes, RawScores

DIMS = (32, 64, 128, 256)
MOST_K = 1000
StudyJob = Experiment | OfProbes | RawScores


@dataclass(frozen=True)
class Scope:
    """How a study is narrowed or varied. The fields are `study`'s arguments."""

    model: OneOrMore[str] = None
    label: OneOrMore[str] = None
    layer: OneOrMore[int] = None
    dim: OneOrMore[int] = None
    seed: OneOrMore[int] = None
    recipe: str = "study"
    steps: int | None = None
    final_norm: bool = False
    k: int = 10
    sample: int | None = None


@dataclass
class Part:
    """One analysis: its jobs, and why any others cannot be run."""

    jobs: list[StudyJob] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)


class Planner:
    """Builds each analysis's `Part`. Splits are saved only if `final`."""

    def __init__(self, store: Store, scope: Scope, device: str | None, *, final: bool) -> None:
        self.store, self.scope, self.device, self.final = store, scope, device, final
        self.dims, self.seeds = sorted(as_dims(scope.dim) or DIMS), as_seeds(scope.seed)
        self.recipe = as_recipe(scope.recipe, {"steps": scope.steps})
        if not 1 <= scope.k <= MOST_K:
            raise FeatstoreError(f"k must be from 1 to {MOST_K:,}; got {scope.k}.")
        Question("", sample=scope.sample)
        self.layers = as_ints("layer", scope.layer)
        self.scorer = Scorer(
            store, as_list(scope.model), self.layers, "cls", scope.final_norm, device
        )
        self.labels = probed_labels(store, scope.label) if scope.label else None
        self._experiments: dict[tuple[Scorer, Question], Experiment] = {}
        self._part = Part()

    def part(self, analysis: str) -> Part:
        self._part = Part()
        with self._or_left_out():
            self._part.jobs.extend(getattr(self, f"_{analysis}")())
        return self._part

    @contextmanager
    def _or_left_out(self, what: str = "") -> Iterator[None]:
        """Note why something cannot be run, and carry on without it."""
        try:
            yield
        except FeatstoreError as error:
            if (reason := f"{what}{error}") not in self._part.left_out:
                self._part.left_out.append(reason)

    def _has(self, label: str) -> bool:
        return label in self.store.manifest.labels and self.store.label_text[label].notna().any()

    def _need(self, *labels: str) -> None:
        if lacking := [name for name in labels if not self._has(name)]:
            raise FeatstoreError(f"The store has no {' or '.join(lacking)} label.")

    def _own(self) -> list[tuple[str, str]]:
        """Each label, on the split that holds out its own values."""
        labels = self.labels or probed_labels(self.store, None)
        return [(label, default_split(label)) for label in labels]

    def _crossed(self) -> list[tuple[str, str]]:
        """The study's labels on both of its splits."""
        both = ["instance", "style"] if self._has("content") and self._has("style") else []
        pairs = [(name, own if own not in both else None) for name, own in self._own()]
        return [(name, split) for name, own in pairs for split in ([own] if own else both)]

    def _probes(
        self, pairs: list[tuple[str, str]], dims: list[int], scorer: Scorer | None = None
    ) -> Iterator[Experiment]:
        for (label, split), seed in product(pairs, self.seeds):
            key = scorer or self.scorer, Question(label, split, seed, sample=self.scope.sample)
            with self._or_left_out(f"{label} on the {split} split: "):
                if key not in self._experiments:
                    split_name(self.store, split)
                    new = Experiment.of(*key, dims, self.recipe, final=self.final)
                    self._experiments[key] = new
                yield replace(self._experiments[key], dims=dims)

    def _widest(self, pairs: list[tuple[str, str]]) -> Iterator[Experiment]:
        return self._probes(pairs, self.dims[-1:])

    def _curves(self) -> Iterator[StudyJob]:
        with self._or_left_out():
            if self.labels or self._has("content") or self._has("style"):
                self._need(*self.labels or ["content", "style"])
        return self._probes(self._crossed(), self.dims)

    def _errors(self) -> Iterator[StudyJob]:
        self._need("content_category")
        return (Errors(each, self.scope.k) for each in self._probes(self._crossed(), self.dims))

    def _gallery(self) -> Iterator[StudyJob]:
        self._need("content", "content_category")
        experiments = self._widest(self._crossed())
        return (Examples(e, self.scope.k) for e in experiments if e.question.seed == self.seeds[0])

    def _prefixes(self) -> Iterator[StudyJob]:
        return map(Prefixes, self._widest(self._crossed()))

    def _tokens(self) -> Iterator[StudyJob]:
        others: list[StudyJob] = []
        models = as_list([slot.model for slot in self.scorer.slots])
        for token in ("patch_mean", "gram"):
            having = [model for model in models if token in self.store.tokens(model)]
            if lacking := [model for model in models if model not in having]:
                self._part.left_out.append(
                    f"{token} is not stored for {', '.join(lacking)}. "
                    f"`featstore extract --token {token}` adds it."
                )
            if having:
                norm = self.scope.final_norm and token != "gram"
                scorer = Scorer(self.store, having, self.layers, token, norm, self.device)
                others += self._probes(self._own(), self.dims[-1:], scorer)
        yield from [*self._widest(self._own()), *others] if others else []

    def _losses(self) -> Iterator[StudyJob]:
        for each in self._widest(self._own()):
            yield from (each, replace(each, recipe=replace(self.recipe, loss="infonce")))

    def _controls(self) -> Iterator[StudyJob]:
        plain = Recipe(steps=self.recipe.steps)
        for each in self._widest(self._own()):
            yield each
            yield from (replace(each, recipe=plain, control=name) for name in CONTROLS)
            if each.question.label == "style" and self._has("content"):
                question = replace(each.question, exclude_same=("content",))
                yield from self._raw(question, np.isin(np.arange(len(self.store)), each.held_out))

    def _splits(self) -> Iterator[StudyJob]:
        self._need("content", "style")
        pairs = [(label, split) for label, split in self._crossed() if split != "rows"]
        labels = as_list([label for label, _ in pairs])
        if "style" in labels:
            pairs.append(("style", "style_category"))
        return self._widest(pairs + [(label, JOINT) for label in labels])

    def _spectrum(self) -> Iterator[StudyJob]:
        self._need("lam", "content")
        query, gallery = (None, None) if self.scorer.is_spectrum else ("lam < 1", "lam == 1")
        instance = Question(
            "content", None, None, query, gallery, (), "lam", sample=self.scope.sample
        )
        everything = np.ones(len(self.store), bool)
        yield from self._raw(instance, everything)
        self._need("content_category")
        for excluded in ((), ("content",)):
            category = replace(instance, label="content_category", exclude_same=excluded)
            yield from self._raw(category, everything)

    def _raw(self, question: Question, rows: np.ndarray) -> Iterator[StudyJob]:
        with self._or_left_out():
            yield RawScores(self.scorer, question, self.scorer.task(question, rows))
