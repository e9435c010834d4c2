"""What every request passes first: who may ask, and how much they may send."""

import secrets
from contextlib import suppress
from urllib.parse import urlsplit

from fastapi import HTTPException
from fastapi.responses import JSONResponse
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from featstore.service import limits
from featstore.store.remote import is_loopback

UPLOAD = "/api/neighbours/image"
_HEADERS = [
    (
        b"content-security-policy",
        b"default-src 'self'; img-src 'self' blob:; base-uri 'none'; frame-ancestors 'none'",
    ),
    (b"x-content-type-options", b"nosniff"),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"referrer-policy", b"same-origin"),
    (b"cache-control", b"no-cache"),
]


class Guard:
    """With a token, all but the explorer's own files need it. Without, only this machine may ask.

    The Host header is checked because any site can point its own name at 127.0.0.1.
    """

    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self._app, self._token = app, token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        upload = scope["path"] == UPLOAD
        most, received = limits.UPLOAD_BYTES if upload else limits.JSON_BYTES, 0
        too_large = HTTPException(413, f"The request is over the limit of {most // 2**20} MiB.")

        async def counting() -> Message:
            nonlocal received
            message = await receive()
            if (received := received + len(message.get("body", b""))) > most:
                raise too_large
            return message

        async def marking(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", []), *_HEADERS]
            await send(message)

        headers = Headers(scope=scope)
        refusal = self._refusal(scope["path"], headers)
        if not refusal and int(headers.get("content-length", 0)) > most:
            refusal = too_large
        if refusal:
            answer = JSONResponse({"detail": refusal.detail}, refusal.status_code, refusal.headers)
            return await answer(scope, receive, marking)
        await self._app(scope, counting, marking)

    def _refusal(self, path: str, headers: Headers) -> HTTPException | None:
        is_page, host = path == "/" or path.startswith("/static/"), headers.get("host", "")
        if self._token:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            right = secrets.compare_digest(given.encode(), self._token.encode())
            if is_page or (right and scheme.lower() == "bearer"):
                return None
            return HTTPException(
                401,
                "This service needs its token: send `Authorization: Bearer TOKEN`, or use "
                "featstore.open(URL, token=TOKEN).",
                {"WWW-Authenticate": "Bearer"},
            )
        if not _names_loopback(host):
            return HTTPException(
                400,
                "Without a token, this service answers only at localhost or a loopback address.",
            )
        foreign = headers.get("sec-fetch-site") in ("cross-site", "same-site")
        foreign |= headers.get("origin", f"http://{host}") != f"http://{host}"
        if foreign and not is_page:
            return HTTPException(403, "Pages from other sites may not use this service.")
        return None


def _names_loopback(host: str) -> bool:
    with suppress(ValueError):
        return "@" not in host and is_loopback(urlsplit(f"//{host}").hostname)
    return False
