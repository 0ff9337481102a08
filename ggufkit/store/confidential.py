"""Keep private information out of a manifest, since the manifest is published with its model.

The names of the user's files are replaced with a placeholder. The manifest's *recipe* tells
`restore` how to rebuild each source file, and so may contain metadata that the user removed. Such
recipe entries go into an *undo file* instead, which the user does not publish.
"""

import base64
import functools
import io
import itertools
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from ggufkit.compression import zstd
from ggufkit.container.header import ALIGNMENT_KEY, MAX_HEADER_BYTES
from ggufkit.container.model import stem_of
from ggufkit.errors import ModelError
from ggufkit.presets import PRESETS
from ggufkit.store.manifest import MAX_BYTES, Manifest, decode_manifest
from ggufkit.units import MIB

RecipeEntry = dict[str, Any]  # what `restore` needs in order to rebuild one source file

UNDO_FORMAT, UNDO_VERSION = "ggufkit-undo", 1
_MALFORMED = (ValueError, TypeError, KeyError, AttributeError, RecursionError)
_TEXT_OPTIONS = ("corpus", "calibrate")
_PRESET_OPTIONS = ("target", "layout")
_FILE_OPTIONS = (
    *_TEXT_OPTIONS,
    *_PRESET_OPTIONS,
    *("text", "profile", "imatrix", "tokenizer", "tensor_type_file", "table_from", "cold_dir"),
    "types_from",
)
# Keys with these prefixes describe only how the files were laid out, so their old values stay in
# the manifest. That lets anyone who downloads a model undo its splitting or its clustering.
_LAYOUT_KEYS = (
    ALIGNMENT_KEY,
    "split.",
    "ggufkit.split.",
    "ggufkit.table.",
    "ggufkit.experts.",
    "ggufkit.plan",
    "ggufkit.private_order",
)


def pack(data: bytes | bytearray) -> str:
    """Compress bytes with zstd and encode them as base64, to be stored in a JSON recipe."""
    return base64.b64encode(zstd.compress(data)).decode()


def unpack(text: str) -> bytes:
    """Undo `pack`. The result is truncated to MAX_HEADER_BYTES, against decompression bombs."""
    with zstd.ZstdFile(io.BytesIO(base64.b64decode(text))) as reader:
        blocks = iter(functools.partial(reader.read, MIB), b"")
        return b"".join(itertools.islice(blocks, MAX_HEADER_BYTES // MIB))


def _options_without_names(options: Mapping[str, Any]) -> dict[str, Any]:
    """Redact the file names in a command's options, except public text and built-in presets."""

    def redact(option: str, value: Any) -> Any:
        if isinstance(value, list):
            return [redact(option, each) for each in value]
        if option in _TEXT_OPTIONS and (options.get("public_corpus") or value == "auto"):
            return value
        built_in = (path.stem for path in PRESETS.glob("*.toml"))
        is_built_in = option in _PRESET_OPTIONS and str(value).lower() in built_in
        return value if is_built_in else "(private)"

    return {k: redact(k, v) if k in _FILE_OPTIONS else v for k, v in options.items()}


def without_names(manifest: Manifest) -> Manifest:
    """Return a copy of the manifest with the names of corpora, profiles and the like redacted."""
    history, reads = list(map(dict, manifest.history)), dict(manifest.reads)
    for step in history:
        if isinstance(step.get("options"), dict):
            step["options"] = _options_without_names(step["options"])
    if "text" in manifest.options and "text" in reads:
        reads["text"] = "the text that was given"
    options = _options_without_names(manifest.options)
    return replace(manifest, options=options, history=history, reads=reads)


def names_files(manifest: Manifest) -> bool:
    """Tell whether the manifest holds a name that `without_names` would remove."""
    return without_names(manifest) != manifest


def is_confidential(entry: Mapping[str, Any]) -> bool:
    """Tell whether a recipe entry contains data that was removed from the model.

    That is the old value of a metadata key, non-zero padding, or a source manifest that is itself
    private. An entry that cannot be parsed counts as confidential.
    """
    try:
        if "bytes" in entry:  # This entry is a copy of the source model's manifest.
            manifest = decode_manifest(unpack(entry["bytes"]), Path(entry["name"]))
            return names_files(manifest) or any(map(is_confidential, manifest.recipe))
        # Each item is [key] if the value is unchanged, and otherwise has the old value too.
        removed = (key for key, *value in entry.get("keys", ()) if value)
        has_nonzero_padding = any(any(unpack(gap)) for _, gap in entry.get("gaps", ()))
        return has_nonzero_padding or not all(key.startswith(_LAYOUT_KEYS) for key in removed)
    except (*_MALFORMED, ModelError, zstd.ZstdError, EOFError):
        return True


def split_recipe(recipe: Sequence[RecipeEntry]) -> tuple[list[RecipeEntry], bytes | None]:
    """Move a recipe's confidential entries into an undo file, leaving placeholders.

    Return the recipe to publish, and the undo file's contents, or None if no entry was moved.
    """
    published: list[RecipeEntry] = []
    withheld: list[RecipeEntry] = []
    for entry in recipe:
        if is_confidential(entry):
            withheld.append(entry)
            entry = {"name": entry.get("name"), "in_undo_file": True}
        published.append(entry)
    document = {"format": UNDO_FORMAT, "version": UNDO_VERSION, "recipe": withheld}
    return published, f"{json.dumps(document)}\n".encode() if withheld else None


def undo_path(main: Path) -> Path:
    return main.with_name(f"{stem_of(main)}.undo.json")


class _UndoFile(msgspec.Struct):
    format: str
    version: int
    recipe: list[RecipeEntry]


def read_undo_file(path: Path) -> list[RecipeEntry]:
    """Return the entries that `split_recipe` withheld from a manifest."""
    try:
        with open(path, "rb") as file:
            stored = msgspec.convert(json.loads(file.read(MAX_BYTES)), _UndoFile)
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        remedy = "Use the undo file that was written with the model"
        raise ModelError("manifest.recipe", f"{path} is damaged ({error})", remedy) from None
    if (stored.format, stored.version) != (UNDO_FORMAT, UNDO_VERSION):
        cause = f"{path} is in version {stored.version} of {stored.format}"
        raise ModelError("manifest.recipe", cause, "Upgrade ggufkit")
    return stored.recipe
