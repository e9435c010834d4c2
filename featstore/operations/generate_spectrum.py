"""Generating the abstraction spectrum."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from PIL import Image

from featstore.generators import spectrum
from featstore.generators.output import (
    SHEET,
    Output,
    Picture,
    check_worker,
    claim,
    is_finished,
    read_pixels,
)
from featstore.generators.pools import (
    Members,
    Pool,
    Selection,
    label_columns,
    open_images,
    open_pool,
    stage_pool,
)
from featstore.generators.sdxl import BASE, CONTROLNET, Diffusion, Sdxl, locate
from featstore.generators.sheets import contact_sheet, spread
from featstore.labels.text import TEXT
from featstore.runtime.cluster import Worker, Workers
from featstore.runtime.errors import FeatstoreError, counted, some, unknown
from featstore.runtime.files import PathLike
from featstore.runtime.progress import notice

_SIZES = {"sdxl": 1024, "blend": 512}


def generate_spectrum(
    photos: PathLike,
    out: PathLike,
    *,
    renderer: str | None = None,
    lam: float | Sequence[float] | None = None,
    drawings: PathLike | None = None,
    per_category: int | None = None,
    password: str | None = None,
    size: int | None = None,
    canny_sigma: float = 2.0,
    weights: PathLike | None = None,
    controlnet: PathLike | None = None,
    prompt: str = Diffusion.prompt,
    negative_prompt: str = Diffusion.negative_prompt,
    strength: float = Diffusion.strength,
    steps: int = Diffusion.steps,
    guidance: float = Diffusion.guidance,
    control_at_drawing: float = Diffusion.control_at_drawing,
    control_at_photo: float = Diffusion.control_at_photo,
    batch_size: int = 4,
    lpips: bool = True,
    precision: str = "auto",
    device: str | None = None,
    scheduler: str | None = None,
    seed: int = 42,
) -> pd.DataFrame:
    """Render every photograph at every λ into `out`, validate, and return the label table.

    Running it again finishes what is missing; other settings or inputs are refused.

    Args:
        photos: The photographs: a folder, table, archive or Parquet, as `extract` takes.
        out: A new or empty folder, or one that this call made before.
        renderer: `sdxl` or `blend`. By default `blend`, unless `weights` or `controlnet` is given.
        lam: Values of λ, from 0 (drawing) to 1 (photograph). By default 0, 0.1, …, 1.
        drawings: Line drawings, matched to the photographs by file stem. By default, Canny edges.
        per_category: How many photographs to take from each category. By default all.
        password: The password of an encrypted zip. It is not recorded.
        size: Pictures have about `size`² pixels. By default 1024 for `sdxl` and 512 for `blend`.
        canny_sigma: The blur before Canny, in pixels at size 512. More gives fewer lines.
        weights: SDXL in diffusers' layout: a folder or a Hugging Face name.
        controlnet: An SDXL ControlNet, likewise.
        prompt: SDXL's prompt. It is empty by default, so that no label leaks into the pictures.
        negative_prompt: SDXL's negative prompt.
        strength: The share of the noise schedule that SDXL redraws.
        steps: The length of the whole schedule, of which `int(steps × strength)` are run.
        guidance: The classifier-free guidance scale.
        control_at_drawing: The ControlNet's scale at λ = 0.
        control_at_photo: The ControlNet's scale at λ = 1.
        batch_size: How many pictures SDXL renders together.
        lpips: Whether to validate with LPIPS as well as SSIM. Its first use downloads AlexNet.
        precision: For `sdxl`: `auto` (float16 on CUDA, else float32) or `float32`.
        device: Where SDXL and LPIPS run. By default, the best present; SDXL uses every GPU.
        scheduler: The address of a dask.distributed cluster that shares this file system.
        seed: With a picture's name and λ, this gives that picture's own seed.
    """
    lams, selection = spectrum.checked_lams(lam), Selection(per_category)
    diffusion = Diffusion(
        prompt, negative_prompt, strength, steps, guidance, control_at_drawing, control_at_photo
    )
    renderer = _choose_renderer(renderer, diffusion, weights=weights, controlnet=controlnet)
    size = _SIZES[renderer] if size is None else size
    limits = {"size": (size, 32), "batch_size": (batch_size, 1), "canny_sigma": (canny_sigma, 0)}
    for option, (value, least) in limits.items():
        if not least <= value < np.inf:
            raise FeatstoreError(f"{option} must be at least {least}, but it is {value}.")
    own_device = device if scheduler is None else None
    if own_device is not None:
        from featstore.runtime.devices import choose_device

        choose_device(device)  # LPIPS would otherwise find a wrong name only after the rendering
    model = None
    if renderer == "sdxl":
        sources = locate(weights or BASE), locate(controlnet or CONTROLNET)
        model = _Model(diffusion, *sources, precision)
    with (
        Workers(scheduler, device if model else "cpu", writes=[out]) as workers,
        claim(out, inputs=[photos, drawings or photos]) as output,
        open_pool(photos, "content", selection, password) as pool,
    ):
        folder = output.folder
        scenes = _stage_scenes(pool, output, drawings, password, size, canny_sigma)
        settings = workers.call(_settings, model) if model else {}
        recipe = {"generator": "spectrum", "renderer": renderer, "lam": lams, "size": size}
        recipe |= {"drawings": "given" if drawings else f"canny, sigma {canny_sigma:g}"}
        recipe |= {**settings, "seed": seed} if model else {}
        output.begin(
            recipe | {"contents": scenes},
            sources=[pool.container.location],
            **({"weights": model.weights, "controlnet": model.controlnet} if model else {}),
        )
        names, table = list(scenes), _label_table(scenes, lams)
        output.keep_labels(table)
        left = {path for path in table["path"] if not is_finished(folder, path)}
        shares = (
            batch
            for batch in spectrum.batches(folder, names, batch_size)
            if any(path in left for name in batch for path in spectrum.scene_paths(name, lams))
        )
        render = partial(_pictures, folder, recipe, model, seed)
        output.write_pictures(workers, render, shares, len(left))
        workers.close()  # LPIPS needs the device's memory next
        output.keep(SHEET, _contact_sheet(folder, names, lams))
        _validate(output, names, lams, lpips, own_device)
    notice(
        f"{folder}: {counted(len(names), 'scene')} at {counted(len(lams), 'value')} of λ, "
        f"{counted(len(left), 'picture')} written now."
    )
    return table


class _Model(NamedTuple):
    diffusion: Diffusion
    weights: str
    controlnet: str
    precision: str

    def load(self, worker: Worker) -> Sdxl:
        sources = self.weights, self.controlnet
        return worker.load(Sdxl, self.diffusion, *sources, worker.device, self.precision)


def _settings(model: _Model, worker: Worker) -> dict[str, Any]:
    return model.load(worker).settings


def _pictures(
    folder: Path,
    recipe: dict[str, Any],
    model: _Model | None,
    seed: int,
    batch: list[str],
    worker: Worker,
) -> Iterator[Picture]:
    sdxl = model.load(worker) if model else None
    check_worker(sdxl.settings if sdxl else {}, recipe)
    return spectrum.pictures(folder, batch, recipe["lam"], sdxl, seed)


def _choose_renderer(name: str | None, diffusion: Diffusion, **models: PathLike | None) -> str:
    given = [option for option, model in models.items() if model is not None]
    name = name or ("sdxl" if given else "blend")
    if name not in _SIZES:
        raise unknown("renderer", name, _SIZES)
    given += [key for key, value in asdict(diffusion).items() if value != getattr(Diffusion, key)]
    if name == "blend" and given:
        flags = some(f"--{option.replace('_', '-')}" for option in given)
        raise FeatstoreError(f"The blend renderer has no use for {flags}. Use --renderer sdxl.")
    hint = " (no weights). The study's is --renderer sdxl, a download of about 10 GB"
    notice(f"Renderer: {name}{hint if name == 'blend' else ''}.")
    return name


def _stage_scenes(
    pool: Pool,
    output: Output,
    drawings: PathLike | None,
    password: str | None,
    size: int,
    canny_sigma: float,
) -> Members:
    sources = dict(zip(pool.table["name"], pool.table["source"], strict=True))
    blank = []
    with ExitStack() as stack:
        if drawings is not None:
            given = open_images(os.path.expanduser(drawings), password)
            stack.enter_context(closing(given.container))
            matches = spectrum.match_drawings(list(sources.values()), given.table["path"].tolist())

        def prepare(name: str, picture: Image.Image) -> dict[str, np.ndarray]:
            photograph = spectrum.fit(picture, size)
            if drawings is None:
                drawing = spectrum.canny_drawing(photograph, canny_sigma)
            else:
                drawing = spectrum.read_drawing(given, matches[sources[name]], photograph)
            if drawing.min() == drawing.max():
                blank.append(name)
            return {spectrum.original_path(name): photograph, spectrum.drawing_path(name): drawing}

        scenes = stage_pool(pool, output, prepare)
    if blank:
        notice(
            f"The line drawing is blank for {some(sorted(blank))}, so λ = 0 shows nothing there. "
            "Give drawings of your own, or a smaller --canny-sigma."
        )
    return scenes


def _label_table(scenes: Members, lams: list[float]) -> pd.DataFrame:
    steps = pd.DataFrame({"lam": [np.nan, *lams]})
    steps["original"] = pd.array(["true"] + ["false"] * len(lams), dtype=TEXT)
    table = label_columns("content", scenes).merge(steps, how="cross")
    paths = [path for name in scenes for path in spectrum.scene_paths(name, lams)]
    table.insert(0, "path", pd.array(paths, dtype=TEXT))
    return table


def _contact_sheet(folder: Path, names: list[str], lams: list[float]) -> bytes:
    names, lams = spread(names, 6), spread(lams, 11)

    def cell(row: int, column: int) -> np.ndarray:
        original, *renders = spectrum.scene_paths(names[row], lams)
        return read_pixels(folder / [*renders, original][column])

    return contact_sheet(names, [*(f"λ = {lam:g}" for lam in lams), "original"], cell)


def _validate(
    output: Output, names: list[str], lams: list[float], lpips: bool, device: str | None
) -> None:
    from featstore.generators import validation

    distance = validation.load_lpips(device) if lpips else None
    scores = validation.measure(output.folder, names, lams, distance)
    output.keep("validation.csv", scores.to_csv(index=False).encode())
    output.keep("validation.png", validation.plot(scores))
    notice(scores.drop(columns="scenes").to_string(index=False, float_format="{:.3f}".format))
    for sentence in validation.reversals(scores):
        notice(sentence)
