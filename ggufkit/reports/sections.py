"""Build the sections of the HTML report, for one model or for a ladder (several quants of one)."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ggufkit.container.model import Model, stem_of
from ggufkit.container.tensors import TABLE, group_of
from ggufkit.experts.shape import experts_of
from ggufkit.experts.usage import Usage, share_served
from ggufkit.plan.advice import QUANTIZE_FOR_SPEED, Advice, Remedy
from ggufkit.plan.forecast import describe_assumptions, describe_machine, describe_speed
from ggufkit.plan.memory import TooLittleRamError, model_demand, paged_table_demand
from ggufkit.plan.placement import Placement, obstacle_to_planning
from ggufkit.plan.ranking import estimated_loss
from ggufkit.plan.tables import best_resident, compare_resident, hashed_table
from ggufkit.reports import charts
from ggufkit.reports.quality import Measures, SavedReport, size_on_disk
from ggufkit.reports.summary import bytes_by_group
from ggufkit.store.manifest import manifest_of
from ggufkit.table.geometry import has_table, rows_per_token
from ggufkit.table.model import paging_and_curve, paging_of, typical_curve
from ggufkit.units import as_argument, format_size

Outcome = Advice | TooLittleRamError  # The result of planning one model for the machine.
_TIERS = {"gpu": "GPU", "ram": "RAM", "storage": "storage"}
# A ladder already offers smaller quants, so its page does not suggest making one.
_REMEDIES_HIDDEN_IN_A_LADDER = ("nothing", "quantize", QUANTIZE_FOR_SPEED)
_CHART_LABEL = re.compile(r"[\w./-]{1,16}", re.ASCII)  # Other file names are kept out of charts.


@dataclass(frozen=True)
class Instruction:
    """A sentence of advice, with the commands that carry it out and badges such as "lossy"."""

    text: str
    commands: Sequence[Sequence[str]] = ()
    tags: tuple[str, ...] = ()


@dataclass(frozen=True)
class Section:
    """One box on the page. A section with only a caption is shown as a footnote instead."""

    title: str
    caption: str
    chart: bytes | None = None
    rows: Sequence[tuple[str, ...]] = ()  # The first holds the headings.
    steps: Sequence[Instruction] = ()

    @property
    def table(self) -> list[tuple[str, ...]]:
        """Return the rows without the columns that hold only dashes."""
        columns = (each for each in zip(*self.rows, strict=True) if set(each[1:]) - {"-"})
        return list(zip(*columns, strict=True))


def of_model(model: Model, advice: Outcome | None, usage: Usage | None) -> Iterator[Section]:
    """Yield the sections for a single model. `advice` is None if llama-server cannot run it."""
    placement = None
    if isinstance(advice, Advice):
        placement = advice.streaming or advice.placement
        yield from _how_to_run(advice)
    elif advice:
        yield Section("It does not fit", "", steps=[_does_not_fit(advice)])
    else:
        yield Section("Placement", f"{obstacle_to_planning(model)}.")
    yield _where_bytes_go(model)
    if placement:
        yield _placement(placement)
    yield from _table_reads(model)
    if placement and placement.is_cold("table"):
        yield from _resident_table(model, usage, placement)
    yield from _expert_use(model, usage)
    yield _error_by_tensor(model)


def _how_to_run(advice: Advice) -> Iterator[Section]:
    now = advice.placement
    machine = describe_machine(now.machine.to_json())
    caption = f"With {machine}, an estimated {_speed(now)} tokens per second"
    caption += f", or {_speed(advice.streaming)} streamed." if advice.streaming else "."
    plans = (each.to_json() for each in (now, advice.streaming) if each)
    caption += f" {describe_assumptions(*plans)}"
    if (bottleneck := now.forecast.bottleneck) != "neither":
        caption += f" The bottleneck is reading the {bottleneck} from storage."
    if not (worthwhile := any(remedy.id != "nothing" for remedy in advice.remedies)):
        caption += " No change would gain as much as 5%."
    yield Section("Run it", caption, steps=[Instruction("As it is:", [advice.launch])])
    if worthwhile:
        steps = list(map(_remedy, advice.remedies))
        yield Section("Remedies", "Each by itself, with its estimated gain.", steps=steps)


def _speed(placement: Placement) -> str:
    return describe_speed(placement.forecast.to_json())


def _remedy(remedy: Remedy) -> Instruction:
    text = remedy.summary + (":" if remedy.commands else ".")
    tags = f"{remedy.gain:.2f}x", "lossy" if remedy.lossy else "exact"
    return Instruction(text, remedy.commands, () if remedy.id == "nothing" else tags)


def _does_not_fit(error: TooLittleRamError) -> Instruction:
    text = f"{error.cause}. {error.remedy}"
    return Instruction(f"{text}:", [error.command]) if error.command else Instruction(f"{text}.")


def _where_bytes_go(model: Model) -> Section:
    sizes, rows = {}, [("", "size", "bits", "types")]
    for name, group in bytes_by_group(model).items():
        sizes[name], bits = group["size"], 8 * group["size"] / (group["weights"] or 1)
        rows.append((name, format_size(group["size"]), f"{bits:.2f}", ", ".join(group["types"])))
    chart = charts.bytes_by_group(sizes) if len(sizes) > 1 and any(sizes.values()) else None
    return Section("Where the bytes go", f"{format_size(sum(sizes.values()))} in all.", chart, rows)


def _placement(placement: Placement) -> Section:
    caption = "Where each byte lies while it runs"
    caption += ", with the experts streamed." if placement.streamed else "."
    rows = [
        (group, *(format_size(sizes[tier]) if sizes[tier] else "-" for tier in _TIERS))
        for group, sizes in placement.bytes.items()
    ]
    bars = {}
    for tier, name in _TIERS.items():
        if any(sizes[tier] for sizes in placement.bytes.values()):
            bars[name] = {group: sizes[tier] for group, sizes in placement.bytes.items()}
    parts = sum(size > 0 for sizes in bars.values() for size in sizes.values())
    chart = charts.stacked_bytes(bars) if parts > 1 else None
    return Section("Placement", caption, chart, [("", *_TIERS.values()), *rows])


def _table_reads(model: Model) -> Iterator[Section]:
    paging, curve = paging_and_curve(model)
    if not curve or not has_table(model):
        return
    per_token = rows_per_token(model)
    if paging:
        table = paged_table_demand(paging, per_token, curve)
        size = table.size - table.least
        paged, hot = (table.resident, table.reads), paging.hot_size(paging.hot_rows)
        label = "clustered" if paging.profiled_rows else "paged"
    else:
        tensor = model.tensors[TABLE]
        size, typical = tensor.nbytes, typical_curve(tensor.rows, per_token, clustered=True)
        paged, hot = (tuple(n * size // tensor.rows for n in typical.rows), typical.reads), None
        label = "if clustered"
    origin = "Estimated from figures typical of prose."
    if curve.measured:
        origin = "Counted on held-out text when the table was clustered."
    caption = (
        f"Pages read from a cold cache, for {per_token} rows a token. {origin} The stock line "
        "takes the resident pages to be no hotter than the others."
    )
    chart = charts.reads_against_ram(((0, size), (curve.stock, 0)), paged, label, hot)
    yield Section("Table reads against RAM", caption, chart)


def _resident_table(model: Model, usage: Usage | None, placement: Placement) -> Iterator[Section]:
    """Yield a section on keeping the whole n-gram table in RAM by quantizing it to a 2- or 3-bit
    trellis type, if that would shrink it."""
    table = hashed_table(model, *paging_and_curve(model))
    demand = model_demand(model, usage, placement.machine.context)
    if not table or not (found := compare_resident(table, demand, placement)):
        return
    rows = [("", "size", "relative error", "experts displaced", "estimated speed")]
    for each in found:
        displaced = format_size(each.displaced) if each.placement and each.displaced else "-"
        speed = f"{each.gain:.2f}x" if each.placement else "does not fit"
        rows.append((each.type.name, format_size(each.size), str(each.error), displaced, speed))
    best = best_resident(found)
    verdict = f"wins here with {' '.join(best.option)}" if best else "is not worth its loss here"
    caption = f"A trellis table that stays in RAM needs no reads, and is lossy. It {verdict}."
    yield Section("The whole table in RAM", caption, rows=rows)


def _expert_use(model: Model, usage: Usage | None) -> Iterator[Section]:
    if not (experts := experts_of(model)):
        return
    if not usage:
        yield Section("Expert use", "There are no counts. Give `--imatrix` or `--profile`.")
        return
    caption = (
        f"In {usage.tokens(experts):,} tokens, the hottest quarter of the experts served "
        f"{share_served(experts, usage, 0.25):.0%} of the bytes that were read."
    )
    yield Section("Expert use", caption, charts.expert_heat_map(usage.counts))
    if rates := usage.hit_rates:
        caption = f"On {rates.tokens:,} held-out tokens. LRU is what the page cache gives."
        yield Section("Expert hit rate", caption, charts.hit_rates(rates))


def _error_by_tensor(model: Model) -> Section:
    title, manifest = "Error by tensor", manifest_of(model)
    recorded = manifest.errors.get("tensors") if manifest else None
    tensors = [  # A manifest may have been edited, so malformed entries are skipped.
        {**facts, "name": name, "group": group_of(name)}
        for name, facts in (recorded.items() if isinstance(recorded, dict) else ())
        if isinstance(facts, dict) and isinstance(facts.get("error"), float)
        if 0 <= facts["error"] < math.inf
    ]
    if not tensors:
        cause = "The last step changed no values." if manifest else "There is no manifest."
        return Section(title, f"{cause} `ggufkit verify` measures error against an original.")
    rows = [("", "error", "from", "to")]
    for t in sorted(tensors, key=lambda tensor: -tensor["error"]):
        rows.append((t["name"], f"{t['error']:.2%}", str(t.get("from")), str(t.get("to"))))
    caption = "RMS change over RMS value, measured in the last step. The worst come first below."
    return Section(title, caption, charts.error_by_tensor(tensors), rows)


def measured_quality(models: Sequence[Model], saved: SavedReport) -> Section:
    original = Path(saved.original).name
    rows = [("", "size", "bits", "KL divergence", "top-1 agreement", "perplexity ratio")]
    points, runs = [], []
    for name, model in _short_names(models):
        verdict = saved.verdict_on(model)
        run = verdict.measures("behaviour") if verdict else Measures()
        cells = "not measured", "-", "-"
        if run.mean_kld is not None:
            cells = run.quality_cells()
            points.append(_point(name, model, run.mean_kld, run.kld_error or 0))
            runs.append(run)
        elif not verdict and model.path.name == original:
            cells = "the original", "-", "-"
        label = f"{name} (failed)" if verdict and not verdict.passed else name
        rows.append((label, *_size_and_bits(model), *cells))
    caption = "`ggufkit verify` did not run these models. It does with --engine, and no --skip."
    if runs:
        text = "the text that was given" if runs[0].text else "the short built-in text"
        caption = (
            f"Measured against {original} by {runs[0].judge}, on {runs[0].tokens:,} tokens of "
            f"{text}. KL divergence is the mean, with its standard error. Lower is better."
        )
    title = "Quality against size" if len(models) > 1 else "Quality"
    return Section(title, caption, charts.quality_against_size(points, measured=True), rows)


def estimated_quality(models: Sequence[Model], command: Sequence[str]) -> Section:
    """Return a section with each model's KL divergence, as estimated from its tensor types.

    `command` is the argv that writes this report. The section repeats it with --original added, to
    show how to measure the divergence instead."""
    rows, points = [("", "size", "bits", "estimated KL divergence")], []
    for name, model in _short_names(models):
        estimate = f"under {charts.MIN_LOG_KLD:g}"
        if (kld := estimated_loss(model, paging_of(model))) >= charts.MIN_LOG_KLD:
            estimate = f"{kld:.2g}"
            points.append(_point(name, model, kld, 0))
        rows.append((name, *_size_and_bits(model), estimate))
    caption = (
        "A rough estimate against unquantized weights, from what each tensor's type usually "
        "costs. It gives no credit for an imatrix or calibration. Lower is better."
    )
    step = Instruction(
        "To measure it, give `ggufkit report` the model they were made from: `--original`."
    )
    if original := _find_original(models):
        command = [*command, "--original", as_argument(original), "--force"]
        step = Instruction("To measure it:", [command])
    chart = charts.quality_against_size(points, measured=False)
    return Section("Quality against size", caption, chart, rows, [step])


def _find_original(models: Sequence[Model]) -> Path | None:
    """Look for the file that all the models were made from, according to their manifests. It may be
    in their folder, in its parent, or in the working directory."""
    manifests = filter(None, map(manifest_of, models))
    sources = {(m.source[0].name, m.source[0].size) for m in manifests if m.source}
    if len(sources) != 1:
        return None
    (name, size), folder = sources.pop(), models[0].path.parent
    places = (each / name for each in (folder, folder.parent, Path()))
    return next((path for path in places if path.is_file() and path.stat().st_size == size), None)


def ladder_speeds(models: Sequence[Model], outcomes: Sequence[Outcome]) -> list[Section]:
    """Return a comparison of the models' speeds, and then a section on how to run each."""
    rows = [("", "from storage", "tokens per second", "streamed")]
    sizes, how_to_run, machine = {}, [], None
    for (name, model), advice in zip(_short_names(models), outcomes, strict=True):
        label = name if _CHART_LABEL.fullmatch(name) else f"row {len(rows)}"
        sizes[label] = {group: info["size"] for group, info in bytes_by_group(model).items()}
        if isinstance(advice, Advice):
            machine = machine or describe_machine(advice.placement.machine.to_json())
            cold = sum(tiers["storage"] for tiers in advice.placement.bytes.values())
            streamed = _speed(advice.streaming) if advice.streaming else "-"
            row = format_size(cold) if cold else "-", _speed(advice.placement), streamed
            remedies = (r for r in advice.remedies if r.id not in _REMEDIES_HIDDEN_IN_A_LADDER)
            steps = [Instruction("As it is:", [advice.launch]), *map(_remedy, remedies)]
        else:
            row, steps = ("-", "does not fit", "-"), [_does_not_fit(advice)]
        rows.append((name, *row))
        how_to_run.append(Section(f"Run {name}", "", steps=steps))
    if not machine:
        return how_to_run
    caption = f"Speeds are estimates, for {machine}."
    return [Section("Size and speed", caption, charts.stacked_bytes(sizes), rows), *how_to_run]


def _short_names(models: Sequence[Model]) -> list[tuple[str, Model]]:
    """Pair each model with a short name, such as Q4_K_M: its file name minus the common prefix."""
    stems = [stem_of(model.path) for model in models]
    if len(set(stems)) < len(stems):
        stems = [str(model.path.with_name(stem_of(model.path))) for model in models]
    prefixes = (stems[0][: mark.end()] for mark in re.finditer(r"[-./](?=.)", stems[0]))
    shared = [prefix for prefix in prefixes if all(stem.startswith(prefix) for stem in stems)]
    if len(models) > 1 and shared:
        stems = [stem.removeprefix(shared[-1]) or stem for stem in stems]
    return list(zip(stems, models, strict=True))


def _size_and_bits(model: Model) -> tuple[str, str]:
    size, weights = size_on_disk(model), sum(g["weights"] for g in bytes_by_group(model).values())
    return format_size(size), f"{8 * size / (weights or 1):.2f}"


def _point(name: str, model: Model, kld: float, error: float) -> charts.QualityPoint:
    size = size_on_disk(model)
    label = name if _CHART_LABEL.fullmatch(name) else format_size(size)
    return charts.QualityPoint(label, size, kld, error)
