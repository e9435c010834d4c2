import io
import re

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from tiny import put

import featstore
from featstore import FeatstoreError, studies
from featstore.studies import tables
from featstore.studies.exhibits import study_exhibits
from featstore.studies.report import as_csv

QUICK = {"dim": 4, "steps": 2}
MARKUP = "<script>alert(1)</script>"


def drawn(figure):
    """Each line's y values, by its style."""
    lines = [line for axes in figure.axes for line in axes.lines]
    return {
        s: [list(e.get_ydata()) for e in lines if e.get_linestyle() == s] for s in ("-", "--", ":")
    }


def names(store):
    return [exhibit.name for exhibit in study_exhibits(store, tables.tidy(store.results()))]


def test_a_report_is_one_page_whose_labels_stay_text(tmp_path, tiny, run):
    content, style = np.divmod(np.arange(40), 4)
    labels = pd.DataFrame(
        {
            "path": [put(tmp_path / f"{n}.png", n).name for n in range(40)],
            "content": [f"=$\\oops{n}$ 猫" for n in content],
            "content_category": [f"{MARKUP}{n // 5}" for n in content],
            "style": [f"_{n}" for n in style],
        }
    )
    labels.to_csv(tmp_path / "labels.csv", index=False)
    path = tmp_path / "<b>&.zarr"
    featstore.extract(tmp_path / "labels.csv", path, model=tiny, layer=3)
    featstore.study(path, only="gallery", label="content", **QUICK)
    (tmp_path / "0.png").unlink()
    page = run(f"report '{path}' out").strip()
    html, out = (tmp_path / page).read_text(), tmp_path / "out"
    assert "&lt;b&gt;&amp;.zarr" in html
    assert "<script" not in html
    assert all(source.startswith("data:") for source in re.findall(r'src="([^"]*)', html))
    assert "The store has no lam label" in html
    assert "--only curves" in html
    links = re.findall(r'href="([^"#]+)', html)
    assert sorted(links) == sorted(p.name for p in out.glob("[!.]*") if p.name != "index.html")
    assert (out / "gallery-tiny-content.pdf").read_bytes().startswith(b"%PDF")
    assert (
        np.asarray(Image.open(out / "gallery-tiny-content.png").convert("HSV"))[..., 1].mean() > 9
    )
    assert pd.read_csv(out / "gallery-tiny-content.csv")["query_content"].str.match("'=").all()


def test_a_rerun_replaces_its_own_files_and_no_others(grid, tmp_path, monkeypatch):
    monkeypatch.setattr("featstore.studies.own_questions.exhibits", lambda store: [])
    out = tmp_path / "out"
    featstore.evaluate(grid, "style", full_map=False)
    featstore.report(grid, out)
    assert len(pd.read_csv(out / "curves-recall_at_1.csv")) == 2
    (out / "notes.png").write_text("mine")
    for file in grid.saved.folder().glob("score-*"):
        file.unlink()
    featstore.report(grid, out)
    assert {path.name for path in out.glob("[!.]*")} == {"index.html", "scores.csv", "notes.png"}
    for wrong, message in ((tmp_path, "not a report"), (grid.path / "out", "inside the store")):
        with pytest.raises(FeatstoreError, match=message):
            featstore.report(grid, wrong)


def test_lines_show_the_scores_and_average_the_seeds(grid):
    table = studies.curves(grid, label="style", seed=[1, 2], **QUICK).query("split == 'style'")
    lines, raw = drawn(studies.plot_curves(table, "map")), table["probe"].isna()
    for style, rows, column in (("-", ~raw, "map"), ("--", raw, "map"), (":", raw, "chance_map")):
        np.testing.assert_allclose(lines[style], [table[rows].groupby("layer")[column].mean()])


def test_lines_are_compared_on_the_seeds_that_they_share(grid):
    table = studies.curves(grid, label="style", seed=[1, 2], **QUICK).query("split == 'style'")
    raw, first = table["probe"].isna(), table["seed"] == 1
    for kept in (raw | first, raw == first):  # the second shares none
        lines = drawn(studies.plot_curves(table[kept], "map"))
        np.testing.assert_allclose(lines["--"], [table["map"][raw & first]])
        np.testing.assert_allclose(lines["-"], [table["map"][~raw & kept]])


def test_other_recipes_filters_and_controls_never_join_a_line(grid):
    usual = featstore.probe(grid, label="style", **QUICK)
    featstore.probe(grid, label="style", lr=0.1, **QUICK)
    featstore.probe(grid, label="style", loss="infonce", **QUICK)
    featstore.probe(grid, label="style", control="shuffled", **QUICK)
    featstore.probe(grid, label="style", sample=5, **QUICK)
    featstore.evaluate(grid, probe=usual["probe"][1], query="lam == 0")
    featstore.evaluate(grid, "style", split="style", k=5, full_map=False)
    featstore.evaluate(grid, "style", split="style", exclude_same="content")
    scores = tables.tidy(grid.results())
    found = [each for each in study_exhibits(grid, scores) if each.name == "curves-map"]
    assert ["lr 0.1" in each.caption for each in found] == [False, True]
    assert sorted(found[0].table["map"]) == sorted(usual["map"])
    with pytest.raises(FeatstoreError, match="several scores for one point"):
        studies.plot_curves(scores)


def test_a_heatmap_holds_the_shares(grid):
    table = studies.errors(grid, label="style", **QUICK).query("split == 'style'")
    [image] = studies.plot_errors(table).axes[0].images
    expected = 100 * table["within_category"].to_numpy().reshape(2, 2).T
    np.testing.assert_allclose(image.get_array(), expected)


def test_every_analysis_that_ran_has_its_figures(grid):
    featstore.study(grid, layer=1, label="style", **QUICK)
    kinds = {name.split("-")[0] for name in names(grid)}
    assert kinds == {
        *("curves", "losses", "controls", "splits", "training", "prefixes", "gallery"),
        *("within_category", "other_photograph", "total_incorrect"),
    }


def test_csv_keeps_numbers_and_disarms_formulas():
    table = pd.DataFrame({"=a": ["=1+1", " @x", "b", None], "n": [-1.5, 2, 3, 4]})
    table["whole"], table["kind"] = pd.array([1, None, 3, 4]), pd.Categorical(["-x"] * 4)
    written = as_csv(table)
    assert written.splitlines()[:2] == [b"'=a,n,whole,kind", b"'=1+1,-1.5,1,'-x"]
    assert pd.read_csv(io.BytesIO(written))["'=a"][:3].tolist() == ["'=1+1", "' @x", "b"]


def figure_data(store, name):
    exhibits = study_exhibits(store, tables.tidy(store.results()))
    return [each for each in exhibits if each.name == name][-1]


def test_a_sampled_score_gives_way_to_the_exact_one(grid):
    featstore.evaluate(grid, "style", sample=5, seed=1)
    exact = featstore.evaluate(grid, "style")
    assert drawn(figure_data(grid, "curves-map").figure)["--"] == [exact["map"].tolist()]


def test_controls_stay_beside_a_tuned_probe_and_a_stray_wider_one(grid):
    tuned = studies.controls(grid, label="style", layer=1, recipe="tuned", **QUICK)
    featstore.probe(grid, label="style", layer=2, dim=16, steps=2, recipe="tuned")
    shown = figure_data(grid, "controls-map")
    assert set(tuned["probe"].dropna()) == set(shown.table["probe"].dropna())
    assert "the 4-D probe" in shown.caption


def test_recipes_are_compared_from_joined_tables(grid):
    both = [studies.curves(grid, label="style", recipe=r, **QUICK) for r in ("study", "tuned")]
    lines = drawn(studies.plot_recipes(pd.concat(both).query("split == 'style'")))
    assert (len(lines["-"]), len(lines["--"])) == (2, 1)


def test_figures_say_when_rows_differ_and_keep_gram_beside_normed_tokens(images, path, tiny):
    options = {"layer": 3, "precision": "float32", "token": ["cls", "gram"]}
    featstore.extract(images, path, model=[f"a={tiny}", f"b={tiny}"], **options)
    featstore.evaluate(path, "category", final_norm=True)
    featstore.evaluate(path, "category", token="gram")
    assert set(figure_data(featstore.open(path), "tokens-map").table["token"]) == {"cls", "gram"}
    put(images / "c0" / "new.png", 99)
    featstore.extract(images, path, model="a")
    featstore.evaluate(path, "category", model="a", final_norm=True)
    shown = figure_data(featstore.open(path), "curves-map")
    assert shown.table.set_index("model")["n_left_out"].to_dict() == {"a": 0, "b": 1}
    assert "not all from the same rows" in shown.caption
