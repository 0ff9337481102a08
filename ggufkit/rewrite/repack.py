"""Turning options into a plan: `plan_repack`, `plan_ladder`, and the phases that they run."""

import logging
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ggufkit.container.model import SPLIT_KINDS, Model
from ggufkit.container.tensors import group_of
from ggufkit.errors import UsageError
from ggufkit.experts.usage import Usage
from ggufkit.job import Job
from ggufkit.llamacpp.programs import find_installation
from ggufkit.llamacpp.targets import checked_use
from ggufkit.plan.machine import MachineOptions
from ggufkit.plan.placement import gpu_launch_line, launch_line, plan_keys, require_plannable
from ggufkit.quant.policy import TypeRequest
from ggufkit.rewrite import budget, machine, types
from ggufkit.rewrite.draft import Draft, files_of_tasks, link_if_possible, total_size
from ggufkit.rewrite.edit import blame_edits, edit_keys, parse_edits
from ggufkit.rewrite.inputs import SharedInputs
from ggufkit.rewrite.layout import Sharding, lay_out_shards, require_within
from ggufkit.rewrite.options import LEAST, Options
from ggufkit.rewrite.plan import Plan, check_output
from ggufkit.rewrite.recipe import plan_undo
from ggufkit.rewrite.source import bare_name, fetch_for, projector_path
from ggufkit.rewrite.table import PlannedTable, mark_source_public, plan_table
from ggufkit.store.locate import AnyPath, output_path
from ggufkit.store.manifest import COPY, Manifest, undo_files
from ggufkit.store.sources import Source
from ggufkit.table.model import companion_bytes, format_of, is_paged
from ggufkit.table.profile import has_private_order
from ggufkit.units import as_tuple

log = logging.getLogger(__name__)


def plan_repack(
    model: AnyPath | Model | None,
    output: AnyPath | None,
    options: Options,
    job: Job = Job(),
    command: str = "repack",
) -> Plan:
    """Plan the files of a `repack`, `quantize`, `split` or `merge`, without writing them.

    This downloads or converts a source that needs it, and reads the corpus, if one is given. It
    reads tensor data only for a budget: to sample quantization errors and, with `calibrate`, to run
    the model.
    """
    if options.given().keys() <= {"trust_source"}:
        raise UsageError(
            "nothing to change was named",
            "Try --cluster-ngrams, --table-type, --type or --set; `ggufkit plan` says which "
            "would help",
        )
    source = fetch_for(model, [options], job, command)
    out_path = output_path(output, source.stem, command)
    return plan_with_projector(command, source, options, {out_path: options}, job)[0]


def plan_ladder(
    model: AnyPath | Model | None,
    types: Sequence[str] = (),
    folder: AnyPath | None = None,
    options: Options | None = None,
    job: Job = Job(),
    *,
    size: Sequence[int | str] = (),
    bpw: Sequence[float] = (),
    ram_gib: Sequence[float] = (),
    fit_gpu: bool = False,
) -> list[Plan]:
    """Return a plan for each of `types` and for each budget, to be given to `write_ladder`.

    The outputs get the names that publishers use: from `Name-F16.gguf`, Q4_K_M goes to
    `Name-Q4_K_M.gguf` in `folder`, which is created if needed. `fit_gpu` adds the largest quant
    that lies wholly on the GPUs of `options.vram_gib`.
    """
    options = options or Options()
    # The machine's options apply only to its budgets, and --pure and --mix only to named types.
    no_machine: dict[str, Any] = {}
    if as_tuple(ram_gib) or fit_gpu:
        no_machine = MachineOptions()._asdict() | {"ram_gib": None}
    for_machine = replace(options, pure=False, mix=None) if as_tuple(types) else options
    for_type, for_size = replace(options, **no_machine), replace(for_machine, **no_machine)
    labels = {TypeRequest(name, mixes=options.mix).label: name for name in as_tuple(types)}
    rungs = {label: replace(for_type, type=name) for label, name in labels.items()}
    # The smallest budget of each kind goes first, as it is the one that may be refused.
    sized = {"".join(str(each).split()): replace(for_size, size=each) for each in as_tuple(size)}
    for label in sorted(sized, key=lambda n: 0 if n == LEAST else int(sized[n].size or 0)):
        rungs[label] = sized[label]
    for bits in sorted(map(float, as_tuple(bpw))):
        rungs[f"{bits:g}bpw"] = replace(for_size, bpw=bits)
    for ram in sorted(map(float, as_tuple(ram_gib))):
        rungs[f"{ram:g}GiB-RAM"] = replace(for_machine, ram_gib=ram, fit=True)
    if fit_gpu:
        vram = sum(as_tuple(options.vram_gib))
        rungs[f"{vram:g}GiB-VRAM"] = replace(for_machine, fit=True)
    if options.types_from and not rungs:
        rungs["quantize"] = options
    if options.type or options.has_budget or not rungs:
        raise UsageError("a ladder takes its types or sizes as a list, and none among its options")
    if "" in rungs:
        raise UsageError("one of the types is empty", "Name it, or leave it out")

    out_dir = output_path(None, "", "quantize").parent if folder is None else Path(folder)
    if out_dir.is_file() or (out_dir.suffix == ".gguf" and not out_dir.is_dir()):
        raise UsageError(f"{out_dir} names a file, and several types need a folder", "Give -o one")
    source = fetch_for(model, list(rungs.values()), job, "quantize")
    stem = bare_name(source)
    outputs = {out_dir / f"{stem}-{label}.gguf": rung for label, rung in rungs.items()}
    for out_path in outputs:  # The first rung may take hours to plan.
        check_output(out_path, [], job)
    return plan_with_projector("quantize", source, options, outputs, job)


def plan_with_projector(
    command: str, source: Source, options: Options, outputs: dict[Path, Options], job: Job
) -> list[Plan]:
    """Plan each output, and a copy of the source's projector in their folder if that lacks it."""
    path, copy = None, None
    if source.projector and not options.table_only:
        path = projector_path(source.projector, next(iter(outputs)).parent, bare_name(source))
        if not path.exists():
            projector, unchanged = Source.of(source.projector), {path: Options()}
            copy = plan_output(SharedInputs(COPY, projector, Options(), unchanged, job), path)
    inputs = SharedInputs(command, source, options, outputs, job, path.name if path else "")
    plans = (plan_output(inputs, out_path) for out_path in outputs)
    return [replace(plan, projector=path, projector_plan=copy) for plan in plans]


def plan_output(inputs: SharedInputs, out_path: Path) -> Plan:
    """Run the planning phases for one output."""
    source, options = inputs.source, inputs.outputs[out_path]
    host, on_gpu = options.host(inputs.layout), options.fits_gpu
    type_request = options.type_request(inputs.rules, types.types_from(inputs.type_donor, source))
    edits = parse_edits(options.set, options.unset, source, options.encoding)
    source_files, other_files = inputs.files()
    check_output(out_path, source_files + other_files, inputs.job)
    one_file = options.merge or options.table_only or _target_needs_one_file(inputs, options)
    sharding = Sharding(
        out_path, one_file, options.max_size, cold_folder=options.cold_folder(out_path)
    )

    # Edit first, so that every other phase sees the edited keys.
    draft = edit_keys(Draft.copy_of(source), edits)
    with blame_edits(edits, draft.lossy_keys):
        if options.declares_source_public:
            draft = mark_source_public(draft, inputs.command)
        if host:
            flag = "--vram-gib" if on_gpu else "--ram-gib"
            instead = "--size or --bpw" if options.fit else "--max-size"
            require_plannable(draft, f"Give {instead} in place of {flag}")

        # The order matters: the table's hot file gets the RAM that the explicit types leave, and a
        # budget gets the bytes that those types and the table leave.
        named = types.apply_named_types(draft, type_request, options, inputs, out_path.name)
        usage = machine.find_expert_counts(named.draft, options, inputs)
        draft, table = plan_table(named.draft, options, inputs, out_path, named.table_type, usage)
        choice = placement = None
        if options.has_budget:
            candidates = budget.Candidates(draft, type_request, options, inputs)
            if host:
                selection = budget.select_for_machine(candidates, table, usage, host, on_gpu)
            else:
                unchanged = edits.apply(_finalize(draft, table, usage, inputs))
                size = _exact_size(unchanged, table, sharding, inputs)
                selection = budget.select_for_size(candidates, options, table, usage, size)
            draft, choice = budget.apply_selection(candidates, selection, out_path.name, on_gpu)
            placement = selection.placement
        if inputs.target:
            draft = types.convert_for_target(draft, inputs.target, options, inputs.importance)
        draft = _finalize(draft, table, usage, inputs)
        if inputs.rotation:
            types.check_rotation_is_used(draft, out_path.name)
        if inputs.calibration:
            types.check_gptq_is_used(draft, inputs, out_path.name)

        # Assign the finished model's tensors to files.
        if host and options.splits_for_machine:
            left = host.with_projector(inputs.projector, on_gpu=False)
            split = machine.plan_split(draft, table, usage, left, options, out_path)
            sharding, placement = replace(sharding, split=split), split.placement
            draft = draft.with_keys(plan_keys(placement))
        draft = edits.apply(draft)  # The user's edits override keys that later phases changed.
        recipe, undo_tasks = plan_undo(draft, table, options, inputs.manifest, out_path)
        for file in files_of_tasks([*table.tasks, *undo_tasks]):
            require_within(options.max_size, f"the {file.role} table file", file.size)
        shards = lay_out_shards(draft, sharding, inputs.donor_table)

    # Linking inspects the file systems, so it is kept out of the layout phase, which does no I/O.
    tasks = [link_if_possible(task, inputs.job) for task in (*table.tasks, *undo_tasks, *shards)]
    if sharding.cold_folder and not any(file.folder for file in files_of_tasks(tasks)):
        log.warning("everything fits this machine's memory, so nothing goes to --cold-dir")
    first, launch = min(task.files[0].path for task in shards), table.launch
    if host and on_gpu:
        demand, engine = machine.memory_demand(draft, table, usage, host), find_installation()
        launch = tuple(gpu_launch_line(demand, host.context, str(first), is_paged(draft), engine))
    elif placement:
        engine, embedded = find_installation(), not options.fit
        launch = tuple(launch_line(placement, str(first), is_paged(draft), engine, embedded))
    if recipe:
        source_files += undo_files(source, inputs.manifest)
    return Plan(
        replace(_manifest(draft, table, options, inputs), recipe=recipe),
        main=first,
        tasks=tuple(tasks),
        source=tuple(source_files),
        inputs=tuple(other_files),
        input_digests=inputs.recorded_digests(source_files),
        error=named.refusal,
        launch=launch,
        placement=sharding.split.placement if sharding.split else None,
        choice=choice and budget.with_size(choice, total_size([*shards, *table.tasks]), source),
        types={t.name: t.type.name for t in types.quantizable(draft)} if draft.changes else {},
        use=checked_use(draft),
        context=host.context if host else None,
        has_fill_order=bool(usage and (options.profile or options.imatrix) and not draft.changes),
        engine=inputs.calibration.engine if inputs.calibration else None,
        private=has_private_order(draft),
    )


def _target_needs_one_file(inputs: SharedInputs, options: Options) -> bool:
    """Tell whether the --target loads no shards, and refuse the options that would make some."""
    if not inputs.target or inputs.target.shards:
        return False
    if options.max_size is not None or options.splits_for_machine:
        flag = "--ram-gib" if options.splits_for_machine else "--max-size"
        cause = f"{inputs.target.name} cannot load the shards that {flag} makes"
        raise UsageError(cause, f"Leave out {flag} or --target")
    return True


def _finalize(
    draft: Draft, table: PlannedTable, usage: Usage | None, inputs: SharedInputs
) -> Draft:
    """Apply the steps that need the final types: rotate, schedule GPTQ, and add metadata."""
    draft = types.with_rotation(draft, inputs)
    if inputs.calibration:
        draft = types.with_gptq(draft, inputs.calibration, inputs)
    draft = machine.with_expert_counts(types.with_changes_listed(draft), usage)
    return machine.without_stale_plan(draft, table).with_keys(table.keys)


def _exact_size(draft: Draft, table: PlannedTable, sharding: Sharding, inputs: SharedInputs) -> int:
    """Return the bytes of a finished draft's files, or sys.maxsize if its types cannot be kept."""
    if inputs.target:
        return sys.maxsize
    try:
        return total_size([*lay_out_shards(draft, sharding, inputs.donor_table), *table.tasks])
    except UsageError:  # Some tensor is too large for a shard.
        return sys.maxsize


def _manifest(
    draft: Draft, table: PlannedTable, options: Options, inputs: SharedInputs
) -> Manifest:
    """Return the manifest, without the digests and the measured errors, which the writer adds."""
    old, new = draft.source.metadata, draft.metadata
    changed = (key for key in {**old, **new} if old.get(key) != new.get(key))
    return Manifest(
        inputs.command,
        format_of(draft),
        draft.exact,
        files=[],
        source=[],
        options=options.for_manifest(),
        changed_keys=[key for key in changed if key not in SPLIT_KINDS],
        changed_tensors=[change.tensor for change in draft.changes],
        errors=_sizes_and_types(draft, table) if draft.changes else {},
        reads=dict(table.reads),
        history=inputs.manifest.steps if inputs.manifest else [],
        projector=inputs.projector_name,
    )


def _sizes_and_types(draft: Draft, table: PlannedTable) -> dict[str, Any]:
    """Return the old and new bytes of each tensor group, and types of each changed tensor."""
    sizes = {group: {"before": 0, "after": 0} for group in sorted(map(group_of, draft.tensors))}
    for side, model in (("before", draft.source), ("after", draft)):
        for name, tensor in model.tensors.items():
            if group_of(name) in sizes:
                sizes[group_of(name)][side] += tensor.nbytes
    if "table" in sizes:
        sizes["table"]["before"] += companion_bytes(draft.source)
        sizes["table"]["after"] += total_size(table.tasks)
    tensors = {name: {"from": old, "to": new} for name, old, new in draft.changes}
    return {"groups": sizes, "tensors": tensors}
