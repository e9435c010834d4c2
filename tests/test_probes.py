"""The study's loss, sampler, optimiser and splits."""

from collections import Counter
from itertools import islice

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from plain_probe import focal_loss, infonce_loss, pair_logits, train_plainly

from featstore import FeatstoreError
from featstore.probes.loss import positive_pairs
from featstore.probes.recipe import Recipe
from featstore.probes.sampler import square_batches
from featstore.probes.splits import follow_partition, hold_out
from featstore.probes.training import loss_and_gradients, train

CPU = torch.device("cpu")


@pytest.mark.parametrize("planes", [1, 2])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("n_classes", [1, 6, 40, 400])
@pytest.mark.parametrize(
    "recipe", [Recipe(), Recipe(gamma=2.0, alpha=0.4), Recipe(gamma=0.0), Recipe(loss="infonce")]
)
def test_loss_and_gradients_equal_autograd_in_float64(recipe, n_classes, dtype, planes):
    random, dims = torch.Generator().manual_seed(0), [3, 8, 5]
    x = torch.randn(64, 12, dtype=torch.float64, generator=random)
    classes = torch.randint(n_classes, (64,), generator=random)
    weight = torch.randn(sum(dims), 12, dtype=torch.float64, generator=random).requires_grad_()
    scalars = torch.tensor([[2.7, -10], [1, 0.5], [5, -10]], dtype=torch.float64).requires_grad_()
    logits = [pair_logits(x, w, *pair) for w, pair in zip(weight.split(dims), scalars, strict=True)]
    if recipe.loss == "focal":
        losses = torch.stack([focal_loss(a, classes, recipe.gamma, recipe.alpha) for a in logits])
    else:
        losses = torch.stack([infonce_loss(each, classes) for each in logits])
    losses.sum().backward()
    with torch.no_grad():
        # The probes of interest are the last plane's. Others beside it must not matter.
        x, *parameters = (
            torch.stack([each.flip(0), each][-planes:]).to(dtype)
            for each in (F.normalize(x, dim=1), weight, scalars)
        )
        pairs = positive_pairs(classes.numpy())
        found = [each[-1] for each in loss_and_gradients(x, pairs, *parameters, dims, recipe)]
    for ours, theirs in zip(found, (losses.detach(), weight.grad, scalars.grad), strict=True):
        rounding = 200 * torch.finfo(dtype).eps * theirs.abs().max().item()
        torch.testing.assert_close(ours.double(), theirs, rtol=0, atol=rounding)


def test_training_follows_the_plain_loop_whichever_widths_share_it():
    random = np.random.default_rng(0)
    classes = random.integers(0, 40, 700)
    features = (random.normal(size=(40, 24))[classes] + random.normal(size=(700, 24))).astype("f4")
    [heads] = train([features], np.arange(700), classes, [4, 16], Recipe(steps=40), 7, CPU)
    for head, dim in zip(heads, [4, 16], strict=True):
        expected = train_plainly(features, classes, dim, 40, 7, torch.float64)
        np.testing.assert_allclose(head.weight, expected, atol=2e-6)
        assert head.losses[-1] < head.losses[0]


def test_the_number_of_steps():
    assert Recipe().n_steps(3440) == 500
    assert Recipe().n_steps(800_000) == 15_630
    assert Recipe(epochs=10).n_steps(3440) == 70
    assert Recipe(steps=3).n_steps(800_000) == 3
    with pytest.raises(FeatstoreError, match="not both"):
        Recipe(epochs=1, steps=1)


@given(st.lists(st.integers(1, 40), min_size=2, max_size=50), st.integers(0, 99))
def test_a_batch_is_square_where_the_classes_allow(sizes, seed):
    classes = np.random.default_rng(seed).permutation(np.repeat(np.arange(len(sizes)), sizes))
    for batch in islice(square_batches(classes, 32, 16, seed), 3):
        taken = Counter(classes[batch].tolist())
        assert len(set(batch)) == len(batch)
        assert len(taken) == min(32, len(sizes))
        assert all(count == min(16, sizes[label]) for label, count in taken.items())


def test_batches_are_shuffled_and_reach_every_row():
    classes = np.repeat(np.arange(40), 30)
    batches = list(islice(square_batches(classes, 32, 16, 0), 40))
    assert np.count_nonzero(np.diff(classes[batches[0]])) > 400
    assert len(np.unique(batches)) == len(classes)


def split(table, seed=42, earlier=None):
    earlier = pd.Series([], pd.Index([], str), bool) if earlier is None else earlier
    return hold_out(table["unit"], table["group"], seed, earlier)[0]


@given(st.lists(st.integers(1, 30), min_size=1, max_size=6), st.integers(0, 99))
def test_a_split_holds_out_a_fifth_whatever_the_order_and_never_moves_a_value(sizes, seed):
    pairs = [(f"g{g}u{u}", f"g{g}") for g, size in enumerate(sizes) for u in range(size)]
    table = pd.DataFrame(pairs * 2, columns=["unit", "group"])
    held = split(table, seed)
    for group, size in enumerate(sizes):
        assert held.filter(like=f"g{group}u").sum() == min(max(1, round(0.2 * size)), size - 1)
    shuffled = table.sample(frac=1, random_state=seed)
    assert split(shuffled, seed).to_dict() == held.to_dict()
    first = split(shuffled[: len(pairs) // 2 + 1], seed)
    grown = split(table, seed, first)
    assert grown[first.index].tolist() == first.tolist()
    assert grown.sum() == held.sum()


def test_a_saved_split_that_new_groups_unbalance_is_noticed():
    units = pd.Series(list(map(str, range(20))))
    held = split(pd.DataFrame({"unit": units, "group": "g"}))
    assert hold_out(units, pd.Series("g", units.index), 42, held)[1]
    assert not hold_out(units, units.map(held).map(str), 42, held)[1]


def test_the_seed_decides_the_split():
    table = pd.DataFrame({"unit": list(map(str, range(50))), "group": "g"})
    assert split(table, 1).to_dict() != split(table, 2).to_dict()


def test_a_partition_is_followed():
    sides = follow_partition(pd.Series(["Train", "val", "test", None]))
    assert (sides.train.tolist(), sides.held_out.tolist()) == ([1, 0, 0, 0], [0, 0, 1, 0])
    assert follow_partition(pd.Series(["train", "val"])).held_out.tolist() == [0, 1]
    with pytest.raises(FeatstoreError, match="holds fold1"):
        follow_partition(pd.Series(["train", "fold1"]))
