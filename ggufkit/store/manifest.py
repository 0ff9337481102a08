"""The manifest beside each output: what it is, what it came from, and how to undo it."""

import json
import os
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec

from ggufkit.container.files import is_bare_name
from ggufkit.container.model import Model, Structure, stem_of
from ggufkit.errors import ModelError
from ggufkit.units import MIB
from ggufkit.version import __version__

FORMAT, VERSION = "ggufkit-manifest", 2  # From version 2 on, it may defer to an undo file.
MAX_BYTES = 128 * MIB


@dataclass(frozen=True)
class FileEntry:
    name: str
    size: int
    blake3: str
    role: str = "shard"
    elsewhere: bool = False  # it was written to another folder, and is reached by a symlink

    @property
    def is_inherited(self) -> bool:
        """Whether it is an earlier step's undo file, which is named after its digest."""
        return self.role == "undo" and f".{self.blake3[:8]}.undo." in self.name


@dataclass(frozen=True)
class Manifest:
    command: str
    kind: str
    exact: bool
    files: list[FileEntry]
    source: list[FileEntry]
    tool: str = __version__
    options: dict[str, Any] = field(default_factory=dict)
    changed_keys: list[str] = field(default_factory=list)
    changed_tensors: list[str] = field(default_factory=list)
    errors: dict[str, Any] = field(default_factory=dict)
    reads: dict[str, Any] = field(default_factory=dict)
    history: list[dict[str, Any]] = field(default_factory=list)  # earlier steps, oldest first
    recipe: list[dict[str, Any]] = field(default_factory=list)  # see rewrite/undo/originals.py

    def encode(self) -> bytes:
        document = {"format": FORMAT, "version": VERSION, **asdict(self)}
        recipe = ",\n  ".join(map(json.dumps, document.pop("recipe")))  # long, and not for people
        return f'{json.dumps(document, indent=1)[:-2]},\n "recipe": [{recipe}]\n}}\n'.encode()

    @property
    def steps(self) -> list[dict[str, Any]]:
        """The whole history, this step included."""
        own = {name: getattr(self, name) for name in ("command", "options", "exact", "tool")}
        return [*self.history, {**own, "source": self.source[0].name if self.source else None}]


def role_of(path: Path) -> str:
    endings = {f".{role}.ngram": role for role in ("hot", "cold", "undo")}
    endings |= {".undo.json": "undo", ".manifest.json": "manifest"}
    return next((role for end, role in endings.items() if path.name.endswith(end)), "shard")


def manifest_path(main: Path) -> Path:
    return main.with_name(f"{stem_of(main)}.manifest.json")


def present_owner(path: Path, manifest: Manifest) -> Path | None:
    """The main file that the manifest at `path` lists, if it is there and still has that stem."""
    main = path.with_name(manifest.files[0].name)
    return main if manifest_path(main) == path and os.path.lexists(main) else None


def undo_files(model: Model, manifest: Manifest | None) -> dict[Path, FileEntry]:
    """Those that the manifest lists, and that are there: running the model needs none."""
    entries = (entry for entry in manifest.files if entry.role == "undo") if manifest else ()
    return {path: e for e in entries if (path := model.path.with_name(e.name)).exists()}


def manifest_of(model: Model) -> Manifest | None:
    """The manifest beside the model, unless it describes another model of the same stem.

    If the model and its manifest were renamed, it lists the files under their present names.
    """
    path = manifest_path(model.path)
    if model.shelf.remote or not path.exists():
        return None
    manifest = read_manifest(path)
    listed = path.with_name(manifest.files[0].name)
    if listed.name == model.path.name:
        return manifest
    shards = [entry.name for entry in manifest.files if entry.role == "shard"]
    if len(shards) != len(model.shards) or present_owner(path, manifest):
        return None
    names = {old: shard.path.name for old, shard in zip(shards, model.shards, strict=True)}
    for entry in manifest.files:
        renamed = stem_of(model.path) + entry.name.removeprefix(stem_of(listed))
        if entry.role == "undo" and path.with_name(renamed).exists():
            names[entry.name] = renamed
    files = [replace(entry, name=names.get(entry.name, entry.name)) for entry in manifest.files]
    return replace(manifest, files=files)


def read_manifest(path: Path) -> Manifest:
    with open(path, "rb") as file:
        return decode_manifest(file.read(min(os.path.getsize(path), MAX_BYTES) + 1), path)


def decode_manifest(data: bytes, path: Path) -> Manifest:
    """`path` is what messages call it."""

    def damaged(cause: object) -> ModelError:
        message = f"{path} is damaged ({cause}). Download it again, or delete it"
        return ModelError("manifest.format", message)

    if len(data) > MAX_BYTES:
        raise damaged(f"it is over {MAX_BYTES // MIB} MiB")
    try:
        document = json.loads(data)
        if document["format"] != FORMAT:
            raise damaged("another program wrote it")
        if (version := document["version"]) not in range(1, VERSION + 1):
            message = f"{path} is a version {version} manifest. Upgrade ggufkit"
            raise ModelError("manifest.format", message)
        manifest = msgspec.convert(document, Manifest)
    except (ValueError, TypeError, KeyError, RecursionError, msgspec.ValidationError) as error:
        raise damaged(repr(error)) from None
    entries = manifest.files + manifest.source
    if not manifest.files or not all(is_bare_name(entry.name) for entry in entries):
        raise damaged("it must list files, by bare names and not by paths")
    return manifest


# What a model's own keys say was done to it.


REQUANTIZED_KEY = "ggufkit.requantized"  # NAME=TYPE for every lossy change so far, oldest first
FEEDBACK_KEY = "ggufkit.feedback"  # the name of each tensor every time that it got feedback
IMATRIX_KEY = "quantize.imatrix.file"  # as llama-quantize sets it
# Beside those under the architecture's name, the keys that llama.cpp computes with.
_STEERING = ("general.architecture", "adapter.", "xielu.", "prism.", "lilicorr.")


def requantized(model: Structure, skip: int = 0) -> dict[str, list[str]]:
    """By unfused name, the types that ggufkit gave each tensor in turn, after `skip` entries."""
    steps: dict[str, list[str]] = {}
    for entry in model.keys.texts(REQUANTIZED_KEY, [])[skip:]:
        name, _, type_name = entry.rpartition("=")
        steps.setdefault(name, []).append(type_name)
    return steps


def steering_keys(before: Structure, after: Structure, keys: Iterable[str]) -> list[str]:
    """Those of `keys` that differ, and that an engine builds its graph from. With other values
    there, the same tensors may give other logits."""
    own = (*_STEERING, f"{before.architecture}.", f"{after.architecture}.")
    return [
        k for k in keys if k.startswith(own) and before.metadata.get(k) != after.metadata.get(k)
    ]
