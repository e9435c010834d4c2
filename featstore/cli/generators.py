"""`featstore generate`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option, Typer

import featstore
from featstore.cli.common import Device, Precision, Scheduler, given
from featstore.runtime.errors import counted

app = Typer(no_args_is_help=True, help="Make the study's benchmarks, ready for extract.")

Out = Annotated[Path, Argument(help="A new folder, or one that this command made.")]
Password = Annotated[
    str | None, Option(envvar="FEATSTORE_PASSWORD", help="The password of an encrypted zip.")
]
Seed = Annotated[int | None, Option(help="Default: 42.")]


@app.command()
def grid(
    context: Context,
    contents: Annotated[Path, Argument(help="The photographs, in any form that extract takes.")],
    styles: Annotated[Path, Argument(help="The paintings, likewise.")],
    out: Out,
    stylizer: Annotated[str | None, Option(help="pyramid, or with --weights ucast.")] = None,
    weights: Annotated[Path | None, Option(help="A folder of UCAST or AdaIN checkpoints.")] = None,
    per_category: Annotated[
        int | None, Option(help="Images from each category. Default: 10 contents, 100 styles.")
    ] = None,
    content_per_category: Annotated[int | None, Option(help="The same, for contents.")] = None,
    style_per_category: Annotated[int | None, Option(help="The same, for styles.")] = None,
    categories: Annotated[Path | None, Option(help="A list of content categories.")] = None,
    category_count: Annotated[int | None, Option(help="Or how many. Default: 100.")] = None,
    password: Password = None,
    store: Annotated[Path | None, Option(help="Extract into this, and write no pictures.")] = None,
    model: Annotated[list[str] | None, Option(help="With --store, as for extract.")] = None,
    write_images: Annotated[bool, Option(help="Or let extract render each picture.")] = True,
    precision: Precision = "auto",
    device: Device = None,
    scheduler: Scheduler = None,
    seed: Seed = None,
) -> None:
    """Render every content in every style."""
    table = featstore.generate_grid(**given(context))
    print(f"{counted(len(table), 'pair')} in {out}" + f", extracted into {store}" * bool(store))


@app.command()
def spectrum(
    context: Context,
    photos: Annotated[Path, Argument(help="The photographs, in any form that extract takes.")],
    out: Out,
    renderer: Annotated[str | None, Option(help="blend, or with --weights sdxl.")] = None,
    lam: Annotated[list[float] | None, Option(help="Repeatable. Default: 0, 0.1, …, 1.")] = None,
    drawings: Annotated[Path | None, Option(help="Matched by file stem. Default: Canny.")] = None,
    per_category: Annotated[int | None, Option(help="Photographs from each category.")] = None,
    password: Password = None,
    size: Annotated[int | None, Option(help="Default: 1024 for sdxl, 512 for blend.")] = None,
    canny_sigma: Annotated[float | None, Option(help="More gives fewer lines. Default: 2.")] = None,
    weights: Annotated[str | None, Option(help="SDXL: a folder or a Hugging Face name.")] = None,
    controlnet: Annotated[str | None, Option(help="An SDXL ControlNet, likewise.")] = None,
    prompt: Annotated[str | None, Option(help="Default: none.")] = None,
    negative_prompt: Annotated[str | None, Option(help="Default: none.")] = None,
    strength: Annotated[float | None, Option(help="Share redrawn. Default: 0.35.")] = None,
    steps: Annotated[int | None, Option(help="Of the whole schedule. Default: 30.")] = None,
    guidance: Annotated[float | None, Option(help="Default: 5.")] = None,
    control_at_drawing: Annotated[float | None, Option(help="At λ = 0. Default: 1.")] = None,
    control_at_photo: Annotated[float | None, Option(help="At λ = 1. Default: 0.3.")] = None,
    batch_size: Annotated[int | None, Option(help="For sdxl. Default: 4.")] = None,
    lpips: Annotated[bool, Option(help="Validate with LPIPS as well as SSIM.")] = True,
    precision: Precision = "auto",
    device: Device = None,
    scheduler: Scheduler = None,
    seed: Seed = None,
) -> None:
    """Render every photograph along λ, from line drawing (0) to photograph (1)."""
    table = featstore.generate_spectrum(**given(context))
    print(f"{counted(len(table), 'picture')} in {out}")
