"""Multinomial logistic regression along a path of strengths, by preconditioned L-BFGS.

The objective is scikit-learn's with C = 1 / strength: Σ cross-entropy + strength · ‖W‖² / 2.
Each step is one pass over the rows, so the work lies in taking few. Weights are kept along the
features' principal axes, where the curvature is nearly diagonal, and each strength starts on the
line through the two solutions before it.
"""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from featstore.probes.head import Fit
from featstore.retrieval.space import Rows, blocks
from featstore.runtime.products import linear, true_float32

FINE, COARSE = 1e-7, 3e-4
"""A fit ends when its next step would lower the objective by less than this share."""
MOST_STEPS = 1000
_KEPT_BYTES = 768 * 2**20  # of rows held on the device; the rest are read again at each step
_HISTORY_BYTES = 512 * 2**20


@dataclass(frozen=True, eq=False)
class _Point:
    """The cross-entropy at some parameters, (class, feature + 1): weights, then the bias."""

    at: Tensor
    loss: float
    gradient: Tensor
    curvature: Tensor
    """(class, 1): Σ p (1 − p)."""


class Logistic:
    """Fits to `features[rows]`, which are standardised, or to the first `count` of those rows.

    `classes` are numbered from 0, and each must occur among the rows fitted.
    """

    def __init__(
        self, features: Rows, rows: np.ndarray, classes: np.ndarray, device: torch.device
    ) -> None:
        self._features, self._rows, self._device = features, rows, device
        self._classes = torch.from_numpy(classes).long().to(device)[:, None]
        self._n_classes = int(classes.max()) + 1
        self._size = int(np.clip(2**22 // self._n_classes, 64, 2048))
        self._kept: list[Tensor] = []
        # The axes only speed the search, so a sample of rows serves.
        width = features[rows[:1]].shape[1]
        sample = np.sort(np.random.default_rng(0).permutation(rows)[: 16 * width])
        products = np.zeros((width, width))
        for block in blocks(len(sample), 2048):
            x = features[sample[block]]
            products += x.T @ x
        spectrum, axes = np.linalg.eigh(products / len(sample))
        self._spectrum = torch.from_numpy(spectrum.clip(0)).float().to(device)
        self._axes = torch.from_numpy(axes).float().contiguous().to(device)

    def path(
        self, strengths: Sequence[float], tolerance: float, count: int | None = None
    ) -> Iterator[Fit]:
        """A fit for each of `strengths`, which descend."""
        count = count or len(self._rows)
        prior = self._class_sizes(count).log().float().to(self._device)[:, None]
        point = self._evaluate(
            torch.cat([prior.new_zeros(len(prior), len(self._axes)), prior], 1), count
        )
        before = point
        for number, strength in enumerate(strengths):
            penalty, latest = self._penalty(strength), point
            if number > 1:
                far, near = strengths[number - 2 : number]
                stride = min(2, math.log(near / strength) / math.log(far / near))
                guess = self._evaluate(torch.lerp(before.at, point.at, 1 + stride), count)
                point = min(point, guess, key=lambda each: _objective(each, penalty)[0])
            before = latest
            point, fit = self._minimise(point, penalty, tolerance, count)
            yield fit

    def refine(self, start: Fit, strength: float) -> Fit:
        """The fit to every row, starting from one to some of them."""
        weight, bias = (torch.from_numpy(a).to(self._device) for a in (start.weight, start.bias))
        point = self._evaluate(torch.column_stack([weight @ self._axes, bias]), len(self._rows))
        return self._minimise(point, self._penalty(strength), FINE, len(self._rows))[1]

    def _class_sizes(self, count: int) -> Tensor:
        return torch.bincount(self._classes[:count, 0].cpu()).double()

    def _penalty(self, strength: float) -> Tensor:
        # Of two classes scikit-learn fits the difference, whose squared norm is twice both rows'.
        each = strength * (2 if self._n_classes == 2 else 1)
        return torch.tensor([float(each)] * len(self._axes) + [0], device=self._device)

    def _batches(self, count: int) -> Iterator[tuple[Tensor, Tensor]]:
        for number, block in enumerate(blocks(count, self._size)):
            if number < len(self._kept):
                x = self._kept[number]
            else:
                rows = self._rows[block.start : block.start + self._size]
                x = torch.from_numpy(self._features[rows]).float().to(self._device)
                if 4 * (number + 1) * self._size * x.shape[1] <= _KEPT_BYTES:
                    self._kept.append(x)
            yield x[: block.stop - block.start], self._classes[block]

    @true_float32()
    def _evaluate(self, at: Tensor, count: int) -> _Point:
        weight, bias = linear(at[:, :-1].contiguous(), self._axes), at[:, -1].contiguous()
        d_weight, d_bias = torch.zeros_like(weight), torch.zeros_like(bias)
        curvature, losses = torch.zeros_like(bias), []
        for x, y in self._batches(count):
            logits = linear(x, weight, bias)
            logits -= logits.amax(1, keepdim=True)
            own = logits.gather(1, y)
            odds = logits.clamp_(min=-40).exp_()  # smaller ones would be slow subnormal numbers
            # The other classes are summed apart, since 1 − p rounds to nothing on an easy row.
            right = odds.gather(1, y)
            wrong = odds.scatter_(1, y, 0).sum(1, keepdim=True)
            losses.append(torch.where(own == 0, wrong.log1p(), (wrong + right).log() - own).sum())
            error = odds.scatter_(1, y, -wrong).div_(wrong + right)
            d_weight += linear(error.T, x.T)
            d_bias += error.sum(0)
            size = error.abs_()
            curvature += size.addcmul_(size, size, value=-1).sum(0)
        gradient = torch.column_stack([linear(d_weight, self._axes.T), d_bias])
        return _Point(at, math.fsum(torch.stack(losses).tolist()), gradient, curvature[:, None])

    def _minimise(
        self, point: _Point, penalty: Tensor, tolerance: float, count: int
    ) -> tuple[_Point, Fit]:
        sizes = self._class_sizes(count)
        featureless = -float(sizes @ (sizes / count).log())
        spectrum = torch.cat([self._spectrum, self._spectrum.new_ones(1)])
        history: deque[tuple[Tensor, Tensor, float]] = deque(
            maxlen=int(np.clip(_HISTORY_BYTES // (8 * point.at.numel()), 3, 10))
        )
        value, gradient = _objective(point, penalty)
        for steps in range(MOST_STEPS + 1):
            curvature = point.curvature + 0.1 * point.curvature.mean() + 1e-12
            direction = _direction(gradient, history, curvature * spectrum + penalty)
            slope = _dot(gradient, direction)
            # Under a strong penalty, what the weights gain is a small part of the objective.
            stake = min(value, max(featureless - value, 1e-4 * value))
            converged = 0 <= slope / 2 <= tolerance * stake
            if converged or steps == MOST_STEPS:
                break
            if not (found := self._search(point, direction, slope, penalty, count)):
                break
            moved, earlier, point = found.at - point.at, gradient, found
            value, gradient = _objective(point, penalty)
            if (product := _dot(moved, changed := gradient - earlier)) > 0:
                history.append((moved, changed, product))
        with true_float32():
            weight = linear(point.at[:, :-1].contiguous(), self._axes)
        bias = point.at[:, -1].cpu().numpy().copy()
        return point, Fit(weight.cpu().numpy(), bias, steps, converged)

    def _search(
        self, point: _Point, direction: Tensor, slope: float, penalty: Tensor, count: int
    ) -> _Point | None:
        """A lower point against `direction`, by backtracking; None if there is none."""
        value, length = _objective(point, penalty)[0], 1.0
        for _ in range(20):
            trial = self._evaluate(point.at - length * direction, count)
            reached, gradient = _objective(trial, penalty)
            # Near the minimum rounding hides the fall, but the slope still shows it.
            level = reached <= value * (1 + 1e-6) and _dot(gradient, direction) > -0.9 * slope
            if level or reached <= value - 1e-4 * length * slope:
                return trial
            length *= min(0.5, max(0.1, length * slope / (2 * (reached - value + length * slope))))
        return None


def _objective(point: _Point, penalty: Tensor) -> tuple[float, Tensor]:
    pull = penalty * point.at
    return point.loss + _dot(pull, point.at) / 2, point.gradient + pull


def _dot(a: Tensor, b: Tensor) -> float:
    return float((a * b).sum())  # `sum` adds in pairs, and so rounds less than `dot`


def _direction(
    gradient: Tensor, history: Sequence[tuple[Tensor, Tensor, float]], diagonal: Tensor
) -> Tensor:
    """L-BFGS's two loops, around `diagonal` as the first guess of the Hessian."""
    direction, shares = gradient.clone(), []
    for moved, changed, product in reversed(history):
        shares.append(_dot(moved, direction) / product)
        direction.sub_(changed, alpha=shares[-1])
    direction /= diagonal
    if history:
        _, changed, product = history[-1]
        direction *= product / _dot(changed, changed / diagonal)
    for (moved, changed, product), share in zip(history, reversed(shares), strict=True):
        direction.add_(moved, alpha=share - _dot(changed, direction) / product)
    return direction
