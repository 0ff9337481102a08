"""The ways in which a request fails, each with its cause and the way out.

None of them says anything about the file that was asked for. A file that arrived and is damaged
raises `ModelError` instead.
"""

import os
import ssl
from http import HTTPStatus

import httpx2
import socksio
from huggingface_hub import constants, errors, hf_raise_for_status
from huggingface_hub.utils import parse_ratelimit_headers

from ggufkit.errors import InputError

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
        f"the server of {name} is too slow, and sends only a few bytes a second. Try again later, "
        f"or check the network and {_proxies()}"
    )


def invalid_address(name: str) -> InputError:
    """The parser's own message is left out, since it may quote a piece of a password."""
    way_out = "Check its host and port, and percent-encode any /, ? or # in a password"
    if name.startswith(constants.HF_PROTOCOL):
        way_out = "Check HF_ENDPOINT, which must start with https:// or http://"
    return InputError(f"{name} leads to no valid address. {way_out}")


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
                f"{name} cannot be fetched, since HF_HUB_OFFLINE is set. Unset it, or name a file"
            )
        case httpx2.TimeoutException():
            return TransientError(name, "did not answer in time", _MORE_TIME)
        case httpx2.ProxyError() | socksio.ProtocolError():
            return _refused_by_proxy(name, str(error))
        case httpx2.ConnectError() if reason := _distrust(error):
            return UnavailableError(
                f"the certificate of the server of {name} is not trusted ({reason}). If a proxy or "
                "your organization signs it, set SSL_CERT_FILE to that authority's certificate"
            )
        case httpx2.ConnectError():
            way_out = f"Check the address, the network and {_proxies()}, or name a file"
            return TransientError(name, f"cannot be reached ({error})", way_out)
        case httpx2.NetworkError() | httpx2.RemoteProtocolError() | httpx2.DecodingError():
            way_out = f"Try again later, or check the network and {_proxies()}"
            return TransientError(name, "broke off or garbled its reply", way_out)
        case httpx2.TooManyRedirects():
            return InputError(f"{name} redirects without end. Give the address of the file itself")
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
        return InputError(f"{name} is gated. Accept its terms on its page, and {LOG_IN}")
    except errors.RepositoryNotFoundError:
        return InputError(f"{name} does not exist, or is private. Check the name, or {LOG_IN}")
    except errors.HfHubHTTPError:
        pass
    if code == HTTPStatus.NOT_FOUND:
        return AbsentError(f"{name} does not exist. Check the address")
    way_out = DOWNLOAD
    if name.startswith(constants.HF_PROTOCOL):
        way_out = f"Check that you have access, and {LOG_IN}"
    return InputError(f"the server of {name} answers {status}. {way_out}")


def _wait_asked_for(reply: httpx2.Response) -> int:
    limit = parse_ratelimit_headers(reply.headers)
    if limit and not limit.remaining:
        return limit.reset_in_seconds + 1  # The hub rounds it down.
    seconds = reply.headers.get("Retry-After", "")
    return int(seconds) if seconds.isdecimal() else 0


def _refused_by_proxy(name: str, reason: str) -> UnavailableError:
    return UnavailableError(
        f"the proxy does not let {name} through ({reason.rstrip('.')}). Check the kind, user and "
        f"password of {_proxies()}, or add the server to NO_PROXY"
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
