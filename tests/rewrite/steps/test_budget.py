import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ggufkit
from ggufkit.container.model import open_model
from ggufkit.container.roles import TABLE
from ggufkit.container.types import TYPES
from ggufkit.quant.formats import NEED_IMATRIX
from scripts import qwen_shapes
from tests.helpers import (
    FIXTURE,
    cluster,
    floats,
    imatrix_for,
    listing,
    moe_model,
    parts_of,
    put,
    quantized,
    refusal,
    run,
    run_json,
    tensor_bytes,
    types_of,
    write_gguf,
)  # fmt: skip

TABLE_BYTES = open_model(FIXTURE).tensors[TABLE].nbytes
BARE = ("--reserve-gib", 0, "--ctx", 1)


def planned(model=FIXTURE, **options):
    return ggufkit.plan_repack(model, "out.gguf", ggufkit.Options(**options))


def size_of(path):
    return Path(path).stat().st_size


@settings(max_examples=15)
@given(
    st.lists(st.integers(2_900_000, 10_000_000), min_size=2, max_size=4, unique=True).map(sorted),
    st.sampled_from([{}, {"max_size": "11M"}, {"target": "t.toml"}, {"tensor_type": "attn=Q8_0"}]),
)
def test_the_cap_holds_and_a_larger_budget_never_predicts_a_worse_model(sizes, options):
    put("t.toml", "fused = false")
    plans = ggufkit.plan_ladder(
        FIXTURE, folder="out", options=ggufkit.Options(**options), size=sizes
    )
    for size, plan in zip(sizes, plans, strict=True):
        assert sum(file.size for file in plan.files) - TABLE_BYTES == plan.choice["size"] <= size
    losses = [plan.choice["kl_divergence"] for plan in plans]
    assert losses == sorted(losses, reverse=True)


def test_a_size_is_nearly_filled_and_the_table_is_said_not_to_count(model):
    said = run("quantize", "--size", "3M").stdout
    assert 0.99 * 3e6 < size_of("model-quantize.gguf") - TABLE_BYTES <= 3e6
    assert "The n-gram table does not count" in said and "by role alone" in said
    assert not NEED_IMATRIX.intersection(types_of("model-quantize.gguf").values())
    run("verify", model, "model-quantize.gguf")


@pytest.mark.parametrize("table_type", ["Q4_0", "iq3", "keep"])
def test_with_a_type_the_table_counts_in_whatever_files_it_takes(table_type):
    cap = 13_000_000 if table_type == "keep" else 5_500_000
    said = run(
        "quantize", FIXTURE, "--size", cap, "--table-type", table_type, "-o", "o.gguf"
    ).stdout
    total = sum(size_of(name) for name in listing() if not name.endswith(".json"))
    assert "table counts" in said and 0.98 * cap < total <= cap


def test_the_files_of_a_paged_table_count_only_if_asked(model):
    paged = cluster(model, "paged.gguf")
    assert 0.98 * 3.5e6 < planned(paged, size="3.5M").files[0].size <= 3.5e6
    plan = planned(paged, size="14M", table_type="keep")
    assert 0.98 * 14e6 < sum(file.size for file in plan.files) == plan.choice["size"] <= 14e6


def test_bits_per_weight_are_of_the_whole_file():
    run("quantize", moe_model(), "--bpw", 4.2, "-o", "o.gguf")
    weights = sum(np.prod(tensor.shape) for tensor in open_model(Path("moe.gguf")).tensors.values())
    assert 4.1 < 8 * size_of("o.gguf") / weights <= 4.2


@pytest.mark.parametrize(("flag", "more"), [("--size", ()), ("--bpw", ()), ("--ram-gib", BARE)])
def test_a_budget_that_cannot_be_met_is_refused_with_the_least_that_can(flag, more):
    if flag == "--ram-gib":
        qwen_shapes.write("moe.gguf")
    else:
        moe_model()
    least = re.search(rf"works is {flag} (\d+(?:\.\d+)?)(\w*)", refusal("quantize", flag, 1, *more))
    run("quantize", flag, least[1] + least[2], *more, "--dry-run")
    refusal("quantize", flag, f"{0.99 * float(least[1]):.2f}{least[2]}", *more)


def test_the_least_size_has_a_name_and_a_loss_too_large_gets_a_warning():
    result = run(
        "quantize", FIXTURE, "--size", "least", "--imatrix", imatrix_for(FIXTURE), "--dry-run"
    )
    assert "too much to be worth having" in result.stderr and "IQ1_S" in result.stdout
    assert "worth" not in run("quantize", FIXTURE, "--size", "5M", "--dry-run").output


def test_named_types_targets_and_row_widths_are_honoured():
    put("old.toml", 'rejected_types = ["Q4_K", "IQ4_XS", "F16"]\nfused = false')
    rules = ("ple_key=Q8_0", "ple_value=Q4_K")
    plan = planned(size="3.2M", tensor_type=rules, target="old.toml")
    assert plan.types["blk.0.ple_key.weight"] == "Q8_0" and "blk.0.attn_gate.weight" in plan.types
    ggufkit.write(planned(size="3.2M", tensor_type="ple_key=keep"))
    assert not {"Q4_K", "IQ4_XS", "F16"} & {kind for n, kind in plan.types.items() if n != TABLE}
    assert types_of("out.gguf")["blk.0.ple_key.weight"] == "F16"
    run("validate", "out.gguf")


def test_a_quantized_source_is_copied_where_it_gets_no_smaller():
    source = quantized(FIXTURE, "Q4_K", output="q.gguf")
    run("quantize", "q.gguf", "--size", size_of("q.gguf") - TABLE_BYTES - 100_000, "-o", "o.gguf")
    pairs = [(old, open_model(Path("o.gguf")).tensors[n]) for n, old in source.tensors.items()]
    changed = [(old, new) for old, new in pairs if tensor_bytes(old) != tensor_bytes(new)]
    assert 0 < len(changed) < 20 and all(new.type.bits < old.type.bits for old, new in changed)
    result = run("quantize", "q.gguf", "--size", size_of("q.gguf") - TABLE_BYTES, "-o", "same.gguf")
    assert "changes no type" in result.stderr and "exact" in result.stdout


def test_bits_go_to_the_tensor_whose_important_columns_are_rounded_worst():
    metadata, tensors = parts_of(moe_model(widths=(64,) * 8))
    names = [f"blk.{block}.ffn_up_exps.weight" for block in (3, 4)]
    heavy = np.random.default_rng(0).standard_normal((8, 64, 256))
    heavy[..., :128] *= 10
    write_gguf("moe.gguf", metadata, tensors | dict.fromkeys(names, floats(heavy)))
    metadata, entries = parts_of(imatrix_for("moe.gguf"))
    for name, halves in zip(names, ((100, 1), (1, 100)), strict=True):
        entries[f"{name}.in_sum2"] = floats(np.tile(np.repeat(halves, 128), (8, 1)))
    types = planned("moe.gguf", bpw=5, imatrix=write_gguf("i.gguf", metadata, entries)).types
    assert TYPES[types[names[0]]].bits > TYPES[types[names[1]]].bits + 1


@pytest.mark.parametrize("vram", [0, 12])
def test_for_a_machine_it_is_the_largest_whose_experts_the_planner_keeps_resident(vram):
    qwen_shapes.write("qwen.gguf")
    machine = {"ram_gib": 56, "vram_gib": vram}
    plan = planned("qwen.gguf", fit=True, **machine)
    qwen_shapes.write_hollow("out.gguf", plan.tasks[0].metadata, plan.tasks[0].tensors)
    placement = ggufkit.advise("out.gguf", layout="nvme", **machine).placement
    assert len(plan.files) == 1 and not placement.is_cold("experts")
    assert plan.choice["size"] > (46 + vram * 0.75) * 2**30 and "llama-server" in plan.launch


def test_plan_offers_the_size_that_fits_with_its_loss_and_the_command_makes_it():
    moe_model(widths=(512,) * 6)
    machine = ("--ram-gib", 0.008, "--vram-gib", 0, *BARE)
    remedy = next(r for r in run_json("plan", *machine)["remedies"] if r["id"] == "quantize")
    assert re.search(r"[67]\.\d MiB of weights, which would fit.*KL divergence", remedy["summary"])
    run(*remedy["commands"][0][1:], "-o", "o.gguf")
    assert run_json("plan", "o.gguf", *machine)["bytes"]["experts"]["storage"] == 0


def test_sizes_and_types_make_one_ladder_with_the_bytes_of_single_runs():
    run(
        "quantize",
        moe_model(),
        "Q8_0",
        "--size",
        "600KiB",
        "--size",
        "500K",
        "--bpw",
        3.5,
        "-o",
        "r",
    )
    names = {name for name in listing("r") if name.endswith(".gguf")}
    assert names == {f"moe-{label}.gguf" for label in ("Q8_0", "600KiB", "500K", "3.5bpw")}
    run("quantize", "moe.gguf", "--size", "600KiB", "-o", "one.gguf")
    assert Path("one.gguf").read_bytes() == Path("r/moe-600KiB.gguf").read_bytes()


def test_a_dry_run_prints_the_choice_and_writes_only_the_types():
    said = run(
        "quantize", FIXTURE, "--size", "3M", "--dry-run", "--write-types", "types.txt"
    ).stdout
    assert list(listing()) == ["types.txt"] and re.search(r"ffn_up_exps +\w+ +\d", said)
    run("quantize", FIXTURE, "a.gguf", "--size", "3M", "--write-types", "types.txt")
    assert "exists" in refusal("quantize", FIXTURE, "--size", "4M", "--write-types", "types.txt")
    run(*shlex.split("repack --tensor-type-file types.txt -o b.gguf"), FIXTURE)
    assert types_of("a.gguf") == types_of("b.gguf")


def test_what_makes_no_sense_is_refused(model):
    assert "Missing argument TYPE" in refusal("quantize")
    assert "is not a size" in refusal("quantize", "--size", "big")
    assert "needs --ram-gib" in refusal("quantize", "--size", "3M", "--vram-gib", 8)
    assert "--pure has no effect" in refusal("quantize", "--size", "3M", "--pure")
    assert "one TYPE or one budget" in refusal("quantize", "Q8_0", "--bpw", 4, "--write-types", "t")
    assert "is an input or" in refusal("quantize", "--bpw", 6, "--write-types", model, "--force")
    assert "another name" in refusal(
        "quantize", "--bpw", 6, "--write-types", "o.gguf", "-o", "o.gguf"
    )
    with pytest.raises(ggufkit.UsageError, match="cannot both"):
        planned(size="3M", type="Q4_K")


def test_each_rung_takes_the_options_that_suit_it():
    words = ("Q4_K_M", "--pure", "--bpw", 4, "--ram-gib", 8, "--ctx", 512, "--dry-run")
    assert "moe-8GiB-RAM.gguf" in run("quantize", moe_model(), *words).stdout
