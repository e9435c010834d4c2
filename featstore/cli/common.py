"""Arguments and output that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Context, Option

from featstore.runtime.tables import as_json, plain_table

if TYPE_CHECKING:
    import pandas as pd

StorePath = Annotated[Path, Argument(help="A Zarr store, or an HDF5 file.", show_default=False)]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Device = Annotated[str | None, Option(help="cpu, cuda, cuda:1 or mps. Default: the best present.")]
Scheduler = Annotated[
    str | None, Option(help="A dask.distributed scheduler's address, to run on its workers.")
]
Layers = Annotated[list[int] | None, Option(help="Counted from 1; repeatable. Default: all.")]
Precision = Annotated[str, Option(help="auto, or float32 throughout.")]


def given(context: Context) -> dict[str, Any]:
    """A command's arguments, which have the names of its function's, less those left out."""
    return {k: v for k, v in context.params.items() if k != "json" and v not in (None, ())}


def show(
    table: "pd.DataFrame", json: bool, layout: Callable[["pd.DataFrame"], str] = plain_table
) -> None:
    print(as_json(table) if json else layout(table))
