"""A server's files as a shelf. Each goes by the path that its download command gives it."""

import abc
import logging
import re
import shutil
import sysconfig
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path, PurePosixPath
from urllib.parse import quote, unquote, urlsplit

import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers

from ggufkit.container.header import Header
from ggufkit.container.model import stem_of
from ggufkit.container.shelf import Shelf
from ggufkit.errors import GgufkitError, UsageError
from ggufkit.store.manifest import manifest_path
from ggufkit.store.remote.ranges import AbsentError, UnreachableError, explained, fetch_header
from ggufkit.units import as_argument

_AT_ONCE = 12  # files
_HUB_SITES = ("https://huggingface.co/", "https://hf.co/")
log = logging.getLogger(__name__)


class Remote(Shelf, abc.ABC):
    """`folder` is where downloads go, and `named` the file or folder in it that was asked for."""

    remote = True

    def __init__(self, folder: Path, named: Path) -> None:
        self.folder, self.named = folder, named
        self._fetched: dict[Path, Future[Header]] = {}

    @abc.abstractmethod
    def address(self, path: Path) -> str:
        """What a user would call the file."""

    @abc.abstractmethod
    def source(self, path: Path) -> tuple[str, Mapping[str, str]]:
        """Its URL, and the headers of a request for it."""

    def listed(self) -> list[Path]:
        """The files at or under `named`."""
        return [self.named]

    def cached(self, path: Path) -> Path | None:
        """A whole copy that is on this machine already."""
        return None

    def fetch(self, paths: Sequence[Path]) -> None:
        """Failures are kept for whoever asks for that header. With no answer, the rest are not
        waited for."""
        with ThreadPoolExecutor(_AT_ONCE) as pool:
            wanted = [p for p in paths if p not in self._fetched and self._may_have(p)]
            started = {path: pool.submit(self._header, path) for path in wanted}
            try:
                for path, future in started.items():
                    if isinstance(future.exception(), UnreachableError):
                        future.result()
                    self._fetched[path] = future
            finally:
                pool.shutdown(cancel_futures=True)

    def header(self, path: Path) -> Header:
        self.fetch([path])
        return self._fetched[path].result()

    def missing(self, path: Path) -> GgufkitError:
        return UsageError(f"{self.address(path)} does not exist. Check the address")

    def beside(self, path: Path, name: str) -> Path | None:
        return path.with_name(name) if self.has(path.with_name(name)) else None

    def _may_have(self, path: Path) -> bool:
        return True

    def _header(self, path: Path) -> Header:
        return fetch_header(*self.source(path), path, self.address(path))


class Site(Remote):
    """One file on any server, and its siblings by name. No token is sent there."""

    def __init__(self, url: str) -> None:
        self._url = urlsplit(url)
        name = PurePosixPath(unquote(self._url.path)).name
        if not name or name == ".." or self._url.path.endswith("/"):
            raise UsageError(
                f"{url} names no file, and only the hub's folders can be listed. Give the address "
                "of a GGUF file, or hf://ORG/REPO"
            )
        folder = Path(stem_of(Path(name)))
        super().__init__(folder, folder / name)

    def address(self, path: Path) -> str:
        if path == self.named:
            return self._url.geturl()
        sibling = f"{self._url.path.rpartition('/')[0]}/{quote(path.name)}"
        return self._url._replace(path=sibling).geturl()

    def source(self, path: Path) -> tuple[str, Mapping[str, str]]:
        return self.address(path), {}

    def has(self, path: Path) -> bool:
        self.fetch([path])
        return not isinstance(self._fetched[path].exception(), AbsentError)

    def download(self, paths: Sequence[Path]) -> list[str]:
        files = (word for path in paths for word in ("-o", as_argument(path), self.address(path)))
        return ["curl", "-fLg", "-C", "-", "--create-dirs", *files]


class Repository(Remote):
    """One commit of a repository on the hub."""

    def __init__(self, uri: hub.HfUri, commit: str, names: Sequence[str]) -> None:
        folder = Path(uri.id.rpartition("/")[2])
        super().__init__(folder, folder / uri.path_in_repo)
        self._uri, self._commit = uri, commit
        self._names = {folder / name: name for name in names}
        self._credentials = build_hf_headers(library_name="ggufkit")

    def address(self, path: Path) -> str:
        return _spelt(replace(self._uri, path_in_repo="/".join(path.parts[1:])))

    def source(self, path: Path) -> tuple[str, Mapping[str, str]]:
        where = {"repo_type": self._uri.type, "revision": self._commit}
        return hub.hf_hub_url(self._uri.id, self._names[path], **where), self._credentials

    def has(self, path: Path) -> bool:
        return path in self._names

    _may_have = has

    def listed(self) -> list[Path]:
        return sorted(path for path in self._names if path.is_relative_to(self.named))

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
        flags = ["--repo-type", uri.type] * (uri.type != "model")
        flags += ["--revision", uri.revision] if uri.revision else []
        flags += ["--local-dir", as_argument(self.folder)]
        dashed = any(name.startswith("-") for name in names)
        words = [*flags, "--", *names] if dashed else [*names, *flags]
        return [own or "hf", "download", uri.id, *words]


def shelf_at(address: str) -> Remote | Path:
    """Where the hub gives no answer, what its cache on this machine has for that address."""
    if not _is_on_hub(address):
        return Site(address)
    try:
        uri = hub.parse_hf_uri(address, constants.ENDPOINT)
    except errors.HfUriError:
        uri = None
    if not uri or uri.type == "bucket":
        raise UsageError(f"{address} names no repository. Write it as hf://ORG/REPO[/FILE]")
    try:
        with explained(_spelt(uri)):
            info = hub.HfApi().repo_info(
                uri.id, revision=uri.revision, repo_type=uri.type,
                timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
            )  # fmt: skip
    except UnreachableError:
        if not (copy := _in_cache(uri)):
            raise
        log.warning("the hub gives no answer, so this goes by its cache: %s", copy)
        return copy
    except ValueError:  # what came was not JSON
        raise UsageError(
            f"{constants.ENDPOINT} does not answer as the hub does, and may ask you to sign in. "
            "Check the network, and HF_ENDPOINT"
        ) from None
    names = [each.rfilename for each in getattr(info, "siblings", None) or ()]
    return Repository(uri, str(info.sha), names)


def _is_on_hub(address: str) -> bool:
    """A mirror's server may hold plain files too."""
    is_page = not address.endswith(".gguf") or bool(re.search("/(resolve|blob)/", address))
    sites = (f"{constants.ENDPOINT}/", *_HUB_SITES)
    return address.startswith(constants.HF_PROTOCOL) or (address.startswith(sites) and is_page)


def _spelt(uri: hub.HfUri) -> str:
    return uri.to_uri().replace("//models/", "//", 1)


def _in_cache(uri: hub.HfUri) -> Path | None:
    try:
        snapshot = hub.snapshot_download(
            uri.id, repo_type=uri.type, revision=uri.revision, local_files_only=True,
            allow_patterns=[],
        )  # fmt: skip
    except errors.LocalEntryNotFoundError:
        return None
    path = Path(snapshot, uri.path_in_repo)
    return path if path.is_file() or any(path.rglob("*.gguf")) else None
