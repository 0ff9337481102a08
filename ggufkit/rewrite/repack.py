"""From options to a plan: `plan_repack`, `plan_ladder`, and the phases that both go through."""

import logging
import re
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ggufkit.container.model import SPLIT_KINDS, Model, stem_of
from ggufkit.container.tensors import group_of
from ggufkit.errors import UsageError
from ggufkit.experts.usage import Usage
from ggufkit.job import Job
from ggufkit.llamacpp.programs import find_installation
from ggufkit.llamacpp.targets import checked_use
from ggufkit.plan.machine import MachineOptions
from ggufkit.plan.placement import launch_line, plan_keys, require_plannable
from ggufkit.quant.policy import MODEL_TYPES, TypeRequest
from ggufkit.rewrite import budget, machine, types
from ggufkit.rewrite.draft import Draft, link_if_possible
from ggufkit.rewrite.edit import blame_edits, edit_keys, parse_edits
from ggufkit.rewrite.inputs import SharedInputs
from ggufkit.rewrite.layout import Sharding, lay_out_shards, require_within, total_size
from ggufkit.rewrite.options import LEAST, Options
from ggufkit.rewrite.plan import Plan, check_output
from ggufkit.rewrite.recipe import plan_undo
from ggufkit.rewrite.table import PlannedTable, mark_source_public, plan_table
from ggufkit.store.locate import ModelPath, find_model, output_path
from ggufkit.store.manifest import Manifest, undo_files
from ggufkit.table.model import companion_bytes, format_of, is_paged
from ggufkit.table.profile import has_private_order
from ggufkit.units import as_tuple

_TYPE_IN_NAME = re.compile(rf"[-._]({'|'.join(MODEL_TYPES)}|FP16|FP32|FP8)$", re.IGNORECASE)
log = logging.getLogger(__name__)


def plan_repack(
    model: ModelPath | Model | None,
    output: ModelPath | None,
    options: Options,
    job: Job = Job(),
    command: str = "repack",
) -> Plan:
    """Work out which files to write, and write nothing.

    This reads any corpus. It reads tensors only for a budget: to sample their errors, and with
    `calibrate` to measure the model.
    """
    model = find_model(model)
    main = output_path(output, model.path, command)
    if options.given().keys() <= {"trust_source"}:
        raise UsageError(
            "nothing to change was named",
            "Try --cluster-ngrams, --table-type, --type or --set; `ggufkit plan` says which "
            "would help",
        )
    return plan_output(SharedInputs(command, model, options, {main: options}, job), main)


def plan_ladder(
    model: ModelPath | Model | None,
    types: Sequence[str] = (),
    folder: ModelPath | None = None,
    options: Options | None = None,
    job: Job = Job(),
    *,
    size: Sequence[int | str] = (),
    bpw: Sequence[float] = (),
    ram_gib: Sequence[float] = (),
) -> list[Plan]:
    """Return a plan for each of `types` and for each budget, to be given to `write_ladder`.

    The outputs get the names that publishers use: from `Name-F16.gguf`, Q4_K_M goes to
    `Name-Q4_K_M.gguf` in `folder`, which is made if it is not there.
    """
    model, options = find_model(model), options or Options()
    # An option that suits only some rungs goes to those.
    no_machine: dict[str, Any] = MachineOptions()._asdict() if as_tuple(ram_gib) else {}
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
    if options.type or options.has_budget or not rungs:
        raise UsageError("a ladder takes its types or sizes as a list, and none among its options")
    if "" in rungs:
        raise UsageError("one of the types is empty", "Name it, or leave it out")

    home = output_path(None, model.path, "quantize").parent if folder is None else Path(folder)
    if home.is_file() or (home.suffix == ".gguf" and not home.is_dir()):
        raise UsageError(f"{home} names a file, and several types need a folder", "Give -o one")
    stem = _TYPE_IN_NAME.sub("", stem_of(model.path))
    outputs = {home / f"{stem}-{label}.gguf": own for label, own in rungs.items()}
    for main in outputs:  # The first rung may take hours to plan.
        check_output(main, [], job, home)
    inputs = SharedInputs("quantize", model, options, outputs, job)
    return [plan_output(inputs, main, home) for main in outputs]


def plan_output(inputs: SharedInputs, main: Path, new_folder: Path | None = None) -> Plan:
    """Run the phases for one of a command's outputs. The plan may make the folder `new_folder`."""
    source, options = inputs.source, inputs.outputs[main]
    host, type_request = options.machine(inputs.layout), options.type_request(inputs.rules)
    edits = parse_edits(options.set, options.unset, source, options.encoding)
    own_files, other_files = inputs.files()
    check_output(main, own_files + other_files, inputs.job, new_folder)
    one_file = options.merge or options.table_only
    sharding = Sharding(main, one_file, options.max_size, cold_folder=options.cold_folder(main))

    # Edit first, so that every other phase goes by the edited keys.
    draft = edit_keys(Draft.copy_of(source), edits)
    with blame_edits(edits, draft.lossy_keys):
        if options.declares_source_public:
            draft = mark_source_public(draft, inputs.command)
        if host:
            instead = "--size or --bpw" if options.fit else "--max-size"
            require_plannable(draft, f"Give {instead} in place of --ram-gib")

        # Choose the types, and plan the table in between: its hot file gets the RAM that the named
        # types leave, and a budget gets the bytes that both leave.
        named = types.apply_named_types(draft, type_request, options, inputs, main.name)
        usage = machine.find_expert_counts(named.draft, options, inputs)
        draft, table = plan_table(named.draft, options, inputs, main, named.table_type, usage)
        choice = placement = None
        if options.has_budget:
            candidates = budget.Candidates(draft, type_request, options, inputs)
            if host:
                selection = budget.select_for_machine(candidates, table, usage, host)
            else:
                unchanged = edits.apply(_finish(draft, table, usage, inputs))
                size = _exact_size(unchanged, table, sharding, inputs)
                selection = budget.select_for_size(candidates, options, table, usage, size)
            draft, choice = budget.apply_selection(candidates, selection, main.name)
            placement = selection.placement
        if inputs.target:
            draft = types.convert_for_target(draft, inputs.target, options, inputs.importance)
        draft = _finish(draft, table, usage, inputs)
        if inputs.calibration:
            types.check_gptq_is_used(draft, inputs, main.name)

        # Lay the finished model out in files.
        if host and options.splits_for_machine:
            split = machine.plan_split(draft, table, usage, host, options, main)
            sharding, placement = replace(sharding, split=split), split.placement
            draft = draft.with_keys(plan_keys(placement))
        draft = edits.apply(draft)  # An edit stands, even if a later phase set or removed its key.
        undo = plan_undo(draft, table, options, inputs.manifest, main)
        for file in (file for task in (*table.tasks, *undo.tasks) for file in task.files):
            require_within(options.max_size, f"the {file.role} table file", file.size)
        shards = lay_out_shards(draft, sharding, inputs.table_donor)

    # Describe the result. Linking looks at the drives, so it is no part of the pure layout.
    tasks = [link_if_possible(task, inputs.job) for task in (*table.tasks, *undo.tasks, *shards)]
    if sharding.cold_folder and not any(file.folder for task in tasks for file in task.files):
        log.warning("everything fits this machine's memory, so nothing goes to --cold-dir")
    first, launch = min(task.files[0].path for task in shards), table.launch
    if placement:
        engine, embedded = find_installation(), not options.fit
        launch = tuple(launch_line(placement, str(first), is_paged(draft), engine, embedded))
    if undo.recipe:
        own_files += undo_files(source, inputs.manifest)
    return Plan(
        replace(_manifest(draft, table, options, inputs), recipe=undo.recipe),
        main=first,
        tasks=tuple(tasks),
        source=tuple(own_files),
        inputs=tuple(other_files),
        input_digests=inputs.recorded_digests(own_files),
        new_folder=new_folder,
        refusal=named.refusal,
        launch=launch,
        placement=sharding.split.placement if sharding.split else None,
        choice=choice and budget.with_size(choice, total_size(shards) + table.size, source),
        types={t.name: t.type.name for t in types.quantizable(draft)} if draft.changes else {},
        use=checked_use(draft),
        private=has_private_order(draft),
    )


def _finish(draft: Draft, table: PlannedTable, usage: Usage | None, inputs: SharedInputs) -> Draft:
    """Add what depends on the final types: GPTQ, and the keys that describe the output."""
    if inputs.calibration:
        draft = types.with_gptq(draft, inputs.calibration)
    draft = machine.with_expert_counts(types.with_changes_listed(draft), usage)
    return machine.without_stale_plan(draft, table).with_keys(table.keys)


def _exact_size(draft: Draft, table: PlannedTable, sharding: Sharding, inputs: SharedInputs) -> int:
    """Return the size of a finished draft's files, or a huge number if its types cannot stay."""
    if inputs.target:
        return sys.maxsize
    try:
        return total_size(lay_out_shards(draft, sharding, inputs.table_donor)) + table.size
    except UsageError:  # Some tensor is too large for a shard.
        return sys.maxsize


def _manifest(
    draft: Draft, table: PlannedTable, options: Options, inputs: SharedInputs
) -> Manifest:
    """Return the manifest, but for the digests and the measured errors that the writer adds."""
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
    )


def _sizes_and_types(draft: Draft, table: PlannedTable) -> dict[str, Any]:
    """Return the sizes of each group and the types of each changed tensor, before and after."""
    sizes = {group: {"before": 0, "after": 0} for group in sorted(map(group_of, draft.tensors))}
    for side, model in (("before", draft.source), ("after", draft)):
        for name, tensor in model.tensors.items():
            if group_of(name) in sizes:
                sizes[group_of(name)][side] += tensor.nbytes
    if "table" in sizes:
        sizes["table"]["before"] += companion_bytes(draft.source)
        sizes["table"]["after"] += table.size
    tensors = {name: {"from": old, "to": new} for name, old, new in draft.changes}
    return {"groups": sizes, "tensors": tensors}
