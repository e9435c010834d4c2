"""Helper processes on this machine, reached through socket pairs and so by nobody else.

`multiprocessing` will not do: forking is unsafe once CUDA is in use, spawning runs the user's
script again, and a Dask worker may not use either.
"""

import os
import pickle
import socket
import subprocess
import sys
import threading
import traceback
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any, TypeVar

import numpy as np

from featstore.runtime.errors import FeatstoreError

R = TypeVar("R")

_ATTEMPTS = 3


class Helper:
    """A process that runs one call at a time. It starts when needed, and again if it dies."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._lock = threading.Lock()
        self._stop: weakref.finalize | None = None
        self._closed = False

    def call(self, function: Callable[..., R], *arguments: Any) -> R:
        """`function(*arguments)` over there. It must be safe to repeat."""
        for _ in range(_ATTEMPTS):
            process, stream = self._running()
            try:
                _send(stream, (function, arguments))
                failed, result = _receive(stream)
            except (EOFError, OSError, ValueError):  # the last: `close` has shut the stream
                self._end()
                continue
            if failed:
                raise result
            return result
        raise FeatstoreError(
            f"A worker process died {_ATTEMPTS} times on the same task (exit status "
            f"{process.returncode}), perhaps for lack of memory. Finished work is kept."
        )

    def close(self) -> None:
        """End the process, even in the middle of a call."""
        self._closed = True
        self._end()

    def _end(self) -> None:
        with self._lock:
            if self._stop:
                self._stop()

    def _running(self) -> tuple[subprocess.Popen, IO[bytes]]:
        with self._lock:
            if self._closed:
                raise FeatstoreError("The run has ended.")
            if not (self._stop and self._stop.alive):
                ours, theirs = socket.socketpair()
                settings = {"PYTHONPATH": os.pathsep.join(sys.path)}
                settings["OMP_NUM_THREADS"] = str(self._threads)
                with ours, theirs:
                    self._process = subprocess.Popen(
                        [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                        stdin=subprocess.PIPE,
                        pass_fds=[theirs.fileno()],
                        env=os.environ | settings,
                        process_group=0,  # Ctrl-C is for the parent, which then ends this one
                    )
                    self._stream: Any = ours.makefile("rwb", buffering=2**16)
                self._stop = weakref.finalize(self, _kill, self._process, self._stream)
            return self._process, self._stream


def _kill(process: subprocess.Popen, stream: Any) -> None:
    with process:
        process.kill()
    with suppress(OSError):  # a call was still being sent
        stream.close()


def _send(stream: IO[bytes], value: object) -> None:
    """Arrays follow the pickle as they are, so that they move without holding the GIL."""
    buffers: list[pickle.PickleBuffer] = []
    data = pickle.dumps(value, 5, buffer_callback=buffers.append)
    pickle.dump((data, [buffer.raw().nbytes for buffer in buffers]), stream)
    for buffer in buffers:
        stream.write(buffer.raw())
    stream.flush()


def _receive(stream: Any) -> Any:
    try:
        data, sizes = pickle.load(stream)
    except pickle.UnpicklingError as error:  # cut short
        raise EOFError from error
    buffers = [np.empty(size, np.uint8) for size in sizes]
    if [stream.readinto(buffer) for buffer in buffers] != sizes:
        raise EOFError
    return pickle.loads(data, buffers=buffers)


def _serve(descriptor: int) -> None:
    def die_with_parent() -> None:
        os.read(0, 1)
        os._exit(0)

    threading.Thread(target=die_with_parent, daemon=True).start()
    stream: Any = socket.socket(fileno=descriptor).makefile("rwb", buffering=2**16)
    while True:
        try:
            function, arguments = _receive(stream)
        except (EOFError, OSError):
            return
        try:
            outcome = False, function(*arguments)
        except Exception as error:
            error.add_note(f"In a worker process:\n{traceback.format_exc()}")
            outcome = True, error
        _send(stream, outcome)


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
