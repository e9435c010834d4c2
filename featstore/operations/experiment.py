"""A label on a split: its training rows, the task that scores it, and its saved probes."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from featstore.operations.saved_splits import split_rows
from featstore.operations.scorer import Question, Scorer
from featstore.probes.probe import Probe, Trained
from featstore.probes.recipe import Recipe
from featstore.probes.splits import split_units
from featstore.probes.validation import Validation
from featstore.retrieval.task import Task
from featstore.runtime.errors import FeatstoreError
from featstore.runtime.files import digest, digest_json
from featstore.runtime.progress import progress
from featstore.runtime.tasks import batched, collector_paused
from featstore.store.format import Slot
from featstore.store.mapping import expect_random_reads

CONTROLS = ("random", "shuffled")
Advance = Callable[[int], object]


@dataclass(frozen=True, eq=False)
class Experiment:
    scorer: Scorer
    question: Question
    train: np.ndarray
    held_out: np.ndarray
    task: Task
    dims: list[int]
    recipe: Recipe = field(default_factory=Recipe)
    control: str | None = None

    @classmethod
    def of(
        cls, scorer: Scorer, question: Question, dims: list[int], recipe: Recipe, *, final: bool
    ) -> "Experiment":
        label, split, seed = question.label, str(question.split), question.seed or 0
        sides = split_rows(scorer.store, split, label, seed, final=final)
        task = scorer.task(question, sides.held_out)
        train = np.flatnonzero(sides.train & scorer.usable & (task.classes >= 0))
        sizes = np.unique(task.classes[train], return_counts=True)[1]
        if len(sizes) < 2 or sizes.max() < 2:
            raise FeatstoreError(
                f"{label} has too few classes to split: the {split} split leaves {len(sizes)} to "
                f"train on, of up to {sizes.max(initial=0)} rows each, and a probe needs 2 classes "
                "and 2 rows of one. Use another split or label, or add images."
            )
        held_out = np.flatnonzero(sides.held_out & scorer.usable)
        experiment = cls(scorer, question, train, held_out, task, dims, recipe)
        if recipe.tuned:
            experiment.validation()
        return experiment

    @property
    def slots(self) -> list[Slot]:
        return self.scorer.slots

    @property
    def steps(self) -> int:
        """The training steps at one layer, or for the tuned recipe the most there can be."""
        return 0 if self.control == "random" else self.recipe.most_steps(len(self.train))

    def validation(self) -> Validation:
        """Training rows set aside as the split sets aside its own."""
        units = [self.scorer.codes(name) for name in split_units(str(self.question.split))]
        return Validation.of(
            self.train, self.task.classes, units, self.scorer.files, self.question.seed or 0
        )

    def records(self, slot: Slot, advance: Advance) -> list[dict[str, Any]]:
        """The scores of the raw features, and of each probe."""
        probes = [None, *self.probes(slot, advance)]
        scores = (self.scorer.score(slot, self.question, self.task, each) for each in probes)
        return [record for records in scores for record in records]

    @property
    def trains_plainly(self) -> bool:
        """Whether a plane takes one training run, so that several can go on together."""
        return not self.recipe.tuned and self.control != "random"

    def must_train(self, saved: set[str]) -> bool:
        return any(self.lacking(slot, saved) for slot in self.slots)

    def lacking(self, slot: Slot, saved: set[str]) -> tuple[int, ...]:
        """The widths whose probes are not among these files."""
        return tuple(dim for dim, name in self.files(slot).items() if name not in saved)

    def files(self, slot: Slot) -> dict[int, str]:
        return {dim: f"{name}.safetensors" for dim, name in self.ids(slot).items()}

    def ids(self, slot: Slot) -> dict[int, str]:
        inputs = self.scorer.inputs(slot, self.question)
        data = [self._settings(slot), inputs, digest(self.train), digest(self.held_out)]
        return {dim: f"p{digest_json([dim, data])[:11]}" for dim in self.dims}

    def _settings(self, slot: Slot) -> dict[str, Any]:
        recipe = asdict(self.recipe)
        for name in ["epochs", "steps", *([] if self.recipe.tuned else ["tuned"])]:
            del recipe[name]
        return vars(slot) | {
            "label": self.question.label,
            "split": self.question.split,
            "seed": self.question.seed,
            "final_norm": self.scorer.final_norm,
            "n_train": len(self.train),
            "steps": 0 if self.control == "random" else self.recipe.n_steps(len(self.train)),
            "recipe": recipe,
            **({"control": self.control} if self.control else {}),
        }

    def probes(self, slot: Slot, advance: Advance) -> list[Probe]:
        """The probe for each width: loaded if it is saved, else trained and saved."""
        saved = self.scorer.store.saved
        found = {dim: Probe.decode(saved.read(name)) for dim, name in self.files(slot).items()}
        if missing := [dim for dim in self.dims if found[dim] is None]:
            found |= self.save(slot, missing, self.trainer([slot], missing)(advance)[0])
        else:
            advance(self.steps)
        return list(filter(None, found.values()))

    def train_together(self) -> None:
        """On a GPU, train and save at once the missing probes of as many planes as it holds."""
        if not self.trains_plainly:
            return
        with collector_paused():
            from featstore.probes.feed import planes_that_fit
            from featstore.runtime.devices import choose_device

        store, device = self.scorer.store, choose_device(self.scorer.device)
        saved, alike = set(store.saved.names()), defaultdict(list)
        for slot in self.slots:
            if dims := self.lacking(slot, saved):
                alike[store.manifest.token(slot).width, dims].append(slot)
        for (width, dims), slots in alike.items():
            if (most := planes_that_fit(len(self.train), width, device)) < 2:
                continue
            with progress("Training", self.steps * len(slots), "steps") as advance:
                for group in batched(slots, most):
                    for slot, heads in zip(group, self.trainer(group, dims)(advance), strict=True):
                        self.save(slot, dims, heads)

    def save(self, slot: Slot, dims: Sequence[int], heads: list[Trained]) -> dict[int, Probe]:
        scorer, ids, made = self.scorer, self.ids(slot), {}
        inputs, norm = scorer.inputs(slot, self.question), scorer.norms[slot.model]
        for dim, head in zip(dims, heads, strict=True):
            settings = self._settings(slot) | {"dim": dim} | head.chosen
            made[dim] = new = Probe(
                ids[dim], settings, head.weight, head.losses, self.held_out, inputs, norm, head.bias
            )
            scorer.store.saved.write(f"{new.id}.safetensors", new.encode())
        return made

    def trainer(
        self, slots: list[Slot], dims: Sequence[int]
    ) -> Callable[[Advance], list[list[Trained]]]:
        """Training a probe for each of `slots` and `dims`, with its planes open and checked.

        Only if it `trains_plainly` can it take several slots, or be called in another thread.
        """
        scorer, seed = self.scorer, self.question.seed or 0
        if self.control == "random":
            shapes = [(dim, scorer.plane(slots[0]).shape[1]) for dim in dims]
            weights = (np.random.default_rng(seed).standard_normal(s, np.float32) for s in shapes)
            return lambda _: [[Trained(weight, np.empty(0, np.float32)) for weight in weights]]
        with collector_paused():
            from featstore.probes.training import train
            from featstore.probes.tuning import tune
            from featstore.runtime.devices import choose_device

        maps, planes = zip(*((scorer.plane(s), scorer.features(s)) for s in slots), strict=True)
        classes = self.task.classes[self.train]
        if self.control == "shuffled":
            classes = np.random.default_rng(seed).permutation(classes)

        def run(advance: Advance) -> list[list[Trained]]:
            arguments = dims, self.recipe, seed, choose_device(scorer.device), advance
            for plane in maps:
                expect_random_reads(plane, True)
            if self.recipe.tuned:
                heads = [tune(planes[0], self.train, classes, self.validation(), *arguments)]
            else:
                heads = train(planes, self.train, classes, *arguments)
            for plane in maps:
                expect_random_reads(plane, False)
            return heads

        return run
