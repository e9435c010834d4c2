"""The commands, run as a user types them."""

import inspect
import json
import re
from pathlib import Path

import numpy as np
import pytest
import typer.main

import featstore
from featstore.cli import app

KEYS = {
    "model",
    "token",
    "layer",
    "label",
    "split",
    "dim",
    "probe",
    "recall_at_1",
    "map",
    "n_queries",
}


def test_the_main_job(run, images, tiny):
    [summary] = json.loads(run(f"extract images s.zarr --model {tiny} --layer 1 --layer 3 --json"))
    assert (summary["model"], summary["extracted"]) == ("tiny", 12)
    records = json.loads(run("evaluate s.zarr --label category -k 3 --json"))
    assert [record["layer"] for record in records] == [1, 3]
    assert KEYS | {"chance", "recall_at_3", "map_at_3", "map_at_r"} <= records[0].keys()
    assert (records[0]["dim"], records[0]["probe"]) == (None, None)
    first = json.loads(run("evaluate s.zarr --label category -k 3 --no-full-map --json"))
    assert first[0]["map_at_3"] == pytest.approx(records[0]["map_at_3"])
    assert "12 done" in run("info s.zarr")
    assert json.loads(run("info s.zarr --json"))["models"]["tiny"]["layers"] == [1, 3]
    assert "sound" in run("verify s.zarr")
    Path("s.zarr/tiny/cls/c/0/0/0").unlink()
    assert re.search(r"missing.*c0/000.png.*1 damaged file", run("verify s.zarr", fails=True), re.S)


def test_probe_prints_chance_and_marks_a_probe_below_raw(run, grid):
    line = "probe s.zarr --label content --layer 1 --dim 1 --steps 2"
    raw, probed = json.loads(run(f"{line} --json"))
    assert probed.keys() >= KEYS
    assert (raw["dim"], probed["dim"], probed["recipe"]["alpha"]) == (None, 1, 0.75)
    assert type(probed["dim"]) is int
    *_, header, raw_line, probed_line = run(line).splitlines()
    assert "chance" in header
    assert raw_line.endswith("raw") and "below" not in raw_line
    assert probed_line.endswith(f"{probed['probe']}  below raw, not converged")
    table = run(f"evaluate s.zarr --probe {probed['probe']} --label style --by lam")
    assert [row.split()[2] for row in table.splitlines()[1:]] == ["lam", "0.0", "0.5"]


def test_import_and_export(run, tmp_path):
    np.save("x.npy", np.eye(4, 64))
    Path("t.csv").write_text("Style;λ\na;0,5\na;1\n\x1b[2Jb;0\n\x1b[2Jb;1\n")
    shown = run("import x.npy s.zarr --labels t.csv --model mine")
    assert "Model mine" in shown
    assert "\x1b" not in shown
    run("export s.zarr s.h5")
    assert featstore.open("s.h5").labels["lam"].tolist() == [0.5, 1, 0, 1]


def test_generate(run, images, tiny):
    assert "16 pairs" in run(f"generate grid images/c0 images/c1 g --store g.zarr --model {tiny}")
    assert len(featstore.open("g.zarr")) == 16
    assert not list(Path("g").rglob("*_stylized_by_*"))
    assert "8 pictures" in run("generate spectrum images/c0 p --lam 0.5 --size 64 --no-lpips")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("info images", "not a featstore store"),
        ("evaluate absent.zarr --label x", "no store at"),
        ("extract absent s.zarr", "does not exist"),
        ("extract images images/c0/000.png/s.zarr", "Error"),
        ("demo images", "in use"),
    ],
)
def test_a_mistake_is_one_line(run, images, tiny, line, message):
    error = run(f"{line} --model {tiny}" if line.startswith("extract") else line, fails=True)
    assert message in error
    assert "\n" not in error


def test_every_option_reaches_its_function_and_the_manual():
    manual = "".join(page.read_text() for page in (Path(__file__).parents[1] / "docs").glob("*.md"))
    commands = dict(typer.main.get_command(app).commands)
    commands |= {f"generate_{k}": v for k, v in commands.pop("generate").commands.items()}
    commands["import_features"] = commands.pop("import")
    for name in commands.keys() - {"info"}:
        accepted = set(inspect.signature(getattr(featstore, name)).parameters) | {"json"}
        accepted |= {"loss", "epochs", "steps", "lr"} if name == "probe" else set()
        for option in commands[name].params:
            assert option.name in accepted
            flags = [f for f in [*option.opts, *option.secondary_opts] if f.startswith("-")]
            assert not flags or any(flag in manual for flag in flags), flags
