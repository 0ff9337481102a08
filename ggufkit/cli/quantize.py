import contextlib
import itertools
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from ggufkit.cli import options, writing
from ggufkit.errors import ModelError, UsageError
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
    "-o", "--output", type=options.PATH, metavar="OUT",
    help="A file, or a folder for the usual names.  [default: <stem>-quantize.gguf, or for several "
    "types this folder]",
)  # fmt: skip
@options.types
@options.table_type
@click.option("--max-size", type=options.size, metavar="SIZE", help="Cut into shards, as 48G.")
@options.trust_source
@options.writing
def command(
    words: tuple[str, ...], output: Path | None, dry_run: bool, job: Job, **arguments: Any
) -> None:
    from ggufkit.quant.request import is_model_type
    from ggufkit.rewrite.ladder import plan_ladder
    from ggufkit.rewrite.options import Options

    if words[1:] and words[-1].isdecimal() and is_model_type(words[-2]):  # as llama-quantize has it
        words, job = words[:-1], replace(job, threads=int(words[-1]))
    if Path(words[-1]).suffix == ".gguf":
        raise click.UsageError("The last argument is the TYPE. The output goes after -o.")
    first = words[:-1][:1] if Path(words[0]).exists() else ()  # a folder may be named F16
    paths = tuple(map(Path, (*first, *itertools.takewhile(_names_a_file, words[len(first) : -1]))))
    types = words[len(paths) :]
    if output is None and _ends_with_an_output(paths):
        paths, output = paths[:-1], paths[-1]
    model = options.one_model(paths)
    if types[1:] or (output and output.is_dir()):
        plans = plan_ladder(model, types, output, Options(**arguments), job)
        writing.carry_out_ladder(plans, dry_run, job)
    else:
        writing.repack("quantize", model, output, dry_run, job, type=types[0], **arguments)


def _names_a_file(word: str) -> bool:
    """A misspelt type does not, so that it is refused as a type."""
    return not re.fullmatch(r"(?i)(i?q|mxfp|int|b?f)\d\w*", word)


def _ends_with_an_output(paths: tuple[Path, ...]) -> bool:
    """As in `IN OUT TYPE`. A shell glob over two models looks the same, so an OUT that exists must
    have been made from IN."""
    from ggufkit.store.locate import distinct_models, find_model
    from ggufkit.store.manifest import manifest_of

    if len(distinct_models(paths)) != 2 or len(distinct_models(paths[:-1])) != 1:
        return False
    if not paths[-1].is_file():
        return True
    with contextlib.suppress(ModelError):
        manifest, source = manifest_of(find_model(paths[-1])), find_model(paths[0]).path.name
        if manifest and manifest.command == "quantize" and manifest.source[0].name == source:
            return True
    raise UsageError(
        f"{paths[0]} and {paths[-1]} are different models. Name one, or to replace the second, "
        "give it after -o and add --force"
    )
