"""The click options that several commands share, and checks that no option is silently ignored."""

import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from ggufkit import system
from ggufkit.errors import UsageError
from ggufkit.job import LINKS, Job
from ggufkit.units import parse_size

Command = Callable[..., Any]
Decorator = Callable[[Command], Command]
PATH = click.Path(path_type=Path, readable=False)


class Amount(click.FloatRange):
    """A float range that also rejects NaN, which click's would accept."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if math.isnan(number := super().convert(value, param, ctx)):
            self.fail(f"{value} is not a number.", param, ctx)
        return number


GIB_AMOUNT, RATE = Amount(0, 1 << 20), Amount(0.001, 1e6)


def cards(text: str) -> tuple[float, ...]:
    """Parse --vram-gib: the GiB of each GPU, separated by commas."""
    return tuple(GIB_AMOUNT.convert(each, None, None) for each in text.split(","))


def size(text: str) -> int:
    try:
        return parse_size(text)
    except UsageError as error:
        raise click.BadParameter(str(error)) from None


def together(*decorators: Decorator) -> Decorator:
    """Join several option decorators into one, keeping their order in --help."""
    return lambda command: functools.reduce(lambda f, d: d(f), reversed(decorators), command)


def one_model(paths: tuple[Path, ...]) -> Path | None:
    """Return the one model that the paths name, or None. A glob over its shards counts as one."""
    from ggufkit.store.locate import distinct_models

    models = distinct_models(paths)
    if len(models) > 1:
        raise UsageError(f"{models[0]} and {models[1]} are different models", "Name one")
    return models[0] if models else None


model = click.argument(
    "model", nargs=-1, type=PATH, metavar="[MODEL]", callback=lambda _, __, paths: one_model(paths)
)
# These stay strings, since `Path` would drop a slash from an address such as hf://org/repo.
models_anywhere = click.argument(
    "model", nargs=-1, type=click.Path(readable=False), metavar="[MODEL]"
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
force = click.option("--force", is_flag=True, help="Replace an existing output.")
dry_run = click.option("--dry-run", is_flag=True, help="Print the plan, and write nothing.")
output = click.option(
    "-o", "--output", type=PATH, metavar="OUT.gguf",
    help="The main file, or a shard set's stem.  [default: <stem>-<command>.gguf]",
)  # fmt: skip
field = click.option(
    "--field", metavar="NAME", help="The field of JSON or Parquet records, as request.messages."
)
encoding = click.option(
    "--encoding", metavar="NAME", help="For files that are not UTF-8, such as gbk or cp1251."
)
tokenizer = click.option(
    "--tokenizer", type=PATH, metavar="FILE",
    help="A tokenizer.json, for a tokenizer that ggufkit does not know.",
)  # fmt: skip
public_corpus = click.option(
    "--public-corpus", is_flag=True, help="The text is public, so the outputs may be published."
)
corpus = together(
    click.option(
        "--corpus", type=PATH, multiple=True,
        help="Text like your own: a file, a folder or - for stdin. Repeatable.",
    ),
    public_corpus,
    click.option(
        "--min-count", type=click.IntRange(1, (1 << 32) - 1), metavar="N",
        help="Leave out n-grams used in fewer than N windows of 2,048 tokens.  "
        "[default: 2 in an order by private text, and otherwise 1]",
    ),
    field,
    encoding,
    tokenizer,
)  # fmt: skip


def job(command: Command) -> Command:
    """Add --threads and --max-memory to a command, and pass them to it as one `Job` named `job`.

    If the command has --force or --link, those are moved into the `Job` too.
    """

    @click.option(
        "--threads", type=click.IntRange(1), metavar="N", help="[default: one for each core]"
    )
    @click.option(
        "--max-memory", type=size, metavar="SIZE",
        help="Memory to stay within, the page cache aside.  [default: 4GiB]",
    )  # fmt: skip
    @functools.wraps(command)
    def with_job(**arguments: Any) -> Any:
        system.keep_freed_memory()
        given = {name: arguments.pop(name, None) for name in vars(Job())}
        return command(job=Job(**{k: v for k, v in given.items() if v is not None}), **arguments)

    return with_job


link = click.option(
    "--link", type=click.Choice(LINKS),
    help="For files that do not change. auto reflinks or hard-links where it can.",
)  # fmt: skip
writing = together(dry_run, force, link, job)
trust_source = click.option(
    "--trust-source",
    is_flag=True,
    help="Take a source that was changed since its manifest was made.",
)

imatrix = click.option("--imatrix", type=PATH, metavar="FILE", help="From llama-imatrix.")
types = together(
    click.option(
        "--mix", metavar="llama.cpp",
        help="Whose mixes the names of types stand for. This is the default.",
    ),
    click.option("--pure", is_flag=True, help="Give every matrix the mix's base type."),
    click.option(
        "--tensor-type", multiple=True, metavar="REGEX=TYPE",
        help="A type or `keep`, for tensors whose names match. Repeatable; the first match counts.",
    ),
    click.option(
        "--tensor-type-file", type=PATH, metavar="FILE", help="More of those, one on each line."
    ),
    click.option("--token-embedding-type", metavar="TYPE", help="A type for the embeddings."),
    click.option("--output-tensor-type", metavar="TYPE", help="A type for the output matrix."),
    click.option("--leave-output-tensor", is_flag=True, help="Keep the output matrix as it is."),
    imatrix,
)  # fmt: skip
calibrate = together(
    click.option(
        "--calibrate", type=PATH, multiple=True,
        help="Text and chats to run the model on: a file, a folder or - for stdin. Repeatable.",
    ),
    click.option(
        "--calibrate-tokens", type=click.IntRange(1), metavar="N",
        help="The most of it that is run.  [default: 16384]",
    ),
)  # fmt: skip
table_type = click.option(
    "--table-type", metavar="TYPE",
    help="The table's type, or `keep`. `trellis2` and `trellis3` are the best for their size, and "
    "paged. `drop` keeps only profiled rows, and loses quality.",
)  # fmt: skip
target = click.option(
    "--target", metavar="ENGINE", help="llama.cpp, llama.cpp-b9222, or a TOML file of your own."
)
machine_details = together(
    click.option(
        "--vram-gib", type=cards, metavar="N[,N...]", help="The memory of each GPU, as 24,12."
    ),
    click.option(
        "--unified", is_flag=True,
        help="The GPU shares the RAM, as on a Mac. --vram-gib is then the most that it may have.",
    ),
    click.option("--ram-gb-s", type=RATE, metavar="N", help="RAM's bandwidth.  [default: 50]"),
    click.option("--vram-gb-s", type=RATE, metavar="N", help="The GPU's.  [default: 400]"),
    click.option(
        "--reserve-gib", type=GIB_AMOUNT, metavar="N",
        help="RAM left to the system.  [default: 2, and a sixteenth of RAM]",
    ),
    click.option(
        "--ctx", type=click.IntRange(1, 1 << 30), metavar="N",
        help="Tokens of context.  [default: 8192]",
    ),
)  # fmt: skip
machine = together(
    click.option("--ram-gib", type=GIB_AMOUNT, metavar="N", help="Installed RAM."), machine_details
)
layout = click.option(
    "--layout", metavar="NAME", help="Storage: nvme, sata, hdd, nfs, or a TOML file of your own."
)
profile = click.option("--profile", type=PATH, metavar="FILE", help="From `ggufkit profile`.")
expert_counts = together(profile, imatrix)
transformations = together(
    click.option(
        "--cluster-ngrams", is_flag=True, help="Page the table, with its rows ordered by use."
    ),
    profile,
    corpus,
    click.option("--text", type=PATH, help="Held-out text to report the gain on."),
    click.option(
        "--hot-gib", type=GIB_AMOUNT, metavar="N",
        help="RAM for the table's index and hottest pages.  [default: 1]",
    ),
    click.option(
        "--max-profiled-rows", type=click.IntRange(1), metavar="N",
        help="Each costs 4 bytes of index.  [default: 134217728]",
    ),
    layout,
    table_type,
    click.option("--hot-type", metavar="TYPE", help="Another type for the hot pages."),
    click.option(
        "--table-from", type=PATH, metavar="FILE", help="Take the rows from a table-only file."
    ),
    click.option(
        "--upgrade", is_flag=True, help="Give an older paged table page checksums. It is exact."
    ),
    click.option("--type", metavar="TYPE", help="A type for all but the table; see `quantize`."),
    types,
    calibrate,
    target,
    click.option(
        "--set", multiple=True, metavar="KEY=VALUE",
        help="Set a key. Also KEY:TYPE=VALUE and KEY=@FILE. Repeatable.",
    ),
    click.option("--unset", multiple=True, metavar="KEY", help="Remove a key. Repeatable."),
)  # fmt: skip


def refuse_repeats(command: click.Command, args: list[str]) -> None:
    """Refuse two values for an option that takes one. click would silently keep the last."""
    # Parse the arguments with a copy of the command in which every option is repeatable.
    valued = [p for p in command.params if isinstance(p, click.Option) and not p.is_flag]
    repeatable = (click.Option([*each.opts, str(each.name)], multiple=True) for each in valued)
    lenient = click.Command(None, params=list(repeatable), add_help_option=False)
    context = click.Context(lenient, ignore_unknown_options=True, resilient_parsing=True)
    values, _, _ = lenient.make_parser(context).parse_args(list(args))
    for option in valued:
        given = list(dict.fromkeys(values.get(str(option.name), ())))
        if len(given) > 1 and not option.multiple:
            cause = f"{option.opts[-1]} takes one value, and got {' and '.join(given)}"
            raise UsageError(cause, "Give it once")


def refuse_others(flag: str, *allowed: str) -> None:
    """Refuse any given parameter other than `flag`, which selects a mode, and those `allowed`."""
    context = click.get_current_context()
    for parameter in context.command.params:
        typed = context.get_parameter_source(str(parameter.name)) is ParameterSource.COMMANDLINE
        name = parameter.opts[-1] if isinstance(parameter, click.Option) else "MODEL"
        if typed and name not in (flag, "--debug", *allowed):
            raise UsageError(f"{name} has no effect beside {flag}", "Leave one of them out")
