"""Read a model's headers from a web server or from the Hugging Face hub.

Each remote file is identified by the local path that it will have once it is downloaded. So a plan
made from a URL names the same files as a plan made after the download.
"""

import abc
import logging
import shutil
import sysconfig
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import quote, unquote, urlsplit

import huggingface_hub as hub

from ggufkit import system
from ggufkit.container.diagnose import MASK, mask_secrets
from ggufkit.container.header import Header
from ggufkit.container.model import Location, stem_of
from ggufkit.errors import GgufkitError, ModelError, UsageError
from ggufkit.store.http import AbsentError, Request, fetch_header, invalid_address
from ggufkit.store.hub import Listing, credentials, format_address, list_repository, parse_address
from ggufkit.store.manifest import manifest_path
from ggufkit.units import as_argument

_PARALLEL_FETCHES = 12
log = logging.getLogger(__name__)


class Remote(Location, abc.ABC):
    """A `Location` on a server. `named` is the future local path of what the user asked for."""

    remote = True

    def __init__(self, named: Path) -> None:
        self.named = named
        self._fetched: dict[Path, Future[Header]] = {}

    @abc.abstractmethod
    def address(self, path: Path) -> str:
        """Return the file's URL or hf:// address for display, with its secrets masked."""

    @abc.abstractmethod
    def request(self, path: Path) -> Request:
        """Return the request that fetches the file."""

    def listed(self) -> list[Path]:
        """Return the files at or under `named`."""
        return [self.named]

    def cached(self, path: Path) -> Path | None:
        """Return the path of a complete local copy of the file, if there is one."""
        return None

    def fetch(self, paths: Sequence[Path]) -> None:
        """Fetch the headers of these files in parallel.

        The error for a damaged or absent file is deferred until `header` is called for it. Any
        other failure is raised at once, and the remaining requests are cancelled.
        """
        cancel = threading.Event()
        with ThreadPoolExecutor(_PARALLEL_FETCHES) as pool:
            try:
                started = {
                    path: pool.submit(fetch_header, self.request(path), path, cancel)
                    for path in paths
                    if path not in self._fetched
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


class WebServer(Remote):
    """A file at any URL, and the files in the same folder. The Hugging Face token is never sent."""

    def __init__(self, url: str) -> None:
        self._url = urlsplit(url)
        name = PurePosixPath(unquote(self._url.path)).name
        if not name or name == ".." or self._url.path.endswith("/"):
            raise UsageError(
                f"{mask_secrets(url)} names no file, and only the hub's folders can be listed",
                "Give the address of a GGUF file, or hf://ORG/REPO",
            )
        super().__init__(Path(stem_of(Path(name)), name))

    def address(self, path: Path) -> str:
        return mask_secrets(self._url_of(path))

    def request(self, path: Path) -> Request:
        return Request(self._url_of(path), {}, self.address(path))

    def has(self, path: Path) -> bool:
        self.fetch([path])
        return not isinstance(self._fetched[path].exception(), AbsentError)

    def download(self, paths: Sequence[Path]) -> list[str]:
        if MASK in self.address(self.named):
            remedy = f"To download the model, put it back in place of {MASK}"
            log.info("the address's password or query is not shown. %s", remedy)
        files = (arg for path in paths for arg in ("-o", as_argument(path), self.address(path)))
        # To Windows PowerShell, a plain `curl` is a command of its own.
        curl = "curl.exe" if system.name() == "windows" else "curl"
        return [curl, "-fLg", "-C", "-", "--create-dirs", *files]

    def _url_of(self, path: Path) -> str:
        if path == self.named:
            return self._url.geturl()
        sibling = f"{self._url.path.rpartition('/')[0]}/{quote(path.name)}"
        return self._url._replace(path=sibling).geturl()


class Repository(Remote):
    """One commit of a repository on the hub."""

    def __init__(self, listing: Listing) -> None:
        self._folder = Path(listing.uri.id.rpartition("/")[2])
        super().__init__(self._folder / listing.uri.path_in_repo)
        self.uri, self.commit, self._wanted = listing.uri, listing.commit, listing.wanted
        self.names = {self._folder / name: name for name in listing.names}  # in the repository
        self._credentials, self.is_complete = credentials(), listing.is_complete
        # These keyword arguments select this commit in huggingface_hub's functions.
        self.version: dict[str, Any] = {"repo_type": self.uri.type, "revision": self.commit}

    def address(self, path: Path) -> str:
        return format_address(replace(self.uri, path_in_repo="/".join(path.parts[1:])))

    def request(self, path: Path) -> Request:
        url = hub.hf_hub_url(self.uri.id, self.names[path], **self.version)
        return Request(url, self._credentials, self.address(path))

    def has(self, path: Path) -> bool:
        return path in self.names

    def fetch(self, paths: Sequence[Path]) -> None:
        super().fetch(list(filter(self.has, paths)))

    def listed(self) -> list[Path]:
        return sorted(self._folder / name for name in self._wanted)

    def cached(self, path: Path) -> Path | None:
        found = hub.try_to_load_from_cache(self.uri.id, self.names[path], **self.version)
        return Path(found) if isinstance(found, str) else None

    def download(self, paths: Sequence[Path]) -> list[str]:
        """Return the `hf download` command for these files and their manifest, if there is one."""
        uri, wanted = self.uri, filter(self.has, [*paths, manifest_path(paths[0])])
        names = [self.names[path] for path in wanted]
        flags = [] if uri.type == "model" else ["--repo-type", uri.type]
        flags += ["--revision", uri.revision] if uri.revision else []
        flags += ["--local-dir", as_argument(self._folder)]
        looks_like_flag = any(name.startswith("-") for name in names)
        arguments = [*flags, "--", *names] if looks_like_flag else [*names, *flags]
        program = "hf"
        if not shutil.which("hf"):  # pipx and uv install it next to ggufkit, but not on the PATH.
            program = shutil.which("hf", path=sysconfig.get_path("scripts")) or "hf"
        return [program, "download", uri.id, *arguments]


def location_at(address: str) -> Remote:
    """Return the `Remote` for a URL or hf:// address. A repository's file list is fetched now."""
    try:
        if not (on_hub := parse_address(address)):
            return WebServer(address)
    except ValueError:  # This is how `urlsplit` refuses a host or a port.
        raise invalid_address(mask_secrets(address)) from None
    return Repository(list_repository(*on_hub))
