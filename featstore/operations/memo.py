"""Costly values that are made once, however many threads ask for them together."""

import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

T = TypeVar("T")


class Memo:
    """Keeps the `size` values last used. Making one does not hold up requests for the others."""

    def __init__(self, size: int) -> None:
        self._size, self._lock = size, threading.Lock()
        self._entries: dict[Hashable, dict[str, Any]] = {}

    def get(self, key: Hashable, make: Callable[[], T], version: object = None) -> T:
        """The value under `key`, made anew if it was made for another `version`."""
        with self._lock:
            entry = self._entries.pop(key, None)
            if entry is None or entry["version"] != version:
                entry = {"version": version, "lock": threading.Lock()}
            self._entries[key] = entry
        with entry["lock"]:
            try:
                if "value" not in entry:
                    entry["value"] = make()
            finally:
                self._trim(key, entry)
            return entry["value"]

    def _trim(self, key: Hashable, entry: dict[str, Any]) -> None:
        """Only a value pushes another out, so requests that fail cost the rest nothing."""
        with self._lock:
            if "value" not in entry and self._entries.get(key) is entry:
                del self._entries[key]
            while len(self._entries) > self._size:
                del self._entries[next(iter(self._entries))]
