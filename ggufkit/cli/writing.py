"""What every command that writes a model prints, before and after."""

import functools
import logging
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ggufkit.cli import little_gain, uses
from ggufkit.cli.check_line import say_check
from ggufkit.cli.choices import say_choice, say_types
from ggufkit.cli.output import say, say_table
from ggufkit.cli.placements import say_placement
from ggufkit.container.roles import TABLE
from ggufkit.errors import OutputError, UsageError
from ggufkit.job import Job
from ggufkit.units import as_argument, format_size

if TYPE_CHECKING:
    from ggufkit.rewrite.output.leftovers import Leftovers
    from ggufkit.rewrite.output.plan import Plan, PlannedFile
    from ggufkit.store.manifest import Manifest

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
    from ggufkit.bridge.build import obstacle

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
        from ggufkit.calibration import desk

        desk.clear(plans[0].named, (desk.MEASURING,))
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
    from ggufkit.bridge.build import obstacle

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
