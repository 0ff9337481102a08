"""From options to a plan: the steps in order, to be written in one pass."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from ggufkit.container.model import SPLIT_KINDS, Model
from ggufkit.container.tensors import TABLE, group_of
from ggufkit.errors import ModelError, UsageError
from ggufkit.job import Job
from ggufkit.llamacpp.targets import checked_use
from ggufkit.rewrite.draft import Draft
from ggufkit.rewrite.materials import Materials
from ggufkit.rewrite.options import Options
from ggufkit.rewrite.output.plan import Plan
from ggufkit.rewrite.output.writer import check_output
from ggufkit.rewrite.request import Request, request_of, require_a_change
from ggufkit.rewrite.steps import (
    budget,
    edits,
    experts,
    feedback,
    fit,
    privacy,
    shards,
    table,
    target,
    types,
    undo,
)
from ggufkit.store.locate import ModelPath, find_model, output_path
from ggufkit.store.manifest import Manifest, manifest_of, manifest_path, undo_files
from ggufkit.table.format import PARTS
from ggufkit.table.paged import (
    RecordedDigest,
    files_of,
    is_paged,
    open_table_files,
    recorded_digests,
)
from ggufkit.table.profile import has_private_order

# A step that was not asked for returns the draft as it got it.
STEPS: tuple[Callable[[Draft, Request], Draft], ...] = (
    edits.apply,  # so that every other step goes by the edited keys
    privacy.declare_public,
    fit.require_suitable,
    types.convert,
    experts.find_counts,
    table.rewrite,  # its hot file gets the RAM that those types and counts leave
    budget.choose,  # with the bytes that the named types and the table leave
    target.convert,  # whatever the engine cannot load, new types too
    feedback.round_with,
    types.declare,
    experts.embed_counts,  # the fill order goes by the final sizes
    fit.place,
    table.carry,
    edits.insist,
    undo.keep_originals,  # by now the keys are final
    shards.cut,
    budget.enforce,
)


def plan_repack(
    model: ModelPath | Model | None,
    output: ModelPath | None,
    options: Options,
    job: Job = Job(),
    command: str = "repack",
) -> Plan:
    """Work out what to write. This reads any corpus. Only for a budget does it read tensors, to
    sample their errors, and with `calibrate` to measure the model."""
    model = find_model(model)
    main = output_path(output, model.path, command)
    require_a_change(options)
    return plan_output(Materials(model, options, main, job), main, options, command)


def plan_output(
    materials: Materials,
    main: Path,
    options: Options,
    command: str,
    new_folder: bool = False,
    root: Path | None = None,
) -> Plan:
    model, job, request = materials.source, materials.job, request_of(options, main, materials)
    earlier, donor = request.earlier, request.table.donor
    source = files_of(model) + ([manifest_path(model.path)] if earlier else [])
    undo_paths = list(undo_files(model, earlier))
    inputs = (
        options.inputs() + undo_paths + ([shard.path for shard in donor.shards] if donor else [])
    )
    check_output(main, source + inputs, job, new_folder, root)

    draft = _through_steps(Draft.copy_of(model), request)
    if draft.originals:
        source += undo_paths

    record = {
        "options": options.for_manifest(),
        "changed_keys": _changed_keys(draft),
        "changed_tensors": [change.tensor for change in draft.changes],
        "errors": _unmeasured_errors(draft),
        "reads": dict(draft.reads),
        "history": earlier.steps if earlier else [],
        "recipe": list(draft.originals),
    }
    return Plan(
        command,
        kind="paged" if is_paged(draft) else "standard",
        exact=draft.exact,
        main=min(f.path for task in draft.tasks for f in task.files if f.role == "shard"),
        tasks=draft.tasks,
        source=tuple(source),
        inputs=tuple(inputs),
        record=record,
        launch=draft.launch,
        placement=draft.placement.to_json() if draft.placement else None,
        new_folder=new_folder,
        seals=() if options.trust_source else _seals(model, earlier, donor, source),
        refusal=draft.refusal,
        choice=draft.choice,
        types=types.of_matrices(draft),
        use=checked_use(draft),
        root=root,
        private=has_private_order(draft),
    )


def _through_steps(draft: Draft, request: Request) -> Draft:
    try:
        for step in STEPS:
            draft = step(draft, request)
    except ModelError as error:
        if not draft.steered:
            raise
        cause = str(error).rpartition(". ")[0]  # its remedy is for a file that came that way
        flags = sorted({"--unset" if k in request.removals else "--set" for k in draft.steered})
        raise UsageError(
            f"with {' and '.join(flags)}, {cause}", f"Check {' and '.join(draft.steered)}"
        ) from None
    return draft


def _seals(
    model: Model, manifest: Manifest | None, donor: Model | None, source: list[Path]
) -> tuple[RecordedDigest, ...]:
    """Those of the files that the writer reads whole anyway."""
    seals, read = recorded_digests(model, manifest), set(source)
    if donor:
        seals += recorded_digests(donor, manifest_of(donor))
        read.add(donor.tensors[TABLE].path)
    return tuple(seal for seal in seals if seal.path in read)


def _changed_keys(draft: Draft) -> list[str]:
    old, new = draft.source.metadata, draft.metadata
    return [
        key for key in {**old, **new} if old.get(key) != new.get(key) and key not in SPLIT_KINDS
    ]


def _unmeasured_errors(draft: Draft) -> dict[str, Any]:
    """The manifest's `errors`, to which the writer adds what it measures."""
    if not draft.changes:
        return {}
    source = draft.source
    sizes = {group: {"before": 0, "after": 0} for group in sorted(map(group_of, draft.tensors))}
    for side, model in (("before", source), ("after", draft)):
        for name, tensor in model.tensors.items():
            if group_of(name) in sizes:
                sizes[group_of(name)][side] += tensor.nbytes
    if "table" in sizes:
        files = (file for task in draft.tasks for file in task.files)
        sizes["table"]["before"] += open_table_files(source).nbytes if is_paged(source) else 0
        sizes["table"]["after"] += sum(file.size for file in files if file.role in PARTS)
    tensors = {change.tensor: {"from": change.was, "to": change.now} for change in draft.changes}
    return {"groups": sizes, "tensors": tensors}
