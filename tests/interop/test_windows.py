"""ggufkit and the bridge on Windows, under Wine. Every comparison is with the same build."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import oracles
from ggufkit import shell
from ggufkit.bridge.compiling import SOURCES
from ggufkit.table.profile import read_profile
from oracles import models, windows_llama_cpp, wine
from oracles.wine import windows_path
from scripts import same_bytes
from tests.bridge.programs import CACHE_SOURCES, STRICT
from tests.calibrate.test_sequential import error_of
from tests.helpers import FIXTURE, cluster, contents, put, run, table_files
from tests.interop.streaming import assert_streamed, figure
from tests.rotation import llama

GGUFKIT = ("-m", "ggufkit")
PROMPT = ("-p", "It was", "-n", 12, "--temp", 0, "-no-cnv", "--no-repack")


def finished(command):
    pipe = subprocess.PIPE
    options = {"stdin": subprocess.DEVNULL, "stdout": pipe, "stderr": pipe, "timeout": 300}
    return subprocess.run(command, encoding="utf-8", errors="replace", **options)


def under_exec(*words):
    return wine.python(*GGUFKIT, "exec", *words)


def probed(model, tokens, *options, launcher=None):
    """Return the logits, and what was printed. `launcher` holds the options of `exec`."""
    np.asarray(tokens, np.int32).tofile("tokens")
    words = (windows_path(windows_llama_cpp.probe()), "-i", "tokens", "-o", "out", "-n", *options)
    words += ("-m", windows_path(model) if model.is_absolute() else model)
    done = finished(
        wine.command(*words) if launcher is None else under_exec(*launcher, "--", *words)
    )
    logits = b"".join(path.read_bytes() for path in sorted(Path().glob("out.0.*")))
    for path in Path().glob("out.0.*"):
        path.unlink()
    return logits, done


@pytest.fixture(scope="module")
def completion():
    return windows_path(windows_llama_cpp.completion())


@pytest.mark.parametrize(
    ("mode", "options"),
    [("cache", ("-b", 1)), ("cache", ("-b", 20, "-c", "-t", 1)), ("hints", ("-b", 20))],
    ids=str,
)
def test_granite_streams_with_the_builds_own_logits(tokens, mode, options):
    granite, ids = models.quantized("granite", "Q4_K_M"), tokens[:21]
    expected, _ = probed(granite, ids, *options)
    assert expected and np.isfinite(np.frombuffer(expected, np.float32)).all()
    size = ("--cache-gib", 0.2) * (mode == "cache")
    logits, done = probed(granite, ids, *options, launcher=("--stream", mode, *size, "--stats"))
    assert_streamed(done.stderr, mode)
    assert options != ("-b", 1) or figure(done.stderr, "foreseen") > 0
    assert "threads make them" not in done.stderr  # The reads were overlapped ones.
    assert bool(logits == expected) and done.returncode == 0


@pytest.mark.parametrize("batch", [1, 64])
def test_a_paged_model_in_a_folder_with_an_awkward_name_gives_the_originals_logits(tokens, batch):
    Path("my 模型").mkdir()
    paged = cluster(FIXTURE, "my 模型/paged.gguf", "--hot-gib", 0.002)
    expected, _ = probed(FIXTURE, tokens[:100], "-b", batch)
    os.chdir(paged.parent)  # The probe takes its arguments in the ANSI code page.
    options = ("--cache-gib", 0.001, "--stats", "--record", "seen 1")
    logits, done = probed(Path(paged.name), tokens[:100], "-b", batch, launcher=options)
    assert expected and bool(logits == expected), done.stderr
    assert figure(done.stderr, "page reads") > 0
    run("profile", paged.name, "--merge", "seen 1", "-o", "seen.profile")
    profile = read_profile(Path("seen.profile"))
    assert profile.tokens == 100 and profile.experts.counts.any()


def test_a_paged_model_never_runs_wrongly(tokens):
    paged = cluster(FIXTURE, "paged.gguf", "--hot-gib", 0)
    logits, done = probed(paged, tokens[:20])
    assert not logits and "a model did not load" in done.stderr
    cold = table_files(paged).headers[1].tensors[0]
    for offset in range(cold.offset, cold.end, 4096 * 8):
        with open(cold.path, "r+b") as file:
            file.seek(offset)
            file.write(b"damage")
    logits, done = probed(paged, tokens[:200], launcher=())
    assert not logits and done.returncode == 2 and "fails its checksum" in done.stderr


@pytest.mark.parametrize("waits", [0, 100], ids=["it ends", "it goes on"])
def test_a_build_that_ignores_the_bridge_is_stopped(tokens, waits):
    backend = windows_path(windows_llama_cpp.probe().with_name("ggml-cpu-haswell.dll"))
    began = time.monotonic()
    options = ("-x", backend, "-p", waits)
    _, done = probed(FIXTURE, tokens[:2], *options, launcher=("--stream", "hints"))
    assert done.returncode == 2 and "did not load the bridge" in done.stderr
    assert "GGML_BACKEND_DL" in done.stderr and (not waits or time.monotonic() < began + waits)


def test_llama_completion_is_surveyed_and_then_streams_by_a_recording(completion, model):
    stock = finished(wine.command(completion, "-m", model, *PROMPT))
    paged = cluster(model, "paged.gguf", "--hot-gib", 0.002)
    recorded = finished(under_exec(paged, "--record", "seen", "--", completion, *PROMPT))
    assert "they fit" in recorded.stderr and "did not say" not in recorded.stderr
    options = ("--profile", "seen", "--cache-gib", 0.001, "--stats")
    done = finished(under_exec(paged, *options, "--", completion, *PROMPT))
    assert stock.stdout == recorded.stdout == done.stdout and len(stock.stdout.split()) > 6
    assert figure(done.stderr, "warmed") > 0
    failed = finished(under_exec(paged, "--", completion, *PROMPT, "--lora", "missing"))
    assert failed.returncode == 1


def test_ctrl_c_ends_the_program_and_not_exec_which_returns_its_status(completion, model):
    words = (model, "--cache-gib", 0.001, "--stats", "--", completion, "-i", "-p", "It", "-n", 2)
    pipe = subprocess.PIPE
    with subprocess.Popen(under_exec(*words), stdin=pipe, stdout=pipe, stderr=pipe) as process:
        try:
            printed = b""
            while len(printed.split()) < 2:
                printed += os.read(process.stdout.fileno(), 100) or pytest.fail("it has ended")
            here = (
                each
                for each in psutil.process_iter(["cwd", "name"])
                if each.info["cwd"] == os.getcwd()
            )
            (child,) = (each for each in here if each.info["name"].startswith("llama-compl"))
            for _ in range(50):  # A console sends it to both. The first only ends the answer.
                process.send_signal(signal.SIGINT)
                child.send_signal(signal.SIGINT)
                if not psutil.wait_procs([child], 1)[1]:
                    break
            errors = process.communicate(timeout=60)[1].decode(errors="replace")
        finally:
            process.kill()
    assert process.returncode == 130 and "interrupted. The inputs" not in errors
    assert_streamed(errors, "cache")


def test_the_demo_runs_with_the_programs_of_windows(completion):
    folder = completion.rpartition("\\")[0]
    on_path = wine.command("cmd")[:-1]
    on_path = [f"{w};{folder}" if w.startswith("WINEPATH=") else w for w in on_path]
    programs = {"ggufkit": [str(wine.PYTHON), *GGUFKIT], "llama-completion": [completion]}
    for name, words in programs.items():  # Wine needs pipes, where the demo names files.
        script = f'{shlex.join([*on_path, *words])} "$@" 2>&1 >&3 | cat >&2'
        put(f"bin/{name}", f"#!/bin/bash\nset -o pipefail\n{{ {script}; }} 3>&1 | cat\n")
        Path("bin", name).chmod(0o755)
    printed = oracles.run(oracles.REPOSITORY / "scripts" / "demo.sh", Path("bin").absolute())
    assert "Stream the experts: about" in printed and "Stock llama.cpp writes the same" in printed


@pytest.mark.parametrize("case", ["int4", "paged", "everything", "bpw"])
def test_a_command_writes_the_bytes_that_it_does_on_linux(case):
    """`python -m scripts.same_bytes HEAD --wine` compares many more."""
    same_bytes.write_inputs(oracles.REPOSITORY, Path.cwd())
    for side in ("linux", "windows"):
        line = f"{same_bytes.MATRIX[case]} -o m.gguf"
        same_bytes.run(oracles.REPOSITORY, Path(side), line, on_windows=side == "windows")
    assert contents("linux") and bool(contents("linux") == contents("windows"))


@pytest.fixture(scope="module")
def play(tmp_path_factory):
    """tests/bridge/slabs.c, which checks every byte that the cache serves."""
    folder = tmp_path_factory.mktemp("cache")
    parts = ("windows/system", *CACHE_SOURCES)
    sources = (oracles.REPOSITORY / "tests/bridge/slabs.c", *(SOURCES / f"{n}.c" for n in parts))
    wine.compile_c(*STRICT, f"-I{SOURCES}", *sources, "-o", folder / "slabs.exe", "-ladvapi32")

    def play(*words):
        done = finished(wine.command(folder / "slabs.exe", windows_path(folder / "data"), *words))
        assert done.returncode in (0, 3), done.stderr
        pairs = re.findall(r"(\w+)=(\d+)", done.stdout)
        return done.stderr if done.returncode else {name: int(n) for name, n in pairs}

    play(1, "write")
    return play


def test_the_cache_serves_the_right_bytes_while_it_shrinks_and_grows(play):
    figures = play(0.3, "mixed", 3)
    assert 0 < figures["held"] <= figures["budget"] and figures["fallback"] == 0


def test_the_governor_follows_the_memory_that_windows_says_is_free(play):
    figures = play(0.5, "spared")
    assert figures["short"] < figures["budget"] / 10 < figures["roomy"]
    assert figures["available"] == pytest.approx(psutil.virtual_memory().available, rel=0.3)
    assert "is cut off" in play(0.5, "cut")


WORDS = [
    "plain.gguf", r"C:\my models\a (1).gguf", "24,12", "-a.b", "--", "--set", "k=100% in %OS%",
    "$HOME `n", "it's", 'say "hi"', "a&b|c<d>e^f;g", "@file", 'k=["a"]',
    "#1", "{x}", "*", "hf://a/b:Q4_K_M",
]  # fmt: skip
_ECHO = "import sys, json; print('argv', json.dumps(sys.argv[1:]))"


@pytest.mark.parametrize("kind", [shell.CMD, shell.POWERSHELL, shell.OLD_POWERSHELL])
def test_a_printed_line_pastes_into_the_shells_of_windows(kind):
    put("echo.py", _ECHO)
    if kind == shell.CMD:
        command, program = wine.command("cmd"), "python"
    else:
        command, program = [str(wine.powershell()), "-NoProfile", "-Command", "-"], sys.executable
    line = shell.join([program, "echo.py", *WORDS], kind)
    if kind == shell.OLD_POWERSHELL:
        line = f"$PSNativeCommandArgumentPassing = 'Legacy'; {line}"
    done = subprocess.run(command, input=f"{line}\nexit\n", capture_output=True, text=True)
    assert json.loads(re.search(r"argv (\[.*\])", done.stdout)[1]) == WORDS, done.stderr


def test_a_calibration_runs_in_a_windows_build_as_it_does_in_the_runner():
    source, folder = llama(), windows_path(windows_llama_cpp.completion().parent)
    words = "quantize", source, "Q4_0", "--calibrate", "auto", "--calibrate-tokens", 512, "-o"
    done = finished(wine.python(*GGUFKIT, *words, "theirs.gguf", "--engine", folder))
    assert "runs the model, on the CPU" in done.stderr and done.returncode == 0, done.stderr
    run(*words, "ours.gguf")
    assert error_of(source, "theirs.gguf") == pytest.approx(error_of(source, "ours.gguf"), rel=0.2)
