"""Using a probe or head in another store than the one it was trained in."""

from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

import numpy as np

from featstore.operations.reuse import model_difference
from featstore.operations.saved_splits import split_rows
from featstore.operations.scorer import Question, Scorer
from featstore.probes.head import Head
from featstore.probes.probe import Probe
from featstore.retrieval.task import Task
from featstore.runtime.errors import FeatstoreError, counted, some
from featstore.runtime.files import digest
from featstore.runtime.progress import notice
from featstore.store.format import DIGEST, Slot
from featstore.store.reader import Store

P = TypeVar("P", Probe, Head)


class NotingScorer(Scorer):
    """A scorer whose records also say which store a probe came from, and what that left out."""

    lender: str | None = None
    seen: np.ndarray = np.empty(0, int)

    def leave_out(self, rows: np.ndarray, use: "Use[P]", *, final: bool = True) -> np.ndarray:
        """The mask `rows`, less the images that a borrowed probe was trained on."""
        self.lender, self.seen = use.lender, np.flatnonzero(rows & use.seen & self.usable)
        if len(self.seen) and not (rows & ~use.seen & self.usable).any():
            raise FeatstoreError(
                f"{use.probe.id} was trained on every image that it would be scored on here. "
                "Score it on other images."
            )
        if final and len(self.seen):
            notice(
                f"Leaving out {counted(len(self.seen), 'row')}: {use.probe.id} was trained on "
                "the same images."
            )
        return rows & ~use.seen

    def _context(
        self, slot: Slot, question: Question, task: Task, probe: Probe | None
    ) -> dict[str, Any]:
        context = super()._context(slot, question, task, probe)
        if self.lender and probe:
            context["probe_store"] = self.lender
        if len(self.seen):
            # Under the split's own name, these scores would pass for scores of all its rows.
            name = filter(None, [question.split, "unseen", digest(self.seen)[:6]])
            context |= {"split": "-".join(name), "n_seen": len(self.seen)}
        return context


@dataclass(frozen=True, eq=False)
class Use(Generic[P]):
    """A probe or head as one store sees it."""

    probe: P
    slot: Slot
    seen: np.ndarray
    """(image,) bool: the rows whose image a borrowed probe was trained on."""
    lender: str | None = None
    """The name of the store that it was trained in, if that is another."""


def borrow(store: Store, source: Store, probe: P, models: list[str]) -> Use[P]:
    """`source`'s probe on the plane of `store` that has the same meaning, or a refusal."""
    theirs, lender = Slot(**probe.inputs["slot"]), source.path.name
    name = f"{lender}:{probe.id}"
    model = _same_model(store, source, theirs, name, models)
    stored = store.manifest.models[model]
    if theirs.token not in stored.tokens or theirs.layer not in stored.layers:
        raise FeatstoreError(
            f"{name} was trained on the {theirs.token} token of layer {theirs.layer}, and "
            f"{store.path.name} has {model} only with the tokens {some(stored.tokens)} at layers "
            f"{some(sorted(stored.layers), 64)}. Add it with `featstore extract --token "
            f"{theirs.token} --layer {theirs.layer}`."
        )
    slot = Slot(model, theirs.token, theirs.layer)
    ours, needed = store.manifest.token(slot).width, source.manifest.token(theirs).width
    if ours != needed:
        raise FeatstoreError(f"{name} takes {needed} features, and {model} has {ours}.")
    if slot.token == "gram":
        pair = (
            store.constant(model, "gram_projection"),
            source.constant(theirs.model, "gram_projection"),
        )
        if not np.array_equal(*pair):
            raise FeatstoreError(
                f"The two stores made gram with different projections. Extract the images into "
                f"{lender}, or train the probe in {store.path.name}."
            )
    digests = store.row_table[DIGEST]
    trained = source.row_table[DIGEST].iloc[_training_rows(source, theirs, probe)]
    seen = (digests.isin(trained) & (digests != "")).to_numpy()
    if (trained == "").any() or (digests == "").any():
        notice(f"Imported rows have no image, so any that {name} was trained on go unrecognised.")
    inputs, settings = store.saved.inputs(slot, [], []), probe.settings | {"model": model}
    return Use(replace(probe, id=name, inputs=inputs, settings=settings), slot, seen, lender)


def _same_model(store: Store, source: Store, theirs: Slot, name: str, models: list[str]) -> str:
    if len(models) > 1:
        raise FeatstoreError(f"{name} fits one model. Give --model once, or leave it out.")
    info, differences = source.manifest.models[theirs.model].info, {}
    offered = [store.model_name(model) for model in models] or store.models
    for model in sorted(offered, key=lambda model: model != theirs.model):
        own = store.manifest.models[model].info
        if "weights" in own and "weights" in info:
            if not (difference := model_difference(own, info)):
                return model
            differences[model] = f"differs in {difference}"
        elif models:
            notice(
                f"Imported features have no record of weights: trusting that {name} fits {model}."
            )
            return model
        else:
            differences[model] = "cannot be checked, as imported features record no weights"
    unchecked = any(text.startswith("cannot") for text in differences.values())
    raise FeatstoreError(
        f"{name} was trained on {theirs.model}, and fits no model of {store.path.name}: "
        f"{some(f'{model} {text}' for model, text in differences.items()) or 'it has none'}. "
        "Extract these images with the same weights and preprocessing"
        f"{', or vouch for a model with `evaluate --model`' * unchecked}."
    )


def _training_rows(source: Store, slot: Slot, probe: Probe | Head) -> np.ndarray:
    if isinstance(probe, Head):
        return probe.train
    split, label, seed = (probe.settings[key] for key in ("split", "label", "seed"))
    trained = split_rows(source, split, label, seed, final=False).train & source.filled(slot)
    if trained[probe.held_out].any() or trained.sum() < probe.settings["n_train"]:
        trained = source.filled(slot)  # its saved split is lost, so any other row may have trained
        trained[probe.held_out] = False
    return np.flatnonzero(trained)
