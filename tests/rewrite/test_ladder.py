import itertools
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import ggufkit
from ggufkit import system
from ggufkit.container import atomic
from ggufkit.container.model import open_model
from ggufkit.quant import codec
from ggufkit.rewrite import encode
from ggufkit.units import format_size
from tests.descriptors import open_here
from tests.helpers import contents, imatrix_for, moe_model, native, refusal, run, types_of
from tests.rewrite.test_write import Killed, with_fault

RUNGS = ("Q8_0", "Q4_K_M", "Q4_K_S", "IQ2_M")


@pytest.fixture
def source(model):
    imatrix_for(model, sums=np.random.default_rng(0).random)
    return model.rename("Tiny-F16.gguf")


def ladder(source, *more):
    return run("quantize", source, *RUNGS, "--imatrix", "imatrix.gguf", "-o", "out", *more)


@pytest.mark.parametrize(
    "more",
    [(), ("--max-size", "6M"), pytest.param(("--table-type", "iq3"), marks=pytest.mark.long)],
    ids=["whole", "shards", "paged"],
)
def test_each_rung_is_what_a_run_of_its_own_writes(source, more):
    ladder(source, *more)
    Path("alone").mkdir()
    for rung in RUNGS:
        output = f"alone/Tiny-{rung}.gguf"
        run("quantize", source, rung, "--imatrix", "imatrix.gguf", "-o", output, *more)
    assert contents("out") == contents("alone")
    assert any("-00002-of-" in name for name in contents("out")) == ("--max-size" in more)


def test_the_rungs_pass_the_check_that_it_suggests(source):
    line = ladder(source).stdout.splitlines()[-1 - len(RUNGS)]
    assert line.count(native("out/Tiny-")) == len(RUNGS)
    run(*line.split()[3:], "--tokens", 64)


def test_the_source_is_read_once_and_a_shared_tensor_encoded_once(source, monkeypatch):
    read, encoded, read_at, real = [], [], system.read_at, codec.encode
    monkeypatch.setattr(system, "read_at", lambda *a: read.append(read_at(*a)) or read[-1])
    monkeypatch.setattr(codec, "encode", lambda *a: encoded.append(a[1].size) or real(*a))
    options = ggufkit.Options(imatrix="imatrix.gguf")
    ggufkit.write_ladder(ggufkit.plan_ladder(source, RUNGS, "out", options))
    assert sum(read) == source.stat().st_size
    old = open_model(source).tensors
    rungs = [types_of(f"out/Tiny-{rung}.gguf").items() for rung in RUNGS]
    wanted = [(name, kind) for rung in rungs for name, kind in rung if kind != old[name].type.name]
    assert len(set(wanted)) < len(wanted)
    assert sum(encoded) == sum(old[name].rows * old[name].width for name, _ in set(wanted))


def test_a_dry_run_gives_every_size_even_without_the_imatrix_that_it_needs(source):
    assert "needs an importance matrix" in run("quantize", source, "IQ2_XXS", "--dry-run").stderr
    shown = ladder(source, "--dry-run", "--max-size", "11M").stdout
    assert not Path("out").exists()
    ladder(source, "--max-size", "11M")
    lines = [" ".join(line.split()) for line in shown.splitlines()]
    for path in Path("out").glob("*.gguf"):
        assert f"{path} {format_size(path.stat().st_size)}" in lines


def test_a_sharded_source_and_a_rung_that_changes_nothing(source):
    run("split", source, "--max-size", "11M", "-o", "set.gguf")
    first = min(Path().glob("set-*.gguf"))
    run("quantize", first, "F16", "q4_k_m", "Q3_K", "Q3_K_M", "-o", "out")
    mains = sorted(Path("out").glob("*-00001-of-*.gguf"))
    assert [path.name.split("-")[1] for path in mains] == ["F16", "Q3_K_M", "Q4_K_M"]
    run("verify", first, *mains, "--tokens", 64)


def test_finished_shards_are_closed(monkeypatch):
    counts, write_at = [], system.write_at

    def counting(*arguments):
        counts.append(len(open_here()))
        return write_at(*arguments)

    monkeypatch.setattr(system, "write_at", counting)
    source = moe_model(widths=(8,) * 12)
    run("quantize", source, "Q8_0", "Q6_K", "Q5_1", "--max-size", "20K", "-o", "out")
    assert len(contents("out")) > 50 and max(counts) < 15


def test_plans_that_are_cut_for_a_machine_are_written_too():
    options = ggufkit.Options(ram_gib=0.0006, vram_gib=0, reserve_gib=0, ctx=16)
    plans = ggufkit.plan_ladder(moe_model(), ["Q8_0", "Q5_K_M"], "out", options)
    ggufkit.write_ladder(plans)
    assert len(plans[0].files) > 2
    run("verify", "moe.gguf", *(plan.main for plan in plans), "--skip", "behaviour")


def test_what_would_fail_is_refused_before_any_rung_is_written(source, monkeypatch):
    assert "for IQ2_M, IQ2_S needs an importance" in refusal(
        "quantize", source, *RUNGS, "-o", "out"
    )
    assert "'Q4_K_X'" in refusal("quantize", source, "Q4_K_X", "Q8_0", "-o", "out")
    assert "need a folder" in refusal("quantize", source, "Q6_K", "Q8_0", "-o", "out.gguf")
    assert "is no folder" in refusal("quantize", source, "Q6_K", "Q8_0", "-o", f"{source}/b")
    assert "is an input" in refusal("quantize", source, "Q8_0", "F16", "--force")
    room = shutil.disk_usage(".")._replace(free=source.stat().st_size)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: room)
    assert "Free some space" in refusal("quantize", source, "Q8_0", "Q6_K", "-o", "out")


def test_plans_for_different_models_are_no_ladder(source):
    plans = [*ggufkit.plan_ladder(source, "Q8_0"), *ggufkit.plan_ladder(moe_model(), "Q8_0")]
    with pytest.raises(ggufkit.UsageError, match="same model"):
        ggufkit.write_ladder(plans)


@pytest.mark.parametrize("fault", [Killed, pytest.param(KeyboardInterrupt, marks=pytest.mark.long)])
def test_after_a_fault_anywhere_a_rerun_resumes_and_completes_it(monkeypatch, fault):
    monkeypatch.setattr(os, "fsync", lambda fd: None)
    monkeypatch.setattr(atomic, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(encode, "CHUNK_VALUES", 1 << 16)
    job, options = ggufkit.Job(force=True, threads=2), ggufkit.Options(max_size="2M")
    plans = ggufkit.plan_ladder(moe_model(), ["Q4_K_M", "Q4_K_S", "F16"], "out", options, job)

    def write():
        ggufkit.write_ladder(plans, job)

    total, whole = with_fault(monkeypatch, 10**6, fault, write), contents("out")
    rests = []
    for step in itertools.islice(range(total), 3, None, total // 15):
        shutil.rmtree("out")
        assert with_fault(monkeypatch, step, fault, write) is None
        rests.append(with_fault(monkeypatch, 10**6, fault, write))
        assert contents("out") == whole, step
    assert rests[-3] < total / 3
