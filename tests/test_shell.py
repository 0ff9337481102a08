"""tests/interop/test_windows.py gives such lines to cmd.exe and PowerShell themselves."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from ggufkit import shell
from ggufkit.container.model import open_model
from tests.helpers import put


@pytest.mark.parametrize(
    ("word", "written"),
    [
        (r"C:\models\a-1.gguf", r"C:\models\a-1.gguf"),
        ("--", "--"),
        ("-c", "-c"),
        ("24,12", '"24,12"'),
        ("-a.gguf", '"-a.gguf"'),
        (r"my models\a.gguf", r'"my models\a.gguf"'),
        ("a & b", '"a & b"'),
    ],
)
def test_a_word_is_written_alike_for_both_shells_of_windows(word, written):
    assert shell.quote(word, shell.CMD) == shell.quote(word, shell.POWERSHELL) == written


def test_only_home_and_patterns_of_models_are_expanded():
    for name in ("m-1.gguf", "m-2.gguf", "data.txt"):
        put(name, "")
    kept = ["--set", "k=*.gguf", "data.*", "none-*.gguf", "100% in %OS%", "$HOME"]
    home = os.path.expanduser("~/a")
    assert shell.expand_paths(["m-*.gguf", "~/a", *kept]) == ["m-1.gguf", "m-2.gguf", home, *kept]


def test_values_stay_text_and_any_name_prints_into_a_pipe(toy):
    value, ggufkit = "100%% in %OS% $HOME ~ *", (sys.executable, "-m", "ggufkit")
    words = ["repack", toy, "--set", f"general.name={value}", "-o", "模型.gguf"]
    done = subprocess.run([*ggufkit, *words], capture_output=True, check=True)
    assert "模型.gguf" in done.stdout.decode()
    assert open_model(Path("模型.gguf")).keys.text("general.name") == value
    assert not list(Path().glob(".*"))  # no lock is left behind
