"""The command line: parse, call one library function, print."""

import gc
import sys
from typing import Annotated

import typer

import featstore
from featstore.cli import analysis, comparing, generators, service, stores, studies
from featstore.runtime.tables import printable

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(analysis.demo)
app.command()(stores.extract)
app.command()(analysis.probe)
app.command()(analysis.evaluate)
app.command()(studies.study)
app.command()(studies.report)
app.command()(comparing.compare)
app.command()(service.search)
app.command()(service.index)
app.command()(service.serve)
app.command()(stores.info)
app.command()(stores.verify)
app.command()(stores.export)
app.command("import")(stores.import_features)
app.add_typer(generators.app, name="generate")


def _show_version(wanted: bool) -> None:
    if wanted:
        print(featstore.__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    """Extract every layer of a frozen vision transformer once; probe and score from the store."""


def main() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app(prog_name="featstore")
    except featstore.FeatstoreError as error:
        sys.exit(f"Error: {printable(str(error))}")
    except SystemExit as stop:
        if stop.code == 130:
            print("Interrupted. The same command carries on from here.", file=sys.stderr)
        raise
    finally:
        gc.freeze()  # or exiting spends most of a second collecting torch's objects
