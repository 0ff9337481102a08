"""What `exec` chooses. tests/interop/test_streaming.py runs the choices."""

import logging
import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import ggufkit
from ggufkit import hardware, shell, system
from ggufkit.container.header import read_header
from ggufkit.container.metadata import Kind, Value, text, u32
from ggufkit.container.model import open_model
from ggufkit.llamacpp import survey
from ggufkit.llamacpp.flags import Command
from ggufkit.units import GIB, MIB
from scripts import qwen_shapes
from tests.helpers import (
    csv_trace,
    dense_parts,
    moe_model,
    parts_of,
    put,
    refusal,
    run,
    run_json,
    skewed_picks,
    with_changes,
    write_gguf,
)


@pytest.fixture(autouse=True)
def machine(monkeypatch, caplog):
    """30 GiB available and no GPU, until it is called with others."""

    def have(gib, vram_gib=0):
        monkeypatch.setattr(hardware, "available_ram", lambda: gib and int(gib * GIB))
        monkeypatch.setattr(hardware, "gpu_sizes", lambda: [vram_gib * GIB])

    caplog.set_level(logging.INFO)
    have(30)
    return have


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    """70 GiB of experts, 4.3 of dense weights, recurrent layers and an unpaged table."""
    few_tokens = {"tokenizer.ggml.tokens": Value.array(Kind.STRING, map(str, range(4096)))}
    return qwen_shapes.write(tmp_path_factory.mktemp("shapes") / "qwen.gguf", keys=few_tokens)


def launch(model, line="llama-server", **options):
    return ggufkit.plan_launch(model, line.split(), **options)


def surveyed(experts, gpu=0):
    """A script that answers a survey as the bridge in llama.cpp does."""
    devices = "echo '  CUDA0: A (24576 MiB, 9 MiB free)'" if gpu else ""
    findings = f"device 1 CUDA0\\nmemory {experts} {4 * GIB} {GIB} {GIB} {gpu}\\n"
    return f'echo Available devices:; {devices}\nprintf "{findings}" > "$GGUFKIT_SURVEY"'


def flags(planned):
    return " ".join(planned.command[planned.command.index("-m") + 2 :])


def test_experts_that_do_not_fit_get_a_cache_the_flags_and_a_reason(qwen, caplog):
    planned = launch(qwen)
    assert planned.stream == planned.variables["GGUFKIT_STREAM"] == "cache"
    assert planned.variables["GGUFKIT_CACHE_BYTES"] == str(planned.cache_bytes)
    assert flags(planned) == "--no-repack --no-warmup -c 8192 --ctx-checkpoints 3 --cache-ram 1013"
    assert planned.variables["LLAMA_ARG_LOAD_MODE"] == "mmap"
    assert planned.variables["LLAMA_ARG_LAZY_MODE"] == "on"
    # Dense weights, the context of four slots, a margin, and a sixteenth for the server's caches.
    assert planned.cache_bytes / GIB == pytest.approx(30 - 4.3 - 0.5 - 1.06 - 30 / 16, abs=0.1)
    assert "not fit in the 30.0 GiB available" in caplog.text and "--no-repack" in caplog.text


def test_a_model_that_fits_runs_with_no_bridge_at_the_context_that_was_judged(
    qwen, machine, caplog
):
    machine(200)
    command = ["llama-server", "-m", str(qwen), "-c", "8192"]
    planned = launch(qwen)
    assert (planned.command[:5], planned.variables, planned.stream) == (command, {}, "off")
    assert "they fit" in caplog.text
    assert launch(qwen, "llama-server -c 1048576").stream == "cache"


def test_what_fits_only_by_an_estimate_is_streamed(qwen, machine, install, caplog):
    machine(90, vram_gib=80)
    assert launch(qwen).stream == "cache" and "may not fit" in caplog.text
    install("llama-server", surveyed(experts=70 * GIB))
    planned = launch(qwen)  # The table does not fit beside them, and so must stay in its file.
    assert planned.stream == "off" and planned.variables["LLAMA_ARG_LOAD_MODE"] == "mmap"
    install("llama-server", "true")
    launch(qwen, "llama-server --swa-full -c 256 --api-key secret")
    assert "takes no account of: --swa-full --api-key\n" in caplog.text


def test_a_context_in_llama_cpps_config_file_stands(qwen, monkeypatch):
    monkeypatch.setenv("APPDATA" if sys.platform == "win32" else "XDG_CONFIG_HOME", os.getcwd())
    usual = launch(qwen)
    put("llama.cpp/config.ini", "; mine\nctx-size = 65536\n[*]\nrepack = true\n[a]\nnp = 7\n")
    planned = launch(qwen)
    assert "-c 65536 " in flags(planned) and "--no-repack" not in planned.command
    assert "7" not in planned.command and planned.cache_bytes < usual.cache_bytes - GIB
    assert "65536" not in launch(qwen, "llama-server -c 512").command


def test_the_users_own_flags_stand_and_are_budgeted(qwen, monkeypatch):
    line = "llama-server -np 1 --ctx-checkpoints 0 -c 256 --cache-ram"
    small, large = launch(qwen, f"{line} 0"), launch(qwen, f"{line} 4096")
    assert small.cache_bytes - large.cache_bytes == 4 * GIB
    assert flags(small) == "--no-repack --no-warmup"
    assert launch(qwen, f"{line} -1").cache_bytes == small.cache_bytes - 8 * GIB
    qwen_shapes.with_hole("mmproj", GIB)
    draft = with_changes(dense_parts(blocks=64))
    less = small.cache_bytes - launch(qwen, f"{line} 0 -md {draft}").cache_bytes
    assert less == draft.stat().st_size + 64 * 256 * 2 * 32 * 2  # its weights, keys and values
    assert launch(qwen, f"{line} 0 --mmproj mmproj").cache_bytes == small.cache_bytes - GIB
    assert "--no-repack" not in launch(qwen, "llama-server --repack").command
    assert "-c 16384" in flags(launch(qwen, "llama-server -np 2"))
    usual = launch(qwen)
    monkeypatch.setenv("LLAMA_ARG_CTX_SIZE", "65536")
    assert "-c " not in flags(launch(qwen)) and launch(qwen).cache_bytes < usual.cache_bytes - GIB


@pytest.mark.parametrize(
    ("word", "program"),
    [("serve", "server"), ("server", "server"), ("cli", "cli"), ("completion", "completion"),
     ("perplexity", "perplexity")],
)  # fmt: skip
def test_the_one_llama_program_is_treated_as_the_program_that_it_stands_for(qwen, word, program):
    one, own = launch(qwen, f"bin/llama {word}"), launch(qwen, f"llama-{program}")
    assert one.command == ["bin/llama", word, *own.command[1:]] and one.variables == own.variables


def test_another_program_gets_variables_and_no_flags(qwen):
    planned = launch(qwen, "llama-perplexity")
    assert flags(planned) == "" and planned.variables["LLAMA_ARG_REPACK"] == "0"
    assert "LLAMA_ARG_CTX_SIZE" not in planned.variables
    printed = run("exec", qwen, "--print-env").stdout.splitlines()
    wanted = {"GGUFKIT_STREAM": "cache", "LLAMA_ARG_REPACK": "0", "LLAMA_ARG_CTX_SIZE": "8192"}
    assert {shell.assignment(*pair) for pair in wanted.items()} < {*printed}


def test_a_model_that_the_command_names_is_streamed_too(qwen):
    assert launch(None, f"llama-server --model {qwen}").stream == "cache"
    assert launch(None, "python -m module").stream == "off"


@pytest.mark.parametrize("models", ["--models-dir d", "-hf org/repo"])
def test_the_bridge_decides_for_models_that_llama_cpp_finds_itself(models):
    planned = launch(None, f"llama-server {models}")
    assert planned.command[1:] == models.split()
    assert planned.stream == planned.variables["GGUFKIT_STREAM"] == "auto"
    assert launch(None, f"llama-server {models} --no-mmap").stream == "off"
    assert launch(None, f"llama-server {models} --moe-cache-mib 64").stream == "hints"


def test_a_router_takes_a_size_for_its_caches():
    planned = launch(None, "llama-server --models-dir d", cache_gib=2)
    assert planned.cache_bytes == 2 * GIB and "--no-repack" in planned.command


def test_a_gpu_takes_what_llama_cpp_says_and_no_driver_is_asked(qwen, machine, install):
    machine(60, vram_gib=80)
    install("llama-server", surveyed(experts=70 * GIB))
    planned = launch(qwen)
    assert planned.cache_bytes / GIB == pytest.approx(60 - 6 - 2 - 60 / 16, abs=0.01)
    install("llama-server", surveyed(experts=40 * GIB, gpu=30 * GIB))
    assert launch(qwen).stream == "off"


def test_the_experts_of_a_draft_get_room_beside_the_cache(qwen, machine, install):
    machine(40)
    draft = moe_model()
    own, drafts = (
        sum(t.nbytes for name, t in open_model(Path(path)).tensors.items() if "_exps" in name)
        for path in (qwen, draft)
    )
    install("llama-server", surveyed(experts=own))
    alone = launch(qwen).cache_bytes
    install("llama-server", surveyed(experts=own + drafts))
    assert launch(qwen, f"llama-server -md {draft}").cache_bytes == alone - drafts


def test_a_survey_that_hangs_is_stopped(qwen, install, monkeypatch):
    sleep = shutil.which("sleep", path=os.defpath)
    wait = f'case "$*" in *--warmup*) echo $$ > pid; exec {sleep} 600;; esac'
    install("llama-server", f"{surveyed(experts=GIB)}\n{wait}")
    monkeypatch.setattr(survey, "_IDLE_SECONDS", 0.1)
    assert launch(qwen).stream == "off"  # It idled after it had reported.
    assert not psutil.pid_exists(int(Path("pid").read_text()))


def test_a_survey_that_takes_the_memory_at_once_is_stopped(qwen, install, monkeypatch, machine):
    class Greedy(subprocess.Popen):
        def __init__(self, argv, **options):
            super().__init__(argv, **options)
            if "--warmup" in argv:
                machine(1)

    wait = f'case "$*" in *--warmup*) exec {shutil.which("sleep", path=os.defpath)} 10;; esac'
    install("llama-server", f"{surveyed(experts=GIB)}\n{wait}")
    monkeypatch.setattr(subprocess, "Popen", Greedy)
    monkeypatch.setattr(survey, "_IDLE_SECONDS", 600)
    assert survey.allocation_of(Command(("llama-server", "-m", str(qwen))), {}) is None


def test_with_little_memory_the_server_keeps_one_slot_unless_the_user_says_otherwise(qwen, machine):
    machine(10)
    one, default = launch(qwen), launch(qwen, "llama-server -np -1")
    assert "--parallel 1 --ctx-checkpoints 4" in flags(one) and "--parallel" not in flags(default)
    assert one.cache_bytes > default.cache_bytes


def test_ik_llama_cpp_is_recognised_and_gets_no_flag_that_it_rejects(qwen, paged, install, caplog):
    install("llama-server", "echo -c, --ctx-size N  -rtr, --run-time-repack  --fit  -ngl")
    planned = launch(qwen)
    assert (flags(planned), planned.variables) == ("-c 8192", {})
    assert "is ik_llama.cpp" in caplog.text and "`ggufkit pin` serves it" in caplog.text
    assert "is ik_llama.cpp" in refusal("exec", paged, "--", "llama-server")
    plan = run_json("plan", qwen, "--ram-gib", 32, "--vram-gib", 24)
    assert (
        "-ngl" in plan["launch"] and "--no-repack" not in plan["launch"] and not plan["streaming"]
    )


def test_a_profile_gives_the_bridge_a_fill_order_and_the_model_is_not_copied(machine, caplog):
    model = moe_model()
    run("profile", model, "--trace", csv_trace(skewed_picks()), "-o", "p")
    run("repack", model, "--profile", "p", "-o", "ordered.gguf")
    order = Path(launch(model, profile="p", cache_gib=1).variables["GGUFKIT_FILL_ORDER"])
    given, embedded = (read_header(each).keys for each in (order, Path("ordered.gguf")))
    key = "ggufkit.experts.fill_order"
    assert given.integers(key) == embedded.integers(key) and order.stat().st_size < 2000
    assert not launch(model, profile="p").variables and "here is none" in caplog.text
    other = moe_model("other.gguf", experts=4)
    assert "another model" in refusal("exec", other, "--profile", "p", "--", "llama-server")
    assert "Drop one" in refusal("exec", model, "--profile", "p", "--stream", "hints", "--", "true")


def test_a_system_that_gives_no_figure_streams_only_by_a_given_size(qwen, machine, caplog):
    machine(None)
    assert launch(qwen).stream == "off" and "does not say how much" in caplog.text
    assert "Give --cache-gib" in refusal("exec", qwen, "--stream", "cache", "--", "llama-server")
    assert launch(qwen, cache_gib=2).cache_bytes == 2 * GIB


def test_hints_serve_where_a_cache_cannot(qwen, machine, monkeypatch, caplog):
    assert launch(qwen, "llama-server --moe-cache-mib 4096").stream == "hints"
    machine(5)
    assert launch(qwen).stream == "hints" and "nothing is left for a cache" in caplog.text
    assert "Lower -c" in refusal("exec", qwen, "--stream", "cache", "--", "llama-server")
    machine(30)
    monkeypatch.setattr(system, "supports_direct_io", lambda path: False)
    assert launch(qwen).stream == "hints" and "makes no direct reads" in caplog.text


@pytest.mark.parametrize("flag", ["--no-mmap", "--mlock", "--load-mode none"])
def test_a_flag_that_loads_everything_turns_streaming_off_or_is_refused(qwen, flag, caplog):
    assert launch(qwen, f"llama-server {flag}").stream == "off" and flag in caplog.text
    assert flag in refusal("exec", qwen, "--stream", "hints", "--", "llama-server", *flag.split())


def test_cache_gib_overrides_the_size_and_the_fit(qwen, machine, caplog):
    assert launch(qwen, cache_gib=40).cache_bytes == 40 * GIB and "room for only" in caplog.text
    machine(200)
    assert launch(qwen, cache_gib=1.5).cache_bytes == 1536 * MIB


def test_the_embedded_plan_sizes_the_cache_where_there_is_room_for_it(machine):
    model = moe_model(widths=(64,) * 24)
    printed = run(
        "split", model, "--ram-gib", 0.01, "--reserve-gib", 0, "--ctx", 300, "-o", "s.gguf"
    )
    first = min(Path().glob("s-*.gguf"))
    assert f"ggufkit exec {first} --stream cache -- llama-server -c 300" in printed.stdout
    planned = launch(first, "llama-completion", stream="cache")
    assert planned.cache_bytes == ggufkit.inspect(first)["plan"]["ram"]["experts"] > 9 * MIB
    assert flags(planned).endswith("-c 300")
    machine(0.135)
    assert 0 < launch(first, "llama-completion", stream="cache").cache_bytes < 9 * MIB


def test_keys_that_cannot_be_planned_by_do_not_keep_a_model_from_running(caplog):
    metadata, tensors = parts_of(moe_model())
    odd = write_gguf("odd.gguf", metadata | {"toy.expert_used_count": u32(0)}, tensors)
    assert launch(odd).stream == "off" and "their needs are unknown" in caplog.text
    newer = write_gguf("newer.gguf", metadata | {"ggufkit.plan": text('{"version": 9}')}, tensors)
    assert launch(newer, stream="cache").stream == "cache" and "passed over" in caplog.text


@pytest.mark.parametrize(
    "lacking", ["compiler", pytest.param("home", marks=pytest.mark.posix), "shared ggml"]
)
def test_without_the_bridge_a_standard_model_still_runs(
    qwen, monkeypatch, remove_bridge, caplog, lacking
):
    program = "./p.exe"
    put(program, "gguf_init_from_file: invalid magic characters" * (lacking == "shared ggml"))
    Path(program).chmod(0o755)
    if lacking != "shared ggml":
        remove_bridge()
    if lacking == "home":
        monkeypatch.setenv("XDG_CACHE_HOME", os.devnull)
        monkeypatch.setenv("CC", "cc")
    assert launch(qwen, program) == ggufkit.Launch([program, "-m", str(qwen)], {}, "off", 0)
    assert "cannot be streamed" in caplog.text
    with pytest.raises(ggufkit.BridgeError):
        launch(qwen, program, stream="cache")


@pytest.mark.posix
def test_without_the_bridge_a_split_is_said_to_start_slowly(model, machine, remove_bridge, caplog):
    tight = ("--ram-gib", 0.008, "--reserve-gib", 0, "--ctx", 16)
    assert "at every start" not in run("split", model, *tight, "--dry-run").stderr
    remove_bridge()
    assert "at every start" not in run("split", model, "--ram-gib", 8, "--dry-run").stderr
    assert "at every start" in run("split", model, *tight, "-o", "s.gguf").stderr
    machine(0.01)
    launch(model)
    assert "cannot be streamed" in caplog.text and "ggufkit merge" not in caplog.text
    launch(min(Path().glob("s-*.gguf")))
    assert "ggufkit merge" in caplog.text


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("moe.gguf --stream hints --cache-gib 1 -- true", "Drop one"),
        ("moe.gguf --cache-gib 0 -- true", "use --stream hints"),
        ("moe.gguf --stream cache -- true --moe-cache-mib 100", "Use --stream hints"),
        ("toy.gguf --stream cache -- true", "no routed experts"),
        ("--stream cache -- true", "Give --cache-gib"),
    ],
)
def test_a_request_that_cannot_take_effect_is_refused(toy, words, message):
    moe_model()
    assert message in refusal("exec", *words.split())


def test_a_recording_that_would_stay_empty_is_refused():
    dense = with_changes(dense_parts())
    with pytest.raises(ggufkit.GgufkitError, match="--record has no effect"):
        ggufkit.plan_launch(dense, "true", record="seen")
