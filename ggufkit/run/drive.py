"""`bench --write-layout`: the latency, queue depth and bandwidth of the drive under a model."""

import random
import time
from pathlib import Path

from ggufkit import hardware, system
from ggufkit.container.atomic import check_targets, write_file
from ggufkit.container.files import File
from ggufkit.container.model import Model
from ggufkit.errors import UsageError
from ggufkit.job import Job
from ggufkit.store.locate import ModelPath, find_model
from ggufkit.store.presets import CUSTOM, Layout, layout_text
from ggufkit.table.paged import files_of
from ggufkit.units import KIB, MIB, PAGE_SIZE, format_size

_LEAST_FILE, _MOST_SEQUENTIAL = 8 * MIB, 512 * MIB
_SECONDS = 2.0  # for each of the three measurements, at most
_READS, _IN_FLIGHT = 2048, 64
_LARGEST_PAGE = 64 * KIB


def measure_layout(model: ModelPath | Model | None, output: ModelPath, job: Job = Job()) -> Layout:
    """Time reads of the model's largest file from a cold cache, and save them as a layout."""
    files, path = files_of(find_model(model)), Path(output)
    check_targets([path], files, job.force)
    with File(max(files, key=lambda each: each.stat().st_size)) as file:
        if file.size < _LEAST_FILE:
            cause = f"{file.path} is too small to time a drive by"
            raise UsageError(cause, f"Name a model of {format_size(_LEAST_FILE)} or more")
        latency, overlapped = _seconds_a_read(file, 1), _seconds_a_read(file, _IN_FLIGHT)
        bandwidth, readahead = _bytes_a_second(file), hardware.readahead(file.path)
    page_size = PAGE_SIZE
    while page_size < _LARGEST_PAGE and 2 * page_size / bandwidth < overlapped / 4:
        page_size *= 2  # for as long as transferring it costs little beside finding it
    layout = Layout(
        CUSTOM,
        "measured by ggufkit bench",
        latency_ms=float(f"{1e3 * latency:.3g}"),
        queue_depth=min(max(round(latency / overlapped), 1), _IN_FLIGHT),
        bandwidth_mb_s=float(f"{bandwidth / 1e6:.3g}"),
        page_size=page_size,
        readahead_kib=Layout.readahead_kib if readahead is None else readahead // KIB,
    )
    write_file(path, [layout_text(layout).encode()], files, job.force)
    return layout


def _from_cold(file: File, advice: str) -> float:
    if not system.drop_cache(file.fd, 0, file.size):
        raise UsageError(
            f"the page cache of {file.path} could not be emptied, so its drive cannot be timed",
            "Stop any program that has it open, and keep it on a real drive under Linux",
        )
    system.advise(file.fd, advice)
    return time.perf_counter()


def _seconds_a_read(file: File, in_flight: int) -> float:
    pages = range(0, file.size - PAGE_SIZE, 4 * PAGE_SIZE)  # no two are neighbours
    offsets = random.Random(in_flight).sample(pages, min(_READS, len(pages)))
    began, done = _from_cold(file, "RANDOM"), 0
    while (batch := offsets[done : done + in_flight]) and time.perf_counter() - began < _SECONDS:
        for offset in batch if in_flight > 1 else ():
            system.advise(file.fd, "WILLNEED", offset, PAGE_SIZE)
        for offset in batch:
            file.read(offset, PAGE_SIZE)
        done += len(batch)
    return (time.perf_counter() - began) / max(done, 1)


def _bytes_a_second(file: File) -> float:
    began, done = _from_cold(file, "SEQUENTIAL"), 0
    for chunk in file.chunks(0, min(file.size, _MOST_SEQUENTIAL)):
        done += len(chunk)
        if time.perf_counter() - began > _SECONDS:
            break
    return done / (time.perf_counter() - began)
