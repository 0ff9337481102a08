from typing import Any

import click

from ggufkit.cli import options, writing


@click.command("split")
@options.model
@options.output
@options.machine
@click.option(
    "--cold-dir", type=options.PATH, metavar="DIR",
    help="Put cold files there. Symlinks beside the first shard lead to them.",
)  # fmt: skip
@click.option(
    "--max-size", type=options.size, metavar="SIZE",
    help="No file is larger, header included. 48G is decimal, 48GiB binary.",
)  # fmt: skip
@options.transformations
@options.trust_source
@options.writing
def command(**arguments: Any) -> None:
    """Cut a model into hot and cold shards for a machine, or by size.

    With --ram-gib the plan is embedded, and a launch line printed that follows it. It assumes no
    GPU and NVMe storage unless told otherwise.

    \b
    Example:
      ggufkit split model.gguf --ram-gib 32
    """
    if arguments["ram_gib"] is None and arguments["max_size"] is None:
        raise click.UsageError("Give --ram-gib for hot and cold shards, or --max-size.")
    writing.repack("split", **arguments)
