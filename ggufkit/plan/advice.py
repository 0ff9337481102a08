"""The `plan` command: a model's bottleneck on a machine, and the remedies that would speed it up.

Each remedy's gain is estimated by planning again with the remedy applied. Nothing is written.
"""

import logging
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Unpack

from ggufkit import system
from ggufkit.bridge import library
from ggufkit.calibrate.expert_counts import usage_for_plan, usage_in
from ggufkit.container.model import Model, stem_of
from ggufkit.container.types import TYPES
from ggufkit.errors import BridgeError, GgufkitError
from ggufkit.llamacpp.flags import TABLE_FILE
from ggufkit.llamacpp.kinds import ROTATION_KEY, intended_use, is_rotated
from ggufkit.llamacpp.programs import Installation, find_installation
from ggufkit.plan import tables
from ggufkit.plan.forecast import Forecast
from ggufkit.plan.machine import Machine, MachineKwargs, MachineOptions, detect_machine, find_drive
from ggufkit.plan.memory import Demand, TooLittleRamError, model_demand, paged_table_demand
from ggufkit.plan.placement import (
    WORTHWHILE,
    Placement,
    launch_line,
    log_assumptions,
    obstacle_to_planning,
    place,
    require_plannable,
    try_to_place,
)
from ggufkit.plan.quants import DECENT_LOSS, Quant, SmallerQuants
from ggufkit.plan.ranking import Candidate, check_rankable, estimated_loss, rank
from ggufkit.presets import load_layout
from ggufkit.quant.formats import TYPICAL_ERRORS, parse_type
from ggufkit.store.browse import FoundModel, ModelSources, browse
from ggufkit.store.locate import AnyPath, projector_for
from ggufkit.table.geometry import rows_per_token
from ggufkit.table.model import files_of, headers_of, paging_and_curve
from ggufkit.table.profile import read_profile
from ggufkit.table.recording import read_recording
from ggufkit.units import as_argument, format_size

QUANTIZE_FOR_SPEED = "quantize-for-speed"  # the id of a remedy
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Remedy:
    """A change that would speed a model up, with the commands that make it."""

    id: str
    summary: str
    gain: float  # the estimated ratio of tokens per second
    lossy: bool
    commands: list[list[str]]


@dataclass(frozen=True)
class Answer:
    """The best way to run a model as it is, with no loss and no new file."""

    summary: str  # what to do
    commands: list[list[str]]
    forecast: Forecast | None  # None if the model does not run as it is

    def to_json(self) -> dict[str, Any]:
        forecast = self.forecast and self.forecast.to_json()
        return {"summary": self.summary, "commands": self.commands, "forecast": forecast}


@dataclass(frozen=True)
class Advice:
    """The result of `ggufkit plan`: how a model would run on a machine, and how to speed it up."""

    model: str  # its path; for a remote model, the path after downloading
    size: int  # bytes, of all the model's files
    placement: Placement  # of the model as it is, in stock llama.cpp
    streaming: Placement | None  # under `ggufkit exec`, if the experts do not fit
    launch: list[str]
    remedies: list[Remedy]
    download: list[str]  # a command, if one is needed
    answer: Answer
    ranking: list[Candidate] = field(default_factory=list)  # best first, if there are several

    def to_json(self) -> dict[str, Any]:
        return {
            "version": 1,
            "model": self.model,
            "size": self.size,
            "answer": self.answer.to_json(),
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
    layout: AnyPath | None = None,
    profile: AnyPath | None = None,
    imatrix: AnyPath | None = None,
    **machine_options: Unpack[MachineKwargs],
) -> Advice:
    """Plan a model for a machine. Properties of the machine that are not given are detected.

    `model` may also be a URL or an unfinished download. If it names several models, as a
    repository, folder or list does, they are ranked and the advice is for the best. The ranking is
    refused if one cannot be read, or if a folder or repository holds different checkpoints.
    """
    options = MachineOptions(**machine_options)
    entries = browse(model, whole_folders=True)
    if len(entries) > 1:
        entries = check_rankable(entries)
    else:
        require_plannable(entries[0].model)
    first = next((each for each in entries if isinstance(each.found, Model)), entries[0]).model
    installation = find_installation()
    drive, layout_flag = find_drive(first, layout)
    machine = detect_machine(drive, ram_gib, options, installation)
    problem = _obstacle_to_bridge(machine, installation)
    advisor_for = partial(_Advisor, machine, layout_flag, installation, problem, profile, imatrix)
    if len(entries) == 1:
        return advisor_for(first).advice()

    def candidate(entry: FoundModel) -> Candidate:
        try:
            return advisor_for(entry.model).as_candidate(entry.name)
        except (GgufkitError, OSError) as error:  # One broken model must not hide the others.
            return Candidate(entry.name, problem=str(error))

    ranked = rank(list(map(candidate, entries)))
    best = next(each.model for each in entries if each.name == ranked[0].name)
    require_plannable(best)
    return replace(advisor_for(best).advice(), ranking=ranked)


def _obstacle_to_bridge(machine: Machine, installation: Installation) -> str | None:
    if machine.system not in (None, system.name()):  # What is installed here says nothing of it.
        return library.obstacle_on(str(machine.system))
    try:
        installation.require_bridge()
    except BridgeError as error:
        return str(error)
    return library.obstacle()


@dataclass
class _Advisor:
    """Works out the advice for one model on one machine."""

    machine: Machine
    layout_flag: str  # the --layout argument for suggested commands
    installation: Installation
    bridge_problem: str | None  # why the bridge cannot run here, or None if it can
    profile: AnyPath | None
    imatrix: AnyPath | None
    model: Model

    def __post_init__(self) -> None:
        model, profile, imatrix = self.model, self.profile, self.imatrix
        counted = usage_in(Path(profile), model) if profile and not imatrix else None
        usage = counted or usage_for_plan(model, profile, imatrix)
        self.demand = model_demand(model, usage, self.machine.context)
        self.paging, self.curve = paging_and_curve(model)
        self.projector = projector_for(model)
        has_card = bool(self.machine.gpus and not self.machine.unified)
        self.room = self.machine.with_projector(self.projector, has_card)  # what the model may use
        self.fill_order = as_argument(profile) if profile and counted else None
        self.path = as_argument(model.path)
        self.size = sum(header.file_size for header in headers_of(model))
        self.usage_flags = ["--profile", as_argument(profile)] if profile else []
        self.usage_flags += ["--imatrix", as_argument(imatrix)] if imatrix else []
        self.sensitivities = {}
        is_profile = profile and not read_recording(Path(profile))
        if profile and is_profile and (measured := read_profile(Path(profile)).measured):
            self.sensitivities = measured.require_fit(model, profile).sensitivities
        self.has_imatrix = bool(imatrix or self.sensitivities)  # A measured profile serves as one.

    @cached_property
    def stock(self) -> Placement:
        """The placement in stock llama.cpp, which is the baseline for the remedies' gains."""
        return place(self.demand, self.room)

    @cached_property
    def streamed(self) -> Placement | None:
        """The placement under `exec`, or None if the experts fit or the bridge cannot run."""
        if self.bridge_problem:
            return None
        placement = place(self.demand, self.room, streamed=True)
        return placement if placement.is_cold("experts") else None

    @cached_property
    def pinned(self) -> Placement | None:
        """The placement beside `ggufkit pin`, or None where the bridge can do better."""
        return place(self.demand, self.room, pinned=True) if self.bridge_problem else None

    def _can_run(self, paged: bool) -> bool:
        """Tell whether a paged model, or else a standard one, runs on the machine."""
        return not (paged and self.bridge_problem)

    def advice(self) -> Advice:
        model = self.model
        try:
            now = self.stock
        except TooLittleRamError as error:
            raise self._with_suggestion(error) from None
        log_assumptions(self.demand, now)
        if self.projector:
            log.info("the plan is for the memory that %s leaves", self.projector.path)
        if self.bridge_problem and self.paging:
            log.warning("this paged model will not run here: %s", self.bridge_problem)
        elif self.bridge_problem and now.is_cold("experts"):
            log.warning("the experts cannot be streamed here: %s", self.bridge_problem)
        if problem := self._missing_feature():
            log.warning("%s will not run here: %s", model.path, problem)
        launch, remedies = self._launch(now), self._remedies()
        download = model.location.download(files_of(model))
        answer = self._answer()
        return Advice(
            str(model.path), self.size, now, self.streamed, launch, remedies, download, answer
        )

    def _answer(self) -> Answer:
        if self.paging and self.bridge_problem:
            summary = "Restore the standard model, since a paged one does not run there"
            return Answer(summary, [["ggufkit", "restore", self.path]], None)
        best, summary, before = self.stock, "Run it as it is", []
        if self.streamed and self.streamed.gain_over(best) >= WORTHWHILE:
            best, summary = self.streamed, "Stream the experts"
        elif self.pinned and self.pinned.gain_over(best) >= WORTHWHILE:
            best, summary = self.pinned, "Pin the hottest experts, and run it beside that"
            before = [self._command("pin")]
        return Answer(summary, [*before, self._launch(best)], best.forecast)

    def as_candidate(self, name: str) -> Candidate:
        candidate = Candidate(name, self.size, estimated_loss(self.model, self.paging))
        problem: str | None
        if types := intended_use(self.model).fork_types:
            problem = f"stock llama.cpp cannot load its {' and '.join(types)}"
        elif self.paging and self.bridge_problem:
            problem = f"it is paged, and {self.bridge_problem}"
        elif not (problem := obstacle_to_planning(self.model) or self._missing_feature()):
            try:
                return replace(candidate, placement=self.streamed or self.stock)
            except TooLittleRamError as error:
                problem = str(error)
        return replace(candidate, problem=problem)

    def _missing_feature(self) -> str | None:
        name = self.model.architecture
        if self.installation.lacks(name):
            lacking = f"the architecture {name}"
        elif is_rotated(self.model) and self.installation.lacks(ROTATION_KEY):
            lacking = "rotated weights"
        else:
            return None
        return f"{self.installation.path} lacks {lacking}. Install a newer llama.cpp"

    def _with_suggestion(self, error: TooLittleRamError) -> TooLittleRamError:
        """Extend the error with a command that writes a smaller model that would run, if any."""
        cause, remedy, least = f"{self.model.path}: {error.cause}", error.remedy, error.least
        if self.paging and self.curve:
            table = paged_table_demand(self.paging, rows_per_token(self.model), self.curve)
            if try_to_place(replace(self.demand, table=table), self.room):
                remedy += ". A smaller hot file would fit"
                return TooLittleRamError(cause, remedy, least, self._command("split"))
        if not (quant := self.quants.best_that_runs()):
            return TooLittleRamError(cause, remedy, least)
        remedy += f". With {quant.loss_description}, a quant of {format_size(quant.size)} would run"
        return TooLittleRamError(cause, remedy, least, self._quantize(quant))

    @cached_property
    def quants(self) -> SmallerQuants:
        weights = self.has_imatrix, self.sensitivities
        return SmallerQuants(self.model, self.demand, self.machine, *weights, self.projector)

    def _launch(self, placement: Placement) -> list[str]:
        paged, order = bool(self.paging), self.fill_order
        line = launch_line(placement, self.path, paged, self.installation, profile=order)
        return [*line, "--mmproj", as_argument(self.projector.path)] if self.projector else line

    def _command(self, name: str, *options: str, layout: str = "") -> list[str]:
        """Return the ggufkit subcommand `name` for this model, with the machine's flags."""
        machine = [*self.machine.flags, "--layout", layout or self.layout_flag]
        return ["ggufkit", name, self.path, *machine, *self.usage_flags, *options]

    def _quantize(self, quant: Quant) -> list[str]:
        weights = self.usage_flags if self.has_imatrix else []
        return ["ggufkit", "quantize", self.path, *quant.options, *weights]

    def _remedy(
        self, name: str, summary: str, after: Placement, *commands: list[str], lossy: bool = False
    ) -> Remedy:
        return Remedy(name, summary, after.gain_over(self.stock), lossy, list(commands))

    def _remedies(self) -> list[Remedy]:
        """Return the remedies that gain at least 5%, in order of gain, with two exceptions.

        Streaming comes first, because it is exact and writes nothing. Quantizing a model that
        already fits only trades quality for speed, so it comes last, even after "do nothing".
        """
        # The sort is stable, so among equal gains the less lossy remedy, listed earlier, wins.
        found = [*self._expert_remedies(), *self._quant_remedies()]
        runs = self._can_run(paged=bool(self.paging))
        if runs and (table := tables.hashed_table(self.model, self.paging, self.curve)):
            found += [*self._exact_table_remedies(table), *self._lossy_table_remedies(table)]
        found = [remedy for remedy in found if remedy.gain >= WORTHWHILE]
        if all(each.id == QUANTIZE_FOR_SPEED for each in found):
            why = "it fits, and only a loss of quality" if found else "no change"
            summary = f"Nothing: {why} would gain as much as 5%"
            found.append(Remedy("nothing", summary, 1.0, False, []))
        return sorted(
            found, key=lambda r: (r.id != "stream", r.id == QUANTIZE_FOR_SPEED, -round(r.gain, 2))
        )

    def _expert_remedies(self) -> Iterator[Remedy]:
        """Offer to stream the experts, or to pin them where the bridge cannot run."""
        if self.pinned:
            commands = self._command("pin"), self._launch(self.pinned)
            yield self._remedy("pin", "Pin the hottest experts", self.pinned, *commands)
        elif self.streamed:
            summary = "Stream the experts. It is exact, and writes nothing"
            yield self._remedy("stream", summary, self.streamed, self._launch(self.streamed))

    def _quant_remedies(self) -> Iterator[Remedy]:
        """Offer the largest quants that fit the GPUs and the memory, and the smallest decent one.

        The smallest is also the fastest. It is the same on every machine, so adding RAM never leads
        to slower advice.
        """

        def remedy(name: str, quant: Quant, effect: str) -> Remedy:
            summary = (
                f"A quant of {format_size(quant.size)}, which {effect}. Expect "
                f"{quant.loss_description}. Download one, or make it"
            )
            return self._remedy(name, summary, quant.placement, self._quantize(quant), lossy=True)

        if self.machine.gpus and not self.machine.unified and not self.stock.offload.is_complete:
            on_gpu = self.quants.largest_on_gpu()
            if on_gpu and on_gpu.loss < DECENT_LOSS:
                yield remedy("quantize-for-gpu", on_gpu, "would lie wholly on the GPU")
        fastest, baseline = self.quants.smallest_decent(), self.stock
        if baseline.is_cold("experts"):
            largest = self.quants.largest_that_fits()
            if largest and largest.loss < DECENT_LOSS and not largest.placement.is_cold("experts"):
                yield remedy("quantize", largest, "would fit")
                baseline = largest.placement
            elif fastest:
                cold = fastest.placement.is_cold("experts")
                effect = "would still not all fit" if cold else "would fit"
                yield remedy("quantize", fastest, effect)
                return
        if fastest and fastest.placement.gain_over(baseline) >= WORTHWHILE:
            yield remedy(QUANTIZE_FOR_SPEED, fastest, "gives a token fewer bytes to read")

    def _exact_table_remedies(self, table: tables.HashedTable) -> Iterator[Remedy]:
        """Offer to resize the hot file, to cluster the table, and to move it to a local drive."""
        demand, paging = self.demand, self.paging
        summary = "Cut the table's hot file at {hot}"
        yield from self._split_remedy("split", summary, table.with_any_hot_size(demand))
        if not (paging and paging.profiled_rows):
            summary = "Cluster the table. A --corpus of text like your own gains more"
            new = table.as_paged(demand, self.machine, table.type, cluster=True)
            # Reordering paged rows that share quantization blocks means requantizing them.
            lossy = bool(paging and not table.type.fits(paging.width))
            yield from self._split_remedy("cluster", summary, new, "--cluster-ngrams", lossy=lossy)

        home = os.path.expanduser("~")  # the directory most likely to be on a local drive
        after = place(demand, replace(self.room, table_layout=load_layout("nvme")))
        if paging:
            summary = "Keep the table's cold file on a local NVMe drive, behind a symlink"
            commands = [self._command("split", "--cold-dir", home, layout="nvme")]
        else:
            summary = "Keep a copy of the table on a local NVMe drive"
            copy = f"{home}/{stem_of(self.model.path)}-table.gguf"
            commands = [["ggufkit", "repack", self.path, "--table-only", "-o", copy]]
            commands.append([*self._launch(after), TABLE_FILE.name, copy])
        if paging or self.installation.takes(TABLE_FILE):
            summary += ". If your home is on none, change the folder"
            yield self._remedy("local-table", summary, after, *commands)

    def _lossy_table_remedies(self, table: tables.HashedTable) -> Iterator[Remedy]:
        """Offer to requantize the table: to a smaller type, to a RAM-resident trellis, or to Q2_0.

        The last of these keeps the model standard, so that it needs no bridge.
        """
        demand, width, is_cold = self.demand, table.geometry.width, self.stock.is_cold("table")
        name = "int4" if table.type.bits > 6 else "iq3"
        if is_cold and (kind := parse_type(name, width)).bits < table.type.bits:
            summary = f"A smaller table: {{size}} as {kind.name}"
            new, option = table.as_type(demand, self.machine, kind), ("--table-type", name)
            yield from self._split_remedy("table-type", summary, new, *option, lossy=True)

        before = self.streamed or self.stock
        if self._can_run(paged=True) and (best := tables.recommend_resident(table, demand, before)):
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
            new, option = table.as_type(demand, self.machine, kind), ("--table-type", kind.name)
            yield from self._split_remedy("standard-table", summary, new, *option, lossy=True)

    def _split_remedy(
        self, name: str, summary: str, demand: Demand | None, *options: str, lossy: bool = False
    ) -> Iterator[Remedy]:
        """Yield a remedy that runs `ggufkit split` with `options`, which would result in `demand`.

        Nothing is yielded if `demand` is None, or does not run on the machine. In `summary`, {size}
        is replaced by the size of the new table, and {hot} by its part in RAM.
        """
        if not demand or not self._can_run(paged=bool(demand.table and demand.table.paged)):
            return
        if after := try_to_place(demand, self.room):
            hot, size = after.ram["table"], sum(after.bytes["table"].values())
            summary = summary.format(hot=format_size(hot), size=format_size(size))
            yield self._remedy(name, summary, after, self._command("split", *options), lossy=lossy)
