"""Recordings, which `exec --record` has the bridge write.

"GKRECORD" | u32 version | u32 bands | 64 hex digits of binding | (u64 band, u64 hash)...
"""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ggufkit.errors import InputError
from ggufkit.ngram.geometry import Binding

MAGIC, VERSION = b"GKRECORD", 1
_HEADER = struct.Struct("<8sII32s32s")
_RECORD_BYTES, _RECORDS_AT_ONCE = 16, 1 << 20


@dataclass(frozen=True)
class Recording:
    origin: str
    binding: Binding
    bands: int

    def hashes(self) -> Iterator[NDArray[np.uint64]]:
        """[token, band]. The last step may be incomplete, after a kill; it is left out."""
        waiting = [np.empty(0, np.uint64)] * self.bands
        with open(self.origin, "rb") as file:
            file.seek(_HEADER.size)
            while data := file.read(_RECORD_BYTES * _RECORDS_AT_ONCE):
                whole = len(data) // _RECORD_BYTES
                band, hashes = np.frombuffer(data, "<u8", 2 * whole).reshape(-1, 2).T
                waiting = [np.append(old, hashes[band == i]) for i, old in enumerate(waiting)]
                tokens = min(map(len, waiting))
                if (band >= self.bands).any() or max(map(len, waiting)) - tokens > _RECORDS_AT_ONCE:
                    raise InputError(f"{self.origin} is damaged. Copy or record it again")
                yield np.stack([each[:tokens] for each in waiting], axis=1)
                waiting = [each[tokens:] for each in waiting]


def read_recording(path: Path) -> Recording | None:
    """None if the file is something else."""
    if not path.is_file():
        return None
    with open(path, "rb") as file:
        data = file.read(_HEADER.size)
    if len(data) < _HEADER.size or not data.startswith(MAGIC):
        return None
    _, version, bands, *binding = _HEADER.unpack(data)
    if version != VERSION:
        raise InputError(f"{path} is a version {version} recording. Upgrade ggufkit")
    return Recording(
        str(path), Binding(*(part.decode(errors="replace") for part in binding)), bands
    )
