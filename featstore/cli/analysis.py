"""The commands that score stored features."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

import featstore
from featstore.cli.common import Device, Json, Layers, Scheduler, StorePath, given, show
from featstore.runtime.tables import score_table

Models = Annotated[list[str] | None, Option(help="Repeatable. Default: every stored model.")]
Token = Annotated[str | None, Option(help="cls, patch_mean or gram. Default: cls.")]
FinalNorm = Annotated[bool, Option("--final-norm", help="Apply the model's final norm first.")]
Seed = Annotated[int | None, Option(help="Default: 42.")]
Seeds = Annotated[list[int] | None, Option(help="Repeatable. Default: 42.")]
Labels = Annotated[
    list[str] | None, Option(help="Repeatable. Default: content and style, or category.")
]
RecipeName = Annotated[str | None, Option(help="study or tuned. Default: study.")]
Sample = Annotated[int | None, Option(help="Score only so many queries. Default: all.")]


def demo(
    context: Context,
    folder: Annotated[Path, Argument(help="Where to work.")] = Path("featstore-demo"),
    model: Annotated[str, Option(help="Any model of 12 layers or more.")] = "supervised",
    device: Device = None,
    json: Json = False,
) -> None:
    """Run the study in small: make a grid, extract it, and probe it. Needs no data."""
    show(featstore.demo(**given(context)), json, score_table)


def probe(
    context: Context,
    store: StorePath,
    model: Models = None,
    label: Labels = None,
    head: Annotated[
        str | None, Option(help="logistic, knn or ridge: predict the label, not retrieve.")
    ] = None,
    strength: Annotated[
        list[float] | None, Option(help="A head's regularisation, to choose among; repeatable.")
    ] = None,
    layer: Layers = None,
    dim: Annotated[list[int] | None, Option(help="Output width; repeatable. Default: 256.")] = None,
    split: Annotated[
        list[str] | None,
        Option(help="instance, style, instance+style, rows or a label; repeatable."),
    ] = None,
    seed: Seeds = None,
    token: Token = None,
    final_norm: FinalNorm = False,
    sample: Sample = None,
    recipe: RecipeName = None,
    control: Annotated[
        str | None, Option(help="random (a projection) or shuffled (labels), in place of a probe.")
    ] = None,
    loss: Annotated[str | None, Option(help="focal or infonce. Default: focal.")] = None,
    epochs: Annotated[int | None, Option(help="Default: 10, or 500 steps if more.")] = None,
    steps: Annotated[int | None, Option(help="In place of --epochs.")] = None,
    lr: Annotated[float | None, Option(help="Peak learning rate. Default: 0.001.")] = None,
    device: Device = None,
    scheduler: Scheduler = None,
    json: Json = False,
) -> None:
    """Train linear probes, and score each on held-out rows beside the raw features."""
    show(featstore.probe(**given(context)), json, score_table)


def evaluate(
    context: Context,
    store: StorePath,
    label: Annotated[list[str] | None, Option(help="What to retrieve by; repeatable.")] = None,
    model: Models = None,
    layer: Layers = None,
    token: Token = None,
    final_norm: FinalNorm = False,
    split: Annotated[str | None, Option(help="Use only its held-out rows.")] = None,
    seed: Seed = None,
    probe: Annotated[str | None, Option(help="A saved probe's or head's ID, or STORE:ID.")] = None,
    query: Annotated[str | None, Option(help="A filter, such as 'lam == 0'.")] = None,
    gallery: Annotated[str | None, Option(help="A filter for the rows searched.")] = None,
    exclude_same: Annotated[
        list[str] | None, Option(help="Skip rows that share this label with the query.")
    ] = None,
    by: Annotated[str | None, Option(help="Group the queries by this label.")] = None,
    k: Annotated[list[int] | None, Option("-k", "--k", help="Add Recall@k and mAP@k.")] = None,
    full_map: Annotated[
        bool, Option(help="Without full mAP, FAISS finds only the first neighbours.")
    ] = True,
    sample: Sample = None,
    device: Device = None,
    json: Json = False,
) -> None:
    """Recall@k and mAP by cosine similarity, at every layer."""
    show(featstore.evaluate(**given(context)), json, score_table)
