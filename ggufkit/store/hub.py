"""What an address on the hub names, in the hub's spellings and in llama.cpp's."""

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

from ggufkit.container.diagnose import masked
from ggufkit.container.model import first_shard
from ggufkit.errors import InputError, UsageError
from ggufkit.store.http import LOG_IN, PATIENCE, Request, UnavailableError, get
from ggufkit.units import MIB

_HUB_HOSTS = ("huggingface.co", "www.huggingface.co", "hf.co")
# It matches ORG/REPO[@REVISION]:QUANT, which may have a kind of repository before it.
_WITH_QUANT = re.compile(r"((?:datasets/|models/|spaces/)?[^/:]+/[^/:]+):([^/:@]+)/?")
# llama.cpp's -hf takes no file with one of these in its name as the model.
_NOT_MODELS = ("imatrix", "mmproj", "mtp-", "dflash-", "eagle3-", "dspark-")
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class HubAddress:
    uri: hub.HfUri
    quant: str = ""  # what follows the colon in llama.cpp's -hf ORG/REPO:QUANT

    def __str__(self) -> str:
        return spelled(self.uri) + (f":{self.quant}" if self.quant else "")


def spelled(uri: hub.HfUri) -> str:
    return uri.to_uri().replace("//models/", "//", 1)


def hub_address(address: str) -> HubAddress | None:
    """Parses an hf:// address or that of a page on the hub. It gives None for any other URL."""
    if address.startswith(constants.HF_PROTOCOL):
        prefix = constants.HF_PROTOCOL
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
            f"{masked(address)} names no repository",
            "Write it as hf://ORG/REPO, hf://ORG/REPO/FILE or hf://ORG/REPO:QUANT",
        )
    return HubAddress(uri, quant)


def _page_on_hub(url: SplitResult) -> str | None:
    """Gives the URL's path below the hub or its mirror, if it is a page there."""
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


def models_among(names: Sequence[str], quant: str = "") -> list[str]:
    """Gives the files that llama.cpp takes for models by their names, one for each shard set.

    With `quant`, it gives only those that have it as a word of their path, in any case.
    """
    word = rf"(?i)(^|[-./]){re.escape(quant)}[.-]" if quant else ""
    paths = {name: Path(name) for name in names if re.search(word, name)}
    return [
        name
        for name, path in paths.items()
        if path.suffix == ".gguf"
        and path == first_shard(path)
        and not any(each in path.name for each in _NOT_MODELS)
    ]


def file_of_quant(address: HubAddress, names: Sequence[str]) -> str:
    """Picks the file that llama.cpp's -hf does, which is the first that matches."""
    if not (matches := models_among(names, address.quant)):
        models = ", ".join(models_among(names)) or "it has none"
        raise UsageError(
            f"{address} matches none of the repository's models ({models})",
            f"Name one of them, or rank them all: ggufkit plan {spelled(address.uri)}",
        )
    if len(matches) > 1:
        others = ", ".join(matches[1:])
        log.info("%s is %s, as for llama.cpp. It also matches %s", address, matches[0], others)
    return matches[0]


# Which files a repository has: from the hub, or from its cache when the hub gives no answer.


_LARGEST = 64 * MIB
_PATIENCE_WITH_CACHE = 3  # seconds, which allow two retries


@dataclass(frozen=True)
class Listing:
    uri: hub.HfUri  # Its path is the file or folder that was asked for.
    commit: str
    names: list[str]

    @property
    def wanted(self) -> list[str]:
        """These are the names at or under the path, or that match it if it has a `*`."""
        path = Path(self.uri.path_in_repo)
        if "*" in path.name:
            return [name for name in self.names if Path("/", name).match(f"/{path.as_posix()}")]
        return [name for name in self.names if Path(name).is_relative_to(path)]


@dataclass(frozen=True)
class _Cache:
    """What the hub's cache on this machine has of one revision."""

    folder: Path
    listing: Listing
    is_whole: bool  # `snapshot_download` stores the listing. Else it is of the cached files alone.


class _File(msgspec.Struct):
    rfilename: str


class _Info(msgspec.Struct):
    sha: str
    siblings: list[_File] = []


def credentials() -> dict[str, str]:
    """Gives the headers of a request to the hub, which hold the user's token."""
    headers = build_hf_headers(library_name="ggufkit")
    if not all(value.isascii() and value.isprintable() for value in headers.values()):
        raise InputError(
            "the hub's token has characters that no token has", f"Copy it anew: {LOG_IN}"
        )
    return headers


def listing_of(address: HubAddress) -> Listing:
    """The hub is waited for less long where the cache has all that was asked for."""
    cache = _cache_of(address.uri)
    is_enough = cache and _has_all(cache, address.quant)
    try:
        listing = _from_hub(address.uri, _PATIENCE_WITH_CACHE if is_enough else PATIENCE)
    except UnavailableError as error:
        if not cache:
            raise
        listing = cache.listing if cache.is_whole else _one_model_of(cache, address, error)
        log.warning("%s. Meanwhile, this goes by the hub's cache: %s", error, cache.folder)
    if address.quant:
        return _narrowed(listing, file_of_quant(address, listing.names))
    return listing


def _narrowed(listing: Listing, name: str) -> Listing:
    return replace(listing, uri=replace(listing.uri, path_in_repo=name))


def _from_hub(uri: hub.HfUri, patience: float) -> Listing:
    url = f"{constants.ENDPOINT}/api/{uri.type}s/{uri.id}"
    if uri.revision:
        url += f"/revision/{quote(uri.revision, safe='')}"
    reply = get(Request(url, credentials(), spelled(uri)), _LARGEST, threading.Event(), patience)
    try:
        info = msgspec.json.decode(reply.body, type=_Info)
    except msgspec.DecodeError:
        raise UnavailableError(
            f"{masked(constants.ENDPOINT)} does not answer as the hub does, and may ask you to "
            "sign in",
            "Check the network, and HF_ENDPOINT",
        ) from None
    return Listing(uri, info.sha, [file.rfilename for file in info.siblings])


def _cache_of(uri: hub.HfUri) -> _Cache | None:
    try:
        folder = Path(
            hub.snapshot_download(
                uri.id, repo_type=uri.type, revision=uri.revision, local_files_only=True,
                allow_patterns=[],
            )
        )  # fmt: skip
    except errors.LocalEntryNotFoundError:
        return None
    try:
        tree = hub.get_cached_repo_tree(uri.id, repo_type=uri.type, revision=folder.name)
    except errors.CachedRepoTreeNotFoundError:
        files = sorted(path for path in folder.rglob("*") if path.is_file())
        names = [path.relative_to(folder).as_posix() for path in files]
        return _Cache(folder, Listing(uri, folder.name, names), is_whole=False)
    return _Cache(folder, Listing(uri, folder.name, [file.path for file in tree]), is_whole=True)


def _has_all(cache: _Cache, quant: str) -> bool:
    models = models_among(cache.listing.wanted, quant)
    if not cache.is_whole:
        return len(models) == 1
    return bool(models) and all((cache.folder / name).is_file() for name in models)


def _one_model_of(cache: _Cache, address: HubAddress, error: UnavailableError) -> Listing:
    """The files that happen to be cached can stand for one model, but never for a ranking."""
    listing = cache.listing
    if address.uri.path_in_repo in listing.names:
        return listing
    if not (models := models_among(listing.wanted, address.quant)):
        raise error
    if address.quant:
        return listing
    if len(models) > 1:
        command = shlex.join(["ggufkit", "plan", *(str(cache.folder / name) for name in models)])
        raise InputError(
            f"{error}. The hub's cache has {len(models)} of its models, and there may be more, so "
            "it cannot be ranked",
            f"To rank only those, run: {command}",
        )
    log.warning(
        "%s is the only model of %s that is cached, and may not be its best", *models, address
    )
    return _narrowed(listing, models[0])
