"""`pin`: holding a plan's hot set in the page cache, and seeing what is there."""

import contextlib
import errno
import logging
import mmap
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ggufkit import hardware, system
from ggufkit.calibrate.expert_counts import find_usage
from ggufkit.container.files import File, plain_opener
from ggufkit.container.header import Tensor
from ggufkit.container.model import Model
from ggufkit.container.tensors import TABLE, group_of
from ggufkit.errors import UsageError
from ggufkit.job import progress
from ggufkit.llamacpp.programs import find_installation
from ggufkit.plan.demand import Demand, model_demand, require_plannable
from ggufkit.plan.launch_line import launch_line
from ggufkit.plan.machine import Cards, Details, Machine, machine_of
from ggufkit.plan.placement import Placement, note_assumptions
from ggufkit.plan.planner import embedded_machine, place
from ggufkit.store.locate import ModelPath, find_model
from ggufkit.store.presets import load_layout
from ggufkit.table.paged import files_of, is_paged, open_table_files
from ggufkit.units import GIB, format_size, round_up

log = logging.getLogger(__name__)


class Range(NamedTuple):
    path: Path
    start: int
    stop: int


@dataclass(frozen=True)
class HotSet:
    """Whole pages of a model's files. It leaves out what the plan puts on the GPU; a paged table,
    whose hot file the bridge holds; and a stock table that does not fit whole."""

    ranges: list[Range]
    placement: Placement
    launch: list[str]

    @property
    def size(self) -> int:
        return sum(each.stop - each.start for each in self.ranges)

    def warm(self) -> None:
        """Read it into the page cache, which may let it go again."""
        self._load(None)

    @contextlib.contextmanager
    def pinned(self) -> Iterator[None]:
        """Lock it there for as long as the block runs."""
        with contextlib.ExitStack() as mappings:
            self._load(mappings)
            yield

    def _load(self, mappings: contextlib.ExitStack | None) -> None:
        if self.size > (ram := hardware.ram() or self.size):
            raise UsageError(
                f"the hot set takes {format_size(self.size)}, and this machine has "
                f"{format_size(ram)}",
                f"Plan for this one with --ram-gib {ram // GIB}",
            )
        if mappings is not None:
            self._check_limit()
            # Read-ahead caches pieces of up to 2 MiB, and locking part of one holds it all.
            for path in {r.path for r in self.ranges} if self.placement.is_cold("experts") else ():
                with File(path) as file:
                    system.advise(file.fd, "DONTNEED")
        with plain_opener() as opener, progress("loading", self.size) as advance:
            for path, start, stop in self.ranges:
                file = opener(path)
                system.advise(file.fd, "RANDOM")  # or read-ahead would bring cold experts along
                for chunk in file.chunks(start, min(stop, file.size) - start):
                    advance(len(chunk))
                if mappings is not None:
                    self._lock(mappings, file.fd, start, stop - start)

    def _check_limit(self) -> None:
        limit = system.lock_limit()
        if limit is not None and limit < self.size and not system.may_lock_beyond(limit):
            raise UsageError(
                f"the hot set takes {format_size(self.size)}, and the memlock limit allows "
                f"{format_size(limit)}",
                "Raise it (`* - memlock unlimited` in /etc/security/limits.conf, "
                "LimitMEMLOCK=infinity in a systemd unit, or --ulimit memlock=-1 in Docker), run "
                "this as root, or use --warm, which needs no lock",
            )

    def _lock(self, mappings: contextlib.ExitStack, fd: int, start: int, size: int) -> None:
        try:
            mappings.enter_context(contextlib.closing(system.Mapping(fd, start, size))).lock()
        except OSError as error:
            if error.errno not in (errno.ENOMEM, errno.EAGAIN):
                raise
            raise UsageError(
                f"the system would not lock {format_size(self.size)} in {len(self.ranges):,} "
                "ranges",
                "Lower --ram-gib, close other programs, or raise vm.max_map_count",
            ) from None


def hot_set(
    model: ModelPath | Model | None = None,
    *,
    ram_gib: float | None = None,
    vram_gib: Cards | None = None,
    unified: bool = False,
    ram_gb_s: float | None = None,
    vram_gb_s: float | None = None,
    reserve_gib: float | None = None,
    ctx: int | None = None,
    layout: ModelPath | None = None,
    profile: ModelPath | None = None,
    imatrix: ModelPath | None = None,
) -> HotSet:
    """For the machine that the model was split for; or with `ram_gib`, for the one described."""
    model = find_model(model)
    files_of(model)
    require_plannable(model)
    details = Details(vram_gib, reserve_gib, ctx, unified, ram_gb_s, vram_gb_s)
    machine: Machine | None
    if ram_gib is not None:
        machine = machine_of(load_layout(layout or "nvme"), ram_gib, details)
    else:
        details.refuse_alone(layout=layout)
        machine = embedded_machine(model)
    if not machine:
        raise UsageError(
            f"{model.path} holds no plan", "Give --ram-gib, or `ggufkit split` it first"
        )
    demand = model_demand(model, find_usage(model, profile, imatrix), machine.context)
    placement = place(demand, machine, pinned=True)
    note_assumptions(demand, placement)
    cached = place(demand, machine, pinned=False).forecast.tokens_per_second
    if cached > 1.001 * placement.forecast.tokens_per_second:
        log.warning(
            "by the forecast the page cache does better by itself: %.1f tokens per second "
            "against %.1f",
            *(cached, placement.forecast.tokens_per_second),
        )
    launch = launch_line(placement, str(model.path), is_paged(model), engine=find_installation())
    return HotSet(_whole_pages(_hot_ranges(model, demand, placement)), placement, launch)


def _hot_ranges(model: Model, demand: Demand, placement: Placement) -> list[Range]:
    names = [t.name for block in demand.dense for t in block]
    names += [demand.embeddings.name] if demand.embeddings else []
    names += [TABLE] if demand.table and not placement.is_cold("table") else []
    tensors = (model.tensors[name] for name in names if name not in placement.offload.tensors)
    ranges = [Range(tensor.path, tensor.offset, tensor.end) for tensor in tensors]
    if experts := demand.experts:
        for pair in placement.hot_experts.tolist():
            block, expert = divmod(pair, experts.count)
            for tensor in (model.tensors[each.name] for each in experts.tensors[block]):
                slab = tensor.nbytes // experts.count
                start = tensor.offset + expert * slab
                ranges.append(Range(tensor.path, start, start + slab))
    return ranges


def _whole_pages(ranges: list[Range]) -> list[Range]:
    """In file order, with neighbours joined."""
    joined: list[Range] = []
    for path, start, stop in sorted(each for each in ranges if each.start < each.stop):
        start, stop = start - start % mmap.PAGESIZE, round_up(stop, mmap.PAGESIZE)
        if joined and joined[-1].path == path and start <= joined[-1].stop:
            _, start, last = joined.pop()
            stop = max(stop, last)
        joined.append(Range(path, start, stop))
    return joined


def residency(model: ModelPath | Model | None = None) -> dict[str, Any]:
    """The bytes that are in the page cache now, by group and by tensor, made of JSON types."""
    model = find_model(model)
    parts: list[tuple[str, str, Tensor]] = [(group_of(n), n, t) for n, t in model.tensors.items()]
    if is_paged(model):
        parts = [part for part in parts if part[1] != TABLE]
        for header in open_table_files(model).headers:
            parts += [("table", f"{header.path.name}: {t.name}", t) for t in header.tensors]
    tensors = []
    sizes: Counter[str] = Counter()
    resident: Counter[str] = Counter()
    for group, name, tensor in parts:
        with File(tensor.path) as file:
            held = system.resident_bytes(file.fd, tensor.offset, tensor.nbytes)
        if held is None:
            raise UsageError("this system does not say what is resident", "Use Linux or macOS")
        tensors.append({"name": name, "group": group, "size": tensor.nbytes, "resident": held})
        sizes[group] += tensor.nbytes
        resident[group] += held
    groups = {name: {"size": sizes[name], "resident": resident[name]} for name in sorted(sizes)}
    return {"version": 1, "model": str(model.path), "groups": groups, "tensors": tensors}
