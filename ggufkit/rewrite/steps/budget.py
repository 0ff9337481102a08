"""`--size`, `--bpw` and `quantize --ram-gib`: the types that lose least within a budget."""

import logging
import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ggufkit.bridge.installed import installed_engine
from ggufkit.container.floats import is_adapter, is_foreign
from ggufkit.errors import UsageError
from ggufkit.ngram.curve import table_of
from ggufkit.ngram.paged import is_paged
from ggufkit.placement.demand import demand_of, table_demand
from ggufkit.placement.fitting import Fit, Sizes, least_ram
from ggufkit.placement.launch_line import launch_line
from ggufkit.placement.machine import Machine
from ggufkit.quant import budget
from ggufkit.quant.knapsack import Knapsack, Offer
from ggufkit.rewrite.draft import Draft
from ggufkit.rewrite.options import LEAST
from ggufkit.rewrite.request import Budget, Request
from ggufkit.rewrite.sizing.menu import Menu
from ggufkit.rewrite.sizing.scope import Scope
from ggufkit.rewrite.steps.types import labelled_by_content, with_types
from ggufkit.units import MIB, ceil_div, format_size

log = logging.getLogger(__name__)


def choose(draft: Draft, request: Request) -> Draft:
    """What cannot be met is refused by sizes alone, before the hours of a calibration."""
    if not (wish := request.budget):
        return draft
    menu, scope = Menu(draft, request), Scope(draft, request)
    cap = in_ram = None
    knapsack, evidence = menu.by_headers(), "prior"
    offers = knapsack.best(knapsack.most)
    if wish.machine:
        if (fit := _fit(draft, knapsack, wish.machine, menu)).offers != offers:
            fit, evidence = _fit(draft, menu.priced(), wish.machine, menu), menu.evidence
        assert fit.placement
        offers, in_ram = fit.offers, fit.placement.ram["table"]
        draft = replace(draft, fitted=fit.placement)
    else:
        others, unchanged = scope.beside(menu.kinds), scope.unchanged()
        cap = _cap(wish, scope.weights, min(others + knapsack.least, unchanged), menu)
        if cap < unchanged:
            offers, evidence = menu.priced().best(cap - others), menu.evidence
    loss = None
    if not (is_adapter(draft) or is_foreign(draft) or draft.architecture == "clip"):
        loss = sum(offer.loss for offer in offers.values())
        _warn_if_too_lossy(request.main, loss, evidence)
    choice: dict[str, Any] = {"cap": cap, "table": scope.table, "table_in_ram": in_ram}
    choice |= {"kl_divergence": loss, "evidence": evidence}
    return replace(_with_offers(draft, request, {n: offers[n] for n in menu.open}), choice=choice)


def _warn_if_too_lossy(path: Path, loss: float, evidence: str) -> None:
    if loss >= budget.TOO_LOSSY:
        guess = ". That is a guess from a small model; --calibrate measures this one"
        log.warning(
            "%s is predicted to lose too much to be worth having, with a KL divergence of %.2g. A "
            "smaller model in more bits, or a larger file with `ggufkit exec`, would do better%s",
            *(path.name, loss, guess * (evidence != "measured")),
        )


def _cap(wish: Budget, weights: int, least: int, menu: Menu) -> int:
    if wish.size == LEAST:
        return least
    cap = int(wish.size or 0) if wish.bpw is None else int(wish.bpw * weights / 8)
    if cap >= least:
        return cap
    if wish.bpw is None:
        unit = "MiB" if least > 100 * MIB else "KiB"
        enough = f"--size {ceil_div(least, MIB if unit == 'MiB' else 1024)}{unit}"
    else:
        enough = f"--bpw {math.floor(800 * least / weights + 1) / 100:g}"
    raise UsageError(
        f"no choice of types makes {menu.path} as small as {format_size(cap)}. The least that "
        f"works is {enough}{menu.ways_lower}"
    )


def _fit(draft: Draft, knapsack: Knapsack, machine: Machine, menu: Menu) -> Fit:
    paging, curve = draft.pages[:2] if draft.pages else table_of(draft.source)
    table = table_demand(draft, paging if is_paged(draft) else None, curve)
    demand = demand_of(draft, draft.usage, table, machine.context)
    fit = Sizes(draft, demand, knapsack, machine).largest_resident()
    if not fit.resident:
        raise UsageError(
            f"no choice of types keeps {menu.path} in {format_size(machine.ram)} of RAM. The least "
            f"that works is --ram-gib {least_ram(fit.demand, machine) / 100:g}{menu.ways_lower}"
        )
    return fit


def _with_offers(draft: Draft, request: Request, offers: Mapping[str, Offer]) -> Draft:
    tensors = draft.source.tensors
    wanted = [(tensors[name], o.type) for name, o in offers.items() if o.type != tensors[name].type]
    if not wanted:
        log.warning(
            "for %s, the budget changes no type, as it is met without that", request.main.name
        )
        return draft
    return labelled_by_content(with_types(draft, wanted, request.materials.importance))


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
        line = launch_line(draft.fitted, str(main), is_paged(draft), installed_engine())
        draft = replace(draft, launch=tuple(line))
    return replace(draft, choice={**choice, "size": size, "bpw": 8 * size / scope.weights})
