"""`extract`: run models over a source's images, doing only what the store lacks."""

import pandas as pd

from featstore.operations.extract_job import Job, Shared
from featstore.operations.listing import list_source
from featstore.operations.options import ExtractOptions, OneOrMore, as_ints, as_list, check_space
from featstore.operations.target import Target
from featstore.runtime.cluster import Workers
from featstore.runtime.errors import FeatstoreError, system_errors
from featstore.runtime.files import PathLike
from featstore.runtime.progress import notice
from featstore.store.reader import Store


@system_errors
def extract(
    source: PathLike,
    store: PathLike,
    *,
    model: OneOrMore[str] = None,
    token: OneOrMore[str] = None,
    layer: OneOrMore[int] = None,
    labels: PathLike | pd.DataFrame | None = None,
    pattern: str | None = None,
    precision: str = "auto",
    size: int | None = None,
    crop: float | None = None,
    dtype: str | None = None,
    compress: bool = False,
    device: str | None = None,
    scheduler: str | None = None,
    reuse: PathLike | None = None,
    prune: bool = False,
    dry_run: bool = False,
) -> pd.DataFrame:
    """Store every layer's CLS token for each image, and return one summary row a model.

    Args:
        source: A folder, a table with a `path` column, an archive, or Parquet with images.
        store: A Zarr store to make or extend; a name that ends in `.h5` gives an HDF5 file.
        model: Presets, timm names, `hf:` names or checkpoints, each optionally as `NAME=MODEL`.
            By default every stored model, or `supervised` for a new store.
        token: `patch_mean` or `gram`, to store beside `cls`.
        layer: Layers, counted from 1. By default all.
        labels: A table of further labels, joined on `path` or on any shared column.
        pattern: Takes labels from paths, as in `"{category}/{content}.jpg"`.
        precision: `auto` uses 16-bit patches where they are fast and accurate; or `float32`.
        size: The input's side in pixels, in place of the checkpoint's.
        crop: The share of the resized image that is kept, in place of the checkpoint's.
        dtype: How a new model's features are stored: `float32` (the default) or `float16`.
        compress: Compress a new model's chunks. Reading then unpacks a layer at a time.
        device: By default the best present: every CUDA GPU, MPS or the CPU.
        scheduler: The address of a dask.distributed cluster that shares this file system.
        reuse: A store from which to copy features of images with the same bytes.
        prune: Remove the rows of this source whose files are gone.
        dry_run: Change nothing; give the rows, disk and time that the run would take.
    """
    options = ExtractOptions(
        as_list(token), as_ints("layer", layer), precision, size, crop, dtype, compress, device
    )
    donor = None if reuse is None else Store(reuse)
    if dry_run:
        notice("Dry run: nothing below is carried out.")
    digests: dict[str, str] = {}
    with (
        Target(store) as target,
        Workers(scheduler, device, reads=[source], writes=[] if dry_run else [store]) as workers,
    ):
        shared = Shared(as_list(model), options, donor, prune, workers)
        if target.is_file and compress:
            raise FeatstoreError("An HDF5 store is not compressed. Use Zarr with --compress.")
        while True:  # again only if another job changed the store between the plan and its commit
            job = Job(target.open(), shared)
            if target.is_in_place and not dry_run:  # refuse a second writer before any slow work
                target.claim(job.models_written)
            with list_source(source, labels, pattern, device, digests) as listing:
                job.plan(listing)
                needed = target.space_for(job.new_bytes(), job.manifest.stored_bytes())
                if dry_run:
                    return job.estimate(target.path, needed)
                if not job.has_work:
                    break
                check_space(target.path, needed)
                target.prepare(job.models_written, job.repairs)
                if job.commit(target.root):
                    job.fill(target.root)
                    break
        target.finish()
    return job.summary(Store(target.path))
