"""`validate`: whether a release is sound, with no original at hand."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

from ggufkit.check import rules
from ggufkit.check.findings import (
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
from ggufkit.container.model import Model
from ggufkit.container.roles import is_table_only
from ggufkit.errors import ModelError
from ggufkit.job import Job
from ggufkit.ngram.paged import files_of, is_paged
from ggufkit.store.locate import ModelPath, existing, find_model
from ggufkit.store.manifest import FileEntry, Manifest, manifest_of, manifest_path, role_of
from ggufkit.store.presets import load_target
from ggufkit.store.targets import Target, obstacles

log = logging.getLogger(__name__)


def validate(
    models: Sequence[ModelPath],
    *,
    target: ModelPath | None = None,
    write_manifest: bool = False,
    policy: Policy = Policy(),
    job: Job = Job(),
) -> Report:
    """`write_manifest` seals each model that passes; `job.force` replaces a manifest."""
    engine = load_target(target) if target else None
    paths = list(map(existing, models or ["."]))
    return Report(
        "validate", [_verdict(path, engine, write_manifest, policy, job) for path in paths]
    )


def _verdict(path: Path, target: Target | None, seal: bool, policy: Policy, job: Job) -> Verdict:
    try:
        model = find_model(path)
        files = files_of(model)
    except (ModelError, OSError) as error:
        return unreadable(path, finding_of(error))
    keeper, inputs = manifest_path(model.path), Inputs()
    if seal:
        check_targets([keeper], files, job.force)
    found = [rules.check_files, rules.check_keys, rules.check_vocabulary, rules.check_tensors]
    if model.tensors and not is_table_only(model):
        found += [rules.check_table, rules.check_architecture]
    summary = f"{len(files)} files, {len(model.metadata)} keys and {len(model.tensors)} tensors"
    checks = [
        policy.check("structure", summary, (f for rule in found for f in guarded(rule(model)))),
        policy.check(
            "values", "no NaN or Inf is allowed", guarded(check_values(model, inputs, job))
        ),
        policy.check("digests", "BLAKE3 of each file", guarded(_digests(model, inputs, seal))),
    ]
    if target:
        findings = (
            Finding(f"target.{kind}", words)
            for kind, words in obstacles(target, model, is_paged(model))
        )
        checks.append(policy.check("target", target.name, findings))
    if seal and Verdict("", checks).passed:
        _seal(model, inputs, job)
    return Verdict(str(model.path), checks, list(map(str, files + [keeper] * keeper.exists())))


def _digests(model: Model, inputs: Inputs, sealing: bool) -> Iterator[Finding]:
    manifest = None if sealing else manifest_of(model)
    if not manifest and not sealing:
        message = f"{model.path} has no manifest to check. --write-manifest makes one"
        yield Finding("manifest.absent", message, "note")
    yield from check_digests(model, manifest, inputs)


def _seal(model: Model, inputs: Inputs, job: Job) -> None:
    files, path = files_of(model), manifest_path(model.path)
    entries = [FileEntry(f.name, f.stat().st_size, inputs(f).digest(), role_of(f)) for f in files]
    manifest = Manifest("validate", "paged" if is_paged(model) else "standard", True, entries, [])
    write_file(path, [manifest.encode()], files, job.force)
    log.info("wrote %s", path)
