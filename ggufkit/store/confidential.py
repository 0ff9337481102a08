"""Keep private facts out of a manifest, since it is published with its model.

The names of a user's files are left out altogether. What `restore` needs of removed or changed
values goes into an undo file instead, which stays with the owner.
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
IN_UNDO_FILE = "in_undo_file"
UNNAMED = "(private)"  # This stands in a manifest where a file's name would be.

_MALFORMED = (ValueError, TypeError, KeyError, AttributeError, RecursionError)
_TEXT_OPTIONS = ("corpus", "calibrate")
_PRESET_OPTIONS = ("target", "layout")
_FILE_OPTIONS = (
    *_TEXT_OPTIONS,
    *_PRESET_OPTIONS,
    *("text", "profile", "imatrix", "tokenizer", "tensor_type_file", "table_from", "cold_dir"),
)
# The old values of these keys describe only how files were laid out. Keeping them in the manifest
# lets anyone who downloads a model undo its splitting or its clustering.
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
    """Return bytes as text for a recipe: the base64 of a zstd frame."""
    return base64.b64encode(zstd.compress(data)).decode()


def unpack(text: str) -> bytes:
    """Undo `pack`, but return no more than a header may hold, whatever the frame expands to."""
    with zstd.ZstdFile(io.BytesIO(base64.b64decode(text))) as reader:
        blocks = iter(functools.partial(reader.read, MIB), b"")
        return b"".join(itertools.islice(blocks, MAX_HEADER_BYTES // MIB))


def _options_without_names(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return a step's options, with only the names of public text and of shipped presets left."""

    def shown(option: str, value: Any) -> Any:
        if isinstance(value, list):
            return [shown(option, each) for each in value]
        if option in _TEXT_OPTIONS and options.get("public_corpus"):
            return value
        shipped = (path.stem for path in PRESETS.glob("*.toml"))
        is_shipped = option in _PRESET_OPTIONS and str(value).lower() in shipped
        return value if is_shipped else UNNAMED

    return {k: shown(k, v) if k in _FILE_OPTIONS else v for k, v in options.items()}


def without_names(manifest: Manifest) -> Manifest:
    """Return the manifest with no name of a file other than the model's and its sources'."""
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
    """Tell whether an entry of a recipe holds anything that a step took out of the model.

    An entry that cannot be read counts as confidential.
    """
    try:
        if "bytes" in entry:  # The source's own manifest is held to the same rules.
            manifest = decode_manifest(unpack(entry["bytes"]), Path(entry["name"]))
            return names_files(manifest) or any(map(is_confidential, manifest.recipe))
        removed = (key for key, *value in entry.get("keys", ()) if value)
        has_nonzero_padding = any(any(unpack(gap)) for _, gap in entry.get("gaps", ()))
        return has_nonzero_padding or not all(key.startswith(_LAYOUT_KEYS) for key in removed)
    except (*_MALFORMED, ModelError, zstd.ZstdError, EOFError):
        return True


def split_recipe(recipe: Sequence[RecipeEntry]) -> tuple[list[RecipeEntry], bytes | None]:
    """Return the recipe for the manifest, and the contents of the undo file if one is needed."""
    published: list[RecipeEntry] = []
    withheld: list[RecipeEntry] = []
    for entry in recipe:
        if is_confidential(entry):
            withheld.append(entry)
            entry = {"name": entry.get("name"), IN_UNDO_FILE: True}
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
