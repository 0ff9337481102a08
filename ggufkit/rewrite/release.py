"""Applying --set and --unset to a release: several models, written to one output directory."""

import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from ggufkit.container.atomic import directory_entry
from ggufkit.container.files import File
from ggufkit.container.header import MAGIC
from ggufkit.container.metadata import Kind, Metadata
from ggufkit.container.model import Model, PlannedModel, first_shard, open_model
from ggufkit.container.tensors import is_table_only
from ggufkit.errors import OutputError, UsageError
from ggufkit.job import Job
from ggufkit.llamacpp.kinds import LANGUAGE_MODELS, kind_of
from ggufkit.rewrite.edit import parse_edits
from ggufkit.rewrite.inputs import SharedInputs
from ggufkit.rewrite.options import Options, check_options, file_in, flag_of, key_of
from ggufkit.rewrite.plan import Plan
from ggufkit.rewrite.repack import plan_output, plan_with_projector
from ggufkit.store.locate import AnyPath, distinct_models, entries_below, find_model, is_gguf_name
from ggufkit.store.manifest import role_of
from ggufkit.store.sources import Source, fetch_source, needs_fetching, refuse_converter
from ggufkit.units import as_tuple

_RELEASE_OPTIONS = {"set", "unset", "encoding", "trust_source"}
log = logging.getLogger(__name__)


def names_a_release(paths: Sequence[Path], output: str | None, options: Options) -> bool:
    """Tell whether `repack`'s arguments ask for `plan_release` and not `plan_repack`.

    One model also counts, if it is only edited and -o is a directory: a glob may match just one.
    For a folder of models, -o is taken for a directory unless it ends in .gguf.
    """
    if len(distinct_models(paths)) > 1:
        return True
    into_folder = bool(output and (output.endswith("/") or Path(output).is_dir()))
    into_folder |= bool(output and Path(output).suffix != ".gguf" and any(map(Path.is_dir, paths)))
    only_edits = options.given().keys() <= _RELEASE_OPTIONS
    return into_folder and only_edits and bool(options.set or options.unset)


def plan_release(
    models: AnyPath | Sequence[AnyPath],
    folder: AnyPath | None,
    options: Options,
    job: Job = Job(),
) -> list[Plan]:
    """Return a plan for each model, to be given to `write_release`.

    Each model keeps its name and subdirectory under `folder`, which is created if needed. A file
    that is no language model, such as a projector, is copied unedited. The options may be `set`,
    `unset`, `encoding` and `trust_source`.
    """
    _require_only_edits(options)
    check_options(options, "repack")
    if folder is None:
        cause = "different models were named, and they keep their names"
        raise UsageError(cause, "Give -o a folder")
    out_dir = Path(folder)
    if not out_dir.is_dir() and (out_dir.exists() or out_dir.suffix == ".gguf"):
        raise UsageError(
            f"{out_dir} names a file, and different models need a folder", "Give -o one"
        )
    if len(given := as_tuple(models)) == 1 and needs_fetching(given[0]):
        source = fetch_source(given[0], job)
        outputs = {out_dir / f"{source.stem}.gguf": options}
        (plan,) = plan_with_projector("repack", source, options, outputs, job)
        return [replace(plan, release_folder=out_dir)]
    refuse_converter(job)
    found = _find_models([Path(each) for each in given] or [find_model().path], out_dir)
    edited = {
        relative: model for relative, model in found.items() if _is_language_model(model)
    } or found
    # Check the edits once against the keys of all the models together.
    known = {k: v for model in reversed(edited.values()) for k, v in model.metadata.items()}
    together = PlannedModel(out_dir, known, {})
    parse_edits(options.set, options.unset, together, options.encoding, "no model has the key")

    plans = []
    for relative, model in found.items():
        edits, out_path = replace(options, set=(), unset=()), out_dir / relative
        if relative in edited:
            edits = _edits_for(model, options, list(edited.values()), known)
        if directory_entry(out_path) == directory_entry(model.path):
            cause = f"{out_path} is an input, and inputs never change"
            raise OutputError(cause, "Give -o another folder")
        shared = SharedInputs("repack", Source.of(model), edits, {out_path: edits}, job)
        plans.append(plan_output(shared, out_path))
    _require_distinct_names(plans)
    # No model's output may replace or delete a file that another is made from.
    inputs = tuple(dict.fromkeys(path for plan in plans for path in plan.source + plan.inputs))
    return [replace(plan, inputs=inputs, release_folder=out_dir) for plan in plans]


def _require_only_edits(options: Options) -> None:
    if others := [name for name in options.given() if name not in _RELEASE_OPTIONS]:
        raise UsageError(
            f"{flag_of(others[0])} is for one model at a time, and different models take only "
            "--set and --unset",
            "Name one model",
        )
    if not (options.set or options.unset):
        raise UsageError("nothing to change was named", "Several models take --set and --unset")
    for path in filter(None, map(file_in, options.set)):
        if path.exists() and not path.is_file():
            raise UsageError(f"--set reads {path} for each model, so it must be a file", "Save it")


def _find_models(paths: Sequence[Path], output: Path) -> dict[Path, Model]:
    """Open each model once, and key it by its path relative to the arguments' common directory."""
    files = [file for path in paths for file in _gguf_files(path, output)]
    sets = {directory_entry(first_shard(file)): file for file in reversed(files)}
    if not (models := [open_model(file) for file in reversed(sets.values())]):
        cause = f"there is no model in {', '.join(map(str, paths))}"
        raise UsageError(cause, "Name GGUF files or their folder")
    named = [Path(os.path.abspath(path)) for path in paths]
    one_folder = len(paths) == 1 and paths[0].is_dir()
    top = os.path.commonpath(named if one_folder else [path.parent for path in named])
    return {Path(os.path.relpath(model.path, top)): model for model in models}


def _gguf_files(path: Path, output: Path) -> Iterator[Path]:
    """Yield the GGUF files that `path` names. Search a directory recursively, skipping `output`."""
    if path.is_dir():
        for file in filter(is_gguf_name, entries_below(path)):
            subfolders = (folder for folder in file.parents if path in folder.parents)
            if output.resolve() not in map(Path.resolve, subfolders):
                yield file
    elif path.suffix == ".gguf" or not path.is_file():
        yield path  # Opening it will say what is wrong.
    elif role_of(path) == "shard":  # Table files, undo files and manifests go with their model.
        with File(path) as opened:
            is_gguf = opened.size >= len(MAGIC) and opened.read(0, len(MAGIC)) == MAGIC
        if is_gguf:
            yield path
        else:
            log.info("leaving out %s, which is no GGUF file", path)


def _is_language_model(model: Model) -> bool:
    return kind_of(model) in LANGUAGE_MODELS and not is_table_only(model)


def _edits_for(model: Model, options: Options, edited: list[Model], known: Metadata) -> Options:
    """Return one model's edits: no --unset of an absent key, no --set for another architecture."""
    others = tuple({f"{each.architecture}." for each in edited} - {f"{model.architecture}."})
    foreign = [e for e in options.set if e.startswith(others) and key_of(e) not in model.metadata]
    for edit in foreign:
        log.info("%s is a %s, so it does not get %s", model.path, model.architecture, key_of(edit))
    for key in options.unset:
        if key not in model.metadata:
            log.info("%s has no %s to unset", model.path, key)
    return replace(
        options,
        set=tuple(_with_type(edit, model, known) for edit in options.set if edit not in foreign),
        unset=tuple(key for key in options.unset if key in model.metadata),
    )


def _with_type(edit: str, model: Model, known: Metadata) -> str:
    """Add :TYPE to an edit whose key this model lacks, taking the type from the other models."""
    name, _, given = edit.partition("=")
    if ":" in name or name in model.metadata or not (value := known.get(name)):
        return edit
    brackets = "[]" if value.kind is Kind.ARRAY else ""
    return f"{name}:{value.item_kind.name.lower()}{brackets}={given}"


def _require_distinct_names(plans: Sequence[Plan]) -> None:
    """Refuse two outputs that share a path, as the manifests of m.gguf and m-00001-of-N.gguf do."""
    owners: dict[Path, Plan] = {}
    for plan in plans:
        for path in plan.targets:
            if (other := owners.setdefault(directory_entry(path), plan)) is not plan:
                raise UsageError(
                    f"{other.source[0]} and {plan.source[0]} would both write {path}",
                    "Leave one out, or move it to a subfolder",
                )
