"""Training probes of several widths on one stream of batches, each as it would train alone."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import islice, pairwise

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim.adamw import adamw

from featstore.probes.loss import focal, infonce, positive_pairs
from featstore.probes.probe import Trained
from featstore.probes.recipe import Recipe
from featstore.probes.sampler import square_batches
from featstore.retrieval.space import Rows
from featstore.runtime.errors import FeatstoreError
from featstore.runtime.products import linear, true_float32


def initial_weight(dim: int, width: int, seed: int) -> Tensor:
    """`nn.Linear`'s initialisation, drawn from the seed alone."""
    uniform = torch.rand(dim, width, generator=torch.Generator().manual_seed(seed))
    return (2 * uniform - 1) / math.sqrt(width)


def loss_and_gradients(
    x: Tensor, classes: Tensor, weight: Tensor, scalars: Tensor, dims: Sequence[int], recipe: Recipe
) -> tuple[Tensor, Tensor, Tensor]:
    """Each head's loss, and the gradients of `weight` and `scalars`.

    Args:
        x: (N, feature), rows of length one.
        classes: (N,) integer codes.
        weight: (sum(dims), feature), the heads one above another.
        scalars: (head, 2), each head's log scale and bias.
    """
    positives, criterion = positive_pairs(classes), focal if recipe.loss == "focal" else infonce
    losses, d_outputs, d_scalars = [], [], []
    heads = zip(
        linear(x, weight).split(list(dims), 1), scalars[:, 0].exp(), scalars[:, 1], strict=True
    )
    for output, scale, bias in heads:
        length = output.norm(dim=1, keepdim=True).clamp_(min=1e-12)
        z = output / length
        scaled = z * scale
        logits = linear(z, scaled, bias.expand(len(x)).contiguous())
        loss, d_logits = criterion(logits, positives, recipe)
        half_d_z = linear(d_logits, scaled.T)
        radial = (half_d_z * z).sum(dim=1, keepdim=True)
        d_outputs.append(half_d_z.addcmul_(z, radial, value=-1).mul_(2 / length))
        d_bias = d_logits.sum() if recipe.loss == "focal" else torch.zeros_like(bias)
        d_scalars.append(torch.stack([radial.sum(), d_bias]))
        losses.append(loss)
    return torch.stack(losses), linear(torch.cat(d_outputs, 1).T, x.T), torch.stack(d_scalars)


class _AdamW:
    """torch's fused AdamW step, without the optimiser class and the compiler that it imports."""

    def __init__(self, parameter: Tensor, decay: float) -> None:
        self._parameter, self._decay = parameter, decay
        self._moments = [torch.zeros_like(parameter)], [torch.zeros_like(parameter)]
        self._count = torch.zeros((), device=parameter.device)

    def step(self, gradient: Tensor, lr: float) -> None:
        adamw(
            *([self._parameter], [gradient], *self._moments, [], [self._count]),
            fused=True,
            amsgrad=False,
            beta1=0.9,
            beta2=0.999,
            lr=lr,
            weight_decay=self._decay,
            eps=1e-8,
            maximize=False,
        )


def train(
    features: Rows,
    rows: np.ndarray,
    classes: np.ndarray,
    dims: Sequence[int],
    recipe: Recipe,
    seed: int,
    device: torch.device,
    advance: Callable[[int], object] = lambda steps: None,
) -> list[Trained]:
    """One probe for each of `dims`, from `features[rows]`, whose class codes are `classes`."""
    stops = [recipe.n_steps(len(rows))]
    return next(checkpoints(features, rows, classes, stops, dims, recipe, seed, device, advance))


def checkpoints(
    features: Rows,
    rows: np.ndarray,
    classes: np.ndarray,
    stops: Sequence[int],
    dims: Sequence[int],
    recipe: Recipe,
    seed: int,
    device: torch.device,
    advance: Callable[[int], object],
) -> Iterator[list[Trained]]:
    """`train`'s probes as they stand after each of `stops` steps, which ascend."""
    width, steps = features[rows[:1]].shape[1], recipe.n_steps(len(rows))
    weight = torch.cat([initial_weight(dim, width, seed) for dim in dims]).to(device)
    initial = [math.log(1 / recipe.temperature), recipe.bias]
    scalars = torch.tensor([initial] * len(dims), device=device)
    optimisers = _AdamW(weight, recipe.weight_decay), _AdamW(scalars, 0.0)
    batches = square_batches(classes, recipe.classes_per_batch, recipe.rows_per_class, seed)
    losses = torch.empty(steps, len(dims), device=device)
    for start, stop in pairwise([0, *stops]):
        with torch.no_grad(), true_float32():
            for step, batch in enumerate(islice(batches, stop - start), start):
                x = F.normalize(torch.from_numpy(features[rows[batch]]).to(device).float(), dim=1)
                labels = torch.from_numpy(classes[batch]).to(device)
                losses[step], *gradients = loss_and_gradients(
                    x, labels, weight, scalars, dims, recipe
                )
                lr = recipe.lr * (1 + math.cos(math.pi * step / steps)) / 2
                for optimiser, gradient in zip(optimisers, gradients, strict=True):
                    optimiser.step(gradient, lr)
                advance(1)
        if not weight.isfinite().all():
            raise FeatstoreError("Training diverged. Lower the learning rate.")
        heads = zip(weight.cpu().split(list(dims)), losses[:stop].cpu().T, strict=True)
        yield [Trained(matrix.numpy().copy(), curve.numpy().copy()) for matrix, curve in heads]
