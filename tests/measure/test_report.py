import base64
import importlib.util
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

from ggufkit.container.values import text
from tests.helpers import HELD_OUT, cluster, floats, refusal, run, write_gguf


class Page(HTMLParser):
    def __init__(self, model, *options):
        super().__init__()
        run("report", model, "-o", "r.html", "--force", *options)
        self.tags, self.text = [], ""
        self.feed(Path("r.html").read_text("utf-8"))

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
    for source in page.charts.values():
        svg = base64.b64decode(source.removeprefix("data:image/svg+xml;base64,"))
        assert ElementTree.fromstring(svg).tag.endswith("svg")
    assert not any("href" in own or tag == "script" for tag, own in page.tags)
    assert "Counted on held-out text" in page.text and "blk.0.ffn_up_exps.weight" in page.text


def test_what_is_missing_is_explained(model):
    page = Page(model, "--ram-gib", 1)
    assert list(page.charts) == ["Where the bytes go", "Table reads against RAM"]
    for words in ("Estimated from", "no counts", "no manifest", "The least that works"):
        assert words in page.text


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
