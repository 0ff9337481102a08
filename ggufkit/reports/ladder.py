"""The cards that compare the rungs of a ladder: quality against size, and speed."""

import math
import re
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from ggufkit.container.model import Model, stem_of
from ggufkit.plan.advice import Advice
from ggufkit.plan.smaller import FOR_SPEED
from ggufkit.reports import charts, quality, running
from ggufkit.reports.cards import Card, Instruction
from ggufkit.reports.subjects import size_on_disk
from ggufkit.reports.summary import bytes_by_group
from ggufkit.store.manifest import manifest_of
from ggufkit.units import as_argument, format_size

_TITLE = "Quality against size"
_NO_REMEDIES = ("nothing", "quantize", FOR_SPEED)  # a smaller quant is another rung
_DRAWABLE = re.compile(r"[\w./-]{1,16}", re.ASCII)


def names_of(models: Sequence[Model]) -> list[str]:
    """What tells them apart, such as Q4_K_M."""
    stems = [stem_of(model.path) for model in models]
    if len(models) == 1:
        return stems
    if len(set(stems)) < len(stems):
        stems = [str(model.path.with_name(stem_of(model.path))) for model in models]
    starts = (stems[0][: mark.end()] for mark in re.finditer(r"[-./](?=.)", stems[0]))
    shared = [start for start in starts if all(stem.startswith(start) for stem in stems)]
    return [stem.removeprefix(max(shared, default="")) or stem for stem in stems]


def measured_quality(models: Sequence[Model], results: quality.Results) -> Card:
    rows = [("", "size", "bits", "KL divergence", "top-1 agreement", "perplexity ratio")]
    points, runs = [], []
    for name, model in zip(names_of(models), models, strict=True):
        verdict = quality.verdict_on(model, results)
        run = verdict.of("behaviour") if verdict else quality.Measures()
        cells = "not measured", "-", "-"
        if run.mean_kld is not None:
            cells = (
                f"{run.mean_kld:z.4f} ± {run.kld_error or 0:.4f}",
                _shown(run.top1_agreement, ".1%"),
                _shown(run.perplexity_ratio, ".4f"),
            )
            points.append(_point(name, model, run.mean_kld, run.kld_error or 0))
            runs.append(run)
        elif not verdict and model.path.name == Path(results.original).name:
            cells = "the original", "-", "-"
        failed = " (failed)" * bool(verdict and not verdict.passed)
        rows.append((name + failed, *_sizes(model), *cells))
    caption = "`ggufkit verify` did not run these models. It does with --engine, and no --skip."
    if runs:
        text = "the text that was given" if runs[0].text else "the short built-in text"
        caption = (
            f"Measured against {Path(results.original).name} by {runs[0].judge}, on "
            f"{runs[0].tokens:,} tokens of {text}. KL divergence is the mean, with its standard "
            "error. Lower is better."
        )
    title = _TITLE if len(models) > 1 else "Quality"
    return Card(title, caption, _chart(points, measured=True), rows)


def estimated_quality(models: Sequence[Model], again: Sequence[str]) -> Card:
    """`again` is the command that makes this report."""
    rows, points = [("", "size", "bits", "estimated KL divergence")], []
    for name, model in zip(names_of(models), models, strict=True):
        kld = quality.estimated_kld(model)
        rows.append((name, *_sizes(model), _roughly(kld)))
        if kld >= charts.LEAST_KLD:
            points.append(_point(name, model, kld, 0))
    caption = (
        "A rough estimate against unquantized weights, from what each tensor's type usually "
        "costs. It gives no credit for an imatrix or calibration. Lower is better."
    )
    step = Instruction(
        "To measure it, give `ggufkit report` the model they were made from: `--original`."
    )
    if original := _original(models):
        line = shlex.join([*again, "--original", as_argument(original), "--force"])
        step = Instruction("To measure it:", [line])
    return Card(_TITLE, caption, _chart(points, measured=False), rows, [step])


def _original(models: Sequence[Model]) -> Path | None:
    """The one source that the manifests name, if it lies near the ladder or in this folder."""
    manifests = filter(None, map(manifest_of, models))
    sources = {(m.source[0].name, m.source[0].size) for m in manifests if m.source}
    if len(sources) != 1:
        return None
    (name, size), folder = sources.pop(), models[0].path.parent
    places = (each / name for each in (folder, folder.parent, Path()))
    return next((path for path in places if path.is_file() and path.stat().st_size == size), None)


def _shown(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


def _roughly(kld: float) -> str:
    return f"{kld:.2g}" if kld >= charts.LEAST_KLD else f"under {charts.LEAST_KLD:g}"


def _sizes(model: Model) -> tuple[str, str]:
    size, weights = size_on_disk(model), sum(g["weights"] for g in bytes_by_group(model).values())
    return format_size(size), f"{8 * size / (weights or 1):.2f}"


def _point(name: str, model: Model, kld: float, error: float) -> charts.Rung:
    size = size_on_disk(model)
    return charts.Rung(name if _DRAWABLE.fullmatch(name) else format_size(size), size, kld, error)


def _chart(points: Sequence[charts.Rung], measured: bool) -> bytes | None:
    finite = [point for point in points if math.isfinite(point.kld + point.error)]
    return charts.quality_against_size(finite, measured) if len(finite) > 1 else None


def speeds(models: Sequence[Model], advice: Sequence[Advice | Instruction]) -> Iterator[Card]:
    names = names_of(models)
    if planned := [each for each in advice if isinstance(each, Advice)]:
        streams = any(each.streaming for each in planned)
        rows = [("", "from storage", "tokens per second", *["streamed"] * streams)]
        for name, each in zip(names, advice, strict=True):
            rows.append((name, *_speeds(each))[: len(rows[0])])
        machine = running.machine_in_words(planned[0].placement.machine)
        sizes = {
            name if _DRAWABLE.fullmatch(name) else f"row {row}": {
                group: own["size"] for group, own in bytes_by_group(model).items()
            }
            for row, (name, model) in enumerate(zip(names, models, strict=True), 1)
        }
        caption = f"Speeds are estimates, for {machine}."
        yield Card("Size and speed", caption, charts.stacked_bytes(sizes), rows)
    for name, each in zip(names, advice, strict=True):
        yield Card(f"Run {name}", "", steps=_steps(each))


def _steps(advice: Advice | Instruction) -> list[Instruction]:
    if isinstance(advice, Instruction):
        return [advice]
    remedies = (each for each in advice.remedies if each.id not in _NO_REMEDIES)
    return [running.launch_step(advice), *map(running.remedy_step, remedies)]


def _speeds(advice: Advice | Instruction) -> tuple[str, str, str]:
    if isinstance(advice, Instruction):
        return "-", "does not fit", "-"
    cold = sum(tiers["storage"] for tiers in advice.placement.bytes.values())
    streamed = running.speed(advice.streaming) if advice.streaming else "-"
    return format_size(cold) if cold else "-", running.speed(advice.placement), streamed
