"""A feature store for studying what vision transformers represent.

Names are imported on first use, so `import featstore` loads neither torch nor pandas.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from featstore.runtime.errors import FeatstoreError as FeatstoreError
from featstore.runtime.version import __version__ as __version__

if TYPE_CHECKING:
    from featstore.operations.compare import compare as compare
    from featstore.operations.demo import demo as demo
    from featstore.operations.embed import embed as embed
    from featstore.operations.embed import load_head as load_head
    from featstore.operations.embed import load_probe as load_probe
    from featstore.operations.evaluate import evaluate as evaluate
    from featstore.operations.export import export as export
    from featstore.operations.extract import extract as extract
    from featstore.operations.generate_grid import generate_grid as generate_grid
    from featstore.operations.generate_grid import render_pair as render_pair
    from featstore.operations.generate_spectrum import generate_spectrum as generate_spectrum
    from featstore.operations.import_features import import_features as import_features
    from featstore.operations.index import index as index
    from featstore.operations.probe import probe as probe
    from featstore.operations.search import search as search
    from featstore.operations.verify import verify as verify
    from featstore.service.server import serve as serve
    from featstore.store.reader import Store as Store
    from featstore.store.reader import open as open
    from featstore.store.view import as_dataset as as_dataset
    from featstore.store.view import select as select
    from featstore.studies.report import report as report
    from featstore.studies.study import study as study

_HOMES = {
    "Store": "store.reader",
    "as_dataset": "store.view",
    "compare": "operations.compare",
    "demo": "operations.demo",
    "embed": "operations.embed",
    "evaluate": "operations.evaluate",
    "export": "operations.export",
    "extract": "operations.extract",
    "generate_grid": "operations.generate_grid",
    "generate_spectrum": "operations.generate_spectrum",
    "import_features": "operations.import_features",
    "index": "operations.index",
    "load_head": "operations.embed",
    "load_probe": "operations.embed",
    "open": "store.reader",
    "probe": "operations.probe",
    "render_pair": "operations.generate_grid",
    "report": "studies.report",
    "search": "operations.search",
    "select": "store.view",
    "serve": "service.server",
    "study": "studies.study",
    "verify": "operations.verify",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'featstore' has no attribute {name!r}")
    return getattr(import_module(f"featstore.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted([*_HOMES, "FeatstoreError", "__version__"])
