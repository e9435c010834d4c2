"""The route that scores a selection. A process of its own does the work, at low priority."""

import json
import sys
from typing import Annotated, Any

import anyio
import numpy as np
from fastapi import APIRouter, HTTPException, Query, Request

from featstore.operations.saved_splits import split_name, split_rows
from featstore.runtime.errors import FeatstoreError
from featstore.service import limits, schemas
from featstore.service.served import Served, Shared

router = APIRouter()
_WORKER = [sys.executable, "-P", "-m", "featstore.service.evaluation_worker"]


@router.get("/evaluate", response_model=schemas.Scores)
async def evaluate(
    served: Shared, request: Request, asked: Annotated[schemas.Evaluation, Query()]
) -> Any:
    """Exact Recall@1 and mAP, as `featstore evaluate` gives and saves them; by default at every
    layer. Evaluations run one at a time, and one stops when its client leaves.
    """
    await anyio.to_thread.run_sync(_check, served, asked)
    if served.n_evaluations >= limits.EVALUATIONS:
        raise HTTPException(
            429, f"{limits.EVALUATIONS} evaluations are under way. Try again when one has ended."
        )
    options = json.dumps(asked.model_dump() | {"store": str(served.path)}).encode()
    done = None
    served.n_evaluations += 1
    try:
        async with anyio.create_task_group() as group:
            group.start_soon(_cancel_on_leaving, request, group.cancel_scope)
            async with served.evaluations:
                done = await anyio.run_process(_WORKER, input=options, check=False, stderr=None)
            group.cancel_scope.cancel()
    finally:
        served.n_evaluations -= 1
    if done is None or done.returncode:
        raise HTTPException(503, "The evaluation stopped before its end. See the server's output.")
    answer = json.loads(done.stdout)
    if "error" in answer:
        raise FeatstoreError(answer["error"])
    return answer | {"notices": list(map(served.last.without_paths, answer["notices"]))}


async def _cancel_on_leaving(request: Request, scope: anyio.CancelScope) -> None:
    try:
        while (await request.receive())["type"] != "http.disconnect":
            pass
    except HTTPException:  # the client sent more than the limit
        pass
    scope.cancel()


def _check(served: Served, asked: schemas.Evaluation) -> None:
    """Refuse what is misnamed or too large, without waiting for a turn."""
    if ":" in (asked.probe or ""):  # `evaluate` would open the store that it names
        raise FeatstoreError("Only this store's own probes are served. Give the id alone.")
    store, searcher = served.now().store, served.searcher
    rows = np.ones(len(store), bool)
    for model in [asked.model] if asked.model or asked.probe else store.models:
        target = searcher.target(
            store, model, asked.layer, asked.token, asked.final_norm, asked.probe
        )
        if target.probe:
            rows = np.isin(np.arange(len(store)), target.probe.held_out)
    if not (asked.label or asked.probe):
        raise FeatstoreError(f"Give a label to retrieve by: {', '.join(store.manifest.labels)}.")
    for name in filter(None, [asked.label, asked.by, *asked.exclude_same]):
        store.label_name(name)
    if asked.split and asked.label and not asked.probe:
        split, label = split_name(store, asked.split), store.label_name(asked.label)
        rows = split_rows(store, split, label, 42, final=False).held_out
    queries, gallery = (
        rows & searcher.passing(store, side) for side in (asked.query, asked.gallery)
    )
    if (count := max(queries.sum(), gallery.sum())) > limits.EVALUATION_ROWS:
        raise FeatstoreError(
            f"{count:,} rows is over the limit of {limits.EVALUATION_ROWS:,} queries or gallery "
            "rows. Narrow them with filters, or run `featstore evaluate` where the store is."
        )
    if asked.by and store.label_text[store.label_name(asked.by)][queries].nunique() > limits.GROUPS:
        raise FeatstoreError(
            f"{asked.by} has over the limit of {limits.GROUPS:,} values to group by."
        )
