import os
import shlex
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import settings
from tiny import class_folders, save_tiny

import featstore
from featstore.cli import main

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def private_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("FEATSTORE_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("FEATSTORE_DATA"):
        pytest.skip("FEATSTORE_DATA is not set")
    return Path(os.environ["FEATSTORE_DATA"])


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a three-layer ViT, which is stored as `tiny`."""
    folder = tmp_path_factory.mktemp("models") / "tiny"
    save_tiny(folder)
    return str(folder)


@pytest.fixture
def images(tmp_path):
    return class_folders(tmp_path / "images")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "s.zarr"


@pytest.fixture
def extracted(images, path, tiny):
    featstore.extract(images, path, model=tiny, precision="float32")
    return path


@pytest.fixture
def grid(path):
    """An imported 20 × 15 grid whose features show content plainly and style faintly."""
    random = np.random.default_rng(0)
    content, style = np.divmod(np.arange(300), 15)
    features = np.concatenate(
        [
            3 * random.normal(size=(2, 20, 4))[:, content],
            random.normal(size=(2, 15, 12))[:, style] / 4,
        ],
        axis=2,
    )
    labels = pd.DataFrame(
        {
            "content": [f"c{n}" for n in content],
            "content_category": [f"k{n // 10}" for n in content],
            "style": [f"s{n}" for n in style],
            "style_category": [f"m{n // 5}" for n in style],
            "lam": style % 2 / 2,
        }
    )
    features += random.normal(size=features.shape) / 50
    return featstore.import_features(features, path, labels=labels, model="m")


@pytest.fixture
def no_model(monkeypatch):
    """Call it to make any later attempt at loading a model fail the test."""

    def refuse(spec):
        pytest.fail(f"{spec.text} was loaded")

    return lambda: monkeypatch.setattr("featstore.extraction.extractor.load_backbone", refuse)


@pytest.fixture
def snapshot():
    """Every file under a folder with its bytes, but for locks."""
    return lambda root: {
        file: file.read_bytes()
        for file in root.rglob("*")
        if file.is_file() and file.suffix != ".lock"
    }


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """Run a command line; gives its standard output, or its message if it must fail."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("gc.freeze", lambda: None)

    def command(line, fails=False):
        monkeypatch.setattr(sys, "argv", ["featstore", *shlex.split(line)])
        with pytest.raises(SystemExit) as stop:
            main()
        assert bool(stop.value.code) == fails, stop.value.code
        output = capsys.readouterr().out
        return f"{output}{stop.value.code}" if fails else output

    return command
