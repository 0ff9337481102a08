"""The one writer: it carries out a plan so that the output is whole or absent."""

import contextlib
import json
import logging
import os
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from blake3 import blake3

from ggufkit.calibrate import work_folder
from ggufkit.container import atomic
from ggufkit.container.files import InputFiles, closing_files
from ggufkit.errors import ModelError, OutputError, UsageError
from ggufkit.job import Job, progress
from ggufkit.rewrite.output.leftovers import Leftovers, is_shared, leftovers_of
from ggufkit.rewrite.output.losses import measured_errors
from ggufkit.rewrite.output.neighbours import lend
from ggufkit.rewrite.output.plan import Plan
from ggufkit.store.confidential import without_names
from ggufkit.store.manifest import FileEntry, Manifest, manifest_path, role_of
from ggufkit.store.tasks import Checkpoint, Run
from ggufkit.table.paged import RecordedDigest
from ggufkit.version import __version__

log = logging.getLogger(__name__)


def check_output(
    main: Path, inputs: list[Path], job: Job, new_folder: bool = False, root: Path | None = None
) -> None:
    """Refuse a bad output name early, before planning takes its time."""
    anchor = manifest_path(main)
    if new_folder and not main.parent.exists():
        atomic.check_targets([_first_to_make(main, root)], (), force=False)
    else:
        atomic.check_targets([main, anchor], inputs, job.force or atomic.interrupted(anchor))


def _first_to_make(main: Path, root: Path | None) -> Path:
    """The outermost missing folder, of those that a plan may make."""
    own = (each for each in main.parents if each.is_relative_to(root or main.parent))
    return [folder for folder in own if not folder.is_dir()][-1]


def check(plan: Plan, job: Job) -> Leftovers:
    """Everything but a full drive that can be refused before a byte is written."""
    for seal in plan.seals:
        if seal.size not in (None, seal.path.stat().st_size):
            raise _broken(seal)
    if plan.new_folder and not plan.main.parent.exists():
        atomic.check_targets([_first_to_make(plan.main, plan.root)], (), force=False)
        return Leftovers()
    force = job.force or atomic.interrupted(manifest_path(plan.main))
    atomic.check_targets(plan.targets, plan.source + plan.inputs, force)
    return leftovers_of(plan)


def check_space(*plans: Plan) -> None:
    sizes: Counter[Path] = Counter()
    for plan in plans:
        own = {f.unfinished: f.size + f.scratch for f in plan.files if not f.linked}
        if not plan.main.parent.exists():
            sizes[_first_to_make(plan.main, plan.root)] += sum(own.values())
        elif not atomic.interrupted(manifest_path(plan.main)):
            sizes.update(own)
    if any(plan.calibrated for plan in plans):
        from ggufkit.rewrite.output.rounded import check_room  # brings in numba

        check_room(plans, sizes)
    atomic.check_space(sizes)


def check_worth(*plans: Plan) -> None:
    for plan in plans:
        if plan.refusal:
            raise UsageError(plan.refusal)


def write(plan: Plan, job: Job = Job()) -> Manifest:
    """Write the plan's files. An interrupted run of the same plan is resumed."""
    return write_ladder([plan], job)[0]


def write_ladder(plans: Sequence[Plan], job: Job = Job()) -> list[Manifest]:
    """Write plans for one source side by side, so that it is read once and a tensor that several
    share is encoded once. Each is resumed as `write` would."""
    if len({plan.source[:1] for plan in plans}) != 1:
        raise UsageError("a ladder takes plans for one and the same model", "Use `plan_ladder`")
    return _write_together(plans, job)


def write_release(plans: Sequence[Plan], job: Job = Job()) -> list[Manifest]:
    """Write the plans of `plan_release`. No output gets its name until all are complete, and
    every source has proved sound. An interrupted run is resumed."""
    if not plans or any(plan.root is None for plan in plans):
        raise UsageError("a release takes the plans that `plan_release` gives", "Use `write`")
    return _write_together(plans, job)


@closing_files()
def _write_together(plans: Sequence[Plan], job: Job) -> list[Manifest]:
    check_worth(*plans)
    announced = [check(plan, job).deleted for plan in plans]
    check_space(*plans)
    stamps = {path: stamp for plan in plans for path, stamp in _stamps(plan).items()}
    with contextlib.ExitStack() as stack:
        claims = []
        for plan in plans:
            plan.main.parent.mkdir(parents=True, exist_ok=True)
            anchor, fingerprint = manifest_path(plan.main), _fingerprint(plan, job)
            claim = atomic.Transaction(anchor, plan.targets, fingerprint, plan.private_targets)
            claims.append(stack.enter_context(claim))
        stack.enter_context(_rounding(plans))
        runs = _resumed(plans, job, claims, stack.enter_context(_progress(*plans)))
        for plan, claim in zip(plans, claims, strict=True):
            if not claim.committing:
                check(plan, job)  # again, now that no other run can interfere
                check_space(plan)
        manifests = _carry_out(plans, runs)
        for each in zip(plans, runs, manifests, claims, announced, strict=True):
            _commit(*each, stamps)
    for plan in plans:  # also what a calibration left that was killed, and never resumed
        work_folder.clear(plan.named)
    return manifests


def _commit(
    plan: Plan,
    run: Run,
    manifest: Manifest,
    transaction: atomic.Transaction,
    announced: list[Path],
    stamps: dict[Path, str],
) -> None:
    if transaction.committing:
        return transaction.finish()
    if changed := [path for path, stamp in _stamps(plan).items() if stamp != stamps[path]]:
        raise OutputError(f"{changed[0]} changed while it was being read", "Run this again")
    unused = leftovers_of(plan).deleted  # again, as hours may have passed
    names = _finish_files(plan, run, manifest, transaction)
    retired = set(announced).intersection(unused).difference(names.values())
    transaction.commit(run.snapshot(), names, sorted(retired))


@closing_files()
def rehearse(plan: Plan, job: Job = Job()) -> Manifest:
    """Produce every byte and check the expected digests, but write nothing."""
    check_worth(plan)
    with _rounding([plan]), _progress(plan) as advance:
        return _carry_out([plan], [Run(job, None, advance)])[0]


def _rounding(plans: Sequence[Plan]) -> AbstractContextManager[None]:
    if not any(plan.calibrated for plan in plans):
        return contextlib.nullcontext()
    from ggufkit.rewrite.output.rounded import rounding  # brings in numba

    return rounding(plans)


def _progress(*plans: Plan) -> AbstractContextManager[Callable[[int], object]]:
    return progress("writing", sum(task.work for plan in plans for task in plan.tasks))


def _resumed(
    plans: Sequence[Plan],
    job: Job,
    transactions: Sequence[atomic.Transaction],
    advance: Callable[[int], object],
) -> list[Run]:
    """They share their inputs' digests, which only grow. So who read least is checked first."""
    source = InputFiles()
    runs = [Run(job, transaction, advance, source) for transaction in transactions]
    resumed = [i for i, transaction in enumerate(transactions) if transaction.resumable]
    if resumed:
        log.info("resuming an interrupted run")
    for i in sorted(resumed, key=lambda i: sum(size for size, _ in runs[i].state.read.values())):
        if not runs[i].reads_the_same(plans[i].source + plans[i].inputs):
            log.info("its input has changed since, so it starts again")
            for transaction in transactions:
                transaction.start_again()
            return _resumed(plans, job, transactions, advance)
    return runs


def _stamps(plan: Plan) -> dict[Path, str]:
    return {path: atomic.stamp_of(path) for path in plan.source + plan.inputs if path.is_file()}


def _fingerprint(plan: Plan, job: Job) -> str:
    inputs = [(str(path.resolve()), stamp) for path, stamp in _stamps(plan).items()]
    outputs = [(str(atomic.identity(file.unfinished)), file.size) for file in plan.files]
    options = plan.record and plan.record.get("options")
    facts = [__version__, list(vars(Checkpoint())), job.max_memory, options, inputs, outputs]
    return blake3(json.dumps(facts + [task.signature for task in plan.tasks]).encode()).hexdigest()


def _carry_out(plans: Sequence[Plan], runs: Sequence[Run]) -> list[Manifest]:
    if any(plan.encodes for plan in plans):
        from ggufkit.rewrite.output.feed import write_tasks  # brings in numba

        write_tasks(plans, runs)
        return list(map(_checked, plans, runs))
    manifests = []
    for plan, run in zip(plans, runs, strict=True):
        for task in plan.tasks:
            if run.has_done(task):
                run.advance(task.work)
            else:
                task.write(run)
        manifests.append(_checked(plan, run))
        if run is not runs[-1] and run.transaction:  # it now waits for the others
            run.checkpoint()
            run.transaction.close_oldest(leaving=0)
    return manifests


def _checked(plan: Plan, run: Run) -> Manifest:
    for name, expected in plan.expected.items():
        if run.state.digests[name] != expected:
            raise ModelError(
                "manifest.digest",
                f"the rebuilt {name} does not have the digest of the original, so the model or its "
                "manifest is damaged. `ggufkit validate` will say which file",
            )
    manifest = _describe(plan, run)
    for seal in plan.seals:
        if run.source(seal.path).digest() != seal.blake3:
            raise _broken(seal)
    return manifest


def _broken(seal: RecordedDigest) -> ModelError:
    return ModelError(
        "manifest.digest",
        f"{seal.complaint}, so it is damaged or was changed",
        "Get it again, or if you changed it on purpose, add --trust-source",
    )


def _describe(plan: Plan, run: Run) -> Manifest:
    source = []
    with progress("digesting the source", sum(map(os.path.getsize, plan.source))) as advance:
        for path in plan.source:
            file = run.source(path)
            source.append(FileEntry(path.name, file.size, file.digest(), role_of(path)))
            advance(file.size)
    files = [
        FileEntry(
            run.final_path(f.path).name,
            f.size,
            run.state.digests[f.path.name],
            f.role,
            bool(f.folder),
        )
        for f in plan.files
    ]
    record = dict(plan.record or {})
    record["errors"] = measured_errors(record.get("errors", {}), run)
    return without_names(Manifest(plan.command, plan.kind, plan.exact, files, source, **record))


def _finish_files(
    plan: Plan, run: Run, manifest: Manifest, transaction: atomic.Transaction
) -> dict[Path, Path]:
    """Add symlinks and the manifest. Returns each target's final name, the main file first."""
    names = {}
    for file in plan.files:
        final, digest = run.final_path(file.path), run.state.digests[file.path.name]
        names[file.path], names[file.unfinished] = final, run.final_home(file)
        symlink = file.folder or file.borrowed
        if symlink and file.named_by_content and is_shared(plan, final, digest):
            # A symlink in its place would make that model depend on this one's drive or source.
            log.info("%s stays as it is, since another model uses it", final)
            del names[file.path]
        elif file.folder:
            _symlink(file.path, atomic.identity(names[file.unfinished]))
        elif file.borrowed:
            _symlink(file.path, lend(file.borrowed, digest))
    if plan.record is not None:
        path = manifest_path(plan.main)
        transaction.open(path).resize(0)
        transaction.open(path).write(manifest.encode(), 0)
        names[path] = path
    return names


def _symlink(target: Path, to: Path) -> None:
    atomic.hidden(target).unlink(missing_ok=True)
    atomic.hidden(target).symlink_to(to)
