"""`verify`: check every file of a store against its checksum."""

import pandas as pd

from featstore.runtime.errors import FeatstoreError, system_errors
from featstore.runtime.files import PathLike
from featstore.store.integrity import SUSPECT, find_damage
from featstore.store.reader import Store, open_store
from featstore.store.tensors import unpack

_COLUMNS = [
    "file",
    "fault",
    "model",
    "token",
    "layer",
    "first_row",
    "last_row",
    "first_path",
    "last_path",
]


@system_errors
def verify(store: PathLike | Store) -> pd.DataFrame:
    """One row for each damaged file, with the rows it held; empty if the store is sound."""
    store = open_store(store)
    damage, paths = find_damage(store), store.label_text["path"]
    records = [
        vars(chunk.slot)
        | {"file": store.manifest.chunk_key(chunk.slot, chunk.chunk), "fault": chunk.fault}
        | {"first_row": chunk.rows[0], "first_path": paths[chunk.rows[0]]}
        | {"last_row": chunk.rows[-1], "last_path": paths[chunk.rows[-1]]}
        for chunk in damage.chunks
    ]
    others = [f"{model}/{name}" for model, name in damage.constants] + damage.mirror
    others += [name for name in store.saved.names() if not _is_sound(store, name)]
    records += [{"file": name, "fault": "missing or altered"} for name in others]
    if damage and store.files.results_folder():
        (store.path / SUSPECT).touch()
    numbers = dict.fromkeys(["layer", "first_row", "last_row"], "Int64")
    return pd.DataFrame(records, columns=_COLUMNS).astype(numbers)


def _is_sound(store: Store, result: str) -> bool:
    if result.endswith(".safetensors"):
        return unpack(store.saved.read(result)) is not None
    if result.endswith(".json"):
        return store.saved.score(result) is not None
    try:
        return len(store.saved.split(result)) > 0
    except FeatstoreError:
        return False
