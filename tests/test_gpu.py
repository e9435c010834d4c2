"""What featstore does on a GPU. Each test runs on CUDA if there is one, and on the CPU always.

On the CPU, graph capture and running out of memory are simulated.
"""

import shutil
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest
import torch
from test_retrieval import plain_scores
from tiny import class_folders, picture, save_tiny

import featstore
from featstore import FeatstoreError
from featstore.extraction import extractor as extractors
from featstore.extraction import pipeline
from featstore.extraction.decoders import Decoders, Item
from featstore.extraction.extractor import Extractor, Wanted, error_over_spread
from featstore.extraction.specs import Spec
from featstore.images.sources import open_container
from featstore.probes import feed, training
from featstore.retrieval import on_device, scoring
from featstore.retrieval.ranks import Metrics
from featstore.retrieval.scoring import score_queries
from featstore.retrieval.task import Task
from featstore.runtime import graphs
from featstore.runtime.devices import fast_dtype

WANTED = Wanted(["cls", "patch_mean", "gram"], [1, 3], "float32")


def simulated_capture(step, inputs):
    """Like a graph, it reads and writes the same tensors at every replay."""
    results = step(*inputs)
    return lambda: [
        old.copy_(new) for old, new in zip(results, step(*inputs), strict=True)
    ], results


@pytest.fixture(params=["cpu:0", *["cuda:0"] * torch.cuda.is_available()])
def device(request, monkeypatch):
    monkeypatch.setattr(scoring, "_WORTH_A_GPU", 0)
    if request.param == "cpu:0":
        monkeypatch.setattr(on_device, "_KINDS", ("cpu",))
        monkeypatch.setattr(extractors, "can_capture", lambda device: device.index == 0)
        monkeypatch.setattr(extractors, "choose_device", torch.device)
        monkeypatch.setattr(graphs, "_capture", simulated_capture)
        monkeypatch.setattr(extractors, "download", lambda tensor: tensor.clone().numpy)
    return request.param


def inputs(extractor, count):
    return [extractor.backbone.transform(picture(seed)) for seed in range(count)]


@pytest.mark.parametrize(
    "architecture", ["vit_tiny_patch16_224", "vit_small_patch16_dinov3", "beit3_base_patch16_224"]
)
@pytest.mark.parametrize("precision", ["float32", "mixed"])
def test_overlapped_graphs_give_the_cpu_s_features(
    device, architecture, precision, tmp_path, capsys
):
    save_tiny(tmp_path, architecture)
    plain, extractor = Extractor(Spec(str(tmp_path)), "cpu"), Extractor(Spec(str(tmp_path)), device)
    extractor.batch_size, extractor.overlaps = 4, True
    images, wanted = inputs(plain, 23), Wanted(WANTED.tokens, WANTED.layers, precision)
    pending = [extractor.start(images[n : n + 4], wanted) for n in range(0, 23, 4)]
    batches = [wait() for wait in pending]
    assert [bool(graph._graph) for graph in extractor._graphs.values()] == [True]
    assert "graph" not in capsys.readouterr().err
    for token, exact in plain(images, WANTED).items():
        found = np.concatenate([batch[token] for batch in batches], axis=1)
        assert error_over_spread(found, exact).max() < (1e-4 if precision == "float32" else 0.025)


@pytest.mark.parametrize("fault", ["stale", "refused"])
def test_a_graph_that_is_wrong_or_cannot_be_made_is_not_used(fault, monkeypatch, capsys):
    def capture(step, inputs):
        if fault == "refused":
            raise RuntimeError("operation not permitted when stream is capturing")
        return lambda: None, step(*inputs)

    monkeypatch.setattr(graphs, "_capture", capture)
    step = graphs.Replayed(lambda x: [x.add_(1)])
    assert [step(torch.full((2,), float(n)))[0][0] for n in range(4)] == [1, 2, 3, 4]
    assert capsys.readouterr().err.count("without a CUDA graph") == 1


def test_a_batch_that_arrives_wrong_is_noticed(device, tiny, monkeypatch):
    extractor, real = Extractor(Spec(tiny), device), extractors.upload
    monkeypatch.setattr(extractors, "upload", lambda images, place: real(images[::-1], place))
    with pytest.raises(FeatstoreError, match="did not reach"):
        extractor(inputs(extractor, 3), WANTED)


def test_the_batch_size_backs_off(device, tiny, monkeypatch, capsys):
    extractor, real, most = Extractor(Spec(tiny), device), extractors.upload, [20]

    def upload(images, place):
        if len(images) > most[0] and place.type == "cuda":
            torch.empty(2**46, device=place)
        if len(images) > most[0]:
            raise torch.OutOfMemoryError
        return real(images, place)

    monkeypatch.setattr(extractors, "upload", upload)
    images = inputs(extractor, 20)
    expected, most[0] = extractor(images, WANTED), 6
    for token, found in extractor(images, WANTED).items():
        np.testing.assert_allclose(found, expected[token], atol=1e-4)
    assert extractor.batch_size == 5
    assert "batches of 5" in capsys.readouterr().err
    most[0] = 0
    with pytest.raises(FeatstoreError, match="too little free memory"):
        extractor(images, WANTED)


@pytest.mark.parametrize(("major", "dtype"), [(6, None), (7, torch.float16), (9, torch.float16)])
def test_no_card_is_asked_for_bfloat16(major, dtype, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (major, 0))
    assert fast_dtype(torch.device("cuda")) == dtype


def test_a_whole_run_gives_the_cpu_s_store(device, tiny, tmp_path, monkeypatch):
    images = class_folders(tmp_path / "images", each=70)
    for name in ("c0/003.png", "c1/057.png"):
        (images / name).write_bytes(name.encode())
    options = {"model": tiny, "precision": "float32"}
    featstore.extract(images, tmp_path / "cpu.zarr", device="cpu", **options)
    real = Extractor.__init__

    def overlapping(self, *arguments):
        real(self, *arguments)
        self.batch_size, self.overlaps = 9, True

    monkeypatch.setattr(Extractor, "__init__", overlapping)
    monkeypatch.setattr(pipeline, "SAVE_BYTES", 40 * 3 * 32 * 4)
    monkeypatch.setattr("featstore.operations.extract_tasks._MANY_ROWS", 1)
    featstore.extract(images, tmp_path / "s.zarr", device=device, **options)
    found, exact = (featstore.open(tmp_path / n).dataset().cls for n in ("s.zarr", "cpu.zarr"))
    np.testing.assert_allclose(found, exact, atol=1e-4)
    assert int(found.isnull().any(["layer", "feature"]).sum()) == 2


def test_processes_decode_as_threads_do(tiny, tmp_path):
    images, extractor = class_folders(tmp_path / "images", each=15), Extractor(Spec(tiny), "cpu")
    (images / "c0/003.png").write_bytes(b"no picture")
    with closing(Decoders(1)) as decoders:
        for source in (images, shutil.make_archive(tmp_path / "images", "zip", images)):
            with closing(open_container(source)) as container:
                paths = container.paths()
                items = [Item(n, path, container.identify(path)) for n, path in enumerate(paths)]
                items[40] = items[40]._replace(digest="other")
                found = dict(decoders.prepared(container, items, extractor))
                expected = dict(Decoders().prepared(container, items, extractor))
            assert list(found) == items
            assert [item.row for item in items if isinstance(found[item], str)] == [3, 40]
            for item, image in expected.items():
                assert image == found[item] if isinstance(image, str) else image.equal(found[item])


def assert_as_on_the_cpu(features, task, device, capsys):
    for metrics in (Metrics([3, 50]), Metrics([2], full_map=False)):
        found = score_queries(features, task, metrics, device=device)
        expected = score_queries(features, task, metrics)
        assert found.keys() == expected.keys()
        for name in expected:
            np.testing.assert_allclose(found[name], expected[name], atol=2e-5, err_msg=name)
    assert "CPU" not in capsys.readouterr().err


@pytest.mark.parametrize("seed", range(12))
def test_any_selection_and_any_ties_score_as_on_the_cpu(device, seed, capsys, monkeypatch):
    monkeypatch.setattr(on_device, "_BLOCK_VALUES", 20_000)
    random, n = np.random.default_rng(seed), 200
    classes, *excluded = random.integers(-1, 2 + 3 * seed, (1 + seed % 3, n))
    queries, gallery = (np.sort(random.permutation(n)[: random.integers(50, n)]) for _ in "qg")
    features = random.normal(size=(n, 6))[random.integers(0, [1, 7, 60, n][seed % 4], n)]
    task = Task(classes, queries, gallery, excluded, cosine=seed != 7)
    assert_as_on_the_cpu(features.astype(np.float32), task, device, capsys)


@pytest.mark.parametrize(("clusters", "spread"), [(1, 1e-5), (3, 1e-3)])
def test_nearly_parallel_vectors_rank_as_in_float64(device, clusters, spread, monkeypatch):
    random, rows = np.random.default_rng(0), np.arange(200)
    centres = random.normal(size=(clusters, 64))[rows % clusters]
    features = (centres + spread * random.normal(size=(200, 64))).astype(np.float32)
    task = Task(random.integers(0, 10, 200), rows, rows)
    monkeypatch.setattr(on_device, "_cpu_agrees", lambda *_: True)
    monkeypatch.setattr(scoring.Ranker, "full", lambda *_, dtype: pytest.fail("on the CPU"))
    scores = score_queries(features, task, Metrics([3]), device=device)
    expected = list(plain_scores(features, task, 3))
    for name in expected[0]:
        np.testing.assert_allclose(scores[name], [query[name] for query in expected], atol=1e-12)


@pytest.mark.parametrize("fault", ["wrong", "small", "full"])
def test_a_device_that_fails_still_gives_right_scores(device, fault, monkeypatch, capsys):
    random, rows = np.random.default_rng(0), np.arange(100)
    features, task = random.normal(size=(100, 8)), Task(rows % 4, rows, rows)
    real, calls = on_device._count, []

    def count(values, low, high):
        calls.append(len(values))
        if len(values) > 20 or (fault == "full" and len(calls) > 5):
            raise torch.OutOfMemoryError
        return real(values * 1.01 if fault == "wrong" else values, low, high)

    monkeypatch.setattr(on_device, "_BLOCK_VALUES", 16_000 if fault == "small" else 2000)
    monkeypatch.setattr(on_device, "_count", count)
    found = score_queries(features, task, Metrics(), device=device)
    np.testing.assert_allclose(found["map"], score_queries(features, task, Metrics())["map"])
    assert ("Ranking on the CPU" in capsys.readouterr().err) == (fault != "small")


@pytest.mark.parametrize("loss", ["focal", "infonce"])
def test_layers_trained_together_end_as_they_would_alone(device, grid, loss, tmp_path, monkeypatch):
    options = {"label": "style", "dim": [4, 8], "steps": 12, "loss": loss}
    copy = shutil.copytree(grid.path, tmp_path / "copy.zarr")
    alone, stacks, train = featstore.probe(copy, device="cpu", **options), [], training.train
    if device == "cpu:0":
        monkeypatch.setattr(feed, "planes_that_fit", lambda *arguments: 2)
    monkeypatch.setattr(training, "train", lambda p, *a: stacks.append(len(p)) or train(p, *a))
    together = featstore.probe(grid, device=device, **options)
    assert stacks == [2]
    np.testing.assert_allclose(together["map"], alone["map"], atol=1e-3)
    for name in together["probe"].dropna():
        ours, theirs = (featstore.load_probe(store, name) for store in (grid, copy))
        np.testing.assert_allclose(ours.weight, theirs.weight, atol=1e-5)
        np.testing.assert_allclose(ours.losses, theirs.losses, rtol=1e-4)


def test_tf32_is_off_whichever_way_it_was_switched_on():
    script = """
import torch
from featstore.runtime.products import true_float32
switches = torch.backends.cuda.matmul, torch.backends.cudnn.conv
for line in ("torch.set_float32_matmul_precision('high')", "torch.backends.fp32_precision = 'tf32'",
             "torch.set_float32_matmul_precision('highest'); switches[0].fp32_precision = 'tf32'"):
    exec(line)
    with true_float32():
        with true_float32():
            pass
        print(*(each.fp32_precision for each in switches))
    print(*(each.fp32_precision for each in switches))
"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed == "ieee ieee\ntf32 tf32\n" * 3
