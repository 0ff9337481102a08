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
from ggufkit.units import parse_size, with_unit

Command = Callable[..., Any]
Decorator = Callable[[Command], Command]
PATH = click.Path(path_type=Path, readable=False)
# This stays a string, since `Path` would drop a slash from hf://org/repo, and the ./ from ./auto.
NAME = click.Path(readable=False)


class Amount(click.FloatRange):
    """A float range that also rejects NaN, which click's would accept."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        number = super().convert(value, param, ctx)
        if math.isnan(number):
            self.fail(f"{value} is not a number.", param, ctx)
        return number


class Memory(Amount):
    """An amount of GiB, which may be typed with a unit, as in 12GB or 512MiB."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return super().convert(_with_unit("gib", value), param, ctx)


class Count(click.IntRange):
    """A whole number, which may be typed with a unit, as in 128k."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if not isinstance(number := _with_unit("count", value), int):
            self.fail(f"{value} is not a whole number.", param, ctx)
        return super().convert(number, param, ctx)


def _with_unit(kind: str, value: Any) -> float:
    try:
        return with_unit(kind, value)
    except ValueError as error:
        raise click.BadParameter(f"{error}.") from None


GIB_AMOUNT, RATE = Memory(0, 1 << 20), Amount(0.001, 1e6)

# `click.option`, with defaults for each common kind of option.
flag = functools.partial(click.option, is_flag=True)
path_option = functools.partial(click.option, type=PATH)
file_option = functools.partial(click.option, type=PATH, metavar="FILE")
gib_option = functools.partial(click.option, type=GIB_AMOUNT, metavar="N")
count_option = functools.partial(click.option, type=Count(1), metavar="N", show_default=True)


def complete_types(_: click.Context, __: click.Parameter, typed: str) -> list[str]:
    """Offer the names of types for tab completion."""
    from ggufkit.quant.policy import MODEL_TYPES

    return [name for name in MODEL_TYPES if name.lower().startswith(typed.lower())]


type_option = functools.partial(click.option, metavar="TYPE", shell_complete=complete_types)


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


def one_source(names: tuple[str, ...]) -> str | Path | None:
    """Like `one_model`, but return an address such as hf://ORG/REPO as the string that it is."""
    from ggufkit.store.sources import is_source_address

    if len(names) == 1 and is_source_address(names[0]):
        return names[0]
    return one_model(tuple(map(Path, names)))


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
models_anywhere = click.argument("model", nargs=-1, type=NAME, metavar="[MODEL]")
source = click.argument(
    "model",
    nargs=-1,
    type=NAME,
    metavar="[MODEL]",
    callback=lambda _, __, names: one_source(names),
)
as_json = flag("--json", "as_json", help="Print JSON.")
force = flag("--force", help="Replace an existing output.")
dry_run = flag("--dry-run", help="Print the plan, and write nothing.")
output = file_option(
    "-o",
    "--output",
    metavar="OUT.gguf",
    help="The main file, or a shard set's stem.  [default: <stem>-<command>.gguf]",
)
field = click.option(
    "--field", metavar="NAME", help="The field of JSON or Parquet records, as request.messages."
)
encoding = click.option(
    "--encoding", metavar="NAME", help="For files that are not UTF-8, such as gbk or cp1251."
)
tokenizer = file_option(
    "--tokenizer", help="A tokenizer.json, for a tokenizer that ggufkit does not know."
)
public_corpus = flag("--public-corpus", help="The text is public, so the outputs may be published.")
corpus = together(
    path_option(
        "--corpus",
        multiple=True,
        help="Text like your own: a file, a folder or - for stdin. Repeatable.",
    ),
    public_corpus,
    count_option(
        "--min-count",
        type=Count(1, (1 << 32) - 1),
        help="Leave out n-grams used in fewer than N windows of 2,048 tokens.  "
        "[default: 2 in an order by private text, and otherwise 1]",
    ),
    field,
    encoding,
    tokenizer,
)


def job(command: Command) -> Command:
    """Add --threads and --max-memory to a command, and pass them to it as one `Job` named `job`.

    If the command has --force, --link or --converter, those are moved into the `Job` too.
    """

    @count_option("--threads", help="[default: one for each core]")
    @click.option(
        "--max-memory",
        type=size,
        metavar="SIZE",
        help="Memory to stay within, the page cache aside.  [default: 4GiB]",
    )
    @functools.wraps(command)
    def with_job(**arguments: Any) -> Any:
        system.keep_freed_memory()
        given = {name: arguments.pop(name, None) for name in vars(Job())}
        given["fetch"] = not arguments.get("dry_run")
        return command(job=Job(**{k: v for k, v in given.items() if v is not None}), **arguments)

    return with_job


link = click.option(
    "--link",
    type=click.Choice(LINKS),
    help="For files that do not change. auto reflinks or hard-links where it can.",
)
converter = path_option(
    "--converter",
    help="llama.cpp's convert_hf_to_gguf.py or its folder, for safetensors.  "
    "[default: on the PATH, beside llama-server's sources, or in ~/llama.cpp]",
)
writing = together(dry_run, force, link, as_json, job)
trust_source = flag(
    "--trust-source", help="Take a source that was changed since its manifest was made."
)

imatrix = file_option("--imatrix", help="From llama-imatrix.")
types = together(
    click.option(
        "--mix",
        metavar="llama.cpp",
        help="Whose mixes the names of types stand for. This is the default.",
    ),
    flag("--pure", help="Give every matrix the mix's base type."),
    click.option(
        "--tensor-type",
        multiple=True,
        metavar="REGEX=TYPE",
        help="A type or `keep`, for tensors whose names match. Repeatable; the first match counts.",
    ),
    file_option("--tensor-type-file", help="More of those, one on each line."),
    click.option(
        "--types-from",
        type=NAME,
        metavar="MODEL",
        help="Give each tensor its type in this quant. Only its header is read, on the hub too.",
    ),
    type_option("--token-embedding-type", help="A type for the embeddings."),
    type_option("--output-tensor-type", help="A type for the output matrix."),
    flag("--leave-output-tensor", help="Keep the output matrix as it is."),
    imatrix,
    flag("--rotate", help="Store matrices Hadamard-rotated. Only a recent llama.cpp runs that."),
)
calibrate = together(
    path_option(
        "--calibrate",
        type=NAME,
        multiple=True,
        help="Text and chats to run the model on: `auto` for ggufkit's own, a file, a folder or - "
        "for stdin. Repeatable.",
    ),
    count_option("--calibrate-tokens", help="The most of it to run.  [default: 16384 to 65536]"),
    path_option(
        "--engine",
        metavar="DIR",
        help="Run it in the llama.cpp in this folder: for any architecture, and on a GPU.",
    ),
)
table_type = click.option(
    "--table-type",
    metavar="TYPE",
    help="The table's type, or `keep`. `trellis2` and `trellis3` are the best for their size, and "
    "paged. `drop` keeps only profiled rows, and loses quality.",
)
target = click.option(
    "--target", metavar="ENGINE", help="ollama, llama.cpp, llama.cpp-b9222, or a TOML file."
)
machine_details = together(
    click.option(
        "--machine",
        metavar="NAME",
        help="A preset, such as rtx-5090, m4-max or strix-halo. Other options override it.",
    ),
    click.option(
        "--vram-gib",
        type=cards,
        metavar="N[,N...]",
        help="The memory of each GPU, as 12GB or 24,12.",
    ),
    flag(
        "--unified",
        help="The GPU shares the RAM, as on a Mac. --vram-gib is then the most that it may have.",
    ),
    click.option("--ram-gb-s", type=RATE, metavar="N", help="RAM's bandwidth.  [default: 50]"),
    click.option("--vram-gb-s", type=RATE, metavar="N", help="The GPU's.  [default: 400]"),
    count_option("--cores", type=Count(1, 1 << 16), help="The CPU's cores.  [default: 8]"),
    click.option(
        "--system",
        type=click.Choice(["linux", "windows", "macos"]),
        help="On macOS, nothing streams and no paged model runs.",
    ),
    gib_option(
        "--reserve-gib", help="RAM left to the system.  [default: 2, and a sixteenth of RAM]"
    ),
    count_option(
        "--ctx", type=Count(1, 1 << 30), help="Tokens of context, as 32k.  [default: 8192]"
    ),
)
machine = together(gib_option("--ram-gib", help="Installed RAM."), machine_details)
layout = click.option(
    "--layout", metavar="NAME", help="Storage: nvme, sata, hdd, nfs, or a TOML file of your own."
)
profile = file_option("--profile", help="From `ggufkit profile`.")
expert_counts = together(profile, imatrix)
transformations = together(
    flag("--cluster-ngrams", help="Page the table, with its rows ordered by use."),
    profile,
    corpus,
    path_option("--text", help="Held-out text to report the gain on."),
    gib_option("--hot-gib", help="RAM for the table's index and hottest pages.  [default: 1]"),
    count_option("--max-profiled-rows", help="Each costs 4 bytes of index.  [default: 134217728]"),
    layout,
    table_type,
    click.option("--hot-type", metavar="TYPE", help="Another type for the hot pages."),
    file_option("--table-from", help="Take the rows from a table-only file."),
    flag("--upgrade", help="Give an older paged table page checksums. It is exact."),
    type_option("--type", help="A type for all but the table; see `quantize`."),
    types,
    calibrate,
    target,
    click.option(
        "--set",
        multiple=True,
        metavar="KEY=VALUE",
        help="Set a key. Also KEY:TYPE=VALUE and KEY=@FILE. Repeatable.",
    ),
    click.option("--unset", multiple=True, metavar="KEY", help="Remove a key. Repeatable."),
)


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


def refuse_others(mode: str, *allowed: str) -> None:
    """Refuse any given parameter other than the `mode` flag and those `allowed` with it."""
    context = click.get_current_context()
    for parameter in context.command.params:
        typed = context.get_parameter_source(str(parameter.name)) is ParameterSource.COMMANDLINE
        name = parameter.opts[-1] if isinstance(parameter, click.Option) else "MODEL"
        if typed and name not in (mode, "--debug", *allowed):
            raise UsageError(f"{name} has no effect beside {mode}", "Leave one of them out")
