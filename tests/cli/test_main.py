import contextlib
import json
import os
import struct
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from ggufkit import shell
from ggufkit.cli.main import COMMANDS, cli
from ggufkit.compression import zstd
from ggufkit.container.metadata import text, u32
from ggufkit.reports import summary
from scripts.qwen_shapes import with_hole
from tests.helpers import HELD_OUT, floats, native, parts_of, refusal, run, write_gguf

GGUFKIT = (sys.executable, "-m", "ggufkit")


@pytest.mark.parametrize("command", COMMANDS)
def test_help_gives_an_example(command):
    assert f"Example:\n    ggufkit {command} " in run(command, "-h").stdout


def test_help_imports_nothing_heavy():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", *GGUFKIT[1:], "--help"], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "click" in imported and not imported & {"numpy", "numba", "tqdm", "tokenizers", "gguf"}


def test_a_bug_is_one_line_unless_debugging(toy, monkeypatch):
    monkeypatch.setattr(summary, "bytes_by_group", lambda model: 1 / 0)
    result = CliRunner().invoke(cli, ["inspect"], catch_exceptions=False)
    assert result.exit_code == 2 and result.stderr.splitlines()[-1].startswith("error: a bug")
    for words in (["--debug", "inspect"], ["inspect", "--debug"]):
        with pytest.raises(ZeroDivisionError):
            CliRunner().invoke(cli, words, catch_exceptions=False)


@pytest.mark.posix
def test_progress_shows_on_a_terminal_and_nowhere_else(toy):
    import fcntl
    import pty
    import termios

    command = [*GGUFKIT, "merge", toy, "-o", "out.gguf", "--force", "--link", "copy"]
    assert subprocess.run(command, capture_output=True, check=True).stderr == b""
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
    subprocess.run(command, stdout=subprocess.DEVNULL, stderr=theirs, check=True)
    os.close(theirs)
    with contextlib.closing(open(ours, "rb", buffering=0)) as terminal:
        shown = terminal.read(1 << 16)
    assert b"writing:" in shown and b"B/s" in shown and b"00:00<" in shown


@pytest.mark.posix
def test_bash_completes_commands_and_options():
    Path("complete.sh").write_text(run("--completion", "bash").stdout)
    program = Path(sys.executable).with_name("ggufkit")

    def offers(*words):
        script = (
            f"source complete.sh; COMP_WORDS=(ggufkit {' '.join(words)}); COMP_CWORD={len(words)}; "
            f'_ggufkit_completion {program}; echo "${{COMPREPLY[@]}}"'
        )
        return subprocess.check_output(["bash", "-c", script], text=True).split()

    assert sorted(offers("re")) == ["repack", "report", "restore"]
    assert offers("repack", "--clu") == ["--cluster-ngrams"]


@pytest.mark.posix
def test_text_from_a_model_cannot_drive_the_terminal_or_the_shell():
    hostile = "a\x1b[2J\r\n\u202e$(touch x); 'b"
    keys = {
        "general.name": text(hostile),
        "general.architecture": text(hostile),
        hostile: text(hostile),
        f"{hostile}.block_count": u32(1),
    }
    model = write_gguf("it's; $(touch x).gguf", keys, {hostile: floats([1])})
    for words in (
        ("inspect", "--keys", "--tensors"),
        ("validate",),
        ("plan",),
        ("pin", "--status", "--tensors"),
    ):
        output = run(words[0], model, *words[1:], code=int(words[0] == "validate")).output
        assert output.replace("\n", "").isprintable()
    line = run("merge", model).stdout.splitlines()[-1].removeprefix("Run it:")
    assert shell.split(line) == ["llama-server", "-m", "it's; $(touch x)-merge.gguf"]


@pytest.mark.parametrize(
    "step", [("merge",), ("split", "--ram-gib", 8), ("repack", "--table-only")]
)
def test_a_printed_line_can_be_pasted_when_a_name_starts_with_a_dash(toy, step):
    toy.rename("-toy.gguf")
    *_, check, launch = run(*step, "./-toy.gguf", "-o", "./-e.gguf").stdout.splitlines()
    run(*shell.split(check.removeprefix("Check it:"))[1:])
    models = [word for word in shell.split(launch) if word.endswith(".gguf")]
    assert models and all(word.startswith(native("./-")) for word in models)
    assert " -toy.gguf" not in run("plan", "./-toy.gguf", "--layout", "hdd").stdout


def bomb(start):
    """A gigabyte of zeros after `start`, in a few kilobytes."""
    frame = zstd.ZstdCompressor(1)
    parts = (start, *[bytes(1 << 24)] * 64)
    return b"".join(map(frame.compress, parts)) + frame.flush()


FACTS = b'{"binding": null, "bands": 0, "tokens": 0, "ngrams": 0}'
OVER_THE_LIMITS = {
    "tensors": (lambda: b"GGUF" + struct.pack("<IQQ", 3, 1 << 40, 0), "the limit is"),
    "string": (lambda: b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 1 << 33), "past the limit"),
    "profile header": (
        lambda: bomb(struct.pack("<8sII", b"GKPROFIL", 1, 1 << 30)),
        "over the limit",
    ),
    "profile body": (
        lambda: bomb(struct.pack("<8sII", b"GKPROFIL", 1, len(FACTS)) + FACTS),
        "data follows",
    ),
}


@pytest.mark.parametrize("kind", OVER_THE_LIMITS)
@pytest.mark.posix
def test_input_past_a_limit_is_refused_under_a_memory_cap(toy, kind):
    make, words = OVER_THE_LIMITS[kind]
    Path("huge").write_bytes(make())
    arguments = ("plan", toy, "--profile", "huge")
    if "profile" not in kind:
        with_hole("huge", 1 << 34)
        arguments = ("inspect", "huge")
    capped = ["bash", "-c", 'ulimit -d 600000; exec "$@"', "-", *GGUFKIT, *arguments]
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    done = subprocess.run(capped, capture_output=True, text=True, env=environment, timeout=60)
    assert done.returncode == 2 and words in done.stderr


@pytest.mark.parametrize("name", ["../x.ngram", "/etc/hostname", "a/b", ".."])
def test_a_stored_file_name_cannot_be_a_path(paged, name):
    manifest = Path("out.manifest.json")
    manifest.write_text(manifest.read_text().replace('"toy.gguf"', json.dumps(name)))
    assert "bare names" in refusal("restore", paged, "-o", "back")
    metadata, tensors = parts_of(paged)
    write_gguf("bad.gguf", metadata | {"ggufkit.table.cold_file": text(name)}, tensors)
    assert "is a path" in refusal("bench", "bad.gguf", "--text", HELD_OUT)
