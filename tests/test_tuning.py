"""The tuned recipe, and the flag on probes that have not converged."""

import json

import numpy as np
import pandas as pd
import pytest

import featstore
from featstore import FeatstoreError
from featstore.probes.conditioning import Conditioning
from featstore.probes.probe import Trained
from featstore.probes.recipe import CONDITIONINGS
from featstore.probes.validation import Validation
from featstore.retrieval.space import unit

CONTENT, STYLE = np.divmod(np.arange(200), 20)
LABELS = pd.DataFrame({"content": CONTENT, "style": STYLE}).astype(str)


def early_layer(seed=0):
    """Nearly parallel rows, in which content drowns style."""
    random = np.random.default_rng(seed)
    parts = 8 * random.normal(size=(10, 40))[CONTENT] + random.normal(size=(20, 40))[STYLE]
    return (5 + 1e-3 * (parts + 0.1 * random.normal(size=(200, 40)))).astype(np.float32)


def probed(features, path, **options):
    store = featstore.import_features(features, path, labels=LABELS)
    scores = featstore.probe(store, **{"label": "style", "dim": 16, "steps": 20} | options)
    return scores.iloc[-1], featstore.load_probe(store, scores["probe"].iloc[-1])


def test_it_finds_what_the_study_s_recipe_misses_with_one_affine_map(tmp_path):
    features = early_layer()
    study, _ = probed(features, tmp_path / "a.zarr")
    tuned, probe = probed(features, tmp_path / "b.zarr", recipe="tuned")
    assert study["map"] < 0.5 < 0.95 < tuned["map"]
    assert tuned["conditioning"] in ("whitened", "discriminant")
    assert tuned["stopped_at"] == len(probe.losses) <= 20
    plain = unit(unit(features) @ probe.weight.T + probe.bias)
    np.testing.assert_allclose(probe.embed(features), plain, atol=1e-6)


@pytest.mark.parametrize("split", ["style", "instance", "instance+style", "rows"])
def test_held_out_rows_play_no_part(split, tmp_path):
    features = early_layer()
    _, probe = probed(features, tmp_path / "a.zarr", recipe="tuned", split=split)
    features[probe.held_out] = early_layer(1)[probe.held_out] - 4
    _, again = probed(features, tmp_path / "b.zarr", recipe="tuned", split=split)
    np.testing.assert_array_equal(again.weight, probe.weight)
    np.testing.assert_array_equal(again.bias, probe.bias)


def test_each_width_is_chosen_as_if_alone(run, tmp_path):
    _, alone = probed(early_layer(), tmp_path / "a.zarr", recipe="tuned", dim=4)
    store = featstore.import_features(early_layer(), tmp_path / "b.zarr", labels=LABELS)
    flags = "--label style --dim 32 --dim 4 --steps 20 --recipe tuned --json"
    records = json.loads(run(f"probe b.zarr {flags}"))
    together = featstore.load_probe(store, records[-1]["probe"])
    assert together.settings == alone.settings
    np.testing.assert_allclose(together.embed(early_layer()), alone.embed(early_layer()), atol=1e-3)


@pytest.mark.parametrize("name", CONDITIONINGS[1:])
def test_a_conditioning_folds_into_the_probe(name):
    features = early_layer()
    conditioning = Conditioning.fit(name, features, np.arange(200), STYLE)
    conditioned = conditioning(features)
    weight = np.random.default_rng(0).standard_normal((5, conditioned.shape[1]), np.float32)
    folded = conditioning.fold(Trained(weight, np.empty(0)))
    found = unit(folded.project(unit(features)))
    np.testing.assert_allclose(found, unit(conditioned @ weight.T), atol=1e-4)


def test_validation_classes_are_unseen_and_from_the_training_side():
    train = np.flatnonzero(STYLE < 16)
    validation = Validation.of(train, STYLE, [STYLE], np.arange(200), 0)
    fitted, aside = set(STYLE[train[validation.fit]]), set(STYLE[validation.task.gallery])
    assert (len(fitted), len(aside), fitted | aside) == (12, 4, set(range(16)))
    with pytest.raises(FeatstoreError, match="too few"):
        Validation.of(np.flatnonzero(STYLE < 3), STYLE, [STYLE], np.arange(200), 0)


@pytest.mark.parametrize("loss", ["focal", "infonce"])
def test_only_a_probe_that_has_not_converged_is_flagged(loss, tmp_path):
    random = np.random.default_rng(0)
    easy = random.normal(size=(20, 40))[STYLE] + 0.1 * random.normal(size=(200, 40))
    options = {"loss": loss, "steps": 100}
    assert not probed(easy, tmp_path / "a.zarr", lr=0.03, **options)[0]["unconverged"]
    assert probed(early_layer(), tmp_path / "stuck.zarr", **options)[0]["unconverged"]
    hidden = easy + 5 * random.normal(size=(10, 40))[CONTENT]
    record, probe = probed(hidden, tmp_path / "falling.zarr", lr=0.005, **options)
    assert record["unconverged"]
    assert probe.losses[-1] < probe.losses[0] / 2
