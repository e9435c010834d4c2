"""The one exception that reports a user's mistake, and helpers for wording it."""

import difflib
import functools
import importlib
import os
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")


class FeatstoreError(Exception):
    """A problem the user can fix. The message names the cause and the repair."""


def system_errors(function: Callable[P, R]) -> Callable[P, R]:
    """Report a full disk, a denied permission and the like as a `FeatstoreError`."""

    @functools.wraps(function)
    def reporting(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return function(*args, **kwargs)
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error
            place = f" ({error.filename})" if error.filename else ""
            raise FeatstoreError(
                f"{cause}{place}. Nothing already saved is lost; put that "
                "right and run the same command again."
            ) from error

    return reporting


def some(items: Iterable[object], limit: int = 5) -> str:
    """List the first few items, and count the rest."""
    names = [str(item) for item in items]
    rest = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest


def counted(count: int, noun: str) -> str:
    """`1 row`, `1,200 rows`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def unknown(kind: str, name: object, choices: Iterable[object]) -> FeatstoreError:
    """The error for a name that is not among `choices`."""
    names = [str(choice) for choice in choices]
    close = difflib.get_close_matches(str(name), names, n=1) if isinstance(name, str) else []
    hint = f" Did you mean {close[0]!r}?" if close else ""
    options = f"Choose from: {some(names, 30)}." if names else "There are none."
    return FeatstoreError(f"There is no {kind} {name!r}.{hint} {options}")


def import_extra(module: str, extra: str) -> ModuleType:
    """Import a module that only an optional extra installs."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise FeatstoreError(
            f"This needs {error.name}, which is not installed. "
            f'Run: pip install "vit-featstore[{extra}]"'
        ) from error
