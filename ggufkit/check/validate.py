"""`validate`: whether a release is sound, with no original at hand."""

import contextlib
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from ggufkit.check import rules
from ggufkit.check.engine import Engine
from ggufkit.check.findings import (
    Check,
    Finding,
    Policy,
    Report,
    Verdict,
    finding_of,
    guarded,
    unreadable,
)
from ggufkit.check.seals import check_digests
from ggufkit.check.values import check_values
from ggufkit.container.atomic import check_targets, write_file
from ggufkit.container.files import Inputs
from ggufkit.container.kinds import KINDS, kind_of
from ggufkit.container.model import Model
from ggufkit.errors import ModelError, OutputError
from ggufkit.given import several
from ggufkit.job import Job
from ggufkit.ngram.paged import files_of, is_paged
from ggufkit.store.loader.review import Review, review
from ggufkit.store.locate import ModelPath, existing, find_model, models_in
from ggufkit.store.manifest import (
    FileEntry,
    Manifest,
    manifest_of,
    manifest_path,
    present_owner,
    read_manifest,
    role_of,
)
from ggufkit.store.targets import Target, load_target, obstacles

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
    """A folder stands for every GGUF in it. `write_manifest` seals each model that passes;
    `job.force` replaces a manifest. `engine` and `on_verdict` are as in `verify`."""
    aim, judge = load_target(target) if target else None, Engine(engine, job) if engine else None
    if judge:
        judge.program("completion")
    given = map(existing, several(models) or ["."])
    paths = [each for path in given for each in (models_in(path) if path.is_dir() else [path])]
    verdicts = []
    for path in paths:
        verdicts.append(_verdict(path, aim, judge, write_manifest, policy, job))
        if on_verdict:
            on_verdict(verdicts[-1])
    return Report("validate", verdicts)


def _verdict(
    path: Path, target: Target | None, engine: Engine | None, seal: bool, policy: Policy, job: Job
) -> Verdict:
    try:
        model = find_model(path)
        files = files_of(model)
    except (ModelError, OSError) as error:
        return unreadable(path, finding_of(error))
    keeper, inputs = manifest_path(model.path), Inputs()
    if seal:
        check_targets([keeper], files, job.force)
        _require_own_manifest(model)
    header = review(model)
    checks = [
        structure := _structure(model, header, len(files), policy),
        _values(model, inputs, policy, job),
        _digests(model, inputs, seal, policy),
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
    files += [keeper] * keeper.exists()
    return Verdict(str(model.path), checks, list(map(str, files)), kind_of(model))


def _skipped(check: Check) -> Check:
    """What a check found in the part that it did run still counts."""
    return check if check.status == "failed" else replace(check, status="skipped")


def _structure(model: Model, header: Review, files: int, policy: Policy) -> Check:
    own = (rules.check_files, rules.check_own_keys, rules.check_types, rules.check_table)
    found = [*header.findings, *(finding for rule in own for finding in guarded(rule(model)))]
    counts = f"{files} file{'s' * (files != 1)}, {len(model.metadata)} keys"
    counts += f" and {len(model.tensors)} tensors"
    return policy.check("structure", f"{KINDS[kind_of(model)]}: {counts}", found)


def _values(model: Model, inputs: Inputs, policy: Policy, job: Job) -> Check:
    found = guarded(check_values(model, inputs, job))
    if not model.tensors:
        return _skipped(policy.check("values", "there are no tensors", found))
    if forks := sum(not tensor.type.known for tensor in model.tensors.values()):
        summary = f"{forks} tensors have a fork's type, so only the others"
        return _skipped(policy.check("values", summary, found))
    return policy.check("values", "no NaN or Inf is allowed", found)


def _digests(model: Model, inputs: Inputs, sealing: bool, policy: Policy) -> Check:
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


def _require_own_manifest(model: Model) -> None:
    """m.gguf and m-00001-of-00002.gguf would have the same one."""
    path = manifest_path(model.path)
    with contextlib.suppress(ModelError, FileNotFoundError):
        if (other := present_owner(path, read_manifest(path))) not in (None, model.path):
            raise OutputError(f"{path} belongs to {other}. Rename or move one of the two models")


def _seal(model: Model, inputs: Inputs, job: Job) -> None:
    files, path = files_of(model), manifest_path(model.path)
    entries = [FileEntry(f.name, f.stat().st_size, inputs(f).digest(), role_of(f)) for f in files]
    manifest = Manifest("validate", "paged" if is_paged(model) else "standard", True, entries, [])
    with contextlib.suppress(ModelError):
        if old := manifest_of(model):
            if broken := next(check_digests(model, old, inputs), None):
                log.warning("%s. Sealing it as it now is, as --force asks", broken.message)
            else:
                manifest = old  # with its history, and what `restore` needs
    write_file(path, [manifest.encode()], files, job.force)
    log.info("wrote %s", path)
