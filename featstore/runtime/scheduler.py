"""An existing dask.distributed cluster, and the checks that it is fit for a run."""

import os
import socket
from collections.abc import Iterable, Iterator
from concurrent.futures import CancelledError, Future
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

from featstore.runtime.errors import FeatstoreError, import_extra
from featstore.runtime.files import PathLike, cache_folder
from featstore.runtime.version import __version__
from featstore.runtime.worker import Order, carry_out, end_run

_CONNECT_SECONDS = 5.0
_WORKER_SECONDS = 5.0
_MARKER = ".featstore-shared"


class DaskPool:
    def __init__(
        self, address: str, order: Order, reads: Iterable[PathLike], writes: Iterable[PathLike]
    ) -> None:
        self._distributed = import_extra("distributed", "distributed")
        self._address, self._order = address, order
        with ExitStack() as stack:
            self._client = stack.enter_context(self._connect())
            self._executor = self._client.get_executor(pure=False)
            paths = [Path(path).expanduser().resolve() for path in reads]
            folders = [_nearest_folder(folder) for folder in writes]
            # A path that is absent here too is the command's own error to report.
            self._paths = [str(path) for path in paths + folders if path.exists()]
            self._check(folders)
            self._open = stack.pop_all()

    def _connect(self) -> Any:
        try:
            if not self._address:  # Dask would start a cluster of its own
                raise ValueError("the address is empty")
            # As the default client it would also take over the user's xarray work.
            return self._distributed.Client(
                self._address, timeout=_CONNECT_SECONDS, set_as_default=False
            )
        except (OSError, ValueError, TypeError, RuntimeError) as error:
            raise FeatstoreError(
                f"No Dask scheduler answers at {self._address!r} ({error}). Give the address that "
                "`dask scheduler` printed, such as tcp://HOST:8786, or leave out --scheduler."
            ) from error

    def _check(self, folders: list[Path]) -> None:
        try:
            self._client.wait_for_workers(1, _WORKER_SECONDS)
        except TimeoutError:
            raise FeatstoreError(
                f"The cluster at {self._address} has no workers. Start some with "
                f"`dask worker {self._address}`, or wait until its jobs leave the queue."
            ) from None
        try:
            self._client.run_on_scheduler(_check_machine, __version__, [])
            with ExitStack() as stack:
                # New files, since a worker's own disk may well have folders of the same names.
                markers = [NamedTemporaryFile(dir=f, prefix=".", suffix=_MARKER) for f in folders]  # noqa: SIM115
                paths = self._paths + [stack.enter_context(file).name for file in markers]
                answers = self._client.run(_check_machine, __version__, paths, on_error="return")
            for answer in answers.values():
                # A worker that has just died is no reason to stop; each task checks its own.
                if isinstance(answer, FeatstoreError | ImportError | AttributeError):
                    raise answer
        except (ImportError, AttributeError) as error:
            raise FeatstoreError(
                f"A machine of the cluster at {self._address} lacks featstore {__version__} "
                f"({error}). Start the scheduler and the workers from this environment."
            ) from error

    @contextmanager
    def _connected(self) -> Iterator[None]:
        try:
            yield
        except self._distributed.KilledWorker as error:
            raise FeatstoreError(
                "One task was running on several workers in turn when they died, perhaps for "
                "lack of memory: see their logs. Finished work is kept."
            ) from error
        except Exception as error:
            lost = isinstance(error, CancelledError | self._distributed.comm.CommClosedError)
            if not lost and self._client.status == "running":
                raise
            raise FeatstoreError(
                f"The connection to the scheduler at {self._address} was lost. Run the same "
                "command again; finished work is kept."
            ) from error

    def count(self) -> int:
        with self._connected():
            return len(self._client.nthreads())

    def submit(self, task: bytes) -> Future:
        with self._connected():
            needs = __version__, self._paths, str(cache_folder().absolute())
            return self._executor.submit(_featstore_task, _Opaque(needs, self._order, task))

    def result(self, future: Future) -> Any:
        with self._connected():
            return future.result()

    def close(self) -> None:
        with self._open, suppress(Exception):  # the cluster may be what failed
            if self._client.status == "running":
                self._client.run(end_run, self._order.run, on_error="ignore")


class _Opaque:
    """Dask would search tuples and lists for tasks and keys of its own."""

    def __init__(self, *values: Any) -> None:
        self.values = values


def _featstore_task(message: _Opaque) -> Any:
    from distributed import get_worker

    (version, paths, cache), order, task = message.values
    _check_machine(version, paths)  # this worker may have joined since the run began
    os.environ["FEATSTORE_CACHE"] = cache  # where results for a read-only store are looked for
    return carry_out(order, task, get_worker().state.nthreads)


def _check_machine(version: str, paths: list[str]) -> None:
    if version != __version__:
        raise FeatstoreError(
            f"{socket.gethostname()} has featstore {__version__}, and this command is from "
            f"{version}. Install the same version everywhere, and restart the cluster."
        )
    for path in paths:
        if not os.path.exists(path):
            shown = os.path.dirname(path) if path.endswith(_MARKER) else path
            raise FeatstoreError(
                f"The worker on {socket.gethostname()} does not see {shown} as this machine does. "
                "Use a file system that they share, under the same path."
            )


def _nearest_folder(folder: PathLike) -> Path:
    path = Path(folder).expanduser().resolve()
    return next(place for place in (path, *path.parents) if place.is_dir())
