"""`probe` and `evaluate` on a store: sweeps, saved results and staleness."""

import json
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file
from tiny import class_folders, put

import featstore
from featstore import FeatstoreError
from featstore.probes import training
from featstore.runtime.files import digest_json

QUICK = {"steps": 5, "dim": 4}


@pytest.fixture
def trainings(monkeypatch):
    """The widths trained by each call of the training loop."""
    calls, real = [], training.train
    monkeypatch.setattr(training, "train", lambda *a: (calls.append(list(a[3])), real(*a))[1])
    return calls


@pytest.fixture
def classes(tmp_path, path, tiny):
    images = class_folders(tmp_path / "many", classes=3, each=10)
    featstore.extract(images, path, model=tiny)
    return images


def test_a_probe_finds_style_that_raw_features_hide(grid):
    raw, probed = featstore.probe(grid, label="style", layer=1, steps=300, lr=0.02).itertuples()
    assert pd.isna(raw.dim) and pd.isna(raw.probe)
    assert (probed.split, probed.dim, probed.n_queries, probed.n_train) == ("style", 256, 60, 240)
    assert raw.recall_at_1 < 0.5 < 0.95 < probed.recall_at_1
    again = featstore.evaluate(grid, probe=probed.probe).iloc[0]
    assert (again["map"], again["label"]) == (probed.map, "style")
    assert featstore.evaluate(grid, "style", layer=1, split="style")["map"].item() == raw.map


def test_held_out_values_are_never_trained_on(grid):
    for record in featstore.probe(grid, layer=1, **QUICK).dropna(subset="probe").itertuples():
        held = grid.labels.loc[featstore.load_probe(grid, record.probe).held_out]
        rest = grid.labels.drop(held.index)
        assert not set(held[record.label]) & set(rest[record.label])
        assert record.n_train == len(rest)
        each = held.groupby(f"{record.label}_category")[record.label].nunique()
        assert each.tolist() == {"content": [2, 2], "style": [1, 1, 1]}[record.label]


def test_a_sweep_computes_only_what_is_missing(grid, trainings):
    options = {"label": ["content", "style"], "split": ["instance", "style"], "steps": 5}
    first = featstore.probe(grid, dim=[4, 8], **options)
    assert (len(first), len(trainings)) == (2 * 2 * 2 * 3, 8)
    pd.testing.assert_frame_equal(featstore.probe(grid, dim=[4, 8], **options), first)
    featstore.probe(grid, dim=[2, 4, 8], layer=2, **options)
    assert trainings[8:] == [[2]] * 4
    assert len(featstore.open(grid).results()) == 28
    assert (
        featstore.probe(grid, dim=4, seed=1, **options)["probe"].dropna().isin(first["probe"]).sum()
        == 0
    )


def test_a_saved_probe_embeds_new_features(grid):
    id_ = featstore.probe(grid, label="style", layer=2, **QUICK)["probe"].iloc[1]
    weight = load_file(grid.path / "_featstore" / "results" / f"{id_}.safetensors")["weight"]
    expected = grid.matrix(layer=2) @ weight.T
    expected /= np.linalg.norm(expected, axis=1, keepdims=True)
    found = featstore.load_probe(grid.path, id_).embed(3 * grid.matrix(layer=2))
    np.testing.assert_allclose(found, expected, atol=1e-5)
    embedded = featstore.embed(grid, id_, lam=0.5)
    np.testing.assert_allclose(embedded, expected[grid.rows(lam=0.5)], atol=1e-5)
    assert embedded.dims == ("image", "embedding")
    assert 0 < embedded["held_out"].sum() < len(embedded)


def test_a_damaged_probe_is_trained_again(grid, trainings):
    id_ = featstore.probe(grid, label="style", layer=2, **QUICK)["probe"].iloc[1]
    file = grid.path / "_featstore" / "results" / f"{id_}.safetensors"
    file.write_bytes(file.read_bytes()[:-4] + b"oops")
    assert featstore.verify(grid)["file"].tolist() == [file.name]
    featstore.probe(grid, label="style", layer=2, **QUICK)
    assert len(trainings) == 2
    assert featstore.verify(grid).empty


@pytest.mark.parametrize(
    "change",
    [
        lambda images: put(images / "c0" / "new.png", 100),
        lambda images: put(images / "c0" / "000.png", 100),
        lambda images: (images / "c0" / "000.png").rename(images / "c1" / "moved.png"),
    ],
)
def test_a_stale_probe_is_never_served_as_current(classes, path, change):
    old = featstore.probe(path, layer=1, **QUICK)["probe"].iloc[1]
    held = featstore.load_probe(path, old).held_out
    change(classes)
    featstore.extract(classes, path)
    assert featstore.open(path).results().empty
    assert featstore.open(path).results(stale=True)["stale"].tolist() == [True, True]
    with pytest.raises(FeatstoreError, match="stale"):
        featstore.evaluate(path, probe=old)
    new = featstore.probe(path, layer=1, **QUICK)["probe"].iloc[1]
    assert new != old
    assert set(held) - {0} <= set(featstore.load_probe(path, new).held_out)


def test_changes_that_a_probe_does_not_depend_on_leave_it_current(classes, path, tiny, trainings):
    featstore.probe(path, layer=1, **QUICK)
    notes = pd.DataFrame({"category": ["c0", "c1", "c2"], "note": list("abc")})
    featstore.extract(classes, path, model=["tiny", f"b={tiny}"], token="gram", labels=notes)
    assert len(featstore.open(path).results()) == 2
    featstore.probe(path, model="tiny", layer=1, **QUICK)
    assert len(trainings) == 1


def test_exact_duplicates_fall_on_one_side(classes, path):
    for file in list(classes.rglob("*.png")):
        shutil.copy(file, file.with_stem(f"copy{file.stem}"))
    featstore.extract(classes, path)
    held = featstore.load_probe(path, featstore.probe(path, layer=1, **QUICK)["probe"][1]).held_out
    assert held[:6].tolist() == (held[6:] - 30).tolist()


def test_the_final_norm_and_other_tokens(classes, path, tmp_path):
    featstore.extract(classes, path, token="gram")
    store = featstore.open(path)
    normed = store.dataset(final_norm=True).cls.values
    other = featstore.import_features(normed, tmp_path / "n.zarr", labels=store.labels)
    ours = featstore.evaluate(path, "category", final_norm=True)["map"]
    assert ours.tolist() == featstore.evaluate(other, "category")["map"].tolist()
    assert ours.tolist() != featstore.evaluate(path, "category")["map"].tolist()
    id_ = featstore.probe(path, layer=3, final_norm=True, **QUICK)["probe"][1]
    probe = featstore.load_probe(path, id_)
    np.testing.assert_allclose(
        probe.project(store.matrix(layer=3)), normed[2] @ probe.weight.T, atol=1e-5
    )
    assert featstore.probe(path, layer=3, token="gram", **QUICK)["token"].tolist() == ["gram"] * 2


def test_a_read_only_store_is_probed_through_the_cache(grid, snapshot, trainings, tmp_path):
    subprocess.run(["chmod", "-R", "a-w", grid.path], check=True)
    before = snapshot(grid.path)
    first = featstore.probe(grid, layer=1, **QUICK)
    pd.testing.assert_frame_equal(featstore.probe(grid, layer=1, **QUICK), first)
    assert len(trainings) == 2
    assert snapshot(grid.path) == before
    assert len(featstore.open(featstore.export(grid, tmp_path / "copy.zarr")).results()) == 4


def test_by_groups_the_queries_and_leaves_the_gallery_whole(grid):
    groups = featstore.evaluate(grid, "content", layer=1, by="lam", exclude_same="style_category")
    assert groups[["group", "n_queries", "n_gallery"]].values.tolist() == [
        [0, 160, 300],
        [0.5, 140, 300],
    ]
    one = featstore.evaluate(
        grid, "content", layer=1, query="lam > 0", exclude_same="style_category"
    )
    assert one["map"].item() == pytest.approx(groups["map"][1])
    assert one["chance"].item() == pytest.approx(10 / 200)


def test_on_a_spectrum_renders_look_for_originals(images, tmp_path, path, tiny):
    featstore.generate_spectrum(images, tmp_path / "out", lam=[0, 1], size=64, lpips=False)
    featstore.extract(tmp_path / "out", path, model=tiny)
    scores = featstore.evaluate(path, "content", layer=3, by="lam")
    assert scores[["group", "n_queries", "n_gallery"]].values.tolist() == [[0, 12, 12], [1, 12, 12]]
    assert scores["recall_at_1"][0] < scores["recall_at_1"][1] == 1


@pytest.mark.parametrize(
    ("verb", "options", "message"),
    [
        ("probe", {"label": "stile"}, "Did you mean 'style'"),
        ("probe", {"label": ["style", "lam"], "split": "lam"}, "too few classes"),
        ("probe", {"label": "content_category", "split": "content_category"}, "too few classes"),
        ("probe", {"layer": 3}, "layers 1, 2"),
        ("probe", {"model": "x"}, "no stored model"),
        ("probe", {"split": "absent"}, "needs the label"),
        ("probe", {"dim": 0}, "--dim"),
        ("probe", {"token": "gram"}, "tokens cls"),
        ("probe", {"final_norm": True}, "not stored"),
        ("probe", {"gama": 2}, "Did you mean 'gamma'"),
        ("probe", {"layer": "2"}, "whole numbers"),
        ("evaluate", {}, "which label"),
        ("evaluate", {"label": "path"}, "No query has another row"),
        (
            "evaluate",
            {"label": "style", "split": "style", "query": "lam > 9"},
            "None of the held-out rows",
        ),
        ("evaluate", {"probe": "../x"}, "no probe"),
    ],
)
def test_bad_input_gets_one_message_and_changes_nothing(grid, snapshot, verb, options, message):
    before = snapshot(grid.path)
    with pytest.raises(FeatstoreError, match=message):
        getattr(featstore, verb)(grid, **options)
    assert snapshot(grid.path) == before


def test_a_probe_is_not_scored_on_rows_it_may_have_trained_on(grid):
    id_ = featstore.probe(grid, label="style", layer=1, **QUICK)["probe"][1]
    with pytest.raises(FeatstoreError, match="Leave --split out"):
        featstore.evaluate(grid, "style", probe=id_, split="instance")


def test_a_score_narrowed_by_an_unfinished_model_goes_stale(classes, path, tiny):
    featstore.extract(classes, path, model=f"b={tiny}", crop=1.0)
    put(classes / "c0" / "new.png", 100)
    featstore.extract(classes, path, model="tiny")
    featstore.evaluate(path, "category", layer=1)
    assert featstore.open(path).results()["n_left_out"].tolist() == [1, 1]
    featstore.extract(classes, path)
    assert featstore.open(path).results().empty


def test_damaged_scores_and_splits_are_found(grid):
    before = featstore.evaluate(grid, "style", layer=1, split="style")
    [score], [split] = (list(grid.path.rglob(f"{kind}-*")) for kind in ("score", "split"))
    score.write_text(score.read_text().replace('"map": 0.', '"map": 0.9'))
    assert featstore.verify(grid)["file"].tolist() == [score.name]
    assert featstore.evaluate(grid, "style", layer=1, split="style").equals(before)
    split.write_bytes(split.read_bytes()[:-9])
    assert featstore.verify(grid)["file"].tolist() == [split.name]
    with pytest.raises(FeatstoreError, match="saved split"):
        featstore.evaluate(grid, "style", layer=1, split="style")


def test_what_flatters_or_skews_a_split_is_announced(classes, path, capsys):
    shutil.copy(classes / "c0" / "000.png", classes / "c2" / "copy.png")
    featstore.extract(classes, path)
    featstore.evaluate(path, "category", layer=1)
    assert "2 of the queries have an exact copy" in capsys.readouterr().err
    sides = {
        "c0/000.png": "train",
        "c2/copy.png": "test",
        "c2/001.png": "test",
        "c1/001.png": "test",
    }
    featstore.extract(
        classes, path, labels=pd.DataFrame(sides.items(), columns=["path", "partition"])
    )
    featstore.evaluate(path, "category", layer=1, split="rows")
    said = capsys.readouterr().err
    assert "neither side of the rows split: 27 rows" in said
    assert "1 held-out rows of the rows split have an exact copy" in said


def test_likely_slips_are_pointed_out(grid, capsys):
    labels = ["content_category", "style"]
    scores = featstore.evaluate(grid, labels, layer=1, split="rows", query="style != 'S1'")
    assert scores["label"].tolist() == labels
    said = capsys.readouterr().err
    assert "No row has style = 'S1'" in said
    assert "--split content keeps each on one side" in said
    assert len(grid.rows(lam=0.7 - 0.2)) == 140


def test_map_at_k_saved_without_the_ranking_stamp_is_stale(grid):
    wanted = featstore.evaluate(grid, "style", layer=1, k=5)
    featstore.evaluate(grid, "content", layer=1)
    for name in grid.saved.names():
        old = grid.saved.score(name)
        del old["ranking"]
        if "map_at_5" in old["records"][0]:
            old["records"][0]["map_at_5"] = 1.08
        grid.saved.write(name, json.dumps(old | {"checksum": digest_json(old)}).encode())
    assert grid.results()["label"].tolist() == ["content"]
    pd.testing.assert_frame_equal(featstore.evaluate(grid, "style", layer=1, k=5), wanted)
    assert grid.results(stale=True)["stale"].tolist() == [False, False]
