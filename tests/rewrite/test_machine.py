import json
import shutil
from pathlib import Path

import pytest

from ggufkit import system
from ggufkit.container.metadata import text
from ggufkit.container.model import open_model, shard_paths, split_keys
from ggufkit.container.tensors import TABLE, group_of
from ggufkit.rewrite import layout
from tests.helpers import (
    HELD_OUT,
    cluster,
    contents,
    imatrix_for,
    moe_model,
    parts_of,
    refusal,
    run,
    run_json,
    table_files,
    with_changes,
    write_gguf,
)  # fmt: skip

BARE = ("--reserve-gib", 0, "--ctx", 16)


def split(model, ram, *options, output="out"):
    printed = run("split", model, "--ram-gib", ram, *BARE, *options, "-o", f"{output}.gguf").stdout
    return open_model(min(Path().glob(f"{output}-0*.gguf"))), printed


def groups_by_shard(model):
    return [{group_of(tensor.name) for tensor in shard.tensors} for shard in model.shards]


def tight(model):
    """Return the GiB of RAM that hold the dense weights and a little more."""
    ram = run_json("plan", model, "--ram-gib", 1, "--vram-gib", 0, *BARE)["ram"]
    return (ram["dense"] + ram["context"] + 1_200_000) / 2**30


def test_a_standard_model_becomes_metadata_hot_cold_and_table(model):
    out, printed = split(model, tight(model))
    assert groups_by_shard(out) == [set(), {"dense"}, {"experts"}, {"table"}]
    line = f"ggufkit exec {out.path} --stream cache -- llama-server -c 16\n"
    assert "a standard model" in printed and line in printed
    plan = json.loads(out.keys.text("ggufkit.plan"))
    assert plan["version"] == 1 and plan["bytes"] == run_json("inspect", out.path)["plan"]["bytes"]
    assert "identical logits" in run("verify", model, out.path, "--tokens", 64).stdout
    run("restore", out.path, "-o", "back")
    assert contents("back") == {"model.gguf": model.read_bytes()}


def test_a_first_releases_plan_opens_although_the_model_now_seems_to_need_more(model):
    out, _ = split(model, tight(model))
    plan = json.loads(out.keys.text("ggufkit.plan"))
    plan["machine"]["ram"] //= 2
    older = {name: value for name, value in plan.items() if name != "server"}
    for name, each in (("now.gguf", plan), ("older.gguf", older)):
        with_changes(parts_of(model), {"ggufkit.plan": text(json.dumps(each))}, path=name)
    assert "does not fit it" in run("inspect", "now.gguf").stderr
    assert "now seems to need" in run("inspect", "older.gguf").stderr
    assert run_json("inspect", "older.gguf")["plan"]["machine"]["ram"] > plan["machine"]["ram"]


def test_experts_that_all_fit_or_lie_on_the_gpu_are_hot_and_mtp_blocks_cold():
    model = moe_model(mtp=1)
    out, _ = split(model, 1)
    assert {t.name[:5] for t in out.shards[2].tensors} == {"blk.2"}
    out, _ = split(model, 0.0003, "--vram-gib", 2.0015, output="gpu")
    plan = run_json("inspect", out.path)["plan"]
    assert (plan["gpu_layers"], plan["cpu_expert_layers"]) == (4, 1)
    assert {t.name[:5] for t in out.shards[2].tensors} == {"blk.0", "blk.2"}


def test_the_two_commands_work_exactly_as_typed(model):
    run("repack", "--cluster-ngrams", "model.gguf")
    result = run("split", "--ram-gib", 32)
    assert "using model-repack.gguf" in result.stderr
    assert "ggufkit exec model-repack-split-00001-of-00002.gguf -- llama-server" in result.stdout
    run("verify", model, *Path().glob("model-repack-split-*.gguf"), "--tokens", 64)


def test_a_paged_table_is_cut_at_the_budget_alone_or_in_the_same_pass(model):
    ram = tight(model) + 0.006
    first = cluster(model, "first.gguf", "--hot-gib", 0)
    for name, source, options in (
        ("a", first, ()),
        ("b", model, ("--cluster-ngrams", "--corpus", HELD_OUT)),
    ):
        Path("fine.toml").write_text("latency_ms = 10\nqueue_depth = 1\nbandwidth_mb_s = 100")
        out, _ = split(source, ram, "--layout", "fine.toml", *options, output=name)
        plan, files = json.loads(out.keys.text("ggufkit.plan")), table_files(out.path)
        assert 0 < files.paging.hot_rows < files.paging.stored_rows
        assert files.headers[0].file_size == plan["ram"]["table"] and plan["ram"]["unused"] >= 0
        run("verify", model, out.path, "--skip", "behaviour")


def test_types_and_a_layouts_page_size_and_cap_apply_in_the_same_pass(model):
    Path("mine.toml").write_text(
        "latency_ms = 1\nqueue_depth = 1\nbandwidth_mb_s = 9\n"
        "page_size = 16384\nmax_profiled_rows = 999"
    )
    options = ("--cluster-ngrams", "--corpus", HELD_OUT, "--table-type", "iq3", "--type", "int4")
    out, _ = split(model, 1, "--layout", "mine.toml", *options)
    paging, plan = table_files(out.path).paging, json.loads(out.keys.text("ggufkit.plan"))
    assert (paging.page_size, paging.cold_type.name) == (
        16384,
        "IQ3_S",
    ) and paging.profiled_rows <= 999
    assert (
        plan["bytes"]["experts"]["ram"]
        == run_json("inspect", out.path)["groups"]["experts"]["size"]
    )
    run("verify", model, out.path, "--skip", "behaviour")
    run("quantize", out.path, "iq3", "-o", "later.gguf")
    assert run_json("inspect", min(Path().glob("later-*.gguf")))["plan"] is None


def test_the_cut_between_two_types_stays_so_that_the_split_is_exact(model):
    mixed = cluster(model, "mixed.gguf", "--table-type", "iq3", "--hot-type", "Q8_0")
    out, printed = split(mixed, 1)
    assert "The change is exact" in printed
    assert table_files(out.path).paths[1].samefile(table_files(mixed).paths[1])


def test_source_shards_that_fit_the_plan_are_linked(model):
    ram = tight(model)
    first, _ = split(model, ram, output="first")
    again, printed = split(first.path, ram, "--layout", "hdd")
    assert printed.count("linked") == 3
    assert all(
        a.path.samefile(b.path) for a, b in zip(first.shards[1:], again.shards[1:], strict=True)
    )


def test_a_release_keeps_its_shard_count_so_that_its_table_is_linked(model):
    metadata, tensors = parts_of(model)
    table = tensors.pop(TABLE)
    names, paths = list(tensors), shard_paths(Path("release.gguf"), 5)
    groups = [[], names[::3], names[1::3], names[2::3], [TABLE]]
    for i, (path, group) in enumerate(zip(paths, groups, strict=True)):
        keys = (metadata if i == 0 else {}) | split_keys(i, 5, len(names) + 1)
        write_gguf(path, keys, {name: (tensors | {TABLE: table})[name] for name in group})
    out, _ = split(paths[0], tight(model))
    assert out.shards[-1].path.samefile(paths[-1])
    assert groups_by_shard(out) == [set(), {"dense"}, {"dense"}, {"experts"}, {"table"}]
    run("verify", model, out.path, "--skip", "behaviour")


def test_the_table_is_read_once(model, monkeypatch):
    ram, real, sizes = tight(model), system.read_at, []
    monkeypatch.setattr(layout, "SAMPLE_BYTES", 1 << 17)  # as small a share as of a real model
    monkeypatch.setattr(system, "read_at", lambda *a: sizes.append(real(*a)) or sizes[-1])
    out, _ = split(model, ram)
    sampled = sum(min(tensor.nbytes, 1 << 16) for tensor in out.tensors.values())
    again = sum(sizes) - sampled - model.stat().st_size
    assert again < 1.1 * sum(shard.file_size for shard in out.shards[1:3])


def test_max_size_still_caps_every_shard():
    out, _ = split(moe_model(), 0.001, "--max-size", "1100K")
    assert len(out.shards) > 4 and max(shard.file_size for shard in out.shards) <= 1_100_000
    assert all(len(groups) <= 1 for groups in groups_by_shard(out))


@pytest.mark.parametrize("options", [(), ("--cluster-ngrams", "--corpus", HELD_OUT)])
def test_cold_files_go_to_another_folder_and_the_model_opens_from_its_first_shard(model, options):
    Path("slow").mkdir()
    for more in ((), ("--force", "--set", "general.name=again")):
        out, _ = split(model, tight(model), "--cold-dir", "slow", *options, *more)
        links = {path.resolve().name for path in Path().iterdir() if path.is_symlink()}
        assert links == set(contents("slow")) and len(links) == 2
        run("verify", model, out.path, "--skip", "behaviour")
    shutil.rmtree("slow")
    assert "missing" in run("validate", out.path, code=1).stdout


def test_pinning_is_suggested_only_where_the_bridge_cannot_stream(monkeypatch):
    model = moe_model(widths=(64,) * 24)
    imatrix = imatrix_for(model, counts=[9000, 9000, 1, 1, 1, 1, 1, 1])
    printed = split(model, 0.005, "--imatrix", imatrix, output="here")[1]
    assert "--stream cache" in printed and "ggufkit pin" not in printed
    monkeypatch.setattr("ggufkit.bridge.library.obstacle", lambda: "no compiler")
    assert "ggufkit pin out-00001" in split(model, 0.005, "--imatrix", imatrix)[1]
    assert "ggufkit pin" not in split(model, 0.04, output="roomy")[1]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (("--ram-gib", 1), "The least that works is --ram-gib 2.1"),
        (("--ram-gib", "nan"), "is no amount"),
        ((), "Give --ram-gib"),
        (("--max-size", "1G", "--cold-dir", "."), "--ram-gib. Add it"),
        (("--ram-gib", 8, "--cold-dir", "nowhere"), "nowhere does not exist"),
        (("--ram-gib", 8, "--layout", "tape"), "hdd, nfs, nvme, sata"),
    ],
)
def test_a_split_that_cannot_be_made_is_refused(toy, options, words):
    assert words in refusal("split", toy, *options)
