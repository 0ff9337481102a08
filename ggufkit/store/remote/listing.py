"""Which files a repository has: from the hub, or from its cache when the hub gives no answer."""

import logging
import shlex
import threading
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import quote

import huggingface_hub as hub
import msgspec
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers

from ggufkit.container.diagnose import masked
from ggufkit.errors import InputError
from ggufkit.store.remote.addresses import HubAddress, file_of_quant, models_among, spelled
from ggufkit.store.remote.failures import LOG_IN, UnavailableError
from ggufkit.store.remote.transfer import PATIENCE, Request, get
from ggufkit.units import MIB

_LARGEST = 64 * MIB
_PATIENCE_WITH_CACHE = 3  # seconds, which allow two retries
log = logging.getLogger(__name__)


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
            f"the hub's token has characters that no token has. Copy it anew: {LOG_IN}"
        )
    return headers


def listing_of(address: HubAddress) -> Listing:
    snapshot = _snapshot(address.uri)
    try:
        listing = _from_hub(address.uri, _PATIENCE_WITH_CACHE if snapshot else PATIENCE)
    except UnavailableError as error:
        if not snapshot:
            raise
        listing = _from_cached_listing(address.uri, snapshot.name) or _from_files(
            address, snapshot, error
        )
        log.warning("%s. Meanwhile, this goes by the hub's cache: %s", error, snapshot)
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
            "sign in. Check the network, and HF_ENDPOINT"
        ) from None
    return Listing(uri, info.sha, [file.rfilename for file in info.siblings])


def _snapshot(uri: hub.HfUri) -> Path | None:
    """Gives the cache's folder for this revision, if it has any GGUF file."""
    try:
        folder = hub.snapshot_download(
            uri.id, repo_type=uri.type, revision=uri.revision, local_files_only=True,
            allow_patterns=[],
        )  # fmt: skip
    except errors.LocalEntryNotFoundError:
        return None
    return Path(folder) if any(Path(folder).rglob("*.gguf")) else None


def _from_cached_listing(uri: hub.HfUri, commit: str) -> Listing | None:
    """`snapshot_download` stores the whole listing, even where it takes only some of the files."""
    try:
        files = hub.get_cached_repo_tree(uri.id, repo_type=uri.type, revision=commit)
    except errors.CachedRepoTreeNotFoundError:
        return None
    return Listing(uri, commit, [file.path for file in files])


def _from_files(address: HubAddress, snapshot: Path, error: UnavailableError) -> Listing:
    """The files that happen to be cached can stand for one model, but never for a ranking."""
    files = sorted(path for path in snapshot.rglob("*") if path.is_file())
    names = [path.relative_to(snapshot).as_posix() for path in files]
    listing = Listing(address.uri, snapshot.name, names)
    if address.uri.path_in_repo in names:
        return listing
    if not (models := models_among(listing.wanted, address.quant)):
        raise error
    if address.quant:
        return listing
    if len(models) > 1:
        command = shlex.join(["ggufkit", "plan", *(str(snapshot / name) for name in models)])
        raise InputError(
            f"{error}. The hub's cache has {len(models)} of its models, and there may be more, so "
            f"it cannot be ranked. To rank only those, run: {command}"
        )
    log.warning(
        "%s is the only model of %s that is cached, and may not be its best", *models, address
    )
    return _narrowed(listing, models[0])
