from typing import Any

import click

from ggufkit.cli import options, writing


@click.command("merge")
@options.model
@options.output
@options.trust_source
@options.writing
def command(**arguments: Any) -> None:
    """Join a set of shards into one file.

    \b
    Example:
      ggufkit merge model-split-00001-of-00003.gguf -o whole.gguf
    """
    writing.repack("merge", merge=True, **arguments)
