"""A bound on the bytes that a quantized model takes beside its tensors, whatever their types."""

from collections.abc import Collection

from ggufkit.container.fused import part_names
from ggufkit.container.header import alignment_of, encode_header
from ggufkit.container.model import Outline
from ggufkit.units import KIB

_LATER_KEYS = 2 * KIB  # labels, and the names of files
_FOR_A_SHARD, _FOR_AN_ENTRY = 320, 64  # bytes of header, beside a tensor's name
_FOR_A_CHANGE = 24  # in the two keys that list changed tensors
_MANIFEST, _FILE_IN_MANIFEST, _CHANGE_IN_MANIFEST = 2 * KIB, 256, 104


def overhead(model: Outline, changed: Collection[str], files: int) -> int:
    """Bounds the headers of so many files and their manifest, if these tensors get new types."""
    alignment, tensors = alignment_of(model.metadata), list(model.tensors.values())
    size = len(encode_header(model.metadata, tensors)) + _LATER_KEYS + _MANIFEST
    for tensor in tensors:
        parts = part_names(tensor.name)
        size += sum(_bytes_in(name) + _FOR_AN_ENTRY + alignment for name in parts)
        if tensor.name in changed:  # the keys and the manifest may each name it twice
            each = _FOR_A_CHANGE + _CHANGE_IN_MANIFEST
            size += sum(4 * _bytes_in(name) + each for name in parts or [tensor.name])
    return size + files * (_FOR_A_SHARD + alignment + 2 * _FILE_IN_MANIFEST)


def _bytes_in(name: str) -> int:
    return len(name.encode(errors="surrogateescape"))  # A name need not be valid UTF-8.
