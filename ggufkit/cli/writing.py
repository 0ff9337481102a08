"""Writing plans from the command line: print the files to be written, write them, and report."""

import contextlib
import itertools
import logging
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import ggufkit
from ggufkit.bridge import library
from ggufkit.cli import next_steps
from ggufkit.cli.output import describe_file, say, say_json, say_table, warn_of_little_gain
from ggufkit.cli.plan import say_placement
from ggufkit.container.model import open_model
from ggufkit.job import Job
from ggufkit.paths import with_relative_paths
from ggufkit.quant.budget import grade_of
from ggufkit.rewrite.budget import better_evidence
from ggufkit.rewrite.plan import BudgetChoice, Leftovers, Plan, check_plans
from ggufkit.store.manifest import Manifest
from ggufkit.units import format_size

_EVIDENCE = {
    "measured": "measured sensitivities",
    "imatrix": "the imatrix, and usual sensitivities by role",
    "prior": "usual sensitivities by role alone; {} does better",
}
log = logging.getLogger(__name__)


def carry_out(
    write: Callable[[list[Plan], bool, Job], list[Manifest]],
    plans: list[Plan],
    dry_run: bool,
    as_json: bool,
    job: Job,
) -> None:
    """Call one of the three functions below. For --json, what it prints goes to stderr."""
    with contextlib.redirect_stdout(sys.stderr if as_json else sys.stdout):
        manifests = write(plans, dry_run, job)
    if as_json:
        written = itertools.zip_longest(plans, manifests)
        outputs = list(itertools.starmap(_to_json, written))
        say_json(with_relative_paths({"version": 1, "dry_run": dry_run, "outputs": outputs}))


def _to_json(plan: Plan, manifest: Manifest | None) -> dict[str, Any]:
    """Describe an output. `manifest` is None in a dry run."""
    digests = [entry.blake3 for entry in manifest.files] if manifest else []
    return {
        "model": str(plan.main),
        "kind": plan.kind,
        "file_kind": plan.use.kind,
        "exact": plan.exact,
        "private": plan.private,
        "files": [
            {"path": str(file.home), "size": file.size, "role": file.role, "blake3": digest}
            for file, digest in itertools.zip_longest(plan.files, digests)
        ],
        "projector": plan.projector and str(plan.projector),
        "types": dict(plan.types),
        "choice": plan.choice,
        "errors": manifest and manifest.errors.get("groups"),
        "refusal": plan.refusal or None,
        "commands": manifest and next_steps.commands_for(plan),
    }


def write_one(plans: list[Plan], dry_run: bool, job: Job) -> list[Manifest]:
    (plan,) = plans
    leftovers = check_plans([plan], job, dry_run)
    change = f" The change is {'exact' if plan.exact else 'lossy'}." if plan.source else ""
    say(f"{_verb(dry_run)} {describe_file(plan.use, plan.kind == 'paged')}.{change}")
    _warn_without_bridge(plan)
    rows = [(f.home, format_size(f.size), _notes(f.holds, f.linked)) for f in plan.files]
    _say_privacy([plan])
    say_table(rows, "<><")
    _say_projector(plan, dry_run)
    _say_budgets([plan], dry_run)
    _say_leftovers(leftovers, dry_run)
    if plan.manifest.reads:
        _say_reads(plan.manifest.reads, plan.manifest.options)
    if plan.placement:
        say_placement(plan.placement.to_json())
    if dry_run:
        return []
    manifest = ggufkit.write(plan, job)
    say(f"Wrote {', '.join(entry.name for entry in manifest.files)}")
    if manifest.errors:
        groups = [
            (name, format_size(group["before"]), format_size(group["after"]), _error_of(group))
            for name, group in manifest.errors["groups"].items()
        ]
        say_table([("", "before", "after", "measured RMS error"), *groups], "<>>>")
        if any("dropped" in tensor["to"] for tensor in manifest.errors["tensors"].values()):
            say("  The table's dropped rows are lost altogether, and are not in that figure.")
    next_steps.say_notes_for_apps(plans)
    next_steps.say_check(plans)
    next_steps.say_run(plans)
    return [manifest]


def write_ladder(plans: list[Plan], dry_run: bool, job: Job) -> list[Manifest]:
    leftovers = check_plans(plans, job, dry_run)
    files = [file for plan in plans for file in plan.files]
    say(f"{_verb(dry_run)} {format_size(sum(file.size for file in files))} in all.")
    say_table([(file.home, format_size(file.size)) for file in files], "<>")
    _say_projector(plans[0], dry_run)
    if paged := [plan.main.name for plan in plans if plan.kind == "paged"]:
        say(f"Paged, and so to be run through `ggufkit exec`: {', '.join(paged)}")
    for plan in plans:
        if plan.use.too_new or plan.use.kind != "model":
            say(f"{plan.main.name} is {describe_file(plan.use, plan.kind == 'paged')}.")
    _say_privacy(plans)
    _say_budgets(plans, dry_run)
    _say_leftovers(leftovers, dry_run)
    if dry_run:
        return []
    manifests = ggufkit.write_ladder(plans, job)
    errors = [manifest.errors.get("groups", {}) for manifest in manifests]
    groups = list(dict.fromkeys(group for each in errors for group in each))
    say("Wrote them, with these measured RMS errors:")
    rows = [
        (plan.main.name, *(_error_of(each.get(group)) for group in groups))
        for plan, each in zip(plans, errors, strict=True)
    ]
    say_table([("", *groups), *rows], "<" + ">" * len(groups))
    next_steps.say_notes_for_apps(plans)
    next_steps.say_check(plans)
    next_steps.say_run(plans)
    return manifests


def write_release(plans: list[Plan], dry_run: bool, job: Job) -> list[Manifest]:
    leftovers = check_plans(plans, job, dry_run)
    files = [file for plan in plans for file in plan.files]
    new, linked = (sum(f.size for f in files if f.linked == each) for each in (False, True))
    say(
        f"{_verb(dry_run)} {format_size(new)}, and {'link' if dry_run else 'linking'} "
        f"{format_size(linked)} that does not change."
    )
    rows = []
    for plan in plans:
        noun = plan.kind if plan.use.kind == "model" else plan.use.noun
        change = "exact" if plan.exact else "lossy"
        summary = f"{noun}, {change if plan.manifest.changed_keys else 'unedited'}"
        for file in plan.files:
            notes = _notes(summary if file.path == plan.main else "", file.linked)
            rows.append((file.home, format_size(file.size), notes))
    say_table(rows, "<><")
    _say_projector(plans[0], dry_run)
    _say_privacy(plans)
    _say_leftovers(leftovers, dry_run)
    if dry_run:
        return []
    manifests = ggufkit.write_release(plans, job)
    say(f"Wrote them to {plans[0].release_folder}")
    next_steps.say_notes_for_apps(plans)
    for plan in plans:
        if plan.manifest.changed_keys:
            next_steps.say_check([plan])
    next_steps.say_run([plan for plan in plans if plan.use.served])
    return manifests


def _say_projector(plan: Plan, dry_run: bool) -> None:
    if copy := plan.projector_plan:
        size = format_size(copy.files[0].size)
        say(f"{_verb(dry_run)} its projector beside it: {copy.main} ({size}).")


def _verb(dry_run: bool) -> str:
    return "Would write" if dry_run else "Writing"


def _notes(contents: str, linked: bool) -> str:
    return ", ".join(filter(None, (contents, "linked" if linked else "")))


def _error_of(group: Mapping[str, Any] | None) -> str:
    return "" if not group or group["error"] is None else f"{group['error']:.2%}"


def _warn_without_bridge(plan: Plan) -> None:
    if plan.kind == "paged" and (reason := library.obstacle()):
        log.warning("this host could not run it: %s", reason)
    # On Linux, llama.cpp pre-faults every shard except the one that holds a lazily read table.
    has_table = plan.placement and "table" in plan.placement.bytes
    if has_table and sys.platform == "linux" and next_steps.host_cannot_stream(plan):
        log.warning(
            "this host cannot stream, and llama.cpp alone reads the cold shards whole at every "
            "start. Here, a model in one file starts sooner, with `ggufkit pin --ram-gib`"
        )


def _say_privacy(plans: Sequence[Plan]) -> None:
    if names := [plan.main.name for plan in plans if plan.private]:
        say(
            f"Ordered by private text, and so for you alone: {', '.join(names)}. "
            "`ggufkit validate` will not pass that as a release."
        )
    if any(file.role == "undo" for plan in plans for file in plan.files):
        say("An undo file is only for `ggufkit restore`. Keep it, and do not publish it.")


def _say_leftovers(all_leftovers: Sequence[Leftovers], dry_run: bool) -> None:
    for leftovers in all_leftovers:
        if leftovers.deleted:
            verb = "Would delete" if dry_run else "Then deleting"
            say(f"{verb} these old files, unless it writes them again:")
            say_table([(path,) for path in leftovers.deleted], "<")
        for path, reason in leftovers.kept.items():
            say(f"Keeping the old output's {path}: {reason}.")


def _say_budgets(plans: Sequence[Plan], dry_run: bool) -> None:
    """Print the size and predicted loss of each plan with a budget, and in a dry run its types."""
    if not (choices := {plan.main.name: plan.choice for plan in plans if plan.choice}):
        return
    best = next(key for key in _EVIDENCE if any(c["evidence"] == key for c in choices.values()))
    if any(plan.types for plan in plans if plan.choice):
        better = better_evidence(open_model(plans[0].source[0])) if best == "prior" else ""
        say(f"Types were chosen by {_EVIDENCE[best].format(better)}.")
    heading = f"{'estimated' if best == 'measured' else 'guessed'} KL divergence"
    rows = [(n, format_size(c["size"]), f"{c['bpw']:.2f}", _loss_of(c)) for n, c in choices.items()]
    say_table([("", "size", "bits per weight", heading), *rows], "<>><")
    if best != "measured" and any(choice["kl_divergence"] for choice in choices.values()):
        say("Nothing was measured, and the loss can be many times that guess.")
    table_lines = (_table_line(choice) for choice in choices.values() if choice["table"])
    for line in dict.fromkeys(table_lines):
        say(line)
    for plan in plans:
        if dry_run and plan.choice and plan.types:
            say(f"The types of {plan.main.name}:")
            _say_types(plan.types)


def _loss_of(choice: BudgetChoice) -> str:
    if (loss := choice["kl_divergence"]) is None:
        return "-"
    grade = grade_of(loss, measured=choice["evidence"] == "measured")
    return f"{loss:.2g}, {grade}" if grade else f"{loss:.2g}"


def _table_line(choice: BudgetChoice) -> str:
    if in_ram := choice["table_in_ram"]:
        return f"The n-gram table counts with the {format_size(in_ram)} of it that stay in RAM."
    if choice["table"] == "apart":
        return "The n-gram table takes none of that memory, as it stays on storage."
    if kind := choice["table_type"]:
        return f"The n-gram table counts, and becomes {kind}. --table-type keep leaves it as it is."
    return "The n-gram table counts. The budget does not choose its type, or predict its loss."


def _say_types(types: Mapping[str, str]) -> None:
    """Print which blocks have which type, for each tensor role such as attn_q."""
    blocks: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for name, kind in types.items():
        number, role = re.findall(r"^(?:blk\.(\d+)\.)?(.*?)(?:\.weight)?$", name, re.DOTALL)[0]
        blocks[role][kind] += [int(number)] if number else []
    rows = [
        (role if i == 0 else "", kind, _as_ranges(sorted(numbers)))
        for role, by_type in blocks.items()
        for i, (kind, numbers) in enumerate(by_type.items())
    ]
    say_table([("tensor", "type", "blocks"), *rows], "<<<")


def _as_ranges(numbers: Sequence[int]) -> str:
    """Format ascending numbers as ranges, such as "0-2, 5"."""
    groups = itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    runs = ([number for _, number in group] for _, group in groups)
    return ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)


def _say_reads(reads: Mapping[str, Any], options: Mapping[str, Any]) -> None:
    """Print the table's reads per token before and after clustering, from a manifest's `reads`."""

    def gain(before: float, after: float) -> str:
        if not after or not before:
            return "all were in RAM" if after else "all in RAM"
        ratio = f"{max(before, after) / min(before, after):.1f}x"
        return "as many" if ratio == "1.0x" else f"{ratio} {'fewer' if after < before else 'more'}"

    say(
        f"Table reads per token from a cold cache, estimated on {reads['text']} "
        f"({reads['tokens']:,} tokens in windows of {reads['window']:,}):"
    )
    ways = {"no rows resident": "_none_resident", "with the hot file": ""}
    rows = [(f"before, {way}", f"{reads[f'before{end}']:.2f}", "") for way, end in ways.items()]
    if reads["before"] == reads["before_none_resident"]:
        rows = [("before", *rows[0][1:])]
    for way, end in ways.items():
        before, after = reads[f"before{end}"], reads[f"after{end}"]
        rows.append((f"after, {way}", f"{after:.2f}", gain(before, after)))
    say_table(rows, "<><")
    if "text" in options:  # Compare with no rows resident, which isolates the effect of the order.
        had_corpus = "corpus" in options and "cluster_ngrams" in options
        warn_of_little_gain(
            reads["text"], reads["stock"], reads["after_none_resident"], had_corpus=had_corpus
        )
