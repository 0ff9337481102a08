"""Turn an address on the Hugging Face hub into a list of a repository's files.

The list comes from the hub, or from its cache on this machine when the hub gives no answer.
"""

import functools
import logging
import re
import shlex
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import SplitResult, parse_qs, quote, urlsplit

import huggingface_hub as hub
import msgspec
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers

from ggufkit.container.diagnose import mask_secrets
from ggufkit.container.model import first_shard
from ggufkit.errors import InputError, UsageError
from ggufkit.store.http import LOG_IN, PATIENCE, Request, UnavailableError, get
from ggufkit.units import MIB

_HUB_HOSTS = ("huggingface.co", "www.huggingface.co", "hf.co")
# This matches ORG/REPO[@REVISION]:QUANT, which may have a kind of repository before it.
_WITH_QUANT = re.compile(r"((?:datasets/|models/|spaces/)?[^/:]+/[^/:]+):([^/:@]+)/?")
# llama.cpp's -hf takes no file with one of these in its name as the model.
_NOT_MODELS = ("imatrix", "mmproj", "mtp-", "dflash-", "eagle3-", "dspark-")
_LARGEST_LISTING = 64 * MIB
_PATIENCE_WITH_CACHE = 3  # seconds, which allow two retries
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Listing:
    """The files of one commit of a repository."""

    uri: hub.HfUri  # Its path is the file or folder that was asked for.
    commit: str
    names: list[str]
    is_whole: bool = True  # If not, the names are only those of the files in the cache.

    @property
    def wanted(self) -> list[str]:
        """The names at or under the path that was asked for, or that match it if it has a `*`."""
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
    """Parse an hf:// address or the URL of a page on the hub. Return None for any other URL.

    The second result is what follows the colon in llama.cpp's spelling, ORG/REPO:QUANT, or "".
    """
    if address.startswith(prefix := constants.HF_PROTOCOL):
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
    """Return the URL's path below the hub or its mirror, if it is a page there."""
    mirror = urlsplit(constants.ENDPOINT)
    on_mirror = (url.hostname, url.port) == (mirror.hostname, mirror.port)
    if on_mirror and url.path.startswith(f"{mirror.path}/"):
        page = url.path.removeprefix(mirror.path)
    elif url.hostname in _HUB_HOSTS:
        page = url.path
    else:
        return None
    # A mirror's server may hold plain files too, and a file's own password is sent as it is.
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
    """List a repository. With `quant`, want only the file that llama.cpp's -hf would download."""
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
    """Return the files that llama.cpp takes for models by their names, one for each shard set.

    With `quant`, return only those that have it as a word of their path, in upper or lower case.
    """
    word = rf"(?i)(^|[-./]){re.escape(quant)}[.-]" if quant else ""

    def is_model(path: Path) -> bool:
        is_other = any(mark in path.name for mark in _NOT_MODELS)
        return path.suffix == ".gguf" and path == first_shard(path) and not is_other

    return [name for name in names if re.search(word, name) and is_model(Path(name))]


def _list_hub_or_cache(uri: hub.HfUri, quant: str) -> Listing:
    """Ask the hub, and fall back on its cache: soon, if that has all that was asked for."""
    if not (folder := _snapshot_folder(uri)):
        return _list_hub(uri, PATIENCE)
    cached = _list_cache(uri, folder)
    models = _models_among(cached.wanted, quant)
    if cached.is_whole:
        is_enough = bool(models) and all((folder / name).is_file() for name in models)
    else:
        is_enough = len(models) == 1
    try:
        return _list_hub(uri, _PATIENCE_WITH_CACHE if is_enough else PATIENCE)
    except UnavailableError as error:
        # The files that happen to be cached can stand for one model, but never for a ranking.
        if not (cached.is_whole or uri.path_in_repo in cached.names or (quant and models)):
            cached = cached.narrow_to(_only_cached_model(uri, folder, models, error))
        log.warning("%s. Meanwhile, this goes by the hub's cache: %s", error, folder)
        return cached


def _only_cached_model(uri: hub.HfUri, folder: Path, models: list[str], error: InputError) -> str:
    if not models:
        raise error
    if len(models) > 1:
        command = shlex.join(["ggufkit", "plan", *(str(folder / name) for name in models)])
        raise InputError(
            f"{error}. The hub's cache has {len(models)} of its models, and there may be more, so "
            "it cannot be ranked",
            f"To rank only those, run: {command}",
        )
    message = "%s is the only model of %s that is cached, and may not be its best"
    log.warning(message, models[0], format_address(uri))
    return models[0]


def _list_hub(uri: hub.HfUri, patience: float) -> Listing:
    url = f"{constants.ENDPOINT}/api/{uri.type}s/{uri.id}"
    if uri.revision:
        url += f"/revision/{quote(uri.revision, safe='')}"
    request = Request(url, credentials(), format_address(uri))
    _, body = get(request, _LARGEST_LISTING, threading.Event(), patience)
    try:
        info = msgspec.json.decode(body, type=_RepositoryInfo)
    except msgspec.DecodeError:
        server = mask_secrets(constants.ENDPOINT)
        cause = f"{server} does not answer as the hub does, and may ask you to sign in"
        raise UnavailableError(cause, "Check the network, and HF_ENDPOINT") from None
    return Listing(uri, info.sha, [file.rfilename for file in info.siblings])


def _snapshot_folder(uri: hub.HfUri) -> Path | None:
    """Return the folder in which the hub's cache keeps this revision, if it has any of it."""
    find = functools.partial(hub.snapshot_download, local_files_only=True, allow_patterns=[])
    try:
        return Path(find(uri.id, repo_type=uri.type, revision=uri.revision))
    except errors.LocalEntryNotFoundError:
        return None


def _list_cache(uri: hub.HfUri, folder: Path) -> Listing:
    """Return the listing that `hf download ORG/REPO` stores, or else one of the cached files."""
    try:
        tree = hub.get_cached_repo_tree(uri.id, repo_type=uri.type, revision=folder.name)
    except errors.CachedRepoTreeNotFoundError:
        files = sorted(path for path in folder.rglob("*") if path.is_file())
        names = [path.relative_to(folder).as_posix() for path in files]
        return Listing(uri, folder.name, names, is_whole=False)
    return Listing(uri, folder.name, [file.path for file in tree])
