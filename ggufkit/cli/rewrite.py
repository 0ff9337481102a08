"""The commands that write models: repack, quantize, split, merge, restore and synth.

Each imports what it needs when it runs, so that --help stays quick.
"""

import contextlib
import itertools
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import click
from click.shell_completion import CompletionItem

import ggufkit
from ggufkit.cli import options
from ggufkit.cli.output import say, say_json
from ggufkit.errors import ModelError, UsageError
from ggufkit.job import Job

_BUDGETS = "--size, --bpw, --ram-gib or --vram-gib"
_TYPE_NAME = re.compile(r"([it]?q|mxfp|int|b?f|fp)\d\w*", re.IGNORECASE)  # valid or misspelt


@click.command("repack")
@options.models_anywhere
@click.option(
    "-o",
    "--output",
    type=click.Path(readable=False),
    metavar="OUT",
    help="The main file, or a shard set's stem. For several models, a folder.  "
    "[default: <stem>-repack.gguf]",
)
@options.transformations
@options.flag("--table-only", help="Write just the table, for llama.cpp's --ple.")
@options.trust_source
@options.converter
@options.writing
def repack_command(
    model: tuple[str, ...],
    output: str | None,
    dry_run: bool,
    as_json: bool,
    job: Job,
    **arguments: Any,
) -> None:
    """Apply any mix of transformations, in one pass.

    --set and --unset also take several MODELs, or their folder. Each keeps its name and subfolder
    under -o. A projector or an importance matrix beside them comes along unedited.

    \b
    Example:
      ggufkit repack --cluster-ngrams model.gguf --corpus calibration.txt --public-corpus
    """
    from ggufkit.cli import writing
    from ggufkit.rewrite.release import names_a_release

    wanted, paths = ggufkit.Options(**arguments), list(map(Path, model))
    if names_a_release(paths, output, wanted):
        plans = ggufkit.plan_release(model, output, wanted, job)
        writing.carry_out(writing.write_release, plans, dry_run, as_json, job)
    else:
        plan = ggufkit.plan_repack(options.one_source(model), output, wanted, job)
        _write(plan, dry_run, as_json, job)


def _write(plan: "ggufkit.Plan", dry_run: bool, as_json: bool, job: Job) -> None:
    from ggufkit.cli import writing

    writing.carry_out(writing.write_one, [plan], dry_run, as_json, job)


def _complete_quantize(
    context: click.Context, parameter: click.Parameter, typed: str
) -> list[str] | list[CompletionItem]:
    """Complete a type once the model is named, and otherwise a file."""
    types = options.complete_types(context, parameter, typed) if context.params["args"] else []
    return types or [CompletionItem(typed, type="file")]


@click.command("quantize")
@click.argument("args", nargs=-1, metavar="[MODEL] TYPE", shell_complete=_complete_quantize)
@click.option(
    "-o",
    "--output",
    type=click.Path(readable=False),
    metavar="OUT",
    help="A file, or a folder for the usual names.  [default: <stem>-quantize.gguf, or for several "
    "types this folder]",
)
@click.option(
    "--size",
    multiple=True,
    metavar="SIZE",
    help="The most that all its files may take, as 20GiB, or `least`. Repeatable.",
)
@click.option(
    "--bpw",
    type=options.Amount(0, 64),
    multiple=True,
    metavar="X",
    help="The same, in bits per weight. Repeatable.",
)
@options.gib_option(
    "--ram-gib",
    multiple=True,
    help="The largest that runs in this much RAM, with its experts resident. Repeatable.",
)
@options.machine_details
@options.calibrate
@options.public_corpus
@options.field
@options.encoding
@options.tokenizer
@options.profile
@options.types
@options.table_type
@options.target
@options.file_option(
    "--write-types",
    help="Save the types for llama-quantize's --tensor-type-file, in a dry run too.",
)
@click.option("--max-size", type=options.size, metavar="SIZE", help="Cut into shards, as 48G.")
@options.trust_source
@options.converter
@options.writing
def quantize_command(
    args: tuple[str, ...],
    output: str | None,
    write_types: Path | None,
    dry_run: bool,
    as_json: bool,
    job: Job,
    **arguments: Any,
) -> None:
    """Requantize a model: to a size or a type, or to a ladder of several in one pass.

    With --size, --bpw, --ram-gib or --vram-gib in place of TYPE, each tensor gets the type that
    loses least within that budget. --vram-gib alone gives the best model that lies wholly on that
    GPU. --calibrate runs the model on some text, to choose better and to round by GPTQ.

    TYPE is any name of llama-quantize, such as Q8_0, Q4_K_M or IQ2_M, and gives each tensor the
    type that it would, the n-gram table too. With --pure, every matrix gets the base type. MXFP4,
    iq3 and int4 are ggufkit's own names for one plain type, and leave the table alone.

    Several TYPEs or budgets make a ladder, with the usual file names. llama-quantize's order of
    arguments, IN.gguf OUT.gguf TYPE [THREADS], works too.

    \b
    Example:
      ggufkit quantize hf://ORG/REPO --vram-gib 12 --calibrate auto
      ggufkit quantize model.gguf --size 20GiB --calibrate calibration.txt
      ggufkit quantize model.gguf Q8_0 Q5_K_M Q4_K_M -o release
    """
    from ggufkit.cli import writing
    from ggufkit.container.atomic import check_targets

    budgets = {name: given for name in ("size", "bpw", "ram_gib") if (given := arguments.pop(name))}
    if arguments["machine"]:
        budgets.setdefault("ram_gib", (ggufkit.Options(machine=arguments["machine"]).ram_gib,))
    fit_gpu = arguments["vram_gib"] is not None and "ram_gib" not in budgets
    needs_type = not (budgets or fit_gpu or arguments["types_from"])
    names, output, types, threads = _parse_arguments(args, output, needs_type)
    model, job = options.one_source(names), replace(job, threads=threads or job.threads)
    if fit_gpu and (types or budgets):
        raise UsageError(
            "--vram-gib alone chooses the types, and so does not go with a TYPE, --size or --bpw",
            "Give one of them",
        )
    several = len(types) + sum(map(len, budgets.values())) > 1
    if write_types:
        if several:
            raise UsageError("--write-types saves one model's types", "Give one TYPE or one budget")
        check_targets([write_types], (), force=True)
    into_folder = output and (output.endswith(("/", os.sep)) or Path(output).is_dir())
    if ladder := several or into_folder:
        wanted = ggufkit.Options(**arguments)
        plans = ggufkit.plan_ladder(model, types, output, wanted, job, **budgets, fit_gpu=fit_gpu)
    else:
        goals: dict[str, Any] = budgets | {"type": types}
        goal = {name: given[0] for name, given in goals.items() if given}
        wanted = ggufkit.Options(**arguments, **goal, fit=fit_gpu or "ram_gib" in goal)
        plans = [ggufkit.plan_repack(model, output, wanted, job, "quantize")]
    if write_types:
        ggufkit.write_types(plans[0], write_types, job)
        say(f"Wrote the types to {write_types}", err=as_json)
    write = writing.write_ladder if ladder else writing.write_one
    writing.carry_out(write, plans, dry_run, as_json, job)


class _QuantizeArguments(NamedTuple):
    model: tuple[str, ...]  # A glob may give every shard.
    output: str | None
    types: tuple[str, ...]
    threads: int  # 0 if not given


def _parse_arguments(
    args: tuple[str, ...], output: str | None, needs_type: bool
) -> _QuantizeArguments:
    """Parse the positional arguments of `quantize`: [MODEL...] [OUT.gguf] TYPE... [THREADS].

    Whatever cannot be a path is treated as a type, so that a misspelt type is reported as one.
    """
    if not needs_type and all(_looks_like_a_file(arg) or Path(arg).is_dir() for arg in args):
        if output is None and len(args) > 1 and not Path(args[-1]).exists():  # IN.gguf OUT.gguf
            return _QuantizeArguments(args[:-1], args[-1], (), 0)
        return _QuantizeArguments(args, output, (), 0)
    if not args:
        raise click.UsageError(f"Missing argument TYPE. Give one, or {_BUDGETS}.")
    threads = 0
    if len(args) > 1 and args[-1].isdecimal() and not _looks_like_a_file(args[-2]):
        args, threads = args[:-1], int(args[-1])
    if Path(args[-1]).suffix == ".gguf" or "://" in args[-1]:
        raise click.UsageError(
            f"The last argument is the TYPE, unless you give {_BUDGETS}. The output goes after -o."
        )
    count = 0  # how many of the arguments are paths
    if len(args) > 1 and (Path(args[0]).exists() or not _TYPE_NAME.fullmatch(args[0])):
        count = 1 + len(list(itertools.takewhile(_looks_like_a_file, args[1:-1])))
        if _TYPE_NAME.fullmatch(args[0]) and len(args) > count + 1:
            raise UsageError(
                f"{args[0]} is both a type and a path here",
                f"Write ./{args[0]} for the path, or name the model first",
            )
    names, types = args[:count], args[count:]
    if output is None and _last_path_is_output(tuple(map(Path, names)), types):
        names, output = names[:-1], names[-1]
    return _QuantizeArguments(names, output, types, threads)


def _looks_like_a_file(arg: str) -> bool:
    path = Path(arg)
    return path.suffix == ".gguf" or path.name != arg or path.is_file()


def _last_path_is_output(paths: tuple[Path, ...], types: tuple[str, ...]) -> bool:
    """Tell whether the paths are llama-quantize's `IN.gguf OUT.gguf`.

    A shell glob that matches two models looks the same, and the second must not be overwritten. So
    if OUT.gguf exists, its manifest must show that it was made from IN.gguf with the same type.
    """
    from ggufkit.store.locate import distinct_models, find_model
    from ggufkit.store.manifest import manifest_of

    if len(distinct_models(paths)) != 2 or len(distinct_models(paths[:-1])) != 1:
        return False
    if not paths[-1].is_file():
        return True
    with contextlib.suppress(ModelError):
        manifest, source = manifest_of(find_model(paths[-1])), find_model(paths[0]).path.name
        if manifest and (manifest.options.get("type"),) == types:
            if source in (entry.name for entry in manifest.source):
                return True
    raise UsageError(
        f"{paths[0]} and {paths[-1]} are different models",
        "Name one, or to replace the second, give it after -o and add --force",
    )


@click.command("split")
@options.source
@options.output
@options.machine
@options.path_option(
    "--cold-dir",
    metavar="DIR",
    help="Put cold files there. Symlinks beside the first shard lead to them.",
)
@click.option(
    "--max-size",
    type=options.size,
    metavar="SIZE",
    help="No file is larger, header included. 48G is decimal, 48GiB binary.",
)
@options.transformations
@options.trust_source
@options.converter
@options.writing
def split_command(
    model: str | Path | None,
    output: Path | None,
    dry_run: bool,
    as_json: bool,
    job: Job,
    **arguments: Any,
) -> None:
    """Cut a model into hot and cold shards for a machine, or by size.

    With --ram-gib the plan is embedded, and a launch line printed that follows it. It assumes no
    GPU and NVMe storage unless told otherwise.

    \b
    Example:
      ggufkit split model.gguf --ram-gib 32
    """
    wanted = ggufkit.Options(**arguments)
    if wanted.ram_gib is None and wanted.max_size is None:
        raise click.UsageError(
            "Give --ram-gib or --machine for hot and cold shards, or --max-size."
        )
    _write(ggufkit.plan_repack(model, output, wanted, job, "split"), dry_run, as_json, job)


@click.command("merge")
@options.source
@options.output
@options.trust_source
@options.converter
@options.writing
def merge_command(
    model: str | Path | None,
    output: Path | None,
    trust_source: bool,
    dry_run: bool,
    as_json: bool,
    job: Job,
) -> None:
    """Join a set of shards into one file.

    \b
    Example:
      ggufkit merge model-split-00001-of-00003.gguf -o whole.gguf
    """
    wanted = ggufkit.Options(merge=True, trust_source=trust_source)
    _write(ggufkit.plan_repack(model, output, wanted, job, "merge"), dry_run, as_json, job)


@click.command("restore")
@options.model
@options.path_option("-o", "--output", metavar="DIR", help="Where the files go.")
@options.flag("--check", help="Rebuild and check the digests, but keep nothing.")
@options.writing
def restore_command(
    model: Path | None, output: Path | None, check: bool, dry_run: bool, as_json: bool, job: Job
) -> None:
    """Undo one exact step, byte for byte.

    \b
    Example:
      ggufkit restore model-repack.gguf -o original
    """
    if check == bool(output):
        raise click.UsageError("Give either -o DIR or --check.")
    plan = ggufkit.plan_restore(model, output or ".", job)
    if not check:
        return _write(plan, dry_run, as_json, job)
    digests = {entry.name: entry.blake3 for entry in ggufkit.rehearse(plan, job).files}
    if as_json:
        return say_json({"version": 1, "restorable": digests})
    for name, digest in digests.items():
        say(f"{name} can be restored: {digest}")


def _parse_rows(text: str) -> int | None:
    return None if text == "real" else options.Count().convert(text, None, None)


@click.command("synth")
@options.file_option("-o", "--output", metavar="OUT.gguf", required=True)
@click.option(
    "--arch", "architecture", type=click.Choice(["qwen4exp", "deepseek41"]), default="qwen4exp"
)
@click.option(
    "--geometry",
    type=click.Choice(["qwen3.8-flash-next", "qwen4-35b"]),
    help="Which qwen4exp model. The first is the default; qwen4-35b's shapes are inferred.",
)
@click.option(
    "--rows-per-head",
    type=_parse_rows,
    default="200000",
    metavar="N|real",
    show_default=True,
    help="The real tables have 20 million (Qwen3.8, 26.8 GiB), 10 million (Qwen4-35B, 10.7 GiB) "
    "and 16 million (DeepSeek, 103 GiB).",
)
@click.option("--table-type", default="IQ4_NL", metavar="TYPE", show_default=True)
@options.file_option(
    "--vocab",
    "vocabulary",
    metavar="FILE.gguf",
    help="Take this file's tokenizer, not the small built-in one.",
)
@click.option("--seed", type=click.IntRange(0), default=0, metavar="N")
@options.dry_run
@options.force
@options.as_json
@options.job
def synth_command(output: Path, dry_run: bool, as_json: bool, job: Job, **arguments: Any) -> None:
    """Make a random model with a real table's geometry.

    \b
    Example:
      ggufkit synth -o synth.gguf --rows-per-head 20000
    """
    _write(ggufkit.plan_synth(output, **arguments), dry_run, as_json, job)
