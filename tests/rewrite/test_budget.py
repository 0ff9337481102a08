import re
from pathlib import Path

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ggufkit
from ggufkit import shell
from ggufkit.container.metadata import text, u32
from ggufkit.container.model import open_model
from ggufkit.container.tensors import TABLE
from ggufkit.container.types import TYPES
from ggufkit.llamacpp.targets import load_target
from ggufkit.quant.formats import NEED_IMATRIX
from scripts import qwen_shapes
from tests.helpers import (
    FIXTURE,
    cluster,
    dense_parts,
    floats,
    imatrix_for,
    listing,
    moe_model,
    parts_of,
    patch,
    put,
    quantized,
    refusal,
    run,
    run_json,
    tensor_bytes,
    types_of,
    with_changes,
    write_gguf,
)  # fmt: skip

TOKENS, UP = "token_embd.weight", "blk.1.ffn_up_exps.weight"
BARE = ("--reserve-gib", 0, "--ctx", 1)


def planned(model=FIXTURE, **options):
    return ggufkit.plan_repack(model, "out.gguf", ggufkit.Options(**options))


def size_of(path):
    return Path(path).stat().st_size


SIZES_AND_OPTIONS = (
    st.lists(st.integers(5_800_000, 15_000_000), min_size=2, max_size=4, unique=True).map(sorted),
    st.sampled_from([{}, {"max_size": "11M"}, {"target": "t.toml"}, {"tensor_type": "attn=Q8_0"}]),
)


@pytest.mark.parametrize("examples", [3, pytest.param(15, marks=pytest.mark.long)])
def test_the_cap_holds_and_a_larger_budget_never_predicts_a_worse_model(examples):
    settings(max_examples=examples)(given(*SIZES_AND_OPTIONS)(check_sizes))()


def check_sizes(sizes, options):
    put("t.toml", "fused = false")
    plans = ggufkit.plan_ladder(
        FIXTURE, folder="out", options=ggufkit.Options(**options), size=sizes
    )
    for size, plan in zip(sizes, plans, strict=True):
        assert sum(file.size for file in plan.files) == plan.choice["size"] <= size
    losses = [plan.choice["kl_divergence"] for plan in plans]
    assert losses == sorted(losses, reverse=True)


def test_a_size_holds_every_byte_that_is_written_and_is_nearly_filled(model):
    said = run("quantize", model, "--size", "6MiB", "-o", "out/").stdout
    assert 0.99 * 6 * 2**20 < sum(map(size_of, Path("out").iterdir())) <= 6 * 2**20
    found = types_of("out/model-6MiB.gguf")
    assert f"The n-gram table counts, and becomes {found[TABLE]}" in said
    assert not NEED_IMATRIX.intersection(found.values())
    run("verify", model, "out/model-6MiB.gguf", "--tokens", 64)


def test_a_size_too_small_for_the_table_is_refused_with_a_way_to_shrink_that(model):
    said = refusal("quantize", model, "--size", "4.3MiB")
    option = re.search(r"--table-type \w+", said)[0].split()
    run("quantize", model, "--size", "4.3MiB", *option, "-o", "out/")
    assert sum(map(size_of, Path("out").iterdir())) <= 4.3 * 2**20


def test_bits_per_weight_count_the_tables_bytes_and_weights(model):
    weights = sum(np.prod(tensor.shape) for tensor in open_model(model).tensors.values())
    assert 5.9 < 8 * planned(bpw=6).files[0].size / weights <= 6


@pytest.mark.parametrize("table_type", ["Q4_0", "iq3", "keep"])
def test_with_a_type_the_table_counts_in_whatever_files_it_takes(table_type):
    cap = 13_000_000 if table_type == "keep" else 5_500_000
    said = run(
        "quantize", FIXTURE, "--size", cap, "--table-type", table_type, "-o", "o.gguf"
    ).stdout
    total = sum(size_of(name) for name in listing() if not name.endswith(".json"))
    assert "table counts" in said and 0.98 * cap < total <= cap


def test_the_files_of_a_paged_table_count(model):
    paged = cluster(model, "paged.gguf")
    assert "includes the n-gram table" in refusal("quantize", paged, "--size", "6M")
    plan = planned(paged, size="14M")
    assert 0.98 * 14e6 < sum(file.size for file in plan.files) == plan.choice["size"] <= 14e6


def test_bits_per_weight_are_of_the_whole_file():
    run("quantize", moe_model(), "--bpw", 4.2, "-o", "o.gguf")
    weights = sum(np.prod(tensor.shape) for tensor in open_model(Path("moe.gguf")).tensors.values())
    assert 4.05 < 8 * size_of("o.gguf") / weights <= 4.2


@pytest.mark.parametrize(
    ("flag", "more"),
    [("--size", ()), ("--bpw", ()), pytest.param("--ram-gib", BARE, marks=pytest.mark.long)],
)
def test_a_budget_that_cannot_be_met_is_refused_with_the_least_that_can(flag, more):
    if flag == "--ram-gib":
        qwen_shapes.write("moe.gguf")
    else:
        moe_model()
    least = re.search(rf"works is {flag} (\d+(?:\.\d+)?)(\w*)", refusal("quantize", flag, 1, *more))
    run("quantize", flag, least[1] + least[2], *more, "--dry-run")
    refusal("quantize", flag, f"{0.99 * float(least[1]):.2f}{least[2]}", *more)


def test_too_little_ram_is_refused_with_the_least_that_works():
    said = refusal("quantize", moe_model(), "--ram-gib", 0.0001, *BARE)
    run(
        "quantize",
        "--ram-gib",
        re.search(r"works is --ram-gib ([\d.]*\d)", said)[1],
        *BARE,
        "--dry-run",
    )


def test_the_least_size_has_a_name_and_a_loss_too_large_gets_a_warning():
    result = run(
        "quantize", FIXTURE, "--size", "least", "--imatrix", imatrix_for(FIXTURE), "--dry-run"
    )
    assert "too much to be worth having" in result.stderr and "IQ1_S" in result.stdout
    assert "worth" not in run("quantize", FIXTURE, "--size", "8M", "--dry-run").output


def narrow_model(architecture):
    """Write a model whose rows of 64 fit no type between Q2_0 and four bits."""
    metadata, _ = dense_parts(architecture)
    random = np.random.default_rng(0)
    names = (f"blk.{block}.ffn_up.weight" for block in range(8))
    tensors = {name: floats(random.standard_normal((2048, 64))) for name in names}
    return write_gguf(f"{architecture}.gguf", metadata, tensors)


def test_a_budget_keeps_to_the_types_of_the_older_llama_cpp_that_has_the_architecture():
    older = load_target("llama.cpp-b9222")
    least = planned(narrow_model("llama"), size="least").types
    assert all(older.accepts(TYPES[kind]) for kind in least.values())
    assert "--target llama.cpp would" in refusal("quantize", "llama.gguf", "--bpw", 3.5)
    assert "Q2_0" in planned(narrow_model("kimi-k3"), bpw=3.5).types.values()
    assert "Q2_0" in planned(size="least", target="llama.cpp").types.values()


def test_a_budget_that_encodes_leaves_no_fp8_tensor_for_an_older_llama_cpp():
    metadata, tensors = parts_of(narrow_model("llama"))
    values = np.random.default_rng(0).integers(0x20, 0x40, 2048 * 64, np.uint8).tobytes()
    write_gguf("fp8.gguf", metadata, dict.fromkeys(tensors, ("F8_E4M3", (64, 2048), values)))
    assert "F8_E4M3" not in planned("fp8.gguf", bpw=8).types.values()
    assert planned("fp8.gguf", bpw=12).exact


def test_a_sized_file_declares_a_file_type_only_if_it_has_one_type():
    source = with_changes(parts_of(moe_model()), {"general.file_type": u32(0)}, path="m.gguf")
    run("quantize", source, "--bpw", 5, "--size", "least", "--bpw", 9, "-o", "out")
    assert "general.file_type" not in parts_of("out/m-5bpw.gguf")[0]
    assert parts_of("out/m-least.gguf")[0]["general.file_type"] == u32(10)  # Q2_K


@pytest.mark.parametrize("goal", [("--bpw", 5), ("Q4_K_M",)])
def test_the_imatrix_is_recorded_as_llama_quantize_does_but_for_the_names_of_files(goal):
    stale = {"quantize.imatrix.dataset": text("/home/secret/old.txt")}
    source = with_changes(parts_of(moe_model()), stale, path="m.gguf")
    keys = {"imatrix.datasets": text("/home/secret/chats.txt"), "imatrix.chunk_count": u32(7)}
    imatrix = with_changes(parts_of(imatrix_for(source)), keys, path="secret.gguf")
    run("quantize", source, *goal, "--imatrix", imatrix, "-o", "o.gguf")
    found = open_model(Path("o.gguf")).keys.under("quantize.imatrix")
    assert (found.integer("entries_count"), found.integer("chunks_count")) == (9, 7)
    assert found.text("file") and found.text("dataset")
    assert b"secret" not in Path("o.gguf").read_bytes()


def test_tensors_that_the_imatrix_lacks_are_named_and_get_types_that_need_none():
    metadata, entries = parts_of(imatrix_for(moe_model()))
    write_gguf("gap.gguf", metadata, {n: e for n, e in entries.items() if not n.startswith(UP)})
    said = run("quantize", "moe.gguf", "--size", "least", "--imatrix", "gap.gguf", "-o", "o.gguf")
    found = types_of("o.gguf")
    assert f"nothing for {UP}" in said.stderr
    assert (found[UP], found[UP.replace("1", "0")]) == ("Q2_K", "IQ1_S")


def test_a_guess_is_called_one_and_gets_no_reassuring_grade():
    said = run("quantize", moe_model(), "--bpw", 9, "--dry-run").stdout
    assert "guessed KL divergence" in said and "many times" in said
    assert not re.search("hard to tell|slight|estimated", said)


@pytest.mark.parametrize("row", [0, 77, 300])
@pytest.mark.parametrize("huge", [1e5, 3e7])
def test_one_huge_weight_in_any_row_never_ruins_its_neighbours(row, huge):
    metadata, tensors = parts_of(moe_model())
    values = np.random.default_rng(1).normal(0, 0.05, (8, 64, 256)).astype(np.float32)
    values.reshape(-1, 256)[row, 5] = huge
    write_gguf("m.gguf", metadata, tensors | {UP: floats(values)})
    assert f"{UP} holds a value" in run("quantize", "m.gguf", "--bpw", 8, "-o", "o.gguf").stderr
    tensor = next(t for t in gguf.GGUFReader("o.gguf").tensors if t.name == UP)
    written = gguf.dequantize(tensor.data, tensor.tensor_type).reshape(values.shape)
    assert written.max() == pytest.approx(huge, 0.01)
    assert np.std((written - values)[values < huge]) < 0.1 * 0.05


def test_a_nan_in_any_row_is_found_before_the_writing():
    tensor = open_model(moe_model()).tensors[UP]
    patch("moe.gguf", tensor.offset + 77 * tensor.row_bytes, np.float32("nan").tobytes())
    assert "expert 1, row 13 holds NaN" in refusal("quantize", "moe.gguf", "--bpw", 5, "--dry-run")


def test_weights_that_lie_on_one_types_grid_get_that_type():
    quantized(moe_model(), "Q4_0", "--pure", output="q.gguf")
    quantized("q.gguf", "F32", output="trained.gguf")
    assert planned("trained.gguf", bpw=5).types[UP] == "Q4_0"


def tied_model(tokens, gains):
    metadata, tensors = parts_of(moe_model())
    embeddings = np.random.default_rng(0).normal(0, 0.1, (tokens, 256))
    own = {TOKENS: floats(embeddings), "output_norm.weight": floats(gains)}
    return write_gguf("tied.gguf", metadata, tensors | own)


def test_tied_embeddings_that_are_most_of_a_model_are_not_starved():
    types = planned(tied_model(16384, np.ones(256)), bpw=5.6).types
    assert TYPES[types[TOKENS]].bits >= 5.5


def test_tied_embeddings_get_more_bits_where_the_last_norm_has_outliers():
    gains = np.ones(256)
    assert planned(tied_model(2048, gains), bpw=6.5).types[TOKENS] != "Q8_0"
    gains[:4] = 30
    assert planned(tied_model(2048, gains), bpw=6.5).types[TOKENS] == "Q8_0"


def test_named_types_targets_and_row_widths_are_honoured():
    put("old.toml", 'rejected_types = ["Q4_K", "IQ4_XS", "F16"]\nfused = false')
    rules = ("ple_key=Q8_0", "ple_value=Q4_K")
    plan = planned(size="6.2M", tensor_type=rules, target="old.toml")
    assert plan.types["blk.0.ple_key.weight"] == "Q8_0" and "blk.0.attn_gate.weight" in plan.types
    ggufkit.write(planned(size="6.8M", tensor_type="ple_key=keep"))
    assert not {"Q4_K", "IQ4_XS", "F16"} & {*plan.types.values()}
    assert types_of("out.gguf")["blk.0.ple_key.weight"] == "F16"
    run("validate", "out.gguf")


def test_a_quantized_source_is_copied_where_it_gets_no_smaller():
    source = quantized(FIXTURE, "Q4_K", output="q.gguf")
    run("quantize", "q.gguf", "--size", size_of("q.gguf") - 100_000, "-o", "o.gguf")
    pairs = [(old, open_model(Path("o.gguf")).tensors[n]) for n, old in source.tensors.items()]
    changed = [(old, new) for old, new in pairs if tensor_bytes(old) != tensor_bytes(new)]
    assert 0 < len(changed) < 20 and all(new.type.bits < old.type.bits for old, new in changed)
    result = run("quantize", "q.gguf", "--size", size_of("q.gguf"), "-o", "same.gguf")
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


def test_for_a_machine_a_gpu_makes_room_for_larger_types_with_the_experts_resident():
    source, sizes = moe_model(widths=(256,) * 4), []
    for vram in (0, 2.001):
        machine = {"ram_gib": 0.0025, "vram_gib": vram, "reserve_gib": 0, "ctx": 1}
        plan = planned(source, fit=True, **machine)
        header = qwen_shapes.write_hollow(
            f"{vram}.gguf", plan.tasks[0].metadata, plan.tasks[0].tensors
        )
        assert not ggufkit.advise(header, layout="nvme", **machine).placement.is_cold("experts")
        assert len(plan.files) == 1 and "llama-server" in plan.launch
        sizes.append(plan.choice["size"])
    assert 0.85 * 0.0025 * 2**30 < sizes[0] < sizes[1]


@pytest.mark.long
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
    assert re.search(r"[67]\.\d MiB, which would fit.*KL divergence", remedy["summary"])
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
        "quantize", FIXTURE, "--size", "6M", "--dry-run", "--write-types", "types.txt"
    ).stdout
    assert list(listing()) == ["types.txt"] and re.search(r"ffn_up_exps +\w+ +\d", said)
    run("quantize", FIXTURE, "a.gguf", "--size", "6M", "--write-types", "types.txt")
    assert "exists" in refusal("quantize", FIXTURE, "--size", "7M", "--write-types", "types.txt")
    run(*shell.split("repack --tensor-type-file types.txt -o b.gguf"), FIXTURE)
    assert types_of("a.gguf") == types_of("b.gguf")


def test_what_makes_no_sense_is_refused():
    model = moe_model(widths=(8,))
    assert "Missing argument TYPE" in refusal("quantize")
    assert "is not a size" in refusal("quantize", "--size", "big")
    assert "needs --ram-gib" in refusal("quantize", "--size", "3M", "--ctx", 8)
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
