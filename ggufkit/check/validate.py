"""`validate`: whether a release is sound, with no original at hand."""

import contextlib
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from ggufkit.check import leaks, rules
from ggufkit.check.engine import Engine
from ggufkit.check.findings import Check, Policy, Report, Verdict, finding_of, guarded, unreadable
from ggufkit.check.seals import check_digests
from ggufkit.check.values import check_values
from ggufkit.container.atomic import check_targets, write_file
from ggufkit.container.files import InputFiles, closing_files, digest_of
from ggufkit.container.kinds import KINDS, kind_of
from ggufkit.container.model import Model
from ggufkit.errors import Finding, ModelError, OutputError
from ggufkit.job import Job
from ggufkit.llamacpp.loader import Review, review
from ggufkit.llamacpp.targets import Target, load_target, obstacles
from ggufkit.paths import folders_of
from ggufkit.store.confidential import split_recipe, undo_path, without_names
from ggufkit.store.locate import (
    ModelPath,
    entries_below,
    existing,
    find_model,
    is_gguf_name,
    models_in,
)
from ggufkit.store.manifest import (
    FileEntry,
    Manifest,
    manifest_of,
    manifest_path,
    present_owner,
    read_manifest,
    role_of,
    undo_files,
)
from ggufkit.table.paged import files_of, is_paged
from ggufkit.table.profile import has_private_order
from ggufkit.text.chat import check_template_limits
from ggufkit.units import several

log = logging.getLogger(__name__)


def validate(
    models: ModelPath | Sequence[ModelPath],
    *,
    target: ModelPath | None = None,
    write_manifest: bool = False,
    policy: Policy = Policy(),
    job: Job = Job(),
    engine: ModelPath | None = None,
    on_verdict: Callable[[Verdict], object] | None = None,
) -> Report:
    """A folder stands for every GGUF in it and in its subfolders, and any other file there that
    would give something away gets a verdict too. `write_manifest` seals each model that passes;
    `job.force` replaces a manifest. `engine` and `on_verdict` are as in `verify`."""
    aim, judge = load_target(target) if target else None, Engine(engine, job) if engine else None
    if judge:
        judge.program("completion")
    given = list(map(existing, several(models) or ["."]))
    folders, files = [p for p in given if p.is_dir()], [p for p in given if not p.is_dir()]
    paths = [each for path in given for each in (models_in(path) if path.is_dir() else [path])]
    verdicts: list[Verdict] = []

    def add(verdict: Verdict) -> None:
        verdicts.append(verdict)
        if on_verdict:
            on_verdict(verdict)

    for path in paths:
        leak = None if is_gguf_name(path) else _other_verdict(path, policy)
        add(leak or _verdict(path, aim, judge, write_manifest, policy, job))
    judged = {*paths, *map(manifest_path, paths)}
    for path in (entry for folder in folders for entry in entries_below(folder)):
        if path not in judged and (leak := _other_verdict(path, policy)):
            add(leak)
    local = [folder for folder in (*folders, *folders_of(files)) if folder.is_absolute()]
    return Report("validate", verdicts, folders=local)


def _other_verdict(path: Path, policy: Policy) -> Verdict | None:
    """Return a verdict on a file that is no GGUF, if it would give something away."""
    check = policy.check("privacy", "it is no model", guarded(leaks.check_other_file(path)))
    return Verdict(str(path), [check]) if check.findings else None


@closing_files()
def _verdict(
    path: Path, target: Target | None, engine: Engine | None, seal: bool, policy: Policy, job: Job
) -> Verdict:
    try:
        model = find_model(path)
        files = files_of(model)
    except (ModelError, OSError) as error:
        return unreadable(path, finding_of(error))
    keeper, inputs = manifest_path(model.path), InputFiles()
    if seal:
        check_targets([keeper], files, job.force)
        _require_own_manifest(model)
    header = review(model)
    checks = [
        structure := _structure(model, header, len(files), policy, job),
        _values(model, inputs, policy, job),
        _digests(model, inputs, seal, policy),
        privacy := _privacy(model, seal, policy),
    ]
    if target:
        findings = (
            Finding(f"target.{kind}", words)
            for kind, words in obstacles(target, model, is_paged(model))
        )
        checks.append(policy.check("target", target.name, guarded(findings)))
    if engine:
        checks.append(engine.check_loading(model, policy))
    loaded = engine and checks[-1].status == "passed"
    if header.unchecked and structure.status == "passed" and not loaded:
        note = f"the shapes of {model.path}'s tensors were not checked: {header.unchecked}"
        unchecked = Finding("model.unchecked", note, "note")
        checks.append(_skipped(policy.check("shapes", "not held to the keys", [unchecked])))
    if seal and Verdict("", checks).passed:
        _seal(model, inputs, job)
    if privacy.status == "failed":
        files = []
    elif _own_manifest(model):
        files.append(keeper)
    return Verdict(str(model.path), checks, list(map(str, files)), kind_of(model))


def _skipped(check: Check) -> Check:
    """What a check found in the part that it did run still counts."""
    return check if check.status == "failed" else replace(check, status="skipped")


def _structure(model: Model, header: Review, files: int, policy: Policy, job: Job) -> Check:
    own = (rules.check_files, rules.check_own_keys, rules.check_types, rules.check_table)
    found = [*header.findings, *(finding for rule in own for finding in guarded(rule(model)))]
    found += guarded(check_template_limits(model, job))
    counts = f"{files} file{'s' * (files != 1)}, {len(model.metadata)} keys"
    counts += f" and {len(model.tensors)} tensors"
    return policy.check("structure", f"{KINDS[kind_of(model)]}: {counts}", found)


def _values(model: Model, inputs: InputFiles, policy: Policy, job: Job) -> Check:
    found = guarded(check_values(model, inputs, job))
    if not model.tensors:
        return _skipped(policy.check("values", "there are no tensors", found))
    if forks := sum(not tensor.type.known for tensor in model.tensors.values()):
        summary = f"{forks} tensors have a fork's type, so only the others"
        return _skipped(policy.check("values", summary, found))
    return policy.check("values", "no NaN or Inf is allowed", found)


def _digests(model: Model, inputs: InputFiles, sealing: bool, policy: Policy) -> Check:
    try:
        manifest = None if sealing else manifest_of(model)
    except (ModelError, OSError) as error:
        return policy.check("digests", "the manifest is unreadable", [finding_of(error)])
    found = list(guarded(check_digests(model, manifest, inputs)))
    if manifest:
        return policy.check("digests", "BLAKE3 of each file", found)
    if not sealing:
        message = f"{model.path} has no manifest to check. --write-manifest makes one"
        found.append(Finding("manifest.absent", message, "note"))
    summary = "no manifest, so only the table files" if is_paged(model) else "no manifest"
    return _skipped(policy.check("digests", summary, found))


def _own_manifest(model: Model) -> Manifest | None:
    """The check of digests reports a manifest that cannot be read."""
    with contextlib.suppress(ModelError, OSError):
        return manifest_of(model)
    return None


def _privacy(model: Model, sealing: bool, policy: Policy) -> Check:
    manifest = _own_manifest(model)
    found = guarded(leaks.check_model(model, None if sealing else manifest))
    summary = "no private text, removed value or local path is allowed"
    if kept := undo_files(model, manifest):
        summary += f". Keep to yourself: {', '.join(path.name for path in kept)}"
    return policy.check("privacy", summary, found)


def _require_own_manifest(model: Model) -> None:
    """m.gguf and m-00001-of-00002.gguf would have the same one."""
    path = manifest_path(model.path)
    with contextlib.suppress(ModelError, FileNotFoundError):
        if (other := present_owner(path, read_manifest(path))) not in (None, model.path):
            raise OutputError(f"{path} belongs to {other}", "Rename or move one of the two models")


def _seal(model: Model, inputs: InputFiles, job: Job) -> None:
    files, path = files_of(model), manifest_path(model.path)
    entries = [FileEntry(f.name, f.stat().st_size, inputs(f).digest(), role_of(f)) for f in files]
    manifest = Manifest("validate", "paged" if is_paged(model) else "standard", True, entries, [])
    with contextlib.suppress(ModelError):
        if old := manifest_of(model):
            if broken := next(check_digests(model, old, inputs), None):
                log.warning("%s. Sealing it as it now is, as --force asks", broken.message)
            else:
                manifest = old  # with its history, and what `restore` needs
    manifest = _cleaned(manifest, model)
    write_file(path, [manifest.encode()], files, job.force, private=has_private_order(model))
    log.info("wrote %s", path)


def _cleaned(manifest: Manifest, model: Model) -> Manifest:
    """Take out what an earlier release's manifest gives away, and save it in an undo file."""
    recipe, withheld = split_recipe(manifest.recipe)
    if not withheld:
        return without_names(manifest)
    path = undo_path(model.path)
    if not (path.exists() and path.read_bytes() == withheld):  # A stopped run may have left it.
        if path.exists():
            raise OutputError(f"{path} exists, and may belong to another model", "Move it away")
        write_file(path, [withheld], files_of(model), force=False, private=True)
    log.info("wrote %s. Keep it for `restore`, and do not publish it", path)
    entry = FileEntry(path.name, len(withheld), digest_of(path), "undo")
    return without_names(replace(manifest, recipe=recipe, files=[*manifest.files, entry]))
