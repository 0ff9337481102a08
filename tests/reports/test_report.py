import base64
import html
import importlib.util
import json
import re
import shutil
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pytest

import ggufkit
from ggufkit import shell
from ggufkit.check import verify
from ggufkit.container.metadata import text
from ggufkit.reports import charts
from ggufkit.reports.charts import COLOURS
from scripts import qwen_shapes
from tests.helpers import (
    FIXTURE,
    HELD_OUT,
    cluster,
    dense_parts,
    floats,
    moe_model,
    put,
    refusal,
    run,
    run_json,
    with_changes,
    write_gguf,
)

MACHINE = ("--ram-gib", 8, "--vram-gib", 0, "--layout", "nvme")
TYPES = ("Q4_0", "Q5_1", "Q8_0")


class Page(HTMLParser):
    def __init__(self, model, *options):
        super().__init__()
        if model:
            run("report", model, "-o", "r.html", "--force", *options)
        self.tags, self.text, self.html = [], "", Path("r.html").read_text("utf-8")
        self.feed(self.html)

    def all(self, tag):
        """What each such element holds."""
        return re.findall(f"<{tag}>(.*?)</{tag}>", self.html, re.DOTALL)

    @property
    def commands(self):
        return [shell.split(html.unescape(re.sub("<.*?>", "", pre))) for pre in self.all("pre")]

    def rows(self, number=0):
        """Of one table, by their first cells."""
        rows = (
            re.findall("<td>(.*?)</td>", row) for row in self.all("table")[number].split("<tr>")
        )
        return {row[0]: row[1:] for row in rows if row}

    def svg(self, title):
        return base64.b64decode(self.charts[title].removeprefix("data:image/svg+xml;base64,"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    @property
    def charts(self):
        return {own["alt"][7:]: own["src"] for tag, own in self.tags if tag == "img"}


def test_the_page_has_every_chart_and_loads_nothing(model):
    run("profile", model, "--corpus", HELD_OUT, "--experts", "--expert-tokens", 1024, "-o", "p")
    page = Page(cluster(model, "out.gguf", "--profile", "p", "--type", "int4"), "--ram-gib", 8)
    assert list(page.charts) == [
        "Where the bytes go", "Placement", "Table reads against RAM", "Expert use",
        "Expert hit rate", "Error by tensor",
    ]  # fmt: skip
    for title in page.charts:
        assert ElementTree.fromstring(page.svg(title)).tag.endswith("svg")
    assert not any("href" in own or tag == "script" for tag, own in page.tags)
    assert "Counted on held-out text" in page.text and "blk.0.ffn_up_exps.weight" in page.text
    parts = {t: {g for g, c in COLOURS.items() if c.encode() in page.svg(t)} for t in page.charts}
    assert parts["Table reads against RAM"] == {"table"} and parts["Expert hit rate"] == {"experts"}
    assert parts["Placement"] == parts["Where the bytes go"] == {"dense", "experts", "table"}


def test_what_is_missing_is_explained(model):
    page = Page(model, "--ram-gib", 1)
    assert list(page.charts) == ["Where the bytes go", "Table reads against RAM"]
    for words in ("Estimated from", "no counts", "no manifest", "The least that works"):
        assert words in page.text
    assert page.all("h2") == ["It does not fit", *page.charts]
    assert "Give --imatrix or --profile." in page.text


def test_what_a_model_does_not_have_gets_no_section():
    page = Page(with_changes(dense_parts()), *MACHINE)
    assert page.all("h2") == ["Run it", "Remedies", "Where the bytes go", "Placement"]
    assert list(page.rows(1)) == ["dense"] and "-" not in page.rows(1)["dense"]
    assert "expert" not in page.text and "n-gram" not in page.text


def test_the_launch_line_and_the_remedies_are_those_of_plan():
    model = qwen_shapes.write(Path("it's &amp; big.gguf"))
    machine = ("--ram-gib", 32, "--vram-gib", 0, "--layout", "sata", "--ram-gb-s", 80)
    plan, page = run_json("plan", model, *machine), Page(model, *machine)
    commands = [words for remedy in plan["remedies"] for words in remedy["commands"]]
    assert commands and page.commands == [plan["launch"], *commands]
    for remedy in plan["remedies"]:
        tags = f"{remedy['gain']:.2f}x {'lossy' if remedy['lossy'] else 'exact'}"
        assert f"{tags} {remedy['summary']}" in page.text
    assert "with RAM's 80 GB/s" in page.text
    shown = re.search(r"an estimated ([\d.]+) to ([\d.]+) tokens", page.text).groups()
    assert list(map(float, shown)) == pytest.approx(plan["forecast"]["range"], rel=0.05)


def test_a_split_model_is_shown_on_the_machine_that_it_was_split_for(model):
    run("split", model, "--ram-gib", 24, "--ctx", 512, "--layout", "hdd", "-o", "s.gguf")
    (first, *_) = sorted(Path().glob("s*.gguf"))
    assert "24.0 GiB of RAM, 8 cores, no GPU, hdd storage and a context of 512" in Page(first).text
    assert "8.0 GiB of RAM" in Page(first, *MACHINE).text


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ladder")
    original = shutil.copy(FIXTURE, folder / "m.gguf")
    run("quantize", original, *TYPES, "--table-type", "keep", "-o", folder / "rel")
    rungs = sorted((folder / "rel").glob("*.gguf"))
    put(folder / "v.json", run("verify", original, *rungs, "--tokens", 64, "--json").stdout)
    return folder


@pytest.fixture
def ladder(made):
    """m.gguf, its quants in rel, and what `verify` says of them in v.json."""
    shutil.copytree(made, ".", dirs_exist_ok=True)
    return json.loads(Path("v.json").read_text())


def measured_klds(results):
    return [each["checks"][-1]["measures"]["mean_kld"] for each in results["models"]]


def shown_klds(page):
    return [float(page.rows()[name][2].split()[0]) for name in TYPES]


def test_a_ladder_shows_what_verify_measured(ladder, monkeypatch):
    Path("rel").rename("moved")
    page = Page("moved", "--verified", "v.json", *MACHINE)
    assert list(page.rows()) == list(TYPES)
    assert shown_klds(page) == pytest.approx(measured_klds(ladder), abs=5e-5)
    assert "Measured against m.gguf" in page.text
    assert b"estimated" not in page.svg("Quality against size")
    monkeypatch.chdir("moved")
    launches = [run_json("plan", path, *MACHINE)["launch"] for path in Path().glob("*.gguf")]
    assert sorted(page.commands) == sorted(launches)


def test_an_estimate_is_called_one_and_the_pages_command_measures(ladder):
    page = Page("rel", *MACHINE)
    for path in Path("rel").iterdir():  # The page names files without their folders.
        path.rename(path.name)
    assert "estimated KL divergence" in page.text and "Measured" not in page.text
    assert b"estimated KL divergence" in page.svg("Quality against size")
    assert shown_klds(page) == sorted(set(shown_klds(page)), reverse=True)
    program, *words = page.commands[0]
    put("short.txt", HELD_OUT.read_text()[:300])
    run(*words, "--text", "short.txt")
    page = Page(None)
    assert program == "ggufkit" and "Measured against m.gguf" in page.text
    assert "8.0 GiB of RAM" in page.text and "tokens of the text that was given" in page.text


def test_the_original_and_rungs_that_failed_or_were_left_out_are_marked(ladder):
    del ladder["models"][1]
    ladder["models"][0]["passed"] = False
    put("v.json", json.dumps(ladder))
    rows = Page("rel", "m.gguf", "--verified", "v.json", *MACHINE).rows()
    assert list(rows) == ["m-Q4_0 (failed)", "m-Q5_1", "m-Q8_0", "m"]
    assert rows["m-Q5_1"][2] == "not measured" and rows["m"][2] == "the original"


def test_the_function_takes_what_verify_returns_for_one_model(ladder):
    result = ggufkit.verify("m.gguf", "rel/m-Q4_0.gguf", tokens=64)
    ggufkit.report("rel/m-Q4_0.gguf", "r.html", verified=result, ram_gib=8)
    assert Page(None).rows()["m-Q4_0"][2].startswith(f"{measured_klds(ladder)[0]:.4f}")


def test_results_that_are_not_about_these_files_are_refused(ladder):
    put("plan.json", run("plan", "m.gguf", *MACHINE, "--json").stdout)
    asked = ("-o", "r.html", *MACHINE, "--verified")
    assert "verify --json` prints" in refusal("report", "rel", *asked, "plan.json")
    assert "verify --json` prints" in refusal("report", "rel", *asked, "m.gguf")
    assert "says nothing of m.gguf" in refusal("report", "m.gguf", *asked, "v.json")
    run("quantize", "m.gguf", "Q4_1", "-o", "rel/m-Q4_0.gguf", "--force")
    assert "another m-Q4_0.gguf" in refusal("report", "rel", *asked, "v.json")


def test_a_senseless_request_is_refused_and_no_input_is_replaced(ladder):
    report = ("report", "rel", "--force", "-o")
    assert "different models" in refusal(*report, "r.html", moe_model())
    assert "--original" in refusal(*report, "r.html", "--text", HELD_OUT)
    assert "Give one" in refusal(*report, "r.html", "--original", "m.gguf", "--verified", "v.json")
    assert "is an input" in refusal(*report, "m.gguf", "--original", "m.gguf")
    assert "is an input" in refusal(*report, "v.json", "--verified", "v.json")
    assert "is an input" in refusal(*report, "rel/m-Q8_0.gguf")
    assert "original itself" in refusal("report", "m.gguf", "-o", "r.html", "--original", "m.gguf")


def test_a_label_lies_on_the_side_away_from_a_close_neighbour():
    rungs = [charts.QualityPoint("left", 1000, 0.1, 0), charts.QualityPoint("right", 1030, 0.1, 0)]
    svg = charts.quality_against_size(
        [*rungs, charts.QualityPoint("far", 2000, 0.01, 0)], measured=False
    )
    starts = dict(
        re.findall(r"<!-- (left|right) -->\s*<g transform=.translate.([\d.]+)", svg.decode())
    )
    assert float(starts["right"]) - float(starts["left"]) > 25


def test_labels_that_would_cover_each_other_are_left_out():
    rungs = [charts.QualityPoint(f"rung{n}", 1000, 0.1, 0.0) for n in range(6)]
    svg = charts.quality_against_size(
        [*rungs, charts.QualityPoint("exact", 9000, 0.0, 0.0)], measured=True
    )
    assert svg.count(b"<!-- rung") == 4 and b"<!-- exact" in svg


def test_text_from_a_model_stays_text():
    hostile = "<script>alert(1)</script>{{7*7}}$\\x$\x1b\udcff"
    keys = {"general.name": text(hostile), "general.architecture": text(hostile)}
    model = write_gguf("m.gguf", keys, {"<img src=x>.weight": floats([[0.1] * 32] * 2)})
    run("quantize", model, "Q8_0", "-o", "q.gguf")
    page = Page("q.gguf")
    assert r"<script>alert(1)</script>{{7*7}}$\x$\x1b\udcff" in page.text
    assert "<img src=x>.weight" in page.text and "script" not in dict(page.tags)


def test_without_its_extra_it_says_what_to_install(toy, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert "ggufkit[report]" in refusal("report", toy, "-o", "r.html")


def test_quality_is_measured_within_the_jobs_limits(monkeypatch):
    jobs, real = [], verify.verify

    def spy(*models, job=None, **options):
        jobs.append(job)
        return real(*models, job=job, tokens=16, skip="data", **options)

    monkeypatch.setattr(verify, "verify", spy)
    job = ggufkit.Job(threads=1, max_memory=1 << 30)
    ggufkit.report(shutil.copy(FIXTURE, "copy.gguf"), "r.html", original=FIXTURE, job=job)
    assert jobs == [job]
