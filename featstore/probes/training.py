"""Training probes of several planes and widths on one stream of batches, each as if alone."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import islice, pairwise

import numpy as np
import torch
from torch import Tensor
from torch.optim.adamw import adamw

from featstore.probes.feed import Feed
from featstore.probes.loss import focal, infonce, positive_pairs
from featstore.probes.probe import Trained
from featstore.probes.recipe import Recipe
from featstore.probes.sampler import square_batches
from featstore.retrieval.space import Rows
from featstore.runtime.errors import FeatstoreError
from featstore.runtime.products import stacked, true_float32
from featstore.runtime.transfers import upload


def initial_weight(dim: int, width: int, seed: int) -> Tensor:
    """`nn.Linear`'s initialisation, drawn from the seed alone."""
    uniform = torch.rand(dim, width, generator=torch.Generator().manual_seed(seed))
    return (2 * uniform - 1) / math.sqrt(width)


def loss_and_gradients(
    x: Tensor, pairs: Tensor, weight: Tensor, scalars: Tensor, dims: Sequence[int], recipe: Recipe
) -> tuple[Tensor, Tensor, Tensor]:
    """Each probe's loss, as (plane, head), and the gradients of `weight` and `scalars`.

    Args:
        x: (plane, N, feature), rows of length one.
        pairs: The batch's `positive_pairs`.
        weight: (plane, sum(dims), feature), the heads one above another.
        scalars: (plane, head, 2), each head's log scale and bias.
    """
    criterion = focal if recipe.loss == "focal" else infonce
    losses, d_outputs, d_scalars = [], [], []
    outputs, scales = stacked(x, weight).split(list(dims), -1), scalars[..., 0].exp().T
    for output, scale, bias in zip(outputs, scales, scalars[..., 1].T, strict=True):
        length = output.norm(dim=-1, keepdim=True).clamp_(min=1e-12)
        z = output / length
        scaled = z * scale[:, None, None]
        loss, d_logits = criterion(stacked(z, scaled, bias), pairs, recipe)
        half_d_z = stacked(d_logits, scaled.mT)
        radial = (half_d_z * z).sum(dim=-1, keepdim=True)
        d_outputs.append(half_d_z.addcmul_(z, radial, value=-1).mul_(2 / length))
        # Summed by rows, the result does not depend on how many threads share the work.
        d_bias = d_logits.sum(2).sum(1) if recipe.loss == "focal" else torch.zeros_like(bias)
        d_scalars.append(torch.stack([radial.sum((1, 2)), d_bias], -1))
        losses.append(loss)
    d_weight = stacked(torch.cat(d_outputs, -1).mT, x.mT)
    return torch.stack(losses, 1), d_weight, torch.stack(d_scalars, 1)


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
    planes: Sequence[Rows],
    rows: np.ndarray,
    classes: np.ndarray,
    dims: Sequence[int],
    recipe: Recipe,
    seed: int,
    device: torch.device,
    advance: Callable[[int], object] = lambda steps: None,
) -> list[list[Trained]]:
    """For each plane, a probe for each of `dims`, from its `rows`, whose codes are `classes`."""
    stops = [recipe.n_steps(len(rows))]
    return next(checkpoints(planes, rows, classes, stops, dims, recipe, seed, device, advance))


def checkpoints(
    planes: Sequence[Rows],
    rows: np.ndarray,
    classes: np.ndarray,
    stops: Sequence[int],
    dims: Sequence[int],
    recipe: Recipe,
    seed: int,
    device: torch.device,
    advance: Callable[[int], object],
) -> Iterator[list[list[Trained]]]:
    """`train`'s probes as they stand after each of `stops` steps, which ascend."""
    feed, steps = Feed(planes, rows, device), recipe.n_steps(len(rows))
    first = torch.cat([initial_weight(dim, feed.width, seed) for dim in dims])
    weight = first.repeat(len(planes), 1, 1).to(device)
    initial = [math.log(1 / recipe.temperature), recipe.bias]
    scalars = torch.tensor(initial).repeat(len(planes), len(dims), 1).to(device)
    optimisers = _AdamW(weight, recipe.weight_decay), _AdamW(scalars, 0.0)
    batches = square_batches(classes, recipe.classes_per_batch, recipe.rows_per_class, seed)
    losses = torch.empty(len(planes), len(dims), steps, device=device)
    for start, stop in pairwise([0, *stops]):
        with torch.inference_mode(), true_float32():
            for step, batch in enumerate(islice(batches, stop - start), start):
                [pairs] = upload([positive_pairs(classes[batch])], device)
                losses[..., step], *gradients = loss_and_gradients(
                    feed(batch), pairs, weight, scalars, dims, recipe
                )
                lr = recipe.lr * (1 + math.cos(math.pi * step / steps)) / 2
                for optimiser, gradient in zip(optimisers, gradients, strict=True):
                    optimiser.step(gradient, lr)
                advance(len(planes))
        if not weight.isfinite().all():
            raise FeatstoreError("Training diverged. Lower the learning rate.")
        matrices = (np.split(each, np.cumsum(dims)[:-1]) for each in weight.cpu().numpy().copy())
        curves = losses[..., :stop].cpu().numpy().copy()
        yield [list(map(Trained, *plane)) for plane in zip(matrices, curves, strict=True)]
