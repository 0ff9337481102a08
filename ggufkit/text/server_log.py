"""The requests and replies in what `llama-server --verbose` prints, plain or with --log-jsonl.

    0.01.108.737 D srv    operator(): converted request: {"messages": ...}
    0.01.124.599 D Parsed message: {"role": "assistant", ...}

Some builds print `request:` and `response:` too, after a reply but before a stream.
"""

import logging
import re
from collections.abc import Iterator
from typing import IO

from ggufkit.text.allowance import Allowance
from ggufkit.text.losses import Losses
from ggufkit.text.messages import parsed
from ggufkit.text.records import Record, json_records, lines_of

_COLOUR = re.compile(r"\x1b\[[\d;]*m")
# A first line has the time, maybe after a journal's own, or is one that a server starts with.
_OPENING = re.compile(
    r'\s*(\{"type": ?"log",|[^\n{"]{0,80}\d\.\d\d\.\d{3}\.\d{3} [IWED] '
    r"|([IWED] )?(srv  |cmn  |(build|build_info|load_backend|ggml_\w+|common_\w+): ))"
)
_SERVER = re.compile(r"\bsrv  +[\w()]+: ")
_ENTRY = re.compile(
    r"(?:(?:srv +\S+ )(?P<kind>converted request|request|response)|Parsed message): +(?=\{|data:)"
)
_INSIDE_JSON = tuple(' \t"{}[]')
log = logging.getLogger(__name__)


def is_server_log(head: str) -> bool:
    head = _COLOUR.sub("", head)
    return bool(_OPENING.match(head) and _SERVER.search(head))


def server_records(
    stream: IO[str], name: str, head: str, losses: Losses, allowance: Allowance
) -> Iterator[Record]:
    entries: Iterator[tuple[str, str]]
    if head.lstrip().startswith("{"):
        logged = json_records(stream, name, allowance)
        entries = ((at, str(e.get("msg", "") if isinstance(e, dict) else e)) for at, e in logged)
    else:
        entries = _entries(stream, name, allowance)
    start, exchange = "", dict[str, object]()
    for place, entry in entries:
        match = _ENTRY.search(entry, 0, 200)
        body = match and parsed(_COLOUR.sub("", entry[match.end() :]))
        if not match or (isinstance(body, str) and body[0] == "{"):
            losses.unread.add("entries cut off" if match else "the server's own lines", len(entry))
            continue
        kind = match["kind"] or "parsed"
        side = "request" if kind.endswith("request") else "response"
        # A side that is there already belongs to the exchange before. `response` repeats `parsed`.
        if exchange and (kind == "converted request" or (kind != "response" and side in exchange)):
            yield start, {"request": None, "response": None, **exchange}
            exchange = {}
        start = start if exchange else place
        exchange[side] = body
        if kind == "response":
            yield start, {"request": None, **exchange}
            exchange = {}
    if exchange:
        yield start, {"request": None, "response": None, **exchange}
    if not start:
        log.warning(
            "%s is llama-server's log, and has no request or reply. "
            "Start the server with --verbose, or with --log-prompts-dir",
            name,
        )


def _entries(stream: IO[str], name: str, allowance: Allowance) -> Iterator[tuple[str, str]]:
    """A request is printed as it was sent, which may be on many lines."""
    start, lines = "", list[str]()
    gauge = allowance.gauge()
    for place, line in lines_of(stream, name, allowance):
        if lines and not line.startswith(_INSIDE_JSON):
            yield start, "".join(lines)
            lines, gauge = [], allowance.gauge()
        start = start if lines else place
        gauge.add(line, start)
        lines.append(line)
    if lines:
        yield start, "".join(lines)
