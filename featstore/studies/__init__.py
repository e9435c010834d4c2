"""The study's analyses, their figures, and the report. Names are imported on first use."""

from importlib import import_module
from typing import Any

_ANALYSES = "curves errors gallery prefixes tokens losses spectrum controls splits training"
_OWN = "heads confusion predictions transfer cka differences map"
_HOMES = (
    dict.fromkeys(_ANALYSES.split(), "analyses")
    | {f"plot_{name}": "lines" for name in [*_ANALYSES.split(), "recipes"]}
    | dict.fromkeys(["plot_errors", "plot_gallery"], "error_figures")
    | {f"plot_{name}": "own_figures" for name in _OWN.split()}
    | {"layer_map": "own_questions"}
)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(_HOMES)
