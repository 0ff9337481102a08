"""Open a model, which is one GGUF file or a numbered set of shards, by reading its headers.

Opening checks that the shards belong together. The headers come from a `Location`: the local disk,
an unfinished download, or a server (see store/servers.py).
"""

import functools
import logging
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from ggufkit.container import diagnose
from ggufkit.container.header import (
    Header,
    Tensor,
    TensorShape,
    read_header,
    require_llama_cpps_limits,
)
from ggufkit.container.metadata import Keys, Kind, Metadata, Value, value_or
from ggufkit.errors import GgufkitError, ModelError
from ggufkit.units import format_size

MAX_BLOCKS = 1 << 12  # Real models reach 100.
# This key detects shards from different sets. In each shard but the first it is a short digest of
# the tensors' source. In the first it is a weighted sum of the other shards' ids.
SHARD_ID, SHARD_ID_BYTES = "ggufkit.split.id", 5
_WEIGHT, _MODULUS = 0x9E3779B97F4A7C15, 1 << 64  # Shard n's weight is _WEIGHT to the nth.
_SPLIT_KEYS = {"split.no": Kind.U16, "split.count": Kind.U16, "split.tensors.count": Kind.I32}
SPLIT_KINDS = {**_SPLIT_KEYS, SHARD_ID: Kind.U64}
_SHARD_NAME = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf", re.DOTALL)
# These recognize image and video models. Some converters write no keys, so tensor names count too.
_DIFFUSION_ARCHS = re.compile(r"aura|cosmos|flux|hidream|hyvid|ltxv|lumina|qwen_image|sd[\dx]|wan")
_DIFFUSION_TENSORS = re.compile(
    r"(^|\.)(diffusion_model|first_stage_model|(double|single|joint|input)_blocks"
    r"|time_embed(ding)?|time_text_embed|t_embedder)\."
)
_LLAMA_CPP_TENSORS = re.compile(r"blk\.|(per_layer_)?token_embd\.weight$")
# The suffixes that browsers and download programs give a file until it is complete.
_UNFINISHED = (".part", ".partial", ".crdownload", ".downloadInProgress")
log = logging.getLogger(__name__)


class Location:
    """Where a model's headers are read from. This base class reads complete local files.

    The subclasses, for unfinished downloads and servers, provide headers but no tensor data.
    """

    remote = False

    def has(self, path: Path) -> bool:
        return path.exists()

    def missing(self, path: Path) -> GgufkitError:
        """Return the error for a file that is not there."""
        return diagnose.missing_error(path)

    def fetch(self, paths: Sequence[Path]) -> None:
        """Prefetch the headers of these files, if that is faster than reading them one by one."""

    def header(self, path: Path) -> Header:
        return read_header(path)

    def beside(self, path: Path, name: str) -> Path | None:
        """Find the file `name` next to `path`, or else next to the file that `path` links to."""
        places = (path.with_name(name), path.resolve().with_name(name))
        return next(filter(self.has, places), None)

    def download(self, paths: Sequence[Path]) -> list[str]:
        """Return the argv of a command that downloads these files, or [] if they are local."""
        return []


class PartialDownloads(Location):
    """Reads the headers of unfinished downloads, and gives each file its final name and size."""

    def has(self, path: Path) -> bool:
        return _file_on_disk(path).exists()

    def header(self, path: Path) -> Header:
        present = _file_on_disk(path)
        header = read_header(present, as_finished=path)
        if (size := present.stat().st_size) < header.file_size:
            log.warning(
                "%s is cut off, at %s of %s. This goes by its header: finish the download before "
                "you run it",
                *(present, format_size(size), format_size(header.file_size)),
            )
        return header


def final_name(path: Path) -> Path:
    """Return the name that a download will have once it is finished."""
    final = path.with_name(path.stem) if path.suffix in _UNFINISHED else path
    return final if final.suffix == ".gguf" and _file_on_disk(final) == path else path


def downloads_in(folder: Path, pattern: str) -> list[Path]:
    """Glob a folder, including unfinished downloads, which are listed under their final names."""
    found = (path for suffix in ("", *_UNFINISHED) for path in folder.glob(pattern + suffix))
    return sorted({final_name(path) for path in found if not path.is_dir()})


def _file_on_disk(path: Path) -> Path:
    """Return the file that holds the bytes downloaded so far: `path`, `path`.part or the like."""
    if path.is_file() and path.stat().st_size:  # Firefox keeps an empty placeholder at `path`.
        return path
    unfinished = (path.with_name(path.name + suffix) for suffix in _UNFINISHED)
    return next(filter(Path.exists, unfinished), path)


class Structure:
    """The base of `Model` and `PlannedModel`, for code that needs only metadata and shapes."""

    if TYPE_CHECKING:

        @property
        def path(self) -> Path: ...
        @property
        def metadata(self) -> Metadata: ...
        @property
        def tensors(self) -> Mapping[str, TensorShape]: ...

    @property
    def keys(self) -> Keys:
        return Keys(self.path, self.metadata)

    @property
    def architecture(self) -> str:
        return self.keys.text("general.architecture", "unknown")

    @property
    def parameters(self) -> Keys:
        """The hyperparameters: the keys that start with the architecture's name, as in `llama.`."""
        return self.keys.under(self.architecture)


@dataclass(frozen=True)
class PlannedModel(Structure):
    """The metadata and tensor shapes of an output that has not been written yet."""

    path: Path
    metadata: Metadata
    tensors: Mapping[str, TensorShape]


@dataclass(frozen=True)
class Model(Structure):
    """An existing model, as the parsed headers of its shards."""

    shards: tuple[Header, ...]
    location: Location = field(default_factory=Location, compare=False, repr=False)

    @property
    def path(self) -> Path:
        """The path of the first shard, which is the file to give to llama.cpp."""
        return self.shards[0].path

    @property
    def metadata(self) -> Metadata:
        return self.shards[0].metadata

    @functools.cached_property
    def tensors(self) -> Mapping[str, Tensor]:
        return {tensor.name: tensor for shard in self.shards for tensor in shard.tensors}


def stem_of(path: Path) -> str:
    """Return a file's name without `.gguf` and without a shard number."""
    match = _SHARD_NAME.fullmatch(path.name)
    return match[1] if match else path.name.removesuffix(".gguf")


def shard_paths(main: Path, count: int) -> list[Path]:
    """Return the paths NAME-00001-of-0000N.gguf and so on, or just `main` if `count` is 1."""
    if count == 1:
        return [main]
    return [main.with_name(f"{stem_of(main)}-{i + 1:05}-of-{count:05}.gguf") for i in range(count)]


def first_shard(path: Path) -> Path:
    """Return the path of the first shard of a file's set, based only on the file's name."""
    match = _SHARD_NAME.fullmatch(path.name)
    return shard_paths(path, int(match[3]))[0] if match and int(match[3]) else path


def split_keys(number: int, count: int, tensors: int) -> dict[str, Value]:
    """Return llama.cpp's `split.*` keys for shard `number` (from 0) of `count`."""
    items = zip(_SPLIT_KEYS.items(), (number, count, tensors), strict=True)
    return {key: Value.of(kind, item) for (key, kind), item in items}


def shard_id(shard: Header) -> int:
    """Return a shard's `ggufkit.split.id`, or 0 if it is absent or stale.

    llama.cpp's tools copy the first shard's keys into any set that they write, and append the
    `split.*` keys afterwards. So an id that comes before `split.count` belongs to another set.
    """
    keys = [key for key in shard.metadata if key in ("split.count", SHARD_ID)]
    return shard.keys.integer(SHARD_ID) if keys == ["split.count", SHARD_ID] else 0


def sum_of_ids(ids: Iterable[int]) -> int:
    """Return the id that the first shard holds, given the ids of the later shards in order."""
    return sum(each * pow(_WEIGHT, n, _MODULUS) for n, each in enumerate(ids, 1)) % _MODULUS


def open_model(path: Path, location: Location | None = None) -> Model:
    """Open a model, given any of its shards. The others are found by name in the same folder.

    Symlinks are not resolved first, so shards in the Hugging Face cache find each other.
    """
    model = _open_shards(path, location or Location())
    if not foreign_kind(model.metadata, model.tensors):
        for tensor in model.tensors.values():
            require_llama_cpps_limits(tensor)
    return model


def _open_shards(path: Path, location: Location) -> Model:
    if not location.has(path):
        raise location.missing(path)
    given = location.header(path)
    count = given.keys.integer("split.count", 0)
    if count <= 1:
        return Model((given,), location)
    if count > 0xFFFF:  # llama.cpp stores it as a u16.
        raise ModelError("shard.keys", f"{path} claims {count} shards", "Download it again")
    paths = shard_paths(path, count)
    location.fetch(paths)
    if absent := [each.name for each in paths if not location.has(each)]:
        renamed = "" if path in paths else " It seems to have been renamed."
        raise ModelError(
            "shard.missing",
            f"{path} is one of {count} shards, and llama.cpp finds them by name.{renamed} "
            f"Expected: {', '.join(each.name for each in paths)}. Missing: {', '.join(absent)}",
            "Download them, or give them these names",
        )
    shards = (given if each == path else location.header(each) for each in paths)
    model = Model(tuple(shards), location)
    _check_shards(model)
    return model


def _check_shards(model: Model) -> None:
    remedy = "The shards are mixed up: download the whole set again"
    seen: set[str] = set()
    for number, shard in enumerate(model.shards):
        found = shard.keys.integer("split.no"), shard.keys.integer("split.count", len(model.shards))
        if found != (number, len(model.shards)):
            cause = f"{shard.path} calls itself shard {found[0] + 1} of {found[1]}"
            raise ModelError("shard.keys", cause, remedy)
        for tensor in shard.tensors:
            if tensor.name in seen:
                raise ModelError("shard.tensors", f"{shard.path} repeats {tensor.name}", remedy)
            seen.add(tensor.name)
    if (declared := model.keys.integer("split.tensors.count")) != len(seen):
        cause = f"{model.path} declares {declared} tensors, but its shards hold {len(seen)}"
        raise ModelError("shard.tensors", cause, remedy)
    _check_shard_ids(model)


def _check_shard_ids(model: Model) -> None:
    """Refuse shards that were not written together. If only one is foreign, name it.

    The first shard stores sum(id[n] * weight[n]) mod 2^64. If only shard n was replaced, that sum
    is off by weight[n] * (new id - old id). Ids have just 40 bits, so dividing the discrepancy by
    each weight in turn gives a small number only for shard n.
    """
    first, *others = map(shard_id, model.shards)
    if not (excess := (sum_of_ids(others) - first) % _MODULUS):
        return
    which, remedy = f"the shards of {model.path}", "Download or write the whole set again"
    for number, shard in enumerate(model.shards[1:], 1):
        difference = excess * pow(_WEIGHT, -number, _MODULUS) % _MODULUS
        if min(difference, _MODULUS - difference) < 1 << (8 * SHARD_ID_BYTES):
            which, remedy = f"{shard.path} and {model.path.name}", "Get both from one release"
    raise ModelError(
        "shard.foreign",
        f"{which} were not written together, so they would give wrong answers. One is from "
        "another model, or links to a file that has been replaced",
        remedy,
    )


def foreign_kind(metadata: Metadata, tensors: Collection[str]) -> str | None:
    """Return "diffusion" or "other" for a GGUF file not meant for llama.cpp, and otherwise None.

    One typical key or tensor name is enough for None, so that a damaged model is not taken for
    another program's file.
    """
    architecture = value_or(metadata, "general.architecture", "")
    declared = value_or(metadata, "general.type", "")
    if (
        declared in ("adapter", "mmproj", "imatrix")
        or architecture == "clip"
        or f"{architecture}.block_count" in metadata
        or "tokenizer.ggml.model" in metadata
        or any(map(_LLAMA_CPP_TENSORS.match, tensors))
    ):
        return None
    named = _DIFFUSION_ARCHS.match(architecture) or declared == "diffusion"
    return "diffusion" if named or any(map(_DIFFUSION_TENSORS.search, tensors)) else "other"


def block_counts(model: Structure) -> tuple[int, int]:
    """Return `block_count`, and that count without the multi-token prediction (MTP) blocks."""
    blocks = model.parameters.integer("block_count", 0)
    layers = blocks - model.parameters.integer("nextn_predict_layers", 0)
    if not 0 <= layers <= blocks <= MAX_BLOCKS:
        cause = f"{model.path} claims {blocks:,} blocks and {layers:,} layers"
        raise ModelError("file.limit", cause, "Download it again")
    return blocks, layers
