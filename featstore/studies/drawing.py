"""What every figure shares: colours, sizes, and labels that stay text."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from featstore.runtime.tables import printable

COLOURS = ["#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#000000"]
"""Okabe and Ito's, which colour-blind readers can tell apart. Vary `MARKERS` along with them."""
MARKERS = ["o", "s", "^", "D", "v", "P", "X", "*"]
HEAT = "cividis"


@dataclass(frozen=True, eq=False)
class Exhibit:
    """One figure of the report, with the numbers behind it."""

    section: str
    name: str
    """The stem of its files. The report makes it safe and unique."""
    caption: str
    figure: Figure
    table: pd.DataFrame


def panels(
    rows: int, columns: int, size: tuple[float, float] = (3.3, 2.6), **sharing: bool | str
) -> tuple[Figure, np.ndarray]:
    """A figure outside pyplot, and its axes as (rows, columns). `size` is each one's, in inches."""
    figure = Figure((max(size[0] * columns, 5.5), size[1] * rows + 0.9), layout="constrained")
    axes = figure.subplots(rows, columns, squeeze=False, **sharing)  # type: ignore[arg-type]
    for panel in axes.flat:
        panel.spines[["top", "right"]].set_visible(False)
        panel.tick_params(labelsize=9)
    return figure, axes


def plain(label: object, most: int = 40) -> str:
    """A user's label as matplotlib should show it: no formula, one line, shortened if long."""
    text = printable(str(label)).replace("\n", " ")
    if len(text) > most:
        text = f"{text[: most // 2]}…{text[-(most - most // 2 - 1) :]}"
    return text.replace("$", r"\$")
