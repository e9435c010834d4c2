"""The commands that run the study, and draw it."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Option

import featstore
from featstore.cli.analysis import FinalNorm, Labels, Models, RecipeName, Sample, Seeds
from featstore.cli.common import Device, Json, Layers, Scheduler, StorePath, given, show
from featstore.runtime.tables import plain_table, printable

if TYPE_CHECKING:
    import pandas as pd

_ANALYSES = "curves, errors, gallery, prefixes, tokens, losses, spectrum, controls or splits"


def study(
    context: Context,
    store: StorePath,
    only: Annotated[list[str] | None, Option(help=f"{_ANALYSES}; repeatable.")] = None,
    model: Models = None,
    label: Labels = None,
    layer: Layers = None,
    dim: Annotated[
        list[int] | None, Option(help="Probe width; repeatable. Default: 32, 64, 128 and 256.")
    ] = None,
    seed: Seeds = None,
    recipe: RecipeName = None,
    steps: Annotated[int | None, Option(help="Default: 10 epochs, or 500 if more.")] = None,
    final_norm: FinalNorm = False,
    k: Annotated[int, Option("-k", "--k", help="Neighbours for the error analyses.")] = 10,
    sample: Sample = None,
    device: Device = None,
    scheduler: Scheduler = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Only say what it would cost.")] = False,
    json: Json = False,
) -> None:
    """Run every analysis that the store allows. A rerun computes only what is missing."""
    show(featstore.study(**given(context)), json, _summary)


def _summary(table: "pd.DataFrame") -> str:
    shown = table.drop(columns="left_out")
    if "minutes" in shown:
        shown.loc[len(shown)] = ["total", "", *shown.iloc[:, 2:].sum()]
        for name, digits in (("probes", 0), ("rankings", 0), ("megabytes", 0), ("minutes", 1)):
            shown[name] = [f"{value:{len(name)},.{digits}f}" for value in shown[name]]
        last = "Minutes are a rough estimate, for one process on this machine."
    else:
        last = "Draw the results with: featstore report STORE OUT"
    reasons = [
        printable(f"Left out of {name}: {reason}")
        for name, reasons in zip(table["analysis"], table["left_out"], strict=True)
        for reason in reasons
    ]
    return "\n".join([plain_table(shown), "", *reasons, last])


def report(
    context: Context,
    store: StorePath,
    out: Annotated[Path, Argument(help="A new folder, or an earlier report.", show_default=False)],
) -> None:
    """Draw a store's saved results as one HTML page, with PNG, PDF and CSV files."""
    print(printable(str(featstore.report(**given(context)))))
