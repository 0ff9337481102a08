"""`--size`, `--bpw` and `quantize --ram-gib`: the types that lose least within a budget."""

import logging
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ggufkit.container.tensors import TABLE
from ggufkit.container.types import TensorType
from ggufkit.errors import UsageError
from ggufkit.llamacpp.programs import find_installation
from ggufkit.plan.demand import demand_of, table_demand
from ggufkit.plan.fitting import Fit, Sizes, least_ram
from ggufkit.plan.launch_line import launch_line
from ggufkit.plan.machine import Machine
from ggufkit.quant import prior
from ggufkit.quant.budget import Knapsack, Offer
from ggufkit.quant.cautions import warn_if_too_lossy, warn_of_gaps
from ggufkit.quant.formats import TRELLIS_BITS
from ggufkit.rewrite.draft import Draft
from ggufkit.rewrite.options import LEAST
from ggufkit.rewrite.request import Budget, Request
from ggufkit.rewrite.sizing.menu import Menu
from ggufkit.rewrite.sizing.scope import Scope
from ggufkit.rewrite.steps.types import labelled_by_content, with_types
from ggufkit.table.geometry import has_table
from ggufkit.table.paged import is_paged, table_of
from ggufkit.units import MIB, ceil_div, format_size

log = logging.getLogger(__name__)


def choose(draft: Draft, request: Request) -> Draft:
    """What cannot be met is refused by sizes alone, before the hours of a calibration."""
    if not (wish := request.budget):
        return draft
    menu, scope = Menu(draft, request), Scope(draft, request)
    cap = in_ram = None
    if wish.machine:
        fit = _fit(draft, wish.machine, menu)
        assert fit.placement
        offers, in_ram = fit.offers, fit.placement.ram["table"]
        draft = replace(draft, fitted=fit.placement)
    else:
        cap, offers = _within_size(wish, menu, scope)
    evidence, loss = menu.evidence if offers else "prior", None
    if prior.applies_to(draft):
        loss = sum(offer.loss for offer in (offers or menu.unchanged()).values())
        warn_if_too_lossy(request.main.name, loss, measured=evidence == "measured")
    draft = _with_types(draft, request, {n: offers[n].type for n in menu.open if n in offers})
    choice: dict[str, Any] = {"cap": cap, "kl_divergence": loss, "evidence": evidence}
    choice |= {"table": None, "table_type": None, "table_in_ram": in_ram}
    if has_table(draft):
        choice["table"] = "apart" if wish.machine else "counted"
        if TABLE in menu.open and draft.tensors[TABLE].type != draft.source.tensors[TABLE].type:
            choice["table_type"] = draft.tensors[TABLE].type.name
    return replace(draft, choice=choice)


def _within_size(wish: Budget, menu: Menu, scope: Scope) -> tuple[int, dict[str, Offer]]:
    """Returns the cap in bytes, and the offers. There are none if the model is that small."""
    others, unchanged = scope.beside(menu.kinds), scope.unchanged()

    def cap_for(knapsack: Knapsack) -> int:
        return _cap(wish, min(others + knapsack.least, unchanged), menu, scope)

    if (cap := cap_for(menu.by_headers())) >= unchanged:
        return cap, {}
    cap = cap_for(priced := menu.priced())
    return cap, priced.best(cap - others) if cap < unchanged else {}


def _cap(wish: Budget, least: int, menu: Menu, scope: Scope) -> int:
    if wish.size == LEAST:
        return least
    cap = int(wish.size or 0) if wish.bpw is None else int(wish.bpw * scope.weights / 8)
    if cap >= least:
        return cap
    if wish.bpw is None:
        unit = "MiB" if least > 100 * MIB else "KiB"
        enough = f"--size {ceil_div(least, MIB if unit == 'MiB' else 1024)}{unit}"
    else:
        enough = f"--bpw {math.floor(800 * least / scope.weights + 1) / 100:g}"
    sentences = [
        f"no choice of types makes {menu.path} as small as {format_size(cap)}",
        f"The least that works is {enough}",
        *_of_a_smaller_table(scope),
        *menu.ways_lower(),
    ]
    raise UsageError(". ".join(sentences))


def _of_a_smaller_table(scope: Scope) -> list[str]:
    draft = scope.draft
    if not has_table(draft):
        return []
    counts = "That includes the n-gram table"
    paging = (draft.pages or table_of(draft.source))[0] if is_paged(draft) else None
    kind = paging.cold_type if paging else draft.tensors[TABLE].type
    if not kind.known or kind.bits < TRELLIS_BITS["TRELLIS3"] or (paging and paging.dropped):
        return [counts]
    return [f"{counts}, which --table-type trellis2 would make smaller, in a paged model"]


def _fit(draft: Draft, machine: Machine, menu: Menu) -> Fit:
    """It has no offers if the model fits as it is."""
    paging, curve = draft.pages[:2] if draft.pages else table_of(draft.source)
    table = table_demand(draft, paging if is_paged(draft) else None, curve)
    demand = demand_of(draft, draft.usage, table, machine.context)

    def largest(knapsack: Knapsack) -> Fit:
        return Sizes(draft, demand, knapsack, machine).largest_resident()

    unchanged = Knapsack({name: [offer] for name, offer in menu.unchanged().items()})
    if (fit := largest(unchanged)).resident:
        return fit._replace(offers={})
    if (fit := largest(menu.by_headers())).resident and (fit := largest(menu.priced())).resident:
        return fit
    sentences = [
        f"no choice of types keeps {menu.path} in {format_size(machine.ram)} of RAM",
        f"The least that works is --ram-gib {least_ram(fit.demand, machine) / 100:g}",
        *menu.ways_lower(),
    ]
    raise UsageError(". ".join(sentences))


def _with_types(draft: Draft, request: Request, kinds: Mapping[str, TensorType]) -> Draft:
    tensors, materials = draft.source.tensors, request.materials
    wanted = [(tensors[name], kind) for name, kind in kinds.items() if kind != tensors[name].type]
    if not wanted:
        log.warning(
            "for %s, the budget changes no type, as it is met without that", request.main.name
        )
        return draft
    if imatrix := materials.importance:
        warn_of_gaps(imatrix, (tensors[name] for name in kinds), materials.calibrated)
    return labelled_by_content(with_types(draft, wanted, imatrix))


def enforce(draft: Draft, request: Request) -> Draft:
    """Now that the files are known to the byte."""
    if not (choice := draft.choice):
        return draft
    scope, cap = Scope(draft, request), choice["cap"]
    size = scope.of_files()
    if cap is not None and size > cap:
        raise RuntimeError(f"the headers take {size - cap:,} bytes more than was allowed for")
    if draft.fitted:
        main = min(f.path for task in draft.tasks for f in task.files if f.role == "shard")
        line = launch_line(draft.fitted, str(main), is_paged(draft), find_installation())
        draft = replace(draft, launch=tuple(line))
    return replace(draft, choice={**choice, "size": size, "bpw": 8 * size / scope.weights})
