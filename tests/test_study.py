"""The analyses, each held to a plain computation from the stored features."""

import json

import numpy as np
import pandas as pd
import pytest
from cluster import cluster, two_gpus  # noqa: F401
from sklearn.metrics import average_precision_score
from tiny import class_folders

import featstore
from featstore import FeatstoreError, studies

QUICK = {"dim": 8, "steps": 5, "layer": 2}


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def embedded(store, record):
    probe = featstore.load_probe(store, record["probe"])
    features = store.matrix(layer=record["layer"])[probe.held_out]
    return unit(probe.project(features)), store.labels.iloc[probe.held_out]


def neighbours(vectors):
    """Every other row, by descending inner product."""
    similarity = vectors @ vectors.T
    np.fill_diagonal(similarity, -np.inf)
    return np.argsort(-similarity)[:, :-1]


def same(labels, name, order):
    return labels[name].to_numpy()[order] == labels[name].to_numpy()[:, None]


def test_errors_are_those_of_a_plain_ranking(grid):
    table = studies.errors(grid, k=7, **QUICK)
    assert len(table) == 8
    for record in table.dropna(subset="probe").to_dict("records"):
        vectors, labels = embedded(grid, record)
        order = neighbours(vectors)
        wrong = ~same(labels, record["label"], order)
        within = wrong & same(labels, "content_category", order)
        other = within & ~same(labels, "content", order)
        n_wrong, n_within, n_other = (each[:, :7].sum() for each in (wrong, within, other))
        assert (record["n_incorrect"], record["n_within_category"]) == (n_wrong, n_within)
        assert record["n_other_photograph"] == n_other == n_within - record["n_same_photograph"]
        assert record["total_incorrect"] == pytest.approx(n_wrong / len(labels))
        share = n_within / n_wrong if n_wrong else np.nan
        assert record["within_category"] == pytest.approx(share, nan_ok=True)
        for name, chosen in (("within_category", within), ("other_photograph", other)):
            chance = (chosen.sum(axis=1) / wrong.sum(axis=1)).mean()
            assert record[f"chance_{name}"] == pytest.approx(chance)
    assert table["within_category"].isna().any()
    assert table["within_category"].notna().any()


def test_the_gallery_shows_first_wrong_neighbours_with_true_tags(grid):
    table = studies.gallery(grid, label="style", dim=8, steps=5)
    assert set(table["layer"]) == {2}
    assert len(table) == 60
    for pair in table.to_dict("records"):
        vectors, labels = embedded(grid, pair)
        order = neighbours(vectors)
        at = labels.index.get_loc(pair["query_row"])
        rank = np.argmin(same(labels, "style", order)[at])
        assert (rank + 1, labels.index[order[at, rank]]) == (pair["rank"], pair["neighbour_row"])
        query, found = labels.loc[pair["query_row"]], labels.loc[pair["neighbour_row"]]
        shared = (query == found)[["content", "content_category"]].sum()
        assert pair["content_tag"] == ["wrong class", "wrong instance", "same photograph"][shared]
        assert pair["style_tag"] == "cross style"


def test_prefixes_rank_by_inner_product_unless_renormalised(grid):
    table = studies.prefixes(grid, label="content", **QUICK).query("split == 'style'")
    assert sorted(set(table["prefix"])) == [4, 8]
    for record in table.to_dict("records"):
        vectors, labels = embedded(grid, record)
        prefix = vectors[:, : record["prefix"]]
        hits = same(
            labels, "content", neighbours(unit(prefix) if record["renormalised"] else prefix)
        )
        assert record["recall_at_1"] == pytest.approx(hits[:, 0].mean())
        precisions = [average_precision_score(row, -np.arange(len(row))) for row in hits]
        assert record["map"] == pytest.approx(np.mean(precisions))
    short = table[table["prefix"] == 4]
    assert short["map"].max() > short["map"].min() + 0.02


def test_controls_fail_where_the_probe_succeeds(grid):
    table = studies.controls(grid, label="style", dim=8, layer=2, steps=400)
    table = table.set_index(table["control"].fillna(table["exclude_same"]).fillna(table["loss"]))
    assert table["map"]["focal"] > table["map"][["random", "shuffled"]].max() + 0.1
    assert table["steps"]["random"] == 0
    expected = featstore.evaluate(grid, "style", layer=2, split="style", exclude_same="content")
    assert table["map"]["content"] == expected["map"].item()


def test_the_joint_split_shares_no_content_and_no_style_with_training(grid):
    table = studies.splits(grid, label="style", **QUICK).dropna(subset="probe").set_index("split")
    held = {split: featstore.load_probe(grid, id).held_out for split, id in table["probe"].items()}
    assert set(held["instance+style"]) == set(held["instance"]) & set(held["style"])
    assert table["n_train"]["instance+style"] == (20 - 4) * (15 - 3)
    assert grid.labels["style_category"][held["style_category"]].nunique() == 1


def test_spectrum_finds_photographs_from_each_lambda(path):
    random = np.random.default_rng(0)
    content, lam = np.repeat(np.arange(12), 3), np.tile([0, 0.5, 1], 12)
    features = random.normal(size=(12, 6))[content] + (1 - lam[:, None]) * random.normal(
        size=(36, 6)
    )
    labels = pd.DataFrame({"content": content, "content_category": content // 4, "lam": lam})
    store = featstore.import_features(features[None], path, labels=labels, model="m")
    table = studies.spectrum(store)
    assert len(table) == 6
    for record in table.to_dict("records"):
        similarity = unit(features[lam == record["lam"]]) @ unit(features[lam == 1]).T
        if pd.notna(record["exclude_same"]):
            np.fill_diagonal(similarity, -np.inf)
        size = 1 if record["label"] == "content" else 4
        found = similarity.argmax(axis=1) // size == np.arange(12) // size
        assert record["recall_at_1"] == pytest.approx(found.mean())


def test_a_dry_run_saves_nothing_and_counts_what_the_study_then_does(grid, monkeypatch):
    cost = featstore.study(grid, dry_run=True, **QUICK)
    assert grid.saved.names() == []
    done = featstore.study(grid, **QUICK).set_index("analysis")
    assert cost["probes"].sum() == sum(n.endswith("safetensors") for n in grid.saved.names()) > 0
    assert cost["minutes"].sum() > 0
    assert done["status"].drop(["tokens", "spectrum"]).eq("done").all()
    assert "--token gram" in done["left_out"]["tokens"][1]
    assert "lam == 1" in done["left_out"]["spectrum"][0]
    again = featstore.study(grid, dry_run=True, **QUICK)
    assert not again[["probes", "rankings", "minutes"]].any(axis=None)
    monkeypatch.delattr("featstore.store.reader.Store.verified")
    pd.testing.assert_frame_equal(featstore.study(grid, **QUICK).set_index("analysis"), done)


def test_the_command_says_what_it_left_out_and_why(path, tiny, run):
    featstore.extract(class_folders(path.parent / "images", each=10), path, model=tiny)
    assert "no analysis 'curve'" in run(f"study {path} --only curve", fails=True)
    assert "no lam or content label" in run(f"study {path} --only spectrum", fails=True)
    output = run(f"study {path} --layer 1 --dim 4 --steps 2")
    assert "Left out of errors: The store has no content_category label." in output
    [curves] = json.loads(run(f"study {path} --only curves --dim 4 --dry-run --json"))
    assert (curves["status"], curves["probes"]) == ("planned", 3)


def test_seeds_repeat_the_split_and_the_training(grid):
    table = featstore.probe(grid, label="style", seed=[1, 2], **QUICK)
    alone = featstore.probe(grid, label="style", seed=2, **QUICK)
    assert table["seed"].tolist() == [1, 1, 2, 2]
    assert table["probe"][3] == alone["probe"][1] != table["probe"][1]
    assert (table["map_low"] <= table["map"]).all()
    assert (table["map"] < table["map_high"]).all()


def test_a_sample_of_queries_searches_the_whole_gallery(grid):
    whole, part = (featstore.probe(grid, label="style", sample=n, **QUICK) for n in (None, 25))
    assert part[["n_queries", "sample", "n_gallery"]].to_numpy().tolist() == [[25, 25, 60]] * 2
    assert part["probe"][1] == whole["probe"][1]
    assert part["map"].tolist() == pytest.approx(whole["map"].tolist(), abs=0.05)


@pytest.mark.parametrize("place", ["cluster", "two_gpus"])
def test_workers_save_what_one_process_would(grid, tmp_path, request, place):
    copy = featstore.export(grid, tmp_path / "copy.zarr")
    address = getattr(request.getfixturevalue(place), "address", None)
    options = {"only": ["curves", "gallery"], "dim": 8, "steps": 5}
    summary = featstore.study(grid, scheduler=address, **options)
    request.getfixturevalue("monkeypatch").undo()
    pd.testing.assert_frame_equal(summary, featstore.study(copy, **options))
    pd.testing.assert_frame_equal(grid.results(), featstore.open(copy).results(), atol=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": 0}, "k must be"),
        ({"sample": 0}, "--sample must"),
        ({"recipe": "tunde"}, "Did you mean 'tuned'"),
        ({"label": "nothing"}, "no label"),
        ({"layer": 9}, "layers 1, 2"),
        ({"dim": 0}, "--dim must"),
    ],
)
def test_mistakes_are_refused_before_anything_is_saved(grid, options, message):
    with pytest.raises(FeatstoreError, match=message):
        featstore.study(grid, **options)
    assert grid.saved.names() == []
