"""`extract` and `generate` on real worker processes, against a single-process run."""

import shutil

import numpy as np
import pytest
from cluster import cluster, two_gpus  # noqa: F401
from generator_inputs import contents_of, folder_of
from tiny import class_folders, put, save_tiny

import featstore
from featstore import FeatstoreError
from featstore.extraction.extractor import error_over_spread
from featstore.generators.output import check_worker
from featstore.operations import model_run
from featstore.operations.extract_tasks import Portions
from featstore.runtime.cluster import Workers

# ruff: noqa: F811


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    """Nine chunks of images, among them one that is no picture and two that are the same."""
    images = class_folders(tmp_path_factory.mktemp("many"), classes=4, each=140)
    (images / "c1" / "003.png").write_bytes(b"no picture")
    shutil.copy(images / "c0" / "000.png", images / "c3" / "005.png")
    return images


@pytest.fixture(scope="module")
def alone(many, tiny, tmp_path_factory):
    path = tmp_path_factory.mktemp("alone") / "s.zarr"
    featstore.extract(many, path, model=tiny, token="patch_mean", precision="float32")
    return featstore.open(path)


def assert_same(path, alone):
    store = featstore.open(path)
    assert store.labels.equals(alone.labels)
    assert store.manifest.models["tiny"].failed == alone.manifest.models["tiny"].failed != {}
    for token in store.tokens():
        np.testing.assert_allclose(store.dataset()[token], alone.dataset()[token], atol=1e-5)
    assert featstore.verify(path).empty
    assert not list(path.parent.rglob(".*featstore*"))


def test_a_worker_is_killed_with_half_its_chunks_written(cluster, many, path, tiny, alone):
    cluster.kill_one_after("featstore.operations.extract_tasks.write_pieces")
    options = {"model": tiny, "token": "patch_mean", "precision": "float32"}
    summary = featstore.extract(many, path, scheduler=cluster.address, **options)
    assert cluster.killed() == 1
    assert summary[["extracted", "reused", "failed"]].values.tolist() == [[558, 1, 1]]
    assert_same(path, alone)


def test_every_task_runs_twice_and_is_delivered_twice(many, path, tiny, alone, monkeypatch):
    real = Workers.map
    monkeypatch.setattr(model_run.ModelRun, "_spreads", lambda *_: True)
    monkeypatch.setattr(
        Workers, "map", lambda self, task, items: real(self, task, 2 * list(items)[::-1])
    )
    featstore.extract(many, path, model=tiny, precision="float32")
    assert_same(path, alone)


def test_a_piece_that_is_damaged_on_the_way_is_not_stored(many, path, tiny, monkeypatch):
    monkeypatch.setattr(model_run.ModelRun, "_spreads", lambda *_: True)
    real = model_run.adopt

    def cut_short(change, piece):
        if piece.slot.layer == 2:
            piece.file.write_bytes(b"short")
        real(change, piece)

    monkeypatch.setattr(model_run, "adopt", cut_short)
    with pytest.raises(FeatstoreError, match="did not arrive"):
        featstore.extract(many, path, model=tiny)
    assert not featstore.open(path).done().any()
    assert featstore.verify(path).empty


def test_local_gpus_complete_a_compressed_store(
    two_gpus, many, path, tiny, alone, monkeypatch, capsys
):
    monkeypatch.setattr(model_run, "_WORTH_SPREADING", 100)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(model_run.ModelRun, "_compute", interrupted)
        featstore.extract(many, path, model=tiny, precision="float32", compress=True)
    assert 0 < featstore.open(path).done().sum() < 100
    (path / "_featstore/state" / f".{next(path.rglob('model-*')).name}.x.featstore-tmp").mkdir()
    featstore.extract(many, path)
    assert "Using 2 GPUs" in capsys.readouterr().err
    assert_same(path, alone)


def interrupted(self, container, rows, advance, compute=model_run.ModelRun._compute):
    compute(self, container, rows[::7], advance)
    raise KeyboardInterrupt


def test_the_commands_take_a_scheduler(cluster, run, images, tiny, tmp_path):
    there = f"--scheduler {cluster.address}"
    shutil.make_archive(tmp_path / "images", "zip", images)
    assert "12" in run(f"extract images.zip s.h5 --model {tiny} --dry-run {there}")
    run(f"extract images.zip s.h5 --model {tiny} {there}")
    put(images / "c3" / "000.png", 99)
    for name, flag in [("a", there), ("b", "--precision float32")]:
        run(f"generate grid images/c0 images/c1 {name} --store {name}.zarr --model {tiny} {flag}")
    run(f"extract images.zip exact.h5 --model {tiny} --precision float32")
    for names in [("s.h5", "exact.h5"), ("a.zarr", "b.zarr")]:
        found, exact = (featstore.open(name).dataset().cls.values for name in names)
        assert error_over_spread(found, exact).max() < 0.025


def test_a_worker_with_other_weights_is_refused(cluster, images, path, tmp_path, monkeypatch):
    save_tiny(tmp_path / "m")
    real = model_run.ModelRun._trial
    monkeypatch.setattr(
        model_run.ModelRun, "_trial", lambda *a: (save_tiny(tmp_path / "m", seed=1), real(*a))[1]
    )
    with pytest.raises(FeatstoreError, match=r"worker's copy .* other weights"):
        featstore.extract(images, path, model=tmp_path / "m", scheduler=cluster.address)
    assert not path.exists()
    with pytest.raises(FeatstoreError, match="device was 'cuda' and is now 'cpu'"):
        check_worker({"device": "cpu"}, {"generator": "grid", "device": "cuda"})


def test_generators_write_the_same_files_though_a_worker_dies(cluster, tmp_path):
    contents = folder_of(tmp_path / "c", [f"{n}.png" for n in range(8)])
    styles = folder_of(tmp_path / "s", ["a.png", "b.png"], seed=50)

    def generate(name, **there):
        out = tmp_path / name
        featstore.generate_spectrum(
            contents, out / "spectrum", lam=[0, 0.5], size=48, lpips=False, batch_size=2, **there
        )
        featstore.generate_grid(contents, styles, out / "grid", **there)
        return contents_of(out)

    expected = generate("alone")
    cluster.kill_one_after("featstore.generators.output.encode")
    assert generate("spread", scheduler=cluster.address) == expected
    assert cluster.killed() == 1


def test_portions_are_whole_chunks_that_follow_the_pace():
    rows = np.flatnonzero(np.random.default_rng(0).random(64_000) < 0.6)
    portions, found = Portions(rows, 64, workers=2), []
    for portion in portions:
        found.append(portion)
        portions.learn(len(portion), len(portion) * Portions.SECONDS / 500)
    np.testing.assert_array_equal(np.concatenate(found), rows)
    chunks = [len(np.unique(portion // 64)) for portion in found]
    assert sum(chunks) == 1000
    assert (chunks[0], chunks[-1]) == (1, 1)
    assert 499 <= len(found[1]) < 564
