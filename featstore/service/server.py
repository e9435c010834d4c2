"""`serve`: the HTTP API and the explorer page for one store."""

import os
import re
import socket
from contextlib import suppress
from typing import Any

from featstore.runtime.errors import FeatstoreError, import_extra
from featstore.runtime.files import PathLike
from featstore.store.reader import Store, open_store
from featstore.store.remote import is_loopback

_MAKE_TOKEN = 'python -c "import secrets; print(secrets.token_urlsafe())"'


def serve(
    store: PathLike | Store,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    token: str | None = None,
    device: str | None = None,
) -> None:
    """Serve a store until interrupted. The address is printed once it takes requests.

    Args:
        store: A store or its path.
        host: The address to listen on. Any but loopback needs a token.
        port: 0 takes any free one.
        token: A secret that clients must send; by default `FEATSTORE_TOKEN`, if that is set.
        device: Where uploaded pictures' features are computed.
    """
    server, listener = prepare(store, host=host, port=port, token=token, device=device)
    shown = socket.gethostname() if host in ("0.0.0.0", "::") else host
    url = f"http://{f'[{shown}]' if ':' in shown else shown}:{listener.getsockname()[1]}/"
    print(f"Serving at {url} (Ctrl-C stops it)", flush=True)
    with listener, suppress(KeyboardInterrupt):
        server.run([listener])


def prepare(
    store: PathLike | Store, *, host: str, port: int, token: str | None, device: str | None
) -> tuple[Any, socket.socket]:
    """A uvicorn server that is not yet running, and the socket to run it on."""
    token = token or os.environ.get("FEATSTORE_TOKEN") or None
    if token is None and not is_loopback(host):
        raise FeatstoreError(
            f"Other machines could reach {host!r}, so serving there needs a token. Set "
            f"FEATSTORE_TOKEN, or --token, to a secret such as this prints: {_MAKE_TOKEN}"
        )
    if token and not re.fullmatch(r"[A-Za-z0-9._~+/=-]{16,512}", token):
        raise FeatstoreError(
            f"A token is 16 to 512 letters, digits or . _ ~ + / = -. This makes one: {_MAKE_TOKEN}"
        )
    import_extra("fastapi", "serve")
    uvicorn = import_extra("uvicorn", "serve")
    from featstore.service.app import create_app

    if device:
        from featstore.runtime.devices import choose_device

        choose_device(device)
    app = create_app(open_store(store).path, token=token, device=device)
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=1024)
    except (OSError, OverflowError, UnicodeError) as error:
        raise FeatstoreError(
            f"Cannot listen on {host} port {port}: {error}. Choose another with --port or --host."
        ) from error
    # Connections inherit this. Without it, each answer's body waits 40 ms for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    options = {"log_level": "warning", "ws": "none", "timeout_graceful_shutdown": 3}
    return uvicorn.Server(uvicorn.Config(app, timeout_keep_alive=30, **options)), listener
