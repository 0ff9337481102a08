"""Reading recordings: the n-gram hashes and expert picks that `exec --record` logs from llama.cpp.

Version 1 holds only n-gram records. Version 2 holds chunks of those records and of expert picks.
docs/format.md has both layouts. If the process was killed, its incomplete last chunk is ignored.
"""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, ClassVar

import numpy as np
from numpy.typing import NDArray

from ggufkit.errors import InputError
from ggufkit.experts.shape import RecordedModel
from ggufkit.experts.usage import Choice
from ggufkit.table.geometry import Binding

MAGIC, VERSION = b"GKRECORD", 2
_HEADER = struct.Struct("<8sII32s32s")  # magic, version, bands, and the two digests of a `Binding`
_MODEL = struct.Struct("<32sIII")  # a `RecordedModel`, from version 2 on
_CHUNK = struct.Struct("<III")  # block number, tokens, bytes of data
_NGRAMS = 0xFFFFFFFF  # in place of a block number, marks a chunk of n-gram records
_MAX_CHUNK = 1 << 26  # bytes
_RECORD_BYTES, _RECORDS_AT_ONCE = 16, 1 << 20


@dataclass(frozen=True)
class Recording:
    origin: str  # its path
    binding: Binding
    bands: int  # 0 if the model had no paged table
    model: RecordedModel | None = None  # None in version 1, which holds no experts
    public: ClassVar[bool] = False  # The user's prompts can be recovered from it.

    def hashes(self) -> Iterator[NDArray[np.uint64]]:
        """Yield the n-gram hashes as [token, band], regrouped from (band, hash) records."""
        waiting = [np.empty(0, np.uint64)] * self.bands
        for data in self._ngram_records():
            whole = len(data) // _RECORD_BYTES
            band, hashes = np.frombuffer(data, "<u8", 2 * whole).reshape(-1, 2).T
            waiting = [np.append(old, hashes[band == i]) for i, old in enumerate(waiting)]
            tokens = min(map(len, waiting))
            if (band >= self.bands).any() or max(map(len, waiting)) - tokens > _RECORDS_AT_ONCE:
                raise self._damage_error()
            yield np.stack([each[:tokens] for each in waiting], axis=1)
            waiting = [each[tokens:] for each in waiting]

    def choices(self) -> Iterator[Choice]:
        """Yield the experts that each block picked in each forward pass."""
        with open(self.origin, "rb") as file:
            if self.model:
                for block, tokens, data in self._chunks(file):
                    if block != _NGRAMS:
                        yield block, np.frombuffer(data, "<u2").reshape(tokens, -1)

    def _ngram_records(self) -> Iterator[bytes]:
        size, gathered = _RECORD_BYTES * _RECORDS_AT_ONCE, bytearray()
        with open(self.origin, "rb") as file:
            if not self.model:
                file.seek(_HEADER.size)
                yield from iter(lambda: file.read(size), b"")
                return
            for block, _, data in self._chunks(file):
                gathered += data if block == _NGRAMS else b""
                if len(gathered) >= size:
                    yield bytes(gathered)
                    gathered.clear()
        yield bytes(gathered)

    def _chunks(self, file: IO[bytes]) -> Iterator[tuple[int, int, bytes]]:
        """Yield (block number or _NGRAMS, token count, data) for each complete chunk."""
        file.seek(_HEADER.size + _MODEL.size)
        while len(head := file.read(_CHUNK.size)) == _CHUNK.size:
            block, tokens, size = _CHUNK.unpack(head)
            unit = _RECORD_BYTES if block == _NGRAMS else 2 * tokens
            if not 0 < unit <= size <= _MAX_CHUNK or size % unit:
                raise self._damage_error()
            data = file.read(size)
            if len(data) == size:
                yield block, tokens, data

    def _damage_error(self) -> InputError:
        return InputError(f"{self.origin} is damaged", "Copy or record it again")


def read_recording(path: Path) -> Recording | None:
    """Read the header of a recording. Return None if the file is not a recording."""
    if not path.is_file():
        return None
    with open(path, "rb") as file:
        data, more = file.read(_HEADER.size), file.read(_MODEL.size)
    if len(data) < _HEADER.size or not data.startswith(MAGIC):
        return None
    _, version, bands, *digests = _HEADER.unpack(data)
    binding = Binding(*(part.decode(errors="replace") for part in digests))
    if version == 1:
        return Recording(str(path), binding, bands)
    if version != VERSION:
        raise InputError(f"{path} is a version {version} recording", "Upgrade ggufkit")
    if len(more) < _MODEL.size:
        raise InputError(f"{path} is cut off", "Copy or record it again")
    architecture, *sizes = _MODEL.unpack(more)
    return Recording(str(path), binding, bands, RecordedModel(architecture.rstrip(b"\0"), *sizes))
