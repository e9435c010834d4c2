"""Routes that stream stored features, a block of rows at a time."""

import io
from collections.abc import Iterator
from typing import Annotated, Any

import numpy as np
import pyarrow as pa
from fastapi import APIRouter, HTTPException, Query
from fastapi.responses import StreamingResponse

from featstore.operations.searcher import check_row
from featstore.retrieval.space import blocks
from featstore.runtime.errors import FeatstoreError
from featstore.service import limits, schemas
from featstore.service.served import Served, Shared, Snapshot
from featstore.store.remote import row_order

router = APIRouter()
_TYPES = {"npy": "application/x-npy", "arrow": "application/vnd.apache.arrow.stream"}
_STREAM: dict[str, Any] = {
    "response_class": StreamingResponse,
    "responses": {200: schemas.binary(*_TYPES.values())},
}
_BLOCK_VALUES = 2**18
Blocks = Iterator[tuple[np.ndarray, np.ndarray]]


@router.get("/features", **_STREAM)
def selected(served: Shared, asked: Annotated[schemas.Selection, Query()]) -> StreamingResponse:
    """float32 features of the rows that pass a filter, in row order. Unfinished rows are NaN."""
    now = served.now()
    rows = np.flatnonzero(served.searcher.passing(now.store, asked.where))
    rows = rows[asked.offset :][: asked.limit]
    if len(rows) > limits.FEATURE_ROWS:
        raise FeatstoreError(
            f"{len(rows):,} rows is over the limit of {limits.FEATURE_ROWS:,} a request. "
            "Page with offset and limit, or use featstore.open(URL)."
        )
    return _response(served, now, asked, rows)


@router.post("/features", **_STREAM)
def listed(served: Shared, asked: schemas.RowList) -> StreamingResponse:
    """The same for a list of rows, in the order given."""
    now = served.now()
    if asked.order not in (None, row_order(now.store.manifest, now.store.model_name(asked.model))):
        raise HTTPException(
            409, "Rows were replaced or pruned after the store was opened. Open it again."
        )
    check_row(now.store, max(asked.rows, default=0))
    return _response(served, now, asked, np.array(asked.rows, np.int64))


def _response(
    served: Served, now: Snapshot, asked: schemas.Download, rows: np.ndarray
) -> StreamingResponse:
    slot = now.store.slot(asked.model, asked.layer, asked.token or "cls")
    norm = now.store.final_norm(slot.model, slot.token) if asked.final_norm else None
    plane = served.searcher.plane(now.store, slot)
    width = plane.shape[1]

    def read() -> Blocks:
        for block in blocks(len(rows), max(1, _BLOCK_VALUES // width)):
            values = plane[rows[block]]
            yield rows[block], np.asarray(norm(values) if norm else values, "<f4")

    headers = {"Content-Disposition": f'attachment; filename="features.{asked.format}"'}
    if asked.format == "arrow":
        body = _arrow(read(), now.labels, slot.token, width)
    else:
        body = _npy(read(), (len(rows), width))
    return StreamingResponse(body, headers=headers, media_type=_TYPES[asked.format])


def _npy(parts: Blocks, shape: tuple[int, int]) -> Iterator[bytes]:
    header = {"descr": "<f4", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file := io.BytesIO(), header)
    yield file.getvalue()
    yield from (values.tobytes() for _, values in parts)


def _arrow(parts: Blocks, labels: pa.Table, token: str, width: int) -> Iterator[bytes]:
    """Columns `image` (the row's number), the labels, and the token. No label has those names."""
    fields = [("image", pa.int64()), *labels.schema, (token, pa.list_(pa.float32(), width))]
    schema, sink = pa.schema(fields), io.BytesIO()
    with pa.ipc.new_stream(sink, schema) as writer:
        for rows, values in parts:
            vectors = pa.FixedSizeListArray.from_arrays(values.ravel(), width)
            writer.write_table(pa.table([rows, *labels.take(rows).columns, vectors], schema=schema))
            yield sink.getvalue()
            sink.seek(0)
            sink.truncate()
    yield sink.getvalue()
