from typing import Any

import click

from ggufkit.cli import options, writing


@click.command("split")
@options.model
@options.output
@click.option(
    "--max-size", type=options.size, metavar="SIZE", required=True,
    help="No file is larger, header included. 48G is decimal, 48GiB binary.",
)  # fmt: skip
@options.transformations
@options.writing
def command(**arguments: Any) -> None:
    """Cut a model into shards.

    \b
    Example:
      ggufkit split model.gguf --max-size 12M
    """
    writing.repack("split", **arguments)
