"""A probe or head from one store, used in another."""

import json
import shutil

import numpy as np
import pytest
from sklearn.metrics import average_precision_score
from tiny import class_folders, save_tiny

import featstore
from featstore import FeatstoreError
from featstore.operations.embed import load_head
from featstore.studies import plot_transfer
from featstore.studies.own_questions import exhibits


@pytest.fixture(scope="module")
def lender(tmp_path_factory, tiny):
    """A store of 3 × 10 images, with a probe's id and a logistic head's."""
    root = tmp_path_factory.mktemp("lender")
    path = root / "a.zarr"
    featstore.extract(
        class_folders(root / "images", each=10),
        path,
        model=tiny,
        layer=2,
        token=["cls", "patch_mean"],
    )
    probe = featstore.probe(path, dim=4, steps=3)["probe"].dropna().item()
    return path, probe, featstore.probe(path, head="logistic", strength=1)["probe"][0]


@pytest.fixture
def others(tmp_path):
    return class_folders(tmp_path / "others", seed=100)


def test_it_scores_and_embeds_new_images_beside_raw(run, lender, others, path, tiny):
    source, id_, head = lender
    featstore.extract(others, path, model=f"renamed={tiny}")
    store, name = featstore.open(path), f"{source}:{id_}"
    x, y = store.matrix(layer=2), store.labels["category"].to_numpy()
    embedded = featstore.load_probe(source, id_).embed(x)
    np.testing.assert_array_equal(featstore.embed(path, name), embedded)
    cosines, rest = embedded.astype(float) @ embedded.T, ~np.eye(12, dtype=bool)
    expected = [
        average_precision_score((y == y[q])[rest[q]], cosines[q, rest[q]]) for q in range(12)
    ]
    probed, raw = json.loads(run(f"evaluate s.zarr --probe {name} --json"))
    assert probed["map"] == pytest.approx(np.mean(expected))
    assert (probed["probe"], probed["model"], probed["split"]) == (f"a.zarr:{id_}", "renamed", None)
    assert raw["map"] == featstore.evaluate(path, "category", layer=2)["map"].item()
    [record] = (table := featstore.evaluate(path, probe=f"{source}:{head}")).itertuples()
    assert plot_transfer(table).axes[0].lines[0].get_ydata().tolist() == [record.accuracy]
    assert record.accuracy == np.mean(load_head(source, head).predict(x) == y)
    shown = {e.name: e.table for e in exhibits(store) if e.section == "Transfer"}
    assert shown["transfer-category-renamed"]["map"].tolist() == [raw["map"], probed["map"]]
    assert shown["heads-category"]["accuracy"].tolist() == [record.accuracy]


def test_images_that_it_trained_on_are_left_out(lender, path, tiny, tmp_path, capsys):
    source, id_, head = lender
    featstore.extract(source.parent / "images", path, model=tiny, layer=2)
    own = featstore.evaluate(source, probe=id_).iloc[0]
    scores = featstore.evaluate(path, probe=f"{source}:{id_}")
    assert scores[["n_queries", "n_gallery", "n_seen"]].values.tolist() == [[6, 6, 24]] * 2
    assert scores["map"][0] == pytest.approx(own["map"])
    assert scores["split"].str.startswith("unseen-").all()
    assert "Leaving out 24 rows" in capsys.readouterr().err
    assert featstore.embed(path, f"{source}:{id_}")["held_out"].sum() == 6
    assert featstore.evaluate(path, probe=f"{source}:{head}")["n_queries"].item() == 6
    assert featstore.evaluate(source, probe=f"{source}:{id_}")["probe"].tolist() == [id_]

    copy = shutil.copytree(source, tmp_path / "copy.zarr")
    for file in copy.rglob("split-*.parquet"):
        file.unlink()
    assert featstore.evaluate(path, probe=f"{copy}:{id_}")["n_seen"].tolist() == [24, 24]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "other weights"}, "differs in weights"),
        ({"crop": 0.5}, "differs in preprocessing"),
        ({"layer": 3}, "layer 2, and s.zarr has"),
        ({}, "only with the tokens cls"),
    ],
)
def test_other_features_are_refused(lender, others, path, tiny, tmp_path, options, message):
    source, id_, _ = lender
    if not options:
        id_ = featstore.probe(source, token="patch_mean", dim=4, steps=1)["probe"].dropna().item()
    if "model" in options:
        save_tiny(tmp_path / "tiny", seed=1)
        options = {"model": str(tmp_path / "tiny")}
    featstore.extract(others, path, **{"model": tiny} | options)
    for use in (featstore.evaluate, featstore.embed):
        with pytest.raises(FeatstoreError, match=message):
            use(path, probe=f"{source}:{id_}")
    assert featstore.open(path).results().empty


def test_imported_features_need_vouching_for(grid, tmp_path):
    id_ = featstore.probe(grid, label="style", layer=1, dim=2, steps=1)["probe"].dropna().item()
    name, other = f"{grid.path}:{id_}", tmp_path / "b.zarr"
    featstore.import_features(grid.matrix(layer=1), other, labels=grid.labels, model="m")
    with pytest.raises(FeatstoreError, match="cannot be checked"):
        featstore.evaluate(other, probe=name)
    with pytest.raises(FeatstoreError, match="Leave --layer out"):
        featstore.evaluate(other, probe=name, model="m", layer=2)
    featstore.import_features(grid.matrix(layer=1), bare := tmp_path / "c.zarr", model="m")
    with pytest.raises(FeatstoreError, match=r"style, a label that c\.zarr lacks"):
        featstore.evaluate(bare, probe=name, model="m")
    borrowed = featstore.evaluate(other, probe=name, model="m", split="style")
    assert borrowed["map"][0] == featstore.evaluate(grid, probe=id_)["map"].item()
