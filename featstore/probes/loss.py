"""The study's pairwise sigmoid focal loss, and InfoNCE, each with its gradient written out.

Both take logits (plane, N, N) for the pairs of a batch, overwrite them, and return each plane's
loss and a symmetric gradient with respect to the logits. A row is never paired with itself.
"""

import math

import numpy as np
import torch
from torch import Tensor

from featstore.probes.recipe import Recipe


def positive_pairs(classes: np.ndarray) -> Tensor:
    """Flat indices into (N, N) of the ordered pairs of different rows that share a class."""
    codes = classes.astype(np.int32)
    same = codes[:, None] == codes
    np.fill_diagonal(same, False)
    return torch.from_numpy(np.flatnonzero(same))


def _focal_term(wrongness: Tensor, gamma: float) -> tuple[Tensor, Tensor]:
    """Σ σ(x)^γ · softplus(x) along the last axis, and its derivative in each x."""
    # One exponential serves both: torch's softplus is ten times slower, and exp twice exp2.
    odds = (wrongness * math.log2(math.e)).clamp_(max=100).exp2_()
    whole = odds + 1
    p = odds.div_(whole)
    surprise = whole.log_().clamp_(min=wrongness)  # softplus(x), which is x past the clamp above
    terms = surprise.mul_(p if gamma == 1 else p**gamma)
    total = terms.sum(-1)
    # σ^γ · (γ(1 − σ) · softplus + σ), which for γ = 1 is a step from the terms towards σ.
    if gamma == 1:
        return total, terms.lerp_(p, p)
    return total, terms.mul_(gamma * (1 - p)).add_(p ** (gamma + 1))


def focal(logits: Tensor, positives: Tensor, recipe: Recipe) -> tuple[Tensor, Tensor]:
    """α · mean over positives of −(1 − p)^γ log p, plus (1 − α) · that of −p^γ log(1 − p)."""
    n = logits.shape[-1]
    pull = recipe.alpha / max(len(positives), 1)
    push = (1 - recipe.alpha) / max(n * (n - 1) - len(positives), 1)
    flat = logits.flatten(1)
    apart, towards = _focal_term(flat.index_select(1, positives).neg_(), recipe.gamma)
    flat.index_fill_(1, positives, -torch.inf)[:, :: n + 1].fill_(-torch.inf)
    together, gradient = _focal_term(flat, recipe.gamma)
    gradient.mul_(push).index_copy_(1, positives, towards.mul_(-pull))[:, :: n + 1].zero_()
    return pull * apart + push * together, gradient.view_as(logits)


def infonce(logits: Tensor, positives: Tensor, recipe: Recipe) -> tuple[Tensor, Tensor]:
    """The mean, over rows that have a positive, of their positives' mean −log softmax."""
    n = logits.shape[-1]
    anchors = positives // n
    counts = logits.new_zeros(n).index_add_(0, anchors, logits.new_ones(len(anchors)))
    share = (counts > 0).to(logits.dtype) / (counts > 0).sum().clamp(min=1)
    weights = (share / counts)[anchors]
    logits.flatten(1)[:, :: n + 1].fill_(-torch.inf)
    log_p = logits.log_softmax(dim=-1)
    loss = -(log_p.flatten(1).index_select(1, positives) * weights).sum(-1)
    gradient = log_p.exp_().mul_(share[:, None])
    gradient.flatten(1).index_add_(1, positives, weights.expand(len(logits), -1), alpha=-1)
    return loss, (gradient + gradient.mT).div_(2)
