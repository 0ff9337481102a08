"""One GET request, with retries and a deadline.

It goes through huggingface_hub's client, and is retried on the schedule of that library's
`http_backoff`. That function itself does not serve here: it logs each URL with its password and
signature, gives up on a body that breaks off, and closes the client that other threads are using.
"""

import logging
import queue
import threading
import time
from collections.abc import Mapping
from concurrent.futures import CancelledError
from http import HTTPStatus
from typing import NamedTuple

import httpx2
from huggingface_hub import constants, get_session

from ggufkit.store.remote import failures
from ggufkit.store.remote.failures import TransientError
from ggufkit.units import KIB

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
        raise failures.of_settings(request.name, error) from None
    reader = _Reader(client, request, limit)
    reader.start()
    try:
        if not _keeps_pace(reader, cancel):
            raise failures.too_slow(request.name)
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
            raise failures.of_request(name, self._error) from None
        assert response
        is_past_end = response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE
        if not (response.is_success or is_past_end):
            raise failures.of_status(name, response) from None
        return Reply(response, bytes(self._body[: self._limit]))
