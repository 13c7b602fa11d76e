"""Tells one model's weights from another's, without reading them all."""

import hashlib
import json
from pathlib import Path

_SAMPLE_BYTES = 4096


def weights_fingerprint(folder: Path) -> str:
    """A hash of each tensor's name, type, shape and middle bytes. Sharding the files anew leaves it alone."""
    digests = []
    for path in folder.glob("model*.safetensors"):
        with path.open("rb") as file:
            size = min(int.from_bytes(file.read(8), "little"), path.stat().st_size)
            header = json.loads(file.read(size))
            for name in header.keys() - {"__metadata__"}:
                start, end = header[name]["data_offsets"]
                file.seek(8 + size + max(start, (start + end - _SAMPLE_BYTES) // 2))
                label = f"{name} {header[name]['dtype']} {header[name]['shape']}".encode()
                digests.append(hashlib.sha256(label + file.read(min(_SAMPLE_BYTES, end - start))).digest())
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()
