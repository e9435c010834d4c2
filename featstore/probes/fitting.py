"""Choosing a head's strength on validation rows, then fitting it to all the training rows."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from featstore.probes.head import Fit
from featstore.probes.ridge import ridge_path
from featstore.probes.scaling import Scaler
from featstore.probes.splits import Sides
from featstore.retrieval.space import Rows, blocks
from featstore.runtime.tasks import collector_paused
from featstore.store.final_norm import Mapped

STRENGTHS = (1e5, 1e4, 1e3, 100.0, 10.0, 1.0, 0.1, 0.01)


def fit_linear(
    head: str,
    features: Rows,
    rows: np.ndarray,
    targets: np.ndarray,
    inner: Sides,
    strengths: Sequence[float],
    device: str | None,
    advance: Callable[[int], object] = lambda fits: None,
) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """A `logistic` or `ridge` head's tensors, and what to record of how they were found.

    Args:
        rows: The training rows.
        targets: (len(rows),): class codes from 0, or numbers.
        inner: Masks over `rows`. Each strength is fitted to one side and scored on the other.
        strengths: Descending. With only one, `inner` is not used.
    """
    scaler = Scaler.of(features, rows)
    scaled, scores = Mapped(features, scaler), []

    def choose(fits: Iterable[Fit]) -> tuple[float, Fit]:
        best, checked = None, rows[inner.held_out]
        for strength, fit in zip(strengths, fits, strict=True):
            found = _validate(fit, scaled, checked, targets[inner.held_out])
            scores.append({"strength": strength} | found)
            merit = found.get("accuracy", 0), -found["loss"]
            if best is None or merit > best[0]:
                best = merit, strength, fit
            advance(1)
        assert best
        return best[1:]

    strength, several = strengths[0], len(strengths) > 1
    if head == "ridge":
        if several:
            fits = ridge_path(scaled, rows[inner.train], targets[inner.train], strengths)
            strength, _ = choose(fits)
        [fit] = ridge_path(scaled, rows, targets, [strength])
    else:
        with collector_paused():
            from featstore.probes.logistic import COARSE, FINE, Logistic
            from featstore.runtime.devices import choose_device

        order = np.argsort(~inner.train, kind="stable")
        problem = Logistic(scaled, rows[order], targets[order], choose_device(device))
        if several:
            strength, start = choose(problem.path(strengths, COARSE, int(inner.train.sum())))
            fit = problem.refine(start, strength)
        else:
            [fit] = problem.path(strengths, FINE)
    advance(1)
    chosen = {"strength": strength, "validation": scores, "steps": fit.steps}
    tensors = vars(scaler) | {"weight": fit.weight, "bias": fit.bias}
    return tensors, chosen | {"unconverged": not fit.converged}


def _validate(fit: Fit, features: Rows, rows: np.ndarray, targets: np.ndarray) -> dict[str, float]:
    """Mean squared error as `loss`; or mean cross-entropy as `loss`, and `accuracy`."""
    loss = right = 0.0
    for block in blocks(len(rows), 1024):
        outputs, truth = features[rows[block]] @ fit.weight.T + fit.bias, targets[block]
        if len(fit.weight) == 1:
            loss += float(np.square(outputs[:, 0] - truth).sum())
            continue
        outputs = outputs.astype(np.float64) - outputs.max(1, keepdims=True)
        own = outputs[np.arange(len(truth)), truth]
        loss += float((np.log(np.exp(outputs).sum(1)) - own).sum())
        right += int((outputs.argmax(1) == truth).sum())
    accuracy = {"accuracy": right / len(rows)} if len(fit.weight) > 1 else {}
    return accuracy | {"loss": loss / len(rows)}
