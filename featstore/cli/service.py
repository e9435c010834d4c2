"""The commands that search a store, and serve it."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Option

import featstore
from featstore.cli.analysis import FinalNorm, Models, Token
from featstore.cli.common import Device, Json, Layers, StorePath, given, show
from featstore.runtime.tables import plain_table, printable

if TYPE_CHECKING:
    import pandas as pd

Probe = Annotated[str | None, Option(help="A saved probe's id: use its space.")]


def search(
    context: Context,
    store: StorePath,
    image: Annotated[
        str | None, Argument(help="An image file, or a stored row's path.", show_default=False)
    ] = None,
    row: Annotated[int | None, Option(help="A stored row's number, in place of IMAGE.")] = None,
    vector: Annotated[Path | None, Option(help="An .npy vector, in place of IMAGE.")] = None,
    k: Annotated[int, Option("-k", "--k", help="How many neighbours.")] = 10,
    model: Models = None,
    layer: Layers = None,
    token: Token = None,
    final_norm: FinalNorm = False,
    probe: Probe = None,
    where: Annotated[str | None, Option(help="A filter for the rows searched.")] = None,
    exclude_same: Annotated[
        list[str] | None, Option(help="Skip rows that share this label with the query.")
    ] = None,
    approximate: Annotated[
        bool, Option("--approximate", help="Use the approximate index.")
    ] = False,
    device: Device = None,
    json: Json = False,
) -> None:
    """The rows nearest to an image, a stored row or a vector, by cosine similarity."""
    show(featstore.search(**given(context)), json, _neighbour_tables)


def _neighbour_tables(found: "pd.DataFrame") -> str:
    sections = []
    for (model, layer), table in found.groupby(["model", "layer"], sort=False):
        first = table.iloc[0]
        heading = [f"model {model}", f"token {first['token']}", f"layer {layer}"]
        heading += ["after the final norm"] * bool(first["final_norm"])
        heading += [f"probe {first['probe']}" if first["probe"] else "raw"]
        heading += [
            f"approximate (recall@10 {first['index_recall']:.3f})"
            if first["approximate"]
            else "exact"
        ]
        # Early layers' cosines differ only from the fifth decimal place on.
        table = table.loc[:, "rank":].assign(score=table["score"].map("{:.7f}".format))
        sections.append(f"{printable(', '.join(heading))}\n{plain_table(table)}")
    return "\n\n".join(sections)


def index(
    context: Context,
    store: StorePath,
    model: Models = None,
    layer: Layers = None,
    token: Token = None,
    final_norm: FinalNorm = False,
    probe: Probe = None,
    recall: Annotated[float | None, Option(help="Recall@10 to tune for. Default: 0.98.")] = None,
    json: Json = False,
) -> None:
    """Build an approximate index for `search --approximate`, and measure its recall."""
    show(
        featstore.index(**given(context)),
        json,
        lambda table: plain_table(table.drop(columns="file").dropna(axis=1, how="all")),
    )


def serve(
    context: Context,
    store: StorePath,
    host: Annotated[str, Option(help="Any address but loopback needs a token.")] = "127.0.0.1",
    port: Annotated[int, Option(help="0 takes any free one.")] = 8000,
    token: Annotated[
        str | None, Option(help="A secret that clients must send. Default: $FEATSTORE_TOKEN.")
    ] = None,
    device: Device = None,
) -> None:
    """Serve the explorer page and the HTTP API, until interrupted."""
    featstore.serve(**given(context))
