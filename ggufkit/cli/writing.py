"""What every command that writes a model prints, before and after."""

import functools
import itertools
import logging
import re
import shlex
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ggufkit.cli import output as little_gain
from ggufkit.cli import output as uses
from ggufkit.cli.output import say, say_table
from ggufkit.cli.plan import say_placement
from ggufkit.container.tensors import TABLE
from ggufkit.errors import OutputError, UsageError
from ggufkit.job import Job
from ggufkit.units import as_argument, format_size

# How `quantize` presents what a budget came to.


_EVIDENCE = {
    "measured": "sensitivities that the runner measured",
    "imatrix": "the imatrix, and usual sensitivities by role",
    "prior": "usual sensitivities by role alone; --imatrix or --calibrate does better",
}


def say_choice(choices: Mapping[str, Mapping[str, Any]]) -> None:
    """Each is a `Plan.choice`, by the name of its file."""
    evidence = {each["evidence"] for each in choices.values()}
    best = next(words for key, words in _EVIDENCE.items() if key in evidence)
    say(f"Types were chosen by {best}.")
    rows = [
        (name, format_size(each["size"]), f"{each['bpw']:.2f}", _loss(each))
        for name, each in choices.items()
    ]
    measured = "measured" in evidence
    heading = f"{'estimated' if measured else 'guessed'} KL divergence"
    say_table([("", "size", "bits per weight", heading), *rows], "<>><")
    if not measured and any(each["kl_divergence"] for each in choices.values()):
        say("Nothing was measured, and the loss can be many times that guess.")
    for words in dict.fromkeys(_of_the_table(each) for each in choices.values() if each["table"]):
        say(words)


def _loss(choice: Mapping[str, Any]) -> str:
    from ggufkit.quant.budget import in_words

    if (loss := choice["kl_divergence"]) is None:
        return "-"
    grade = in_words(loss, measured=choice["evidence"] == "measured")
    return f"{loss:.2g}, {grade}" if grade else f"{loss:.2g}"


def _of_the_table(choice: Mapping[str, Any]) -> str:
    if in_ram := choice["table_in_ram"]:
        return f"The n-gram table counts with the {format_size(in_ram)} of it that stay in RAM."
    if in_ram is not None:
        return "The n-gram table takes none of that RAM, as it stays on storage."
    if kind := choice["table_type"]:
        return f"The n-gram table counts, and becomes {kind}. --table-type keep leaves it as it is."
    return "The n-gram table counts. The budget does not choose its type, or predict its loss."


def say_types(types: Mapping[str, str]) -> None:
    """A row for each role and type, with its blocks."""
    blocks: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for name, kind in types.items():
        number, role = re.findall(r"^(?:blk\.(\d+)\.)?(.*?)(?:\.weight)?$", name, re.DOTALL)[0]
        blocks[role][kind] += [int(number)] if number else []
    rows = [
        ("" if place else role, kind, _in_runs(sorted(numbers)))
        for role, own in blocks.items()
        for place, (kind, numbers) in enumerate(own.items())
    ]
    say_table([("tensor", "type", "blocks"), *rows], "<<<")


def _in_runs(numbers: Sequence[int]) -> str:
    runs = (
        [n for _, n in run]
        for _, run in itertools.groupby(enumerate(numbers), lambda p: p[1] - p[0])
    )
    return ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)


# The line that a writing command prints for checking what it wrote.


if TYPE_CHECKING:
    from ggufkit.rewrite.output.plan import Plan


def say_check(plans: Sequence["Plan"]) -> None:
    """The plans have one source, and have been written."""
    source, reason = plans[0].source[0], ""
    words = [as_argument(path) for path in (source, *(plan.main for plan in plans))]
    if lossy := [plan.main for plan in plans if not plan.exact]:
        from ggufkit.check.suggestion import suggest_options

        tokenizer = click.get_current_context().params.get("tokenizer")
        suggestion = suggest_options(source, lossy, tokenizer)
        words, reason = [*words, *suggestion.options], suggestion.reason
    say(f"Check {'it' if len(plans) == 1 else 'them'}:  ggufkit verify {shlex.join(words)}")
    if reason:
        say(f"  {reason}")


if TYPE_CHECKING:
    from ggufkit.rewrite.output.leftovers import Leftovers
    from ggufkit.rewrite.output.plan import Plan
    from ggufkit.store.manifest import Manifest
    from ggufkit.store.tasks import PlannedFile

log = logging.getLogger(__name__)


def repack(
    command: str, model: Path | None, output: Path | None, dry_run: bool, job: Job, **options: Any
) -> None:
    from ggufkit.rewrite.options import Options
    from ggufkit.rewrite.repack import plan_repack

    carry_out(plan_repack(model, output, Options(**options), job, command), dry_run, job)


def carry_out(plan: "Plan", dry_run: bool, job: Job) -> None:
    from ggufkit.rewrite.output import writer

    _say_plan(plan, _checked([plan], dry_run, job)[0], dry_run)
    if not dry_run:
        _say_result(plan, writer.write(plan, job))


def carry_out_ladder(plans: list["Plan"], dry_run: bool, job: Job) -> None:
    from ggufkit.rewrite.output import writer

    leftovers = _checked(plans, dry_run, job)
    files = [file for plan in plans for file in plan.files]
    total = format_size(sum(file.size for file in files))
    say(f"{'Would write' if dry_run else 'Writing'} {total} in all.")
    say_table([(file.home, format_size(file.size)) for file in files], "<>")
    if paged := [plan.main.name for plan in plans if plan.kind == "paged"]:
        say(f"Paged, and so to be run through `ggufkit exec`: {', '.join(paged)}")
    for plan in plans:
        if plan.use.too_new or plan.use.kind != "model":
            say(f"{plan.main.name} is {uses.described(plan.use, plan.kind == 'paged')}.")
    _say_if_private(plans)
    _say_choices(plans, dry_run)
    for each in leftovers:
        _say_leftovers(each, dry_run)
    if dry_run:
        return
    manifests = writer.write_ladder(plans, job)
    groups = list(dict.fromkeys(g for m in manifests for g in m.errors.get("groups", {})))
    say("Wrote them, with these measured RMS errors:")
    rows = [
        (plan.main.name, *(_error(m.errors.get("groups", {}).get(g)) for g in groups))
        for plan, m in zip(plans, manifests, strict=True)
    ]
    say_table([("", *groups), *rows], "<" + ">" * len(groups))
    say_check(plans)


def carry_out_release(plans: list["Plan"], dry_run: bool, job: Job) -> None:
    from ggufkit.rewrite.output import writer

    leftovers = _checked(plans, dry_run, job)
    files = [file for plan in plans for file in plan.files]
    new, linked = (sum(f.size for f in files if f.linked == each) for each in (False, True))
    say(
        f"{'Would write' if dry_run else 'Writing'} {format_size(new)}, and "
        f"{'link' if dry_run else 'linking'} {format_size(linked)} that does not change."
    )
    rows = [
        (file.home, format_size(file.size), ", ".join(_notes(plan, file)))
        for plan in plans
        for file in plan.files
    ]
    say_table(rows, "<><")
    _say_if_private(plans)
    for each in leftovers:
        _say_leftovers(each, dry_run)
    if dry_run:
        return
    writer.write_release(plans, job)
    say(f"Wrote them to {plans[0].root}")
    for plan in filter(_edits_keys, plans):
        say_check([plan])


def _edits_keys(plan: "Plan") -> bool:
    return bool(plan.record and plan.record["changed_keys"])


def _notes(plan: "Plan", file: "PlannedFile") -> Iterator[str]:
    if file.path == plan.main:
        yield plan.kind if plan.use.kind == "model" else plan.use.noun
        yield ("exact" if plan.exact else "lossy") if _edits_keys(plan) else "unedited"
    if file.linked:
        yield "linked"


def _checked(plans: list["Plan"], dry_run: bool, job: Job) -> list["Leftovers"]:
    """A dry run gives its sizes even where the real one would be refused."""
    from ggufkit.rewrite.output import writer

    leftovers = [writer.check(plan, job) for plan in plans]
    checks = [functools.partial(writer.check_worth, plan) for plan in plans]
    for check in (*checks, functools.partial(writer.check_space, *plans)):
        try:
            check()
        except (OutputError, UsageError) as error:
            if not dry_run:
                raise
            log.warning("%s", error)
    return leftovers


def _say_plan(plan: "Plan", leftovers: "Leftovers", dry_run: bool) -> None:
    from ggufkit.bridge.library import obstacle

    change = "" if not plan.source else f" The change is {'exact' if plan.exact else 'lossy'}."
    what = uses.described(plan.use, plan.kind == "paged")
    say(f"{'Would write' if dry_run else 'Writing'} {what}.{change}")
    _say_if_private([plan])
    if plan.kind == "paged" and (reason := obstacle()):
        log.warning("this host could not run it: %s", reason)
    if plan.needs_bridge_to_start_quickly and sys.platform == "linux" and obstacle():
        log.warning(
            "this host cannot stream, and llama.cpp alone reads the cold shards whole at every "
            "start. Here, a model in one file starts sooner, with `ggufkit pin --ram-gib`"
        )
    notes = {f: ", ".join(filter(None, (f.holds, "linked" * f.linked))) for f in plan.files}
    say_table([(file.home, format_size(file.size), note) for file, note in notes.items()], "<><")
    _say_choices([plan], dry_run)
    _say_leftovers(leftovers, dry_run)
    if plan.record and plan.record.get("reads"):
        _say_reads(plan.record["reads"], plan.record["options"])
    if plan.placement:
        say_placement(plan.placement)


def _say_if_private(plans: list["Plan"]) -> None:
    if names := [plan.main.name for plan in plans if plan.private]:
        say(
            f"Ordered by private text, and so for you alone: {', '.join(names)}. "
            "`ggufkit validate` will not pass that as a release."
        )
    if any(file.role == "undo" for plan in plans for file in plan.files):
        say("An undo file is only for `ggufkit restore`. Keep it, and do not publish it.")


def _say_choices(plans: list["Plan"], dry_run: bool) -> None:
    if choices := {plan.main.name: plan.choice for plan in plans if plan.choice}:
        say_choice(choices)
    if choices and dry_run and plans[0].calibrated:
        from ggufkit.calibrate import work_folder

        work_folder.clear(plans[0].named, (work_folder.MEASURING,))
        log.info("a dry run keeps no measurement. `ggufkit profile --calibrate` does")
    for plan in plans:
        if dry_run and plan.choice and plan.types:
            say(f"The types of {plan.main.name}:")
            say_types(plan.types)


def _say_leftovers(leftovers: "Leftovers", dry_run: bool) -> None:
    if leftovers.deleted:
        deed = "Would delete" if dry_run else "Then deleting"
        say(f"{deed} these old files, unless it writes them again:")
        say_table([(path,) for path in leftovers.deleted], "<")
    for path, reason in leftovers.kept.items():
        say(f"Keeping the old output's {path}: {reason}.")


def _say_reads(reads: dict[str, Any], options: dict[str, Any]) -> None:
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
    before = {way: reads[f"before{ending}"] for way, ending in ways.items()}
    rows = [(f"before, {way}", f"{figure:.2f}", "") for way, figure in before.items()]
    if len(set(before.values())) == 1:
        rows = [("before", *rows[0][1:])]
    for way, ending in ways.items():
        after = reads[f"after{ending}"]
        rows.append((f"after, {way}", f"{after:.2f}", gain(before[way], after)))
    say_table(rows, "<><")
    if "text" in options:  # with no rows resident, the gain is all the order's
        had_corpus = "corpus" in options and "cluster_ngrams" in options
        little_gain.advise(
            reads["text"], reads["stock"], reads["after_none_resident"], had_corpus=had_corpus
        )


def _say_result(plan: "Plan", manifest: "Manifest") -> None:
    from ggufkit.bridge.library import obstacle

    say(f"Wrote {', '.join(entry.name for entry in manifest.files)}")
    if manifest.errors:
        rows = [_group_row(*group) for group in manifest.errors["groups"].items()]
        say_table([("", "before", "after", "measured RMS error"), *rows], "<>>>")
        if "dropped" in manifest.errors["tensors"].get(TABLE, {}).get("to", ""):
            say("  The table's dropped rows are lost altogether, and are not in that figure.")
    main = shlex.quote(as_argument(plan.main))
    if plan.source:
        say_check([plan])
    usual = plan.use.command(plan.main)
    if plan.kind == "paged":
        usual = ["ggufkit", "exec", as_argument(plan.main), "--", "llama-server", *plan.use.mode]
    if plan.needs_merging:
        say(f"Join it before use:  ggufkit merge {main}")
    else:
        uses.say_command(plan.use, plan.launch or usual)
    if plan.placement and plan.placement["streamed"] and plan.kind == "standard" and obstacle():
        say(f"This host cannot stream. Here, run the line that this prints:  ggufkit pin {main}")


def _group_row(name: str, group: dict[str, Any]) -> tuple[str, ...]:
    return name, format_size(group["before"]), format_size(group["after"]), _error(group)


def _error(group: dict[str, Any] | None) -> str:
    return "" if not group or group["error"] is None else f"{group['error']:.2%}"
