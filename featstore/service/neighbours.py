"""Routes that search: for a stored row, a vector or an uploaded picture."""

from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
from anyio import to_thread
from fastapi import APIRouter, Query, Request

from featstore.operations import searcher
from featstore.runtime.errors import FeatstoreError
from featstore.service import schemas
from featstore.service.served import Served, Shared

router = APIRouter()


@router.get("/neighbours", response_model=schemas.Neighbours)
async def of_row(served: Shared, asked: Annotated[schemas.RowSearch, Query()]) -> Any:
    """The rows nearest a stored row, itself left out. By default at the last layer."""
    return await _search(served, asked, asked.row, asked.exclude_same)


@router.post("/neighbours", response_model=schemas.Neighbours)
async def of_vector(served: Shared, asked: schemas.VectorSearch) -> Any:
    """The rows nearest a vector. Its layer must be named, if the store has several."""
    return await _search(served, asked, np.array(asked.vector))


@router.post(
    "/neighbours/image",
    response_model=schemas.Neighbours,
    openapi_extra={"requestBody": schemas.binary("application/octet-stream") | {"required": True}},
)
async def of_image(
    served: Shared, request: Request, asked: Annotated[schemas.Search, Query()]
) -> Any:
    """The rows nearest a picture, whose file is the request's body. It is not kept."""
    if request.headers.get("content-type", "").startswith("multipart/"):
        raise FeatstoreError("Send the file itself as the body, not a form: curl --data-binary.")
    return await _search(served, asked, await request.body())


async def _search(
    served: Served, asked: schemas.Search, query: searcher.Query, exclude_same: Sequence[str] = ()
) -> dict[str, Any]:
    threads = served.indexed if asked.approximate else None
    threads = served.uploads if isinstance(query, bytes) else threads
    return await to_thread.run_sync(_answer, served, asked, query, exclude_same, limiter=threads)


def _answer(
    served: Served, asked: schemas.Search, query: searcher.Query, exclude_same: Sequence[str]
) -> dict[str, Any]:
    now = served.now()
    target = served.searcher.target(
        now.store, asked.model, asked.layer, asked.token, asked.final_norm, asked.probe, query
    )
    found = served.searcher.nearest(
        now.store,
        target,
        query,
        asked.k,
        where=asked.where,
        exclude_same=exclude_same,
        approximately=asked.approximate,
    )
    probe, rows = target.probe, now.labelled(found.rows)
    held = np.isin(found.rows, probe.held_out).tolist() if probe else [None] * len(rows)
    own = query in probe.held_out if probe and isinstance(query, int) else None
    return target.record | {
        "approximate": found.index_recall is not None,
        "index_recall": found.index_recall,
        "n_gallery": found.n_gallery,
        "query_held_out": own,
        "neighbours": [
            row | {"score": score, "held_out": held_out}
            for row, score, held_out in zip(rows, found.scores.tolist(), held, strict=True)
        ],
    }
