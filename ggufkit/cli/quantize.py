import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from ggufkit.cli import options, writing
from ggufkit.cli.output import say
from ggufkit.errors import UsageError
from ggufkit.job import Job

_HELP = """Requantize a model: to a size or a type, or to a ladder of several in one pass.

With --size, --bpw or --ram-gib in place of TYPE, each tensor gets the type that loses least within
that budget. --calibrate runs the model on your text, to choose better and to round with feedback.

TYPE is any name of llama-quantize, such as Q8_0, Q4_K_M or IQ2_M, and gives each tensor the type
that it would, the n-gram table too. With --pure, every matrix gets the base type. MXFP4, iq3 and
int4 are ggufkit's own names for one plain type, and leave the table alone.

Several TYPEs or budgets make a ladder, with the usual file names. llama-quantize's order of
arguments, IN.gguf OUT.gguf TYPE [THREADS], works too.

\b
Example:
  ggufkit quantize model.gguf --size 20GiB --calibrate calibration.txt
  ggufkit quantize model.gguf Q8_0 Q5_K_M Q4_K_M -o release
"""


@click.command("quantize", help=_HELP)
@click.argument("words", nargs=-1, metavar="[MODEL] TYPE")
@click.option(
    "-o", "--output", type=click.Path(readable=False), metavar="OUT",
    help="A file, or a folder for the usual names.  [default: <stem>-quantize.gguf, or for several "
    "types this folder]",
)  # fmt: skip
@click.option(
    "--size", multiple=True, metavar="SIZE",
    help="The most that all its files may take, as 20GiB, or `least`. Repeatable.",
)  # fmt: skip
@click.option(
    "--bpw", type=options.Amount(0, 64), multiple=True, metavar="X",
    help="The same, in bits per weight. Repeatable.",
)  # fmt: skip
@click.option(
    "--ram-gib", type=options.GIB_AMOUNT, multiple=True, metavar="N",
    help="The largest that runs in this much RAM, with its experts resident. Repeatable.",
)  # fmt: skip
@options.beside_ram
@options.calibrate
@options.public_corpus
@options.field
@options.encoding
@options.tokenizer
@options.profile
@options.types
@options.table_type
@options.target
@click.option(
    "--write-types", type=options.PATH, metavar="FILE",
    help="Save the types for llama-quantize's --tensor-type-file, in a dry run too.",
)  # fmt: skip
@click.option("--max-size", type=options.size, metavar="SIZE", help="Cut into shards, as 48G.")
@options.trust_source
@options.writing
def command(
    words: tuple[str, ...], output: str | None, write_types: Path | None, dry_run: bool, job: Job,
    **arguments: Any,
) -> None:  # fmt: skip
    from ggufkit.cli.words import read_words
    from ggufkit.container.atomic import check_targets
    from ggufkit.rewrite import type_file
    from ggufkit.rewrite.ladder import plan_ladder
    from ggufkit.rewrite.options import Options
    from ggufkit.rewrite.repack import plan_repack

    budgets = {name: given for name in ("size", "bpw", "ram_gib") if (given := arguments.pop(name))}
    paths, output, types, threads = read_words(words, output, needs_type=not budgets)
    model, job = options.one_model(paths), replace(job, threads=threads or job.threads)
    several = len(types) + sum(map(len, budgets.values())) > 1
    if write_types:
        if several:
            raise UsageError("--write-types saves one model's types. Give one TYPE or one budget")
        check_targets([write_types], (), force=True)
    if ladder := several or (output and (output.endswith(("/", os.sep)) or Path(output).is_dir())):
        plans = plan_ladder(model, types, output, Options(**arguments), job, **budgets)
    else:
        goal = {name: given[0] for name, given in (budgets or {"type": types}).items()}
        wanted = Options(**arguments, **goal, fit="ram_gib" in goal)
        plans = [plan_repack(model, output, wanted, job, "quantize")]
    if write_types:
        type_file.write_types(plans[0], write_types, job)
        say(f"Wrote the types to {write_types}")
    if ladder:
        writing.carry_out_ladder(plans, dry_run, job)
    else:
        writing.carry_out(plans[0], dry_run, job)
