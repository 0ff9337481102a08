"""From options to a plan: any mix of transformations, to be written in one pass."""

import dataclasses
from pathlib import Path
from typing import Any

from ggufkit.container.fused import parts_of
from ggufkit.container.keys import Keys
from ggufkit.container.model import SPLIT_KINDS, Model
from ggufkit.container.roles import EXPERTS_PREFIX, PLAN_KEY, group_of
from ggufkit.container.values import Kind, Value, text
from ggufkit.errors import OutputError, UsageError
from ggufkit.job import Job
from ggufkit.ngram.format import PARTS, PREFIX
from ggufkit.ngram.geometry import has_table
from ggufkit.ngram.paged import files_of, is_paged, open_table_files
from ggufkit.rewrite.draft import Draft
from ggufkit.rewrite.options import Options
from ggufkit.rewrite.output.plan import Plan, PlannedFile, table_paths
from ggufkit.rewrite.output.streams import GgufFile, OutTensor, linked
from ggufkit.rewrite.output.writer import check_output
from ggufkit.rewrite.steps import sharding
from ggufkit.rewrite.steps.edits import parse_edits
from ggufkit.rewrite.steps.hot_and_cold import in_writing_order, shards_for
from ggufkit.rewrite.undo import originals as recipe
from ggufkit.store.locate import ModelPath, find_model, output_path
from ggufkit.store.manifest import manifest_of, manifest_path
from ggufkit.store.presets import load_layout, load_target
from ggufkit.store.provenance import REQUANTIZED_KEY


def plan_repack(
    model: ModelPath | Model | None,
    output: ModelPath | None,
    options: Options,
    job: Job = Job(),
    command: str = "repack",
) -> Plan:
    """Work out what to write. This reads any corpus, but neither writes nor reads tensors."""
    model = find_model(model)
    _check_request(options)
    main = output_path(output, model.path, command)
    earlier = manifest_of(model)
    source = files_of(model) + ([manifest_path(model.path)] if earlier else [])
    inputs = options.inputs()
    if options.cold_dir and options.cold_dir.resolve() == main.parent.resolve():
        options = dataclasses.replace(options, cold_dir=None)
    check_output(main, source + inputs, job)

    tensors = {name: OutTensor.copy_of(tensor) for name, tensor in model.tensors.items()}
    edits = parse_edits(options.set, model.metadata)
    draft = Draft(model, main, options, job, {**model.metadata, **edits}, tensors)
    draft.layout = load_layout(options.layout) if options.layout else None
    _transform(draft)
    shards = _shard(draft)
    if draft.placement:
        from ggufkit.placement.placement import launch_line

        line = launch_line(draft.placement, str(shards[0].path), draft.paged, embedded=True)
        draft.launch = tuple(line)
    in_order = in_writing_order(model, shards) if draft.placement else shards
    record = {
        "options": options.for_manifest(),
        "changed_keys": _changed_keys(draft),
        "changed_tensors": list(draft.lossy),
        "errors": {"groups": _sizes(draft), "tensors": draft.lossy} if draft.lossy else {},
        "reads": draft.reads,
        "history": earlier.steps if earlier else [],
        "recipe": _recipes(model, shards[0], source)
        if draft.reversible and not draft.lossy
        else [],
    }
    return Plan(
        command,
        kind="paged" if draft.paged else "standard",
        exact=not draft.lossy,
        main=shards[0].path,
        tasks=(*draft.companions, *(shard.or_link(model.shards, job) for shard in in_order)),
        source=tuple(source),
        inputs=tuple(inputs),
        record=record,
        launch=draft.launch,
        placement=draft.placement.to_json() if draft.placement else None,
    )


def _check_request(options: Options) -> None:
    if options == Options():
        raise UsageError(
            "nothing to change was named. Try --cluster-ngrams, --table-type, --type or --set; "
            "`ggufkit plan` says which would help"
        )
    for_machine = (options.vram_gib, options.reserve_gib, options.ctx, options.cold_dir)
    if options.ram_gib is None and any(each is not None for each in for_machine):
        raise UsageError("--vram-gib, --reserve-gib, --ctx and --cold-dir need --ram-gib. Add it")
    if options.cold_dir and not options.cold_dir.is_dir():
        raise OutputError(f"the folder {options.cold_dir} does not exist. Create it first")
    whole = (options.type, options.tensor_type, options.max_size, options.ram_gib)
    if options.table_only and any(whole):
        raise UsageError("--table-only writes nothing but the table. Use --table-type for its type")


def _transform(draft: Draft) -> None:
    # The steps are imported when needed: they bring NumPy and numba, which copying can do without.
    options, model, imatrix, fitter = draft.options, draft.model, None, None
    if options.imatrix:
        from ggufkit.quant.imatrix import read_imatrix

        imatrix = read_imatrix(options.imatrix, model)
    if options.type or options.tensor_type:
        from ggufkit.rewrite.steps.types import plan_types

        plan_types(draft, imatrix)
    counted = options.profile or imatrix or f"{EXPERTS_PREFIX}.counts" in model.metadata
    if counted:
        from ggufkit.rewrite.steps.experts import embed_usage, take_usage

        take_usage(draft, imatrix)
    if options.ram_gib is not None:
        from ggufkit.rewrite.steps.fit import Fitter

        fitter = Fitter(draft)
    if (
        options.touch_table
        or (options.profile and has_table(model))
        or (fitter and is_paged(model))
    ):
        from ggufkit.rewrite.table.step import TableStep

        TableStep(draft).apply(fitter.hot_budget if fitter else None)
    if options.target:
        from ggufkit.rewrite.steps.target import plan_target

        plan_target(draft, load_target(options.target), imatrix)
    if draft.lossy:
        _list_changes(draft)
    if counted:
        embed_usage(draft)
    if draft.lossy or draft.companions or is_paged(model) != draft.paged:
        draft.metadata.pop(PLAN_KEY, None)  # it was made for other sizes
    if fitter:
        draft.placement = fitter.finish()
    if draft.paged and not draft.companions:
        _carry_table_files(draft)


def _list_changes(draft: Draft) -> None:
    """So that `verify` and `validate` can tell these from a mixed-up shard, with no manifest."""
    model = draft.model
    entries = Keys(model.path, draft.metadata).texts(REQUANTIZED_KEY, [])
    for name, change in draft.lossy.items():
        parts = parts_of(model, model.tensors[name]) if name in model.tensors else []
        entries += [f"{each}={change['to']}" for each in [part.name for part in parts] or [name]]
    draft.metadata[REQUANTIZED_KEY] = Value.array(Kind.STRING, entries)


def _carry_table_files(draft: Draft) -> None:
    """An untouched paged table comes along under the output's name."""
    files = open_table_files(draft.model)
    paths = table_paths(draft.main, files.id)
    for part, old in zip(PARTS, files.paths, strict=True):
        folder = draft.options.cold_dir if part == "cold" else None
        planned = PlannedFile(paths[part], 0, part, folder=folder)
        draft.companions.append(linked(old, planned, draft.job))
        draft.metadata[f"{PREFIX}.{part}_file"] = text(paths[part].name)


def _shard(draft: Draft) -> list[GgufFile]:
    options, tensors = draft.options, list(draft.tensors.values())
    if options.max_size is not None:
        for file in (file for task in draft.companions for file in task.files):
            if file.size > options.max_size:
                raise sharding.too_big(f"the {file.role} table file", file.size, options.max_size)
    if draft.placement:
        return shards_for(draft, draft.placement.is_cold("table"))
    if options.max_size is not None:
        groups = sharding.by_size(draft.metadata, tensors, options.max_size)
    elif options.merge or options.table_only:
        groups = [tensors]
    else:
        return sharding.as_in_source(draft.model, draft.main, draft.metadata, tensors)
    return sharding.numbered(draft.main, draft.metadata, groups, draft.model.shards[0].version)


def _changed_keys(draft: Draft) -> list[str]:
    old, new = draft.model.metadata, draft.metadata
    return [
        key for key in {**old, **new} if old.get(key) != new.get(key) and key not in SPLIT_KINDS
    ]


def _sizes(draft: Draft) -> dict[str, dict[str, int]]:
    """Bytes before and after, by group. Table files count as the table."""
    model = draft.model
    sizes = {
        group_of(name): {"before": 0, "after": 0} for name in sorted(draft.tensors, key=group_of)
    }
    for side, tensors in (("before", model.tensors), ("after", draft.tensors)):
        for name, tensor in tensors.items():
            if group_of(name) in sizes:
                sizes[group_of(name)][side] += tensor.nbytes
    if "table" in sizes:
        sizes["table"]["before"] += open_table_files(model).nbytes if is_paged(model) else 0
        sizes["table"]["after"] += sum(f.size for task in draft.companions for f in task.files)
    return sizes


def _recipes(model: Model, first: GgufFile, source: list[Path]) -> list[dict[str, Any]]:
    headers = [*model.shards, *(open_table_files(model).headers if is_paged(model) else ())]
    recipes = [recipe.recipe_for(header, first.metadata) for header in headers]
    return recipes + [recipe.literal_recipe(path) for path in source[len(headers) :]]
