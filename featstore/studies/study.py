"""`study`: every analysis that a store allows, computing only what it lacks."""

from functools import partial
from typing import Any

import pandas as pd

from featstore.operations.options import OneOrMore, as_list, check_choice
from featstore.operations.probe import check_device
from featstore.operations.sweep import sweep
from featstore.runtime.errors import FeatstoreError, system_errors
from featstore.runtime.files import PathLike
from featstore.store.reader import Store, open_store
from featstore.store.results import as_table
from featstore.studies.cost import Cost
from featstore.studies.jobs import OfProbes
from featstore.studies.plan import Part, Planner, Scope, StudyJob

ANALYSES = (
    *("curves", "errors", "gallery", "prefixes", "tokens", "losses", "spectrum"),
    *("controls", "splits"),
)


@system_errors
def study(
    store: PathLike | Store,
    *,
    only: OneOrMore[str] = None,
    model: OneOrMore[str] = None,
    label: OneOrMore[str] = None,
    layer: OneOrMore[int] = None,
    dim: OneOrMore[int] = None,
    seed: OneOrMore[int] = 42,
    recipe: str = "study",
    steps: int | None = None,
    final_norm: bool = False,
    k: int = 10,
    sample: int | None = None,
    device: str | None = None,
    scheduler: str | None = None,
    dry_run: bool = False,
) -> pd.DataFrame:
    """Run the analyses and save their results; one row each, saying what was left out and why.

    Args:
        store: A store or its path.
        only: Of curves, errors, gallery, prefixes, tokens, losses, spectrum, controls and splits.
        model: By default every stored model, on the rows they all have.
        label: By default `content` and `style`, or `category` in a store with neither.
        layer: By default every stored layer.
        dim: The probes' widths; 32, 64, 128 and 256 by default. Comparisons use the widest.
        seed: Decides the splits, the initial weights and the batches. Give several to repeat.
        recipe: `study` or `tuned`.
        steps: Training steps for each probe, in place of the recipe's.
        final_norm: Apply the model's final norm to the features first.
        k: How many neighbours the error analyses look at.
        sample: Score a seeded sample of so many queries, against the whole gallery.
        device: By default the best present: CUDA, MPS or the CPU.
        scheduler: The address of a dask.distributed scheduler, whose workers each take a layer.
        dry_run: Compute and save nothing, and give the cost of what is missing.
    """
    store, names = open_store(store), as_list(only) or list(ANALYSES)
    for name in names:
        check_choice("analysis", name, ANALYSES)
    scope = Scope(model, label, layer, dim, seed, recipe, steps, final_norm, k, sample)
    names.sort(key=ANALYSES.index)
    if dry_run:
        check_device(device, None)
        parts, cost = plan(store, scope, names, final=False), Cost(store.saved.names(), device)
        facts = {name: cost.of(part.jobs) for name, part in parts.items()}
    else:
        parts, tables = run(store, scope, names, device, scheduler)
        facts = {name: _counts(table) for name, table in tables.items()}
    return pd.DataFrame(
        {"analysis": name, "status": _status(part, dry_run)}
        | facts[name]
        | {"left_out": part.left_out}
        for name, part in parts.items()
    )


def plan(
    store: Store, scope: Scope, names: list[str], device: str | None = None, *, final: bool
) -> dict[str, Part]:
    """Each analysis's jobs. It is an error if there are none at all."""
    planner = Planner(store, scope, device, final=final)
    parts = {name: planner.part(name) for name in names}
    if not (jobs := _jobs(parts)):
        reasons = dict.fromkeys(reason for part in parts.values() for reason in part.left_out)
        raise FeatstoreError("\n- ".join([f"Nothing can be run on {store.path}:", *reasons]))
    asked = [job.experiment if isinstance(job, OfProbes) else job for job in jobs]
    planner.scorer.announce({each.question: each.task for each in asked})
    return parts


def run(
    store: Store, scope: Scope, names: list[str], device: str | None, scheduler: str | None
) -> tuple[dict[str, Part], dict[str, pd.DataFrame]]:
    """Each analysis's plan, and its records."""
    check_device(device, scheduler)
    parts = plan(store, scope, names, device, final=True)
    found = iter(sweep(store, _jobs(parts), partial(_replan, scope, names), device, scheduler))
    return parts, {
        name: as_table([record for _ in part.jobs for record in next(found)])
        for name, part in parts.items()
    }


def _jobs(parts: dict[str, Part]) -> list[StudyJob]:
    return [job for part in parts.values() for job in part.jobs]


def _replan(scope: Scope, names: list[str], store: Store, device: str | None) -> list[StudyJob]:
    return _jobs(plan(store, scope, names, device, final=True))


def _status(part: Part, dry_run: bool) -> str:
    if not part.jobs:
        return "left out"
    return ("planned" if dry_run else "done") + " in part" * bool(part.left_out)


def _counts(table: pd.DataFrame) -> dict[str, Any]:
    unconverged = table["probe"][table["unconverged"].eq(True)] if len(table) else table["probe"]
    counts = {"results": len(table), "probes": table["probe"].nunique()}
    return counts | {"unconverged": unconverged.nunique()}
