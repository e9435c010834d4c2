"""`search` and `index`, held to a plain ranking by cosine."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import faiss
import numpy as np
import pandas as pd
import pytest
from PIL import Image
from serving import plain_neighbours
from tiny import put, save_tiny

import featstore
from featstore import FeatstoreError
from featstore.operations import searcher
from featstore.retrieval import nearest


def stored(features, path, **labels):
    return featstore.import_features(
        features, path, labels=pd.DataFrame(labels) if labels else None
    )


def nearly_parallel(n_rows, width=64, spread=1e-4):
    random = np.random.default_rng(0)
    rows = random.normal(size=width) + spread * random.normal(size=(n_rows, width))
    return (rows * random.uniform(0.5, 2, (n_rows, 1))).astype(np.float32)


def clustered(n_rows):
    random = np.random.default_rng(0)
    centres = random.normal(size=(40, 16))[random.integers(40, size=n_rows)]
    return (centres + random.normal(size=(n_rows, 16))).astype(np.float32)


def index_files(store):
    return sorted(p for p in store.saved.folder().glob("index-*") if p.suffix != ".lock")


@pytest.mark.parametrize("kind", ["parallel", "two clumps", "float16", "extreme lengths"])
def test_the_order_is_that_of_exact_arithmetic(kind, path, monkeypatch):
    monkeypatch.setattr(nearest, "_BLOCK_VALUES", 2**12)
    features = nearly_parallel(1500, spread=0.02 if kind == "float16" else 1e-4)
    if kind == "two clumps":
        features[::2] *= -1  # centring no longer helps
    if kind == "extreme lengths":
        features[::3] *= 1e37
        features[1::3] *= 1e-35
    features = features.astype(np.float16 if kind == "float16" else np.float32)
    store, finder = stored(features, path), searcher.Searcher()
    target = finder.target(store, None, None, None, False, None)
    for row in range(0, 1500, 130):
        rows, cosines = plain_neighbours(features, features[row], 10, np.arange(1500) != row)
        found = finder.nearest(store, target, row, 10)
        assert found.rows.tolist() == rows
        np.testing.assert_allclose(found.scores, cosines, rtol=0, atol=1e-15)
    if kind == "parallel":
        units = features / np.linalg.norm(features, axis=1, keepdims=True)
        assert np.argsort(-(units @ units[row]))[1:11].tolist() != rows
    assert not index_files(store)


def test_a_query_is_left_out_by_identity_and_ties_go_by_row(path):
    features = np.ones((6, 8), np.float32)
    features[4] = 0
    store = stored(features, path, score=list("aabbcc"))
    found = featstore.search(store, row=2, k=50)
    assert found["row"].tolist() == [0, 1, 3, 5]
    assert (found["score"].tolist(), found["_score"].tolist()) == ([1] * 4, list("aabc"))
    assert featstore.search(store, vector=features[2], k=3)["row"].tolist() == [0, 1, 2]
    with pytest.raises(FeatstoreError, match="zero or not finite"):
        featstore.search(store, row=4)


def test_filters_and_exclusions(grid):
    features, labels = grid.matrix(layer=1), grid.labels
    allowed = ((labels["lam"] == 0) & (labels["content"] != labels["content"][17])).to_numpy()
    found = featstore.search(grid, row=17, layer=1, where="lam == 0", exclude_same="content")
    assert found["row"].tolist() == plain_neighbours(features, features[17], 10, allowed)[0]
    assert found["style"].tolist() == labels["style"][found["row"]].tolist()
    assert set(featstore.search(grid, row=17)["layer"]) == {1, 2}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "one thing to search for"),
        ({"row": 300}, "no row 300"),
        ({"row": -1}, "no row -1"),
        ({"row": 1.5}, "whole numbers"),
        ({"row": [1, 2]}, "one row's number"),
        ({"row": 0, "k": 1001}, "k must be"),
        ({"row": 0, "where": "lam == 7"}, "No row"),
        ({"row": 0, "probe": "../x"}, "no probe"),
        ({"row": 0, "final_norm": True}, "not stored"),
        ({"vector": np.ones(16)}, "Say which"),
        ({"vector": np.ones(15), "layer": 1}, "16 features"),
        ({"vector": np.full(16, np.nan), "layer": 1}, "not finite"),
        ({"vector": np.ones(16), "layer": 1, "exclude_same": "style"}, "needs a stored row"),
        ({"image": b"x"}, "imported"),
        ({"image": 3}, "goes in row="),
        ({"image": "absent.png"}, "neither an image file"),
    ],
)
def test_mistakes(grid, options, message):
    with pytest.raises(FeatstoreError, match=message):
        featstore.search(grid, **options)


def test_a_probe_index_is_built_once_and_again_if_damaged(grid, monkeypatch):
    name = featstore.probe(grid, label="style", layer=1, dim=6, steps=3)["probe"].dropna().item()
    probe, builds, real = featstore.load_probe(grid, name), [], searcher.survey
    monkeypatch.setattr(searcher, "survey", lambda *given: builds.append(1) or real(*given))
    projected = probe.project(grid.matrix(layer=1))
    rows, cosines = plain_neighbours(projected, projected[5], 10, np.arange(300) != 5)
    with ThreadPoolExecutor(6) as pool:
        for found in pool.map(lambda _: featstore.search(grid, row=5, probe=name), range(6)):
            assert found["row"].tolist() == rows
    np.testing.assert_allclose(found["score"], cosines, atol=1e-12)
    assert found["held_out"].tolist() == [row in probe.held_out for row in rows]
    assert len(builds) == 1
    [file] = index_files(grid)
    file.write_bytes(bytes(4000) + file.read_bytes()[4000:])
    assert featstore.search(grid, row=5, probe=name)["row"].tolist() == rows
    assert len(builds) == 2
    assert featstore.verify(grid).empty
    with pytest.raises(FeatstoreError, match="trained with layer 1"):
        featstore.search(grid, row=5, probe=name, layer=2)


@pytest.mark.parametrize("approximate", [False, True])
def test_an_index_follows_a_probes_weights_not_its_id(grid, approximate):
    name = featstore.probe(grid, label="style", layer=1, dim=6, steps=3)["probe"].dropna().item()
    featstore.search(grid, row=5, probe=name, approximate=approximate)
    weight = np.random.default_rng(1).normal(size=(6, 16)).astype(np.float32)
    probe = replace(featstore.load_probe(grid, name), weight=weight)
    grid.saved.write(f"{name}.safetensors", probe.encode())
    projected = probe.project(grid.matrix(layer=1))
    found = featstore.search(grid, row=5, probe=name, approximate=approximate)
    assert found["row"].tolist() == plain_neighbours(projected, projected[5], 11)[0][1:]


def test_a_new_image_goes_through_the_recorded_preprocessing(images, path, tiny, tmp_path):
    featstore.extract(images, path, model=tiny, precision="float32", crop=0.5, token="gram")
    file, store = images / "c1" / "002.png", featstore.open(path)
    for options in ({"layer": [1, 3]}, {"token": "gram"}, {"final_norm": True}):
        first = featstore.search(path, file, k=2, **options).query("rank == 1")
        assert set(first["path"]) == {"c1/002.png"}
        np.testing.assert_allclose(first["score"], 1, atol=1e-9)
    normed = store.dataset(final_norm=True).cls.sel(layer=3).to_numpy()
    with Image.open(file) as picture:
        found = featstore.search(path, picture, layer=3, final_norm=True)
    assert found["row"].tolist() == plain_neighbours(normed, normed[6], 10)[0]
    assert 6 not in featstore.search(path, "c1/002.png", k=20)["row"].tolist()
    Image.new("L", (1, 600)).save(tmp_path / "thin.png")
    for query, message in ((b"text", "not an image"), (tmp_path / "thin.png", "500 to 1")):
        with pytest.raises(FeatstoreError, match=message):
            featstore.search(path, query)


def test_other_weights_are_refused(images, path, tiny, tmp_path):
    model = shutil.copytree(tiny, tmp_path / "mine")
    featstore.extract(images, path, model=str(model), precision="float32")
    save_tiny(model, seed=1)
    with pytest.raises(FeatstoreError, match="other weights"):
        featstore.search(path, images / "c0" / "000.png")


def test_stale_indexes_are_rebuilt_and_unfinished_rows_left_out(extracted, images, tiny):
    def train():
        return featstore.probe(extracted, layer=3, dim=4, steps=2, split="rows")["probe"].iloc[-1]

    for number in range(12):
        put(images / f"c{number % 3}" / f"more{number}.png", 50 + number)
    assert featstore.index(extracted, recall=0.9)["n_rows"].tolist() == [12, 12, 12]
    featstore.extract(images, extracted, model=f"other={tiny}", precision="float32", layer=3)
    found = featstore.search(extracted, row=0, k=50, layer=3, approximate=True)
    assert found.groupby("model").size().to_dict() == {"tiny": 11, "other": 23}
    with pytest.raises(FeatstoreError, match="unfinished"):
        featstore.search(extracted, row=20, model="tiny")
    featstore.extract(images, extracted, model="tiny")
    rebuilt = featstore.index(extracted, model="tiny", layer=3)
    assert (rebuilt["n_rows"].item(), rebuilt["target"].item()) == (24, 0.9)
    featstore.search(extracted, row=0, probe=(old := train()))
    put(images / "c0" / "last.png", 99)
    featstore.extract(images, extracted, layer=3)
    with pytest.raises(FeatstoreError, match="stale"):
        featstore.search(extracted, row=0, probe=old)
    assert len(featstore.search(extracted, row=0, probe=train(), k=50)) == 24
    assert [f.suffix for f in index_files(featstore.open(extracted))].count(".flat") == 1


def test_an_approximate_index_reports_the_recall_that_it_has(path, tmp_path, monkeypatch):
    monkeypatch.setattr("featstore.retrieval.approximate._QUERIES", 150)
    features = (clustered(3000) / 3000 + 1).astype(np.float32)  # and nearly parallel
    store, finder = stored(features, path, odd=np.arange(3000) % 2), searcher.Searcher()
    [report] = featstore.index(store, recall=0.8).to_dict("records")
    target, hits = finder.target(store, None, None, None, False, None), 0
    for row in range(200):
        exact, rough = (finder.nearest(store, target, row, 10, approximately=a) for a in (0, 1))
        assert (exact.index_recall, rough.index_recall) == (None, report["recall_at_10"])
        hits += len(set(exact.rows) & set(rough.rows))
    assert 0.75 < hits / 2000 < 0.97
    assert report["recall_at_10"] == pytest.approx(hits / 2000, abs=0.05)
    assert report["visited"] < report["lists"] / 4
    assert faiss.read_index(report["file"]).ntotal == 3000
    assert not featstore.search(store, row=0, approximate=True, where="odd == 1")[
        "approximate"
    ].any()
    assert len(featstore.search(store, row=0, approximate=True, k=1000)) == 1000
    retuned = featstore.index(store, recall=0.99)["recall_at_10"].item()
    assert finder.nearest(store, target, 0, 10, approximately=True).index_recall == retuned > 0.97
    featstore.export(store, tmp_path / "s.h5")
    before = (tmp_path / "s.h5").read_bytes()
    found = featstore.search(tmp_path / "s.h5", row=3, approximate=True)
    assert found["approximate"].all() and found["index_recall"][0] > 0.95
    assert (tmp_path / "s.h5").read_bytes() == before


def test_a_gpu_only_proposes_candidates(path, monkeypatch):
    """FAISS's flat index on the CPU stands in for the GPU's, whose interface it shares."""
    made = []
    monkeypatch.setattr(faiss, "get_num_gpus", lambda: 1)
    monkeypatch.setattr(nearest, "_gpu_resources", lambda: None)
    monkeypatch.setattr(nearest, "_GPU_DEPTH", 40)
    monkeypatch.setattr(
        faiss, "GpuIndexFlatL2", lambda _, d: made.append(d) or faiss.IndexFlatL2(d), raising=False
    )
    features, scans, scan = nearly_parallel(500), [], nearest.Gallery._scan
    monkeypatch.setattr(nearest.Gallery, "_scan", lambda *given: scans.append(1) or scan(*given))
    gallery = nearest.Gallery(features, nearest.survey(features, np.ones(500, bool)))
    for step, n_scans in ((1, 0), (2, 0), (25, 1)):
        allowed = np.arange(500) % step == 0
        rows, _ = gallery.nearest(features[3], 10, allowed)
        assert rows.tolist() == plain_neighbours(features, features[3], 10, allowed)[0]
        assert len(scans) == n_scans
    assert made == [64]


def test_the_commands(run, grid):
    np.save("v.npy", grid.matrix(layer=1)[4])
    [record] = json.loads(run("search s.zarr --vector v.npy --layer 1 -k 1 --json"))
    assert (record["row"], record["content"], record["approximate"]) == (4, "c0", False)
    assert run("search s.zarr --row 0 -k 2").startswith("model m, token cls, layer 1, raw, exact")
    assert "recall_at_10" in run("index s.zarr")
    assert "approximate (recall@10" in run("search s.zarr --row 0 --approximate")
    assert "--recall must" in run("index s.zarr --recall 2", fails=True)
    assert "needs a token" in run("serve s.zarr --host 0.0.0.0", fails=True)
    assert "16 to 512" in run("serve s.zarr --token short", fails=True)
    assert "needs the store's files" in run("search http://localhost:1 --row 0", fails=True)
