"""One GET request, with retries and a deadline.

It goes through huggingface_hub's client, and is retried on the schedule of that library's
`http_backoff`. That function itself does not serve here: it logs each URL with its password and
signature, gives up on a body that breaks off, and closes the client that other threads are using.
"""

import logging
import queue
import threading
from collections.abc import Mapping
from concurrent.futures import CancelledError
from http import HTTPStatus
from typing import NamedTuple

import httpx2
from huggingface_hub import constants, get_session

from ggufkit.store.remote import failures
from ggufkit.store.remote.failures import TransientError
from ggufkit.units import KIB, format_size

PAUSES = (1, 2, 4, 8, 8)  # seconds before each retry, unless the server asks for more
PATIENCE = 360  # seconds of pauses in all. The hub's rate limits last up to five minutes
_CHUNK = 8 * KIB  # Each must arrive within twice HF_HUB_DOWNLOAD_TIMEOUT.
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
    """A socket's timeout starts again with every byte. So another thread does the reading, and
    this one gives up on it when a whole chunk is overdue."""
    if cancel.is_set():
        raise CancelledError
    try:
        client = get_session()
    except (ImportError, ValueError, OSError, httpx2.InvalidURL) as error:
        raise failures.of_settings(request.name, error) from None
    seconds = 2 * constants.HF_HUB_DOWNLOAD_TIMEOUT
    reader = _Reader(client, request, limit)
    reader.start()
    try:
        while reader.progress.get(timeout=seconds):
            if cancel.is_set():
                raise CancelledError
    except queue.Empty:
        raise failures.too_slow(request.name, format_size(_CHUNK), seconds) from None
    finally:
        reader.abandoned = True
    return reader.result()


class _Reader(threading.Thread):
    """Makes the request. It puts True in `progress` for each chunk, and False at the end."""

    def __init__(self, client: httpx2.Client, request: Request, limit: int) -> None:
        super().__init__(daemon=True)
        self.progress: queue.SimpleQueue[bool] = queue.SimpleQueue()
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
                for chunk in response.iter_bytes(_CHUNK) if response.is_success else ():
                    self._body += chunk
                    self.progress.put(True)
                    if self.abandoned or len(self._body) > self._limit:
                        break
        except Exception as error:
            self._error = error
        self.progress.put(False)

    def result(self) -> Reply:
        response, name = self._response, self._request.name
        is_part = response and response.status_code == HTTPStatus.PARTIAL_CONTENT
        if self._error and not (is_part and self._body):
            raise failures.of_request(name, self._error) from None
        assert response
        is_past_end = response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE
        if not (response.is_success or is_past_end):
            raise failures.of_status(name, response) from None
        return Reply(response, bytes(self._body[: self._limit]))
