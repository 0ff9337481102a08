"""Find private data that a release would leak: the user's text, removed metadata and local paths.

Each finding says how to clean the file. These checks apply to files from other tools too.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ggufkit import shell
from ggufkit.container.files import File
from ggufkit.container.header import Header
from ggufkit.container.metadata import Kind, Value, to_text
from ggufkit.container.model import Model
from ggufkit.errors import Finding, GgufkitError
from ggufkit.paths import has_local_path
from ggufkit.store.confidential import is_confidential, names_files
from ggufkit.store.locate import is_gguf_name
from ggufkit.store.manifest import Manifest, manifest_path, read_manifest
from ggufkit.table.format import PROFILE_PREFIX
from ggufkit.table.geometry import binding_of, read_geometry
from ggufkit.table.profile import (
    Profile,
    embedded_profile,
    has_private_order,
    has_unmarked_order,
    read_profile,
)
from ggufkit.table.recording import MAGIC as RECORDING_MAGIC
from ggufkit.units import as_argument

# Vocabularies and chat templates often contain strings that look like paths, and leak nothing.
_TOKENIZER_KEYS = re.compile(
    r"tokenizer\.(ggml\.(tokens|merges)|chat_template.*|huggingface|rwkv).*"
)
# These keys are known to hold file names, so even a relative path in one counts as a leak.
_FILE_KEYS = ("imatrix.datasets", "quantize.imatrix.file", "quantize.imatrix.dataset")
# ggufkit's hidden temporary files are named .NAME.ggufkit-SUFFIX. Two suffixes leak nothing:
# "lock", and "lent", which marks a file that --link symlink points at.
_TEMPORARY_NAME = re.compile(r"\..*\.ggufkit-(?!lent\Z|lock\Z)[a-z-]+", re.DOTALL)


def check_model(model: Model, manifest: Manifest | None) -> Iterator[Finding]:
    for shard in model.shards:
        yield from _paths_in_keys(model, shard)
    yield from _private_text(model)
    if manifest and (cause := _manifest_leak(manifest)):
        yield Finding(
            "private.manifest",
            f"{manifest_path(model.path)} {cause}. Clean it, keeping what `restore` needs in an "
            f"undo file, with `ggufkit validate {_quoted(model.path)} --write-manifest --force`",
        )


def check_other_file(path: Path) -> Iterator[Finding]:
    """Report a leak in a file or hidden folder of a release that is not part of any model."""
    move = "Move it out of the release"
    if _TEMPORARY_NAME.fullmatch(path.name):
        message = f"{path} is left from a job that was stopped, and may hold its text and paths"
        yield Finding("private.unfinished", f"{message}. Finish that job, or delete it")
    elif not path.is_file() or is_gguf_name(path):
        return
    elif _is_recording(path):
        message = f"{path} is a recording, from which its prompts can be read back"
        yield Finding("private.recording", f"{message}. {move}")
    elif _is_private_profile(path):
        message = f"{path} is a profile of text that is not known to be public"
        remedy = f"{move}, or if the text is public, make it again with --public-corpus"
        yield Finding("private.profile", f"{message}. {remedy}")
    elif _has_folder(_legacy_imatrix_dataset(path)):
        message = f"{path} is an importance matrix that holds the local path of its text"
        remedy = "`llama-imatrix --in-file` converts it to GGUF, whose keys can be cleaned"
        yield Finding("private.path", f"{message}. {move}. {remedy}")
    elif path.name.endswith(".manifest.json") and (cause := _orphaned_manifest_leak(path)):
        yield Finding("private.manifest", f"{path} {cause}, and its model is gone. {move}")


def _paths_in_keys(model: Model, shard: Header) -> Iterator[Finding]:
    """Report keys that hold a local path. The path is not quoted, as reports may be shared."""
    keys = [key for key, value in shard.metadata.items() if _holds_path(key, value)]
    model_path = _quoted(model.path)
    if shard is not model.shards[0]:
        keys = [key for key in keys if key not in model.metadata]
        remedy = f"Join the shards, which drops such keys, with `ggufkit merge {model_path}`"
    else:
        edits = (arg for key in keys for arg in _cleaning_edit(key, shard.metadata[key]))
        remedy = f"Write a clean copy with `ggufkit repack {model_path} {shell.join(edits)}`"
    if keys:
        message = f"{shard.path} has a local path in {' and '.join(keys)}. {remedy}"
        yield Finding("private.path", message)


def _holds_path(key: str, value: Value) -> bool:
    if value.item_kind is not Kind.STRING or _TOKENIZER_KEYS.fullmatch(key):
        return False
    if key.startswith("ggufkit."):  # These hold names of tensors, base64 and JSON of figures.
        return False
    strings = value.decode() if value.kind is Kind.ARRAY else [value.decode()]
    return any(map(_has_folder if key in _FILE_KEYS else has_local_path, strings))


def _has_folder(file_name: str) -> bool:
    return bool(re.search(r"[/\\]", file_name)) and not re.match(r"(https?|hf)://", file_name)


def _cleaning_edit(key: str, value: Value) -> tuple[str, str]:
    """Return the `repack` option that removes the path from a key."""
    if key == "imatrix.datasets":  # llama-quantize refuses an importance matrix without this key.
        return "--set", f"{key}={json.dumps(['calibration'] * value.count)}"
    return "--unset", key


def _private_text(model: Model) -> Iterator[Finding]:
    """Report a table order or embedded profile from which private text could be recovered."""
    repack = f"ggufkit repack {_quoted(model.path)}"
    reorder = f"`{repack} --cluster-ngrams --corpus TEXT --public-corpus`"
    if has_private_order(model):
        yield Finding(
            "private.order",
            f"{model.path} has its table ordered by private text, which anyone could recover from "
            f"it, so it is for your own use. To publish it, order it by public text: {reorder}",
        )
        return
    try:
        profile = embedded_profile(model)
    except GgufkitError:  # The structure check reports a damaged profile.
        profile = None
    if profile and not profile.public and _is_starter_profile(profile, model):
        return
    declare = f"If that text is public, say so with `{repack} --public-corpus`"
    if has_unmarked_order(model):
        yield Finding(
            "private.order",
            f"{model.path} has its table ordered by text that is not known to be public, and that "
            f"anyone could recover from it. Order it by public text: {reorder}. {declare}",
        )
    elif profile and not profile.public:
        yield Finding(
            "private.profile",
            f"{model.path} embeds a profile of text that is not known to be public, and that "
            f"anyone could read back. Remove it with `{repack} --unset {PROFILE_PREFIX}.data`. "
            f"{declare}",
        )


def _is_starter_profile(profile: Profile, model: Model) -> bool:
    """Tell whether this is ggufkit's built-in profile, which old versions did not mark public."""
    from ggufkit.table.counting import starter_profile  # Only old files need these.
    from ggufkit.text.tokenizer import Tokenizer

    try:
        geometry = read_geometry(model)
        starter = starter_profile(geometry, binding_of(model, geometry), Tokenizer(model))
        if profile.tokens != starter.tokens or not profile.ngrams:
            return False
        embedded = np.concatenate(list(profile.entries()))
        built_in = np.concatenate(list(starter.hottest(profile.ngrams).entries()))
        return np.array_equal(embedded, built_in)
    except GgufkitError:
        return False


def _is_recording(path: Path) -> bool:
    with open(path, "rb") as file:
        return file.read(len(RECORDING_MAGIC)) == RECORDING_MAGIC


def _is_private_profile(path: Path) -> bool:
    try:
        profile = read_profile(path)
    except GgufkitError:
        return False
    return profile.public is False or (profile.public is None and profile.ngrams > 0)


def _legacy_imatrix_dataset(path: Path) -> str:
    """Return the dataset path stored in a legacy (.dat) imatrix, or "" for any other file.

    The format has no magic number. It starts with an entry count and a length-prefixed tensor name,
    and ends with the length-prefixed path."""
    with File(path) as file:
        head = file.read(0, min(file.size, 128))
        start = max(file.size - 4096, 0)
        tail = file.read(start, file.size - start)
    length = int.from_bytes(head[4:8], "little")
    if not head[8 : 8 + length].endswith(b".weight"):
        return ""
    for size in range(1, len(tail) - 4):
        if int.from_bytes(tail[-size - 4 : -size], "little") == size:
            return to_text(bytes(tail[-size:]))
    return ""


def _manifest_leak(manifest: Manifest) -> str:
    """Return a phrase that says what a manifest would leak, or "" if it is clean."""
    if any(map(is_confidential, manifest.recipe)):
        return "holds values that were removed from the model, or names of your files"
    return "holds the names of your files" if names_files(manifest) else ""


def _orphaned_manifest_leak(path: Path) -> str:
    try:
        return _manifest_leak(read_manifest(path))
    except GgufkitError:
        return ""


def _quoted(path: Path) -> str:
    return shell.quote(as_argument(path))
