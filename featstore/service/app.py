"""The application: routes, the explorer's files, and errors as `{"detail": "…"}`."""

import os
from pathlib import Path
from typing import Any

from fastapi import Depends, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse
from fastapi.security import HTTPBearer
from fastapi.staticfiles import StaticFiles
from starlette.requests import ClientDisconnect

from featstore.runtime.errors import FeatstoreError, some
from featstore.runtime.files import PathLike
from featstore.runtime.progress import notice
from featstore.runtime.version import __version__
from featstore.service import contents, evaluation, features, neighbours, schemas
from featstore.service.guard import Guard
from featstore.service.served import Served
from featstore.store.directory import DamagedChunk

_STATIC = Path(__file__).with_name("static")
_PROBLEMS: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": schemas.Problem, "description": "The cause, and the repair."},
    503: {"model": schemas.Problem, "description": "The store is damaged, or cannot be read."},
}


def create_app(store: PathLike, *, token: str | None = None, device: str | None = None) -> FastAPI:
    # FastAPI's documentation pages load their scripts from a CDN.
    app = FastAPI(
        title="featstore",
        version=__version__,
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
    )
    app.state.served = Served(store, device)
    app.add_middleware(Guard, token=token)
    described = [Depends(HTTPBearer(auto_error=False))] if token else []  # `Guard` enforces it
    for module in (contents, features, neighbours, evaluation):
        app.include_router(
            module.router, prefix="/api", responses=_PROBLEMS, dependencies=described
        )
    app.mount("/static", StaticFiles(directory=_STATIC))
    app.get("/", include_in_schema=False)(lambda: FileResponse(_STATIC / "index.html"))
    for kind in (FeatstoreError, RequestValidationError, OSError, ClientDisconnect):
        app.add_exception_handler(kind, _problem)
    return app


async def _problem(request: Request, error: Exception) -> JSONResponse:
    status, detail = 400, str(error)
    if isinstance(error, RequestValidationError):
        faults = (
            f"{'.'.join(map(str, e['loc'][1:] or e['loc']))}: {e['msg']}" for e in error.errors()
        )
        status, detail = 422, some(faults)
    elif isinstance(error, OSError | DamagedChunk):
        notice(f"{request.url.path}: {error}")
        status = 503
        if isinstance(error, OSError):
            detail = f"The server cannot use the store's files: {os.strerror(error.errno or 5)}."
    detail = request.app.state.served.last.without_paths(detail)[:2000]
    return JSONResponse({"detail": detail.encode(errors="replace").decode()}, status)
