"""Generating the content × style grid, and showing one of its pictures."""

import io
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from PIL import Image

from featstore.generators.grid import SIZE, Grid, Stylizer, input_path, load_stylizer, square
from featstore.generators.names import pair_path
from featstore.generators.output import (
    JPEG_QUALITY,
    SHEET,
    Picture,
    check_worker,
    claim,
    is_finished,
    read_pixels,
    read_record,
)
from featstore.generators.pools import Members, Selection, label_columns, open_pool, stage_pool
from featstore.generators.sheets import contact_sheet, spread
from featstore.generators.virtual import VirtualGrid
from featstore.labels.text import TEXT
from featstore.operations.options import OneOrMore
from featstore.runtime.cluster import Worker, Workers
from featstore.runtime.errors import FeatstoreError, counted, unknown
from featstore.runtime.files import PathLike
from featstore.runtime.progress import notice


def generate_grid(
    contents: PathLike,
    styles: PathLike,
    out: PathLike,
    *,
    stylizer: str | None = None,
    weights: PathLike | None = None,
    per_category: int | None = None,
    content_per_category: int | None = None,
    style_per_category: int | None = None,
    categories: PathLike | Sequence[str] | None = None,
    category_count: int = 100,
    password: str | None = None,
    store: PathLike | None = None,
    model: OneOrMore[str] = None,
    write_images: bool = True,
    precision: str = "auto",
    device: str | None = None,
    scheduler: str | None = None,
    seed: int = 42,
) -> pd.DataFrame:
    """Render every content in every style into `out`, and return its label table.

    Running it again finishes what is missing; other settings or inputs are refused.

    Args:
        contents: The photographs: a folder, table, archive or Parquet, as `extract` takes.
        styles: The paintings, likewise.
        out: A new or empty folder, or one that this call made before.
        stylizer: `ucast` or `pyramid`. By default `ucast` if there are `weights`.
        weights: The folder with UCAST's or classic AdaIN's two checkpoint files.
        per_category: How many images to take from each category of both pools. By default 10
            contents and 100 styles, and all of a pool that has no categories.
        content_per_category: The same, for the contents only.
        style_per_category: The same, for the styles only.
        categories: The content categories to use: names, or a file with one on each line.
        category_count: Without `categories`, the size of the seeded sample of them.
        password: The password of an encrypted zip. It is not recorded.
        store: Extract the grid into this store, and write no pair.
        model: With `store`, what to extract, as for `extract`.
        write_images: If false, write no pair; `extract` then renders each as it reads it.
        precision: For `ucast`: `auto` (float16 on CUDA, else float32) or `float32`.
        device: Where `ucast` runs. By default, the best present: every CUDA GPU, if any.
        scheduler: The address of a dask.distributed cluster that shares this file system.
        seed: The seed of the sample of categories.
    """
    if model and not store:
        raise FeatstoreError("--model says what to extract. Add --store, or leave it out.")
    write_images = write_images and not store
    content_limit = per_category if content_per_category is None else content_per_category
    style_limit = per_category if style_per_category is None else style_per_category
    content_choice = Selection(content_limit, 10, categories, category_count, seed)
    style_choice = Selection(style_limit, 100)
    weights = None if weights is None else str(Path(weights).expanduser().resolve())
    choice = _Choice(stylizer, weights, precision)
    with ExitStack() as stack:
        place, reads = (device, [weights]) if weights else ("cpu", [])
        workers = stack.enter_context(Workers(scheduler, place, reads=reads, writes=[out]))
        settings = workers.call(_settings, choice)
        details = [
            settings[key] for key in ("checkpoint", "precision", "device") if key in settings
        ]
        notice(f"Stylizer: {settings['stylizer']} ({', '.join(details) or 'no weights'}).")
        output = stack.enter_context(claim(out, inputs=[contents, styles]))
        content_pool = stack.enter_context(open_pool(contents, "content", content_choice, password))
        style_pool = stack.enter_context(open_pool(styles, "style", style_choice, password))
        folder = output.folder
        rows = stage_pool(content_pool, output, partial(_prepare, "contents"))
        columns = stage_pool(style_pool, output, partial(_prepare, "styles"))
        if chosen := sorted(content_pool.table["category"].dropna().unique()):
            output.stage("content_categories.txt", "".join(f"{c}\n" for c in chosen).encode())
        recipe = {
            "generator": "grid",
            **settings,
            "size": SIZE,
            "jpeg_quality": JPEG_QUALITY,
            "contents": rows,
            "styles": columns,
        }
        output.begin(
            recipe,
            sources=[content_pool.container.location, style_pool.container.location],
            weights=weights,
            seed=seed,
        )
        painter = _Painter(folder, recipe, choice)
        table = _label_table(rows, columns)
        output.keep_labels(table)
        lacking = Counter(
            c for c in rows for s in columns if not is_finished(folder, pair_path(c, s))
        )
        left = lacking.total()
        if left and not write_images:
            output.note(on_demand=True)
        if left and write_images:
            output.write_pictures(workers, painter.pictures, lacking, left)
        if write_images or not left:
            output.note(on_demand=False)
        if not is_finished(folder, SHEET):
            output.keep(SHEET, workers.call(_contact_sheet, painter))
    fate = f"{left:,} written now" if write_images or not left else "rendered when read"
    notice(
        f"{folder}: {counted(len(rows), 'content')} × {counted(len(columns), 'style')}, "
        f"{counted(len(table), 'picture')}, {fate}."
    )
    if store:
        from featstore.operations.extract import extract

        extract(folder, store, model=model, precision=precision, device=device, scheduler=scheduler)
    return table


def render_pair(
    out: PathLike, content: str, style: str | int, *, device: str | None = None
) -> Image.Image:
    """One picture of the grid in `out`, by its labels: from its file, or else rendered now.

    Any device will do, but only the kind that the grid was set up on gives the exact pixels.
    """
    folder = Path(out).expanduser().resolve()
    record = read_record(folder)
    if record is None or record["settings"]["generator"] != "grid":
        raise FeatstoreError(f"{folder} is not a grid. Give the OUT of `featstore generate grid`.")
    for role, name in (("content", str(content)), ("style", str(style))):
        if name not in record["settings"][f"{role}s"]:
            raise unknown(role, name, record["settings"][f"{role}s"])
    path = pair_path(str(content), str(style))
    if is_finished(folder, path):
        return Image.open(io.BytesIO((folder / path).read_bytes()))
    return Image.open(io.BytesIO(VirtualGrid(folder, record, device).read(path)))


def _prepare(pool: str, name: str, picture: Image.Image) -> dict[str, np.ndarray]:
    return {input_path(pool, name): square(picture)}


class _Choice(NamedTuple):
    stylizer: str | None
    weights: str | None
    precision: str

    def load(self, worker: Worker) -> tuple[Stylizer, dict[str, str]]:
        return worker.load(
            load_stylizer, self.stylizer, self.weights, worker.device, self.precision
        )


def _settings(choice: _Choice, worker: Worker) -> dict[str, str]:
    return choice.load(worker)[1]


class _Painter(NamedTuple):
    """All that a worker needs to render the grid."""

    folder: Path
    recipe: dict[str, Any]
    choice: _Choice

    def grid(self, worker: Worker) -> Grid:
        model, settings = self.choice.load(worker)
        check_worker(settings, self.recipe)
        return worker.load(Grid, self.folder, self.recipe, model)

    def pictures(self, content: str, worker: Worker) -> Iterator[Picture]:
        return self.grid(worker).pictures(content)


def _label_table(contents: Members, styles: Members) -> pd.DataFrame:
    table = label_columns("content", contents).merge(label_columns("style", styles), how="cross")
    paths = (pd.Series([pair_path(c, s) for s in styles], dtype=TEXT) for c in contents)
    table.insert(0, "path", pd.concat(paths, ignore_index=True))
    return table


def _contact_sheet(painter: _Painter, worker: Worker) -> bytes:
    grid, folder = painter.grid(worker), painter.folder
    contents, styles = spread(grid.contents, 6), spread(grid.styles, 6)

    def cell(row: int, column: int) -> np.ndarray | None:
        content, style = contents[row - 1], styles[column - 1]
        if not row:
            return grid.input("styles", style) if column else None
        if not column:
            return grid.input("contents", content)
        if is_finished(folder, path := pair_path(content, style)):
            return read_pixels(folder / path)
        return grid.render(content, style)

    return contact_sheet(["", *contents], ["", *styles], cell)
