"""Logistic, kNN and ridge heads, held to scikit-learn."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from scipy.stats import binomtest
from sklearn import metrics
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler, normalize
from tiny import put

import featstore
from featstore import FeatstoreError
from featstore.operations.embed import load_head
from featstore.operations.saved_splits import split_again, split_rows
from featstore.runtime.tables import score_table

# Newer scikit-learn prefers `alpha`, which the older lacks.
pytestmark = pytest.mark.filterwarnings("ignore:'C' was deprecated:FutureWarning")


def classes_store(path, n_classes=8, n=500, offset=0.0, **labels):
    """Unequal, overlapping classes in correlated features, `offset` from the origin."""
    random = np.random.default_rng(0)
    y = random.choice(n_classes, n, p=np.arange(2, n_classes + 2) / sum(range(2, n_classes + 2)))
    x = 0.6 * random.normal(size=(n_classes, 12))[y] + random.normal(size=(n, 12))
    size = x[:, 0] - x[:, 1] + random.normal(size=n)
    x = x / np.arange(1, 13) @ random.normal(size=(12, 12)) + offset
    table = pd.DataFrame({"category": [f"k{code}" for code in y], "size": size} | labels)
    return featstore.import_features(x, path, labels=table, model="m")


def trained(store, record, label="category"):
    """The record's head, the features and the labels."""
    return load_head(store, record.probe), store.matrix().astype(float), store.labels[label].values


def logistic(strength):
    model = LogisticRegression(C=1 / strength, solver="newton-cholesky", tol=1e-9)
    return make_pipeline(StandardScaler(), model)


@pytest.mark.parametrize(
    ("n_classes", "strength", "offset"), [(8, 0.01, 0), (8, 30, 1000), (2, 30, 0), (8, 1e5, 0)]
)
def test_logistic_is_scikit_learns(path, n_classes, strength, offset):
    store = classes_store(path, n_classes, offset=offset)
    record = featstore.probe(store, head="logistic", strength=strength).iloc[0]
    head, x, y = trained(store, record)
    theirs = logistic(strength).fit(x[head.train], y[head.train])
    x, y = x[head.held_out], y[head.held_out]
    expected = theirs.predict_proba(x)
    np.testing.assert_allclose(head.probabilities(x), expected, atol=3e-3)
    assert not record.unconverged
    assert record.accuracy == pytest.approx(theirs.score(x, y), abs=0.005)
    predicted = head.predict(x)
    assert head.predict(x[0]) == predicted[0]
    assert head.predictions().to_dict("list") == {"true": list(y), "predicted": list(predicted)}
    assert record.balanced_accuracy == pytest.approx(metrics.balanced_accuracy_score(y, predicted))
    np.testing.assert_array_equal(head.confusion(), metrics.confusion_matrix(y, predicted))
    assert record.chance == pd.Series(y).value_counts(normalize=True).max()
    assert record.accuracy_low < record.accuracy < record.accuracy_high
    if n_classes > 5:
        top5 = metrics.top_k_accuracy_score(y, expected, k=5)
        assert record.top5_accuracy == pytest.approx(top5, abs=0.005)


def test_the_strength_is_chosen_on_training_rows_and_refitted_on_all(path):
    store = classes_store(path)
    head, x, y = trained(store, featstore.probe(store, head="logistic").iloc[0])
    inner = split_again(store, "rows", "category", 42, head.train, numeric=False)
    fit, check = head.train[inner.train], head.train[inner.held_out]
    assert len(check) == pytest.approx(len(head.train) / 5, abs=4)
    scaled, tried = StandardScaler().fit(x[head.train]).transform(x), head.settings["validation"]
    for each in tried:
        theirs = logistic(each["strength"])[-1].fit(scaled[fit], y[fit])
        loss = metrics.log_loss(y[check], theirs.predict_proba(scaled[check]))
        assert each["loss"] == pytest.approx(loss, rel=0.02)
    best = max(tried, key=lambda each: (each["accuracy"], -each["loss"]))
    assert (len(tried), head.settings["strength"]) == (8, best["strength"])
    theirs = logistic(best["strength"]).fit(x[head.train], y[head.train])
    np.testing.assert_allclose(head.probabilities(x), theirs.predict_proba(x), atol=5e-3)


def test_rows_read_again_at_each_step_give_the_same_head(tmp_path, monkeypatch):
    def weight(name):
        store = classes_store(tmp_path / name, n=3500)
        record = featstore.probe(store, head="logistic", strength=[1, 10]).iloc[0]
        return load_head(store, record.probe).tensors["weight"]

    kept = weight("a.zarr")
    monkeypatch.setattr("featstore.probes.logistic._KEPT_BYTES", 4 * 2048 * 12)
    np.testing.assert_array_equal(weight("b.zarr"), kept)


def test_a_large_store_samples_the_knn_unless_it_is_asked_for(path, monkeypatch):
    monkeypatch.setattr("featstore.operations.heads._KNN_PAIRS", 1)
    store = classes_store(path, n=1300, partition=["train"] * 200 + ["test"] * 1100)
    beside = featstore.probe(store, head="logistic", strength=1)
    assert (beside["n_queries"].tolist(), beside["sample"][1]) == ([1100, 1000], 1000)
    assert featstore.probe(store, head="knn")["n_queries"].item() == 1100


def test_a_fit_that_is_cut_short_says_so(path, monkeypatch):
    monkeypatch.setattr("featstore.probes.logistic.MOST_STEPS", 1)
    scores = featstore.probe(classes_store(path), head="logistic", strength=1)
    assert [line.endswith("not converged") for line in score_table(scores).splitlines()[2:]] == [
        True,
        False,
    ]


@pytest.mark.parametrize("offset", [0, 1000])
def test_knn_is_scikit_learns(path, offset):
    store = classes_store(path, offset=offset)
    [record] = featstore.probe(store, head="knn").itertuples()
    head, x, y = trained(store, record)
    theirs = KNeighborsClassifier(20, weights=lambda d: np.exp((1 - d**2 / 2) / 0.07))
    theirs.fit(normalize(x[head.train]), y[head.train])
    x, y = x[head.held_out], y[head.held_out]
    np.testing.assert_allclose(head.probabilities(x), theirs.predict_proba(normalize(x)), atol=1e-5)
    assert record.accuracy == pytest.approx(np.mean(head.predict(x) == y))


def test_identical_vectors_score_chance(path):
    labels = pd.DataFrame({"digit": np.repeat(np.arange(10), 10)})
    store = featstore.import_features(np.ones((100, 4)), path, labels=labels)
    scores = featstore.probe(store, head="logistic", label="digit")
    np.testing.assert_allclose(
        scores[["accuracy", "chance", "top5_accuracy"]], [[0.1, 0.1, 0.5]] * 2
    )
    assert load_head(store, scores["probe"][0]).classes == list(range(10))


@pytest.mark.parametrize("offset", [0, 1000])
def test_ridge_is_scikit_learns(path, offset):
    store = classes_store(path, offset=offset)
    [record] = featstore.probe(store, head="ridge", label="size").itertuples()
    head, x, y = trained(store, record, "size")
    assert (len(head.train), len(head.held_out)) == (400, 100)
    assert record.strength == min(head.settings["validation"], key=lambda v: v["loss"])["strength"]
    theirs = make_pipeline(StandardScaler(), Ridge(record.strength)).fit(
        x[head.train], y[head.train]
    )
    x, y = x[head.held_out], y[head.held_out]
    expected = theirs.predict(x)
    np.testing.assert_allclose(head.predict(x), expected, atol=1e-4)
    assert record.r2 == pytest.approx(metrics.r2_score(y, expected), abs=1e-5)
    assert record.mae == pytest.approx(metrics.mean_absolute_error(y, expected), abs=1e-5)
    assert record.rmse == pytest.approx(metrics.root_mean_squared_error(y, expected), abs=1e-5)
    with pytest.raises(FeatstoreError, match="numbers, not classes"):
        head.confusion()


def test_heads_share_the_probes_splits_and_validate_as_they_split(grid):
    for split in ("rows", "style", "instance+style"):
        id_ = featstore.probe(grid, head="ridge", layer=1, split=split)["probe"].item()
        head, sides = load_head(grid, id_), split_rows(grid, split, "lam", 42, final=False)
        assert head.held_out.tolist() == np.flatnonzero(sides.held_out).tolist()
    inner = split_again(grid, split, "lam", 42, head.train, numeric=True)
    fit, check = (grid.labels.iloc[head.train[side]] for side in (inner.train, inner.held_out))
    assert len(check)
    assert not any(fit[name].isin(check[name]).any() for name in ("content", "style"))


def test_a_quantity_is_split_alike_whether_or_not_it_was_taken_for_classes(tmp_path, capsys):
    def held_out(name, heads):
        store = classes_store(tmp_path / name, n=100, year=[*range(80), *range(20)])
        found = {head: featstore.probe(store, head=head, label="year")["probe"] for head in heads}
        return {head: load_head(store, ids.item()).held_out.tolist() for head, ids in found.items()}

    first = held_out("a.zarr", ["ridge", "knn"])
    assert first == held_out("b.zarr", ["knn", "ridge"])
    assert len(first["ridge"]) == 20
    assert any(20 <= row < 80 for row in first["ridge"])
    said = capsys.readouterr().err
    assert "leave out 60 of the 80 values of year" in said
    assert "saved before" not in said


def test_new_values_of_a_quantity_move_no_image_across(tmp_path, path, tiny):
    def held_out(sizes):
        for number in range(len(sizes)):
            put(tmp_path / f"images/{number:02}.png", number)
        names = [f"{number:02}.png" for number in range(len(sizes))]
        pd.DataFrame({"path": names, "size": sizes}).to_csv(table := tmp_path / "images/l.csv")
        featstore.extract(table, path, model=tiny, layer=1)
        id_ = featstore.probe(path, head="ridge", label="size", strength=1)["probe"].item()
        return set(load_head(path, id_).held_out)

    sizes = [0, 1] * 10 + [2, 3, 3] + [2, 3] * 4
    stages = [held_out(sizes[:n]) for n in (10, 20, 23, 31)]
    assert [len(rows) for rows in stages] == [2, 4, 5, 6]
    for n, rows in zip((10, 20, 23), stages, strict=False):
        assert {row for row in stages[-1] if row < n} == rows


def test_contents_on_both_sides_are_announced(grid, capsys):
    for split in ("instance", "rows"):
        featstore.probe(grid, head="ridge", layer=1, split=split)
        assert ("same content on both sides" in capsys.readouterr().err) == (split == "rows")


def test_an_exact_copy_of_a_held_out_image_is_not_trained_on(tmp_path, path, tiny, capsys):
    root = tmp_path / "parts"
    for number in range(12):
        put(root / ("train" if number < 8 else "test") / f"c{number % 2}/{number}.png", number)
    shutil.copy(root / "test/c0/8.png", root / "train/c0/copy.png")
    featstore.extract(root, path, model=tiny, layer=3)
    scores = featstore.probe(path, head="logistic", final_norm=True)
    store, head = featstore.open(path), load_head(path, scores["probe"][1])
    assert len(head.train) == 8
    assert "train/c0/copy.png" not in set(store.labels["path"][head.train])
    assert "Not training on 1 row" in capsys.readouterr().err
    for id_ in scores["probe"]:
        head = load_head(path, id_)
        found = head.predict(store.matrix()[head.held_out])
        assert found.tolist() == head.predictions()["predicted"].tolist()


def test_a_class_that_training_lacks_counts_as_errors(path):
    store = classes_store(path, n=100, partition=["train"] * 80 + ["test"] * 20)
    labels = store.labels.assign(kind=["a", "b"] * 48 + ["new"] * 4)[["kind"]]
    store = featstore.import_features(store.matrix(), path, labels=labels, model="n")
    record = featstore.probe(store, head="logistic", label="kind", model="n").iloc[0]
    confusion = load_head(store, record.probe).confusion()
    assert (record.n_unknown, record.top5_accuracy) == (4, 0.8)
    assert (confusion.loc["new"].sum(), confusion["new"].sum()) == (4, 0)


def test_the_command_saves_heads_and_trains_nothing_twice(run, grid, monkeypatch):
    line = "probe s.zarr --head logistic --label content --layer 2 --strength 1"
    first, knn = records = json.loads(run(f"{line} --json"))
    assert (first["head"], first["split"], knn["head"]) == ("logistic", "rows", "knn")
    wilson = binomtest(round(60 * knn["accuracy"]), 60).proportion_ci(method="wilson")
    assert knn["accuracy_low"] <= wilson.low + 1e-6 < wilson.high <= knn["accuracy_high"] + 1e-6
    monkeypatch.setattr("featstore.operations.heads.fit_linear", None)
    assert json.loads(run(f"{line} --json")) == records
    assert all(title in run(line) for title in ("accuracy", "top-5", "balanced", "chance", "95%"))
    assert set(grid.results()["probe"]) == {first["probe"], knn["probe"]}
    by = featstore.evaluate(grid, probe=first["probe"], by="lam")
    assert (by["group"].tolist(), by["n_queries"].sum()) == ([0, 0.5], 60)
    assert "retrieves nothing" in run(f"evaluate s.zarr --probe {knn['probe']} -k 3", fails=True)
    with pytest.raises(FeatstoreError, match="is a head"):
        featstore.embed(grid, first["probe"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"head": "svm"}, "no head 'svm'"),
        ({"head": "ridge", "label": ["lam", "style"]}, "predicts a number"),
        ({"head": "logistic", "label": "style", "split": ["rows", "style"]}, "never saw"),
        ({"head": "logistic", "label": "path"}, "needs 2 on each side"),
        ({"head": "logistic", "strength": [1, 0]}, "must be from"),
        ({"head": "ridge", "strength": float("nan")}, "must be from"),
        ({"head": "knn", "strength": 1}, "no regularisation"),
    ],
)
def test_a_mistake_writes_nothing(grid, snapshot, options, message):
    before = snapshot(grid.path)
    with pytest.raises(FeatstoreError, match=message):
        featstore.probe(grid, **options)
    assert snapshot(grid.path) == before
