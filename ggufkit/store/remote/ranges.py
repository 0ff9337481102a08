"""Fetching one file's header by byte ranges."""

import re
import threading
from http import HTTPStatus
from pathlib import Path

from ggufkit.container import diagnose
from ggufkit.container.header import Header, MoreNeededError, parse_header
from ggufkit.errors import InputError, ModelError
from ggufkit.store.remote.failures import DOWNLOAD
from ggufkit.store.remote.transfer import Reply, Request, get
from ggufkit.units import KIB

# Each range is as long as all before it plus this, so twice the header plus this is the most.
_FIRST = 512 * KIB


def fetch_header(request: Request, path: Path, cancel: threading.Event) -> Header:
    """`path` is where the file will lie. A `ModelError` means that the file itself is damaged,
    and an `InputError` that it could not be fetched."""
    data, first, name = b"", None, request.name
    while True:
        more, version = _fetch(request, len(data), 2 * len(data) + _FIRST, cancel)
        if version != (first := first or version):
            raise InputError(f"{name} changed while it was read. Run the command again")
        if not data:
            diagnose.require_gguf(name, more)
        data += more
        try:
            return parse_header(path, data, file_size=version[0])
        except MoreNeededError:
            continue
        except ModelError as error:
            raise ModelError(error.rule, str(error).replace(str(path), name, 1)) from None


def _fetch(
    request: Request, start: int, end: int, cancel: threading.Event
) -> tuple[bytes, tuple[int, str]]:
    """Returns the bytes, and the file's size and tag."""
    headers = {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
    reply = get(request._replace(headers={**request.headers, **headers}), end - start, cancel)
    response, body = reply
    if response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
        return b"", (0, "")  # The file is empty, or has shrunk.
    sent = re.fullmatch(rf"bytes {start}-\d+/(\d+)", response.headers.get("Content-Range", ""))
    if not sent or not body or _is_sign_in_page(reply):
        raise _not_a_range(reply, request.name)
    return body, (int(sent[1]), response.headers.get("ETag", ""))


def _is_sign_in_page(reply: Reply) -> bool:
    kind = reply.response.headers.get("Content-Type", "")
    return bool(reply.response.history) and kind.startswith("text/html")


def _not_a_range(reply: Reply, name: str) -> InputError:
    """Such a reply may come from a proxy or a portal, so it proves nothing about the file."""
    if _is_sign_in_page(reply):
        page = diagnose.masked(str(reply.response.url.copy_with(query=None)))
        return InputError(
            f"{name} redirects to a web page, {page}, which may ask you to sign in. Give the "
            "address of the file itself, or download it and name that"
        )
    try:
        diagnose.require_gguf(f"what the server sends for {name}", reply.body)
    except ModelError as error:
        return InputError(str(error))
    return InputError(f"the server of {name} does not send parts of a file. {DOWNLOAD}")
