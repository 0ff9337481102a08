"""The `plan` command: a model's bottleneck on a machine, and the remedies that would speed it up.

The gain of each remedy is found by planning again with it. Nothing is written.
"""

import logging
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from ggufkit.bridge import library
from ggufkit.calibrate.expert_counts import usage_for_plan
from ggufkit.container.model import Model, stem_of
from ggufkit.container.types import TYPES
from ggufkit.errors import BridgeError, GgufkitError
from ggufkit.llamacpp.flags import TABLE_FILE
from ggufkit.llamacpp.kinds import use_of
from ggufkit.llamacpp.programs import Installation, find_installation, require_preloadable
from ggufkit.plan import tables
from ggufkit.plan.machine import Cards, Machine, MachineOptions, detect_machine, find_drive
from ggufkit.plan.memory import Demand, TooLittleRamError, model_demand, paged_table_demand
from ggufkit.plan.placement import (
    WORTHWHILE,
    Placement,
    launch_line,
    note_assumptions,
    obstacle_to_planning,
    place,
    require_plannable,
    try_to_place,
)
from ggufkit.plan.quants import DECENT_LOSS, Quant, SmallerQuants
from ggufkit.plan.ranking import Candidate, check_rankable, likely_loss, rank
from ggufkit.presets import load_layout
from ggufkit.quant.formats import TYPICAL_ERRORS, parse_type
from ggufkit.store.browse import FoundModel, ModelSources, browse
from ggufkit.store.locate import ModelPath
from ggufkit.table.geometry import rows_per_token
from ggufkit.table.model import files_of, headers_of, paging_and_curve
from ggufkit.table.profile import read_profile
from ggufkit.units import as_argument, format_size

FOR_SPEED = "quantize-for-speed"
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Remedy:
    id: str
    summary: str
    gain: float  # the estimated ratio of tokens per second
    lossy: bool
    commands: list[list[str]]


@dataclass(frozen=True)
class Advice:
    model: str  # for one on a server, its path after the download
    size: int  # of all the model's files
    placement: Placement  # of the model as it is, in stock llama.cpp
    streaming: Placement | None  # through `exec`, where the experts do not fit
    launch: list[str]
    remedies: list[Remedy]
    download: list[str]  # a command, if one is needed
    ranking: list[Candidate] = field(default_factory=list)  # The advice is for the first.

    def to_json(self) -> dict[str, Any]:
        return {
            "version": 1,
            "model": self.model,
            "size": self.size,
            **self.placement.to_json(),
            "streaming": self.streaming and self.streaming.to_json(),
            "launch": self.launch,
            "remedies": list(map(asdict, self.remedies)),
            "download": self.download,
            "ranking": [each.to_json() for each in self.ranking],
        }


def advise(
    model: ModelSources = None,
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
) -> Advice:
    """Plan a model for a machine. What is not given of the machine is read from this one.

    `model` may be an address or an unfinished download, too. Several, as in a repository, a folder
    or a list, are ranked, and the advice is for the best. There is no ranking if one of them cannot
    be read, or if a folder or repository holds different checkpoints.
    """
    if len(entries := browse(model)) > 1:
        entries = check_rankable(entries)
    else:
        require_plannable(entries[0].model)
    first = next((each for each in entries if isinstance(each.found, Model)), entries[0]).model
    options = MachineOptions(vram_gib, reserve_gib, ctx, unified, ram_gb_s, vram_gb_s)
    installation = find_installation()
    drive, layout_flag = find_drive(first, layout)
    machine = detect_machine(drive, ram_gib, options, installation)
    no_bridge = _obstacle_to_bridge(installation)
    advisor_for = partial(_Advisor, machine, layout_flag, installation, no_bridge, profile, imatrix)
    if len(entries) == 1:
        return advisor_for(first).advice()

    def candidate(entry: FoundModel) -> Candidate:
        try:
            return advisor_for(entry.model).as_candidate(entry.name)
        except (GgufkitError, OSError) as error:  # One model's fault must not hide the others.
            return Candidate(entry.name, problem=str(error))

    ranked = rank(list(map(candidate, entries)))
    require_plannable(best := next(each.model for each in entries if each.name == ranked[0].name))
    return replace(advisor_for(best).advice(), ranking=ranked)


def _obstacle_to_bridge(installation: Installation) -> str | None:
    try:
        require_preloadable(installation.server)
    except BridgeError as error:
        return str(error)
    return library.obstacle()


@dataclass
class _Advisor:
    """Works out the advice for one model on one machine."""

    machine: Machine
    layout_flag: str  # what commands give as --layout
    installation: Installation
    no_bridge: str | None  # why the bridge cannot run here
    profile: ModelPath | None
    imatrix: ModelPath | None
    model: Model

    def __post_init__(self) -> None:
        model, profile, imatrix = self.model, self.profile, self.imatrix
        usage = usage_for_plan(model, profile, imatrix)
        self.demand = model_demand(model, usage, self.machine.context)
        self.paging, self.curve = paging_and_curve(model)
        self.path = as_argument(model.path)
        self.size = sum(header.file_size for header in headers_of(model))
        given = (("--profile", profile), ("--imatrix", imatrix))
        self.usage_flags = [w for flag, path in given if path for w in (flag, as_argument(path))]
        self.sensitivities = {}
        if profile and (measured := read_profile(Path(profile)).measured):
            self.sensitivities = measured.require_fit(model, profile).sensitivities
        self.weighted = bool(imatrix or self.sensitivities)  # Columns' importance is known.

    @cached_property
    def stock(self) -> Placement:
        return place(self.demand, self.machine)

    @cached_property
    def streamed(self) -> Placement | None:
        """The placement under `exec`, or None if the experts fit or the bridge cannot run."""
        if self.no_bridge:
            return None
        placement = place(self.demand, self.machine, streamed=True)
        return placement if placement.is_cold("experts") else None

    def advice(self) -> Advice:
        model = self.model
        try:
            now = self.stock
        except TooLittleRamError as error:
            raise self._with_way_out(error) from None
        note_assumptions(self.demand, now)
        if self.no_bridge and self.paging:
            log.warning("this paged model will not run here: %s", self.no_bridge)
        elif self.no_bridge and now.is_cold("experts"):
            log.warning("the experts cannot be streamed here: %s", self.no_bridge)
        if problem := self._missing_architecture():
            log.warning("%s will not run here: %s", model.path, problem)
        launch, remedies = self._launch(now), self._remedies()
        download = model.location.download(files_of(model))
        return Advice(str(model.path), self.size, now, self.streamed, launch, remedies, download)

    def as_candidate(self, name: str) -> Candidate:
        candidate = Candidate(name, self.size, likely_loss(self.model, self.paging))
        problem: str | None
        if types := use_of(self.model).fork_types:
            problem = f"stock llama.cpp cannot load its {' and '.join(types)}"
        elif self.paging and self.no_bridge:
            problem = f"it is paged, and {self.no_bridge}"
        elif not (problem := obstacle_to_planning(self.model) or self._missing_architecture()):
            try:
                return replace(candidate, placement=self.streamed or self.stock)
            except TooLittleRamError as error:
                problem = str(error)
        return replace(candidate, problem=problem)

    def _missing_architecture(self) -> str | None:
        if not self.installation.lacks(name := self.model.architecture):
            return None
        return f"{self.installation.path} lacks the architecture {name}. Install a newer llama.cpp"

    def _with_way_out(self, error: TooLittleRamError) -> TooLittleRamError:
        """Add to the error a command that would make a model that runs, if there is one."""
        cause, remedy, least = f"{self.model.path}: {error.cause}", error.remedy, error.least
        if self.paging and self.curve:
            table = paged_table_demand(self.paging, rows_per_token(self.model), self.curve)
            if try_to_place(replace(self.demand, table=table), self.machine):
                remedy += ". A smaller hot file would fit"
                return TooLittleRamError(cause, remedy, least, self._command("split"))
        if not (quant := self._quants().best_that_runs()):
            return TooLittleRamError(cause, remedy, least)
        remedy += f". With {quant.loss_in_words}, a quant of {format_size(quant.size)} would run"
        return TooLittleRamError(cause, remedy, least, self._quantize(quant))

    def _quants(self) -> SmallerQuants:
        model, machine = self.model, self.machine
        return SmallerQuants(model, self.demand, machine, self.weighted, self.sensitivities)

    def _launch(self, placement: Placement) -> list[str]:
        return launch_line(placement, self.path, bool(self.paging), self.installation)

    def _command(self, name: str, *options: str, layout: str = "") -> list[str]:
        machine = [*self.machine.flags, "--layout", layout or self.layout_flag]
        return ["ggufkit", name, self.path, *machine, *self.usage_flags, *options]

    def _quantize(self, quant: Quant) -> list[str]:
        weights = self.usage_flags if self.weighted else []
        return ["ggufkit", "quantize", self.path, *quant.options, *weights]

    def _remedy(
        self, name: str, summary: str, then: Placement, *commands: list[str], lossy: bool = False
    ) -> Remedy:
        return Remedy(name, summary, then.gain_over(self.stock), lossy, list(commands))

    def _remedies(self) -> list[Remedy]:
        """Return the worthwhile remedies by their gain.

        But streaming comes first, since it is exact and writes nothing, and so does leaving alone a
        model that waits for nothing. What only trades quality for speed comes last.
        """
        # Of the remedies that gain alike, the one that loses less comes first.
        found = [*self._expert_remedies(), *self._quant_remedies()]
        if table := tables.hashed_table(self.model, self.paging, self.curve):
            found += [*self._exact_table_remedies(table), *self._lossy_table_remedies(table)]
        found = [remedy for remedy in found if remedy.gain >= WORTHWHILE]
        if all(each.id == FOR_SPEED for each in found):
            why = "it fits, and only a loss of quality" if found else "no change"
            summary = f"Nothing: {why} would gain as much as 5%"
            found.append(Remedy("nothing", summary, 1.0, False, []))
        return sorted(found, key=lambda r: (r.id != "stream", r.id == FOR_SPEED, -round(r.gain, 2)))

    def _expert_remedies(self) -> Iterator[Remedy]:
        """Offer to stream the experts, or to pin them where the bridge cannot run."""
        if self.no_bridge:
            pinned = place(self.demand, self.machine, pinned=True)
            commands = self._command("pin"), self._launch(pinned)
            yield self._remedy("pin", "Pin the hottest experts", pinned, *commands)
        elif self.streamed:
            summary = "Stream the experts. It is exact, and writes nothing"
            yield self._remedy("stream", summary, self.streamed, self._launch(self.streamed))

    def _quant_remedies(self) -> Iterator[Remedy]:
        """Offer the largest quant that fits, and the smallest decent one, which is the quickest.

        The second is the same on every machine, so more RAM never ends in slower advice.
        """

        def remedy(name: str, quant: Quant, effect: str) -> Remedy:
            summary = (
                f"A quant of {format_size(quant.size)}, which {effect}. Expect "
                f"{quant.loss_in_words}. Download one, or make it"
            )
            return self._remedy(name, summary, quant.placement, self._quantize(quant), lossy=True)

        quants, baseline = self._quants(), self.stock
        quickest = quants.smallest_decent()
        if baseline.is_cold("experts"):
            largest = quants.largest_that_fits()
            if largest and largest.loss < DECENT_LOSS and not largest.placement.is_cold("experts"):
                yield remedy("quantize", largest, "would fit")
                baseline = largest.placement
            elif quickest:
                cold = quickest.placement.is_cold("experts")
                effect = "would still not all fit" if cold else "would fit"
                yield remedy("quantize", quickest, effect)
                return
        if quickest and quickest.placement.gain_over(baseline) >= WORTHWHILE:
            yield remedy(FOR_SPEED, quickest, "gives a token fewer bytes to read")

    def _exact_table_remedies(self, table: tables.HashedTable) -> Iterator[Remedy]:
        """Offer to resize the hot file, to cluster the table, and to move it to a local drive."""
        demand, paging = self.demand, self.paging
        summary = "Cut the table's hot file at {hot}"
        yield from self._split("split", summary, table.with_any_hot_size(demand))
        if not (paging and paging.profiled_rows):
            summary = "Cluster the table. A --corpus of text like your own gains more"
            clustered = table.as_paged(demand, self.machine, table.type, cluster=True)
            lossy = bool(paging and not table.type.fits(paging.width))  # if rows share blocks
            yield from self._split("cluster", summary, clustered, "--cluster-ngrams", lossy=lossy)

        home = os.path.expanduser("~")  # It is the likeliest folder to be on a local drive.
        then = place(demand, replace(self.machine, table_layout=load_layout("nvme")))
        if paging:
            summary = "Keep the table's cold file on a local NVMe drive, behind a symlink"
            commands = [self._command("split", "--cold-dir", home, layout="nvme")]
        else:
            summary = "Keep a copy of the table on a local NVMe drive"
            copy = f"{home}/{stem_of(self.model.path)}-table.gguf"
            commands = [["ggufkit", "repack", self.path, "--table-only", "-o", copy]]
            commands.append([*self._launch(then), TABLE_FILE.name, copy])
        if paging or self.installation.takes(TABLE_FILE):
            summary += ". If your home is on none, change the folder"
            yield self._remedy("local-table", summary, then, *commands)

    def _lossy_table_remedies(self, table: tables.HashedTable) -> Iterator[Remedy]:
        """Offer a table of a smaller type, one that stays whole in RAM, and a small stock one."""
        demand, width, is_cold = self.demand, table.geometry.width, self.stock.is_cold("table")
        name = "int4" if table.type.bits > 6 else "iq3"
        if is_cold and (kind := parse_type(name, width)).bits < table.type.bits:
            summary = f"A smaller table: {{size}} as {kind.name}"
            then = table.as_type(demand, self.machine, kind)
            yield from self._split("table-type", summary, then, "--table-type", name, lossy=True)

        before = self.streamed or self.stock
        if not self.no_bridge and (best := tables.recommend_resident(table, demand, before)):
            summary = f"Keep the whole table in RAM: {best.description}"
            if before.streamed:
                summary += ". The gain is on top of streaming's"
            command = self._command("split", *best.option)
            yield Remedy("resident-table", summary, best.gain, True, [command])

        kind = TYPES["Q2_0"]
        saves_enough = table.type.bits >= kind.bits + tables.LEAST_SAVING
        if is_cold and saves_enough and not table.paging and kind.fits(width):
            summary = (
                f"A small table that needs no bridge: {{size}} as {kind.name}, with a relative "
                f"error of about {TYPICAL_ERRORS[kind.name] ** 0.5:.2f}"
            )
            then, option = table.as_type(demand, self.machine, kind), ("--table-type", kind.name)
            yield from self._split("standard-table", summary, then, *option, lossy=True)

    def _split(
        self, name: str, summary: str, demand: Demand | None, *options: str, lossy: bool = False
    ) -> Iterator[Remedy]:
        """Offer `ggufkit split` with options that give `demand`, if that exists and would run.

        In `summary`, {size} stands for the size of the new table and {hot} for its part in RAM.
        """
        if demand and (then := try_to_place(demand, self.machine)):
            hot, size = then.ram["table"], sum(then.bytes["table"].values())
            summary = summary.format(hot=format_size(hot), size=format_size(size))
            yield self._remedy(name, summary, then, self._command("split", *options), lossy=lossy)
