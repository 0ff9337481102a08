"""What `exec` sets aside, against what llama.cpp logs when the same command really runs."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import ggufkit
from ggufkit import hardware
from ggufkit.container.metadata import u32
from ggufkit.llamacpp import survey
from ggufkit.units import GIB, MIB
from oracles import llama_cpp, models
from tests.helpers import FIXTURE, cluster, floats, parts_of, put, run_json, with_changes
from tests.interop import expert_models
from tests.interop.programs import free_port, use_software_gpu

_BUFFER = re.compile(r"(\S+) +(model|KV|RS|LoRA|output|compute) buffer size = +([\d.]+) MiB")
_DRAFT = "-md {granite} --spec-type draft-simple"
# Each case is a build, a program, a model, and options. NAME=VALUE is a variable, and KEY:VALUE is
# a line of config.ini. The "gpu" build is the older one, with a software device.
CASES = [
    "current server granite",
    "current completion granite -c 20000",
    "current server granite -ctk q4_0",
    "current server granite -ctk f32 -fa off -c 4096",
    "current server granite -np 3 -c 3072",
    "current server granite -ub 2048 -b 4096 -c 4096",
    f"current server granite -c 4096 {_DRAFT}",
    f"current server granite -c 4096 {_DRAFT} -ctkd q4_0",
    "current server granite -c 1024 --mmproj {projector}",
    "current server granite -c 1024 --override-kv granitemoe.expert_used_count=int:10",
    "current server granite ctx-size:12288 cache-type-k:q8_0",
    "current completion granite LLAMA_ARG_CTX_SIZE=2048 LLAMA_ARG_UBATCH=64",
    "current completion sliding -c 200000",
    "current completion sliding -c 200000 --swa-full",
    "current server fixture -np 16 -c 65536",
    "current server uneven -c 4096 --lora {lora}",
    "current server paged -c 65536",
    "older server granite -c 4096 -ctv q8_0",
    "older server granite ctx-size:2048",
    "older server granite -c 1024 --mmproj {projector}",
    "gpu server granite -c 4096",
    "gpu server granite -c 4096 -ngl 10",
    "gpu server granite -c 4096 -ngl 99 -ot exps=CPU",
    "gpu completion granite -c 4096 --n-cpu-moe 7 --no-kv-offload",
    "gpu server granite -c 4096 -dev none",
    "gpu server granite -c 4096 GGML_VK_VISIBLE_DEVICES=9",
    "gpu server granite -c 1024 --mmproj {projector} --no-mmproj-offload",
    f"gpu server granite -c 2048 -cmoe {_DRAFT} -ngld 3",
]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("survey")
    metadata, tensors = parts_of(models.projector())
    width = tensors["mm.model.fc.weight"][1][0]
    for_granite = (
        {"clip.vision.projection_dim": u32(1024)},
        {"mm.model.fc.weight": floats(np.zeros((1024, width)))},
    )
    return {
        "granite": models.quantized("granite", "Q4_K_M"),
        "projector": with_changes((metadata, tensors), *for_granite, folder / "projector.gguf"),
        "sliding": expert_models.with_biases(folder / "sliding.gguf"),
        "uneven": expert_models.uneven(folder / "uneven.gguf"),
        "fixture": FIXTURE,
        "paged": cluster(FIXTURE, folder / "paged.gguf", "--hot-gib", 0),
        "lora": expert_models.lora(folder / "lora.gguf"),
    }


def logged_in_ram(launch, build):
    """Run a launch until it has loaded, and return the MiB of RAM that it logs, by kind of buffer.

    It loads without mmap, because the size logged for a mapping includes the tensors on a GPU."""
    more = ["-v", "--warmup", *(("--load-mode", "none") if build == "current" else ("--no-mmap",))]
    serves = launch.command[0].endswith("server")
    more += ["--port", str(free_port())] if serves else ["-p", "a", "-n", "1", "-no-cnv"]
    buffers, contexts, is_real = {}, 0, False
    with subprocess.Popen(
        [*launch.command, *more], env=os.environ | launch.variables, stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace",
    ) as process:  # fmt: skip
        for line in process.stdout:
            if found := re.search(r"no_alloc += (\d)", line):  # --fit first loads with no buffers.
                is_real = found[1] == "0"
            elif "constructing llama_context" in line or "load_hparams: model size" in line:
                contexts += 1
            if is_real and (found := _BUFFER.search(line)) and found[1] != "Vulkan0":
                # A context logs its compute buffers again whenever it resizes them.
                key = (contexts, found[1]) if found[2] == "compute" else len(buffers)
                buffers[key] = "weights" if found[2] == "model" else "others", float(found[3])
            elif is_real and (found := re.search(r"load_hparams: model size: +([\d.]+)", line)):
                buffers[len(buffers)] = "weights", float(found[1])
            elif re.search("all slots are idle|sampler chain", line):
                process.kill()
                kinds = ("weights", "others")
                return {kind: sum(n for of, n in buffers.values() if of == kind) for kind in kinds}
    pytest.fail(f"it did not start: {line}")


@pytest.mark.parametrize("case", CASES)
def test_what_exec_sets_aside_is_what_llama_cpp_logs(files, monkeypatch, case):
    build, program, name, *words = case.format(**files).split()
    if build == "gpu":
        use_software_gpu(monkeypatch)
    monkeypatch.setenv("XDG_CONFIG_HOME", os.getcwd())
    configured = [word for word in words if re.fullmatch(r"[a-z-]+:\w+", word)]
    put("llama.cpp/config.ini", "".join(f"{word.replace(':', ' = ')}\n" for word in configured))
    variables = [word for word in words if re.match(r"[A-Z_]+=", word)]
    for variable in variables:
        monkeypatch.setenv(*variable.split("="))
    options = [word for word in words if word not in configured + variables]
    tool = llama_cpp.tool if build == "current" else llama_cpp.older_tool
    launch = ggufkit.plan_launch(files[name], [tool(program), *options], stream="hints")
    aside = {purpose: size / MIB for purpose, size in launch.set_aside.items()}

    logged = logged_in_ram(launch, build)
    assert aside["context"] + aside["compute"] == pytest.approx(logged["others"], rel=0.05)
    if name == "granite":  # The others' weights are a table, which is not meant to be in RAM.
        assert aside["dense"] + aside["experts"] == pytest.approx(logged["weights"], rel=0.05)


def test_the_context_that_was_judged_to_fit_is_the_one_that_runs(files):
    launch = ggufkit.plan_launch(files["granite"], [llama_cpp.tool("server")])
    assert launch.stream == "off" and logged_in_ram(launch, "current")["others"] < 512


@pytest.mark.parametrize(
    ("options", "stream"),
    [("", "off"), ("-ngl 99 -ot exps=CPU", "cache"), ("-ngl 3", "cache"), ("-dev none", "cache")],
)
def test_experts_fit_only_if_this_very_command_puts_them_on_the_gpu(
    files, monkeypatch, options, stream
):
    use_software_gpu(monkeypatch)
    monkeypatch.setattr(hardware, "available_ram", lambda: 900 * MIB)
    monkeypatch.setattr(hardware, "gpu_sizes", lambda: [80 * GIB])
    words = ["-c", 256, *options.split()]
    granite, tools = files["granite"], (llama_cpp.older_tool, llama_cpp.tool)
    with_gpu, cpu_only = (
        ggufkit.plan_launch(granite, [each("completion"), *words]) for each in tools
    )
    assert (with_gpu.stream == "off") == (stream == "off") and cpu_only.stream != "off"


def test_a_survey_reads_no_weights_fills_no_buffer_and_writes_no_session(files):
    words = ["-c", 1 << 18, "-p", "It was", "--prompt-cache", "session"]
    script = f"""#!{sys.executable}
import resource, subprocess, sys
subprocess.run(["{llama_cpp.tool("completion")}", *sys.argv[1:]])
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, file=open("peak", "w"))
"""
    put("llama-completion", script)
    Path("llama-completion").chmod(0o755)
    launch = ggufkit.plan_launch(files["granite"], ["./llama-completion", *words])
    assert launch.set_aside["context"] > 12 * GIB and not Path("session").exists()
    assert int(Path("peak").read_text()) < 400 * 1024  # KiB


def test_on_an_integrated_gpu_streamed_experts_stay_with_the_cpu(files, monkeypatch):
    """No such GPU is at hand, so the software one is taken for it."""
    use_software_gpu(monkeypatch)
    monkeypatch.setattr(survey, "_DISCRETE", 2)
    monkeypatch.setattr(survey, "_INTEGRATED", 1)
    command = [llama_cpp.older_tool("completion"), "-c", 256]
    assert "--cpu-moe" not in ggufkit.plan_launch(files["granite"], command).command
    monkeypatch.setattr(hardware, "available_ram", lambda: 1200 * MIB)
    launch = ggufkit.plan_launch(files["granite"], command)
    assert launch.stream == "cache" and "--cpu-moe" in launch.command


def test_plan_counts_the_devices_that_llama_cpp_will_use(monkeypatch):
    monkeypatch.setenv("PATH", str(llama_cpp.older_tool("server").parent))
    use_software_gpu(monkeypatch)
    machine = run_json("plan", FIXTURE)["machine"]
    assert machine["vram"] > 0 and not machine["unified"]
    monkeypatch.setenv("LLAMA_ARG_DEVICE", "none")
    assert run_json("plan", FIXTURE)["machine"]["vram"] == 0
