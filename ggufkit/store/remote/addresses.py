"""What an address on the hub names, in the hub's spellings and in llama.cpp's."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import SplitResult, parse_qs, urlsplit

import huggingface_hub as hub
from huggingface_hub import constants, errors

from ggufkit.container.diagnose import masked
from ggufkit.container.model import first_shard
from ggufkit.errors import UsageError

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
            f"{masked(address)} names no repository. Write it as hf://ORG/REPO, "
            "hf://ORG/REPO/FILE or hf://ORG/REPO:QUANT"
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
            f"{address} matches none of the repository's models ({models}). Name one of them, "
            f"or rank them all: ggufkit plan {spelled(address.uri)}"
        )
    if len(matches) > 1:
        others = ", ".join(matches[1:])
        log.info("%s is %s, as for llama.cpp. It also matches %s", address, matches[0], others)
    return matches[0]
