"""The `validate` command, which checks a release without needing the original model.

`llamacpp.loader` has the header rules of llama.cpp's loader, and this module adds ggufkit's.
`integrity` checks the tensor data, and `leaks` looks for private data.
"""

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from ggufkit.check import leaks
from ggufkit.check.findings import Check, Policy, Report, Verdict, finding_of, guarded, unreadable
from ggufkit.check.integrity import check_digests, check_stub, check_values
from ggufkit.container.atomic import check_targets, write_file
from ggufkit.container.files import InputFiles, closing_files, digest_of
from ggufkit.container.header import DEFAULT_ALIGNMENT, alignment_of
from ggufkit.container.model import SPLIT_KINDS, Model
from ggufkit.container.tensors import TABLE, unfused_tensors
from ggufkit.errors import Finding, InputError, ModelError, OutputError
from ggufkit.experts.usage import embedded_usage
from ggufkit.job import Job
from ggufkit.llamacpp.kinds import KINDS, kind_of
from ggufkit.llamacpp.loader import review
from ggufkit.llamacpp.rotation import missing_guard
from ggufkit.llamacpp.targets import Target, load_target, obstacles
from ggufkit.llamacpp.tools import LOAD_COMMANDS, ToolFolder
from ggufkit.paths import folders_to_strip
from ggufkit.plan.machine import embedded_machine
from ggufkit.store import locate
from ggufkit.store import manifest as manifests
from ggufkit.store.confidential import split_recipe, undo_path, without_names
from ggufkit.store.locate import AnyPath, find_model
from ggufkit.store.manifest import FileEntry, Manifest, manifest_of, manifest_path
from ggufkit.table.geometry import has_table, head_defects, read_geometry
from ggufkit.table.model import files_of, format_of, is_paged, stored_curve
from ggufkit.table.profile import embedded_profile, has_private_order
from ggufkit.table.reader import open_table, scale_of
from ggufkit.text.chat import check_template_limits
from ggufkit.units import as_tuple, format_size

log = logging.getLogger(__name__)


def validate(
    models: AnyPath | Sequence[AnyPath],
    *,
    target: AnyPath | None = None,
    write_manifest: bool = False,
    policy: Policy = Policy(),
    job: Job = Job(),
    engine: AnyPath | None = None,
    on_verdict: Callable[[Verdict], object] | None = None,
) -> Report:
    """Check each model for damage and for leaks of private data, and return a verdict on each.

    A folder means every GGUF in it and its subfolders, and any other file there gets a verdict only
    if it leaks something. `write_manifest` writes a manifest for each model that passes, replacing
    an old one only with `job.force`. `engine` and `on_verdict` are as in `verify`."""
    loaded_target = load_target(target) if target else None
    tools = ToolFolder(Path(engine), job.threads) if engine else None
    if tools:
        tools.require("completion")
    given = list(map(locate.require_existing, as_tuple(models) or ["."]))
    folders = [path for path in given if path.is_dir()]
    files = [path for path in given if not path.is_dir()]
    paths = []
    for path in given:
        paths += locate.models_in(path) if path.is_dir() else [path]

    def check_all() -> Iterator[Verdict]:
        for path in paths:
            leak = None if locate.is_gguf_name(path) else _check_other_file(path, policy)
            yield leak or _check_model(path, loaded_target, tools, write_manifest, policy, job)
        checked = {*paths, *map(manifest_path, paths)}
        for path in (entry for folder in folders for entry in locate.entries_below(folder)):
            if path not in checked and (leak := _check_other_file(path, policy)):
                yield leak

    verdicts = []
    for verdict in check_all():
        verdicts.append(verdict)
        if on_verdict:
            on_verdict(verdict)
    local = [folder for folder in (*folders, *folders_to_strip(files)) if folder.is_absolute()]
    return Report("validate", verdicts, folders=local)


def _check_other_file(path: Path, policy: Policy) -> Verdict | None:
    check = policy.check("privacy", "it is no model", guarded(leaks.check_other_file(path)))
    return Verdict(str(path), [check]) if check.findings else None


@closing_files()
def _check_model(
    path: Path,
    target: Target | None,
    tools: ToolFolder | None,
    write_manifest: bool,
    policy: Policy,
    job: Job,
) -> Verdict:
    try:
        model = find_model(path)
        files = files_of(model)
    except (ModelError, OSError) as error:
        return unreadable(path, error)
    if write_manifest:
        check_targets([manifest_path(model.path)], files, job.force)
        _refuse_foreign_manifest(model)
    loader_review, inputs = review(model), InputFiles()
    checks = [
        structure := _check_structure(model, loader_review.findings, policy, job),
        _check_values(model, inputs, policy, job),
        _check_digests(model, inputs, write_manifest, policy),
        privacy := _check_privacy(model, write_manifest, policy),
    ]
    if target:
        lacking = obstacles(target, model, is_paged(model))
        found = (Finding(f"target.{kind}", message) for kind, message in lacking)
        checks.append(policy.check("target", target.name, guarded(found)))
    if tools:
        checks.append(_check_loading(model, tools, policy))
    has_loaded = tools and checks[-1].status == "passed"
    if loader_review.unchecked and structure.status == "passed" and not has_loaded:
        reason = loader_review.unchecked
        message = f"the shapes of {model.path}'s tensors were not checked: {reason}"
        note = Finding("model.unchecked", message, "note")
        checks.append(policy.partial_check("shapes", "not held to the keys", [note]))
    if write_manifest and all(check.status != "failed" for check in checks):
        _write_manifest(model, inputs, job)
    if privacy.status == "failed":
        files = []
    elif _readable_manifest(model):
        files.append(manifest_path(model.path))
    return Verdict(str(model.path), checks, list(map(str, files)), kind_of(model))


def _check_structure(model: Model, by_loader: list[Finding], policy: Policy, job: Job) -> Check:
    found = list(by_loader)
    for rule in (_check_shards, _check_embedded_data, _check_types, _check_guard, _check_table):
        found += guarded(rule(model))
    found += guarded(check_template_limits(model, job))
    files = "1 file" if (count := len(files_of(model))) == 1 else f"{count} files"
    counts = f"{files}, {len(model.metadata)} keys and {len(model.tensors)} tensors"
    return policy.check("structure", f"{KINDS[kind_of(model)]}: {counts}", found)


def _check_shards(model: Model) -> Iterator[Finding]:
    for shard in model.shards:
        if (alignment := alignment_of(shard.metadata)) != DEFAULT_ALIGNMENT:
            message = f"{shard.path} is aligned to {alignment}, and llama.cpp's tools assume 32"
            yield Finding("file.unusual-alignment", message, "warning")
        if (extra := shard.file_size - shard.end) > 0:
            message = f"{shard.path} has {format_size(extra)} after its last tensor"
            yield Finding("file.trailing", message, "warning")
        for key, kind in SPLIT_KINDS.items():
            if key in shard.metadata and shard.metadata[key].kind is not kind:
                yield Finding("key.type", f"{shard.path}: {key} must be {kind.name.lower()}")


def _check_embedded_data(model: Model) -> Iterator[Finding]:
    """Parse each profile and plan that ggufkit embeds in metadata, and report damaged ones."""

    def read_profile(model: Model) -> None:
        if profile := embedded_profile(model):
            for _ in profile.entries():  # Entries are only checked as they are read.
                pass

    for read in (embedded_usage, embedded_machine, stored_curve, read_profile):
        try:
            read(model)
        except (ModelError, InputError) as error:
            yield finding_of(error)


def _check_types(model: Model) -> Iterator[Finding]:
    listed = manifests.requantized_types(model)
    for name, tensor in unfused_tensors(model).items():
        if not tensor.type.known:
            yield Finding("tensor.type", f"{name} has a fork's {tensor.type.name}", "warning")
        if name != TABLE and name in listed and listed[name][-1] != tensor.type.name:
            message = (
                f"{name} in {tensor.path} is {tensor.type.name}, but was written as "
                f"{listed[name][-1]}. Is the shard from another quant?"
            )
            yield Finding("shard.foreign", message)


def _check_guard(model: Model) -> Iterator[Finding]:
    if name := missing_guard(model):
        message = (
            f"{model.path} is rotated, but a llama.cpp that lacks the feature may load it and "
            f"write nonsense. Tell its users, or add one F8_E4M3 value as the tensor {name}, as "
            "`ggufkit quantize` does"
        )
        yield Finding("rotation.unguarded", message, "warning")


def _check_table(model: Model) -> Iterator[Finding]:
    if not model.tensors or not (has_table(model) or is_paged(model)):
        return
    geometry = read_geometry(model)
    if not (table := model.tensors.get(TABLE)):
        yield Finding("table.absent", f"{model.path} has no table, and needs --ple", "warning")
        return
    if table.type.known:
        open_table(model, geometry)  # This refuses a table that does not fit the hash keys.
    for cause in head_defects(model, geometry):
        yield Finding("table.keys", f"{model.path}: {cause}")
    if model.architecture == "qwen4exp" and table.type.name == "F8_E4M3" and scale_of(model) == 1:
        yield Finding("table.scale", f"{model.path}: its FP8 table has no scale", "warning")
    if is_paged(model):
        yield from check_stub(model)


def _check_values(model: Model, inputs: InputFiles, policy: Policy, job: Job) -> Check:
    found = guarded(check_values(model, inputs, job))
    if not model.tensors:
        return policy.partial_check("values", "there are no tensors", found)
    if forks := sum(not tensor.type.known for tensor in model.tensors.values()):
        summary = f"{forks} tensors have a fork's type, so only the others"
        return policy.partial_check("values", summary, found)
    return policy.check("values", "no NaN or Inf is allowed", found)


def _check_digests(model: Model, inputs: InputFiles, replacing: bool, policy: Policy) -> Check:
    try:
        manifest = None if replacing else manifest_of(model)
    except (ModelError, OSError) as error:
        return policy.check("digests", "the manifest is unreadable", [finding_of(error)])
    found = list(guarded(check_digests(model, manifest, inputs)))
    if manifest:
        return policy.check("digests", "BLAKE3 of each file", found)
    if not replacing:
        message = f"{model.path} has no manifest to check. --write-manifest makes one"
        found.append(Finding("manifest.absent", message, "note"))
    summary = "no manifest, so only the table files" if is_paged(model) else "no manifest"
    return policy.partial_check("digests", summary, found)


def _check_privacy(model: Model, replacing: bool, policy: Policy) -> Check:
    manifest = _readable_manifest(model)
    found = guarded(leaks.check_model(model, None if replacing else manifest))
    summary = "no private text, removed value or local path is allowed"
    if kept := manifests.undo_files(model, manifest):
        summary += f". Keep to yourself: {', '.join(path.name for path in kept)}"
    return policy.check("privacy", summary, found)


def _check_loading(model: Model, tools: ToolFolder, policy: Policy) -> Check:
    kind = kind_of(model)
    if not (command := LOAD_COMMANDS.get(kind)):
        return Check("engine", "skipped", f"llama.cpp does not run {KINDS[kind]} by itself")
    try:
        tools.run(model.path, is_paged(model), *command)
    except ModelError as error:
        return policy.check("engine", "it does not run", [finding_of(error)])
    way = ", through the bridge" if is_paged(model) else ""
    return policy.check("engine", f"{tools.require(command[0])} runs it{way}", [])


def _readable_manifest(model: Model) -> Manifest | None:
    with contextlib.suppress(ModelError, OSError):  # The check of digests reports these.
        return manifest_of(model)
    return None


def _refuse_foreign_manifest(model: Model) -> None:
    """Refuse to overwrite another model's manifest. That can happen because m.gguf and
    m-00001-of-00002.gguf have the same manifest path."""
    path = manifest_path(model.path)
    with contextlib.suppress(ModelError, FileNotFoundError):
        owner = manifests.described_model(path, manifests.read_manifest(path))
        if owner not in (None, model.path):
            raise OutputError(f"{path} belongs to {owner}", "Rename or move one of the two models")


def _write_manifest(model: Model, inputs: InputFiles, job: Job) -> None:
    """Write a manifest for the model's files, or a cleaned copy of the old one if that matches."""
    files, path = files_of(model), manifest_path(model.path)
    entries = [
        FileEntry(file.name, file.stat().st_size, inputs(file).digest(), manifests.role_of(file))
        for file in files
    ]
    manifest = Manifest("validate", format_of(model), True, entries, [])
    with contextlib.suppress(ModelError):
        if old := manifest_of(model):
            if mismatch := next(check_digests(model, old, inputs), None):
                log.warning("%s. Recording it as it now is, as --force asks", mismatch.message)
            else:
                manifest = old  # It has the model's history, and what `restore` needs.
    manifest = without_names(_move_private_values(manifest, model))
    write_file(path, [manifest.encode()], files, job.force, private=has_private_order(model))
    log.info("wrote %s", path)


def _move_private_values(manifest: Manifest, model: Model) -> Manifest:
    """Move private values, which old versions kept in the manifest, to a separate undo file. Return
    the manifest without them."""
    recipe, private = split_recipe(manifest.recipe)
    if not private:
        return manifest
    path = undo_path(model.path)
    if not path.exists():
        write_file(path, [private], files_of(model), force=False, private=True)
    elif path.read_bytes() != private:  # A stopped run may have left the same bytes.
        raise OutputError(f"{path} exists, and may belong to another model", "Move it away")
    log.info("wrote %s. Keep it for `restore`, and do not publish it", path)
    entry = FileEntry(path.name, len(private), digest_of(path), "undo")
    return replace(manifest, recipe=recipe, files=[*manifest.files, entry])
