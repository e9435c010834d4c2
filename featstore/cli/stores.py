"""The commands that make, inspect and convert stores."""

from json import dumps
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

import featstore
from featstore.cli.common import Device, Json, Layers, Precision, Scheduler, StorePath, given, show
from featstore.runtime.errors import counted
from featstore.runtime.tables import printable

Labels = Annotated[Path | None, Option(help="A table of labels: CSV, TSV or Parquet.")]


def extract(
    context: Context,
    source: Annotated[Path, Argument(help="A folder, a table with a path column, or an archive.")],
    store: StorePath,
    model: Annotated[
        list[str] | None,
        Option(
            help="supervised, clip, beit3, dinov3, mae, a timm name, hf:NAME, a folder or "
            "ARCHITECTURE@FILE, optionally after NAME=; repeatable. Default: those stored, "
            "or supervised."
        ),
    ] = None,
    token: Annotated[list[str] | None, Option(help="patch_mean or gram, beside cls.")] = None,
    layer: Layers = None,
    labels: Labels = None,
    pattern: Annotated[str | None, Option(help="Labels from paths: {style}/{content}.jpg")] = None,
    precision: Precision = "auto",
    size: Annotated[int | None, Option(help="Input side in pixels. Default: as published.")] = None,
    crop: Annotated[float | None, Option(help="Share kept. Default: as published.")] = None,
    dtype: Annotated[str | None, Option(help="Store a new model as float32 or float16.")] = None,
    compress: Annotated[bool, Option("--compress", help="Compress a new model.")] = False,
    device: Device = None,
    scheduler: Scheduler = None,
    reuse: Annotated[Path | None, Option(help="Copy what this other store already has.")] = None,
    prune: Annotated[bool, Option("--prune", help="Remove rows whose files are gone.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Only give rows, disk and time.")] = False,
    json: Json = False,
) -> None:
    """Run models over images, and store every layer. Does only what is missing."""
    summary = featstore.extract(**given(context))
    if not json:
        summary = summary.assign(seconds=summary["seconds"].round().astype(int))
    show(summary, json)


def info(store: StorePath, json: Json = False) -> None:
    """Show a store's rows, labels, models and saved results."""
    opened = featstore.open(store)
    print(dumps(opened.info(), indent=2) if json else printable(repr(opened)))


def verify(store: StorePath, json: Json = False) -> None:
    """Check every file against its checksum, and name the rows of any that is damaged."""
    damaged = featstore.verify(store)
    if json or len(damaged):
        show(damaged, json)
    else:
        print(f"{store} is sound.")
    if len(damaged):
        raise featstore.FeatstoreError(
            f"{store} has {counted(len(damaged), 'damaged file')}. Run `featstore extract` again "
            "to repair features and labels, or `featstore probe` for probes and scores."
        )


def export(
    context: Context,
    store: StorePath,
    file: Annotated[Path, Argument(help="A new .h5, .zarr, .npy or .parquet.")],
    model: Annotated[str | None, Option(help="For .npy and .parquet, of several.")] = None,
    layer: Layers = None,
    token: Annotated[str | None, Option(help="For .npy and .parquet. Default: cls.")] = None,
    where: Annotated[str | None, Option(help="For .npy and .parquet: a filter on rows.")] = None,
    compress: Annotated[bool, Option("--compress", help="Make an archival Zarr.")] = False,
) -> None:
    """Copy a store to HDF5 or Zarr, or write its features as .npy or Parquet."""
    print(featstore.export(**given(context)))


def import_features(
    context: Context,
    file: Annotated[Path, Argument(help="An .npy of (layer,) image, feature; or a store.")],
    store: StorePath,
    labels: Labels = None,
    model: Annotated[str | None, Option(help="The name to use. Default: imported.")] = None,
    layer: Annotated[list[int] | None, Option(help="Each layer's number, in order.")] = None,
) -> None:
    """Store features computed elsewhere, or convert a store between HDF5 and Zarr."""
    print(printable(repr(featstore.import_features(**given(context)))))
