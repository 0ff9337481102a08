"""The docs against the code. tests/interop/test_docs.py runs the commands that they show."""

import ast
import inspect
import re
import shutil
from pathlib import Path

import pytest

import ggufkit
from ggufkit import shell
from ggufkit.cli.main import COMMANDS
from scripts import qwen_shapes, write_reference
from tests.helpers import HELD_OUT, run

ROOT = Path(__file__).parent.parent
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *DOCS.glob("*.md"), ROOT / "fixtures" / "README.md"]
FOLDERS = ("ggufkit", "tests", "benchmarks", "scripts", "oracles", "fixtures")
SOURCES = [path for folder in FOLDERS for path in (ROOT / folder).rglob("*.*")]


def test_the_command_reference_is_up_to_date():
    assert write_reference.PAGE.read_text("utf-8") == write_reference.reference(), "run: make docs"


def test_the_api_example_runs_and_every_name_is_documented(model, capsys):
    page = (DOCS / "api.md").read_text("utf-8")
    shutil.copy(HELD_OUT, "calibration.txt")
    exec(re.search(r"```python\n(.*?)```", page, re.S)[1], {})
    assert capsys.readouterr().out.splitlines()[-1] == "True"
    assert not [name for name in ggufkit.__all__ if not re.search(rf"`{name}\b", page)]


def members_of(kind):
    return {*dir(kind), *(name for base in kind.__mro__ for name in inspect.get_annotations(base))}


def test_every_call_in_the_api_page_suits_its_signature():
    spans = re.findall(r"`(\w+\([^`]*\))`", (DOCS / "api.md").read_text("utf-8"))
    calls = [ast.parse(re.sub(r"(, |(?<=\())\.\.\.", "", span)) for span in spans]
    calls = [node for call in calls for node in ast.walk(call) if isinstance(node, ast.Call)]
    public = [call for call in calls if call.func.id in ggufkit.__all__]
    assert len(public) > 30
    for call in public:
        signature = inspect.signature(getattr(ggufkit, call.func.id))
        signature.bind_partial(*call.args, **{each.arg: each.value for each in call.keywords})
        assert all(n.id in signature.parameters for n in call.args if isinstance(n, ast.Name))


def test_every_member_in_the_api_page_exists():
    page = (DOCS / "api.md").read_text("utf-8")
    shown = re.findall(r"`([A-Z]\w+)\.(\w+)", page)
    for kind, members in re.findall(r"\| `([A-Z]\w+)`: (.*) \|", page):
        shown += [(kind, member) for member in re.findall(r"`(\w+)", members)]
    assert len(shown) > 20
    assert [pair for pair in shown if pair[1] not in members_of(getattr(ggufkit, pair[0]))] == []


def test_every_option_in_a_ggufkit_command_line_exists():
    """This covers the lines in running text, which no test runs."""
    text = "".join(page.read_text("utf-8") for page in [*PAGES, ROOT / "CHANGELOG.md"])
    lines = re.findall(rf"`(?:ggufkit )?({'|'.join(COMMANDS)}) ([^`]*)`", text)
    assert len(lines) > 20
    for command, rest in lines:
        offered = set(re.findall(r"--[a-z-]+", run(command, "--help").stdout))
        assert set(re.findall(r"--[a-z][a-z-]*", rest.partition(" -- ")[0])) <= offered, rest


def test_the_worked_examples_are_what_plan_prints():
    qwen_shapes.write("qwen.gguf")
    page = (DOCS / "planning.md").read_text("utf-8")
    examples = re.findall(r"```console\n\$ ggufkit (.*?)\n(.*?)```", page, re.S)
    assert examples
    for line, shown in examples:
        assert run(*shell.split(line)).stdout == shown


def test_every_finding_id_is_documented():
    source = "".join(path.read_text("utf-8") for path in (ROOT / "ggufkit").rglob("*.py"))
    ids = set(re.findall(r'(?:Finding|ModelError|broken)\(\s*"([a-z]+\.[a-z-]+)"', source))
    assert len(ids) > 40
    assert ids <= set(re.findall(r"`([a-z]+\.[a-z-]+)`", (DOCS / "gates.md").read_text("utf-8")))


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_modules_and_make_targets_exist(page):
    text = page.read_text("utf-8")
    for target, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", text):
        assert (linked := page.parent / target if target else page).exists(), target
        assert not anchor or anchor in anchors_of(linked), f"{target}#{anchor}"
    for module in re.findall(r"python -m ((?:benchmarks|scripts|fixtures)\.\w+)", text):
        assert (ROOT / f"{module.replace('.', '/')}.py").exists(), module
    for name in re.findall(r"`([a-z0-9_/]+\.(?:py|c|h))`", text):
        assert any(path.match(name) for path in SOURCES), name
    for target in re.findall(r"(?:^|`)make ([a-z-]+)", text, re.M):
        assert f"\n{target}:" in (ROOT / "Makefile").read_text("utf-8")
