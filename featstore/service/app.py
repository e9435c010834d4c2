"""The application: the API's routes and the explorer's files."""

from pathlib import Path

from fastapi import Depends, FastAPI, HTTPException, Request
from fastapi.responses import FileResponse
from fastapi.security import HTTPBearer
from fastapi.staticfiles import StaticFiles

from featstore.runtime.files import PathLike
from featstore.runtime.version import __version__
from featstore.service import contents, evaluation, features, neighbours, problems
from featstore.service.guard import UPLOAD, Guard
from featstore.service.served import Served

_STATIC = Path(__file__).with_name("static")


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
    shared = [Depends(_refuse_unread_options)]
    if token:
        shared.append(Depends(HTTPBearer(auto_error=False)))  # for the spec; `Guard` enforces it
    for module in (contents, features, neighbours, evaluation):
        app.include_router(
            module.router, prefix="/api", responses=problems.DESCRIBED, dependencies=shared
        )
    app.mount("/static", StaticFiles(directory=_STATIC))
    app.get("/", include_in_schema=False)(lambda: FileResponse(_STATIC / "index.html"))
    for kind in problems.KINDS:
        app.add_exception_handler(kind, problems.answer)
    app.add_exception_handler(405, problems.wrong_method)
    return app


async def _refuse_unread_options(request: Request) -> None:
    """FastAPI would drop these without a word, and so answer another question."""
    options = request.query_params
    for name in options:
        if request.method == "POST" and request.scope["path"] != UPLOAD:
            raise HTTPException(422, f"{name[:100]}: give this in the JSON body, not the address.")
        if name != "exclude_same" and len(options.getlist(name)) > 1:
            raise HTTPException(422, f"{name[:100]}: give this once.")
