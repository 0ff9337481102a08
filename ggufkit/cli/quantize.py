import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from ggufkit.cli import options, writing
from ggufkit.job import Job

_HELP = """Requantize a model, to one type or to a ladder of several in one pass.

TYPE is any mix of llama-quantize, such as Q4_K_M, IQ2_M or MXFP4_MOE, and gives each tensor the
type that it would. These names mean one plain type unless you add --mix llama.cpp: IQ3_XXS, IQ3_S,
IQ4_XS, IQ4_NL, Q4_0, Q4_K, Q5_0, Q6_K, Q8_0, F16, BF16 and F32. So do MXFP4, iq3 and int4. A plain
type leaves the n-gram table alone.

Several TYPEs make a ladder, with the usual file names. llama-quantize's order of arguments,
IN.gguf OUT.gguf TYPE [THREADS], works too.

\b
Example:
  ggufkit quantize model.gguf Q8_0 Q5_K_M Q4_K_M -o release
"""


@click.command("quantize", help=_HELP)
@click.argument("words", nargs=-1, required=True, metavar="[MODEL] TYPE")
@click.option(
    "-o", "--output", type=click.Path(readable=False), metavar="OUT",
    help="A file, or a folder for the usual names.  [default: <stem>-quantize.gguf, or for several "
    "types this folder]",
)  # fmt: skip
@options.types
@options.table_type
@click.option("--max-size", type=options.size, metavar="SIZE", help="Cut into shards, as 48G.")
@options.trust_source
@options.writing
def command(
    words: tuple[str, ...], output: str | None, dry_run: bool, job: Job, **arguments: Any
) -> None:
    from ggufkit.cli.words import read_words
    from ggufkit.rewrite.ladder import plan_ladder
    from ggufkit.rewrite.options import Options

    paths, output, types, threads = read_words(words, output)
    model, job = options.one_model(paths), replace(job, threads=threads or job.threads)
    to_folder = output and (output.endswith(("/", os.sep)) or Path(output).is_dir())
    if types[1:] or to_folder:
        plans = plan_ladder(model, types, output, Options(**arguments), job)
        writing.carry_out_ladder(plans, dry_run, job)
    else:
        file = None if output is None else Path(output)
        writing.repack("quantize", model, file, dry_run, job, type=types[0], **arguments)
