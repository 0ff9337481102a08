import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ggufkit.container.header import Header, TensorSpec
from ggufkit.container.metadata import text, u32
from ggufkit.container.model import Model
from ggufkit.container.tensors import TABLE
from ggufkit.container.types import F32, TYPES
from ggufkit.experts.usage import HitRates, Usage, sizes_of
from ggufkit.plan.machine import GPU_RESERVE, Machine
from ggufkit.plan.memory import (
    TooLittleRamError,
    demand_of,
    paged_table_demand,
    unpaged_table_demand,
)
from ggufkit.plan.placement import place
from ggufkit.presets import DriveLayout
from ggufkit.table.format import lay_out
from ggufkit.table.model import typical_curve
from ggufkit.units import GIB, MIB

LAYOUTS = [
    DriveLayout("nvme"),
    DriveLayout("hdd", "", 10, 1, 160),
    DriveLayout("odd", "", 0.001, 64, 900_000),
]


def header_only(tensors, **keys):
    metadata = {"general.architecture": text("a")} | {f"a.{k}": u32(n) for k, n in keys.items()}
    return Model((Header(Path("m.gguf"), 3, metadata, tuple(tensors), 0, 0),))


@st.composite
def tables(draw):
    rows, kind = draw(st.integers(1000, 3_000_000)), TYPES["IQ4_NL"]
    if draw(st.booleans()):
        return unpaged_table_demand(TensorSpec(TABLE, (160, rows), kind), 16)
    paging = lay_out(
        width=160, page_size=draw(st.sampled_from([4096, 65536])), hot_type=kind, cold_type=kind,
        rows=rows, profiled_rows=rows // 3, hot_budget=draw(st.integers(0, 20 * MIB)),
    )  # fmt: skip
    return paged_table_demand(paging, 16, typical_curve(rows, 16, True), fixed=draw(st.booleans()))


@st.composite
def demands(draw):
    """Return a demand, and the size of its model in bytes."""
    layers, count, mtp = draw(st.integers(1, 5)), draw(st.integers(0, 12)), draw(st.integers(0, 1))
    rows = st.integers(1, 3000)
    names = ["token_embd", *["output"] * draw(st.integers(0, 1))]
    tensors = [TensorSpec(f"{name}.weight", (250, draw(rows)), F32) for name in names]
    for block in range(layers + mtp):
        tensors.append(TensorSpec(f"blk.{block}.attn_q.weight", (250, draw(rows)), F32))
        if count and (block or draw(st.booleans())):
            shapes = {part: (250, draw(rows), count) for part in ("up", "down")}
            tensors += [
                TensorSpec(f"blk.{block}.ffn_{p}_exps.weight", s, F32) for p, s in shapes.items()
            ]
    keys = {"attention.head_count": 2, "embedding_length": 64, "nextn_predict_layers": mtp}
    used = draw(st.integers(1, max(count, 1)))
    model = header_only(
        tensors, block_count=layers + mtp, expert_count=count, expert_used_count=used, **keys
    )
    usage, random = None, np.random.default_rng(draw(st.integers(0, 99)))
    if count and draw(st.booleans()):
        curves = [(0.0, *np.sort(random.random(3)), 1.0) for _ in range(2)]
        rates = HitRates(9, (0, 0.1, 0.25, 0.5, 1), *curves) if draw(st.booleans()) else None
        usage = Usage("", random.zipf(1.5, (layers, count)) % 9999 + 1, rates)
    table = draw(st.none() | tables())
    total = sum(tensor.nbytes for tensor in tensors) + (table.size if table else 0)
    return demand_of(model, usage, table, draw(st.integers(1, 4096))), total


machines = st.builds(
    Machine,
    ram=st.just(0),
    layout=st.sampled_from(LAYOUTS),
    gpus=st.just(()) | st.tuples(st.integers(GPU_RESERVE, GPU_RESERVE + 100 * MIB)),
    reserve=st.none() | st.integers(0, GIB),
)


ways = st.sampled_from([{}, {"pinned": True}, {"streamed": True}])


def plans(demand, total, machine, way):
    """Sweep the RAM from the least that works to more than enough."""
    roomy = place(demand, replace(machine, ram=64 * GIB), **way).ram
    fixed = roomy["context"] + roomy["dense"] + (demand.table.least if demand.table else 0)
    least = machine.least_ram(fixed)
    extras = np.unique([*np.linspace(0, 1.3 * total + 2 * MIB, 20), *np.geomspace(1, total, 15)])
    return [place(demand, replace(machine, ram=least + int(n)), **way) for n in extras]


@given(demands(), machines, ways)
def test_the_hot_set_stays_in_budget_and_every_byte_is_placed_once(case, machine, way):
    (demand, total), results = case, plans(*case, machine, way)
    for plan in results:
        sizes = [size for tiers in plan.bytes.values() for size in tiers.values()]
        assert sum(sizes) == total and min(sizes) >= 0
        assert min(plan.ram.values()) >= 0 and sum(plan.ram.values()) == plan.machine.ram
        for group in plan.bytes.keys() - {"idle"}:
            assert plan.bytes[group]["ram"] <= plan.ram[group]
        on_gpu = sum(tiers["gpu"] for tiers in plan.bytes.values())
        assert on_gpu <= plan.offload.size <= max(sum(machine.gpus) - GPU_RESERVE, 0)
        if demand.experts:
            assert len(set(plan.hot_experts)) == len(plan.hot_experts)
            assert sizes_of(demand.experts)[plan.hot_experts].sum() == plan.bytes["experts"]["ram"]
    assert not results[-1].is_cold("experts")


@given(demands(), machines, ways)
def test_more_ram_never_gives_a_worse_forecast(case, machine, way):
    speeds = np.array([plan.forecast.tokens_per_second for plan in plans(*case, machine, way)])
    assert (speeds[1:] >= speeds[:-1] * (1 - 1e-9)).all()


def simple(usage=None, table=None):
    """100 MB dense, and 2 layers of 10 experts of 10 MB, of which a token uses one."""
    tensors = [TensorSpec("output.weight", (250, 100_000), F32)]
    tensors += [TensorSpec(f"blk.{i}.ffn_up_exps.weight", (250, 10_000, 10), F32) for i in range(2)]
    model = header_only(tensors, block_count=2, expert_count=10, expert_used_count=1)
    return demand_of(model, usage, table, 1)


def test_the_forecast_is_the_arithmetic_of_bytes_and_bandwidth():
    layout = DriveLayout("x", "", latency_ms=4, queue_depth=2, bandwidth_mb_s=100, ram_gb_s=10)
    machine = Machine(251_000_000, replace(layout, readahead_kib=0), reserve=0)
    plan = place(simple(), machine, pinned=True)
    assert len(plan.hot_experts) == 5 and plan.ram["cold reads"] == 100_000_000
    faults = 15e6 / 4096  # one after another
    assert vars(plan.forecast.experts) == pytest.approx(
        {"bytes": 15e6, "reads": faults, "seconds": 0.15 + 0.004 * faults}
    )
    assert 1 / plan.forecast.tokens_per_second == pytest.approx(0.012 + 0.15 + 0.004 * faults)
    even = Usage("", np.ones((2, 10), int))
    plan = place(simple(even), machine, streamed=True)
    assert len(plan.hot_experts) == 15 and plan.ram["cold reads"] == 0
    forecast = plan.forecast
    assert (forecast.experts.bytes, forecast.experts.reads) == pytest.approx((5e6, 0.5))
    # Half of the arithmetic, which is the shorter, runs while the drive reads.
    assert 1 / forecast.tokens_per_second == pytest.approx(0.012 / 2 + 0.05 + 0.001)
    assert forecast.bottleneck == "experts"


def test_readahead_costs_stock_bytes_and_streaming_nothing():
    def read(kib, streamed):
        machine = Machine(251_000_000, DriveLayout("x", readahead_kib=kib), reserve=0)
        return place(simple(), machine, streamed=streamed).forecast.experts.bytes

    assert read(4096, False) > 1.5 * read(128, False) and read(4096, True) == read(128, True)


def test_ram_goes_where_it_saves_the_most_time():
    rows = 1_000_000
    table = unpaged_table_demand(TensorSpec(TABLE, (160, rows), TYPES["IQ4_NL"]), 16)
    seeking, streaming = (
        place(simple(table=table), Machine(300_000_000, layout, reserve=0), streamed=True)
        for layout in LAYOUTS[1::-1]
    )
    assert not seeking.is_cold("table") and streaming.bytes["table"]["ram"] == 0
    assert len(streaming.hot_experts) > len(seeking.hot_experts)


@pytest.mark.parametrize("reserve", [None, 0, GIB])
def test_too_little_ram_is_refused_with_the_least_that_works(reserve):
    machine = Machine(MIB, LAYOUTS[0], reserve=reserve)
    with pytest.raises(TooLittleRamError, match="for dense weights") as caught:
        place(simple(), machine)
    least = float(re.search(r"--ram-gib ([\d.]+)", str(caught.value))[1])
    place(simple(), replace(machine, ram=int(least * GIB)))
    with pytest.raises(TooLittleRamError):
        place(simple(), replace(machine, ram=int((least - 0.01) * GIB)))


@pytest.mark.parametrize(
    ("spare", "expected"), [(0, (0, 2)), (150, (3, 2)), (250, (3, 1)), (350, (3, 0))]
)
def test_the_gpu_takes_dense_weights_and_then_layers_of_experts_from_the_last(spare, expected):
    machine = Machine(GIB, LAYOUTS[0], (GPU_RESERVE + spare * 10**6,), reserve=0)
    gpu = place(simple(), machine).offload
    assert (gpu.layers, gpu.cpu_expert_layers) == expected
