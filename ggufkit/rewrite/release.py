"""Editing the keys of a whole release: several models, each into its own place in one folder."""

import logging
from collections.abc import Sequence
from dataclasses import fields, replace
from pathlib import Path

from ggufkit.container.atomic import identity
from ggufkit.container.metadata import Kind, Metadata
from ggufkit.container.model import Model, PlannedModel
from ggufkit.errors import OutputError, UsageError
from ggufkit.job import Job
from ggufkit.rewrite.assignments import file_in, key_of, parse_assignments, parse_removals
from ggufkit.rewrite.materials import Materials
from ggufkit.rewrite.members import Member, members_of
from ggufkit.rewrite.options import Options
from ggufkit.rewrite.output.plan import Plan
from ggufkit.rewrite.repack import plan_output
from ggufkit.store.locate import ModelPath, distinct_models, find_model
from ggufkit.units import several

_TAKEN = ("set", "unset", "encoding", "trust_source")
log = logging.getLogger(__name__)


def names_a_release(paths: Sequence[Path], output: str | None, options: Options) -> bool:
    """Whether a command line asks for `plan_release`. A glob may happen to match one model."""
    if len(distinct_models(paths)) > 1:
        return True
    into_folder = bool(output and (output.endswith("/") or Path(output).is_dir()))
    return into_folder and bool(options.set or options.unset) and not _not_taken(options)


def plan_release(
    models: ModelPath | Sequence[ModelPath],
    folder: ModelPath | None,
    options: Options,
    job: Job = Job(),
) -> list[Plan]:
    """A plan for each model, for `write_release`. It keeps its name and subfolder in `folder`,
    which is made if it is not there. Of `options` it takes `set`, `unset`, `encoding` and
    `trust_source`.

    What only serves the models, as a projector does, comes along unedited."""
    _require_only_edits(options)
    home = _require_folder(folder)
    members = members_of([Path(each) for each in several(models)] or [find_model().path], home)
    edited = [m.model for m in members if m.is_language_model] or [m.model for m in members]
    known = {key: value for model in reversed(edited) for key, value in model.metadata.items()}
    assigned = parse_assignments(options.set, known, options.encoding)
    parse_removals(options.unset, PlannedModel(home, known, {}), assigned, "no model has the key")

    plans = []
    for member in members:
        own = replace(options, set=(), unset=())
        if any(member.model is model for model in edited):
            own = _edits_for(member.model, options, edited, known)
        if options.reads_text and not own.reads_text:
            own = replace(own, encoding=None)
        plans.append(_plan(member, home, own, job))
    _require_own_names(plans)
    # No model's output may replace or retire what another is made from.
    inputs = tuple(dict.fromkeys(path for plan in plans for path in plan.source + plan.inputs))
    return [replace(plan, inputs=inputs) for plan in plans]


def _not_taken(options: Options) -> list[str]:
    given = (each.name for each in fields(options) if getattr(options, each.name) != each.default)
    return [f"--{name.replace('_', '-')}" for name in given if name not in _TAKEN]


def _require_only_edits(options: Options) -> None:
    if flags := _not_taken(options):
        raise UsageError(
            f"{flags[0]} is for one model at a time, and different models take only --set and "
            "--unset",
            "Name one model",
        )
    if not (options.set or options.unset):
        raise UsageError("nothing to change was named. Several models take --set and --unset")
    for path in filter(None, map(file_in, options.set)):
        if path.exists() and not path.is_file():
            raise UsageError(f"--set reads {path} for each model, so it must be a file", "Save it")


def _require_folder(folder: ModelPath | None) -> Path:
    if folder is None:
        raise UsageError(
            "different models were named, and they keep their names", "Give -o a folder"
        )
    home = Path(folder)
    if not home.is_dir() and (home.exists() or home.suffix == ".gguf"):
        raise UsageError(f"{home} names a file, and different models need a folder", "Give -o one")
    return home


def _edits_for(model: Model, options: Options, edited: list[Model], known: Metadata) -> Options:
    """Less the keys that it lacks for --unset, and for --set those of another's architecture."""
    others = tuple({f"{each.architecture}." for each in edited} - {f"{model.architecture}."})
    foreign = [e for e in options.set if e.startswith(others) and key_of(e) not in model.metadata]
    for edit in foreign:
        log.info("%s is a %s, so it does not get %s", model.path, model.architecture, key_of(edit))
    for key in options.unset:
        if key not in model.metadata:
            log.info("%s has no %s to unset", model.path, key)
    return replace(
        options,
        set=tuple(_typed(edit, model, known) for edit in options.set if edit not in foreign),
        unset=tuple(key for key in options.unset if key in model.metadata),
    )


def _typed(edit: str, model: Model, known: Metadata) -> str:
    """A key that is new to this model gets the type that it has in the others."""
    name, _, given = edit.partition("=")
    if ":" in name or name in model.metadata or not (value := known.get(name)):
        return edit
    return f"{name}:{value.item_kind.name.lower()}{'[]' * (value.kind is Kind.ARRAY)}={given}"


def _plan(member: Member, home: Path, options: Options, job: Job) -> Plan:
    main = home / member.place
    if identity(main) == identity(member.model.path):
        raise OutputError(f"{main} is an input, and inputs never change", "Give -o another folder")
    materials = Materials(member.model, options, main, job)
    return plan_output(materials, main, options, "repack", new_folder=True, root=home)


def _require_own_names(plans: Sequence[Plan]) -> None:
    """A file and a set of shards with one stem would share a manifest."""
    owners: dict[Path, Plan] = {}
    for plan in plans:
        for path in plan.targets:
            if (other := owners.setdefault(identity(path), plan)) is not plan:
                raise UsageError(
                    f"{other.source[0]} and {plan.source[0]} would both write {path}",
                    "Leave one out, or move it to a subfolder",
                )
