"""Explain why a path is not a usable GGUF file, and hide the secrets in URLs for messages."""

import glob
import os
import re
from pathlib import Path

from ggufkit import shell, system
from ggufkit.errors import GgufkitError, ModelError, UsageError
from ggufkit.units import as_argument, format_size

# This matches USER:PASSWORD@ in a URL. The second alternative is for a password that contains
# /, ? or #. It would pass for HOST:PORT/PATH, except that no port number follows the colon.
_CREDENTIALS = re.compile(r"(?<=://)([^/?#]*|[^/?#:\[]*:(?!\d*([/?#]|$)).*)@")
_HARMLESS_QUERY = re.compile(r"([\w-]+=(true|false|0|1)(&|$))*")  # such as download=true
MASK = "***"
_LEGACY_MAGICS = (b"tjgg", b"fmgg", b"lmgg", b"algg")  # GGJT, GGMF, GGML and GGLA, little-endian
_CONVERT_REMEDY = "Convert the original with llama.cpp's convert_hf_to_gguf.py, or download a GGUF"


class PlaceholderError(ModelError):
    """The file is empty, zeroed or a Git LFS pointer: the model has not been downloaded yet."""


def is_address(name: object) -> bool:
    """Tell whether `name` is an http(s):// or hf:// URL, rather than a local path.

    `huggingface.co/...` without a scheme counts too, unless a local file has that name.
    """
    if not isinstance(name, str):
        return False
    is_on_hub = re.match(r"(www\.)?(huggingface|hf)\.co/", name) and not os.path.lexists(name)
    return bool(is_on_hub or re.match(r"(hf|(?i:https?))://", name))


def mask_secrets(address: str) -> str:
    """Replace a URL's user, password and query with ***, and drop its fragment."""
    address = _CREDENTIALS.sub(f"{MASK}@", address, count=1).partition("#")[0]
    place, _, query = address.partition("?")
    return address if _HARMLESS_QUERY.fullmatch(query) else f"{place}?{MASK}"


def require_gguf(path: Path | str, start: bytes) -> None:
    """Raise ModelError unless `start`, a file's first bytes, is little-endian GGUF v2 or v3."""
    name = Path(path).name
    if re.fullmatch(r".+\.part\d+of\d+", name):
        raise _unjoined_error(path if isinstance(path, Path) else Path(name))  # A str is a URL.
    if not start.startswith(b"GGUF"):
        raise _not_gguf_error(path, start)
    version = int.from_bytes(start[4:8], "little")
    if len(start) < 8 or version in (2, 3):
        return
    if int.from_bytes(start[4:8], "big") in (1, 2, 3):
        cause, remedy = "is a big-endian GGUF file", "Download the little-endian one"
    else:
        cause = f"is GGUF version {version}, and only 2 and 3 are supported"
        remedy = _CONVERT_REMEDY
    raise ModelError("file.version", f"{path} {cause}", remedy)


def _not_gguf_error(path: Path | str, start: bytes) -> ModelError:
    """Return an error that says what the file is instead, judging by its first bytes."""

    def error(what: str, remedy: str, kind: type[ModelError] = ModelError) -> ModelError:
        return kind("file.not-gguf", f"{path} {what}", remedy)

    if not start:
        return error("is empty", "Download it again", PlaceholderError)
    if start.startswith(b"version https://git-lfs"):
        size = re.search(rb"size (\d{1,18})", start)
        real = f" ({format_size(int(size[1]))})" if size else ""
        what = f"is a Git LFS pointer, not the model{real}"
        return error(what, "Run: git lfs pull", PlaceholderError)
    if not any(start[:8]):
        what = "starts with zeros, so it is an unfinished write"
        return error(what, "Download or make it again", PlaceholderError)
    if re.match(rb"(\xef\xbb\xbf)?\s*<(!doctype|html|head|\?xml)", start, re.IGNORECASE):
        remedy = "Download it by its /resolve/ link, not /blob/"
        return error("is a web page, not the model", remedy)
    if start[:4] in _LEGACY_MAGICS:
        return error("is in the old GGML/GGJT format", _CONVERT_REMEDY)
    if start[8:10] == b'{"':
        remedy = "Name its folder, which `ggufkit quantize` converts, or download a GGUF"
        return error("is a safetensors file", remedy)
    return error("is not a GGUF file", "Name the model's .gguf file, or its folder")


def _unjoined_error(piece: Path) -> ModelError:
    """Return the error for NAME.gguf.part1of2 and the like, which must be joined with cat."""
    whole = as_argument(piece.with_suffix(""))
    command = f"cat {shell.quote(whole)}.part* > {shell.quote(whole)}"
    if system.name() == "windows":
        command = shell.join(["cmd", "/c", "copy", "/b", f"{whole}.part*", whole])
    return ModelError(
        "file.unjoined",
        f"{piece} is one piece of a file that was cut up for upload",
        f"Join the pieces: {command}",
    )


def missing_error(path: Path) -> GgufkitError:
    """Return the error for a model's path that does not exist, with a guess at what was meant."""
    # `Path` turns the // of a URL into /, so put the second slash back.
    typed = re.sub(r"^(\w\w+):/", r"\1://", path.as_posix())
    if is_address(typed) or typed.startswith("ollama://"):
        address = shell.quote(mask_secrets(typed))
        return UsageError(
            "this takes only a model on this machine, and no address",
            f"Name its file. For where that is, or how to download it, run: ggufkit plan {address}",
        )
    if "://" in typed:
        return UsageError(
            f"{mask_secrets(typed)} is no file, and no kind of address that ggufkit reads",
            "Download the model, and name its file",
        )
    if pieces := sorted(path.parent.glob(f"{glob.escape(path.name)}.part*of*")):
        return _unjoined_error(pieces[0])
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+:\w+", typed):  # llama.cpp's ORG/REPO:QUANT
        remedy = f"For a repository on the hub, write hf://{typed}"
        return UsageError(f"{path} does not exist", remedy)
    if path.is_symlink():
        return UsageError(f"{path} links to {path.readlink()}, which is gone", "Download it again")
    return UsageError(f"{path} does not exist", "Name a GGUF file or the folder that holds it")
