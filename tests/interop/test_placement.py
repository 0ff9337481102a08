import os
import re
import shlex
from pathlib import Path

import numpy as np
import pytest

import oracles
from ggufkit.container.model import open_model
from ggufkit.llamacpp.context import context_bytes
from ggufkit.table.profile import read_profile
from oracles import llama_cpp, models
from tests.helpers import CALIBRATION, FIXTURE, run, run_json
from tests.interop.programs import BRIDGE, run_line
from tests.rotation import llama


def launch_line(printed):
    return re.search(r"Run it.*?: +(.*)", printed)[1]


@pytest.mark.slow
def test_the_runners_counts_are_llama_imatrixs():
    model = models.gguf("granite")
    Path("text").write_text(CALIBRATION.read_text()[:5000])  # two chunks, and a part of a third
    oracles.run(llama_cpp.tool("imatrix"), "-m", model, "-f", "text", "-c", 512, "-o", "i.gguf")
    run("profile", model, "--imatrix", "i.gguf", "-o", "theirs")
    run("profile", model, "--corpus", "text", "--experts", "-o", "ours")
    theirs, ours = (read_profile(Path(name)).experts.counts for name in ("theirs", "ours"))
    assert ours.sum() == theirs.sum() == 1024 * 24 * 8
    assert np.abs(ours - theirs).sum() <= 0.02 * theirs.sum()


def test_a_split_of_granite_gives_the_same_logits_and_its_launch_lines_run(tokens):
    model, machine = models.gguf("granite"), ("--ram-gib", 1, "--reserve-gib", 0.1, "--ctx", 512)
    Path("slow").mkdir()
    printed = run(
        "split",
        model,
        *machine,
        "--imatrix",
        models.imatrix("granite"),
        "--cold-dir",
        "slow",
        "-o",
        "g.gguf",
    ).stdout
    first = Path("g-00001-of-00003.gguf")
    assert (
        llama_cpp.logits(first, tokens[:16]).tobytes()
        == llama_cpp.logits(model, tokens[:16]).tobytes()
    )
    cache = run_json("inspect", first)["plan"]["ram"]["experts"]
    line = launch_line(printed).replace(" -- ", " --stats -- ")
    assert "--no-repack" in run_line(line)
    output = run_line(line.replace("llama-server", "llama-completion -p It -n 4 -no-cnv"))
    assert f"in a cache of {cache / 2**20:.1f} MiB" in output
    assert float(re.search(r"warmed +([\d.]+)", output)[1]) > 0
    run_line(launch_line(run("pin", first, "--warm").stdout))


@pytest.mark.parametrize("ram", [0.005, 32])
@pytest.mark.parametrize(
    "options", [(), ("--cluster-ngrams", "--corpus", CALIBRATION)], ids=["standard", "paged"]
)
def test_every_line_that_split_and_plan_print_runs(synthetic, tokens, ram, options, monkeypatch):
    Path("home").mkdir()
    monkeypatch.setenv("HOME", str(Path("home").absolute()))
    model = synthetic["qwen"]
    machine = ("--ram-gib", ram + 0.05, "--reserve-gib", 0, "--ctx", 256, "--layout", "hdd")
    run_line(launch_line(run("split", model, *machine, *options, "-o", "s.gguf").stdout))
    first = min(Path().glob("s-*.gguf"))
    served = llama_cpp.logits(first, tokens[:32], launcher=BRIDGE)
    assert served.tobytes() == llama_cpp.logits(model, tokens[:32]).tobytes()
    advice = run_json("plan", first, *machine, "--vram-gib", 0)
    run_line(shlex.join(advice["launch"]))
    for remedy in advice["remedies"]:
        for words in remedy["commands"]:
            run_line(shlex.join(words))
        for path in Path().glob("s-split*"):
            path.unlink()


@pytest.mark.parametrize("build", [llama_cpp.tool, llama_cpp.older_tool], ids=["current", "9222"])
@pytest.mark.parametrize("gpu", [("--vram-gib", "2.5,2.5"), ("--unified",)], ids=["two", "unified"])
def test_the_lines_for_a_gpu_run_in_the_build_on_the_path(build, gpu, monkeypatch):
    server = build("server")
    monkeypatch.setenv("PATH", f"{server.parent}:{os.environ['PATH']}")
    ram = 3.2 if "--unified" in gpu else 1
    machine = ("--ram-gib", ram, *gpu, "--reserve-gib", ram - 0.6, "--ctx", 256)
    machine += ("--system", "linux")
    advice = run_json("plan", models.gguf("granite"), *machine)
    assert advice["gpu_layers"] and ("-ngl" in advice["launch"]) == ("--unified" in gpu)
    assert ("--load-mode" in advice["launch"]) == (build is llama_cpp.tool)
    for words in (advice["launch"], advice["remedies"][0]["commands"][0]):
        line = shlex.join(words).replace("llama-server", str(server))
        assert "listening on" in run_line(f"{line} --no-warmup")


@pytest.mark.parametrize("build", [llama_cpp.tool, llama_cpp.older_tool], ids=["current", "9222"])
def test_a_build_that_lacks_a_models_architecture_is_named(build, monkeypatch):
    monkeypatch.setenv("PATH", f"{build('server').parent}:{os.environ['PATH']}")
    older = build is llama_cpp.older_tool
    assert ("lacks the architecture qwen4exp" in run("plan", FIXTURE).stderr) == older
    run("quantize", llama(), "Q8_0", "--rotate", "-o", "rotated.gguf")
    assert ("lacks rotated weights" in run("plan", "rotated.gguf").stderr) == older
    ranking = run_json("plan", FIXTURE, models.gguf("smollm2"))["ranking"]
    assert [bool(each["problem"]) for each in ranking] == [False, older]


def test_the_two_commands_work_as_typed_and_the_result_runs(model):
    run_line("ggufkit repack --cluster-ngrams model.gguf")
    line = launch_line(run_line("ggufkit split --ram-gib 32"))
    assert line.startswith("ggufkit exec")
    run_line(line)
    prompt = 'llama-completion -p "It was" -n 12 --temp 0 -no-cnv'
    assert run_line(f"ggufkit exec . -- {prompt} 2> log") == run_line(
        f"{prompt} -m model.gguf 2> log"
    )


@pytest.mark.parametrize("name", ["granite", "fixture"])
def test_the_context_takes_what_llama_cpp_allocates(name):
    model = FIXTURE if name == "fixture" else models.gguf(name)
    log = oracles.run(
        llama_cpp.tool("completion"), "-m", model, "-c", 16384, "-p", "It", "-n", 1, "-no-cnv", "-v"
    )
    sizes = dict.fromkeys(
        re.findall(r"(llama_kv_cache|llama_memory_recurrent): size = +([\d.]+) MiB", log)
    )
    allocated = sum(float(size) for _, size in sizes) * 2**20
    assert sum(context_bytes(open_model(model), 16384)) == pytest.approx(allocated, rel=0.02)
