"""Training runs that share a CPU."""

import shutil
import threading
from contextlib import nullcontext

import numpy as np
import pytest
import torch

import featstore
from featstore import FeatstoreError
from featstore.operations import side_by_side, sweep
from featstore.probes import training


@pytest.fixture(autouse=True)
def three_threads():
    earlier = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    assert torch.get_num_threads() == 3
    torch.set_num_threads(earlier)


@pytest.mark.parametrize("most_bytes", [1, 2**31])
def test_each_probe_is_what_it_would_be_alone(grid, tmp_path, monkeypatch, most_bytes):
    monkeypatch.setattr(side_by_side, "_MOST_BYTES", most_bytes)
    copy, options = shutil.copytree(grid.path, tmp_path / "copy.zarr"), {"dim": [4, 8], "steps": 12}
    together = featstore.probe(grid, **options).dropna(subset="probe")
    assert len(together) == 8
    monkeypatch.setattr(sweep, "train_side_by_side", lambda *arguments: set())
    featstore.probe(copy, **options)
    for name in together["probe"]:
        ours, theirs = (featstore.load_probe(store, name) for store in (grid, copy))
        np.testing.assert_allclose(ours.weight, theirs.weight, atol=1e-6)


def test_runs_share_the_cores_and_count_each_step_once(grid, monkeypatch):
    real, meeting, shares, steps = training.train, threading.Barrier(3, timeout=60), [], []

    def train(*arguments):
        shares.append(torch.get_num_threads())
        if shares[-1] == 1:
            meeting.wait()
        return real(*arguments)

    monkeypatch.setattr(training, "train", train)
    monkeypatch.setattr(sweep, "progress", lambda *arguments: nullcontext(steps.append))
    featstore.probe(grid, dim=4, steps=5)
    assert (shares, sum(steps)) == ([1, 1, 1, 3], 4 * 5)


def test_a_failure_stops_the_other_runs(grid, monkeypatch):
    real, failing = training.train, threading.Lock()

    def train(*arguments):
        if failing.acquire(blocking=False):
            raise FeatstoreError("Out of luck.")
        return real(*arguments)

    monkeypatch.setattr(training, "train", train)
    with pytest.raises(FeatstoreError, match="Out of luck"):
        featstore.probe(grid, dim=4, steps=10**6)  # the others would take many minutes
    assert not [name for name in grid.saved.names() if name.endswith(".safetensors")]
