"""The ways in which a request fails, each with its cause and the way out.

None of them says anything about the file that was asked for. A file that arrived and is damaged
raises `ModelError` instead.
"""

import logging
import os
import queue
import re
import ssl
import threading
import time
from collections.abc import Mapping
from concurrent.futures import CancelledError
from http import HTTPStatus
from pathlib import Path
from typing import NamedTuple

import httpx2
import socksio
from huggingface_hub import constants, errors, get_session, hf_raise_for_status
from huggingface_hub.utils import parse_ratelimit_headers

from ggufkit.container import diagnose
from ggufkit.container.header import Header, MoreNeededError, parse_header
from ggufkit.errors import InputError, ModelError
from ggufkit.units import KIB

DOWNLOAD = "Download the file, and name that: its first 32 MiB will do"
LOG_IN = "log in with `hf auth login`, or set HF_TOKEN"
_MORE_TIME = "Try again, or allow it more seconds with HF_HUB_DOWNLOAD_TIMEOUT"
_PROXY_VARIABLES = ("ALL_PROXY", "HTTPS_PROXY", "HTTP_PROXY")
_PROXY_FORM = "[USER:PASSWORD@]HOST:PORT after http://, https://, socks5:// or socks5h://"
_TRY_LATER = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)


class AbsentError(InputError):
    """The server has no such file."""


class UnavailableError(InputError):
    """The server gave no answer to the question, so a cache may stand in for it."""


class TransientError(UnavailableError):
    """The same request may succeed later. `wait` is the seconds that the server asked for."""

    def __init__(self, name: str, cause: str, way_out: str, wait: int = 0) -> None:
        super().__init__(f"the server of {name} {cause}. {way_out}")
        self.cause, self.wait = cause, wait


def too_slow(name: str) -> UnavailableError:
    return UnavailableError(
        f"the server of {name} is too slow, and sends only a few bytes a second",
        f"Try again later, or check the network and {_proxies()}",
    )


def invalid_address(name: str) -> InputError:
    """The parser's own message is left out, since it may quote a piece of a password."""
    way_out = "Check its host and port, and percent-encode any /, ? or # in a password"
    if name.startswith(constants.HF_PROTOCOL):
        way_out = "Check HF_ENDPOINT, which must start with https:// or http://"
    return InputError(f"{name} leads to no valid address", way_out)


def of_settings(name: str, error: Exception) -> UnavailableError:
    """Explains why the environment's proxies or certificates allow no HTTP client to be made."""
    if isinstance(error, OSError):
        cause = f"SSL_CERT_FILE cannot be used ({error.strerror}). Set it to a PEM file"
    elif isinstance(error, ImportError):
        cause = f"{_proxies()} needs SOCKS support. Run `pip install socksio`"
    else:
        cause = f"the proxy in {_proxies()} cannot be used. Write it as {_PROXY_FORM}"
    return UnavailableError(f"{name} cannot be fetched, since {cause}, or unset it")


def of_request(name: str, error: Exception) -> Exception:
    """Explains a request that got no whole reply. An error of an unknown kind is kept as it is."""
    match error:
        case errors.OfflineModeIsEnabled():
            return UnavailableError(
                f"{name} cannot be fetched, since HF_HUB_OFFLINE is set", "Unset it, or name a file"
            )
        case httpx2.TimeoutException():
            return TransientError(name, "did not answer in time", _MORE_TIME)
        case httpx2.ProxyError() | socksio.ProtocolError():
            return _refused_by_proxy(name, str(error))
        case httpx2.ConnectError() if reason := _distrust(error):
            return UnavailableError(
                f"the certificate of the server of {name} is not trusted ({reason})",
                "If a proxy or your organization signs it, set SSL_CERT_FILE to that authority's "
                "certificate",
            )
        case httpx2.ConnectError():
            way_out = f"Check the address, the network and {_proxies()}, or name a file"
            return TransientError(name, f"cannot be reached ({error})", way_out)
        case httpx2.NetworkError() | httpx2.RemoteProtocolError() | httpx2.DecodingError():
            way_out = f"Try again later, or check the network and {_proxies()}"
            return TransientError(name, "broke off or garbled its reply", way_out)
        case httpx2.TooManyRedirects():
            return InputError(
                f"{name} redirects without end", "Give the address of the file itself"
            )
        case httpx2.RequestError() | httpx2.InvalidURL() | ValueError() | OverflowError():
            return invalid_address(name)
    return error


def of_status(name: str, reply: httpx2.Response) -> InputError:
    """Explains a reply whose status is no success."""
    code, status = reply.status_code, f"{reply.status_code} {reply.reason_phrase}"
    if code in _TRY_LATER or reply.is_server_error:
        wait = _wait_asked_for(reply)
        way_out = f"Try again in {wait:,} s" if wait else "Try again later"
        return TransientError(name, f"answers {status}", way_out, wait)
    if code == HTTPStatus.PROXY_AUTHENTICATION_REQUIRED:
        return _refused_by_proxy(name, status)
    try:
        hf_raise_for_status(reply)
    except errors.GatedRepoError:
        return InputError(f"{name} is gated", f"Accept its terms on its page, and {LOG_IN}")
    except errors.RepositoryNotFoundError:
        return InputError(f"{name} does not exist, or is private", f"Check the name, or {LOG_IN}")
    except errors.HfHubHTTPError:
        pass
    if code == HTTPStatus.NOT_FOUND:
        return AbsentError(f"{name} does not exist", "Check the address")
    way_out = DOWNLOAD
    if name.startswith(constants.HF_PROTOCOL):
        way_out = f"Check that you have access, and {LOG_IN}"
    return InputError(f"the server of {name} answers {status}", way_out)


def _wait_asked_for(reply: httpx2.Response) -> int:
    limit = parse_ratelimit_headers(reply.headers)
    if limit and not limit.remaining:
        return limit.reset_in_seconds + 1  # The hub rounds it down.
    seconds = reply.headers.get("Retry-After", "")
    return int(seconds) if seconds.isdecimal() else 0


def _refused_by_proxy(name: str, reason: str) -> UnavailableError:
    return UnavailableError(
        f"the proxy does not let {name} through ({reason.rstrip('.')})",
        f"Check the kind, user and password of {_proxies()}, or add the server to NO_PROXY",
    )


def _proxies() -> str:
    """Names the variables that set a proxy, and not their values, which may hold a password."""
    names = [key for key, value in os.environ.items() if value and key.upper() in _PROXY_VARIABLES]
    return " or ".join(sorted(names)) or "the system's proxy settings"


def _distrust(error: BaseException | None) -> str | None:
    """Gives the reason for which a certificate was rejected, if that is what caused the error."""
    while error:
        if isinstance(error, ssl.SSLCertVerificationError):
            return error.verify_message
        error = error.__cause__ or error.__context__
    return None


# One GET request, with retries and a deadline.
#
# It goes through huggingface_hub's client, and is retried on the schedule of that library's
# `http_backoff`. That function itself does not serve here: it logs each URL with its password and
# signature, gives up on a body that breaks off, and closes the client that other threads are using.


PAUSES = (1, 2, 4, 8, 8)  # seconds before each retry, unless the server asks for more
PATIENCE = 360  # seconds of pauses in all. The hub's rate limits last up to five minutes
# A server must send this many bytes in each such span of seconds. One silence counts for little
# of that, as a line may stall, and HF_HUB_DOWNLOAD_TIMEOUT says for how long.
_LEAST_BYTES, _SPAN, _MOST_FOR_A_SILENCE = 8 * KIB, 20, 2
log = logging.getLogger(__name__)


class Request(NamedTuple):
    url: str
    headers: Mapping[str, str]  # A redirect to another server is followed without credentials.
    name: str  # what messages call it, which holds no secret


class Reply(NamedTuple):
    response: httpx2.Response
    body: bytes


def get(request: Request, limit: int, cancel: threading.Event, patience: float = PATIENCE) -> Reply:
    """Fetches the first `limit` bytes of the body, or raises an `InputError`.

    A range that breaks off is returned as far as it came, so that the caller asks for the rest.
    A range that lies beyond the file's end is returned with no body.
    """
    for pause in PAUSES:
        try:
            return _attempt(request, limit, cancel)
        except TransientError as error:
            wait = max(pause, error.wait)
            if (patience := patience - wait) < 0:
                raise
            log.info("the server %s. Trying again in %g s", error.cause, wait)
        cancel.wait(wait)
    return _attempt(request, limit, cancel)


def _attempt(request: Request, limit: int, cancel: threading.Event) -> Reply:
    if cancel.is_set():
        raise CancelledError
    try:
        client = get_session()
    except (ImportError, ValueError, OSError, httpx2.InvalidURL) as error:
        raise of_settings(request.name, error) from None
    reader = _Reader(client, request, limit)
    reader.start()
    try:
        if not _keeps_pace(reader, cancel):
            raise too_slow(request.name)
    finally:
        reader.abandoned = True
    return reader.result()


def _keeps_pace(reader: "_Reader", cancel: threading.Event) -> bool:
    """Waits for the reader to end. A socket's timeout would not do, as each byte restarts it."""
    silence = 2 * constants.HF_HUB_DOWNLOAD_TIMEOUT  # for a redirect, and then for the reply
    received, seconds = 0, 0.0
    while seconds < min(_SPAN, silence):
        began = time.monotonic()
        try:
            size = reader.arrivals.get(timeout=silence)
        except queue.Empty:
            return False
        if cancel.is_set():
            raise CancelledError
        if size is None:
            return True
        received += size
        seconds += min(time.monotonic() - began, _MOST_FOR_A_SILENCE)
        if received >= _LEAST_BYTES:
            received, seconds = 0, 0.0
    return False


class _Reader(threading.Thread):
    """Makes the request. It puts the size of each piece in `arrivals`, and None at the end."""

    def __init__(self, client: httpx2.Client, request: Request, limit: int) -> None:
        super().__init__(daemon=True)
        self.arrivals: queue.SimpleQueue[int | None] = queue.SimpleQueue()
        self.abandoned = False
        self._client, self._request, self._limit = client, request, limit
        self._response: httpx2.Response | None = None
        self._body = bytearray()
        self._error: Exception | None = None

    def run(self) -> None:
        url, headers, _ = self._request
        timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
        try:
            with self._client.stream("GET", url, headers=headers, timeout=timeout) as response:
                self._response = response
                for chunk in response.iter_bytes() if response.is_success else ():
                    self._body += chunk
                    self.arrivals.put(len(chunk))
                    if self.abandoned or len(self._body) > self._limit:
                        break
        except Exception as error:
            self._error = error
        self.arrivals.put(None)

    def result(self) -> Reply:
        response, name = self._response, self._request.name
        is_part = response and response.status_code == HTTPStatus.PARTIAL_CONTENT
        if self._error and not (is_part and len(self._body) >= _LEAST_BYTES):
            raise of_request(name, self._error) from None
        assert response
        is_past_end = response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE
        if not (response.is_success or is_past_end):
            raise of_status(name, response) from None
        return Reply(response, bytes(self._body[: self._limit]))


# Fetching one file's header by byte ranges.


# Each range is as long as all before it plus this, so twice the header plus this is the most.
_FIRST = 512 * KIB


def fetch_header(request: Request, path: Path, cancel: threading.Event) -> Header:
    """`path` is where the file will lie. A `ModelError` means that the file itself is damaged,
    and an `InputError` that it could not be fetched."""
    data, first, name = b"", None, request.name
    while True:
        more, version = _fetch(request, len(data), 2 * len(data) + _FIRST, cancel)
        if version != (first := first or version):
            raise InputError(f"{name} changed while it was read", "Run the command again")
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
            f"{name} redirects to a web page, {page}, which may ask you to sign in",
            "Give the address of the file itself, or download it and name that",
        )
    try:
        diagnose.require_gguf(f"what the server sends for {name}", reply.body)
    except ModelError as error:
        return InputError(str(error))
    return InputError(f"the server of {name} does not send parts of a file. {DOWNLOAD}")
