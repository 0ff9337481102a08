"""The `report` command, which writes a self-contained HTML page with no scripts."""

import base64
import contextlib
import importlib.util
import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, Unpack

from ggufkit import shell
from ggufkit.calibrate.expert_counts import usage_for_plan
from ggufkit.check.findings import Report
from ggufkit.container.atomic import check_targets, write_file
from ggufkit.container.model import Model, first_shard, open_model
from ggufkit.errors import GgufkitError, UsageError, unused_option
from ggufkit.job import Job
from ggufkit.llamacpp.kinds import intended_use
from ggufkit.paths import folders_to_strip, without_folders
from ggufkit.plan.advice import Advice, advise
from ggufkit.plan.machine import MachineKwargs, MachineOptions, embedded_machine
from ggufkit.plan.memory import TooLittleRamError
from ggufkit.plan.placement import obstacle_to_planning
from ggufkit.presets import load_layout, preset_files
from ggufkit.reports.quality import read_report, size_on_disk
from ggufkit.store.locate import AnyPath, find_model, is_accessory, models_in
from ggufkit.store.manifest import manifest_path
from ggufkit.table.model import files_of, is_paged
from ggufkit.units import GIB, as_argument, as_tuple, printable
from ggufkit.version import __version__

Models = AnyPath | Model | Sequence[AnyPath | Model] | None
_SHAPE_KEYS = ("block_count", "embedding_length", "expert_count")  # Equal in quants of one model.
_DRIVE_FIGURES = ("latency_ms", "queue_depth", "bandwidth_mb_s")
log = logging.getLogger(__name__)


def report(
    model: Models,
    output: AnyPath,
    *,
    ram_gib: float | None = None,
    layout: AnyPath | None = None,
    profile: AnyPath | None = None,
    imatrix: AnyPath | None = None,
    original: AnyPath | None = None,
    text: AnyPath | None = None,
    verified: AnyPath | Report | None = None,
    dry_run: bool = False,
    job: Job = Job(),
    **machine_options: Unpack[MachineKwargs],
) -> None:
    """Write an HTML page about one model, or one that compares several quants of a model.

    `model` may be a model, a list or a folder. Quality is either measured against `original`, or
    taken from `verified`, which is the result of `verify` or a file of its JSON, matched by file
    name and size. Advice is for the machine that the options describe. Without those, it is for the
    machine that a single model was split for, or else for this machine."""
    if verified and original:
        raise UsageError("--verified reads what --original would measure", "Give one of them")
    if text and not original:
        raise unused_option("--text", "--original")
    models, path = _find_models(model), Path(output)
    source = find_model(original) if original else None
    results = verified if verified is None or isinstance(verified, Report) else Path(verified)
    quality_files = files_of(source) if source else []
    for each in (text, results):
        if isinstance(each, str | os.PathLike):
            quality_files.append(Path(each))
    layout_file = next(iter(preset_files(layout)), None)
    private_files = {"PROFILE": profile, "IMATRIX": imatrix, "LAYOUT": layout_file}
    inputs = [file for each in models for file in (*files_of(each), manifest_path(each.path))]
    inputs += [*map(Path, filter(None, private_files.values())), *quality_files]
    check_targets([path], inputs, job.force)
    if not importlib.util.find_spec("matplotlib"):
        raise UsageError("a report needs matplotlib", "Run: pip install 'ggufkit[report]'")

    details = MachineOptions(**machine_options)
    options = _without_unset({"ram_gib": ram_gib, **details._asdict(), "layout": layout})
    if not options and len(models) == 1:
        options = _machine_split_for(models[0])
    options |= _without_unset({"profile": profile, "imatrix": imatrix})
    plannable = not any(map(obstacle_to_planning, models))
    advice = [_advise(each, options) for each in models] if plannable else []
    if source and not dry_run:
        results = _verify_against(source.path, models, text, job)
    saved = read_report(results, models) if results else None

    from ggufkit.reports import sections  # This imports matplotlib.

    parts = [sections.measured_quality(models, saved)] if saved else []
    if len(models) == 1:
        usage = usage_for_plan(models[0], profile, imatrix)
        parts += sections.of_model(models[0], advice[0] if advice else None, usage)
    else:
        if not saved:
            parts = [sections.estimated_quality(models, _report_command(models, path, options))]
        parts += sections.ladder_speeds(models, advice) if advice else []
    folders = folders_to_strip([each.path for each in models])
    folders += [file.parent for file in (path, *quality_files)]
    placeholders = {as_argument(file): name for name, file in private_files.items() if file}
    page = _render(models, _shareable(parts, folders, placeholders))
    if not dry_run:
        write_file(path, [page.encode()], inputs, job.force)


def _find_models(named: Models) -> list[Model]:
    """Open the models and sort them by size. Raise an error unless all are quants of one model."""
    items = named if isinstance(named, Sequence) and not isinstance(named, str) else [named]
    found = (model for item in items or [None] for model in _models_at(item))
    models = list({first_shard(model.path).resolve(): model for model in found}.values())

    def signature(model: Model) -> tuple[object, ...]:
        return model.architecture, *(model.parameters.integer(key, 0) for key in _SHAPE_KEYS)

    for other in models[1:]:
        if signature(other) != signature(models[0]):
            raise UsageError(
                f"{models[0].path} and {other.path} are different models, and a ladder is several "
                "quants of one",
                "Name one model, or its quants",
            )
    return sorted(models, key=size_on_disk)


def _models_at(item: AnyPath | Model | None) -> list[Model]:
    """Open the model at a path. For a folder in which `find_model` cannot choose, open them all."""
    if isinstance(item, Model) or not (folder := Path(item or ".")).is_dir():
        return [find_model(item)]
    with contextlib.suppress(UsageError):
        return [find_model(item)]
    paths = models_in(folder)
    models = map(open_model, [path for path in paths if path.parent == folder] or paths)
    return [model for model in models if not is_accessory(model)] or [find_model(item)]


def _without_unset(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: v for name, v in options.items() if v is not None and v is not False}


def _machine_split_for(model: Model) -> dict[str, Any]:
    """Return the machine that `ggufkit split` recorded in the model, as arguments for `advise`."""
    if not (machine := embedded_machine(model)):
        return {}
    options = {
        "ram_gib": machine.ram / GIB,
        "vram_gib": [size / GIB for size in machine.gpus] or 0,
        "reserve_gib": None if machine.reserve is None else machine.reserve / GIB,
        "ctx": machine.context,
        "unified": machine.unified,
        "cores": machine.cores,
        "system": machine.system,
        **{name: getattr(machine.layout, name) for name in machine.stated},
    }
    # The page's commands can refer to the drive only by a layout's name. The file of a custom
    # layout may be gone, so the name is used only if it still loads with the same figures.
    with contextlib.suppress(GgufkitError, OSError):
        preset = load_layout(machine.layout.name)
        if all(getattr(preset, name) == getattr(machine.layout, name) for name in _DRIVE_FIGURES):
            return options | {"layout": machine.layout.name}
    log.info(
        "%s was split for a drive that is no preset, so the report is for the one that it lies "
        "on. Name another with --layout",
        model.path,
    )
    return options


def _advise(model: Model, options: Mapping[str, Any]) -> Advice | TooLittleRamError:
    try:
        return advise(model, **options)
    except TooLittleRamError as error:
        return error


def _verify_against(
    original: Path, models: Sequence[Model], text: AnyPath | None, job: Job
) -> Report:
    from ggufkit.check.verify import verify  # This imports numba.

    outputs = [m.path for m in models if not first_shard(m.path).samefile(first_shard(original))]
    if not outputs:
        raise UsageError(f"{original} is the original itself", "Name what was made from it too")
    return verify(original, outputs, text=text, job=job)


def _report_command(models: Sequence[Model], output: Path, options: Mapping[str, Any]) -> list[str]:
    argv = ["ggufkit", "report", *(as_argument(model.path) for model in models)]
    for name, value in {"output": output, **options}.items():
        flag = f"--{name.replace('_', '-')}"
        argv += [flag] if value is True else [flag, ",".join(map(str, as_tuple(value)))]
    return argv


def _shareable(sections: list[Any], folders: list[Path], placeholders: Mapping[str, str]) -> Any:
    """Convert sections to dicts that are safe to publish: strip local folders from all paths, and
    replace the names of private files in commands with placeholders."""
    parts = [asdict(section) | {"table": section.table} for section in sections]
    for part in parts:
        for step in part["steps"]:
            step["commands"] = [[placeholders.get(a, a) for a in argv] for argv in step["commands"]]
    return without_folders(parts, folders)


def _render(models: Sequence[Model], parts: list[dict[str, Any]]) -> str:
    import jinja2

    def escape(value: object) -> object:  # What a macro returns is escaped already.
        return value if hasattr(value, "__html__") else printable(value)

    environment = jinja2.Environment(autoescape=True, finalize=escape)
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    environment.filters["shell"] = shell.join
    boxes = [part for part in parts if part["chart"] or part["table"] or part["steps"]]
    template = environment.from_string(Path(__file__).with_name("page.html").read_text("utf-8"))
    return template.render(
        name=models[-1].keys.text("general.name", "") or models[-1].path.name,
        what=_subtitle(models),
        sections=boxes,
        notes=[part for part in parts if part not in boxes],
        version=__version__,
    )


def _subtitle(models: Sequence[Model]) -> str:
    model = models[0]
    if len(models) > 1:
        return f"A ladder of {len(models)} {model.architecture} models"
    if (use := intended_use(model)).kind != "model":
        noun = use.noun[0].upper() + use.noun[1:]
        return f"{noun} ({model.architecture}): {model.path.name}"
    layout = "paged" if is_paged(model) else "fork's" if use.fork_types else "standard"
    return f"A {layout} {model.architecture} model: {model.path.name}"
