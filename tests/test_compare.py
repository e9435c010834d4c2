"""CKA, paired differences, and the report's figures of them."""

import io
import json

import numpy as np
import pandas as pd
import pytest
from sklearn.decomposition import PCA
from sklearn.preprocessing import normalize

import featstore
from featstore import FeatstoreError
from featstore.operations.layer_map import layer_map
from featstore.retrieval.similarity import linear_cka
from featstore.studies.own_figures import plot_confusion
from featstore.studies.own_questions import exhibits


def plain_cka(x, y):
    x, y = (a.astype(float) - a.astype(float).mean(axis=0) for a in (x, y))
    return np.linalg.norm(x.T @ y) ** 2 / np.linalg.norm(x.T @ x) / np.linalg.norm(y.T @ y)


@pytest.fixture
def two(grid):
    """The grid, with a noisier model of three layers that lacks the last 30 rows."""
    random = np.random.default_rng(1)
    features = grid.matrix(layer=1)[:270] + 2 * random.normal(size=(3, 270, 16))
    return featstore.import_features(features, grid.path, labels=grid.labels[:270], model="n")


@pytest.mark.parametrize("n", [50, 300])
def test_cka_is_its_formula_in_any_number_of_blocks(monkeypatch, n):
    monkeypatch.setattr("featstore.retrieval.similarity._TILE", 32)
    monkeypatch.setattr("featstore.retrieval.similarity._BLOCK_VALUES", 1000)
    random = np.random.default_rng(0)
    shared = random.normal(size=(2 * n, 5))
    noisy = [
        shared @ random.normal(size=(5, w)) + random.normal(size=(2 * n, w)) for w in (7, 70, 20)
    ]
    matrices = [np.float32(x) for x in (noisy[0] * 1e25, noisy[1] / 100 + 1000, noisy[2] / 1e25)]
    rows = np.arange(0, 2 * n, 2)
    expected = [[plain_cka(x[rows], y[rows]) for y in matrices] for x in matrices]
    found = linear_cka([*matrices, np.full((2 * n, 3), 0.1)], rows)
    np.testing.assert_allclose(found[:3, :3], expected, rtol=0, atol=1e-6)
    assert np.isnan(found[3]).all()


def test_models_are_compared_on_the_rows_both_have(run, two, monkeypatch):
    table = pd.DataFrame(records := json.loads(run("compare s.zarr --json")))
    assert set(table["n_rows"]) == {270}
    cka = table[table["measure"] == "cka"]
    assert len(cka) == 25
    for row in cka.itertuples():
        x, y = two.matrix(row.model, row.layer), two.matrix(row.other_model, row.other_layer)
        assert row.cka == pytest.approx(plain_cka(x[:270], y[:270]), abs=1e-6)
    paired = table.query("measure == 'map' and label == 'content'")
    assert paired[["layer", "other_layer"]].values.tolist() == [[1, 1], [2, 2], [2, 3]]
    alone = featstore.evaluate(two, "content").set_index(["model", "layer"])["map"]
    for row in paired.itertuples():
        assert row.difference == pytest.approx(alone["m", row.layer] - alone["n", row.other_layer])
        assert 0 < row.difference_low < row.difference < row.difference_high
    monkeypatch.setattr("featstore.operations.compare.linear_cka", None)
    monkeypatch.setattr("featstore.operations.differences.score_queries", None)
    assert json.loads(run("compare s.zarr --json")) == records
    assert "m − n: mAP of raw features, label style" in run("compare s.zarr")


def test_pairing_cancels_what_the_models_share(grid):
    featstore.import_features(2 * grid.matrix(layer=1), grid.path, model="twin")
    alone = featstore.evaluate(grid, "style_category", layer=1).iloc[0]
    paired = featstore.compare(grid, label="style_category", layer=1).iloc[-1]
    assert alone.map_low < alone.map_high
    assert (paired.difference_low, paired.difference_high) == (0, 0)


def test_saved_heads_and_probes_are_paired(two):
    asked = {"label": "content", "layer": 1}
    alone = featstore.probe(two, head="logistic", strength=1, model="m", **asked)
    heads = featstore.probe(two, head="logistic", strength=1, model="n", **asked)
    probes = featstore.probe(two, dim=4, steps=2, **asked).dropna(subset="probe")
    table = featstore.compare(two, **asked).dropna(subset="probe")
    assert set(zip(table["measure"], table["probe"], table["other_probe"], strict=True)) == {
        *(("accuracy", *pair) for pair in zip(alone["probe"], heads["probe"], strict=True)),
        *((measure, *probes["probe"]) for measure in ("recall_at_1", "map")),
    }
    paired = table.query("head == 'logistic'").iloc[0]
    assert (alone["n_queries"][0], paired.n_rows) == (60, 54)
    assert paired.other_score == heads["accuracy"][0]
    assert table.query("measure == 'map'")["difference"].item() == pytest.approx(
        probes["map"].iloc[0] - probes["map"].iloc[1]
    )


def test_one_model_has_cka_alone(run, grid):
    table = featstore.compare(grid, max_rows=40)
    assert table[["measure", "n_rows", "max_rows"]].values.tolist() == [["cka", 40, 40]] * 4
    assert "with itself, over 300 images" in run("compare s.zarr")
    assert "one model" in run("compare s.zarr --label style", fails=True)
    with pytest.raises(FeatstoreError, match="at least 3"):
        featstore.compare(grid, max_rows=0)


@pytest.mark.parametrize("most", [10, 200])
def test_the_map_is_a_pca_of_unit_rows(grid, most):
    points, pca = layer_map(grid, layer=2, max_rows=most), PCA(2, svd_solver="full")
    expected = pca.fit_transform(normalize(grid.matrix(layer=2)[points["row"]].astype(float)))
    np.testing.assert_allclose(points[["x", "y"]].abs(), np.abs(expected), atol=1e-9)
    np.testing.assert_allclose(
        points.loc[0, ["x_share", "y_share"]].tolist(), pca.explained_variance_ratio_
    )


def test_the_report_shows_what_is_saved_and_trains_nothing(two, monkeypatch):
    scores = featstore.probe(two, head="knn", label="content_category", layer=2)
    featstore.probe(two, head="ridge", model="m")
    monkeypatch.setattr("featstore.operations.heads.fit_linear", None)
    monkeypatch.setattr("featstore.studies.own_questions.MAX_ROWS", 100)
    monkeypatch.setattr("featstore.studies.own_questions._MAPPED", ["lam"])
    shown = {exhibit.name: exhibit for exhibit in exhibits(two)}
    assert shown.keys() == {
        *("heads-content_category", "confusion-content_category-m", "confusion-content_category-n"),
        *("heads-lam", "predictions-lam-m", "cka", "map-lam"),
        *("difference-content-raw features", "difference-style-raw features"),
        "difference-content_category-kNN head",
    }
    drawn = [line.get_ydata()[0] for line in shown["heads-content_category"].figure.axes[0].lines]
    assert drawn == [*scores["accuracy"], pytest.approx(scores["chance"][0], abs=1e-3)]
    assert "a sample of 100 rows" in shown["cka"].caption
    np.testing.assert_array_equal(
        shown["cka"].figure.axes[0].images[0].get_array().ravel(),
        shown["cka"].table.query("model == other_model == 'm'")["cka"],
    )


def test_the_report_does_not_take_a_partial_comparison_for_the_whole(two, monkeypatch):
    monkeypatch.setattr("featstore.studies.own_questions._MAPPED", ["lam"])
    featstore.compare(two, layer=1)
    shown = {exhibit.name: exhibit.table for exhibit in exhibits(two)}
    assert len(shown["cka"]) == 25
    assert set(shown["difference-style-raw features"]["other_layer"]) == {1, 2, 3}


def test_a_confusion_matrix_of_many_classes_shows_the_confused_ones():
    names = np.array([f"$\\bad{{{number:03}$" for number in range(120)])
    predicted = np.where(np.arange(120) >= 80, names[0], names)
    figure = plot_confusion(pd.DataFrame({"true": names, "predicted": predicted}))
    figure.savefig(io.BytesIO(), format="svg")
    shares = figure.axes[0].images[0].get_array()
    assert shares.shape == (30, 30)
    assert (shares[:, 0] == 1).all()
