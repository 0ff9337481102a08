"""A server on loopback that answers as the hub does, for the repository org/repo in a folder."""

import contextlib
import hashlib
import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from socketserver import BaseRequestHandler, ThreadingTCPServer
from urllib.parse import quote, unquote, urlsplit

COMMIT = "c0ffee" + "0" * 34
_API = re.compile(r"/api/models/org/repo(/revision/[^/]+)?(?P<tree>/tree/[^/]+)?")
_FILE = re.compile(r"/(org/repo/resolve/[^/]+|files)/(?P<name>.+)")


class Hub(ThreadingHTTPServer):
    """Files are also under /files/. Set the attributes below to change how it behaves."""

    request_queue_size = 64
    latency = 0.0
    ranges = True
    digests = False  # whether a file's ETag is its SHA-256, as that of a large file is
    token = None  # without which the files are gated
    gated = ""  # the start of those files' names
    storage = None  # another server, to which the repository's files redirect
    redirect = None  # where every file redirects to
    drip = None  # (bytes, seconds): it sends each body in such pieces, with such pauses
    drip_headers = False  # whether that holds for a reply's status and headers too

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.url = Path(folder).absolute(), f"http://127.0.0.1:{self.server_port}"
        self.sent, self.authorizations = [], set()  # the size of each body; all that were seen
        self.requests, self._faults = [], {}  # the path and query of each request
        self.starts = []  # of each byte range that was asked for
        self.stopped = threading.Event()

    def fail(self, ending, faults, headers=None):
        """Gives the next requests whose path ends so one of `faults` each. A fault is a status,
        "hang up", "cut" for a body that breaks off halfway, "garble" for one that is reversed, or
        "portal" for a web page. None is a sound reply."""
        self._faults[ending] = iter(faults), headers

    def next_fault(self, path):
        for ending, (faults, headers) in self._faults.items():
            if path.endswith(ending):
                return next(faults, None), headers
        return None, None

    def settings(self, home):
        """The variables by which huggingface_hub comes here, with its cache in `home`."""
        home = str(Path(home).absolute())
        return {
            "HF_ENDPOINT": self.url, "HF_HOME": home, "HF_HUB_CACHE": home, "NO_PROXY": "127.0.0.1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }  # fmt: skip

    def handle_error(self, request, address):
        """A client may hang up on a body that it does not want."""


@contextlib.contextmanager
def serving(folder):
    with running(Hub(folder)) as hub:
        try:
            yield hub
        finally:
            hub.stopped.set()


@contextlib.contextmanager
def running(server):
    with server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        time.sleep(hub.latency)
        hub.authorizations.add(self.headers["Authorization"])
        hub.requests.append(self.path)
        self.fault, headers = hub.next_fault(path)
        self.close_connection |= self.fault in ("hang up", "cut")
        if self.fault == "hang up":
            return
        if isinstance(self.fault, int):
            self._reply(self.fault, headers=headers)
        elif path == "/login" or self.fault == "portal":
            self._reply(200, b"<html>Sign in</html>", {"Content-Type": "text/html"})
        elif path == "/api/models/org/repo/refs":  # which llama.cpp asks for
            branch = {"name": "main", "targetCommit": COMMIT}
            self._reply(200, json.dumps({"branches": [branch]}).encode())
        elif api := _API.fullmatch(path):
            self._list(api["tree"])
        elif file := _FILE.fullmatch(path):
            self._file(file["name"])
        else:
            self._reply(404, headers={"X-Error-Code": "RepoNotFound"} if "api" in path else {})

    do_HEAD = do_GET

    def _list(self, as_tree):
        folder = self.server.folder
        files = {str(p.relative_to(folder)): p for p in sorted(folder.rglob("*")) if p.is_file()}
        info = {"id": "org/repo", "sha": COMMIT, "siblings": [{"rfilename": n} for n in files]}
        tree = [
            {"type": "file", "path": name, "size": path.stat().st_size, "oid": _tag(path)}
            for name, path in files.items()
        ]
        self._reply(200, json.dumps(tree if as_tree else info).encode())

    def _file(self, name):
        hub, path = self.server, self.server.folder / name
        if (
            hub.token
            and name.startswith(hub.gated)
            and self.headers["Authorization"] != f"Bearer {hub.token}"
        ):
            return self._reply(401, headers={"X-Error-Code": "GatedRepo"})
        if not path.is_file():
            return self._reply(404, headers={"X-Error-Code": "EntryNotFound"})
        tag = hashlib.sha256(path.read_bytes()).hexdigest() if hub.digests else _tag(path)
        size, headers = path.stat().st_size, {"X-Repo-Commit": COMMIT, "ETag": f'"{tag}"'}
        if place := hub.redirect or (hub.storage and f"{hub.storage.url}/files/{quote(name)}"):
            return self._reply(302, headers=headers | {"Location": place, "X-Linked-Size": size})
        asked = hub.ranges and re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")
        if not asked:
            return self._reply(200, path.read_bytes(), headers)
        start, end = int(asked[1]), min(int(asked[2] or size) + 1, size)
        hub.starts.append(start)
        if start >= size:
            return self._reply(416, headers={"Content-Range": f"bytes */{size}"})
        with open(path, "rb") as file:
            file.seek(start)
            body = file.read(end - start)
        self._reply(206, body, headers | {"Content-Range": f"bytes {start}-{end - 1}/{size}"})

    def _reply(self, status, body=b"", headers=None):
        fields = {"Content-Length": len(body), **(headers or {})}
        lines = [f"HTTP/1.1 {status} {self.responses[status][0]}"]
        lines += [f"{name}: {value}" for name, value in fields.items()]
        self._send("\r\n".join([*lines, "", ""]).encode(), self.server.drip_headers)
        if self.command == "GET":
            self.server.sent.append(len(body))
            body = body[::-1] if self.fault == "garble" else body
            self._send(body[: len(body) // 2] if self.fault == "cut" else body, True)

    def _send(self, data, may_drip):
        if not (may_drip and self.server.drip):
            return self.wfile.write(data)
        size, pause = self.server.drip
        for start in range(0, len(data), size):
            self.wfile.write(data[start : start + size])
            if self.server.stopped.wait(pause):
                raise ConnectionAbortedError


def _tag(path):
    status = path.stat()
    return hashlib.sha1(f"{path} {status.st_size} {status.st_mtime_ns}".encode()).hexdigest()


class SocksProxy(ThreadingTCPServer):
    """A SOCKS5 proxy on loopback. It leads only to `hub`, whatever address it is asked for."""

    daemon_threads = True

    def __init__(self, hub):
        super().__init__(("127.0.0.1", 0), _SocksHandler)
        self.hub, self.connections = hub, 0


class _SocksHandler(BaseRequestHandler):
    def handle(self):
        client = self.request
        client.recv(256)  # the ways to log in
        client.sendall(b"\x05\x00")
        client.recv(256)  # the address
        client.sendall(b"\x05\x00\x00\x01" + bytes(6))
        self.server.connections += 1
        self.server.hub.finish_request(client, self.client_address)
