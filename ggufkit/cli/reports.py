"""The commands `inspect` and `report`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import ggufkit
from ggufkit.cli import options, output, plan
from ggufkit.cli.output import say, say_json, say_table, say_written
from ggufkit.job import Job
from ggufkit.units import format_size

if TYPE_CHECKING:
    from ggufkit.llamacpp.kinds import IntendedUse


@click.command("inspect")
@options.models_anywhere
@options.flag("--keys", help="List every key.")
@options.flag("--tensors", help="List every tensor.")
@options.as_json
def inspect_command(model: tuple[str, ...], keys: bool, tensors: bool, as_json: bool) -> None:
    """Show what a model is, and where its bytes go.

    It reads only headers, so MODEL may also be hf://ORG/REPO/FILE, a URL or an unfinished download.

    \b
    Example:
      ggufkit inspect model.gguf
    """
    from ggufkit.llamacpp.kinds import intended_use
    from ggufkit.store.browse import browse_one

    found = browse_one(model)
    facts = ggufkit.inspect(found, keys=keys, tensors=tensors)
    if as_json:
        return say_json(facts, verbatim=("keys", "tensors"))
    use = intended_use(found)
    say(f"{facts['name'] or facts['model']}: {_headline(facts, use)}")
    output.say_download(facts["download"])
    if use.fork_types or use.rotated:
        say(f"It is {output.describe_file(use, facts['kind'] == 'paged')}.")
    elif use.kind != "model" and (use.takes_shards or len(found.shards) == 1):
        output.say_command(use, use.command(found.path))
    _section("Files", [(f["path"], format_size(f["size"])) for f in facts["files"]], "<>")
    _section("Bytes", [_group_row(*group) for group in facts["groups"].items()], "<>><")
    _section("Table", _table_rows(facts["table"]) if facts["table"] else [], "<<")
    _section("Embedded profiles", _profile_rows(facts), "<<")
    if facts["expert_profile"] and facts["expert_profile"]["hit_rates"]:
        plan.say_hit_rates(facts["expert_profile"]["hit_rates"])
    if facts["plan"]:
        plan.say_placement(facts["plan"])
    _section("History", list(map(_step_row, facts["history"])), "<<<")
    rows = [(key["name"], key["type"], key["value"]) for key in facts.get("keys", ())]
    _section("Keys", rows, "<<<")
    _section("Tensors", list(map(_tensor_row, facts.get("tensors", ()))), "<<<><")


def _headline(facts: dict[str, Any], use: "IntendedUse") -> str:
    architecture = facts["architecture"]
    counts = {name: facts[name] for name in ("layers", "experts")} | {"tokens": facts["vocabulary"]}
    if use.kind == "model":
        experts = f", {counts['experts']} experts" if counts["experts"] else ""
        is_unusual = use.fork_types or use.rotated
        layout = "" if is_unusual and facts["kind"] == "standard" else f"{facts['kind']} "
        return (
            f"a {layout}{architecture} model with {counts['layers']} layers{experts} and "
            f"{counts['tokens']:,} tokens"
        )
    if use.kind == "draft":  # Its block_count may be that of the main model.
        del counts["layers"]
    details = [] if architecture == "unknown" else [architecture]
    details += [f"{count:,} {name}" for name, count in counts.items() if count]
    return f"{use.noun} ({', '.join(details)})" if details else use.noun


def _section(title: str, rows: list[Any], align: str) -> None:
    if rows:
        say(title)
        say_table(rows, align)


def _group_row(name: str, group: dict[str, Any]) -> tuple[str, ...]:
    types = sorted(group["types"], key=group["types"].get, reverse=True)
    bits = 8 * group["size"] / max(group["weights"], 1)
    return name, format_size(group["size"]), f"{bits:.2f} bits", ", ".join(types)


def _table_rows(table: dict[str, Any]) -> list[tuple[str, str]]:
    rows = [
        ("rows", f"{table['rows']:,} of {table['width']} values"),
        ("per token", f"{table['rows_per_token']} rows, for n-grams up to {table['ngram_size']}"),
    ]
    if paging := table["paging"]:
        others = "dropped" if paging["dropped"] else "in source order"
        sums = "with checksums" if paging["version"] > 1 else "no checksums: see repack --upgrade"
        index = format_size(paging["index_size"])
        rows.append(("clustered", f"{paging['profiled_rows']:,} rows; the others are {others}"))
        rows.append(("hot", f"{paging['hot_rows']:,} rows, and a {index} index"))
        rows.append(("pages", f"{format_size(paging['page_size'])}, {sums}"))
    return rows


def _profile_rows(facts: dict[str, Any]) -> list[tuple[str, str]]:
    rows = []
    if ngrams := facts["ngram_profile"]:
        rows.append(("n-grams", f"the hottest {ngrams['ngrams']:,} in {ngrams['tokens']:,} tokens"))
    if experts := facts["expert_profile"]:
        shares = " / ".join(f"{each['share']:.0%}" for each in experts["skew"])
        served = " / ".join(f"{each['served']:.0%}" for each in experts["skew"])
        skew = f"in {experts['tokens']:,} tokens, the hottest {shares} served {served}"
        rows.append(("experts", skew))
    return rows


def _step_row(step: dict[str, Any]) -> tuple[object, ...]:
    origin = f"from {step['source']}" if step.get("source") else ""
    return step.get("command"), origin, step.get("options") or ""


def _tensor_row(tensor: dict[str, Any]) -> tuple[str, ...]:
    shape = " x ".join(map(str, tensor["shape"]))
    return tensor["name"], shape, tensor["type"], format_size(tensor["size"]), tensor["file"]


@click.command("report")
@click.argument("model", nargs=-1, type=options.PATH, metavar="[MODEL]")
@options.file_option("-o", "--output", metavar="FILE.html", required=True)
@options.machine
@options.layout
@options.expert_counts
@options.file_option("--original", metavar="MODEL", help="Measure quality against this model.")
@options.path_option("--text", help="Text to measure it on.  [default: a short built-in one]")
@options.file_option("--verified", help="Take quality from what `ggufkit verify --json` printed.")
@options.dry_run
@options.force
@options.as_json
def report_command(
    model: tuple[Path, ...], output: Path, force: bool, as_json: bool, **arguments: Any
) -> None:
    """Write one self-contained page: how to run a model, the remedies, and charts.

    Several models, or a folder of them, are a ladder, and the page shows quality against size.
    Quality is an estimate unless --original or --verified is given.

    It needs the `report` extra. The advice is for the machine that the options describe, or else
    the one that a single model was split for, or else this one.

    \b
    Example:
      ggufkit report model-repack.gguf -o report.html
    """
    ggufkit.report(model, output, job=Job(force=force), **arguments)
    if as_json:
        return say_written(output, arguments["dry_run"])
    say(f"{'Would write' if arguments['dry_run'] else 'Wrote'} {output}")
