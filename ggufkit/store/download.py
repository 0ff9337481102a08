"""Download files of a repository into the Hugging Face cache, which other programs share.

huggingface_hub starts an interrupted file again from its first byte. So a large file is fetched
here in byte ranges, checked against its SHA-256, and put where the library's cache keeps it. The
library then finds it there, and does the rest.
"""

import hashlib
import logging
import re
import threading
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import constants
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import disable_progress_bars

from ggufkit import shell
from ggufkit.container import atomic
from ggufkit.container.files import File
from ggufkit.errors import InputError, UsageError
from ggufkit.job import Job, ordered_map, progress
from ggufkit.store.http import Request, explained, fetch_range
from ggufkit.store.servers import Repository
from ggufkit.units import MIB, format_size

RANGE_BYTES = 32 * MIB
_CONNECTIONS = 4
_SHA256 = re.compile("[0-9a-f]{64}")  # The ETag of a large file is this digest of it.
log = logging.getLogger(__name__)


def download(
    repository: Repository, paths: Iterable[Path], job: Job, later: Mapping[Path, int] = {}
) -> dict[Path, Path]:
    """Download the files that the cache lacks, and return where each of `paths` lies.

    The disk is checked first. `later` has the sizes of other files that will then be written.
    """
    uri, paths = repository.uri, list(paths)
    cache = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=uri.id, repo_type=uri.type))

    def describe(path: Path) -> hub.HfFileMetadata:
        with explained(repository.address(path)):
            return hub.get_hf_file_metadata(repository.request(path).url, retry_on_errors=True)

    missing = [path for path in paths if not repository.cached(path)]
    files = dict(zip(missing, ordered_map(describe, missing, _CONNECTIONS), strict=True))
    blobs = {path: cache / "blobs" / Path(file.etag or "").name for path, file in files.items()}
    sizes = {blobs[path]: file.size or 0 for path, file in files.items()}
    sizes = {blob: size for blob, size in sizes.items() if not blob.exists()}
    purpose = "downloading and converting" if later else "the download"
    atomic.check_space({**sizes, **later}, purpose, "put HF_HOME and XDG_CACHE_HOME elsewhere")
    if (total := sum(sizes.values())) >= MIB:
        log.info("downloading %s to %s", format_size(total), cache)

    with progress("downloading", total) as advance, disable_progress_bars():
        for path, blob in blobs.items():
            size = sizes.pop(blob, 0)
            if size and _SHA256.fullmatch(blob.name):
                _download_blob(repository.request(path), blob, size, job, advance)
            else:
                advance(size)
            with explained(repository.address(path)):
                hub.hf_hub_download(uri.id, repository.names[path], **repository.version)
    if missing and uri.revision != repository.commit:  # This lets the cache serve offline.
        reference = cache / "refs" / (uri.revision or constants.DEFAULT_REVISION)
        atomic.write_file(reference, [repository.commit.encode()], (), force=True)
    return {path: repository.cached(path) or path for path in paths}


def not_fetched(origin: str, step: str) -> UsageError:
    """Return the error for a dry run whose source is not on the disk as a GGUF yet."""
    return UsageError(
        f"a dry run writes nothing, and {origin} must first be {step}",
        f"Leave out --dry-run, or see what fits with: ggufkit plan {shell.quote(origin)}",
    )


def _download_blob(
    request: Request, blob: Path, size: int, job: Job, advance: Callable[[int], object]
) -> None:
    """Download a file that is named by its SHA-256, continuing where an earlier run stopped."""
    cancel, digest, partial = threading.Event(), hashlib.sha256(), atomic.hidden_path(blob)

    # Each connection holds its range up to three times over, and one more range is being written.
    step = min(RANGE_BYTES, job.spare_memory(purpose="downloading") // (4 * _CONNECTIONS))

    def fetch(start: int) -> bytes:
        data, end = b"", min(start + step, size)
        while start + len(data) < end:  # A reply that breaks off gives only a part.
            if not (more := fetch_range(request, start + len(data), end, cancel)[0]):
                raise InputError(f"{request.name} is shorter than the hub says", "Try again later")
            data += more
        return data

    with atomic.locked(blob), File(partial, writable=True) as file:
        if offset := file.size:
            log.info("resuming %s at %s", request.name, format_size(offset))
        for chunk in file.chunks(0, offset):
            digest.update(chunk)
        advance(offset)
        starts = range(offset, size, step)
        for data in ordered_map(fetch, starts, _CONNECTIONS, on_stop=cancel.set):
            file.write(data, offset)
            digest.update(data)
            offset += len(data)
            advance(len(data))
        file.sync()
        file.close()
        if digest.hexdigest() != blob.name:
            partial.unlink()
            raise InputError(f"{request.name} arrived damaged", "Run the same command again")
        partial.replace(blob)
