"""What the report says of one model: for each topic a chart, a caption and the figures."""

import math
from collections.abc import Iterator
from typing import Any

from ggufkit.calibrate.expert_counts import usage_for_plan
from ggufkit.container.model import Model
from ggufkit.container.tensors import TABLE, group_of
from ggufkit.experts.shape import experts_of
from ggufkit.experts.usage import Usage, share_served
from ggufkit.plan import resident
from ggufkit.plan.advice import Advice
from ggufkit.plan.demand import hashed_table, model_demand, obstacle_to_planning, paged_table
from ggufkit.plan.placement import TIERS, Placement
from ggufkit.reports import charts, running
from ggufkit.reports.cards import Card, Instruction
from ggufkit.reports.summary import bytes_by_group
from ggufkit.store.locate import ModelPath
from ggufkit.store.manifest import Manifest, manifest_of
from ggufkit.table.geometry import has_table, rows_per_token
from ggufkit.table.paged import table_of, typical_curve
from ggufkit.units import format_size


def of_model(
    model: Model,
    advice: Advice | Instruction | None,
    profile: ModelPath | None = None,
    imatrix: ModelPath | None = None,
) -> Iterator[Card]:
    """There is no advice for a file that llama-server does not run."""
    usage = usage_for_plan(model, profile, imatrix)
    placement = (advice.streaming or advice.placement) if isinstance(advice, Advice) else None
    if advice:
        yield from running.how_to_run(advice)
    else:
        yield Card("Placement", f"{obstacle_to_planning(model)}.")
    yield where_bytes_go(model)
    if placement:
        yield placed(placement)
    yield from table_reads(model)
    if placement:
        yield from resident_table(model, usage, placement)
    yield from expert_use(model, usage)
    yield errors(manifest_of(model))


def where_bytes_go(model: Model) -> Card:
    groups = bytes_by_group(model)
    sizes = {name: group["size"] for name, group in groups.items()}
    rows = [
        (
            name,
            format_size(g["size"]),
            f"{8 * g['size'] / (g['weights'] or 1):.2f}",
            ", ".join(g["types"]),
        )
        for name, g in groups.items()
    ]
    chart = charts.bytes_by_group(sizes) if len(sizes) > 1 and any(sizes.values()) else None
    caption = f"{format_size(sum(sizes.values()))} in all."
    return Card("Where the bytes go", caption, chart, [("", "size", "bits", "types"), *rows])


def table_reads(model: Model) -> Iterator[Card]:
    title, (paging, curve) = "Table reads against RAM", table_of(model)
    if not curve or not has_table(model):
        return
    per_token = rows_per_token(model)
    origin = "Estimated from figures typical of prose."
    if paging:
        table = paged_table(paging, per_token, curve)
        size = table.size - table.least
        paged, hot = (table.resident, table.reads), paging.hot_size(paging.hot_rows)
        label = "clustered" if paging.profiled_rows else "paged"
    else:
        tensor = model.tensors[TABLE]
        size, typical = tensor.nbytes, typical_curve(tensor.rows, per_token, clustered=True)
        paged, hot = (tuple(n * size // tensor.rows for n in typical.rows), typical.reads), None
        label = "if clustered"
    if curve.measured:
        origin = "Counted on held-out text when the table was clustered."
    caption = (
        f"Pages read from a cold cache, for {per_token} rows a token. {origin} The stock line "
        "takes the resident pages to be no hotter than the others."
    )
    yield Card(
        title, caption, charts.reads_against_ram(((0, size), (curve.stock, 0)), paged, label, hot)
    )


def resident_table(model: Model, usage: Usage | None, placement: Placement) -> Iterator[Card]:
    """Only for a table that is read from storage, and that a trellis type would shrink."""
    if not placement.is_cold("table"):
        return
    table = hashed_table(model, *table_of(model))
    demand = model_demand(model, usage, placement.machine.context)
    if not table or not (found := resident.weighings(table, demand, placement)):
        return
    rows: list[tuple[str, ...]] = [
        ("", "size", "relative error", "experts displaced", "estimated speed")
    ]
    for each in found:
        effect = format_size(each.displaced) if each.displaced else "-", f"{each.gain:.2f}x"
        facts = each.type.name, format_size(each.size), str(resident.ERRORS[each.type.name])
        rows.append((*facts, *(effect if each.held else ("-", "does not fit"))))
    best = resident.winner(found)
    verdict = f"wins here with {' '.join(best.option)}" if best else "is not worth its loss here"
    caption = f"A trellis table that stays in RAM needs no reads, and is lossy. It {verdict}."
    yield Card("The whole table in RAM", caption, rows=rows)


def expert_use(model: Model, usage: Usage | None) -> Iterator[Card]:
    title, experts = "Expert use", experts_of(model)
    if not experts:
        return
    if not usage:
        yield Card(title, "There are no counts. Give `--imatrix` or `--profile`.")
    else:
        caption = (
            f"In {usage.tokens(experts):,} tokens, the hottest quarter of the experts served "
            f"{share_served(experts, usage, 0.25):.0%} of the bytes that were read."
        )
        yield Card(title, caption, charts.expert_heat_map(usage.counts))
        if rates := usage.hit_rates:
            caption = f"On {rates.tokens:,} held-out tokens. LRU is what the page cache gives."
            yield Card("Expert hit rate", caption, charts.hit_rates(rates))


def placed(placement: Placement) -> Card:
    caption = "Where each byte lies while it runs"
    caption += ", with the experts streamed." if placement.streamed else "."
    rows = [
        (group, *(format_size(sizes[tier]) if sizes[tier] else "-" for tier in TIERS))
        for group, sizes in placement.bytes.items()
    ]
    parts = sum(bool(size) for sizes in placement.bytes.values() for size in sizes.values())
    chart = charts.placement(placement.bytes) if parts > 1 else None
    return Card("Placement", caption, chart, [("", "GPU", "RAM", "storage"), *rows])


def errors(manifest: Manifest | None) -> Card:
    title, tensors = "Error by tensor", _recorded_errors(manifest)
    if not tensors:
        cause = "The last step changed no values." if manifest else "There is no manifest."
        return Card(title, f"{cause} `ggufkit verify` measures error against an original.")
    worst = sorted(tensors, key=lambda tensor: -tensor["error"])
    rows = [(t["name"], f"{t['error']:.2%}", str(t.get("from")), str(t.get("to"))) for t in worst]
    caption = "RMS change over RMS value, measured in the last step. The worst come first below."
    return Card(
        title, caption, charts.error_by_tensor(tensors), [("", "error", "from", "to"), *rows]
    )


def _recorded_errors(manifest: Manifest | None) -> list[dict[str, Any]]:
    """By tensor, from the last step. A manifest is only trusted to be JSON."""
    stored = manifest.errors.get("tensors") if manifest else None
    return [
        {**facts, "name": name, "group": group_of(name)}
        for name, facts in (stored.items() if isinstance(stored, dict) else ())
        if isinstance(facts, dict) and isinstance(facts.get("error"), float)
        if 0 <= facts["error"] < math.inf
    ]
