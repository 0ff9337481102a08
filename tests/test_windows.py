"""What Windows does otherwise than POSIX systems."""

import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

import ggufkit
from ggufkit import system
from ggufkit.cli.main import cli
from tests.helpers import contents, refusal, run

on_windows = pytest.mark.skipif(sys.platform != "win32", reason="it is about Windows")


@on_windows
def test_a_model_in_use_is_not_replaced_and_the_cause_is_named(toy):
    words = ("repack", toy, "--set", "general.name=a", "-o", "out.gguf", "--force")
    run(*words)
    before = contents()
    with open("out.gguf", "rb"):
        assert "out.gguf is open in another program" in refusal(*words)
    assert contents() == before


@pytest.mark.parametrize("option", [("--cold-dir", "cold"), ("--link", "symlink")], ids=str)
def test_where_no_symlink_can_be_made_nothing_is_written(paged, monkeypatch, option):
    def denied(*_):
        raise PermissionError

    monkeypatch.setattr(Path, "symlink_to", denied)
    Path("cold").mkdir()
    command = ("split", "--ram-gib", 8) if "cold" in option else ("repack", "--set", "a:u8=1")
    result = CliRunner().invoke(cli, list(map(str, (*command, paged, *option, "-o", "new/m.gguf"))))
    assert result.exit_code == 2 and "needs symlinks" in result.stderr
    assert not list(Path("cold").iterdir()) and not Path("new").exists()


@on_windows
def test_a_drive_is_timed_past_the_page_cache(model):
    assert system.supports_direct_io(model)
    assert "ms a read" in run("bench", model, "--write-layout", "mine.toml").stdout
    run("plan", model, "--layout", "mine.toml")


@on_windows
def test_the_hot_set_is_pinned_and_what_is_resident_is_not_guessed(model):
    hot = ggufkit.hot_set(model, ram_gib=8)
    with hot.pinned():
        assert hot.size > model.stat().st_size / 2
    assert "does not say what is resident" in refusal("pin", model, "--status")
