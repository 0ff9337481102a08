"""A server's files as a shelf. Each goes by the path that its download command gives it."""

import abc
import logging
import shutil
import sysconfig
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path, PurePosixPath
from urllib.parse import quote, unquote, urlsplit

import huggingface_hub as hub

from ggufkit.container.diagnose import MASK, masked
from ggufkit.container.header import Header
from ggufkit.container.model import Location, stem_of
from ggufkit.errors import GgufkitError, ModelError, UsageError
from ggufkit.store.http import AbsentError, Request, fetch_header, invalid_address
from ggufkit.store.hub import Listing, credentials, hub_address, listing_of, spelled
from ggufkit.store.manifest import manifest_path
from ggufkit.units import as_argument

_AT_ONCE = 12  # files
log = logging.getLogger(__name__)


class Remote(Location, abc.ABC):
    """`folder` is where downloads go, and `named` the file or folder in it that was asked for."""

    remote = True

    def __init__(self, folder: Path, named: Path) -> None:
        self.folder, self.named = folder, named
        self._fetched: dict[Path, Future[Header]] = {}

    @abc.abstractmethod
    def address(self, path: Path) -> str:
        """Gives what a user would call the file, with no secret in it."""

    @abc.abstractmethod
    def request(self, path: Path) -> Request:
        """Gives the request that fetches the file."""

    def listed(self) -> list[Path]:
        """The files at or under `named`."""
        return [self.named]

    def cached(self, path: Path) -> Path | None:
        """A whole copy that is on this machine already."""
        return None

    def fetch(self, paths: Sequence[Path]) -> None:
        """That a file is damaged or absent is kept for whoever asks for its header. Any other
        failure is raised at once, and the remaining requests are given up."""
        cancel = threading.Event()
        with ThreadPoolExecutor(_AT_ONCE) as pool:
            try:
                started = {
                    path: pool.submit(fetch_header, self.request(path), path, cancel)
                    for path in paths
                    if path not in self._fetched and self._may_have(path)
                }
                for path, future in started.items():
                    if not isinstance(future.exception(), ModelError | AbsentError):
                        future.result()
                    self._fetched[path] = future
            finally:
                cancel.set()

    def header(self, path: Path) -> Header:
        self.fetch([path])
        return self._fetched[path].result()

    def missing(self, path: Path) -> GgufkitError:
        return UsageError(f"{self.address(path)} does not exist", "Check the address")

    def beside(self, path: Path, name: str) -> Path | None:
        return path.with_name(name) if self.has(path.with_name(name)) else None

    def _may_have(self, path: Path) -> bool:
        return True


class Site(Remote):
    """One file on any server, and its siblings by name. No token is sent there."""

    def __init__(self, url: str) -> None:
        self._url = urlsplit(url)
        name = PurePosixPath(unquote(self._url.path)).name
        if not name or name == ".." or self._url.path.endswith("/"):
            raise UsageError(
                f"{masked(url)} names no file, and only the hub's folders can be listed",
                "Give the address of a GGUF file, or hf://ORG/REPO",
            )
        folder = Path(stem_of(Path(name)))
        super().__init__(folder, folder / name)

    def address(self, path: Path) -> str:
        return masked(self._url_of(path))

    def request(self, path: Path) -> Request:
        return Request(self._url_of(path), {}, self.address(path))

    def has(self, path: Path) -> bool:
        self.fetch([path])
        return not isinstance(self._fetched[path].exception(), AbsentError)

    def download(self, paths: Sequence[Path]) -> list[str]:
        if MASK in self.address(self.named):
            log.info(
                "the address's password or query is not shown. To download the model, put it back "
                "in place of %s",
                MASK,
            )
        files = (word for path in paths for word in ("-o", as_argument(path), self.address(path)))
        return ["curl", "-fLg", "-C", "-", "--create-dirs", *files]

    def _url_of(self, path: Path) -> str:
        if path == self.named:
            return self._url.geturl()
        sibling = f"{self._url.path.rpartition('/')[0]}/{quote(path.name)}"
        return self._url._replace(path=sibling).geturl()


class Repository(Remote):
    """One commit of a repository on the hub."""

    def __init__(self, listing: Listing) -> None:
        folder = Path(listing.uri.id.rpartition("/")[2])
        super().__init__(folder, folder / listing.uri.path_in_repo)
        self._uri, self._commit, self._wanted = listing.uri, listing.commit, listing.wanted
        self._names = {folder / name: name for name in listing.names}
        self._credentials = credentials()

    def address(self, path: Path) -> str:
        return spelled(replace(self._uri, path_in_repo="/".join(path.parts[1:])))

    def request(self, path: Path) -> Request:
        where = {"repo_type": self._uri.type, "revision": self._commit}
        url = hub.hf_hub_url(self._uri.id, self._names[path], **where)
        return Request(url, self._credentials, self.address(path))

    def has(self, path: Path) -> bool:
        return path in self._names

    _may_have = has

    def listed(self) -> list[Path]:
        return sorted(self.folder / name for name in self._wanted)

    def cached(self, path: Path) -> Path | None:
        found = hub.try_to_load_from_cache(
            self._uri.id, self._names[path], revision=self._commit, repo_type=self._uri.type
        )
        return Path(found) if isinstance(found, str) else None

    def download(self, paths: Sequence[Path]) -> list[str]:
        """With the manifest, by which `validate` checks what arrived."""
        uri, wanted = self._uri, filter(self.has, [*paths, manifest_path(paths[0])])
        # An install by pipx or uv keeps this program off the PATH.
        own = None if shutil.which("hf") else shutil.which("hf", path=sysconfig.get_path("scripts"))
        names = [self._names[path] for path in wanted]
        flags = [] if uri.type == "model" else ["--repo-type", uri.type]
        flags += ["--revision", uri.revision] if uri.revision else []
        flags += ["--local-dir", as_argument(self.folder)]
        dashed = any(name.startswith("-") for name in names)
        words = [*flags, "--", *names] if dashed else [*names, *flags]
        return [own or "hf", "download", uri.id, *words]


def location_at(address: str) -> Remote:
    try:
        if not (on_hub := hub_address(address)):
            return Site(address)
    except ValueError:  # This is how `urlsplit` refuses a host or a port.
        raise invalid_address(masked(address)) from None
    return Repository(listing_of(on_hub))
