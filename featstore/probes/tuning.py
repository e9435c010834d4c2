"""The tuned recipe: the study's training, on conditioned input, stopped where validation peaks."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from featstore.probes.conditioning import Conditioning
from featstore.probes.held import Held
from featstore.probes.probe import Trained
from featstore.probes.recipe import CONDITIONINGS, Recipe
from featstore.probes.training import checkpoints
from featstore.probes.validation import Validation
from featstore.retrieval.ranks import Metrics
from featstore.retrieval.scoring import score_queries
from featstore.retrieval.space import Rows, unit
from featstore.runtime.progress import silent
from featstore.store.final_norm import Mapped

Choice = tuple[str, int]
"""A conditioning, and the step to stop after."""

_STOPS = (0.01, 0.04, 0.15, 0.4, 1.0)  # shares of the schedule
_SHARE, _GAIN = 0.1, 0.01  # the study's recipe is kept unless its error falls by either


def tune(
    features: Rows,
    rows: np.ndarray,
    classes: np.ndarray,
    validation: Validation,
    dims: Sequence[int],
    recipe: Recipe,
    seed: int,
    device: torch.device,
    advance: Callable[[int], object],
) -> list[Trained]:
    """A probe for each of `dims`: the best of the trials, trained again on all of `rows`."""
    steps = recipe.n_steps(len(rows))
    settings = replace(recipe, epochs=None, steps=steps), seed, device, advance
    stops = sorted({max(1, round(share * steps)) for share in _STOPS})
    errors = _trials(features, rows, classes, validation, stops, dims, *settings)
    choices = {dim: _choose(errors[dim], ("none", steps)) for dim in dims}
    found = {}
    for name in CONDITIONINGS:
        if not (widths := [dim for dim in dims if choices[dim][0] == name]):
            continue
        ends = sorted({choices[dim][1] for dim in widths})
        run = _conditioned(name, features, rows, classes, ends, widths, *settings[:-1], silent)
        for end, heads in zip(ends, run, strict=True):
            for dim, head in zip(widths, heads, strict=True):
                if choices[dim][1] == end:
                    found[dim] = replace(head, chosen={"conditioning": name, "stopped_at": end})
    advance(steps)  # the last runs share one run's length of the bar
    return [found[dim] for dim in dims]


def _trials(
    features: Rows,
    rows: np.ndarray,
    classes: np.ndarray,
    validation: Validation,
    stops: Sequence[int],
    dims: Sequence[int],
    *settings: Any,
) -> dict[int, dict[Choice, float]]:
    """For each width and choice, 1 − mAP on the validation rows."""
    errors: dict[int, dict[Choice, float]] = {dim: {} for dim in dims}
    task, fit = validation.task, validation.fit
    aside = Held(Mapped(features, unit), task.gallery)
    for name in CONDITIONINGS:
        run = _conditioned(name, features, rows[fit], classes[fit], stops, dims, *settings)
        for stop, heads in zip(stops, run, strict=True):
            for dim, head in zip(dims, heads, strict=True):
                precision = score_queries(Mapped(aside, head.project), task, Metrics())["map"]
                errors[dim][name, stop] = 1 - float(np.nanmean(precision))
    return errors


def _choose(errors: dict[Choice, float], study: Choice) -> Choice:
    """Of equally good choices, as where validation is perfect, the one that trains longest."""
    best = min(errors, key=lambda choice: (errors[choice], -choice[1]))
    return best if errors[study] - errors[best] > min(_SHARE * errors[study], _GAIN) else study


def _conditioned(
    name: str, features: Rows, rows: np.ndarray, classes: np.ndarray, *arguments: Any
) -> Iterator[list[Trained]]:
    """`checkpoints` on conditioned features, with each probe folded to take unconditioned ones."""
    if name == "none":
        yield from (heads for [heads] in checkpoints([features], rows, classes, *arguments))
        return
    conditioning = Conditioning.fit(name, features, rows, classes)
    held = Held(Mapped(features, conditioning), rows)
    for [heads] in checkpoints([held], rows, classes, *arguments):
        yield list(map(conditioning.fold, heads))
