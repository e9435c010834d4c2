"""Progress bars and notices. Both go to stderr, so stdout holds only results."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

from featstore.runtime.tables import printable

_LOG_INTERVAL = 30.0


def notice(message: str) -> None:
    """Tell the user something they would not want to miss."""
    tqdm.write(printable(message), file=sys.stderr)


def silent(count: int) -> None:
    """Stands in for what `progress` yields, where work is counted elsewhere or not at all."""


@contextmanager
def progress(description: str, total: int, unit: str) -> Iterator[Callable[[int], object]]:
    """Show rate and time left; yields the function that counts finished units.

    Work that ends within a second shows nothing. A log file gets an update every half minute.
    """
    live = sys.stderr.isatty() or "ipykernel" in sys.modules
    with tqdm(
        desc=description,
        total=total,
        unit=f" {unit}",
        delay=1.0,
        mininterval=0.2 if live else _LOG_INTERVAL,
        maxinterval=_LOG_INTERVAL,
        smoothing=0.05,
        dynamic_ncols=live,
    ) as bar:
        started = time.monotonic()
        yield bar.update
        if time.monotonic() - started > bar.delay:
            bar.delay = 0  # tqdm draws the closing line only for a bar that is past its delay
