"""The command that compares models."""

from typing import Annotated

from typer import Context, Option

import featstore
from featstore.cli.analysis import FinalNorm, Labels, Models, Seed, Token
from featstore.cli.common import Json, Layers, StorePath, given, show
from featstore.runtime.tables import comparison_table


def compare(
    context: Context,
    store: StorePath,
    model: Models = None,
    layer: Layers = None,
    label: Labels = None,
    split: Annotated[str | None, Option(help="Score only its held-out rows.")] = None,
    seed: Seed = None,
    token: Token = None,
    final_norm: FinalNorm = False,
    max_rows: Annotated[
        int | None, Option(help="Sample so many rows for CKA and raw scores. Default: all.")
    ] = None,
    json: Json = False,
) -> None:
    """Linear CKA between layers, and paired differences between models' scores."""
    show(featstore.compare(**given(context)), json, comparison_table)
