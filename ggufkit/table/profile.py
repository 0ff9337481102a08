"""Profiles, which record how a text uses a model: their file format, embedding and privacy.

A profile counts the *windows* (2,048 consecutive tokens) that contain each n-gram, and the tokens
that picked each expert. It may hold calibration results too. Its file is one zstd frame, with the
expert counts in the JSON:

    "GKPROFIL" | u32 version | u32 n | n bytes of JSON
    f32[], the imatrix data of a calibration, if the JSON gives its shapes
    blocks:  u32 n | u8 band[n] | u64 hash[n] | u32 windows[n] | u64 step[n]
             | u32 suffix[n] | u32 prefix[n]

`step` is the token offset of an n-gram's first occurrence, delta-encoded within the block, mod
2^64. `suffix` and `prefix` are 32-bit hashes (*tags*) of the two shorter n-grams inside it, or 0.
"""

import base64
import binascii
import contextlib
import functools
import io
import json
import logging
import struct
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import IO, Annotated, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from ggufkit.compression import ZSTD_MAGIC, zstd
from ggufkit.container.metadata import Kind, Value, text, u64
from ggufkit.container.model import Model, Structure
from ggufkit.errors import InputError, UsageError
from ggufkit.experts.usage import Usage
from ggufkit.quant.imatrix import Measurements
from ggufkit.table.format import PROFILE_PREFIX
from ggufkit.table.geometry import Binding, Geometry, binding_of
from ggufkit.table.model import paging_of
from ggufkit.table.recording import MAGIC as RECORDING_MAGIC
from ggufkit.table.recording import Recording
from ggufkit.units import MIB

VERSION = 3  # Version 2 added calibrations, and version 3 the `public` flag.
MAGIC = b"GKPROFIL"
MAX_JSON = 16 * MIB
MAX_NGRAMS = 1 << 33
MAX_TOKENS = 1 << 48
BLOCK_ENTRIES = 1 << 18
WINDOW = 2048  # tokens; a repeat inside one is served from the page cache, and counts once
MAX_EMBEDDED = 200_000  # n-grams in a model's metadata, which take about 3 MiB
PRIVATE_ORDER_KEY = "ggufkit.private_order"
PRIVATE_MIN_COUNT = 2  # the default --min-count for private text

_TAGS = (("suffix", "<u4"), ("prefix", "<u4"))
_COLUMNS = (("band", "u1"), ("hash", "<u8"), ("windows", "<u4"), ("first", "<u8"), *_TAGS)
ENTRY = np.dtype([("hash", "<u8"), ("first", "<u8"), ("windows", "<u4"), ("band", "<u4"), *_TAGS])
Entries = NDArray[np.void]
_PREAMBLE = struct.Struct("<8sII")
_ZSTD_OPTIONS: dict[int, int] = {
    zstd.CompressionParameter.compression_level: 1,
    zstd.CompressionParameter.checksum_flag: 1,
    zstd.CompressionParameter.nb_workers: 1,
}
_MALFORMED = (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError)
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Profile:
    """How often a text used each n-gram and each expert, and any calibration made on it.

    `entries()` streams the n-grams, most used first, so they need not fit in memory.
    """

    origin: str  # its name in messages
    binding: Binding | None  # identifies the model; None if it counts no n-grams
    bands: int
    tokens: int
    ngrams: int
    entries: Callable[[], Iterator[Entries]]
    experts: Usage | None = None
    measured: Measurements | None = None
    public: bool | None = False  # None in a file older than version 3
    min_count: int | None = None  # The --min-count that it was made with, if one was given.

    @property
    def counts_ngrams(self) -> bool:
        """False for a profile that was made only to count experts or to hold a calibration."""
        return bool(self.bands or not (self.experts or self.measured))

    def hottest(self, count: int) -> "Profile":
        """Return a profile of the `count` most used n-grams, without experts or calibration."""

        def entries() -> Iterator[Entries]:
            left = count
            for block in self.entries():
                yield block[:left]
                if (left := left - len(block)) <= 0:
                    return

        return replace(
            self, ngrams=min(count, self.ngrams), entries=entries, experts=None, measured=None
        )

    def used_at_least(self, windows: int) -> "Profile":
        """Return the profile with only the n-grams that occur in at least `windows` windows."""
        if windows == 1:
            return self

        def entries() -> Iterator[Entries]:
            blocks = (block.compress(block["windows"] >= windows) for block in self.entries())
            return filter(len, blocks)

        if not (ngrams := sum(map(len, entries()))):
            raise no_ngrams_error(self.origin, windows)
        return replace(self, ngrams=ngrams, entries=entries)


def no_ngrams_error(origin: str, min_count: int) -> InputError:
    return InputError(
        f"no n-gram of {origin} occurs in {min_count} windows of {WINDOW:,} tokens",
        "Give more text, or a lower --min-count",
    )


def require_binding(profile: Profile | Recording, model: Structure, geometry: Geometry) -> None:
    """Raise InputError unless the counts were made with this model's n-gram hash and tokenizer."""
    binding = binding_of(model, geometry)
    if profile.binding == binding and profile.bands == geometry.bands:
        return
    same_hash = profile.binding and profile.binding.hash == binding.hash
    raise InputError(
        f"{profile.origin} was made for another model: its "
        f"{'tokenizer differs' if same_hash else 'n-gram hash differs'} from that of {model.path}",
        "Make a profile for this model with `ggufkit profile`",
    )


def encode_profile(profile: Profile) -> Iterator[bytes]:
    header = {
        "binding": profile.binding and asdict(profile.binding),
        "bands": profile.bands,
        "tokens": profile.tokens,
        "ngrams": profile.ngrams,
        "experts": profile.experts and profile.experts.to_json(),
        "public": profile.public,
        "min_count": profile.min_count,
    }
    measured = profile.measured
    text = json.dumps(header | ({"measured": measured.to_json()} if measured else {})).encode()
    frame = zstd.ZstdCompressor(options=_ZSTD_OPTIONS)
    yield frame.compress(_PREAMBLE.pack(MAGIC, VERSION, len(text)) + text)
    yield from map(frame.compress, measured.data() if measured else ())
    for block in _in_blocks(profile.entries()):
        yield frame.compress(len(block).to_bytes(4, "little"))
        for name, dtype in _COLUMNS:
            column = block[name].astype(dtype)
            if name == "first":
                column = np.diff(column, prepend=np.uint64(0))
            yield frame.compress(column.data)
    yield frame.flush()


def _in_blocks(parts: Iterable[Entries]) -> Iterator[Entries]:
    """Regroup entries into equal blocks, so that the file does not depend on the memory limit."""
    rest = np.empty(0, ENTRY)
    for part in parts:
        for start in range(0, len(part), BLOCK_ENTRIES):
            more = np.ascontiguousarray(part[start : start + BLOCK_ENTRIES])
            rest = np.concatenate([rest.view(np.uint8), more.view(np.uint8)]).view(ENTRY)
            if len(rest) >= BLOCK_ENTRIES:
                yield rest[:BLOCK_ENTRIES]
                rest = rest[BLOCK_ENTRIES:]
    if len(rest):
        yield rest


def read_profile(path: Path) -> Profile:
    if not path.is_file():
        raise InputError(f"{path} is not a file", "Make a profile with `ggufkit profile`")
    return _StoredProfile(str(path), lambda: open(path, "rb")).load()


class _ProfileHeader(msgspec.Struct):
    binding: Binding | None
    bands: int
    tokens: int
    ngrams: int
    experts: Any = None
    measured: Any = None
    public: bool | None = None
    min_count: Annotated[int, msgspec.Meta(ge=1, lt=1 << 32)] | None = None


@dataclass(frozen=True)
class _StoredProfile:
    """Decodes a profile, and reopens its file for each iteration over the n-grams."""

    origin: str
    open_file: Callable[[], IO[bytes]]

    def load(self) -> Profile:
        with self._open() as (stream, text):
            try:
                header = msgspec.convert(json.loads(text), _ProfileHeader)
                experts = Usage.from_json(header.experts) if header.experts else None
                measured, size = None, 0
                if header.measured:
                    size = Measurements.size_of_data(header.measured)
                    data = b"".join(self._read_in_pieces(stream, size))
                    measured = Measurements.from_json(header.measured, data)
            except (*_MALFORMED, msgspec.ValidationError):
                raise self._damage_error("its header cannot be read") from None
        bands, tokens, ngrams = header.bands, header.tokens, header.ngrams
        if not (0 <= tokens <= MAX_TOKENS and 0 <= ngrams <= min(MAX_NGRAMS, bands * tokens)):
            raise self._damage_error(f"{ngrams:,} n-grams in {tokens:,} tokens is over the limit")
        entries = functools.partial(self._blocks, header, size)
        if measured or not ngrams:
            # Callers may never read these n-grams, and zstd verifies its checksum only at the end.
            deque(entries(), maxlen=0)
        counts = Profile(self.origin, header.binding, bands, tokens, ngrams, entries, experts)
        return replace(counts, measured=measured, public=header.public, min_count=header.min_count)

    @contextlib.contextmanager
    def _open(self) -> Iterator[tuple[zstd.ZstdFile, bytes]]:
        """Yield the stream, positioned after the JSON header, and that header's bytes."""
        name = self.origin
        foreign = InputError(f"{name} is not a profile", "Make one with `ggufkit profile`")
        with self.open_file() as file:
            if (start := file.read(8)) == RECORDING_MAGIC:
                raise InputError(f"{name} is a recording", "Give it to `ggufkit profile --merge`")
            if not start.startswith(ZSTD_MAGIC):
                raise foreign
            file.seek(0)
            try:
                stream = zstd.ZstdFile(file)
                magic, version, size = _PREAMBLE.unpack(self._read(stream, _PREAMBLE.size))
                if magic != MAGIC:
                    raise foreign
                if not 1 <= version <= VERSION:
                    raise InputError(f"{name} is a version {version} profile", "Upgrade ggufkit")
                if size > MAX_JSON:
                    raise self._damage_error("its header is over the limit")
                yield stream, self._read(stream, size)
            except (zstd.ZstdError, EOFError) as error:
                raise self._damage_error(error) from None

    def _blocks(self, header: _ProfileHeader, calibration_bytes: int) -> Iterator[Entries]:
        with self._open() as (stream, _):
            deque(self._read_in_pieces(stream, calibration_bytes), maxlen=0)  # Skip them.
            if not (left := header.ngrams):
                self._require_end(stream)
            while left:
                count = int.from_bytes(self._read(stream, 4), "little")
                if not 0 < count <= min(left, BLOCK_ENTRIES):
                    raise self._damage_error("a block has an impossible size")
                block = np.empty(count, ENTRY)
                for name, dtype in _COLUMNS:
                    size = count * np.dtype(dtype).itemsize
                    block[name] = np.frombuffer(self._read(stream, size), dtype)
                block["first"] = np.cumsum(block["first"])
                if block["band"].max() >= header.bands or block["first"].max() >= header.tokens:
                    raise self._damage_error("an n-gram is out of range")
                if not (left := left - count):  # The caller might not resume after the last block.
                    self._require_end(stream)
                yield block

    def _read(self, stream: zstd.ZstdFile, size: int) -> bytes:
        data = stream.read(size)
        if len(data) < size:
            raise self._damage_error("it ends early")
        return data

    def _read_in_pieces(self, stream: zstd.ZstdFile, size: int) -> Iterator[bytes]:
        """Read `size` bytes 1 MiB at a time, so that a corrupt size causes no large allocation."""
        return (self._read(stream, min(MIB, size - start)) for start in range(0, size, MIB))

    def _require_end(self, stream: zstd.ZstdFile) -> None:
        """Check that the frame ends here, which also makes zstd verify its checksum."""
        if stream.read(1):
            raise self._damage_error("data follows its last block")

    def _damage_error(self, cause: object) -> InputError:
        return InputError(f"{self.origin} is damaged ({cause})", "Copy or make the profile again")


def profile_keys(profile: Profile, rows_in_use: int, heads: int) -> dict[str, Value]:
    """Return the metadata that embeds a profile's most used n-grams, for reordering later."""
    return keys_embedding(profile.hottest(max(min(MAX_EMBEDDED, rows_in_use // heads), 1)))


def keys_embedding(profile: Profile) -> dict[str, Value]:
    """Return the metadata that embeds a whole profile in a model, as a base64 string."""
    assert profile.public, "a private profile is never embedded"
    data = base64.b64encode(b"".join(encode_profile(profile))).decode()
    return {
        f"{PROFILE_PREFIX}.tokens": u64(profile.tokens),
        f"{PROFILE_PREFIX}.ngrams": u64(profile.ngrams),
        f"{PROFILE_PREFIX}.data": text(data),
    }


def embedded_profile(model: Structure) -> Profile | None:
    keys = model.keys.under(PROFILE_PREFIX)
    if "data" not in keys:
        return None
    origin = f"the profile embedded in {model.path}"
    try:
        data = base64.b64decode(keys.text("data").encode(errors="replace"))
    except binascii.Error:
        raise InputError(f"{origin} is damaged", "Give --profile or --corpus instead") from None
    return _StoredProfile(origin, lambda: io.BytesIO(data)).load()


def order_keys(public: bool) -> dict[str, Value]:
    """Return the metadata that says whether the table's row order derives from private text."""
    return {PRIVATE_ORDER_KEY: Value.of(Kind.BOOL, not public)}


def has_private_order(model: Structure) -> bool:
    return model.metadata.get(PRIVATE_ORDER_KEY) not in (None, Value.of(Kind.BOOL, False))


def has_unmarked_order(model: Model) -> bool:
    """Tell whether the table was reordered by an old ggufkit, which did not record its privacy."""
    paging = None if PRIVATE_ORDER_KEY in model.metadata else paging_of(model)
    return bool(paging and paging.profiled_rows)


def sum_is_public(has_text: bool, others: Sequence[Profile | Recording], declared: bool) -> bool:
    """Tell whether the sum of a new text's counts (if `has_text`) and `others` may be published.

    The text can be reconstructed from a profile's hashes and positions. Even a row order lets
    anyone test a guess, and so extend a phrase token by token. A minimum count does not help, since
    a chat log may repeat a secret in every request. So all text is private by default.

    `declared` is `--public-corpus`. It applies to the new text if there is any, and otherwise to
    old profiles that have no `public` flag. It never makes a recording or a private profile public.
    """
    if declared and not has_text:
        if private := [other for other in others if other.public is False]:
            raise UsageError(
                f"{private[0].origin} holds private text, and --public-corpus cannot change that",
                "Leave it out, or count the text again with `ggufkit profile --public-corpus`",
            )
        return True
    not_public = [other.origin for other in others if not other.public]
    if declared and not_public:
        log.warning(
            "--public-corpus speaks for the new text alone. %s is not known to be public, so the "
            "output is private",
            not_public[0],
        )
    return (declared or not has_text) and not not_public
