"""Errors as `{"detail": "…"}`, in the API's own words and without paths on the server."""

import os
import re
from typing import Any

from fastapi import Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.requests import ClientDisconnect

from featstore.runtime.errors import FeatstoreError, some
from featstore.runtime.progress import notice
from featstore.service import schemas
from featstore.service.served import Unreadable
from featstore.store.directory import DamagedChunk

KINDS = (FeatstoreError, RequestValidationError, OSError, ClientDisconnect)
DESCRIBED: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": schemas.Problem, "description": "The cause, and the repair."},
    503: {"model": schemas.Problem, "description": "The store is damaged, or cannot be read."},
}
_FLAG = re.compile(r"`[^`]*`|(?<![^\s(])--([a-z][a-z-]*)")


async def answer(request: Request, error: Exception) -> JSONResponse:
    status, detail = 400, _FLAG.sub(_as_parameter, str(error))
    if isinstance(error, RequestValidationError):
        status, detail = 422, some(map(_fault, error.errors()))
    elif isinstance(error, OSError | DamagedChunk | Unreadable):
        notice(f"{request.url.path}: {error}")
        status = 503
        if isinstance(error, OSError):
            detail = f"The server cannot use the store's files: {os.strerror(error.errno or 5)}."
    detail = request.app.state.served.last.without_paths(detail)[:2000]
    return JSONResponse({"detail": detail.encode(errors="replace").decode()}, status)


async def wrong_method(request: Request, error: Any) -> JSONResponse:
    """Starlette lists the methods of only the first route at a path."""
    described = request.app.openapi()["paths"].get(request.scope["path"], [])
    methods = {*map(str.upper, described), *(error.headers or {}).get("Allow", "GET").split(", ")}
    allowed = ", ".join(sorted(methods))
    return JSONResponse({"detail": f"This route takes {allowed}."}, 405, {"Allow": allowed})


def _as_parameter(found: re.Match[str]) -> str:
    """The library names options as flags. Commands, which are in backticks, keep theirs."""
    return f"`{found[1].replace('-', '_')}`" if found[1] else found[0]


def _fault(fault: dict[str, Any]) -> str:
    if fault["type"] == "json_invalid" or fault["loc"] == ("body",):
        return "The body must be a JSON object, sent with `Content-Type: application/json`."
    return f"{'.'.join(map(str, fault['loc'][1:]))}: {fault['msg']}"
