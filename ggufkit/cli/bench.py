import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ggufkit.cli import little_gain, options, unused
from ggufkit.cli.output import say, say_json, say_table
from ggufkit.job import Job
from ggufkit.units import format_size

if TYPE_CHECKING:
    from ggufkit.measure.bench import Replay

_LABELS = (
    "reads per token",
    "mean request",
    "from storage per token",
    "page faults per token",
    "waiting per token, median",
    "waiting per token, p99",
    "resident table pages",
    "tokens per second allowed",
)


@click.command("bench")
@options.model
@click.option("--text", type=options.PATH, help="Text to replay.")
@click.option("--against", type=options.PATH, metavar="ORIGINAL", help="A model to compare with.")
@click.option("--tokens", type=click.IntRange(1), default=4096, metavar="N", show_default=True)
@click.option(
    "--batch", type=click.IntRange(1), default=512, metavar="N", show_default=True,
    help="Tokens in a prefill step.",
)  # fmt: skip
@click.option(
    "--write-layout", type=options.PATH, metavar="FILE",
    help="Time the model's drive, and save a layout for `plan` and `split`.",
)  # fmt: skip
@options.force
@options.field
@options.encoding
@options.tokenizer
@options.as_json
def command(
    model: Path | None,
    against: Path | None,
    write_layout: Path | None,
    force: bool,
    as_json: bool,
    **arguments: Any,
) -> None:
    """Measure table reads on your own storage, from a cold cache.

    \b
    Example:
      ggufkit bench model-repack.gguf --text held-out.txt --against model.gguf
    """
    if bool(write_layout) == bool(arguments["text"]):
        raise click.UsageError("Give either --text to replay, or --write-layout.")
    if write_layout:
        unused.refuse_beside("--write-layout", "MODEL", "--force", "--json")
        return _write_layout(model, write_layout, force, as_json)
    from ggufkit.measure.bench import bench

    results = [bench(each, **arguments) for each in ([against, model] if against else [model])]
    if [result.kind for result in results] == ["standard", "paged"]:
        stock, paged = (result.decode.reads_per_token for result in results)
        little_gain.advise(arguments["text"].name, stock, paged, had_corpus=False)
    if as_json:
        documents = list(map(dataclasses.asdict, results))
        for result, document in zip(results, documents, strict=True):
            for phase in ("decode", "prefill"):
                document[phase]["tokens_per_second"] = getattr(result, phase).tokens_per_second
        return say_json(
            {"version": 1, **documents[-1], "against": documents[0] if against else None}
        )
    for phase in ("decode", "prefill"):
        replays: list[Replay] = [getattr(result, phase) for result in results]
        cache = "from cold" if all(each.cold for each in replays) else "in a cache that stayed warm"
        say(f"{phase.title()} of {replays[0].tokens:,} tokens, {replays[0].batch} a step, {cache}")
        columns = [
            (Path(r.model).name, *_cells(each)) for r, each in zip(results, replays, strict=True)
        ]
        say_table(zip(("", *_LABELS), *columns, strict=True), "<" + ">" * len(columns))


def _write_layout(model: Path | None, path: Path, force: bool, as_json: bool) -> None:
    from ggufkit.measure.storage import measure_layout

    layout = measure_layout(model, path, Job(force=force))
    if as_json:
        return say_json({"version": 1, "layout": vars(layout)})
    say(
        f"{layout.latency_ms:g} ms a read, {layout.queue_depth} at a time, and "
        f"{layout.bandwidth_mb_s:,.0f} MB/s. Wrote {path}, for --layout."
    )


def _cells(replay: "Replay") -> tuple[str, ...]:
    return (
        f"{replay.reads_per_token:.2f}",
        format_size(replay.mean_request_bytes),
        format_size(replay.storage_bytes_per_token),
        f"{replay.page_faults_per_token:.2f}",
        f"{replay.waiting_median * 1e6:,.0f} us",
        f"{replay.waiting_p99 * 1e6:,.0f} us",
        f"{replay.resident_pages:,}",
        f"{replay.tokens_per_second:,.0f}",
    )
