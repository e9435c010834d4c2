"""Routes that describe the store: its summary, labels, pictures, probes and results."""

from typing import Annotated, Any, Literal

import numpy as np
from anyio import to_thread
from fastapi import APIRouter, HTTPException, Path, Query, Response

from featstore.images.container import UnreadableImage
from featstore.operations.embed import load_probe
from featstore.operations.searcher import check_row
from featstore.runtime.errors import unknown
from featstore.service import limits, schemas
from featstore.service.curves import layer_curves
from featstore.service.served import Shared, records
from featstore.store.remote import row_order
from featstore.store.summary import summarise

router = APIRouter()
_OCTETS = "application/octet-stream"
_BYTES: dict[str, Any] = {"response_class": Response, "responses": {200: schemas.binary(_OCTETS)}}
RowNumber = Annotated[int, Path(ge=0, lt=2**31)]


@router.get("/store", response_model=schemas.Summary)
def summary(served: Shared) -> Any:
    """What the store holds now."""
    now = served.now()
    store, manifest = now.store, now.public_manifest
    info = summarise(store.path, manifest, store.row_table, store.saved.counts())
    for name, model in info["models"].items():
        model["order"] = row_order(manifest, name)
    return info | {"path": store.path.name, "limits": limits.STATED}


@router.get("/labels", response_model=schemas.Rows)
def labels(served: Shared, page: Annotated[schemas.Page, Query()]) -> Any:
    """A page of rows with their labels, in row order. Labels are text, but for `lam`."""
    now = served.now()
    rows = np.flatnonzero(served.searcher.passing(now.store, page.where))
    shown = now.labelled(rows[page.offset :][: page.limit])
    return {"total": len(rows), "offset": page.offset, "rows": shown}


@router.get("/labels/{label}", response_model=schemas.Values)
def label_values(served: Shared, label: str, page: Annotated[schemas.Page, Query()]) -> Any:
    """A page of one label's values in order, and how many rows have each."""
    store = served.now().store
    column = store.label_text[store.label_name(label)]
    counts = column[served.searcher.passing(store, page.where)].value_counts().sort_index()
    shown = counts.iloc[page.offset : page.offset + page.limit].items()
    values = [{"value": value, "count": count} for value, count in shown]
    return {"total": len(counts), "offset": page.offset, "values": values}


@router.get("/rows/{row}", response_model=schemas.Row)
def one_row(served: Shared, row: RowNumber) -> Any:
    """One row's labels."""
    now = served.now()
    check_row(now.store, row)
    return now.labelled(np.array([row]))[0]


@router.get(
    "/rows/{row}/thumbnail", response_class=Response, responses={200: schemas.binary("image/jpeg")}
)
async def thumbnail(
    served: Shared, row: RowNumber, size: Annotated[int, Query(ge=16, le=512)] = 192
) -> Response:
    """The row's picture, if it is still the one that was extracted; otherwise 404."""

    def read() -> bytes:
        now = served.now()
        check_row(now.store, row)
        try:
            return now.pictures.thumbnail(now.store, row, size)
        except UnreadableImage as error:
            raise HTTPException(
                404, f"Row {row} has no picture: {now.without_paths(str(error))}."
            ) from error

    data = await to_thread.run_sync(read, limiter=served.thumbnails)
    return Response(data, media_type="image/jpeg")


@router.get("/probes")
def probes(served: Shared) -> list[dict[str, Any]]:
    """Each current probe's `id` and settings."""
    return served.now().probes()


@router.get("/probes/{probe}", **_BYTES)
def probe_file(served: Shared, probe: str) -> Response:
    """A probe's safetensors file."""
    return Response(load_probe(served.now().store, probe).encode(), media_type=_OCTETS)


@router.get("/results")
def results(served: Shared, stale: bool = False) -> list[dict[str, Any]]:
    """Saved scores. `stale` adds those whose features or labels have changed."""
    return records(served.now().store.results(stale=stale))


@router.get("/curves")
def curves(served: Shared) -> list[dict[str, Any]]:
    """Saved scores by question, then by setting, as curves over layers."""
    return layer_curves(records(served.now().store.results()))


@router.get(
    "/manifest", response_class=Response, responses={200: {"content": {"application/json": {}}}}
)
def manifest(served: Shared) -> Response:
    """For `featstore.open`: the store's manifest, without paths on the server."""
    return Response(served.now().public_manifest.encode(), media_type="application/json")


@router.get("/manifest/rows", **_BYTES)
def row_table(served: Shared) -> Response:
    """For `featstore.open`: the row table that the manifest names, as Parquet."""
    return Response(served.now().store.files.rows, media_type=_OCTETS)


@router.get("/manifest/constant", **_BYTES)
def constant(
    served: Shared,
    model: schemas.Name,
    name: Literal["final_norm_weight", "final_norm_bias", "gram_projection"],
) -> Response:
    """For `featstore.open`: one of a model's arrays, as little-endian float32."""
    store = served.now().store
    if name not in (stored := store.manifest.models[store.model_name(model)].constants):
        raise unknown("stored array", name, stored)
    return Response(store.constant(model, name).tobytes(), media_type=_OCTETS)
