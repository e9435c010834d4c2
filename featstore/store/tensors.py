"""Arrays and a JSON record as one checksummed safetensors file."""

import json
from typing import Any

import numpy as np
import safetensors.numpy

from featstore.runtime.files import digest


def pack(tensors: dict[str, np.ndarray], record: dict[str, Any]) -> bytes:
    # safetensors writes an array's memory as it lies, whatever its strides.
    tensors = {name: np.ascontiguousarray(array) for name, array in tensors.items()}
    record = record | {"checksum": _checksum(tensors)}
    return safetensors.numpy.save(tensors, {"featstore": json.dumps(record)})


def unpack(data: bytes | None) -> tuple[dict[str, np.ndarray], dict[str, Any]] | None:
    """The arrays and the record; None for a file that is absent or damaged."""
    try:
        tensors = safetensors.numpy.load(data := data or b"")
        header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
        record = json.loads(header["__metadata__"]["featstore"])
        return (tensors, record) if record.pop("checksum") == _checksum(tensors) else None
    except (safetensors.SafetensorError, ValueError, KeyError):
        return None


def _checksum(tensors: dict[str, np.ndarray]) -> str:
    return digest(*(tensors[name] for name in sorted(tensors)))
