"""The HTTP API and `featstore.open(URL)`, against a real server."""

import io
import pickle
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import schemathesis
import xarray as xr
from hypothesis import HealthCheck, given, settings
from PIL import Image
from serving import MARKUP, SECRET, pictured_store, plain_neighbours, serving
from tiny import put

import featstore
from featstore import FeatstoreError
from featstore.operations import new_images
from featstore.service import evaluation, limits
from featstore.service.curves import layer_curves
from featstore.store.format import MANIFEST


@pytest.fixture(scope="module")
def store(tmp_path_factory, tiny):
    return featstore.open(pictured_store(tmp_path_factory.mktemp("served"), tiny))


@pytest.fixture(scope="module")
def url(store):
    with serving(store) as address:
        yield address


def client(url, **options):
    return httpx.Client(
        base_url=f"{url}/api", timeout=120, trust_env=False, verify=False, **options
    )


@pytest.fixture(scope="module")
def api(url):
    with client(url) as opened:
        yield opened


def rows_of(response):
    assert response.status_code == 200, response.text
    return [found["row"] for found in response.json()["neighbours"]]


def test_summary_labels_and_pictures(api, store):
    assert api.get("store").json()["models"]["tiny"]["done"] == 60
    for route in ("store", "manifest", "probes/absent", "neighbours?row=0&model=absent"):
        assert str(store.path.parents[1]) not in api.get(route).text
    page = api.get("labels", params={"where": "lam == 0.1", "offset": 8, "limit": 5}).json()
    assert (page["total"], [row["row"] for row in page["rows"]]) == (10, [49, 55])
    labels = {"path": "00.png", "content": MARKUP, "style": "s0", "lam": 0, "score": None}
    assert api.get("rows/0").json()["labels"] == labels
    assert api.get("labels/score").json()["values"][0] == {"value": "000", "count": 30}
    assert Image.open(io.BytesIO(api.get("rows/3/thumbnail?size=25").content)).size == (25, 20)


def test_features_as_npy_and_arrow(api, store, monkeypatch):
    monkeypatch.setattr("featstore.service.features._BLOCK_VALUES", 100)
    asked, rows = {"layer": 2, "where": "style == 's1'"}, store.rows(style="s1")
    found = np.load(io.BytesIO(api.get("features", params=asked).content))
    np.testing.assert_array_equal(found, store.matrix(layer=2)[rows])
    table = pa.ipc.open_stream(api.get("features", params=asked | {"format": "arrow"}).content)
    table = table.read_all().to_pydict()
    assert (table["image"], table["cls"]) == (rows.tolist(), found.tolist())
    assert table["content"][0] == MARKUP
    listed = api.post("features", json={"layer": 1, "rows": [7, 2, 7], "final_norm": True})
    normed = store.dataset(final_norm=True).cls.sel(layer=1)[[7, 2, 7]]
    np.testing.assert_array_equal(np.load(io.BytesIO(listed.content)), normed)
    nothing = api.get("features?layer=1&offset=60&format=arrow").content
    assert pa.ipc.open_stream(nothing).read_all().num_rows == 0
    monkeypatch.setattr(limits, "FEATURE_ROWS", 59)
    assert "over the limit" in api.get("features?layer=1").json()["detail"]


def test_concurrent_searches_of_every_kind_keep_their_answers_apart(api, store):
    probe = next(p for p in api.get("probes").json() if p["layer"] == 1)["id"]
    raw = store.matrix(layer=1)
    spaces = [
        ({"layer": 1}, raw),
        ({"probe": probe}, featstore.load_probe(store, probe).project(raw)),
    ]

    def ask(row):
        options, features = spaces[row % 2]
        itself, *others = plain_neighbours(features, features[row], 4)[0]
        data = (store.path.parent / "images" / f"{row:02}.png").read_bytes()
        of_image = api.post("neighbours/image", params=options | {"k": 4}, content=data)
        of_vector = api.post("neighbours", json=options | {"k": 4, "vector": raw[row].tolist()})
        assert rows_of(of_image) == rows_of(of_vector) == [itself, *others]
        assert rows_of(api.get("neighbours", params=options | {"k": 3, "row": row})) == others

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(ask, range(16)))


def test_evaluation_is_the_librarys(api, store):
    options = {"label": "style", "layer": 2, "query": "lam < 0.25", "exclude_same": "content"}
    [found] = api.get("evaluate", params=options).json()["scores"]
    features, styles = store.matrix(layer=2), store.labels["style"].to_numpy()
    hits = [
        styles[plain_neighbours(features, features[row], 1, np.arange(60) // 6 != row // 6)[0][0]]
        == styles[row]
        for row in store.rows("lam < 0.25")
    ]
    assert found["recall_at_1"] == pytest.approx(np.mean(hits))
    assert found["map"] == featstore.evaluate(store, **options)["map"].item()


def test_long_evaluations_queue_stop_with_their_clients_and_hold_nothing_up(api, monkeypatch):
    monkeypatch.setattr(evaluation, "_WORKER", ["sleep", "100"])
    monkeypatch.setattr(limits, "EVALUATIONS", 1)

    def status(timeout):
        try:
            return api.get("evaluate?label=style", timeout=timeout).status_code
        except httpx.ReadTimeout:
            return None

    with ThreadPoolExecutor(2) as pool:
        waiting = [pool.submit(status, 1.5) for _ in range(2)]
        while not any(future.done() for future in waiting):
            time.sleep(0.01)
        assert len(rows_of(api.get("neighbours?row=0"))) == 10
        assert {future.result() for future in waiting} == {429, None}
    monkeypatch.setattr(evaluation, "_WORKER", [sys.executable, "-S", "-c", "raise SystemExit(1)"])
    assert any(time.sleep(0.1) or status(20) == 503 for _ in range(50))
    monkeypatch.setattr(limits, "EVALUATION_ROWS", 59)
    assert status(20) == 400


@pytest.mark.parametrize(
    ("line", "options", "status"),
    [
        ("GET store", {"headers": {"Host": "other.example"}}, 400),
        ("GET store", {"headers": {"Host": "localhost:9"}}, 200),
        ("GET store", {"headers": {"Origin": "http://other.example"}}, 403),
        ("GET store", {"headers": {"Sec-Fetch-Site": "cross-site"}}, 403),
        ("DELETE store", {}, 405),
        ("GET neighbours?row=0&k=1001", {}, 422),
        ("GET neighbours?row=0&wher=lam==0", {}, 422),
        ("GET neighbours?row=0&layer=1&layer=2", {}, 422),
        ("GET neighbours?row=0&exclude_same=style&exclude_same=content", {}, 200),
        ("POST neighbours?where=lam==0", {"json": {"vector": [1.0] * 32, "layer": 1}}, 422),
        ("GET neighbours?row=60", {}, 400),
        ("GET neighbours?row=0&probe=../../zarr", {}, 400),
        ("GET labels?where=open('x').read()", {}, 400),
        ("GET labels?limit=10001", {}, 422),
        ("GET evaluate?label=absent", {}, 400),
        ("GET evaluate?label=style&store=/other", {}, 422),
        ("POST features", {"json": {"layer": 1, "rows": [-1]}}, 422),
        ("POST features", {"json": {"layer": 1, "rows": [60]}}, 400),
        ("POST neighbours", {"json": {"vector": [1.0] * 32}}, 400),
        ("POST neighbours", {"content": b" " * (limits.JSON_BYTES + 1)}, 413),
        ("POST neighbours/image", {"content": [bytes(2**20)] * 21}, 413),
        ("POST neighbours/image", {"content": b"/etc/hostname"}, 400),
        ("POST neighbours/image", {"content": b"P5 9000 9900 255 "}, 400),
    ],
)
def test_refusals(api, line, options, status):
    response = api.request(*line.split(), **options)
    assert response.status_code == status, response.text
    assert status == 200 or isinstance(response.json()["detail"], str)


def test_errors_speak_of_parameters_and_name_no_folder(api, store, monkeypatch):
    def detail(route, **options):
        return api.post(route, **options).json()["detail"]

    assert detail("neighbours", json={"vector": [1.0] * 32}).endswith("with `layer`.")
    assert "extract --token`" in detail("features", json={"rows": [0], "token": "gram"})
    assert {"GET", "POST"} <= set(api.put("neighbours").headers["Allow"].split(", "))
    assert "Content-Type" in detail("neighbours", data={"vector": 1})

    def fail(*_):
        raise FeatstoreError(f"No (/home/ann/hub/w.bin) in {store.path}, nor a/b/c or http://x/y/z")

    monkeypatch.setattr("featstore.operations.new_images.NewImages.vector", fail)
    said = detail("neighbours/image", content=b"x")
    assert said == "No (w.bin) in s.zarr, nor a/b/c or http://x/y/z"


def test_a_probe_cannot_be_borrowed_from_a_path(api, store):
    name = f"{store.path}:{api.get('probes').json()[0]['id']}"
    assert "own probes" in api.get("evaluate", params={"probe": name}).json()["detail"]


def test_a_bad_upload_is_refused_while_a_model_is_busy(api):
    with new_images._forward:
        assert api.post("neighbours/image", content=b"words", timeout=10).status_code == 400


def test_the_remote_view_is_the_local_one(url, store):
    remote = pickle.loads(pickle.dumps(featstore.open(url)))
    options = {"where": "lam > 0.1", "content": [MARKUP, "c3"], "final_norm": True}
    xr.testing.assert_equal(remote.dataset(**options), store.dataset(**options))
    assert remote.dataset().cls.chunks is not None
    for key in (
        5,
        [9, 2, 9],
        np.s_[::-7],
        np.s_[3:5, [1, 2]],
        np.s_[[1, 2], [3, 4]],
        np.s_[..., 0],
    ):
        np.testing.assert_array_equal(remote.matrix(layer=2)[key], store.matrix(layer=2)[key])
    np.testing.assert_array_equal(remote.torch_dataset(layer=1)[4][0], store.matrix(layer=1)[4])
    columns = ["label", "layer", "probe", "map"]
    pd.testing.assert_frame_equal(remote.results()[columns], store.results()[columns])
    probe = store.results()["probe"].dropna().iloc[0]
    np.testing.assert_array_equal(*(featstore.load_probe(s, probe).weight for s in (remote, store)))
    assert "60 done" in repr(remote)
    with pytest.raises(FeatstoreError, match="needs the store's files"):
        featstore.evaluate(remote, "style")


def test_a_token_and_a_store_that_changes(extracted, images, tiny):
    with (
        serving(extracted, SECRET) as url,
        client(url, headers={"Authorization": f"Bearer {SECRET}"}) as api,
    ):
        for token in (None, SECRET[:-1]):
            with pytest.raises(FeatstoreError, match="401"):
                featstore.open(url, token=token)
        assert len(featstore.open(url, token=f"{SECRET}\n")) == 12
        for address in (f"{url}#token={SECRET}%0Ax", url.replace("//", f"//me:{SECRET}@")):
            with pytest.raises(FeatstoreError, match="token") as refusal:
                featstore.open(address)
            assert SECRET not in str(refusal.value)
        before = featstore.open(f"{url}/#token={SECRET}")
        assert len(rows_of(api.get("neighbours?row=0&k=50"))) == 11
        put(images / "c0" / "new.png", 77)
        featstore.extract(images, extracted)
        assert 12 in rows_of(api.get("neighbours?row=0&k=50"))
        assert (len(before), len(featstore.open(before))) == (12, 13)
        assert np.isfinite(before.matrix(layer=1)).all()
        put(images / "c0" / "000.png", 78)
        assert "changed since" in api.get("rows/0/thumbnail").json()["detail"]
        featstore.extract(images, extracted)
        with pytest.raises(FeatstoreError, match="Open it again"):
            before.matrix(layer=1)[0]
        chunk = extracted / "tiny/cls/c/1/0/0"
        chunk.write_bytes(bytes(4) + chunk.read_bytes()[4:])
        for route in ("features?layer=2", "neighbours?row=0&layer=2"):
            assert api.get(route).status_code == 503
        (extracted / MANIFEST).write_text("{")
        assert api.get("store").status_code == 503
    with pytest.raises(FeatstoreError, match="could not be read"):
        featstore.open(url)


def test_curves_keep_settings_apart():
    base = {"label": "style", "split": "style", "seed": 42, "token": "cls", "dim": 8, "map": 0.5}
    changes = [{}, {"control": "random"}, {"recipe": {"lr": 1}}, {"dim": None}, {"map": 0.9}]
    changes += [{"seed": 1}, {"token": "gram"}, {"group": "a"}, {"map": None}]
    changes += [{"probe_store": "other.zarr"}, {"head": "knn", "map": 0.1}]
    scores = [base | change | {"layer": n} for change in changes for n in (2, 1)]
    charts = layer_curves(scores)
    assert sorted(len(chart["curves"]) for chart in charts) == [1, 1, 1, 6]
    for curve in (curve for chart in charts for curve in chart["curves"]):
        assert [point["layer"] for point in curve["points"]] == [1, 2]
        assert len({point["map"] for point in curve["points"]}) == 1


def test_the_api_keeps_to_its_description(url):
    schema = schemathesis.openapi.from_url(f"{url}/openapi.json")
    names = ["not_a_server_error", "status_code_conformance", "content_type_conformance"]
    schemathesis.checks.load_all_checks()
    checks = schemathesis.checks.CHECKS.get_by_names([*names, "response_schema_conformance"])
    operations = [found.ok() for found in schema.get_all_operations()]
    assert len(operations) >= 15

    for operation in operations:

        @settings(max_examples=5, suppress_health_check=list(HealthCheck))
        @given(operation.as_strategy())
        def call(case):
            case.call_and_validate(checks=checks)

        call()
