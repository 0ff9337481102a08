"""Read and write manifests, which record what ggufkit did to a model.

A manifest is a JSON file next to each output. It lists the files with their digests, the source,
and how to undo the step. Lossy changes are also recorded in the model's GGUF metadata, so that they
are known even without the manifest.
"""

import json
import os
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec

from ggufkit.container.files import is_bare_name
from ggufkit.container.model import Model, Structure, stem_of
from ggufkit.errors import ModelError
from ggufkit.units import MIB
from ggufkit.version import __version__

FORMAT, VERSION = "ggufkit-manifest", 2  # Version 2 added undo files.
MAX_BYTES = 128 * MIB
COPY = "copy"  # the command in the manifest of a projector that was copied along with its model

REQUANTIZED_KEY = "ggufkit.requantized"  # NAME=TYPE for every lossy change so far, oldest first
GPTQ_KEY = "ggufkit.feedback"  # the names of tensors quantized with GPTQ, repeated for each time
IMATRIX_KEY = "quantize.imatrix.file"  # as llama-quantize sets it


@dataclass(frozen=True)
class FileEntry:
    name: str
    size: int
    blake3: str
    role: str = "shard"  # see `role_of`
    elsewhere: bool = False  # it was written to another folder, and is reached by a symlink

    @property
    def is_inherited(self) -> bool:
        """Whether this is an undo file carried over from an earlier step, and named by digest."""
        return self.role == "undo" and f".{self.blake3[:8]}.undo." in self.name


@dataclass(frozen=True)
class Manifest:
    """The record of one command's output, by which it can be checked, traced and undone."""

    command: str
    kind: str  # standard or paged
    exact: bool  # whether the output gives the same logits as its source
    files: list[FileEntry]
    source: list[FileEntry]
    tool: str = __version__
    options: dict[str, Any] = field(default_factory=dict)
    changed_keys: list[str] = field(default_factory=list)
    changed_tensors: list[str] = field(default_factory=list)
    errors: dict[str, Any] = field(default_factory=dict)  # the measured quantization errors
    reads: dict[str, Any] = field(default_factory=dict)  # a paged table's page reads per token
    history: list[dict[str, Any]] = field(default_factory=list)  # earlier steps, oldest first
    recipe: list[dict[str, Any]] = field(default_factory=list)  # how to rebuild each source file
    projector: str = ""  # the name of the model's multimodal projector, which lies beside it

    def encode(self) -> bytes:
        document = {"format": FORMAT, "version": VERSION, **asdict(self)}
        if not self.projector:
            del document["projector"]
        # The recipe is long and not meant for people, so it comes last, with one line per entry.
        # It replaces the closing "\n}" of the indented JSON.
        recipe = ",\n  ".join(map(json.dumps, document.pop("recipe")))
        return f'{json.dumps(document, indent=1)[:-2]},\n "recipe": [{recipe}]\n}}\n'.encode()

    @property
    def target(self) -> str:
        """The --target that the output was made for, or "" if it had none."""
        return str(self.options.get("target", ""))

    @property
    def steps(self) -> list[dict[str, Any]]:
        """The whole history of the model, with this step last."""
        step = {name: getattr(self, name) for name in ("command", "options", "exact", "tool")}
        return [*self.history, {**step, "source": self.source[0].name if self.source else None}]


def role_of(path: Path) -> str:
    """Classify a model's file by its name: shard, hot or cold (table files), undo or manifest."""
    endings = {f".{role}.ngram": role for role in ("hot", "cold", "undo")}
    endings |= {".undo.json": "undo", ".manifest.json": "manifest"}
    return next((role for end, role in endings.items() if path.name.endswith(end)), "shard")


def manifest_path(main: Path) -> Path:
    return main.with_name(f"{stem_of(main)}.manifest.json")


def described_model(path: Path, manifest: Manifest) -> Path | None:
    """Return the path of the model that the manifest at `path` describes, or None if it is gone.

    The model must be in the manifest's folder and have the same stem.
    """
    main = path.with_name(manifest.files[0].name)
    return main if manifest_path(main) == path and os.path.lexists(main) else None


def undo_files(model: Model, manifest: Manifest | None) -> dict[Path, FileEntry]:
    """Return those of the manifest's undo files that exist. Only `restore` needs them."""
    entries = (entry for entry in manifest.files if entry.role == "undo") if manifest else ()
    return {path: e for e in entries if (path := model.path.with_name(e.name)).exists()}


def manifest_of(model: Model) -> Manifest | None:
    """Return the manifest next to a model, or None if there is none or it is another model's.

    If the model and its manifest were renamed, the result lists the files by their current names.
    """
    path = manifest_path(model.path)
    if model.location.remote or not path.exists():
        return None
    manifest = read_manifest(path)
    listed = path.with_name(manifest.files[0].name)
    if listed.name == model.path.name:
        return manifest
    shards = [entry.name for entry in manifest.files if entry.role == "shard"]
    if len(shards) != len(model.shards) or described_model(path, manifest):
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
    """Parse and check the bytes of a manifest. `path` only names it in messages."""

    def damaged(cause: object) -> ModelError:
        remedy = "Download it again, or delete it"
        return ModelError("manifest.format", f"{path} is damaged ({cause})", remedy)

    if len(data) > MAX_BYTES:
        raise damaged(f"it is over {MAX_BYTES // MIB} MiB")
    try:
        document = json.loads(data)
        if document["format"] != FORMAT:
            raise damaged("another program wrote it")
        if (version := document["version"]) not in range(1, VERSION + 1):
            cause = f"{path} is a version {version} manifest"
            raise ModelError("manifest.format", cause, "Upgrade ggufkit")
        manifest = msgspec.convert(document, Manifest)
    except (ValueError, TypeError, KeyError, RecursionError, msgspec.ValidationError) as error:
        raise damaged(repr(error)) from None
    entries = manifest.files + manifest.source
    if not manifest.files or not all(is_bare_name(entry.name) for entry in entries):
        raise damaged("it must list files, by bare names and not by paths")
    return manifest


def requantized_types(model: Structure, skip: int = 0) -> dict[str, list[str]]:
    """Return, for each tensor, the types that ggufkit has quantized it to, oldest first.

    The parts of a fused tensor are listed separately. The model's first `skip` changes are omitted.
    """
    steps: dict[str, list[str]] = {}
    for entry in model.keys.texts(REQUANTIZED_KEY, [])[skip:]:
        name, _, type_name = entry.rpartition("=")
        steps.setdefault(name, []).append(type_name)
    return steps
