"""The `pin` command: it locks a model's most used pages in the page cache, or lists cached ones."""

import contextlib
import logging
import mmap
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Unpack

from ggufkit import hardware, system
from ggufkit.calibrate.expert_counts import find_usage
from ggufkit.container.files import File, plain_opener
from ggufkit.container.model import Model
from ggufkit.container.tensors import TABLE, group_of
from ggufkit.errors import UsageError
from ggufkit.job import progress
from ggufkit.llamacpp.programs import find_installation
from ggufkit.plan.machine import MachineKwargs, MachineOptions, embedded_machine, machine_of
from ggufkit.plan.memory import Demand, model_demand
from ggufkit.plan.placement import Placement, launch_line, log_assumptions, place, require_plannable
from ggufkit.presets import load_layout
from ggufkit.store.locate import AnyPath, find_model
from ggufkit.table.model import companion_files, files_of, is_paged, is_stub
from ggufkit.units import GIB, format_size, round_up

log = logging.getLogger(__name__)


class ByteRange(NamedTuple):
    path: Path
    start: int
    stop: int


@dataclass(frozen=True)
class HotSet:
    """The pages of a model's files that a plan keeps in RAM.

    Tensors on the GPU are left out. So is an n-gram table that does not fit entirely, or that is
    paged, since `ggufkit exec` then loads the table's most used rows itself.
    """

    ranges: list[ByteRange]
    placement: Placement
    launch: list[str]  # the llama-server command that makes use of these pages

    @property
    def size(self) -> int:
        return sum(each.stop - each.start for each in self.ranges)

    def warm(self) -> None:
        """Read the pages into the page cache without locking them, so they may be evicted."""
        self._require_ram()
        self._load(None)

    @contextlib.contextmanager
    def pinned(self) -> Iterator[None]:
        """Lock the pages in the page cache for as long as the `with` block runs."""
        self._require_ram()
        limit = system.raise_memlock_limit()
        if limit is not None and limit < self.size and not system.may_exceed_memlock_limit(limit):
            raise UsageError(
                f"the hot set takes {format_size(self.size)}, and the memlock limit allows "
                f"{format_size(limit)}",
                "Raise it (`* - memlock unlimited` in /etc/security/limits.conf, "
                "LimitMEMLOCK=infinity in a systemd unit, or --ulimit memlock=-1 in Docker), run "
                "this as root, or use --warm, which needs no lock",
            )
        if self.placement.is_cold("experts"):
            # Read-ahead may have cached the files in folios of up to 2 MiB, and locking part of a
            # folio holds all of it, cold experts included. So evict them first.
            for path in {each.path for each in self.ranges}:
                with File(path) as file:
                    system.advise(file.fd, "DONTNEED")
        with contextlib.ExitStack() as mappings:
            self._load(mappings)
            yield

    def _require_ram(self) -> None:
        ram = hardware.ram()
        if ram and self.size > ram:
            sizes = f"{format_size(self.size)}, and this machine has {format_size(ram)}"
            remedy = f"Plan for this one with --ram-gib {ram // GIB}"
            raise UsageError(f"the hot set takes {sizes}", remedy)

    def _load(self, mappings: contextlib.ExitStack | None) -> None:
        """Read every range. If `mappings` is given, the ranges stay locked until that closes."""
        with plain_opener() as opener, progress("loading", self.size) as advance:
            for path, start, stop in self.ranges:
                file = opener(path)
                system.advise(file.fd, "RANDOM")  # Read-ahead would bring cold experts along.
                for chunk in file.chunks(start, min(stop, file.size) - start):
                    advance(len(chunk))
                if mappings is not None:
                    self._lock(mappings, file, start, stop - start)

    def _lock(self, mappings: contextlib.ExitStack, file: File, start: int, size: int) -> None:
        try:
            mappings.enter_context(system.locked_in_memory(file.fd, start, size))
        except MemoryError:
            amount = f"{format_size(self.size)} in {len(self.ranges):,} ranges"
            remedy = "Lower --ram-gib, close other programs, or on Linux raise vm.max_map_count"
            raise UsageError(f"the system would not lock {amount}", remedy) from None


def hot_set(
    model: AnyPath | Model | None = None,
    *,
    ram_gib: float | None = None,
    layout: AnyPath | None = None,
    profile: AnyPath | None = None,
    imatrix: AnyPath | None = None,
    **machine_options: Unpack[MachineKwargs],
) -> HotSet:
    """Return the pages of a model that should be pinned in RAM.

    With `ram_gib`, the plan is for the machine that the arguments describe. Otherwise it is for the
    machine whose description `split --ram-gib` stored in the model. `layout` describes the drive,
    and `profile` or `imatrix` says how often each expert is used.
    """
    model = find_model(model)
    files_of(model)  # This raises if a table file is missing.
    require_plannable(model)
    ram_gib, options = MachineOptions(**machine_options).with_preset(ram_gib)
    if ram_gib is None:
        options.require_unset(layout=layout)
        machine = embedded_machine(model)
    else:
        machine = machine_of(load_layout(layout or "nvme"), ram_gib, options)
    if not machine:
        remedy = "Give --ram-gib, or `ggufkit split` it first"
        raise UsageError(f"{model.path} holds no plan", remedy)
    demand = model_demand(model, find_usage(model, profile, imatrix), machine.context)
    placement = place(demand, machine, pinned=True)
    log_assumptions(demand, placement)
    pinned_speed = placement.forecast.tokens_per_second
    unpinned_speed = place(demand, machine).forecast.tokens_per_second
    if unpinned_speed > 1.001 * pinned_speed:  # The margin is for rounding errors.
        log.warning(
            f"by the forecast the page cache does better by itself: {unpinned_speed:.1f} tokens "
            f"per second against {pinned_speed:.1f}"
        )
    launch = launch_line(placement, str(model.path), is_paged(model), find_installation())
    return HotSet(_whole_pages(_hot_ranges(model, demand, placement)), placement, launch)


def _hot_ranges(model: Model, demand: Demand, placement: Placement) -> list[ByteRange]:
    """Return the byte ranges of the dense weights, table and expert slabs that stay in RAM."""
    names = [tensor.name for tensor in demand.dense]
    if demand.table and not placement.is_cold("table"):
        names.append(TABLE)
    tensors = (model.tensors[name] for name in names if name not in placement.offload.tensors)
    ranges = [ByteRange(tensor.path, tensor.offset, tensor.end) for tensor in tensors]
    if experts := demand.experts:
        for number in placement.hot_experts.tolist():
            block, expert = divmod(number, experts.count)
            for tensor in (model.tensors[each.name] for each in experts.tensors[block]):
                slab = tensor.nbytes // experts.count
                start = tensor.offset + expert * slab
                ranges.append(ByteRange(tensor.path, start, start + slab))
    return ranges


def _whole_pages(ranges: list[ByteRange]) -> list[ByteRange]:
    """Widen ranges to whole pages, sort them, and join those that touch."""
    joined: list[ByteRange] = []
    for path, start, stop in sorted(each for each in ranges if each.start < each.stop):
        start, stop = start - start % mmap.PAGESIZE, round_up(stop, mmap.PAGESIZE)
        if joined and joined[-1].path == path and start <= joined[-1].stop:
            previous = joined.pop()
            start, stop = previous.start, max(stop, previous.stop)
        joined.append(ByteRange(path, start, stop))
    return joined


def residency(model: AnyPath | Model | None = None) -> dict[str, Any]:
    """Return the bytes of a model that are in the page cache now, by group and by tensor."""
    model = find_model(model)
    parts = [(group_of(n), n, t) for n, t in model.tensors.items() if not is_stub(model, n)]
    for header in companion_files(model):
        parts += [("table", f"{header.path.name}: {t.name}", t) for t in header.tensors]
    groups = {group: {"size": 0, "resident": 0} for group in sorted(part[0] for part in parts)}
    tensors = []
    for group, name, tensor in parts:
        with File(tensor.path) as file:
            held = system.resident_bytes(file.fd, tensor.offset, tensor.nbytes)
        if held is None:
            raise UsageError("this system does not say what is resident", "Use Linux or macOS")
        tensors.append({"name": name, "group": group, "size": tensor.nbytes, "resident": held})
        groups[group]["size"] += tensor.nbytes
        groups[group]["resident"] += held
    return {"version": 1, "model": str(model.path), "groups": groups, "tensors": tensors}
