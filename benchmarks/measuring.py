"""What the benchmark scripts share."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from resource import RUSAGE_CHILDREN, getrusage

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))  # the plain statements and tiny models

FEATSTORE = [sys.executable, "-m", "featstore"]


def data_folder():
    if not os.environ.get("FEATSTORE_DATA"):
        sys.exit("Set FEATSTORE_DATA to the folder of real images; see docs/performance.md.")
    return Path(os.environ["FEATSTORE_DATA"]).resolve()


def timed(function, *arguments, **options):
    """The seconds that a call takes, and its result."""
    start = time.perf_counter()
    result = function(*arguments, **options)
    return time.perf_counter() - start, result


def run(*command):
    """The seconds that a whole process takes, and what it printed."""
    seconds, done = timed(subprocess.run, list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return seconds, done.stdout


def peak_megabytes():
    """This process's highest resident memory so far. Linux only."""
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


def line(what, found):
    print(f"{what:<62} {found}", flush=True)


def watched(*command, cwd=None):
    """A process's seconds, peak private megabytes, and gigabytes read from disk. Linux only."""
    blocks, peak, start = getrusage(RUSAGE_CHILDREN).ru_inblock, 0, time.perf_counter()
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(list(map(str, command)), cwd=cwd, stdout=log, stderr=log) as process,
    ):
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text().partition("RssAnon:")[2]
            peak = max(peak, int([*status.split(), 0][0]))
            time.sleep(0.02)
        if process.returncode:
            log.seek(0)
            sys.exit(f"{command} failed: {log.read()}")
    blocks = getrusage(RUSAGE_CHILDREN).ru_inblock - blocks
    return time.perf_counter() - start, peak / 1024, blocks * 512 / 1e9


def product_rate():
    """Floating-point operations a second in a large float32 matrix product, at best."""
    import torch

    from featstore.runtime.products import linear

    x, weight = torch.randn(1576, 768), torch.randn(3072, 768)
    return 2 * x.numel() * len(weight) / min(timed(linear, x, weight)[0] for _ in range(20))
