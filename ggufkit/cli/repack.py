from typing import Any

import click

from ggufkit.cli import options, writing


@click.command("repack")
@options.model
@options.output
@options.transformations
@click.option("--table-only", is_flag=True, help="Write just the table, for llama.cpp's --ple.")
@options.trust_source
@options.writing
def command(**arguments: Any) -> None:
    """Apply any mix of transformations, in one pass.

    \b
    Example:
      ggufkit repack --cluster-ngrams model.gguf --corpus calibration.txt
    """
    writing.repack("repack", **arguments)
