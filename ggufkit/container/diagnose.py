"""Words for files that are not the GGUF model their name promises."""

import glob
import os
import re
import shlex
from pathlib import Path

from ggufkit.errors import GgufkitError, ModelError, UsageError
from ggufkit.units import as_argument, format_size

_PIECE = re.compile(r"(.+)\.part\d+of\d+")
_SCHEME = "(hf|(?i:https?)):"
_HUB_HOST = r"(www\.)?(huggingface|hf)\.co/"
# The second form is a password with a /, ? or # in it, which shows by not being a port.
_CREDENTIALS = re.compile(r"(?<=://)([^/?#]*|[^/?#:\[]*:(?!\d*([/?#]|$)).*)@")
_SWITCHES = re.compile(r"([\w-]+=(true|false|0|1)(&|$))*")  # such as download=true
MASK = "***"
_LEGACY_MAGICS = (b"tjgg", b"fmgg", b"lmgg", b"algg")
_CONVERT = "Convert the original with llama.cpp's convert_hf_to_gguf.py, or download a GGUF"


class PlaceholderError(ModelError):
    """The file only holds the place of a model that has not been downloaded."""


def is_address(name: object) -> bool:
    """An address on the hub may lack its scheme, unless a file has that name."""
    if not isinstance(name, str):
        return False
    is_on_hub = re.match(_HUB_HOST, name) and not os.path.lexists(name)
    return bool(is_on_hub or re.match(rf"{_SCHEME}//", name))


def masked(address: str) -> str:
    """Hides an address's user, password and query, which may be secrets, and drops its fragment."""
    address = _CREDENTIALS.sub(f"{MASK}@", address, count=1).partition("#")[0]
    place, _, query = address.partition("?")
    return address if _SWITCHES.fullmatch(query) else f"{place}?{MASK}"


def require_gguf(path: Path | str, start: bytes) -> None:
    """Raise unless `start`, the file's first bytes, opens a GGUF file that we can read."""
    if _PIECE.fullmatch(Path(path).name):
        raise _unjoined(path if isinstance(path, Path) else Path(Path(path).name))
    if not start.startswith(b"GGUF"):
        if cause := _what_holds_its_place(start):
            raise PlaceholderError("file.not-gguf", f"{path} {cause}")
        raise ModelError("file.not-gguf", f"{path} {_what_it_is(start)}")
    version = int.from_bytes(start[4:8], "little")
    if len(start) < 8 or version in (2, 3):
        return
    if int.from_bytes(start[4:8], "big") in (1, 2, 3):
        cause = "is a big-endian GGUF file. Download the little-endian one"
    else:
        cause = f"is GGUF version {version}, and only 2 and 3 are supported. {_CONVERT}"
    raise ModelError("file.version", f"{path} {cause}")


def _what_holds_its_place(start: bytes) -> str | None:
    if not start:
        return "is empty. Download it again"
    if start.startswith(b"version https://git-lfs"):
        size = re.search(rb"size (\d{1,18})", start)
        real = f" ({format_size(int(size[1]))})" if size else ""
        return f"is a Git LFS pointer, not the model{real}. Run: git lfs pull"
    if not any(start[:8]):
        return "starts with zeros, so it is an unfinished write. Download or make it again"
    return None


def _what_it_is(start: bytes) -> str:
    if re.match(rb"(\xef\xbb\xbf)?\s*<(!doctype|html|head|\?xml)", start, re.IGNORECASE):
        return "is a web page, not the model. Download it by its /resolve/ link, not /blob/"
    if start[:4] in _LEGACY_MAGICS:
        return f"is in the old GGML/GGJT format. {_CONVERT}"
    if start[8:10] == b'{"':
        return f"is a safetensors file. {_CONVERT}"
    return "is not a GGUF file. Name the model's .gguf file, or its folder"


def _unjoined(piece: Path) -> ModelError:
    whole = shlex.quote(as_argument(piece.with_suffix("")))
    return ModelError(
        "file.unjoined",
        f"{piece} is one piece of a file that was cut up for upload",
        f"Join the pieces: cat {whole}.part* > {whole}",
    )


def missing(path: Path) -> GgufkitError:
    # A path has lost one of the two slashes that followed the scheme.
    typed = re.sub(r"^(\w\w+):/", r"\1://", path.as_posix())
    if is_address(typed):
        address = shlex.quote(masked(typed))
        return UsageError(
            "only `inspect` and `plan` take an address",
            f"Download the model first, with the command that this prints: ggufkit plan {address}",
        )
    if "://" in typed:
        return UsageError(
            f"{masked(typed)} is no file, and no kind of address that ggufkit reads",
            "Download the model, and name its file",
        )
    if pieces := sorted(path.parent.glob(f"{glob.escape(path.name)}.part*of*")):
        return _unjoined(pieces[0])
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+:\w+", typed):
        return UsageError(
            f"{path} does not exist", f"For a repository on the hub, write hf://{typed}"
        )
    if path.is_symlink():
        return UsageError(f"{path} links to {path.readlink()}, which is gone", "Download it again")
    return UsageError(f"{path} does not exist", "Name a GGUF file or the folder that holds it")


def joined_shards(path: Path) -> ModelError:
    return ModelError(
        "file.joined",
        f"{path} is several shards joined with cat, but each shard is a GGUF file of its own",
        "Keep the original shards and name the first, or join them with `ggufkit merge`",
    )


def cut_off(path: Path, actual: int, expected: int | None) -> ModelError:
    wanted = "it ends inside its header" if expected is None else f"it should have {expected:,}"
    return ModelError(
        "file.truncated",
        f"{path} is cut off: it has {actual:,} bytes, and {wanted}",
        "Finish or repeat the download",
    )


def wrong_size(path: Path, tensor: str, type_name: str, expected: int, room: int) -> ModelError:
    if room < 0:
        cause = f"{tensor} is not followed by the next tensor in the list"
    else:
        effect = "overlaps the next tensor" if room < expected else "leaves a gap"
        cause = f"{tensor} takes {expected:,} bytes as {type_name} but has {room:,}, and {effect}"
    return ModelError(
        "tensor.offset",
        f"{path}: {cause}. This may be a fork's file: use that fork's tools, or a stock release",
    )
