"""`Plan`, the description of an output's files, and the checks that it is safe to write them.

The checks ensure that writing one model never changes or deletes a file that another model needs.
"""

import contextlib
import logging
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal, TypedDict

from ggufkit import system
from ggufkit.calibrate import work_folder
from ggufkit.container import atomic
from ggufkit.container.atomic import directory_entry, link_chain
from ggufkit.container.files import digest_of, is_bare_name
from ggufkit.container.header import read_header
from ggufkit.container.model import first_shard, open_model
from ggufkit.errors import GgufkitError, ModelError, OutputError, UsageError
from ggufkit.job import Job
from ggufkit.llamacpp.kinds import IntendedUse
from ggufkit.rewrite.draft import GgufFile, GptqContent, files_of_tasks
from ggufkit.store.locate import AnyPath
from ggufkit.store.manifest import (
    FileEntry,
    Manifest,
    described_model,
    manifest_of,
    manifest_path,
    read_manifest,
)
from ggufkit.store.tasks import PlannedFile, Task, WriteContext
from ggufkit.table.format import PARTS, PREFIX
from ggufkit.table.model import RecordedDigest

if TYPE_CHECKING:
    from ggufkit.calibrate.calibration import Calibration
    from ggufkit.calibrate.sequential import Mix
    from ggufkit.plan.placement import Placement

Evidence = Literal["prior", "imatrix", "measured"]
_MARKER_SUFFIX = ".ggufkit-lent"
log = logging.getLogger(__name__)


class BudgetChoice(TypedDict):
    """The outcome of quantizing to a budget, which is available as `Plan.choice`."""

    size: int  # bytes
    bpw: float
    cap: int | None  # the budget in bytes; None for a machine or a GPU
    kl_divergence: float | None  # predicted; None for a model that does not generate text
    evidence: Evidence  # what that prediction is based on
    table: Literal["counted", "apart"] | None  # whether the n-gram table counts towards the cap
    table_type: str | None  # the type that the budget gave that table
    table_in_ram: int | None  # for a machine, the bytes of that table that stay in RAM


@dataclass(frozen=True)
class Plan:
    """The files that a command will write, and how. Nothing is written until `write` is called."""

    manifest: Manifest  # The writer adds the digests and the measured errors.
    main: Path  # the output's first GGUF file, which is passed to llama.cpp
    tasks: tuple[Task, ...]
    source: tuple[Path, ...] = ()  # the files whose digests the manifest keeps
    inputs: tuple[Path, ...] = ()  # every other file that must not be overwritten
    input_digests: tuple[RecordedDigest, ...] = ()  # checked while the inputs are read
    output_digests: Mapping[str, str] = field(default_factory=dict)  # expected by `restore`
    release_folder: Path | None = None  # the one that `plan_release` was given
    error: UsageError | None = None  # Writing raises this, so such a plan only gives the sizes.
    launch: tuple[str, ...] = ()  # the command that runs the output, if not the default one
    placement: "Placement | None" = None  # on the machine that the output is split for
    choice: BudgetChoice | None = None
    types: Mapping[str, str] = field(default_factory=dict)  # by matrix; empty if none changes
    use: IntendedUse = field(default_factory=IntendedUse)  # its kind, and which programs load it
    context: int | None = None  # the tokens of context that it was sized or split for
    has_fill_order: bool = False  # whether it gains expert counts, which only `exec` uses
    projector: Path | None = None  # the multimodal projector to run it with
    projector_plan: "Plan | None" = None  # This writes that file, if it is not there yet.
    engine: Path | None = None  # the folder of the llama.cpp that calibrates it, if one does
    private: bool = False  # If the table is clustered by private text, it must not be published.

    @property
    def kind(self) -> str:
        """`standard` or `paged`."""
        return self.manifest.kind

    @property
    def exact(self) -> bool:
        return self.manifest.exact

    @property
    def refusal(self) -> str:
        """Why the plan cannot be written, such as a missing imatrix. It is empty if it can be."""
        return str(self.error or "")

    @property
    def writes_manifest(self) -> bool:
        """Whether a new manifest is written. `restore` rebuilds the source's manifest instead."""
        return not self.output_digests

    @property
    def files(self) -> list[PlannedFile]:
        """The files to be written, with the shards first and in order."""
        files = files_of_tasks(self.tasks)
        shards = sorted((file for file in files if file.role == "shard"), key=lambda f: f.path)
        return shards + [file for file in files if file.role != "shard"]

    @property
    def targets(self) -> list[Path]:
        """Every path that the plan creates or replaces, including the manifest."""
        paths = [path for file in self.files for path in (file.path, file.unfinished)]
        manifest = [manifest_path(self.main)] if self.writes_manifest else []
        return list(dict.fromkeys(paths + manifest))

    def unfinished_tasks(self, run: WriteContext) -> Iterator[Task]:
        """Yield the tasks that `run` has not finished, and add the others to its progress bar."""
        for task in self.tasks:
            if run.has_done(task):
                run.advance(task.work)
            else:
                yield task


def write_types(plan: Plan, path: AnyPath, job: Job = Job()) -> None:
    """Save a plan's types for llama-quantize's --tensor-type-file.

    Every matrix gets a line, so the type on llama-quantize's command line has no effect.
    """
    if not plan.types:
        cause = "no tensor changes its type, so there are no types to save"
        raise UsageError(cause, "Leave out --write-types")
    path, inputs = Path(path), plan.source + plan.inputs
    text = "".join(f"^{re.escape(name)}$={kind.lower()}\n" for name, kind in plan.types.items())
    protected = set(map(directory_entry, plan.targets)).union(*map(link_chain, inputs))
    if directory_entry(path) in protected:
        raise UsageError(f"{path} is an input or an output", "Give --write-types another name")
    # Identical contents need no --force, so the command can be rerun after a dry run or a kill.
    if path.exists() and not job.force and (path.is_dir() or path.read_bytes() != text.encode()):
        raise OutputError(f"{path} exists", "Add --force, or give --write-types another name")
    atomic.write_file(path, [text.encode()], inputs, force=True)


@dataclass(frozen=True)
class Leftovers:
    """The files of the output being replaced that the new output does not overwrite."""

    deleted: list[Path] = field(default_factory=list)
    kept: dict[Path, str] = field(default_factory=dict)  # with the reason for each


def check_plans(plans: Sequence[Plan], job: Job, dry_run: bool = False) -> list[Leftovers]:
    """Run every check that is possible before writing, and return each plan's leftover files.

    In a dry run, a plan's `refusal` or a full drive is only a warning, so that the sizes can still
    be printed. A dry run also deletes the measurements that a calibration saved for resuming.
    """
    leftovers = [check_plan(plan, job) for plan in plans]
    projectors = list(filter(None, [plans[0].projector_plan]))  # A ladder's rungs share theirs.
    for plan in projectors:
        check_plan(plan, job)
    for refusal in filter(None, (plan.error for plan in plans)):
        if not dry_run:
            raise refusal
        log.warning("%s", refusal)
    try:
        _check_symlinks([*plans, *projectors])
        check_space([*plans, *projectors])
    except (OutputError, UsageError) as error:
        if not dry_run:
            raise
        log.warning("%s", error)
    if dry_run and any(plan.choice for plan in plans) and "calibrate" in plans[0].manifest.options:
        work_folder.clear(plans[0].main, (work_folder.MEASURING,))
        log.info("a dry run keeps no measurement. `ggufkit profile --calibrate` does")
    return leftovers


def check_plan(plan: Plan, job: Job) -> Leftovers:
    """Check the inputs' sizes and the outputs' paths, and return the plan's leftover files."""
    for digest in plan.input_digests:
        if digest.size not in (None, digest.path.stat().st_size):
            raise damaged_input(digest)
    check_output(plan.main, plan.source + plan.inputs, job, plan.targets)
    return find_leftovers(plan) if plan.main.parent.exists() else Leftovers()


def check_output(
    out_path: Path, inputs: Sequence[Path], job: Job, targets: Sequence[Path] = ()
) -> None:
    """Refuse output paths that are inputs, or that exist and may not be replaced.

    Before there is a plan, `targets` is empty, and only `out_path` and its manifest are checked.
    """
    manifest = manifest_path(out_path)
    force = job.force or atomic.died_while_committing(manifest)
    atomic.check_targets(targets or [out_path, manifest], inputs, force)


def _check_symlinks(plans: Sequence[Plan]) -> None:
    linked = (file for plan in plans for file in plan.files if file.folder or file.borrowed)
    folders = {atomic.existing_parent(file.path): bool(file.folder) for file in linked}
    for folder, is_cold in folders.items():
        if not system.can_symlink(folder):
            option = "--cold-dir" if is_cold else "--link symlink"
            way = "turn on Developer Mode" if system.name() == "windows" else "put -o elsewhere"
            cause = f"{option} needs symlinks, and none can be made in {folder.resolve()}"
            raise OutputError(cause, f"Leave it out, or {way}")


def check_space(plans: Sequence[Plan]) -> None:
    sizes: Counter[Path] = Counter()
    for plan in plans:
        ours = {f.unfinished: f.size + f.scratch for f in plan.files if not f.linked}
        if not atomic.died_while_committing(manifest_path(plan.main)):
            sizes.update(ours)
    for calibration, mixes in gptq_mixes(plans).items():
        calibration.check_room_to_round(mixes, sizes)
    atomic.check_space(sizes)


def gptq_mixes(plans: Sequence[Plan]) -> dict["Calibration", list["Mix"]]:
    """Return, for each calibration, the distinct mixes to round before writing starts."""
    mixes: dict[Calibration, dict[str, Mix]] = defaultdict(dict)
    shards = [task for plan in plans for task in plan.tasks if isinstance(task, GgufFile)]
    for content in (tensor.content for shard in shards for tensor in shard.tensors):
        if isinstance(content, GptqContent):
            mixes[content.calibration][content.mix.name] = content.mix
    return {calibration: list(each.values()) for calibration, each in mixes.items()}


def damaged_input(digest: RecordedDigest) -> ModelError:
    return ModelError(
        "manifest.digest",
        f"{digest.mismatch_message}, so it is damaged or was changed",
        "Get it again, or if you changed it on purpose, add --trust-source",
    )


def find_leftovers(plan: Plan) -> Leftovers:
    """Decide which of the old output's files to delete. Refuse to overwrite another model's."""
    targets = set(map(directory_entry, plan.targets))
    old = _old_files(plan, targets)
    users = _other_users(plan.main.parent, targets | set(map(directory_entry, old)))
    for file in plan.files:
        if (user := users.get(directory_entry(file.path))) and not file.named_by_content:
            remedy = "Choose another -o"
            if _is_marker(user):
                remedy += "; or if you no longer need that output, delete that marker"
            raise OutputError(f"{file.path} is needed by {_describe_user(user)}", remedy)

    inputs = set().union(*map(link_chain, plan.source + plan.inputs))
    leftovers = Leftovers()
    for path, entry in old.items():
        if user := users.get(directory_entry(path)):
            if directory_entry(path) not in targets:
                leftovers.kept[path] = f"it is needed by {_describe_user(user)}"
        elif directory_entry(path) not in inputs:
            if directory_entry(path) not in targets:
                leftovers.deleted.append(path)
            if entry.elsewhere and path.is_symlink():
                leftovers.kept[path.resolve()] = "a copy of the old model may need it"
    return leftovers


def is_used_by_another(plan: Plan, path: Path, digest: str) -> bool:
    """Tell whether `path` already exists with this digest, and is needed by another model."""
    ours = set(map(directory_entry, (path, *plan.targets)))
    ours |= set(map(directory_entry, _old_files(plan, ours)))
    used = path.exists() and directory_entry(path) in _other_users(path.parent, ours)
    return used and digest_of(path) == digest


def _old_files(plan: Plan, targets: set[Path]) -> dict[Path, FileEntry]:
    """Return the files of the output that a plan replaces, as its manifest lists them.

    There are none if its main file is missing, since the model may have been renamed.
    """
    path = manifest_path(plan.main)
    try:
        manifest = read_manifest(path)
    except (FileNotFoundError, ModelError):
        return {}
    old_main = described_model(path, manifest)
    if not old_main or targets.isdisjoint(map(directory_entry, (path, old_main))):
        return {}
    files = {path.with_name(entry.name): entry for entry in manifest.files}
    files[path] = FileEntry(path.name, path.stat().st_size, "", "manifest")
    return {
        file: entry
        for file, entry in files.items()
        if (file.stat().st_size == entry.size if file.is_file() else file.is_symlink())
    }


def _other_users(folder: Path, ours: Collection[Path]) -> dict[Path, Path]:
    """Find which of the paths `ours` other files in `folder` need, and map each to such a file."""
    present = any(path.exists() for path in ours)  # If none exists, only a symlink can need one.
    users: dict[Path, Path] = {}
    for entry in sorted(folder.resolve().iterdir()):
        if entry in ours or (entry.name.startswith(".") and not _is_marker(entry)):
            continue
        if (present or entry.is_symlink()) and not _is_alias(entry, ours):
            for needed in (entry, *_companions(entry)):
                users |= {path: entry for path in link_chain(needed) if path in ours}
    return users


def _is_alias(entry: Path, ours: Collection[Path]) -> bool:
    """Tell whether `entry` is a symlink such as latest.gguf, which should follow the new output."""
    first = first_shard(entry)
    linked = first.is_symlink() and not link_chain(first).isdisjoint(ours)
    return linked and not _is_marker(entry) and not manifest_path(first).exists()


def _companions(entry: Path) -> Iterator[Path]:
    """Yield the table files and undo files of a model whose first file is `entry`."""
    if entry != first_shard(entry) or _is_marker(entry) or not entry.is_file():
        return
    with contextlib.suppress(GgufkitError, OSError):
        keys = read_header(entry).keys.under(PREFIX)
        names = (keys.text(f"{part}_file", "") for part in PARTS)
        yield from map(entry.with_name, filter(is_bare_name, names))
        if manifest := manifest_of(open_model(entry)):
            yield from (entry.with_name(f.name) for f in manifest.files if f.role == "undo")


def marker_for(path: Path, digest: str) -> Path:
    """Create a hidden symlink next to the input `path`, for a --link symlink output to point at.

    A symlink from another directory cannot be discovered from the input's directory, so this marker
    records that the input is in use. Its name includes the input's digest, so that an output's
    dangling link never resolves to a different file later.
    """
    real = path.resolve()
    marker = atomic.hidden_path(real.with_name(f"{real.name}.{digest[:8]}"), "lent")
    with contextlib.suppress(OSError):  # It is there already, or the folder is read-only.
        marker.symlink_to(real.name)
    return marker if marker.is_symlink() else real


def _is_marker(path: Path) -> bool:
    return path.name.endswith(_MARKER_SUFFIX)


def _describe_user(user: Path) -> str:
    return f"an output of --link symlink, going by {user.name}" if _is_marker(user) else user.name
