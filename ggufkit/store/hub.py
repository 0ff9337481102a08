"""Parse a Hugging Face address, and list the files of the repository that it names.

The list comes from the hub's API, or from the local Hugging Face cache if the hub is unreachable.
"""

import functools
import logging
import re
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import SplitResult, parse_qs, quote, urlsplit

import huggingface_hub as hub
import msgspec
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers

from ggufkit import shell
from ggufkit.container.diagnose import mask_secrets
from ggufkit.container.model import first_shard
from ggufkit.errors import InputError, UsageError
from ggufkit.store.http import LOG_IN, MAX_TOTAL_WAIT, Request, UnavailableError, get
from ggufkit.units import MIB

_HUB_HOSTS = ("huggingface.co", "www.huggingface.co", "hf.co")
# This matches ORG/REPO[@REVISION]:QUANT, optionally preceded by the repository's type.
_WITH_QUANT = re.compile(r"((?:datasets/|models/|spaces/)?[^/:]+/[^/:]+):([^/:@]+)/?")
# llama.cpp's -hf never chooses a file with one of these in its name as the model.
_NON_MODEL_MARKERS = ("imatrix", "mmproj", "mtp-", "dflash-", "eagle3-", "dspark-")
_MAX_LISTING_BYTES = 64 * MIB
_MAX_WAIT_IF_CACHED = 3  # seconds, which allow two retries
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Listing:
    """The files of one commit of a repository."""

    uri: hub.HfUri  # Its path is the file or folder that was asked for.
    commit: str
    names: list[str]
    is_complete: bool = True  # If not, the names are only those of the files in the cache.

    @property
    def wanted(self) -> list[str]:
        """The file names at or below the requested path, or matching it if it contains a `*`."""
        path = Path(self.uri.path_in_repo)
        if "*" in path.name:
            return [name for name in self.names if Path("/", name).match(f"/{path.as_posix()}")]
        return [name for name in self.names if Path(name).is_relative_to(path)]

    def narrow_to(self, name: str) -> "Listing":
        return replace(self, uri=replace(self.uri, path_in_repo=name))


class _RepositoryFile(msgspec.Struct):
    rfilename: str


class _RepositoryInfo(msgspec.Struct):
    sha: str
    siblings: list[_RepositoryFile] = []


def format_address(uri: hub.HfUri, quant: str = "") -> str:
    """Return the short hf:// form of an address, as a user would type it."""
    return uri.to_uri().replace("//models/", "//", 1) + (f":{quant}" if quant else "")


def parse_address(address: str) -> tuple[hub.HfUri, str] | None:
    """Parse an hf:// address or the URL of a Hugging Face page. Return None for any other URL.

    The result is (uri, quant), where quant is the QUANT of llama.cpp's ORG/REPO:QUANT, or "".
    """
    prefix = constants.HF_PROTOCOL
    if address.startswith(prefix):
        location, *queries = re.split(r"\?(?=[\w-]+=)", address.removeprefix(prefix), maxsplit=1)
        query = "".join(queries)
    else:
        url = urlsplit(address if re.match(r"\w+://", address) else f"https://{address}")
        if (page := _page_on_hub(url)) is None:
            return None
        prefix, location, query = "https://huggingface.co/", page.removesuffix(".git"), url.query
    quant = ""
    if match := _WITH_QUANT.fullmatch(location):
        location, quant = match.groups()
    try:
        uri = hub.parse_hf_uri(prefix + location)
        if files := parse_qs(query).get("show_file_info"):
            uri = replace(uri, path_in_repo=files[0])
    except errors.HfUriError:
        uri = None
    if not uri or uri.is_bucket:
        raise UsageError(
            f"{mask_secrets(address)} names no repository",
            "Write it as hf://ORG/REPO, hf://ORG/REPO/FILE or hf://ORG/REPO:QUANT",
        )
    return uri, quant


def _page_on_hub(url: SplitResult) -> str | None:
    """Return the URL's path relative to the hub or its HF_ENDPOINT mirror, or None if elsewhere."""
    mirror = urlsplit(constants.ENDPOINT)
    on_mirror = (url.hostname, url.port) == (mirror.hostname, mirror.port)
    if on_mirror and url.path.startswith(f"{mirror.path}/"):
        page = url.path.removeprefix(mirror.path)
    elif url.hostname in _HUB_HOSTS:
        page = url.path
    else:
        return None
    # A .gguf is fetched as a plain URL if it is outside the hub's routes, since a mirror may serve
    # other files too, or if the URL has a password, which must be sent instead of the hub's token.
    is_page = re.search("/(resolve|blob|tree|raw)/", page) and not url.password
    return None if page.endswith(".gguf") and not is_page else page.lstrip("/")


def credentials() -> dict[str, str]:
    """Return the headers for a request to the hub, which hold the user's token."""
    headers = build_hf_headers(library_name="ggufkit")
    if not all(value.isascii() and value.isprintable() for value in headers.values()):
        cause = "the hub's token has characters that no token has"
        raise InputError(cause, f"Copy it anew: {LOG_IN}")
    return headers


def list_repository(uri: hub.HfUri, quant: str) -> Listing:
    """List a repository. With `quant`, select only the file that llama.cpp's -hf would download."""
    listing = _list_hub_or_cache(uri, quant)
    if not quant:
        return listing
    address, matches = format_address(uri, quant), _models_among(listing.names, quant)
    if not matches:
        models = ", ".join(_models_among(listing.names)) or "it has none"
        raise UsageError(
            f"{address} matches none of the repository's models ({models})",
            f"Name one of them, or rank them all: ggufkit plan {format_address(uri)}",
        )
    first, *others = matches
    if others:
        log.info(
            "%s is %s, as for llama.cpp. It also matches %s", address, first, ", ".join(others)
        )
    return listing.narrow_to(first)


def _models_among(names: Sequence[str], quant: str = "") -> list[str]:
    """Return the file names that llama.cpp would treat as models, one per set of shards.

    With `quant`, keep only paths that contain it as a delimited word, ignoring case.
    """
    word = rf"(?i)(^|[-./]){re.escape(quant)}[.-]" if quant else ""

    def is_model(path: Path) -> bool:
        is_other = any(mark in path.name for mark in _NON_MODEL_MARKERS)
        return path.suffix == ".gguf" and path == first_shard(path) and not is_other

    return [name for name in names if re.search(word, name) and is_model(Path(name))]


def _list_hub_or_cache(uri: hub.HfUri, quant: str) -> Listing:
    """List a repository through the API, or from the local cache if the hub is unreachable.

    The hub is retried only briefly if the cache has everything that was asked for.
    """
    if not (folder := _snapshot_folder(uri)):
        return _list_hub(uri, MAX_TOTAL_WAIT)
    cached = _list_cache(uri, folder)
    models = _models_among(cached.wanted, quant)
    if cached.is_complete:
        is_enough = bool(models) and all((folder / name).is_file() for name in models)
    else:
        is_enough = len(models) == 1
    try:
        return _list_hub(uri, _MAX_WAIT_IF_CACHED if is_enough else MAX_TOTAL_WAIT)
    except UnavailableError as error:
        # An incomplete listing can supply one model, but a ranking of it might miss the best.
        is_named = uri.path_in_repo in cached.names or (quant and models)
        was_converted = not models and any(name.endswith(".safetensors") for name in cached.wanted)
        if not (cached.is_complete or is_named or was_converted):
            cached = cached.narrow_to(_only_cached_model(uri, folder, models, error))
        log.warning("%s. Meanwhile, this goes by the hub's cache: %s", error, folder)
        return cached


def _only_cached_model(uri: hub.HfUri, folder: Path, models: list[str], error: InputError) -> str:
    """Return the only cached model, with a warning. Raise if there are none or several."""
    if not models:
        raise error
    if len(models) > 1:
        command = shell.join(["ggufkit", "plan", *(str(folder / name) for name in models)])
        raise InputError(
            f"{error}. The hub's cache has {len(models)} of its models, and there may be more, so "
            "it cannot be ranked",
            f"To rank only those, run: {command}",
        )
    message = "%s is the only model of %s that is cached, and may not be its best"
    log.warning(message, models[0], format_address(uri))
    return models[0]


def _list_hub(uri: hub.HfUri, max_wait: float) -> Listing:
    url = f"{constants.ENDPOINT}/api/{uri.type}s/{uri.id}"
    if uri.revision:
        url += f"/revision/{quote(uri.revision, safe='')}"
    request = Request(url, credentials(), format_address(uri))
    _, body = get(request, _MAX_LISTING_BYTES, threading.Event(), max_wait)
    try:
        info = msgspec.json.decode(body, type=_RepositoryInfo)
    except msgspec.DecodeError:
        server = mask_secrets(constants.ENDPOINT)
        cause = f"{server} does not answer as the hub does, and may ask you to sign in"
        raise UnavailableError(cause, "Check the network, and HF_ENDPOINT") from None
    return Listing(uri, info.sha, [file.rfilename for file in info.siblings])


def _snapshot_folder(uri: hub.HfUri) -> Path | None:
    """Return this revision's folder in the local Hugging Face cache, or None if it has none."""
    find = functools.partial(hub.snapshot_download, local_files_only=True, allow_patterns=[])
    try:
        return Path(find(uri.id, repo_type=uri.type, revision=uri.revision))
    except errors.LocalEntryNotFoundError:
        return None


def _list_cache(uri: hub.HfUri, folder: Path) -> Listing:
    """Return the full listing that `hf download ORG/REPO` caches, or else list the cached files."""
    try:
        tree = hub.get_cached_repo_tree(uri.id, repo_type=uri.type, revision=folder.name)
    except errors.CachedRepoTreeNotFoundError:
        files = sorted(path for path in folder.rglob("*") if path.is_file())
        names = [path.relative_to(folder).as_posix() for path in files]
        return Listing(uri, folder.name, names, is_complete=False)
    return Listing(uri, folder.name, [file.path for file in tree])
