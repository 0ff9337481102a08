"""Putting the sections on one page, which loads nothing and runs no script."""

import base64
import importlib.util
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ggufkit.container.atomic import check_targets, write_file
from ggufkit.container.model import Model
from ggufkit.errors import UsageError
from ggufkit.job import Job
from ggufkit.llamacpp.targets import use_of
from ggufkit.paths import folders_of
from ggufkit.plan.demand import obstacle_to_planning
from ggufkit.plan.machine import Cards, Details
from ggufkit.reports import quality, running
from ggufkit.reports.cards import Card
from ggufkit.reports.subjects import Named, subjects
from ggufkit.store.locate import ModelPath
from ggufkit.store.manifest import manifest_path
from ggufkit.store.presets import preset_files
from ggufkit.table.paged import files_of, is_paged
from ggufkit.units import as_argument, printable, several
from ggufkit.version import __version__

_TEMPLATE = Path(__file__).with_name("page.html")


def report(
    model: Named,
    output: ModelPath,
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
    verified: quality.Evidence = None,
    dry_run: bool = False,
    job: Job = Job(),
) -> None:
    """Several models, or a folder of them, are compared as a ladder. `verified` is what `verify`
    returned for them, or a file of its JSON.

    The advice is for the machine described, or else the one that a single model was split for, or
    else this one."""
    models, path = subjects(model), Path(output)
    inputs = [file for each in models for file in (*files_of(each), manifest_path(each.path))]
    inputs += [Path(each) for each in (profile, imatrix) if each]
    inputs += [*preset_files(layout), *quality.files_in(verified)]
    check_targets([path], inputs, job.force)
    if not importlib.util.find_spec("matplotlib"):
        raise UsageError("a report needs matplotlib", "Run: pip install 'ggufkit[report]'")
    details = Details(vram_gib, reserve_gib, ctx, unified, ram_gb_s, vram_gb_s)
    machine = _given({"ram_gib": ram_gib, **details._asdict(), "layout": layout})
    counts = _given({"profile": profile, "imatrix": imatrix})
    if not machine and len(models) == 1:
        machine = running.split_for(models[0])
    plannable = not any(map(obstacle_to_planning, models))
    advice = [running.advice_for(each, machine | counts) for each in models if plannable]
    unmeasured = dry_run and isinstance(verified, quality.Pending)
    results = None if unmeasured else quality.results_of(verified, models)

    from ggufkit.reports import (
        ladder,
        sections,  # they need matplotlib
    )

    parts = [ladder.measured_quality(models, results)] if results else []
    if len(models) == 1:
        parts += sections.of_model(models[0], next(iter(advice), None), **counts)
    else:
        again = _command(models, path, machine | counts)
        parts = parts or [ladder.estimated_quality(models, again)]
        parts += ladder.speeds(models, advice) if advice else []
    folders = [*folders_of([each.path for each in models]), path.parent]
    folders += [file.parent for file in quality.files_in(verified)]
    private = {
        "PROFILE": profile,
        "IMATRIX": imatrix,
        "LAYOUT": next(iter(preset_files(layout)), None),
    }
    stand_ins = {as_argument(file): word for word, file in private.items() if file}
    page = _render(models, [part.shareable(folders, stand_ins) for part in parts])
    if not dry_run:
        write_file(path, [page.encode()], inputs, job.force)


def _given(options: Mapping[str, Any]) -> dict[str, Any]:
    """An option that is left out is None, and a flag False."""
    return {name: v for name, v in options.items() if v is not None and v is not False}


def _command(models: Sequence[Model], output: Path, options: Mapping[str, Any]) -> list[str]:
    """The one that writes this page."""
    words = ["ggufkit", "report", *(as_argument(model.path) for model in models)]
    for name, value in {"output": output, **options}.items():
        flag = f"--{name.replace('_', '-')}"
        words += [flag] if value is True else [flag, ",".join(map(str, several(value)))]
    return words


def _render(models: Sequence[Model], parts: Sequence[Card]) -> str:
    import jinja2

    environment = jinja2.Environment(autoescape=True, finalize=_printable)
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    ladder = f"A ladder of {len(models)} {models[0].architecture} models"
    return environment.from_string(_TEMPLATE.read_text("utf-8")).render(
        name=models[-1].keys.text("general.name", "") or models[-1].path.name,
        what=f"{_what(models[0])}: {models[0].path.name}" if len(models) == 1 else ladder,
        sections=[part for part in parts if not part.is_note],
        notes=[part for part in parts if part.is_note],
        version=__version__,
    )


def _printable(value: object) -> object:
    """What a macro gives is escaped already, and has to stay marked so."""
    return value if hasattr(value, "__html__") else printable(value)


def _what(model: Model) -> str:
    if (use := use_of(model)).kind != "model":
        return f"A{use.noun[1:]} ({model.architecture})"
    layout = "paged" if is_paged(model) else "fork's" if use.fork_types else "standard"
    return f"A {layout} {model.architecture} model"
