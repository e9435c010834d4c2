"""`report`: one self-contained page, with each figure as PNG and PDF and its numbers as CSV."""

import base64
import io
import json
import re
import warnings
from importlib.resources import files
from itertools import chain, count
from pathlib import Path
from typing import Any

import jinja2
import matplotlib.style
import pandas as pd

from featstore.operations.embed import load_probe
from featstore.runtime.errors import FeatstoreError, system_errors
from featstore.runtime.files import PathLike, write_whole
from featstore.runtime.progress import progress
from featstore.runtime.version import __version__
from featstore.store.reader import Store, open_store
from featstore.studies import own_questions, tables
from featstore.studies.drawing import Exhibit
from featstore.studies.exhibits import SECTIONS, study_exhibits
from featstore.studies.plan import Planner, Scope
from featstore.studies.study import ANALYSES

_MARKER = ".featstore-report"
_LOOK = {"pdf.fonttype": 42, "savefig.dpi": 130}  # journals refuse Type 3 fonts


@system_errors
def report(store: PathLike | Store, out: PathLike) -> Path:
    """Draw a store's saved results into the folder `out`, and return the page's path.

    Nothing is trained. `out` must be new, empty or an earlier report, whose files are replaced.
    """
    store, folder = open_store(store), Path(out).expanduser().resolve()
    earlier = _earlier_files(folder, store)
    results, written = store.results(), dict[str, bytes]()
    scores, sections = tables.tidy(results), {title: list[Any]() for title in SECTIONS.values()}
    unmarked = scores["probe"][scores["unconverged"].isna()].dropna().unique()
    marks = {name: load_probe(store, name).unconverged for name in unmarked}
    scores["unconverged"] = scores["probe"].map(marks).combine_first(scores["unconverged"])
    with matplotlib.style.context(["default", _LOOK]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")  # the CSV has the label whole
        exhibits = list(chain(study_exhibits(store, scores), own_questions.exhibits(store)))
        with progress("Drawing", len(exhibits), "figures") as advance:
            for exhibit in exhibits:
                sections.setdefault(exhibit.section, []).append(_render(exhibit, written))
                advance(1)
    written["scores.csv"] = as_csv(results)
    template = files(__package__).joinpath("report.html").read_text("utf-8")
    page = jinja2.Environment(autoescape=True).from_string(template)
    flagged = scores[scores["unconverged"].eq(True) & scores["control"].isna()]
    written["index.html"] = page.render(
        name=store.path.name,
        version=__version__,
        n_rows=len(store),
        models=_models(store),
        sections={title: figures for title, figures in sections.items() if figures},
        missing=_missing(store, [name for name in ANALYSES if not sections[SECTIONS[name]]]),
        unconverged=_unconverged(flagged),
        n_stale=store.saved.counts()["stale"],
    ).encode()
    if clashes := [name for name in written.keys() - earlier if (folder / name).exists()]:
        raise FeatstoreError(f"{folder / clashes[0]} is not the report's own. Move it away.")
    folder.mkdir(parents=True, exist_ok=True)
    write_whole(folder / _MARKER, json.dumps(sorted({*earlier, *written})).encode())
    for name, data in written.items():
        write_whole(folder / name, data)
    for path in list(folder.iterdir()):
        if path.name in earlier - written.keys():
            path.unlink()
    write_whole(folder / _MARKER, json.dumps(sorted(written)).encode())
    return folder / "index.html"


def as_csv(table: pd.DataFrame) -> bytes:
    """With a quote before any text that a spreadsheet would run, and dictionaries as JSON."""

    def cell(value: Any) -> Any:
        value = json.dumps(value) if isinstance(value, dict) else value
        formula = isinstance(value, str) and re.match(r"\s*[=+\-@]|[\t\r]", value)
        return f"'{value}" if formula else value

    text = {name: values.map(cell) for name, values in table.items() if values.dtype.kind == "O"}
    table = table.copy()
    table[list(text)] = pd.DataFrame(text)
    return table.rename(columns=cell).to_csv(index=False).encode()


def _earlier_files(folder: Path, store: Store) -> set[str]:
    if folder.is_relative_to(store.path):
        raise FeatstoreError(f"{folder} is inside the store. Name a folder outside it.")
    if (folder / _MARKER).is_file():
        return set(json.loads((folder / _MARKER).read_text()))
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise FeatstoreError(f"{folder} is in use and is not a report. Name a new or empty folder.")
    return set()


def _render(exhibit: Exhibit, written: dict[str, bytes]) -> dict[str, Any]:
    """Add an exhibit's three files to `written`, and give what the page shows of it."""
    base = re.sub(r"[^a-z0-9_]+", "-", exhibit.name.lower())[:100].strip("-")
    stems = chain([base], (f"{base}-{number}" for number in count(2)))
    stem = next(stem for stem in stems if f"{stem}.png" not in written)
    for kind in ("png", "pdf"):
        exhibit.figure.savefig(file := io.BytesIO(), format=kind)
        exhibit.figure.set_layout_engine("none")  # the second file keeps the first one's layout
        written[f"{stem}.{kind}"] = file.getvalue()
    written[f"{stem}.csv"] = as_csv(exhibit.table)
    picture, width = base64.b64encode(written[f"{stem}.png"]), exhibit.figure.get_figwidth()
    shown = {"stem": stem, "caption": exhibit.caption, "width": round(96 * width)}
    exhibit.figure.clear()
    return shown | {"picture": picture.decode()}


def _models(store: Store) -> list[dict[str, Any]]:
    return [
        {"name": name, "rows": int(store.done(name).sum()), "layers": len(model.layers)}
        | {"tokens": ", ".join(model.tokens), "info": model.info}
        for name, model in store.manifest.models.items()
    ]


def _missing(store: Store, analyses: list[str]) -> dict[str, str]:
    """Why each of these analyses has no figure."""
    try:
        planner = Planner(store, Scope(), None, final=False)
    except FeatstoreError as error:
        return {SECTIONS[name]: str(error) for name in analyses}
    parts = {name: planner.part(name) for name in analyses}
    return {
        SECTIONS[name]: f"Not yet run{', or no neighbour was wrong' * (name == 'gallery')}: "
        f"featstore study STORE --only {name}"
        if part.jobs
        else " ".join(part.left_out)
        for name, part in parts.items()
    }


def _unconverged(flagged: pd.DataFrame) -> list[dict[str, Any]]:
    key = ["model", "token", "label", "split", "loss", "training"]
    return [
        dict(zip(key, values, strict=True))
        | {name: ", ".join(map(str, sorted(rows[name].unique()))) for name in ("layer", "dim")}
        | {"count": rows["probe"].nunique()}
        for values, rows in flagged.groupby(key)
    ]
