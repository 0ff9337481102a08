"""Fetching one file's header by byte ranges, with words for each way in which that fails."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from http import HTTPStatus
from pathlib import Path

import httpx2
from huggingface_hub import constants, errors, get_session, hf_raise_for_status

from ggufkit.container import diagnose
from ggufkit.container.header import Header, MoreNeededError, parse_header
from ggufkit.errors import InputError, ModelError
from ggufkit.units import KIB

# Each range is as long as all before it plus this, so twice the header plus this is the most.
_FIRST = 512 * KIB
_DOWNLOAD = "Download the file, and name that: its first 32 MiB will do"
_LOG_IN = "log in with `hf auth login`, or set HF_TOKEN"


class UnreachableError(InputError):
    """No answer came from the server."""


class AbsentError(InputError):
    """The server has no such file."""


def fetch_header(url: str, credentials: Mapping[str, str], path: Path, name: str) -> Header:
    """`path` is where the file will lie, and `name` what messages call it. A redirect to another
    server is followed without the credentials."""
    data, first = b"", None
    while True:
        with explained(name):
            more, version = _fetch(url, credentials, len(data), 2 * len(data) + _FIRST, name)
        if version != (first := first or version):
            raise InputError(f"{name} changed while it was read. Run the command again")
        data += more
        try:
            return parse_header(path, data, file_size=version[0])
        except MoreNeededError:
            continue
        except ModelError as error:
            raise ModelError(error.rule, str(error).replace(str(path), name, 1)) from None


def _fetch(
    url: str, credentials: Mapping[str, str], start: int, end: int, name: str
) -> tuple[bytes, tuple[int, str]]:
    """The bytes, and the file's size and tag. No body is read past `end`."""
    headers = {**credentials, "Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
    timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
    with get_session().stream("GET", url, headers=headers, timeout=timeout) as reply:
        if reply.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE and not start:
            diagnose.require_gguf(name, b"")
        hf_raise_for_status(reply)
        sent = re.fullmatch(rf"bytes {start}-\d+/(\d+)", reply.headers.get("Content-Range", ""))
        body = next(reply.iter_bytes(end - start if sent else KIB), b"")
    if not start:
        _require_gguf(body, reply, name)
    if not sent or not body:
        raise InputError(f"the server of {name} does not send parts of a file. {_DOWNLOAD}")
    return body, (int(sent[1]), reply.headers.get("ETag", ""))


def _require_gguf(start: bytes, reply: httpx2.Response, name: str) -> None:
    if reply.history and reply.headers.get("Content-Type", "").startswith("text/html"):
        raise InputError(
            f"{name} redirects to a web page, {reply.url.copy_with(query=None)}, which may ask "
            "you to sign in. Give the address of the file itself, or download it and name that"
        )
    diagnose.require_gguf(name, start)


@contextlib.contextmanager
def explained(name: str) -> Iterator[None]:
    """Turns the failures of a request for `name` into ours."""
    try:
        yield
    except errors.OfflineModeIsEnabled:
        raise UnreachableError(
            f"{name} cannot be fetched, since HF_HUB_OFFLINE is set. Unset it, or name a file"
        ) from None
    except httpx2.TimeoutException:
        raise UnreachableError(
            f"the server of {name} did not answer in time. Try again, or allow it more seconds "
            "with HF_HUB_DOWNLOAD_TIMEOUT"
        ) from None
    except httpx2.TooManyRedirects:
        raise InputError(
            f"{name} redirects without end. Give the address of the file itself"
        ) from None
    except (httpx2.InvalidURL, httpx2.UnsupportedProtocol, errors.HFValidationError) as error:
        raise InputError(f"{name} is no valid address ({error}). Check it") from None
    except httpx2.RequestError as error:
        raise UnreachableError(
            f"the server of {name} cannot be reached ({error}). Check the address, the network "
            "and any proxy, or name a file"
        ) from None
    except errors.HfHubHTTPError as error:
        raise _refusal(error, name) from None


def _refusal(error: errors.HfHubHTTPError, name: str) -> InputError:
    reply = error.response
    if isinstance(error, errors.GatedRepoError):
        return InputError(f"{name} is gated. Accept its terms on its page, and {_LOG_IN}")
    if isinstance(error, errors.RepositoryNotFoundError):
        return InputError(f"{name} does not exist, or is private. Check the name, or {_LOG_IN}")
    if reply.status_code == HTTPStatus.NOT_FOUND:
        return AbsentError(f"{name} does not exist. Check the address")
    way_out = "Try again later"
    if reply.status_code in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        on_hub = name.startswith(constants.HF_PROTOCOL)
        way_out = f"Check that you have access, and {_LOG_IN}" if on_hub else _DOWNLOAD
    status = f"{reply.status_code} {reply.reason_phrase}"
    return InputError(f"the server of {name} answers {status}. {way_out}")
