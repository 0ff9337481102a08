"""The write phase: writing planned files so that each output is either complete or absent.

Files are written under temporary names, and renamed when all are complete. An interrupted run
leaves a checkpoint, from which the same plan resumes.
"""

import contextlib
import json
import logging
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from blake3 import blake3

from ggufkit.calibrate import work_folder
from ggufkit.container import atomic
from ggufkit.container.files import InputFiles, closing_files
from ggufkit.container.tensors import group_of
from ggufkit.container.types import TYPES
from ggufkit.errors import ModelError, OutputError, UsageError
from ggufkit.job import Job, progress
from ggufkit.quant.formats import TRELLIS_BITS, quantized_already
from ggufkit.rewrite.plan import (
    Plan,
    check_plan,
    check_plans,
    check_space,
    damaged_input,
    find_leftovers,
    gptq_mixes,
    is_used_by_another,
    marker_for,
)
from ggufkit.store.confidential import without_names
from ggufkit.store.manifest import FileEntry, Manifest, manifest_path, role_of
from ggufkit.store.tasks import Checkpoint, WriteContext
from ggufkit.version import __version__

# Limits on a tensor's relative RMS error. They are exceeded only by values outside a type's range.
_MAX_ERROR, _MAX_ERROR_BELOW_3_BITS = 0.5, 0.9
_BITS = {name: kind.bits for name, kind in TYPES.items()} | TRELLIS_BITS
log = logging.getLogger(__name__)


def write(plan: Plan, job: Job = Job()) -> Manifest:
    """Write the plan's files. An interrupted run of the same plan is resumed."""
    return _write_together([plan], job)[0]


def write_ladder(plans: Sequence[Plan], job: Job = Job()) -> list[Manifest]:
    """Write several plans for one source together. An interrupted run is resumed.

    The source is read once, and a tensor that several outputs share is encoded once. Only
    a table that --table-type turns into pages is read and encoded again for each plan.
    """
    if len({plan.source[:1] for plan in plans}) != 1:
        raise UsageError("a ladder takes plans for one and the same model", "Use `plan_ladder`")
    return _write_together(plans, job)


def write_release(plans: Sequence[Plan], job: Job = Job()) -> list[Manifest]:
    """Write the plans of `plan_release`. An interrupted run is resumed.

    No output is renamed into place until all are complete, and every source's digest is checked.
    """
    if not plans or not all(plan.release_folder for plan in plans):
        raise UsageError("a release takes the plans that `plan_release` gives", "Use `write`")
    return _write_together(plans, job)


@closing_files()
def rehearse(plan: Plan, job: Job = Job()) -> Manifest:
    """Generate all the output and check it against the expected digests, but write nothing."""
    if plan.error:
        raise plan.error
    with _prepared([plan]) as advance:
        return _carry_out([plan], [WriteContext(job, None, advance)])[0]


@closing_files()
def _write_together(plans: Sequence[Plan], job: Job) -> list[Manifest]:
    announced = [leftovers.deleted for leftovers in check_plans(plans, job)]
    if projector := plans[0].projector_plan:
        write(projector, job)
    stamps = {path: stamp for plan in plans for path, stamp in _input_stamps(plan).items()}
    with contextlib.ExitStack() as stack:
        transactions = [stack.enter_context(_begin(plan, job)) for plan in plans]
        runs = _resume(plans, job, transactions, stack.enter_context(_prepared(plans)))
        for plan, transaction in zip(plans, transactions, strict=True):
            if not transaction.committing:  # Check again, now that the output is locked.
                check_plan(plan, job)
                check_space([plan])
        manifests = _carry_out(plans, runs)
        for each in zip(plans, runs, manifests, transactions, announced, strict=True):
            _commit(*each, stamps)
    for plan in plans:  # This also removes the files of a killed calibration that never resumed.
        work_folder.clear(plan.main)
    return manifests


def _input_stamps(plan: Plan) -> dict[Path, str]:
    return {path: atomic.stamp_of(path) for path in plan.source + plan.inputs if path.is_file()}


def _begin(plan: Plan, job: Job) -> atomic.Transaction:
    """Return a plan's transaction. It resumes a checkpoint only of the same inputs and options."""
    inputs = [(str(path.resolve()), stamp) for path, stamp in _input_stamps(plan).items()]
    outputs = [(str(atomic.directory_entry(file.unfinished)), file.size) for file in plan.files]
    facts = [__version__, list(vars(Checkpoint())), job.max_memory, plan.manifest.options]
    facts += [inputs, outputs, *(task.signature for task in plan.tasks)]
    fingerprint = blake3(json.dumps(facts).encode()).hexdigest()
    undo_files = [file.unfinished for file in plan.files if file.role == "undo"]
    owner_only = plan.targets if plan.private else undo_files
    return atomic.Transaction(manifest_path(plan.main), plan.targets, fingerprint, owner_only)


@contextlib.contextmanager
def _prepared(plans: Sequence[Plan]) -> Iterator[Callable[[int], object]]:
    """Run GPTQ for the plans, and then yield a function that advances the writing progress bar."""
    with contextlib.ExitStack() as stack:
        for calibration, mixes in gptq_mixes(plans).items():
            stack.enter_context(calibration.rounding(mixes))
        work = sum(task.work for plan in plans for task in plan.tasks)
        yield stack.enter_context(progress("writing", work))


def _resume(
    plans: Sequence[Plan],
    job: Job,
    transactions: Sequence[atomic.Transaction],
    advance: Callable[[int], object],
) -> list[WriteContext]:
    """Return each plan's write state, resumed from its checkpoint unless an input has changed."""
    source = InputFiles()
    runs = [WriteContext(job, transaction, advance, source) for transaction in transactions]
    resumed = [i for i, transaction in enumerate(transactions) if transaction.resumable]
    if resumed:
        log.info("resuming an interrupted run")
    # The runs share one incremental hash of each input, which cannot be rewound. So the run that
    # had read the least is checked first.
    for i in sorted(resumed, key=lambda i: sum(size for size, _ in runs[i].state.read.values())):
        if not runs[i].reads_the_same(plans[i].source + plans[i].inputs):
            log.info("its input has changed since, so it starts again")
            for transaction in transactions:
                transaction.start_again()
            return _resume(plans, job, transactions, advance)
    return runs


def _carry_out(plans: Sequence[Plan], runs: Sequence[WriteContext]) -> list[Manifest]:
    """Write the plans' files under their temporary names, and return their manifests."""
    if any(plan.manifest.changed_tensors for plan in plans):
        from ggufkit.rewrite.encode import write_in_one_pass  # This imports numba.

        write_in_one_pass(plans, runs)
        return list(map(_checked_manifest, plans, runs))
    manifests = []
    for plan, run in zip(plans, runs, strict=True):
        for task in plan.unfinished_tasks(run):
            task.write(run)
        manifests.append(_checked_manifest(plan, run))
        if run is not runs[-1] and run.transaction:  # This output now waits for the others.
            run.checkpoint()
            run.transaction.close_oldest(leaving=0)
    return manifests


def _checked_manifest(plan: Plan, run: WriteContext) -> Manifest:
    """Complete the manifest of a finished run. Refuse if an input or output has a wrong digest."""
    digests = run.state.digests
    for name, expected in plan.output_digests.items():
        if digests[name] != expected:
            raise ModelError(
                "manifest.digest",
                f"the rebuilt {name} does not have the digest of the original, so the model or its "
                "manifest is damaged",
                "`ggufkit validate` will say which file",
            )
    source = []
    with progress("digesting the source", sum(map(os.path.getsize, plan.source))) as advance:
        for path in plan.source:
            file = run.source(path)
            source.append(FileEntry(path.name, file.size, file.digest(), role_of(path)))
            advance(file.size)
    files = [
        FileEntry(run.final_path(f.path).name, f.size, digests[f.path.name], f.role, bool(f.folder))
        for f in plan.files
    ]
    errors = plan.manifest.errors and _with_measured_errors(plan.manifest.errors, run)
    for recorded in plan.input_digests:
        if run.source(recorded.path).digest() != recorded.blake3:
            raise damaged_input(recorded)
    return without_names(replace(plan.manifest, files=files, source=source, errors=errors))


def _with_measured_errors(planned: Mapping[str, Any], run: WriteContext) -> dict[str, Any]:
    """Add the measured `error` to each tensor and group: the RMS error divided by the RMS value."""

    def error_of(names: list[str]) -> float | None:
        if not (sums := [run.state.losses[name] for name in names if name in run.state.losses]):
            return None
        signal, noise = map(sum, zip(*sums, strict=True))
        return float(f"{math.sqrt(noise / signal):.4g}") if signal else 0.0

    tensors = {name: {**t, "error": error_of([name])} for name, t in planned["tensors"].items()}
    groups = {
        group: {**sizes, "error": error_of([name for name in tensors if group_of(name) == group])}
        for group, sizes in planned["groups"].items()
    }
    if extra := error_of([name for name, t in tensors.items() if _was_quantized(t["from"])]):
        log.warning(
            "quantizing data that was quantized already added an RMS error of %.1f%% to what it "
            "had. An F16 or BF16 source gives a better result",
            100 * extra,
        )
    # Encoding refuses values that are too large for a type. This catches those that are too small.
    for name, tensor in tensors.items():
        types, error = tensor["to"], tensor["error"] or 0.0
        coarse = any(_BITS.get(word, math.inf) < 3 for word in re.findall(r"\w+", types))
        if error > (_MAX_ERROR_BELOW_3_BITS if coarse else _MAX_ERROR):
            from ggufkit.quant.codec import beyond_range  # This imports numba.

            raise beyond_range(name, types, f"would lose {error:.0%} of its RMS, as its values lie")
    return {"groups": groups, "tensors": tensors}


def _was_quantized(type_name: str) -> bool:
    return type_name in TRELLIS_BITS or (type_name in TYPES and quantized_already(TYPES[type_name]))


def _commit(
    plan: Plan,
    run: WriteContext,
    manifest: Manifest,
    transaction: atomic.Transaction,
    announced: list[Path],
    stamps: dict[Path, str],
) -> None:
    """Write the manifest, rename the files into place, and delete the old output's leftovers.

    A leftover is deleted only if it was `announced` before writing, and is still unused now.
    """
    if transaction.committing:
        return transaction.finish()
    if changed := [path for path, stamp in _input_stamps(plan).items() if stamp != stamps[path]]:
        raise OutputError(f"{changed[0]} changed while it was being read", "Run this again")
    unused = find_leftovers(plan).deleted  # Hours may have passed since the first check.
    names = _add_symlinks(plan, run)
    if plan.writes_manifest:
        path = manifest_path(plan.main)
        transaction.open(path).resize(0)
        transaction.open(path).write(manifest.encode(), 0)
        names[path] = path
    deleted = set(announced).intersection(unused).difference(names.values())
    transaction.commit(run.snapshot(), names, sorted(deleted))


def _add_symlinks(plan: Plan, run: WriteContext) -> dict[Path, Path]:
    """Create the plan's symlinks, and map each target to its final path, the main file first."""
    names = {}
    for file in plan.files:
        final, digest = run.final_path(file.path), run.state.digests[file.path.name]
        names[file.path], names[file.unfinished] = final, run.final_home(file)
        if not (file.folder or file.borrowed):
            continue
        if file.named_by_content and is_used_by_another(plan, final, digest):
            # A symlink in its place would make that model depend on this one's drive or source.
            log.info("%s stays as it is, since another model uses it", final)
            del names[file.path]
            continue
        if file.borrowed:
            destination = marker_for(file.borrowed, digest)
        else:
            destination = atomic.directory_entry(names[file.unfinished])
        atomic.hidden_path(file.path).unlink(missing_ok=True)
        atomic.hidden_path(file.path).symlink_to(destination)
    return names
