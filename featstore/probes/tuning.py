"""The tuned recipe: the study's training, on conditioned input, stopped where validation peaks.

A conditioning is an affine map of the unit-length features, so it folds into the probe.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from featstore.probes.held import Held
from featstore.probes.probe import Trained
from featstore.probes.recipe import CONDITIONINGS, Recipe
from featstore.probes.training import checkpoints
from featstore.probes.validation import Validation
from featstore.retrieval.ranks import Metrics
from featstore.retrieval.scoring import score_queries
from featstore.retrieval.space import Rows, unit
from featstore.store.final_norm import Mapped

Choice = tuple[str, int]
"""A conditioning, and the step to stop after."""

_STOPS = (0.01, 0.04, 0.15, 0.4, 1.0)  # shares of the schedule
_RIDGE = 0.01  # of the mean variance, added in every direction before whitening
_MOST_ROWS = 20_000  # from which a covariance is estimated


@dataclass(frozen=True, eq=False)
class Conditioning:
    """`(unit(x) − mean) @ matrix`, in float64 until the mean is gone."""

    mean: np.ndarray
    matrix: np.ndarray | None = None

    @classmethod
    def fit(
        cls, name: str, features: Rows, rows: np.ndarray, classes: np.ndarray
    ) -> "Conditioning":
        x = unit(features[rows], rows)
        mean = x.mean(axis=0)
        if name == "centred":
            return cls(mean)
        x -= mean
        if name == "within-class":
            _, codes, sizes = np.unique(classes, return_inverse=True, return_counts=True)
            sums = np.zeros((len(sizes), x.shape[1]))
            np.add.at(sums, codes, x)
            x -= (sums / sizes[:, None])[codes]
        variances, directions = np.linalg.eigh(x.T @ x)
        scales = (variances / variances.mean() + _RIDGE) ** -0.5
        return cls(mean, ((directions * scales) @ directions.T).astype(np.float32))

    def __call__(self, features: np.ndarray) -> np.ndarray:
        centred = (unit(features) - self.mean).astype(np.float32)
        return centred if self.matrix is None else centred @ self.matrix

    def fold(self, head: Trained) -> Trained:
        """The same probe, for unit-length features."""
        weight = head.weight if self.matrix is None else head.weight @ self.matrix.T
        return replace(head, weight=weight, bias=-(weight.astype(float) @ self.mean))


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
    """A probe for each of `dims`: the best of `trials`, trained again on all of `rows`."""
    steps = recipe.n_steps(len(rows))
    settings = replace(recipe, epochs=None, steps=steps), seed, device, advance
    stops = sorted({max(1, round(share * steps)) for share in _STOPS})
    errors = trials(features, rows, classes, validation, stops, dims, *settings)
    choices = {dim: choose(errors[dim], ("none", steps)) for dim in dims}
    found, spent = {}, 0
    for name in CONDITIONINGS:
        if not (widths := [dim for dim in dims if choices[dim][0] == name]):
            continue
        ends = sorted({choices[dim][1] for dim in widths})
        run = _conditioned(name, features, rows, classes, ends, widths, *settings[:-1], _silent)
        for end, heads in zip(ends, run, strict=True):
            for dim, head in zip(widths, heads, strict=True):
                if choices[dim][1] == end:
                    found[dim] = replace(head, chosen={"conditioning": name, "stopped_at": end})
    advance(steps - spent)
    return [found[dim] for dim in dims]


def trials(
    features: Rows,
    rows: np.ndarray,
    classes: np.ndarray,
    validation: Validation,
    stops: Sequence[int],
    dims: Sequence[int],
    *settings: Any,
) -> dict[int, dict[Choice, np.ndarray]]:
    """For each width and choice, every validation query's 1 − average precision."""
    errors: dict[int, dict[Choice, np.ndarray]] = {dim: {} for dim in dims}
    task, fit = validation.task, validation.fit
    aside = Held(Mapped(features, unit), task.gallery)
    for name in CONDITIONINGS:
        run = _conditioned(name, features, rows[fit], classes[fit], stops, dims, *settings)
        for stop, heads in zip(stops, run, strict=True):
            for dim, head in zip(dims, heads, strict=True):
                precision = score_queries(Mapped(aside, head.project), task, Metrics())["map"]
                errors[dim][name, stop] = 1 - precision[~np.isnan(precision)]
    return errors


def choose(errors: dict[Choice, np.ndarray], default: Choice) -> Choice:
    best = min(errors, key=lambda choice: errors[choice].mean())
    return best if errors[best].mean() < 0.9 * errors[default].mean() else default


def _conditioned(
    name: str, features: Rows, rows: np.ndarray, classes: np.ndarray, *arguments: Any
) -> Iterator[list[Trained]]:
    """`checkpoints` on conditioned features, with each probe folded to take unconditioned ones."""
    if name == "none":
        yield from (heads for [heads] in checkpoints([features], rows, classes, *arguments))
        return
    sample = np.sort(np.random.default_rng(0).permutation(len(rows))[:_MOST_ROWS])
    conditioning = Conditioning.fit(name, features, rows[sample], classes[sample])
    held = Held(Mapped(features, conditioning), rows)
    for [heads] in checkpoints([held], rows, classes, *arguments):
        yield list(map(conditioning.fold, heads))


def _silent(steps: int) -> None:
    """The last runs share one run's length of the progress bar."""
