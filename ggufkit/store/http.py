"""HTTP requests with retries and a deadline, and the fetching of a GGUF header by byte ranges.

A failed request raises `InputError`, whose message never shows a password or a URL's signature.
`ModelError` is raised only when the request succeeded and the file itself is damaged.

Requests use huggingface_hub's client, which honours the environment variables for proxies and
certificates. Retries follow the schedule of that library's `http_backoff`. The function itself is
not used, because it logs URLs with their secrets, does not retry a body that is cut short, and
closes the client that other threads are using.
"""

import contextlib
import logging
import os
import queue
import re
import ssl
import threading
import time
from collections.abc import Iterator, Mapping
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

PAUSES = (1, 2, 4, 8, 8)  # seconds before each retry, unless the server asks for more
MAX_TOTAL_WAIT = 360  # seconds, over all retries. Hugging Face's rate limits last up to 5 minutes.
LOG_IN = "log in with `hf auth login`, or set HF_TOKEN"
# A request is abandoned as too slow unless _MIN_BYTES arrive every _INTERVAL_SECONDS. A single
# stall counts as at most _STALL_SECONDS of that, since HF_HUB_DOWNLOAD_TIMEOUT limits stalls.
_MIN_BYTES, _INTERVAL_SECONDS, _STALL_SECONDS = 8 * KIB, 20, 2
# The byte ranges double from this size, so at most twice the header's size plus this is fetched.
_FIRST_RANGE = 512 * KIB
_PAST_THE_END = HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE
_RETRY_STATUSES = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
_DOWNLOAD_REMEDY = "Download the file, and name that: its first 32 MiB will do"
log = logging.getLogger(__name__)


class AbsentError(InputError):
    """The server answered 404: it has no such file."""


class UnavailableError(InputError):
    """The server gave no usable reply, so the caller may fall back on a local cache."""


class _TransientError(UnavailableError):
    """A failure that is worth retrying. `wait` is the server's requested delay, in seconds."""

    def __init__(self, name: str, event: str, remedy: str, wait: int = 0) -> None:
        super().__init__(f"the server of {name} {event}", remedy)
        self.event, self.wait = event, wait


class Request(NamedTuple):
    url: str
    headers: Mapping[str, str]  # A redirect to another server is followed without credentials.
    name: str  # the URL as shown in messages, with its secrets masked


def fetch_header(request: Request, path: Path, cancel: threading.Event) -> Header:
    """Fetch and parse a remote file's header, as if the file had been downloaded to `path`."""
    data, first_version = b"", None
    while True:
        more, size, etag = fetch_range(request, len(data), 2 * len(data) + _FIRST_RANGE, cancel)
        first_version = first_version or (size, etag)
        if (size, etag) != first_version:
            raise InputError(f"{request.name} changed while it was read", "Run the command again")
        if not data:
            diagnose.require_gguf(request.name, more)
        data += more
        try:
            return parse_header(path, data, file_size=size)
        except MoreNeededError:
            continue
        except ModelError as error:
            cause = error.cause.replace(str(path), request.name, 1)
            raise ModelError(error.rule, cause, error.remedy) from None


def fetch_range(
    request: Request, start: int, end: int, cancel: threading.Event
) -> tuple[bytes, int, str]:
    """Fetch bytes [start, end), or a prefix of them. Also return the file's size and ETag."""
    headers = {**request.headers, "Range": f"bytes={start}-{end - 1}"}
    headers["Accept-Encoding"] = "identity"
    response, body = get(request._replace(headers=headers), end - start, cancel)
    if response.status_code == _PAST_THE_END:
        return b"", 0, ""  # The file is empty, or has shrunk.
    if response.history and response.headers.get("Content-Type", "").startswith("text/html"):
        page = diagnose.mask_secrets(str(response.url.copy_with(query=None)))
        raise InputError(
            f"{request.name} redirects to a web page, {page}, which may ask you to sign in",
            "Give the address of the file itself, or download it and name that",
        )
    sent = re.fullmatch(rf"bytes {start}-\d+/(\d+)", response.headers.get("Content-Range", ""))
    if sent and body:
        return body, int(sent[1]), response.headers.get("ETag", "")
    # A reply without a range may come from a proxy or a captive portal, so do not blame the file.
    try:
        diagnose.require_gguf(f"what the server sends for {request.name}", body)
    except ModelError as error:
        raise InputError(error.cause, error.remedy) from None
    raise InputError(
        f"the server of {request.name} does not send parts of a file", _DOWNLOAD_REMEDY
    )


def get(
    request: Request, limit: int, cancel: threading.Event, max_wait: float = MAX_TOTAL_WAIT
) -> tuple[httpx2.Response, bytes]:
    """Return the response to a GET and the first `limit` bytes of its body, with retries.

    The pauses between retries add up to at most `max_wait` seconds. If a range is cut short, the
    part that arrived is returned, and the caller asks for the rest. A range beyond the end of the
    file gives status 416 and an empty body.
    """
    for pause in PAUSES:
        try:
            return _Attempt(request, limit, cancel).result()
        except _TransientError as error:
            wait = max(pause, error.wait)
            if (max_wait := max_wait - wait) < 0:
                raise
            log.info("the server %s. Trying again in %g s", error.event, wait)
        cancel.wait(wait)
    return _Attempt(request, limit, cancel).result()


class _Attempt:
    """One attempt at a request, run in a thread so that it can be abandoned if it is too slow.

    A socket timeout cannot catch a server that trickles data, since each byte restarts the timeout.
    """

    def __init__(self, request: Request, limit: int, cancel: threading.Event) -> None:
        self._request, self._limit, self._cancel = request, limit, cancel
        self._chunk_sizes: queue.SimpleQueue[int | None] = queue.SimpleQueue()  # None at the end
        self._response: httpx2.Response | None = None
        self._body = bytearray()
        self._error: Exception | None = None
        self._abandoned = False

    def result(self) -> tuple[httpx2.Response, bytes]:
        name = self._request.name
        if self._cancel.is_set():
            raise CancelledError
        threading.Thread(target=self._receive, args=[_client(name)], daemon=True).start()
        try:
            if not self._ends_in_time():
                cause = f"the server of {name} is too slow, and sends only a few bytes a second"
                raise UnavailableError(cause, _network_remedy())
        finally:
            self._abandoned = True
        status = self._response and self._response.status_code
        is_usable_part = status == HTTPStatus.PARTIAL_CONTENT and len(self._body) >= _MIN_BYTES
        if self._error and not is_usable_part:
            raise _explain_failure(name, self._error) from None
        assert self._response
        if not (self._response.is_success or status == _PAST_THE_END):
            raise _explain_status(name, self._response) from None
        return self._response, bytes(self._body[: self._limit])

    def _receive(self, client: httpx2.Client) -> None:
        url, headers, _ = self._request
        timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
        try:
            with client.stream("GET", url, headers=headers, timeout=timeout) as self._response:
                if self._response.is_success:
                    for chunk in self._response.iter_bytes():
                        self._body += chunk
                        self._chunk_sizes.put(len(chunk))
                        if self._abandoned or len(self._body) > self._limit:
                            break
        except Exception as error:
            self._error = error
        self._chunk_sizes.put(None)

    def _ends_in_time(self) -> bool:
        """Wait for the request to end, but return False once it falls below the minimum rate."""
        max_stall = 2 * constants.HF_HUB_DOWNLOAD_TIMEOUT  # one for a redirect, one for the reply
        received, seconds = 0, 0.0
        while seconds < min(_INTERVAL_SECONDS, max_stall):
            began = time.monotonic()
            try:
                size = self._chunk_sizes.get(timeout=max_stall)
            except queue.Empty:
                return False
            if self._cancel.is_set():
                raise CancelledError
            if size is None:
                return True
            received += size
            seconds += min(time.monotonic() - began, _STALL_SECONDS)
            if received >= _MIN_BYTES:
                received, seconds = 0, 0.0
        return False


def _client(name: str) -> httpx2.Client:
    """Return the shared HTTP client, or raise an error that names the faulty variable."""
    try:
        return get_session()
    except OSError as error:
        cause, remedy = f"SSL_CERT_FILE cannot be used ({error.strerror})", "Set it to a PEM file"
    except ImportError:
        cause, remedy = f"{_proxy_variables()} needs SOCKS support", "Run `pip install socksio`"
    except (ValueError, httpx2.InvalidURL):
        cause = f"the proxy in {_proxy_variables()} cannot be used"
        remedy = (
            "Write it as [USER:PASSWORD@]HOST:PORT after http://, https://, socks5:// or socks5h://"
        )
    raise UnavailableError(f"{name} cannot be fetched, since {cause}", f"{remedy}, or unset it")


@contextlib.contextmanager
def explained(name: str) -> Iterator[None]:
    """Give the failures of huggingface_hub's own requests the same messages as those of `get`."""
    _client(name)
    try:
        yield
    except Exception as error:
        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
        if isinstance(cause, errors.HfHubHTTPError):
            raise _explain_status(name, cause.response) from None
        if isinstance(cause, httpx2.RequestError | errors.OfflineModeIsEnabled):
            raise _explain_failure(name, cause) from None
        raise


def _explain_failure(name: str, error: Exception) -> Exception:
    """Turn a transport error into a user-facing one. Return an unknown error unchanged."""
    match error:
        case errors.OfflineModeIsEnabled():
            cause = f"{name} cannot be fetched, since HF_HUB_OFFLINE is set"
            return UnavailableError(cause, "Unset it, or name a file")
        case httpx2.TimeoutException():
            remedy = "Try again, or allow it more seconds with HF_HUB_DOWNLOAD_TIMEOUT"
            return _TransientError(name, "did not answer in time", remedy)
        case httpx2.ProxyError() | socksio.ProtocolError():
            return _proxy_error(name, str(error))
        case httpx2.ConnectError() if reason := _certificate_problem(error):
            return UnavailableError(
                f"the certificate of the server of {name} is not trusted ({reason})",
                "If a proxy or your organization signs it, set SSL_CERT_FILE to that authority's "
                "certificate",
            )
        case httpx2.ConnectError():
            remedy = f"Check the address, the network and {_proxy_variables()}, or name a file"
            return _TransientError(name, f"cannot be reached ({error})", remedy)
        case httpx2.NetworkError() | httpx2.RemoteProtocolError() | httpx2.DecodingError():
            return _TransientError(name, "broke off or garbled its reply", _network_remedy())
        case httpx2.TooManyRedirects():
            remedy = "Give the address of the file itself"
            return InputError(f"{name} redirects without end", remedy)
        case httpx2.RequestError() | httpx2.InvalidURL() | ValueError() | OverflowError():
            return invalid_address(name)
    return error


def _explain_status(name: str, response: httpx2.Response) -> InputError:
    """Turn an HTTP error status into a user-facing error."""
    code, status = response.status_code, f"{response.status_code} {response.reason_phrase}"
    if code in _RETRY_STATUSES or response.is_server_error:
        wait = _seconds_to_wait(response)
        remedy = f"Try again in {wait:,} s" if wait else "Try again later"
        return _TransientError(name, f"answers {status}", remedy, wait)
    if code == HTTPStatus.PROXY_AUTHENTICATION_REQUIRED:
        return _proxy_error(name, status)
    try:
        hf_raise_for_status(response)
    except errors.GatedRepoError:
        return InputError(f"{name} is gated", f"Accept its terms on its page, and {LOG_IN}")
    except errors.RepositoryNotFoundError:
        return InputError(f"{name} does not exist, or is private", f"Check the name, or {LOG_IN}")
    except errors.HfHubHTTPError:
        pass
    if code == HTTPStatus.NOT_FOUND:
        return AbsentError(f"{name} does not exist", "Check the address")
    is_on_hub = name.startswith(constants.HF_PROTOCOL)
    remedy = f"Check that you have access, and {LOG_IN}" if is_on_hub else _DOWNLOAD_REMEDY
    return InputError(f"the server of {name} answers {status}", remedy)


def invalid_address(name: str) -> InputError:
    """Return the error for a bad URL. It omits the parser's message, which may quote a password."""
    remedy = "Check its host and port, and percent-encode any /, ? or # in a password"
    if name.startswith(constants.HF_PROTOCOL):
        remedy = "Check HF_ENDPOINT, which must start with https:// or http://"
    return InputError(f"{name} leads to no valid address", remedy)


def _seconds_to_wait(response: httpx2.Response) -> int:
    limit = parse_ratelimit_headers(response.headers)
    if limit and not limit.remaining:
        return limit.reset_in_seconds + 1  # The hub rounds it down.
    seconds = response.headers.get("Retry-After", "")
    return int(seconds) if seconds.isdecimal() else 0


def _proxy_error(name: str, reason: str) -> UnavailableError:
    return UnavailableError(
        f"the proxy does not let {name} through ({reason.rstrip('.')})",
        f"Check the kind, user and password of {_proxy_variables()}, or add the server to NO_PROXY",
    )


def _network_remedy() -> str:
    return f"Try again later, or check the network and {_proxy_variables()}"


def _proxy_variables() -> str:
    """List the proxy variables that are set, by name only: their values may hold a password."""
    variables = ("ALL_PROXY", "HTTPS_PROXY", "HTTP_PROXY")
    names = [key for key, value in os.environ.items() if value and key.upper() in variables]
    return " or ".join(sorted(names)) or "the system's proxy settings"


def _certificate_problem(error: BaseException | None) -> str | None:
    """Return the reason why a certificate was rejected, if that is what caused the error."""
    while error:
        if isinstance(error, ssl.SSLCertVerificationError):
            return error.verify_message
        error = error.__cause__ or error.__context__
    return None
