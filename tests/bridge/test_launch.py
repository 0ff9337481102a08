import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from ggufkit.bridge import compiling
from ggufkit.bridge import library as build
from tests.helpers import refusal, run, table_files

pytestmark = pytest.mark.posix

EXEC = (sys.executable, "-m", "ggufkit", "exec")


def execute(*words, **options):
    return subprocess.run([*EXEC, *map(str, words)], capture_output=True, text=True, **options)


def test_the_model_is_added_unless_the_command_names_one(paged):
    assert execute(paged, "--", "echo", "--port", "1").stdout == "--port 1 -m out.gguf\n"
    assert execute(paged, "--", "echo", "--model=x").stdout == "--model=x\n"
    assert execute("--", "echo", "a", "--", "b").stdout == "a -- b\n"


def test_pythons_m_is_not_taken_for_the_model_and_another_model_is_pointed_out(paged):
    Path("server.py").write_text("import sys; print(*sys.argv[1:])")
    python = (paged, "--", sys.executable, "-m", "server")
    assert execute(*python).stdout == "--model out.gguf\n"
    same, other = (execute(*python, "-m", name) for name in ("./out.gguf", "other.gguf"))
    assert (same.stdout, same.stderr) == ("-m ./out.gguf\n", "")
    assert other.stdout == "-m other.gguf\n" and "not given out.gguf" in other.stderr


def test_stdin_and_the_exit_code_pass_through(paged):
    done = execute(paged, "--", "sh", "-c", 'cat; echo "$LD_PRELOAD"; exit 7', input="hello\n")
    assert (done.returncode, done.stdout) == (7, f"hello\n{build.find_bridge()}\n")


def test_signals_reach_the_program_itself():
    script = "trap 'exit 9' TERM; echo ready; while :; do sleep 0.05; done"
    with subprocess.Popen([*EXEC, "--", "sh", "-c", script], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGTERM)
        assert process.wait(10) == 9
    assert execute("--", "sh", "-c", "kill -PIPE $$").returncode == -signal.SIGPIPE


def test_a_standard_model_runs_without_the_bridge(toy):
    assert execute(toy, "--", "sh", "-c", 'echo "[$LD_PRELOAD]"').stdout == "[]\n"


def test_print_env_and_build_bridge_serve_services_and_containers(monkeypatch):
    library = run("exec", "--build-bridge", "lib").stdout.strip()
    assert Path(library).read_bytes()[:4] == b"\x7fELF"
    monkeypatch.setenv("GGUFKIT_BRIDGE", library)
    monkeypatch.setenv("LD_PRELOAD", "libother.so")
    assert run("exec", "--print-env", "--stats", "--record", "r").stdout.splitlines() == [
        f"LD_PRELOAD=libother.so:{library}", "GGUFKIT_STREAM=auto", "GGUFKIT_STATS=1",
        f"GGUFKIT_RECORD={Path.cwd()}/r",
    ]  # fmt: skip


@pytest.mark.parametrize("flags", [["-static"], []], ids=["no loader", "ggml inside"])
def test_a_static_program_is_refused(paged, flags):
    text = "" if flags else "gguf_init_from_file: invalid magic characters"
    Path("p.c").write_text(f'const char *s = "{text}"; int main(void) {{ return 0; }}')
    subprocess.run(["cc", *flags, "p.c", "-o", "p"], check=True)
    assert "-DBUILD_SHARED_LIBS=ON" in execute(paged, "--", "./p").stderr


def test_the_installers_program_is_named_as_the_cause_before_any_compiler(paged, remove_bridge):
    Path("p.c").write_text("int main(void) { return 0; }")
    subprocess.run(["cc", "-static", "p.c", "-o", "llama"], check=True)
    remove_bridge()
    assert "as llama.cpp's installer gives it" in refusal("exec", paged, "--", "./llama", "serve")


def test_a_missing_llama_server_points_to_llama_serve(toy, monkeypatch):
    monkeypatch.setenv("PATH", os.getcwd())
    assert "run `llama serve`" in refusal("exec", toy, "--", "llama-server")


def test_the_shipped_bridge_needs_no_compiler_and_no_cache(monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("XDG_CACHE_HOME", os.devnull)
    assert f"LD_PRELOAD={compiling.BUILT}" in run("exec", "--print-env").stdout


@pytest.mark.parametrize(("platform", "machine"), [("linux-x86_64", 62), ("linux-aarch64", 183)])
def test_the_shipped_bridges_for_linux_need_only_an_old_glibc(platform, machine):
    library = compiling.built_for(platform).read_bytes()
    versions = [int(minor) for minor in re.findall(rb"GLIBC_2\.(\d+)", library)]
    assert library[18] == machine and max(versions) <= 17


def test_a_bridge_in_a_folder_that_ld_preload_cannot_name_is_copied(monkeypatch):
    monkeypatch.setattr(
        compiling, "BUILT", shutil.copytree(compiling.BUILT, Path("my env").absolute())
    )
    done = run("exec", "--print-env").stdout
    assert Path(done.splitlines()[0].removeprefix("LD_PRELOAD=")).is_file() and " " not in done


def test_a_system_with_no_shipped_bridge_compiles_one_or_says_that_it_cannot(
    toy, remove_bridge, monkeypatch
):
    remove_bridge()
    assert "no C compiler" in run("repack", toy, "--cluster-ngrams", "--dry-run").stderr
    assert "Install gcc" in refusal("exec", "--print-env")
    monkeypatch.delenv("CC")
    assert f"LD_PRELOAD={Path.cwd()}" in run("exec", "--print-env").stdout


def test_another_system_is_told_the_way_out(monkeypatch):
    monkeypatch.setattr(build.system, "name", lambda: "macos")
    assert "needs Linux or Windows" in refusal("exec", "--print-env")


def test_a_missing_program_or_table_file_is_named(paged):
    assert "no-such-program was not found" in refusal("exec", paged, "--", "no-such-program")
    hot, cold = table_files(paged).paths
    hot.replace(cold)
    assert f"{hot} is not beside it" in refusal("exec", paged, "--", "false")
    hot.write_bytes(cold.read_bytes())
    assert f"{cold} is not the cold table file" in refusal("exec", paged, "--", "false")
