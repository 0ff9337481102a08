"""What a manifest must not hold, since it is published with its model.

The names of a user's files are left out altogether. What `restore` needs of removed or changed
values goes into an undo file instead, which stays with the owner.
"""

import base64
import functools
import itertools
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import zstandard

from ggufkit.container.header import ALIGNMENT_KEY, MAX_HEADER_BYTES
from ggufkit.container.model import stem_of
from ggufkit.errors import ModelError
from ggufkit.store.manifest import MAX_BYTES, Manifest, decode_manifest
from ggufkit.store.presets import PRESETS
from ggufkit.units import MIB

# Bytes inside JSON, as base64 of a zstd frame.


UNPACKING_ERRORS = (ValueError, TypeError, zstandard.ZstdError)


def pack(data: bytes | bytearray) -> str:
    return base64.b64encode(zstandard.compress(data)).decode()


def unpack(text: str) -> bytes:
    """Return no more than a header may hold, whatever the frame would expand to."""
    with zstandard.ZstdDecompressor().stream_reader(base64.b64decode(text)) as reader:
        blocks = iter(functools.partial(reader.read, MIB), b"")
        return b"".join(itertools.islice(blocks, MAX_HEADER_BYTES // MIB))


Entry = dict[str, Any]  # What `restore` needs of one source file; see rewrite/undo/originals.py.

UNDO_FORMAT, UNDO_VERSION = "ggufkit-undo", 1
IN_UNDO_FILE = "in_undo_file"
UNNAMED = "(private)"  # This stands in a manifest where a file's name would be.
GIVEN_TEXT = "the text that was given"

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


def options_without_names(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return a step's options, with only the names of public text and of shipped presets left."""

    def shown(option: str, value: Any) -> Any:
        if isinstance(value, list):
            return [shown(option, each) for each in value]
        if option in _TEXT_OPTIONS and options.get("public_corpus"):
            return value
        is_shipped = option in _PRESET_OPTIONS and str(value).lower() in _shipped_presets()
        return value if is_shipped else UNNAMED

    return {k: shown(k, v) if k in _FILE_OPTIONS else v for k, v in options.items()}


def _shipped_presets() -> set[str]:
    return {path.stem for path in PRESETS.glob("*.toml")}


def _history_without_names(steps: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
    return [
        {**step, "options": options_without_names(step["options"])}
        if isinstance(step.get("options"), dict)
        else dict(step)
        for step in steps
    ]


def without_names(manifest: Manifest) -> Manifest:
    """Return the manifest with no name of a file other than the model's and its sources'."""
    measured_on_text = "text" in manifest.options and "text" in manifest.reads
    return replace(
        manifest,
        options=options_without_names(manifest.options),
        history=_history_without_names(manifest.history),
        reads={**manifest.reads, "text": GIVEN_TEXT} if measured_on_text else manifest.reads,
    )


def is_publishable(manifest: Manifest) -> bool:
    return not (names_files(manifest) or any(map(is_confidential, manifest.recipe)))


def names_files(manifest: Manifest) -> bool:
    cleaned = without_names(manifest)
    return any(
        json.dumps(getattr(cleaned, part)) != json.dumps(getattr(manifest, part))
        for part in ("options", "history", "reads")
    )


def is_confidential(entry: Mapping[str, Any]) -> bool:
    """Tell whether an entry of a recipe holds anything that a step took out of the model.

    An entry that cannot be read counts as confidential.
    """
    try:
        if "bytes" in entry:  # The source's own manifest is judged by the same rules.
            return not is_publishable(decode_manifest(unpack(entry["bytes"]), Path(entry["name"])))
        removed = (key for key, *value in entry.get("keys", ()) if value)
        has_odd_bytes = any(any(unpack(gap)) for _, gap in entry.get("gaps", ()))
        return has_odd_bytes or not all(key.startswith(_LAYOUT_KEYS) for key in removed)
    except (*UNPACKING_ERRORS, ModelError, KeyError, AttributeError, RecursionError):
        return True


def split_recipe(recipe: Sequence[Entry]) -> tuple[list[Entry], bytes | None]:
    """Return the recipe for the manifest, and the contents of the undo file if one is needed."""
    published: list[Entry] = []
    withheld: list[Entry] = []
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
    recipe: list[Entry]


def read_undo_file(path: Path) -> list[Entry]:
    """Return the entries that `split_recipe` withheld from a manifest."""
    try:
        with open(path, "rb") as file:
            stored = msgspec.convert(json.loads(file.read(MAX_BYTES)), _UndoFile)
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        message = f"{path} is damaged ({error}). Use the undo file that was written with the model"
        raise ModelError("manifest.recipe", message) from None
    if (stored.format, stored.version) != (UNDO_FORMAT, UNDO_VERSION):
        message = f"{path} is in version {stored.version} of {stored.format}. Upgrade ggufkit"
        raise ModelError("manifest.recipe", message)
    return stored.recipe
