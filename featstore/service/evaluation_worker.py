"""One evaluation for the service: its options as JSON on stdin, and its answer on stdout."""

import io
import json
import os
import re
import sys
from contextlib import redirect_stderr

import featstore
from featstore.runtime.tables import as_json


def main() -> None:
    os.nice(10)
    try:
        with redirect_stderr(io.StringIO()) as said:
            scores = featstore.evaluate(**json.load(sys.stdin))
    except featstore.FeatstoreError as error:
        return json.dump({"error": str(error)}, sys.stdout)
    # Progress bars share stderr with the notices, and draw each of their states after a return.
    lines = (line.rpartition("\r")[2] for line in said.getvalue().split("\n"))
    notices = [line for line in lines if line.strip() and not re.search(r"\d%\||\x1b", line)]
    json.dump({"scores": json.loads(as_json(scores)), "notices": notices}, sys.stdout)


if __name__ == "__main__":
    main()
