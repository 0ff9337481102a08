"""Every command that the docs show is run, page by page, on the fixture."""

import re
import shutil
from pathlib import Path

import pytest

from oracles import REPOSITORY, llama_cpp, run
from tests.helpers import CALIBRATION, HELD_OUT, cluster
from tests.hub import serving
from tests.interop.programs import run_line
from tests.rotation import llama

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]


def commands_in(page):
    """From ```sh blocks, and the examples in --help. The set-up lines are CI's own."""
    text = page.read_text().replace("\\\n", "")
    lines = [
        line for block in re.findall(r"```sh\n(.*?)```", text, re.S) for line in block.splitlines()
    ]
    lines += re.findall(r"Example:\n +(.*)", text)
    return [
        line
        for line in lines
        if line and not line.startswith(("#", "make ", "pip ", "git ", "python -m "))
    ]


@pytest.mark.parametrize("page", list(filter(commands_in, PAGES)), ids=lambda page: page.name)
def test_the_commands_on_a_page_run_in_order(page, model, monkeypatch):
    for text in (CALIBRATION, HELD_OUT):
        shutil.copy(text, ".")
    if "imatrix.gguf" in page.read_text():
        run(
            llama_cpp.tool("imatrix"),
            "-m",
            model,
            "-f",
            CALIBRATION,
            "--chunks",
            8,
            "-o",
            "imatrix.gguf",
        )
    if "llama.gguf" in page.read_text():  # The fixture's architecture cannot be rotated.
        llama("llama.gguf")
    Path("mnt").mkdir()
    Path(".served").mkdir()
    if page.name == "tables.md":
        cluster(model, ".served/model.gguf")
    else:
        shutil.copy(model, ".served")
    if ":Q4_K_M" in page.read_text():
        run_line("ggufkit quantize model.gguf Q4_K_M -o .served/model-Q4_K_M.gguf")
    with serving(".served") as hub:
        for name, value in hub.settings(".home").items():
            monkeypatch.setenv(name, value)
        for line in commands_in(page):
            run_line(
                re.sub(r"/mnt/\w+", "mnt", line)
                .replace("ORG/REPO", "org/repo")
                .replace("ORG/MODEL", "org/repo")
            )
