"""`probe`: train and score linear probes, computing only those that the store lacks."""

from dataclasses import asdict, replace
from functools import partial
from typing import Any

import pandas as pd

from featstore.operations.experiment import CONTROLS, Experiment
from featstore.operations.options import OneOrMore, as_ints, as_list, check_choice
from featstore.operations.saved_splits import split_name
from featstore.operations.scorer import Question, Scorer, check_seed
from featstore.operations.sweep import sweep
from featstore.probes.recipe import RECIPES, Recipe
from featstore.probes.splits import default_split
from featstore.runtime.errors import FeatstoreError, some, system_errors
from featstore.runtime.files import PathLike
from featstore.store.reader import Store, open_store
from featstore.store.results import as_table

MOST_DIM = 4096


@system_errors
def probe(
    store: PathLike | Store,
    *,
    model: OneOrMore[str] = None,
    label: OneOrMore[str] = None,
    layer: OneOrMore[int] = None,
    dim: OneOrMore[int] = None,
    split: OneOrMore[str] = None,
    seed: OneOrMore[int] = 42,
    token: str = "cls",
    final_norm: bool = False,
    recipe: str = "study",
    control: str | None = None,
    sample: int | None = None,
    head: str | None = None,
    strength: OneOrMore[float] = None,
    device: str | None = None,
    scheduler: str | None = None,
    **changes: Any,
) -> pd.DataFrame:
    """Train a probe for every combination asked for, and score each beside the raw features.

    Args:
        store: A store or its path.
        model: By default every stored model, on the rows they all have.
        label: By default `content` and `style`, or `category` in a store with neither.
        layer: By default every stored layer.
        dim: The probes' output widths; 256 by default.
        split: `instance`, `style`, `instance+style`, `rows` or a label's name. By default
            `content` and `style` hold out their own values, and other labels use `rows`.
        seed: Decides the split, the initial weights and the batches. Give several to repeat.
        token: `cls`, `patch_mean` or `gram`.
        final_norm: Apply the model's final norm to the features first.
        recipe: `study`, or `tuned` to choose the conditioning and stopping point by validation.
        control: In place of each probe, a `random` projection, or one trained on `shuffled` labels.
        sample: Score a seeded sample of so many queries, against the whole gallery.
        head: `logistic`, `knn` or `ridge`, to predict the label in place of retrieving by it.
        strength: The regularisation strengths that a head chooses among.
        device: By default the best present: CUDA, MPS or the CPU.
        scheduler: The address of a dask.distributed scheduler, whose workers each take a layer.
        changes: Changes to the study's recipe: `loss`, `epochs`, `steps`, `lr`, `weight_decay`,
            `classes_per_batch`, `rows_per_class`, `gamma`, `alpha`, `temperature`, `bias`.
    """
    store, seeds, dims = open_store(store), as_seeds(seed), as_dims(dim)
    settings = as_recipe(recipe, changes)
    check_choice("control", control, [None, *CONTROLS])
    check_device(device, scheduler)
    if head is not None:
        from featstore.operations.heads import probe_heads

        unused = changes | {"dim": dims, "recipe": settings.tuned, "control": control}
        unused |= {"sample": sample, "scheduler": scheduler}
        if given := [name for name, value in unused.items() if value]:
            raise FeatstoreError(f"--{given[0]} is for retrieval probes. Leave it or --head out.")
        asked: Any = {"model": model, "label": label, "layer": layer, "split": split}
        asked |= {"token": token, "final_norm": final_norm, "strength": strength, "device": device}
        tables = [probe_heads(store, head=head, seed=each, **asked) for each in seeds]
        return pd.concat(tables, ignore_index=True)
    if as_list(strength):
        raise FeatstoreError("--strength needs --head logistic or --head ridge.")
    if control and settings.tuned:
        raise FeatstoreError("A control follows the study's recipe. Leave --recipe out.")
    splits = as_list([split_name(store, name) for name in as_list(split)])
    questions = [
        Question(name, each, number, sample=sample)
        for name in probed_labels(store, label)
        for each in splits or [default_split(name)]
        for number in seeds
    ]
    planes = as_list(model), as_ints("layer", layer), token, final_norm
    plan = partial(_plan, planes, questions, dims or [256], settings, control)
    jobs = plan(store, device)
    found = sweep(store, jobs, plan, device, scheduler)
    models = as_list([slot.model for slot in jobs[0].slots])
    records = [record for records in found for record in records]
    return as_table(sorted(records, key=lambda record: models.index(record["model"])))


def _plan(
    planes: tuple[list[str], list[int], str, bool],
    questions: list[Question],
    dims: list[int],
    recipe: Recipe,
    control: str | None,
    store: Store,
    device: str | None,
) -> list[Experiment]:
    scorer = Scorer(store, *planes, device)
    for final in (False, True):  # every question is checked before any split is saved
        planned = [Experiment.of(scorer, each, dims, recipe, final=final) for each in questions]
    scorer.announce({each.question: each.task for each in planned})
    return [replace(each, control=control) for each in planned]


def as_seeds(seed: OneOrMore[int]) -> list[int]:
    for each in (seeds := as_ints("seed", seed) or [42]):
        check_seed(each)
    return seeds


def as_dims(dim: OneOrMore[int]) -> list[int]:
    if wrong := [width for width in as_ints("dim", dim) if not 1 <= width <= MOST_DIM]:
        raise FeatstoreError(f"--dim must be from 1 to {MOST_DIM:,}; got {wrong[0]}.")
    return as_ints("dim", dim)


def as_recipe(name: str, changes: dict[str, Any]) -> Recipe:
    check_choice("recipe", name, RECIPES)
    for option in changes:
        check_choice("option", option, [field for field in asdict(Recipe()) if field != "tuned"])
    return Recipe(**changes, tuned=name == "tuned")


def check_device(device: str | None, scheduler: str | None) -> None:
    if device is not None and scheduler is None:
        from featstore.runtime.devices import choose_device

        choose_device(device)


def probed_labels(store: Store, label: OneOrMore[str]) -> list[str]:
    if named := as_list([store.label_name(name) for name in as_list(label)]):
        return named
    present = [name for name in store.manifest.labels if store.label_text[name].notna().any()]
    study: list[str] = [name for name in ("content", "style") if name in present]
    if study or "category" in present:
        return study or ["category"]
    raise FeatstoreError(
        "The store has no content, style or category label. Name one with --label, from: "
        f"{some(present, 30)}. `featstore extract --labels FILE` adds more."
    )
