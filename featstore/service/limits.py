"""The most that one request may ask. `/api/store` and docs/service.md state them."""

from featstore.images.decoding import MAX_PIXELS
from featstore.operations.searcher import MOST_K

UPLOAD_BYTES = 20 * 2**20
JSON_BYTES = 2 * 2**20
FILTER_LENGTH = 2000
LABEL_ROWS = 10_000
FEATURE_ROWS = 100_000
EVALUATION_ROWS = 100_000
GROUPS = 1000
EVALUATIONS = 4  # one runs, and the others wait

STATED = {
    "upload_bytes": UPLOAD_BYTES,
    "pixels": MAX_PIXELS,
    "json_bytes": JSON_BYTES,
    "k": MOST_K,
    "filter_length": FILTER_LENGTH,
    "label_rows": LABEL_ROWS,
    "feature_rows": FEATURE_ROWS,
    "evaluation_rows": EVALUATION_ROWS,
    "groups": GROUPS,
    "evaluations": EVALUATIONS,
}
