"""The fill order in the forms that other runtimes read. docs/format.md describes each."""

import json
import struct
from collections.abc import Iterator

import numpy as np

from ggufkit.errors import UsageError
from ggufkit.experts.order import fill_order, rates_of, sizes_of
from ggufkit.experts.shape import MAX_BLOCKS, Experts
from ggufkit.experts.usage import Usage

_CSV_TOKENS = 1 << 14  # longer counts are scaled down to this


def encode(name: str, experts: Experts, usage: Usage, layers: int | None = None) -> Iterator[bytes]:
    """`layers` is STRP's n_layers. By default it leaves out the MTP blocks, as Strata does."""
    if name == "strp":
        return _strp(experts, usage, experts.layers if layers is None else layers)
    writers = {"ds4": _ds4, "csv": _csv, "json": _json}
    if name not in writers:
        raise UsageError(f"{name!r} is not a format. The formats are strp, {', '.join(writers)}")
    if layers is not None:
        raise UsageError("--layers sets a field that only STRP has. Leave it out")
    return (text.encode() for text in writers[name](experts, usage))


def _strp(experts: Experts, usage: Usage, layers: int) -> Iterator[bytes]:
    if not experts.layers <= layers <= MAX_BLOCKS or experts.count > 0xFFFF:
        raise UsageError(
            f"STRP cannot hold this model in {layers:,} layers: it has {experts.layers}, or "
            f"{experts.blocks} with its MTP blocks. Give --layers one of these"
        )
    order = fill_order(experts, usage)
    order = order[order < layers * experts.count]
    ranks = np.full(layers * experts.count, -1, "<i4")
    ranks[order] = np.arange(len(order))
    head = struct.pack("<4s5I", b"STRP", 1, layers, experts.count, len(order), len(order))
    pairs = np.stack(np.divmod(order, experts.count), axis=1).astype("<u2")
    return iter((head, pairs.tobytes(), ranks.tobytes()))


def _ranked(experts: Experts, usage: Usage) -> Iterator[tuple[int, int, int, float, int]]:
    """Layer, expert, count, picks per token and bytes."""
    rates, sizes = rates_of(experts, usage), sizes_of(experts)
    for pair in fill_order(experts, usage).tolist():
        layer, expert = divmod(pair, experts.count)
        if layer < experts.layers:
            yield layer, expert, int(usage.counts[layer, expert]), rates[pair], int(sizes[pair])


def _ds4(experts: Experts, usage: Usage) -> Iterator[str]:
    rows = (row for row in _ranked(experts, usage) if row[2])
    yield "# ds4 expert hotlist v1\n# layer expert hits weight\n"
    yield "".join(f"{layer} {expert} {hits} {rate:.6g}\n" for layer, expert, hits, rate, _ in rows)


def _csv(experts: Experts, usage: Usage) -> Iterator[str]:
    """A made-up trace with the same counts, since its reader takes nothing else."""
    scale = min(_CSV_TOKENS / max(usage.tokens(experts), 1), 1)
    for layer in experts.routed:
        counts = np.ceil(usage.counts[layer] * scale).astype(np.int64)
        ids = np.repeat(np.arange(experts.count), counts).astype(str)
        rows = -(-len(ids) // min(experts.used[layer], 512))  # lines stay under 4,096 bytes
        yield "".join(f"{row},{layer},{','.join(ids[row::rows])}\n" for row in range(rows))


def _json(experts: Experts, usage: Usage) -> Iterator[str]:
    document = {
        "format": "ggufkit-fill-order",
        "version": 1,
        "layers": experts.layers,
        "experts": experts.count,
        "tokens": usage.tokens(experts),
        "hit_rates": usage.to_json()["hit_rates"],
        "fill_order": [
            {"layer": layer, "expert": expert, "count": count, "size": size}
            for layer, expert, count, _, size in _ranked(experts, usage)
        ],
    }
    yield json.dumps(document) + "\n"
