"""Resource limits, worker threads and progress bars for long-running commands."""

import contextlib
import itertools
import logging
import os
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from ggufkit.errors import UsageError
from ggufkit.units import GIB, MIB, as_number, as_size, ceil_div, format_size, require_choice

T = TypeVar("T")
U = TypeVar("U")

INTERPRETER_MEMORY = 256 * MIB  # Python with NumPy, numba and a tokenizer loaded
LINKS = ("auto", "copy", "symlink")
_CPUS = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
show_progress = False  # The command line turns it on when stderr is a terminal.
PROGRESS_LOG_SECONDS = 30.0
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    """The settings for how work is done. None of them changes the bytes of a model."""

    threads: int = _CPUS
    max_memory: int = 4 * GIB
    force: bool = False
    link: str = "auto"  # whether an unchanged file is copied or linked; one of LINKS
    converter: str | os.PathLike[str] | None = None  # llama.cpp's, for a source in safetensors
    fetch: bool = True  # whether a source may be downloaded or converted, as a dry run may not

    def __post_init__(self) -> None:
        object.__setattr__(self, "threads", as_number("threads", self.threads, least=1))
        object.__setattr__(self, "max_memory", as_size(self.max_memory))
        require_choice("link", self.link, LINKS)

    def spare_memory(self, held: int = 0, purpose: str = "this job") -> int:
        """Return the bytes of --max-memory left for buffers after the interpreter and `held` bytes.

        Raise UsageError if that is less than 64 MiB.
        """
        least = INTERPRETER_MEMORY + held + 64 * MIB
        if self.max_memory < least:
            raise UsageError(
                f"--max-memory {format_size(self.max_memory)} is too little for {purpose}",
                f"The least that works is --max-memory {ceil_div(least, MIB)}MiB",
            )
        return self.max_memory - INTERPRETER_MEMORY - held


def ordered_map(
    function: Callable[[T], U],
    items: Iterable[T],
    threads: int,
    on_stop: Callable[[], object] = lambda: None,
) -> Generator[U, None, None]:
    """Map a function over items on worker threads, in order, with at most `threads + 1` pending.

    At the end, or after an error, `on_stop` is called before the pending calls are waited for.
    """
    from concurrent.futures import Future, ThreadPoolExecutor

    with ThreadPoolExecutor(threads) as pool, contextlib.ExitStack() as stack:
        stack.callback(on_stop)
        pending: deque[Future[U]] = deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def prefetched(items: Iterable[T]) -> Iterator[T]:
    """Yield the same items, computing the next one on a worker thread while one is in use."""
    # Each item is boxed in a list: None can then mark the end, and `pop` drops the box's reference,
    # so that a large item is freed as soon as the caller is done with it.
    iterator = ([item] for item in items)
    for box in ordered_map(lambda _: next(iterator, None), itertools.count(), 1):
        if box is None:
            return
        yield box.pop()


class _ProgressLog:
    def __init__(self, label: str, total: int | None) -> None:
        self._label, self._total, self._done = label, total, 0
        self._began = self._logged = time.monotonic()

    def advance(self, amount: int) -> None:
        self._done += amount
        if (now := time.monotonic()) - self._logged >= PROGRESS_LOG_SECONDS:
            self._logged = now
            share = f"{min(self._done / self._total, 1):.0%}" if self._total else "still at work"
            log.info("%s: %s after %d s", self._label, share, now - self._began)


@contextlib.contextmanager
def progress(label: str, total: int | None, unit: str = "B") -> Iterator[Callable[[int], object]]:
    """Show progress, and yield the function that advances it.

    That is a bar on stderr if `show_progress` is set, and otherwise a line in the log now and then.
    """
    if not show_progress:
        yield _ProgressLog(label, total).advance
        return
    from tqdm import tqdm

    divisor = 1024 if unit == "B" else 1000
    with tqdm(
        desc=label, total=total, unit=unit, unit_scale=True, unit_divisor=divisor, leave=False
    ) as bar:
        yield bar.update
