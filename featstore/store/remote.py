"""A store that `featstore serve` offers, read over HTTP with the standard library."""

import http.client
import io
import ipaddress
import json
import urllib.error
import urllib.request
from contextlib import suppress
from typing import Any
from urllib.parse import unquote, urlencode, urlsplit

import numpy as np
import pandas as pd

from featstore.runtime.errors import FeatstoreError
from featstore.runtime.files import digest
from featstore.store.format import Manifest, Slot
from featstore.store.reader import Store
from featstore.store.results import as_table

_ROWS_A_REQUEST = 8192
_TIMEOUT = 300.0
_CHECK_ADDRESS = "Check that this is the address that `featstore serve` printed."


def is_loopback(host: str | None) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host or "").is_loopback
    return host == "localhost"


def row_order(manifest: Manifest, model: str) -> str:
    """Changes when row numbers, or finished rows' features, stop meaning what they did."""
    return f"{manifest.id}.{manifest.models[model].epoch}"


class Service:
    """Stands where a `Directory` would, pinned to the manifest it had when opened."""

    def __init__(self, url: str, token: str | None) -> None:
        try:
            parts = urlsplit(url)
        except ValueError as error:
            raise FeatstoreError(f"The address is not well formed ({error}).") from error
        if "@" in parts.netloc:
            raise FeatstoreError("The address takes no user name or password. Use token= instead.")
        self.url = f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/')}"
        self.token = (token or unquote(parts.fragment.partition("token=")[2])).strip()
        if not (self.token.isascii() and self.token.isprintable()):  # urllib's error would quote it
            raise FeatstoreError("The token has a character that no token has. Copy it again.")
        self._direct = is_loopback(parts.hostname)
        for _ in range(5):  # a running `extract` may add rows between the two requests
            if not (manifest := self.fetch("manifest")).startswith(b'{"format":'):
                raise FeatstoreError(f"{self.url} does not serve a store. {_CHECK_ADDRESS}")
            self.manifest = Manifest.decode(manifest, self.url)  # type: ignore
            self.rows = self.fetch("manifest/rows")
            if digest(self.rows) == self.manifest.rows:
                return
        raise FeatstoreError(f"The rows of {self.url} keep changing. Open it again in a moment.")

    def fetch(self, route: str, body: Any = None, **query: object) -> bytes:
        # A proxy cannot reach this machine's loopback, which is where an SSH tunnel ends.
        opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({} if self._direct else None)
        )
        try:
            request = urllib.request.Request(
                f"{self.url}/api/{route}?{urlencode(query)}",
                None if body is None else json.dumps(body).encode(),
                {"Content-Type": "application/json"},
            )
            if self.token:
                request.add_unredirected_header("Authorization", f"Bearer {self.token}")
            with opener.open(request, timeout=_TIMEOUT) as response:
                return response.read()
        except urllib.error.HTTPError as error:
            detail = _CHECK_ADDRESS
            with error, suppress(ValueError, KeyError, TypeError, OSError):
                detail = json.load(error)["detail"]
            raise FeatstoreError(f"{self.url} answered {error.code}: {detail}") from None
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise FeatstoreError(
                f"{self.url} could not be read ({getattr(error, 'reason', error)}). Check the "
                "address, and that `featstore serve` is running."
            ) from error

    def constant(self, model: str, name: str) -> bytes:
        return self.fetch("manifest/constant", model=model, name=name)

    def result_names(self) -> list[str]:
        return [f"{probe['id']}.safetensors" for probe in json.loads(self.fetch("probes"))]

    def result(self, name: str) -> bytes:
        return self.fetch(f"probes/{name.removesuffix('.safetensors')}")

    def results_folder(self) -> None:
        """Nothing is written through the service."""


class RemoteMatrix:
    """One layer, (image, feature), whose rows are fetched as float32 when they are indexed."""

    dtype, ndim = np.dtype(np.float32), 2

    def __init__(self, service: Service, slot: Slot) -> None:
        self._service, self._slot = service, slot
        self.shape = service.manifest.n_rows, service.manifest.token(slot).width

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    def __getitem__(self, key: Any) -> np.ndarray:
        first, *rest = key if isinstance(key, tuple) else (key,)
        if first is Ellipsis or first is None:
            return self[:][key]
        rows = np.arange(len(self))[first]
        wanted, places = np.unique(rows, return_inverse=True)
        values = np.empty((len(wanted), self.shape[1]), self.dtype)
        asked = vars(self._slot) | {"order": row_order(self._service.manifest, self._slot.model)}
        for start in range(0, len(wanted), _ROWS_A_REQUEST):
            block = slice(start, start + _ROWS_A_REQUEST)
            data = self._service.fetch("features", asked | {"rows": wanted[block].tolist()})
            values[block] = np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)
        places = places.reshape(np.shape(rows))
        # NumPy pairs two lists of indices, but crosses a slice with a list.
        return values[places][:, *rest] if isinstance(first, slice) else values[places, *rest]


class RemoteStore(Store):
    """A served store as it was when opened. Labels are fetched at once, and features when used."""

    files: Any

    def __init__(self, url: str, token: str | None = None) -> None:
        self.files = Service(url, token)
        self.path, self.manifest = self.files.url, self.files.manifest
        self._maps = {}

    def info(self) -> dict[str, Any]:
        return json.loads(self.files.fetch("store")) | {"path": self.path}

    def matrix(self, model: str | None = None, layer: int | None = None, token: str = "cls") -> Any:
        """One layer, which gives a NumPy array of the rows that index it."""
        return RemoteMatrix(self.files, self.slot(model, layer, token))

    def results(self, *, stale: bool = False) -> pd.DataFrame:
        return as_table(json.loads(self.files.fetch("results", stale=stale)))
